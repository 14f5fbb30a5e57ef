"""Check that a scan's mean TAC is plausible: its mask, its scale against blood, and its fit."""

from typing import NamedTuple, override

import numpy as np

from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.diagnostics import Diagnostic, WarningCode
from petfit.domains.downsampling import DownsampledFrames
from petfit.errors import InputError
from petfit.estimation.mean_tac import MeanTacFit
from petfit.models.parameters import MAX_K1, MIN_K1
from petfit.numerics.arrays import Array


class _ScaleLimits(NamedTuple):
    min_k1: float  # mL/cm3/min
    max_k1: float
    max_vb: float


# These span the common tracers, and a unit error of a factor of 1,000 always falls outside them.
_TYPICAL_LIMITS = _ScaleLimits(min_k1=0.015, max_k1=2.0, max_vb=0.5)
# The support of the prior, which applies with --unusual-k1.
_PRIOR_LIMITS = _ScaleLimits(min_k1=MIN_K1, max_k1=MAX_K1, max_vb=1.0)
# An estimate must pass a limit by this many standard errors, so that noise seldom rejects a scan.
_MARGIN_STANDARD_ERRORS = 2
_CURIE_FACTOR = 32.0  # between 27 and 37
_UNIT_FACTOR_DESCRIPTIONS = {
    1e6: "1,000,000 apart, as MBq and Bq are",
    1e3: "1,000 apart, as kBq and Bq are",
    _CURIE_FACTOR: "37 apart, or 27, as curies and becquerels are",
}
# These only select the factor that a message names. A one-tissue fit underestimates K1.
_TYPICAL_K1 = 0.13
_TYPICAL_VB = 0.07
# If K1 and vB are both below these values, both are probably 27 or 37 times too small.
_LOW_K1 = 0.04
_LOW_VB = 0.005
_HIGH_VB = 0.2  # about four times that of a brain

# The fit of the mean TAC is poor if it exceeds both limits. Noise can be large, but it is not
# autocorrelated.
_MAX_RELATIVE_RESIDUAL_NORM = 0.08
_MAX_RESIDUAL_AUTOCORRELATION = 0.5

# An input has no bolus if it retains this fraction of its peak at this time after the peak.
_SUSTAINED_PEAK_FRACTION = 0.5
_AFTER_PEAK_SECONDS = 240.0
# Tissue does not lag an input if their early area ratio reaches this fraction of the overall ratio.
_MAX_EARLY_RATIO_FRACTION = 0.5
_EARLY_WINDOW_SECONDS = 60.0  # from when the input has risen to a tenth of its peak
# An input resembles a tissue if its full width at half maximum is larger, and vB is in this range.
_MAX_BOLUS_WIDTH_SECONDS = 150.0
_TISSUE_LIKE_VB_RANGE = (0.25, 2.0)
_TISSUE_INPUT_MESSAGE = (
    "the input has no bolus, and the scan follows it at once, so it looks like a tissue's curve "
    "and not like blood. Give a reference tissue with --reference, and not as blood."
)

# The lowest acceptable ratio of the mean activity inside the mask to that outside it.
_MIN_MASK_ACTIVITY_RATIO = 0.1
# The same for a mask that covers most of the image's boundary, as an inverted mask does.
_MIN_BOUNDARY_MASK_ACTIVITY_RATIO = 0.5


class HighBloodVolume(Diagnostic, frozen=True):
    """The mean TAC needs an implausibly high blood volume fraction."""

    code = WarningCode.HIGH_BLOOD_VOLUME
    vb: float

    @override
    def describe(self) -> str:
        return (
            f"The mean curve needs a blood volume of {self.vb:.0%}. Unless the mask lies on "
            "vessels, the blood samples may have missed the peak, which makes V_D too high."
        )


class LowActivityScale(Diagnostic, frozen=True):
    """K1 and vB are both so low that curies and becquerels may have been confused."""

    code = WarningCode.INPUT_MISREAD
    k1: float  # mL/cm3/min
    vb: float

    @override
    def describe(self) -> str:
        return (
            f"The mean curve needs a K1 of only {self.k1:.2g} mL/cm3/min and a blood volume of "
            f"only {self.vb:.2%}. Tissue and blood may be in units a factor of "
            f"{_UNIT_FACTOR_DESCRIPTIONS[_CURIE_FACTOR]}. If the units are right, give "
            "--unusual-k1."
        )


