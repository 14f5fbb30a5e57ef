"""Leases between jobs, on one machine or several."""

import errno
import fcntl
import shutil
import socket
import subprocess
import sys

import filelock
import pytest

from petfit.errors import OutputDirectoryError
from petfit.execution import locks
from petfit.jit.compiler import compile_cached
from petfit.storage.cache_key import CacheKey
from petfit.storage.directory import OutputDirectory
from petfit.storage.manifest import Manifest

SHORT_LEASE_SECONDS = 0.3
# Its arguments are the lock's path and the host name to record in it.
EXIT_WITH_LOCK_SCRIPT = f"""
import os, pathlib, socket, sys
from petfit.execution import locks
socket.gethostname = lambda: sys.argv[2]
locks.LEASE_SECONDS = {SHORT_LEASE_SECONDS}
lock = locks.acquire_lock(pathlib.Path(sys.argv[1]))
os._exit(0)
"""


def double_value(value):
    return 2 * value


def test_study_and_compile_cache_never_call_flock(cli, study, tmp_path, monkeypatch):
    """With no call at all, it cannot matter which error a file system would give."""
    flock_calls = []

    def reject_flock(*arguments):
        flock_calls.append(arguments)
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", reject_flock)
    for label in ("02", "03"):
        shutil.rmtree(study / f"sub-{label}")
    # The slowest rate is still learned, under the lock of the study's prior.
    cli("bids", study, tmp_path / "out", "participant", "--prior", "standard", "--effort", 0.25)
    assert list(tmp_path.glob("out/priors/*prior.json"))
    assert list(tmp_path.glob("out/sub-01/pet/*meas-VT_mimap.nii.gz"))
    monkeypatch.setenv("PETFIT_CACHE_DIR", str(tmp_path / "cache"))
    compile_cached(double_value, "a test", 1)
    assert compile_cached(double_value, "a test", 1).stats.cache_hits
    assert not flock_calls


@pytest.mark.parametrize("acquire", [locks.acquire_lock, locks.wait_for_lock])
@pytest.mark.parametrize(
    "host_name", [socket.gethostname(), "another-node", None], ids=["local", "remote", "empty"]
)
def test_lock_of_killed_job_is_taken_over(tmp_path, monkeypatch, acquire, host_name):
    monkeypatch.setattr(locks, "LEASE_SECONDS", SHORT_LEASE_SECONDS)
    path = tmp_path / "lease"
    if host_name:
        subprocess.run([sys.executable, "-c", EXIT_WITH_LOCK_SCRIPT, path, host_name], check=True)
        assert path.stat().st_size
    else:
        path.touch()  # as a crash of the machine leaves it
    with acquire(path) as lease:
        assert lease.is_lock_held_by_us


def test_acquire_lock_times_out_while_remote_job_renews_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-node")
        remote_lock = locks.acquire_lock(tmp_path / "lease")
    with remote_lock, pytest.raises(filelock.Timeout):
        locks.acquire_lock(tmp_path / "lease")


def test_publish_writes_nothing_after_lease_is_lost(tmp_path):
    directory = OutputDirectory(tmp_path, "record.json", Manifest, ["a"], CacheKey({}, {}))
    with (
        pytest.raises(OutputDirectoryError, match="lost its lock"),
        directory.lock() as lease,
        directory.publish(Manifest(), lease) as get_staging_path,
    ):
        get_staging_path("a").write_text("content")
        lease.force_break()
    assert not (tmp_path / "a").exists()
