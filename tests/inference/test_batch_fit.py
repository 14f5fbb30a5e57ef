"""The maps of a fit: their accuracy, their consistency with one another, and their flags."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petfit.estimation.representative_tacs import MAX_UNGROUPED_TAC_COUNT
from petfit.qc.flags import Flag
from petfit.sampling import posterior
from tests import studies

DEFAULT_ORDER_ODDS = (10, 5, 1)


@pytest.fixture(scope="module")
def valid_tacs():
    tac, _ = studies.solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)
    return studies.add_noise(tac, 0.1, 300)


@pytest.fixture(scope="module")
def valid_result(valid_tacs):
    return studies.fit_with_blood(valid_tacs)


@pytest.mark.parametrize("errors", ["t", "normal"])
@pytest.mark.parametrize(
    "rate_constants",
    [
        (0.1, 0.02),
        (0.6, 0.4),
        (0.3, 0.005),
        (0.3, 0.15, (0.06, 0.04)),
        (0.12, 0.1, (0.1, 0.03)),
        (0.5, 0.3, (0.1, 0.03), (0.4, 0.6)),
    ],
)
def test_noise_free_tac_gives_true_vd(rate_constants, errors):
    tac, vd = studies.solve_ode(*rate_constants, vb=0.04, delay=6)
    result = studies.fit_with_blood(tac, errors=errors)
    # The slowest tracer has the largest error: 0.06%, with an SD of 0.03% over seeds.
    assert result.vd == pytest.approx(vd, rel=0.002)
    assert result.flags == 0
    assert result.model_order >= len(rate_constants) - 1


def test_valid_voxels_have_consistent_maps_and_no_flags(valid_result):
    result = valid_result
    assert not result.flags.any()
    assert np.all((result.vd_lower < result.vd) & (result.vd < result.vd_upper))
    np.testing.assert_allclose(result.order_probabilities.sum(axis=1), 1, rtol=1e-5)
    log_bayes_factors = result.log_evidence - result.log_evidence.max(axis=1, keepdims=True)
    odds = DEFAULT_ORDER_ODDS * np.exp(log_bayes_factors)
    expected_probabilities = odds / odds.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(result.order_probabilities, expected_probabilities, atol=1e-4)
    selection = (np.arange(len(result.vd)), result.model_order - 1)
    np.testing.assert_array_equal(result.vd_selected, result.vd_by_order[selection])
    np.testing.assert_array_equal(result.model_probability, result.order_probabilities[selection])


@pytest.mark.parametrize(
    "frame_selection, value",
    [(-1, np.nan), (-1, np.inf), (-1, -np.inf), (-1, 1e300), (slice(None), 0)],
)
def test_invalid_voxel_is_flagged_and_changes_no_other(
    valid_tacs, valid_result, frame_selection, value
):
    invalid_tac = valid_tacs[0].copy()
    invalid_tac[frame_selection] = value
    result = studies.fit_with_blood(np.vstack([invalid_tac, valid_tacs]))
    assert result.flags[0] == Flag.BAD_DATA
    assert result.model_order[0] == 0
    assert np.isnan(result.vd[0])
    assert np.isnan(result.log_evidence[0]).all()
    np.testing.assert_array_equal(result.vd[1:], valid_result.vd)


def test_few_slow_voxels_are_limited_only_by_declared_rate_bound(valid_tacs):
    slow_tac, vd = studies.solve_ode(0.3, 0.004, vb=0.05)
    tacs = np.vstack([studies.add_noise(slow_tac, 0.02, 5), valid_tacs])
    result = studies.fit_with_blood(tacs)
    assert result.learned["slowest_rate"] > 0.01
    np.testing.assert_allclose(result.vd[:5], vd, rtol=0.25)
    bounded_result = studies.fit_with_blood(tacs, slowest_rate=0.011)
    assert np.all(bounded_result.flags[:5] & Flag.PRIOR_LIMITED)


def test_voxels_with_trapping_are_flagged_prior_limited(valid_tacs):
    trapping_tac, _ = studies.solve_ode(0.1, 0.0, vb=0.05)
    tacs = np.vstack([studies.add_noise(trapping_tac, 0.05, 5), valid_tacs])
    assert np.all(studies.fit_with_blood(tacs).flags[:5] & Flag.PRIOR_LIMITED)


def test_oscillating_tac_is_flagged_poor_fit(valid_tacs):
    oscillating_tac = valid_tacs.mean(axis=0) * (1 + 0.5 * np.sin(studies.FRAME_END / 500))
    result = studies.fit_with_blood(np.vstack([oscillating_tac, valid_tacs]))
    assert result.flags[0] & Flag.POOR_FIT


def test_missed_target_ess_is_flagged_sampler_short(valid_tacs, monkeypatch):
    monkeypatch.setattr(posterior, "_PARTICLES_PER_TARGET_ESS", 0.1)
    assert np.all(studies.fit_with_blood(valid_tacs[:3], effort=50).flags & Flag.SAMPLER_SHORT)


@settings(max_examples=15)
@given(st.lists(st.floats(-1e12, 1e12), min_size=30, max_size=30))
def test_arbitrary_tac_gets_ordered_finite_results_or_bad_data_flag(valid_tacs, tac):
    # The fewest TACs that the scan analysis groups, as it does an image's.
    tacs = np.vstack([tac, valid_tacs[:MAX_UNGROUPED_TAC_COUNT]])
    result = studies.fit_with_blood(tacs, unit="kBq/mL", delay=0)
    if result.flags[0] != Flag.BAD_DATA:
        assert 0 < result.vd_lower[0] <= result.vd[0] <= result.vd_upper[0] < np.inf
        assert np.isfinite(result.log_evidence[0]).all()