class PoorMeanFit(Diagnostic, frozen=True):
    """The spectral fit of the mean TAC leaves large, autocorrelated residuals."""

    code = WarningCode.POOR_MEAN_FIT
    relative_residual_norm: float

    @override
    def describe(self) -> str:
        return (
            "No mixture of tissues fits the mean curve: the best has a relative residual of "
            f"{self.relative_residual_norm:.0%}. Check that tissue and blood are from one scan, "
            "and both corrected for decay. The report draws them, as does `petfit check --plot`."
        )


def validate_mask_activity(
    downsampled_frames: DownsampledFrames, frames: Frames, frame_mask: Array
) -> None:
    """Raise InputError if the mean activity in the brain mask is far below the mean outside it.

    Activity is integrated over the frames in `frame_mask`. The lowest accepted ratio of the means
    is `_MIN_MASK_ACTIVITY_RATIO`, or `_MIN_BOUNDARY_MASK_ACTIVITY_RATIO` for a mask that covers
    most of the image's boundary, as an inverted mask does. An empty or a full mask is not tested.
    """
    mask_fraction = downsampled_frames.mask_fraction
    if not 0 < mask_fraction.mean() < 1:
        return
    integral = np.tensordot(frames.duration * frame_mask, downsampled_frames.images, 1)
    mean_in_mask = np.average(integral, weights=mask_fraction)
    mean_outside_mask = np.average(integral, weights=1 - mask_fraction)
    boundary_fractions = [
        np.take(mask_fraction, [0, -1], axis).mean()
        for axis in range(3)
        if mask_fraction.shape[axis] > 2
    ]
    covers_boundary = bool(boundary_fractions) and np.mean(boundary_fractions) > 0.5
    min_ratio = _MIN_BOUNDARY_MASK_ACTIVITY_RATIO if covers_boundary else _MIN_MASK_ACTIVITY_RATIO
    if mean_outside_mask > 0 and mean_in_mask < min_ratio * mean_outside_mask:
        fault = "looks inverted" if covers_boundary else "misses the brain"
        activity_ratio = max(mean_in_mask / mean_outside_mask, 0)
        raise InputError(
            f"the mask's voxels hold only {activity_ratio:.0%} of the activity "
            f"of those outside it, so it {fault}. Give a mask that is 1 in the brain and 0 "
            "elsewhere."
        )


def compute_mean_tac(sample_tacs: Array) -> Array:
    """Return the mean of `sample_tacs`, which has shape (tac_count, frame_count).

    Raises:
        InputError: The mean is not positive in any frame.
    """
    mean_tac = sample_tacs.mean(axis=0)
    if mean_tac.max() <= 0:
        raise InputError("the mean curve is never above zero. Check the scan and the mask.")
    return mean_tac


def check_mean_fit(mean_fit: MeanTacFit) -> list[Diagnostic]:
    """Warn if the residuals of the mean TAC's fit are both large and autocorrelated."""
    if (
        mean_fit.relative_residual_norm > _MAX_RELATIVE_RESIDUAL_NORM
        and mean_fit.residual_autocorrelation > _MAX_RESIDUAL_AUTOCORRELATION
    ):
        return [PoorMeanFit(mean_fit.relative_residual_norm)]
    return []


