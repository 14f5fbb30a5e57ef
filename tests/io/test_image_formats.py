"""Each format that nibabel reads gives the same voxels, and maps on the same grid."""

import json

import nibabel
import numpy as np
import pytest
from nibabel import ecat
from scipy.io import netcdf_file

from petfit import InputError
from petfit.domains.volume import write_volume
from petfit.io.dataset import read_dataset
from petfit.io.settings import make_request
from petfit.io.tissue.formats import has_known_orientation
from tests.studies import BLOOD_TIME, FRAME_DURATION, FRAME_START, PLASMA, format_table

STORED_VALUES = np.random.default_rng(0).integers(1, 999, (3, 4, 5, len(FRAME_START)), dtype="i2")
FRAME_SCALES = 2.0 ** (np.arange(len(FRAME_START)) % 5)
SCAN = (STORED_VALUES * FRAME_SCALES).astype("f4")
MASK = (STORED_VALUES[..., 0] % 3).astype("f4")
# Centred, as ECAT's grid is.
AFFINE = nibabel.affines.from_matvec(np.diag([2.0, 3, 4]), [-2, -4.5, -8])
ECAT_BLOCK_SIZE = 512  # bytes


def write_with_nibabel(path, values):
    image_class = nibabel.MGHImage if ".mg" in path.name else nibabel.Nifti1Image
    image_class(values, AFFINE).to_filename(path)


def write_minc(path, values):
    axis_names = ["xspace", "yspace", "zspace"]
    if values.ndim == 4:
        axis_names.insert(0, "time")
        values = np.moveaxis(values, 3, 0)
    with netcdf_file(path, "w") as file:
        for name, size in zip(axis_names, values.shape, strict=True):
            file.createDimension(name, size)
            affine_row = AFFINE["xyzt".index(name[0])]
            axis = file.createVariable(name, "i", ())
            axis.spacing = "regular__"
            axis.step = affine_row[:3].sum() or 1
            axis.start = affine_row[3]
        file.createVariable("image", "f", axis_names)[:] = values
        for name in ("image-min", "image-max"):
            file.createVariable(name, "d", ())


def write_ecat(path, values):
    """Write a head-first supine scan, which flips every axis, with the last frame stored first."""
    values = values.reshape(*MASK.shape, -1)
    frame_count = values.shape[3]
    main_header = np.zeros((), ecat.hdr_dtype.newbyteorder(">"))
    main_header["magic_number"] = b"MATRIX72v"
    main_header["sw_version"] = 74
    main_header["file_type"] = 7
    main_header["num_frames"] = frame_count
    main_header["patient_orientation"] = 3
    main_header["ecat_calibration_factor"] = 0.5
    matrix_list = np.zeros((32, 4), ">i4")
    matrix_list[0] = 31 - frame_count, 2, 0, frame_count
    frame_blocks = []
    for index, frame in enumerate(np.roll(np.arange(frame_count), 1)):
        matrix_list[index + 1] = 0x01010001 + frame, 3 + 2 * index, 4 + 2 * index, 1
        subheader = np.zeros((), ecat.subhdr_dtype.newbyteorder(">"))
        subheader["data_type"] = 6
        subheader["scale_factor"] = 2 * FRAME_SCALES[frame]
        for axis, size, pixel_size_cm in zip("xyz", MASK.shape, (0.2, 0.3, 0.4), strict=True):
            subheader[f"{axis}_dimension"] = size
            subheader[f"{axis}_pixel_size"] = pixel_size_cm
        stored_values = (values[::-1, ::-1, ::-1, frame] / FRAME_SCALES[frame]).astype(">i2")
        frame_blocks += [subheader.tobytes(), stored_values.tobytes("F")]
    blocks = [main_header.tobytes(), matrix_list.tobytes(), *frame_blocks]
    path.write_bytes(b"".join(block.ljust(ECAT_BLOCK_SIZE, b"\0") for block in blocks))


WRITERS = {
    "nii.zst": write_with_nibabel,
    "nii.bz2": write_with_nibabel,
    "mgz": write_with_nibabel,
    "mgh": write_with_nibabel,
    "mnc": write_minc,
    "v": write_ecat,
}


def read_scan(scan_path, **files):
    """Write a sidecar and a blood table beside `scan_path`, and return its Dataset."""
    sidecar = {"FrameTimesStart": FRAME_START.tolist(), "FrameDuration": FRAME_DURATION.tolist()}
    scan_path.with_name("scan.json").write_text(json.dumps(sidecar))
    blood_path = scan_path.with_name("blood.csv")
    blood_path.write_text(format_table({"time": BLOOD_TIME, "plasma": PLASMA}))
    return read_dataset(scan_path, make_request(blood=(blood_path,), **files))


@pytest.mark.parametrize("extension", WRITERS)
def test_image_formats_give_same_scan_mask_labels_and_grid(tmp_path, extension):
    scan_path = tmp_path / f"scan.{extension}"
    mask_path = tmp_path / f"mask.{extension}"
    names_path = tmp_path / "gtm.ctab"
    WRITERS[extension](scan_path, SCAN)
    WRITERS[extension](mask_path, MASK)
    names_path.write_text("#ctTType 1 cortex 1 2 3 0\n1 Pons 9 9 9 0 3\n2 CSF 1 1 1 0 4")

    dataset = read_scan(scan_path, mask=mask_path, labels=mask_path, label_names=names_path)
    tacs = dataset.load_tacs()
    np.testing.assert_array_equal(tacs.values, SCAN[MASK > 0])
    np.testing.assert_array_equal(tacs.labels, MASK[MASK > 0])
    assert tacs.label_names == {1: "Pons", 2: "CSF"}
    assert has_known_orientation(dataset.domain.image) == (extension != "v")

    write_volume(tmp_path / "map.nii.gz", MASK, dataset.domain.image)
    saved_map = nibabel.load(tmp_path / "map.nii.gz")
    np.testing.assert_allclose(saved_map.affine, AFFINE, atol=1e-5)
    np.testing.assert_allclose(saved_map.header.get_zooms(), [2, 3, 4], atol=1e-5)


@pytest.mark.parametrize("size_fraction", [0.03, 0.6])
@pytest.mark.parametrize("extension", WRITERS)
def test_truncated_image_is_rejected(tmp_path, extension, size_fraction):
    scan_path = tmp_path / f"scan.{extension}"
    WRITERS[extension](scan_path, SCAN)
    data = scan_path.read_bytes()
    scan_path.write_bytes(data[: int(size_fraction * len(data))])
    with pytest.raises(InputError, match="not a complete image"):
        read_scan(scan_path).load_tacs()


@pytest.mark.parametrize(
    "name, signature",
    [
        ("scan.nrrd", b"NRRD0004\n"),
        ("scan.dcm", bytes(128) + b"DICM"),
        ("IM0001", bytes(128) + b"DICM"),
        ("scan.hdr", b"!INTERFILE :=\n"),
        ("scan.v", b"ECAT 6"),
    ],
)
def test_unsupported_format_is_rejected(tmp_path, name, signature):
    (tmp_path / name).write_bytes(signature + bytes(range(256)))
    with pytest.raises(InputError, match="unsupported"):
        read_scan(tmp_path / name)
