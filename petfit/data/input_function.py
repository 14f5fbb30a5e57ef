"""The input function: the curve that drives every tissue's kinetics."""

from dataclasses import dataclass

import numpy as np

from petfit.data.frames import Frames
from petfit.data.series import Series
from petfit.errors import InputError
from petfit.numerics.arrays import Array, round_mantissa

# The input's uncertainty is stored for this many time intervals. They grow in proportion to the
# time since this offset before the injection: from 2 s at the peak to a late frame's duration.
_INTERVAL_COUNT = 96
_INTERVAL_OFFSET_SECONDS = 30.0
# A first frame that starts this long after the input's peak has missed the bolus, whose first pass
# is over within about a minute.
_BOLUS_SECONDS = 60.0
_NORMALISED_BIT_COUNT = 18  # five digits, which is more than any counter gives


def make_interval_edges(scan_end: float) -> Array:
    """Return the edges of the geometrically growing time intervals from 0 to `scan_end` seconds."""
    offset = _INTERVAL_OFFSET_SECONDS
    return np.geomspace(offset, scan_end + offset, _INTERVAL_COUNT + 1) - offset


@dataclass(frozen=True)
class InputUncertainty:
    """A factor of the covariance of the input's integrals over consecutive time intervals."""

    edges: Array  # of the intervals, in seconds
    modes: (
        Array  # shape (interval_count, mode_count); each column is one SD of an independent error
    )


@dataclass(frozen=True)
class InputFunction:
    """The tracer's concentration that reaches the tissue, and that in the tissue's blood vessels.

    Both are in the tissue's unit, are timed in seconds from the injection, and cover the scan.
    """

    tracer: Series  # the parent tracer in plasma, or the virtual input of a reference tissue
    whole_blood: Series | None = None  # None if the model has no vascular term
    declared_unit: str | None = None  # of its source, before the conversion to the tissue's
    uncertainty: InputUncertainty | None = None  # of `tracer`
    time_origin: float = 0.0  # the time of injection on the files' clock, in seconds
    parent_fraction: Series | None = None  # if petfit applied one
    reference_k1: float | None = None  # the reference tissue's K1 against a virtual input
    # Scales the smooth systematic errors between the input and the tissue; 1 for measured blood.
    smooth_error_scale: float = 1.0

    @property
    def peak(self) -> float:
        """The largest absolute value of `tracer`."""
        return np.abs(self.tracer.value).max()

    @property
    def peak_time(self) -> float:
        """The time of the maximum of `tracer`, in seconds."""
        return self.tracer.time[self.tracer.value.argmax()]

    def normalise_to_peak(self) -> InputFunction:
        """Return a copy divided by its peak, and rounded so that every unit gives the same bits."""
        peak = self.peak

        def normalise(series: Series) -> Series:
            return Series(series.time, round_mantissa(series.value / peak, _NORMALISED_BIT_COUNT))

        uncertainty = self.uncertainty
        return InputFunction(
            tracer=normalise(self.tracer),
            whole_blood=self.whole_blood and normalise(self.whole_blood),
            uncertainty=uncertainty
            and InputUncertainty(uncertainty.edges, uncertainty.modes / peak),
            smooth_error_scale=self.smooth_error_scale,
        )

    def is_bolus_observed(self, frames: Frames) -> bool:
        """Return whether `frames` start early enough to show the first pass of the bolus."""
        return bool(frames.start[0] < self.peak_time + _BOLUS_SECONDS)

    def compute_blood_tac(self, frames: Frames, delay: float = 0.0) -> Array:
        """Return the TAC of a voxel full of blood that arrives `delay` seconds late.

        It is zero if the model has no vascular term. The shape is (frame_count,).
        """
        if self.whole_blood is None:
            return np.zeros(len(frames))
        return self.whole_blood.compute_frame_values(frames, delay)

    def validate_overlap(self, frames: Frames, delay: float, responses: Array) -> None:
        """Raise an InputError if the input, `delay` seconds late, is zero throughout `frames`.

        `responses` are the tissue responses to it, with shape (frame_count, rate_count).
        """
        is_blood_zero = self.whole_blood and not self.compute_blood_tac(frames, delay).any()
        if is_blood_zero or not responses.any():
            raise InputError(
                "the blood is zero throughout the frames. Count both from the same time zero."
            )
