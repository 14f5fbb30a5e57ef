"""The `petfit check` command."""

from pathlib import Path
from typing import Any

import click

from petfit.cli import options


@click.command()
@click.argument("path", metavar="SCAN", type=options.TABLE)
@options.image_options
@click.option(
    "--plot",
    type=options.NEW_FILE,
    help="Draw blood and tissue on one time axis, in a .png, .svg or .pdf file.",
)
@options.fitting_options
def check(
    path: Path, plot: Path | None, as_json: bool, strict: bool, **fitting_values: Any
) -> None:
    """Say how the inputs are understood, and fit no voxel.

    SCAN is a 4D image or a table of curves. The other arguments are those of run and curves.
    """
    from petfit.storage.files import write_atomically
    from petfit.workflows.check import check_inputs, format_check_summary

    request, execution_options = options.parse_fitting_options(**fitting_values)
    if plot:
        options.validate_new_file(
            plot, "--plot", execution_options.overwrite, options.FIGURE_SUFFIXES
        )
    record, analysis = check_inputs(path, request, execution_options.thread_count)
    if as_json:
        options.print_json(record)
    else:
        click.echo(format_check_summary(record, analysis))
    if plot:
        from petfit.report.plotting import encode_figure
        from petfit.report.scan_figures import plot_input_and_mean_tac

        figure = plot_input_and_mean_tac(analysis)
        write_atomically(plot, encode_figure(figure, plot.suffix[1:].lower()))
    if strict:
        options.exit_on_blocking_warnings(record)
