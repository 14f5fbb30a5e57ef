"""Fit a smooth parent fraction to a few noisy measurements.

The curve is a penalised (Whittaker) smoother of z = logit(fraction) against log time. It minimises

    sum_i w_i^2 (z(t_i) - logit(f_i))^2 + lambda * sum_j (second difference of z at j)^2

on a grid, with the smoothing parameter lambda chosen by restricted maximum likelihood (REML). As
lambda grows, z becomes a straight line, which is the usual Hill curve. The curve need not start at
1, and may rise before it falls.
"""

from collections.abc import Iterator
from typing import NamedTuple, override

import numpy as np
from scipy.special import expit, logit, softmax

from petfit.data.series import Series
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError
from petfit.numerics.arrays import Array

# Noise may carry a measured fraction five percentage points outside its range.
MAX_PARENT_FRACTION = 1.05
_MIN_PARENT_FRACTION = -0.05
_MAX_PERCENTAGE = 105
# A parent fraction starts high, so the largest value of a percentage is never under this.
_MIN_PEAK_PERCENTAGE = 5

# The input's tail is proportional to the extrapolated fraction, so the samples must span this
# fraction of the scan.
_MIN_SAMPLED_FRACTION = 0.4
# Less than this gives a warning.
_WARNING_SAMPLED_FRACTION = 0.6
# A later first sample gives a warning, since the trend of late samples does not predict the minutes
# in which the input peaks.
_WARNING_FIRST_SAMPLE_SECONDS = 330.0
_MAX_FIRST_SAMPLE_SECONDS = 1000.0
# The fraction changes slowly, so a fall and then a rise of this size indicate a wrong sample.
_MAX_REBOUND = 0.2
# A fraction that rises by more than this, which is beyond noise, and ends above this proportion of
# its maximum, is that of the metabolites.
_MAX_NET_RISE = 0.05
_NEAR_MAXIMUM_PROPORTION = 0.9

# Keeps the logarithm finite at time 0.
_TIME_OFFSET_SECONDS = 120.0
# Keeps the logit of a fraction of 0 or 1 finite.
_LOGIT_MARGIN = 0.002
# Fewer samples cannot separate noise from shape, so they are interpolated.
_MIN_SMOOTHED_SAMPLE_COUNT = 5
# This many values come from a fitted curve, since each measured one takes a chromatogram.
_PREFITTED_SAMPLE_COUNT = 100
# The fitted curve is linear between these points. The fit's time grows with their cube.
_GRID_POINT_COUNT = 120
# Between time 0 and the first sample.
_EARLY_POINT_COUNT = 10
# Three per decade, from a curve that interpolates the samples to one that is nearly straight.
_SMOOTHING_PARAMETERS = np.geomspace(1e-4, 1e5, 28)
# Added to w, so that a fraction near 0 or 1 keeps some weight in the fit.
_MIN_ROOT_WEIGHT = 0.02

# A few samples estimate their own variance poorly, so it has a prior: the typical SD of HPLC, with
# the weight of this many samples.
_PRIOR_SD = 0.02
_PRIOR_SAMPLE_COUNT = 2
# The error is smooth, so it needs fewer points than the curve.
_COVARIANCE_GRID_POINT_COUNT = 30


class FractionStartsLate(Diagnostic, frozen=True):
    """The parent fraction was not measured while the input peaks."""

    code = WarningCode.FRACTION_EXTRAPOLATED
    first_sample_time: float

    @override
    def describe(self) -> str:
        return (
            f"The parent fraction is first measured at {self.first_sample_time:g} s, and is taken "
            "as 1 at time 0."
        )


class FractionEndsEarly(Diagnostic, frozen=True):
    """The parent fraction is extrapolated over much of the scan."""

    code = WarningCode.FRACTION_EXTRAPOLATED
    last_sample_time: float

    @override
    def describe(self) -> str:
        return f"The parent fraction is extrapolated beyond {self.last_sample_time:g} s."


