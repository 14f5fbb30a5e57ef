"""Outcomes that are derived from V_D or Ki: BP_ND, CMRglc and V_D / f_P."""

import numpy as np
import pytest

from scripts import binding
from tests import studies


def test_reference_ratio_cancels_error_of_manual_blood_samples():
    scores = [binding.score_ratio_fit(seed) for seed in range(8)]
    bp_error, coverage, dvr_relative_sd, vd_relative_sd = np.mean(scores, axis=0)
    assert bp_error < 0.05
    assert coverage >= 0.8
    assert dvr_relative_sd < vd_relative_sd


def test_cmrglc_scales_ki_and_its_interval():
    tac, _ = studies.solve_ode(0.1, 0.13, (0.07, 1e-12), vb=0.05)
    result = studies.fit_with_blood(
        studies.add_noise(tac, 0.03, 1), config="irreversible", glucose=5.0, lumped_constant=0.8
    )
    true_ki = 0.035
    assert result.cmrglc == pytest.approx(100 * true_ki * 5 / 0.8, rel=0.03)
    assert result.cmrglc_upper / result.cmrglc == pytest.approx(result.ki_upper / result.ki)


def test_free_fraction_scales_vd_and_its_interval():
    tac, _ = studies.solve_ode(0.2, 0.1)
    result = studies.fit_with_blood(studies.add_noise(tac, 0.03, 1), free_fraction=0.04)
    np.testing.assert_allclose(result.vd_fp, 25 * result.vd, rtol=1e-6)
    np.testing.assert_allclose(result.vd_fp_lower, 25 * result.vd_lower, rtol=1e-6)
