"""Run the independent parts of one step concurrently, on the threads that the job was given."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

# A job sets it by `with thread_count.set(count)`. New threads see the default, so nested calls of
# the functions below run sequentially.
thread_count = ContextVar("thread_count", default=1)


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to `items` on `thread_count` threads, and return the results in order.

    This is faster than `map` only if `function` releases the GIL, as work on large arrays does.
    """
    if thread_count.get() == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(thread_count.get()) as pool:
        return list(pool.map(function, items))


def run_concurrently[A, B](first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """Call both functions, concurrently if `thread_count` exceeds 1, and return their results.

    `first` runs on the calling thread. If both raise, its exception is the one that propagates.
    """
    if thread_count.get() == 1:
        return first(), second()
    with ThreadPoolExecutor(1) as pool:
        second_future = pool.submit(second)
        return first(), second_future.result()
