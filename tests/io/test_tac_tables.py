"""Other programs' tables give the same TACs, and only regions' columns are read as TACs."""

import numpy as np
import pytest

from petfit import InputError
from petfit.diagnostics import WarningCode
from tests.studies import FRAME_DURATION, FRAME_END, FRAME_START, format_table, solve_ode

CORTEX_TAC = solve_ode(0.3, 0.1, vb=0.05)[0]
PONS_TAC = solve_ode(0.2, 0.12, vb=0.03)[0]
MID_TIME = (FRAME_START + FRAME_END) / 2
FRAME_COLUMNS = {"frame_start": FRAME_START, "frame_end": FRAME_END}
TAC_COLUMNS = {"cortex[kBq/mL]": CORTEX_TAC, "pons[kBq/mL]": PONS_TAC}
ACQTIMES = "# Acquisition times (start end)in seconds\n30 # Number of acquisitions\n" + "".join(
    f"{start}\t{end}\n" for start, end in zip(FRAME_START, FRAME_END, strict=True)
)


def format_long_rows(template):
    """Return one line for each region and frame, made from the format string `template`."""
    return "".join(
        template.format(name=name, start=start, end=end, mid=(start + end) / 2, value=value) + "\n"
        for name, tac in (("cortex", CORTEX_TAC), ("pons", PONS_TAC))
        for start, end, value in zip(FRAME_START, FRAME_END, tac, strict=True)
    )


def format_dft(time_title, time_columns, separator):
    """Return the two TACs in the DFT format of the Turku PET Centre."""
    titles = [
        ["DFT1", "cortex", "pons"],
        ["x1", ".", "All"],
        ["kBq/ml", ".", "."],
        [time_title, "9", "."],
    ]
    body = format_table(time_columns | TAC_COLUMNS, separator).partition("\n")[2]
    return "".join(separator.join(row) + "\n" for row in titles) + body + "# a comment\n"


DFT = format_dft("Times (min)", {"s": FRAME_START / 60, "e": FRAME_END / 60}, "  ")
VOISTAT = (
    "# PMOD_VOI_STATISTICS\n# DATA\n// Component [string]\tPatientID [string]\t"
    "VoiName(Region) [string]\tTime [seconds]\tAveraged [kBq/cc]\tSd [kBq/cc]\tVolume [ccm]\n"
) + format_long_rows("a | b\t7_x\t{name}\t{mid}\t{value}\t0.1\t2.5")
LONG_TABLE = "pet\tregion\tvolume_mm3\tframe_start\tframe_end\tframe_mid\tTAC\n" + format_long_rows(
    "sub-1\t{name}\t900\t{start}\t{end}\t{mid}\t{value}"
)
FILES_BY_FORMAT = {
    "DFT": {"a.dft": DFT},
    "DFT with tabs and mid-times": {"a.dft": format_dft("Time (sec)", {"m": MID_TIME}, "\t")},
    "voistat": {"a.voistat": VOISTAT},
    "voistat with acqtimes": {"a.voistat": VOISTAT, "a.acqtimes": ACQTIMES},
    "pyPET": {"a.csv": format_table({"t [min]": (MID_TIME / 60).round(4)} | TAC_COLUMNS)},
    "PETFit, whose unit is not the scan's": {
        "derivatives/petfit/sub-1/sub-1_desc-combinedregions_tacs.tsv": LONG_TABLE,
        "sub-1/pet/sub-1_pet.json": {"Units": "Bq/mL"},
    },
    "a long table with a sidecar": {"a.tsv": LONG_TABLE, "a.json": {"TAC": {"Units": "kBq/mL"}}},
}
NON_TAC_COLUMNS = {
    "decay_factor": CORTEX_TAC + 1,
    "f": 2 ** (MID_TIME / 1222),
    "g": 2 ** (-MID_TIME / 6586),
    "Cortex_SD": CORTEX_TAC / 9,
    "pons sem [kBq/mL]": PONS_TAC / 9,
    "prompts": 1e4 * CORTEX_TAC,
    "rate[kcps]": 3 * CORTEX_TAC,
    "size": np.full_like(MID_TIME, 812),
    "i": np.arange(len(MID_TIME)),
    "centre": MID_TIME / 60,
    "scatter": 0.3 + MID_TIME / 1e5,
}


