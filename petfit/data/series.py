"""A piecewise linear function of time, such as a blood curve."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from petfit.data.frames import Frames
from petfit.numerics.arrays import Array


class SamplePosition(NamedTuple):
    """Where some times lie among the samples of a Series."""

    sample_index: Array  # of the last sample at or before each time; 0 if there is none
    elapsed_seconds: Array  # since that sample; 0 before the first sample


@dataclass(frozen=True)
class Series:
    """A curve that is zero before its first sample, linear between samples and then constant.

    `time` is in seconds and ascending. It and `value` have shape (sample_count,).
    """

    time: Array
    value: Array

    def interpolate(self, time: Array) -> Array:
        """Return the curve's value at each `time`, in seconds."""
        return np.interp(time, self.time, self.value, left=0.0)

    def locate_times(self, time: Array) -> SamplePosition:
        """Return, for each `time`, the index of the preceding sample and the seconds since it.

        A `time` before the first sample gives index 0 and 0 seconds.
        """
        index = np.maximum(np.searchsorted(self.time, time, side="right") - 1, 0)
        return SamplePosition(index, np.maximum(time - self.time[index], 0.0))

    def integrate(self, time: Array) -> Array:
        """Return the area under the curve from its first sample to each `time`, in seconds.

        The area is in the values' unit times seconds, and is 0 for a `time` before the first
        sample.
        """
        segment_areas = np.diff(self.time) * (self.value[1:] + self.value[:-1]) / 2
        index, elapsed_seconds = self.locate_times(time)
        partial_area = elapsed_seconds * (self.value[index] + self.interpolate(time)) / 2
        return np.append(0.0, np.cumsum(segment_areas))[index] + partial_area

    def compute_frame_values(self, frames: Frames, delay: float = 0.0) -> Array:
        """Return what each frame would measure of the curve, if it arrived `delay` seconds later.

        This is the mean over the frame, or the value at its end if `frames.is_sampled_at_end`.
        """
        if frames.is_sampled_at_end:
            return self.interpolate(frames.end - delay)
        area_at_start, area_at_end = self.integrate(np.stack([frames.start, frames.end]) - delay)
        return (area_at_end - area_at_start) / frames.duration
