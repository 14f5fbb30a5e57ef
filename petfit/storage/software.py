"""Identify the software that results depend on.

petfit is identified by a hash of its code, because code can change while the version number stays
the same.
"""

import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

from petfit.execution.source_hash import PACKAGE_DIRECTORY, hash_source_files

# The key of the code hash among the software versions. It is stored, and shown in messages.
CODE_COMPONENT = "petfit's code"

_LIBRARIES = ("numpy", "scipy", "numba", "llvmlite", "nibabel")
# Modules and packages that are left out of the code hash. They only present results, or select
# inputs and settings, which the cache key holds itself. Every other file is hashed, so that a new
# one cannot be overlooked. `hash_code` fails on an entry that does not exist.
_EXCLUDED_PATHS = (
    "__init__.py",
    "__main__.py",
    "api.py",
    "bids/",
    "cli/",
    "execution/locks.py",
    "qc/strict.py",
    "report/",
    "simulation/",
    "storage/directory.py",
    "storage/files.py",
    "workflows/check.py",
    "workflows/reporting.py",
    "workflows/show.py",
    "workflows/simulate.py",
)


def get_software_versions(*extra_paths: str, on_gpu: bool = False) -> dict[str, str]:
    """Return the hash of petfit's code and the versions of Python and the numerical libraries.

    Args:
        extra_paths: Modules or packages, relative to the petfit package, that cannot affect a fit
            but do affect the calling job. They are added to the code hash.
        on_gpu: Whether to include the version of numba-cuda.
    """
    libraries = (*_LIBRARIES, "numba-cuda") if on_gpu else _LIBRARIES
    return {
        CODE_COMPONENT: hash_code(PACKAGE_DIRECTORY, extra_paths),
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        **{library: version(library) for library in libraries},
    }


@cache
def hash_code(package_directory: Path, extra_paths: tuple[str, ...] = ()) -> str:
    """Return the SHA-256 of the package's code that can affect results, and of `extra_paths`.

    Comments, docstrings and line wrapping do not change the hash.

    Raises:
        RuntimeError: An entry of `_EXCLUDED_PATHS` or `extra_paths` matches no module.
    """
    module_paths = [
        path.relative_to(package_directory).as_posix() for path in package_directory.rglob("*.py")
    ]
    for prefix in (*_EXCLUDED_PATHS, *extra_paths):
        if not any(path.startswith(prefix) for path in module_paths):
            raise RuntimeError(f"the code hash names {prefix}, which is not in {package_directory}")
    hashed_paths = [
        package_directory / path
        for path in module_paths
        if path.startswith(extra_paths) or not path.startswith(_EXCLUDED_PATHS)
    ]
    return hash_source_files(hashed_paths, package_directory)
