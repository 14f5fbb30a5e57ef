"""Finding the files that belong to a scan by their BIDS names."""

import pytest

from petfit.errors import InputError
from petfit.io.bids.names import find_blood_files, find_confounds
from tests.bids.layouts import PETPREP, write_placeholders


@pytest.mark.parametrize("suffix", ["desc-confounds_timeseries.tsv", "desc-hmc_motion.tsv"])
@pytest.mark.parametrize("scan_suffix", ["space-T1w_desc-preproc_pet.nii.gz", "seg-gtm_tacs.tsv"])
def test_find_confounds_selects_file_of_same_run(tmp_path, suffix, scan_suffix):
    for name in (f"run-1_{suffix}", f"run-2_{suffix}", "run-2_desc-aifraw_timeseries.tsv"):
        (tmp_path / f"sub-1_{name}").touch()
    expected = tmp_path / f"sub-1_run-2_{suffix}"
    assert find_confounds(tmp_path / f"sub-1_run-2_{scan_suffix}") == expected
    assert find_confounds(tmp_path / f"sub-1_{scan_suffix}") is None
    assert find_confounds(tmp_path / "scan.nii.gz") is None


@pytest.mark.parametrize("dataset", ["", PETPREP], ids=["raw", "derivative"])
def test_find_blood_files_inherits_from_session_but_not_subject(tmp_path, dataset):
    scan = tmp_path / dataset / "sub-1/ses-a/pet/sub-1_ses-a_rec-acdyn_pet.nii"
    write_placeholders(tmp_path, scan, "sub-1/sub-1_recording-manual_blood.tsv")
    with pytest.raises(InputError, match="no blood"):
        find_blood_files(scan)
    expected = [
        tmp_path / "sub-1/ses-a/sub-1_ses-a_recording-manual_blood.tsv",
        tmp_path / "sub-1/ses-a/pet/sub-1_ses-a_recording-autosampler_blood.tsv",
    ]
    write_placeholders(tmp_path, *expected)
    assert find_blood_files(scan) == expected
