"""Parse delimited text into columns, detecting the separator, the header and the decimal mark."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from petfit.data.units import is_activity_unit
from petfit.errors import InputError
from petfit.io.cells import (
    detect_decimal_mark,
    has_grouping_points,
    has_only_text,
    is_missing,
    parse_number,
)
from petfit.io.dialects import convert_to_standard_table
from petfit.io.headers import append_units, is_units_row, normalise_key, split_unit
from petfit.numerics.arrays import Array

_SEPARATORS = "\t;,| "
# Titles above a header are short, and a file without a header should fail quickly.
_MAX_HEADER_SEARCH_ROWS = 50
# The keys of identifier columns, which say whose scan a row is of, and the label that each holds.
_LABEL_KEY_BY_COLUMN_KEY = {
    **dict.fromkeys(["pet", "scan", "scanid"], "scan"),
    **dict.fromkeys(["sub", "subject", "subjectid", "participant", "participantid"], "sub"),
    **dict.fromkeys(["ses", "session", "sessionid"], "ses"),
    **dict.fromkeys(["trc", "tracer"], "trc"),
    "patientid": "patient",
}
# The NUL padding of fixed-width exports, and ANSI colour codes.
_CONTROL_SEQUENCE = re.compile(r"\x00+(?=[\s,;|\"]|$)|\x1b\[[\d;]*m")
# A spreadsheet's #N/A, #DIV/0! or ### is an error value, not a comment.
_COMMENT = re.compile(r"#(?!(N/A|[A-Z/0]+[!?]|#+)$)")
_NUMBER_OR_ERROR_VALUE = re.compile(r"[+#.,-]?\d|#")


class NoHeaderError(InputError):
    """No row of the table has the required column names."""


@dataclass(frozen=True)
class Column:
    """One column of a table, with its cells still as text."""

    header: str
    name: str  # the header without its unit
    unit: str | None
    cells: list[str]

    @property
    def key(self) -> str:
        """The name in lower case and without punctuation, by which columns are looked up."""
        return normalise_key(self.name)


@dataclass(frozen=True)
class Table:
    """The data columns of a table. Its identifier columns are reduced to `labels`."""

    columns: list[Column]
    line_numbers: list[int]  # of each row in the file, for messages
    decimal_mark: str | None  # None if commas could be decimal marks or thousands separators
    labels: dict[str, str] = field(default_factory=dict)  # such as {"sub": "01"}

    def find_column(self, keys: Collection[str]) -> Column | None:
        """Return the column whose key is in `keys`, or None. Raise InputError if several are."""
        matches = [column for column in self.columns if column.key in keys]
        if len(matches) > 1:
            raise InputError(
                f"the columns {matches[0].header!r} and {matches[1].header!r} name the same "
                "quantity. Remove or rename one."
            )
        return matches[0] if matches else None

    def parse_numbers(self, column: Column) -> Array:
        """Return the values of `column`, of shape (row_count,), with NaN for missing cells.

        Raises:
            InputError: A cell is not a number. The message gives its line and column.
        """
        values = np.empty(len(self.line_numbers))
        has_ambiguous_points = self.decimal_mark == "." and has_grouping_points(column.cells)
        for row_index, cell in enumerate(column.cells):
            try:
                values[row_index] = parse_number(cell, self.decimal_mark, has_ambiguous_points)
            except ValueError as error:
                location = f"line {self.line_numbers[row_index]}, column {column.header!r}"
                cause = error if isinstance(error, InputError) else "is not a number. Correct it."
                raise InputError(f"{location}: {cell[:40]!r} {cause}") from None
        return values


class _Row(NamedTuple):
    line_number: int
    cells: list[str]

    def get_cell(self, index: int) -> str:
        """Return the cell at `index`, or "" if the row is shorter."""
        return self.cells[index] if index < len(self.cells) else ""


def parse_table(
    text: str,
    is_header: Callable[[set[str]], bool],
    header_description: str,
    max_row_count: int,
    is_single_scan: bool = True,
    scan_name: str | None = None,
) -> Table:
    """Parse `text` as a table, trying each separator until a row is accepted as the header.

    Args:
        text: The file's content. Titles, comments and blank lines are skipped.
        is_header: Tests whether a row is the header, given the keys of its cells.
        header_description: The columns that `is_header` requires, for the error message.
        max_row_count: The limit on data rows.
        is_single_scan: Whether the rows are numeric data of one scan. If so, footnotes are
            dropped, and identifier columns become the table's `labels`.
        scan_name: Selects the rows of one scan from a table that holds several. It may join
            several labels with commas, such as a subject's and a session's.

    Raises:
        NoHeaderError: No row passes `is_header`.
        InputError: The table is malformed, too long, or holds several scans.
    """
    text = _normalise_text(text)
    if not text.strip():
        raise InputError("is empty. Save or copy it again.")
    # numpy.savetxt writes its header as a comment, so the text is tried uncommented too.
    for variant, separator in itertools.product((text, text.lstrip("# ")), _SEPARATORS):
        rows = _iterate_rows(variant, separator)
        for _, header in itertools.islice(rows, _MAX_HEADER_SEARCH_ROWS):
            if is_header({normalise_key(split_unit(cell)[0]) for cell in header}):
                # One row beyond the limit is allowed, since it may hold the units.
                body = list(itertools.islice(rows, max_row_count + 2))
                if len(body) > max_row_count + 1:
                    raise InputError(f"has more rows than the limit of {max_row_count:,}.")
                return _make_table(header, body, is_single_scan, scan_name)
    excerpt = text.strip().partition("\n")[0][:80].strip()
    raise NoHeaderError(f"has no header row with {header_description}. It begins {excerpt!r}.")


def _normalise_text(text: str) -> str:
    """Normalise Unicode, control characters, line endings and special table formats."""
    text = unicodedata.normalize("NFKC", text)
    text = _CONTROL_SEQUENCE.sub("", text)
    text = re.sub(r"\r\n?", "\n", text)
    return convert_to_standard_table(text)


def _iterate_rows(text: str, separator: str) -> Iterator[_Row]:
    """Yield the rows of `text` that are neither blank nor comments."""
    stream = io.StringIO(text)
    lines = map(str.strip, stream) if separator == " " else stream
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells) and not _COMMENT.match(cells[0]):
                yield _Row(reader.line_num, cells)
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not a table row: {error}.") from None


def _make_table(
    header: list[str], rows: list[_Row], is_single_scan: bool, scan_name: str | None
) -> Table:
    """Build the table from the `rows` below its header, removing units and footnotes in place."""
    while is_single_scan and rows and _is_footnote(rows[-1]):
        rows.pop()
    if rows and is_units_row(rows[0].cells):
        header = append_units(header, rows.pop(0).cells)
    if not rows:
        raise InputError("has a header but no rows.")
    _validate_values_have_headers(header, rows)
    columns = [
        _make_column(header_cell, [row.get_cell(index) for row in rows])
        for index, header_cell in enumerate(header)
        if header_cell
    ]
    identifiers = [column for column in columns if is_single_scan and _is_identifier(column)]
    if scan_name and identifiers:
        scan_rows = _select_scan_rows(scan_name, identifiers, rows)
        return _make_table(header, scan_rows, is_single_scan, scan_name=None)
    data_columns = [column for column in columns if column not in identifiers]
    return Table(
        columns=data_columns,
        line_numbers=[row.line_number for row in rows],
        decimal_mark=detect_decimal_mark(cell for column in data_columns for cell in column.cells),
        labels=_collect_labels(identifiers),
    )


def _make_column(header: str, cells: list[str]) -> Column:
    """Return a Column of `cells`, with its name and unit parsed from `header`."""
    name, unit = split_unit(header)
    return Column(header=header, name=name, unit=unit, cells=cells)


def _is_footnote(row: _Row) -> bool:
    """Return whether `row` has text in its first cell and nothing in the others."""
    return not any(row.cells[1:]) and not _NUMBER_OR_ERROR_VALUE.match(row.cells[0])


def _validate_values_have_headers(header: list[str], rows: list[_Row]) -> None:
    """Raise InputError if a non-empty cell after the first column has no name in `header`."""
    for line_number, cells in rows:
        # An unnamed first column is the row index that R and pandas write.
        if any(cell and not name for name, cell in itertools.zip_longest(header[1:], cells[1:])):
            raise InputError(
                f"line {line_number} has a value with no header above it. Name every column, and "
                "do not use commas both between cells and within numbers."
            )


def _select_scan_rows(scan_name: str, identifiers: list[Column], rows: list[_Row]) -> list[_Row]:
    """Return the rows whose identifier cells include every comma-separated part of `scan_name`."""
    requested_labels = {label.strip() for label in scan_name.split(",")}
    labels_by_row = zip(*map(_forward_fill, identifiers), strict=True)
    scan_rows = [
        row
        for row, labels in zip(rows, labels_by_row, strict=True)
        if requested_labels <= set(labels)
    ]
    if not scan_rows:
        raise InputError(
            f"has no rows for the scan {scan_name!r}. Its first is {identifiers[0].cells[0]!r}."
        )
    return scan_rows


def _forward_fill(column: Column) -> list[str]:
    """Replace each missing cell with the label above it, as for a spreadsheet's merged cells."""
    label = next((cell for cell in column.cells if not is_missing(cell)), "")
    labels = []
    for cell in column.cells:
        if not is_missing(cell):
            label = cell
        labels.append(label)
    return labels


def _is_identifier(column: Column) -> bool:
    """Return whether `column` labels the rows, rather than being a region named SUB or PET.

    Labels are text, or repeat from row to row. A region's TAC does neither.
    """
    if column.key not in _LABEL_KEY_BY_COLUMN_KEY or is_activity_unit(column.unit or ""):
        return False
    distinct_count = len(set(column.cells) - {""})
    return has_only_text(column.cells) or 2 * distinct_count <= len(column.cells) + 1


def _collect_labels(identifiers: list[Column]) -> dict[str, str]:
    """Return the one label in each identifier column. Raise InputError if a column has several."""
    labels = {}
    for column in identifiers:
        values = list(dict.fromkeys(cell for cell in column.cells if not is_missing(cell)))
        if len(values) > 1:
            raise InputError(
                f"the column {column.header!r} names more than one scan, such as {values[0]!r} and "
                f"{values[1]!r}. Give one scan's rows, or choose one with --scan."
            )
        if values:
            labels[_LABEL_KEY_BY_COLUMN_KEY[column.key]] = values[0]
    return labels
