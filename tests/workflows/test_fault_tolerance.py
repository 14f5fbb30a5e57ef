"""Real processes that are killed, run out of disk space, collide or lose a worker."""

import itertools
import json
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from petfit.execution.checkpoint import Checkpoint
from tests.commands import make_run_arguments, read_files, read_reproducible_files
from tests.processes import PETFIT_WITH_DELAYS, PETFIT_WITHOUT_REPORT, start_petfit

# Ten chunks, and no prior or delay to estimate.
OPTIONS = ("--config", "fixed", "--delay", 0, "--effort", 4, "-j", 1)


class SimulatedKill(BaseException):
    """Ends an in-process run without any error handler catching it."""


@pytest.fixture(scope="module")
def run_scan(cli, phantom):
    """A function that fits the phantom in this process."""

    def run(output_directory, *options, code=0):
        return cli(*make_run_arguments(phantom, output_directory), *OPTIONS, *options, code=code)

    return run


@pytest.fixture(scope="module")
def expected_directory(run_scan, tmp_path_factory):
    """The results of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    run_scan(directory)
    return directory


def start_run(phantom, output_directory, *options, program=PETFIT_WITH_DELAYS, **popen_options):
    arguments = [*make_run_arguments(phantom, output_directory), *OPTIONS, *options]
    return start_petfit(*arguments, program=program, stderr=subprocess.PIPE, **popen_options)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def get_checkpoint_size(output_directory):
    return sum(path.stat().st_size for path in output_directory.glob(".*/job-*/chunks"))


def assert_no_partial_outputs(output_directory, expected_directory):
    expected = read_files(expected_directory)
    for path in output_directory.rglob("*"):
        if path.name in expected and path.suffix not in (".json", ".html"):
            assert path.read_bytes() == expected[path.name]


def assert_outputs_equal(actual_directory, expected_directory):
    assert read_reproducible_files(actual_directory) == read_reproducible_files(expected_directory)


@contextmanager
def kill_after_calls(owner, method_name, call_count):
    """Raise SimulatedKill in a method after `call_count` calls, and expect the block to fail."""
    method = getattr(owner, method_name)
    call_indices = itertools.count()

    def call_or_raise(*arguments):
        if next(call_indices) >= call_count:
            raise SimulatedKill
        return method(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(owner, method_name, call_or_raise)
        yield


def test_run_resumes_after_signals_at_random_times(run_scan, phantom, expected_directory, tmp_path):
    rng = np.random.default_rng(0)
    triggers = [
        (signal.SIGKILL, lambda: get_checkpoint_size(tmp_path) > 0),
        (signal.SIGTERM, lambda: get_checkpoint_size(tmp_path) > 30_000),
        (signal.SIGINT, lambda: get_checkpoint_size(tmp_path) > 50_000),
        (signal.SIGKILL, lambda: any(tmp_path.glob(".*/*.part"))),
    ]
    for signal_number, condition in triggers:
        with start_run(phantom, tmp_path) as process:
            wait_until(condition, process)
            time.sleep(rng.uniform(0, 0.1))
            process.send_signal(signal_number)
        assert process.returncode in (-signal.SIGKILL, 128 + signal_number)
        assert_no_partial_outputs(tmp_path, expected_directory)
    assert "1,200 of 1,200 voxels are already fitted" in run_scan(tmp_path).stderr
    assert_outputs_equal(tmp_path, expected_directory)
    assert {path.name for path in tmp_path.iterdir()} == read_files(expected_directory).keys()


@pytest.mark.parametrize("rename_count", [0, 1, 9])
def test_run_recovers_from_kill_between_renames(
    run_scan, expected_directory, tmp_path, rename_count
):
    with kill_after_calls(Path, "replace", rename_count):
        run_scan(tmp_path)
    assert_no_partial_outputs(tmp_path, expected_directory)
    if rename_count:
        assert not json.loads((tmp_path / "run.json").read_text())["complete"]
    run_scan(tmp_path)
    assert_outputs_equal(tmp_path, expected_directory)


def test_run_recomputes_corrupt_checkpoint(cli, phantom, tmp_path):
    """The default settings are used, so that the checkpoint also holds a learned prior."""
    cli(*make_run_arguments(phantom, tmp_path / "expected"), "--spatial")
    command = make_run_arguments(phantom, tmp_path / "actual")
    with kill_after_calls(Checkpoint, "save_chunk", 2):
        cli(*command, "--spatial", "-j", 1)
    message = cli(*command, code=2).stderr
    assert "unfinished run with other" in message
    assert "spatial was true" in message
    for path in tmp_path.glob("actual/.*/job-*/*"):
        content = bytearray(path.read_bytes())
        content[200] ^= 1
        path.write_bytes(content)
    assert "512 of 1,200 voxels are already fitted" in cli(*command, "--spatial").stderr
    assert_outputs_equal(tmp_path / "actual", tmp_path / "expected")


def test_run_replaces_corrupt_output_only_with_overwrite(run_scan, expected_directory, tmp_path):
    output_directory = shutil.copytree(expected_directory, tmp_path / "out")
    (output_directory / "vd.nii.gz").write_bytes(b"truncated")
    assert "corrupt: vd.nii.gz" in run_scan(output_directory, code=2).stderr
    run_scan(output_directory, "--overwrite")
    assert_outputs_equal(output_directory, expected_directory)


@pytest.mark.parametrize("max_file_bytes", [20_000, 150_000], ids=["checkpoint", "report"])
def test_run_resumes_after_full_disk(
    run_scan, phantom, expected_directory, tmp_path, max_file_bytes
):
    """A limit on file size makes a write fail partway, in the checkpoint or in the report."""

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    options = {"program": PETFIT_WITHOUT_REPORT, "preexec_fn": limit_file_size}
    with start_run(phantom, tmp_path, **options) as process:
        message = process.stderr.read()
    assert process.returncode == 1
    assert "Free some space" in message
    assert "Traceback" not in message
    assert not read_files(tmp_path)
    assert "Resuming" in run_scan(tmp_path).stderr
    assert_outputs_equal(tmp_path, expected_directory)


def test_run_rejects_directory_locked_by_another_job(
    run_scan, phantom, expected_directory, tmp_path
):
    with start_run(phantom, tmp_path) as holder:
        wait_until(lambda: get_checkpoint_size(tmp_path), holder)
        holder.send_signal(signal.SIGSTOP)
        try:
            for options in ((), ("--overwrite", "--seed", 1)):
                assert "another petfit job" in run_scan(tmp_path, *options, code=2).stderr
        finally:
            holder.send_signal(signal.SIGCONT)
        holder.stderr.read()
    assert holder.returncode == 0
    assert_outputs_equal(tmp_path, expected_directory)


def test_simultaneous_runs_leave_one_complete_result(phantom, expected_directory, tmp_path):
    with start_run(phantom, tmp_path) as first, start_run(phantom, tmp_path) as second:
        first.stderr.read()
        second.stderr.read()
    assert {first.returncode, second.returncode} in ({0, 2}, {0})
    assert_outputs_equal(tmp_path, expected_directory)


def test_dask_run_waits_for_workers_and_survives_losing_one(run_scan, phantom, tmp_path):
    # The workers must still be busy when one is killed.
    effort = ("--effort", 12)
    run_scan(tmp_path / "expected", *effort)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    output_directory = tmp_path / "actual"
    with ExitStack() as stack:

        def start_dask(role, *options):
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *options]
            command += ["--host", "127.0.0.1"]
            command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            process = subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=tmp_path)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start_dask("scheduler", "--port", str(port))
        options = [*effort, "--scheduler", address]
        client = stack.enter_context(start_run(phantom, output_directory, *options))
        stack.callback(client.kill)
        assert any("Waiting for a worker" in line for line in client.stderr)
        workers = [start_dask("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(2)]
        wait_until(lambda: get_checkpoint_size(output_directory) > 15_000, client)
        workers[0].kill()
        assert not (output_directory / "run.json").exists()
        assert "Traceback" not in client.stderr.read()
        assert client.wait() == 0
    assert_outputs_equal(output_directory, tmp_path / "expected")
