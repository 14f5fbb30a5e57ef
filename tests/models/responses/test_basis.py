"""Tissue responses to an input, by exact convolution and by their Chebyshev basis."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial import chebyshev

from petfit.data.frames import Frames
from petfit.data.series import Series
from petfit.models.responses.basis import fit_basis
from petfit.models.responses.convolution import Convolution
from tests import studies

FRAMES = Frames(studies.FRAME_START, studies.FRAME_END)
PLASMA = Series(studies.BLOOD_TIME, studies.PLASMA)


def compute_response(plasma, rate, delay=0.0, frames=FRAMES):
    return Convolution(plasma, np.array([rate])).compute_frame_values(frames, delay)[:, 0]


@pytest.mark.parametrize("delay", [0.0, 7.3, -20.0])
@pytest.mark.parametrize("rate", [0.0, 0.0005, 0.006, 0.08, 0.9, 3.0])
def test_basis_and_convolution_match_ode_solver(rate, delay):
    expected = studies.solve_ode(1.0, rate, delay=delay)[0]
    basis = fit_basis(PLASMA, FRAMES, delay, 3.0, 1e-4)
    x = (np.log(rate + basis.offset) - basis.log_centre) / basis.log_half_range
    coefficients = basis.coefficients[: basis.term_count, : len(FRAMES)]
    actual = chebyshev.chebval(x, coefficients) / (rate + basis.offset)
    assert np.abs(actual - expected).max() < 1.5e-4 * expected.max()
    if rate:
        closed_form = compute_response(PLASMA, rate, delay)
        assert np.abs(closed_form - expected).max() < 1e-6 * expected.max()


@given(st.lists(st.floats(0, 5600), max_size=20), st.floats(0.0005, 3), st.floats(-60, 60))
def test_convolution_is_unchanged_by_interpolated_samples(extra_times, rate, delay):
    time = np.union1d(studies.BLOOD_TIME, extra_times)
    resampled_plasma = Series(time, PLASMA.interpolate(time))
    actual = compute_response(resampled_plasma, rate, delay)
    np.testing.assert_allclose(compute_response(PLASMA, rate, delay), actual, rtol=1e-6, atol=1e-7)


def test_convolution_integrates_input_over_gaps_between_frames():
    keep_mask = np.arange(len(FRAMES)) % 3 == 2
    actual = compute_response(PLASMA, 0.05, frames=FRAMES.select(keep_mask))
    np.testing.assert_allclose(actual, compute_response(PLASMA, 0.05)[keep_mask])


def test_convolution_of_long_input_is_exact_in_bounded_memory():
    time = np.union1d(studies.BLOOD_TIME, np.random.default_rng(0).uniform(0, 5600, 50_000))
    long_plasma = Series(time, PLASMA.interpolate(time))
    rates = np.geomspace(0.0005, 3, 80)
    tracemalloc.start()
    try:
        convolution = Convolution(long_plasma, rates)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(time) * rates.nbytes / 3
    for times in (studies.FRAME_END - 7.3, time[-20:], np.array([-5.0, 6000.0])):
        expected = Convolution(PLASMA, rates).evaluate(times)
        np.testing.assert_allclose(convolution.evaluate(times), expected, rtol=1e-10)
