"""Read the runs of one injection as one scan, with the first run's clock, unit and decay reference.

A run is one acquisition, with its own file. Most scans consist of a single run.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from petfit.config.input_options import InputOptions
from petfit.config.request import Request
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.units import get_activity_factor
from petfit.diagnostics import ProcessingLog
from petfit.domains.downsampling import MaskedVolumeReader
from petfit.errors import InputError, prefix_errors
from petfit.io.bids.injections import read_clock_offsets
from petfit.io.bids.names import read_scan_sidecar
from petfit.io.files import InputFileRegistry
from petfit.io.tissue import images
from petfit.io.tissue.curves import read_tac_table
from petfit.io.tissue.scan import read_acquisition
from petfit.numerics.arrays import Array
from petfit.numerics.change_points import find_jump_across_gap
from petfit.preprocessing.decay import (
    compute_tissue_decay_factors,
    find_isotope,
    get_decay_constant,
)

# Anywhere on the grid. It allows for the rounding of affines in headers.
_GRID_TOLERANCE_VOXELS = 0.05


class Run[Selector](NamedTuple):
    """One run's file. A `Selector` picks TACs: a MaskedVolumeReader, or a slice of table rows."""

    path: Path
    acquisition: Acquisition
    read_tacs: Callable[[Selector], Array]  # gives a new array of shape (row_count, frame_count)


class _FrameFactors(NamedTuple):
    """The factors that make several runs consistent. Both have shape (total_frame_count,)."""

    conversion: Array  # to the first run's unit and state of decay correction
    decay_correction: Array  # from that state to decay-corrected at time 0


@dataclass(frozen=True)
class JoinedRuns[Selector]:
    """The runs of one injection, which are read as one scan."""

    runs: list[Run[Selector]]
    acquisition: Acquisition  # the first run's, with the frames of all the runs
    factors: _FrameFactors | None = None  # None for a single run

    def select_first_run_frames(self, frames: Frames) -> Frames:
        """Return the first run's frames, with the exclusions that the joined `frames` have."""
        first_frames = self.runs[0].acquisition.frames
        if frames.excluded_mask is None:
            return replace(first_frames, excluded_mask=None)
        return replace(first_frames, excluded_mask=frames.excluded_mask[: len(first_frames)])

    def read_tacs(self, frames: Frames, selector: Selector) -> Array:
        """Return the TACs that `selector` picks, in the first run's unit and decay correction.

        `frames` are the joined frames, with any exclusions. The result is a new float32 array of
        shape (row_count, frame_count).

        Raises:
            InputError: The activity jumps between two runs.
        """
        if self.factors is None:
            return self.runs[0].read_tacs(selector)
        tacs = np.concatenate([run.read_tacs(selector).T for run in self.runs]).T
        with np.errstate(over="ignore", invalid="ignore"):
            tacs *= self.factors.conversion.astype(np.float32)
            is_finite = np.isfinite(tacs[:, frames.fit_mask]).all(axis=1, keepdims=True)
            total = tacs.sum(axis=0, dtype=float, where=is_finite) * self.factors.decay_correction
        self._validate_continuity(total, frames)
        return tacs

    def _validate_continuity(self, total_tac: Array, frames: Frames) -> None:
        """Raise InputError if the decay-corrected `total_tac` jumps at the start of a run."""
        first_index = 0
        for previous_run, run in pairwise(self.runs):
            first_index += len(previous_run.acquisition.frames)
            if jump := find_jump_across_gap(frames.time, total_tac, frames.fit_mask, first_index):
                raise InputError(
                    f"{run.path}: starts at {jump:.2g} times the activity with which the run "
                    "before it ends, which the break cannot explain. Check ImageDecayCorrected, "
                    "ImageDecayCorrectionTime and Units in both sidecars."
                )


class TableRuns(NamedTuple):
    """The joined runs of a table of TACs, and the name of each TAC."""

    runs: JoinedRuns[slice]
    names: list[str]


def open_image_runs(
    path: Path,
    scan: images.Image,
    request: Request,
    file_registry: InputFileRegistry,
    log: ProcessingLog,
) -> JoinedRuns[MaskedVolumeReader]:
    """Read the metadata of the image `scan` at `path` and of the request's later runs.

    The voxels are read only when the result's `read_tacs` is called.
    """
    runs = [_make_image_run(path, scan, request, file_registry, log)]
    runs += [
        _open_later_image(later_path, scan, request, file_registry, log)
        for later_path in request.files.later_runs
    ]
    return _join_runs(runs, request.options, file_registry, log)


def read_table_runs(
    path: Path, request: Request, file_registry: InputFileRegistry, log: ProcessingLog
) -> TableRuns:
    """Read the table of TACs at `path`, and those of the request's later runs.

    Raises:
        InputError: The runs do not have the same regions.
    """
    acquisition, names, tacs = read_tac_table(path, request, file_registry, log)
    runs: list[Run[slice]] = [Run(path, acquisition, lambda rows: tacs[rows].copy())]
    for later_path in request.files.later_runs:
        later_acquisition, later_names, later_tacs = read_tac_table(
            later_path, request, file_registry, log
        )
        if unmatched_names := sorted(set(names) ^ set(later_names)):
            raise InputError(
                f"{later_path}: continues {path.name}, but only one of them has the curves "
                f"{unmatched_names}. Extract both with one segmentation."
            )
        reordered_tacs = later_tacs[[later_names.index(name) for name in names]]
        runs.append(Run(later_path, later_acquisition, reordered_tacs.__getitem__))
    return TableRuns(_join_runs(runs, request.options, file_registry, log), names)


