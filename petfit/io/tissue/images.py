"""Read dynamic scans one frame at a time, and align masks and label images with their grid."""

import math
import struct
import zlib
from collections.abc import Iterator
from compression.zstd import ZstdError
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nibabel import orientations
from nibabel.filebasedimages import ImageFileError
from nibabel.freesurfer.mghformat import MGHError
from nibabel.openers import ImageOpener
from nibabel.parrec import PARRECError
from nibabel.spatialimages import HeaderDataError, ImageDataError
from nibabel.volumeutils import apply_read_scaling
from nibabel.wrapstruct import WrapStructError

from petfit.data.frames import Frames
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.domains.downsampling import MaskedVolumeReader
from petfit.errors import InputError
from petfit.io.files import InputFileRegistry, prefix_read_errors
from petfit.io.tissue import formats
from petfit.io.tissue.formats import Image as Image
from petfit.io.tissue.formats import has_known_orientation as has_known_orientation
from petfit.io.tissue.formats import is_image_file as is_image_file
from petfit.io.tissue.timing import MAX_FRAME_ROWS
from petfit.numerics.arrays import Array
from petfit.preprocessing.masks import integrate_volumes

# These limits are far above a typical scan's size. They reject a corrupt header before memory is
# allocated for it: as float32, 2 GB for a volume and 80 GB for the masked TACs.
MAX_GRID_VOXELS = 500_000_000
MAX_MASKED_VALUES = 20_000_000_000
MAX_IMAGE_BYTES = 2**41
# Two grids are equal if no corresponding voxels are further apart than this. It allows for the
# rounding of affines in headers.
_GRID_TOLERANCE_VOXELS = 0.05
# Deflate cannot compress by more than 1,032 to 1, so a gzip trailer that implies more is invalid.
_MAX_COMPRESSION_RATIO = 1100
# In nibabel's notation, each axis keeps its position and its direction.
_IDENTITY_ORIENTATION = [[0, 1], [1, 1], [2, 1]]
# What nibabel's readers and the decompressors raise for a truncated or corrupt file.
_CORRUPT_FILE_ERRORS = (
    *(ImageFileError, HeaderDataError, ImageDataError, WrapStructError, MGHError, PARRECError),
    *(EOFError, zlib.error, ZstdError, struct.error, ValueError, TypeError, LookupError),
)


class UnknownOrientation(Diagnostic, frozen=True):
    """The scan's file format does not store its orientation."""

    code = WarningCode.SIDES_UNKNOWN
    format_name: str

    def describe(self) -> str:
        """Return the format, and the advice to check left and right."""
        return f"{self.format_name} files do not say which side is left. Check the maps' sides."


class LabelVolume(NamedTuple):
    """A mask or a label image on the scan's grid."""

    values: Array
    is_resampled: bool


class _ReorientedVolume(NamedTuple):
    """A 3D image, and its values and affine with the axes reordered and flipped as the scan's."""

    image: Image
    values: Array
    affine: Array


def open_scan(path: Path, file_registry: InputFileRegistry, log: ProcessingLog) -> Image:
    """Open a 4D scan and validate its header, without loading its voxels."""
    with _prefix_image_errors(path):
        scan = _open_image(path, file_registry)
        if len(scan.shape) != 4:
            raise InputError(
                f"has shape {_get_shape(scan)}, but a dynamic scan is 4D, with time last."
            )
    if format_name := formats.get_unoriented_format_name(scan):
        log.add_diagnostics(UnknownOrientation(format_name=format_name))
    return scan


def validate_masked_size(voxel_count: int, frame_count: int) -> None:
    """Raise InputError if the TACs of `voxel_count` voxels would exceed the size limit."""
    if voxel_count * frame_count > MAX_MASKED_VALUES:
        raise InputError(
            f"has {voxel_count:,} voxels in its mask and {frame_count} frames; the limit is "
            f"{MAX_MASKED_VALUES:,} values. Fit it in parts, with smaller masks."
        )


def read_masked_tacs(path: Path, scan: Image, reader: MaskedVolumeReader) -> Array:
    """Read the TACs in the mask of `reader` from `scan`, which was opened from `path`.

    The result is float32, of shape (voxel_count, frame_count), in the order of `volume[mask]`.
    """
    with _prefix_image_errors(path):
        return reader.read_volumes(_iterate_volumes(scan), scan.shape[3])


