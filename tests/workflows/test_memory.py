"""The peak memory of real processes."""

import json
import subprocess
import sys

import numpy as np

from tests import studies
from tests.commands import make_run_arguments

# A child inherits its parent's peak, so the measured process is the child of this small one.
PRINT_PEAK_BYTES_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak * (1 if sys.platform == "darwin" else 1024))
"""


def write_dense_blood(path, phantom, sample_count):
    """Write the phantom's blood, resampled at `sample_count` times and with 2% noise."""
    time, *series = np.loadtxt(phantom / "blood.csv", delimiter=",", skiprows=1, unpack=True)
    dense_time = np.linspace(0, time[-1], sample_count)
    rng = np.random.default_rng(0)
    columns = {"time[s]": dense_time}
    for name, values in zip(("plasma", "whole_blood"), series, strict=True):
        columns[name] = np.interp(dense_time, time, values) * rng.normal(1, 0.02, sample_count)
    path.write_text(studies.format_table(columns))


def test_run_with_longest_blood_file_takes_under_500_mb_as_check_estimates(cli, phantom, tmp_path):
    write_dense_blood(tmp_path / "blood.csv", phantom, sample_count=200_000)
    run_arguments = make_run_arguments(phantom, tmp_path / "out", blood=tmp_path / "blood.csv")
    input_arguments = run_arguments[1:-2]
    # This also fills the compile cache.
    estimate = json.loads(cli("check", *input_arguments, "--json", "-j", 2).stdout)["estimate"]
    command = [sys.executable, "-m", "petfit", *run_arguments, "-j", "2"]
    peak_bytes = subprocess.check_output([sys.executable, "-c", PRINT_PEAK_BYTES_SCRIPT, *command])
    peak_megabytes = int(peak_bytes) / 1e6
    assert peak_megabytes < 500
    assert 0.5 < estimate["megabytes"] / peak_megabytes < 2
