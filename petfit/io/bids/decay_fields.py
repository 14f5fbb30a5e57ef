"""Parse a sidecar's isotope and decay correction.

A sidecar may declare them both in BIDS fields and in DICOM fields that dcm2niix copied. The BIDS
fields take precedence, since the image may have been corrected after it left the scanner.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from petfit.data.frames import Frames
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError
from petfit.io.bids.fields import Sidecar, parse_boolean_field, parse_number_field, parse_time_field
from petfit.numerics.arrays import Array
from petfit.preprocessing.decay import (
    compute_frame_decay_factors,
    find_isotope,
    find_isotope_by_half_life,
    get_decay_constant,
)

# The DICOM fields, which a later correction of the image invalidates.
SCANNER_DECAY_FIELDS = ("decaycorrection", "decayfactor", "decaycorrectionfactor")
_DECAY_FACTOR_FIELDS = ("DecayFactor", "DecayCorrectionFactor")
_IS_CORRECTED_BY_MODE = {"none": False, "false": False, "start": True, "admin": True, "true": True}
# Fields agree if they change V_D by less than this fraction. Valid public scans differ by up to
# 1.8%, since a scanner starts up to half a minute after the injection to which it corrects.
_AGREEMENT_TOLERANCE = 0.03
# The decay constant times a time. The limit keeps the factors of mistyped frame times finite.
_MAX_DECAY_EXPONENT = 100


class DecayModeConflict(Diagnostic, frozen=True):
    """ImageDecayCorrected contradicts DICOM's DecayCorrection."""

    code = WarningCode.DECAY_CONTRADICTED
    is_corrected: bool
    dicom_mode: str

    def describe(self) -> str:
        """Return both fields' values, and which one is used."""
        return (
            f"The sidecar's ImageDecayCorrected is {str(self.is_corrected).lower()}, but its "
            f"DecayCorrection is {self.dicom_mode.upper()}. The first is used. "
            "Correct the wrong one."
        )


class DecayReferenceTimeConflict(Diagnostic, frozen=True):
    """ImageDecayCorrectionTime contradicts the time that a DICOM field implies."""

    code = WarningCode.DECAY_CONTRADICTED
    declared_seconds: float
    dicom_field: str
    implied_seconds: float
    relative_change: float  # in the activity, if the implied time were used

    def describe(self) -> str:
        """Return both times, and the effect of the choice between them."""
        return (
            f"The sidecar's ImageDecayCorrectionTime is {self.declared_seconds:g} s, but its "
            f"{self.dicom_field} means that the image is corrected to {self.implied_seconds:.0f} "
            "s. The first is used; the second would change the tissue by "
            f"{self.relative_change:+.0%}. Correct the wrong one."
        )


class InconsistentDecayFactors(Diagnostic, frozen=True):
    """The scanner's decay factors do not match the isotope and the frame times."""

    code = WarningCode.DECAY_CONTRADICTED
    dicom_field: str
    isotope: str

    def describe(self) -> str:
        """Return the field and the isotope that disagree."""
        return (
            f"The sidecar's {self.dicom_field} does not grow as the decay of {self.isotope} over "
            "these frames would make it. Check the isotope and the frame times."
        )


class _ImpliedTime(NamedTuple):
    """A decay reference time, and the DICOM field that implies it."""

    dicom_field: str
    seconds: float


def parse_isotope(sidecar: Sidecar) -> str | None:
    """Return the isotope that TracerRadionuclide or RadionuclideHalfLife declares, or None.

    Raises:
        InputError: The two fields declare different isotopes.
    """
    named_isotope = find_isotope(str(sidecar.get("tracerradionuclide", "")))
    half_life = parse_number_field(sidecar, "RadionuclideHalfLife")
    half_life_isotope = find_isotope_by_half_life(half_life) if half_life else None
    if named_isotope and half_life_isotope and named_isotope != half_life_isotope:
        raise InputError(
            f"TracerRadionuclide is {named_isotope} in its sidecar, but RadionuclideHalfLife is "
            f"{half_life:g} s, that of {half_life_isotope}. Correct the wrong one. If the scanner "
            "was set to the wrong isotope, its decay correction must be redone."
        )
    return named_isotope or half_life_isotope


