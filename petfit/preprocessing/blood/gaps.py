"""Detect long gaps between blood samples, and interpolate across them.

After its peak, a blood curve is convex, so linear interpolation across a long gap overestimates its
area. Such a gap is filled with a power law, C(t) = a t^b, through the samples at its ends. A gap's
length is the ratio of its end time to its start time, since blood changes with the log of time.
"""

from typing import NamedTuple, override

import numpy as np

from petfit.data.recording import BloodQuantity
from petfit.data.series import Series
from petfit.diagnostics import Diagnostic, WarningCode
from petfit.errors import InputError
from petfit.numerics.arrays import Array

# Protocols double the time between samples, and linear interpolation then errs by a few per cent.
_MAX_LINEAR_TIME_RATIO = 2.0
# From this ratio on, the interpolation is a pure power law. Between the two it is a blend.
_MIN_POWER_LAW_TIME_RATIO = 3.0
# A shorter interval does not count as a gap, however early it is.
_MIN_GAP_SECONDS = 60.0
# Linear interpolation between this many points follows a power law to under 1% at a ratio of 20.
_POINTS_PER_GAP = 24

# A gap gives a warning if it exceeds both this time ratio and this fraction of the input's area.
_WARNING_TIME_RATIO = 4.2
_WARNING_AREA_FRACTION = 0.12
# It is an error if it exceeds both of these.
_ERROR_TIME_RATIO = 8.0
_ERROR_AREA_FRACTION = 0.25

# An interval beside the highest sample may hide the bolus if it lasts this long, and is also this
# many times the interval on the other side.
_MIN_PEAK_GAP_SECONDS = 40.0
_MIN_PEAK_INTERVAL_RATIO = 3.5
# A later peak is that of an infusion, which is too broad to be missed.
_MAX_BOLUS_PEAK_SECONDS = 150.0


class TimeInterval(NamedTuple):
    """The period between two samples, in seconds."""

    start: float
    end: float


class _Gap(NamedTuple):
    """A long interval between two samples after the peak. Times are in seconds."""

    start: float
    end: float
    area_fraction: float  # of the curve's area up to the end of the scan

    def exceeds(self, time_ratio: float, area_fraction: float) -> bool:
        """Return whether end / start exceeds `time_ratio`, and its area exceeds `area_fraction`."""
        return self.end / self.start > time_ratio and self.area_fraction > area_fraction


class GapAtPeak(Diagnostic, frozen=True):
    """The peak of a blood curve may lie between two samples."""

    code = WarningCode.BLOOD_GAP
    quantity: BloodQuantity
    start: float
    end: float

    @override
    def describe(self) -> str:
        return (
            f"{self.quantity.capitalize()} has no sample from {self.start:g} to {self.end:g} s, "
            "where its peak may lie. K1 and V_D may be too high."
        )


class GapInterpolated(Diagnostic, frozen=True):
    """Much of a blood curve's area lies in a gap between two samples."""

    code = WarningCode.BLOOD_GAP
    quantity: BloodQuantity
    start: float
    end: float
    area_fraction: float

    @override
    def describe(self) -> str:
        return (
            f"{self.quantity.capitalize()} has no sample from {self.start:g} to {self.end:g} s, "
            f"where {self.area_fraction:.0%} of its area lies. A power of time bridges that gap."
        )


def interpolate_gaps(series: Series) -> Series:
    """Return `series` with points on a power law added in each long gap after its peak.

    Its times are in seconds from the injection.
    """
    times = [series.time]
    values = [series.value]
    for i in _find_gap_starts(series):
        start, end = series.time[i : i + 2]
        gap_time = np.geomspace(start, end, _POINTS_PER_GAP)[1:-1]
        power_law = np.geomspace(series.value[i], series.value[i + 1], _POINTS_PER_GAP)[1:-1]
        blend_width = _MIN_POWER_LAW_TIME_RATIO - _MAX_LINEAR_TIME_RATIO
        weight = min((end / start - _MAX_LINEAR_TIME_RATIO) / blend_width, 1.0)
        times.append(gap_time)
        values.append(weight * power_law + (1 - weight) * series.interpolate(gap_time))
    time = np.concatenate(times)
    order = np.argsort(time)
    return Series(time[order], np.concatenate(values)[order])


def validate_gaps(quantity: BloodQuantity, series: Series, scan_end: float) -> None:
    """Raise InputError if a gap in `series` is too long to interpolate.

    Its times and `scan_end` are in seconds from the injection.
    """
    for gap in _measure_gaps(series, scan_end):
        if gap.exceeds(_ERROR_TIME_RATIO, _ERROR_AREA_FRACTION):
            raise InputError(
                f"{quantity} has no sample from {gap.start:g} to {gap.end:g} s, where "
                f"{gap.area_fraction:.0%} of its area lies. That gap is too long to interpolate. "
                "Add samples, or accept an interpolated curve with --extend-blood."
            )


def check_gaps(quantity: BloodQuantity, series: Series, scan_end: float) -> list[Diagnostic]:
    """Return a warning for each gap in `series` that may hide its peak or much of its area.

    Its times and `scan_end` are in seconds from the injection.
    """
    diagnostics: list[Diagnostic] = []
    if peak_gap := find_gap_at_peak(series):
        diagnostics.append(GapAtPeak(quantity, peak_gap.start, peak_gap.end))
    diagnostics += [
        GapInterpolated(
            quantity=quantity, start=gap.start, end=gap.end, area_fraction=gap.area_fraction
        )
        for gap in _measure_gaps(series, scan_end)
        if gap.exceeds(_WARNING_TIME_RATIO, _WARNING_AREA_FRACTION)
    ]
    return diagnostics


def find_gap_at_peak(series: Series) -> TimeInterval | None:
    """Return the interval beside the highest sample if it could hide a higher peak, or None."""
    peak_index = int(series.value.argmax())
    is_interior = 0 < peak_index < len(series.time) - 1
    if not is_interior or series.time[peak_index] > _MAX_BOLUS_PEAK_SECONDS:
        return None
    interval_before, interval_after = np.diff(series.time[peak_index - 1 : peak_index + 2])
    shorter, longer = sorted((interval_before, interval_after))
    if longer < max(_MIN_PEAK_GAP_SECONDS, _MIN_PEAK_INTERVAL_RATIO * shorter):
        return None
    start_index = peak_index - 1 if interval_before > interval_after else peak_index
    return TimeInterval(float(series.time[start_index]), float(series.time[start_index + 1]))


def _measure_gaps(series: Series, scan_end: float) -> list[_Gap]:
    """Return each long gap with its fraction of the interpolated curve's area."""
    interpolated = interpolate_gaps(series)
    gaps = []
    for i in _find_gap_starts(series):
        start, end = series.time[i : i + 2]
        limits = np.minimum([start, end, scan_end], scan_end)
        area_at_start, area_at_end, total_area = interpolated.integrate(limits)
        area_fraction = (area_at_end - area_at_start) / total_area
        gaps.append(_Gap(float(start), float(end), float(area_fraction)))
    return gaps


def _find_gap_starts(series: Series) -> Array:
    """Return the index of the sample before each long gap after the peak."""
    start = series.time[:-1]
    end = series.time[1:]
    is_long = (start > 0) & (end > _MAX_LINEAR_TIME_RATIO * start)
    is_long &= end - start > _MIN_GAP_SECONDS
    is_after_peak = np.arange(len(start)) >= series.value.argmax()
    is_positive = (series.value[:-1] > 0) & (series.value[1:] > 0)
    return np.flatnonzero(is_long & is_after_peak & is_positive)
