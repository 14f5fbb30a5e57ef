"""The `petfit curves` command."""

from pathlib import Path
from typing import Any

import click

from petfit.cli import options


@click.command()
@click.argument("table", type=options.TABLE)
@click.option(
    "-o", "--output", type=options.DIRECTORY, help="Also save the table and a report here."
)
@options.fitting_options
def curves(
    table: Path, output: Path | None, as_json: bool, strict: bool, **fitting_values: Any
) -> None:
    """Fit regional curves, and print one TSV row for each.

    TABLE has frame_start, frame_end or frame_duration, and one column for each curve.
    Give - to read it from standard input.
    """
    from petfit.storage.tables import format_rows
    from petfit.workflows.fit import run_curves

    if not output and fitting_values["stability"]:
        raise click.UsageError("--stability saves a table and a figure, so it needs -o.")
    if not output:
        options.require_stdout()
    record, rows = run_curves(table, output, *options.parse_fitting_options(**fitting_values))
    if as_json:
        options.print_json(record, results=rows)
    else:
        click.echo(format_rows(rows).encode(), nl=False)
    if strict:
        options.exit_on_blocking_warnings(record)
