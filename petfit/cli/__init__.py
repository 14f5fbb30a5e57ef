"""The `petfit` command. Subcommands import the library only when they run."""

import click

from petfit import __version__
from petfit.cli.bids import bids
from petfit.cli.check import check
from petfit.cli.compare import compare
from petfit.cli.curves import curves
from petfit.cli.demo import demo
from petfit.cli.process import RootGroup
from petfit.cli.run import run
from petfit.cli.show import show
from petfit.cli.simulate import simulate


@click.group(
    cls=RootGroup,
    commands=[run, curves, check, show, compare, bids, simulate, demo],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="petfit")
def main() -> None:
    """Bayesian V_D, model-order and probability maps from dynamic PET."""
