"""Check whether one of a study's saved results is intact, and still matches its inputs.

A result that fails is left out of the group's numbers. A change of software does not make a result
stale here: `qc` reports it as an issue, so that the results of earlier releases remain usable.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import override

from petfit.bids.derivative import Derivative
from petfit.bids.qc import StudyIssue
from petfit.bids.source import ScanSource, is_raw_blood_file
from petfit.diagnostics import Diagnostic
from petfit.errors import InputError, Interface, format_error
from petfit.storage.cache_key import InputChange, describe_input_changes, find_input_changes
from petfit.storage.files import hash_file
from petfit.storage.provenance import get_input_hashes, get_input_paths
from petfit.storage.run_record import RunFiles, RunRecord


class OutputsModified(StudyIssue, frozen=True):
    """Some of a result's files are not as petfit wrote them."""

    file_names: tuple[str, ...]

    @override
    def describe(self) -> str:
        return f"{', '.join(self.file_names)}: edited or corrupt. Fit it again, with --overwrite."


class OutputsMissing(StudyIssue, frozen=True):
    """Some of a result's files were deleted, or its job was killed while replacing them."""

    @override
    def describe(self) -> str:
        return "Some of its files are missing. Fit it again."


class RecordedInputsChanged(StudyIssue, frozen=True):
    """Files that the fit read have since been modified or deleted."""

    modified_paths: tuple[str, ...]
    deleted_paths: tuple[str, ...]

    @override
    def describe(self) -> str:
        causes = [f"{path} has changed since the fit" for path in self.modified_paths]
        causes += [f"{path} is gone" for path in self.deleted_paths]
        return _format_stale_message(causes)


class InputSetChanged(StudyIssue, frozen=True):
    """A new fit would read other files than the saved fit did."""

    changes: tuple[InputChange, ...]

    @override
    def describe(self) -> str:
        return _format_stale_message(describe_input_changes(self.changes))


class InputsRejected(StudyIssue, frozen=True):
    """Reading the scan's inputs now raises an error."""

    error_message: str

    @override
    def describe(self) -> str:
        return _format_stale_message([f"its inputs are now refused ({self.error_message})"])


def _format_stale_message(causes: list[str]) -> str:
    return f"It is stale: {'; '.join(causes)}. Fit it again, with --overwrite."


def check_staleness(
    derivative: Derivative, source: ScanSource, record_path: Path, record: RunRecord
) -> list[Diagnostic]:
    """Return the first reason why a saved result of `source` cannot be used, or an empty list.

    `record` was read from `record_path`. It is judged by its own settings, not the current job's.
    """
    directory = record_path.parent
    if modified_names := record.find_modified_files(record_path):
        return [OutputsModified(tuple(modified_names))]
    if issues := _check_recorded_inputs(record, directory):
        return issues
    if issues := _check_current_inputs(derivative, source, record, directory):
        return issues
    if not record.complete or record.find_missing_outputs(directory):
        return [OutputsMissing()]
    return []


def _locate_input(path: Path | str, files: RunFiles, directory: Path) -> Path:
    """Return where a recorded input is now, for results that are in `directory`.

    A study that was moved or copied together with its results has its own copy of the inputs.
    """
    if files.relocate_path(files.tissue, directory).is_file():
        return files.relocate_path(path, directory)
    return Path(os.path.normpath(path))


def _check_recorded_inputs(record: RunRecord, directory: Path) -> list[Diagnostic]:
    """Compare the files that the fit read with their hashes.

    Results that were moved away from all their inputs cannot be checked, and pass.
    """
    are_inputs_reachable = _locate_input(record.files.tissue, record.files, directory).is_file()
    modified_paths = []
    deleted_paths = []
    for file in record.inputs:
        path = _locate_input(file.path, record.files, directory)
        if path.is_file():
            if hash_file(path) != file.sha256:
                modified_paths.append(str(path))
        elif are_inputs_reachable:
            deleted_paths.append(str(path))
    if modified_paths or deleted_paths:
        return [RecordedInputsChanged(tuple(modified_paths), tuple(deleted_paths))]
    return []


def _check_current_inputs(
    derivative: Derivative, source: ScanSource, record: RunRecord, directory: Path
) -> list[Diagnostic]:
    """Read the scan again, which is the only way to notice a new sidecar, mask or recording."""
    if record.cache_key is None or source.error_message:
        return []
    source = _restore_selected_files(source, record.files, directory)
    recorded_paths = {
        _locate_input(file.path, record.files, directory).resolve() for file in record.inputs
    }
    # The result may be from other options than this job's, such as another space.
    if not {path.resolve() for path in (*source.runs, *source.blood)} <= recorded_paths:
        return []
    request = replace(derivative.request, settings=record.settings, options=record.input_options)
    try:
        dataset = replace(derivative, request=request).make_job(source, None).dataset
    except InputError as error:
        return [InputsRejected(format_error(error, Interface.BIDS))]
    changes = find_input_changes(
        record.cache_key.input_hashes, get_input_hashes(dataset), get_input_paths(dataset)
    )
    return [InputSetChanged(tuple(changes))] if changes else []


def _restore_selected_files(source: ScanSource, files: RunFiles, directory: Path) -> ScanSource:
    """Return `source` with the processed blood, reference and labels that the saved fit used.

    Those were the user's choice. Raw blood recordings are left to be found again.
    """
    blood = tuple(_locate_input(path, files, directory) for path in files.blood)
    return replace(
        source,
        blood=() if any(map(is_raw_blood_file, blood)) else blood,
        reference=_locate_input(files.reference, files, directory) if files.reference else None,
        labels=_locate_input(files.labels, files, directory) if files.labels else None,
    )
