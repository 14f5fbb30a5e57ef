"""Open an image in any format that nibabel reads, with three spatial axes followed by time."""

import math
import warnings
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import ecat
from nibabel.imageclasses import all_image_classes
from nibabel.minc1 import Minc1Image, MincError
from nibabel.spatialimages import SpatialImage

from petfit.errors import InputError
from petfit.io.files import get_stem
from petfit.numerics.arrays import Array

# A nibabel SpatialImage. Its headers and data proxies differ by format, and have no common type.
type Image = Any

_NIBABEL_EXTENSIONS = {
    extension for image_class in all_image_classes for extension in image_class.valid_exts
}
# .v is ECAT 7, which nibabel loads only on request. .gii is a surface.
_SUPPORTED_EXTENSIONS = (_NIBABEL_EXTENSIONS | {".v"}) - {".gii"}
# These are recognised as images only so that they are not parsed as tables.
_UNSUPPORTED_EXTENSIONS = {
    *(".nrrd", ".nhdr", ".dcm", ".ima", ".mha", ".mhd", ".hv", ".h33", ".gii", ".vtk")
}
_ECAT7_SIGNATURE = b"MATRIX7"
# Interfile and microPET .hdr files begin with text, where Analyze has the number 348.
_TEXT_HEADER_SIGNATURES = (b"!", b"#", b";")


class LazyVolumes:
    """A data proxy for formats in which nibabel must scale or reorient each volume separately.

    `shape` has time last, even if `original` has it first.
    """

    def __init__(self, original: Image, is_time_first: bool = False) -> None:
        """Wrap the nibabel image `original`, without reading its voxels.

        `is_time_first` says that time is the first axis of `original`, and not the last.
        """
        self.original = original
        self.is_time_first = is_time_first
        shape = tuple(map(int, original.shape))
        self.shape = (*shape[1:], shape[0]) if is_time_first else shape
        self.ndim = len(shape)

    def read_volume(self, frame_index: int) -> Array:
        """Read one frame as a 3D array."""
        with _ignore_user_warnings():
            if self.is_time_first:
                values = self.original.dataobj[(frame_index,)]
            elif self.ndim > 3:
                values = self.original.dataobj[..., frame_index]
            else:
                values = self.original.dataobj[(...,)]
        return np.asarray(values).reshape(self.shape[:3])


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the extension of an image format, supported or not."""
    return _get_extension(path) in _SUPPORTED_EXTENSIONS | _UNSUPPORTED_EXTENSIONS


def load_image(path: Path) -> Image:
    """Open the image at `path` without reading its voxels.

    NIfTI, Analyze and MGH store contiguous volumes, and keep nibabel's array proxy. For any other
    format, the image's `dataobj` is a `LazyVolumes`.
    """
    with _ignore_user_warnings():
        image = _load_with_nibabel(path)
        is_contiguous = isinstance(image, nibabel.AnalyzeImage | nibabel.MGHImage)
        return image if is_contiguous else _wrap_in_lazy_volumes(image)


def has_known_orientation(image: Image) -> bool:
    """Return whether the header codes an affine. Otherwise left and right are only a convention."""
    if isinstance(image, nibabel.Nifti1Pair):
        return bool(image.header["sform_code"] or image.header["qform_code"])
    return get_unoriented_format_name(image) is None


def get_unoriented_format_name(image: Image) -> str | None:
    """Return the name of the image's format if that cannot store an orientation, or else None."""
    if isinstance(getattr(image.dataobj, "original", None), ecat.EcatImage):
        return "ECAT"
    if isinstance(image, nibabel.AnalyzeImage) and not isinstance(image, nibabel.Nifti1Pair):
        return "Analyze"
    return None


