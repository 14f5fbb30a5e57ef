"""`petfit compare`, and the same comparisons in `petfit bids group`."""

import json
import shutil

import numpy as np
import pytest
from scipy import stats

from petfit.analysis.comparison import SettingsDiffer
from tests import studies
from tests.commands import parse_tsv

REGION_K3 = (0.02, 0.04, 0.06, 0.09, 0.12, 0.15)
VND = 1.5
OCCUPANCY = 0.6
SUBJECTS = (1, 2, 3)
UNOCCUPIED_FRACTIONS = {"base": 1, "block": 1 - OCCUPANCY}
FRAMES = {"start": studies.FRAME_START, "end": studies.FRAME_END}
FAST_OPTIONS = ("--config", "fixed", "--delay", 0, "--effort", 0.25)


def get_table_path(root, subject, session, suffix="tacs"):
    return root / f"sub-{subject}/ses-{session}/pet/sub-{subject}_ses-{session}_{suffix}.tsv"


def simulate_tacs(subject, unoccupied_fraction):
    """Return one scan's noisy TACs, by region name."""
    tacs = {}
    for index, region_k3 in enumerate(REGION_K3):
        k3 = unoccupied_fraction * region_k3 * (0.7 + subject / 5)
        tac, _ = studies.solve_ode(0.3, 0.3 / VND, (k3, 0.05), vb=0.05)
        seed = int(100 * unoccupied_fraction) + 7 * subject + index
        (tacs[f"r{index}"],) = studies.add_noise(tac, 0.01, 1, seed)
    return tacs


@pytest.fixture(scope="module")
def root(cli, tmp_path_factory):
    """A BIDS study of three subjects, each with a baseline and a blocked scan.

    Each scan's results are in a subdirectory that is named like "1base". Only subject 1's are
    compared with the truth, so the others are fitted with FAST_OPTIONS.
    """
    directory = tmp_path_factory.mktemp("study")
    (directory / "dataset_description.json").write_text("{}")
    blood = {"time": studies.BLOOD_TIME, "AIF": studies.PLASMA, "whole_blood": studies.WHOLE_BLOOD}
    for subject in SUBJECTS:
        for session, unoccupied_fraction in UNOCCUPIED_FRACTIONS.items():
            tac_table = get_table_path(directory, subject, session)
            tac_table.parent.mkdir(parents=True)
            tacs = simulate_tacs(subject, unoccupied_fraction)
            tac_table.write_text(studies.format_table(FRAMES | tacs, "\t"))
            blood_table = get_table_path(directory, subject, session, "blood")
            blood_table.write_text(studies.format_table(blood, "\t"))
            options = () if subject == 1 else FAST_OPTIONS
            cli("curves", tac_table, "-o", directory / f"{subject}{session}", "-j", 1, *options)
    return directory


def test_occupancy_recovers_truth_and_saves_report(cli, root, tmp_path):
    command = ["compare", "occupancy", root / "1base", root / "1block", "-o", tmp_path, "--strict"]
    stdout = cli(*command).stdout
    row = {key: float(value) for key, value in parse_tsv(stdout)[0].items()}
    assert row["occupancy_lower"] < OCCUPANCY < row["occupancy_upper"]
    assert row["occupancy_upper"] - row["occupancy_lower"] < 0.15
    assert row["vnd_lower"] < VND < row["vnd_upper"]
    assert (tmp_path / "occupancy.tsv").read_text() == stdout == cli(*command).stdout
    report = (tmp_path / "report.html").read_text()
    assert "Lassen" in report
    assert "V<sub>ND</sub>" in report
    assert (tmp_path / "occupancy.png").exists()


def test_occupancy_warns_of_swapped_scans(cli, root):
    result = cli("compare", "occupancy", root / "1block", root / "1base", "--strict", code=3)
    assert "\n  no_occupancy: " in result.stderr


def test_occupancy_from_binding_potentials_has_no_vnd(cli, root, tmp_path):
    reference_tac, _ = studies.solve_ode(0.3, 0.3 / VND, vb=0.05)
    reference = tmp_path / "reference.csv"
    reference.write_text(studies.format_table(FRAMES | {"pons": reference_tac}))
    for session in UNOCCUPIED_FRACTIONS:
        options = ["--reference", reference, "--k2-prime", 0.2, "-o", tmp_path / session]
        cli("curves", get_table_path(root, 1, session), *options)
    output = tmp_path / "out"
    result = cli("compare", "occupancy", tmp_path / "base", tmp_path / "block", "-o", output)
    (row,) = parse_tsv(result.stdout)
    assert float(row["occupancy"]) == pytest.approx(OCCUPANCY, abs=0.02)
    assert row["vnd"] == "NaN"
    assert "V<sub>ND</sub>" not in (output / "report.html").read_text()
    result = cli("compare", "occupancy", root / "1base", tmp_path / "block", code=2)
    assert "one has V_D (mL/cm^3) and the other BP_ND" in result.stderr


