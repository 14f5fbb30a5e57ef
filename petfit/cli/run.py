"""The `petfit run` command."""

from pathlib import Path
from typing import Any

import click

from petfit.cli import options


@click.command()
@click.argument("scan", type=options.FILE)
@options.image_options
@click.option(
    "-o", "--output", type=options.DIRECTORY, help="Output directory.  [default: SCAN_petfit]"
)
@options.fitting_options
@options.scheduler
def run(
    scan: Path, output: Path | None, as_json: bool, strict: bool, **fitting_values: Any
) -> None:
    """Make V_D, model-order and probability maps from a 4D scan.

    Frame times and the activity unit come from the JSON sidecar beside SCAN, or from --frames.
    """
    from petfit.io.files import get_stem
    from petfit.workflows.fit import run_scan

    output = output or Path(f"{get_stem(scan)}_petfit")
    record = run_scan(scan, output, *options.parse_fitting_options(**fitting_values))
    if as_json:
        options.print_json(record, output=str(output))
    if strict:
        options.exit_on_blocking_warnings(record)
