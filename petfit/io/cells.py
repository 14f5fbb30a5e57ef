"""Parse table cells as numbers, under either convention for decimal and thousands separators."""

import math
import re
from collections.abc import Iterable

from petfit.errors import InputError

_MISSING_MARKERS = {"", "n/a", "na", "nan", "#n/a", "null", "none", "-", "."}
# A space or an apostrophe between thousands, as in 1 200 or 1'200.
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[ '](?=\d{3}(?!\d))")
_NUMERIC_CELL = re.compile(r"[\d.,eE+% '-]+")
# For each separator, the numbers in which it could group thousands, such as 1,200 but not 0,5.
_GROUPED_NUMBER = {
    separator: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{separator}\d{{3}})+(?![\d\{separator}]).*")
    for separator in ",."
}


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or marks a missing value, as "n/a" does."""
    return cell.lower() in _MISSING_MARKERS


def has_only_text(cells: list[str]) -> bool:
    """Return whether `cells` hold some text, such as remarks, and no number."""
    filled_cells = [cell for cell in cells if not is_missing(cell)]
    has_number = any(re.match(r"[+-]?[.,]?\d", cell) for cell in filled_cells)
    return bool(filled_cells) and not has_number


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark, "." or ",", that the `cells` of a whole table use.

    The result is None if the commas could be either decimal marks or thousands separators.
    """
    numeric_cells = [cell for cell in cells if _NUMERIC_CELL.fullmatch(cell)]
    comma_cells = [cell for cell in numeric_cells if "," in cell]
    if not all(_can_group_thousands(",", cell) for cell in comma_cells):
        return ","
    point_cells = (cell for cell in numeric_cells if "." in cell)
    if comma_cells and all(_can_group_thousands(".", cell) for cell in point_cells):
        return None
    return "."


def has_grouping_points(cells: list[str]) -> bool:
    """Return whether a column's points could be thousands separators, as in 600, 900, 1.200.

    That is so if every point is in a valid position, and the longest integer has three digits.
    """
    if not all(_can_group_thousands(".", cell) for cell in cells if "." in cell):
        return False
    return max((len(cell) for cell in cells if cell.isdecimal()), default=0) == 3


def parse_number(cell: str, decimal_mark: str | None, has_ambiguous_points: bool = False) -> float:
    """Return the value of `cell`, or NaN if it is missing. A percentage becomes a fraction.

    Args:
        cell: The text, without surrounding white space.
        decimal_mark: The table's, from `detect_decimal_mark`.
        has_ambiguous_points: Whether a point in this column could be a thousands separator.

    Raises:
        InputError: A separator is ambiguous, or contradicts `decimal_mark`.
        ValueError: The cell is not a number.
    """
    if is_missing(cell):
        return math.nan
    if cell.endswith("%"):
        # "?" makes a bare "%" an error rather than a missing value.
        return parse_number(cell[:-1].strip() or "?", decimal_mark) / 100
    cell = _THOUSANDS_SPACE.sub("", cell)
    if (decimal_mark is None and "," in cell) or (has_ambiguous_points and "." in cell):
        raise InputError("may be a decimal or thousands. Save without thousands separators.")
    thousands_separator = "." if decimal_mark == "," else ","
    if thousands_separator in cell and not _can_group_thousands(thousands_separator, cell):
        raise InputError("has another decimal mark than the rest of the table. Use one.")
    cell = cell.replace(thousands_separator, "")
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _can_group_thousands(separator: str, cell: str) -> bool:
    """Return whether `separator` could be a thousands separator in `cell`, as in 1,200."""
    return _GROUPED_NUMBER[separator].fullmatch(cell) is not None
