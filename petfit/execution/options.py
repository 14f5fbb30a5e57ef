"""The options that control how a job runs, none of which changes its results."""

import os
from dataclasses import dataclass

import joblib


@dataclass(frozen=True)
class ExecutionOptions:
    """Where a job runs, whether it reports progress, and whether it may replace results."""

    workers: int | None = None  # the number of threads; None for one on each available core
    overwrite: bool = False
    progress: bool = False
    scheduler: str | None = None  # the address of a Dask scheduler; None for this machine

    @property
    def thread_count(self) -> int:
        """The number of worker threads on this machine."""
        return self.workers or count_available_cores()


def count_available_cores() -> int:
    """Return the number of cores that CPU affinity, cgroup limits and SLURM allow this process."""
    core_count = joblib.cpu_count()  # accounts for all but SLURM
    slurm_limit = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if not slurm_limit.isdecimal():
        return core_count
    return max(min(core_count, int(slurm_limit)), 1)