def _ignore_user_warnings() -> warnings.catch_warnings:
    """Suppress nibabel's warning of ECAT frames stored out of order, which it reads in order."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _wrap_in_lazy_volumes(image: Image) -> Image:
    """Return an image with the affine of `image`, whose `dataobj` is a `LazyVolumes` over it.

    Raises:
        InputError: `image` is not a 3D or 4D spatial image.
    """
    if not isinstance(image, SpatialImage) or len(image.shape) not in (3, 4):
        raise _make_unsupported_format_error("it holds no volume or series of volumes")
    proxy: Any = LazyVolumes(image, isinstance(image, Minc1Image) and _is_minc_time_first(image))
    header = SpatialImage.header_class(np.float32, proxy.shape)
    return SpatialImage(proxy, image.affine, header, file_map=image.file_map)


def _get_extension(path: Path) -> str:
    """Return the format's extension in lower case, such as ".nii" for scan.nii.gz."""
    extensions = path.name.removeprefix(f"{get_stem(path)}.")
    return "." + extensions.partition(".")[0].lower()


def _load_with_nibabel(path: Path) -> Image:
    """Open `path` with nibabel, and raise InputError if its format is unsupported."""
    extension = _get_extension(path)
    with path.open("rb") as stream:
        signature = stream.read(len(_ECAT7_SIGNATURE))
    is_text_header = extension == ".hdr" and signature.startswith(_TEXT_HEADER_SIGNATURES)
    if extension not in _SUPPORTED_EXTENSIONS or is_text_header:
        raise _make_unsupported_format_error()
    if extension == ".v":
        if signature != _ECAT7_SIGNATURE:
            raise _make_unsupported_format_error("it is not an uncompressed ECAT 7 file")
        return _load_ecat(path)
    try:
        return nibabel.load(path)
    except ModuleNotFoundError as error:
        raise InputError(
            f"needs the package {error.name} to be read. Install it, or convert the image to NIfTI."
        ) from None
    except (MincError, ValueError) as error:
        if isinstance(error, MincError) or "not supported" in str(error):
            raise _make_unsupported_format_error(f"nibabel says: {error}") from None
        raise


def _load_ecat(path: Path) -> Image:
    """Open an ECAT 7 file, and verify that it is complete and that its frames share one grid."""
    try:
        image: Image = ecat.load(path)
        frame_indices = range(image.shape[3])
        affines = [image.get_frame_affine(index) for index in frame_indices]
        voxel_count = math.prod(image.shape[:3])
        frame_sizes = [
            voxel_count * np.dtype(image.get_data_dtype(index)).itemsize for index in frame_indices
        ]
    except (TypeError, IndexError, KeyError) as error:
        raise EOFError("its list of frames is truncated or corrupt") from error
    # Column 1 of the matrix list is the number of the block that precedes each frame's data.
    frame_offsets = ecat.BLOCK_SIZE * image.get_mlist()[: len(frame_sizes), 1].astype(int)
    declared_size = max(frame_offsets + frame_sizes)
    file_size = path.stat().st_size
    if declared_size > file_size:
        raise EOFError(f"its header declares {declared_size:,} bytes, but it holds {file_size:,}")
    if not np.allclose(affines, affines[0]):
        raise InputError("has frames on different grids. Resample them to one, as NIfTI.")
    return image


def _is_minc_time_first(image: Image) -> bool:
    """Return whether the first of a MINC image's named axes is time, as is usual."""
    # nibabel has no public accessor for the names.
    axis_names = [str(name) for name in image.dataobj.minc_file._dim_names]
    non_spatial_axes = [axis for axis, name in enumerate(axis_names) if not name.endswith("space")]
    if non_spatial_axes not in ([], [0], [3]):
        raise _make_unsupported_format_error(f"its axes are {', '.join(axis_names)}")
    return non_spatial_axes == [0]


def _make_unsupported_format_error(reason: str = "") -> InputError:
    detail = f" ({reason})" if reason else ""
    return InputError(
        f"is in an unsupported format{detail}. petfit reads NIfTI, Analyze, MGH, ECAT 7, MINC, "
        "AFNI and PAR/REC. Convert it to NIfTI: DICOM with dcm2niix, and most others with "
        "3D Slicer."
    )
