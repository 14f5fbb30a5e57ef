"""Read each input file in one pass, so that pipes work, and record its hash for run.json."""

import csv
import hashlib
import io
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import chardet
import msgspec
import python_calamine

from petfit.errors import InputError, prefix_errors

# A table is held in memory. This allows over 300 bytes per row for the longest blood table.
MAX_TEXT_BYTES = 64 * 2**20
_TEXT_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".zst")
# The first bytes of a ZIP archive (.xlsx, .ods) and of an OLE compound file (.xls).
_SPREADSHEET_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@contextmanager
def prefix_read_errors(path: Path) -> Iterator[None]:
    """Prefix `path` to any InputError that the block raises, and convert an OSError to one."""
    with prefix_errors(path):
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror or error}.") from None


def is_standard_input(path: Path) -> bool:
    """Return whether `path` is "-", which stands for standard input."""
    return str(path) == "-"


class InputFileRegistry:
    """The reader of a job's input files, which records their provenance.

    Attributes:
        hashes: The SHA-256 digest of each file that was read, by absolute path.
        start_time: The value of `time.perf_counter` when the job began.
    """

    def __init__(self) -> None:
        """Start with no file hashes, and record the time from which the job's duration counts."""
        self.hashes: dict[str, str] = {}
        self.start_time = time.perf_counter()

    def register_file(self, path: Path) -> None:
        """Record the hash of a file that is read by other means, such as an image."""
        with path.open("rb") as stream:
            self.hashes[str(path.absolute())] = hashlib.file_digest(stream, "sha256").hexdigest()

    def read_text(self, path: Path) -> str:
        """Read and decode a text file, or standard input if `path` is "-"."""
        return _decode_text(self._read_bytes(path))

    def read_table_text(self, path: Path) -> str:
        """Read a file as `read_text` does, but convert a spreadsheet to tab-separated text.

        A spreadsheet is recognised by its content, whatever its extension.
        """
        content = self._read_bytes(path)
        if content.startswith(_SPREADSHEET_SIGNATURES):
            return _convert_spreadsheet_to_text(content)
        return _decode_text(content)

    def _read_bytes(self, path: Path) -> bytes:
        """Return the content of `path`, and record its hash."""
        is_piped = is_standard_input(path)
        with nullcontext(sys.stdin.buffer) if is_piped else path.open("rb") as stream:
            content = stream.read(MAX_TEXT_BYTES + 1)
        if len(content) > MAX_TEXT_BYTES:
            raise InputError(f"is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB for a table.")
        name = "-" if is_piped else str(path.absolute())
        self.hashes[name] = hashlib.sha256(content).hexdigest()
        return content


def _decode_text(content: bytes) -> str:
    """Decode `content` in whichever supported encoding is detected."""
    detection = chardet.detect(content, max_bytes=MAX_TEXT_BYTES, include_encodings=_TEXT_ENCODINGS)
    if detection["encoding"] is None:
        raise InputError(
            "is not a text file, and its format is unsupported. Save it as CSV, TSV, JSON or TOML "
            "in UTF-8."
        )
    return content.decode(detection["encoding"], "replace")


def _convert_spreadsheet_to_text(content: bytes) -> str:
    """Return the workbook's only sheet with two or more numeric rows, as tab-separated text."""
    try:
        workbook = python_calamine.load_workbook(io.BytesIO(content))
        rows_by_sheet = {}
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            rows_by_sheet[name] = sheet.to_python(skip_empty_area=False)
    except python_calamine.CalamineError as error:
        raise InputError(f"is not a readable spreadsheet ({error}). Save it again.") from None
    numeric_sheets = [
        name
        for name, rows in rows_by_sheet.items()
        if sum(float in map(type, row) for row in rows) > 1
    ]
    if len(numeric_sheets) != 1:
        raise InputError(
            f"has {len(numeric_sheets)} sheets of numbers {numeric_sheets}. Save just one."
        )
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(rows_by_sheet[numeric_sheets[0]])
    return text.getvalue()


def parse_json(text: str) -> dict[str, Any]:
    """Parse one JSON object, converting the keys at every depth to lower case."""
    if not text.strip():
        raise InputError("is empty. Save or copy it again.")
    try:
        content = json.loads(text, object_pairs_hook=_make_lower_case_dict)
    except json.JSONDecodeError as error:
        raise make_syntax_error("JSON", error.msg, text, error.lineno) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError("should hold one JSON object, in braces.")
    return content


def make_syntax_error(language: str, cause: str, text: str, line_number: int) -> InputError:
    """Return the error for a syntax fault in `text`, where `line_number` counts from 1.

    The message quotes the line, since the fault may be a character that an editor does not show.
    """
    excerpt = text.split("\n")[line_number - 1].strip(" \t\r")[:60]
    return InputError(f"is not valid {language}: {cause}. Correct line {line_number}, {excerpt!r}.")


def _make_lower_case_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object with lower-case keys. A key may repeat only with the same value."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        first_value = fields.setdefault(key.strip().lower(), value)
        # The identity test is needed because NaN is unequal to itself.
        if first_value is not value and first_value != value:
            raise ValueError(f"{key} is given twice, with different values")
    return fields


def get_stem(path: Path) -> str:
    """Return the file's name without its extension, counting `.nii.gz` as one extension."""
    return Path(path.stem).stem if path.suffix.lower() in _COMPRESSION_SUFFIXES else path.stem


def convert_and_validate[T](values: object, target_type: type[T], error_prefix: str) -> T:
    """Convert built-in `values` to `target_type`, or raise an InputError that names the field."""
    try:
        return msgspec.convert(values, target_type)
    except msgspec.ValidationError as error:
        # msgspec writes a field as the JSONPath `$.name`.
        cause = str(error).replace("`$.", "`")
        raise InputError(f"{error_prefix}: {cause}.") from None
