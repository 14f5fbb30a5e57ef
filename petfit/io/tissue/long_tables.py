"""Pivot long tables, which have one row per region and frame, as from PETFit or PMOD's .voistat."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from petfit.errors import InputError
from petfit.io.tables import Column, Table
from petfit.io.tissue.timing import FRAME_KEYS

_REGION_KEYS = {"region", "regionname", "roi", "roiname", "voi", "voiname", "voinameregion"}
# In order of preference.
_ACTIVITY_KEYS = ("tac", "averaged", "mean", "activity", "radioactivity", "concentration", "value")


class WideTable(NamedTuple):
    """A long table after pivoting, with one row per frame."""

    frame_table: Table  # only the columns that describe the frames
    tac_columns: list[Column]  # one for each region


def find_activity_column(table: Table) -> Column | None:
    """Return the column that holds every region's TAC, or None if `table` is not a long table."""
    region_column = table.find_column(_REGION_KEYS)
    # A region's name repeats for each frame. The values of a TAC with the header "ROI" do not.
    if region_column is None or 2 * len(set(region_column.cells)) > len(region_column.cells):
        return None
    return next((column for key in _ACTIVITY_KEYS if (column := table.find_column({key}))), None)


def pivot_to_wide(table: Table, activity_column: Column) -> WideTable:
    """Split `activity_column`, from `find_activity_column`, into one column per region.

    Raises:
        InputError: A cell is not a number, or the regions do not have identical, distinct frames.
    """
    # Parse the cells now, while an invalid one can still be reported with its line number.
    table.parse_numbers(activity_column)
    region_column = table.find_column(_REGION_KEYS)
    assert region_column is not None  # find_activity_column requires it
    rows_by_region: dict[str, list[int]] = defaultdict(list)
    for row_index, name in enumerate(region_column.cells):
        rows_by_region[name].append(row_index)
    frame_columns = [column for column in table.columns if column.key in FRAME_KEYS]
    _validate_region_frames(rows_by_region, frame_columns)
    first_region_rows = next(iter(rows_by_region.values()))
    frame_table = replace(
        table,
        columns=[_select_rows(column, first_region_rows) for column in frame_columns],
        line_numbers=[table.line_numbers[row_index] for row_index in first_region_rows],
    )
    tac_columns = [
        replace(_select_rows(activity_column, row_indices), header=name, name=name)
        for name, row_indices in rows_by_region.items()
    ]
    return WideTable(frame_table, tac_columns)


def _select_rows(column: Column, row_indices: list[int]) -> Column:
    return replace(column, cells=[column.cells[row_index] for row_index in row_indices])


def _validate_region_frames(
    rows_by_region: dict[str, list[int]], frame_columns: list[Column]
) -> None:
    """Raise InputError if a region repeats a frame, or its frames differ from the first's."""
    frames_by_region = {
        name: [tuple(column.cells[index] for column in frame_columns) for index in row_indices]
        for name, row_indices in rows_by_region.items()
    }
    first_name = next(iter(frames_by_region))
    for name, frames in frames_by_region.items():
        if frame_columns and len(set(frames)) < len(frames):
            raise InputError(
                f"lists a frame of the region {name!r} twice. Give the rows of one scan and one "
                "segmentation."
            )
        if frames != frames_by_region[first_name]:
            raise InputError(
                f"the regions {first_name!r} and {name!r} differ in their frames or weights. Give "
                "every region the same frames, in the same order."
            )
