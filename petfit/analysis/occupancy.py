"""Estimate one occupancy and one non-displaceable volume from all the regions of two scans.

    blocked = V_ND + (1 - occupancy) (baseline - V_ND)

This is a Bayesian errors-in-variables (Deming) regression, evaluated on a grid. Each scan has an
independent error in each region, and an error that its regions share. Regions may also deviate
from the line, with an SD (the spread) that is marginalised. For BP_ND, V_ND is fixed at 0.

`fit_lassen_plot` is the usual least-squares estimate (Cunningham et al., 2010), for comparison.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from petfit.data.estimate import Estimate
from petfit.numerics.arrays import Array

_OCCUPANCY_GRID = (np.arange(500) + 0.5) / 500
_VND_GRID_SIZE = 400
# The SDs of the regions' deviations from the line, as fractions of their baseline values, and their
# prior probabilities. Partial volume effects and unequal non-specific binding cause a small spread
# even for a single target.
_SPREADS = np.array([0.005, 0.02, 0.05, 0.1, 0.2])
_SPREAD_PRIOR = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
# From this spread upwards, one occupancy no longer describes the regions.
MIN_UNEVEN_SPREAD = 0.05
# The fraction of a region's shared variance that is perfectly correlated across regions.
_CORRELATED_FRACTION = 0.9
# An error that is added to every value, as a fraction of it, since no region is known exactly.
_MIN_RELATIVE_SD = 0.002
# Errors are proportional to the true values, so the fit and the errors are updated alternately.
_ITERATION_COUNT = 3
_QUANTILE_LEVELS = (0.5, 0.05, 0.95)
_EPSILON = 1e-30  # prevents division by zero


@dataclass(frozen=True)
class OccupancyFit:
    """The posterior summary of an occupancy and its non-displaceable volume."""

    occupancy: Array  # the median, then the lower and upper ends of the 90% interval
    vnd: Array  # the same three quantiles of V_ND, in mL/cm^3; NaN for BP_ND
    uneven_probability: float  # that the spread is at least MIN_UNEVEN_SPREAD
    residuals: Array  # each region's blocked value minus the fit, in SDs


class LassenFit(NamedTuple):
    """The least-squares line of a Lassen plot."""

    occupancy: float  # the slope
    vnd: float  # the x-intercept, in mL/cm^3; NaN for BP_ND


class _LineProjection(NamedTuple):
    """The regions' values projected onto a fitted line. Both have shape (region_count,)."""

    specific_volumes: Array  # the baseline value minus V_ND, estimated from both scans
    standardised_residuals: Array


def fit_lassen_plot(baseline: Array, blocked: Array, is_binding: bool = False) -> LassenFit:
    """Regress `baseline - blocked` on `baseline`, which both have shape (region_count,).

    The values are V_D, or BP_ND if `is_binding`, in which case the line passes through the origin.
    """
    if is_binding:
        return LassenFit(float(baseline @ (baseline - blocked) / (baseline @ baseline)), np.nan)
    slope, intercept = np.polyfit(baseline, baseline - blocked, 1)
    return LassenFit(float(slope), float(-intercept / slope) if slope else np.nan)


def fit_occupancy(baseline: Estimate, blocked: Estimate, is_binding: bool = False) -> OccupancyFit:
    """Compute the joint posterior of the occupancy and V_ND, and summarise it.

    Args:
        baseline: Each region's value and errors before blocking, with shape (region_count,).
        blocked: The same regions' values and errors after blocking.
        is_binding: Whether the values are BP_ND, which has no V_ND to fit, instead of V_D.
    """
    vnd_grid = np.zeros(1) if is_binding else np.linspace(0, baseline.value.max(), _VND_GRID_SIZE)
    scaled_baseline = baseline
    scaled_blocked = blocked
    for _ in range(_ITERATION_COUNT):
        posterior = _compute_posterior(scaled_baseline, scaled_blocked, vnd_grid)
        occupancy = _compute_quantiles(_OCCUPANCY_GRID, posterior.sum(axis=(0, 2)))
        vnd = _compute_quantiles(vnd_grid, posterior.sum(axis=(0, 1)))
        projection = _project_onto_line(scaled_baseline, scaled_blocked, occupancy[0], vnd[0])
        fitted_baseline = vnd[0] + projection.specific_volumes
        fitted_blocked = vnd[0] + (1 - occupancy[0]) * projection.specific_volumes
        scaled_baseline = _rescale_errors(baseline, fitted_baseline, is_binding)
        scaled_blocked = _rescale_errors(blocked, fitted_blocked, is_binding)
    return OccupancyFit(
        occupancy=occupancy,
        vnd=np.full_like(vnd, np.nan) if is_binding else vnd,
        uneven_probability=float(posterior[_SPREADS >= MIN_UNEVEN_SPREAD].sum()),
        residuals=projection.standardised_residuals,
    )


