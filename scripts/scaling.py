"""Time a resumed run and a ten times larger run against a complete run. It needs 1 GB of disk."""

import tempfile
import time
from pathlib import Path

import click

from petfit.simulation.smooth_phantom import FRAMES
from scripts.benchmark import (
    WARM_UP_VOXEL_COUNT,
    has_identical_maps,
    make_run_arguments,
    run_petfit,
    start_petfit,
    time_phantom_fit,
)

_KILL_TIME_FRACTION = 0.7  # of a complete run's wall time
_BYTES_PER_VALUE = 4


@click.command(context_settings={"show_default": True})
@click.option("--voxels", "voxel_count", default=250_000)
def main(voxel_count: int) -> None:
    """Print the time of an up-to-date, a resumed and a larger run, and the larger run's memory."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        sizes = {"small": WARM_UP_VOXEL_COUNT, "full": voxel_count, "large": 10 * voxel_count}
        for name, size in sizes.items():
            run_petfit(directory, "simulate", "-o", directory / name, "--voxels", size, "--seed", 2)
        time_phantom_fit(directory / "small", 2)  # compiles the kernels
        complete_seconds = time_phantom_fit(directory / "full", 2).wall_seconds

        arguments = make_run_arguments(directory / "full", "resumed", 2)
        with start_petfit(directory, *arguments) as process:
            time.sleep(_KILL_TIME_FRACTION * complete_seconds)
            process.kill()
        resumed_seconds = run_petfit(directory, *arguments).wall_seconds
        up_to_date_seconds = run_petfit(directory, *arguments).wall_seconds
        click.echo(
            f"A complete run takes {complete_seconds:.1f} s; "
            f"one that is up to date, {up_to_date_seconds:.1f} s"
        )
        click.echo(
            f"After a kill at {_KILL_TIME_FRACTION:.0%}: "
            f"{resumed_seconds / complete_seconds:.2f} of a complete run"
        )
        is_identical = has_identical_maps(directory / "maps2", directory / "resumed")
        click.echo(f"Identical maps: {is_identical}")

        large = time_phantom_fit(directory / "large", 2)
        data_megabytes = sizes["large"] * len(FRAMES) * _BYTES_PER_VALUE / 1e6
        click.echo(
            f"Ten times the voxels: {large.wall_seconds / complete_seconds:.1f} times as long"
        )
        click.echo(
            f"Peak {large.peak_megabytes:.0f} MB, for {data_megabytes:.0f} MB of masked data"
        )


if __name__ == "__main__":
    main()
