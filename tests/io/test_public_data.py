"""Blood files and sidecars of public data sets are read, or rejected with the cause."""

import numpy as np
import pytest

from petfit import InputError
from petfit.data.frames import Frames
from petfit.diagnostics import ProcessingLog, WarningCode
from petfit.domains.base import TableDomain
from petfit.input_models.base import InputSources
from petfit.io.bids.names import find_blood_files, read_sidecar
from petfit.io.bids.sidecar import parse_acquisition
from petfit.io.blood.recordings import read_recordings
from petfit.io.dataset import TissueSource, make_dataset
from petfit.io.files import InputFileRegistry
from petfit.io.settings import make_request
from petfit.io.tissue.timing import read_frames
from petfit.preprocessing.acquisition import apply_input_options
from scripts import stability


def read_without_image(sidecar_path, *blood_paths, frames=None, **options):
    """Return a Dataset without TACs, since these data sets are stored without their images."""
    file_registry = InputFileRegistry()
    log = ProcessingLog()
    request = make_request(**options)
    frames = frames or read_frames(sidecar_path, request.options, file_registry).frames
    acquisition = parse_acquisition(frames, "Bq/mL", read_sidecar(sidecar_path, file_registry), log)
    acquisition = apply_input_options(acquisition, request.options, log)
    blood_paths = list(blood_paths) or find_blood_files(sidecar_path)
    recordings = read_recordings(blood_paths, acquisition, request.options, file_registry, log)
    tissue = TissueSource(acquisition, TableDomain([]), read_tacs=None)
    return make_dataset(request, tissue, InputSources(recordings, None, None), log)


def get_tracer(dataset):
    return dataset.input_model.input_function.tracer


def make_uniform_frames(scan_end):
    edges = np.linspace(0, scan_end, 21)
    return Frames(edges[:-1], edges[1:])


def find_sidecar(shared, session):
    return next((shared / "data/bids").glob(f"{session}/pet/*_pet.json"))


def assert_plausible_arterial_input(dataset):
    assert not any("venous" in recording.name for recording in dataset.input_model.recordings)
    tracer = get_tracer(dataset)
    assert 30 < tracer.time[tracer.value.argmax()] < 165
    assert 5e3 < tracer.value.max() < 2e5


@pytest.mark.parametrize(
    "session, expected_step",
    [
        ("ds004230/sub-PS26/ses-baseline", "plasma samples come from whole blood"),
        ("ds004230/sub-PS26/ses-rescan", "decay reference from 4 s"),
        ("ds004230/sub-PS39/ses-rescan", "plasma samples come from whole blood"),
        ("ds004513/sub-s003/ses-open", "used as it is"),
        ("ds005138/sub-01/ses-baseline", "fitted to 6 samples"),
        ("ds005138/sub-05/ses-baseline", "parent fraction fitted"),
    ],
)
def test_bids_blood_is_read_and_steps_are_logged(shared, session, expected_step):
    dataset = read_without_image(find_sidecar(shared, session))
    assert any(expected_step in step.description for step in dataset.log.steps)
    assert_plausible_arterial_input(dataset)


@pytest.mark.parametrize(
    "session, code, field_name, expected",
    [
        ("ds004230/sub-PS39/ses-baseline", WarningCode.UNIT_ASSUMED, "unit", "Bq/mL"),
        ("ds004869/sub-13/ses-retest", WarningCode.BLOOD_TIME_TYPO, "time", pytest.approx(178.2)),
    ],
)
def test_bids_blood_is_read_with_warning(shared, session, code, field_name, expected):
    dataset = read_without_image(find_sidecar(shared, session))
    diagnostics = [diagnostic for diagnostic in dataset.log.diagnostics if diagnostic.code == code]
    assert expected in [getattr(diagnostic, field_name) for diagnostic in diagnostics]
    assert_plausible_arterial_input(dataset)


@pytest.mark.parametrize(
    "session, cause",
    [
        ("ds004230/sub-PS11/ses-baseline", "peak was missed"),
        ("ds004230/sub-PS11/ses-rescan", "peak was missed"),
        ("pet001/sub-01/ses-01", "hold end times"),
        ("pet003/sub-01/ses-01", "hold end times"),
    ],
)
def test_invalid_bids_scan_is_rejected(shared, session, cause):
    with pytest.raises(InputError, match=cause):
        read_without_image(find_sidecar(shared, session))


@pytest.mark.parametrize("session", ["pet001/sub-01/ses-01", "pet003/sub-01/ses-01"])
def test_bids_blood_is_read_once_invalid_frames_are_replaced(shared, session):
    dataset = read_without_image(find_sidecar(shared, session), frames=make_uniform_frames(7200))
    assert get_tracer(dataset).value.max() > 1e4


@pytest.mark.parametrize(
    "file_names, scan_end, time, expected",
    [
        (
            ("WholeBloodActivity.txt", "PlasmaWholeBloodRatio.txt", "ParentFraction.txt"),
            4200,
            2400,
            pytest.approx(2735.3 * 1.19 * 0.298, rel=0.02),
        ),
        (
            ("plasma_parent.bld", "whole_blood.bld", "S001_ParentFraction.bld"),
            7200,
            60.12 * 60,
            pytest.approx(2481.97381),
        ),
    ],
)
def test_pmod_files_are_combined(shared, file_names, scan_end, time, expected):
    directory = shared / "data/pmod"
    blood_paths = [directory / name for name in file_names]
    frames = make_uniform_frames(scan_end)
    dataset = read_without_image(directory / "scan", *blood_paths, frames=frames)
    assert get_tracer(dataset).interpolate(np.array(time)) == expected


def test_decay_corrected_diprenorphine_blood_matches_reference_input(shared):
    directory = shared / "data/diprenorphine"
    dataset = read_without_image(
        directory / "scan",
        directory / "input.csv",
        frames=make_uniform_frames(5035),
        isotope="11C",
        not_decay_corrected="both",
    )
    time, expected, _ = np.loadtxt(shared / "reference/fixed/input.tsv", skiprows=1, unpack=True)
    actual = get_tracer(dataset).interpolate(time[100:])
    np.testing.assert_allclose(actual, expected[100:], rtol=0.005)


def test_raw_blood_gives_same_vd_as_bloodstream_input(shared):
    """Both inputs are taken as exact, since only the raw samples show their own error."""
    dataset_directory = shared / "data/bids/ds004869"
    ratios_by_scan = stability.compute_bloodstream_ratios(dataset_directory, shared_errors=False)
    assert len(ratios_by_scan) == 4
    for ratios in ratios_by_scan.values():
        assert np.mean(np.abs(ratios - 1) <= 0.05) >= 0.95