def test_retest_matches_analysis_of_variance(cli, root, tmp_path):
    pairs = "".join(f"p{subject};{subject}base;{subject}block\n" for subject in SUBJECTS)
    (root / "pairs.csv").write_text("Subject;First;Second\n" + pairs)
    rows = parse_tsv(cli("compare", "retest", root / "pairs.csv", "-o", tmp_path).stdout)
    assert len(rows) == 6

    def read_vd(subject, session):
        table = (root / f"{subject}{session}/results.tsv").read_text()
        return [float(row["vd"]) for row in parse_tsv(table)]

    vd = np.array([[read_vd(subject, "base"), read_vd(subject, "block")] for subject in SUBJECTS])
    for region_index, row in enumerate(rows):
        values = vd[..., region_index]
        f_statistic = stats.f_oneway(*values).statistic
        within_variance = values.var(axis=1, ddof=1).mean()
        expected = {
            "icc": (f_statistic - 1) / (f_statistic + 1),
            "variability": np.mean(100 * np.ptp(values, axis=1) / values.mean(axis=1)),
            "sdd": 2.77181 * within_variance**0.5,
        }
        assert {key: float(row[key]) for key in expected} == pytest.approx(expected, rel=1e-4)
    report = (tmp_path / "report.html").read_text()
    assert "Bland-Altman" in report
    assert "<strong>Warnings" in report


def test_occupancy_rejects_repeated_edited_and_missing_results(cli, root, tmp_path):
    edited = shutil.copytree(root / "1block", tmp_path / "edited")
    (edited / "results.tsv").write_text("curve\tvd\n")
    blocked_by_cause = {
        "given twice": root / "1base",
        "was edited": edited,
        "no finished run": tmp_path,
    }
    for cause, blocked in blocked_by_cause.items():
        assert cause in cli("compare", "occupancy", root / "1base", blocked, code=2).stderr


def test_occupancy_needs_same_regions_unless_selected(cli, root, tmp_path):
    table = tmp_path / "tacs.tsv"
    table.write_text(get_table_path(root, 2, "base").read_text().replace("r5", "pons"))
    blood = get_table_path(root, 2, "base", "blood")
    cli("curves", table, "--input", blood, "-o", tmp_path / "renamed", *FAST_OPTIONS)
    command = ["compare", "occupancy", root / "3base", tmp_path / "renamed"]
    assert "['pons', 'r5']" in cli(*command, code=2).stderr
    cli(*command, "--regions", "r0,r1,r2,r4")


def test_occupancy_warns_of_different_settings(cli, root, tmp_path):
    cli("curves", get_table_path(root, 2, "base"), "--vb", 0.02, "-o", tmp_path, *FAST_OPTIONS)
    expected = SettingsDiffer(keys=("fixed_vb",)).format_message()
    assert expected in cli("compare", "occupancy", tmp_path, root / "2block").stderr


def test_occupancy_rejects_different_references(cli, root, tmp_path):
    table = get_table_path(root, 2, "base")
    for name in ("r0", "r1"):
        options = ["--reference", name, "--k2-prime", 0.1, "--config", "fixed", "--effort", 0.25]
        cli("curves", table, *options, "-o", tmp_path / name)
    command = ["compare", "occupancy", tmp_path / "r0", tmp_path / "r1", "--regions", "r4"]
    assert "one has the reference ['r0']" in cli(*command, code=2).stderr


def test_bids_group_compares_named_sessions(cli, root):
    output = root / "derivatives/petfit-bayes"
    cli("bids", root, output, "participant", "-j", 1)
    options = ["--occupancy", "base", "block", "--retest", "ses-base", "block", "--json"]
    outcomes = json.loads(cli("bids", root, output, "group", *options).stdout)
    rows = parse_tsv((output / "occupancy.tsv").read_text())
    assert [row["participant_id"] for row in rows] == ["sub-1", "sub-2", "sub-3"]
    assert [float(row["occupancy"]) for row in rows] == pytest.approx([OCCUPANCY] * 3, abs=0.06)
    rows = parse_tsv((output / "retest.tsv").read_text())
    assert [row["pairs"] for row in rows] == ["3"] * 6
    assert outcomes[-2]["warning_codes"] == ["few_pairs"]
    result = cli("bids", root, output, "group", "--retest", "a", "b", code=2)
    assert "['base', 'block']" in result.stderr
