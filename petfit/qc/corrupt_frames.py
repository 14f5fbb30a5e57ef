"""Detect frames that cannot be measurements: empty frames, duplicates and temporal outliers.

Such frames are excluded from the fit. A lasting level shift is only reported, since either side of
it may be the wrong one.
"""

import enum
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, override

import numpy as np

from petfit.data.frames import MIN_FRAMES, Frames
from petfit.data.region_tac import RegionTac
from petfit.data.tacs import TacData
from petfit.diagnostics import Diagnostic, WarningCode
from petfit.errors import InputError, prefix_errors
from petfit.models.noise.log_variance import make_default_variance_model
from petfit.numerics.arrays import MAX_SAMPLE_SIZE, Array, format_ranges, select_evenly_spaced
from petfit.numerics.change_points import (
    MIN_OUTLIER_TEST_SAMPLES,
    RunResiduals,
    compute_run_residuals,
    find_jump_across_gap,
    find_outlier_runs,
)

# The tracer has arrived once the mean TAC exceeds this fraction of its peak. An earlier frame may
# legitimately be empty.
_ARRIVAL_PEAK_FRACTION = 0.2
# For this long after arrival, the TAC changes too fast to test a frame against adjacent frames.
_BOLUS_SECONDS = 60.0
# This many frames after arrival are never tested, however long, since each can hold the peak.
_BOLUS_FRAME_COUNT = 2
# The tests use the median over this many groups of TACs, so that one region cannot fail a frame.
_GROUP_COUNT = 9
# An outlier lies this far outside the range of both adjacent frames. Valid frames of measured scans
# stay within a ratio of 1.1.
_OUTLIER_LOG_RATIO = np.log(1.2)
# In median absolute residuals. It is high enough to allow for a noise profile that is 50% wrong.
_OUTLIER_THRESHOLD = 10.0
# Multiplies that threshold for a single TAC, whose noise estimate is imprecise and uncorroborated.
_SINGLE_TAC_FACTOR = 1.8
# With fewer TACs, two frames can round to the same values by chance.
_MIN_TAC_COUNT_FOR_DUPLICATES = 4
# If a larger fraction of the frames is corrupt, the remaining frames cannot be trusted either.
_MAX_CORRUPT_FRACTION = 0.25
# A frame is missing if more of its values are not finite. Some are NaN at the edge of any scan.
_MAX_MISSING_FRACTION = 0.95


class FrameFault(enum.Enum):
    """A reason to exclude frames."""

    EMPTY = enum.auto()
    DUPLICATE = enum.auto()
    OUTLIER = enum.auto()


_FAULT_DESCRIPTIONS = {
    FrameFault.EMPTY: "hold only zeros or missing values",
    FrameFault.DUPLICATE: "are copies of one another",
    FrameFault.OUTLIER: "are far from the frames beside them",
}


class CorruptFrames(Diagnostic, frozen=True):
    """Some frames are corrupt, and were excluded from the fit."""

    code = WarningCode.FRAME_DAMAGED
    fault: FrameFault
    frame_numbers: tuple[int, ...]  # counting from 1

    def describe_fault(self) -> str:
        """Return a sentence that lists the frames and says what is wrong with them."""
        numbers = format_ranges(self.frame_numbers)
        return f"Frame(s) {numbers}, counting from 1, {_FAULT_DESCRIPTIONS[self.fault]}."

    @override
    def describe(self) -> str:
        return f"{self.describe_fault()} They are left out."


class ScanLevelShift(Diagnostic, frozen=True):
    """The activity of the whole scan changes abruptly, and stays at the new level."""

    code = WarningCode.SCAN_JUMPS
    frame_number: int  # the first frame at the new level, counting from 1
    ratio: float  # the new level over the old

    @override
    def describe(self) -> str:
        return (
            f"From frame {self.frame_number} on, the scan is abruptly {self.ratio:.2g} times as "
            "high, which no kinetics explain. Check those frames' corrections and the head's "
            "position, or leave them out with --exclude-frames."
        )


class FrameCheck(NamedTuple):
    """The frames that remain to be fitted, and the warnings about the scan's frames."""

    frame_mask: Array  # shape (frame_count,), over all frames
    diagnostics: list[Diagnostic]


