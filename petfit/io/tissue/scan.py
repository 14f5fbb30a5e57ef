"""Read the files that accompany a dynamic image: sidecars, frame times, the mask and the atlas."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from petfit.config.request import InputFiles, Request
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.units import resolve_activity_unit
from petfit.diagnostics import ProcessingLog
from petfit.errors import InputError, prefix_errors
from petfit.io.bids.fields import parse_unit_field
from petfit.io.bids.names import read_raw_sidecar, read_sidecar
from petfit.io.bids.sidecar import merge_sidecars, parse_acquisition
from petfit.io.files import InputFileRegistry
from petfit.io.identity import check_frames_file_identity, check_volume_identity, parse_identity
from petfit.io.tissue import images
from petfit.io.tissue.labels import find_label_names_file, read_label_names
from petfit.io.tissue.timing import read_frames, read_sibling_frames
from petfit.numerics.arrays import Array
from petfit.preprocessing.atlas import Atlas, make_atlas
from petfit.preprocessing.masks import binarise_mask, make_automatic_mask


def read_acquisition(
    path: Path,
    volume_count: int,
    request: Request,
    file_registry: InputFileRegistry,
    log: ProcessingLog,
) -> Acquisition:
    """Read the frames, unit, decay correction and identity of the image at `path`.

    Raises:
        InputError: The metadata are missing or contradictory, or the number of frames is not
            `volume_count`.
    """
    image_sidecar = read_sidecar(path, file_registry)
    # Preprocessing may have changed a derivative, so its sidecar overrides the raw scan's.
    sidecar = merge_sidecars(read_raw_sidecar(path, file_registry), image_sidecar)
    frames_path = request.files.frames
    if frames_path:
        frames, frames_sidecar = read_frames(frames_path, request.options, file_registry)
    else:
        frames, frames_sidecar = read_sibling_frames(path, sidecar, request.options, file_registry)
    with prefix_errors(path):
        if len(frames) != volume_count:
            raise InputError(
                f"has {volume_count} volumes, but {frames_path or 'its sidecar'} gives "
                f"{len(frames)} frames. Give the times of exactly these volumes."
            )
        unit = resolve_activity_unit(
            {
                "its sidecar": parse_unit_field(sidecar),
                "the --frames sidecar": parse_unit_field(frames_sidecar),
                "--tissue-unit": request.options.tissue_unit,
            }
        )
        identity = parse_identity(path)
        acquisition = parse_acquisition(frames, unit, merge_sidecars(sidecar, frames_sidecar), log)
    log.add_diagnostics(*check_frames_file_identity(identity, frames_path))
    return replace(acquisition, identity=identity)


def read_mask(
    path: Path,
    scan: images.Image,
    frames: Frames,
    request: Request,
    file_registry: InputFileRegistry,
    log: ProcessingLog,
) -> Array:
    """Return the Boolean 3D mask of the voxels to fit in `scan`, which was opened from `path`.

    It is read from the requested file, or else made from the scan's time integral.
    """
    if mask_path := request.files.mask:
        log.add_diagnostics(*check_volume_identity(parse_identity(path), mask_path, "mask"))
        values = images.read_volume_on_grid(mask_path, "mask", scan, file_registry, log)
        with prefix_errors(mask_path):
            return binarise_mask(values, request.options.mask_threshold)
    time_integral = images.read_time_integral(path, scan, frames)
    with prefix_errors(path):
        return make_automatic_mask(time_integral, log)


def read_atlas(
    files: InputFiles,
    scan: images.Image,
    mask: Array,
    file_registry: InputFileRegistry,
    log: ProcessingLog,
) -> Atlas | None:
    """Read the label image onto the grid of `scan`, with its regions' names.

    The result is None if `files` has no label image. `mask` marks the voxels that are fitted.
    """
    if files.labels is None:
        if table_path := files.label_names or files.merge_table:
            raise InputError(f"{table_path}: names regions, so --labels is needed too.")
        return None
    scan_identity = parse_identity(Path(scan.get_filename()))
    log.add_diagnostics(*check_volume_identity(scan_identity, files.labels, "label image"))
    volume = images.read_resampled_labels(files.labels, "label image", scan, file_registry, log)
    names_path = files.label_names or find_label_names_file(files.labels)
    names = read_label_names(names_path, file_registry) if names_path else {}
    with prefix_errors(files.labels):
        atlas = make_atlas(volume.values, names)
        if volume.is_resampled:
            atlas.validate_overlap(mask)
    if outside_count := np.count_nonzero(atlas.labels[~mask]):
        log.add_step(f"{outside_count:,} labelled voxels lie outside the mask, and are left out.")
    return atlas
