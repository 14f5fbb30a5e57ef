"""Simulate manual blood sampling: sparse noisy activities, and sparser parent fractions."""

from typing import NamedTuple

import numpy as np

from petfit.numerics.arrays import Array
from petfit.simulation.smooth_phantom import compute_bolus_curves

# As frequent as tubes can be filled during the peak, and then progressively sparser.
_SAMPLE_TIMES_SECONDS = np.r_[
    0:120:6, 120:240:15, 240:600:60, 600:1800:240, 1800:5401:600, 5700
].astype(float)
_PARENT_FRACTION_TIMES_SECONDS = np.array([120.0, 300, 600, 1320, 2400, 3600, 5400])
_ACTIVITY_RELATIVE_SD = 0.04  # typical of a well counter, including pipetting error
_PARENT_FRACTION_SD = 0.02  # typical of HPLC


class ManualSamples(NamedTuple):
    """Blood measurements, with one element per sample."""

    time: Array  # seconds
    plasma: Array  # kBq/mL, including metabolites
    whole_blood: Array  # kBq/mL
    parent_fraction: Array  # NaN where it was not measured


def draw_manual_samples(rng: np.random.Generator) -> ManualSamples:
    """Return noisy samples of the bolus that both phantoms use."""
    time = _SAMPLE_TIMES_SECONDS
    exact = compute_bolus_curves(time)
    plasma = exact.plasma * rng.normal(1, _ACTIVITY_RELATIVE_SD, len(time))
    whole_blood = exact.whole_blood * rng.normal(1, _ACTIVITY_RELATIVE_SD, len(time))
    parent_fraction = np.clip(rng.normal(exact.parent_fraction, _PARENT_FRACTION_SD), 0, 1)
    has_parent_fraction = np.isin(time, _PARENT_FRACTION_TIMES_SECONDS)
    return ManualSamples(
        time=time,
        plasma=plasma,
        whole_blood=whole_blood,
        parent_fraction=np.where(has_parent_fraction, parent_fraction, np.nan),
    )
