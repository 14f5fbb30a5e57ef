"""Runs with a saved prior, and the regional results of a labelled image."""

import json
import shutil

import nibabel
import numpy as np
import pytest

from petfit.domains.volume import read_volume
from petfit.io.files import InputFileRegistry
from petfit.io.tissue.labels import read_label_names
from tests import studies
from tests.commands import make_run_arguments, parse_tsv


@pytest.fixture(scope="module")
def results_directory(cli, phantom, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    cli(*make_run_arguments(phantom, directory), "--labels", phantom / "true_regions.nii.gz")
    return directory


def test_run_with_saved_prior_reproduces_maps(cli, phantom, results_directory, tmp_path):
    shutil.copyfile(results_directory / "prior.json", tmp_path / "saved.json")
    (tmp_path / "Study.toml").write_text('prior = "saved.json"')
    cli(*make_run_arguments(phantom, tmp_path / "out"), "--config", tmp_path / "Study.toml")
    for name in ("vd.nii.gz", "prior.json"):
        assert (tmp_path / "out" / name).read_bytes() == (results_directory / name).read_bytes()


@pytest.mark.parametrize(
    "overrides, options, cause",
    [
        ({}, ["--config", "irreversible"], "is for a model without trapping"),
        ({}, ["--slowest-rate", 0.002], "another slowest rate"),
        ({"format_version": 3}, [], "format_version"),
        ({"trapping": True}, [], "one value for each rate"),
        ({"slowest_rate": 1}, [], "outside the range"),
        ({"clusters": [{"order": 1, "weight": 1, "mean": [0, 0], "covariance": []}]}, [], "row"),
    ],
)
def test_run_rejects_incompatible_prior(
    cli, phantom, results_directory, tmp_path, overrides, options, cause
):
    prior = json.loads((results_directory / "prior.json").read_text()) | overrides
    (tmp_path / "prior.json").write_text(json.dumps(prior))
    command = [*make_run_arguments(phantom, tmp_path / "out"), "--prior", tmp_path / "prior.json"]
    assert cause in cli(*command, *options, code=2).stderr


def test_regional_table_matches_maps_and_true_vd(phantom, results_directory):
    table = parse_tsv((results_directory / "regions.tsv").read_text())
    rows = {row["region"]: row for row in table}
    assert list(rows) == ["white matter", "cortex", "cerebellum", "deep nuclei", "lesion"]
    row = rows["cortex"]
    cortex_mask = read_volume(phantom / "true_regions.nii.gz") == 2
    assert int(row["voxels"]) == cortex_mask.sum()
    assert row["label"] == "2"
    median_vd = np.median(read_volume(results_directory / "vd.nii.gz")[cortex_mask])
    assert float(row["voxel_vd_median"]) == pytest.approx(median_vd, rel=1e-5)
    true_vd = read_volume(phantom / "true_vd.nii.gz")[cortex_mask].mean()
    assert float(row["vd"]) == pytest.approx(true_vd, rel=0.05)


@pytest.mark.parametrize("factor, cause", [(0.5, "whole numbers"), (0, "0 labelled regions")])
def test_run_rejects_invalid_labels(cli, phantom, tmp_path, factor, cause):
    image = nibabel.load(phantom / "true_regions.nii.gz")
    labels_path = tmp_path / "labels.nii"
    nibabel.Nifti1Image(factor * image.get_fdata(), image.affine).to_filename(labels_path)
    command = [*make_run_arguments(phantom, tmp_path / "out"), "--labels", labels_path]
    assert cause in cli(*command, code=2).stderr


@pytest.mark.parametrize(
    "text",
    [
        "index\tname\tcolor\n3\tLeft-Pons\t#ff0000\n12\tInsula\t#00ff00\n",
        "Name;Label\r\nLeft-Pons;3\r\nInsula;12\r\n",
        "ID,label\n3.0,Left-Pons\n12.0,Insula\n",
        "# No. Label Name: R G B A\n\n3   Left-Pons   205 62 78 0\n12  Insula  0 1 2 0\n",
    ],
    ids=["bids", "semicolons", "floats", "freesurfer"],
)
def test_read_label_names_accepts_each_dialect(tmp_path, text):
    (tmp_path / "names").write_text(text)
    actual = read_label_names(tmp_path / "names", InputFileRegistry())
    assert actual == {3: "Left-Pons", 12: "Insula"}


def test_curves_learns_no_prior_from_other_columns(cli, tmp_path):
    (tac,) = studies.add_noise(studies.solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)[0], 0.05, 1)
    other_tacs = studies.add_noise(studies.solve_ode(0.5, 0.4, vb=0.05)[0], 0.05, 600)
    blood = {
        "time": studies.BLOOD_TIME,
        "plasma": studies.PLASMA,
        "whole_blood": studies.WHOLE_BLOOD,
    }
    (tmp_path / "blood.csv").write_text(studies.format_table(blood))
    # The shared errors are all that a table's columns estimate jointly.
    (tmp_path / "settings.toml").write_text("shared_errors = false")
    options = ["--input", tmp_path / "blood.csv", "--config", tmp_path / "settings.toml"]
    options += ["--delay", 0, "--slowest-rate", 0.01, "--effort", 0.25]

    def fit_first_column(columns):
        result = cli("curves", "-", *options, stdin=studies.format_table(columns))
        return parse_tsv(result.stdout)[0]

    columns = {"frame_start": studies.FRAME_START, "frame_end": studies.FRAME_END, "first": tac}
    other_columns = {f"r{index}": values for index, values in enumerate(other_tacs)}
    assert fit_first_column(columns | other_columns) == fit_first_column(columns)
