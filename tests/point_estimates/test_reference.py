"""Each reference-tissue method, on noise-free TACs for which its published equation is exact."""

import numpy as np
import pytest

from tests import studies
from tests.references import ONE_TISSUE, fit_with_reference, make_target_tacs

DVR = np.array([0.8, 1.2, 2.0, 4.0])
SUVR_WINDOW = (3750, 5130)


@pytest.fixture(scope="module")
def result():
    reference, tacs = make_target_tacs(ONE_TISSUE)
    return fit_with_reference(np.array(tacs), reference, point_estimates=True, suvr=SUVR_WINDOW)


@pytest.mark.parametrize("method", ["srtm", "srtm2", "mrtm2", "logan", "aicc"])
def test_method_recovers_dvr_of_one_tissue(result, method):
    np.testing.assert_allclose(result.maps[f"bp_{method}"] + 1, DVR, rtol=0.003)


def test_srtm_and_mrtm_recover_k2_prime(result):
    expected = {"srtm": ONE_TISSUE[1], "mrtm": ONE_TISSUE[1]}
    assert result.learned["reference"]["k2_prime"] == pytest.approx(expected, rel=0.02)


def test_suvr_weights_frames_by_overlap_with_window(result):
    reference, tacs = make_target_tacs(ONE_TISSUE)
    frame_of_second = np.searchsorted(studies.FRAME_END, np.arange(*SUVR_WINDOW) + 0.5)
    expected = np.array(tacs)[:, frame_of_second].sum(axis=1) / reference[frame_of_second].sum()
    np.testing.assert_allclose(result.suvr, expected, rtol=1e-5)


def test_patlak_recovers_slope_of_its_equation():
    reference = studies.solve_ode(0.1, 0.1)[0]
    frame_integrals = reference * studies.FRAME_DURATION / 60
    integral = np.cumsum(frame_integrals) - frame_integrals / 2
    tac = 0.012 * integral + 0.9 * reference
    result = fit_with_reference(
        tac, reference, config="irreversible", point_estimates=True, k2_prime=0.1
    )
    assert result.ki_patlak == pytest.approx(0.012, rel=1e-4)
