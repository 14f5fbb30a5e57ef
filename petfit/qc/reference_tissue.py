"""Check that a TAC can serve as a reference tissue."""

from typing import override

import numpy as np

from petfit.data.frames import Frames
from petfit.data.region_tac import RegionTac
from petfit.diagnostics import Diagnostic, WarningCode
from petfit.errors import InputError, Remedy
from petfit.numerics.arrays import Array
from petfit.point_estimates.reference import average_high_binding_tacs
from petfit.preprocessing.decay import DEFAULT_ISOTOPE, get_decay_constant

# About a millilitre. In a smaller region, a scanner's noise hardly averages out.
_MIN_VOXEL_COUNT = 50
# No tissue's area under the TAC differs from that of the scan's median TAC by this factor.
_MAX_AREA_RATIO = 10.0

# Blood retains less than this fraction of its peak at this time after it, and tissue retains more.
_MAX_BLOOD_RETENTION = 0.35
_AFTER_PEAK_SECONDS = 240.0
# The median TAC must also retain this many times more. Otherwise the tracer just has fast kinetics.
_MIN_RETENTION_RATIO = 1.8

# The uptake was missed if the first frame starts later, or already has this fraction of the peak.
_MAX_START_SECONDS = 120.0
_MAX_INITIAL_PEAK_FRACTION = 0.97
# A first frame this long can hold the whole rise of a fast tracer. The second frame is then below
# this fraction of the first.
_LONG_FRAME_SECONDS = 100.0
_FAST_WASHOUT_RATIO = 0.85

# A fall faster than this fraction of the decay constant suggests uncorrected decay. It is below 1,
# since uncorrected tissue that still accumulates tracer falls a little more slowly.
_MIN_DECAY_CONSTANT_FRACTION = 0.85

# A reference has high binding if this fraction of the TACs lie below it late in the scan, and if
# the median ratio to it is below this limit, both as it is and relative to the early ratio.
_HIGH_BINDING_TAC_FRACTION = 0.75
_HIGH_BINDING_MEDIAN_RATIO = 0.87


class SmallReference(Diagnostic, frozen=True):
    """The reference region has so few voxels that its TAC is noisy."""

    code = WarningCode.REFERENCE_DOUBTFUL
    region_name: str
    voxel_count: int

    @override
    def describe(self) -> str:
        return (
            f"There are only {self.voxel_count} voxels in {self.region_name}. Its noise passes "
            "into every result, so use a larger one."
        )


class HighBindingReference(Diagnostic, frozen=True):
    """The reference region retains more tracer than most of the scan."""

    code = WarningCode.REFERENCE_DOUBTFUL
    region_name: str

    @override
    def describe(self) -> str:
        return (
            f"Most of the scan retains less of the tracer than {self.region_name} does, so that "
            "looks like a region of high binding, and most BP_ND values will be negative. A "
            "reference must have no specific binding."
        )


class UncorrectedTissueDecay(Diagnostic, frozen=True):
    """Even the TACs with the highest retention fall about as fast as the isotope decays."""

    code = WarningCode.DECAY_DOUBTFUL
    washout_rate: float  # per second
    isotope: str

    @override
    def describe(self) -> str:
        return (
            f"Even the slowest curves fall by {60 * self.washout_rate:.1%} a minute, as they would "
            f"if they were not corrected for the decay of {self.isotope}. If they were not, give "
            f"--not-decay-corrected tissue --isotope {self.isotope}. If they were, state "
            "ImageDecayCorrected in a sidecar."
        )


def check_reference_tac(
    reference: RegionTac, reference_tac: Array, sample_tacs: Array, frames: Frames
) -> list[Diagnostic]:
    """Warn if a reference region is small, or retains more tracer than most of the scan.

    Args:
        reference: The region, for its name and its number of voxels.
        reference_tac: Its TAC in the fitted frames.
        sample_tacs: A sample of the scan's TACs, of shape (tac_count, frame_count).
        frames: The fitted frames.

    Raises:
        InputError: The TAC is empty, is on another scale than the scan, or looks like blood.
    """
    if not (np.isfinite(reference_tac).all() and reference_tac @ frames.duration > 0):
        raise InputError(f"{reference.name} holds no activity. Check that it lies in the brain.")
    median_tac = np.median(sample_tacs, axis=0)
    _validate_area(reference.name, reference_tac, median_tac, frames)
    _validate_retention(reference.name, reference_tac, median_tac, frames)
    diagnostics: list[Diagnostic] = []
    if reference.voxel_count is not None and reference.voxel_count < _MIN_VOXEL_COUNT:
        diagnostics.append(SmallReference(reference.name, reference.voxel_count))
    if _has_high_binding(reference_tac, sample_tacs, frames):
        diagnostics.append(HighBindingReference(reference.name))
    return diagnostics


