"""`petfit curves`, which fits a table of regional TACs."""

import json
import re

import numpy as np
import pytest

from tests import studies
from tests.commands import parse_tsv
from tests.studies import (
    BLOOD_TIME,
    FRAME_DURATION,
    FRAME_END,
    FRAME_START,
    PLASMA,
    WHOLE_BLOOD,
    format_table,
)

TAC, VD = studies.solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)
FRAMES = {"frame_start": FRAME_START, "frame_end": FRAME_END}
TAC_TABLE = format_table({**FRAMES, "cortex": TAC})
BLOOD_TABLE = format_table({"time": BLOOD_TIME, "plasma": PLASMA, "whole_blood": WHOLE_BLOOD})
# Without noise, V_D errs by about 0.01%, and by as much again from seed to seed.
EXPECTED_VD = pytest.approx(VD, rel=0.001)
FAST_OPTIONS = ("--config", "fixed", "--delay", 0, "--effort", 0.25)


@pytest.fixture
def run_curves(cli, tmp_path):
    """A function that writes the two tables and runs `petfit curves` on them."""

    def invoke(*options, tacs=TAC_TABLE, blood=BLOOD_TABLE, code=0):
        (tmp_path / "curves.csv").write_text(tacs, encoding="utf-8")
        (tmp_path / "blood.csv").write_text(blood, encoding="utf-8")
        paths = [tmp_path / "curves.csv", "--input", tmp_path / "blood.csv"]
        return cli("curves", *paths, *options, code=code)

    return invoke


def parse_first_vd(result):
    """Return the V_D in the first row that the command printed."""
    return float(parse_tsv(result.stdout)[0]["vd"])


def test_curves_writes_one_row_per_tac(run_curves, tmp_path):
    tacs = format_table({**FRAMES, "Putamen (left)": TAC, "=1+1": TAC, "empty": 0 * TAC})
    result = run_curves("-o", tmp_path / "out", tacs=tacs)
    putamen, formula, empty = parse_tsv(result.stdout)
    assert (putamen["curve"], formula["curve"]) == ("Putamen (left)", "'=1+1")
    assert {"vd_by_order_1", "order_probabilities_2", "log_evidence_3", "vb"} <= putamen.keys()
    assert (empty["vd"], empty["model_order"], empty["flags"]) == ("NaN", "0", "1")
    assert (tmp_path / "out" / "results.tsv").read_text() == result.stdout
    record = json.loads(run_curves("--json", *FAST_OPTIONS, tacs=tacs).stdout)
    assert record["results"][2]["vd"] is None


def test_curves_reads_standard_input(cli, run_curves, tmp_path):
    expected = run_curves(*FAST_OPTIONS)
    actual = cli("curves", "-", "--input", tmp_path / "blood.csv", *FAST_OPTIONS, stdin=TAC_TABLE)
    assert actual.stdout == expected.stdout


EQUIVALENT_TABLES = {
    "tabs and minutes": {
        "blood": format_table(
            {"Time (min)": BLOOD_TIME / 60, "Cp": PLASMA, "CB": WHOLE_BLOOD}, "\t"
        )
    },
    "AIF beside plasma": {
        "blood": format_table(
            {
                "time": BLOOD_TIME / 60,
                "AIF": PLASMA,
                "plasma": 9 * WHOLE_BLOOD,
                "blood": WHOLE_BLOOD,
            }
        )
    },
    "mixed time units": {
        "tacs": format_table(
            {"frame_start[min]": FRAME_START / 60, "duration[s]": FRAME_DURATION, "a": TAC}
        )
    },
    "mixed activity units": {
        "tacs": format_table({**FRAMES, "a[Bq/mL]": 1000 * TAC}),
        "blood": format_table(
            {"time": BLOOD_TIME, "Cp (kBq/cc)": PLASMA, "Cb [µCi/mL]": WHOLE_BLOOD / 37}
        ),
    },
}


@pytest.mark.parametrize("case", EQUIVALENT_TABLES)
def test_curves_accepts_other_headers_and_units(run_curves, case):
    assert parse_first_vd(run_curves(**EQUIVALENT_TABLES[case])) == EXPECTED_VD


