"""Compiled mathematical functions of lanes, against numpy and SciPy."""

import numpy as np
import pytest
from scipy import stats

from petfit.jit.compiler import entry_point
from petfit.jit.lanes import LANES, reduce_max, reduce_sum, splat, view_rows, where
from petfit.jit.maths import exp, log
from petfit.sampling.proposal.logistic import compute_logistic_quantile


def apply_kernel(function, values):
    """Return `function` of the float32 `values`, computed in compiled code."""

    @entry_point
    def map_rows(source, target):
        for row in range(source.size // LANES):
            view_rows(target)[row] = function(view_rows(source)[row])

    results = np.empty_like(values)
    map_rows(values, results)
    return results


def test_exp_matches_numpy():
    x = np.linspace(-40, 40, 4096, dtype=np.float32)
    np.testing.assert_allclose(apply_kernel(exp, x), np.exp(x.astype(float)), rtol=3e-6)


def test_log_matches_numpy_including_near_one():
    x = np.r_[np.geomspace(1e-30, 1e30, 2048), np.linspace(0.99, 1.01, 2048)].astype(np.float32)
    np.testing.assert_allclose(apply_kernel(log, x), np.log(x.astype(float)), rtol=5e-7)


def test_reductions_accept_masked_and_mixed_operands():
    @entry_point
    def reduce_lanes(values):
        x = view_rows(values)[0]
        return reduce_sum(where((x > 2) & (x <= 5.0), x, 0.0)), reduce_max(3 - x)

    assert reduce_lanes(np.arange(LANES, dtype=np.float32)) == (12, 3)


@entry_point
def compute_quantiles(levels, centre, low, high, quantiles, densities):
    view_rows(quantiles)[0], view_rows(densities)[0] = compute_logistic_quantile(
        view_rows(levels)[0], splat(centre), splat(0.5), splat(low), splat(high)
    )


@pytest.mark.parametrize("centre, low, high", [(0, -1, 3), (-2.5, 0, 9), (40, 0, 100), (3, 0, 0.5)])
def test_truncated_logistic_matches_scipy(centre, low, high):
    levels = np.linspace(0.001, 0.999, LANES, dtype=np.float32)
    quantiles, densities = np.empty((2, LANES), np.float32)
    compute_quantiles(levels, float(centre), float(low), float(high), quantiles, densities)
    distribution = stats.logistic(centre, 0.5)
    mass = distribution.cdf(high) - distribution.cdf(low)
    actual_levels = (distribution.cdf(quantiles.astype(float)) - distribution.cdf(low)) / mass
    np.testing.assert_allclose(actual_levels, levels, atol=2e-5)
    np.testing.assert_allclose(densities, distribution.pdf(quantiles) / mass, rtol=1e-4)