class _LateFrames(NamedTuple):
    """The frames after the bolus, preceded by one that serves only as their first neighbour."""

    indices: Array
    group_means: Array  # mean TACs in those frames, of shape (group_count, len(indices))


def find_corrupt_frames(tacs: TacData) -> FrameCheck:
    """Find the empty, duplicated and outlying frames among those that are not yet excluded.

    Raises:
        InputError: Too few frames remain.
    """
    return _check_frames(tacs.values, tacs.frames)


def find_corrupt_region_frames(region: RegionTac, frames: Frames, frame_mask: Array) -> FrameCheck:
    """Find the corrupt frames of a reference or blood-pool TAC, among those in `frame_mask`.

    A frame that is wrong in an input would bias every result. Messages name the region.

    Raises:
        InputError: Too few frames remain.
    """
    with prefix_errors(region.name):
        check = _check_frames(region.values[None], replace(frames, excluded_mask=~frame_mask))
    diagnostics = [diagnostic.add_source(f"In {region.name}") for diagnostic in check.diagnostics]
    return FrameCheck(check.frame_mask, diagnostics)


def _check_frames(tacs: Array, frames: Frames) -> FrameCheck:
    """Run each detector on a sample of `tacs`, in the frames that the earlier detectors left."""
    detectors: dict[FrameFault, Callable[[Array, Frames], Array]] = {
        FrameFault.EMPTY: _find_empty_frames,
        FrameFault.DUPLICATE: _find_duplicate_frames,
        FrameFault.OUTLIER: _find_outlier_frames,
    }
    sample_tacs = tacs[select_evenly_spaced(np.arange(len(tacs)), MAX_SAMPLE_SIZE)].astype(float)
    frame_mask = frames.fit_mask.copy()
    min_frame_count = max(MIN_FRAMES, (1 - _MAX_CORRUPT_FRACTION) * frame_mask.sum())
    diagnostics: list[Diagnostic] = []
    for fault, find_frames in detectors.items():
        selection = find_frames(sample_tacs[:, frame_mask], frames.select(frame_mask))
        corrupt_indices = np.flatnonzero(frame_mask)[selection]
        if not len(corrupt_indices):
            continue
        frame_mask[corrupt_indices] = False
        diagnostic = CorruptFrames(fault, tuple((corrupt_indices + 1).tolist()))
        if frame_mask.sum() < min_frame_count:
            raise InputError(
                f"too many frames are corrupt. {diagnostic.describe_fault()} Check how the scan "
                "was made, or leave them out with --exclude-frames."
            )
        diagnostics.append(diagnostic)
    diagnostics += _check_level_shifts(sample_tacs[:, frame_mask], frames, frame_mask)
    return FrameCheck(frame_mask, diagnostics)


def _find_empty_frames(tacs: Array, frames: Frames) -> Array:
    """Return a mask of the frames that are missing, or all zero after the tracer has arrived."""
    tacs = tacs[np.nan_to_num(tacs).any(axis=1)]
    if not len(tacs):
        return np.zeros(len(frames), bool)
    is_missing = np.mean(~np.isfinite(tacs), axis=0) > _MAX_MISSING_FRACTION
    finite_values = np.where(np.isfinite(tacs), tacs, 0)
    is_zero = ~finite_values.any(axis=0)
    return is_missing | (is_zero & _find_frames_after_arrival(finite_values.mean(axis=0)))


def _find_duplicate_frames(tacs: Array, frames: Frames) -> Array:
    """Return a mask of both frames of each identical adjacent pair, as either may be the copy."""
    tacs = _select_finite_tacs(tacs)
    is_duplicate_pair = np.all(tacs[:, 1:] == tacs[:, :-1], axis=0) & tacs[:, 1:].any(axis=0)
    is_duplicate_pair &= len(tacs) >= _MIN_TAC_COUNT_FOR_DUPLICATES or is_duplicate_pair.all()
    return np.append(is_duplicate_pair, False) | np.append(False, is_duplicate_pair)


