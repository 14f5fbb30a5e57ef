"""Real processes whose standard streams are closed or full."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import make_run_arguments, read_reproducible_files
from tests.processes import PETFIT, PETFIT_WITHOUT_REPORT

OPTIONS = ("--config", "fixed", "--delay", 5, "--effort", 0.25, "-j", 1)
CLOSE_ALL = "<&- >&- 2>&-"
# macOS has no full device, so there standard error stays the broken pipe.
FILL_STDERR = "2>/dev/full" if Path("/dev/full").exists() else ""


def run_redirected(redirection, *command, stderr=subprocess.PIPE):
    """Run `command` with the shell's `redirection` applied to its streams."""
    arguments = ["sh", "-c", f'exec "$@" {redirection}', "sh", *map(str, command)]
    return subprocess.run(arguments, text=True, stderr=stderr)


@pytest.fixture(scope="module")
def expected_files(cli, phantom, tmp_path_factory):
    output = tmp_path_factory.mktemp("expected")
    cli(*make_run_arguments(phantom, output), *OPTIONS)
    return read_reproducible_files(output)


@pytest.fixture
def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    "redirection, program", [(CLOSE_ALL, PETFIT), (FILL_STDERR, PETFIT_WITHOUT_REPORT)]
)
def test_run_finishes_with_unusable_streams(
    phantom, expected_files, tmp_path, broken_pipe, redirection, program
):
    command = [*program, *make_run_arguments(phantom, tmp_path), *OPTIONS, "--json"]
    assert run_redirected(redirection, *command, stderr=broken_pipe).returncode == 0
    assert read_reproducible_files(tmp_path) == expected_files


def test_usage_error_keeps_exit_code_with_broken_stderr(broken_pipe):
    assert run_redirected("", *PETFIT, "run", stderr=broken_pipe).returncode == 2


@pytest.mark.parametrize("redirection, stream_name", [("<&-", "input"), (">&-", "output")])
def test_curves_names_closed_stream_that_it_needs(redirection, stream_name):
    result = run_redirected(redirection, *PETFIT, "curves", "-")
    assert result.returncode == 2
    assert f"standard {stream_name}" in result.stderr.lower()
    assert "closed" in result.stderr
    assert "Traceback" not in result.stderr


def test_guard_streams_reserves_standard_descriptors(tmp_path):
    program = (
        "import sys; from petfit.cli.streams import guard_streams; guard_streams()\n"
        "sys.exit(open(sys.argv[1], 'w').fileno())"
    )
    result = run_redirected(CLOSE_ALL, sys.executable, "-c", program, tmp_path / "file")
    assert result.returncode > 2
