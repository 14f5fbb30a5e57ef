"""Robust errors, against t errors on skewed noise and against normal errors on outliers."""

import numpy as np
import pytest

from tests import studies

TAC, VD = studies.solve_ode(0.3, 0.15, (0.06, 0.05), vb=0.05)


def test_robust_errors_avoid_bias_of_t_errors_under_skewed_noise():
    shape = np.maximum(4.0 * studies.FRAME_DURATION / 300, 1.5)
    tacs = TAC * np.random.default_rng(0).gamma(shape, 1 / shape, (3000, len(TAC)))
    robust_ratio = studies.fit_with_blood(tacs, errors="robust").vd.mean() / VD
    t_ratio = studies.fit_with_blood(tacs, errors="t").vd.mean() / VD
    assert robust_ratio == pytest.approx(1, abs=0.03)
    assert t_ratio < robust_ratio - 0.03


@pytest.mark.parametrize("row_count, noise", [(6, 0.015), (1500, 0.1)])
def test_outliers_change_vd_less_under_robust_than_normal_errors(row_count, noise):
    tacs = studies.add_noise(TAC, noise, row_count)
    row_indices = np.arange(0, row_count, 3)
    corrupt_tacs = tacs.copy()
    corrupt_tacs[row_indices, 24 + row_indices % 5] += 2 * TAC.max()
    clean_vd = studies.fit_with_blood(tacs).vd[row_indices]

    def measure_vd_change(**options):
        vd = studies.fit_with_blood(corrupt_tacs, **options).vd[row_indices]
        return np.median(np.abs(vd / clean_vd - 1))

    normal_change = measure_vd_change(errors="normal", shared_errors=False)
    assert measure_vd_change() < min(0.025, normal_change)
