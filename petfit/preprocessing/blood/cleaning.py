"""Turn the rows of a blood recording into one sorted, validated series for each quantity."""

from dataclasses import replace
from typing import override

import numpy as np

from petfit.data.frames import MAX_INPUT_MAGNITUDE
from petfit.data.recording import MAX_BLOOD_SAMPLES, BloodQuantity, Recording
from petfit.data.series import Series
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError
from petfit.numerics.arrays import Array
from petfit.preprocessing.blood.outliers import remove_outliers

# A value is consistent with two neighbours if it lies within this factor of their range, which
# allows for noise.
_NEIGHBOUR_TOLERANCE_FACTOR = 1.2
# With more rows out of order than this fraction of the rows plus this count, a table is unsorted
# and not mistyped.
_MAX_MISTYPED_FRACTION = 0.1
_MAX_MISTYPED_EXTRA_COUNT = 2
# Replicates of one curve agree to this fraction of its peak, apart from at most this many. The
# rows of several scans in one table do not.
_REPLICATE_TOLERANCE_PEAK_FRACTION = 0.15
_MAX_DISCORDANT_REPLICATES = 4


class MistypedTime(Diagnostic, frozen=True):
    """A row was removed because its time appears to be mistyped."""

    code = WarningCode.BLOOD_TIME_TYPO
    line_number: int
    time: float

    @override
    def describe(self) -> str:
        return (
            f"Line {self.line_number} is left out: its time, {self.time:g} s, is out of order and "
            "breaks the curve, as a typo would."
        )


def clean_recording(recording: Recording, log: ProcessingLog) -> dict[BloodQuantity, Series]:
    """Return each column of `recording` that has samples, as a series sorted by time.

    Padding rows, rows with a mistyped time and outliers are removed, and replicates are averaged.

    Raises:
        InputError: A row is invalid, or the table seems to hold several scans.
    """
    if recording.is_image_derived or not recording.columns:
        return {
            quantity: Series(recording.time, values)
            for quantity, values in recording.columns.items()
        }
    _validate_rows(recording)
    recording = _select_rows(recording, _find_sample_rows(recording))
    recording = _remove_mistyped_times(recording, log)
    if np.any(np.diff(recording.time) <= 0):
        log.add_step("The rows are sorted, and repeats averaged.", recording.name)
    recording = _select_rows(recording, np.argsort(recording.time, kind="stable"))
    # Before outliers are removed, so that several scans cannot pass for one scan with outliers.
    _validate_replicates(recording)
    recording = remove_outliers(recording, log)
    _validate_replicates(recording)
    curves = {
        quantity: _average_replicates(recording.time, values)
        for quantity, values in recording.columns.items()
    }
    return {quantity: series for quantity, series in curves.items() if len(series.time)}


def _validate_rows(recording: Recording) -> None:
    """Raise InputError for too many rows, a value that is too large, or a sample without a time."""
    time = recording.time
    if len(time) > MAX_BLOOD_SAMPLES:
        raise InputError(f"has {len(time):,} blood samples; the limit is {MAX_BLOOD_SAMPLES:,}.")
    magnitudes = np.abs([time, *recording.columns.values()])
    is_too_large = np.any(magnitudes > MAX_INPUT_MAGNITUDE, axis=0)
    if is_too_large.any():
        line_number = recording.line_numbers[is_too_large.argmax()]
        raise InputError(f"line {line_number} has an infinite or absurd value. Correct it.")
    is_untimed = _has_nonzero_value(recording) & np.isnan(time)
    if is_untimed.any():
        line_number = recording.line_numbers[is_untimed.argmax()]
        raise InputError(f"line {line_number} has a sample but no time. Give it one or remove it.")


def _has_nonzero_value(recording: Recording) -> Array:
    """Return whether each row has a value other than 0 and NaN."""
    return np.any(np.nan_to_num(np.array(list(recording.columns.values()))) != 0, axis=0)


def _find_sample_rows(recording: Recording) -> Array:
    """Return the indices of the rows that are neither empty nor padding.

    Zeros before the tracer arrives are samples. Rows of zeros that repeat time 0 are padding.
    """
    time = recording.time
    has_value = ~np.isnan(list(recording.columns.values())).all(axis=0)
    repeats_time_zero = (time == 0) & (np.arange(len(time)) > 0)
    is_timed_sample = has_value & ~np.isnan(time) & ~repeats_time_zero
    return np.flatnonzero(_has_nonzero_value(recording) | is_timed_sample)


