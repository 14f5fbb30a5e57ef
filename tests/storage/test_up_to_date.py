"""Results are up to date when, and only when, a refit could not differ."""

import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

import petfit
from petfit.storage import software
from petfit.workflows import fit
from tests import studies
from tests.commands import make_run_arguments, read_files, read_reproducible_files
from tests.studies import BLOOD_TIME, FRAME_END, FRAME_START, PLASMA, WHOLE_BLOOD, format_table

TAC = studies.solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)[0]
FRAME_COLUMNS = {"frame_start": FRAME_START, "frame_end": FRAME_END}
COMMAND = ("curves", "tacs.csv", "-o", "out")
# As PMOD saves them, with only their names to say what they hold.
BLOOD_OPTIONS = ("--input", "a_plasma.crv", "--input", "a_blood.crv")
HASHED_MODULE = "estimation/mean_tac.py"


def write_blood(path, activity):
    path.write_text(format_table({"time[s]": BLOOD_TIME, "value": activity}))


@pytest.fixture(scope="module")
def fitted_directory(cli, tmp_path_factory):
    """A table and its blood, with their results in `out`."""
    directory = tmp_path_factory.mktemp("fitted")
    tacs = {"a": TAC, "=b": 0.7 * TAC, "'c": TAC, "empty": 0 * TAC}
    (directory / "tacs.csv").write_text(format_table(FRAME_COLUMNS | tacs))
    write_blood(directory / "a_plasma.crv", PLASMA)
    write_blood(directory / "a_blood.crv", WHOLE_BLOOD)
    options = ["--input", directory / "a_plasma.crv", "--input", directory / "a_blood.crv"]
    cli("curves", directory / "tacs.csv", *options, "-o", directory / "out")
    return directory


@pytest.fixture
def working_directory(fitted_directory, tmp_path, monkeypatch):
    """A copy of the inputs and results, with new timestamps, as the current directory."""
    copy = shutil.copytree(fitted_directory, tmp_path / "moved", copy_function=shutil.copyfile)
    monkeypatch.chdir(copy)
    return copy


@pytest.fixture
def assert_rerun_rejected(cli, working_directory):
    """A function that asserts that a rerun fails and changes no output, and returns its error."""

    def rerun(*options, blood_options=BLOOD_OPTIONS):
        expected_files = read_files(working_directory / "out")
        message = cli(*COMMAND, *blood_options, *options, code=2).stderr
        assert "--overwrite" in message
        assert read_files(working_directory / "out") == expected_files
        return message

    return rerun


