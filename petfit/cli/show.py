"""The `petfit show` command."""

import logging
import re
from pathlib import Path

import click

from petfit.cli import options
from petfit.cli.process import configure_logging

logger = logging.getLogger(__name__)


@click.command()
@click.argument("results", type=click.Path(exists=True, path_type=Path))
@click.option("--voxel", type=(int, int, int), metavar="I J K", help="Array indices, from 0.")
@click.option("--curve", metavar="NAME", help="A region of --labels, or a column of the table.")
@click.option(
    "-o",
    "--output",
    type=options.NEW_FILE,
    help="A .png, .svg or .pdf file.  [default: named after RESULTS and the voxel]",
)
@click.option("--draws", type=options.NEW_FILE, help="Also save posterior draws in this .tsv file.")
@click.option("--overwrite", is_flag=True, help="Replace those files if they exist.")
def show(
    results: Path,
    voxel: tuple[int, int, int] | None,
    curve: str | None,
    output: Path | None,
    draws: Path | None,
    overwrite: bool,
) -> None:
    """Draw one voxel's or curve's data, each order's fit, and its posterior.

    RESULTS is the directory of a finished run, or its run.json. The run's inputs are read again.
    """
    from petfit.report.plotting import encode_figure
    from petfit.report.posterior_figures import plot_voxel_posterior
    from petfit.storage.cache_key import describe_software_changes
    from petfit.storage.files import write_atomically
    from petfit.storage.tables import format_rows, make_rows
    from petfit.workflows.show import get_run_name, inspect_saved_run

    configure_logging(quiet=False)
    if voxel and curve:
        raise click.UsageError("Give --voxel or --curve, not both.")
    name_parts = (get_run_name(results), *map(str, voxel or [curve or "curve"]))
    output = output or Path(re.sub(r"[^\w-]+", "_", "_".join(name_parts)) + ".png")
    options.validate_new_file(output, "-o", overwrite, options.FIGURE_SUFFIXES)
    if draws:
        options.validate_new_file(draws, "--draws", overwrite, (".tsv",))
    inspected = inspect_saved_run(results, voxel, curve)
    title = inspected.name
    if changes := describe_software_changes(inspected.record.cache_key):
        title += ", by the current version's model"
        logger.warning(
            "The figure is from the current version's model, and may differ from the saved "
            "results: %s.",
            "; ".join(changes),
        )
    figure = plot_voxel_posterior(title, inspected.inspection, inspected.frames, inspected.unit)
    write_atomically(output, encode_figure(figure, output.suffix[1:].lower()))
    if draws:
        write_atomically(
            draws, format_rows(make_rows(inspected.inspection.make_draw_table())).encode()
        )
    click.echo(output)
