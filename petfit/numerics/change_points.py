"""Detect discontinuities in a smooth, positive curve: short runs of outliers, and jumps at a gap.

A run is up to `MAX_RUN_LENGTH` consecutive samples. Its residuals are measured against the sample
on each side of it, on log-log axes, where a power law is a straight line. Outlying runs are removed
by backward elimination: the worst first, after which the remaining samples are scored again.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from petfit.numerics.arrays import Array

# A longer run is as likely to be the true curve, with its neighbours as the outliers.
MAX_RUN_LENGTH = 3
# With fewer samples, no majority identifies an outlier.
MIN_OUTLIER_TEST_SAMPLES = 5

# Once more samples have been removed, the rest are no more reliable than the removed ones.
_MIN_RETAINED_FRACTION = 0.75
# Samples from a run's start that its score depends on, including those that extrapolate the curve.
_INFLUENCE_RADIUS = MAX_RUN_LENGTH + 4
# Divides the score of each run length, so that the shorter of two equally good explanations wins.
_RUN_LENGTH_PENALTIES = np.array([1.0, 1.3, 1.6])
# Divides the score of a run at either end. Its neighbours are all on one side, and may be wrong.
_END_RUN_PENALTY = 1.4
# As a fraction of the largest value. Smaller and negative values are raised to it for the log.
_RELATIVE_FLOOR = 1e-6
# A larger log ratio between two late samples is an abrupt change.
_ABRUPT_LOG_RATIO = np.log(1.25)
# Keeps the logarithm of the first time finite.
_TIME_OFFSET_SECONDS = 10.0

# On each side of a gap: enough to fit a slope through noise, and few enough that it is local.
_TREND_SAMPLE_COUNT = 4
# The factor allowed beyond what the slopes predict. Head motion between two runs of a scan changes
# a mask's mean by less, and decay-correcting F-18 to a time that is an hour off changes it by 1.46.
_MAX_JUMP_FACTOR = 1.25


class RunResiduals(NamedTuple):
    """How far each run of samples lies from the samples on either side of it.

    Each array has shape (MAX_RUN_LENGTH, sample_count), and is indexed by the run's length minus 1
    and by its first sample. It holds the run's residual of smallest magnitude, or 0 if the run's
    residuals differ in sign. A log ratio is positive if the run is too high.
    """

    log_from_line: Array  # the log ratio to the line between the neighbours, on log-log axes
    log_outside_range: Array  # the log ratio to the nearer neighbour; 0 if it lies between them
    distance_outside_range: Array  # the same as an absolute difference, in the values' unit


def find_outlier_runs(sample_count: int, score_runs: Callable[[Array], Array]) -> Array:
    """Return the sorted indices of the samples that belong to outlying runs.

    The worst runs are removed first, since they also make their neighbours look like outliers.

    Args:
        sample_count: The length of the curve.
        score_runs: Maps the indices of the retained samples to scores of shape
            (MAX_RUN_LENGTH, retained_count), indexed like `RunResiduals`. Above 1 is an outlier.
    """
    retained = np.arange(sample_count)
    while len(retained) >= max(MIN_OUTLIER_TEST_SAMPLES, _MIN_RETAINED_FRACTION * sample_count):
        scores = score_runs(retained)
        scores = np.where(scores > 1, scores / _RUN_LENGTH_PENALTIES[:, None], 0)
        scores[:, 0] /= _END_RUN_PENALTY
        scores[range(MAX_RUN_LENGTH), -1 - np.arange(MAX_RUN_LENGTH)] /= _END_RUN_PENALTY
        if not scores.any():
            break
        # Distant runs do not affect each other, so every local maximum of the score is removed at
        # once, and a long curve needs few iterations.
        padded_scores = np.pad(scores.max(axis=0), _INFLUENCE_RADIUS)
        windows = sliding_window_view(padded_scores, 2 * _INFLUENCE_RADIUS + 1)
        is_local_maximum = windows.argmax(axis=1) == _INFLUENCE_RADIUS
        starts = np.flatnonzero(scores.any(axis=0) & is_local_maximum)
        runs = [np.arange(start, start + scores[:, start].argmax() + 1) for start in starts]
        retained = np.delete(retained, np.concatenate(runs))
    return np.setdiff1d(np.arange(sample_count), retained)


def compute_run_residuals(time: Array, values: Array) -> RunResiduals:
    """Return the residuals of every run of samples from the samples on either side of it.

    `time` is in seconds and ascending. It and `values` have shape (sample_count,).
    """
    residuals_by_length = [
        _compute_fixed_length_residuals(time, values, run_length)
        for run_length in range(1, MAX_RUN_LENGTH + 1)
    ]
    return RunResiduals(*np.swapaxes(residuals_by_length, 0, 1))


def _compute_fixed_length_residuals(time: Array, values: Array, run_length: int) -> Array:
    """Return the three fields of `RunResiduals` for one run length, as shape (3, sample_count)."""
    sample_count = len(values)
    floor = _RELATIVE_FLOOR * np.abs(values).max() + 1e-300
    log_time = np.log(time - time[0] + _TIME_OFFSET_SECONDS)
    log_values = np.log(np.maximum(values, floor))

    starts = np.arange(sample_count - run_length + 1)
    members = starts + np.arange(run_length)[:, None]  # shape (run_length, run_count)
    before = np.where(starts > 0, starts - 1, run_length)
    after = np.minimum(starts + run_length, sample_count - 1)

    width = np.maximum(log_time[after] - log_time[before], 1e-12)
    position = np.clip((log_time[members] - log_time[before]) / width, 0, 1)
    line = log_values[before] + position * (log_values[after] - log_values[before])
    lower = np.tile(np.minimum(log_values[before], log_values[after]), (run_length, 1))
    upper = np.tile(np.maximum(log_values[before], log_values[after]), (run_length, 1))
    # The first run may rise from zero, and the last has no later neighbour.
    lower[:, 0] = -np.inf
    lower[:, -1], upper[:, -1] = _extrapolate_log_range(time, log_values, run_length)
    line[:, -1] = np.clip(log_values[members[:, -1]], lower[:, -1], upper[:, -1])

    nearest_in_range = np.clip(log_values[members], lower, upper)
    residuals = np.array(
        [
            log_values[members] - line,
            log_values[members] - nearest_in_range,
            values[members] - np.exp(nearest_in_range),
        ]
    )
    smallest = np.maximum(residuals.min(axis=1), 0) + np.minimum(residuals.max(axis=1), 0)
    smallest[2] = np.abs(smallest[2])
    return np.pad(smallest, ((0, 0), (0, run_length - 1)))


def _extrapolate_log_range(time: Array, log_values: Array, run_length: int) -> tuple[Array, Array]:
    """Return the lower and upper bounds that earlier samples put on the last `run_length` ones.

    A curve that levels off ends between its last level and its last exponential trend. Either of
    the two samples before the run may itself be an outlier, so each can anchor the extrapolation.
    """
    anchors = np.maximum(len(log_values) - run_length - np.array([[1], [2]]), 0)
    earlier = np.maximum(anchors - 2, 0)
    levels = log_values[anchors]
    slopes = (levels - log_values[earlier]) / np.maximum(time[anchors] - time[earlier], 1e-12)
    trends = levels + slopes * (time[-run_length:] - time[anchors])
    # The earlier anchor is less informative, so it counts only if the two differ abruptly.
    is_abrupt = np.abs(levels[0] - levels[1]) > _ABRUPT_LOG_RATIO
    anchor_count = 2 if is_abrupt.item() else 1
    bounds = np.array([trends, np.broadcast_to(levels, trends.shape)])[:, :anchor_count]
    return bounds.min(axis=(0, 1)), bounds.max(axis=(0, 1))


def find_jump_across_gap(
    time: Array, values: Array, valid_mask: Array, first_index: int
) -> float | None:
    """Return the factor by which a curve jumps across a gap, or None if its trends explain it.

    Across the gap, the curve may stay level or follow the exponential trend of either side.

    Args:
        time: The sample times, shape (sample_count,).
        values: The curve at `time`. Values that are not positive and finite are ignored.
        valid_mask: Which samples to use, shape (sample_count,).
        first_index: The index of the first sample after the gap.
    """
    indices = np.flatnonzero(valid_mask & (values > 0) & np.isfinite(values))
    before = indices[indices < first_index][-_TREND_SAMPLE_COUNT:]
    after = indices[indices >= first_index][:_TREND_SAMPLE_COUNT]
    if not (len(before) and len(after)):
        return None
    gap_duration = time[after[0]] - time[before[-1]]
    predicted_log_jumps = [0.0]
    for side in (before, after):
        if np.ptp(time[side]) > 0:
            log_slope = np.polyfit(time[side], np.log(values[side]), 1)[0]
            predicted_log_jumps.append(gap_duration * log_slope)
    jump = float(values[after[0]] / values[before[-1]])
    tolerance = np.log(_MAX_JUMP_FACTOR)
    if min(predicted_log_jumps) - tolerance <= np.log(jump) <= max(predicted_log_jumps) + tolerance:
        return None
    return jump
