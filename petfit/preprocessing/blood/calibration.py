"""Cross-calibration of two recordings of one quantity, usually an autosampler and manual samples.

The calibration factor is the median ratio of the manual samples to the autosampler's local level,
after the peak. It is applied only if it is significant and rests on simultaneous samples. Otherwise
a disagreement gives a warning or an error.
"""

from typing import NamedTuple, override

import numpy as np

from petfit.data.recording import BloodQuantity, is_densely_sampled
from petfit.data.series import Series
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError
from petfit.numerics.arrays import Array

# A smaller factor between two recordings is within the scatter of samples.
_MIN_CALIBRATION_FACTOR = 1.08
# A larger factor indicates another unit, not a calibration error.
_MAX_CALIBRATION_FACTOR = 3.0
# Recordings that cannot be calibrated give a warning if they differ by more than this factor.
_WARNING_FACTOR = 1.12
# They are rejected if they differ by more than this one.
_ERROR_FACTOR = 1.3
# Standard errors that a log factor must exceed, so that noise almost never rescales a recording.
_MIN_Z_SCORE = 3.5
# Assumed for a manual sample, since there are too few to estimate it from.
_MANUAL_RELATIVE_SD = 0.03
# A median with this half-width ignores the dip that a manual draw leaves in the autosampler's line.
_WINDOW_SECONDS = 45.0
# Samples this soon after the peak are not compared, since a timing error there resembles a
# calibration error.
_PEAK_MARGIN_SECONDS = 30.0
# Across a longer gap, one recording's trend does not predict the other's level.
_MAX_GAP_SECONDS = 300.0


class RecordingRescaled(Diagnostic, frozen=True):
    """An autosampler's recording was scaled to simultaneous manual samples."""

    code = WarningCode.BLOOD_FILES_DIFFER
    quantity: BloodQuantity
    factor: float
    sample_count: int

    @override
    def describe(self) -> str:
        return (
            f"The densely sampled {self.quantity} is multiplied by {self.factor:.3f} to match "
            f"{self.sample_count} manual samples taken at the same time."
        )


class RecordingsDisagree(Diagnostic, frozen=True):
    """Two recordings of one quantity differ, and were merged without calibration."""

    code = WarningCode.BLOOD_FILES_DIFFER
    quantity: BloodQuantity
    factor: float  # the larger over the smaller

    @override
    def describe(self) -> str:
        return (
            f"Two files give {self.quantity} {self.factor:.2f} times apart where they meet. They "
            "are joined as they are; check their calibration."
        )


class _LocalLevel(NamedTuple):
    """A robust estimate of a noisy series at one time."""

    value: float
    relative_error: float  # the standard error over the value


def calibrate_dense_series(
    quantity: BloodQuantity, dense: Series, sparse: Series, log: ProcessingLog
) -> Series:
    """Return `dense`, scaled to the manual samples in `sparse` if they differ significantly.

    Raises:
        InputError: The two differ too much to be the same measurement, and cannot be calibrated.
    """
    tail_start = dense.time[dense.value.argmax()] + _PEAK_MARGIN_SECONDS
    is_in_tail = (sparse.time > tail_start) & (sparse.value > 0)
    manual = Series(sparse.time[is_in_tail], sparse.value[is_in_tail])
    is_simultaneous = is_densely_sampled(dense, manual.time)
    if is_simultaneous.any():
        simultaneous = Series(manual.time[is_simultaneous], manual.value[is_simultaneous])
        return _scale_to_samples(quantity, dense, simultaneous, tail_start, log)
    factor = _estimate_indirect_factor(dense, manual, tail_start)
    if factor is not None:
        log.add_diagnostics(*_check_agreement(quantity, factor))
    return dense


