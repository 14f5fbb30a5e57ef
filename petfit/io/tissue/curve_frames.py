"""Determine the frames of a table of TACs, which may give only their mid-times."""

import numpy as np

from petfit.config.input_options import InputOptions
from petfit.data.frames import FRAME_TOLERANCE_SECONDS, Frames
from petfit.data.units import get_seconds_per_unit, is_time_unit
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError, Remedy
from petfit.io.tables import Column, Table
from petfit.io.tissue import timing
from petfit.numerics.arrays import Array

# Two durations are equal within this fraction. It allows for mid-times rounded to 0.01 minutes.
_DURATION_RELATIVE_TOLERANCE = 0.1


class TimeOutsideFrame(Diagnostic, frozen=True):
    """A table's time column contradicts the frames file. Times are in seconds."""

    code = WarningCode.FILES_DISAGREE
    header: str
    frame_number: int  # counted from 1
    time: float
    frame_start: float
    frame_end: float

    def describe(self) -> str:
        """Return the frame's time according to each file."""
        return (
            f"The column {self.header!r} puts frame {self.frame_number} at {self.time:g} s, but "
            f"the frames file, which is used, has it from {self.frame_start:g} to "
            f"{self.frame_end:g} s. Check the frame times."
        )


def parse_tac_table_frames(
    table: Table, external_frames: Frames | None, options: InputOptions, log: ProcessingLog
) -> Frames:
    """Return one frame for each row of `table`.

    In order of precedence, they are the `external_frames` of a separate file, the table's start and
    end columns, or contiguous frames that are reconstructed from its mid-times.
    """
    row_count = len(table.line_numbers)
    if row_count > timing.MAX_FRAME_ROWS:
        raise InputError(f"has more rows than the limit of {timing.MAX_FRAME_ROWS:,}.")
    has_frame_columns = timing.has_frame_times({column.key for column in table.columns})
    if external_frames is not None:
        if len(external_frames) != row_count:
            raise InputError(
                f"has {row_count} rows for each curve, but its frames file gives "
                f"{len(external_frames)} frames. Give the times of exactly these rows."
            )
        if not has_frame_columns:
            log.add_diagnostics(*_check_mid_times(table, external_frames))
        return external_frames
    if has_frame_columns:
        return timing.parse_table_frames(table, options)
    column = _find_mid_time_column(table)
    if column is None:
        raise InputError("has no frame times.", _make_add_columns_remedy(timing.FRAME_HEADER))
    return _make_frames_from_mid_times(table, column, options.frame_time_unit, log)


def _find_mid_time_column(table: Table) -> Column | None:
    """Return the first column of mid-times, preferring one whose name cannot be a region's.

    The result is None if `table` has no such column.
    """
    columns = [column for column in table.columns if column.key in timing.MID_TIME_KEYS]
    return min(columns, key=lambda column: column.key in timing.AMBIGUOUS_TIME_KEYS, default=None)


def _check_mid_times(table: Table, frames: Frames) -> list[Diagnostic]:
    """Return a diagnostic for the first mid-time outside its frame, if the times have a unit."""
    column = _find_mid_time_column(table)
    if not (column and column.unit and is_time_unit(column.unit)):
        return []
    times = timing.parse_time_column(table, column, column.unit)
    is_early = times < frames.start - FRAME_TOLERANCE_SECONDS
    is_late = times > frames.end + FRAME_TOLERANCE_SECONDS
    outside_indices = np.flatnonzero(is_early | is_late)
    if not outside_indices.size:
        return []
    index = int(outside_indices[0])
    return [
        TimeOutsideFrame(
            header=column.header,
            frame_number=index + 1,
            time=float(times[index]),
            frame_start=float(frames.start[index]),
            frame_end=float(frames.end[index]),
        )
    ]


def _make_frames_from_mid_times(
    table: Table, column: Column, option_unit: str | None, log: ProcessingLog
) -> Frames:
    """Reconstruct contiguous frames from `column`. `option_unit` is that of --frame-time-unit."""
    if (
        column.unit
        and option_unit
        and get_seconds_per_unit(column.unit) != get_seconds_per_unit(option_unit)
    ):
        raise InputError("its header and --frame-time-unit disagree. Correct the wrong one.")
    unit = column.unit or option_unit
    edges = _compute_frame_edges(timing.parse_time_column(table, column, unit or "s"))
    log.add_step(
        f"The column {column.header!r} is taken as the middles of frames that follow one another "
        f"from 0 to {edges[-1]:g} s."
    )
    return timing.make_frames_with_unit_hint(
        edges[:-1], edges[1:], timing.parse_table_weights(table), is_unit_declared=bool(unit)
    )


def _compute_frame_edges(mid_times: Array) -> Array:
    """Return the frame_count + 1 edges of contiguous frames that start at time zero.

    Each frame ends as far after its mid-time as it starts before it. A gap, a late start or times
    that are not mid-times make the durations oscillate from frame to frame, and raise InputError.
    """
    edges = [0.0]
    for mid_time in mid_times:
        edges.append(2 * mid_time - edges[-1])
    durations = np.diff(edges)
    if not np.all(durations > 0) or _is_oscillating(durations):
        raise InputError(
            "has one time for each frame, and these are not the middles of frames that follow "
            "one another from time 0.",
            _make_add_columns_remedy("frame_start and frame_end"),
        )
    return np.array(edges)


def _is_oscillating(durations: Array) -> bool:
    """Return whether `durations` reverse direction twice in a row, which no protocol's do."""
    changes = np.diff(durations)
    is_significant = np.abs(changes) > _DURATION_RELATIVE_TOLERANCE * durations[1:]
    directions = np.sign(changes) * is_significant
    is_reversal = directions[1:] * directions[:-1] < 0
    return bool(np.any(is_reversal[1:] & is_reversal[:-1]))


def _make_add_columns_remedy(column_names: str) -> Remedy:
    return Remedy(default=f"Add {column_names}, or give --frames.", bids=f"Add {column_names}.")
