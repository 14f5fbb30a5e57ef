"""The input function's estimated uncertainty, against its actual error in simulated samples."""

import numpy as np
import pytest

from petfit.config.input_options import InputOptions
from petfit.data.acquisition import Acquisition
from petfit.data.recording import BloodQuantity, make_recording
from petfit.data.series import Series
from petfit.diagnostics import ProcessingLog
from petfit.preprocessing.blood.processing import process_blood
from petfit.preprocessing.blood.uncertainty import estimate_input_uncertainty
from petfit.simulation.manual_samples import draw_manual_samples
from petfit.simulation.smooth_phantom import FRAMES, make_bolus_input
from tests.studies import BLOOD_TIME, PLASMA

SCAN_END = 5400.0


def compute_area_sd(uncertainty, start, end):
    """Return the SD of the area over the intervals from `start` to `end`, and their outer edges."""
    interval_starts = uncertainty.edges[:-1]
    interval_ends = uncertainty.edges[1:]
    is_selected = (interval_starts >= start) & (interval_ends <= end + 1e-6)
    edges = np.array([interval_starts[is_selected].min(), interval_ends[is_selected].max()])
    return np.linalg.norm(uncertainty.modes[is_selected].sum(axis=0)), edges


def simulate_input_function(rng):
    samples = draw_manual_samples(rng)
    columns = {
        BloodQuantity.PLASMA: samples.plasma,
        BloodQuantity.WHOLE_BLOOD: samples.whole_blood,
        BloodQuantity.PARENT_FRACTION: samples.parent_fraction,
    }
    recording = make_recording(samples.time, columns, None)
    return process_blood([recording], Acquisition(FRAMES), InputOptions(), True, ProcessingLog())


@pytest.fixture(scope="module")
def input_functions():
    """The input functions from 100 independent sets of manual samples."""
    rng = np.random.default_rng(0)
    return [simulate_input_function(rng) for _ in range(100)]


@pytest.mark.parametrize("start, end", [(0, SCAN_END), (0, 300), (2400, SCAN_END)])
def test_area_sd_is_calibrated_for_manual_samples(input_functions, start, end):
    true_tracer = make_bolus_input().tracer
    z_scores = []
    for input_function in input_functions:
        sd, edges = compute_area_sd(input_function.uncertainty, start, end)
        errors = input_function.tracer.integrate(edges) - true_tracer.integrate(edges)
        z_scores.append((errors[1] - errors[0]) / sd)
    # The SD may be conservative, but not too small. 100 sets give the ratio with an SD of 7%.
    assert 0.5 < np.sqrt(np.mean(np.square(z_scores))) < 1.2


def test_area_sd_increases_over_unsampled_periods():
    tracer = Series(BLOOD_TIME, PLASMA)

    def compute_tail_sd(keep_mask):
        samples = Series(BLOOD_TIME[keep_mask], PLASMA[keep_mask])
        uncertainty = estimate_input_uncertainty(samples, None, tracer, SCAN_END)
        return compute_area_sd(uncertainty, 600, SCAN_END)[0]

    complete_sd = compute_tail_sd(BLOOD_TIME >= 0)
    assert compute_tail_sd(BLOOD_TIME < 3500) > 3 * complete_sd
    assert compute_tail_sd((BLOOD_TIME < 600) | (BLOOD_TIME > 3000)) > 3 * complete_sd
