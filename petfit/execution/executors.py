"""The executor interface, and its implementations on this machine's threads and processes."""

import logging
import multiprocessing
import os
import queue
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from logging.handlers import QueueHandler
from threading import Thread
from typing import Any, NamedTuple, Self, override

import joblib

_ROOT_LOGGER_NAME = "petfit"


class Executor(ABC):
    """A context manager that applies a function to many items on a set of workers.

    As with the built-in `map`, each call of the function takes one item from each iterable.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:  # noqa: B027 (an executor need not hold any resource)
        """Release the workers."""

    @abstractmethod
    def map_unordered[R](
        self, function: Callable[..., R], *iterables: Iterable[Any]
    ) -> Iterator[R]:
        """Yield the result of `function` for each item, in order of completion."""

    def map[R](self, function: Callable[..., R], *iterables: Iterable[Any]) -> Iterator[R]:
        """Yield the result of `function` for each item, in input order."""
        indexed_arguments = enumerate(zip(*iterables, strict=True))
        completed: dict[int, R] = {}
        next_index = 0
        for index, result in self.map_unordered(
            partial(_call_indexed, function), indexed_arguments
        ):
            completed[index] = result
            while next_index in completed:
                yield completed.pop(next_index)
                next_index += 1


def _call_indexed[R](
    function: Callable[..., R], indexed_arguments: tuple[int, tuple[Any, ...]]
) -> tuple[int, R]:
    """Call `function` with the arguments of an (index, arguments) pair; return (index, result)."""
    index, arguments = indexed_arguments
    return index, function(*arguments)


class ThreadExecutor(Executor):
    """An executor on `worker_count` threads, for functions that release the GIL.

    With one worker, the function runs on the calling thread as each result is requested.
    """

    def __init__(self, worker_count: int) -> None:
        self._worker_count = worker_count

    @override
    def map_unordered[R](
        self, function: Callable[..., R], *iterables: Iterable[Any]
    ) -> Iterator[R]:
        parallel = joblib.Parallel(
            self._worker_count, backend="threading", return_as="generator_unordered", batch_size=1
        )
        task = joblib.delayed(function)
        return parallel(task(*arguments) for arguments in zip(*iterables, strict=True))


class _LoggedResult[R](NamedTuple):
    """What a call in a worker process returned, and what it logged."""

    value: R
    log_records: list[logging.LogRecord]


class ProcessExecutor(Executor):
    """An executor on `worker_count` spawned processes, for picklable functions that hold the GIL.

    Each call's log records are emitted in this process just before its result is yielded. If a
    worker is killed, iteration raises ChildProcessError.
    """

    def __init__(self, worker_count: int) -> None:
        """Create a pool of `worker_count` spawned processes, which exit with this process."""
        self._pool = ProcessPoolExecutor(
            worker_count, multiprocessing.get_context("spawn"), initialise_worker_process
        )

    @override
    def close(self) -> None:
        self._pool.shutdown()

    @override
    def map[R](self, function: Callable[..., R], *iterables: Iterable[Any]) -> Iterator[R]:
        with _convert_killed_worker_error():
            for result in self._pool.map(_capture_logs(function), *iterables):
                yield _emit_logs(result)

    @override
    def map_unordered[R](
        self, function: Callable[..., R], *iterables: Iterable[Any]
    ) -> Iterator[R]:
        task = _capture_logs(function)
        with _convert_killed_worker_error():
            calls = zip(*iterables, strict=True)
            for future in as_completed(self._pool.submit(task, *call) for call in calls):
                yield _emit_logs(future.result())


def _capture_logs[R](function: Callable[..., R]) -> Callable[..., _LoggedResult[R]]:
    """Wrap `function` so that a worker returns its log records, at this process's log level."""
    level = logging.getLogger(_ROOT_LOGGER_NAME).getEffectiveLevel()
    return partial(_call_with_log_queue, level, function)


def _call_with_log_queue[R](
    level: int, function: Callable[..., R], *arguments: object
) -> _LoggedResult[R]:
    """Call `function` in a worker, and return its value with petfit's log records from `level` up.

    This replaces the handlers of petfit's logger in the calling process.
    """
    log_queue = queue.Queue[logging.LogRecord]()
    logger = logging.getLogger(_ROOT_LOGGER_NAME)
    logger.handlers = [QueueHandler(log_queue)]
    logger.setLevel(level)
    value = function(*arguments)
    return _LoggedResult(value, list(log_queue.queue))


def _emit_logs[R](result: _LoggedResult[R]) -> R:
    """Pass a worker's log records to this process's handlers, and return the call's value."""
    logger = logging.getLogger(_ROOT_LOGGER_NAME)
    for record in result.log_records:
        logger.handle(record)
    return result.value


@contextmanager
def _convert_killed_worker_error() -> Iterator[None]:
    """Re-raise the block's BrokenExecutor as a ChildProcessError that suggests a lower -j."""
    try:
        yield
    except BrokenExecutor:
        raise ChildProcessError(
            "a worker was killed, perhaps for lack of memory. The finished scans are kept. "
            "Run the command again, with a lower -j"
        ) from None


def initialise_worker_process() -> None:
    """Make this worker process ignore Ctrl-C, which its parent handles, and exit with its parent.

    An orphaned worker would otherwise go on writing results after its job has ended.
    """

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=exit_with_parent, daemon=True).start()
