"""`--strict`, which turns blocking warnings into exit code 3."""

import json

import pytest
from msgspec import structs

from petfit.diagnostics import WarningCode
from petfit.storage.manifest import read_manifest
from petfit.storage.run_record import RunRecord
from tests import studies
from tests.commands import make_run_arguments

FAST_OPTIONS = ("--config", "fixed", "--effort", 0.25, "-j", 1)


@pytest.fixture(scope="module")
def plasma_only(phantom, tmp_path_factory):
    """The phantom's blood file, without its whole-blood column."""
    path = tmp_path_factory.mktemp("blood") / "plasma.csv"
    lines = (phantom / "blood.csv").read_text().splitlines()
    path.write_text("\n".join(line.rpartition(",")[0] for line in lines))
    return path


@pytest.fixture(scope="module")
def failed_run(cli, phantom, plasma_only, tmp_path_factory):
    """The arguments, output directory and result of a run that failed --strict."""
    output = tmp_path_factory.mktemp("results")
    arguments = [*make_run_arguments(phantom, output, blood=plasma_only), *FAST_OPTIONS, "--json"]
    return arguments, output, cli(*arguments, "--strict", code=3)


def get_blocking_codes(record):
    return {diagnostic.code for diagnostic in record.blocking_warnings}


def test_all_warnings_block_except_automatic_mask_and_rare_flags(failed_run):
    _, output, _ = failed_run
    record = structs.replace(
        read_manifest(output / "run.json", RunRecord),
        warnings=list(WarningCode),
        warning_codes=list(WarningCode),
        flagged_count=60,  # 5% of the voxels
    )
    non_blocking_codes = set(WarningCode) - get_blocking_codes(record)
    assert non_blocking_codes == {WarningCode.MASK_MADE, WarningCode.FLAGGED}
    assert WarningCode.FLAGGED in get_blocking_codes(structs.replace(record, flagged_count=61))


def test_strict_run_exits_3_after_writing_and_when_up_to_date(cli, failed_run):
    arguments, _, first = failed_run
    second = cli(*arguments, "--strict", code=3)
    assert "up to date" in second.stderr
    assert cli(*arguments).stdout == second.stdout == first.stdout
    record = json.loads(first.stdout)
    message = record["warnings"][record["warning_codes"].index("no_whole_blood")]
    assert f"unreliable:\n  no_whole_blood: {message}" in second.stderr


def test_strict_check_fails_only_for_blocking_warning(cli, phantom, plasma_only):
    command = ["check", phantom / "scan.nii.gz", "--strict", "--json", "--input"]
    record = json.loads(cli(*command, phantom / "blood.csv").stdout)
    assert record["warning_codes"] == ["mask_made"]
    record = json.loads(cli(*command, plasma_only, code=3).stdout)
    assert "no_whole_blood" in record["warning_codes"]


@pytest.fixture
def tac_table(tmp_path):
    """The only table of a study in tmp_path/study, whose blood file has no whole blood."""
    directory = tmp_path / "study/sub-01/pet"
    directory.mkdir(parents=True)
    tac, _ = studies.solve_ode(0.3, 0.15, vb=0.05)
    columns_by_suffix = {
        "tacs": {"frame_start": studies.FRAME_START, "frame_end": studies.FRAME_END, "a": tac},
        "recording-manual_blood": {"time": studies.BLOOD_TIME, "AIF": studies.PLASMA},
    }
    for suffix, columns in columns_by_suffix.items():
        (directory / f"sub-01_{suffix}.tsv").write_text(studies.format_table(columns, "\t"))
    return directory / "sub-01_tacs.tsv"


@pytest.mark.parametrize("level", ["prepare", "participant"])
def test_strict_bids_names_scan_with_blocking_warning(cli, tac_table, tmp_path, level):
    command = ["bids", tmp_path / "study", tmp_path / "out", level, "--json", *FAST_OPTIONS]
    result = cli(*command, "--strict", code=3)
    (outcome,) = json.loads(result.stdout)
    assert "no_whole_blood" in outcome["warning_codes"]
    assert "sub-01: No whole blood" in result.stderr
    assert cli(*command).stdout


def test_strict_curves_prints_table_before_failing(cli, tac_table):
    assert cli("curves", tac_table, "--strict", *FAST_OPTIONS, code=3).stdout.startswith("curve")