class _PenalisedFit(NamedTuple):
    """The smoother's solution for one smoothing parameter."""

    logits: Array  # on the grid
    precision: Array  # of `logits`, if the weighted samples have unit variance
    penalised_rss: float  # the minimised objective
    log_determinant_ratio: float  # log(det(precision) / det(penalty)), REML's complexity term


def fit_parent_fraction(
    samples: Series, scan_end: float, *, smooth: bool, allow_long_gaps: bool, log: ProcessingLog
) -> Series:
    """Return the parent fraction over the scan, between 0 and 1.

    Args:
        samples: The measurements, as fractions or percentages, in seconds from the injection.
        scan_end: In seconds from the injection.
        smooth: Whether to fit a curve. Otherwise the samples are interpolated linearly.
        allow_long_gaps: Whether to accept samples that cover little of the scan.
        log: Receives the steps and warnings.

    Raises:
        InputError: The samples are too few, or do not resemble a parent fraction.
    """
    time = np.maximum(samples.time, 0)
    fractions = _convert_to_fractions(samples.value)
    if _is_percentage(samples.value):
        log.add_step("The parent fraction is read as a percentage.")
    _validate_coverage(time, scan_end, allow_long_gaps)
    _validate_shape(time, fractions)
    if time[0] > _WARNING_FIRST_SAMPLE_SECONDS:
        log.add_diagnostics(FractionStartsLate(float(time[0])))
        time = np.append(0.0, time)
        fractions = np.append(1.0, fractions)
    if time[-1] < _WARNING_SAMPLED_FRACTION * scan_end:
        log.add_diagnostics(FractionEndsEarly(float(time[-1])))
    if not smooth or _is_already_smooth(fractions):
        log.add_step("Plasma is multiplied by the parent fraction, linear between samples.")
        return Series(time, fractions)

    offset_grid = np.geomspace(
        time[0] + _TIME_OFFSET_SECONDS,
        max(scan_end, time[-1]) + _TIME_OFFSET_SECONDS,
        _GRID_POINT_COUNT,
    )
    smoothed = Series(
        offset_grid - _TIME_OFFSET_SECONDS, _smooth_fractions(time, fractions, np.log(offset_grid))
    )
    curve = _extend_to_time_zero(smoothed, time[0])
    max_residual = np.abs(np.interp(time, smoothed.time, smoothed.value) - fractions).max()
    log.add_step(
        f"Plasma is multiplied by a parent fraction fitted to {len(samples.time)} samples. "
        f"It starts at {curve.value[0]:.2f}, and its largest residual is {max_residual:.3f}."
    )
    return curve


def estimate_fraction_covariance(samples: Series, edges: Array) -> Array:
    """Return the covariance of the fitted parent fraction's relative error in each time interval.

    It is averaged over the posterior of the smoothing parameter.

    Args:
        samples: The measurements, as fractions or percentages, in seconds from the injection.
        edges: Of the intervals, in seconds, shape (interval_count + 1,).

    Returns:
        Shape (interval_count, interval_count). It is zero if the samples are already smooth.
    """
    fractions = np.clip(_convert_to_fractions(samples.value), _LOGIT_MARGIN, 1 - _LOGIT_MARGIN)
    interval_count = len(edges) - 1
    if _is_already_smooth(fractions):
        return np.zeros((interval_count, interval_count))
    log_time = np.log(np.maximum(samples.time, 0) + _TIME_OFFSET_SECONDS)
    log_midpoints = np.log((edges[1:] + edges[:-1]) / 2 + _TIME_OFFSET_SECONDS)
    log_grid = np.linspace(
        np.log(_TIME_OFFSET_SECONDS),
        max(log_time[-1], log_midpoints[-1]),
        _COVARIANCE_GRID_POINT_COUNT,
    )
    fits = list(_generate_penalised_fits(log_time, fractions, log_grid))

    degrees_of_freedom = len(log_time) - 2 + _PRIOR_SAMPLE_COUNT
    prior_rss = _PRIOR_SAMPLE_COUNT * _PRIOR_SD**2
    variances = np.array([fit.penalised_rss + prior_rss for fit in fits]) / degrees_of_freedom
    complexities = np.array([fit.log_determinant_ratio for fit in fits])
    probabilities = softmax(-(degrees_of_freedom * np.log(variances) + complexities) / 2)
    # The variance is itself uncertain, which gives the errors the variance of Student's t.
    variances *= degrees_of_freedom / max(degrees_of_freedom - 2, 1)

    mean_logits = probabilities @ np.array([fit.logits for fit in fits])
    logit_covariance = np.zeros((len(log_grid), len(log_grid)))
    for probability, variance, fit in zip(probabilities, variances, fits, strict=True):
        deviation = fit.logits - mean_logits
        within_fit = variance * np.linalg.inv(fit.precision)
        logit_covariance += probability * (within_fit + np.outer(deviation, deviation))
    # The derivative of log(fraction) with respect to its logit is 1 - fraction.
    jacobian = np.column_stack(
        [np.interp(log_midpoints, log_grid, row) for row in np.diag(expit(-mean_logits))]
    )
    return jacobian @ logit_covariance @ jacobian.T


