"""An executor on the workers of a Dask scheduler.

Data that is left on a worker is lost if that worker dies. Every task therefore carries its
function and its arguments, so that the scheduler can assign it to any worker at any time.
"""

import functools
import importlib.util
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from compression import zlib
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import islice
from typing import Any, override

from petfit.errors import InputError
from petfit.execution.executors import Executor
from petfit.execution.source_hash import hash_package
from petfit.numerics.arrays import limit_blas_threads

# Enough to occupy hundreds of threads, while holding only about 40 MB of arguments.
_MAX_PENDING_TASKS = 512
# A scheduler that starts with the job may take some time to accept connections.
_CONNECT_TIMEOUT_SECONDS = 30

logger = logging.getLogger(__name__)


def require_dask() -> None:
    """Raise InputError unless Dask's `distributed` package is installed."""
    if importlib.util.find_spec("distributed") is None:
        raise InputError('--scheduler needs Dask: pip install ".[dask]" in a clone of petfit.')


class DaskExecutor(Executor):
    """An executor on the Dask scheduler at `address`, for picklable functions.

    Construction connects to the scheduler. It raises InputError if `address` is malformed, and
    OSError if no scheduler answers. Iteration raises OSError if the connection is lost.
    """

    def __init__(self, address: str) -> None:
        """Connect to the Dask scheduler at `address`.

        Raises:
            InputError: `address` is malformed.
            OSError: No scheduler answers before the timeout.
        """
        import distributed  # an optional dependency

        self._address = address
        # The client logs a traceback for every failure that it also raises.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        try:
            self._client = distributed.Client(
                address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except ValueError as error:
            raise InputError(f"--scheduler {address} is not a Dask address ({error}).") from None
        except OSError as error:
            raise OSError(f"no Dask scheduler answers at {address} ({error}).") from None

    @override
    def close(self) -> None:
        self._client.close()

    @override
    def map_unordered[R](
        self, function: Callable[..., R], *iterables: Iterable[Any]
    ) -> Iterator[R]:
        import distributed

        client = self._client
        source_hash = hash_package()
        compressed_function = zlib.compress(pickle.dumps(function))
        futures = (
            client.submit(
                _run_task, source_hash, compressed_function, pickle.dumps(call), pure=False
            )
            for call in zip(*iterables, strict=True)
        )
        with self._convert_connection_errors():
            if not client.nthreads():
                logger.info("Waiting for a worker at %s.", self._address)
                client.wait_for_workers(1)
            first_futures = list(islice(futures, _MAX_PENDING_TASKS))
            pending = distributed.as_completed(first_futures, loop=client.loop)
            for future in pending:
                yield future.result()
                pending.update(islice(futures, 1))

    @contextmanager
    def _convert_connection_errors(self) -> Iterator[None]:
        """Re-raise the block's loss of the scheduler or of its workers as an OSError."""
        import distributed

        try:
            yield
        except (
            CancelledError,
            distributed.KilledWorker,
            distributed.comm.CommClosedError,
        ) as error:
            raise OSError(
                f"the scheduler at {self._address} was lost, or its workers keep dying "
                f"({type(error).__name__}). The same command resumes the run."
            ) from None


def _run_task(source_hash: str, compressed_function: bytes, pickled_arguments: bytes) -> object:
    """Unpickle a function and its arguments on a worker, and return the result of the call."""
    function = _load_function(source_hash, compressed_function)
    return function(*pickle.loads(pickled_arguments))


@functools.lru_cache(maxsize=2)
def _load_function(source_hash: str, compressed_function: bytes) -> Callable[..., object]:
    """Unpickle the function, after checking that this worker runs the client's source code."""
    if source_hash != hash_package():
        raise OSError("a worker has another version of petfit. Install the same one everywhere.")
    function = pickle.loads(zlib.decompress(compressed_function))
    # Unpickling imports the function's modules, and only a loaded BLAS library can be limited. The
    # limit is never restored, so it holds for the rest of the worker's life.
    limit_blas_threads()
    return function
