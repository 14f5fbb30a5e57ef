"""The prior that adapts to each voxel's neighbours, on the phantom with noise from counts."""

from dataclasses import replace

import numpy as np
import pytest

from petfit.simulation.count_phantom import REGIONS, make_count_phantom
from scripts.counts import fit_phantom
from tests.monte_carlo import LIGHT_SMC_PRIOR

NUCLEUS_LABEL = list(REGIONS).index("nucleus") + 1


@pytest.fixture(scope="module")
def brain():
    return make_count_phantom(20_000, 0.15, 5.0, seed=50)


@pytest.fixture(scope="module")
def local_result(brain):
    return fit_phantom(brain)


@pytest.fixture(scope="module")
def quadrant(brain):
    """The phantom, masked to a quarter of its middle slice."""
    labels = brain.truth["regions"]
    x, y, z = np.array(labels.shape) // 2
    quadrant_labels = np.zeros_like(labels)
    quadrant_labels[x:, y:, z] = labels[x:, y:, z]
    return replace(brain, truth={"regions": quadrant_labels})


@pytest.fixture(scope="module")
def precise_quadrant_result(quadrant, local_result):
    return fit_phantom(quadrant, prior=local_result.prior, effort=5)


def get_step_count(result):
    return result.learned["local_prior"]["steps"]


def test_local_prior_reduces_error_in_small_region(brain, local_result):
    global_result = fit_phantom(brain, local_prior=False)
    nucleus_mask = brain.truth["regions"] == NUCLEUS_LABEL

    def compute_rmse(result):
        return np.sqrt(
            np.mean((result.vd[nucleus_mask] / brain.truth["vd"][nucleus_mask] - 1) ** 2)
        )

    assert compute_rmse(local_result) < compute_rmse(global_result)
    assert get_step_count(local_result) > 1


def test_large_regions_are_unbiased_and_covered():
    """The brain has an adult's size, since a smaller one has no large regions."""
    adult_brain = make_count_phantom(90_000, 0.15, 5.0, seed=50)
    result = fit_phantom(adult_brain)
    true_vd = adult_brain.truth["vd"]
    is_covered = (result.vd_lower <= true_vd) & (true_vd <= result.vd_upper)
    for label in (1, 2, 3):
        region_mask = adult_brain.truth["regions"] == label
        assert result.vd[region_mask].mean() == pytest.approx(true_vd[region_mask].mean(), rel=0.03)
        assert is_covered[region_mask].mean() > 0.75


def test_shuffled_voxels_weaken_local_prior_without_raising_error(brain, local_result):
    mask = brain.truth["regions"] > 0
    permutation = np.random.default_rng(0).permutation(mask.sum())
    activity = brain.activity.copy()
    activity[mask] = activity[mask][permutation]
    true_vd = brain.truth["vd"][mask][permutation]
    shuffled_brain = replace(brain, activity=activity)
    shuffled_result = fit_phantom(shuffled_brain, local_prior=True)
    global_result = fit_phantom(shuffled_brain, local_prior=False)
    local_error_sd = np.std(shuffled_result.vd[mask] - true_vd)
    assert local_error_sd < 1.03 * np.std(global_result.vd[mask] - true_vd)
    assert get_step_count(shuffled_result) < get_step_count(local_result) - 1


@pytest.mark.parametrize("sampler", ["mcmc", "smc-prior"])
def test_samplers_agree_under_local_prior(quadrant, local_result, precise_quadrant_result, sampler):
    """smc-prior draws from the local prior, while the others use only its density."""
    expected = precise_quadrant_result
    actual = fit_phantom(
        quadrant, prior=local_result.prior, sampler=sampler, smc_prior=LIGHT_SMC_PRIOR
    )
    assert get_step_count(expected) > 1
    mask = quadrant.truth["regions"] > 0
    vd_errors = (actual.vd - expected.vd)[mask] / expected.vd_own_sd[mask]
    assert abs(vd_errors.mean()) < 0.02 + 4 * vd_errors.std() / np.sqrt(vd_errors.size)

    is_probable = expected.order_probabilities[mask] > 0.5
    evidence_errors = (actual.log_evidence - expected.log_evidence)[mask][is_probable]
    # The estimate of the evidence is unbiased, so its log is low by half its variance.
    bias = evidence_errors.mean() + evidence_errors.var() / 2
    assert abs(bias) < 0.015 + 4 * evidence_errors.std() / np.sqrt(evidence_errors.size)
