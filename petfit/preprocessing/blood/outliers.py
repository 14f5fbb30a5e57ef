"""Remove blood samples that are not measurements: missing-value codes, false zeros and outliers.

The thresholds are set to catch gross errors, such as a misplaced decimal point, and to keep noise.
A removed sample becomes NaN, so rows keep their line numbers.
"""

from dataclasses import replace
from typing import override

import numpy as np
from scipy.ndimage import median_filter

from petfit.data.recording import (
    ACTIVITY_QUANTITIES,
    MAX_DENSE_INTERVAL_SECONDS,
    BloodQuantity,
    Recording,
)
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError
from petfit.numerics.arrays import Array, format_ranges
from petfit.numerics.change_points import (
    MIN_OUTLIER_TEST_SAMPLES,
    RunResiduals,
    compute_run_residuals,
    find_outlier_runs,
)
from petfit.preprocessing.blood.level_shifts import find_level_shifts, find_shifted_samples

# What tables commonly hold in place of a missing value.
_MISSING_VALUE_CODES = (-1, -9, -99, -999, -9999, -99999, -999.9, -99.9, -9.99)
# A zero that follows a value above this fraction of the peak was not measured. Others may be real.
_NEAR_ZERO_PEAK_FRACTION = 0.002

# An outlier differs from the line between its neighbours by at least this factor, which is halfway
# to a misplaced decimal point on a log scale. Measured samples differ by under 2.
_MIN_OUTLIER_FACTOR = 3.0
# This factor marks an outlier however noisy the rest appear, since one outlier among a few samples
# inflates the noise estimate.
_CERTAIN_OUTLIER_FACTOR = 5.0
# An outlier also lies outside its neighbours' range by this factor, since a steep fall can be far
# from their line and still lie between them.
_MIN_OUT_OF_RANGE_FACTOR = 1.3
# An outlier also exceeds this many median absolute residuals, which is 4.7 SDs.
_MIN_OUTLIER_RESIDUALS = 7.0
# Dense samples over which the noise is estimated.
_NOISE_WINDOW_SIZE = 31
# Three SDs of a parent fraction measured by HPLC.
_MIN_PARENT_FRACTION_RESIDUAL = 0.06
# A true peak exceeds its neighbours by under `_MIN_OUTLIER_FACTOR`, plus 1 for every this many
# seconds to the next sample.
_PEAK_ALLOWANCE_SECONDS = 5.0
# Samples on each side of the smoothed maximum that count as the peak.
_PEAK_HALF_WIDTH = 2
# Before the peak, a residual under this fraction of the peak is background noise.
_BACKGROUND_PEAK_FRACTION = 0.02
# Values under this fraction of the peak give a noisy ratio, and no noise is as large as it.
_HIGH_PEAK_FRACTION = 0.2
# A removal that changes the curve's area by less, as one autosampler count does, gives no warning.
_WARNING_AREA_FRACTION = 0.005


class OutliersRemoved(Diagnostic, frozen=True):
    """Samples of one column were removed as gross errors."""

    code = WarningCode.BLOOD_SAMPLE_ODD
    quantity: BloodQuantity
    line_numbers: tuple[int, ...]
    first_time: float
    first_value: float
    is_ratio_outlier: bool  # found by the plasma-to-blood ratio, and not by adjacent samples

    @override
    def describe(self) -> str:
        comparison = "the rest of its row" if self.is_ratio_outlier else "the samples beside it"
        return (
            f"{self.quantity.capitalize()} is left out of line(s) "
            f"{format_ranges(self.line_numbers)}: {self.first_value:.4g} at {self.first_time:g} s "
            f"is far from {comparison}, as after a misplaced decimal point. Correct or remove it."
        )


class PersistentLevelShift(Diagnostic, frozen=True):
    """A column changes level abruptly and does not return."""

    code = WarningCode.BLOOD_SAMPLE_ODD
    quantity: BloodQuantity
    line_number: int
    value_before: float
    value_after: float

    @override
    def describe(self) -> str:
        return (
            f"{self.quantity} steps from {self.value_before:.4g} to {self.value_after:.4g} at line "
            f"{self.line_number} and stays there, as after a change of unit or a misplaced decimal "
            "point. Correct or remove the samples on one side of it."
        )


