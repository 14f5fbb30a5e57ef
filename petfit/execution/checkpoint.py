"""The state from which an interrupted job resumes: its prior, and its completed chunks.

Each chunk has a fixed offset in one file, and a checksum of its contents, its row indices and the
prior. A chunk that is missing, truncated, corrupt or for other rows fails the checksum, and is
fitted again.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from petfit.numerics.arrays import Array, Maps

_CHECKSUM_BYTES = 4  # a CRC-32


class Checkpoint:
    """A job's partial results, in a directory that is created when the first chunk is saved.

    In the methods, `maps` are arrays whose first axis is rows, and `chunks` holds each chunk's row
    indices. All but the last chunk must have the same size.
    """

    def __init__(self, directory: Path) -> None:
        """Use the files "prior" and "chunks" in `directory`. Nothing is read or written yet."""
        self._prior_path = directory / "prior"
        self._chunks_path = directory / "chunks"
        self._encoded_prior = b""

    def load_or_learn_prior[T](self, learn_prior: Callable[[], T], prior_type: Any = Any) -> T:
        """Return the stored prior, decoded from JSON as `prior_type`, or else call `learn_prior`.

        Only chunks that were saved under the returned prior will be restored.
        """
        content = None
        if self._prior_path.exists():
            content = _verify_checksum(self._prior_path.read_bytes(), salt=b"")
        prior = msgspec.json.decode(content, type=prior_type) if content else learn_prior()
        self._encoded_prior = msgspec.json.encode(prior)
        return prior

    def restore_chunks(self, maps: Maps, chunks: list[Array]) -> set[int]:
        """Copy every valid stored chunk into its rows of `maps`, and return the chunks' indices."""
        if not self._chunks_path.exists():
            return set()
        restored_indices = set()
        with self._chunks_path.open("rb") as stream:
            for chunk_index, row_indices in enumerate(chunks):
                stored = stream.read(_compute_stored_size(maps, len(row_indices)))
                if content := _verify_checksum(stored, self._make_salt(row_indices)):
                    _deserialise_rows(content, maps, row_indices)
                    restored_indices.add(chunk_index)
        return restored_indices

    def save_chunk(self, maps: Maps, chunks: list[Array], chunk_index: int) -> None:
        """Write one chunk's rows of `maps`, and the prior too if this is the first chunk saved."""
        if not self._chunks_path.exists():
            self._chunks_path.parent.mkdir(exist_ok=True)
            self._prior_path.write_bytes(_prepend_checksum(self._encoded_prior, salt=b""))
            self._chunks_path.touch()
        row_indices = chunks[chunk_index]
        content = b"".join(values[row_indices].tobytes() for values in maps.values())
        with self._chunks_path.open("r+b") as stream:
            stream.seek(chunk_index * _compute_stored_size(maps, len(chunks[0])))
            stream.write(_prepend_checksum(content, self._make_salt(row_indices)))

    def _make_salt(self, row_indices: Array) -> bytes:
        """Return the checksum salt that ties a chunk to the current prior and to `row_indices`."""
        return self._encoded_prior + row_indices.tobytes()


def _prepend_checksum(content: bytes, salt: bytes) -> bytes:
    """Return `content`, preceded by the CRC-32 of `salt` and `content`."""
    return zlib.crc32(content, zlib.crc32(salt)).to_bytes(_CHECKSUM_BYTES) + content


def _verify_checksum(stored: bytes, salt: bytes) -> bytes | None:
    """Return the content after the checksum, or None if it is empty or does not match."""
    content = stored[_CHECKSUM_BYTES:]
    return content if content and _prepend_checksum(content, salt) == stored else None


def _compute_stored_size(maps: Maps, row_count: int) -> int:
    """Return the size in bytes of a stored chunk with `row_count` rows."""
    return _CHECKSUM_BYTES + row_count * sum(values[0].nbytes for values in maps.values())


def _deserialise_rows(content: bytes, maps: Maps, row_indices: Array) -> None:
    """Copy `content`, which holds one block for each map in turn, into these rows of `maps`."""
    offset = 0
    for values in maps.values():
        block = np.ndarray((len(row_indices), *values.shape[1:]), values.dtype, content, offset)
        values[row_indices] = block
        offset += block.nbytes
