"""The contract of `Executor`, which every implementation must satisfy."""

import time
from contextlib import ExitStack

import pytest

from petfit.errors import InputError, Remedy
from petfit.execution.dask_executor import DaskExecutor
from petfit.execution.executors import ProcessExecutor, ThreadExecutor
from petfit.numerics.arrays import limit_blas_threads

REMEDY = Remedy(default="Give another value.", bids="Edit the sidecar.")
# On two workers, the first item completes last.
DELAYS_SECONDS = [0.2, 0, 0, 0, 0]


def return_after_delay(value, delay_seconds):
    time.sleep(delay_seconds)
    return value


def reject_negative(value):
    if value < 0:
        raise InputError(f"{value} is negative.", REMEDY)
    return value


def start_dask_cluster(stack):
    """Start a scheduler and a worker in this process, and return the scheduler's address."""
    import distributed

    # A worker limits BLAS for the rest of its process's life, so the limit is restored on exit.
    stack.enter_context(limit_blas_threads())
    cluster = distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        processes=False,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    return stack.enter_context(cluster).scheduler_address


@pytest.fixture(scope="module", params=["one thread", "two threads", "processes", "dask"])
def executor(request):
    with ExitStack() as stack:
        factories = {
            "one thread": lambda: ThreadExecutor(1),
            "two threads": lambda: ThreadExecutor(2),
            "processes": lambda: ProcessExecutor(2),
            "dask": lambda: DaskExecutor(start_dask_cluster(stack)),
        }
        yield stack.enter_context(factories[request.param]())


def test_map_unordered_yields_each_result_once(executor):
    actual = executor.map_unordered(return_after_delay, iter("abbcd"), DELAYS_SECONDS)
    assert sorted(actual) == list("abbcd")


def test_map_yields_results_in_input_order(executor):
    actual = executor.map(return_after_delay, iter("dcbba"), DELAYS_SECONDS)
    assert list(actual) == list("dcbba")


@pytest.mark.parametrize("method_name", ["map", "map_unordered"])
def test_executor_yields_nothing_for_empty_input(executor, method_name):
    assert list(getattr(executor, method_name)(reject_negative, [])) == []


@pytest.mark.parametrize("method_name", ["map", "map_unordered"])
def test_executor_propagates_error_and_remains_usable(executor, method_name):
    map_items = getattr(executor, method_name)
    with pytest.raises(InputError) as caught:
        list(map_items(reject_negative, [1, -2, 3]))
    assert caught.value.cause == "-2 is negative."
    assert caught.value.remedy == REMEDY
    assert list(map_items(reject_negative, [4])) == [4]
