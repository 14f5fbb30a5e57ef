"""`petfit show`: read a finished run's inputs again, and sample one TAC's posterior in detail."""

import difflib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from petfit.config.request import Request
from petfit.data.frames import Frames
from petfit.errors import InputError
from petfit.inference.inspection import VoxelPosterior, sample_voxel_posterior
from petfit.inference.plan import make_fit_plan
from petfit.inference.scan_analysis import analyse_dataset
from petfit.io.dataset import Dataset, read_image_dataset, read_table_dataset
from petfit.io.priors import PRIOR_FILE, read_prior
from petfit.models.priors.learned import LearnedPrior
from petfit.numerics.arrays import limit_blas_threads
from petfit.storage.layout import RECORD_FILE
from petfit.storage.run_record import RunFiles, RunRecord, find_run_record, transform_paths

_MAX_SUGGESTED_NAMES = 5


@dataclass(frozen=True)
class InspectedTac:
    """The posterior of one voxel or region of a saved run, with what is needed to plot it."""

    name: str
    inspection: VoxelPosterior
    frames: Frames
    unit: str | None  # of the activity
    record: RunRecord


def inspect_saved_run(
    results: Path, voxel: tuple[int, int, int] | None, curve: str | None
) -> InspectedTac:
    """Sample one voxel's or region's posterior again, with a saved run's inputs and prior.

    Args:
        results: The run's directory, or its record.
        voxel: The voxel's array indices, from 0, or None to select a curve.
        curve: The name of a region or of a table's column. It may be None if there is only one.

    Raises:
        InputError: The selection does not exist or has no fit, or an input changed since the run.
    """
    record_path, record = find_run_record(results)
    _validate_selection(results, record, voxel, curve)
    dataset = _read_recorded_dataset(record, record_path.parent)
    analysis = analyse_dataset(dataset)
    prior = _read_saved_prior(record, record_path.parent)
    with limit_blas_threads():
        plan = make_fit_plan(analysis, record.settings, prior)
        if voxel:
            row = dataset.domain.find_row(voxel)
            name = dataset.domain.describe_row(row).capitalize()
        else:
            plan = plan.regional_plan
            names = plan.tacs.domain.row_names
            assert names is not None
            row = _find_curve(names, curve, dataset.path)
            name = names[row]
        posterior = sample_voxel_posterior(plan, row)
    if posterior is None:
        raise InputError(f"{name} is empty or not finite, so it has no fit.")
    return InspectedTac(
        name=name,
        inspection=posterior,
        frames=analysis.parameters.frames,
        unit=analysis.parameters.unit,
        record=record,
    )


def get_run_name(results: Path) -> str:
    """Return a short name for the run at `results`, which is its directory or its record.

    It is the directory's name. In a BIDS derivative every such directory is called "pet", so there
    it is the scan's entities.
    """
    record_path, _ = find_run_record(results)
    record_path = record_path.resolve()
    if record_path.name == RECORD_FILE:
        return record_path.parent.name
    return record_path.name.partition("_model-")[0]


def _validate_selection(
    results: Path, record: RunRecord, voxel: tuple[int, int, int] | None, curve: str | None
) -> None:
    """Raise unless the kind of selection, a voxel or a curve, is one that the run has."""
    if voxel and not record.has_maps:
        raise InputError(f"{results}: holds curves, so give --curve NAME.")
    if record.has_maps and not voxel and not (curve and record.files.labels):
        alternative = ", or --curve with a region's name" if record.files.labels else ""
        raise InputError(f"{results}: holds maps, so give --voxel I J K{alternative}.")


def _read_recorded_dataset(record: RunRecord, output_directory: Path) -> Dataset:
    """Read the run's inputs with its own settings, and raise if their content has changed."""
    locate_input = partial(_locate_input, record.files, output_directory)
    request = Request(
        settings=record.settings,
        options=record.input_options,
        files=transform_paths(record.files, locate_input),
        preset=record.preset,
    )
    read_dataset = read_image_dataset if record.has_maps else read_table_dataset
    dataset = read_dataset(locate_input(record.files.tissue), request)
    _validate_inputs_unchanged(dataset, record)
    return dataset


def _locate_input(files: RunFiles, output_directory: Path, path: Path) -> Path:
    """Return the recorded `path`, or its new location if it was moved along with the results."""
    is_standard_input = str(path) == "-"
    if not is_standard_input:
        for candidate in (path, files.relocate_path(path, output_directory)):
            if candidate.is_file():
                return candidate
    raise InputError(
        f"{path}: show needs this input of the run again, as a file. Put it back, or run "
        "again with --overwrite."
    )


def _validate_inputs_unchanged(dataset: Dataset, record: RunRecord) -> None:
    """Raise InputError unless the files of `dataset` have the count and hashes in `record`."""
    hashes_by_path = dataset.file_registry.hashes
    current_hashes = set(hashes_by_path.values())
    changed_paths = [file.path for file in record.inputs if file.sha256 not in current_hashes]
    if changed_paths or len(hashes_by_path) != len(record.inputs):
        raise InputError(
            f"{changed_paths[0] if changed_paths else dataset.path}: has changed since the run, or "
            "its sidecars have. Put back what was there, or run again with --overwrite."
        )


def _read_saved_prior(record: RunRecord, output_directory: Path) -> LearnedPrior | None:
    """Return the prior that the run saved, or None if it used a custom prior."""
    names = [name for name in record.outputs if name.endswith(PRIOR_FILE)]
    return read_prior(output_directory / names[0]) if names else None


def _find_curve(names: list[str], curve: str | None, tissue_path: Path | None) -> int:
    """Return the index of `curve` in `names`, or raise InputError if it is not among them.

    `curve` may be None if there is only one name. `tissue_path` names the file in the error.
    """
    if curve is None and len(names) == 1:
        return 0
    if curve not in names:
        suggestions = difflib.get_close_matches(curve or "", names, _MAX_SUGGESTED_NAMES, cutoff=0)
        raise InputError(
            f"{tissue_path}: give --curve with one of its names, such as {suggestions}."
        )
    return names.index(curve)