@pytest.fixture
def edit_code(tmp_path, monkeypatch):
    """A function that edits a copy of the package, from which the code hash is then computed."""
    package = tmp_path / "petfit"
    shutil.copytree(Path(petfit.__file__).parent, package, ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(software, "PACKAGE_DIRECTORY", package)

    def replace_text(module_path, old, new):
        text = (package / module_path).read_text()
        assert old in text
        (package / module_path).write_text(text.replace(old, new, 1))

    return replace_text


def test_rerun_after_moving_files_prints_saved_results(cli, working_directory, monkeypatch):
    expected_files = read_files(working_directory / "out")
    expected_rows = json.loads(cli("curves", "tacs.csv", *BLOOD_OPTIONS, "--json").stdout)[
        "results"
    ]
    monkeypatch.delattr(fit, "fit_scan")
    Path("a_plasma.crv").rename("b_plasma.crv")
    command = [*COMMAND, "--input", "b_plasma.crv", "--input", "a_blood.crv", "-j", 3]
    result = cli(*command)
    assert "up to date" in result.stderr
    assert result.stdout_bytes == expected_files["results.tsv"]
    actual_rows = json.loads(cli(*command, "--json").stdout)["results"]
    assert json.dumps(actual_rows) == json.dumps(expected_rows)
    assert read_files(working_directory / "out") == expected_files


def test_rerun_rejects_renames_that_swap_plasma_and_blood(assert_rerun_rejected):
    Path("a_plasma.crv").rename("b_blood.crv")
    Path("a_blood.crv").rename("b_plasma.crv")
    blood_options = ("--input", "b_blood.crv", "--input", "b_plasma.crv")
    message = assert_rerun_rejected(blood_options=blood_options)
    assert "stale" in message
    assert "their names" in message


def test_rerun_names_changed_setting_new_sidecar_and_changed_input(assert_rerun_rejected):
    assert "the setting seed was 0 and is now 2" in assert_rerun_rejected("--seed", 2)
    assert "end_time was null and is now 4000.0" in assert_rerun_rejected("--end-time", 4000)
    Path("tacs.json").write_text("{}")
    assert "tacs.json (accompanying file 1) is a new input" in assert_rerun_rejected()
    write_blood(Path("a_blood.crv"), 1.01 * WHOLE_BLOOD)
    assert "a_blood.crv (blood 2) has changed" in assert_rerun_rejected()


def test_rerun_rejects_code_change_that_can_affect_results(edit_code, assert_rerun_rejected):
    edit_code(HASHED_MODULE, "import numpy", "import math\nimport numpy")
    assert "petfit's code has changed" in assert_rerun_rejected()


def test_rerun_ignores_changes_to_comments_report_and_version(cli, working_directory, edit_code):
    edit_code(HASHED_MODULE, '"""', '# A comment.\n\n"""Reworded. ')
    edit_code("report/plotting.py", "import io", "import io\nimport math")
    edit_code("__init__.py", petfit.__version__, "9.9")
    assert "up to date" in cli(*COMMAND, *BLOOD_OPTIONS).stderr


def test_rerun_rejects_other_library_version(assert_rerun_rejected, monkeypatch):
    monkeypatch.setattr(
        software, "version", lambda name: "99" if name == "scipy" else version(name)
    )
    assert f"scipy was {version('scipy')} and is now 99" in assert_rerun_rejected()


@pytest.mark.parametrize("name", ["results.tsv", "report.html", "run.json"])
def test_rerun_preserves_edited_output_of_same_size(assert_rerun_rejected, name):
    path = Path("out", name)
    path.write_bytes(b"5".join(path.read_bytes().rsplit(b"4", 1)))
    assert f"edited or corrupt: {name}" in assert_rerun_rejected()
    Path("out/prior.json").unlink()
    assert name in assert_rerun_rejected()


def test_rerun_restores_missing_output(cli, working_directory, fitted_directory):
    Path("out/results.tsv").unlink()
    cli(*COMMAND, *BLOOD_OPTIONS)
    actual = read_reproducible_files(working_directory / "out")
    assert actual == read_reproducible_files(fitted_directory / "out")


def test_rerun_rejects_images_that_swap_roles(cli, phantom, tmp_path):
    command = [*make_run_arguments(phantom, tmp_path), "--config", "fixed", "--effort", 0.25]
    cli(*command, "--labels", phantom / "true_regions.nii.gz")
    options = ["--mask", phantom / "true_regions.nii.gz", "--labels", phantom / "mask.nii.gz"]
    options += ["--label-names", phantom / "true_regions.tsv"]
    assert "files have changed roles" in cli(*command, *options, code=2).stderr


@pytest.fixture(scope="module")
def fitted_study(cli, tmp_path_factory):
    """Two participants' tables, with their results in `derivatives/fit`."""
    root = tmp_path_factory.mktemp("study")
    (root / "dataset_description.json").write_text("{}")
    blood = {"time[s]": BLOOD_TIME, "AIF[kBq/mL]": PLASMA, "whole_blood[kBq/mL]": WHOLE_BLOOD}
    for label, scale in (("01", 1.0), ("02", 1.1)):
        prefix = root / f"sub-{label}/pet/sub-{label}"
        prefix.parent.mkdir(parents=True)
        columns = FRAME_COLUMNS | {"a[kBq/mL]": scale * TAC}
        Path(f"{prefix}_tacs.tsv").write_text(format_table(columns, "\t"))
        Path(f"{prefix}_recording-manual_blood.tsv").write_text(format_table(blood, "\t"))
    cli("bids", root, root / "derivatives/fit", "participant", "--strict")
    return root


@pytest.fixture
def run_bids(cli, fitted_study, tmp_path, monkeypatch):
    """A function that runs `petfit bids` in a copy of the study, whose original still exists."""
    monkeypatch.chdir(shutil.copytree(fitted_study, tmp_path / "copy"))

    def run(*arguments, code=0):
        return cli("bids", ".", "derivatives/fit", *arguments, "--json", code=code)

    return run


def parse_outcomes(result):
    return {outcome["name"]: outcome for outcome in json.loads(result.stdout)}


def test_copied_study_is_up_to_date(run_bids):
    result = run_bids("participant", "--strict")
    assert [outcome["status"] for outcome in parse_outcomes(result).values()] == ["up to date"] * 2
    assert "stale" not in result.stderr
    assert "stale" not in run_bids("group", "--strict").stderr


@pytest.mark.parametrize(
    "name, text, cause, is_prior_stale",
    [
        ("sub-02_recording-manual_blood.tsv", "6000\t0.1\t0.5\n", "has changed", True),
        ("sub-02_recording-manual_blood.json", "{}", "is a new input", False),
    ],
    ids=["changed", "new"],
)
def test_bids_names_input_that_made_result_stale(run_bids, name, text, cause, is_prior_stale):
    with Path("sub-02/pet", name).open("a") as stream:
        stream.write(text)
    for level, exit_code in (("participant", 2), ("group", 0)):
        result = run_bids(level, code=exit_code)
        outcomes = parse_outcomes(result)
        assert not outcomes["sub-01"]["messages"]
        for phrase in ("stale", name, cause):
            assert phrase in outcomes["sub-02"]["messages"][0]
        assert ("prior for UNKNOWN is stale" in result.stderr) == is_prior_stale
    assert "sub-02: It is stale" in run_bids("group", "--strict", code=3).stderr


def test_code_change_is_qc_issue_for_group_and_error_for_participant(run_bids, edit_code):
    edit_code(HASHED_MODULE, "import numpy", "import math\nimport numpy")
    outcomes = parse_outcomes(run_bids("group", "--strict", code=3))
    assert list(outcomes) == ["sub-01", "sub-02"]
    for outcome in outcomes.values():
        assert outcome["status"] == "fitted"
        assert "code has changed" in outcome["messages"][0]
    run_bids("group")
    message = run_bids("participant", code=2).stderr
    assert "priors: holds stale" in message
    assert "code has changed" in message
    assert "Learning" in run_bids("participant", "--overwrite").stderr
    run_bids("group", "--strict")


def test_bids_preserves_edited_prior_and_table(run_bids):
    (prior_path,) = Path().glob("derivatives/fit/priors/*prior.json")
    (table_path,) = Path().glob("derivatives/fit/sub-01/pet/*kinpar.tsv")
    for path in (table_path, prior_path):
        original_stat = path.stat()
        edited_content = path.read_bytes().replace(b"1", b"2")
        path.write_bytes(edited_content)
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
        assert f"edited or corrupt: {path.name}" in run_bids("participant", code=2).stderr
        assert path.read_bytes() == edited_content
    assert parse_outcomes(run_bids("group"))["sub-01"]["status"] == "stale"