def read_time_integral(path: Path, scan: Image, frames: Frames) -> Array:
    """Return the 3D integral over `frames` of `scan`, which was opened from `path`."""
    with _prefix_image_errors(path):
        return integrate_volumes(_iterate_volumes(scan), scan.shape[:3], frames)


def read_volume_on_grid(
    path: Path, role: str, scan: Image, file_registry: InputFileRegistry, log: ProcessingLog
) -> Array:
    """Read a 3D image with its axes in the order of `scan`. `role` names it, such as "mask".

    Raises:
        InputError: Its grid differs from the scan's by more than axis order and direction.
    """
    with _prefix_image_errors(path):
        volume = _read_reoriented_volume(path, role, scan, file_registry, log)
        if not _is_on_scan_grid(volume, scan):
            raise InputError(
                f"is on another grid than the scan. The {role} has {_describe_grid(volume.image)}; "
                f"the scan has {_describe_grid(scan)}. Resample the {role} to the scan with "
                "nearest neighbours."
            )
        return volume.values


def read_resampled_labels(
    path: Path, role: str, scan: Image, file_registry: InputFileRegistry, log: ProcessingLog
) -> LabelVolume:
    """Read a 3D image, and resample it to the grid of `scan` by nearest neighbours if necessary.

    `role` names the image in messages, such as "label image".

    Raises:
        InputError: The grids differ and an orientation is unknown, or no label is in the scan.
    """
    with _prefix_image_errors(path):
        volume = _read_reoriented_volume(path, role, scan, file_registry, log)
        if _is_on_scan_grid(volume, scan):
            return LabelVolume(volume.values, is_resampled=False)
        if not (has_known_orientation(volume.image) and has_known_orientation(scan)):
            raise InputError(
                "is on another grid than the scan, and one of the two does not say where it "
                f"lies. Resample the {role} to the scan with nearest neighbours."
            )
        from scipy.ndimage import affine_transform  # slow to import

        values = np.nan_to_num(volume.values)
        scan_to_source = np.linalg.solve(volume.affine, scan.affine)
        resampled = affine_transform(
            values, scan_to_source, output_shape=scan.shape[:3], order=0, mode="grid-constant"
        )
        if values.any() and not resampled.any():
            raise InputError("lies outside the scan. Bring the two into one space.")
        log.add_step(f"The {role} is resampled to the scan's grid, by nearest neighbours.")
        return LabelVolume(resampled, is_resampled=True)


@contextmanager
def _prefix_image_errors(path: Path) -> Iterator[None]:
    """Act as `prefix_read_errors`, and also convert the errors of a corrupt image to InputError."""
    with prefix_read_errors(path):
        try:
            yield
        except InputError:  # a ValueError, which the next clause would catch
            raise
        except _CORRUPT_FILE_ERRORS as error:
            raise InputError(
                f"is not a complete image file ({error}). Copy or convert it again."
            ) from None


def _open_image(path: Path, file_registry: InputFileRegistry) -> Image:
    """Open an image, validate its header and size, and register each of its files."""
    image = formats.load_image(path)
    if np.dtype(image.get_data_dtype()).kind not in "iuf":
        raise InputError(f"holds {image.get_data_dtype()} values, which are not real numbers.")
    shape = _get_shape(image)
    if min(shape, default=0) < 1 or math.prod(shape[:3]) > MAX_GRID_VOXELS:
        raise InputError(f"has shape {shape}; a grid has 1 to {MAX_GRID_VOXELS:,} voxels.")
    if not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine) < 4:
        raise InputError("has a corrupt affine, so its position is unknown. Convert it again.")
    if math.prod(image.shape[3:]) > MAX_FRAME_ROWS:
        raise InputError(f"has shape {shape}; the limit is {MAX_FRAME_ROWS:,} volumes.")
    if not isinstance(image.dataobj, formats.LazyVolumes):
        _validate_file_size(image)
    for file_holder in image.file_map.values():
        file_path = Path(str(file_holder.filename))
        if file_path.exists():
            file_registry.register_file(file_path)
    return image


def _get_shape(image: Image) -> tuple[int, ...]:
    """Return the shape as Python integers. The product of MGH's 32-bit ones can overflow."""
    return tuple(map(int, image.shape))