def test_curves_takes_units_from_sidecar_and_option(run_curves, tmp_path):
    (tmp_path / "blood.json").write_text('{"plasma": {"Units": "kBq/mL"}, "time": {"Units": "s"}}')
    tacs = format_table({**FRAMES, "a": TAC * 1000 / 37})
    assert parse_first_vd(run_curves("--tissue-unit", "nCi/cc", tacs=tacs)) == EXPECTED_VD


def test_curves_multiplies_total_plasma_by_parent_fraction(run_curves):
    fraction = 0.3 + 0.7 * np.exp(-BLOOD_TIME / 1500)
    columns = {"time": BLOOD_TIME, "plasma": PLASMA / fraction, "blood": WHOLE_BLOOD}
    result = run_curves(blood=format_table(columns | {"parent_fraction[%]": 100 * fraction}))
    # Smoothing the fraction adds an error of 0.13%.
    assert parse_first_vd(result) == pytest.approx(VD, rel=0.002)


def test_options_override_settings_file(run_curves, tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text('errors = "normal"\nseed = 4\n')
    settings = json.loads(run_curves("--config", path, "--seed", 5, "--json").stdout)["settings"]
    assert (settings["errors"], settings["seed"]) == ("normal", 5)


def test_curves_rejects_unknown_setting(run_curves, tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text("sed = 4\n")
    assert "unknown field `sed`" in run_curves("--config", path, code=2).stderr


INVALID_TABLES = {
    "no parent fraction": {"blood": BLOOD_TABLE.replace("plasma", "plasma_radioactivity")},
    "may describe metabolites": {"blood": BLOOD_TABLE.replace("whole_blood", "metab")},
    "name the same quantity": {"blood": BLOOD_TABLE.replace("whole_blood", "Cp")},
    "Check the time units": {"blood": BLOOD_TABLE.replace("time", "time[min]")},
    "not a known unit": {"blood": BLOOD_TABLE.replace("plasma", "plasma[cps]")},
    "no header row": {"blood": BLOOD_TABLE.partition("\n")[2]},
    "neither as seconds": {"blood": format_table({"time": BLOOD_TIME / 8, "plasma": PLASMA})},
    "may be minutes": {
        "tacs": format_table({"start": FRAME_START / 60, "end": FRAME_END / 60, "a": TAC})
    },
    "hold end times": {
        "tacs": format_table({"start": FRAME_START, "duration": FRAME_END, "a": TAC})
    },
    "no curves": {"tacs": format_table(FRAMES)},
}


@pytest.mark.parametrize("cause", INVALID_TABLES)
def test_curves_rejects_invalid_table(run_curves, cause):
    result = run_curves(**INVALID_TABLES[cause], code=2)
    assert cause in result.stderr
    assert result.stdout == ""


def test_scan_option_selects_rows_of_study_tables(cli, shared, tmp_path):
    study_tacs = shared / "data/pbr28/pbr28_tacdata.csv"
    study_blood = shared / "data/pbr28/pbr28_blooddata.csv"

    def run_fast(tacs, blood, *options, code=0):
        return cli("curves", tacs, "--input", blood, *FAST_OPTIONS, *options, code=code)

    def extract_scan(path):
        lines = path.read_text().splitlines(keepends=True)
        scan_lines = [line for line in lines if line.startswith(("PET,", "rwrd_2,"))]
        (tmp_path / path.name).write_text("".join(scan_lines))
        return tmp_path / path.name

    expected = run_fast(extract_scan(study_tacs), extract_scan(study_blood)).stdout
    assert run_fast(study_tacs, study_blood, "--scan", "rwrd_2").stdout == expected
    assert "--scan" in run_fast(study_tacs, study_blood, code=2).stderr
    result = run_fast(study_tacs, study_blood, "--scan", "rwrd", code=2)
    assert "no rows for the scan 'rwrd'" in result.stderr

    # A spreadsheet's merged cells leave each scan's name in its first row only.
    merged_blood = tmp_path / "merged.csv"
    merged_blood.write_text(re.sub(r"(?m)^\w+_\d(?=,(?!0,))", "", study_blood.read_text()))
    assert merged_blood.read_text().count("rwrd_2") == 1
    assert run_fast(study_tacs, merged_blood, "--scan", "rwrd_2").stdout == expected
