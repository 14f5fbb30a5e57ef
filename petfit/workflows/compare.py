"""`petfit compare`: save a comparison of finished runs, with its report and its figure."""

from pathlib import Path

from petfit.analysis.comparison import Comparison
from petfit.diagnostics import WarningCode
from petfit.errors import OutputDirectoryError
from petfit.storage.cache_key import CacheKey
from petfit.storage.directory import OutputDirectory
from petfit.storage.files import hash_file
from petfit.storage.layout import RECORD_FILE, REPORT_FILE
from petfit.storage.manifest import Manifest
from petfit.storage.software import get_software_versions
from petfit.storage.tables import format_rows

_TITLE_BY_KIND = {"occupancy": "Occupancy", "retest": "Test and retest"}


class ComparisonRecord(Manifest, kw_only=True):
    """The content of comparison.json."""

    tables: list[str]  # the paths of the compared tables
    warnings: list[str]
    warning_codes: list[WarningCode]


def save_comparison(kind: str, comparison: Comparison, output_path: Path, overwrite: bool) -> None:
    """Save a comparison's table, figure and report in `output_path`, unless they are up to date.

    `kind` is "occupancy" or "retest". `overwrite` allows other results there to be replaced.
    """
    if (output_path / RECORD_FILE).exists():
        raise OutputDirectoryError(
            f"{output_path}: holds the results of a fit. Choose another directory."
        )
    directory = _make_output_directory(kind, comparison, output_path)
    if directory.find_up_to_date_record(overwrite):
        return
    from petfit.report.comparison_page import render_comparison  # matplotlib is slow to import

    page = render_comparison(_TITLE_BY_KIND[kind], comparison)
    record = ComparisonRecord(
        tables=list(directory.input_paths.values()),
        warnings=[diagnostic.format_message() for diagnostic in comparison.diagnostics],
        warning_codes=[diagnostic.code for diagnostic in comparison.diagnostics],
    )
    table_name, figure_name, report_name = directory.output_names
    with directory.lock() as lease, directory.publish(record, lease) as get_staging_path:
        get_staging_path(table_name).write_bytes(format_rows(comparison.rows).encode())
        get_staging_path(figure_name).write_bytes(page.png)
        get_staging_path(report_name).write_bytes(page.html.encode(errors="replace"))


def _make_output_directory(
    kind: str, comparison: Comparison, output_path: Path
) -> OutputDirectory[ComparisonRecord]:
    """Return the OutputDirectory of a comparison, whose cache key hashes each scan's table."""
    table_paths = {
        f"scan {number}": scan.table_path for number, scan in enumerate(comparison.scans, start=1)
    }
    first_scan = comparison.scans[0]
    settings = {
        "comparison": kind,
        "outcome": first_scan.outcome.name,
        "regions": ", ".join(first_scan.region_names),
    }
    input_hashes = {role: hash_file(path) for role, path in table_paths.items()}
    return OutputDirectory(
        path=output_path,
        record_name="comparison.json",
        record_type=ComparisonRecord,
        output_names=[f"{kind}.tsv", f"{kind}.png", REPORT_FILE],
        cache_key=CacheKey(get_software_versions(), settings, input_hashes),
        input_paths={role: str(path) for role, path in table_paths.items()},
    )