def validate_activity_scale(
    estimate: Array,
    standard_error: Array,
    *,
    has_declared_units: bool,
    accept_unusual_k1: bool,
    is_bolus_observed: bool,
) -> None:
    """Raise InputError if K1 and vB imply that tissue and blood are in different units.

    Args:
        estimate: K1 in mL/cm3/min and vB, from a one-tissue fit of the mean TAC.
        standard_error: The standard errors of those two values.
        has_declared_units: Whether both activity units were declared, which selects the advice.
        accept_unusual_k1: Whether to accept the prior's whole support, not only typical values.
        is_bolus_observed: Whether a frame covers the blood's peak. If none does, vB only
            represents a fast compartment, and is not tested.
    """
    k1, vb = estimate
    k1_margin, vb_margin = _MARGIN_STANDARD_ERRORS * standard_error
    limits = _PRIOR_LIMITS if accept_unusual_k1 else _TYPICAL_LIMITS
    vb_lower_bound = vb - vb_margin if is_bolus_observed else 0.0
    is_k1_plausible = k1 + k1_margin >= limits.min_k1 and k1 - k1_margin <= limits.max_k1
    if is_k1_plausible and vb_lower_bound <= limits.max_vb:
        return

    ratios_to_typical = [abs(k1) / _TYPICAL_K1]
    if vb_lower_bound > 0:
        ratios_to_typical.append(vb / _TYPICAL_VB)
    cause = f"Tissue and blood may be in units a factor of {_describe_factor(ratios_to_typical)}"
    if k1 < limits.min_k1:
        cause += ", or the mask may be mostly background"
    elif k1 <= limits.max_k1 and vb <= 1:
        cause = "The blood samples may have missed the peak, or be in another unit"
    if has_declared_units:
        advice = "If so, one of the stated activity or time units must be wrong."
    else:
        advice = (
            "State both activity units, in headers or sidecars or with --tissue-unit and "
            "--blood-unit, and check the time units. An image in SUV must be converted back."
        )
    if not accept_unusual_k1:
        advice += " If the units are right, give --unusual-k1."
    raise InputError(
        f"one tissue fits the mean curve with K1 = {k1:.3g} mL/cm3/min and vB = {vb:.2g}, where K1 "
        f"should be {limits.min_k1:g} to {limits.max_k1:g} and vB below {limits.max_vb:g}. "
        f"{cause}. {advice}"
    )


def _describe_factor(ratios: list[float]) -> str:
    """Describe the unit factor that is nearest to the geometric mean of `ratios` or its inverse."""
    log_ratio = abs(np.mean(np.log(np.maximum(ratios, 1e-12))))
    nearest = min(_UNIT_FACTOR_DESCRIPTIONS, key=lambda factor: abs(np.log(factor) - log_ratio))
    return _UNIT_FACTOR_DESCRIPTIONS[nearest]


def check_blood_volume(mean_fit: MeanTacFit, accept_unusual_k1: bool) -> list[Diagnostic]:
    """Warn if the mean TAC's vB is too high, or if its K1 and vB are both too low.

    The frames must cover the bolus. `accept_unusual_k1` suppresses the second warning.
    """
    if mean_fit.vb > _HIGH_VB:
        return [HighBloodVolume(mean_fit.vb)]
    if mean_fit.k1 < _LOW_K1 and mean_fit.vb < _LOW_VB and not accept_unusual_k1:
        return [LowActivityScale(mean_fit.k1, mean_fit.vb)]
    return []


def validate_input_lag(mean_tac: Array, frames: Frames, input_function: InputFunction) -> None:
    """Raise InputError if a blood input has no bolus and `mean_tac` follows it without lag.

    Such an input is a tissue's TAC. A constant infusion has no bolus either, but tissue lags it.
    """
    tracer = input_function.tracer
    after_peak = tracer.interpolate(np.array(input_function.peak_time + _AFTER_PEAK_SECONDS))
    if after_peak < _SUSTAINED_PEAK_FRACTION * input_function.peak:
        return
    rise_time = tracer.time[np.argmax(tracer.value > input_function.peak / 10)]
    is_early = frames.time < rise_time + _EARLY_WINDOW_SECONDS
    frame_areas = np.array([mean_tac, tracer.compute_frame_values(frames)]) * frames.duration
    early_tissue, early_input = frame_areas[:, is_early].sum(axis=1)
    total_tissue, total_input = frame_areas.sum(axis=1)
    if (
        early_input > 0
        and early_tissue / early_input > _MAX_EARLY_RATIO_FRACTION * total_tissue / total_input
    ):
        raise InputError(_TISSUE_INPUT_MESSAGE)


def validate_input_width(vb_lower_bound: float, input_function: InputFunction) -> None:
    """Raise InputError if a blood input has a broad peak and needs a very high blood volume.

    Such an input is a tissue's TAC. `vb_lower_bound` is from a one-tissue fit of the mean TAC.
    """
    tracer = input_function.tracer
    peak_width = np.ptp(tracer.time[tracer.value > input_function.peak / 2])
    min_vb, max_vb = _TISSUE_LIKE_VB_RANGE
    if peak_width > _MAX_BOLUS_WIDTH_SECONDS and min_vb < vb_lower_bound < max_vb:
        raise InputError(
            f"{_TISSUE_INPUT_MESSAGE} If it is blood from an infusion, check its unit."
        )
