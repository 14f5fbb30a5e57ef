"""Read the tables that name and merge the regions of a label image."""

import re
from pathlib import Path

from petfit.errors import InputError
from petfit.io.bids.names import find_inherited_files, parse_suffix
from petfit.io.files import InputFileRegistry, get_stem, prefix_read_errors
from petfit.io.tables import parse_table
from petfit.preprocessing.masks import MAX_REGION_COUNT

_NUMBER_KEYS = {"index", "id", "no", "number", "value", "labelid", "labelindex"}
# In order of preference.
_NAME_KEYS = ("name", "labelname", "region", "label")
_MERGED_NAME_KEYS = {"merged", "group", "into"}
# FreeSurfer's colour table has no header. A row has a number, a name, and perhaps a colour.
# PETSurfer adds a tissue type, which may be -1.
_COLOUR_TABLE_ROW = re.compile(r"\s*(\d{1,9})[ \t]+([^\s,;]+)(?:[ \t]+-?\d+){0,5}\s*(?:#.*)?")


def read_label_names(path: Path, file_registry: InputFileRegistry) -> dict[int, str]:
    """Read each label's name from a FreeSurfer colour table, or from a table with a header."""
    with prefix_read_errors(path):
        text = file_registry.read_table_text(path)
        names: dict[int, str] = {}
        for label, name in _parse_colour_table(text) or _parse_name_table(text):
            if names.setdefault(label, name) != name:
                raise InputError(f"gives label {label} two names. Keep one.")
    return names


def find_label_names_file(image_path: Path) -> Path | None:
    """Return the table with the label image's stem, or else its inherited dseg.tsv, or None."""
    stem = get_stem(image_path)
    candidates = [image_path.with_name(stem + extension) for extension in (".tsv", ".ctab")]
    if parse_suffix(image_path) == "dseg":
        candidates += reversed(find_inherited_files(image_path, "*dseg.tsv"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def read_merge_table(path: Path, file_registry: InputFileRegistry) -> dict[str, str]:
    """Read a mapping from each region's name or number to the name of its merged region."""
    with prefix_read_errors(path):
        table = parse_table(
            file_registry.read_table_text(path),
            is_header=_is_merge_table_header,
            header_description="the columns region and merged",
            max_row_count=MAX_REGION_COUNT,
        )
        region_column = table.find_column(_NUMBER_KEYS) or table.find_column(_NAME_KEYS)
        merged_column = table.find_column(_MERGED_NAME_KEYS)
        assert region_column and merged_column
        merged_names: dict[str, str] = {}
        for region, name in zip(region_column.cells, merged_column.cells, strict=True):
            # A spreadsheet writes the label 12 as 12.0.
            if region and name and merged_names.setdefault(region.removesuffix(".0"), name) != name:
                raise InputError(f"merges {region!r} into two regions. Keep one.")
        if not merged_names:
            raise InputError("has no row with both a region and its merged name. Fill them in.")
    return merged_names


def _is_merge_table_header(keys: set[str]) -> bool:
    """Return whether `keys` name a column of merged names, and one of region numbers or names."""
    return bool(keys & _MERGED_NAME_KEYS and keys & {*_NUMBER_KEYS, *_NAME_KEYS})


def _is_name_table_header(keys: set[str]) -> bool:
    """Return whether `keys` name a column of label numbers and a column of region names."""
    return bool(_select_number_keys(keys) and _select_name_keys(keys))


def _select_number_keys(keys: set[str]) -> set[str]:
    """Return the `keys` that name columns of label numbers, or else {"label"} if it is a key."""
    return keys & _NUMBER_KEYS or keys & {"label"}


def _select_name_keys(keys: set[str]) -> list[str]:
    """Return the keys of columns of region names, in order of preference."""
    return [key for key in _NAME_KEYS if key in keys - _select_number_keys(keys)]


def _parse_colour_table(text: str) -> list[tuple[int, str]]:
    """Return the (label, name) rows of a FreeSurfer colour table, or none if `text` is not one."""
    lines = [line for line in text.splitlines() if line.strip()[:1] not in ("", "#")]
    matches = [match for line in lines if (match := _COLOUR_TABLE_ROW.fullmatch(line))]
    if len(matches) < len(lines):
        return []
    return [(int(match[1]), match[2]) for match in matches]


def _parse_name_table(text: str) -> list[tuple[int, str]]:
    """Return the (label, name) rows of a table with a header, omitting those without a name."""
    table = parse_table(
        text,
        is_header=_is_name_table_header,
        header_description="the columns index and name",
        max_row_count=MAX_REGION_COUNT,
    )
    keys = {column.key for column in table.columns}
    number_column = table.find_column(_select_number_keys(keys))
    name_column = table.find_column(_select_name_keys(keys)[:1])
    assert number_column and name_column
    labels = table.parse_numbers(number_column)
    for line_number, label in zip(table.line_numbers, labels, strict=True):
        if not label.is_integer():
            raise InputError(
                f"line {line_number} has no whole number as its {number_column.header}. Add one."
            )
    if not any(name_column.cells):
        raise InputError(f"the column {name_column.header!r} is empty. Fill in the regions' names.")
    rows = zip(labels, name_column.cells, strict=True)
    return [(int(label), name) for label, name in rows if name]