def _scale_to_samples(
    quantity: BloodQuantity, dense: Series, manual: Series, tail_start: float, log: ProcessingLog
) -> Series:
    """Scale `dense` to the simultaneous `manual` samples, if the factor is significant."""
    sample_count = len(manual.time)
    levels, relative_errors = np.array(
        [_estimate_local_level(dense, time, tail_start) for time in manual.time]
    ).T
    factor = float(np.median(manual.value / np.maximum(levels, 1e-300)))
    standard_error = np.sqrt(np.mean(relative_errors**2 + _MANUAL_RELATIVE_SD**2) / sample_count)
    if abs(np.log(factor)) < max(np.log(_MIN_CALIBRATION_FACTOR), _MIN_Z_SCORE * standard_error):
        return dense
    if sample_count < 2 or not 1 / _MAX_CALIBRATION_FACTOR < factor < _MAX_CALIBRATION_FACTOR:
        log.add_diagnostics(*_check_agreement(quantity, factor))
        return dense
    log.add_diagnostics(RecordingRescaled(quantity, factor, sample_count))
    return Series(dense.time, factor * dense.value)


def _estimate_local_level(series: Series, time: float, tail_start: float) -> _LocalLevel:
    """Return the median of `series` in a symmetric window around `time`, after `tail_start`."""
    half_width = min(_WINDOW_SECONDS, time - tail_start, series.time[-1] - time)
    window = series.value[np.abs(series.time - time) <= half_width]
    if len(window) < 3:
        return _LocalLevel(float(series.interpolate(np.array(time))), 0.0)
    # For Gaussian noise, a second difference has sqrt(6) times the SD, and a median magnitude of
    # 0.675 times that. A median's standard error is 1.25 times a mean's.
    noise_sd = np.median(np.abs(np.diff(window, 2))) / (0.675 * np.sqrt(6))
    level = float(np.median(window))
    return _LocalLevel(level, 1.25 * noise_sd / (np.sqrt(len(window)) * abs(level) + 1e-300))


def _estimate_indirect_factor(dense: Series, manual: Series, tail_start: float) -> float | None:
    """Return the ratio of `manual` to `dense`, interpolated or extrapolated to the same times.

    The result is None if all of `manual` follows `dense`, and either the gap is `_MAX_GAP_SECONDS`
    or longer, or `dense` has no tail after `tail_start` to extrapolate.
    """
    dense_end = dense.time[-1]
    is_overlapping = manual.time <= dense_end
    if is_overlapping.any():
        interpolated = dense.interpolate(manual.time[is_overlapping])
        factors = manual.value[is_overlapping] / np.maximum(interpolated, 1e-300)
        return float(np.median(factors[len(factors) // 2 :]))
    has_tail = len(dense.time) > 2 and dense_end > tail_start
    if has_tail and len(manual.time) and dense_end > manual.time[0] - _MAX_GAP_SECONDS:
        return _estimate_extrapolated_factor(dense, manual.time[0], manual.value[0], tail_start)
    return None


def _estimate_extrapolated_factor(
    dense: Series, sample_time: float, sample_value: float, tail_start: float
) -> float:
    """Return the factor by which a later sample lies outside the range that `dense` predicts.

    A falling curve that flattens must continue between its last level and its last exponential
    trend.
    """
    dense_end = dense.time[-1]
    window_start = max(dense_end - _WINDOW_SECONDS, min(tail_start, dense.time[-3]))
    in_window: Array = dense.time >= window_start
    log_values = np.log(np.maximum(dense.value[in_window], 1e-3 * dense.value.max()))
    log_slope, log_level = np.polyfit(dense.time[in_window] - dense_end, log_values, 1)
    log_trend = log_level + min(log_slope, 0) * (sample_time - dense_end)
    return float(sample_value / np.exp(np.clip(np.log(sample_value), log_trend, log_level)))


def _check_agreement(quantity: BloodQuantity, factor: float) -> list[Diagnostic]:
    """Warn of a moderate `factor` between two recordings, and raise InputError for a large one."""
    factor = max(factor, 1 / factor)
    if factor > _ERROR_FACTOR:
        raise InputError(
            f"two files give {quantity} {factor:.3g} times apart where they meet. Check that they "
            "are the same quantity, from one scan, with their units stated and one calibration."
        )
    return [RecordingsDisagree(quantity, factor)] if factor > _WARNING_FACTOR else []
