"""Bring the blood recordings of an injection's later runs to the first run's clock.

In BIDS, each run's blood is timed from that run's own time zero, and decay-corrected to it.
"""

from dataclasses import replace
from pathlib import Path
from typing import override

import numpy as np

from petfit.config.request import Request
from petfit.data.acquisition import Acquisition
from petfit.data.recording import Recording
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError, prefix_errors
from petfit.io.bids.injections import group_by_injection, read_clock_offsets
from petfit.io.bids.names import find_combined_runs, parse_entities, parse_suffix
from petfit.io.files import InputFileRegistry
from petfit.preprocessing.decay import get_decay_constant


class MergedBloodDecayUncertain(Diagnostic, frozen=True):
    """A processed input function spans runs whose samples may have different decay references."""

    code = WarningCode.MERGED_BLOOD_DECAY
    file_name: str

    @override
    def describe(self) -> str:
        return (
            f"{self.file_name} spans runs that differ in TimeZero. bloodstream moves the later "
            "runs' times but not their decay correction, so check that all the samples were "
            "corrected to the first run's TimeZero."
        )


def align_recordings_to_first_run(
    recordings: list[Recording],
    path: Path,
    request: Request,
    acquisition: Acquisition,
    file_registry: InputFileRegistry,
    log: ProcessingLog,
) -> list[Recording]:
    """Return `recordings` with their times and decay correction referred to the first run's time 0.

    `path` is the first run, or all the runs as preprocessing has combined them. If there are
    several runs, duplicate recordings are dropped.
    """
    run_paths = _find_source_runs(path) or [path, *request.files.later_runs]
    if len(run_paths) == 1:
        return recordings
    run_labels = [parse_entities(run_path).get("run") for run_path in run_paths]
    offsets = dict(zip(run_labels, read_clock_offsets(run_paths, file_registry), strict=True))
    aligned = []
    for recording in _remove_duplicates(recordings, file_registry, log):
        blood_path = Path(recording.name)
        run_label = parse_entities(blood_path).get("run")
        spans_runs = run_label is None and parse_suffix(blood_path) == "inputfunction"
        if spans_runs and any(offsets.values()):
            log.add_diagnostics(MergedBloodDecayUncertain(recording.name))
        if offset := offsets.get(run_label):
            recording = _shift_recording(recording, offset, acquisition, request, log)
        aligned.append(recording)
    return aligned


def _find_source_runs(path: Path) -> list[Path]:
    """Return the raw runs combined into `path`. Raise InputError unless they share an injection."""
    run_paths = find_combined_runs(path)
    with prefix_errors(path):
        if len(run_paths) > 1 and len(group_by_injection(run_paths)) > 1:
            raise InputError(
                f"combines {', '.join(run_path.name for run_path in run_paths)}, whose sidecars "
                "describe separate injections. Correct the sidecars, or preprocess each run by "
                "itself."
            )
    return run_paths


def _remove_duplicates(
    recordings: list[Recording], file_registry: InputFileRegistry, log: ProcessingLog
) -> list[Recording]:
    """Keep the first of any identical files. Some data sets repeat all the blood with each run."""
    recordings_by_hash: dict[str, Recording] = {}
    for recording in recordings:
        file_hash = file_registry.hashes.get(str(Path(recording.name).absolute()), recording.name)
        original = recordings_by_hash.setdefault(file_hash, recording)
        if original is not recording:
            log.add_step(
                "The second file is a copy of the first, and is left out.",
                original.name,
                recording.name,
            )
    return list(recordings_by_hash.values())


def _shift_recording(
    recording: Recording,
    offset: float,
    acquisition: Acquisition,
    request: Request,
    log: ProcessingLog,
) -> Recording:
    """Add `offset` seconds to the times, and move any decay reference back by as much."""
    factor = 1.0
    if not request.options.needs_decay_correction("blood", recording.is_decay_corrected):
        with prefix_errors(recording.name):
            factor = np.exp(get_decay_constant(acquisition.isotope) * offset)
    log.add_step(
        f"The times are moved by {offset:g} s, and the activities multiplied by {factor:.4f}, to "
        "count both from the first run's time zero.",
        recording.name,
    )
    return replace(recording.scale_activities(factor), time=recording.time + offset)
