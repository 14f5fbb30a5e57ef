"""Each way of storing one study's data gives that study's V_D, or an error that names the cause."""

import io
import json
from typing import NamedTuple

import numpy as np
import openpyxl
import pytest
from scipy.signal import lfilter

from petfit.diagnostics import WarningCode
from petfit.io.dataset import read_table_dataset
from petfit.io.settings import make_request
from tests.studies import (
    BLOOD_TIME,
    FRAME_DURATION,
    FRAME_END,
    FRAME_START,
    PLASMA,
    WHOLE_BLOOD,
    format_table,
    solve_ode,
)

TAC, VD = solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)
DECAY_CONSTANT = np.log(2) / (20.364 * 60)  # of C-11, per second
DECAYED_TAC = (
    TAC
    * (np.exp(-DECAY_CONSTANT * FRAME_START) - np.exp(-DECAY_CONSTANT * FRAME_END))
    / (DECAY_CONSTANT * FRAME_DURATION)
)
FRAME_COLUMNS = {"frame_start": FRAME_START, "frame_end": FRAME_END}
TAC_FILES = {"curves.csv": format_table(FRAME_COLUMNS | {"cortex": TAC})}

BLOOD_COLUMNS = {"time": BLOOD_TIME, "plasma": PLASMA, "whole_blood": WHOLE_BLOOD}
BLOOD_TABLE = format_table(BLOOD_COLUMNS)
BLOOD_FILES = {"blood.csv": BLOOD_TABLE}
# It rises, and then falls.
PARENT_FRACTION = 0.25 + 0.5 * (1 + BLOOD_TIME / 400) * np.exp(-BLOOD_TIME / 600)
TOTAL_PLASMA = PLASMA / PARENT_FRACTION
EMPTY_COLUMN = np.full_like(BLOOD_TIME, np.nan)
ALL_ROWS = np.arange(len(BLOOD_TIME))
SHUFFLED_ROWS = np.random.default_rng(0).permutation(np.r_[ALL_ROWS, 20, 60])  # two are repeated
IS_MANUAL = BLOOD_TIME >= 180
IS_HPLC_SAMPLE = np.isin(ALL_ROWS, [5, 30, 48, 52, 56, 59, 62, 65, 67, 69])

# Clean files give V_D 0.01% high, with an SD of 0.01% over seeds, and most variants add no error.
CLEAN_TOLERANCE = 0.001
# The others have the same bias with every seed: 0.13 to 0.14% from a smoothed parent fraction,
# and 0.48 to 0.64% from an early plasma curve that has to be derived from whole blood.
SMOOTHED_FRACTION_TOLERANCE = 0.002


class Variant(NamedTuple):
    """The files of the study in one layout, and the expected outcome of reading them."""

    files: dict  # by name; the first is the TAC table
    expected_step: str = ""  # part of the description of a processing step
    expected_warning: dict | None = None  # attributes of a Diagnostic
    vd_tolerance: float = CLEAN_TOLERANCE  # relative


def format_rows(rows, **columns):
    """Return a blood table of the samples that the mask or indices `rows` select."""
    selected_columns = {name: values[rows] for name, values in columns.items()}
    return format_table({"time[s]": BLOOD_TIME[rows]} | selected_columns)


def format_manual_rows(rows):
    return format_rows(rows, Cp=PLASMA, Cb=WHOLE_BLOOD)


def make_files(**blood_columns):
    """Return the study's two tables, with `blood_columns` added to the blood or replacing some."""
    return TAC_FILES | {"blood.csv": format_table(BLOOD_COLUMNS | blood_columns)}


def make_workbook(*sheets):
    """Return an Excel file with a titled sheet for each dictionary of columns."""
    workbook = openpyxl.Workbook()
    for columns in sheets:
        sheet = workbook.create_sheet()
        for row in [["Arterial samples"], [], list(columns), *zip(*columns.values(), strict=True)]:
            sheet.append(row)
    stream = io.BytesIO()
    workbook.save(stream)
    return stream.getvalue()


