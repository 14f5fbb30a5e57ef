"""An image-derived input: whole blood from a blood pool in the image, such as the aorta."""

from dataclasses import replace
from typing import override

import numpy as np

from petfit.data.frames import Frames
from petfit.data.recording import MAX_DENSE_INTERVAL_SECONDS, BloodQuantity, Recording
from petfit.data.region_tac import RegionTac
from petfit.data.series import Series
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError, Remedy
from petfit.numerics.arrays import Array

# The thickness of the shell around a pool's mask that shows whether the vessel extends beyond it.
RIM_WIDTH_MM = 5.0
# A scanner blurs by about 5 mm, so a pool must be three times as wide for its centre to hold only
# blood.
_MIN_POOL_WIDTH_MM = 15.0
# A narrower mask is still valid if its rim reaches this fraction of its peak.
_MIN_RIM_PEAK_FRACTION = 0.7
# From this long after the peak, a sample's value does not depend on its exact time.
_LATE_SAMPLE_SECONDS = 300.0
# Partial volume explains up to this factor between samples and pool, and a wrong unit far more.
_MAX_SCALE_FACTOR = 5.0
# A longer scan is resampled more coarsely, which bounds the number of samples.
_MAX_DENSE_DURATION_SECONDS = 14_400.0

_PLASMA_QUANTITIES = {
    BloodQuantity.PLASMA,
    BloodQuantity.PLASMA_TO_BLOOD_RATIO,
    BloodQuantity.INPUT,
}


class PoolUsedAsPlasma(Diagnostic, frozen=True):
    """No plasma was sampled, so its activity is assumed to equal that of whole blood."""

    code = WarningCode.PLASMA_ASSUMED

    @property
    @override
    def remedy(self) -> Remedy:
        advice = (
            "If the tracer enters blood cells slowly or stays in them, give a plasma-to-blood ratio"
        )
        return Remedy(
            default=f"{advice} with --input.", bids=f"{advice} in a _blood.tsv of this scan."
        )

    @override
    def describe(self) -> str:
        return "No plasma was sampled, so the pool's whole blood stands in for it."


class PoolUnscaled(Diagnostic, frozen=True):
    """Whole blood was sampled, but not in the period in which it can calibrate the pool."""

    code = WarningCode.POOL_UNSCALED
    start: float
    end: float

    @override
    def describe(self) -> str:
        return (
            f"No sample of whole blood lies from {self.start:.0f} to {self.end:.0f} s, so the pool "
            "is not scaled to the samples, and their level is not used."
        )


class PoolTooNarrow(Diagnostic, frozen=True):
    """The vessel is too narrow to be free of partial-volume effects."""

    code = WarningCode.POOL_SMALL
    pool_name: str
    width_mm: float

    @override
    def describe(self) -> str:
        return (
            f"The vessel in {self.pool_name} is only about {self.width_mm:.0f} mm across, and "
            f"under {_MIN_POOL_WIDTH_MM:.0f} mm it cannot be free of spill-over. Its peak is then "
            "too low and its tail holds tissue, which no scaling to late samples corrects. Use a "
            "larger pool."
        )


def make_pool_recordings(
    pool: RegionTac,
    frames: Frames,
    unit: str | None,
    recordings: list[Recording],
    log: ProcessingLog,
) -> list[Recording]:
    """Turn a blood pool's TAC into a dense recording of whole blood, scaled to any late samples.

    Args:
        pool: The pool's decay-corrected frame means.
        frames: The scan's frames. Those that are not fitted are ignored.
        unit: The activity unit of `pool` and of `recordings`.
        recordings: Any blood samples, on the frames' clock.
        log: Receives the steps and warnings.

    Returns:
        The pool's recording, followed by `recordings` without their whole blood.
    """
    keep_mask = frames.fit_mask & np.isfinite(pool.values)
    curve = frames.select(keep_mask).interpolate_means(pool.values[keep_mask], is_non_negative=True)
    dense = _resample_densely(Series(curve.time, curve.value))
    log.add_step(
        f"Whole blood is interpolated from the frame means of {pool.voxel_count:,} voxels.",
        pool.name,
    )
    peak_time = curve.time[curve.value.argmax()]
    whole_blood = dense.value * _estimate_scale_factor(dense, peak_time, recordings, log)

    columns = {BloodQuantity.WHOLE_BLOOD: whole_blood}
    if not any(recording.columns.keys() & _PLASMA_QUANTITIES for recording in recordings):
        columns[BloodQuantity.PLASMA] = whole_blood
        log.add_diagnostics(PoolUsedAsPlasma())
    pool_recording = Recording(
        name=pool.name,
        time=dense.time,
        columns=columns,
        line_numbers=np.arange(1, len(dense.time) + 1),
        units=dict.fromkeys(columns, unit),
        is_image_derived=True,
    )
    return [pool_recording, *map(_remove_whole_blood, recordings)]


