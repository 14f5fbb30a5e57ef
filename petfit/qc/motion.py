"""Measure head motion between frames, and find the voxels whose TACs it changed."""

from typing import Literal, NamedTuple, override

import numpy as np
from msgspec import Struct

from petfit.data.frames import Frames
from petfit.data.tacs import TacData
from petfit.diagnostics import Diagnostic, WarningCode
from petfit.domains.downsampling import DownsampledFrames
from petfit.numerics.arrays import Array

# Whether petfit measured the motion, or earlier preprocessing measured and corrected it.
type MotionSource = Literal["measured", "corrected"]

# Frames that start sooner after the injection are not registered, since vessels dominate them.
_MIN_START_SECONDS = 90.0
# Shorter frames are summed and registered together, since one alone has too few counts.
_MIN_GROUP_SECONDS = 100.0
# An axis needs this many cells to show the outline of a head.
_MIN_AXIS_CELL_COUNT = 10
# A field of view that is longer along every axis holds a body, whose motion is not rigid.
_MAX_HEAD_LENGTH_MM = 500.0
# Half a scanner's resolution mixes adjacent tissues. Corrected motion still blurs its own frame and
# misaligns the attenuation map, which matters from twice that displacement.
_HARMFUL_DISPLACEMENT_MM: dict[MotionSource, float] = {"measured": 2.0, "corrected": 4.0}
# A voxel is flagged if its late activity changed by more. V_D changes by up to twice as much.
_MAX_RELATIVE_CHANGE = 0.03
# The change is smoothed, since it is estimated from noisy frames.
_SMOOTHING_SD_CELLS = 0.7
# The denominator of a relative change is at least this fraction of the highest late activity.
_MIN_ACTIVITY_FRACTION = 0.1

_CONSEQUENCES: dict[MotionSource, str] = {
    "measured": (
        "Voxels at the edges of tissues then mix two curves, and have flag 16. Correct the motion, "
        "as PETPrep does, or leave those frames out with --exclude-frames."
    ),
    "corrected": (
        "Preprocessing measured that and realigned the frames, which does not undo blur within a "
        "frame or a misplaced attenuation map."
    ),
}


class MotionTrace(Struct, frozen=True):
    """The head's displacement in each frame, as it is stored in `run.json`."""

    source: MotionSource
    # In mm from the first frame that could be measured; None for a frame that could not.
    displacement: list[float | None]


class HeadMotion(Diagnostic, frozen=True):
    """The head moved far enough to bias the results."""

    code = WarningCode.HEAD_MOVED
    motion_source: MotionSource
    max_displacement_mm: float
    frame_number: int  # the first frame with harmful motion, counting from 1
    start_seconds: float  # of that frame, after the injection

    @override
    def describe(self) -> str:
        return (
            f"The head moved by up to {self.max_displacement_mm:.1f} mm, from "
            f"{self.start_seconds / 60:.0f} min after the injection (frame {self.frame_number}). "
            f"{_CONSEQUENCES[self.motion_source]}"
        )


class MotionAssessment(NamedTuple):
    """A scan's head motion, and its consequences."""

    motions: list[MotionTrace]
    affected_indices: Array  # the rows whose late activity the motion changed
    diagnostics: list[Diagnostic]


class _MeasuredMotion(NamedTuple):
    displacement: Array  # of each frame in mm; NaN for a frame that was not registered
    relative_change: Array  # of each downsampled cell's late activity