def _select_rows(recording: Recording, rows: Array) -> Recording:
    """Return a recording of only these `rows`, in their order."""
    return replace(
        recording,
        time=recording.time[rows],
        columns={quantity: values[rows] for quantity, values in recording.columns.items()},
        line_numbers=recording.line_numbers[rows],
    )


def _remove_mistyped_times(recording: Recording, log: ProcessingLog) -> Recording:
    """Remove the rows whose time is mistyped, judging by the recording's first column."""
    first_column = next(iter(recording.columns.values()))
    mistyped_rows = _find_mistyped_times(recording.time, first_column)
    for row in mistyped_rows:
        diagnostic = MistypedTime(int(recording.line_numbers[row]), float(recording.time[row]))
        log.add_diagnostics(diagnostic.add_source(recording.name))
    return _select_rows(recording, np.delete(np.arange(len(recording.time)), mistyped_rows))


def _find_mistyped_times(time: Array, values: Array) -> list[int]:
    """Return isolated out-of-order rows whose value fits their position and not their time.

    An out-of-order time that is over twice as late as any other is also mistyped.
    """
    previous_time = time[:-1]
    next_time = np.append(time[2:], np.inf)
    is_out_of_order = (time[1:] < previous_time) | (time[1:] > next_time)
    candidates = np.flatnonzero((previous_time < next_time) & is_out_of_order) + 1
    if len(candidates) > _MAX_MISTYPED_FRACTION * len(time) + _MAX_MISTYPED_EXTRA_COUNT:
        return []

    order = np.argsort(time, kind="stable")
    ranks = np.searchsorted(time[order], time[candidates])
    mistyped_rows = []
    for row, rank in zip(candidates, ranks, strict=True):
        earlier_rows = order[max(rank - 1, 0) : rank]
        later_rows = [other for other in order[rank : rank + 2] if other != row]
        time_neighbours = values[[*earlier_rows, *later_rows[:1]]]
        # The last row has only one neighbour, and a tail falls slowly.
        next_value = values[row + 1] if row + 1 < len(values) else values[row - 1] / 2
        row_neighbours = np.array([values[row - 1], next_value])
        fits_only_position = _is_within_range(values[row], row_neighbours) and not _is_within_range(
            values[row], time_neighbours
        )
        latest_other_row = order[-2] if order[-1] == row else order[-1]
        if fits_only_position or time[row] > 2 * time[latest_other_row]:
            mistyped_rows.append(int(row))
    return mistyped_rows


def _is_within_range(value: float, neighbours: Array) -> bool:
    """Return whether `value` lies in the range of `neighbours`, allowing for noise."""
    lower = neighbours.min() / _NEIGHBOUR_TOLERANCE_FACTOR
    upper = neighbours.max() * _NEIGHBOUR_TOLERANCE_FACTOR
    return bool(lower <= value <= upper)


def _validate_replicates(recording: Recording) -> None:
    """Raise InputError if many samples differ widely from the mean of those at the same time."""
    for quantity, column in recording.columns.items():
        is_measured = ~np.isnan(column)
        values = column[is_measured]
        means = _average_replicates(recording.time, column)
        deviations = values - means.value[np.searchsorted(means.time, recording.time[is_measured])]
        tolerance = _REPLICATE_TOLERANCE_PEAK_FRACTION * np.abs(values).max(initial=0)
        if np.sum(np.abs(deviations) > tolerance) > _MAX_DISCORDANT_REPLICATES:
            raise InputError(
                f"{quantity} has very different values at the same times, as if it held several "
                "scans. Give one scan's rows."
            )


def _average_replicates(time: Array, values: Array) -> Series:
    """Return the mean of the `values` at each distinct `time`, ignoring NaN."""
    is_measured = ~np.isnan(values)
    unique_time, groups = np.unique(time[is_measured], return_inverse=True)
    sums = np.bincount(groups, values[is_measured], len(unique_time))
    return Series(unique_time, sums / np.bincount(groups, minlength=len(unique_time)))