def _make_image_run(
    path: Path,
    scan: images.Image,
    request: Request,
    file_registry: InputFileRegistry,
    log: ProcessingLog,
) -> Run[MaskedVolumeReader]:
    """Read the metadata of the 4D image `scan`, which was opened from `path`."""
    acquisition = read_acquisition(path, scan.shape[3], request, file_registry, log)
    return Run(path, acquisition, partial(images.read_masked_tacs, path, scan))


def _open_later_image(
    path: Path,
    first_scan: images.Image,
    request: Request,
    file_registry: InputFileRegistry,
    log: ProcessingLog,
) -> Run[MaskedVolumeReader]:
    """Open a later run, which may be a single frame, on the grid of `first_scan`."""
    # Remarks on the image's format and orientation were logged for the first run.
    discarded_log = ProcessingLog()
    if np.size(read_scan_sidecar(path, file_registry).get("frametimesstart", [])) == 1:
        volume = images.read_volume_on_grid(path, "run", first_scan, file_registry, discarded_log)
        acquisition = read_acquisition(path, 1, request, file_registry, log)
        return Run(path, acquisition, lambda reader: reader.read_volume(volume)[:, None])

    scan = images.open_scan(path, file_registry, discarded_log)
    shape = first_scan.shape[:3]
    to_first_grid = np.linalg.solve(first_scan.affine, scan.affine)
    max_displacement = (np.abs(to_first_grid - np.eye(4)) @ [*shape, 1]).max()
    if scan.shape[:3] != shape or max_displacement > _GRID_TOLERANCE_VOXELS:
        raise InputError(
            f"{path}: continues an injection, but on another grid than its first run, which has "
            f"shape {shape} and affine {first_scan.affine[:3].round(2).tolist()}. Bring the runs "
            "into one space, as PETPrep does with --output-spaces T1w."
        )
    return _make_image_run(path, scan, request, file_registry, log)


def _join_runs[Selector](
    runs: list[Run[Selector]],
    options: InputOptions,
    file_registry: InputFileRegistry,
    log: ProcessingLog,
) -> JoinedRuns[Selector]:
    """Put `runs` on the first one's clock, and find the factors for their units and decay."""
    first = runs[0]
    if len(runs) == 1:
        return JoinedRuns(runs, first.acquisition)
    offsets = read_clock_offsets([run.path for run in runs], file_registry)
    joined = replace(
        first.acquisition,
        frames=_concatenate_frames([run.acquisition.frames for run in runs], offsets),
        isotope=first.acquisition.isotope or find_isotope(options.isotope or ""),
    )
    run_factors = []
    for run, offset in zip(runs, offsets, strict=True):
        with prefix_errors(run.path):
            _validate_declarations(run, first.acquisition, offset, file_registry)
            run_factors.append(_compute_run_factors(run.acquisition, joined, offset, options))
    # This correction is applied, and logged, when the dataset is made.
    decay_correction = compute_tissue_decay_factors(joined, options, ProcessingLog())
    for run, offset, factors in zip(runs[1:], offsets[1:], run_factors[1:], strict=True):
        log.add_step(
            "These runs are fitted as one scan, since they share an injection. The later one's "
            f"times are moved by {offset:g} s, and its first frame is multiplied by "
            f"{factors[0]:.4g} for unit and decay.",
            first.path.name,
            run.path.name,
        )
    conversion = np.concatenate(run_factors) / decay_correction
    return JoinedRuns(runs, joined, _FrameFactors(conversion, decay_correction))


def _concatenate_frames(run_frames: list[Frames], offsets: list[float]) -> Frames:
    """Concatenate the frames of several runs, each shifted by its offset in seconds."""
    start = np.concatenate(
        [frames.start + offset for frames, offset in zip(run_frames, offsets, strict=True)]
    )
    end = start + np.concatenate([frames.duration for frames in run_frames])
    if all(frames.weight is None for frames in run_frames):
        return Frames(start, end)
    weights = [
        np.ones(len(frames)) if frames.weight is None else frames.weight for frames in run_frames
    ]
    return Frames(start, end, np.concatenate(weights))


def _validate_declarations[Selector](
    run: Run[Selector], first: Acquisition, offset: float, file_registry: InputFileRegistry
) -> None:
    """Raise InputError if the unit or decay reference of `run` relative to `first` is unknown."""
    if (run.acquisition.unit is None) != (first.unit is None):
        raise InputError("only some runs of this injection state their Units. State it in each.")
    reference_time = read_scan_sidecar(run.path, file_registry).get("imagedecaycorrectiontime")
    may_be_corrected = run.acquisition.is_decay_corrected is not False
    if offset and may_be_corrected and reference_time in (None, "", "n/a"):
        raise InputError(
            "has its own TimeZero, and may be corrected for decay to that or to the injection. "
            "State ImageDecayCorrectionTime in its sidecar."
        )


def _compute_run_factors(
    run: Acquisition, joined: Acquisition, offset: float, options: InputOptions
) -> Array:
    """Return each frame's factor to the joined scan's unit, decay-corrected to its time 0.

    `offset` is the run's time 0 on the joined scan's clock, in seconds.
    """
    run = replace(run, isotope=joined.isotope)
    to_run_time_zero = compute_tissue_decay_factors(run, options, ProcessingLog())
    to_joined_time_zero = np.exp(get_decay_constant(joined.isotope) * offset) if offset else 1.0
    return to_run_time_zero * to_joined_time_zero * get_activity_factor(run.unit, joined.unit)
