"""The `petfit compare` commands."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from petfit.cli import options
from petfit.cli.process import BlockingWarningsError, configure_logging

if TYPE_CHECKING:
    from petfit.analysis.comparison import Comparison

_RESULTS_PATH = click.Path(exists=True, path_type=Path)
_comparison_options = options.combine_options(
    click.option(
        "-o",
        "--output",
        type=options.DIRECTORY,
        help="Also save the table, a report and its figure here.",
    ),
    options.regions,
    click.option(
        "--bp", "binding", is_flag=True, help="Compare BP_ND, from runs that have V_D too."
    ),
    options.overwrite,
    options.quiet,
    options.strict,
)

logger = logging.getLogger(__name__)


@click.group()
def compare() -> None:
    """Compare the regional results of several scans."""


@compare.command()
@click.argument("baseline", type=_RESULTS_PATH)
@click.argument("blocked", type=_RESULTS_PATH)
@_comparison_options
def occupancy(
    baseline: Path, blocked: Path, regions: tuple[str, ...], binding: bool, **output_values: Any
) -> None:
    """Print one TSV row with the occupancy and V_ND, from two directories of regional results."""
    from petfit.analysis.comparison import compare_occupancy
    from petfit.analysis.regional_results import read_regional_results

    first, second = (read_regional_results(path, binding) for path in (baseline, blocked))
    _output_comparison("occupancy", compare_occupancy(first, second, regions), **output_values)


@compare.command()
@click.argument("pairs", type=options.TABLE)
@_comparison_options
def retest(pairs: Path, regions: tuple[str, ...], binding: bool, **output_values: Any) -> None:
    """Print each region's variability, ICC and smallest detectable difference.

    PAIRS is a table with the columns first and second, which name directories of regional results.
    """
    from petfit.analysis.comparison import compare_retest
    from petfit.analysis.regional_results import read_regional_results
    from petfit.io.files import InputFileRegistry
    from petfit.io.pairs import read_pairs

    scans = [
        read_regional_results(path, binding) for path in read_pairs(pairs, InputFileRegistry())
    ]
    _output_comparison("retest", compare_retest(scans, regions), **output_values)


def _output_comparison(
    kind: str,
    comparison: Comparison,
    output: Path | None,
    overwrite: bool,
    quiet: bool,
    strict: bool,
) -> None:
    """Save `comparison` if there is an `output` directory, and print its warnings and table."""
    from petfit.storage.tables import format_rows
    from petfit.workflows.compare import save_comparison

    configure_logging(quiet)
    if output:
        save_comparison(kind, comparison, output, overwrite)
    else:
        options.require_stdout()
    for diagnostic in comparison.diagnostics:
        logger.warning("%s", diagnostic.format_message())
    click.echo(format_rows(comparison.rows).encode(), nl=False)
    if strict and comparison.diagnostics:
        raise BlockingWarningsError.from_diagnostics(comparison.diagnostics)
