"""Read and validate everything that one fit needs, as a `Dataset`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs
from nibabel.affines import voxel_sizes

from petfit.config.request import Request
from petfit.data.acquisition import Acquisition
from petfit.data.recording import Recording
from petfit.data.region_tac import RegionTac
from petfit.data.tacs import TacData
from petfit.diagnostics import ProcessingLog
from petfit.domains.base import MaskedTacs, SpatialDomain, TableDomain
from petfit.domains.downsampling import MaskedVolumeReader
from petfit.domains.volume import make_domain
from petfit.errors import prefix_errors
from petfit.input_models.base import InputModel, InputSources
from petfit.input_models.selection import select_input_model
from petfit.io.bids.confounds import read_corrected_poses
from petfit.io.bids.names import find_blood_files
from petfit.io.blood.free_fraction import read_free_fraction
from petfit.io.blood.recordings import read_recordings
from petfit.io.files import InputFileRegistry
from petfit.io.input_regions import InputRegionReader
from petfit.io.run_recordings import align_recordings_to_first_run
from petfit.io.runs import open_image_runs, read_table_runs
from petfit.io.tissue import images
from petfit.io.tissue.formats import is_image_file
from petfit.io.tissue.labels import read_merge_table
from petfit.io.tissue.scan import read_atlas, read_mask
from petfit.numerics.arrays import Array
from petfit.preprocessing.acquisition import apply_input_options
from petfit.preprocessing.atlas import Atlas, RowLabels, label_masked_voxels
from petfit.preprocessing.decay import compute_tissue_decay_factors
from petfit.preprocessing.input_regions import RegionExtractor


@dataclass(frozen=True)
class Dataset:
    """One scan or table with its input model, from files or from arrays."""

    # Resolved while the files were read: it has the blood files that were found, and any free
    # fraction from their sidecars.
    request: Request
    # Reads the TACs anew on each call. They are not held, since an up-to-date run never needs them.
    load_tacs: Callable[[], TacData]
    domain: SpatialDomain
    input_model: InputModel
    log: ProcessingLog
    path: Path | None = None  # of the scan or table; None for arrays
    file_registry: InputFileRegistry = field(default_factory=InputFileRegistry)

    @property
    def label(self) -> str | None:
        """The tissue's and the input's files, to prefix errors that either could cause."""
        if self.path is None:
            return None
        files = self.request.files
        input_paths = [path for path in (*files.blood, files.reference, files.input_mask) if path]
        if not input_paths:
            return str(self.path)
        return f"{self.path} with {' and '.join(map(str, input_paths))}"


@dataclass(frozen=True)
class TissueSource:
    """A scan's TACs as they are stored, before decay correction, with their metadata."""

    acquisition: Acquisition  # with the input options applied
    domain: SpatialDomain
    read_tacs: Callable[[], MaskedTacs]  # gives a new float32 array, which the caller may modify
    row_labels: RowLabels = field(default_factory=RowLabels)
    corrected_poses: Array | None = None  # as in TacData
    path: Path | None = None  # None for arrays


class _BloodFiles(NamedTuple):
    """The blood recordings, and the request as resolved by reading them."""

    request: Request
    recordings: list[Recording]


def read_dataset(path: Path, request: Request) -> Dataset:
    """Read the image or the table of TACs at `path`, and the other files that `request` needs.

    Raises:
        InputError: A file is unreadable, or the files are inconsistent.
    """
    if is_image_file(path):
        return read_image_dataset(path, request)
    return read_table_dataset(path, request)


def read_image_dataset(path: Path, request: Request) -> Dataset:
    """Read the metadata of the 4D image at `path`, and its mask, atlas and input.

    The masked voxels are read later, by the result's `load_tacs`.
    """
    file_registry = InputFileRegistry()
    log = ProcessingLog()
    scan = images.open_scan(path, file_registry, log)
    runs = open_image_runs(path, scan, request, file_registry, log)
    with prefix_errors(path):
        acquisition = apply_input_options(runs.acquisition, request.options, log)
    frames = acquisition.frames
    request, recordings = _read_blood_files(path, request, acquisition, file_registry, log)

    mask = read_mask(path, scan, runs.select_first_run_frames(frames), request, file_registry, log)
    with prefix_errors(path):
        images.validate_masked_size(int(mask.sum()), len(frames))
    atlas = read_atlas(request.files, scan, mask, file_registry, log)
    row_labels = _read_row_labels(atlas, mask, request, file_registry)
    voxel_size = voxel_sizes(scan.affine)

    def read_region_tacs(region_mask: Array) -> Array:
        return runs.read_tacs(frames, MaskedVolumeReader(region_mask, None, downsample=False))

    def read_masked_tacs() -> MaskedTacs:
        reader = MaskedVolumeReader(mask, voxel_size)
        values = runs.read_tacs(frames, reader)
        return MaskedTacs(values, reader.get_downsampled_frames())

    extractor = RegionExtractor(read_region_tacs, frames, voxel_size)
    region_reader = InputRegionReader(acquisition, request, file_registry, log)
    pool = region_reader.read_blood_pool(scan, extractor)
    reference = region_reader.read_image_reference(scan, extractor, atlas)
    tissue = TissueSource(
        acquisition=acquisition,
        domain=make_domain(mask, voxel_size, scan),
        read_tacs=read_masked_tacs,
        row_labels=row_labels,
        corrected_poses=read_corrected_poses(path, len(frames), file_registry, log),
        path=path,
    )
    dataset = make_dataset(request, tissue, InputSources(recordings, reference, pool), log)
    return replace(dataset, file_registry=file_registry)


