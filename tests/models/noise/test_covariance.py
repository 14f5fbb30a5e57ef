"""The covariance of a regional TAC's errors: its noise, and the errors shared between frames."""

import numpy as np
import pytest

from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction, InputUncertainty, make_interval_edges
from petfit.data.series import Series
from petfit.models.noise.covariance import ErrorModel, TacErrors
from petfit.models.noise.log_variance import fit_variance_model, make_default_variance_model
from petfit.models.responses.rate_grid import make_rate_grid
from tests import studies

FRAMES = Frames(studies.FRAME_START, studies.FRAME_END)
PLASMA = Series(studies.BLOOD_TIME, studies.PLASMA)
WHOLE_BLOOD = Series(studies.BLOOD_TIME, studies.WHOLE_BLOOD)
RATE_GRID = make_rate_grid(FRAMES, InputFunction(PLASMA, WHOLE_BLOOD), 0.0)
KINETICS = (0.3, 0.15, (0.06, 0.05))
TAC = studies.solve_ode(*KINETICS)[0]


def test_whitening_matrix_reduces_covariance_to_noise():
    rng = np.random.default_rng(0)
    frame_count = 12
    weights = rng.uniform(0.2, 5, frame_count)
    input_modes, discrepancy_modes = rng.normal(size=(2, frame_count, 3))
    errors = TacErrors(np.zeros(frame_count), weights, 0.3, input_modes, discrepancy_modes)
    matrix = errors.compute_whitening_matrix(0.5)
    noise_covariance = np.diag(0.3**2 / weights)
    covariance = noise_covariance + input_modes @ input_modes.T
    covariance += 0.5**2 * discrepancy_modes @ discrepancy_modes.T
    np.testing.assert_allclose(matrix.T @ covariance @ matrix, noise_covariance, atol=1e-9)


def test_input_error_propagates_to_tac_as_in_ode_solver(monkeypatch):
    def compute_relative_error(time):
        return 0.1 * time / studies.FRAME_END[-1] - 0.03

    edges = make_interval_edges(studies.FRAME_END[-1])
    mode = np.diff(PLASMA.integrate(edges)) * compute_relative_error((edges[1:] + edges[:-1]) / 2)
    uncertainty = InputUncertainty(edges, mode[:, None])
    input_function = InputFunction(PLASMA, WHOLE_BLOOD, uncertainty=uncertainty)
    error_model = ErrorModel(input_function, make_default_variance_model(FRAMES))
    actual = error_model.estimate_tac_errors(TAC, RATE_GRID, 0.0).input_modes[:, 0]

    perturbed_plasma = studies.PLASMA * (1 + compute_relative_error(studies.BLOOD_TIME))
    monkeypatch.setattr(studies, "PLASMA", perturbed_plasma)
    # The solver's cache is not keyed by the plasma, so it must be neither read nor written.
    monkeypatch.setattr(studies, "_solve_ode_cached", studies._solve_ode_cached.__wrapped__)
    expected = studies.solve_ode(*KINETICS)[0] - TAC
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("declared", ["none", "correct", "incorrect"])
@pytest.mark.parametrize("log_slope", [0.0, 4.0])
def test_fit_variance_model_recovers_variance_with_any_declared_weights(log_slope, declared):
    variance = np.exp(log_slope * FRAMES.time / FRAMES.end[-1]) * (TAC + 1) / FRAMES.duration
    noise = np.random.default_rng(0).normal(size=(24, len(TAC))) * np.sqrt(variance)
    weights = {"none": None, "correct": 1 / variance, "incorrect": FRAMES.duration**2}[declared]
    model = fit_variance_model(TAC + 0.3 * noise, FRAMES, weights, RATE_GRID)
    # With the prior alone, this SD is 0.6 for either slope.
    assert np.std(np.log(model.compute_weights(TAC) * variance)) < 0.25
