"""Build, write and read the TSV tables of results. `read_rows` is the only reader of them."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.data.region_tac import RegionTac
from petfit.numerics.arrays import MAX_SAMPLE_SIZE, Maps, flatten_order_columns
from petfit.qc.flags import format_flags
from petfit.storage.migrations import migrate_column_names

type Cell = float | int | str | None  # None is a missing value
type Row = dict[str, Cell]

MISSING_VALUE = "NaN"
BIDS_MISSING_VALUE = "n/a"
# Text that a spreadsheet would evaluate. A signed number is harmless.
_FORMULA_PATTERN = re.compile(r"[=+@-](?![\d.]+$)")


def make_rows(results: Maps) -> list[Row]:
    """Convert columns of results to table rows, with six significant digits and None for NaN.

    Each array has shape (row_count,), or (row_count, order_count) to give a column for each order.
    """
    columns = flatten_order_columns(results)
    return [
        dict(zip(columns, map(_convert_to_cell, values), strict=True))
        for values in zip(*columns.values(), strict=True)
    ]


def make_curve_rows(names: Iterable[str], results: Maps) -> list[Row]:
    """Return the rows of `make_rows`, each led by a "curve" column with its TAC's name."""
    return make_rows({"curve": np.array(list(names), object), **results})


def make_summary_rows(names: Iterable[str], results: Maps, outcome_names: list[str]) -> list[Row]:
    """Return the rows of summary.tsv, a short table for people to read.

    A row has a TAC's name, each outcome with its interval, the model order and the flags as words.
    """
    column_names = [
        outcome_name + suffix
        for outcome_name in outcome_names
        for suffix in ("", "_lower", "_upper")
    ]
    columns = {name: results[name] for name in (*column_names, "model_order", "model_probability")}
    flag_texts = np.array([format_flags(flags) for flags in results["flags"].tolist()], object)
    return make_curve_rows(names, columns | {"flags": flag_texts})


def _convert_to_cell(value: str | np.integer | np.floating) -> Cell:
    """Return `value` as a built-in type: a float has six significant digits, and NaN is None."""
    if isinstance(value, str):
        return value
    if isinstance(value, np.integer):
        return int(value)
    return None if np.isnan(value) else float(f"{value:.6g}")


def format_rows(rows: list[Row], missing: str = MISSING_VALUE) -> str:
    """Return `rows` as TSV with a header, writing `missing` for None.

    Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(missing if cell is None else _escape_formula(cell) for cell in row.values())
    return text.getvalue()


def read_rows(path: Path, format_version: int) -> list[Row]:
    """Read a saved table of results, and return the rows that `format_rows` was given.

    The first column holds each row's name, and the others hold numbers. `format_version` is that
    of the table's record.
    """
    with path.open(encoding="utf-8", newline="") as stream:
        header, *lines = csv.reader(stream, delimiter="\t")
    column_names = migrate_column_names(header, format_version)
    return [
        dict(zip(column_names, [unescape_formula(name), *map(_parse_number, cells)], strict=True))
        for name, *cells in lines
    ]


def _escape_formula(cell: Cell) -> Cell:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `format_rows` puts before text that resembles a formula."""
    is_escaped = text.startswith("'") and _FORMULA_PATTERN.match(text[1:])
    return text[1:] if is_escaped else text


def _parse_number(text: str) -> float | int | None:
    """Return `text` as an int or else a float, or None if it is the marker of a missing value."""
    if text in (MISSING_VALUE, BIDS_MISSING_VALUE):
        return None
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def format_input_function(input_function: InputFunction, unit: str | None) -> str:
    """Return the input function and whole blood as TSV, which a later run can read as its blood.

    Times are in seconds on the input files' clock. `unit` is the activity unit, if it is known.
    """
    series_by_name = {"AIF": input_function.tracer, "whole_blood": input_function.whole_blood}
    columns = {_add_unit(name, unit): series for name, series in series_by_name.items() if series}
    times = np.unique(np.concatenate([series.time for series in columns.values()]))
    activities = [series.interpolate(times) for series in columns.values()]
    table = np.column_stack([times + input_function.time_origin, *activities])
    # Rows are converted in blocks, because Python floats take several times the memory of their
    # text.
    blocks = np.array_split(table, len(table) // MAX_SAMPLE_SIZE + 1)
    header = _format_lines([["time[s]", *columns]])
    return "".join([header, *(_format_lines(block.tolist()) for block in blocks)])


def format_reference_tac(
    reference: RegionTac, frames: Frames, time_origin: float, unit: str | None
) -> str:
    """Return the decay-corrected reference TAC that the fit used, with its frame times, as TSV.

    `time_origin` (s) is added to the frame times, to put them on the input files' clock. `unit` is
    the activity unit, if it is known.
    """
    columns = {
        "frame_start": frames.start + time_origin,
        "frame_end": frames.end + time_origin,
        _add_unit("reference", unit): reference.values,
    }
    return format_rows(make_rows(columns))


def _add_unit(column_name: str, unit: str | None) -> str:
    """Return "column_name[unit]", or only `column_name` if there is no `unit`."""
    return f"{column_name}[{unit}]" if unit else column_name


def _format_lines(lines: Iterable[Iterable[object]]) -> str:
    """Return `lines` as TSV: cells joined by tabs, and a line feed after each line."""
    return "".join("\t".join(map(str, line)) + "\n" for line in lines)
