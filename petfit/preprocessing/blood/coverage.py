"""Validate that a blood curve covers the peak and the scan, and extrapolate it if it ends early.

The extrapolation is a single exponential, fitted to the late samples by log-linear regression and
constrained not to rise.
"""

from typing import NamedTuple, override

import numpy as np

from petfit.data.recording import BloodQuantity
from petfit.data.series import Series
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError, Remedy
from petfit.numerics.arrays import Array

# Fewer samples cannot show a rise, a peak and a tail.
_MIN_SAMPLE_COUNT = 5
# The tracer has arrived once it exceeds this fraction of its peak. Less may be background.
_ARRIVAL_PEAK_FRACTION = 0.05
# A whole bolus can pass between two samples that are further apart than this.
_MAX_ARRIVAL_INTERVAL_SECONDS = 60.0
# After such an interval, a first sample with this fraction of the maximum counts as the highest,
# since a noisy later sample may exceed one that is already past the peak.
_NEAR_PEAK_FRACTION = 0.75

# Of the scan, after the last sample. An error in the extrapolated tail biases the outcome.
_MAX_EXTRAPOLATED_FRACTION = 0.25
# Less gives no warning, since the last sample is seldom drawn at the very end of the scan.
_WARNING_EXTRAPOLATED_FRACTION = 0.05
# Of the scan, even with --extend-blood. Blood that ends sooner is likely to be timed in minutes.
_MIN_SAMPLED_FRACTION = 0.1
# The tail is fitted to this fraction of the sampled time, or to three samples if that is more.
# Earlier samples fall faster than the tail does, and fewer would give a noisy slope.
_TAIL_TIME_FRACTION = 0.5
_MIN_TAIL_SAMPLE_COUNT = 3
_EXTRAPOLATED_POINT_COUNT = 20
# Keeps the exponential finite.
_MAX_EXPONENT = 600


class RequiredCoverage(NamedTuple):
    """The period that the blood curves must cover. Times are in seconds."""

    scan_end: float  # from the injection
    injection_time: float  # on the files' clock
    allows_long_gaps: bool  # whether --extend-blood lifts the limits on unsampled periods


class BloodExtrapolated(Diagnostic, frozen=True):
    """A blood curve ends well before the scan, and was extended by a fitted exponential."""

    code = WarningCode.BLOOD_EXTRAPOLATED
    quantity: BloodQuantity
    last_sample_time: float
    scan_end: float

    @override
    def describe(self) -> str:
        return (
            f"An exponential tail extends {self.quantity} from {self.last_sample_time:g} s to "
            f"{self.scan_end:g} s."
        )


def validate_peak_sampled(quantity: BloodQuantity, series: Series) -> None:
    """Raise InputError unless `series` has enough samples and includes the rise to its peak.

    Its times are in seconds from the injection.
    """
    sample_count = len(series.time)
    if sample_count < _MIN_SAMPLE_COUNT:
        raise InputError(
            f"{quantity} has {sample_count} samples; at least {_MIN_SAMPLE_COUNT} are needed."
        )
    peak = series.value.max()
    if peak <= 0:
        raise InputError(f"{quantity} is never above zero. Check that the column holds activity.")

    arrival_index = int(np.argmax(series.value > _ARRIVAL_PEAK_FRACTION * peak))
    arrival_time = series.time[arrival_index]
    arrival_value = series.value[arrival_index]
    previous_time = series.time[arrival_index - 1] if arrival_index else 0
    unsampled_seconds = arrival_time - previous_time
    if unsampled_seconds > _MAX_ARRIVAL_INTERVAL_SECONDS:
        is_peak_missed = arrival_value >= _NEAR_PEAK_FRACTION * peak
    else:
        is_peak_missed = arrival_index == 0 and arrival_time > 0 and arrival_value >= peak
    if is_peak_missed:
        advice = "Add the early samples, or the autosampler's file"
        raise InputError(
            f"{quantity} is highest at its first sample with tracer ({arrival_time:g} s), so its "
            "peak was missed and V_D would be too high.",
            Remedy(
                default=f"{advice} with another --input.",
                bids=f"{advice} as another _blood.tsv of this scan.",
            ),
        )


def extrapolate_to_scan(
    quantity: BloodQuantity, series: Series, coverage: RequiredCoverage, log: ProcessingLog
) -> Series:
    """Extend `series` back to zero at time 0, and to the end of the scan along an exponential.

    Its times are in seconds from the injection.

    Raises:
        InputError: The samples end too early to be extrapolated.
    """
    if series.time[0] > 0:
        series = Series(np.append(0.0, series.time), np.append(0.0, series.value))
    last_time = series.time[-1]
    if last_time >= coverage.scan_end:
        return series
    _validate_extrapolation(quantity, last_time, coverage)

    unsampled_seconds = coverage.scan_end - last_time
    offsets = np.linspace(0, unsampled_seconds, _EXTRAPOLATED_POINT_COUNT + 1)[1:]
    tail_values = _predict_tail(series, offsets)
    extrapolation = BloodExtrapolated(quantity, float(last_time), coverage.scan_end)
    if unsampled_seconds > _WARNING_EXTRAPOLATED_FRACTION * coverage.scan_end:
        log.add_diagnostics(extrapolation)
    else:
        log.add_step(extrapolation.describe())
    return Series(np.append(series.time, last_time + offsets), np.append(series.value, tail_values))


def _validate_extrapolation(
    quantity: BloodQuantity, last_time: float, coverage: RequiredCoverage
) -> None:
    """Raise InputError if too much of the scan follows the last sample, at `last_time`."""
    scan_end = coverage.scan_end
    cause = (
        f"{quantity} ends at {last_time:g} s but the scan at {scan_end:g} s, too far to "
        "extrapolate."
    )
    if last_time < _MIN_SAMPLED_FRACTION * scan_end and quantity != BloodQuantity.WHOLE_BLOOD:
        advice = "Check whether its times are minutes, or add the manual samples"
        raise InputError(
            cause,
            Remedy(
                default=f"{advice} with another --input.",
                bids=f"{advice} as another _blood.tsv of this scan.",
            ),
        )
    is_too_long = scan_end - last_time > _MAX_EXTRAPOLATED_FRACTION * scan_end
    if is_too_long and not coverage.allows_long_gaps:
        max_end_time = int(coverage.injection_time + last_time / (1 - _MAX_EXTRAPOLATED_FRACTION))
        raise InputError(
            f"{cause} Shorten the scan with --end-time {max_end_time} or less, or accept a fitted "
            "tail with --extend-blood."
        )


def _predict_tail(series: Series, offsets: Array) -> Array:
    """Fit an exponential to the late samples, and evaluate it `offsets` seconds after the last."""
    last_time = series.time[-1]
    late_sample_count = int(np.sum(series.time >= (1 - _TAIL_TIME_FRACTION) * last_time))
    tail = slice(-max(_MIN_TAIL_SAMPLE_COUNT, late_sample_count), None)
    is_positive = series.value[tail] > 0
    relative_time = series.time[tail][is_positive] - last_time
    values = series.value[tail][is_positive]

    log_slope = 0.0
    level = series.value[-1]
    if len(values) > 1:
        log_slope = min(np.polyfit(relative_time, np.log(values), 1)[0], 0.0)
        unit_curve = np.exp(np.minimum(log_slope * relative_time, _MAX_EXPONENT))
        level = np.mean(values) / np.mean(unit_curve)
    return level * np.exp(log_slope * offsets)
