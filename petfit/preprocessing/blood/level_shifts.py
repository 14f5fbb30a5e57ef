"""Detect level shifts in a blood curve: changes between two samples that no physiology explains.

A shift marks either end of a stretch of wrong values, such as a dropout or a misplaced decimal
point, or a change of unit. The test is on log-log axes, against the time since the tracer arrived,
where the slope of a real blood curve is bounded.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from petfit.numerics.arrays import Array

# Between two samples, blood falls more slowly than this power of the time since it arrived.
_MAX_FALL_EXPONENT = 2.5
# Once it has fallen, it rises more slowly than this power.
_MAX_RISE_EXPONENT = 1.0
# A level shift exceeds those limits by at least this factor.
_MIN_SHIFT_FACTOR = 3.0
# It also exceeds this many median residuals, so that noise causes none.
_MIN_SHIFT_RESIDUALS = 7.0
# The time since arrival counts from this long before the first sample with tracer.
_TIME_OFFSET_SECONDS = 15.0
# The tracer has arrived once it exceeds this fraction of its peak.
_ARRIVAL_PEAK_FRACTION = 0.05
# The curve has fallen once it is under this fraction of its running maximum.
_FALLEN_FRACTION = 0.8


class LevelShifts(NamedTuple):
    """The level shifts of a curve, in the order of time. Both arrays have shape (shift_count,)."""

    indices: Array  # of the first sample after each shift
    signs: Array  # 1 for a rise and -1 for a fall


def find_level_shifts(time: Array, values: Array, noise_scale: Array) -> LevelShifts:
    """Return the changes between adjacent samples that are too abrupt for a blood curve.

    Args:
        time: In seconds and ascending, shape (sample_count,).
        values: The activity at `time`.
        noise_scale: The median absolute residual near each sample, or 0 where it is unknown.
    """
    running_maximum = np.maximum.accumulate(values)
    peak = median_filter(values, 3, mode="nearest").max(initial=0)
    indices = np.flatnonzero((values > 0) & (running_maximum > _ARRIVAL_PEAK_FRACTION * peak))
    if len(indices) < 3:
        return LevelShifts(indices[:0], indices[:0])

    log_change = np.diff(np.log(values[indices]))
    log_elapsed = np.diff(np.log(time[indices] - time[indices[0]] + _TIME_OFFSET_SECONDS))
    # Half a second difference is a sample's residual from the mean of its neighbours.
    noise_margin = _MIN_SHIFT_RESIDUALS * np.median(np.abs(np.diff(log_change))) / 2
    margin = max(np.log(_MIN_SHIFT_FACTOR), noise_margin)
    has_fallen = (values < _FALLEN_FRACTION * running_maximum)[indices[:-1]]
    is_fall = log_change < -_MAX_FALL_EXPONENT * log_elapsed - margin
    is_rise = (log_change > _MAX_RISE_EXPONENT * log_elapsed + margin) & has_fallen
    min_difference = _MIN_SHIFT_RESIDUALS * noise_scale[indices[1:]]
    is_shift = (is_fall | is_rise) & (np.abs(np.diff(values[indices])) > min_difference)
    return LevelShifts(indices[1:][is_shift], np.sign(log_change[is_shift]))


def find_shifted_samples(time: Array, values: Array, noise_scale: Array) -> Array:
    """Return the indices of the samples between a level shift and the next one that reverses it.

    The arguments are those of `find_level_shifts`. The result is empty if it would hold half the
    samples or more, since the others are then the wrong ones.
    """
    indices, signs = find_level_shifts(time, values, noise_scale)
    shifted: list[int] = []
    i = 0
    while i + 1 < len(indices):
        if signs[i] == signs[i + 1]:
            i += 1
        else:
            shifted.extend(range(indices[i], indices[i + 1]))
            i += 2
    return np.array(shifted if 2 * len(shifted) < len(values) else [], int)
