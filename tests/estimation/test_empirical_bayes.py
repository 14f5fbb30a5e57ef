"""The learned prior, with and without `spatial`, against the truth and conventional methods."""

import functools
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from petfit.diagnostics import WarningCode
from petfit.inference.result import FitResult
from petfit.models.kinetics.reversible import PriorMassAtBound
from petfit.spatial import regularisation
from scripts import accuracy
from scripts.phantoms import PhantomCase, simulate_phantom
from tests import studies
from tests.monte_carlo import (
    LIGHT_SMC_PRIOR,
    assert_evidence_errors,
    assert_outcome_errors,
    make_jittered_copies,
)

CASE = PhantomCase("slow", voxel_count=12_000, seed=7)
# Coverage is in per cent, and is nominally 90.
MIN_COVERAGE = 85
MAX_COVERAGE = 96
# Default intervals include a shared error of about 4% of V_D, beside an independent one of 6%. The
# phantom has no shared error, so they cover 96.6%, or 97.1% with `spatial`, give or take 0.1.
MAX_COVERAGE_WITH_SHARED_ERROR = 98


class SpatialFit(NamedTuple):
    result: FitResult
    orders_before_potts: np.ndarray


@pytest.fixture(scope="module")
def scan():
    return simulate_phantom(CASE)


@pytest.fixture(scope="module")
def default_result(scan):
    return scan.fit()


@pytest.fixture(scope="module")
def spatial_fit(scan):
    apply_potts_prior = regularisation.apply_potts_prior
    with mock.patch.object(regularisation, "apply_potts_prior", wraps=apply_potts_prior) as spy:
        result = scan.fit(spatial=True)
    probabilities = spy.call_args.args[0]  # with a first column for order 0
    return SpatialFit(result, probabilities.argmax(axis=1))


@pytest.fixture(scope="module")
def baseline_errors(scan, default_result):
    """The RMSE of each conventional method, by the SD of its smoothing in voxels."""
    rate_bound = default_result.learned["slowest_rate"]
    return {
        width: accuracy.compute_baseline_errors(CASE, scan, rate_bound, width)
        for width in (0, 0.5, 1)
    }


def compute_independent_coverage(scan, result):
    """Return the per cent coverage of 90% intervals that omit the shared error."""
    errors = result.vd[scan.mask] - scan.truth
    return 100 * np.mean(np.abs(errors) < 1.645 * result.vd_own_sd[scan.mask])


def assert_calibrated_and_lesion_unbiased(scan, result):
    score = accuracy.score_fit(scan, result)
    assert MIN_COVERAGE < score.coverage < MAX_COVERAGE_WITH_SHARED_ERROR
    assert MIN_COVERAGE < compute_independent_coverage(scan, result) < MAX_COVERAGE
    assert abs(score.lesion_error) < 15


def test_learned_prior_has_lower_error_than_conventional_methods(
    scan, default_result, baseline_errors
):
    # Learning is random, and one fit's error varies by 2% with the seed or the processor.
    results = [default_result, *(scan.fit(seed=seed) for seed in range(1, 5))]
    rmse = np.mean([accuracy.score_fit(scan, result).rmse for result in results])
    assert rmse < 0.5 * baseline_errors[0]["2T"]
    assert rmse < 0.9 * min(baseline_errors[0].values())
    for result in results:
        assert_calibrated_and_lesion_unbiased(scan, result)


@pytest.mark.parametrize("spatial", [False, True])
def test_intervals_without_shared_errors_have_nominal_coverage(scan, spatial):
    result = scan.fit(spatial=spatial, shared_errors=False)
    assert MIN_COVERAGE < accuracy.score_fit(scan, result).coverage < MAX_COVERAGE


def test_spatial_has_lower_error_than_any_smoothing(
    scan, default_result, spatial_fit, baseline_errors
):
    result = spatial_fit.result
    rmse = accuracy.score_fit(scan, result).rmse
    assert rmse < 0.7 * min(min(errors.values()) for errors in baseline_errors.values())
    assert rmse < accuracy.score_fit(scan, default_result).rmse
    assert_calibrated_and_lesion_unbiased(scan, result)
    assert result.learned["spatial"]["noise_correlation"] == pytest.approx(0.78, abs=0.03)


def test_spatial_raises_probability_of_true_order(scan, default_result, spatial_fit):
    """The most probable order is right in about 99% of voxels either way.

    Denoising moves that by up to a point in either direction, depending on the phantom's seed, and
    the Potts prior then raises it. In this phantom the net effect is a loss of 0.3 points.
    """

    def compute_true_order_probability(result):
        probabilities = result.order_probabilities[scan.mask]
        return probabilities[np.arange(len(probabilities)), scan.true_order - 1].mean()

    default_probability = compute_true_order_probability(default_result)
    assert compute_true_order_probability(spatial_fit.result) > default_probability + 0.1

    default_accuracy = accuracy.score_fit(scan, default_result).order_accuracy
    spatial_accuracy = accuracy.score_fit(scan, spatial_fit.result).order_accuracy
    assert spatial_accuracy > 100 * np.mean(spatial_fit.orders_before_potts == scan.true_order)
    assert spatial_accuracy > default_accuracy - 0.5
    assert min(spatial_accuracy, default_accuracy) > 98


