"""The part of every job's record that lists its output files, and the records' JSON encoding."""

import hashlib
import json
import os
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from petfit.errors import OutputDirectoryError
from petfit.storage.cache_key import CacheKey
from petfit.storage.files import hash_file
from petfit.storage.migrations import migrate_record

# A record with a higher version comes from a newer petfit, and is refused.
FORMAT_VERSION = 2


class _OutputEntry(NamedTuple):
    """One output as the manifest lists it. A value that the manifest lacks is None."""

    name: str
    byte_count: int | None
    sha256: str | None

    def is_unmodified(self, directory: Path) -> bool:
        """Return whether the file is in `directory`, with the listed size and hash."""
        path = directory / self.name
        if not path.is_file() or path.stat().st_size != self.byte_count:
            return False
        return self.sha256 is None or self.sha256 == hash_file(path)


class Manifest(Struct, kw_only=True):
    """The output files of a job, with their hashes and the job's cache key.

    It is the base class of every record. The defaults describe results that were not saved.
    """

    format_version: int = FORMAT_VERSION
    fingerprint: str = ""  # of the cache key
    cache_key: CacheKey | None = field(default=None, name="recipe")
    outputs: list[str] = []  # file names
    output_bytes: list[int] = []
    output_sha256: list[str] = []
    complete: bool = True  # False while a job is replacing the outputs
    # The SHA-256 of the record's own file, computed with this value empty.
    checksum: str = field(default="", name="seal")

    def is_intact(self, directory: Path) -> bool:
        """Return whether the job finished and all its outputs are in `directory`, unmodified."""
        return (
            self.complete
            and not self.find_missing_outputs(directory)
            and not self._find_modified_outputs(directory)
        )

    def find_missing_outputs(self, directory: Path) -> list[str]:
        """Return the names of the outputs that are not in `directory`."""
        return [name for name in self.outputs if not os.path.lexists(directory / name)]

    def find_modified_files(self, record_path: Path) -> list[str]:
        """Return the names of the files that were edited or corrupt after petfit wrote them.

        `record_path` is the file that this manifest was read from. If that file was itself
        modified, its hashes cannot be trusted, and only its name is returned.
        """
        if not self.complete:
            return []
        content = record_path.read_bytes().replace(self.checksum.encode(), b"")
        if self.checksum and hashlib.sha256(content).hexdigest() != self.checksum:
            return [record_path.name]
        return self._find_modified_outputs(record_path.parent)

    def is_output_modified(self, record_path: Path, name: str) -> bool:
        """Return whether the output `name`, beside `record_path`, was edited or removed."""
        return not any(
            entry.name == name and entry.is_unmodified(record_path.parent)
            for entry in self._list_outputs()
        )

    def encode_with_checksum(self) -> bytes:
        """Set `checksum`, and return the content of the record's JSON file."""
        self.checksum = ""
        self.checksum = hashlib.sha256(f"{format_json(self)}\n".encode()).hexdigest()
        return f"{format_json(self)}\n".encode()

    def _list_outputs(self) -> list[_OutputEntry]:
        """Return each output's name, size and hash, with None for those that were not recorded."""
        columns = zip_longest(self.outputs, self.output_bytes, self.output_sha256)
        return [_OutputEntry(*values) for values in columns]

    def _find_modified_outputs(self, directory: Path) -> list[str]:
        """Return the names of the outputs that exist, but with another size or hash."""
        existing_names = set(self.outputs) - set(self.find_missing_outputs(directory))
        return [
            entry.name
            for entry in self._list_outputs()
            if entry.name in existing_names and not entry.is_unmodified(directory)
        ]


def read_manifest[T: Manifest](path: Path, record_type: type[T]) -> T | None:
    """Read a record of any released format.

    Returns:
        The record, or None if `path` is missing or is not a petfit record of `record_type`.

    Raises:
        OutputDirectoryError: A newer petfit wrote the record.
    """
    try:
        content = json.loads(path.read_bytes())
        manifest = msgspec.convert(content, Manifest)
    except OSError, ValueError:
        return None
    # Listed outputs are deleted when they are replaced, so none may be in another directory.
    has_external_output = any(Path(name).name != name for name in manifest.outputs)
    if not manifest.fingerprint or has_external_output:
        return None
    if manifest.format_version > FORMAT_VERSION:
        raise OutputDirectoryError(
            f"{path}: was written by a newer petfit. Upgrade, or use another directory."
        )
    migrate_record(content)
    try:
        return msgspec.convert(content, record_type, dec_hook=_decode_path)
    except msgspec.ValidationError:
        return None


def convert_to_json_types(content: object) -> Any:
    """Convert records, and the paths in them, to dictionaries, lists, strings and numbers."""
    return msgspec.to_builtins(content, enc_hook=_encode_path)


def format_json(content: object) -> str:
    """Return `content`, which may contain records and paths, as indented JSON."""
    # Unlike msgspec's encoder, Python's preserves the undecodable bytes that a file name may hold.
    return json.dumps(convert_to_json_types(content), indent=2)


def has_maps(output_names: Iterable[str]) -> bool:
    """Return whether any of a job's output files is a parametric map."""
    return any(name.endswith(".nii.gz") for name in output_names)


def _encode_path(value: object) -> str:
    """Encode a Path as a string for msgspec. Raise NotImplementedError for any other type."""
    if not isinstance(value, Path):
        raise NotImplementedError(f"cannot encode {type(value)} as JSON")
    return str(value)


def _decode_path(expected_type: type, value: Any) -> Path:
    """Decode `value` as a Path for msgspec. Raise NotImplementedError for any other type."""
    if expected_type is not Path:
        raise NotImplementedError(f"cannot decode {expected_type} from JSON")
    return Path(value)
