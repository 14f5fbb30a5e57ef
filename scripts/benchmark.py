"""Time `petfit run` against spectral analysis, on the same phantom and in one run.

An NNLS unit is the time of one `scipy.optimize.nnls` fit with 100 bases. petfit is timed as a
complete process: start-up, reading, fitting and writing. Use an idle Linux or macOS machine.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from scripts.nnls_timing import ScanData, simulate_shuffled_tacs, time_nnls_fit

WARM_UP_VOXEL_COUNT = 3000  # enough to use every kernel
_DELAY_SECONDS = 5.0
_MAX_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class ResourceUsage(NamedTuple):
    """The time and memory that one process used."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


class _RoundRatios(NamedTuple):
    """The results of one round of the benchmark."""

    # CPU time per voxel, in NNLS units.
    one_worker_cost: float
    two_worker_cost: float
    speed_up: float  # of two workers over one, in wall time
    # CPU time relative to that of the default run.
    spatial_cost: float
    reference_cost: float


def start_petfit(work_directory: Path, *arguments: object) -> subprocess.Popen[bytes]:
    """Start the petfit command, with its compile cache and its log in `work_directory`."""
    command = [sys.executable, "-m", "petfit", *map(str, arguments)]
    environment = os.environ | {"PETFIT_CACHE_DIR": str(work_directory / "cache")}
    with (work_directory / "log").open("wb") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def run_petfit(work_directory: Path, *arguments: object) -> ResourceUsage:
    """Run the petfit command as `start_petfit` does, and return the resources that it used.

    Raises:
        click.ClickException: The command failed. The message is its log.
    """
    start_time = time.perf_counter()
    _, status, usage = os.wait4(start_petfit(work_directory, *arguments).pid, 0)
    if status:
        raise click.ClickException((work_directory / "log").read_text())
    return ResourceUsage(
        wall_seconds=time.perf_counter() - start_time,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        peak_megabytes=usage.ru_maxrss * _MAX_RSS_UNIT_BYTES / 1e6,
    )


def make_run_arguments(
    phantom_directory: Path, output_name: str, worker_count: int, uses_reference: bool = False
) -> list[object]:
    """Return the arguments of a `petfit run` that writes to a sibling of `phantom_directory`.

    The input is the phantom's reference region if `uses_reference`, and otherwise its blood.
    """
    arguments = ["run", phantom_directory / "scan.nii.gz"]
    arguments += ["--mask", phantom_directory / "mask.nii.gz"]
    if uses_reference:
        arguments += ["--reference", phantom_directory / "reference.nii.gz"]
    else:
        arguments += ["--input", phantom_directory / "blood.csv"]
    return [*arguments, "-o", phantom_directory.with_name(output_name), "-j", worker_count]


def time_phantom_fit(phantom_directory: Path, worker_count: int, *options: str) -> ResourceUsage:
    """Run `petfit run` on a phantom, overwriting the sibling directory "maps<worker_count>"."""
    arguments = make_run_arguments(phantom_directory, f"maps{worker_count}", worker_count)
    return run_petfit(phantom_directory.parent, *arguments, "--overwrite", *options)


def has_identical_maps(first_directory: Path, second_directory: Path) -> bool:
    """Return whether every map in `first_directory` has the same bytes in `second_directory`."""
    return all(
        path.read_bytes() == (second_directory / path.name).read_bytes()
        for path in first_directory.glob("*.nii.gz")
    )


def _run_round(phantom_directory: Path, scan: ScanData) -> _RoundRatios:
    """Time each configuration once, on the phantom whose TACs are `scan`.

    Runs that are compared are consecutive, because the speed of a shared machine drifts.
    """
    nnls_seconds_before = time_nnls_fit(scan, _DELAY_SECONDS)
    one_worker = time_phantom_fit(phantom_directory, 1)
    nnls_seconds = (nnls_seconds_before + time_nnls_fit(scan, _DELAY_SECONDS)) / 2
    spatial = time_phantom_fit(phantom_directory, 2, "--spatial")
    two_workers = time_phantom_fit(phantom_directory, 2)
    arguments = make_run_arguments(phantom_directory, "binding", 2, uses_reference=True)
    reference = run_petfit(phantom_directory.parent, *arguments, "--overwrite")
    click.echo(
        f"NNLS unit {nnls_seconds * 1e3:.3f} ms; "
        f"one worker {one_worker.wall_seconds:.1f} s (CPU {one_worker.cpu_seconds:.1f}); "
        f"two {two_workers.wall_seconds:.1f} s (CPU {two_workers.cpu_seconds:.1f}); "
        f"peak {two_workers.peak_megabytes:.0f} MB"
    )
    voxel_count = len(scan.tacs.values)
    return _RoundRatios(
        one_worker_cost=one_worker.cpu_seconds / voxel_count / nnls_seconds,
        two_worker_cost=two_workers.cpu_seconds / voxel_count / nnls_seconds,
        speed_up=one_worker.wall_seconds / two_workers.wall_seconds,
        spatial_cost=spatial.cpu_seconds / two_workers.cpu_seconds,
        reference_cost=reference.cpu_seconds / two_workers.cpu_seconds,
    )


@click.command(context_settings={"show_default": True})
@click.option("--voxels", "voxel_count", default=250_000)
@click.option("--noise", default=0.15)
@click.option("--repeats", "round_count", default=3, help="Ratios are medians of this many rounds.")
def main(voxel_count: int, noise: float, round_count: int) -> None:
    """Print the cost of compilation, the CPU time per voxel and the speed-up with two workers."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        small_phantom = directory / "small"
        full_phantom = directory / "full"
        simulate = ["simulate", "--noise", noise, "--delay", _DELAY_SECONDS, "--seed", 1]
        run_petfit(directory, *simulate, "-o", small_phantom, "--voxels", WARM_UP_VOXEL_COUNT)
        run_petfit(directory, *simulate, "-o", full_phantom, "--voxels", voxel_count, "--reference")

        cold = time_phantom_fit(small_phantom, 2)
        warm = time_phantom_fit(small_phantom, 2)
        compile_seconds = cold.wall_seconds - warm.wall_seconds
        click.echo(f"Compiling: {compile_seconds:.1f} s, peak {cold.peak_megabytes:.0f} MB")
        click.echo(f"{WARM_UP_VOXEL_COUNT:,} voxels with a warm cache: {warm.wall_seconds:.1f} s")

        scan = simulate_shuffled_tacs(voxel_count, noise, 1, _DELAY_SECONDS)
        rounds = [_run_round(full_phantom, scan) for _ in range(round_count)]
        median = _RoundRatios(*np.median(rounds, axis=0))
        click.echo(
            f"CPU time in NNLS units: {median.one_worker_cost:.2f} with one worker, "
            f"{median.two_worker_cost:.2f} with two"
        )
        click.echo(f"Two workers are {median.speed_up:.2f} times as fast as one")
        click.echo(f"By Amdahl's law, {2 / median.speed_up - 1:.0%} of the run is serial")
        click.echo(
            f"Identical maps: {has_identical_maps(directory / 'maps1', directory / 'maps2')}"
        )
        click.echo(
            f"Relative CPU time: {median.spatial_cost:.2f} with --spatial, "
            f"{median.reference_cost:.2f} with --reference"
        )


if __name__ == "__main__":
    main()
