"""The detection of empty, duplicated and outlying frames, and of level shifts."""

import numpy as np
import pytest

from petfit import InputError
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.tacs import TacData
from petfit.diagnostics import ProcessingLog, WarningCode
from petfit.domains.base import ArrayDomain
from petfit.io.files import InputFileRegistry
from petfit.io.settings import make_request
from petfit.io.tissue.curves import read_tac_table
from petfit.qc.corrupt_frames import find_corrupt_frames
from petfit.qc.flags import Flag
from tests import studies

FRAMES = Frames(studies.FRAME_START, studies.FRAME_END)
TAC, _ = studies.solve_ode(0.2, 0.1, (0.05, 0.05), vb=0.05)


def check_frames(tacs, frames=FRAMES):
    """Return the indices of the excluded frames, and the diagnostics."""
    domain = ArrayDomain(np.ones(len(tacs), bool))
    check = find_corrupt_frames(TacData(tacs, Acquisition(frames), domain))
    return np.flatnonzero(~check.frame_mask).tolist(), check.diagnostics


@pytest.mark.parametrize("factor", [0.0, np.nan, 0.5, 2.0])
@pytest.mark.parametrize("tac_count, noise", [(5, 0.01), (3000, 0.2)])
def test_find_corrupt_frames_reports_any_scaled_late_frame(factor, tac_count, noise):
    for frame_index in range(12, len(FRAMES)):
        tacs = studies.add_noise(TAC, noise, tac_count, seed=frame_index)
        tacs[:, frame_index] *= factor
        excluded_indices, (diagnostic,) = check_frames(tacs)
        assert excluded_indices == [frame_index]
        assert diagnostic.frame_numbers == (frame_index + 1,)
        assert f"Frame(s) {frame_index + 1}," in diagnostic.describe()


def test_fit_with_corrupt_frame_matches_fit_that_excludes_it():
    tacs = studies.add_noise(TAC, 0.02, 4)
    expected = studies.fit_with_blood(tacs, exclude_frames=[30])
    tacs[:, -1] *= 0.5
    actual = studies.fit_with_blood(tacs)
    assert actual.learned["fitted_frames"] == expected.learned["fitted_frames"]
    assert np.all(np.abs(actual.vd - expected.vd) < 0.4 * expected.vd_sd)  # Monte Carlo error
    assert actual.warning_codes == [WarningCode.FRAME_DAMAGED]


def test_find_corrupt_frames_excludes_both_frames_of_duplicate_pair():
    tacs = studies.add_noise(TAC, 0.05, 6)
    tacs[:, 20] = tacs[:, 19]
    excluded_indices, _ = check_frames(tacs)
    assert excluded_indices == [19, 20]


def test_find_corrupt_frames_rejects_scan_of_identical_frames():
    tacs = studies.add_noise(TAC, 0.05, 6)
    with pytest.raises(InputError, match="too many frames"):
        check_frames(tacs[:, [19] * len(FRAMES)])


def test_level_shift_is_reported_and_flags_every_tac():
    factors = np.where(studies.FRAME_START > 3000, 0.6, 1)
    result = studies.fit_with_blood(factors * studies.add_noise(TAC, 0.01, 6))
    assert WarningCode.SCAN_JUMPS in result.warning_codes
    assert np.all(result.flags & Flag.POOR_FIT)


@pytest.mark.parametrize("tac_count, max_false_positive_count", [(1, 3), (3, 0), (50, 0)])
def test_find_corrupt_frames_rarely_reports_noise(tac_count, max_false_positive_count):
    false_positive_count = 0
    for seed, noise in enumerate(np.geomspace(0.01, 1.2, 300)):
        _, diagnostics = check_frames(studies.add_noise(TAC, noise, tac_count, seed))
        false_positive_count += bool(diagnostics)
    assert false_positive_count <= max_false_positive_count


@pytest.mark.parametrize("session, expected_first_indices", [("baseline", [29]), ("rescan", [])])
def test_find_corrupt_frames_on_measured_dasb_scans(shared, session, expected_first_indices):
    path = shared / f"data/dasb/sub-01_ses-{session}_pvc-agtm.tsv"
    table = read_tac_table(path, make_request(), InputFileRegistry(), ProcessingLog())
    excluded_indices, diagnostics = check_frames(table.values, table.acquisition.frames)
    assert excluded_indices[:1] == expected_first_indices
    assert bool(diagnostics) == bool(expected_first_indices)
