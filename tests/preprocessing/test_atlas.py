"""Atlases are resampled to the scan, named, merged and found in a BIDS derivative."""

import shutil

import nibabel
import numpy as np
import pytest

from petfit.preprocessing.atlas import make_atlas
from tests.commands import make_run_arguments, parse_tsv

LABEL_NAMES = {
    1: "Left-Putamen",
    2: "Right-Putamen",
    3: "ctx-lh-insula",
    4: "ctx-rh-insula",
    5: "Pons",
    6: "Lingual_L",
    7: "Lingual_R",
    8: "Pallidum (R)",
}


def make_freesurfer_atlas(phantom, shift_mm=0.0):
    """Return the phantom's regions at three times the resolution, in LIA orientation."""
    image = nibabel.load(phantom / "true_regions.nii.gz")
    affine = image.affine @ nibabel.affines.from_matvec(np.eye(3) / 3, [-1 / 3] * 3)
    affine[0, 3] += shift_mm
    upsampled = nibabel.Nifti1Image(np.kron(image.dataobj, np.ones((3, 3, 3), "u1")), affine)
    reoriented = upsampled.as_reoriented(nibabel.orientations.axcodes2ornt("LIA"))
    return nibabel.MGHImage(np.asarray(reoriented.dataobj, "i4"), reoriented.affine)


def test_upsampled_reoriented_atlas_gives_same_regions(cli, phantom, tmp_path):
    def fit_regions(labels_path, output_directory):
        arguments = make_run_arguments(phantom, output_directory)
        cli(*arguments, "--labels", labels_path, "--config", "fixed")
        return parse_tsv((output_directory / "regions.tsv").read_text())

    make_freesurfer_atlas(phantom).to_filename(tmp_path / "aseg.mgz")
    (tmp_path / "aseg.ctab").write_text("# colours\n2 cortex 1 2 3 0\n")
    expected = fit_regions(phantom / "true_regions.nii.gz", tmp_path / "original")
    actual = fit_regions(tmp_path / "aseg.mgz", tmp_path / "upsampled")
    assert [row["vd"] for row in actual] == [row["vd"] for row in expected]
    assert actual[1]["region"] == "cortex"


@pytest.mark.parametrize("shift_mm, cause", [(70, "does not overlie"), (900, "lies outside")])
def test_run_rejects_misaligned_atlas(cli, phantom, tmp_path, shift_mm, cause):
    make_freesurfer_atlas(phantom, shift_mm).to_filename(tmp_path / "aseg.mgz")
    arguments = make_run_arguments(phantom, tmp_path / "output")
    assert cause in cli(*arguments, "--labels", tmp_path / "aseg.mgz", code=2).stderr


def test_merge_regions_merges_hemispheres_and_table_entries():
    atlas = make_atlas(np.arange(9), LABEL_NAMES)
    merged = atlas.merge_regions({"pons": "Rest", "8": "Rest"}, merge_sides=True)
    assert merged.names == {1: "Putamen", 3: "ctx-insula", 5: "Rest", 6: "Lingual"}
    assert merged.labels.tolist() == [0, 1, 1, 3, 3, 5, 6, 6, 5]


def test_find_labels_selects_both_hemispheres_unless_one_is_named():
    atlas = make_atlas(np.arange(9), LABEL_NAMES)
    assert atlas.find_labels(("putamen, 5",)) == [1, 2, 5]
    assert atlas.find_labels(("Left-Putamen",)) == [1]


def test_merge_table_merges_rows_of_summary(cli, phantom, tmp_path):
    (tmp_path / "merge.csv").write_text("Region,Merged\ncortex,grey\nDeep Nuclei,grey\n")
    options = ["--labels", phantom / "true_regions.nii.gz", "--merge-table", tmp_path / "merge.csv"]
    cli(*make_run_arguments(phantom, tmp_path / "output"), *options, "--config", "fixed")
    rows = parse_tsv((tmp_path / "output/summary.tsv").read_text())
    assert [row["curve"] for row in rows] == ["white matter", "grey", "cerebellum", "lesion"]
    assert list(rows[0]) == [
        "curve",
        "vd",
        "vd_lower",
        "vd_upper",
        "model_order",
        "model_probability",
        "flags",
    ]
    assert rows[0]["flags"] == "none"


def test_bids_finds_petprep_segmentation(cli, phantom, tmp_path):
    root = tmp_path / "study"
    output_directory = tmp_path / "output"
    prefix = root / "sub-01/pet/sub-01"
    for datatype in ("pet", "anat"):
        (root / "sub-01" / datatype).mkdir(parents=True)
    for name, source_name in {
        "desc-preproc_pet.nii.gz": "scan.nii.gz",
        "desc-preproc_pet.json": "scan.json",
        "desc-brain_mask.nii.gz": "mask.nii.gz",
    }.items():
        shutil.copy(phantom / source_name, f"{prefix}_space-T1w_{name}")
    shutil.copy(phantom / "blood.csv", f"{prefix}_blood.tsv")
    atlas_path = root / "sub-01/anat/sub-01_desc-preproc_seg-gtm_dseg.nii.gz"
    nibabel.save(make_freesurfer_atlas(phantom), atlas_path)
    shutil.copy(phantom / "true_regions.tsv", root / "seg-gtm_dseg.tsv")
    (root / "dataset_description.json").write_text("{}")

    cli("bids", root, output_directory, "participant", "--labels", "gtm", "--config", "fixed")
    cli("bids", root, output_directory, "group")
    rows = parse_tsv((output_directory / "group.tsv").read_text())
    rows_by_name = {row["name"]: row for row in rows}
    assert len(rows_by_name) == 6
    assert float(rows_by_name["cerebellum"]["VT"]) == pytest.approx(4.7, rel=0.1)
