"""Choose whether a study's scans run one at a time on threads, or several at once in processes.

Most of a small scan's time goes on its checks and figures, which hold the GIL.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from petfit.bids.source import ScanSource
from petfit.config.settings import Settings
from petfit.execution.executors import Executor, ProcessExecutor, ThreadExecutor
from petfit.execution.options import ExecutionOptions

# About 150,000 voxels. A larger scan keeps its threads busy, and several at once would take too
# much memory.
_MAX_SCAN_BYTES = 20e6
# A process takes as long to start as a table takes to fit.
_MIN_SCANS_PER_PROCESS = 4


@dataclass(frozen=True)
class ScanRunner:
    """The executor of a study's scans, and the options with which each scan is to run."""

    executor: Executor
    execution_options: ExecutionOptions

    def map[R](self, function: Callable[..., R], *iterables: Iterable[Any]) -> Iterator[R]:
        """Yield the result of `function` for each item. Results and logs are in input order."""
        return self.executor.map(function, *iterables)


@contextmanager
def open_scan_runner(
    sources: list[ScanSource], settings: Settings, execution_options: ExecutionOptions
) -> Iterator[ScanRunner]:
    """Yield a runner that uses processes for many small scans, and is otherwise sequential.

    The processes share the threads of `execution_options` equally.
    """
    thread_count = execution_options.thread_count
    process_count = min(thread_count, len(sources) // _MIN_SCANS_PER_PROCESS)
    uses_local_cpu = settings.device == "cpu" and not execution_options.scheduler
    if process_count < 2 or not uses_local_cpu or not all(map(_is_small, sources)):
        yield ScanRunner(ThreadExecutor(1), execution_options)
        return
    scan_options = replace(execution_options, workers=thread_count // process_count, progress=False)
    with ProcessExecutor(process_count) as executor:
        yield ScanRunner(executor, scan_options)


def _is_small(source: ScanSource) -> bool:
    """Return whether the source's file is smaller than `_MAX_SCAN_BYTES`, or is missing."""
    return not source.path.is_file() or source.path.stat().st_size < _MAX_SCAN_BYTES
