"""File operations that stay safe when a job is killed or a disk is full."""

import hashlib
import os
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` so that no reader sees a partial file.

    Several jobs may write the same path at once, because each uses its own temporary file.
    """
    temporary_path = path.with_name(f".{os.urandom(6).hex()}.part")
    try:
        temporary_path.write_bytes(content)
        sync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_file(path: Path) -> int:
    """Flush the file at `path` to disk, and return its size in bytes.

    A network file system may not report that it is full until this call.
    """
    with path.open("r+b") as stream:
        os.fsync(stream.fileno())
    return path.stat().st_size


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