def assess_motion(tacs: TacData, frame_mask: Array) -> MotionAssessment:
    """Measure head motion in the frames in `frame_mask`, and warn if it is harmful.

    Motion is measured in the scan's downsampled frames, and also read from the poses that earlier
    preprocessing recorded. A scan may have neither.
    """
    motions = []
    affected_indices = np.empty(0, int)
    downsampled = tacs.downsampled_frames
    if downsampled and (measured := _measure_motion(downsampled, tacs.frames, frame_mask)):
        motions.append(_make_trace("measured", measured.displacement))
        if np.nanmax(measured.displacement) >= _HARMFUL_DISPLACEMENT_MM["measured"]:
            voxel_change = downsampled.interpolate_at_voxels(np.abs(measured.relative_change))
            affected_indices = np.flatnonzero(voxel_change > _MAX_RELATIVE_CHANGE)
    if tacs.corrected_poses is not None:
        poses = tacs.corrected_poses - tacs.corrected_poses[frame_mask][0]
        translations, rotations = np.hsplit(poses, 2)
        displacement = np.linalg.norm(translations, axis=1) + np.linalg.norm(rotations, axis=1)
        motions.append(_make_trace("corrected", np.where(frame_mask, displacement, np.nan)))
    diagnostics = [
        diagnostic for motion in motions for diagnostic in _check_motion(motion, tacs.frames)
    ]
    return MotionAssessment(motions, affected_indices, diagnostics)


def _make_trace(source: MotionSource, displacement: Array) -> MotionTrace:
    """Round `displacement` to 0.1 mm for storage, and replace NaN by None."""
    rounded = displacement.round(1).tolist()
    return MotionTrace(source, [None if np.isnan(value) else value for value in rounded])


def _check_motion(motion: MotionTrace, frames: Frames) -> list[Diagnostic]:
    """Warn if any frame's displacement is harmful."""
    displacement = np.array([value or 0.0 for value in motion.displacement])
    is_harmful = displacement >= _HARMFUL_DISPLACEMENT_MM[motion.source]
    if not is_harmful.any():
        return []
    first_index = int(is_harmful.argmax())
    return [
        HeadMotion(
            motion_source=motion.source,
            max_displacement_mm=float(displacement.max()),
            frame_number=first_index + 1,
            start_seconds=float(frames.start[first_index]),
        )
    ]


def _measure_motion(
    downsampled: DownsampledFrames, frames: Frames, frame_mask: Array
) -> _MeasuredMotion | None:
    """Register the frames rigidly, or return None if the images cannot show head motion."""
    cell_size = downsampled.cell_size
    shape = np.array(downsampled.mask_fraction.shape)
    axis_mask = shape >= _MIN_AXIS_CELL_COUNT
    groups = _group_frames(frames, frame_mask)
    if cell_size is None or not downsampled.mask_fraction.any():
        return None
    if axis_mask.sum() < 2 or len(groups) < 2 or (shape * cell_size).min() > _MAX_HEAD_LENGTH_MM:
        return None
    # These are slow to import, and a table needs neither.
    from scipy.ndimage import gaussian_filter

    from petfit.preprocessing.registration import RigidRegistration

    images = (
        np.tensordot(frames.duration[group], downsampled.images[group], 1) for group in groups
    )
    registration = RigidRegistration(next(images), downsampled.mask_fraction, cell_size, axis_mask)
    displacement = np.full(len(frames), np.nan)
    displacement[groups[0]] = 0.0
    change = np.zeros(shape)
    activity = np.zeros(shape)
    for group, image in zip(groups[1:], images, strict=True):
        registration.register_frame(image)
        displacement[group] = registration.compute_rms_displacement(registration.pose)
        realigned = registration.resample_image(image)
        # Frames are weighted by their time, since V_D depends mostly on the late ones.
        change += frames.time[group[0]] * (image - realigned)
        activity += frames.time[group[0]] * realigned
    change = gaussian_filter(change, _SMOOTHING_SD_CELLS * axis_mask)
    activity = gaussian_filter(activity, _SMOOTHING_SD_CELLS * axis_mask)
    min_activity = _MIN_ACTIVITY_FRACTION * np.abs(activity).max() + 1e-300
    return _MeasuredMotion(displacement, change / np.maximum(activity, min_activity))


def _group_frames(frames: Frames, frame_mask: Array) -> list[list[int]]:
    """Split the late frames' indices into consecutive groups that are long enough to register."""
    groups: list[list[int]] = []
    for index in np.flatnonzero(frame_mask & (frames.start >= _MIN_START_SECONDS)).tolist():
        if not groups or frames.duration[groups[-1]].sum() >= _MIN_GROUP_SECONDS:
            groups.append([])
        groups[-1].append(index)
    return groups
