"""Extraction of masked voxels from a scan's frames, with a low-resolution copy of each frame.

The copies show what the masked voxels cannot: the activity outside the mask, and head motion.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from petfit.numerics.arrays import Array

_CELL_SIZE_MM = 4.0  # about a scanner's resolution, so that edges remain while noise falls
_MAX_CELLS_PER_AXIS = 64  # bounds the memory, and the time to register the frames


@dataclass(frozen=True)
class DownsampledFrames:
    """Whole frames, averaged over blocks of voxels called cells. 2D images get a third axis."""

    images: Array  # shape (frame_count, x, y, z), in the scan's stored values
    mask_fraction: Array  # shape (x, y, z): the fraction of each cell that lies in the mask
    block_shape: Array  # the number of voxels in a cell, along each axis
    cell_size: Array | None  # in mm along each axis, if it is known
    voxel_mask: Array  # the mask at full resolution, with three axes

    def interpolate_at_voxels(self, cell_values: Array) -> Array:
        """Interpolate `cell_values`, of shape (x, y, z), linearly at each masked voxel."""
        from scipy.ndimage import map_coordinates  # slow to import

        coordinates = (np.argwhere(self.voxel_mask) + 0.5) / self.block_shape - 0.5
        return map_coordinates(cell_values, coordinates.T, order=1, mode="nearest")


class MaskedVolumeReader:
    """Extracts a mask's voxels from one frame at a time, and keeps a downsampled copy of each."""

    def __init__(self, mask: Array, voxel_size: Array | None, downsample: bool = True) -> None:
        """`voxel_size` is in mm along each axis. Without `downsample`, no copies are kept."""
        self._downsamples = downsample
        self._mask = np.atleast_3d(mask)
        self._voxel_size = voxel_size
        shape = np.array(self._mask.shape)
        self._flat_indices = np.ravel_multi_index(np.nonzero(self._mask), shape, order="F")
        preferred_shape = (
            1 if voxel_size is None else np.minimum(np.round(_CELL_SIZE_MM / voxel_size), shape)
        )
        min_shape = np.ceil(shape / _MAX_CELLS_PER_AXIS)
        self._block_shape = np.maximum(preferred_shape, min_shape).astype(int)
        self._images: list[Array] = []

    def read_volume(self, volume: Array) -> Array:
        """Return the masked voxels of one frame as float32, in the order of `volume[mask]`."""
        with np.errstate(over="ignore", invalid="ignore"):
            volume = np.asfortranarray(np.atleast_3d(volume), np.float32)
            if self._downsamples:
                image = self._average_blocks(volume)
                self._images.append(np.nan_to_num(image, posinf=0, neginf=0))
        return volume.ravel(order="F")[self._flat_indices]

    def read_volumes(self, volumes: Iterable[Array], frame_count: int) -> Array:
        """Return the masked voxels of every frame, with shape (voxel_count, frame_count)."""
        values = np.empty((frame_count, len(self._flat_indices)), np.float32)
        for frame_index, volume in enumerate(volumes):
            values[frame_index] = self.read_volume(volume)
        return values.T

    def get_downsampled_frames(self) -> DownsampledFrames:
        """Return the low-resolution copies of the frames that have been read so far."""
        return DownsampledFrames(
            images=np.array(self._images),
            mask_fraction=self._average_blocks(self._mask.astype(np.float32)),
            block_shape=self._block_shape,
            cell_size=None if self._voxel_size is None else self._block_shape * self._voxel_size,
            voxel_mask=self._mask,
        )

    def _average_blocks(self, volume: Array) -> Array:
        """Return each cell's mean. Voxels beyond the last complete cell are dropped."""
        for axis in (2, 1, 0):
            step = self._block_shape[axis]
            planes = np.moveaxis(volume, axis, 0)
            end = len(planes) // step * step
            total = reduce(np.add, (planes[offset:end:step] for offset in range(step)))
            volume = np.moveaxis(total / np.float32(step), 0, axis)
        return volume
