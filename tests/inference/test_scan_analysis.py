"""The parameters that a scan's TACs share: the delay, the noise profile and the rate bounds."""

import numpy as np
import pytest

from petfit import InputError
from petfit.diagnostics import WarningCode
from petfit.models.kinetics.reversible import IrreversibleKinetics
from petfit.qc.flags import Flag
from tests import studies

TWO_TISSUES = (0.3, 0.15, (0.06, 0.04))
TAC, _ = studies.solve_ode(*TWO_TISSUES, vb=0.05)
# For tests of the scan's parameters, which are estimated before the prior is learned.
FAST_OPTIONS = {"prior": "standard", "effort": 0.25}


def select_frame_times(frame_mask):
    return {
        "frame_start": studies.FRAME_START[frame_mask],
        "frame_end": studies.FRAME_END[frame_mask],
    }


def sum_slow_bound_probabilities(result):
    """Return the posterior probability of the bounds under 0.01/min. Its prior is 0.11."""
    return sum(probability for rate, probability in result.learned["bounds"] if rate < 0.01)


@pytest.mark.parametrize("delay", [-25.0, 0.0, 13.4])
def test_delay_is_recovered(delay):
    tac, _ = studies.solve_ode(*TWO_TISSUES, vb=0.05, delay=delay)
    # The estimate is deterministic, and its largest error is 0.1 s.
    assert studies.fit_with_blood(tac).learned["delay"] == pytest.approx(delay, abs=0.25)


def test_delay_beyond_search_radius_is_rejected():
    tac, _ = studies.solve_ode(*TWO_TISSUES, vb=0.05, delay=200)
    with pytest.raises(InputError, match="more than 120 s apart"):
        studies.fit_with_blood(tac)


def test_noise_profile_is_estimated_from_scan():
    rng = np.random.default_rng(0)
    basis_tacs = np.array([studies.solve_ode(0.3, k2, vb=0.05)[0] for k2 in (0.03, 0.1, 0.4)])
    frame_sd = np.exp(rng.uniform(-1, 1, len(studies.FRAME_END)))
    voxel_sd = rng.uniform(0.2, 1.0, (3000, 1))
    tacs = rng.dirichlet([2, 2, 2], 3000) @ basis_tacs
    tacs += voxel_sd * frame_sd * rng.normal(size=tacs.shape)
    profile = studies.fit_with_blood(tacs, **FAST_OPTIONS).learned["noise_profile"]
    assert profile["source"] == "scan"
    np.testing.assert_allclose(profile["relative_sd"], frame_sd / np.median(frame_sd), rtol=0.15)


def test_first_frame_of_zeros_does_not_dominate_weights():
    tac, vd = studies.solve_ode(*TWO_TISSUES, vb=0.05, delay=10)
    tacs = studies.add_noise(tac, 0.1, 400)
    tacs[:, 0] = 0
    assert np.median(studies.fit_with_blood(tacs).vd) == pytest.approx(vd, rel=0.05)


def test_weights_override_noise_profile_and_zero_excludes_frame():
    tacs = studies.add_noise(TAC, 0.1, 300)
    frame_mask = np.arange(len(studies.FRAME_END)) != 20
    expected = studies.fit_with_blood(
        tacs[:, frame_mask],
        weight=studies.FRAME_WEIGHTS[frame_mask],
        **select_frame_times(frame_mask),
    )
    tacs[:, 20] = np.nan
    actual = studies.fit_with_blood(tacs, weight=studies.FRAME_WEIGHTS * frame_mask)
    assert actual.learned["noise_profile"]["source"] == "weights"
    np.testing.assert_array_equal(actual.vd, expected.vd)


def test_noise_does_not_lower_rate_bound():
    tac, _ = studies.solve_ode(0.3, 0.03, vb=0.05)
    result = studies.fit_with_blood(studies.add_noise(tac, 0.6, 2000), **FAST_OPTIONS)
    assert sum_slow_bound_probabilities(result) < 0.15


def test_slow_washout_lowers_rate_bound():
    tac, vd = studies.solve_ode(0.3, 0.006, vb=0.05)
    result = studies.fit_with_blood(studies.add_noise(tac, 0.03, 300))
    assert sum_slow_bound_probabilities(result) > 0.95
    assert result.learned["slowest_rate"] < 0.006
    assert np.median(result.vd) == pytest.approx(vd, rel=0.05)


def test_slow_second_tissue_lowers_rate_bound():
    tac, vd = studies.solve_ode(0.25, 0.15, (0.04, 0.012), vb=0.04)
    # The SD of this estimate over seeds is 0.02%.
    assert studies.fit_with_blood(tac).vd == pytest.approx(vd, rel=0.001)
    result = studies.fit_with_blood(studies.add_noise(tac, 0.1, 500))
    assert np.mean((result.vd_lower < vd) & (vd < result.vd_upper)) > 0.8


def test_bone_in_mask_does_not_lower_rate_bound():
    bone_tac, _ = studies.solve_ode(0.02, 0.001)
    tacs = np.vstack([studies.add_noise(TAC, 0.1, 1000), studies.add_noise(bone_tac, 0.1, 150)])
    assert sum_slow_bound_probabilities(studies.fit_with_blood(tacs, **FAST_OPTIONS)) < 0.15


def test_irreversible_tracer_is_reported_and_flags_every_voxel():
    tac, _ = studies.solve_ode(0.1, 0.13, (0.06, 1e-9), vb=0.04)
    result = studies.fit_with_blood(studies.add_noise(tac, 0.1, 500))
    assert result.flag_counts["prior_limited"] == 500
    assert result.warning_codes[0] == WarningCode.UNSUITED_MODEL
    assert result.diagnostics[0] == IrreversibleKinetics("V_D")


@pytest.mark.parametrize("k2, is_too_short", [(0.03, True), (0.5, False)])
def test_short_scan_is_flagged_unless_tracer_has_washed_out(k2, is_too_short):
    tac, _ = studies.solve_ode(0.3, k2, vb=0.05)
    result = studies.fit_with_blood(studies.add_noise(tac, 0.02, 4), end_time=2700)
    assert (WarningCode.SHORT_SCAN in result.warning_codes) == is_too_short
    assert np.all(result.flags & Flag.PRIOR_LIMITED) == is_too_short


def test_scan_that_starts_late_gets_zero_delay_and_no_unit_error():
    tac, vd = studies.solve_ode(*TWO_TISSUES, vb=0.04)
    is_late = studies.FRAME_START >= 300
    result = studies.fit_with_blood(tac[is_late], **select_frame_times(is_late))
    assert result.learned["delay"] == 0
    assert result.warning_codes[0] == WarningCode.ARRIVAL_UNSEEN
    assert result.vd_lower < vd < result.vd_upper


def test_blood_before_time_zero_contributes_to_input():
    tac, vd = studies.solve_ode(*TWO_TISSUES, vb=0.04, delay=-20)
    result = studies.fit_with_blood(tac, blood_time=studies.BLOOD_TIME - 20)
    assert result.vd == pytest.approx(vd, rel=0.001)


@pytest.mark.parametrize("factor, factor_text", [(1000, "1,000"), (1e-3, "1,000"), (37, "37")])
def test_unit_mismatch_is_rejected(factor, factor_text):
    with pytest.raises(InputError, match=f"factor of {factor_text} apart"):
        studies.fit_with_blood(factor * TAC)
