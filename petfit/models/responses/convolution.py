"""The exact convolution of a piecewise linear input Cp with decaying exponentials.

    C(t) = integral of Cp(s) exp(-rate (t - s)) ds

This has a closed form over each linear segment. Since dC/dt = Cp - rate C, the mean of C over a
frame is (mean of Cp - change in C / duration) / rate.

Times are in seconds. Rates are per minute, and C is for an amplitude of 1 mL/cm3/min.
"""

import math
from typing import NamedTuple

import numpy as np

from petfit.data.frames import Frames
from petfit.data.series import Series
from petfit.numerics.arrays import Array

# Below this product of rate and time, the closed forms suffer cancellation, and their Taylor series
# are exact to rounding.
_MAX_TAYLOR_ARGUMENT = 1e-3
# C is stored at no more than this many samples, 10 MB at 160 rates, and propagated to the others.
_MAX_STORED_SAMPLES = 8192
_BLOCK_SIZE = 256  # stored samples at a time, so that the temporaries stay in the processor's cache


class _Transition(NamedTuple):
    """The change of C over intervals: C(end) = decay * C(start) + inflow."""

    decay: Array  # shape (interval_count, rate_count)
    inflow: Array  # the same shape


class Convolution:
    """One-tissue responses to the input `tracer` at fixed positive `rates`, per minute.

    Construction integrates over the whole input once. Any times, frames and delay are then cheap.
    """

    def __init__(self, tracer: Series, rates: Array) -> None:
        """Convolve `tracer` with exp(-rate t) for each of `rates`, per minute.

        The integral starts at the first sample of `tracer`. Its values are stored at no more than
        `_MAX_STORED_SAMPLES` of the samples, from which other times are evaluated.
        """
        self.tracer = tracer
        self.rates = rates
        self._stride = math.ceil(len(tracer.time) / _MAX_STORED_SAMPLES)
        stored_indices = np.arange(0, len(tracer.time), self._stride)
        self._stored = np.zeros((len(stored_indices), len(rates)))
        for start in range(0, len(stored_indices) - 1, _BLOCK_SIZE):
            block = stored_indices[start : start + _BLOCK_SIZE + 1]
            decay, inflow = self._integrate_between_samples(block[:-1], block[1:])
            for i in range(len(decay)):
                self._stored[start + i + 1] = decay[i] * self._stored[start + i] + inflow[i]

    def evaluate(self, time: Array) -> Array:
        """Return the responses at `time`, in seconds, with shape (time_count, rate_count)."""
        indices, elapsed = self.tracer.locate_times(time)
        decay, inflow = self._integrate_segments(
            elapsed, self.tracer.value[indices], self.tracer.interpolate(time)
        )
        return decay * self._evaluate_at_samples(indices) + inflow

    def compute_frame_values(self, frames: Frames, delay: float = 0.0) -> Array:
        """Return the responses in each frame, with shape (frame_count, rate_count).

        The input is delayed by `delay` seconds. A frame's value is its mean, unless the frames are
        sampled at their ends.
        """
        if frames.is_sampled_at_end:
            return self.evaluate(frames.end - delay)
        edges, edge_indices = np.unique([frames.start, frames.end], return_inverse=True)
        at_start, at_end = self.evaluate(edges - delay)[edge_indices.reshape(2, -1)]
        mean_slope = (at_end - at_start) / (frames.duration[:, None] / 60)
        return (self.tracer.compute_frame_values(frames, delay)[:, None] - mean_slope) / self.rates

    def _evaluate_at_samples(self, indices: Array) -> Array:
        """Return C at these samples of the input, propagated from the preceding stored ones."""
        if self._stride == 1:
            return self._stored[indices]
        decay, inflow = self._integrate_between_samples(indices - indices % self._stride, indices)
        return decay * self._stored[indices // self._stride] + inflow

    def _integrate_between_samples(self, start_indices: Array, end_indices: Array) -> _Transition:
        """Compose the transitions of the segments between each pair of the input's samples."""
        time, value = self.tracer.time, self.tracer.value
        shape = len(start_indices), len(self.rates)
        decay = np.ones(shape)
        inflow = np.zeros(shape)
        for step in range((end_indices - start_indices).max(initial=0)):
            left = np.minimum(start_indices + step, end_indices)
            right = np.minimum(start_indices + step + 1, end_indices)
            segment = self._integrate_segments(time[right] - time[left], value[left], value[right])
            decay = segment.decay * decay
            inflow = segment.decay * inflow + segment.inflow
        return _Transition(decay, inflow)

    def _integrate_segments(
        self, seconds: Array, start_values: Array, end_values: Array
    ) -> _Transition:
        """Return the transitions over intervals of `seconds` in which the input is linear."""
        # An autosampler's intervals have few distinct lengths, and exponentials dominate the cost.
        minutes, length_indices = np.unique(seconds / 60, return_inverse=True)
        x = minutes[:, None] * self.rates
        is_small = x < _MAX_TAYLOR_ARGUMENT
        safe_x = np.maximum(x, _MAX_TAYLOR_ARGUMENT)
        # The responses to a unit step and to a ramp from 0 to 1, divided by the interval's length.
        step = np.where(is_small, 1 - x / 2 + x**2 / 6 - x**3 / 24, -np.expm1(-safe_x) / safe_x)
        ramp = np.where(is_small, 1 / 2 - x / 6 + x**2 / 24 - x**3 / 120, (1 - step) / safe_x)
        inflow_per_minute = (
            start_values[:, None] * step[length_indices]
            + (end_values - start_values)[:, None] * ramp[length_indices]
        )
        return _Transition(
            np.exp(-x)[length_indices], minutes[length_indices, None] * inflow_per_minute
        )
