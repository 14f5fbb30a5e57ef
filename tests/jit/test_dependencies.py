"""The source files that determine the compile cache's key, and so invalidate machine code."""

import dis
import inspect
import shutil
from pathlib import Path

import pytest

from petfit.estimation.empirical_bayes import npmle_kernel
from petfit.execution import source_hash
from petfit.execution.source_hash import PACKAGE_DIRECTORY
from petfit.jit import compiler, dependencies
from petfit.jit.dependencies import find_source_dependencies
from petfit.point_estimates import least_squares, plasma
from petfit.sampling import mcmc
from petfit.sampling.adaptive_importance import sampler
from petfit.sampling.shared_proposal import group_kernel
from petfit.sampling.smc_prior import tempering

CPU_ENTRY_POINTS = {
    "smc": sampler.sample_chunk,
    "mcmc": mcmc.sample_chunk,
    "smc-prior": tempering.sample_chunk,
    "reweighting": group_kernel.reweight_group,
    "npmle": npmle_kernel.estimate_support_weights,
    "least squares": least_squares._fit_rows,
    "linear methods": plasma._fit_rows,
}


def find_called_functions(entry_point):
    """Return the petfit functions that `entry_point` reaches through globals and closures.

    This reads bytecode and live objects, so it is independent of the search through imports.
    """
    functions = set()
    pending = [entry_point]
    while pending:
        function = pending.pop()
        is_in_petfit = inspect.isfunction(function) and function.__module__.startswith("petfit.")
        if not is_in_petfit or function in functions:
            continue
        functions.add(function)
        pending += [cell.cell_contents for cell in function.__closure__ or ()]
        for instruction in dis.get_instructions(function):
            if instruction.opname != "LOAD_GLOBAL":
                continue
            value = function.__globals__.get(instruction.argval)
            if inspect.ismodule(value):
                pending += [vars(value).get(name) for name in function.__code__.co_names]
            else:
                pending.append(value)
    return functions


def find_relative_dependencies(function):
    paths = find_source_dependencies(function)
    return {path.relative_to(PACKAGE_DIRECTORY).as_posix() for path in paths}


@pytest.mark.parametrize("name", CPU_ENTRY_POINTS)
def test_dependencies_include_module_of_every_called_kernel(name):
    entry_point = CPU_ENTRY_POINTS[name]
    expected = {Path(inspect.getfile(function)) for function in find_called_functions(entry_point)}
    assert len(expected) > 1
    assert expected <= set(find_source_dependencies(entry_point))


def test_gpu_dependencies_include_cpu_sampler_and_warp_operations():
    """Importing the GPU module changes numba's state, so a stub function names the module."""

    def sample_grid():
        pass

    sample_grid.__module__ = "petfit.sampling.gpu"
    expected = find_relative_dependencies(sampler.sample_chunk) | {"jit/warp.py"}
    assert expected <= find_relative_dependencies(sample_grid)


def test_entry_points_cover_every_caller_of_compile_cached():
    """A new entry point must be added to this module's tests."""
    paths = PACKAGE_DIRECTORY.rglob("*.py")
    actual = {
        path.relative_to(PACKAGE_DIRECTORY).as_posix(): call_count
        for path in paths
        if (call_count := path.read_text("utf-8").count("return compile_cached("))
    }
    assert actual == {
        "estimation/empirical_bayes/npmle_kernel.py": 1,
        "point_estimates/least_squares.py": 1,
        "point_estimates/plasma.py": 1,
        "sampling/gpu.py": 1,
        "sampling/posterior.py": 1,
        "sampling/shared_proposal/sampler.py": 1,
    }


def clear_source_caches():
    dependencies._find_source_file.cache_clear()
    dependencies._read_imported_names.cache_clear()


@pytest.fixture
def package_copy(tmp_path, monkeypatch):
    """A copy of petfit's sources, from which cache keys are computed during the test."""
    directory = tmp_path / "petfit"
    shutil.copytree(PACKAGE_DIRECTORY, directory, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(dependencies, "PACKAGE_DIRECTORY", directory)
    clear_source_caches()
    yield directory
    clear_source_caches()


def append_source(path, text):
    """Append `text` to the module at `path`, and discard what was cached about it."""
    path.write_text(path.read_text("utf-8") + text, "utf-8")
    source_hash._read_statements.cache_clear()


@pytest.mark.parametrize(
    "module_path, text, changes_key",
    [
        ("data/frames.py", "FRAME_CAPACITY = 2016\n", True),  # imported only indirectly
        ("sampling/mcmc.py", "BURN_IN = 1\n", True),  # reached only through the closure
        ("data/frames.py", "# A comment.\n", False),
        ("report/page.py", "TITLE = ''\n", False),
    ],
)
def test_cache_key_changes_only_with_code_of_dependency(
    package_copy, module_path, text, changes_key
):
    original_key = compiler._compute_cache_key(mcmc.sample_chunk)
    append_source(package_copy / module_path, text)
    assert (compiler._compute_cache_key(mcmc.sample_chunk) != original_key) == changes_key


@pytest.mark.parametrize(
    "source, is_dependency",
    [
        ("import petfit.leaf", True),
        ("from petfit.leaf import LIMIT", True),
        ("from petfit import leaf", True),
        ("if True:\n    import petfit.leaf", True),
        ("def load_leaf():\n    import petfit.leaf", False),
        ("import numpy.leaf", False),
    ],
)
def test_dependencies_follow_module_level_imports_through_cycles(
    package_copy, source, is_dependency
):
    (package_copy / "__init__.py").write_text("")
    (package_copy / "root.py").write_text("import petfit.middle")
    (package_copy / "middle.py").write_text(f"import petfit.root\n{source}")
    (package_copy / "leaf.py").write_text("LIMIT = 1")

    def run_kernel():
        pass

    run_kernel.__module__ = "petfit.root"
    assert (package_copy / "leaf.py" in find_source_dependencies(run_kernel)) == is_dependency
