"""The number of cores that a job may use."""

import pytest

from petfit.execution.options import count_available_cores


@pytest.mark.parametrize("variable", ["SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"])
def test_count_available_cores_respects_slurm_allocation(monkeypatch, variable):
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.setenv(variable, "1")
    assert count_available_cores() == 1