def remove_missing_value_codes(recording: Recording, log: ProcessingLog) -> Recording:
    """Return `recording` with NaN in place of codes for a missing value, such as -999.

    This must precede any unit conversion, which would change the codes.
    """
    columns = {}
    for quantity, values in recording.columns.items():
        is_code = np.isin(values, _MISSING_VALUE_CODES)
        columns[quantity] = np.where(is_code, np.nan, values)
        if is_code.any():
            log.add_step(
                f"{quantity.capitalize()} has a code such as {values[is_code][0]:g} in line(s) "
                f"{format_ranges(recording.line_numbers[is_code])}, which is taken as not "
                "measured.",
                recording.name,
            )
    return replace(recording, columns=columns)


def remove_outliers(recording: Recording, log: ProcessingLog) -> Recording:
    """Return `recording` with NaN in place of false zeros and gross outliers.

    Its rows must be in the order of time.

    Raises:
        InputError: Manual samples shift to another level and stay there.
    """
    for quantity in recording.columns:
        recording = _remove_false_zeros(recording, quantity, log)
        for find_outliers in (_find_large_negatives, _find_shifted_stretches, _find_short_runs):
            rows = _find_measured_rows(recording, quantity)
            indices = find_outliers(
                quantity, recording.time[rows], recording.columns[quantity][rows]
            )
            recording = _remove_samples(recording, quantity, rows[indices], log)
        log.add_diagnostics(*_check_persistent_shift(recording, quantity))
    for plasma_quantity in (BloodQuantity.INPUT, BloodQuantity.PLASMA):
        pair = (plasma_quantity, BloodQuantity.WHOLE_BLOOD)
        if all(quantity in recording.columns for quantity in pair):
            rows = _find_ratio_outliers(*(recording.columns[quantity] for quantity in pair))
            for quantity in pair:
                recording = _remove_samples(recording, quantity, rows, log, is_ratio_outlier=True)
    return recording


def _remove_false_zeros(
    recording: Recording, quantity: BloodQuantity, log: ProcessingLog
) -> Recording:
    """Set to NaN the exact zeros in one column that cannot be measurements."""
    rows = _find_measured_rows(recording, quantity)
    values = recording.columns[quantity][rows]
    is_zero = values <= 0 if quantity == BloodQuantity.PLASMA_TO_BLOOD_RATIO else values == 0
    if quantity in ACTIVITY_QUANTITIES and len(values):
        indices = np.arange(len(values))
        last_nonzero_values = values[np.maximum.accumulate(np.where(is_zero, 0, indices))]
        is_zero &= indices > values.argmax()
        is_zero &= last_nonzero_values > _NEAR_ZERO_PEAK_FRACTION * values.max()
    if is_zero.any():
        log.add_step(
            f"{quantity.capitalize()} is zero in line(s) "
            f"{format_ranges(recording.line_numbers[rows[is_zero]])}, which is taken as not "
            "measured.",
            recording.name,
        )
    return _set_missing(recording, quantity, rows[is_zero])


def _remove_samples(
    recording: Recording,
    quantity: BloodQuantity,
    rows: Array,
    log: ProcessingLog,
    is_ratio_outlier: bool = False,
) -> Recording:
    """Set `rows` of one column to NaN, with a warning if that changes the curve's area or end."""
    if not len(rows):
        return recording
    cleaned = _set_missing(recording, quantity, rows)
    removal = OutliersRemoved(
        quantity=quantity,
        line_numbers=tuple(recording.line_numbers[rows].tolist()),
        first_time=float(recording.time[rows[0]]),
        first_value=float(recording.columns[quantity][rows[0]]),
        is_ratio_outlier=is_ratio_outlier,
    )
    cleaned_area = _integrate_column(cleaned, quantity)
    area_change = _integrate_column(recording, quantity) - cleaned_area
    includes_last_row = len(recording.time) - 1 in rows
    if includes_last_row or abs(area_change) > _WARNING_AREA_FRACTION * abs(cleaned_area):
        log.add_diagnostics(removal.add_source(recording.name))
    else:
        log.add_step(removal.describe(), recording.name)
    return cleaned