def make_bids_files(plasma=TOTAL_PLASMA, tracer="PBR28", **extra_columns):
    """Return TACs in a derivative, with their unit in an inherited sidecar, and raw blood."""
    columns = {
        "time": BLOOD_TIME,
        "plasma_radioactivity": plasma,
        "whole_blood_radioactivity": WHOLE_BLOOD,
    }
    blood_sidecar = {name: {"Units": "kBq/mL"} for name in list(columns)[1:]}
    tac_table = format_table(FRAME_COLUMNS | {"a": 1000 * TAC}, "\t")
    venous_table = format_table(columns | {"time": BLOOD_TIME + 9}, "\t")
    return {
        "derivatives/prep/sub-1/sub-1_desc-a_tacs.tsv": tac_table,
        "pet.json": json.dumps({"Units": "Bq/mL", "TracerName": tracer}),
        "dataset_description.json": "{}",
        "sub-1/pet/sub-1_pet.json": '{"ScanStart": 30, "InjectionStart": 165}',
        "sub-1/pet/sub-1_recording-manual_blood.tsv": format_table(columns | extra_columns, "\t"),
        "sub-1/pet/sub-1_recording-manualvenous_blood.tsv": venous_table,
        "sub-1/pet/sub-2_recording-manual_blood.tsv": "another subject",
        "blood.json": json.dumps(blood_sidecar),
    }


