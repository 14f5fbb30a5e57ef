"""The Potts prior on the model order, against a voxel-by-voxel reference and its properties."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.stats import halfnorm

from petfit.domains.neighbours import GridNeighbours
from petfit.spatial import potts
from petfit.spatial.wavelet_denoising import MAX_NEIGHBOUR_DISTANCE

SHAPE = (12, 12, 12)
FULL_MASK = np.ones(SHAPE, bool)
IS_RIGHT_HALF = np.indices(SHAPE)[0] >= 6
FIRST_ORDER = (0.8, 0.2)
SECOND_ORDER = (0.2, 0.8)


def make_images(edge_height=0.0, noise_width=0.0):
    """Return the fields of DenoisedComponents that the prior reads, as volumes.

    The components differ between the two halves by `edge_height` noise SDs. The errors are white
    noise, smoothed by a Gaussian whose SD is `noise_width` voxels.
    """
    rng = np.random.default_rng(0)
    noise_sd = rng.uniform(0.8, 1.2, SHAPE)
    components = noise_sd[..., None] * rng.normal(size=(*SHAPE, 3))
    components[IS_RIGHT_HALF] += edge_height
    noise = gaussian_filter(rng.normal(size=(*SHAPE, 8)), noise_width, mode="wrap", axes=(0, 1, 2))
    return SimpleNamespace(components=components, noise_sd=noise_sd, filtered_noise=noise)


def make_two_region_probabilities():
    return np.where(IS_RIGHT_HALF[..., None], SECOND_ORDER, FIRST_ORDER)


def apply_to_volumes(probabilities, images, mask=FULL_MASK):
    """Apply the prior to the voxels in `mask`, and return its probabilities as a volume."""
    denoised = SimpleNamespace(**{name: image[mask] for name, image in vars(images).items()})
    neighbours = GridNeighbours(np.argwhere(mask).astype(np.int32), MAX_NEIGHBOUR_DISTANCE)
    posterior = potts.apply_potts_prior(probabilities[mask], denoised, neighbours)
    volume = np.zeros_like(probabilities)
    volume[mask] = posterior.probabilities
    return posterior._replace(probabilities=volume)


def list_pairs(mask, distance):
    """Return each pair of voxels in `mask` that are `distance` apart along an axis, once."""
    voxels = set(map(tuple, np.argwhere(mask)))
    steps = distance * np.eye(3, dtype=int)
    pairs = [(voxel, tuple(voxel + step)) for voxel, step in itertools.product(voxels, steps)]
    return [(first, second) for first, second in pairs if second in voxels]


def compute_pair_correlation(images, pairs):
    first, second = np.array([(images[i], images[j]) for i, j in pairs]).swapaxes(0, 1)
    return np.corrcoef((first - first.mean(0)).ravel(), (second - second.mean(0)).ravel())[0, 1]


def compute_reference_posterior(probabilities, images, mask):
    """Evaluate the model's equations by a loop over pairs, and a grid search for the strength."""
    for distance in itertools.count(1):
        pairs = list_pairs(mask, distance)
        correlation = max(compute_pair_correlation(images.filtered_noise, pairs), 0)
        if correlation < 0.5:
            break

    components = images.components
    noise_sd = images.noise_sd
    differences = np.array(
        [(components[i] - components[j]) / np.hypot(noise_sd[i], noise_sd[j]) for i, j in pairs]
    )
    differences /= np.quantile(np.abs(differences), 0.25, axis=0) / halfnorm.ppf(0.25) + 1e-3
    mean_field = np.zeros_like(probabilities)
    for (i, j), difference in zip(pairs, differences, strict=True):
        edge_weight = 1 / (1 + (difference @ difference / 12) ** 4)
        mean_field[i] += edge_weight * probabilities[j]
        mean_field[j] += edge_weight * probabilities[i]

    marginal = probabilities[mask].mean(axis=0)
    likelihoods = probabilities[mask] / marginal

    def compute_log_pseudo_likelihood(strength):
        prior = marginal * np.exp(strength * mean_field[mask])
        prior /= prior.sum(axis=1, keepdims=True)
        return np.log(np.sum(prior * likelihoods, axis=1)).sum()

    strength = (1 - correlation) * max(np.linspace(0, 1, 501), key=compute_log_pseudo_likelihood)
    odds = probabilities * np.exp(strength * mean_field)
    return potts.PottsPosterior(odds / odds.sum(axis=-1, keepdims=True), distance, strength)


