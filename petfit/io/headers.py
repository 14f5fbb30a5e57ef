"""Parse a table's header cells into names and units."""

import re

from petfit.data.units import is_unit

# A name and a unit, as in "time [min]" or "time (min)".
_NAME_WITH_BRACKETS = re.compile(r"(.+?)\s*[\[(]([^\[\]()]*)[\])]", re.DOTALL)
# A name and a last word that may be a unit, as in "time in min" or "plasma_kBq_per_mL".
_NAME_WITH_TRAILING_WORD = re.compile(
    r"(.+?)(?:[\s_]+in)?[\s_,/]+((?:[^\W_]*(?:bq|ci)_(?:per_)?)?[^\s_,]+)", re.IGNORECASE
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_NO_UNIT_MARKERS = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a", "na", "none"}


def split_unit(header: str) -> tuple[str, str | None]:
    """Return the name and the unit in `header`. The unit is None if there is none.

    Any text in final brackets counts as a unit, but an unbracketed word only if it is a known one.
    """
    if match := _NAME_WITH_BRACKETS.fullmatch(header):
        return match[1], _parse_unit_cell(match[2])
    if (match := _NAME_WITH_TRAILING_WORD.fullmatch(header)) and is_unit(match[2]):
        return match[1], match[2]
    return header, None


def normalise_key(name: str) -> str:
    """Return `name` in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", name.casefold())


def split_words(name: str) -> list[str]:
    """Split `name` into lower-case words, at punctuation, digits and camel-case boundaries."""
    return [word.lower() for word in _WORD.findall(name)]


def is_units_row(cells: list[str]) -> bool:
    """Return whether the row below a header holds units: a known one, or only placeholders."""
    units = [_parse_unit_cell(cell) for cell in cells]
    return not any(units) or any(unit and is_unit(unit) for unit in units)


def append_units(header: list[str], unit_cells: list[str]) -> list[str]:
    """Return `header` with each unit appended in brackets, unless that cell already has one."""
    units = map(_parse_unit_cell, unit_cells + [""] * len(header))
    return [
        f"{name}[{unit}]" if name and unit and not split_unit(name)[1] else name
        for name, unit in zip(header, units, strict=False)
    ]


def _parse_unit_cell(cell: str) -> str | None:
    """Return the unit without brackets, or None if `cell` is a placeholder such as "-"."""
    unit = cell.strip("[]() ")
    return None if unit.lower() in _NO_UNIT_MARKERS else unit
