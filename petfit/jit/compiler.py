"""The decorators that compile kernels, and a disk cache that cannot return stale code.

numba's own cache ignores edits to functions in other files. So the cache directory is named after
a hash of every petfit module that the entry point imports, directly or indirectly. Without a
writable directory, each process compiles for itself.
"""

import hashlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import llvmlite.binding
import numba
import platformdirs
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable, register_model

from petfit.execution.locks import wait_for_lock
from petfit.execution.source_hash import PACKAGE_DIRECTORY, hash_source_files
from petfit.jit.dependencies import find_source_dependencies
from petfit.jit.linking import LinkOnlyCompiler
from petfit.jit.vector import Vector

type Dispatcher = Any  # numba's untyped wrapper of a compiled function

# Kernels never allocate, so they do without numba's reference counting (`_nrt`).
_JIT_OPTIONS = {"error_model": "numpy", "nogil": True, "_nrt": False, "no_cfunc_wrapper": True}

logger = logging.getLogger(__name__)

Vector.install(register_model)


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from compiled code. Called from Python, it runs uncompiled."""
    return register_jitable(pipeline_class=LinkOnlyCompiler, **_JIT_OPTIONS)(function)


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Make `function` a kernel that is always inlined, so that its callers' constants propagate."""
    options = {"pipeline_class": LinkOnlyCompiler, "forceinline": True, **_JIT_OPTIONS}
    return register_jitable(**options)(function)


def unrolled[F: Callable[..., Any]](function: F) -> F:
    """Make `function` a kernel that is specialised for each value of its first argument, 0 to 3.

    That argument is a number of components. A loop over so few costs more than its arithmetic,
    unless its length is a compile-time constant.
    """
    body = inlined(function)

    def dispatch_on_count(count: int, *arguments: Any) -> Any:
        if count == 1:
            return body(1, *arguments)
        if count == 2:
            return body(2, *arguments)
        return body(3, *arguments) if count else body(0, *arguments)

    dispatch_on_count.__qualname__ = f"{function.__qualname__}_unrolled"
    return cast(F, kernel(dispatch_on_count))


def entry_point(function: Callable[..., Any]) -> Dispatcher:
    """Make a compiled kernel callable from Python. It compiles on first use, with no disk cache."""
    return numba.njit(**_JIT_OPTIONS)(function)


def compile_cached(
    function: Callable[..., Any],
    description: str,
    *example_arguments: object,
    jit: Callable[..., Dispatcher] = entry_point,
) -> Dispatcher:
    """Compile an entry point for one signature, or load it from the disk cache.

    Args:
        function: The kernel that Python will call.
        description: A noun phrase that names it in log messages and in the cache directory.
        example_arguments: Values with the types of its arguments. It will accept no other types.
        jit: The decorator that compiles it, by default for the CPU.
    """
    signature = tuple(numba.typeof(argument) for argument in example_arguments)
    directory = _make_cache_directory(function, description)
    if directory is not None:
        try:
            # Jobs that start together wait for the first, and then read what it wrote.
            with wait_for_lock(directory.with_suffix(".lease")):
                return _load_or_compile(jit(function), description, signature, directory)
        except OSError as error:
            logger.warning("The compile cache %s is unusable: %s.", directory, error)
    logger.info(
        "Compiling %s without a cache. This may take a minute; "
        "set PETFIT_CACHE_DIR to a writable directory to keep the result.",
        description,
    )
    dispatcher = jit(function)
    _compile_signature(dispatcher, signature)
    return dispatcher


def _load_or_compile(
    dispatcher: Dispatcher, description: str, signature: tuple[object, ...], directory: Path
) -> Dispatcher:
    """Load the machine code in `directory` if its checksum matches, and otherwise recompile it.

    Corrupt machine code could crash or give wrong results, and numba does not verify it.
    """
    checksum_path = directory / "sha256"
    if not checksum_path.exists() or checksum_path.read_bytes() != _compute_checksum(directory):
        logger.info("Compiling %s for this machine, once. This may take a minute.", description)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(exist_ok=True)
    # numba reads its global setting only here, so the user's own kernels keep their cache.
    with global_compiler_lock:
        previous_directory = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(directory)
        try:
            dispatcher.enable_caching()
        finally:
            numba.config.CACHE_DIR = previous_directory
    _compile_signature(dispatcher, signature)
    if not dispatcher.stats.cache_hits:
        checksum_path.write_bytes(_compute_checksum(directory))
    return dispatcher


def _compute_checksum(directory: Path) -> bytes:
    """Return the SHA-256 digest of numba's index and code files in `directory`."""
    cache_files = sorted(directory.rglob("*.nb[ci]"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in cache_files)).digest()


def _compile_signature(dispatcher: Dispatcher, signature: tuple[object, ...]) -> None:
    """Compile `dispatcher` for `signature`, and make a call with other types an error."""
    dispatcher.compile(signature)
    dispatcher.disable_compile()


def _make_cache_directory(function: Callable[..., Any], description: str) -> Path | None:
    """Create the cache directory of an entry point. Return None if it is not writable."""
    root = os.environ.get("PETFIT_CACHE_DIR") or platformdirs.user_cache_dir("petfit")
    directory = Path(root) / _compute_cache_key(function) / description.replace(" ", "-")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return None
    return directory


def _compute_cache_key(function: Callable[..., Any]) -> str:
    """Hash all that determines the machine code of `function`: sources, compiler and processor."""
    inputs = (
        PACKAGE_DIRECTORY,
        sys.version,
        numba.__version__,
        llvmlite.binding.get_host_cpu_name(),
        hash_source_files(find_source_dependencies(function)),
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
