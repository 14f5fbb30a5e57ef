"""Read a table of regional time-activity curves (TACs), in wide or long format."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from petfit.config.request import Request
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.units import get_activity_factor, resolve_activity_unit
from petfit.diagnostics import ProcessingLog
from petfit.errors import InputError
from petfit.io.bids.fields import Sidecar, parse_unit_field
from petfit.io.bids.names import read_raw_sidecar, read_sidecar
from petfit.io.bids.sidecar import merge_sidecars, parse_acquisition
from petfit.io.cells import has_only_text
from petfit.io.files import InputFileRegistry, prefix_read_errors
from petfit.io.identity import check_frames_file_identity, parse_identity
from petfit.io.tables import Column, NoHeaderError, Table, parse_table
from petfit.io.tissue import long_tables, timing
from petfit.io.tissue.curve_columns import (
    format_reasons,
    get_activity_unit,
    get_tac_name,
    matches_frame_times,
    select_tac_columns,
)
from petfit.io.tissue.curve_frames import parse_tac_table_frames
from petfit.numerics.arrays import Array

# Enough for a long table of 1,000 regions in 200 frames.
_MAX_LONG_TABLE_ROWS = 200_000
# PETFit, a separate BIDS application, has this entity in the names of its combined regions' TACs.
_COMBINED_REGIONS_ENTITY = "desc-combinedregions"
# It converts them to this unit, whatever the scan's sidecar declares.
_COMBINED_REGIONS_UNIT = "kBq/mL"


class TacTable(NamedTuple):
    """The content of a table of TACs."""

    acquisition: Acquisition
    names: list[str]
    values: Array  # float32, of shape (tac_count, frame_count), in `acquisition.unit`


def read_tac_table(
    path: Path, request: Request, file_registry: InputFileRegistry, log: ProcessingLog
) -> TacTable:
    """Read the TACs at `path`, with their sidecars and any separate frames file.

    The TACs are converted to one unit, but their decay correction is left as declared.
    """
    sidecar = read_sidecar(path, file_registry)
    raw_sidecar = read_raw_sidecar(path, file_registry)
    frames_path = request.files.frames or timing.find_acqtimes_file(path)
    external_frames: Frames | None = None
    frames_sidecar: Sidecar = {}
    if frames_path:
        external_frames, frames_sidecar = timing.read_frames(
            frames_path, request.options, file_registry
        )
    with prefix_read_errors(path):
        table = _parse_tac_table(
            file_registry.read_table_text(path),
            has_external_frames=external_frames is not None,
            scan_name=request.options.scan_name,
        )
        identity = parse_identity(path, table.labels)
        activity_column = long_tables.find_activity_column(table)
        if activity_column:
            log.add_step(
                f"Each region's curve is taken from the column {activity_column.header!r}."
            )
            table, tac_columns = long_tables.pivot_to_wide(table, activity_column)
        frames = parse_tac_table_frames(table, external_frames, request.options, log)
        if not activity_column:
            tac_columns = _select_wide_tac_columns(table, frames, log)
        table_units = {
            "the header of the frame ends": timing.get_pmod_unit(table),
            "its sidecar": parse_unit_field(sidecar),
            "the --frames sidecar": parse_unit_field(frames_sidecar),
            "--tissue-unit": request.options.tissue_unit,
        }
        tac_units = [
            _resolve_tac_unit(column, activity_column, sidecar, table_units)
            for column in tac_columns
        ]
        unit = _select_common_unit(tac_units) or _infer_default_unit(path, raw_sidecar, log)
        values = _parse_tac_values(table, tac_columns, tac_units, unit)
        merged_sidecar = merge_sidecars(raw_sidecar, sidecar, frames_sidecar)
        acquisition = parse_acquisition(frames, unit, merged_sidecar, log)
        names = [get_tac_name(column) for column in tac_columns]
        _validate_unique_names(names)
    log.add_diagnostics(*check_frames_file_identity(identity, frames_path))
    return TacTable(replace(acquisition, identity=identity), names, values)


def _parse_tac_table(text: str, has_external_frames: bool, scan_name: str | None) -> Table:
    """Parse `text`, trying the most specific kind of header first.

    With external frames, the table needs no time columns.
    """
    parse = partial(
        parse_table,
        text,
        header_description="two or more columns" if has_external_frames else timing.FRAME_HEADER,
        max_row_count=_MAX_LONG_TABLE_ROWS,
        scan_name=scan_name,
    )
    with suppress(NoHeaderError):
        return parse(timing.has_frame_times)
    if not has_external_frames:
        return parse(_has_mid_times)
    with suppress(NoHeaderError):
        return parse(_has_mid_times)
    return parse(_has_multiple_named_columns)


def _has_mid_times(keys: set[str]) -> bool:
    """Return whether the header `keys` name a column of mid-times and at least one other column."""
    return bool(keys & timing.MID_TIME_KEYS) and _has_multiple_named_columns(keys)


def _has_multiple_named_columns(keys: set[str]) -> bool:
    """Return whether the header `keys` include more than one non-empty key."""
    return len(keys - {""}) > 1


def _select_wide_tac_columns(table: Table, frames: Frames, log: ProcessingLog) -> list[Column]:
    """Return the TACs of a table with one column per region. Raise InputError if it has none."""
    candidates = [column for column in table.columns if not _is_frame_column(table, column, frames)]
    tac_columns, reasons = select_tac_columns(table, candidates, frames, log)
    if not tac_columns:
        exclusions = f", and only {format_reasons(reasons)}" if reasons else ""
        raise InputError(f"has frame times but no curves{exclusions}. Add a column for each curve.")
    return tac_columns


def _is_frame_column(table: Table, column: Column, frames: Frames) -> bool:
    """Return whether `column` describes the frames. For an ambiguous name, its values decide."""
    if column.key in timing.AMBIGUOUS_TIME_KEYS and not has_only_text(column.cells):
        if get_activity_unit(column):
            return False
        return matches_frame_times(table.parse_numbers(column), frames)
    return column.key in timing.FRAME_KEYS


def _resolve_tac_unit(
    tac_column: Column,
    activity_column: Column | None,
    sidecar: Sidecar,
    table_units: dict[str, str | None],
) -> str | None:
    """Return the unit of one TAC, on which its header, its sidecar entry and `table_units` agree.

    `activity_column` is the column of a long table that held the TAC, or None for a wide table.
    """
    source = activity_column or tac_column
    header_unit = activity_column.unit if activity_column else get_activity_unit(tac_column)
    column_units = {
        repr(source.header): header_unit,
        f"its sidecar's {source.name!r}": parse_unit_field(sidecar.get(source.name.lower())),
    }
    return resolve_activity_unit(column_units | table_units)


def _select_common_unit(tac_units: list[str | None]) -> str | None:
    """Return the first of `tac_units` that is not None, or None if there is no such unit.

    Raises:
        InputError: One TAC declares no unit, and the others declare different units.
    """
    if None in tac_units and len(set(tac_units)) > 2:
        raise InputError("the curves have different units, and some state none. Mark each.")
    return next(filter(None, tac_units), None)


def _infer_default_unit(path: Path, raw_sidecar: Sidecar, log: ProcessingLog) -> str | None:
    """Return the unit of a table that declares none, from its name or its raw scan's sidecar."""
    if _COMBINED_REGIONS_ENTITY in path.name:
        log.add_step(
            f"The curves are taken to be in {_COMBINED_REGIONS_UNIT}, as PETFit writes them."
        )
        return _COMBINED_REGIONS_UNIT
    return resolve_activity_unit({"the scan's sidecar": parse_unit_field(raw_sidecar)})


def _parse_tac_values(
    table: Table, tac_columns: list[Column], tac_units: list[str | None], unit: str | None
) -> Array:
    """Return the TACs in `unit`, as float32 of shape (tac_count, frame_count)."""
    with np.errstate(over="ignore"):
        factors = np.array([[get_activity_factor(tac_unit, unit)] for tac_unit in tac_units])
        values = factors * [table.parse_numbers(column) for column in tac_columns]
        return values.astype(np.float32)


def _validate_unique_names(names: list[str]) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"has {count} curves named {name!r}. Give each its own name.")
