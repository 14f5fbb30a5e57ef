"""The `petfit simulate` command."""

import math
from pathlib import Path
from typing import Any

import click

from petfit.cli import options
from petfit.cli.process import configure_logging

# A scan that is fitted in seconds, with enough voxels to learn a prior and a delay to be found.
PHANTOM_DEFAULTS: dict[str, Any] = {"voxels": 20_000, "noise": 0.15, "delay": 5.0, "seed": 0}


@click.command(context_settings={"show_default": True})
@click.option("-o", "--output", type=options.DIRECTORY, required=True, help="Output directory.")
@click.option(
    "--voxels",
    type=click.IntRange(1, 20_000_000),
    default=PHANTOM_DEFAULTS["voxels"],
    help="Voxels in the mask.",
)
@click.option(
    "--noise",
    type=click.FloatRange(0, 2),
    default=PHANTOM_DEFAULTS["noise"],
    help="Noise SD over activity, in a five-minute frame at 45 minutes: 0.15 is 15%.",
)
@click.option(
    "--delay",
    type=click.FloatRange(-60, 60),
    default=PHANTOM_DEFAULTS["delay"],
    help="Seconds by which the tissue lags the blood samples.",
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=PHANTOM_DEFAULTS["seed"], help="Random seed."
)
@click.option(
    "--phantom",
    type=click.Choice(["smooth", "counts"], case_sensitive=False),
    default="smooth",
    help="Uniform tissues with smooth normal noise, or a scan reconstructed from Poisson counts.",
)
@click.option(
    "--blood",
    type=click.Choice(["exact", "hand"], case_sensitive=False),
    default="exact",
    help="The true input, or 47 noisy samples and seven parent fractions.",
)
@click.option(
    "--reference",
    is_flag=True,
    help="Also write the cerebellum as a reference mask, and the true BP_ND.",
)
@click.option(
    "--binding",
    type=click.FloatRange(0, 5),
    default=1.0,
    help="With --phantom counts: a factor on every region's specific binding. 0.4 is an "
    "occupancy of 60%.",
)
@options.overwrite
@options.quiet
def simulate(output: Path, quiet: bool, **settings: Any) -> None:
    """Write a brain-like phantom: scan, sidecar, mask, blood and true maps."""
    from petfit.workflows.simulate import save_phantom

    if math.isnan(settings["noise"] + settings["delay"] + settings["binding"]):
        raise click.UsageError("--noise, --delay and --binding must be numbers.")
    configure_logging(quiet)
    save_phantom(output, **settings)
