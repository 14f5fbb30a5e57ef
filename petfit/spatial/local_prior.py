"""Learn each voxel's prior on retention from its neighbours. No data are smoothed.

Each iteration of smoothed EM replaces a voxel's prior by the Gaussian-weighted mean of its
neighbours' posteriors, so that more iterations make the prior sharper. Their number is chosen by
cross-validation: a prior that is learned from alternate frames predicts the other frames, whose
noise is independent of it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from msgspec import Struct
from scipy.special import softmax

from petfit.data.tacs import TacData
from petfit.domains.neighbours import GridNeighbours
from petfit.estimation.scan_parameters import ScanParameters
from petfit.execution.threads import map_in_threads, run_concurrently
from petfit.models.kinetics.base import KineticModel
from petfit.models.noise.variance_profile import SubspaceDecomposition, make_subspace_decomposition
from petfit.models.priors.learned import LearnedPrior
from petfit.models.priors.local import KNOT_COUNT, RetentionKnots
from petfit.numerics.arrays import Array, make_block_slices, unmask_values
from petfit.spatial.retention_likelihood import KnotLikelihood, draw_prior_predictive

# The Gaussian's SD is this multiple of the noise's smoothing SD. A narrower one would learn the
# noise that neighbours share.
_WIDTH_PER_NOISE_SMOOTHNESS = 2.0
_WIDTH_RANGE_VOXELS = (1.5, 6.0)
# The scan's prior keeps this weight in each voxel's, so that it can differ from all its neighbours.
_SCAN_PRIOR_WEIGHT = 0.05
_MAX_ITERATION_COUNT = 6  # more do not improve the prediction, and narrow the intervals
_VALIDATION_VOXEL_COUNT = 40_000  # a central block, on which the iteration count is cross-validated
# That block counts as this many independent voxels, so that similarly good counts are averaged.
_EFFECTIVE_VALIDATION_VOXEL_COUNT = 300
_BLOCK_SIZE = 2048  # voxels at a time, which bounds the memory

_ALL_FRAMES = slice(None)
_ALTERNATE_FRAMES = slice(None, None, 2)

# Sums an array of shape (voxel_count, KNOT_COUNT) over each voxel's neighbours.
type _NeighbourSum = Callable[[Array], Array]


class LocalPriorSummary(Struct, frozen=True):
    """The hyperparameters of the local priors, as they are stored in `run.json`."""

    widths: list[float]  # the Gaussian's SD along each axis, in voxels
    steps: float  # the mean number of EM iterations; 0 if neighbours are unrelated


@dataclass(frozen=True)
class LocalPriors:
    """The factors by which each voxel's prior differs from the scan's, at knots of retention."""

    knots: RetentionKnots
    factors: Array  # shape (row_count, KNOT_COUNT); 0 for an unusable row
    summary: LocalPriorSummary


def learn_local_priors(
    tacs: TacData, scan_parameters: ScanParameters, model: KineticModel, prior: LearnedPrior
) -> LocalPriors:
    """Adapt the scan's `prior` to each usable voxel of `tacs`, from the TACs of its neighbours.

    The domain of `tacs` must have neighbours.
    """
    compiled = scan_parameters.apply_voxel_correction(
        scan_parameters.compile_model(model, scan_parameters.delay, prior)
    )
    sample = draw_prior_predictive(compiled, model, prior.slowest_rate, scan_parameters.mean_fit.vb)
    scan_prior = sample.knot_probabilities
    decomposition = make_subspace_decomposition(
        scan_parameters.rate_grid.columns, scan_parameters.weights
    )
    tac_scale = compiled.scale[: len(scan_parameters.frames)]
    noise_scale = tac_scale[0] / np.sqrt(scan_parameters.weights[0])

    def get_tacs(rows: Array) -> Array:
        return tacs.values[rows][:, scan_parameters.frame_mask]

    def compute_likelihood(rows: Array, frame_slice: slice) -> Array:
        knot_likelihood = KnotLikelihood(sample, frame_slice)
        likelihood = np.empty((len(rows), KNOT_COUNT), np.float32)

        def fill_block(block: slice) -> None:
            block_tacs = get_tacs(rows[block])
            noise_sd = decomposition.estimate_noise_sd(block_tacs) * noise_scale
            likelihood[block] = knot_likelihood.evaluate(block_tacs * tac_scale, noise_sd)

        map_in_threads(fill_block, make_block_slices(len(rows), _BLOCK_SIZE))
        return likelihood

    usable_rows = np.flatnonzero(scan_parameters.usable_mask)
    likelihood = compute_likelihood(usable_rows, _ALL_FRAMES)
    neighbours = tacs.domain.make_neighbours(scan_parameters.usable_mask, radius=1)
    validation_indices = neighbours.find_central_rows(_VALIDATION_VOXEL_COUNT)
    validation_rows = usable_rows[validation_indices]
    validation_neighbours = neighbours.select_rows(validation_indices)
    widths = _estimate_widths(get_tacs(validation_rows), validation_neighbours, decomposition)

    def cross_validate() -> Array:
        return _weight_iteration_counts(
            likelihood[validation_indices],
            compute_likelihood(validation_rows, _ALTERNATE_FRAMES),
            scan_prior,
            validation_neighbours.make_gaussian_smoother(widths).compute_weighted_sums,
        )

    smoother, iteration_weights = run_concurrently(
        lambda: neighbours.make_gaussian_smoother(widths), cross_validate
    )
    iterates = _iterate_local_em(likelihood, scan_prior, smoother.compute_weighted_sums)
    factors = _average_prior_factors(iterates, iteration_weights, scan_prior, len(usable_rows))
    mean_iteration_count = float(iteration_weights @ np.arange(len(iteration_weights)))
    return LocalPriors(
        sample.knots,
        unmask_values(factors, scan_parameters.usable_mask),
        LocalPriorSummary(widths.round(2).tolist(), round(mean_iteration_count, 2)),
    )


def _estimate_widths(
    tacs: Array, neighbours: GridNeighbours, decomposition: SubspaceDecomposition
) -> Array:
    """Return the Gaussian's SD in voxels along each axis, from the autocorrelation of the noise.

    Noise that was smoothed by a Gaussian of SD s has a lag-1 correlation of exp(-1 / (4 s^2)).
    """
    noise = tacs @ decomposition.noise_basis / decomposition.estimate_noise_sd(tacs)[:, None]
    correlations = [
        neighbours.compute_autocorrelation(noise, 1, [axis])
        for axis in range(neighbours.axis_count)
    ]
    inverse_smoothness = np.sqrt(-4 * np.log(np.clip(correlations, 0.01, 0.999)))
    return np.clip(_WIDTH_PER_NOISE_SMOOTHNESS / inverse_smoothness, *_WIDTH_RANGE_VOXELS)


def _iterate_local_em(
    likelihood: Array, scan_prior: Array, sum_neighbours: _NeighbourSum
) -> Iterator[Array]:
    """Yield the voxels' prior probabilities of the knots after 0, 1, 2, ... EM iterations.

    The first array is `scan_prior`, for all voxels. To save memory, each iteration may overwrite
    the array that was yielded before it.
    """
    scan_prior = scan_prior.astype(np.float32)
    local_prior = scan_prior
    while True:
        yield local_prior
        buffer = local_prior if local_prior.shape == likelihood.shape else None
        local_prior = _normalise_rows(
            sum_neighbours(_normalise_rows(np.multiply(local_prior, likelihood, out=buffer)))
        )
        local_prior *= 1 - _SCAN_PRIOR_WEIGHT
        local_prior += _SCAN_PRIOR_WEIGHT * scan_prior


def _normalise_rows(weights: Array) -> Array:
    """Divide each row of `weights` by its sum, in place, and return the array."""
    weights /= (weights @ np.ones(KNOT_COUNT, np.float32))[:, None]
    return weights


def _weight_iteration_counts(
    full_likelihood: Array,
    training_likelihood: Array,
    scan_prior: Array,
    sum_neighbours: _NeighbourSum,
) -> Array:
    """Return a probability for each number of iterations, from its held-out log likelihood.

    `full_likelihood` uses all frames, and `training_likelihood` only alternate ones.
    """

    def compute_held_out_scores(sum_voxels: _NeighbourSum) -> Array:
        scores = []
        iterates = _iterate_local_em(training_likelihood, scan_prior, sum_voxels)
        for prior in islice(iterates, _MAX_ITERATION_COUNT + 1):
            predictive = np.vecdot(prior, full_likelihood) / np.vecdot(prior, training_likelihood)
            scores.append(np.log(predictive).mean(dtype=float))
        return np.array(scores)

    scores = compute_held_out_scores(sum_neighbours)
    # Iterations also fit the prior to the scan as a whole, which is no evidence for a local prior.
    # So a count of 0 gets the best score of a prior that all voxels share.
    scores[0] = compute_held_out_scores(lambda posteriors: posteriors.sum(axis=0)[None]).max()
    return softmax(_EFFECTIVE_VALIDATION_VOXEL_COUNT * scores)


def _average_prior_factors(
    iterates: Iterator[Array], iteration_weights: Array, scan_prior: Array, voxel_count: int
) -> Array:
    """Return the weighted mean of the local priors in `iterates`, divided by `scan_prior`.

    The result is float16, which is precise enough for a prior, and halves its memory.
    """
    factors = np.zeros((voxel_count, KNOT_COUNT), np.float32)
    for weight, iterate in zip(iteration_weights, iterates, strict=False):
        local_prior = np.broadcast_to(iterate, factors.shape)
        for rows in make_block_slices(voxel_count):
            factors[rows] += (weight / scan_prior).astype(np.float32) * local_prior[rows]
    return factors.astype(np.float16)