SPARSE_FRACTION_FILES = make_files(
    plasma=TOTAL_PLASMA,
    parent_fraction=np.where(IS_HPLC_SAMPLE, PARENT_FRACTION, np.where(BLOOD_TIME, np.nan, 0)),
)
DECAYED_TAC_FILES = {
    "curves.csv": format_table(FRAME_COLUMNS | {"a": DECAYED_TAC}),
    "curves.json": '{"ImageDecayCorrected": false, "TracerRadionuclide": "11C"}',
}
VARIANTS = {
    "sparse parent fraction": Variant(
        SPARSE_FRACTION_FILES, "fitted to 10 samples", vd_tolerance=SMOOTHED_FRACTION_TOLERANCE
    ),
    "percent": Variant(
        make_files(plasma=TOTAL_PLASMA, parent_fraction=100 * PARENT_FRACTION),
        "percentage",
        vd_tolerance=SMOOTHED_FRACTION_TOLERANCE,
    ),
    "autosampler and manual": Variant(
        TAC_FILES
        | {
            "auto.csv": format_rows(~IS_MANUAL, blood=WHOLE_BLOOD),
            "manual.csv": format_manual_rows(BLOOD_TIME > 170),
        },
        "come from whole blood",
        vd_tolerance=0.0075,
    ),
    "miscalibrated autosampler": Variant(
        TAC_FILES
        | {
            "auto.csv": format_rows(~IS_MANUAL, blood=0.7 * WHOLE_BLOOD),
            "manual.csv": format_manual_rows(
                (BLOOD_TIME > 120) & (IS_MANUAL | (BLOOD_TIME % 20 == 0))
            )
            + "0,0,0\n",
        },
        expected_warning={
            "code": WarningCode.BLOOD_FILES_DIFFER,
            "factor": pytest.approx(1.429, abs=0.0005),
        },
        vd_tolerance=0.006,
    ),
    "autosampler dropout at a manual sample": Variant(
        TAC_FILES
        | {
            "auto.csv": format_rows(
                ~IS_MANUAL, blood=WHOLE_BLOOD * np.where(BLOOD_TIME == 140, 0.4, 1)
            ),
            "manual.csv": format_manual_rows(IS_MANUAL | (BLOOD_TIME == 140)),
        },
        "come from whole blood",
        vd_tolerance=0.006,
    ),
    "NumPy header and footnote": Variant(
        TAC_FILES
        | {"blood.csv": "# " + BLOOD_TABLE.replace("plasma", "Cp_kBq_ml") + "Counted twice\n"},
        "gives plasma, whole blood",
    ),
    "missing-value code": Variant(
        make_files(plasma=np.where(BLOOD_TIME[-4] == BLOOD_TIME, -1, PLASMA)), "not measured"
    ),
    "mistyped time": Variant(
        make_files(time=np.where(ALL_ROWS == 9, 360.0, BLOOD_TIME)),
        expected_warning={"code": WarningCode.BLOOD_TIME_TYPO, "line_number": 11},
    ),
    "mistyped time in the last row": Variant(
        make_files(time=np.append(BLOOD_TIME[:-1], 56)),
        expected_warning={"code": WarningCode.BLOOD_TIME_TYPO, "line_number": 71},
    ),
    "FDG with an empty parent fraction": Variant(
        make_bids_files(PLASMA, "FDG", metabolite_parent_fraction=EMPTY_COLUMN), "used as it is"
    ),
    "PMOD blood": Variant(
        TAC_FILES
        | {
            "WholeBlood.bld": format_table(
                {"sample-time[minutes]": BLOOD_TIME / 60, "value[kBq/cc]": WHOLE_BLOOD}, "\t"
            ),
            "PlasmaWholeBloodRatio.txt": format_rows(
                BLOOD_TIME > 12, **{"value[kBq/cc]": TOTAL_PLASMA / (WHOLE_BLOOD + 1e-9)}
            ),
            "parent.txt": format_rows(IS_HPLC_SAMPLE, **{"parent-fraction[1/1]": PARENT_FRACTION}),
        },
        "plasma-to-blood ratio",
        vd_tolerance=SMOOTHED_FRACTION_TOLERANCE,
    ),
    "PMOD TACs": Variant(
        {
            "a.tac": format_table(
                {"start[minutes]": FRAME_START / 60, "end[Bq/cc]": FRAME_END / 60, "a": 1e3 * TAC},
                "\t",
            ),
            "blood.csv": format_table(
                {"time": BLOOD_TIME, "plasma[kBq/cc]": PLASMA, "blood[kBq/cc]": WHOLE_BLOOD}
            ),
        },
        "from kBq/mL to Bq/mL",
    ),
    "unsorted and repeated": Variant(
        TAC_FILES | {"blood.csv": format_manual_rows(SHUFFLED_ROWS)}, "sorted"
    ),
    "padding": Variant(
        TAC_FILES | {"blood.csv": BLOOD_TABLE + "5700,0,0\n0,0,0\n0,0,0\n"}, "not measured"
    ),
    "short blood": Variant(
        TAC_FILES | {"blood.csv": format_manual_rows(BLOOD_TIME < 4900)},
        expected_warning={"code": WarningCode.BLOOD_EXTRAPOLATED},
    ),
    "spreadsheet": Variant(TAC_FILES | {"blood.bld": make_workbook(BLOOD_COLUMNS)}),
    "units row": Variant(
        TAC_FILES
        | {
            "blood.csv": format_table(BLOOD_COLUMNS | {"time": BLOOD_TIME / 60}).replace(
                "\n", "\nmin,,\n", 1
            )
        },
        "in min, as stated",
    ),
    "BIDS": Variant(
        make_bids_files(metabolite_parent_fraction=PARENT_FRACTION),
        "from kBq/mL to Bq/mL",
        vd_tolerance=SMOOTHED_FRACTION_TOLERANCE,
    ),
    "BIDS FDG": Variant(make_bids_files(PLASMA, "[18F]FDG"), "used as it is"),
    "sidecar declares no decay correction": Variant(
        DECAYED_TAC_FILES | BLOOD_FILES, "decay of C11"
    ),
    "later decay reference": Variant(
        {
            "curves.csv": format_table(FRAME_COLUMNS | {"a": TAC * np.exp(-DECAY_CONSTANT * 300)}),
            "curves.json": '{"ImageDecayCorrectionTime": 300, "TracerRadionuclide": "C11"}',
            "blood.csv": BLOOD_TABLE,
        },
        "decay reference from 300 s",
    ),
    "gaps and an empty first frame": Variant(
        {
            "curves.csv": format_table(
                {"start": [0, *FRAME_START[::2]], "end": [0, *FRAME_END[::2]], "a": [0, *TAC[::2]]}
            ),
            "blood.csv": BLOOD_TABLE,
        },
        "left out, counting from 1: 1.",
    ),
}
INVALID_FILES_BY_CAUSE = {
    "no parent fraction": make_bids_files(),
    "metabolites' fraction": make_files(parent_fraction=1 - np.exp(-BLOOD_TIME / 900)),
    "has no values": make_files(parent_fraction=EMPTY_COLUMN),
    "neither 0 to 1 nor a percentage": make_files(parent_fraction=WHOLE_BLOOD / 10),
    "includes metabolites": make_bids_files(AIF=EMPTY_COLUMN),
    "may describe metabolites": make_files(plasma=TOTAL_PLASMA, Cp_corr=PLASMA),
    "then jumps to": make_files(
        parent_fraction=np.where((BLOOD_TIME > 2000) & (BLOOD_TIME < 4500), 0.7, PARENT_FRACTION)
    ),
    "too few for a scan": make_files(
        parent_fraction=np.where(BLOOD_TIME > 1500, PARENT_FRACTION, np.nan)
    ),
    "where they meet": TAC_FILES
    | {
        "auto.csv": format_rows(~IS_MANUAL, blood=1.5 * WHOLE_BLOOD),
        "manual.csv": format_manual_rows(IS_MANUAL),
    },
    "Name it plasma": TAC_FILES | {"plasma_corrected.txt": format_rows(ALL_ROWS, value=PLASMA)},
    "whether its times are minutes": TAC_FILES
    | {"blood.csv": format_table({"time[s]": BLOOD_TIME / 60, "Cp": PLASMA})},
    "peak was missed": TAC_FILES
    | {"blood.csv": format_rows((BLOOD_TIME == 0) | (BLOOD_TIME > 120), Cp=PLASMA)},
    "never above zero": make_files(plasma=0 * PLASMA, whole_blood=0 * WHOLE_BLOOD),
    "there is no plasma": TAC_FILES | {"blood.csv": format_rows(ALL_ROWS, blood=WHOLE_BLOOD)},
    "named as venous": TAC_FILES | {"venous.csv": BLOOD_TABLE},
    "names more than one scan": make_files(subject=1 + (BLOOD_TIME > 99)),
    "several scans": TAC_FILES
    | {
        "blood.csv": BLOOD_TABLE
        + format_rows(BLOOD_TIME < 99, a=3 * PLASMA, b=WHOLE_BLOOD).partition("\n")[2]
    },
    "times apart": make_files() | {"more.csv": format_rows(IS_MANUAL, plasma=1000 * PLASMA)},
    "times whole blood": make_files(whole_blood=1000 * WHOLE_BLOOD),
    "does not say what it holds": TAC_FILES | {"a.bld": format_rows(ALL_ROWS, value=PLASMA)},
    "2 sheets": TAC_FILES | {"blood.xlsx": make_workbook(BLOOD_COLUMNS, BLOOD_COLUMNS)},
    "no known isotope": make_files() | {"curves.json": '{"ImageDecayCorrected": "false"}'},
    "no blood": TAC_FILES,
    "in the order of time": {
        "curves.csv": format_table({"start": FRAME_START[::-1], "end": FRAME_END[::-1], "a": TAC}),
        "blood.csv": BLOOD_TABLE,
    },
    "more rows than the limit": TAC_FILES | {"blood.csv": "time,plasma\n" + "1,1\n" * 200_005},
}


