"""The runs of one injection give the TACs and the blood of the uninterrupted scan."""

import json
import shutil

import numpy as np
import pytest

from petfit.diagnostics import WarningCode
from petfit.errors import InputError
from tests import studies
from tests.bids import layouts
from tests.bids.layouts import (
    BLOODSTREAM,
    DECAY_RATE,
    EARLY_RUN,
    FULL_RUN,
    LATE_RUN,
    PETPREP,
    Run,
    list_sources,
    make_derivative,
    write_raw_scan,
)
from tests.commands import parse_tsv

LATE_RUN_ON_FIRST_CLOCK = Run(LATE_RUN.frames)
OTHER_TIME_ZERO = {"TimeZero": "03:00:00"}
SEPARATE_NAMES = ["sub-1_run-1", "sub-1_run-2"]
# The factor that decay-corrects from the start of the late run's clock to the injection.
LATE_DECAY_FACTOR = np.exp(DECAY_RATE * LATE_RUN.clock_offset)


@pytest.fixture
def root(tmp_path):
    """A study of one scan in two runs."""
    layouts.write_two_run_scan(tmp_path)
    return tmp_path


def read_dataset(root, is_table=False):
    derivative = make_derivative(root)
    sources = derivative.find_fittable_sources()
    (source,) = (source for source in sources if source.is_table == is_table)
    return derivative.make_job(source, None).dataset


def write_full_mask(root):
    path = root / "sub-1/pet/sub-1_run-1_desc-brain_mask.nii"
    layouts.write_image(path, np.ones(layouts.GRID_SHAPE))


def compute_mean_decay(run):
    """Return the mean fraction of the activity that remains in each frame, on the run's clock."""
    start = studies.FRAME_START[run.frames] - run.clock_offset
    exponent = DECAY_RATE * studies.FRAME_DURATION[run.frames]
    return np.exp(-DECAY_RATE * start) * -np.expm1(-exponent) / exponent


def assert_matches_uninterrupted_scan(dataset, late_run=LATE_RUN):
    all_indices = np.arange(len(studies.FRAME_START))
    frame_indices = np.r_[all_indices[EARLY_RUN.frames], all_indices[late_run.frames]]
    tacs = dataset.load_tacs()
    np.testing.assert_allclose(tacs.frames.start, studies.FRAME_START[frame_indices])
    expected_tacs = layouts.simulate_tacs()[: len(tacs.values), frame_indices]
    np.testing.assert_allclose(tacs.values, expected_tacs, rtol=1e-5)
    input_function = dataset.input_model.input_function
    plasma = input_function.tracer.interpolate(studies.BLOOD_TIME)
    np.testing.assert_allclose(plasma, studies.PLASMA, rtol=1e-5, atol=1e-6)
    whole_blood = input_function.whole_blood.interpolate(studies.BLOOD_TIME)
    np.testing.assert_allclose(whole_blood, studies.WHOLE_BLOOD, rtol=1e-5, atol=1e-6)


def assert_separate_runs_option_splits_scan(root):
    sources = list_sources(root, separate_runs=True)
    assert [source.name for source in sources] == SEPARATE_NAMES
    assert [source.error_message for source in sources] == [None, None]


@pytest.mark.parametrize(
    "run, overrides, injection_count",
    [
        (LATE_RUN, {}, 1),
        (LATE_RUN_ON_FIRST_CLOCK, {}, 1),
        (LATE_RUN, {"TimeZero": None}, 1),
        (LATE_RUN, {"InjectedRadioactivity": None}, 1),
        (LATE_RUN, {"InjectedRadioactivity": 400 / LATE_DECAY_FACTOR}, 1),
        (LATE_RUN, {"InjectedRadioactivity": 10.81, "InjectedRadioactivityUnits": "mCi"}, 1),
        (FULL_RUN, OTHER_TIME_ZERO, 2),
        (FULL_RUN, {}, 2),
        (LATE_RUN, OTHER_TIME_ZERO | {"InjectedRadioactivity": 371}, 2),
        (LATE_RUN, {"TracerRadionuclide": "F18"}, 2),
    ],
)
def test_sidecars_determine_injection_count(root, run, overrides, injection_count):
    write_raw_scan(root, "sub-1_run-2", run, **overrides)
    sources = list_sources(root)
    expected_names = ["sub-1"] if injection_count == 1 else SEPARATE_NAMES
    assert [source.name for source in sources] == expected_names
    assert not any(source.error_message for source in sources)
    assert_separate_runs_option_splits_scan(root)


