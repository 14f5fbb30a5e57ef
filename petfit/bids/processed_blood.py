"""Find a study's processed blood, and assign each scan the file of it that applies."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from petfit.bids.source import ScanKey, ScanSource, get_scan_key
from petfit.errors import InputError
from petfit.io.bids.names import find_scan_files, parse_entities

_FILE_ENDINGS = ("_inputfunction.tsv", "_bloodproc.tsv")
_DEFAULT_ANALYSIS = "Primary_Analysis"  # bloodstream's default


def find_processed_blood(directories: list[Path], name: str | None) -> list[Path]:
    """Return the processed blood files in `directories`, which are a data set and its derivatives.

    They come from the bloodstream analysis or the derivative called `name`. If that is None, they
    come from every derivative, but from only bloodstream's default or sole analysis.

    Raises:
        InputError: `name` has no processed blood, or it is needed to choose among analyses.
    """
    # The R application PETFit nests its analyses too, but their blood is only its working copy.
    analysis_directories = sorted(
        analysis
        for directory in directories
        if directory.name.lower().startswith("bloodstream")
        for analysis in directory.glob("*/")
    )
    analyses = _find_blood_by_directory(analysis_directories)
    derivatives = _find_blood_by_directory(directories)
    candidates = analyses | derivatives
    candidate_names = ", ".join(sorted({directory.name for directory in candidates})) or "none"
    if name is not None:
        selected = _select_by_name(candidates, name)
        if not selected:
            raise InputError(
                f"no processed blood is in a directory called {name}. The study has "
                f"{candidate_names}. Give one of those with --processed-blood, or give --raw-blood."
            )
    else:
        default_analyses = _select_by_name(analyses, _DEFAULT_ANALYSIS)
        if not default_analyses and len(analyses) > 1:
            raise InputError(
                f"{next(iter(analyses)).parent}: has several analyses, and no {_DEFAULT_ANALYSIS}. "
                f"Choose one of {candidate_names} with --processed-blood, or give --raw-blood."
            )
        selected = derivatives | (default_analyses or analyses)
    return [path for paths in selected.values() for path in paths]


def _find_blood_by_directory(directories: list[Path]) -> dict[Path, list[Path]]:
    """Return the processed blood files of each directory that has any."""
    files_by_directory = {}
    for directory in directories:
        paths = [path for path in find_scan_files(directory) if path.name.endswith(_FILE_ENDINGS)]
        if paths:
            files_by_directory[directory] = paths
    return files_by_directory


def _select_by_name(
    files_by_directory: dict[Path, list[Path]], name: str
) -> dict[Path, list[Path]]:
    """Return the items of `files_by_directory` whose directory has the base name `name`."""
    return {
        directory: paths
        for directory, paths in files_by_directory.items()
        if directory.name == name
    }


def assign_processed_blood(sources: list[ScanSource], blood_files: list[Path]) -> list[ScanSource]:
    """Return `sources`, each with the one of `blood_files` that applies to it.

    A source gets an error if the choice is ambiguous, and `lacks_processed_blood` if none applies.
    """
    if not blood_files:
        return sources
    scan_by_file = {path: _get_scan_key_with_session(path) for path in blood_files}
    # Runs that were not joined are separate injections.
    injection_counts = Counter(map(_get_key_without_run, sources))
    assigned_sources = []
    for source in sources:
        blood = _select_applicable_files(source, scan_by_file)
        is_one_of_several = injection_counts[_get_key_without_run(source)] > 1
        if message := _describe_ambiguity(blood, is_one_of_several):
            assigned_sources.append(source.add_error(message))
        else:
            assigned_sources.append(
                replace(source, blood=tuple(blood), lacks_processed_blood=not blood)
            )
    return assigned_sources


def _get_key_without_run(source: ScanSource) -> tuple[str, bool]:
    """Return a key that is equal for sources of one kind whose names differ only in `run`."""
    return source.format_name_without("run"), source.is_table


def _get_scan_key_with_session(path: Path) -> ScanKey:
    """Return the file's scan key, including a session that only its directory names."""
    sessions = (part for part in path.parts[-3:-1] if part.startswith("ses-"))
    return get_scan_key(path) | {("ses", session.removeprefix("ses-")) for session in sessions}


def _select_applicable_files(source: ScanSource, scan_by_file: dict[Path, ScanKey]) -> list[Path]:
    """Return the most specific blood files that apply to `source`, by BIDS inheritance."""
    run_keys = [_get_scan_key_with_session(run) for run in source.runs]
    paths = [
        path for path, scan in scan_by_file.items() if any(scan <= run_key for run_key in run_keys)
    ]
    if source.later_runs:
        # Blood for the whole injection is preferred to blood for its single runs.
        paths = [path for path in paths if "run" not in parse_entities(path)] or paths
    return [
        path
        for path in paths
        if not any(scan_by_file[path] < scan_by_file[other] for other in paths)
    ]


def _describe_ambiguity(blood: list[Path], is_one_of_several_injections: bool) -> str | None:
    """Return an error message unless `blood` is at most one file, for exactly one injection."""
    run_labels = {parse_entities(path).get("run") for path in blood}
    names = ", ".join(map(str, blood))
    if len(run_labels) > 1:
        return (
            f"is one injection, but its runs' blood was processed apart: {names}. Run bloodstream "
            "with MergeRuns true, or give --raw-blood."
        )
    if len(blood) > 1:
        return f"has several processed inputs: {names}. Keep one, or give --processed-blood."
    if is_one_of_several_injections and run_labels == {None}:
        return (
            f"is one of several injections, but {names} stands for them all. Run bloodstream with "
            "MergeRuns false, or give --raw-blood."
        )
    return None
