"""The argument and the output format that several scripts share."""

from pathlib import Path

import click

shared_directory_argument = click.argument(
    "shared_directory",
    type=click.Path(exists=True, path_type=Path),
    envvar="PETFIT_SHARED",
    metavar="SHARED",
)


def format_row(*cells: str) -> str:
    """Return `cells` as one row of a Markdown table, without a line ending."""
    return f"| {' | '.join(cells)} |"