def validate_uptake_observed(reference_tac: Array, frames: Frames) -> None:
    """Raise InputError if `frames` begin after the tracer has entered the reference tissue.

    `reference_tac` determines the input function, so none of its history may be missing.
    """
    is_rise_in_first_frame = (
        frames.duration[0] > _LONG_FRAME_SECONDS
        and reference_tac[1] < _FAST_WASHOUT_RATIO * reference_tac[0]
    )
    starts_at_peak = reference_tac[0] > _MAX_INITIAL_PEAK_FRACTION * reference_tac.max()
    if frames.start[0] > _MAX_START_SECONDS or (starts_at_peak and not is_rise_in_first_frame):
        raise InputError(
            "the frames begin after the tracer has entered the reference, and a reference-tissue "
            "model needs the uptake from the injection on. Add the early frames."
        )


def check_decay_correction(
    sample_tacs: Array, frames: Frames, isotope: str | None
) -> list[Diagnostic]:
    """Warn if the high-binding TACs fall, in the scan's second half, as fast as `isotope` decays.

    Uncorrected decay in both target and reference fits as well as a faster washout does, so only
    the rate can reveal it. `sample_tacs` has shape (tac_count, frame_count).
    """
    isotope = isotope or DEFAULT_ISOTOPE
    is_late = frames.start >= frames.end[-1] / 2
    late_activity = average_high_binding_tacs(sample_tacs, frames)[is_late]
    if is_late.sum() < 3 or late_activity.min() <= 0:
        return []
    washout_rate = -np.polyfit(frames.time[is_late], np.log(late_activity), 1)[0]
    if washout_rate > _MIN_DECAY_CONSTANT_FRACTION * get_decay_constant(isotope):
        return [UncorrectedTissueDecay(float(washout_rate), isotope)]
    return []


def _validate_area(name: str, reference_tac: Array, median_tac: Array, frames: Frames) -> None:
    """Raise InputError if the areas under the two TACs differ by an order of magnitude."""
    reference_area, median_area = np.array([reference_tac, median_tac]) @ frames.duration
    if median_area > 0 and not 1 / _MAX_AREA_RATIO < reference_area / median_area < _MAX_AREA_RATIO:
        raise InputError(
            f"{name} holds {reference_area / median_area:.3g} times the activity of the scan's "
            "typical curve. Check that both are in one unit, and that both lie in the brain."
        )


def _validate_retention(name: str, reference_tac: Array, median_tac: Array, frames: Frames) -> None:
    """Raise InputError if the reference falls from its peak as fast as blood, unlike the scan."""
    peak_index = int(reference_tac.argmax())
    test_time = frames.time[peak_index] + _AFTER_PEAK_SECONDS

    def compute_retention(tac: Array) -> float:
        return np.interp(test_time, frames.time, tac) / max(tac[: peak_index + 2].max(), 1e-300)

    retention = compute_retention(reference_tac)
    median_retention = compute_retention(median_tac)
    if retention < _MAX_BLOOD_RETENTION and median_retention > _MIN_RETENTION_RATIO * retention:
        raise InputError(
            f"{name} falls to {max(retention, 0):.0%} of its peak within four minutes, as blood "
            "does and no tissue. Give a tissue without specific binding.",
            Remedy(
                default="A pool of blood in an image belongs with --input-mask.",
                bids="A pool of blood in an image belongs with `petfit run --input-mask`.",
            ),
        )


def _has_high_binding(reference_tac: Array, sample_tacs: Array, frames: Frames) -> bool:
    """Return whether most TACs lie below the reference late in the scan, allowing for delivery."""
    early_weights = frames.duration * (frames.start < frames.end[-1] / 8)
    late_weights = frames.duration * (frames.end > frames.end[-1] / 2)
    late_ratios = sample_tacs @ late_weights / max(reference_tac @ late_weights, 1e-300)
    early_ratio = np.median(sample_tacs @ early_weights) / max(
        reference_tac @ early_weights, 1e-300
    )
    return bool(
        np.mean(late_ratios < 1) >= _HIGH_BINDING_TAC_FRACTION
        and np.median(late_ratios) < _HIGH_BINDING_MEDIAN_RATIO * min(early_ratio, 1)
    )
