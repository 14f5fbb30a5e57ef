"""Start petfit in other processes, usually without the report, whose figures take seconds.

As a script, this is the `petfit` command with a placeholder for its report.
"""

import subprocess
import sys
import time

from petfit.execution import executors

_DELAY_OPTION = "--with-delays"
PETFIT = (sys.executable, "-m", "petfit")
PETFIT_WITHOUT_REPORT = (sys.executable, "-P", __file__)
# Sleeps after each chunk and before the report, so that a test can interrupt it at either stage.
PETFIT_WITH_DELAYS = (*PETFIT_WITHOUT_REPORT, _DELAY_OPTION)
REPORT_BYTES = 200_000  # larger than any other output of a small scan
_CHUNK_DELAY_SECONDS = 0.1
_REPORT_DELAY_SECONDS = 0.5


def start_petfit(*arguments, program=PETFIT_WITHOUT_REPORT, **popen_options):
    """Start `program` with `arguments`, and return its process."""
    return subprocess.Popen([*program, *map(str, arguments)], text=True, **popen_options)


def initialise_worker_without_figures():
    """Initialise a worker of `ProcessExecutor` so that it writes placeholder reports."""
    executors.initialise_worker_process()
    _stub_report(delay_seconds=0)


def _stub_report(delay_seconds):
    from petfit.workflows import fit

    def render_placeholder(*_):
        time.sleep(delay_seconds)
        return " " * REPORT_BYTES

    fit.start_report = lambda analysis, has_idle_core: None
    fit.finish_report = render_placeholder


def _delay_chunks():
    from petfit.execution.checkpoint import Checkpoint

    save_chunk = Checkpoint.save_chunk

    def save_chunk_and_sleep(*arguments):
        save_chunk(*arguments)
        time.sleep(_CHUNK_DELAY_SECONDS)

    Checkpoint.save_chunk = save_chunk_and_sleep


if __name__ == "__main__":
    from petfit.cli import main

    if _DELAY_OPTION in sys.argv:
        sys.argv.remove(_DELAY_OPTION)
        _stub_report(_REPORT_DELAY_SECONDS)
        _delay_chunks()
    else:
        _stub_report(delay_seconds=0)
    main(prog_name="petfit")
