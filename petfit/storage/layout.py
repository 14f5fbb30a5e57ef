"""The names of a fit's files and columns, in a directory of its own or in a BIDS derivative."""

from dataclasses import dataclass
from typing import override

from petfit.inference.map_specs import MapSpec
from petfit.models.parameters import ORDER_COUNT
from petfit.storage.tables import BIDS_MISSING_VALUE, Cell, Row, format_rows

RECORD_FILE = "run.json"
REPORT_FILE = "report.html"
INPUT_FUNCTION_FILE = "input_function.tsv"
REFERENCE_FILE = "reference.tsv"
REFERENCE_SIDECAR_FILE = "reference.json"
RESULTS_FILE = "results.tsv"
REGIONS_FILE = "regions.tsv"
SUMMARY_FILE = "summary.tsv"
STABILITY_FILE = "stability.tsv"

type Sidecar = dict[str, str | list[str]]


@dataclass(frozen=True)
class Layout:
    """The naming scheme of `petfit run` and `petfit curves`, which use a directory for each fit."""

    def get_file_name(self, name: str) -> str:
        """Return this layout's name for the output `name`, which is not a map."""
        return name

    def get_map_name(self, spec: MapSpec) -> str:
        """Return the name of a map's image file."""
        return f"{spec.name}.nii.gz"

    def make_sidecars(self, map_specs: list[MapSpec]) -> dict[str, Sidecar]:
        """Return the content of each JSON sidecar, by file name.

        `map_specs` lists the saved maps, and is empty for the fit of a table.
        """
        return {}

    def format_results(self, rows: list[Row], specs: list[MapSpec]) -> str:
        """Return the results of a table's TACs as TSV. `specs` describe the columns of `rows`."""
        return format_rows(rows)


@dataclass(frozen=True)
class BidsLayout(Layout):
    """The naming scheme of the draft BIDS extension for PET derivatives."""

    prefix: str  # the entities of the source file and of the model
    suffix: str  # "mimap" for the fit of an image, "kinpar" for that of a table
    metadata: Sidecar  # the fields that every sidecar has

    @override
    def get_file_name(self, name: str) -> str:
        ending = ".tsv" if name == RESULTS_FILE else f"-{name}"
        return f"{self.prefix}_{self.suffix}{ending}"

    @override
    def get_map_name(self, spec: MapSpec) -> str:
        return f"{self.prefix}_meas-{spec.bids_name.replace('-', '')}_mimap.nii.gz"

    @override
    def make_sidecars(self, map_specs: list[MapSpec]) -> dict[str, Sidecar]:
        if not map_specs:
            return {f"{self.prefix}_kinpar.json": self.metadata}
        sidecars: dict[str, Sidecar] = {}
        for spec in map_specs:
            name = self.get_map_name(spec).replace(".nii.gz", ".json")
            sidecars[name] = {**self.metadata, "Description": spec.description, "Units": spec.unit}
        return sidecars

    @override
    def format_results(self, rows: list[Row], specs: list[MapSpec]) -> str:
        return format_rows(convert_to_bids_rows(rows, specs), missing=BIDS_MISSING_VALUE)


def convert_to_bids_rows(rows: list[Row], specs: list[MapSpec]) -> list[Row]:
    """Return `rows` with the BIDS PET extension's column names, and SDs as percentages.

    `specs` describe the columns. The extension gives a standard error as a percentage of its value.
    """
    bids_names = _make_bids_column_names(specs)
    value_column_by_sd_column = {spec.name: spec.sd_of for spec in specs if spec.sd_of}
    bids_rows = []
    for row in rows:
        percentages = {
            sd_column: _compute_percentage(row[sd_column], row[value_column])
            for sd_column, value_column in value_column_by_sd_column.items()
            if sd_column in row
        }
        bids_rows.append(
            {
                bids_names.get(column, column.replace("_", "-")): cell
                for column, cell in (row | percentages).items()
            }
        )
    return bids_rows


def _make_bids_column_names(specs: list[MapSpec]) -> dict[str, str]:
    """Return the BIDS name of each column, keyed by petfit's name."""
    bids_names = {"curve": "name"}
    for spec in specs:
        if spec.is_by_order:
            for order in range(1, ORDER_COUNT):
                bids_names[f"{spec.name}_{order}"] = f"{spec.bids_name}-{order}"
        bids_names[spec.name] = f"{bids_names[spec.sd_of]}-se" if spec.sd_of else spec.bids_name
    return bids_names


def _compute_percentage(sd: Cell, value: Cell) -> float | None:
    """Return `sd` as a percentage of `value`, to four significant digits, or None if undefined."""
    if sd is None or not value:
        return None
    return float(f"{100 * float(sd) / abs(float(value)):.4g}")
