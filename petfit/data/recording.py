"""Blood samples as they were recorded, before any processing."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from petfit.data.series import Series
from petfit.errors import InputError
from petfit.numerics.arrays import Array

# Over two days at one sample per second. Each sample takes memory for every convolved rate.
MAX_BLOOD_SAMPLES = 200_000
# Samples that are this close are "dense". They come from an autosampler, since manual sampling is
# seldom as fast.
MAX_DENSE_INTERVAL_SECONDS = 8.0


class BloodQuantity(enum.StrEnum):
    """What a column of a blood table measures. The values are the phrases used in messages."""

    INPUT = "the input function"  # parent tracer in plasma, already corrected for metabolites
    PLASMA = "plasma"
    WHOLE_BLOOD = "whole blood"
    PARENT_FRACTION = "the parent fraction"
    PLASMA_TO_BLOOD_RATIO = "the plasma-to-blood ratio"


# The quantities that are activity concentrations, and so have a unit and decay.
ACTIVITY_QUANTITIES = (BloodQuantity.INPUT, BloodQuantity.PLASMA, BloodQuantity.WHOLE_BLOOD)


@dataclass(frozen=True)
class Recording:
    """One blood table. Every array has shape (row_count,), with NaN where nothing was measured."""

    name: str  # the file's path, or a phrase if it did not come from a file
    time: Array  # in seconds
    columns: dict[BloodQuantity, Array]
    line_numbers: Array  # of each row in the file, for messages
    units: dict[BloodQuantity, str | None]  # one for each activity column; None if undeclared
    is_decay_corrected: bool | None = None  # None if undeclared
    dispersion_seconds: float = 0.0  # the time constant of dispersion that is still uncorrected
    is_image_derived: bool = False  # interpolated from frames, so free of sampling or typing errors

    def scale_activities(self, factor: float | Array) -> Recording:
        """Return a copy with each activity column times `factor`: a scalar, or one per row."""
        scaled = {quantity: self.columns[quantity] * factor for quantity in self.units}
        return replace(self, columns=self.columns | scaled)


def make_recording(
    time: Array, columns: Mapping[BloodQuantity, Array | None], unit: str | None
) -> Recording:
    """Make a validated Recording from arrays.

    Args:
        time: The sample times in seconds, shape (sample_count,).
        columns: The values at `time`, or None for a quantity that was not measured.
        unit: The unit of every activity column, or None if it is unknown.

    Raises:
        InputError: The shapes differ, or a column is all NaN.
    """
    measured = {quantity: values for quantity, values in columns.items() if values is not None}
    for values in (time, *measured.values()):
        if values.shape != (time.size,):
            raise InputError(f"there are {time.size} blood times but {values.shape} values.")
    for quantity, values in measured.items():
        if np.isnan(values).all():
            raise InputError(f"{quantity} has no values.")
    return Recording(
        name="the blood",
        time=time,
        columns=measured,
        line_numbers=np.arange(1, time.size + 1),
        units={quantity: unit for quantity in ACTIVITY_QUANTITIES if quantity in measured},
    )


def is_densely_sampled(series: Series, time: Array) -> Array:
    """Return whether each `time` lies on a sample of `series`, or between two dense samples."""
    next_index = np.searchsorted(series.time, time)
    padded_time = np.r_[-np.inf, series.time, np.inf]
    previous_time = padded_time[next_index]
    next_time = padded_time[next_index + 1]
    return (next_time - previous_time <= MAX_DENSE_INTERVAL_SECONDS) | (next_time == time)