def _check_persistent_shift(recording: Recording, quantity: BloodQuantity) -> list[Diagnostic]:
    """Warn of an unreversed level shift in dense samples, and raise InputError for manual ones.

    Nothing is removed, since either side of the shift may be the wrong one. In an autosampler's
    recording, it is often just the end of the sampling.
    """
    rows = _find_measured_rows(recording, quantity)
    if quantity not in ACTIVITY_QUANTITIES or len(rows) < MIN_OUTLIER_TEST_SAMPLES:
        return []
    time = recording.time[rows]
    values = recording.columns[quantity][rows]
    shifts = find_level_shifts(time, values, _estimate_noise_scale(time, values))
    if not len(shifts.indices):
        return []
    index = shifts.indices[0]
    shift = PersistentLevelShift(
        quantity=quantity,
        line_number=int(recording.line_numbers[rows[index]]),
        value_before=float(values[index - 1]),
        value_after=float(values[index]),
    )
    if not _has_dense_neighbour(time)[index]:
        raise InputError(shift.describe())
    return [shift.add_source(recording.name)]


def _find_large_negatives(quantity: BloodQuantity, time: Array, values: Array) -> Array:
    """Return the indices of activities further below zero than background subtraction explains."""
    is_testable = quantity in ACTIVITY_QUANTITIES and len(values) >= MIN_OUTLIER_TEST_SAMPLES
    if not is_testable or values.max() <= 0:
        return np.empty(0, int)
    noise_limit = _MIN_OUTLIER_RESIDUALS * _estimate_noise_scale(time, values)
    return np.flatnonzero(values < -np.maximum(_HIGH_PEAK_FRACTION * values.max(), noise_limit))


def _find_shifted_stretches(quantity: BloodQuantity, time: Array, values: Array) -> Array:
    """Return the indices of activities between a level shift and its reversal."""
    if quantity not in ACTIVITY_QUANTITIES or len(values) < MIN_OUTLIER_TEST_SAMPLES:
        return np.empty(0, int)
    return find_shifted_samples(time, values, _estimate_noise_scale(time, values))


def _find_short_runs(quantity: BloodQuantity, time: Array, values: Array) -> Array:
    """Return the indices of short runs of samples that lie far from their neighbours."""
    return find_outlier_runs(
        len(values), lambda retained: _score_runs(quantity, time[retained], values[retained])
    )


def _score_runs(quantity: BloodQuantity, time: Array, values: Array) -> Array:
    """Return each run's outlier score, indexed like `RunResiduals`. Above 1 is an outlier."""
    indices = np.arange(len(values))
    smoothed = median_filter(values, 5, mode="nearest")
    residuals = compute_run_residuals(time, values)
    is_activity = quantity in ACTIVITY_QUANTITIES
    peak_index = int(smoothed.argmax())
    # A fraction or a ratio has no peak, so its tail is everything after the first sample.
    is_tail = indices > (peak_index + _PEAK_HALF_WIDTH if is_activity else 0)

    is_manual = is_tail & ~_has_dense_neighbour(time)
    scores = np.where(is_tail, _score_tail_runs(residuals, is_manual), 0.0)
    if is_activity:
        # Up to the peak, the curve is too sharp for a line, and a longer run is the bolus itself.
        scores[0, ~is_tail] = _score_early_samples(residuals, time, peak_index)[~is_tail]

    if quantity == BloodQuantity.PARENT_FRACTION:
        background = np.full(len(values), _MIN_PARENT_FRACTION_RESIDUAL)
    else:
        background = np.where(is_tail, 0.0, _BACKGROUND_PEAK_FRACTION * smoothed.max())
    noise_limit = _MIN_OUTLIER_RESIDUALS * _estimate_noise_scale(time, values)
    exceeds_noise = residuals.distance_outside_range > np.maximum(background, noise_limit)
    return np.where(exceeds_noise, scores, 0.0)


