"""The voxels of a 2D or 3D image, and their maps as NIfTI files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import nibabel
import numpy as np
from isal import igzip

from petfit.domains.base import ArrayDomain, MaskedTacs
from petfit.domains.downsampling import MaskedVolumeReader
from petfit.domains.neighbours import GridNeighbours
from petfit.numerics.arrays import Array

_MAX_NIFTI1_AXIS_LENGTH = 2**15 - 1  # its header stores each length as an int16
_SPATIAL_UNIT_BITS = 0b111  # of the header's xyzt_units, whose other bits are the unit of time
# The fastest level, since noisy values compress only where the background repeats.
_GZIP_LEVEL = 1


@dataclass(frozen=True)
class VolumeDomain(ArrayDomain):
    """The voxels that a boolean `mask` selects on a regular grid with two or three axes."""

    has_neighbours = True

    voxel_size: Array | None = None  # in mm along each axis, if it is known
    image: Any = None  # the scan as nibabel opened it; None if it came as an array

    @property
    def affine(self) -> Array:
        """The scan's 4 x 4 matrix from voxel indices to world coordinates in mm."""
        return self.image.affine

    @property
    @override
    def has_maps(self) -> bool:
        return self.image is not None

    @override
    def extract_tacs(self, activity: Array) -> MaskedTacs:
        reader = MaskedVolumeReader(self.mask, self.voxel_size)
        values = reader.read_volumes(np.moveaxis(activity, -1, 0), activity.shape[-1])
        return MaskedTacs(values, reader.get_downsampled_frames())

    @override
    def make_neighbours(self, row_mask: Array, radius: int) -> GridNeighbours:
        return GridNeighbours(np.argwhere(self.mask)[row_mask].astype(np.int32), radius)

    @override
    def write_map(self, path: Path, values: Array) -> None:
        if self.image is None:
            raise TypeError("a VolumeDomain without an image has no map files")
        write_volume(path, self.unmask(values), self.image)


def make_domain(mask: Array, voxel_size: Array | None = None, image: Any = None) -> ArrayDomain:
    """Return a VolumeDomain for a boolean `mask` with two or three axes, or else an ArrayDomain.

    `voxel_size` is in mm along each axis, and `image` is the scan as nibabel opened it.
    """
    return VolumeDomain(mask, voxel_size, image) if mask.ndim in (2, 3) else ArrayDomain(mask)


def write_volume(path: Path, volume: Array, template: Any) -> None:
    """Save a 3D or 4D `volume` as a gzipped NIfTI image, whatever `path` ends in.

    It gets the geometry of the nibabel image `template`, but a new header, since that of
    `template` would also impose its data type.
    """
    fits_nifti1 = max(volume.shape) <= _MAX_NIFTI1_AXIS_LENGTH
    image = (nibabel.Nifti1Image if fits_nifti1 else nibabel.Nifti2Image)(volume, None)
    image.header.set_zooms((*template.header.get_zooms()[:3], 1.0)[: volume.ndim])
    if not isinstance(template, nibabel.Nifti1Pair):
        template = nibabel.Nifti1Pair(np.zeros((1, 1, 1)), template.affine)
        template.header.set_xyzt_units("mm")
    image.set_sform(*template.get_sform(coded=True))
    image.set_qform(*template.get_qform(coded=True))
    image.header["xyzt_units"] = template.header["xyzt_units"] & _SPATIAL_UNIT_BITS
    with path.open("wb") as file, igzip.IGzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as stream:
        image.to_stream(stream)


def read_volume(path: Path) -> Array:
    """Return all the voxel values of a map that petfit wrote."""
    image: Any = nibabel.load(path)
    return np.asarray(image.dataobj)