def write_files(directory, files):
    """Write `files`, and return the path of the TAC table and those to give with --input."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    table_path, *other_paths = (directory / name for name in files)
    # Sidecars and BIDS blood files are found by their names.
    blood_paths = [
        path for path in other_paths if path.suffix != ".json" and "_blood" not in path.name
    ]
    return table_path, tuple(blood_paths)


def assert_has_warning(directory, files, **expected):
    """Assert that reading `files` gives a Diagnostic with the `expected` attributes."""
    table_path, blood_paths = write_files(directory, files)
    dataset = read_table_dataset(table_path, make_request(blood=blood_paths))
    assert expected in [
        {name: getattr(diagnostic, name, None) for name in expected}
        for diagnostic in dataset.log.diagnostics
    ]


def get_vd(record):
    return record["results"][0]["vd"]


@pytest.fixture
def run_curves(cli, tmp_path):
    """A function that writes `files`, and returns the result of `petfit curves --json` on them."""

    def write_and_run(files, *options, code=0):
        table_path, blood_paths = write_files(tmp_path, files)
        input_options = [word for path in blood_paths for word in ("--input", path)]
        return cli("curves", table_path, *input_options, *options, "--json", code=code)

    return write_and_run


@pytest.fixture
def fit_files(run_curves):
    """Like `run_curves`, but the function returns the parsed JSON record."""
    return lambda *arguments: json.loads(run_curves(*arguments).stdout)


@pytest.fixture
def exact_input_options(tmp_path):
    """Options that take the input as exact, so that V_D shows any change that reading makes."""
    (tmp_path / "exact.toml").write_text("shared_errors = false")
    return "--config", tmp_path / "exact.toml"


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_true_vd_and_reports_processing(
    fit_files, exact_input_options, tmp_path, name
):
    variant = VARIANTS[name]
    record = fit_files(variant.files, *exact_input_options)
    assert get_vd(record) == pytest.approx(VD, rel=variant.vd_tolerance)
    assert variant.expected_step in " ".join(record["applied"])
    if variant.expected_warning:
        assert variant.expected_warning["code"] in record["warning_codes"]
        assert_has_warning(tmp_path, variant.files, **variant.expected_warning)


def test_clean_tolerance_detects_slight_miscalibration(fit_files, exact_input_options):
    record = fit_files(make_files(plasma=1.003 * PLASMA), *exact_input_options)
    assert get_vd(record) != pytest.approx(VD, rel=CLEAN_TOLERANCE)


def test_decay_is_corrected_once_if_option_and_sidecar_both_require_it(fit_files):
    decay = np.exp(-DECAY_CONSTANT * BLOOD_TIME)
    files = make_files(plasma=PLASMA * decay, whole_blood=WHOLE_BLOOD * decay) | DECAYED_TAC_FILES
    record = fit_files(files, "--not-decay-corrected", "both")
    assert get_vd(record) == pytest.approx(VD, rel=CLEAN_TOLERANCE)


def test_excluded_frames_do_not_affect_vd(fit_files):
    is_corrupt = (FRAME_END > 4000) | (np.arange(len(FRAME_END)) == 2)
    tac_table = format_table(FRAME_COLUMNS | {"a": np.where(is_corrupt, 99, TAC)})
    options = ["--exclude-frames", "3", "--end-time", 4000, "--errors", "normal"]
    record = fit_files({"curves.csv": tac_table} | BLOOD_FILES, *options)
    assert get_vd(record) == pytest.approx(VD, rel=CLEAN_TOLERANCE)


def test_short_blood_is_rejected_unless_scan_is_truncated_or_blood_extended(run_curves, fit_files):
    files = TAC_FILES | {"blood.csv": format_manual_rows(BLOOD_TIME < 3000)}
    assert "--end-time" in run_curves(files, code=2).stderr
    # The shorter scan gives V_D 0.33% high, with an SD of 0.05%.
    assert get_vd(fit_files(files, "--end-time", 3000)) == pytest.approx(VD, rel=0.006)
    assert WarningCode.BLOOD_EXTRAPOLATED in fit_files(files, "--extend-blood")["warning_codes"]


def test_dispersion_option_recovers_plasma(run_curves, tmp_path):
    time = np.arange(0, 5600, 1.0)
    pole = np.exp(-1 / 10)  # of a dispersion with a time constant of 10 s

    def disperse_samples(values):
        return lfilter([(1 - pole) / 2] * 2, [1, -pole], np.interp(time, BLOOD_TIME, values))

    def compute_max_error(sample_time, plasma):
        return np.abs(plasma - np.interp(sample_time, BLOOD_TIME, PLASMA)).max()

    dispersed_plasma = disperse_samples(PLASMA)
    files = make_files(
        time=time, plasma=dispersed_plasma, whole_blood=disperse_samples(WHOLE_BLOOD)
    )
    run_curves(files, "--dispersion", 10, "-o", tmp_path / "output")
    saved_input = np.loadtxt(tmp_path / "output/input_function.tsv", skiprows=1)
    assert compute_max_error(time, dispersed_plasma) > 0.3 * PLASMA.max()
    assert compute_max_error(saved_input[:, 0], saved_input[:, 1]) < 0.04 * PLASMA.max()


def test_parent_fraction_with_late_first_sample_starts_at_one(fit_files, tmp_path):
    parent_fraction = 0.15 + 0.85 / (1 + (BLOOD_TIME / 480) ** 1.8)
    is_measured = IS_HPLC_SAMPLE & (BLOOD_TIME > 700)
    files = make_files(
        plasma=PLASMA / parent_fraction,
        parent_fraction=np.where(is_measured, parent_fraction, np.nan),
    )
    record = fit_files(files)
    # Interpolating the first 12 minutes leaves V_D 1.8% low, with an SD of 0.04%.
    assert get_vd(record) == pytest.approx(VD, rel=0.021)
    assert WarningCode.FRACTION_EXTRAPOLATED in record["warning_codes"]
    first_sample_time = pytest.approx(BLOOD_TIME[is_measured][0])
    assert_has_warning(tmp_path, files, first_sample_time=first_sample_time)


def test_blood_time_unit_is_inferred_despite_early_end_time(fit_files):
    record = fit_files(make_files(time=BLOOD_TIME / 60), "--end-time", 1800)
    assert "in minutes" in " ".join(record["applied"])


def test_saved_input_function_reproduces_vd(fit_files, exact_input_options, tmp_path):
    expected = fit_files(SPARSE_FRACTION_FILES, *exact_input_options, "-o", tmp_path / "output")
    saved_input = (tmp_path / "output/input_function.tsv").read_text()
    actual = fit_files(TAC_FILES | {"saved.tsv": saved_input}, *exact_input_options)
    assert get_vd(actual) == pytest.approx(get_vd(expected), rel=1e-4)


def test_no_metabolites_option_accepts_total_plasma(fit_files):
    record = fit_files(make_bids_files(PLASMA), "--no-metabolites")
    assert get_vd(record) == pytest.approx(VD, rel=CLEAN_TOLERANCE)


@pytest.mark.parametrize("cause", INVALID_FILES_BY_CAUSE)
def test_invalid_files_are_rejected_with_cause(run_curves, cause):
    assert cause in run_curves(INVALID_FILES_BY_CAUSE[cause], code=2).stderr
