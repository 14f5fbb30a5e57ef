"""The joint fit of occupancy and V_ND to two scans' regional estimates."""

import numpy as np

from petfit.analysis.occupancy import fit_occupancy
from petfit.data.estimate import Estimate

VND = 1.5
RELATIVE_SHARED_SD = 0.03


def draw_estimate(true_vd, rng):
    """Return a noisy estimate of `true_vd`, with unequal independent errors and a shared one."""
    independent_sd = np.geomspace(0.01, 0.1, len(true_vd)) * true_vd
    shared_factor = rng.normal(1, RELATIVE_SHARED_SD)
    value = rng.normal(true_vd * shared_factor, independent_sd)
    return Estimate(value, independent_sd, RELATIVE_SHARED_SD * true_vd)


def is_in_interval(true_value, quantiles):
    _, lower, upper = quantiles
    return lower < true_value < upper


def test_fit_occupancy_intervals_cover_with_unequal_and_shared_errors():
    rng = np.random.default_rng(0)
    is_covered = []
    for occupancy in np.linspace(0.3, 0.85, 60):
        specific_volume = rng.uniform(1, 8, 12)
        baseline = draw_estimate(VND + specific_volume, rng)
        blocked = draw_estimate(VND + (1 - occupancy) * specific_volume, rng)
        fit = fit_occupancy(baseline, blocked)
        is_covered.append([is_in_interval(occupancy, fit.occupancy), is_in_interval(VND, fit.vnd)])
        assert fit.uneven_probability < 0.9
    coverage = np.mean(is_covered, axis=0)
    assert np.all((coverage >= 0.8) & (coverage < 1))


def test_fit_occupancy_detects_two_occupancies():
    rng = np.random.default_rng(0)
    specific_volume = np.linspace(2, 8, 12)
    unoccupied_fraction = np.where(np.arange(12) % 2, 0.25, 0.65)
    baseline = draw_estimate(VND + specific_volume, rng)
    blocked = draw_estimate(VND + unoccupied_fraction * specific_volume, rng)
    assert fit_occupancy(baseline, blocked).uneven_probability > 0.9
