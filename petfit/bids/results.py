"""Collect a study's saved results for the group level, each with its status and QC issues."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import override

from petfit.bids.derivative import Derivative
from petfit.bids.qc import StudyIssue, check_peer_group, check_prior_coverage, check_result
from petfit.bids.references import is_reference_file
from petfit.bids.source import ScanSource
from petfit.bids.staleness import check_staleness
from petfit.bids.study_prior import read_study_prior
from petfit.diagnostics import Diagnostic
from petfit.io.bids.names import get_entity_set
from petfit.storage.layout import RECORD_FILE
from petfit.storage.manifest import read_manifest
from petfit.storage.run_record import RunRecord

# Tables that differ in these entities hold different regions, so their medians cannot be compared.
_REGION_KEYS = ("seg", "atlas", "label", "ref")


@dataclass(frozen=True)
class StudyResult:
    """One saved result of a scan, or a placeholder for a scan that has none."""

    name: str
    source: ScanSource
    status: str  # "fitted", "stale", "failed" or "missing"
    path: Path  # of the record, or of the source if there is no record
    record: RunRecord | None = None  # None unless the status is "fitted"
    qc_issues: list[Diagnostic] = field(default_factory=list)


class NotFitted(StudyIssue, frozen=True):
    """The scan has neither a result nor an error file."""

    @override
    def describe(self) -> str:
        return "No job has finished it."


class FitFailed(StudyIssue, frozen=True):
    """An attempt at the scan left an error file."""

    error_message: str  # the file's content
    has_earlier_result: bool

    @override
    def describe(self) -> str:
        if self.has_earlier_result:
            return f"A later attempt failed: {self.error_message}"
        return self.error_message


class RunsMissing(StudyIssue, frozen=True):
    """The result was fitted to fewer runs than its injection has."""

    @override
    def describe(self) -> str:
        return "It holds only some of its injection's runs. Fit it again."


def collect_results(derivative: Derivative, sources: list[ScanSource]) -> list[StudyResult]:
    """Return every saved result of `sources`, in any space or model, with all its QC issues.

    A source without a result gets a placeholder that says why.
    """
    results_by_path = {
        result.path: result for source in sources for result in _read_results(derivative, source)
    }
    results = list(results_by_path.values())
    # A fit against a reference skips the reference's own table, which is then not missing.
    if any(result.record and result.record.settings.has_reference for result in results):
        results = [
            result for result in results if result.record or not is_reference_file(result.path)
        ]
    issues_by_path: dict[Path, list[Diagnostic]] = defaultdict(list)
    for peers in _group_peers(results):
        issues_by_path |= _check_peers(derivative, peers)
    return [
        replace(result, qc_issues=[*result.qc_issues, *issues_by_path[result.path]])
        for result in results
    ]


def _read_results(derivative: Derivative, source: ScanSource) -> Iterator[StudyResult]:
    """Yield the saved results of one scan, or one placeholder if it has none."""
    error_paths = derivative.find_error_files(source)
    records = _read_records(derivative, source)
    failures: list[Diagnostic] = [
        FitFailed(path.read_text("utf-8").strip(), has_earlier_result=bool(records))
        for path in error_paths
    ]
    if not records:
        yield StudyResult(
            name=source.name,
            source=source,
            status="failed" if failures else "missing",
            path=source.path,
            qc_issues=failures or [NotFitted()],
        )
    for path, record in records.items():
        staleness_issues = check_staleness(derivative, source, path, record)
        issues = [*staleness_issues, *failures]
        if not _has_all_runs(record, source):
            issues.append(RunsMissing())
        yield StudyResult(
            name=path.name.partition("_model-")[0],
            source=source,
            status="stale" if staleness_issues else "fitted",
            path=path,
            record=None if staleness_issues else record,
            qc_issues=issues,
        )


def _read_records(derivative: Derivative, source: ScanSource) -> dict[Path, RunRecord]:
    """Return the records of the fits of `source`, by path.

    They are matched by the file that was fitted, since a result's name may lack its run or its
    partial volume correction.
    """
    pattern = f"sub-*_{derivative.make_layout(source).suffix}-{RECORD_FILE}"
    records = {}
    for path in sorted(derivative.get_scan_directory(source).glob(pattern)):
        record = read_manifest(path, RunRecord)
        if record and source.is_owner_of(record.files.tissue):
            records[path] = record
    # A fit of the whole injection supersedes those of its single runs.
    complete_records = {
        path: record for path, record in records.items() if _has_all_runs(record, source)
    }
    return complete_records or records


def _has_all_runs(record: RunRecord, source: ScanSource) -> bool:
    """Return whether the fit in `record` joined at least as many runs as `source` now has."""
    return len(record.files.later_runs) >= len(source.later_runs)


def _group_peers(results: list[StudyResult]) -> list[list[StudyResult]]:
    """Group the usable results by cohort, kind, model and set of regions."""
    groups: dict[Hashable, list[StudyResult]] = defaultdict(list)
    for result in results:
        if result.record:
            model_label = result.record.settings.model.bids_label
            regions = get_entity_set(result.path, _REGION_KEYS)
            groups[result.source.cohort, result.source.kind, model_label, regions].append(result)
    return list(groups.values())


def _check_peers(derivative: Derivative, peers: list[StudyResult]) -> dict[Path, list[Diagnostic]]:
    """Return the QC issues of each result in one group of peers, by the path of its record."""
    records = [peer.record for peer in peers if peer.record]
    source = peers[0].source
    # The prior's file is named after the results' model, which may not be the current job's.
    request = replace(derivative.request, settings=records[0].settings)
    saved = read_study_prior(replace(derivative, request=request), source.cohort)
    peer_names = [peer.name for peer in peers]
    issues_by_path = {}
    for peer, record, differences in zip(peers, records, check_peer_group(records), strict=True):
        issues = check_result(record, source.is_table, saved.prior if saved else None)
        if saved:
            issues += check_prior_coverage(peer.name, peer_names, saved.record.scans)
        issues_by_path[peer.path] = issues + differences
    return issues_by_path