def make_files(extra_columns):
    """Return a table of the frames, the two TACs and `extra_columns`, by file name."""
    return {"a.csv": format_table(FRAME_COLUMNS | TAC_COLUMNS | extra_columns)}


@pytest.mark.parametrize("format_name", FILES_BY_FORMAT)
def test_table_formats_give_same_tacs(read_table, format_name):
    dataset = read_table(FILES_BY_FORMAT[format_name])
    tacs = dataset.load_tacs()
    assert tacs.domain.row_names == ["cortex", "pons"]
    assert tacs.unit == "kBq/mL"
    np.testing.assert_allclose(tacs.values, [CORTEX_TAC, PONS_TAC], rtol=1e-6)
    np.testing.assert_allclose(tacs.frames.start, FRAME_START, atol=1e-6)
    np.testing.assert_allclose(tacs.frames.end, FRAME_END, atol=1e-6)
    assert not dataset.log.diagnostics


def test_frames_file_that_contradicts_table_gives_warning(read_table):
    shifted_frames = format_table({"start": FRAME_START + 600, "end": FRAME_END + 600})
    files = {"a.voistat": VOISTAT, "f.csv": shifted_frames}
    diagnostic = read_table(files, frames="f.csv", end_time=5000).log.diagnostics[0]
    assert diagnostic.code == WarningCode.FILES_DISAGREE
    assert (diagnostic.frame_number, diagnostic.time) == (1, 7.5)


@pytest.mark.parametrize(
    "times",
    [FRAME_START, FRAME_END, MID_TIME + 5, MID_TIME + 900, MID_TIME + 200 * (MID_TIME > 2000)],
)
def test_time_column_must_hold_mid_times_of_contiguous_frames(read_table, times):
    with pytest.raises(InputError, match="not the middles"):
        read_table({"a.csv": format_table({"time[s]": times} | TAC_COLUMNS)})


@pytest.mark.parametrize(
    "files, cause",
    [
        ({"a.tsv": LONG_TABLE + LONG_TABLE.partition("\n")[2]}, "twice"),
        ({"a.tsv": LONG_TABLE.rpartition("sub-1")[0]}, "differ in their frames"),
        ({"a.tsv": LONG_TABLE.replace("sub-1\tpons", "sub-2\tpons")}, "'sub-1' and 'sub-2'"),
        ({"a.voistat": VOISTAT, "a.acqtimes": ACQTIMES.replace("30 #", "31 #")}, "declares 31"),
        ({"a.dft": DFT.replace("0  0.25  ", "0  ")}, "line 5 has 3 cells"),
        ({"a.voistat": VOISTAT.replace("kBq/cc", "SUV")}, "SUV is not a known unit"),
        (
            {"a.csv": format_table(FRAME_COLUMNS | {"a": np.full_like(MID_TIME, 3)})},
            "'a' .the same in every frame",
        ),
    ],
)
def test_invalid_table_is_rejected_with_cause(read_table, files, cause):
    with pytest.raises(InputError, match=cause):
        read_table(files)


@pytest.mark.parametrize("header", NON_TAC_COLUMNS)
def test_non_tac_column_is_excluded_with_warning(read_table, header):
    dataset = read_table(make_files({header: NON_TAC_COLUMNS[header]}))
    assert dataset.load_tacs().domain.row_names == ["cortex", "pons"]
    diagnostic = dataset.log.diagnostics[0]
    assert diagnostic.code == WarningCode.COLUMNS_UNUSED
    assert list(dict(diagnostic.exclusions)) == [header]


@pytest.mark.parametrize("header", ["MID", "SUB", "PET", "T", "ROI", "SE", "Caudate_h", "vol_1"])
def test_ambiguous_header_over_activity_is_tac(read_table, header):
    dataset = read_table(make_files({header: CORTEX_TAC / 2}))
    np.testing.assert_allclose(dataset.load_tacs().values[2], CORTEX_TAC / 2, rtol=1e-6)
    assert not dataset.log.diagnostics


def test_ambiguous_header_over_times_or_labels_is_not_tac(read_table):
    columns = {"mid": MID_TIME, "sub": np.full_like(MID_TIME, 4), "frame_dur": FRAME_DURATION}
    dataset = read_table(make_files(columns))
    assert len(dataset.load_tacs().values) == 2
    assert not dataset.log.diagnostics
