"""A study with the outputs of PETPrep and bloodstream, from its fit to the BIDS validator."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from petfit.diagnostics import WarningCode
from tests.bids import layouts
from tests.bids.layouts import BLOODSTREAM, FULL_RUN, PETPREP, read_group_table
from tests.commands import parse_tsv

# What version 0.1.0 wrote.
FORMAT_1_BIDSIGNORE = "*_mimap-*\n*_kinpar-*\npriors/\ngroup.tsv\nindex.html\n"
DERIVATIVE = "derivatives/petfit-bayes"


class FittedStudy(NamedTuple):
    root: Path
    output_directory: Path
    statuses: dict[str, str]  # by the scan's name, without its subject


@pytest.fixture(scope="module")
def fitted_study(cli, tmp_path_factory):
    """A study after the participant and group levels. Tests must not change it."""
    root = tmp_path_factory.mktemp("petprep")
    for name in ("sub-1_rec-acdyn", "sub-1_rec-nacdyn"):
        layouts.write_raw_scan(root, name, FULL_RUN)
        layouts.write_petprep_outputs(root, name, FULL_RUN.sidecar, FULL_RUN.tacs)
    prefix = f"{PETPREP}/sub-1/pet/sub-1_rec-acdyn_desc-preproc"
    tables = {"label-cerebellum": FULL_RUN.tacs[:1], "seg-gtm_pvc-GTM": 1.5 * FULL_RUN.tacs}
    for entities, tacs in tables.items():
        layouts.write_table(root / f"{prefix}_{entities}_tacs.tsv", FULL_RUN.sidecar, tacs)
    layouts.write_blood(root / "sub-1/pet/sub-1_recording-manual_blood.tsv", plasma_scale=2)
    layouts.write_blood(root / BLOODSTREAM / "sub-1/pet/sub-1_rec-acdyn_inputfunction.tsv")
    outcomes = json.loads(cli("bids", root, root / DERIVATIVE, "participant", "--json").stdout)
    cli("bids", root, root / DERIVATIVE, "group")
    statuses = {outcome["name"].removeprefix("sub-1_"): outcome["status"] for outcome in outcomes}
    return FittedStudy(root, root / DERIVATIVE, statuses)


def test_participant_fits_every_source_with_processed_blood(fitted_study):
    assert fitted_study.statuses == {
        "rec-acdyn_space-T1w": "fitted",
        "rec-acdyn_desc-preproc_seg-gtm": "fitted",
        "rec-acdyn_desc-preproc_seg-gtm_pvc-GTM": "fitted",
        "rec-acdyn_desc-preproc_label-cerebellum": "fitted",
        "rec-nacdyn_space-T1w": "skipped",
        "rec-nacdyn_desc-preproc_seg-gtm": "skipped",
    }
    rows = read_group_table(fitted_study.output_directory)
    assert len(rows) == 6
    assert not any("prior" in row["doubts"] for row in rows)
    # The corrected TACs are 1.5 times as high, and so their vB is 0.06 and not 0.04.
    factors = [1.5 * 0.96 / 0.94 if "pvc" in row["source"] else 1 for row in rows]
    expected = layouts.get_true_vd() * np.array(factors)
    np.testing.assert_allclose([float(row["VT"]) for row in rows], expected, rtol=0.03)


def test_study_prior_is_learned_from_its_cohort_only(fitted_study):
    def read_scan_names(cohort):
        path = fitted_study.output_directory / f"priors/trc-{cohort}_model-BMA_study.json"
        return json.loads(path.read_text())["scans"]

    uncorrected_names = read_scan_names("X")
    assert len(uncorrected_names) == 3
    assert "sub-1_rec-acdyn_space-T1w" in uncorrected_names
    assert not any("pvc" in name or "nacdyn" in name for name in uncorrected_names)
    assert read_scan_names("X_pvc-GTM") == ["sub-1_rec-acdyn_desc-preproc_seg-gtm_pvc-GTM"]


def test_outputs_cite_sources_and_use_bids_name_of_vb(fitted_study):
    output_directory = fitted_study.output_directory
    (sidecar_path,) = output_directory.rglob("*meas-VB_mimap.json")
    prefix = f"bids:source:{PETPREP}/sub-1/pet/sub-1_rec-acdyn_space-T1w"
    assert json.loads(sidecar_path.read_text())["Sources"] == [
        f"{prefix}_desc-preproc_pet.nii.gz",
        f"bids:source:{BLOODSTREAM}/sub-1/pet/sub-1_rec-acdyn_inputfunction.tsv",
        f"{prefix}_desc-brain_mask.nii.gz",
    ]
    (scan_row,) = parse_tsv(next(output_directory.rglob("*cerebellum*kinpar.tsv")).read_text())
    group_rows = read_group_table(output_directory)
    (group_row,) = (row for row in group_rows if "cerebellum" in row["source"])
    assert scan_row["VB"] == group_row["vB"] != "n/a"


def run_bids_validator(directory, cache_directory):
    """Return the codes of the errors that the validator finds in `directory`."""
    pytest.importorskip("bids_validator_deno")
    command = [sys.executable, "-c", "from bids_validator_deno import cli; cli()"]
    environment = os.environ | {"DENO_NO_UPDATE_CHECK": "1", "DENO_DIR": str(cache_directory)}
    result = subprocess.run([*command, directory, "--json"], capture_output=True, env=environment)
    issues = json.loads(result.stdout)["issues"]["issues"]
    error_codes = {issue["code"] for issue in issues if issue["severity"] == "error"}
    assert bool(error_codes) == bool(result.returncode)
    return error_codes


def test_derivative_passes_bids_validator(cli, fitted_study, tmp_path):
    cache_directory = tmp_path / "deno"
    assert run_bids_validator(fitted_study.output_directory, cache_directory) == set()

    # An outdated .bidsignore is completed, and keeps the line that the user added.
    root = shutil.copytree(fitted_study.root, tmp_path / "study")
    output_directory = root / DERIVATIVE
    (output_directory / ".bidsignore").write_text(FORMAT_1_BIDSIGNORE + "notes.txt")
    assert "NOT_INCLUDED" in run_bids_validator(output_directory, cache_directory)
    (output_directory / "notes.txt").write_text("A file of the user's.")
    cli("bids", root, output_directory, "group")
    assert run_bids_validator(output_directory, cache_directory) == set()


def test_make_job_warns_of_fallback_to_raw_blood(fitted_study, tmp_path):
    ignore_results = shutil.ignore_patterns("petfit*")
    root = shutil.copytree(fitted_study.root, tmp_path / "study", ignore=ignore_results)
    for path in list((root / BLOODSTREAM).rglob("*inputfunction.*")):
        path.rename(path.with_name(path.name.replace("sub-1", "sub-2")))
    derivative = layouts.make_derivative(root)
    log = derivative.make_job(derivative.find_fittable_sources()[0], None).dataset.log
    assert WarningCode.RAW_BLOOD_USED in [diagnostic.code for diagnostic in log.diagnostics]


def test_prepare_warns_if_prior_was_learned_from_no_image(cli, tmp_path):
    layouts.write_raw_scan(tmp_path, "sub-1", FULL_RUN)
    layouts.write_petprep_outputs(tmp_path, "sub-1", FULL_RUN.sidecar, FULL_RUN.tacs)
    layouts.write_blood(tmp_path / "sub-1/pet/sub-1_recording-manual_blood.tsv")
    mask_path = tmp_path / PETPREP / "sub-1/pet/sub-1_space-T1w_desc-brain_mask.nii.gz"
    layouts.write_image(mask_path, np.full(layouts.GRID_SHAPE, 0.8))
    command = ["bids", tmp_path, tmp_path / "out", "prepare"]
    assert "--mask-threshold" in cli(*command, code=2).stderr
    assert "nothing from" in cli(*command, "--mask-threshold", 0.5).stderr
    assert "nothing from" not in cli(*command, "--mask-threshold", 0.5, "--overwrite").stderr
