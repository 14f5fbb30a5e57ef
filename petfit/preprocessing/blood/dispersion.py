"""Correct an autosampler's recording for dispersion in its tubing.

The measured curve C is modelled as the true curve convolved with exp(-t / tau) / tau. The exact
inverse is C + tau dC/dt (Iida et al., 1986). It needs the curve's slope, so it is applied only to
densely sampled stretches.
"""

import numpy as np

from petfit.data.recording import ACTIVITY_QUANTITIES, MAX_DENSE_INTERVAL_SECONDS
from petfit.data.series import Series
from petfit.diagnostics import ProcessingLog
from petfit.errors import InputError
from petfit.preprocessing.blood.merging import BloodCurves

# A dense stretch has more intervals than this. A few close manual samples do not give a slope.
_MAX_MANUAL_DENSE_INTERVALS = 10


def has_dense_stretch(curves: BloodCurves) -> bool:
    """Return whether any activity in `curves` is dense enough for a dispersion correction."""
    return any(
        np.sum(np.diff(series.time) <= MAX_DENSE_INTERVAL_SECONDS) > _MAX_MANUAL_DENSE_INTERVALS
        for quantity, series in curves.items()
        if quantity in ACTIVITY_QUANTITIES
    )


def correct_dispersion(
    recordings: list[BloodCurves], time_constant: float, log: ProcessingLog
) -> list[BloodCurves]:
    """Correct the activities of `recordings` for a dispersion of `time_constant` seconds.

    Raises:
        InputError: No recording has a densely sampled stretch.
    """
    if not any(map(has_dense_stretch, recordings)):
        raise InputError("has no densely sampled stretch to correct. Leave out --dispersion.")
    log.add_step(f"Densely sampled blood is corrected for a dispersion of {time_constant:g} s.")
    corrected: list[BloodCurves] = []
    for curves in recordings:
        activities = {
            quantity: _deconvolve_exponential(series, time_constant)
            for quantity, series in curves.items()
            if quantity in ACTIVITY_QUANTITIES
        }
        corrected.append({**curves, **activities})
    return corrected


def _deconvolve_exponential(series: Series, time_constant: float) -> Series:
    """Return C + tau dC/dt at samples with a dense neighbour on each side, and C elsewhere."""
    is_short_interval = np.diff(series.time) <= MAX_DENSE_INTERVAL_SECONDS
    is_dense = np.append(False, is_short_interval) & np.append(is_short_interval, False)
    slope = np.gradient(series.value, series.time) if is_dense.any() else 0.0
    return Series(series.time, series.value + time_constant * np.where(is_dense, slope, 0.0))
