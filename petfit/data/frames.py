"""The timing of a dynamic scan's frames, and its validation."""

from dataclasses import dataclass

import numpy as np

from petfit.errors import InputError
from petfit.numerics.arrays import Array
from petfit.numerics.interpolation import InterpolatedCurve, TimeBins, interpolate_bin_means

# One more than the parameter count of three tissue compartments and vB.
MIN_FRAMES = 8
# The kernels' arrays have a fixed size, so a higher limit would cost memory for every scan.
MAX_FRAMES = 1000
# The frame count of the scans on which run times were measured.
TYPICAL_FRAME_COUNT = 32
# The length of the kernels' frame arrays, which is a multiple of the SIMD lane count. A power of
# two would map all their rows to one cache set.
FRAME_CAPACITY = 1008
# Sidecars round starts and durations separately, so adjacent frames may overlap by this much.
FRAME_TOLERANCE_SECONDS = 1.0
# No valid time or activity is this large, and arithmetic on smaller values cannot overflow.
MAX_INPUT_MAGNITUDE = 1e15
# Readers clip times to this, so that a unit conversion cannot overflow before validation.
INPUT_CLIP_MAGNITUDE = 10 * MAX_INPUT_MAGNITUDE

# Outside this range, the times are more likely to be in minutes or milliseconds.
_MIN_SCAN_SECONDS = 60.0
_MAX_SCAN_SECONDS = 24 * 3600.0
# Of a frame's duration, so that the tolerance for rounding cannot cover the whole of a short frame.
_MAX_OVERLAP_FRACTION = 0.1


@dataclass(frozen=True)
class Frames:
    """The start and end of each frame, in seconds. Every array has shape (frame_count,)."""

    start: Array
    end: Array
    weight: Array | None = None  # 1 / relative variance; 0 excludes the frame
    excluded_mask: Array | None = None
    # Whether a frame holds the activity at its end, as in the paper, and not its mean activity.
    is_sampled_at_end: bool = False

    def __len__(self) -> int:
        return len(self.start)

    @property
    def duration(self) -> Array:
        """The length of each frame, in seconds."""
        return self.end - self.start

    @property
    def time(self) -> Array:
        """The time that each frame's value represents: its midpoint, or its end."""
        return self.end if self.is_sampled_at_end else (self.start + self.end) / 2

    @property
    def fit_mask(self) -> Array:
        """Which frames are fitted: those with a duration and a weight that are not excluded."""
        mask = self.duration > 0
        if self.excluded_mask is not None:
            mask &= ~self.excluded_mask
        if self.weight is not None:
            mask &= self.weight > 0
        return mask

    @property
    def scan_end(self) -> float:
        """The end of the last fitted frame, in seconds."""
        return float(self.end[self.fit_mask][-1])

    def select(self, keep_mask: Array) -> Frames:
        """Return only the frames that `keep_mask` marks, with none of them marked as excluded."""
        return Frames(
            start=self.start[keep_mask],
            end=self.end[keep_mask],
            weight=None if self.weight is None else self.weight[keep_mask],
            is_sampled_at_end=self.is_sampled_at_end,
        )

    def interpolate_means(self, means: Array, is_non_negative: bool = False) -> InterpolatedCurve:
        """Return a continuous curve, with its slope per second, that has these frame means.

        `means` has shape (frame_count, ...). `is_non_negative` prevents the undershoot that a sharp
        bolus causes, at some cost in smoothness.
        """
        bins = TimeBins(
            start=self.start, end=self.end, time=self.time, gap_tolerance=FRAME_TOLERANCE_SECONDS
        )
        return interpolate_bin_means(bins, means, is_non_negative)


def make_frames(start: Array, end: Array, weight: Array | None = None) -> Frames:
    """Make validated Frames from a user's start and end times, in seconds, and optional weights.

    Raises:
        InputError: The arrays differ in shape, or hold an invalid time or weight.
    """
    if start.ndim != 1 or end.shape != start.shape:
        raise InputError(f"there are {start.size} frame starts but {end.size} ends or durations.")
    is_valid_time = (np.abs(start) < MAX_INPUT_MAGNITUDE) & (np.abs(end) < MAX_INPUT_MAGNITUDE)
    if not is_valid_time.all():
        index = is_valid_time.argmin()
        raise InputError(f"frame {index + 1} has a time that is missing or not finite. Correct it.")
    if weight is not None:
        _validate_weights(weight, start.size)
    frames = Frames(start, end, weight)
    # These may be one run of several, so their count is validated once the options are applied.
    validate_frames(frames, min_frame_count=1)
    return frames


def validate_frames(frames: Frames, min_frame_count: int = MIN_FRAMES) -> None:
    """Raise InputError unless `frames` are in order, and of a count and length that can be fitted.

    `min_frame_count` applies to the frames that are not excluded.
    """
    _validate_order(frames)
    _validate_no_overlap(frames)
    frame_count = int(frames.fit_mask.sum())
    if not min_frame_count <= frame_count <= MAX_FRAMES:
        raise InputError(
            f"there are {frame_count} frames left to fit; petfit fits {MIN_FRAMES} to {MAX_FRAMES}."
        )
    if not _MIN_SCAN_SECONDS <= frames.scan_end <= _MAX_SCAN_SECONDS:
        raise InputError(
            f"the last frame ends at {frames.scan_end:g} s, outside one minute to one day. "
            "Give times in seconds from injection, not minutes or milliseconds."
        )


def _validate_weights(weight: Array, frame_count: int) -> None:
    """Raise InputError unless there is one finite, non-negative weight per frame."""
    if weight.shape != (frame_count,):
        raise InputError(f"there are {frame_count} frames but {weight.size} weights.")
    is_valid = (weight >= 0) & (weight < np.inf)
    if not is_valid.all():
        index = is_valid.argmin()
        raise InputError(f"frame {index + 1} has weight {weight[index]:g}. It must be 0 or more.")


def _validate_order(frames: Frames) -> None:
    """Raise InputError if a frame ends before it starts, or starts before the previous one."""
    start, end = frames.start, frames.end
    is_reversed = end < start
    if is_reversed.any():
        i = is_reversed.argmax()
        raise InputError(
            f"frame {i + 1} ends at {end[i]:g} s, before its start at {start[i]:g} s. "
            "If these are durations, name the column frame_duration."
        )
    is_unordered = np.diff(start) < 0
    if is_unordered.any():
        i = is_unordered.argmax()
        raise InputError(
            f"frame {i + 2} starts at {start[i + 1]:g} s, before frame {i + 1} at {start[i]:g} s. "
            "List the frames in the order of time."
        )


def _validate_no_overlap(frames: Frames) -> None:
    """Raise InputError if adjacent frames overlap by more than rounding explains."""
    start, end = frames.start, frames.end
    max_overlap = np.minimum(FRAME_TOLERANCE_SECONDS, _MAX_OVERLAP_FRACTION * frames.duration[:-1])
    is_overlapping = end[:-1] - start[1:] > max_overlap + 1e-6
    if not is_overlapping.any():
        return
    if np.allclose(frames.duration[:-1], start[1:], atol=FRAME_TOLERANCE_SECONDS):
        advice = "The durations hold end times; replace them with the frames' lengths."
    else:
        advice = "Frames may not overlap; check the times and their units."
    i = is_overlapping.argmax()
    raise InputError(
        f"frame {i + 1} ends at {end[i]:g} s, after the next starts at {start[i + 1]:g} s. {advice}"
    )
