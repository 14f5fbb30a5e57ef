"""Find the petfit source files on which a kernel's machine code depends."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path

from petfit.execution.source_hash import PACKAGE_DIRECTORY


def find_source_dependencies(function: Callable[..., object]) -> list[Path]:
    """Return the sorted paths of the petfit modules that `function` can reach through imports.

    The search starts from the modules of `function` and of the functions in its closure, since a
    kernel that a factory made calls kernels that the factory's module does not import.
    """
    pending_modules = list(_find_defining_modules(function))
    paths: set[Path] = set()
    while pending_modules:
        path = _find_source_file(pending_modules.pop())
        if path is not None and path not in paths:
            paths.add(path)
            pending_modules += _read_imported_names(path)
    return sorted(paths)


def _find_defining_modules(function: Callable[..., object]) -> Iterator[str]:
    """Yield the module names of `function` and, recursively, of the functions in its closure."""
    yield function.__module__
    for cell in function.__closure__ or ():
        if inspect.isfunction(cell.cell_contents):
            yield from _find_defining_modules(cell.cell_contents)


@functools.cache
def _find_source_file(dotted_name: str) -> Path | None:
    """Return the file of the petfit module `dotted_name`, or None if it names anything else."""
    package, *parts = dotted_name.split(".")
    if package != "petfit":
        return None
    stem = PACKAGE_DIRECTORY.joinpath(*parts)
    candidates = (stem / "__init__.py", stem.with_suffix(".py"))
    return next((path for path in candidates if path.is_file()), None)


@functools.cache
def _read_imported_names(path: Path) -> tuple[str, ...]:
    """Return the dotted names that the module at `path` imports, some of which are not modules.

    Imports inside functions and classes are skipped, since kernels read only module globals.
    """
    names: list[str] = []
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module:
                names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return tuple(names)
