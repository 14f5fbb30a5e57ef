"""Merge several recordings into one curve per quantity, and complete plasma and whole blood.

Each of plasma and whole blood fills the other's unsampled times, through their measured ratio.
"""

from collections.abc import Mapping
from typing import override

import numpy as np

from petfit.data.recording import ACTIVITY_QUANTITIES, BloodQuantity, is_densely_sampled
from petfit.data.series import Series
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError, Remedy
from petfit.numerics.arrays import Array
from petfit.preprocessing.blood.calibration import calibrate_dense_series
from petfit.preprocessing.blood.coverage import validate_peak_sampled

# The cleaned samples of one recording, or of several merged ones.
type BloodCurves = Mapping[BloodQuantity, Series]

# Before the peak, values under this fraction of it are too noisy to give a ratio.
_MIN_RATIO_PEAK_FRACTION = 0.2
# Plasma over whole blood is near 1. A median outside this range means a wrong unit or a percentage.
_MIN_MEDIAN_RATIO = 0.1
_MAX_MEDIAN_RATIO = 10
# The first ratio rests on one noisy sample, so its range is wider.
_MIN_FIRST_RATIO = 0.05
_MAX_FIRST_RATIO = 20


class WholeBloodMissing(Diagnostic, frozen=True):
    """No whole blood was measured, so plasma is used for the blood volume term."""

    code = WarningCode.NO_WHOLE_BLOOD

    @override
    def describe(self) -> str:
        return "No whole blood was given, so plasma stands in for it in the vB term."


def merge_recordings(recordings: list[BloodCurves], log: ProcessingLog) -> BloodCurves:
    """Merge the curves of several `recordings` into one series for each quantity.

    If no plasma-to-blood ratio was recorded, one is derived from any recording that has both.
    """
    merged = {}
    for quantity in BloodQuantity:
        series_list = [curves[quantity] for curves in recordings if quantity in curves]
        if series_list:
            merged[quantity] = _merge_series(quantity, series_list, log)
    # Plasma and whole blood from one tube give a better ratio than a tube and an autosampler do.
    ratios = []
    for curves in recordings:
        plasma = curves.get(BloodQuantity.PLASMA)
        whole_blood = curves.get(BloodQuantity.WHOLE_BLOOD)
        if plasma and whole_blood and (ratio := _compute_plasma_ratio(plasma, whole_blood)):
            ratios.append(ratio)
    if ratios:
        # The merging of the samples behind these ratios has been logged above.
        ratio = _merge_series(BloodQuantity.PLASMA_TO_BLOOD_RATIO, ratios, ProcessingLog())
        merged.setdefault(BloodQuantity.PLASMA_TO_BLOOD_RATIO, ratio)
    return merged


def complete_plasma(curves: BloodCurves, log: ProcessingLog) -> Series:
    """Return total plasma, adding whole blood times their ratio where only the latter was sampled.

    Raises:
        InputError: There is no plasma and no way to derive it, or the ratio is implausible.
    """
    plasma = curves.get(BloodQuantity.PLASMA)
    whole_blood = curves.get(BloodQuantity.WHOLE_BLOOD)
    if whole_blood and not (plasma and is_densely_sampled(plasma, whole_blood.time).all()):
        ratio = curves.get(BloodQuantity.PLASMA_TO_BLOOD_RATIO)
        if plasma and not ratio:
            ratio = _compute_plasma_ratio(plasma, whole_blood)
        if ratio:
            return _add_plasma_from_whole_blood(plasma, whole_blood, ratio, log)
    if plasma is None:
        advice = "Add plasma samples, or whole blood with a plasma-to-blood ratio, in this table or"
        raise InputError(
            "there is no plasma.",
            Remedy(
                default=f"{advice} with another --input.",
                bids=f"{advice} in another _blood.tsv of this scan.",
            ),
        )
    return plasma


