"""Intervals and model orders of simulated tables. scripts/regional.py uses more seeds."""

from dataclasses import replace

import numpy as np
import pytest

from scripts import regional

CASES = dict(regional.generate_cases())
SEEDS = range(2000, 2008)


@pytest.mark.parametrize(
    "case_name, max_bias, min_coverage, max_half_width",
    [
        ("PBR28-like, exact blood", 3, 85, 7),
        ("PBR28-like, blood by hand", 5, 80, 15),
        ("Diprenorphine-like, one frame halved", 3, 85, 7),
        ("Slow binding, exact blood", 10, 80, 30),
        ("FDG-like Ki, blood by hand", 5, 80, 15),
    ],
)
def test_intervals_are_narrow_and_cover_truth(case_name, max_bias, min_coverage, max_half_width):
    """The limits are in per cent."""
    score = regional.score_case(CASES[case_name], SEEDS)
    assert abs(score.bias) < max_bias
    assert score.coverage >= min_coverage
    assert score.half_width < max_half_width


def test_coverage_with_manual_samples_is_low_without_shared_errors():
    case = replace(CASES["Diprenorphine-like, blood by hand"], noise=0.005)
    assert regional.score_case(case, SEEDS, shared_errors=False).coverage < 70


@pytest.mark.parametrize("kinetics", ["One tissue", "Two tissues", "Three tissues"])
def test_model_order_counts_distinct_tissues(kinetics):
    assert regional.score_case(CASES[f"{kinetics}, 1% noise"], SEEDS).order_accuracy >= 85


def test_shared_error_dominates_with_manual_samples_and_low_noise():
    case = replace(CASES["PBR28-like, blood by hand"], noise=0.005)
    result = regional.fit_table(case, 2000)[0]
    total_sd = np.hypot(result.vd_own_sd, result.vd_shared_sd)
    np.testing.assert_allclose(total_sd, result.vd_sd, rtol=1e-5)
    assert np.all(result.vd_shared_sd > 2 * result.vd_own_sd)