def _find_outlier_frames(tacs: Array, frames: Frames) -> Array:
    """Return the indices of short runs of late frames that lie far from the adjacent frames."""
    late = _select_late_frames(tacs, frames)

    def score_runs(kept_indices: Array) -> Array:
        kept_frames = frames.select(late.indices[kept_indices])
        group_residuals = [
            compute_run_residuals(kept_frames.time, group_mean[kept_indices])
            for group_mean in late.group_means
        ]
        residuals = RunResiduals(*np.median(group_residuals, axis=0))
        residual_scale = _estimate_residual_scale(late.group_means[:, kept_indices], kept_frames)
        is_tested = kept_indices > 0
        scores = np.abs(residuals.log_outside_range) / _OUTLIER_LOG_RATIO * is_tested
        exceeds_noise = residuals.distance_outside_range > _OUTLIER_THRESHOLD * residual_scale
        return np.where(exceeds_noise, scores, 0)

    return late.indices[find_outlier_runs(len(late.indices), score_runs)]


def _check_level_shifts(tacs: Array, frames: Frames, frame_mask: Array) -> list[Diagnostic]:
    """Report the first lasting level shift in `tacs`, which cover the frames in `frame_mask`."""
    late = _select_late_frames(tacs, frames.select(frame_mask))
    if len(late.indices) < 2 * MIN_OUTLIER_TEST_SAMPLES:
        return []
    frame_indices = np.flatnonzero(frame_mask)[late.indices]
    late_frames = frames.select(frame_indices)
    median_tac = np.median(late.group_means, axis=0)
    threshold = _OUTLIER_THRESHOLD * _estimate_residual_scale(late.group_means, late_frames)
    # A step lasts if it is still there after a median filter.
    lasting_steps = np.minimum(
        np.abs(np.diff(median_tac)), np.abs(np.diff(_apply_median_filter(median_tac)))
    )
    for index in (np.flatnonzero(lasting_steps > threshold[1:]) + 1).tolist():
        ratio = find_jump_across_gap(late_frames.time, median_tac, late_frames.fit_mask, index)
        if index > 2 and ratio:
            return [ScanLevelShift(int(frame_indices[index]) + 1, ratio)]
    return []


def _select_finite_tacs(tacs: Array) -> Array:
    """Return the TACs that are finite in every frame and not all zero."""
    return tacs[np.isfinite(tacs).all(axis=1) & tacs.any(axis=1)]


def _find_frames_after_arrival(mean_tac: Array) -> Array:
    """Return a mask of the frames from the tracer's arrival onwards."""
    return np.maximum.accumulate(mean_tac) > _ARRIVAL_PEAK_FRACTION * np.abs(mean_tac).max()


def _select_late_frames(tacs: Array, frames: Frames) -> _LateFrames:
    """Select the frames that are late enough to test, and average groups of `tacs` in them."""
    tacs = _select_finite_tacs(tacs)
    if not len(tacs) or not (has_arrived := _find_frames_after_arrival(tacs.mean(axis=0))).any():
        return _LateFrames(np.zeros(0, int), tacs[:, :0])
    arrival_time = 0.0 if has_arrived[0] else frames.start[has_arrived.argmax()]
    is_late = frames.start >= arrival_time + _BOLUS_SECONDS
    is_late &= np.cumsum(has_arrived) > _BOLUS_FRAME_COUNT
    indices = np.flatnonzero(np.append(is_late[1:], True))
    groups = np.array_split(tacs[:, indices], min(_GROUP_COUNT, len(tacs)))
    return _LateFrames(indices, np.array([group.mean(axis=0) for group in groups]))


def _apply_median_filter(tac: Array) -> Array:
    """Return the running median of three frames, with the first and last values repeated."""
    return np.median([np.r_[tac[0], tac[:-1]], tac, np.r_[tac[1:], tac[-1]]], axis=0)


def _estimate_residual_scale(group_means: Array, frames: Frames) -> Array:
    """Return each frame's median absolute residual from interpolating its adjacent frames.

    `group_means` has shape (group_count, frame_count).
    """
    smooth_tac = _apply_median_filter(np.median(group_means, axis=0))
    relative_sd = make_default_variance_model(frames).compute_weights(smooth_tac) ** -0.5
    log_time = np.log(frames.time - frames.time[0] + _BOLUS_SECONDS)
    fraction = (log_time[1:-1] - log_time[:-2]) / (log_time[2:] - log_time[:-2])
    interpolated = (1 - fraction) * group_means[:, :-2] + fraction * group_means[:, 2:]
    median_residual = np.median(np.abs(group_means[:, 1:-1] - interpolated) / relative_sd[1:-1])
    return relative_sd * median_residual * (_SINGLE_TAC_FACTOR if len(group_means) == 1 else 1)