@pytest.mark.parametrize(
    "overrides, cause",
    [
        ({"InjectionStart": 0}, "frames overlap"),  # the run's start is taken for the injection
        (OTHER_TIME_ZERO, "InjectionStart. is different"),
        ({"InjectedRadioactivity": 371}, "InjectedRadioactivity is different"),
        ({"TimeZero": None, "InjectedRadioactivity": None}, "not stated"),
    ],
)
def test_ambiguous_injection_count_is_rejected(root, overrides, cause):
    write_raw_scan(root, "sub-1_run-2", LATE_RUN, **overrides)
    sources = list_sources(root)
    assert [source.name for source in sources] == SEPARATE_NAMES
    for source in sources:
        with pytest.raises(InputError, match=f"one injection or two.*{cause}"):
            make_derivative(root).make_job(source, None)
    assert_separate_runs_option_splits_scan(root)


def test_injection_fields_may_be_lists_of_one_value(root):
    """R's jsonlite writes every scalar in this way."""
    overrides = {key: [LATE_RUN.sidecar[key]] for key in ("TimeZero", "InjectionStart")}
    write_raw_scan(root, "sub-1_run-2", LATE_RUN, **overrides)
    write_full_mask(root)
    assert_matches_uninterrupted_scan(read_dataset(root))


def test_runs_of_two_injections_are_grouped_by_injection(root):
    write_raw_scan(root, "sub-1_run-9", EARLY_RUN, **OTHER_TIME_ZERO)
    write_raw_scan(root, "sub-1_run-10", LATE_RUN, TimeZero="04:00:00")
    actual = {source.name: [run.name for run in source.later_runs] for source in list_sources(root)}
    assert actual == {
        "sub-1_run-1": ["sub-1_run-2_pet.nii.gz"],
        "sub-1_run-9": ["sub-1_run-10_pet.nii.gz"],
    }


def test_consecutive_tables_without_sidecars_are_rejected_as_ambiguous(tmp_path):
    for label, run in enumerate((EARLY_RUN, LATE_RUN_ON_FIRST_CLOCK)):
        path = tmp_path / f"sub-1/pet/sub-1_run-{label}_tacs.tsv"
        layouts.write_table(path, run.sidecar, run.tacs)
    first, second = list_sources(tmp_path)
    assert "frames follow" in first.error_message
    assert "frames follow" in second.error_message


@pytest.mark.parametrize(
    "scale, overrides",
    [
        (1.0, {}),
        (1000.0, {"Units": "Bq/mL"}),
        (LATE_DECAY_FACTOR, {"ImageDecayCorrectionTime": -LATE_RUN.clock_offset}),
        (compute_mean_decay(LATE_RUN), {"ImageDecayCorrected": False}),
    ],
    ids=["clock", "unit", "decay reference", "uncorrected"],
)
def test_runs_are_converted_to_one_clock_unit_and_decay_reference(root, scale, overrides):
    write_raw_scan(root, "sub-1_run-2", LATE_RUN, scale, **overrides)
    write_full_mask(root)
    directory = root / PETPREP / "sub-1/pet"
    layouts.write_table(directory / "sub-1_run-1_tacs.tsv", EARLY_RUN.sidecar, EARLY_RUN.tacs, "ab")
    swapped_tacs = scale * LATE_RUN.tacs[[1, 0]]
    layouts.write_table(directory / "sub-1_run-2_tacs.tsv", LATE_RUN.sidecar, swapped_tacs, "ba")
    assert_matches_uninterrupted_scan(read_dataset(root))
    assert_matches_uninterrupted_scan(read_dataset(root, is_table=True))


def test_late_run_may_be_one_volume_and_repeat_blood(root):
    late_run = Run(slice(29, None), clock_offset=3600)
    write_raw_scan(root, "sub-1_run-2", late_run)
    write_full_mask(root)
    for label in (1, 2):
        layouts.write_blood(root / f"sub-1/pet/sub-1_run-{label}_recording-manual_blood.tsv")
    assert_matches_uninterrupted_scan(read_dataset(root), late_run)


@pytest.mark.parametrize(
    "scale, overrides, cause",
    [
        (LATE_DECAY_FACTOR, {}, "the break cannot explain"),
        (0.5, {}, "the break cannot explain"),
        (1.0, {"ImageDecayCorrectionTime": None}, "State ImageDecayCorrectionTime"),
        (1.0, {"Units": None}, "state their Units"),
    ],
)
def test_inconsistent_runs_are_rejected(root, scale, overrides, cause):
    write_raw_scan(root, "sub-1_run-2", LATE_RUN, scale, **overrides)
    with pytest.raises(InputError, match=f"run-2_pet.nii.gz: .*{cause}"):
        read_dataset(root).load_tacs()


def test_runs_on_different_grids_are_rejected(root):
    shifted_affine = np.eye(4) + 0.5 * np.eye(4, k=3)
    layouts.write_image(root / "sub-1/pet/sub-1_run-2_pet.nii.gz", LATE_RUN.tacs, shifted_affine)
    with pytest.raises(InputError, match="another grid"):
        read_dataset(root)


