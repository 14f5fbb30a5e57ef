"""Protect a fit from standard streams that are closed or full, as under cron."""

import io
import os
import sys
from contextlib import suppress
from typing import TextIO, override

_STDERR_DESCRIPTOR = 2


class _BestEffortStream(io.TextIOBase):
    """Standard error, which drops what it cannot write."""

    def __init__(self, stream: TextIO | None) -> None:
        """Wrap `stream`. If it is None, all output is discarded."""
        self._stream = stream

    @override
    def write(self, text: str) -> int:
        size = str.__len__(text)  # click tells a text stream by its TypeError for bytes
        if self._stream:
            with suppress(OSError):
                self._stream.write(text)
                self._stream.flush()
        return size

    @override
    def isatty(self) -> bool:
        return bool(self._stream and self._stream.isatty())

    @override
    def fileno(self) -> int:
        return self._stream.fileno() if self._stream else _STDERR_DESCRIPTOR

    @property
    @override
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding if self._stream else "utf-8"


def guard_streams() -> None:
    """Reopen closed standard descriptors on the null device, and make stderr ignore failures."""
    # An output file would otherwise get a closed descriptor's number, and its messages with it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR_DESCRIPTOR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stderr = _BestEffortStream(sys.stderr)