def _compute_quantiles(grid: Array, probabilities: Array) -> Array:
    """Return the median, 5% and 95% quantiles of the distribution `probabilities` on `grid`."""
    return np.quantile(grid, _QUANTILE_LEVELS, weights=probabilities, method="inverted_cdf")


def _compute_posterior(baseline: Estimate, blocked: Estimate, vnd_grid: Array) -> Array:
    """Return the posterior probabilities, with shape (spread_count, occupancy_count, vnd_count).

    The likelihood's log-determinant is evaluated only at the best-fitting occupancy. So, as in
    Deming regression, an occupancy is not favoured for reducing the residual variance, but a
    spread is penalised for increasing it.
    """
    log_likelihoods = np.array(
        [
            _compute_log_likelihood(baseline, blocked, spread * baseline.value, vnd_grid)
            for spread in _SPREADS
        ]
    )
    unoccupied_fraction = 1 - _OCCUPANCY_GRID[logsumexp(log_likelihoods, axis=(0, 2)).argmax()]
    variances = _compute_residual_variance(
        baseline, blocked, unoccupied_fraction, np.outer(_SPREADS, baseline.value)
    )
    log_determinants = np.log(variances).sum(axis=1)
    spread_log_weights = np.log(_SPREAD_PRIOR) - log_determinants / 2
    return softmax(log_likelihoods + spread_log_weights[:, None, None])


def _compute_residual_variance(
    baseline: Estimate, blocked: Estimate, unoccupied_fraction: Array, spread_sd: Array
) -> Array:
    """Return the variance of each region's residual, excluding the perfectly correlated errors."""
    return (
        unoccupied_fraction**2 * _compute_uncorrelated_variance(baseline)
        + _compute_uncorrelated_variance(blocked)
        + spread_sd**2
        + _EPSILON
    )


def _compute_uncorrelated_variance(estimate: Estimate) -> Array:
    """Return the part of each region's variance that no other region shares, plus a floor."""
    return (
        estimate.independent_sd**2
        + (1 - _CORRELATED_FRACTION) * estimate.shared_sd**2
        + (_MIN_RELATIVE_SD * estimate.value) ** 2
    )


def _compute_log_likelihood(
    baseline: Estimate, blocked: Estimate, spread_sd: Array, vnd_grid: Array
) -> Array:
    """Return the log likelihood without its determinant, with shape (occupancy_count, vnd_count).

    The residual is `columns[0] + V_ND * columns[1]`. The last two columns are the scans' correlated
    errors, whose standard normal coefficients are integrated out by a Schur complement.
    """
    unoccupied_fraction = 1 - _OCCUPANCY_GRID[:, None]
    columns = np.stack(
        np.broadcast_arrays(
            blocked.value - unoccupied_fraction * baseline.value,
            unoccupied_fraction - 1,
            np.sqrt(_CORRELATED_FRACTION) * unoccupied_fraction * baseline.shared_sd,
            np.sqrt(_CORRELATED_FRACTION) * blocked.shared_sd,
        ),
        axis=1,
    )
    variance = _compute_residual_variance(baseline, blocked, unoccupied_fraction, spread_sd)
    gram = columns / variance[:, None] @ columns.swapaxes(1, 2)
    schur_complement = gram[:, :2, :2] - gram[:, :2, 2:] @ np.linalg.solve(
        gram[:, 2:, 2:] + np.eye(2), gram[:, 2:, :2]
    )
    vnd_powers = np.array([np.ones_like(vnd_grid), vnd_grid])
    return -0.5 * np.einsum("iv,oij,jv->ov", vnd_powers, schur_complement, vnd_powers)


def _project_onto_line(
    baseline: Estimate, blocked: Estimate, occupancy: float, vnd: float
) -> _LineProjection:
    """Project each region's (baseline, blocked) values onto the line of `occupancy` and `vnd`.

    The line is blocked = vnd + (1 - occupancy) (baseline - vnd). Each value moves in proportion to
    its variance.
    """
    unoccupied_fraction = 1 - occupancy
    baseline_variance = baseline.independent_sd**2 + baseline.shared_sd**2
    residual_variance = (
        unoccupied_fraction**2 * baseline_variance
        + blocked.independent_sd**2
        + blocked.shared_sd**2
        + _EPSILON
    )
    residuals = blocked.value - vnd - unoccupied_fraction * (baseline.value - vnd)
    baseline_shift = unoccupied_fraction * baseline_variance * residuals / residual_variance
    return _LineProjection(
        specific_volumes=baseline.value - vnd + baseline_shift,
        standardised_residuals=residuals / np.sqrt(residual_variance),
    )


def _rescale_errors(estimate: Estimate, fitted_values: Array, is_binding: bool) -> Estimate:
    """Make the errors proportional to the fitted volumes, changing them by at most a factor of 2.

    Errors that are proportional to the measured volumes would give low values too much weight.
    """
    offset = 1 if is_binding else 0  # BP_ND + 1 is the volume ratio
    ratio = (fitted_values + offset) / np.maximum(estimate.value + offset, _EPSILON)
    return estimate.scale_errors(np.clip(ratio, 0.5, 2))