def is_decay_corrected(sidecar: Sidecar, log: ProcessingLog) -> bool | None:
    """Return whether `sidecar` declares the image decay-corrected, or None if it does not say."""
    bids_value = parse_boolean_field(sidecar, "ImageDecayCorrected")
    dicom_mode = _parse_dicom_mode(sidecar)
    dicom_value = _IS_CORRECTED_BY_MODE.get(dicom_mode)
    if bids_value is None:
        return dicom_value
    if dicom_value is not None and dicom_value != bids_value:
        log.add_diagnostics(DecayModeConflict(is_corrected=bids_value, dicom_mode=dicom_mode))
    return bids_value


def parse_decay_reference_time(
    sidecar: Sidecar, frames: Frames, isotope: str | None, log: ProcessingLog
) -> float:
    """Return the time in seconds to which the image is decay-corrected, or 0 if it is unknown."""
    declared_seconds = parse_time_field(sidecar, "ImageDecayCorrectionTime")
    if isotope is None:
        return declared_seconds or 0.0
    implied = _infer_time_from_factors(sidecar, frames, isotope, log)
    if implied is None:
        implied = _infer_time_from_mode(sidecar, frames)
    if implied is None:
        return declared_seconds or 0.0
    if declared_seconds is None:
        return implied.seconds
    exponent = get_decay_constant(isotope) * (implied.seconds - declared_seconds)
    relative_change = math.expm1(min(exponent, _MAX_DECAY_EXPONENT))
    if abs(relative_change) > _AGREEMENT_TOLERANCE:
        log.add_diagnostics(
            DecayReferenceTimeConflict(
                declared_seconds=declared_seconds,
                dicom_field=implied.dicom_field,
                implied_seconds=implied.seconds,
                relative_change=relative_change,
            )
        )
    return declared_seconds


def _parse_dicom_mode(sidecar: Sidecar) -> str:
    """Return DecayCorrection in lower case, or "" if it is absent."""
    mode = sidecar.get("decaycorrection")
    return "" if mode is None else str(mode).strip().lower()


def _infer_time_from_mode(sidecar: Sidecar, frames: Frames) -> _ImpliedTime | None:
    """Return the injection's time for DICOM's mode ADMIN, and the series' start for START."""
    mode = _parse_dicom_mode(sidecar)
    if mode == "admin":
        seconds = parse_time_field(sidecar, "InjectionStart")
    elif mode == "start":
        scan_start = parse_time_field(sidecar, "ScanStart")
        seconds = float(frames.start[0]) if scan_start is None else scan_start
    else:
        return None
    return None if seconds is None else _ImpliedTime(f"DecayCorrection of {mode.upper()}", seconds)


def _infer_time_from_factors(
    sidecar: Sidecar, frames: Frames, isotope: str, log: ProcessingLog
) -> _ImpliedTime | None:
    """Infer the reference time from the decay factors that the scanner applied to the frames.

    Factors for the reference time t are those for time zero, divided by exp(decay_constant * t).
    """
    decay_constant = get_decay_constant(isotope)
    if decay_constant * np.abs([frames.start, frames.end]).max() > _MAX_DECAY_EXPONENT:
        return None
    for field in _DECAY_FACTOR_FIELDS:
        scanner_factors = _parse_frame_factors(sidecar.get(field.lower()), len(frames))
        if scanner_factors is None:
            continue
        time_zero_factors = compute_frame_decay_factors(frames, decay_constant)
        log_ratios = np.log(time_zero_factors / scanner_factors)[frames.fit_mask]
        if np.ptp(log_ratios) <= 2 * _AGREEMENT_TOLERANCE:
            return _ImpliedTime(field, round(float(np.median(log_ratios)) / decay_constant, 1))
        log.add_diagnostics(InconsistentDecayFactors(dicom_field=field, isotope=isotope))
        return None
    return None


def _parse_frame_factors(value: Any, frame_count: int) -> Array | None:
    """Return one positive factor per frame from a JSON `value`, or None if it holds anything else.

    Some converters write only one frame's factor, or repeat it for all frames. That gives None too.
    """
    try:
        factors = np.array(value, float)
    except TypeError, ValueError, OverflowError:
        return None
    is_valid = factors.shape == (frame_count,) and np.all((factors > 0) & (factors < np.inf))
    return factors if is_valid and np.ptp(factors) else None
