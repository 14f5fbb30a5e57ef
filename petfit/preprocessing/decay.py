"""Correction for radioactive decay.

Activity decays as exp(-lambda t), with the decay constant lambda = ln 2 / half-life. A frame that
starts at t and lasts d is corrected to time 0 by the factor

    exp(lambda t) * lambda d / (1 - exp(-lambda d)),

which assumes that the tracer's concentration is constant during the frame.
"""

import math
import re
from typing import override

import numpy as np

from petfit.config.input_options import InputOptions
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError
from petfit.numerics.arrays import Array

_HALF_LIFE_MINUTES = {
    "C11": 20.364,
    "N13": 9.965,
    "O15": 2.037,
    "F18": 109.77,
    "Cu64": 762.1,
    "Ga68": 67.71,
    "Br76": 972.0,
    "Rb82": 1.258,
    "Zr89": 4704.6,
    "I124": 6013.4,
}
DEFAULT_ISOTOPE = "C11"  # assumed by the checks of decay correction if none is declared
# Scanners' half-lives differ from these by under 1%, and the closest two of these by 27%.
_HALF_LIFE_RELATIVE_TOLERANCE = 0.03
_ELEMENT_SYMBOLS = {"carbon": "c", "nitrogen": "n", "oxygen": "o", "fluorine": "f", "gallium": "ga"}
# After this many mean lives, under a hundred-millionth of the activity is left.
_MAX_MEAN_LIVES = 20


class RepeatedDecayCorrection(Diagnostic, frozen=True):
    """An option asked for decay correction of data that their sidecar declares corrected."""

    code = WarningCode.DECAY_CORRECTED_AGAIN
    isotope: str | None
    recording_name: str | None  # None for the tissue

    @override
    def describe(self) -> str:
        return (
            f"{self.recording_name or 'The tissue'} is corrected for the decay of {self.isotope} "
            "to time 0, although its sidecar says that this was done."
        )


def find_isotope(text: str) -> str | None:
    """Return an isotope's standard name ("C11" for 11C, C-11, [11C] or carbon-11), or None."""
    element = re.sub("[^a-z]", "", text.lower())
    mass_number = re.sub(r"\D", "", text)
    lower_case_name = _ELEMENT_SYMBOLS.get(element, element) + mass_number
    return next((name for name in _HALF_LIFE_MINUTES if name.lower() == lower_case_name), None)


def find_isotope_by_half_life(half_life_seconds: float) -> str | None:
    """Return the standard name of the isotope with about this half-life, or None."""
    for name, minutes in _HALF_LIFE_MINUTES.items():
        if math.isclose(60 * minutes, half_life_seconds, rel_tol=_HALF_LIFE_RELATIVE_TOLERANCE):
            return name
    return None


def get_decay_constant(isotope: str | None) -> float:
    """Return the decay constant of `isotope`, per second, or raise InputError if it is None."""
    if isotope is None:
        raise InputError(
            "needs a decay correction, but no known isotope is stated. "
            f"Give --isotope, one of {', '.join(_HALF_LIFE_MINUTES)}."
        )
    return math.log(2) / (60 * _HALF_LIFE_MINUTES[isotope])


def compute_frame_decay_factors(frames: Frames, decay_constant: float) -> Array:
    """Return the factor that decay-corrects each frame's mean to time 0, shape (frame_count,).

    `decay_constant` is per second.
    """
    exponent = np.maximum(decay_constant * frames.duration, 1e-12)
    return np.exp(decay_constant * frames.start) * exponent / -np.expm1(-exponent)


def compute_tissue_decay_factors(
    acquisition: Acquisition, options: InputOptions, log: ProcessingLog
) -> Array:
    """Return the factors that leave a scan decay-corrected to time 0, shape (frame_count,).

    Time 0 is the reference time of the blood. The factors are 1 for a scan that is already
    corrected to it, and constant for one that is corrected to another time.
    """
    frames = acquisition.frames
    isotope = acquisition.isotope
    if options.needs_decay_correction("tissue", acquisition.is_decay_corrected):
        decay_constant = get_decay_constant(isotope)
        if decay_constant * frames.end[-1] > _MAX_MEAN_LIVES:
            raise InputError(f"would hold no {isotope} by its last frame. Check the isotope.")
        log_decay_correction(None, isotope, acquisition.is_decay_corrected, log)
        return compute_frame_decay_factors(frames, decay_constant)
    reference_time = acquisition.decay_reference_time
    if not reference_time:
        return np.ones(len(frames))
    factor = np.exp(min(get_decay_constant(isotope) * reference_time, _MAX_MEAN_LIVES))
    log.add_step(
        f"The tissue is multiplied by {factor:.4f}, to move its decay reference from "
        f"{reference_time:g} s to time 0."
    )
    return np.full(len(frames), factor)


def log_decay_correction(
    recording_name: str | None,
    isotope: str | None,
    is_declared_corrected: bool | None,
    log: ProcessingLog,
) -> None:
    """Log that a blood recording, or the tissue if `recording_name` is None, was decay-corrected.

    It is logged as a warning if `is_declared_corrected`, which is what the data's sidecar says.
    """
    predicate = f"is corrected for the decay of {isotope} to time 0."
    if is_declared_corrected:
        log.add_diagnostics(RepeatedDecayCorrection(isotope, recording_name))
    elif recording_name is None:
        log.add_step(f"The tissue {predicate}")
    else:
        log.add_step(f"The activity {predicate}", recording_name)
