"""Estimate the time of injection, which is time 0 for the input function and the frames."""

from collections.abc import Mapping
from typing import NamedTuple

from petfit.data.recording import ACTIVITY_QUANTITIES, BloodQuantity
from petfit.data.series import Series

# The tracer has arrived once it exceeds this fraction of its peak. Less may be background.
_ARRIVAL_PEAK_FRACTION = 0.1
# The earliest plausible arrival after the injection. Clocks that are started by hand can be late.
_MIN_ARRIVAL_SECONDS = -45.0
# The latest plausible baseline sample after the injection. An infusion line takes minutes to fill.
_MAX_BASELINE_SECONDS = 150.0
# From a vein in the arm to its artery.
_TYPICAL_TRANSIT_SECONDS = 15.0


class _Arrival(NamedTuple):
    """The sample times, in seconds, between which the tracer arrives."""

    last_baseline_time: float | None  # None if no sample precedes the tracer
    first_tracer_time: float


def estimate_injection_time(
    curves: Mapping[BloodQuantity, Series], declared_time: float | None
) -> float:
    """Return the time of injection on the files' clock, in seconds.

    This is `declared_time` if the tracer's arrival in `curves` is consistent with it, or else 0 if
    that is consistent. Otherwise it is a typical transit time before the arrival.
    """
    arrivals = [
        _find_arrival(curves[quantity]) for quantity in ACTIVITY_QUANTITIES if quantity in curves
    ]
    if not arrivals:
        return 0.0
    baseline_time, tracer_time = min(arrivals, key=lambda arrival: arrival.first_tracer_time)
    for candidate in (declared_time or 0.0, 0.0):
        if tracer_time - candidate >= _MIN_ARRIVAL_SECONDS and (
            baseline_time is None or baseline_time - candidate <= _MAX_BASELINE_SECONDS
        ):
            return candidate
    arrival_time = tracer_time if baseline_time is None else baseline_time
    return arrival_time - _TYPICAL_TRANSIT_SECONDS


def _find_arrival(series: Series) -> _Arrival:
    """Return the times of the last sample without tracer and of the first with it."""
    peak = series.value.max()
    arrival_index = int((series.value > _ARRIVAL_PEAK_FRACTION * peak).argmax())
    # A slow infusion crosses that threshold long after it begins, so the baseline's is lower.
    is_baseline = series.value[:arrival_index] <= _ARRIVAL_PEAK_FRACTION**2 * peak
    baseline_times = series.time[:arrival_index][is_baseline]
    last_baseline_time = float(baseline_times[-1]) if len(baseline_times) else None
    return _Arrival(last_baseline_time, float(series.time[arrival_index]))
