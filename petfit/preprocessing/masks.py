"""Binary masks and label images: validation of a user's, and a mask made from the scan itself.

The automatic mask thresholds the smoothed time integral of the scan at a fraction of Otsu's (1979)
threshold, keeps the large connected components, and fills their holes.
"""

from collections.abc import Iterable
from typing import override

import numpy as np

from petfit.data.frames import Frames
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError
from petfit.numerics.arrays import Array

# Far more than an atlas has. An image with more values is likely to hold intensities, not labels.
MAX_REGION_COUNT = 20_000
# An image's scale factor can leave its integers slightly off.
_INTEGER_TOLERANCE = 0.01

# Otsu's threshold separates grey matter from the rest, so white matter needs this fraction of it.
_OTSU_THRESHOLD_FRACTION = 0.6
_OTSU_BIN_COUNT = 256
# Of the largest connected component. Smaller ones are likely to be noise or glands, not brain.
_MIN_COMPONENT_FRACTION = 0.05
# The image is capped here, so that a hot spot, such as the bladder, does not set the threshold.
_INTENSITY_CAP_QUANTILE = 0.99
# Less smoothing leaves the mask's edge irregular with noise, and more moves the edge outwards.
_SMOOTHING_SD_VOXELS = 1.0


class AutomaticMaskUsed(Diagnostic, frozen=True):
    """The mask was made from the scan, and may include more or less than the brain."""

    code = WarningCode.MASK_MADE
    voxel_count: int

    @override
    def describe(self) -> str:
        return f"No mask was given, so one of {self.voxel_count:,} voxels is made from the scan."


def binarise_mask(values: Array, threshold: float | None = None) -> Array:
    """Return a boolean array that is true where `values` are nonzero, or above `threshold`.

    Values that are not finite count as 0.

    Raises:
        InputError: The mask is empty, or has fractional values and there is no `threshold`.
    """
    values = np.where(np.isfinite(values), values, 0)
    if threshold is not None:
        values = (values > threshold).astype(float)
    labels = np.round(values)
    if np.any(np.abs(values - labels) > _INTEGER_TOLERANCE):
        raise InputError(
            "the mask has values that are not whole numbers, as a probability map or an "
            "interpolated mask does. Give --mask-threshold, such as 0.5."
        )
    if not labels.any():
        reason = "every value is 0" if threshold is None else "no value is above the threshold"
        raise InputError(f"the mask is empty: {reason}.")
    return np.asarray(labels != 0)


def convert_to_labels(values: Array) -> Array:
    """Return `values` as int32 region labels. 0 is no region, and replaces values such as NaN.

    Raises:
        InputError: A value is not an integer, or there are no regions or too many.
    """
    values = np.where(np.isfinite(values), values, 0)
    labels = np.round(values)
    if np.any(np.abs(values - labels) > _INTEGER_TOLERANCE) or np.abs(labels).max() >= 2**31:
        raise InputError(
            "the labels are not all whole numbers, as after interpolation. Resample them with "
            "nearest neighbours."
        )
    region_count = np.count_nonzero(np.unique(labels))
    if not 0 < region_count <= MAX_REGION_COUNT:
        raise InputError(
            f"the mask holds {region_count:,} labelled regions; petfit takes 1 to "
            f"{MAX_REGION_COUNT:,}."
        )
    return labels.astype(np.int32)


def integrate_volumes(volumes: Iterable[Array], shape: tuple[int, ...], frames: Frames) -> Array:
    """Return the time integral of a scan over its fitted frames, as float32 activity times seconds.

    `volumes` yields one array of `shape` per frame, so the scan need not be in memory at once.
    """
    time_integral = np.zeros(shape, np.float32, order="F")
    with np.errstate(over="ignore", invalid="ignore"):
        for duration, volume in zip(frames.duration * frames.fit_mask, volumes, strict=True):
            if duration:
                time_integral += np.float32(duration) * volume
    return time_integral


def make_automatic_mask(time_integral: Array, log: ProcessingLog) -> Array:
    """Return a boolean mask of the large regions that are brighter than the image's background.

    `time_integral` is a 2D or 3D image from `integrate_volumes`. The mask has its shape.
    """
    from scipy import ndimage  # slow to import, and most runs have a mask

    image = np.clip(np.nan_to_num(time_integral, posinf=0, neginf=0), 0, None)
    if not image.any():
        raise InputError("has no activity to make a mask from. Check the scan.")
    image = np.minimum(image, np.quantile(image[image > 0], _INTENSITY_CAP_QUANTILE))
    smoothed = ndimage.gaussian_filter(image, _SMOOTHING_SD_VOXELS)
    threshold = _OTSU_THRESHOLD_FRACTION * _compute_otsu_threshold(smoothed)

    components, _ = ndimage.label(smoothed > threshold)
    component_sizes = np.bincount(components.ravel())
    component_sizes[0] = 0  # the background
    is_large = component_sizes >= _MIN_COMPONENT_FRACTION * component_sizes.max()
    mask = ndimage.binary_fill_holes(is_large[components].squeeze()).reshape(components.shape)
    mask = mask & (time_integral != 0) & np.isfinite(time_integral)
    log.add_diagnostics(AutomaticMaskUsed(int(mask.sum())))
    return mask


def _compute_otsu_threshold(image: Array) -> float:
    """Return the intensity that maximises the variance between the classes below and above it."""
    counts, edges = np.histogram(image, _OTSU_BIN_COUNT, (0, image.max()))
    count_below = np.cumsum(counts, dtype=float)
    sum_below = np.cumsum(counts * edges[1:])
    total_count = count_below[-1]
    count_product = np.maximum(count_below * (total_count - count_below), 1)
    between_variance = (sum_below[-1] * count_below - sum_below * total_count) ** 2 / count_product
    return float(edges[between_variance.argmax() + 1])