def complete_whole_blood(whole_blood: Series | None, plasma: Series, log: ProcessingLog) -> Series:
    """Return whole blood, adding `plasma` over their ratio where only the latter was sampled.

    If there is no `whole_blood`, return `plasma` and log a warning.

    Raises:
        InputError: The ratio is implausible, or there is none and whole blood misses its peak.
    """
    if whole_blood is None or not whole_blood.value.any():
        log.add_diagnostics(WholeBloodMissing())
        return plasma
    ratio = _compute_plasma_ratio(plasma, whole_blood)
    if ratio is None:
        validate_peak_sampled(BloodQuantity.WHOLE_BLOOD, whole_blood)
        return whole_blood
    if not _MIN_FIRST_RATIO < ratio.value[0] < _MAX_FIRST_RATIO:
        raise InputError(
            f"plasma is {ratio.value[0]:.3g} times whole blood. State the unit of each column."
        )
    add_mask = (plasma.time < whole_blood.time[0]) | (plasma.time > whole_blood.time[-1])
    if len(plasma.time) > 2 * len(whole_blood.time):
        add_mask |= ~np.isin(plasma.time, whole_blood.time)
    time = plasma.time[add_mask]
    values = plasma.interpolate(time) / np.interp(time, ratio.time, ratio.value)
    return _insert_samples(whole_blood, time, values)


def _merge_series(quantity: BloodQuantity, series_list: list[Series], log: ProcessingLog) -> Series:
    """Merge the series of one `quantity` from several files into one series.

    The result starts as the longest in `series_list`. Each other series adds its samples at the
    times where the result is not densely sampled. For an activity, the result is first calibrated
    to that series by `calibrate_dense_series`, which raises InputError if they are incompatible.
    """
    merged, *others = sorted(series_list, key=lambda series: -len(series.time))
    for other in others:
        if quantity in ACTIVITY_QUANTITIES:
            merged = calibrate_dense_series(quantity, merged, other, log)
        add_mask = ~is_densely_sampled(merged, other.time)
        merged = _insert_samples(merged, other.time[add_mask], other.value[add_mask])
        log.add_step(f"{add_mask.sum()} samples of {quantity} are added from another file.")
    return merged


def _compute_plasma_ratio(plasma: Series, whole_blood: Series) -> Series | None:
    """Return plasma over whole blood where both are sampled and well above zero, or None."""
    time = plasma.time[is_densely_sampled(whole_blood, plasma.time)]
    plasma_values = plasma.interpolate(time)
    blood_values = whole_blood.interpolate(time)
    is_after_peak = time >= whole_blood.time[whole_blood.value.argmax()]
    is_high = blood_values > _MIN_RATIO_PEAK_FRACTION * whole_blood.value.max()
    is_usable = (is_after_peak | is_high) & (plasma_values > 0) & (blood_values > 0)
    if not is_usable.any():
        return None
    return Series(time[is_usable], plasma_values[is_usable] / blood_values[is_usable])


def _add_plasma_from_whole_blood(
    plasma: Series | None, whole_blood: Series, ratio: Series, log: ProcessingLog
) -> Series:
    """Add `whole_blood` times `ratio` to `plasma`, wherever plasma is not densely sampled."""
    median_ratio = np.median(ratio.value)
    if not _MIN_MEDIAN_RATIO < median_ratio < _MAX_MEDIAN_RATIO:
        raise InputError(
            f"plasma is {median_ratio:.3g} times whole blood. Check that each column states its "
            "unit, and that a ratio is not a percentage."
        )
    plasma = plasma or Series(np.empty(0), np.empty(0))
    add_mask = ~is_densely_sampled(plasma, whole_blood.time)
    log.add_step(
        f"{add_mask.sum()} plasma samples come from whole blood, through a plasma-to-blood ratio "
        f"of {ratio.value[0]:.2f} at first and {ratio.value[-1]:.2f} at last."
    )
    time = whole_blood.time[add_mask]
    values = whole_blood.value[add_mask] * np.interp(time, ratio.time, ratio.value)
    return _insert_samples(plasma, time, values)


def _insert_samples(series: Series, time: Array, values: Array) -> Series:
    """Return `series` with further samples, in the order of time."""
    combined_time = np.append(series.time, time)
    order = np.argsort(combined_time, kind="stable")
    return Series(combined_time[order], np.append(series.value, values)[order])