def test_runs_combined_by_petprep_use_raw_blood_and_unit(root):
    combined_run = Run(np.r_[0:22, 24:30])
    layouts.write_petprep_outputs(root, "sub-1", combined_run.sidecar, combined_run.tacs)
    for is_table in (False, True):
        dataset = read_dataset(root, is_table)
        assert_matches_uninterrupted_scan(dataset)
        tacs = dataset.load_tacs()
        assert tacs.unit == "kBq/mL"
        assert tacs.isotope == "C11"
    write_raw_scan(root, "sub-1_run-2", FULL_RUN, **OTHER_TIME_ZERO)
    with pytest.raises(InputError, match="separate injections"):
        read_dataset(root)


def test_processed_blood_must_be_merged_as_runs_are(root):
    directory = root / BLOODSTREAM / "sub-1/pet"
    for label in (1, 2):
        layouts.write_blood(directory / f"sub-1_run-{label}_inputfunction.tsv")
    with pytest.raises(InputError, match="MergeRuns true"):
        read_dataset(root)

    shutil.rmtree(directory)
    layouts.write_blood(directory / "sub-1_inputfunction.tsv")
    dataset = read_dataset(root)
    assert dataset.request.files.blood == (directory / "sub-1_inputfunction.tsv",)
    codes = [diagnostic.code for diagnostic in dataset.log.diagnostics]
    assert WarningCode.MERGED_BLOOD_DECAY in codes

    write_raw_scan(root, "sub-1_run-2", FULL_RUN, **OTHER_TIME_ZERO)
    first, second = list_sources(root)
    assert "MergeRuns false" in first.error_message
    assert "MergeRuns false" in second.error_message


def test_two_run_scan_is_fitted_shown_and_summarised(cli, root):
    for name, run in (("sub-1_run-1", EARLY_RUN), ("sub-1_run-2", LATE_RUN)):
        layouts.write_petprep_outputs(root, name, run.sidecar, run.tacs)
    output_directory = root / "out"
    true_vd = layouts.get_true_vd()

    def run_level(level, code=0):
        result = cli(
            "bids", root, output_directory, level, "--config", "fixed", "--json", code=code
        )
        return [outcome["status"] for outcome in json.loads(result.stdout)]

    write_raw_scan(root, "sub-1_run-2", LATE_RUN, **OTHER_TIME_ZERO)
    assert run_level("participant", code=2) == ["failed"] * 4
    write_raw_scan(root, "sub-1_run-2", LATE_RUN)
    assert run_level("participant") == ["fitted"] * 2
    assert run_level("group") == ["fitted"] * 2
    assert run_level("participant") == ["up to date"] * 2
    assert not list(output_directory.rglob("*error.txt"))
    rows = layouts.read_group_table(output_directory)
    assert {row["source"] for row in rows} == {"sub-1_space-T1w", "sub-1_desc-preproc_seg-gtm"}
    np.testing.assert_allclose([float(row["VT"]) for row in rows], true_vd, rtol=0.03)

    show_options = ["-o", root / "a.png", "--draws", root / "a.tsv", "--overwrite"]
    for suffix, selector in (("mimap", ["--voxel", 1, 1, 1]), ("kinpar", ["--curve", "cortex"])):
        record_path = next(output_directory.rglob(f"*{suffix}-run.json"))
        cli("show", record_path, *selector, *show_options)
        draws = [float(row["vd"]) for row in parse_tsv((root / "a.tsv").read_text())]
        assert np.median(draws) == pytest.approx(true_vd, rel=0.03)

    layouts.write_petprep_outputs(root, "sub-1_run-2", LATE_RUN.sidecar, 1.01 * LATE_RUN.tacs)
    assert run_level("group") == ["stale"] * 2


def test_fit_of_all_runs_supersedes_fit_of_one_run(cli, root):
    for label, run in enumerate((EARLY_RUN, LATE_RUN), start=1):
        (root / f"sub-1/pet/sub-1_run-{label}_pet.nii.gz").unlink()
        path = root / PETPREP / f"sub-1/pet/sub-1_run-{label}_tacs.tsv"
        layouts.write_table(path, run.sidecar, run.tacs)

    def fit_and_summarise(*options, code=0):
        cli("bids", root, root / "out", "participant", "--config", "fixed", *options, code=code)
        (outcome,) = json.loads(cli("bids", root, root / "out", "group", "--json").stdout)
        return outcome["name"], " ".join(outcome["messages"])

    name, qc_text = fit_and_summarise("--separate-runs", code=2)
    assert name == "sub-1_run-1"
    assert "only some of its injection's runs" in qc_text
    name, qc_text = fit_and_summarise()
    assert name == "sub-1"
    assert "only some" not in qc_text
    assert "failed" not in qc_text
