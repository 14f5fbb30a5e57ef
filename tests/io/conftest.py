"""Fixtures for the tests of the readers."""

import json

import pytest

from petfit.io.dataset import read_table_dataset
from petfit.io.settings import make_request
from tests.studies import BLOOD_TIME, PLASMA, WHOLE_BLOOD, format_table

BLOOD_TABLE = format_table(
    {"time": BLOOD_TIME, "plasma[kBq/mL]": PLASMA, "blood[kBq/mL]": WHOLE_BLOOD}
)


@pytest.fixture
def read_table(tmp_path):
    """A function that writes `files`, and returns the Dataset whose TAC table is the first.

    `files` maps names to text or to JSON values. `blood` and `frames` are file names, and a blood
    file that `files` lacks gets the simulated study's samples.
    """

    def write_and_read(files, blood=("blood.csv",), frames=None, **options):
        for name, content in (dict.fromkeys(blood, BLOOD_TABLE) | files).items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content)
            path.write_text(text, encoding="utf-8")
        blood_paths = tuple(tmp_path / name for name in blood)
        frames_path = tmp_path / frames if frames else None
        request = make_request(blood=blood_paths, frames=frames_path, **options)
        return read_table_dataset(tmp_path / next(iter(files)), request)

    return write_and_read
