"""Regenerate the tables of maps in docs/outputs.md from the maps' specifications."""

import re
from pathlib import Path

import numpy as np

from petfit.inference.map_specs import MAP_GROUPS, MapSpec
from petfit.io.settings import load_settings
from petfit.report.html import format_unit
from scripts.command_line import format_row

PAGE_PATH = Path(__file__).parents[1] / "docs" / "outputs.md"
_TABLE_PATTERN = re.compile(
    r"(?P<marker><!-- (?P<title>[\w ]+), from scripts.outputs_page -->\n)(?:\|.*\n)*"
)


def _format_cells(spec: MapSpec) -> list[str]:
    name = f"`{spec.name}`"
    if spec.is_by_order:
        name += " (4D)"
    if spec.dtype is np.uint8:
        name += " (uint8)"
    return [name, spec.description, format_unit(spec.unit), f"`{spec.bids_name}`"]


def _format_table(is_optional: bool) -> str:
    """Return the table of the maps that need an option, or else of those that always exist."""
    header = ["Map", "Holds", "Unit", "In BIDS"]
    if is_optional:
        header.insert(0, "Asked for by")
    lines = [format_row(*header), "|---" * len(header) + "|"]
    model = load_settings("default", {}).model
    for group in MAP_GROUPS:
        if bool(group.option) != is_optional:
            continue
        option_cell = f"`{group.option}`".replace("|", "\\|")
        for index, spec in enumerate(group.make_specs(model)):
            cells = _format_cells(spec)
            if is_optional:
                cells.insert(0, option_cell if index == 0 else "")
            lines.append(format_row(*cells))
    return "\n".join(lines) + "\n"


def regenerate_tables(page: str) -> str:
    """Return the Markdown text `page` with the table after each marker comment regenerated."""
    return _TABLE_PATTERN.sub(
        lambda match: match["marker"] + _format_table(match["title"] == "Maps on request"), page
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(regenerate_tables(PAGE_PATH.read_text("utf-8")), "utf-8")