def _is_percentage(values: Array) -> bool:
    """Return whether the largest of `values` is at least `_MIN_PEAK_PERCENTAGE`."""
    return bool(values.max() >= _MIN_PEAK_PERCENTAGE)


def _is_already_smooth(fractions: Array) -> bool:
    """Return whether `fractions` are constant, or so many that they come from a fitted curve."""
    return len(fractions) >= _PREFITTED_SAMPLE_COUNT or bool(np.ptp(fractions) == 0)


def _convert_to_fractions(values: Array) -> Array:
    """Return fractions or percentages as fractions in [0, 1], or raise InputError if neither."""
    is_ambiguous = MAX_PARENT_FRACTION < values.max() < _MIN_PEAK_PERCENTAGE
    if values.min() < _MIN_PARENT_FRACTION or values.max() > _MAX_PERCENTAGE or is_ambiguous:
        raise InputError(
            f"the parent fraction runs from {values.min():g} to {values.max():g}, which is neither "
            "0 to 1 nor a percentage. Check the column."
        )
    if not _is_percentage(values):
        return np.clip(values, 0, 1)
    if values[0] == 1:
        raise InputError("the parent fraction starts at 1 but goes on in percent. Use one scale.")
    return np.clip(values / 100, 0, 1)


def _validate_coverage(time: Array, scan_end: float, allow_long_gaps: bool) -> None:
    """Raise InputError if the sample times cover too little of the scan."""
    first_interval = np.diff(time)[:1]  # empty if there is one sample
    covers_start = time[0] <= _MAX_FIRST_SAMPLE_SECONDS and np.all(first_interval <= scan_end / 2)
    covers_scan = covers_start and time[-1] >= _MIN_SAMPLED_FRACTION * scan_end
    if np.ptp(time) < 1 or not (covers_scan or allow_long_gaps):
        raise InputError(
            f"the parent fraction has {len(time)} value(s), from {time[0]:g} to {time[-1]:g} s, "
            f"too few for a scan of {scan_end:g} s. Add more, or give --end-time or --extend-blood."
        )


def _validate_shape(time: Array, fractions: Array) -> None:
    """Raise InputError if `fractions` rise overall, or rebound abruptly after a fall."""
    has_risen = fractions[-1] > fractions[0] + _MAX_NET_RISE
    if has_risen and fractions[-1] > _NEAR_MAXIMUM_PROPORTION * fractions.max():
        raise InputError(
            "the parent fraction rises with time, so it looks like the metabolites' fraction. "
            "Give 1 minus these values."
        )
    has_fallen = np.maximum.accumulate(fractions)[:-1] - fractions[:-1] > _MAX_REBOUND
    is_rebound = has_fallen & (np.diff(fractions) > _MAX_REBOUND)
    if is_rebound.any():
        i = is_rebound.argmax()
        raise InputError(
            f"the parent fraction falls to {fractions[i]:.2f} at {time[i]:g} s and then jumps to "
            f"{fractions[i + 1]:.2f}. One of the two is wrong; correct or remove it."
        )


