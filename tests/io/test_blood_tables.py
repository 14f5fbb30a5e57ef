"""Blood columns are identified by their names, units and values, and sidecar fields are applied."""

import numpy as np
import pytest
from scipy.signal import lfilter

from petfit import InputError
from petfit.diagnostics import WarningCode
from petfit.io.blood.site import is_venous
from tests.studies import (
    BLOOD_TIME,
    FRAME_END,
    FRAME_START,
    PLASMA,
    WHOLE_BLOOD,
    format_table,
    solve_ode,
)

TAC_TABLE = format_table(
    {"start": FRAME_START, "end": FRAME_END, "a[kBq/mL]": solve_ode(0.3, 0.1)[0]}
)
TAC_FILES = {"a.csv": TAC_TABLE}
BLOOD_COLUMNS = {"time": BLOOD_TIME, "plasma[kBq/mL]": PLASMA, "blood[kBq/mL]": WHOLE_BLOOD}
PARENT_FRACTION = 0.4 + 0.6 * np.exp(-BLOOD_TIME / 900)
FILES_BY_FORMAT = {
    "pyPET": {"b.csv": format_table({"t_AIF [min]": BLOOD_TIME / 60, "AIF [kBq/cc]": PLASMA})},
    "PMOD with starts and ends": {
        "plasma.crv": format_table(
            {
                "start[minutes]": (BLOOD_TIME - 1) / 60,
                "end[Bq/cc]": (BLOOD_TIME + 1) / 60,
                "value": 1e3 * PLASMA,
            },
            "\t",
        )
    },
    "PMOD's plasma fraction": {
        "w.crv": format_table(
            {"sample-time[seconds]": BLOOD_TIME, "whole-blood[kBq/cc]": PLASMA / 1.25}, "\t"
        ),
        "f.crv": "sample-time[minutes]\tplasma-fraction.1[1/1]\n1\t1.25\n90\t1.25\n",
    },
    "DFT": {
        "p.dft": "DFT Plasma\nx1 .\nkBq/ml .\nTime (min) .\n"
        + format_table({"t": BLOOD_TIME / 60, "p": PLASMA}, " ").partition("\n")[2]
    },
    "dashes for units": {
        "b.csv": format_table({"time": BLOOD_TIME, "Cp": PLASMA}).replace("\n", "\ns,-\n", 1)
    },
}


def sample_input_function(dataset):
    """Return the dataset's input function at BLOOD_TIME."""
    return dataset.input_model.input_function.tracer.interpolate(BLOOD_TIME)


@pytest.mark.parametrize("format_name", FILES_BY_FORMAT)
def test_blood_formats_give_same_input_function(read_table, format_name):
    blood_files = FILES_BY_FORMAT[format_name]
    dataset = read_table(TAC_FILES | blood_files, blood=blood_files, no_metabolites=True)
    np.testing.assert_allclose(sample_input_function(dataset), PLASMA, rtol=1e-6, atol=1e-6)


def test_suv_is_accepted_only_if_tissue_and_blood_declare_it(read_table):
    blood_table = format_table({"Time [min]": BLOOD_TIME / 60, "AIF shifted [SUV]": PLASMA})
    dataset = read_table({"a.csv": TAC_TABLE.replace("kBq/mL", "SUV"), "blood.csv": blood_table})
    np.testing.assert_allclose(sample_input_function(dataset), PLASMA, rtol=1e-6, atol=1e-6)
    with pytest.raises(InputError, match="SUV"):
        read_table({"a.csv": TAC_TABLE.replace("[kBq/mL]", ""), "blood.csv": blood_table})


@pytest.mark.parametrize(
    "header, values",
    [
        ("plasma_leucine (nmol/mL)", 300 * PARENT_FRACTION),
        ("plasma_glucose", 5 + PARENT_FRACTION),
        ("venous_plasma_radioactivity", PLASMA / 2),
    ],
)
def test_unrelated_column_is_ignored_with_warning(read_table, header, values):
    dataset = read_table(TAC_FILES | {"blood.csv": format_table(BLOOD_COLUMNS | {header: values})})
    np.testing.assert_allclose(sample_input_function(dataset), PLASMA, rtol=1e-6)
    diagnostic = dataset.log.diagnostics[0]
    assert diagnostic.code == WarningCode.COLUMNS_UNUSED
    assert diagnostic.headers == (header,)


@pytest.mark.parametrize(
    "column", [{"x": PARENT_FRACTION}, {"plasma2": PLASMA}, {"venous_parent": PARENT_FRACTION}]
)
def test_possible_metabolite_column_is_rejected(read_table, column):
    with pytest.raises(InputError, match="may describe metabolites"):
        read_table(TAC_FILES | {"blood.csv": format_table(BLOOD_COLUMNS | column)})


@pytest.mark.parametrize(
    "text, expected",
    [
        ("sub-1_recording-manualvenous_blood.tsv", True),
        ("Drawn from the cubital vein", True),
        ("arterialized venous plasma", True),
        ("Sveinsson.csv", False),
        ("sub-vein_blood.tsv", False),
        ("Plasma after injection into a vein", False),
        ("Radial artery, opposite the vein with the cannula", False),
    ],
)
def test_is_venous_detects_sampling_site(text, expected):
    assert is_venous(text) == expected


@pytest.mark.parametrize(
    "is_declared_corrected, expects_correction, expected_codes",
    [
        (False, True, [WarningCode.RECOVERY_UNCORRECTED]),
        (True, False, []),
        (None, False, [WarningCode.RECOVERY_UNCORRECTED]),
    ],
)
def test_hplc_recovery_is_corrected_once(
    read_table, is_declared_corrected, expects_correction, expected_codes
):
    recovery = 1 - 0.3 * BLOOD_TIME / BLOOD_TIME[-1]
    columns = {"parent_fraction": PARENT_FRACTION, "hplc_recovery_fractions": 0.95 * recovery}
    blood_files = {
        "blood.csv": format_table(BLOOD_COLUMNS | columns),
        "blood.json": {"MetaboliteRecoveryCorrectionApplied": is_declared_corrected},
    }
    dataset = read_table(TAC_FILES | blood_files, parent_fraction="linear")
    expected = PLASMA * PARENT_FRACTION * (recovery if expects_correction else 1)
    np.testing.assert_allclose(sample_input_function(dataset), expected, rtol=1e-6)
    assert [diagnostic.code for diagnostic in dataset.log.diagnostics] == expected_codes


def test_sidecar_dispersion_is_corrected_like_option(read_table):
    time = np.arange(0, 5600, 2.0)
    dispersed = lfilter([0.2], [1, -0.8], np.interp(time, BLOOD_TIME, PLASMA))
    files = TAC_FILES | {"blood.csv": format_table({"time": time, "plasma": dispersed})}

    def read_input(sidecar, **options):
        dataset = read_table(files | {"blood.json": sidecar}, **options)
        return sample_input_function(dataset).tolist()

    sidecar = {"DispersionConstant": 9, "DispersionCorrected": False}
    uncorrected = read_input({})
    assert read_input(sidecar) == read_input({}, dispersion=9) != uncorrected
    assert read_input(sidecar, dispersion=4) == read_input({}, dispersion=4)
    assert read_input(sidecar | {"DispersionCorrected": True}) == uncorrected
    with pytest.raises(InputError, match="DispersionConstant is 900"):
        read_input({"DispersionConstant": 900})
