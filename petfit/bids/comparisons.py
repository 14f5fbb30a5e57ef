"""Test-retest and occupancy comparisons for a whole study, between two named sessions."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from petfit.analysis.comparison import Comparison, compare_occupancy, compare_retest
from petfit.analysis.regional_results import RegionalResults, read_regional_results
from petfit.diagnostics import Diagnostic
from petfit.errors import InputError
from petfit.io.bids.names import parse_entities
from petfit.storage.files import write_atomically
from petfit.storage.tables import BIDS_MISSING_VALUE, Row, format_rows
from petfit.workflows.compare import save_comparison

# The results of the first and the second session, by participant ID.
type _SessionPairs = dict[str, tuple[RegionalResults, RegionalResults]]


class SessionComparison(NamedTuple):
    """A request to compare two sessions of every participant."""

    kind: str  # "retest" or "occupancy"
    sessions: tuple[str, str]  # their labels, with or without "ses-"
    regions: tuple[str, ...]  # empty for all of them


class _ResultKey(NamedTuple):
    """The parts of a result's name."""

    result_type: str  # the name without its participant and session
    participant_id: str
    session: str | None


def compare_sessions(
    output_path: Path, record_paths: list[Path], request: SessionComparison
) -> list[Diagnostic]:
    """Run a comparison for each type of result, save it, and return the warnings of all of them.

    Args:
        output_path: The study's output directory. It gets one table of all the comparisons, and
            a directory below comparisons/ for each.
        record_paths: The records of the study's usable regional results.
        request: The kind of comparison, and its sessions and regions.

    Raises:
        InputError: No participant has results in both sessions, or they cannot be compared.
    """
    rows: list[Row] = []
    diagnostics: list[Diagnostic] = []
    for result_type, pairs in _pair_sessions(record_paths, request.sessions).items():
        for participant_id, comparison in _compare_pairs(request, pairs).items():
            name = "_".join(filter(None, (request.kind, participant_id, result_type)))
            directory = output_path / "comparisons" / name
            save_comparison(request.kind, comparison, directory, overwrite=True)
            identity: Row = {"participant_id": participant_id} if participant_id else {}
            identity["source"] = result_type
            rows += [identity | row for row in comparison.rows]
            diagnostics += [
                diagnostic.add_source(participant_id or result_type)
                for diagnostic in comparison.diagnostics
            ]
    table = format_rows(rows, BIDS_MISSING_VALUE)
    write_atomically(output_path / f"{request.kind}.tsv", table.encode())
    return diagnostics


def _compare_pairs(
    request: SessionComparison, pairs: _SessionPairs
) -> dict[str | None, Comparison]:
    """Return an occupancy for each participant ID, or one retest of them all under the key None."""
    if request.kind == "retest":
        scans = [scan for pair in pairs.values() for scan in pair]
        return {None: compare_retest(scans, request.regions)}
    return {
        participant_id: compare_occupancy(baseline, blocked, request.regions)
        for participant_id, (baseline, blocked) in pairs.items()
    }


def _pair_sessions(record_paths: list[Path], sessions: tuple[str, str]) -> dict[str, _SessionPairs]:
    """Read the results of the participants who have both `sessions`, grouped by type of result."""
    first, second = (session.removeprefix("ses-") for session in sessions)
    path_by_key = {_parse_result_key(path): path for path in record_paths}
    pairs: dict[str, _SessionPairs] = defaultdict(dict)
    for key in sorted(path_by_key, key=str):
        second_path = path_by_key.get(key._replace(session=second))
        if key.session == first and second_path:
            pairs[key.result_type][key.participant_id] = (
                read_regional_results(path_by_key[key]),
                read_regional_results(second_path),
            )
    if not pairs:
        available_sessions = sorted({key.session or "none" for key in path_by_key})
        raise InputError(
            f"no participant has valid regional results in both {first} and {second}. The "
            f"sessions with any are {available_sessions}. Images need --labels at the participant "
            "level."
        )
    return pairs


def _parse_result_key(record_path: Path) -> _ResultKey:
    """Return a record's participant, session and result type (its other entities) from its name."""
    participant_id, *entities = record_path.name.rpartition("-run")[0].split("_")
    result_type = "_".join(entity for entity in entities if not entity.startswith("ses-"))
    return _ResultKey(result_type, participant_id, parse_entities(record_path).get("ses"))