def read_table_dataset(path: Path, request: Request) -> Dataset:
    """Read the table of regional TACs at `path`, and its input."""
    file_registry = InputFileRegistry()
    log = ProcessingLog()
    runs, names = read_table_runs(path, request, file_registry, log)
    with prefix_errors(path):
        acquisition = apply_input_options(runs.acquisition, request.options, log)
    frames = acquisition.frames
    request, recordings = _read_blood_files(path, request, acquisition, file_registry, log)

    tacs = runs.read_tacs(frames, slice(None))
    region_reader = InputRegionReader(acquisition, request, file_registry, log)
    with prefix_errors(path):
        reference, fitted_rows = region_reader.read_table_reference(names, tacs)
    tissue = TissueSource(
        acquisition=acquisition,
        domain=TableDomain([names[row] for row in fitted_rows]),
        read_tacs=lambda: MaskedTacs(tacs[fitted_rows]),
        corrected_poses=read_corrected_poses(path, len(frames), file_registry, log),
        path=path,
    )
    dataset = make_dataset(request, tissue, InputSources(recordings, reference, pool=None), log)
    return replace(dataset, file_registry=file_registry)


def make_dataset(
    request: Request, tissue: TissueSource, sources: InputSources, log: ProcessingLog
) -> Dataset:
    """Make the input model, and arrange for the TACs to be decay-corrected as they are loaded.

    Files and arrays both pass through here, so they are corrected identically.

    Args:
        request: The resolved request.
        tissue: The scan's TACs and metadata.
        sources: The input's measurements, with region TACs as they were extracted or read.
        log: Receives the steps and warnings, and becomes the dataset's log.
    """
    with prefix_errors(tissue.path):
        decay_factors = compute_tissue_decay_factors(tissue.acquisition, request.options, log)
    decay_factors = decay_factors.astype(np.float32)
    sources = sources._replace(
        reference=_correct_region_decay(sources.reference, decay_factors),
        pool=_correct_region_decay(sources.pool, decay_factors),
    )
    input_class = select_input_model(
        request.settings, request.files, has_pool=sources.pool is not None
    )
    input_model = input_class.create(sources, tissue.acquisition, request, log)
    acquisition = _make_corrected_acquisition(
        tissue.acquisition, decay_factors, input_model.time_origin
    )

    def load_tacs() -> TacData:
        values, downsampled_frames = tissue.read_tacs()
        with np.errstate(over="ignore"):
            values *= decay_factors
        return TacData(
            values=values,
            acquisition=acquisition,
            domain=tissue.domain,
            labels=tissue.row_labels.labels,
            label_names=tissue.row_labels.names,
            downsampled_frames=downsampled_frames,
            corrected_poses=tissue.corrected_poses,
            reference=sources.reference,
        )

    return Dataset(
        request=request,
        load_tacs=load_tacs,
        domain=tissue.domain,
        input_model=input_model,
        log=log,
        path=tissue.path,
    )


def _correct_region_decay(region: RegionTac | None, decay_factors: Array) -> RegionTac | None:
    """Apply the scan's `decay_factors` to `region`, unless its own file settled its correction."""
    if region is None or region.is_decay_corrected:
        return region
    return replace(region, values=region.values * decay_factors)


def _make_corrected_acquisition(
    acquisition: Acquisition, decay_factors: Array, injection_time: float
) -> Acquisition:
    """Return the metadata of the TACs once they are decay-corrected and timed from the injection.

    `injection_time` is in seconds on the files' clock, to whose time 0 `decay_factors` correct.
    """
    frames = acquisition.frames
    is_declared = acquisition.is_decay_corrected is not None or bool(np.ptp(decay_factors))
    return replace(
        acquisition,
        frames=replace(
            frames, start=frames.start - injection_time, end=frames.end - injection_time
        ),
        is_decay_corrected=True if is_declared else None,
        decay_reference_time=-injection_time,
        injection_start=0.0,
    )


def _read_blood_files(
    path: Path,
    request: Request,
    acquisition: Acquisition,
    file_registry: InputFileRegistry,
    log: ProcessingLog,
) -> _BloodFiles:
    """Read the blood tables that `request` names or that belong to `path`, if any are needed.

    `acquisition` must have the input options applied, since the blood need only cover the frames
    that are fitted.
    """
    settings = request.settings
    files = request.files
    if not select_input_model(settings, files).needs_blood_files(files):
        return _BloodFiles(request, [])
    blood_paths = list(files.blood) or find_blood_files(path, files.later_runs)
    recordings = read_recordings(blood_paths, acquisition, request.options, file_registry, log)
    recordings = align_recordings_to_first_run(
        recordings, path, request, acquisition, file_registry, log
    )
    if settings.outputs_vd and not settings.free_fraction:
        free_fraction = read_free_fraction(blood_paths, file_registry, log)
        settings = structs.replace(settings, free_fraction=free_fraction)
    files = replace(files, blood=tuple(blood_paths))
    return _BloodFiles(replace(request, settings=settings, files=files), recordings)


def _read_row_labels(
    atlas: Atlas | None, mask: Array, request: Request, file_registry: InputFileRegistry
) -> RowLabels:
    """Return each masked voxel's region, after the merges that `request` asks for."""
    files = request.files
    merge_table = read_merge_table(files.merge_table, file_registry) if files.merge_table else {}
    with prefix_errors(files.merge_table or files.labels):
        return label_masked_voxels(atlas, mask, merge_table, request.options.merge_sides)