def check_spill_over(pool: RegionTac, rim_tac: Array, width_mm: float) -> list[Diagnostic]:
    """Return a warning if a blood pool is too narrow to be free of spill-over from tissue.

    `width_mm` is the width of the pool's mask. `rim_tac` is the mean TAC of the voxels within
    `RIM_WIDTH_MM` outside it, shape (frame_count,).
    """
    peak_index = np.nanargmax(pool.values)
    is_rim_blood = rim_tac[peak_index] >= _MIN_RIM_PEAK_FRACTION * pool.values[peak_index]
    if width_mm < _MIN_POOL_WIDTH_MM and not is_rim_blood:
        return [PoolTooNarrow(pool.name, float(width_mm))]
    return []


def _resample_densely(series: Series) -> Series:
    """Add interpolated points to `series`, so that it counts as densely sampled."""
    coarsening = max(np.ptp(series.time) / _MAX_DENSE_DURATION_SECONDS, 1)
    interval = MAX_DENSE_INTERVAL_SECONDS / 2 * coarsening
    time = np.union1d(series.time, np.arange(series.time[0], series.time[-1], interval))
    return Series(time, np.interp(time, series.time, series.value))


def _estimate_scale_factor(
    pool: Series, peak_time: float, recordings: list[Recording], log: ProcessingLog
) -> float:
    """Return the median ratio of late whole-blood samples to `pool`, or 1 if there are none.

    The median is robust to an outlying sample.
    """
    sampled = [
        recording for recording in recordings if BloodQuantity.WHOLE_BLOOD in recording.columns
    ]
    if not sampled:
        return 1.0
    time = np.concatenate([recording.time for recording in sampled])
    values = np.concatenate([recording.columns[BloodQuantity.WHOLE_BLOOD] for recording in sampled])
    start = peak_time + _LATE_SAMPLE_SECONDS
    end = pool.time[-1] + _LATE_SAMPLE_SECONDS
    is_usable = (time >= start) & (time <= end) & (values > 0)
    if not is_usable.any():
        if (values > 0).any():
            log.add_diagnostics(PoolUnscaled(float(start), float(end)))
        return 1.0

    pool_values = np.maximum(np.interp(time[is_usable], pool.time, pool.value), 1e-30)
    factor = float(np.median(values[is_usable] / pool_values))
    if not 1 / _MAX_SCALE_FACTOR < factor < _MAX_SCALE_FACTOR:
        raise InputError(
            f"the samples of whole blood are {factor:.3g} times the pool in the image. Check their "
            "unit, and that the pool lies in a large vessel."
        )
    log.add_step(
        f"The pool is multiplied by {factor:.3g}, to agree with {is_usable.sum()} late sample(s) "
        "of whole blood."
    )
    return factor


def _remove_whole_blood(recording: Recording) -> Recording:
    """Drop the whole blood of `recording`, and replace plasma from the same tubes by their ratio.

    The pool then sets the level of both.
    """
    columns = dict(recording.columns)
    whole_blood = columns.pop(BloodQuantity.WHOLE_BLOOD, None)
    if whole_blood is not None and BloodQuantity.PLASMA in columns:
        ratio = columns.pop(BloodQuantity.PLASMA) / np.where(whole_blood > 0, whole_blood, np.nan)
        columns.setdefault(BloodQuantity.PLASMA_TO_BLOOD_RATIO, ratio)
    return replace(recording, columns=columns)
