"""Transfer the errors that a whole scan shares from its representative TACs to its voxels.

The errors of the input and the model discrepancy affect every voxel, but a voxel is too noisy to
reveal them. So voxels are fitted with the errors' posterior mean as a fixed correction, and their
intervals are then widened by the uncertainty that the representative TACs show.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from petfit.data.input_function import InputFunction
from petfit.estimation.representative_tacs import RepresentativeFit, RepresentativeTacs
from petfit.models.noise.covariance import ErrorModel
from petfit.models.priors.rate_bounds import MinRateDistribution
from petfit.numerics.arrays import Array

# The correction shrinks to 1 below this fraction of the peak, since a ratio is undefined before the
# tracer arrives.
_MIN_PEAK_FRACTION = 0.05


class SharedErrorTable(NamedTuple):
    """The outcome's shared error, tabulated at each representative TAC for interpolation."""

    outcome: Array  # the posterior medians, in ascending order
    # The rest are fractions of the outcome. The widths run from the median to the interval's ends.
    relative_sd: Array
    relative_lower_width: Array
    relative_upper_width: Array


@dataclass(frozen=True)
class SharedErrors:
    """The errors that all TACs of a scan share."""

    model: ErrorModel  # regional TACs include it in their likelihood
    voxel_correction: Array  # for each frame, the factor by which the errors multiply a TAC
    voxel_error_table: SharedErrorTable


def estimate_shared_errors(
    representatives: RepresentativeTacs,
    rate_bounds: MinRateDistribution,
    input_function: InputFunction,
    corrects_voxels: bool,
) -> SharedErrors:
    """Fit the representative TACs, and derive the voxels' correction and shared uncertainty.

    Args:
        representatives: The TACs, which are relative to the input's peak.
        rate_bounds: The distribution of the lower bound on rates under which they are fitted.
        input_function: The input in the scan's unit, for the returned error model.
        corrects_voxels: If false, the correction is 1. That suits an input derived from a reference
            tissue, which was chosen to fit, and whose errors affect each tissue differently.
    """
    fits = representatives.fit_tacs(rate_bounds)
    error_model = replace(representatives.error_model, input_function=input_function)
    if corrects_voxels:
        correction = _estimate_correction(fits, error_model.discrepancy_sd)
    else:
        correction = np.ones(len(error_model.variance_model.frames))
    return SharedErrors(error_model, correction, _tabulate_shared_error(fits))


def _estimate_correction(fits: list[RepresentativeFit], discrepancy_sd: float) -> Array:
    """Return, for each frame, the posterior mean factor by which shared errors multiply a TAC."""
    mean_errors = []
    predicted_tacs = []
    for fit in fits:
        modes = fit.errors.stack_shared_modes(discrepancy_sd)
        residual = fit.whitened.compute_residual(fit.posteriors)
        weighted_residual = fit.whitened.matrix @ (fit.errors.weights * residual)
        mean_errors.append(modes @ (modes.T @ weighted_residual) / fit.errors.noise_sd**2)
        predicted_tacs.append(fit.errors.tac - fit.whitened.invert_whitening(residual))
    activity = np.sum(predicted_tacs, axis=0)
    min_activity = _MIN_PEAK_FRACTION * activity.max()
    return 1 + np.sum(mean_errors, axis=0) * activity / (activity**2 + min_activity**2)


def _tabulate_shared_error(fits: list[RepresentativeFit]) -> SharedErrorTable:
    """Scale each TAC's posterior SD and interval down to the part that is due to shared errors."""
    rows = []
    for fit in fits:
        summary = fit.posteriors.summary
        lower, median, upper = summary.averaged_quantiles[0].astype(float)
        order_probabilities = summary.probability[0]
        order_means = summary.mean_outcome[0]
        mean = order_probabilities @ order_means
        variance = order_probabilities @ (summary.outcome_variance[0] + (order_means - mean) ** 2)
        shared_fraction = 1 - fit.whitened.compute_independent_variance_fraction(fit.posteriors)
        scale = np.sqrt(shared_fraction) / (median + 1e-30)
        rows.append(
            [median, scale * np.sqrt(variance), scale * (median - lower), scale * (upper - median)]
        )
    return SharedErrorTable(*np.array(sorted(rows)).T)
