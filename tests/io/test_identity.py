"""The subject, session and other labels of a scan's files are compared with each other."""

import pytest

from petfit import InputError
from petfit.diagnostics import WarningCode
from petfit.io.identity import check_volume_identity, parse_identity
from tests.studies import (
    BLOOD_TIME,
    FRAME_END,
    FRAME_START,
    PLASMA,
    WHOLE_BLOOD,
    format_table,
    solve_ode,
)

TACS = format_table({"start": FRAME_START, "end": FRAME_END, "a[kBq/mL]": solve_ode(0.3, 0.1)[0]})
BLOOD = format_table({"time": BLOOD_TIME, "plasma[kBq/mL]": PLASMA, "blood[kBq/mL]": WHOLE_BLOOD})


def add_label_column(table, header, label):
    """Return the CSV text `table` with a first column that holds `label` in every row."""
    header_line, *lines = table.splitlines()
    return "\n".join([f"{header},{header_line}", *(f"{label},{line}" for line in lines)])


@pytest.mark.parametrize(
    "files, cause",
    [
        ({"sub-01_tacs.csv": TACS, "sub-02_b.csv": BLOOD}, "subject 02, but .* subject 01"),
        ({"subject3.csv": TACS, "sub-4/b.csv": BLOOD}, "subject 4, but .* subject 3"),
        ({"sub-1_ses-a.csv": TACS, "sub-1_ses-b.csv": BLOOD}, "session b, but .* session a"),
        ({"trc-UCBJ_a.csv": TACS, "trc-FDG_b.csv": BLOOD}, "tracer FDG"),
        ({"run-1_a.csv": TACS, "run-2_b.csv": BLOOD}, "run 2"),
        ({"a.csv": TACS, "sub-1.csv": BLOOD, "sub-2.csv": BLOOD}, "subject 2, but .* subject 1"),
        (
            {
                "a.csv": add_label_column(TACS, "PET", "ab_1"),
                "b.csv": add_label_column(BLOOD, "pet", "ab_2"),
            },
            "scan ab_2, but .* scan ab_1",
        ),
        (
            {"a.csv": TACS, "sub-1.csv": add_label_column(BLOOD, "subject", "2")},
            "rows are of subject 2",
        ),
    ],
)
def test_blood_of_another_scan_is_rejected(read_table, files, cause):
    with pytest.raises(InputError, match=cause):
        read_table(files, blood=list(files)[1:])


@pytest.mark.parametrize(
    "files, expected_codes",
    [
        ({"sub-S01_ses-a.csv": TACS, "b.csv": add_label_column(BLOOD, "subject", "1")}, []),
        ({"sub-01_trc-11CX.csv": TACS, "sub-1_ses-a_trc-x.csv": BLOOD}, []),
        ({"run-2_a.csv": TACS, "run-1_b.csv": BLOOD, "run-2_b.csv": BLOOD}, []),
        ({"ses-test_a.csv": TACS, "b.csv": add_label_column(BLOOD, "session", "2")}, []),
        ({"scan1.csv": TACS, "blood2.csv": BLOOD}, []),
        ({"S001_tacs.csv": TACS, "S002_blood.csv": BLOOD}, [WarningCode.FILES_DISAGREE]),
    ],
)
def test_blood_without_certain_mismatch_is_accepted(read_table, files, expected_codes):
    dataset = read_table(files, blood=list(files)[1:])
    assert [diagnostic.code for diagnostic in dataset.log.diagnostics] == expected_codes


def test_check_volume_identity_compares_session_and_subject(tmp_path):
    identity = parse_identity(tmp_path / "sub-1_ses-b_pet.nii")
    assert not check_volume_identity(identity, tmp_path / "anat/sub-1_ses-a_mask.nii", "mask")
    (mismatch,) = check_volume_identity(identity, tmp_path / "sub-1_ses-a_mask.nii", "mask")
    assert mismatch.code == WarningCode.FILES_DISAGREE
    assert (mismatch.key, mismatch.label) == ("ses", "a")
    with pytest.raises(InputError, match="subject 2"):
        check_volume_identity(identity, tmp_path / "sub-2_mask.nii", "mask")


def test_frames_file_of_another_subject_gives_warning(read_table):
    dataset = read_table({"sub-1.csv": TACS, "sub-2.csv": TACS}, frames="sub-2.csv")
    mismatch = dataset.log.diagnostics[0]
    assert mismatch.code == WarningCode.FILES_DISAGREE
    assert mismatch.role == "frame times"
