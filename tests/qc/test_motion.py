"""The measurement of head motion, and the flags of the voxels that it changes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from petfit import InputError
from petfit.data.acquisition import Acquisition
from petfit.data.tacs import TacData
from petfit.diagnostics import WarningCode
from petfit.domains.volume import make_domain
from petfit.qc.flags import Flag
from petfit.qc.motion import assess_motion
from petfit.simulation.count_phantom import DIPRENORPHINE, make_count_phantom
from petfit.simulation.scanner import VOXEL_SIZE_MM
from scripts.counts import fit_phantom
from tests import studies

VOXEL_SIZE = np.full(3, VOXEL_SIZE_MM)
FAST_OPTIONS = {"config": "fixed", "effort": 0.25, "voxel_size": VOXEL_SIZE}


@pytest.fixture(scope="module")
def head():
    return make_count_phantom(12_000, 0.15, 5.0, 3, DIPRENORPHINE)


@pytest.fixture(scope="module")
def motionless_result(head):
    return fit_phantom(head, **FAST_OPTIONS)


def translate_frames(phantom, shifts_mm):
    """Return a copy of `phantom`, moved by `shifts_mm`, which has shape (frame_count, 3)."""
    activity = phantom.activity.copy()
    for index in np.flatnonzero(shifts_mm.any(axis=1)):
        shift = shifts_mm[index] / VOXEL_SIZE_MM
        activity[..., index] = ndimage.shift(activity[..., index], shift, order=1)
    return replace(phantom, activity=activity)


def test_tracer_redistribution_is_not_reported_as_motion(motionless_result):
    assert not motionless_result.diagnostics
    assert not np.any(motionless_result.flags & Flag.MOVED)
    displacements = motionless_result.learned["motion"][0]["displacement"]
    assert max(filter(None, displacements), default=0) < 1


@pytest.mark.parametrize("shift_mm, start_minutes", [((0, 7.5, 4), 40), ((-4, 0, 0), 20)])
def test_abrupt_motion_is_measured_and_flags_affected_voxels(
    head, motionless_result, shift_mm, start_minutes
):
    is_moved = head.frames.start >= 60 * start_minutes
    result = fit_phantom(translate_frames(head, np.outer(is_moved, shift_mm)), **FAST_OPTIONS)
    motion = result.diagnostics[result.warning_codes.index(WarningCode.HEAD_MOVED)]
    assert motion.max_displacement_mm == pytest.approx(np.linalg.norm(shift_mm), abs=0.7)
    assert motion.start_seconds == head.frames.start[is_moved][0]

    threshold = np.maximum(0.2 * motionless_result.vd, 2 * motionless_result.vd_sd)
    is_affected = np.abs(result.vd - motionless_result.vd) > threshold
    assert is_affected.sum() > 100
    assert np.mean(result.flags[is_affected] & Flag.MOVED > 0) > 0.85


def test_assess_motion_reports_slow_drift(head):
    frames = head.frames
    drifting_head = translate_frames(head, np.outer(frames.time / frames.end[-1], [0, 6, 0]))
    domain = make_domain(head.truth["regions"] > 0, VOXEL_SIZE)
    values, downsampled_frames = domain.extract_tacs(drifting_head.activity)
    tacs = TacData(values, Acquisition(frames), domain, downsampled_frames=downsampled_frames)
    (diagnostic,) = assess_motion(tacs, frames.fit_mask).diagnostics
    assert diagnostic.code == WarningCode.HEAD_MOVED


def test_fit_rejects_inverted_mask(head):
    truth = head.truth | {"regions": head.truth["regions"] == 0}
    with pytest.raises(InputError, match="looks inverted"):
        fit_phantom(replace(head, activity=head.activity + 0.01, truth=truth))


def test_check_reads_corrected_motion_from_petprep_confounds(cli, phantom, tmp_path):
    for suffix in (".nii.gz", ".json"):
        shutil.copy(phantom / f"scan{suffix}", tmp_path / f"sub-1_desc-preproc_pet{suffix}")
    poses = {f"{kind}_{axis}": np.zeros(32) for kind in ("trans", "rot") for axis in "xyz"}
    poses["trans_z"][25:] = 6
    (tmp_path / "sub-1_desc-confounds_timeseries.tsv").write_text(studies.format_table(poses, "\t"))
    options = ["--mask", phantom / "mask.nii.gz", "--input", phantom / "blood.csv", "--json"]
    actual = json.loads(cli("check", tmp_path / "sub-1_desc-preproc_pet.nii.gz", *options).stdout)
    assert actual["warning_codes"] == [WarningCode.HEAD_MOVED]
    # The JSON output has the diagnostic's values only in its message.
    assert "6.0 mm" in actual["warnings"][0]
    assert "frame 26" in actual["warnings"][0]
