"""Extract the mean TAC of a region that serves as an input: a reference tissue or a blood pool."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from petfit.data.frames import Frames
from petfit.data.region_tac import RegionTac
from petfit.diagnostics import ProcessingLog
from petfit.errors import InputError, prefix_errors
from petfit.numerics.arrays import Array
from petfit.preprocessing.atlas import Atlas
from petfit.preprocessing.blood.pool import RIM_WIDTH_MM, check_spill_over
from petfit.preprocessing.masks import binarise_mask

# Fewer voxels have strongly correlated noise, and hold much of their neighbours' activity.
_MIN_VOXEL_COUNT = 10
# The mask of one region may give its left and right parts different labels.
_MAX_LABEL_COUNT = 2


@dataclass(frozen=True)
class RegionExtractor:
    """Averages a scan over regions of its grid, which may lie outside the mask that is fitted."""

    # Maps a boolean mask to the TACs of its voxels, with shape (voxel_count, frame_count).
    read_tacs: Callable[[Array], Array]
    frames: Frames
    voxel_size: Array | None  # in mm along each axis, if it is known

    def extract_masked_region(
        self, name: str, mask_values: Array, threshold: float | None
    ) -> RegionTac:
        """Return the mean TAC of the voxels that a mask image selects.

        Args:
            name: The region's name in messages.
            mask_values: The mask image, on the scan's grid.
            threshold: Voxels above it are selected, unless the mask is already binary.
        """
        mask = _binarise_region_mask(name, mask_values, threshold)
        return average_region_voxels(name, self.read_tacs(mask), self.frames)

    def extract_labelled_reference(
        self, queries: tuple[str, ...], atlas: Atlas | None
    ) -> RegionTac:
        """Return the mean TAC of the regions of `atlas` that `queries` name or number."""
        if atlas is None:
            raise InputError(
                f"the reference {queries[0]!r} is no file, and regions need --labels. Give that, "
                "or a mask or a table as the reference."
            )
        labels = atlas.find_labels(queries)
        region_names = tuple(map(atlas.get_name, labels))
        tacs = self.read_tacs(np.isin(atlas.labels, labels))
        name = f"the reference {', '.join(region_names)}"
        return replace(average_region_voxels(name, tacs, self.frames), region_names=region_names)

    def extract_blood_pool(
        self, name: str, mask_values: Array, threshold: float | None, log: ProcessingLog
    ) -> RegionTac:
        """Return the mean TAC of a blood pool, and log a warning if the vessel is too narrow.

        The other arguments are those of `extract_masked_region`. The vessel's width is checked only
        if the voxel size is known.
        """
        if self.voxel_size is None:
            return self.extract_masked_region(name, mask_values, threshold)
        from scipy.ndimage import distance_transform_edt  # slow to import

        mask = _binarise_region_mask(name, mask_values, threshold)
        min_voxel_size = self.voxel_size.min()
        box = _find_bounding_box(mask, np.ceil(RIM_WIDTH_MM / self.voxel_size).astype(int) + 1)
        distance_to_pool = distance_transform_edt(~mask[box], self.voxel_size)
        pool_and_rim = np.zeros_like(mask)
        pool_and_rim[box] = distance_to_pool <= max(RIM_WIDTH_MM, min_voxel_size)

        tacs = self.read_tacs(pool_and_rim)
        is_pool = mask[pool_and_rim]
        pool = average_region_voxels(name, tacs[is_pool], self.frames)
        rim_tac = np.nan_to_num(tacs[~is_pool]).sum(axis=0) / max(np.sum(~is_pool), 1)
        width_mm = 2 * distance_transform_edt(mask[box], self.voxel_size).max() - min_voxel_size
        log.add_diagnostics(*check_spill_over(pool, rim_tac, width_mm))
        return pool


def average_region_voxels(name: str, tacs: Array, frames: Frames) -> RegionTac:
    """Return the mean of those `tacs`, of shape (voxel_count, frame_count), that hold data.

    A voxel holds data if its fitted frames are finite and not all zero. A frame that no voxel has
    disqualifies none of them, and is left to the check for corrupt frames.

    Raises:
        InputError: Too few voxels hold data.
    """
    if not len(tacs):
        raise InputError(f"{name} is empty. Give one that marks some voxels.")
    fitted_values = tacs[:, frames.fit_mask]
    is_finite = np.isfinite(fitted_values)
    is_complete = np.all(is_finite | ~is_finite.any(axis=0), axis=1)
    has_data = is_complete & np.where(is_finite, fitted_values, 0).any(axis=1)
    voxel_count = int(has_data.sum())
    if voxel_count == 0:
        raise InputError(
            f"{name} lies outside the scan: its voxels hold no data. Check that it is in the "
            "scan's space."
        )
    if voxel_count < _MIN_VOXEL_COUNT:
        raise InputError(
            f"{name} has only {voxel_count} voxel(s) with data, whose noise would pass into every "
            f"result. Give one with at least {_MIN_VOXEL_COUNT}, or give its curve."
        )
    with np.errstate(invalid="ignore"):
        return RegionTac(name, tacs[has_data].mean(axis=0, dtype=float), voxel_count)


def _binarise_region_mask(name: str, values: Array, threshold: float | None) -> Array:
    """Return the boolean mask of one region, or raise InputError if `values` look like an atlas.

    `threshold` is ignored if the mask is binary, since the option may be meant for another mask.
    """
    levels = np.unique(values[np.nan_to_num(values) != 0])
    is_binary = np.all(levels == 1)
    with prefix_errors(name):
        mask = binarise_mask(values, None if is_binary else threshold)
    if threshold is None and len(np.unique(levels.round())) > _MAX_LABEL_COUNT:
        raise InputError(
            f"{name} has {len(levels)} different labels, as an atlas does. Give a mask of one "
            "region, or give an atlas with --labels and name its region with --reference."
        )
    return mask


def _find_bounding_box(mask: Array, margin: Array) -> tuple[slice, ...]:
    """Return the slices that enclose `mask`, with `margin` more voxels along each axis."""
    coordinates = np.argwhere(mask)
    starts = np.maximum(coordinates.min(axis=0) - margin, 0)
    stops = coordinates.max(axis=0) + margin + 1
    return tuple(map(slice, starts, stops, strict=True))
