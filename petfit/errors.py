"""The errors that mean "the input is wrong", as opposed to "petfit failed"."""

import enum
import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Interface(enum.Enum):
    """The interface whose options a message may recommend."""

    DEFAULT = "default"
    BIDS = "bids"  # finds its files in a data set, and so has no options that name one


class Remedy(NamedTuple):
    """Advice that differs between interfaces, as whole sentences for each."""

    default: str
    bids: str


def append_remedy(cause: str, remedy: Remedy | None, interface: Interface) -> str:
    """Return `cause`, followed by the wording of `remedy` that suits `interface`."""
    if remedy is None:
        return cause
    advice = remedy.bids if interface is Interface.BIDS else remedy.default
    return f"{cause} {advice}".rstrip()


class InputError(ValueError):
    """Unreadable or inconsistent input.

    `cause` is the whole message, unless the advice depends on the interface and is in `remedy`.
    """

    def __init__(self, cause: str, remedy: Remedy | None = None) -> None:
        """Make the message from `cause` and the default wording of `remedy`, and keep both."""
        super().__init__(append_remedy(cause, remedy, Interface.DEFAULT))
        self.cause = cause
        self.remedy = remedy


class OutputDirectoryError(InputError):
    """The output directory cannot take the results. Nothing is wrong with the scan."""


class DeviceError(InputError):
    """The requested GPU cannot be used. Nothing is wrong with the scan."""


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix "`source`: " to any InputError that the block raises, unless `source` is None.

    This names the file in errors from code that sees only arrays. A DeviceError passes unchanged.
    """
    try:
        yield
    except DeviceError:
        raise
    except InputError as error:
        if source is None:
            raise
        raise InputError(f"{source}: {error.cause}", error.remedy) from None


def format_error(error: Exception, interface: Interface = Interface.DEFAULT) -> str:
    """Return a one-line message for `error`, with its remedy for `interface` if one is known."""
    if isinstance(error, InputError):
        return append_remedy(error.cause, error.remedy, interface)
    if isinstance(error, MemoryError):
        return "out of memory."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"the results cannot be written: {error.strerror}. Free some space and run the same "
            "command again; it resumes, and any earlier results are unchanged."
        )
    return str(error) if isinstance(error, OSError) else repr(error)
