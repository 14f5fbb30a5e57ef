"""Build a fit's cache key and its record from the data set that it read."""

import hashlib
import platform
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np
from msgspec import structs

from petfit import __version__
from petfit.data.recording import Recording
from petfit.data.tacs import TacData
from petfit.data.units import get_activity_factor
from petfit.diagnostics import ProcessingLog
from petfit.inference.map_specs import list_map_specs
from petfit.inference.result import FitResult, ScanSummary
from petfit.io.dataset import Dataset
from petfit.numerics.arrays import Array
from petfit.storage.cache_key import CacheKey, encode_settings, hash_json
from petfit.storage.run_record import (
    HashedFile,
    RunFiles,
    RunRecord,
    ScanRecord,
    Units,
    transform_paths,
)
from petfit.storage.software import get_software_versions

# The libraries that a result can depend on, whose versions the record lists.
_RECORDED_LIBRARIES = ("numpy", "scipy", "numba", "nibabel")
_STANDARD_INPUT = Path("-")


def make_cache_key(dataset: Dataset, output_description: object) -> CacheKey:
    """Return the cache key of a fit of `dataset`, without loading its voxels.

    `output_description` is any JSON-compatible value that holds whatever else determines the
    outputs, such as their names.
    """
    request = dataset.request
    interpretation = [
        [step.description for step in dataset.log.steps],
        [diagnostic.code for diagnostic in dataset.log.diagnostics],
        [
            _hash_recording(recording)
            for recording in dataset.input_model.recordings
            if not recording.is_image_derived
        ],
        output_description,
    ]
    return CacheKey(
        software=get_software_versions(on_gpu=request.settings.device == "cuda"),
        settings=encode_settings(request.settings, request.options),
        input_hashes=get_input_hashes(dataset),
        interpretation_hash=hash_json(interpretation),
    )


def get_input_hashes(dataset: Dataset) -> dict[str, str]:
    """Return the SHA-256 of every file that was read, keyed as `get_input_paths` is."""
    hashes = dataset.file_registry.hashes
    return {role: hashes[path] for role, path in get_input_paths(dataset).items()}


def get_input_paths(dataset: Dataset) -> dict[str, str]:
    """Return the absolute path of every file that was read, by role.

    A role is "tissue" or a field of `InputFiles`, numbered if it has several files ("blood 2").
    Files that petfit found itself, such as sidecars, are numbered in the order of reading.
    """
    requested_paths = {}
    for role, value in {"tissue": dataset.path, **asdict(dataset.request.files)}.items():
        if isinstance(value, Path):
            requested_paths[role] = str(_make_absolute(value))
        elif value is not None:
            for number, path in enumerate(value, start=1):
                requested_paths[f"{role} {number}"] = str(_make_absolute(path))
    read_paths = dataset.file_registry.hashes.keys()
    paths_by_role = {role: path for role, path in requested_paths.items() if path in read_paths}
    accompanying_paths = [path for path in read_paths if path not in paths_by_role.values()]
    for number, path in enumerate(accompanying_paths, start=1):
        paths_by_role[f"accompanying file {number}"] = path
    return paths_by_role


def _make_absolute(path: Path) -> Path:
    """Return `path` as an absolute path, unless it stands for standard input."""
    return path if path == _STANDARD_INPUT else path.absolute()


def _hash_recording(recording: Recording) -> dict[str, str]:
    """Return the hash of each column of a blood recording, by the column's name."""
    columns = {str(quantity): values for quantity, values in recording.columns.items()}
    return {
        name: _hash_values(values) for name, values in {"time": recording.time, **columns}.items()
    }


def _hash_values(values: Array) -> str:
    """Hash `values` in single precision, in which every processor gives the same result."""
    with np.errstate(over="ignore"):
        return hashlib.sha256(np.nan_to_num(values, nan=np.inf).astype("<f4")).hexdigest()


def make_scan_record(
    dataset: Dataset, tacs: TacData, estimates: ScanSummary, log: ProcessingLog
) -> ScanRecord:
    """Return the record of a scan's inputs, of its `estimates`, and of the messages in `log`."""
    blood_unit = dataset.input_model.declared_unit
    interface = dataset.request.interface
    return ScanRecord(
        inputs=[HashedFile(path, sha256) for path, sha256 in dataset.file_registry.hashes.items()],
        input_options=dataset.request.options,
        units=Units(tacs.unit, blood_unit, get_activity_factor(blood_unit, tacs.unit)),
        isotope=tacs.isotope,
        processing_steps=[step.format_message() for step in log.steps],
        tac_count=len(tacs.values),
        estimates=estimates,
        warnings=[diagnostic.format_message(interface) for diagnostic in log.diagnostics],
        warning_codes=[diagnostic.code for diagnostic in log.diagnostics],
    )


def make_run_record(
    dataset: Dataset, tacs: TacData, result: FitResult, output_path: Path | None
) -> RunRecord:
    """Return the record of a finished fit, with its `Manifest` fields still at their defaults.

    `output_path` is the directory that the results will be saved in, if any.
    """
    library_versions = {library: version(library) for library in _RECORDED_LIBRARIES}
    return RunRecord(
        **structs.asdict(make_scan_record(dataset, tacs, result.estimates, result.log)),
        versions={"petfit": __version__, "python": platform.python_version(), **library_versions},
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        files=_make_run_files(dataset, output_path),
        preset=dataset.request.preset,
        settings=result.settings,
        medians=_compute_medians(result),
        flagged_count=int(np.count_nonzero(result.flags)),
        flag_counts=result.flag_counts,
        seconds=dict(result.seconds),
    )


def _make_run_files(dataset: Dataset, output_path: Path | None) -> RunFiles:
    """Return the absolute paths of the dataset's input files and of `output_path`, if any."""
    assert dataset.path is not None
    return RunFiles(
        **asdict(transform_paths(dataset.request.files, _make_absolute)),
        tissue=_make_absolute(dataset.path),
        output=_make_absolute(output_path) if output_path else None,
    )


def _compute_medians(result: FitResult) -> dict[str, float | None]:
    """Return each summarised map's median over the fitted TACs, to six significant digits."""
    names = [spec.name for spec in list_map_specs(result.settings) if spec.is_summarised]
    fitted_mask = np.isfinite(result.maps[result.settings.model.outcome.name])
    if not fitted_mask.any():
        return dict.fromkeys(names)
    return {name: float(f"{np.median(result.maps[name][fitted_mask]):.6g}") for name in names}