@pytest.mark.parametrize("noise_width, expected_distance", [(0.0, 1), (1.0, 2), (1.6, 3)])
def test_potts_prior_matches_reference(noise_width, expected_distance, monkeypatch):
    monkeypatch.setattr(potts, "_BLOCK_SIZE", 500)  # so that the mask spans several blocks
    rng = np.random.default_rng(1)
    mask = rng.random(SHAPE) < 0.7
    concentrations = np.where(IS_RIGHT_HALF[..., None], [0.1, 0.3, 0.05], [0.3, 0.1, 0.05])
    probabilities = rng.gamma(concentrations) + 1e-6
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    images = make_images(edge_height=3, noise_width=noise_width)

    actual = apply_to_volumes(probabilities, images, mask)
    expected = compute_reference_posterior(probabilities, images, mask)
    assert actual.distance == expected.distance == expected_distance
    assert 0.05 < expected.strength < 0.5  # the maximum is not at a bound of the search
    # The reference's grid of strengths has an error of up to 0.001.
    assert actual.strength == pytest.approx(expected.strength, abs=0.0011)
    np.testing.assert_allclose(actual.probabilities[mask], expected.probabilities[mask], atol=0.002)


def test_agreeing_neighbours_raise_probability_of_their_order():
    probabilities = make_two_region_probabilities()
    probabilities[2, 5, 5] = (0.4, 0.6)
    actual = apply_to_volumes(probabilities, make_images(edge_height=30)).probabilities
    assert np.all(actual[~IS_RIGHT_HALF, 0] > probabilities[~IS_RIGHT_HALF, 0])
    assert np.all(actual[IS_RIGHT_HALF, 1] > probabilities[IS_RIGHT_HALF, 1])
    assert actual[2, 5, 5].argmax() == 0
    np.testing.assert_allclose(actual.sum(axis=-1), 1)


def test_decisive_evidence_outweighs_all_neighbours():
    probabilities = np.where(IS_RIGHT_HALF[..., None], (0.0, 1.0), (1.0, 0.0))
    probabilities[2, 5, 5] = (0.002, 0.998)  # 6.2 nats
    actual = apply_to_volumes(probabilities, make_images(edge_height=30))
    assert 0.95 < actual.strength <= 1
    assert actual.probabilities[2, 5, 5].argmax() == 1


@pytest.mark.parametrize("seed", range(5))
def test_unrelated_neighbours_give_strength_near_zero(seed):
    is_second_order = np.random.default_rng(seed).random((*SHAPE, 1)) < 0.5
    probabilities = np.where(is_second_order, (0.02, 0.98), (0.98, 0.02))
    # The standard error of the strength is about 0.03.
    assert apply_to_volumes(probabilities, make_images()).strength < 0.1


@pytest.mark.parametrize("edge_height, is_separated", [(30, True), (0, False)])
def test_edge_separates_thin_structure_from_surrounding_order(edge_height, is_separated):
    """A line of voxels has two neighbours of its order, and four of the other."""
    line = np.s_[2, 5, :]
    probabilities = make_two_region_probabilities()
    probabilities[line] = SECOND_ORDER
    images = make_images()
    images.components[line] += edge_height
    actual = apply_to_volumes(probabilities, images).probabilities
    assert (np.median(actual[line][:, 1]) > SECOND_ORDER[1]) == is_separated


def test_nan_stays_nan_and_counts_as_absent_neighbour():
    probabilities = make_two_region_probabilities()
    probabilities[2, 5, 5] = np.nan
    is_fitted = np.isfinite(probabilities).all(axis=-1)
    images = make_images()
    actual = apply_to_volumes(probabilities, images).probabilities
    expected = apply_to_volumes(probabilities, images, is_fitted).probabilities
    assert np.isnan(actual[2, 5, 5]).all()
    # The failed voxel's images still enter the scale of the edges and the error correlation.
    np.testing.assert_allclose(actual[is_fitted], expected[is_fitted], atol=0.002)


def test_voxels_without_neighbours_keep_their_probabilities():
    checkerboard_mask = np.indices(SHAPE).sum(axis=0) % 2 == 0
    expected = make_two_region_probabilities()
    actual = apply_to_volumes(expected, make_images(), checkerboard_mask)
    assert actual.strength == 0
    np.testing.assert_allclose(actual.probabilities[checkerboard_mask], expected[checkerboard_mask])
