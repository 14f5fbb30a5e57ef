"""The `petfit demo` command."""

import shlex
from pathlib import Path

import click

from petfit.cli import options
from petfit.cli.simulate import PHANTOM_DEFAULTS


@click.command()
@click.option(
    "-o",
    "--output",
    type=options.DIRECTORY,
    default="petfit-demo",
    show_default=True,
    help="Output directory.",
)
@options.workers
@options.overwrite
@options.quiet
def demo(output: Path, workers: int | None, overwrite: bool, quiet: bool) -> None:
    """Simulate a small scan, fit it, and say where to look."""
    from petfit.workflows.fit import run_scan
    from petfit.workflows.simulate import format_accuracy_table, save_phantom

    phantom_directory = output / "phantom"
    maps_directory = output / "maps"
    scan = phantom_directory / "scan.nii.gz"
    mask = phantom_directory / "mask.nii.gz"
    blood = phantom_directory / "blood.csv"
    request, execution_options = options.parse_fitting_options(
        quiet, workers, overwrite, blood=(blood,), mask=mask
    )
    save_phantom(phantom_directory, **PHANTOM_DEFAULTS, overwrite=overwrite)
    run_scan(scan, maps_directory, request, execution_options)
    command = ["petfit", "run", scan, "--mask", mask, "--input", blood, "-o", maps_directory]
    report = maps_directory / "report.html"
    click.echo(
        f"\n{format_accuracy_table(phantom_directory, maps_directory)}\n\n"
        f"Open {report} in a browser, or {maps_directory / 'vd.nii.gz'} beside "
        f"{phantom_directory / 'true_vd.nii.gz'} in any NIfTI viewer.\n"
        f"The fit was this command:\n  {shlex.join(map(str, command))}"
    )
