"""The group level: one table of a study's results, and an index page that starts with QC issues."""

import logging
from dataclasses import dataclass
from pathlib import Path

from petfit.bids.comparisons import SessionComparison, compare_sessions
from petfit.bids.derivative import Derivative, ScanOutcome
from petfit.bids.results import StudyResult, collect_results
from petfit.config.settings import Settings
from petfit.errors import InputError, Interface
from petfit.inference.map_specs import MapSpec, list_map_specs, make_outcome_specs
from petfit.io.bids.names import parse_entities
from petfit.report.html import render_template
from petfit.storage.files import write_atomically
from petfit.storage.layout import RECORD_FILE, REPORT_FILE, convert_to_bids_rows
from petfit.storage.run_record import RunRecord
from petfit.storage.tables import BIDS_MISSING_VALUE, Row, format_rows, read_rows

_TABLE_FILE = "group.tsv"
_INDEX_FILE = "index.html"
# The draft BIDS extension does not cover this table, so its columns keep the field's spelling.
_COLUMN_RENAMES = {"VB": "vB"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SummaryEntry:
    """A `StudyResult` with its QC issues as text: what the table and the index page show."""

    name: str
    kind: str
    tracer: str
    status: str
    path: Path  # of the record, or of the source if there is no record
    record: RunRecord | None  # None unless the result can be used
    qc_messages: list[str]

    @property
    def table_path(self) -> Path | None:
        """The path of the result's regional table, if it has one and can be used."""
        name = self.record.regional_table_name if self.record else None
        return self.path.with_name(name) if name else None

    @property
    def report_url(self) -> str:
        """The path of the result's report, relative to the study's output directory."""
        depth = 3 if "ses" in parse_entities(self.path) else 2  # sub-*/[ses-*/]pet
        directories = self.path.parent.parts[-depth:]
        return "/".join((*directories, self.path.name.removesuffix(RECORD_FILE) + REPORT_FILE))


def summarise_study(
    derivative: Derivative, comparisons: list[SessionComparison]
) -> list[ScanOutcome]:
    """Write the study's group.tsv and index.html, and run `comparisons` between its sessions.

    It covers every scan, whatever options it was fitted with.

    Returns:
        An outcome for each result, by descending number of QC issues, and then for each comparison.
    """
    sources = derivative.find_fittable_sources()
    if not any(derivative.path.glob("sub-*")):
        raise InputError(f"{derivative.path}: holds no results. Run the participant level first.")
    derivative.initialise_directory()
    results = collect_results(derivative, sources)
    entries = [_make_entry(result, derivative.bids_root) for result in results]
    _write_table(derivative, entries)
    entries.sort(key=lambda entry: (entry.record is not None, -len(entry.qc_messages)))
    _write_index(derivative, entries)
    outcomes = [_make_outcome(entry) for entry in entries]
    record_paths = [entry.path for entry in entries if entry.table_path]
    outcomes += [
        _run_comparison(derivative, record_paths, comparison) for comparison in comparisons
    ]
    return outcomes


def _make_entry(result: StudyResult, bids_root: Path) -> _SummaryEntry:
    """Return the summary of `result`, with the paths in its QC messages relative to `bids_root`."""
    # Paths are shown relative to the data set. They are shortened in the finished text, because
    # saved warnings and error files hold their paths as text too.
    root_prefix = f"{bids_root.absolute()}/"
    messages = [issue.format_message(Interface.BIDS) for issue in result.qc_issues]
    return _SummaryEntry(
        name=result.name,
        kind=result.source.kind,
        tracer=result.source.tracer,
        status=result.status,
        path=result.path,
        record=result.record,
        qc_messages=[message.replace(root_prefix, "") for message in messages],
    )


def _make_outcome(entry: _SummaryEntry) -> ScanOutcome:
    """Convert `entry` to a ScanOutcome in which every QC message is blocking."""
    return ScanOutcome(
        name=entry.name,
        kind=entry.kind,
        status=entry.status,
        messages=entry.qc_messages,
        warning_codes=entry.record.warning_codes if entry.record else [],
        blocking_messages=entry.qc_messages,
    )


def _run_comparison(
    derivative: Derivative, record_paths: list[Path], comparison: SessionComparison
) -> ScanOutcome:
    """Run and save one comparison of sessions, log its warnings, and return them as blocking."""
    diagnostics = compare_sessions(derivative.path, record_paths, comparison)
    messages = [diagnostic.format_message(Interface.BIDS) for diagnostic in diagnostics]
    for message in messages:
        logger.warning("%s", message)
    return ScanOutcome(
        name=comparison.kind,
        kind="comparison",
        status="compared",
        messages=messages,
        warning_codes=[diagnostic.code for diagnostic in diagnostics],
        blocking_messages=messages,
    )


def _write_index(derivative: Derivative, entries: list[_SummaryEntry]) -> None:
    """Write the study's index.html, and log how many of `entries` have QC issues."""
    models = [entry.record.settings.model for entry in entries if entry.record]
    page = render_template(
        "index.html",
        name=derivative.bids_root.resolve().name,
        scans=entries,
        outcomes=sorted({model.outcome for model in models}, reverse=True),
        deliveries=sorted({model.averages[0] for model in models}),
        table=_TABLE_FILE,
    )
    index_path = derivative.path / _INDEX_FILE
    write_atomically(index_path, page.encode(errors="replace"))
    issue_count = sum(bool(entry.qc_messages) for entry in entries)
    logger.info("%d of %d have QC issues: see %s.", issue_count, len(entries), index_path)


def _write_table(derivative: Derivative, entries: list[_SummaryEntry]) -> None:
    """Write the study's group.tsv, with the rows of all `entries`."""
    fitted_settings = [entry.record.settings for entry in entries if entry.record]
    specs = _select_columns(fitted_settings or [derivative.request.settings])
    rows = [row for entry in entries for row in _make_table_rows(entry, specs)]
    text = format_rows(rows, BIDS_MISSING_VALUE)
    write_atomically(derivative.path / _TABLE_FILE, text.encode(errors="replace"))


def _select_columns(fitted_settings: list[Settings]) -> list[MapSpec]:
    """Return each model's outcome, the other maps that have a median, the order and the flags."""
    by_model = sorted(fitted_settings, key=lambda settings: settings.model.bids_label)
    specs = [spec for settings in by_model for spec in make_outcome_specs(settings.model)]
    specs += [spec for settings in by_model for spec in list_map_specs(settings)]
    specs_by_name = {spec.name: spec for spec in specs}
    summarised_specs = [spec for spec in specs_by_name.values() if spec.is_summarised]
    return [*summarised_specs, specs_by_name["model_order"], specs_by_name["flags"]]


def _make_table_rows(entry: _SummaryEntry, specs: list[MapSpec]) -> list[Row]:
    """Return the rows of group.tsv for one result: its identity, its values and its status."""
    entities = parse_entities(entry.path)
    identity: Row = {
        "participant_id": f"sub-{entities['sub']}",
        "session_id": f"ses-{entities['ses']}" if "ses" in entities else None,
        "source": entry.name,
        "tracer": entry.tracer,
    }
    qc_words = [word for message in entry.qc_messages for word in message.split()]
    status: Row = {"status": entry.status, "doubts": " ".join(qc_words) or None}
    return [
        identity | {_COLUMN_RENAMES.get(name, name): cell for name, cell in values.items()} | status
        for values in _read_values(entry, specs)
    ]


def _read_values(entry: _SummaryEntry, specs: list[MapSpec]) -> list[Row]:
    """Return the values of `specs` under their BIDS names, with a row for each region.

    An image also has a first row of medians, and a result that cannot be used has one empty row.
    """
    column_names = ["curve", *(spec.name for spec in specs)]
    (empty_row,) = convert_to_bids_rows([dict.fromkeys(column_names)], specs)
    if entry.record is None:
        return [empty_row]
    table_path = entry.table_path
    saved_rows = read_rows(table_path, entry.record.format_version) if table_path else []
    if not entry.record.has_maps:
        # The table of a table's fit already has the BIDS names.
        return [{name: row.get(name) for name in empty_row} for row in saved_rows]
    rows: list[Row] = [{"curve": "mask median", **entry.record.medians}]
    rows += [{"curve": row["region"], **row} for row in saved_rows]
    selected_rows = [{name: row.get(name) for name in column_names} for row in rows]
    return convert_to_bids_rows(selected_rows, specs)