def _score_tail_runs(residuals: RunResiduals, is_manual: Array) -> Array:
    """Score runs by their distance from both the line between and the range of their neighbours.

    The threshold for the samples that `is_manual` marks rises with their scatter.
    """
    manual_residuals = np.abs(residuals.log_from_line[0, is_manual])
    manual_scatter = np.median(manual_residuals) if is_manual.any() else 0.0
    log_threshold = np.clip(
        np.where(is_manual, _MIN_OUTLIER_RESIDUALS * manual_scatter, 0.0),
        np.log(_MIN_OUTLIER_FACTOR),
        np.log(_CERTAIN_OUTLIER_FACTOR),
    )
    return np.minimum(
        np.abs(residuals.log_from_line) / log_threshold,
        np.abs(residuals.log_outside_range) / np.log(_MIN_OUT_OF_RANGE_FACTOR),
    )


def _score_early_samples(residuals: RunResiduals, time: Array, peak_index: int) -> Array:
    """Score single samples as spikes or dips, with an allowance for a sparsely sampled peak."""
    next_interval = np.append(np.diff(time), 0)
    is_near_peak = np.arange(len(time)) >= peak_index - _PEAK_HALF_WIDTH
    allowance = np.where(is_near_peak, next_interval, 0) / _PEAK_ALLOWANCE_SECONDS
    log_ratio = residuals.log_outside_range[0]
    spike_scores = log_ratio / np.log(_MIN_OUTLIER_FACTOR + allowance)
    dip_scores = -log_ratio / np.log(_MIN_OUTLIER_FACTOR)
    return np.maximum(spike_scores, dip_scores)


def _find_ratio_outliers(plasma: Array, whole_blood: Array) -> Array:
    """Return the rows near the peak whose plasma-to-blood ratio is far from the adjacent rows'.

    Within its own column, an outlier there can look like a sharp bolus.
    """
    rows = np.flatnonzero((plasma > 0) & (whole_blood > 0))
    if len(rows) < MIN_OUTLIER_TEST_SAMPLES:
        return rows[:0]
    is_high = plasma > _HIGH_PEAK_FRACTION * np.nanmax(plasma)
    is_high |= whole_blood > _HIGH_PEAK_FRACTION * np.nanmax(whole_blood)
    log_ratio = np.log(plasma[rows] / whole_blood[rows])
    residuals = np.abs(log_ratio - median_filter(log_ratio, 5, mode="mirror"))
    return rows[(residuals > np.log(_CERTAIN_OUTLIER_FACTOR)) & is_high[rows]]


def _estimate_noise_scale(time: Array, values: Array) -> Array:
    """Return the local median absolute residual at each dense sample, and 0 at manual samples.

    It is on a linear scale, since an autosampler's low counts can be negative.
    """
    is_dense = _has_dense_neighbour(time)
    noise_scale = np.zeros(len(values))
    if is_dense.sum() > 2:
        residuals = np.pad(np.abs(np.diff(values[is_dense], 2)) / 2, 1, "edge")
        noise_scale[is_dense] = median_filter(residuals, _NOISE_WINDOW_SIZE)
    return noise_scale


def _has_dense_neighbour(time: Array) -> Array:
    """Return whether each sample is as close to an adjacent one as an autosampler's are."""
    is_short_interval = np.diff(time) <= MAX_DENSE_INTERVAL_SECONDS
    return np.append(is_short_interval, False) | np.append(False, is_short_interval)


def _find_measured_rows(recording: Recording, quantity: BloodQuantity) -> Array:
    """Return the indices of the rows in which `quantity` is not NaN."""
    return np.flatnonzero(~np.isnan(recording.columns[quantity]))


def _set_missing(recording: Recording, quantity: BloodQuantity, rows: Array) -> Recording:
    """Return a copy of `recording` with NaN in these `rows` of one column."""
    values = recording.columns[quantity].copy()
    values[rows] = np.nan
    return replace(recording, columns=recording.columns | {quantity: values})


def _integrate_column(recording: Recording, quantity: BloodQuantity) -> float:
    """Return the trapezoidal area under the measured samples of one column."""
    rows = _find_measured_rows(recording, quantity)
    return float(np.trapezoid(recording.columns[quantity][rows], recording.time[rows]))
