"""For any file content, reading gives a result or an InputError, and no other exception."""

import gzip
import json
from contextlib import suppress

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petfit import InputError
from petfit.inference.scan_analysis import analyse_dataset
from petfit.io.dataset import read_image_dataset, read_table_dataset
from petfit.io.settings import make_request
from tests.studies import (
    BLOOD_TIME,
    FRAME_DURATION,
    FRAME_END,
    FRAME_START,
    PLASMA,
    WHOLE_BLOOD,
    format_table,
    solve_ode,
)

TAC = solve_ode(0.3, 0.1, vb=0.05)[0]
SIDECAR = {
    "Units": "kBq/mL",
    "FrameTimesStart": FRAME_START.tolist(),
    "FrameDuration": FRAME_DURATION.tolist(),
}
SIDECAR_KEYS = [
    *SIDECAR,
    "ImageDecayCorrected",
    "ImageDecayCorrectionTime",
    "TracerRadionuclide",
    "TracerName",
]
TEXT_FILES = {
    "curves.csv": format_table(
        {"frame_start": FRAME_START, "frame_end": FRAME_END, "weight": FRAME_DURATION, "a": TAC}
    ),
    "blood.csv": format_table(
        {
            "time": BLOOD_TIME,
            "plasma": PLASMA,
            "blood": WHOLE_BLOOD,
            "parent_fraction": np.exp(-BLOOD_TIME / 3000),
        }
    ),
    "scan.json": json.dumps(SIDECAR),
    "scan.sif": "1/2/2020 10:00:00 30 2 1 a C-11\n"
    + format_table({"": FRAME_START, " ": FRAME_END}, " ").lstrip(),
    "settings.toml": 'errors = "t"\ndelay = 0\norder_prior = [1, 2, 3]\n[mcmc]\nburn_in = 99\n',
}
SCAN_BYTES = nibabel.Nifti1Image(np.tile(TAC, (2, 2, 2, 1)).astype("f4"), np.eye(4)).to_bytes()
# The files that the analysis of the TAC table depends on.
TABLE_INPUT_NAMES = {"curves.csv", "blood.csv", "settings.toml"}
NIFTI_HEADER_SIZE = 352  # bytes, including the extension flag

EXTREME_NUMBERS = ["0", "-1", "9", "1e308", "1e-320", "nan", "inf"]
SPECIAL_TOKENS = ["", "n/a", "%", ",", ";", '"', "\n", "[min]"]
# An edit is a relative position, a number of characters to delete, and the text to insert.
EDITS = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 40),
        st.sampled_from(EXTREME_NUMBERS + SPECIAL_TOKENS) | st.text(max_size=3),
    ),
    min_size=1,
    max_size=4,
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["C11", "Bq", "x"]),
    lambda items: st.lists(items, max_size=2) | st.dictionaries(st.just("Units"), items),
    max_leaves=3,
)
HEADER_CHANGES = st.dictionaries(
    st.integers(0, NIFTI_HEADER_SIZE - 1), st.integers(0, 255), min_size=1, max_size=4
)


@pytest.fixture(scope="module")
def read_and_analyse(tmp_path_factory):
    """A function that replaces one file, loads the image, and returns the table's ScanParameters.

    A step that does not depend on the replaced file is not repeated.
    """
    directory = tmp_path_factory.mktemp("arbitrary_input")

    def write_files(changes):
        for name, content in (TEXT_FILES | {"scan.nii": SCAN_BYTES} | changes).items():
            data = content.encode(errors="ignore") if isinstance(content, str) else content
            (directory / name).write_bytes(data)

    def make_file_request(frames_path=None):
        blood_paths = (directory / "blood.csv",)
        return make_request(directory / "settings.toml", blood=blood_paths, frames=frames_path)

    def analyse_table():
        dataset = read_table_dataset(directory / "curves.csv", make_file_request())
        return analyse_dataset(dataset).parameters

    write_files({})
    unchanged_parameters = analyse_table()

    def replace_and_read(name, content):
        write_files({name: content})
        if name != "curves.csv":
            scan_path = directory / (name if ".nii" in name else "scan.nii")
            for frames_path in (None, directory / "scan.sif"):
                read_image_dataset(scan_path, make_file_request(frames_path)).load_tacs()
        return analyse_table() if name in TABLE_INPUT_NAMES else unchanged_parameters

    return replace_and_read


def test_readers_accept_unchanged_files(read_and_analyse):
    assert read_and_analyse("blood.csv", TEXT_FILES["blood.csv"]).mean_fit.vd > 0


@settings(max_examples=100)
@given(st.sampled_from(list(TEXT_FILES)), EDITS)
def test_readers_accept_or_reject_edited_text(read_and_analyse, name, edits):
    text = TEXT_FILES[name]
    for relative_position, deleted_count, insertion in edits:
        index = int(relative_position * len(text))
        text = text[:index] + insertion + text[index + deleted_count :]
    with suppress(InputError):
        assert np.isfinite(read_and_analyse(name, text).weights).all()


@given(st.sampled_from(SIDECAR_KEYS), JSON_VALUES)
def test_readers_accept_or_reject_any_sidecar_value(read_and_analyse, key, value):
    with suppress(InputError):
        assert read_and_analyse("scan.json", json.dumps(SIDECAR | {key: value})).mean_fit.vd > 0


@settings(max_examples=40)
@given(HEADER_CHANGES, st.booleans())
def test_readers_accept_or_reject_any_image_header(read_and_analyse, changes, is_compressed):
    data = bytearray(nibabel.Nifti1Image(np.ones((2, 2, 2, 30), "f4"), np.eye(4)).to_bytes())
    for index, value in changes.items():
        data[index] = value
    name = "scan.nii.gz" if is_compressed else "scan.nii"
    content = gzip.compress(data) if is_compressed else bytes(data)
    with suppress(InputError):
        assert read_and_analyse(name, content).mean_fit.vd > 0


@given(
    st.sampled_from(list(TEXT_FILES)), st.sampled_from([b"", b"PK\3\4", b"\xff\xfe"]), st.binary()
)
def test_readers_accept_or_reject_any_bytes(read_and_analyse, name, signature, data):
    with suppress(InputError):
        assert read_and_analyse(name, signature + data).mean_fit.vd > 0
