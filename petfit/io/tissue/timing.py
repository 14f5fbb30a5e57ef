"""Read frame times from a table, a BIDS sidecar or a SIF file. An image's header is never used."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from petfit.config.input_options import InputOptions
from petfit.data.frames import (
    FRAME_TOLERANCE_SECONDS,
    INPUT_CLIP_MAGNITUDE,
    MAX_FRAMES,
    Frames,
    make_frames,
)
from petfit.data.units import get_seconds_per_unit, is_activity_unit
from petfit.errors import InputError, Remedy, prefix_errors
from petfit.io.bids.fields import Sidecar
from petfit.io.bids.names import get_sidecar_path
from petfit.io.files import InputFileRegistry, get_stem, parse_json, prefix_read_errors
from petfit.io.tables import Column, Table, parse_table
from petfit.numerics.arrays import Array
from petfit.preprocessing.decay import find_isotope

_START_KEYS = {"framestart", "start", "starttime", "frametimesstart", "framestarttime"}
_END_KEYS = {"frameend", "end", "endtime", "frametimesend", "frameendtime"}
_DURATION_KEYS = {"frameduration", "duration", "framelength", "framedur"}
_WEIGHT_KEYS = {"weight", "weights", "frameweight"}
_FRAME_NUMBER_KEYS = {"frame", "framenumber"}
MID_TIME_KEYS = {
    *("time", "times", "t", "mid", "tmid", "timemid", "midframe", "midtime"),
    *("framemid", "framemidtime", "framereferencetime"),
}
# These could also abbreviate the thalamus and the midbrain, so the column's values decide.
AMBIGUOUS_TIME_KEYS = {"t", "mid"}
# The keys of all columns that describe the frames.
FRAME_KEYS = (
    _START_KEYS | _END_KEYS | _DURATION_KEYS | _WEIGHT_KEYS | _FRAME_NUMBER_KEYS | MID_TIME_KEYS
)
# The columns that `has_frame_times` requires, for messages.
FRAME_HEADER = "frame_start, and frame_end or frame_duration"
# This allows for frames that are listed but excluded from the fit.
MAX_FRAME_ROWS = 2 * MAX_FRAMES
# If no unit is declared, a scan that seems shorter than this is more likely to be in minutes.
_MIN_UNDECLARED_SCAN_SECONDS = 300.0
# The date, the time, the numbers of frames and columns, the version, and optional names.
_SIF_TITLE = re.compile(
    r"\s*\d+[/.-]\d+[/.-]\d+\s+\d+:\d+:\d+\s+(?P<frame_count>\d{1,9})\s+\d+\s+\d+"
    r"(?P<names>[^\r\n]*)"
)


class FrameSource(NamedTuple):
    """The frames in a file, and any other metadata in it, as a sidecar's fields."""

    frames: Frames
    sidecar: Sidecar


def has_frame_times(keys: set[str]) -> bool:
    """Return whether column `keys` include the frames' starts, and their ends or durations."""
    return bool(keys & _START_KEYS and keys & (_END_KEYS | _DURATION_KEYS))


def read_frames(path: Path, options: InputOptions, file_registry: InputFileRegistry) -> FrameSource:
    """Read the frames in a JSON sidecar, a SIF file or a table."""
    with prefix_read_errors(path):
        text = file_registry.read_table_text(path)
        if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            sidecar = parse_json(text)
            return FrameSource(parse_sidecar_frames(sidecar, options), sidecar)
        if title := _SIF_TITLE.match(text):
            return _parse_sif(title, text[title.end() :])
        table = parse_table(
            text,
            is_header=has_frame_times,
            header_description=FRAME_HEADER,
            max_row_count=MAX_FRAME_ROWS,
            scan_name=options.scan_name,
        )
        return FrameSource(parse_table_frames(table, options), {})


def read_sibling_frames(
    scan_path: Path, sidecar: Sidecar, options: InputOptions, file_registry: InputFileRegistry
) -> FrameSource:
    """Return the frames in `sidecar`, or else in a .sif or .acqtimes file beside `scan_path`.

    That file must have the name of `scan_path`, apart from the extension. It is read only if
    `sidecar` has no FrameTimesStart, and a .sif file takes precedence.

    Raises:
        InputError: No source has valid frame times.
    """
    sif_path = scan_path.parent / f"{get_stem(scan_path)}.sif"
    frames_path = sif_path if sif_path.is_file() else find_acqtimes_file(scan_path)
    if "frametimesstart" not in sidecar and frames_path:
        return read_frames(frames_path, options, file_registry)
    if not sidecar:
        missing_sidecar = (
            "a BIDS sidecar with FrameTimesStart and FrameDuration at "
            f"{get_sidecar_path(scan_path)}"
        )
        raise InputError(
            f"{scan_path}: no frame times.",
            Remedy(
                default=f"Give --frames, or put {missing_sidecar}.", bids=f"Put {missing_sidecar}."
            ),
        )
    with prefix_errors(f"the sidecar of {scan_path}"):
        return FrameSource(parse_sidecar_frames(sidecar, options), {})


def find_acqtimes_file(path: Path) -> Path | None:
    """Return PMOD's file of frame times with the same stem as `path`, or None."""
    acqtimes_path = path.parent / f"{get_stem(path)}.acqtimes"
    return acqtimes_path if acqtimes_path.is_file() else None


def get_pmod_unit(table: Table) -> str | None:
    """Return the activity unit that PMOD writes in the header of the frame ends, or None."""
    column = table.find_column(_END_KEYS)
    return column.unit if column and column.unit and is_activity_unit(column.unit) else None


