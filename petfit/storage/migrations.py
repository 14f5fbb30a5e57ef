"""Upgrade the records and tables of released formats in memory, as they are read.

Files are never rewritten, and a record keeps its `format_version`. This is the only module that
may recover data from the text of a message, because a released format's text cannot change.

Format 1 (petfit 0.1.0) also has no cache key, output hashes or checksum. They cannot be recovered,
so they keep the defaults of `Manifest`.
"""

import re
from typing import Any

from petfit.diagnostics import WarningCode

type _JsonObject = dict[str, Any]

# Format 1 stores warnings without codes. Readers treat only these two kinds specially.
_FORMAT_1_WARNING_PATTERNS = {
    WarningCode.MASK_MADE: re.compile(r"No mask was given"),
    WarningCode.FLAGGED: re.compile(r"[\d,]+ of [\d,]+ curves have flag"),
}
# Format 1 lacks these settings, and its fits had none of these features.
_FORMAT_1_SETTINGS = {"shared_errors": False, "distinct_tissues": False, "local_prior": False}
_FORMAT_1_COLUMN_RENAMES = {"vB": "VB"}


def migrate_record(content: _JsonObject) -> None:
    """Upgrade a record's decoded JSON in place, so that it has the keys of the current schema.

    The record has not been validated yet. Values of an unexpected type are left for the schema to
    reject.
    """
    _add_warning_codes(content)
    _add_reference_regions(content)
    if content.get("format_version") != 1:
        return
    is_run_record = "learned" in content
    if is_run_record and isinstance(content.get("settings"), dict):
        content["settings"] = _FORMAT_1_SETTINGS | content["settings"]
    is_study_record = "scans" in content
    if is_study_record:
        content.setdefault("inputs", [])


def migrate_column_names(names: list[str], format_version: int) -> list[str]:
    """Return the current names of the columns of a table that was saved in `format_version`."""
    if format_version == 1:
        return [_FORMAT_1_COLUMN_RENAMES.get(name, name) for name in names]
    return names


def _add_warning_codes(content: _JsonObject) -> None:
    """Infer each warning's code from its text, unless the record has one code per warning."""
    match content:
        case {"warnings": [*texts], "warning_codes": [*codes]} if len(codes) == len(texts):
            pass
        case {"warnings": [*texts]}:
            content["warning_codes"] = [_infer_warning_code(str(text)).value for text in texts]


def _infer_warning_code(text: str) -> WarningCode:
    """Return the code of a format 1 warning from its `text`, or UNCODED if no pattern matches."""
    for code, pattern in _FORMAT_1_WARNING_PATTERNS.items():
        if pattern.match(text):
            return code
    return WarningCode.UNCODED


def _add_reference_regions(content: _JsonObject) -> None:
    """List the regions of a reference that was given by name.

    petfit 0.2.0 stores them only in the reference's name: "the reference 'left', 'right'".
    """
    match content:
        case {
            "stated": {"reference_regions": [_, *_]},
            "learned": {"reference": {"name": str(name)} as reference},
        } if "regions" not in reference:
            quoted_names = name.removeprefix("the reference ").split(", ")
            reference["regions"] = [quoted_name.strip("'") for quoted_name in quoted_names]