def _validate_file_size(image: Image) -> None:
    """Reject a header that declares more data than the file holds, before memory is allocated."""
    proxy = image.dataobj
    declared_size = proxy.offset + math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize
    if declared_size > MAX_IMAGE_BYTES:
        raise InputError(f"declares {declared_size:,} bytes; the limit is {MAX_IMAGE_BYTES:,}.")
    path = Path(proxy.file_like)
    if path.suffix.lower() in ImageOpener.compress_ext_map:
        actual_size = _measure_decompressed_size(path, declared_size)
    else:
        actual_size = path.stat().st_size
    if actual_size < declared_size:
        raise EOFError(f"its header declares {declared_size:,} bytes, but it holds {actual_size:,}")


def _measure_decompressed_size(path: Path, declared_size: int) -> int:
    """Return a compressed file's decompressed size in bytes, counting only to `declared_size`."""
    compressed_size = path.stat().st_size
    # A gzip file ends with its size modulo 4 GiB. If that does not match, the data are counted.
    with path.open("rb") as stream:
        stream.seek(max(compressed_size - 4, 0))
        trailer_size = int.from_bytes(stream.read(), "little")
    is_plausible = declared_size < _MAX_COMPRESSION_RATIO * compressed_size
    if trailer_size == declared_size % 2**32 and is_plausible:
        return declared_size
    size = 0
    with ImageOpener(str(path)) as stream:
        while size < declared_size and (block := stream.read(2**22)):
            size += len(block)
    return size


def _read_reoriented_volume(
    path: Path, role: str, scan: Image, file_registry: InputFileRegistry, log: ProcessingLog
) -> _ReorientedVolume:
    """Read the 3D image at `path`, with its axes permuted and flipped to match those of `scan`.

    `role` names the image in messages. It raises InputError if the image has several volumes.
    """
    image = _open_image(path, file_registry)
    if math.prod(image.shape[3:]) > 1:
        raise InputError(f"has shape {_get_shape(image)}, but a {role} is one 3D volume.")
    (values,) = _iterate_volumes(image)
    transform = orientations.ornt_transform(
        orientations.io_orientation(image.affine), orientations.io_orientation(scan.affine)
    )
    if not np.array_equal(transform, _IDENTITY_ORIENTATION):
        log.add_step(f"The {role}'s axes are reordered or flipped to match the scan's.")
    affine = image.affine @ orientations.inv_ornt_aff(transform, values.shape)
    return _ReorientedVolume(image, orientations.apply_orientation(values, transform), affine)


def _is_on_scan_grid(volume: _ReorientedVolume, scan: Image) -> bool:
    """Return whether `volume` has the scan's shape and, within tolerance, its voxel positions."""
    shape = volume.values.shape
    volume_to_scan = np.linalg.solve(scan.affine, volume.affine)
    # An upper bound on any voxel's displacement along each axis, in voxels.
    max_displacements = np.abs(volume_to_scan - np.eye(4)) @ [*shape, 1]
    return shape == scan.shape[:3] and bool(max_displacements.max() <= _GRID_TOLERANCE_VOXELS)


def _describe_grid(image: Image) -> str:
    """Return the image's 3D shape and rounded affine as text for an error message."""
    # Adding zero turns -0.0 into 0.0.
    affine = image.affine[:3].astype(float).round(2) + 0.0
    return f"shape {_get_shape(image)[:3]} and affine {affine.tolist()}"


def _iterate_volumes(image: Image) -> Iterator[Array]:
    """Yield each 3D volume from one stream, so that memory holds one frame and not the scan."""
    proxy = image.dataobj
    volume_count = math.prod(image.shape[3:])
    if isinstance(proxy, formats.LazyVolumes):
        yield from map(proxy.read_volume, range(volume_count))
        return
    shape = (*_get_shape(image), 1, 1)[:3]  # a 1D or 2D image gains axes of length 1
    volume_size = math.prod(shape) * proxy.dtype.itemsize
    with ImageOpener(proxy.file_like) as stream:
        stream.seek(proxy.offset)
        for index in range(volume_count):
            buffer = stream.read(volume_size)
            if len(buffer) < volume_size:
                raise EOFError(f"it ends within volume {index + 1} of {volume_count}")
            unscaled = np.frombuffer(buffer, proxy.dtype).reshape(shape, order="F")
            yield apply_read_scaling(unscaled, proxy.slope, proxy.inter)
        # gzip verifies its checksum only at the end of the stream.
        while stream.read(2**20):
            pass