def parse_time_column(table: Table, column: Column, unit: str) -> Array:
    """Return the times in `column`, converted from `unit` to seconds."""
    times = np.clip(table.parse_numbers(column), -INPUT_CLIP_MAGNITUDE, INPUT_CLIP_MAGNITUDE)
    return times * get_seconds_per_unit(unit)


def parse_table_frames(table: Table, options: InputOptions) -> Frames:
    """Return the frames of a table whose column keys pass `has_frame_times`.

    Raises:
        InputError: The time units conflict, or the ends contradict the durations.
    """
    start_column = table.find_column(_START_KEYS)
    end_column = table.find_column(_END_KEYS)
    duration_column = table.find_column(_DURATION_KEYS)
    time_columns = [column for column in (start_column, end_column, duration_column) if column]
    header_units = [column.unit for column in time_columns]
    if get_pmod_unit(table):
        # The header of the ends holds the activity unit, so they take the unit of the starts.
        header_units[1] = header_units[0]
    option_unit = options.frame_time_unit
    _validate_time_units(header_units, option_unit)
    start, *other_times = (
        parse_time_column(table, column, unit or option_unit or "s")
        for column, unit in zip(time_columns, header_units, strict=True)
    )
    end = other_times[0] if end_column else start + other_times[0]
    if end_column and duration_column:
        duration = other_times[1]
        if not np.allclose(end, start + duration, rtol=0, atol=FRAME_TOLERANCE_SECONDS):
            raise InputError(
                "frame ends are not starts plus durations. Correct or remove one column."
            )
    is_unit_declared = any(header_units) or bool(option_unit)
    return make_frames_with_unit_hint(start, end, parse_table_weights(table), is_unit_declared)


def _validate_time_units(header_units: list[str | None], option_unit: str | None) -> None:
    """Raise InputError if a header contradicts --frame-time-unit, or leaves its unit ambiguous."""
    scales = {get_seconds_per_unit(unit) for unit in (*header_units, option_unit) if unit}
    if option_unit and len(scales) > 1:
        raise InputError("its headers and --frame-time-unit disagree. Correct the wrong one.")
    has_non_second_unit = bool(scales - {1.0})
    if has_non_second_unit and not (all(header_units) or option_unit):
        raise InputError("only some of the frame columns state a time unit. Mark each of them.")


def parse_table_weights(table: Table) -> Array | None:
    """Return each frame's weight, or None if `table` has no column of weights."""
    column = table.find_column(_WEIGHT_KEYS)
    return table.parse_numbers(column) if column else None


def parse_sidecar_frames(sidecar: Sidecar, options: InputOptions) -> Frames:
    """Return the frames that the sidecar's FrameTimesStart and FrameDuration define."""
    seconds_per_unit = get_seconds_per_unit(options.frame_time_unit or "s")
    start = seconds_per_unit * _parse_time_list(sidecar, "FrameTimesStart")
    duration = seconds_per_unit * _parse_time_list(sidecar, "FrameDuration")
    if len(start) != len(duration):
        raise InputError(
            f"FrameTimesStart has {len(start)} values but FrameDuration has {len(duration)}."
        )
    return make_frames_with_unit_hint(
        start, start + duration, weight=None, is_unit_declared=bool(options.frame_time_unit)
    )


def _parse_time_list(sidecar: Sidecar, key: str) -> Array:
    """Return the field `key` as a 1D array, and raise InputError if it is anything else."""
    try:
        times = np.array(sidecar[key.lower()], float)
    except KeyError, TypeError, ValueError, OverflowError:
        times = None
    if times is None or times.ndim != 1:
        raise InputError(
            f"{key} must be a list of seconds, one for each frame.",
            Remedy(
                default="Or give --frames.",
                bids="Give FrameTimesStart and FrameDuration in the _pet.json.",
            ),
        )
    return np.clip(times, -INPUT_CLIP_MAGNITUDE, INPUT_CLIP_MAGNITUDE)


def _parse_sif(title: re.Match[str], body: str) -> FrameSource:
    """Parse a scan information file, whose `title` may end with the isotope.

    Each row of `body` has a frame's start and end in seconds, and then its counts.
    """
    rows = [line.split()[:2] for line in body.splitlines() if line.strip() and line[0] != "#"]
    try:
        start, end = np.array(rows, float).T
    except ValueError:
        raise InputError("is not a complete SIF file: each row needs a start and an end.") from None
    if len(rows) != int(title["frame_count"]):
        raise InputError(f"declares {title['frame_count']} frames but lists {len(rows)}.")
    names = title["names"].split()
    isotope = find_isotope(names[-1] if names else "")
    return FrameSource(make_frames(start, end), {"tracerradionuclide": isotope} if isotope else {})


def make_frames_with_unit_hint(
    start: Array, end: Array, weight: Array | None, is_unit_declared: bool
) -> Frames:
    """Make frames from times in seconds, unless their unit is undeclared and may be minutes.

    Raises:
        InputError: The unit is undeclared and the scan is implausibly short, or `make_frames`
            rejects the times.
    """
    if not is_unit_declared and 0 < end.max(initial=0) < _MIN_UNDECLARED_SCAN_SECONDS:
        raise InputError(
            f"the last frame ends at {end.max():g}, which may be minutes. State the unit, as in "
            "frame_start[min], or with --frame-time-unit."
        )
    return make_frames(start, end, weight)
