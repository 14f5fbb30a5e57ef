"""The manual's worked studies, run as they are printed."""

import contextlib
import re
import subprocess
from pathlib import Path

import pytest

from tests.commands import parse_tsv

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
# Defines `petfit` as a shell function, which sends its working directory and its arguments to the
# test on one line, and blocks until the test replies. The script's own output goes to stderr.
SHELL_PRELUDE = r"""
exec 3>&1 4<&0 >&2 </dev/null
petfit() {
    local IFS=$'\t'
    printf '%s\t%s\n' "$PWD" "$*" >&3
    read -r <&4
}
"""


def run_section(cli, section_index, directory):
    """Run a section's code blocks in bash, and each of their `petfit` commands in this process."""
    section = TUTORIAL.read_text().split("\n## ")[section_index]
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
    with subprocess.Popen(
        ["bash", "-ec", SHELL_PRELUDE + script],
        cwd=directory,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as shell:
        for line in shell.stdout:
            working_directory, *arguments = line.removesuffix("\n").split("\t")
            with contextlib.chdir(working_directory):
                cli(*arguments)
            print(file=shell.stdin, flush=True)
    assert shell.returncode == 0


def test_blocking_study_recovers_occupancy(cli, tmp_path):
    run_section(cli, 1, tmp_path)
    (row,) = parse_tsv((tmp_path / "occupancy/occupancy.tsv").read_text())
    assert float(row["occupancy_lower"]) < 0.6 < float(row["occupancy_upper"])
    assert float(row["vnd"]) == pytest.approx(1.1, abs=0.2)
    assert (tmp_path / "occupancy/occupancy.png").exists()


def test_retest_study_has_high_icc(cli, tmp_path):
    run_section(cli, 2, tmp_path)
    rows = parse_tsv((tmp_path / "retest/retest.tsv").read_text())
    assert len(rows) == 3
    assert all(float(row["icc"]) > 0.7 for row in rows)
    assert (tmp_path / "retest/retest.png").exists()
