"""`petfit check`, which describes the inputs without fitting them."""

import pytest


@pytest.fixture
def arguments(phantom):
    """The command line for the phantom, up to the blood file."""
    return ["check", phantom / "scan.nii.gz", "--mask", phantom / "mask.nii.gz", "--input"]


def test_check_prints_summary_and_saves_plot_once(cli, phantom, arguments, tmp_path):
    plot = tmp_path / "plot.png"
    command = [*arguments, phantom / "blood.csv", "--plot", plot]
    summary = cli(*command).stdout
    assert "tissue kBq/mL, blood kBq/mL" in summary
    assert "32 of 32 fitted" in summary
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in cli(*command, code=2).stderr


def test_check_rejects_wrong_blood_unit(cli, phantom, arguments, tmp_path):
    blood = tmp_path / "blood.csv"
    blood.write_text((phantom / "blood.csv").read_text().replace("kBq", "Bq"))
    assert "factor of 1,000" in cli(*arguments, blood, code=2).stderr
