"""The disk cache of compiled entry points."""

import logging

import pytest

from petfit.jit.compiler import compile_cached


def double_value(x):
    return 2 * x


def load_kernel():
    return compile_cached(double_value, "a test", 1)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "petfit")
    monkeypatch.setenv("PETFIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_compile_cached_compiles_and_logs_only_on_first_use(cache_directory, caplog):
    assert load_kernel()(4) == 8
    assert "Compiling" in caplog.text
    caplog.clear()
    assert load_kernel().stats.cache_hits
    assert not caplog.text


def test_compile_cached_works_without_writable_directory(cache_directory, caplog):
    cache_directory.write_text("a file at the directory's path")
    assert load_kernel()(4) == 8
    assert "without a cache" in caplog.text


@pytest.mark.parametrize("pattern", ["*.nbc", "*.nbi"])
def test_compile_cached_replaces_truncated_file(cache_directory, pattern):
    load_kernel()
    (path,) = cache_directory.rglob(pattern)
    path.write_bytes(path.read_bytes()[:40])
    assert load_kernel()(4) == 8
    load_kernel()
    assert load_kernel().stats.cache_hits
