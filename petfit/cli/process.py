"""How petfit behaves as a process: messages, signals and exit codes."""

import atexit
import gc
import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import TYPE_CHECKING, Any, override

import click

from petfit.cli.streams import guard_streams
from petfit.errors import InputError, Interface, format_error

if TYPE_CHECKING:
    from petfit.diagnostics import Diagnostic


class _BadInputError(click.ClickException):
    exit_code = 2


class BlockingWarningsError(click.ClickException):
    """Ends a `--strict` run with exit code 3, after all its results are written."""

    exit_code = 3

    def __init__(self, reasons: list[str]) -> None:
        """Make the `--strict` failure message, with one indented line for each of `reasons`."""
        lines = "".join(f"\n  {reason}" for reason in reasons)
        super().__init__(f"--strict was given, and the result is unreliable:{lines}")

    @classmethod
    def from_diagnostics(cls, diagnostics: list[Diagnostic]) -> BlockingWarningsError:
        """Return the error that lists each of `diagnostics` by its code and its message."""
        return cls([f"{item.code}: {item.format_message()}" for item in diagnostics])


class _StderrHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        click.echo(prefix + record.getMessage(), err=True)


def configure_logging(quiet: bool) -> None:
    """Send petfit's log to standard error: only warnings and errors if `quiet`."""
    logger = logging.getLogger("petfit")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.WARNING if quiet else logging.INFO)


def _exit_on_signal(signal_number: int, frame: FrameType | None) -> None:
    """Print the signal's name to stderr, and exit at once with code 128 + `signal_number`."""
    # No cleanup is needed, since the next run must recover from SIGKILL anyway.
    try:
        os.write(2, f"Stopped by {signal.Signals(signal_number).name}.\n".encode())
    finally:
        os._exit(128 + signal_number)


def _tune_interpreter() -> None:
    """Remove the start-up and shutdown costs of BLAS threads and of garbage collection."""
    # Idle BLAS threads spin from the moment numpy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Garbage collection over the libraries' objects takes a second, mostly as the process ends.
    gc.set_threshold(50_000, 2, 2)
    atexit.register(gc.freeze)
    # A thread that returns from numpy would otherwise wait 5 ms for one that is drawing.
    sys.setswitchinterval(5e-4)


class RootGroup(click.Group):
    """The root command, which turns signals and expected errors into messages and exit codes."""

    @override
    def main(self, *arguments: Any, **keywords: Any) -> Any:
        guard_streams()
        return super().main(*arguments, **keywords)

    @override
    def invoke(self, ctx: click.Context) -> Any:
        _tune_interpreter()
        previous_handlers = {
            signal_number: signal.signal(signal_number, _exit_on_signal)
            for signal_number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            # Only the main thread handles signals, and it cannot do so while it runs a kernel.
            with ThreadPoolExecutor(1) as executor:
                return executor.submit(super().invoke, ctx).result()
        except InputError as error:
            interface = Interface.BIDS if ctx.invoked_subcommand == "bids" else Interface.DEFAULT
            raise _BadInputError(format_error(error, interface)) from None
        except BrokenPipeError:
            raise
        except (OSError, MemoryError) as error:
            raise click.ClickException(format_error(error)) from None
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
