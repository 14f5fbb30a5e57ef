"""Read a table that pairs the output directories of subjects who were scanned twice."""

from pathlib import Path

from petfit.errors import InputError
from petfit.io.files import InputFileRegistry, prefix_read_errors
from petfit.io.tables import parse_table

_MAX_PAIR_COUNT = 10_000


def read_pairs(path: Path, file_registry: InputFileRegistry) -> list[Path]:
    """Return the directories in the columns `first` and `second`, as one flat list, row by row."""
    with prefix_read_errors(path):
        table = parse_table(
            file_registry.read_table_text(path),
            is_header={"first", "second"}.issubset,
            header_description="the columns first and second",
            max_row_count=_MAX_PAIR_COUNT,
            is_single_scan=False,
        )
        first_column = table.find_column({"first"})
        second_column = table.find_column({"second"})
        assert first_column and second_column
        rows = zip(table.line_numbers, first_column.cells, second_column.cells, strict=True)
        return [
            _resolve_directory(cell, path.parent, line_number)
            for line_number, *cells in rows
            for cell in cells
        ]


def _resolve_directory(cell: str, table_directory: Path, line_number: int) -> Path:
    """Resolve `cell` relative to the table, to the working directory, or as a Windows path.

    It returns the first of those paths that exists, and raises InputError if none does.
    """
    candidates = [table_directory / cell, Path(cell), table_directory / cell.replace("\\", "/")]
    for candidate in candidates:
        if cell and candidate.exists():
            return candidate
    raise InputError(f"line {line_number} names {cell!r}, which is not a directory of results.")
