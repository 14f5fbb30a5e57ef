"""Every way of specifying a reference, through every command."""

import json
import shutil

import nibabel
import numpy as np
import pytest

from petfit.domains.volume import read_volume
from petfit.workflows.simulate import save_phantom
from scripts import binding
from tests import references, studies
from tests.commands import parse_tsv

FAST_OPTIONS = ["--config", "fixed", "--k2-prime", 0.08]
FRAMES = {"frame_start": studies.FRAME_START, "frame_end": studies.FRAME_END}
# The TACs of a one-tissue reference, and of a target whose BP_ND is 1.
REFERENCE_TAC, (TARGET_TAC,) = references.make_target_tacs(references.ONE_TISSUE, [2.0], [0.9])


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The directory of a phantom that has a reference region."""
    directory = tmp_path_factory.mktemp("inputs")
    save_phantom(
        directory, voxels=1500, noise=0.1, delay=5.0, seed=1, overwrite=False, reference=True
    )
    return directory


def run_scan(cli, inputs, output, *options, code=0):
    """Call `petfit run` on the scan and the mask in the directory `inputs`."""
    paths = [inputs / "scan.nii.gz", "--mask", inputs / "mask.nii.gz", "-o", output]
    return cli("run", *paths, "-j", 1, *options, code=code)


def test_mask_label_and_table_references_agree(cli, inputs, tmp_path):
    image = nibabel.load(inputs / "reference.nii.gz")
    fine_affine = image.affine @ nibabel.affines.from_matvec(np.eye(3) / 3, [-1 / 3] * 3)
    fine_mask = np.kron(image.dataobj, np.ones((3, 3, 3), "u1"))
    nibabel.Nifti1Image(fine_mask, fine_affine).to_filename(tmp_path / "fine.nii")
    labels = ["--labels", inputs / "true_regions.nii.gz"]

    def fit_bp(name, *reference):
        run_scan(cli, inputs, tmp_path / name, *FAST_OPTIONS, "--reference", *reference)
        return read_volume(tmp_path / name / "bp.nii.gz")

    expected = fit_bp("mask", inputs / "reference.nii.gz")
    alternatives = {
        "name": ["Cerebellum", *labels],
        "label": [3, *labels],
        "fine": [tmp_path / "fine.nii"],
        "table": [tmp_path / "mask/reference.tsv"],
    }
    for name, reference in alternatives.items():
        actual = fit_bp(name, *reference)
        assert np.median(np.abs(actual - expected)[expected != 0]) < 1e-3, name
    result = cli("check", inputs / "scan.nii.gz", *FAST_OPTIONS, "--reference", 3, *labels)
    assert "cerebellum, " in result.stdout


def test_run_rejects_invalid_reference_mask(cli, inputs, tmp_path):
    image = nibabel.load(inputs / "reference.nii.gz")
    mask = image.get_fdata()
    small_mask = mask * (np.cumsum(mask).reshape(mask.shape) <= 4)
    shifted_affine = image.affine + 900 * np.eye(4, k=3)
    path = tmp_path / "invalid.nii"
    for cause, values, affine in [
        ("as an atlas does", read_volume(inputs / "true_regions.nii.gz"), image.affine),
        ("is empty", 0 * mask, image.affine),
        ("only 4 voxel", small_mask, image.affine),
        ("lies outside the scan", 1.0 - read_volume(inputs / "mask.nii.gz"), image.affine),
        ("lies outside the scan", mask, shifted_affine),
    ]:
        nibabel.Nifti1Image(values, affine).to_filename(path)
        assert cause in run_scan(cli, inputs, tmp_path / "out", "--reference", path, code=2).stderr
    assert not (tmp_path / "out").exists()


def test_run_rejects_unknown_reference_name(cli, inputs, tmp_path):
    for cause, reference in {
        "need --labels": ["cerebellum"],
        "nearest are ['cerebellum'": ["cerebelum", "--labels", inputs / "true_regions.nii.gz"],
        "missing.nii.gz": ["missing.nii.gz"],
    }.items():
        result = run_scan(cli, inputs, tmp_path / "out", "--reference", *reference, code=2)
        assert cause in result.stderr
    assert not (tmp_path / "out").exists()


def test_reference_column_gives_bp_with_and_without_blood(cli, tmp_path):
    tacs = FRAMES | {"Pons": REFERENCE_TAC, "a": TARGET_TAC}
    (tmp_path / "tacs.csv").write_text(studies.format_table(tacs))
    blood = {"time": studies.BLOOD_TIME, "plasma": studies.PLASMA}
    (tmp_path / "blood.csv").write_text(studies.format_table(blood))
    (tmp_path / "blood.json").write_text('{"PlasmaFreeFraction": 20}')
    command = ["curves", tmp_path / "tacs.csv", "--reference", "pons"]
    (without_blood,) = parse_tsv(cli(*command).stdout)
    assert float(without_blood["bp"]) == pytest.approx(1, abs=0.01)
    assert "vd" not in without_blood
    _, with_blood = parse_tsv(cli(*command, "--input", tmp_path / "blood.csv").stdout)
    assert float(with_blood["bp"]) == pytest.approx(1, abs=0.01)
    assert float(with_blood["vd_fp"]) == pytest.approx(25, rel=0.01)


def test_reference_table_takes_decay_correction_from_its_sidecar(cli, tmp_path):
    decay_factor = 0.5 ** ((studies.FRAME_START + studies.FRAME_END) / 2 / 1221)
    tacs = tmp_path / "tacs.csv"
    tacs.write_text(studies.format_table(FRAMES | {"a": decay_factor * TARGET_TAC}))
    (tmp_path / "pons.csv").write_text(studies.format_table(FRAMES | {"pons": REFERENCE_TAC}))
    (tmp_path / "pons.json").write_text('{"ImageDecayCorrected": true}')
    options = ["--not-decay-corrected", "tissue", "--isotope", "C11", "--k2-prime", 0.12]
    for reference, output in (("pons.csv", "first"), ("first/reference.tsv", "second")):
        paths = ["--reference", tmp_path / reference, "-o", tmp_path / output]
        (row,) = parse_tsv(cli("curves", tacs, *paths, *options).stdout)
        assert float(row["bp"]) == pytest.approx(1, abs=0.02)


def test_bids_finds_petprep_reference_mask_and_tac(cli, inputs, tmp_path):
    root = tmp_path / "study"
    subject_directory = root / "derivatives/petprep/sub-01"
    for name, source in {
        "pet/sub-01_space-T1w_desc-preproc_pet.nii.gz": "scan.nii.gz",
        "pet/sub-01_space-T1w_desc-preproc_pet.json": "scan.json",
        "pet/sub-01_space-T1w_desc-brain_mask.nii.gz": "mask.nii.gz",
        "anat/sub-01_label-cerebellum_desc-ref_mask.nii.gz": "reference.nii.gz",
    }.items():
        (subject_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(inputs / source, subject_directory / name)
    for entities, tacs in {
        "desc-preproc_seg-gtm": {"a": TARGET_TAC},
        "label-cerebellum_desc-preproc": {"cerebellum": REFERENCE_TAC},
    }.items():
        path = subject_directory / f"pet/sub-01_{entities}_tacs.tsv"
        path.write_text(studies.format_table(FRAMES | tacs, "\t"))
    (root / "dataset_description.json").write_text("{}")

    output = root / "derivatives/petfit-bayes"
    command = ["bids", root, output]
    result = cli(*command, "prepare", "--reference", "pons", *FAST_OPTIONS, code=2)
    assert "no reference called pons" in result.stderr
    options = ["--reference", "cerebellum", "--k2-prime", 0.12, "--prior", "standard", "-j", 1]
    cli(*command, "participant", *options)
    cli(*command, "group")
    rows_by_name = {row["name"]: row for row in parse_tsv((output / "group.tsv").read_text())}
    assert rows_by_name.keys() == {"a", "mask median"}
    assert float(rows_by_name["a"]["BPND"]) == pytest.approx(1, abs=0.01)
    (sidecar,) = output.rglob("*model-BMAref_meas-BPND_mimap.json")
    assert "desc-ref_mask" in json.loads(sidecar.read_text())["Sources"][-1]


def test_measured_dasb_scan_agrees_with_published_srtm2(shared):
    directory = shared / "data/dasb"
    assert np.mean(binding.compute_dasb_differences(directory, ("ctx",)) < 0.05) >= 0.9
    # The depositors' SRTM2 has one tissue on each side, and this k2'.
    differences = binding.compute_dasb_differences(directory, k2_prime=0.092, order_prior=(1, 0, 0))
    assert len(differences) > 70
    assert np.median(differences) < 0.015
    assert np.mean(differences < 0.05) >= 0.95


def test_check_finds_corrupt_frame_of_measured_dasb_scan(cli, shared):
    baseline = shared / "data/dasb/sub-01_ses-baseline_pvc-agtm.tsv"
    result = cli("check", baseline, "--reference", "reference", "--strict", code=3)
    assert "frame_damaged: Frame(s) 30" in result.stderr
    assert "Frame(s) 30" in result.stdout


def test_measured_slice_agrees_with_mrtm2(cli, shared, tmp_path):
    directory = shared / "data/brain-slice"
    options = ["--reference", directory / "reference.tsv", "--point-estimates"]
    run_scan(cli, directory, tmp_path, *options)
    mask = read_volume(directory / "mask.nii.gz") > 0
    dvr = 1 + read_volume(tmp_path / "bp.nii.gz")[mask]
    mrtm2_dvr = 1 + read_volume(tmp_path / "bp_mrtm2.nii.gz")[mask]
    assert np.median(dvr / mrtm2_dvr) == pytest.approx(1, abs=0.02)
    assert np.mean(np.abs(dvr / mrtm2_dvr - 1) < 0.1) > 0.9