def test_spatial_order_maps_are_consistent(scan, spatial_fit):
    probabilities = spatial_fit.result.order_probabilities[scan.mask]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    orders = spatial_fit.result.model_order[scan.mask]
    np.testing.assert_array_equal(orders, probabilities.argmax(axis=1) + 1)


@pytest.mark.parametrize("label, expected_order", [(1, 2), (2, 2), (3, 1)])
def test_learned_prior_recovers_order_of_each_region(scan, default_result, label, expected_order):
    orders = default_result.model_order[scan.mask][scan.labels == label]
    assert np.mean(orders == expected_order) > 0.8


def test_prior_mass_at_rate_bound_is_reported():
    tac, _ = studies.solve_ode(0.25, 0.15, (0.06, 0.02), vb=0.05)
    tacs = studies.add_noise(tac, 0.25, 600)
    diagnostic = studies.fit_with_blood(tacs, slowest_rate=0.018).diagnostics[0]
    assert diagnostic.code == WarningCode.SLOW_WASHOUT
    assert isinstance(diagnostic, PriorMassAtBound)
    assert not studies.fit_with_blood(tacs, slowest_rate=0.006).diagnostics


def test_few_tacs_get_standard_prior():
    tac, _ = studies.solve_ode(0.3, 0.1, vb=0.05)
    tacs = studies.add_noise(tac, 0.1, 300)
    actual = studies.fit_with_blood(tacs)
    assert actual.learned["prior"] == "standard"
    assert not actual.prior.mixture_components
    np.testing.assert_array_equal(actual.vd, studies.fit_with_blood(tacs, prior="standard").vd)


def test_saved_prior_does_not_bias_tissue_outside_its_training_scan(default_result):
    tac, vd = studies.solve_ode(1.2, 0.05, vb=0.05)
    result = studies.fit_with_blood(studies.add_noise(tac, 0.1, 100), prior=default_result.prior)
    assert result.learned["prior"] == "saved"
    assert np.median(result.vd) == pytest.approx(vd, rel=0.05)


@pytest.fixture(scope="module")
def fit_copies(default_result):
    """A memoised fit of 24 copies of 4 TACs, with trapping or else under the learned prior."""

    @functools.cache
    def fit(trapping, **sampler_options):
        tac, _ = studies.solve_ode(0.12, 0.1, (0.055, 1e-9 if trapping else 0.026), vb=0.05)
        model_options = {"trapping": True} if trapping else {"prior": default_result.prior}
        return studies.fit_with_blood(
            make_jittered_copies(studies.add_noise(tac, 0.15, 4), 24),
            delay=0,
            weight=studies.FRAME_WEIGHTS,
            smc_prior=LIGHT_SMC_PRIOR,
            **model_options,
            **sampler_options,
        )

    return fit


# One fit's log evidence has an error of up to 0.05 with mcmc and 0.23 with smc-prior, and its
# outcome one of 0.07 SD. The limits are about 50% higher, since the learned prior is itself random.
@pytest.mark.parametrize(
    "sampler, max_evidence_rms, detectable_evidence_bias",
    [("mcmc", 0.08, 0.1), ("smc-prior", 0.32, 0.2)],
)
@pytest.mark.parametrize("trapping", [False, True])
def test_samplers_agree_under_learned_prior_and_trapping(
    fit_copies, trapping, sampler, max_evidence_rms, detectable_evidence_bias
):
    expected = fit_copies(trapping, effort=10)
    actual = fit_copies(trapping, sampler=sampler)
    outcome = "ki" if trapping else "vd"
    posterior_sd = expected.maps[f"{outcome}_sd"].mean(axis=0)
    outcome_errors = (actual.maps[outcome] - expected.maps[outcome]) / posterior_sd
    is_probable = expected.order_probabilities.mean(axis=0) > 0.05
    evidence_errors = (actual.log_evidence - expected.log_evidence)[:, is_probable]
    assert_outcome_errors(outcome_errors, rms=0.11)
    assert_evidence_errors(evidence_errors, rms=max_evidence_rms)

    # The same assertions must have the power to detect a small bias.
    with pytest.raises(AssertionError, match="bias"):
        assert_outcome_errors(outcome_errors + 0.1, rms=0.11)
    with pytest.raises(AssertionError, match="bias"):
        assert_evidence_errors(evidence_errors + detectable_evidence_bias, rms=max_evidence_rms)