def _extend_to_time_zero(curve: Series, first_sample_time: float) -> Series:
    """Extrapolate a falling `curve` linearly back to time 0, and hold a rising one constant."""
    if not first_sample_time:
        return curve
    fall_rate = max((curve.value[0] - curve.value[1]) / (curve.time[1] - curve.time[0]), 0.0)
    early_time = np.linspace(0, first_sample_time, _EARLY_POINT_COUNT, endpoint=False)
    early_values = np.minimum(curve.value[0] + fall_rate * (first_sample_time - early_time), 1.0)
    return Series(np.append(early_time, curve.time), np.append(early_values, curve.value))


def _smooth_fractions(time: Array, fractions: Array, log_grid: Array) -> Array:
    """Return the smoothed fraction on `log_grid`, which is log(time + `_TIME_OFFSET_SECONDS`).

    After the last sample, the logit continues along its last slope, unless that is rising.
    """
    log_time = np.log(time + _TIME_OFFSET_SECONDS)
    fractions = np.clip(fractions, _LOGIT_MARGIN, 1 - _LOGIT_MARGIN)
    if len(time) < _MIN_SMOOTHED_SAMPLE_COUNT:
        from scipy.interpolate import PchipInterpolator  # slow to import

        unique_time, first_indices = np.unique(time, return_index=True)
        interpolator = PchipInterpolator(unique_time, fractions[first_indices])
        grid_time = np.clip(np.exp(log_grid) - _TIME_OFFSET_SECONDS, time[0], time[-1])
        logits = logit(interpolator(grid_time))
        last_slope = np.diff(logit(fractions))[-1] / max(np.diff(log_time)[-1], 1e-3)
    else:
        logits = _fit_logits_by_reml(log_time, fractions, log_grid)
        last_slope = np.interp(log_time[-1], log_grid, np.gradient(logits, log_grid))
    logits = np.interp(np.minimum(log_grid, log_time[-1]), log_grid, logits)
    return expit(logits + min(last_slope, 0.0) * np.maximum(log_grid - log_time[-1], 0))


def _fit_logits_by_reml(log_time: Array, fractions: Array, log_grid: Array) -> Array:
    """Return the logits on `log_grid` for the smoothing parameter of highest REML likelihood."""
    degrees_of_freedom = len(log_time) - 2

    def compute_deviance(fit: _PenalisedFit) -> float:
        return degrees_of_freedom * np.log(fit.penalised_rss + 1e-12) + fit.log_determinant_ratio

    return min(_generate_penalised_fits(log_time, fractions, log_grid), key=compute_deviance).logits


def _generate_penalised_fits(
    log_time: Array, fractions: Array, log_grid: Array
) -> Iterator[_PenalisedFit]:
    """Yield the smoother's solution for each of `_SMOOTHING_PARAMETERS`."""
    identity = np.eye(len(log_grid))
    # By the delta method, an error in a fraction f is f (1 - f) times the error in its logit.
    root_weights = fractions * (1 - fractions) + _MIN_ROOT_WEIGHT
    interpolation = np.column_stack([np.interp(log_time, log_grid, row) for row in identity])
    design = root_weights[:, None] * interpolation
    target = root_weights * logit(fractions)
    second_difference = np.diff(identity, 2, axis=0)
    for smoothing in _SMOOTHING_PARAMETERS:
        precision = design.T @ design + smoothing * second_difference.T @ second_difference
        logits = np.linalg.solve(precision, design.T @ target)
        rss = np.sum((design @ logits - target) ** 2)
        roughness = np.sum((second_difference @ logits) ** 2)
        log_determinant = np.linalg.slogdet(precision).logabsdet
        yield _PenalisedFit(
            logits=logits,
            precision=precision,
            penalised_rss=rss + smoothing * roughness,
            log_determinant_ratio=log_determinant - len(second_difference) * np.log(smoothing),
        )
