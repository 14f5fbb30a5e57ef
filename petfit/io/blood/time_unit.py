"""Parse a blood table's sample times, inferring an undeclared unit from the scan's duration.

The duration ratio is the time of the last sample divided by the end time of the scan.
"""

from pathlib import Path

import numpy as np

from petfit.data.frames import INPUT_CLIP_MAGNITUDE, Frames
from petfit.data.recording import ACTIVITY_QUANTITIES, BloodQuantity
from petfit.data.units import get_seconds_per_unit
from petfit.diagnostics import ProcessingLog
from petfit.errors import InputError
from petfit.io.bids.fields import Sidecar, parse_unit_field
from petfit.io.blood.blood_columns import SAMPLE_TIME_KEYS
from petfit.io.tables import Column, Table
from petfit.io.tissue.timing import get_pmod_unit
from petfit.numerics.arrays import Array

# An inferred unit must give a duration ratio in this range. The range spans less than a factor of
# 60, so at most one of seconds and minutes does.
_MIN_DURATION_RATIO = 0.2
_MAX_DURATION_RATIO = 2.5
# With --end-time the blood need only cover the fitted fraction of the scan, which scales the
# minimum ratio. This floor on the fraction keeps the range below a factor of 60.
_MIN_FITTED_FRACTION = 0.25
# This is 60 times the minimum ratio, so it detects seconds that are declared as minutes.
_MAX_DECLARED_DURATION_RATIO = 12.0
# Undeclared times are not taken as minutes if the activity would then peak later than this.
_MAX_PEAK_TIME_SECONDS = 600.0
# This quantile stands for the last time, so that one mistyped time does not reject a long table.
_LAST_TIME_QUANTILE = 0.99


def parse_sample_times(
    path: Path,
    table: Table,
    values: dict[BloodQuantity, Array],
    sidecar: Sidecar,
    frames: Frames,
    option_unit: str | None,
    log: ProcessingLog,
) -> Array:
    """Return each row's time in seconds. A sample with a start and an end is at their midpoint.

    Args:
        path: The table's file.
        table: A table with a time column, or with start and end columns.
        values: The measured quantities, of which the first locates the peak.
        sidecar: The table's sidecar, which may declare the unit.
        frames: The scan's frames.
        option_unit: The value of --blood-time-unit.
        log: Receives the unit that was used.

    Raises:
        InputError: The declared units conflict or are implausible, or no unit can be inferred.
    """
    time_columns = _find_time_columns(table)
    raw_times = [table.parse_numbers(column) for column in time_columns]
    time = np.clip(raw_times, -INPUT_CLIP_MAGNITUDE, INPUT_CLIP_MAGNITUDE).mean(axis=0)
    header_units = [column.unit for column in time_columns if column.unit != get_pmod_unit(table)]
    sidecar_unit = parse_unit_field(sidecar.get(time_columns[0].name.lower()))
    declared_units = [unit for unit in (*header_units, sidecar_unit, option_unit) if unit]
    if declared_units:
        _validate_declared_units(declared_units, time, frames.end[-1])
        unit = declared_units[0]
        log.add_step(f"The times are in {unit}, as stated.", path)
    else:
        unit = _infer_time_unit(path, time, values, frames)
        log.add_step(f"The times are in {unit}, which alone match the scan's length.", path)
    return time * get_seconds_per_unit(unit)


def _find_time_columns(table: Table) -> list[Column]:
    """Return the column of sample times, or else those of the starts and the ends."""
    if time_column := table.find_column(SAMPLE_TIME_KEYS):
        return [time_column]
    return [column for key in ("start", "end") if (column := table.find_column({key}))]


def _validate_declared_units(units: list[str], time: Array, last_frame_end: float) -> None:
    """Raise InputError if `units` conflict, or make the blood outlast the scan implausibly."""
    if len({get_seconds_per_unit(unit) for unit in units}) > 1:
        raise InputError(f"its time is stated as {' and as '.join(units)}. Correct the wrong one.")
    last_time = np.quantile(np.nan_to_num(time), _LAST_TIME_QUANTILE, method="lower")
    if last_time * get_seconds_per_unit(units[0]) > _MAX_DECLARED_DURATION_RATIO * last_frame_end:
        raise InputError(
            f"the blood runs to {last_time:g} {units[0]} but the scan to {last_frame_end:g} s. "
            "Check the time units of both."
        )


def _infer_time_unit(
    path: Path, time: Array, values: dict[BloodQuantity, Array], frames: Frames
) -> str:
    """Return "minutes" or "seconds", whichever makes `time` match the scan's duration.

    It raises InputError if neither unit matches, or if the peak is too late for minutes and seconds
    do not match.
    """
    last_time = np.nan_to_num(time).max()
    last_frame_end = frames.end[-1]
    fitted_fraction = frames.scan_end / last_frame_end
    min_ratio = _MIN_DURATION_RATIO * max(fitted_fraction, _MIN_FITTED_FRACTION)
    peak_time = _find_peak_time(time, values)
    matches_as_minutes = min_ratio <= 60 * last_time / last_frame_end <= _MAX_DURATION_RATIO
    if matches_as_minutes and 60 * peak_time < _MAX_PEAK_TIME_SECONDS:
        return "minutes"
    matches_as_seconds = min_ratio <= last_time / last_frame_end <= _MAX_DURATION_RATIO
    # BIDS prescribes seconds, and its autosampler files are shorter than any scan.
    is_short_bids_file = path.name.endswith("_blood.tsv") and last_time < last_frame_end
    if matches_as_seconds or is_short_bids_file:
        return "seconds"
    if matches_as_minutes:
        cause = (
            f"peaks at {peak_time:g} and ends at {last_time:g}, which could be seconds or minutes"
        )
    else:
        cause = (
            f"ends at {last_time:g}, which fits a scan of {last_frame_end:g} s neither as seconds "
            "nor as minutes"
        )
    raise InputError(f"the blood {cause}. Mark the unit, as in time[s], or give --blood-time-unit.")


def _find_peak_time(time: Array, values: dict[BloodQuantity, Array]) -> float:
    """Return the time of the first quantity's maximum, or 0 if that is not an activity."""
    quantity, first_values = next(iter(values.items()))
    if quantity not in ACTIVITY_QUANTITIES:
        return 0.0
    return float(time[np.nan_to_num(first_values).argmax()])
