"""A separate input delay for each voxel or region."""

import numpy as np
import pytest
from scipy.optimize import nnls

from petfit import InputError
from petfit.estimation.local_delay import _EarlyFrameModel
from tests import studies

DELAYS = (-8.0, 5.0, 31.0)
K1 = 0.3
SOLUTIONS = [studies.solve_ode(K1, 0.15, (0.06, 0.04), vb=0.06, delay=delay) for delay in DELAYS]
VD = SOLUTIONS[0][1]
# One region for each delay, along the first axis.
IMAGE = np.array(
    [studies.add_noise(tac, 0.04, 300, seed) for seed, (tac, _) in enumerate(SOLUTIONS)]
)
LABELS = np.repeat([[1], [2], [3]], 300, axis=1)


@pytest.mark.parametrize("mode", ["voxel", "region"])
@pytest.mark.parametrize("spatial", [False, True])
def test_local_delay_recovers_delay_and_kinetics_of_each_region(mode, spatial):
    result = studies.fit_with_blood(IMAGE, delay=mode, labels=LABELS, spatial=spatial)
    delay_tolerance = studies.FRAME_DURATION[0] / 3
    np.testing.assert_allclose(np.median(result.delay, axis=1), DELAYS, atol=delay_tolerance)
    np.testing.assert_allclose(result.regions["delay"], DELAYS, atol=delay_tolerance)
    np.testing.assert_allclose(np.median(result.vd, axis=1), VD, rtol=0.03)
    np.testing.assert_allclose(np.median(result.k1, axis=1), K1, rtol=0.04)


def test_global_delay_biases_k1():
    """The control for the test above: the image does need local delays."""
    result = studies.fit_with_blood(IMAGE)
    assert np.abs(np.median(result.k1, axis=1) / K1 - 1).max() > 0.05


def test_early_frame_model_matches_scipy_nnls():
    rng = np.random.default_rng(0)
    responses = rng.uniform(size=(3, 5, 8))
    blood = rng.uniform(size=(3, 8))
    weights = rng.random(8)
    tacs = rng.normal(0.3, 1, (40, 8))
    fit = _EarlyFrameModel(np.ones(8, bool), weights, responses, blood).fit_tacs(tacs)
    actual = np.stack([fit.tissue_amplitude, fit.vb, fit.residual_sum_of_squares], axis=-1)

    sqrt_weights = np.sqrt(weights)
    for row, delay_index in np.ndindex(actual.shape[:2]):
        designs = [sqrt_weights * [tissue, blood[delay_index]] for tissue in responses[delay_index]]
        solutions = [nnls(design.T, sqrt_weights * tacs[row]) for design in designs]
        coefficients, residual_norm = min(solutions, key=lambda solution: solution[1])
        expected = [*coefficients, residual_norm**2]
        assert actual[row, delay_index] == pytest.approx(expected, rel=1e-4, abs=1e-9)


def test_regional_delay_requires_labels():
    with pytest.raises(InputError, match="needs --labels"):
        studies.fit_with_blood(IMAGE, delay="region")


def test_local_delay_requires_early_frames():
    is_late = studies.FRAME_START >= 120
    times = {"frame_start": studies.FRAME_START[is_late], "frame_end": studies.FRAME_END[is_late]}
    with pytest.raises(InputError, match="needs 6 frames"):
        studies.fit_with_blood(IMAGE[..., is_late], delay="voxel", **times)
