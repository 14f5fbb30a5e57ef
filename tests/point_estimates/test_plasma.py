"""The point estimates from a plasma input, against true values and against SciPy."""

import numpy as np
import pytest
from scipy.optimize import least_squares, nnls

from petfit.data.frames import Frames
from petfit.data.series import Series
from petfit.models.responses.convolution import Convolution
from scripts.least_squares_check import compute_excess_rss, make_fixed_context
from scripts.nnls_timing import simulate_shuffled_tacs
from tests import studies

FRAMES = Frames(studies.FRAME_START, studies.FRAME_END)
PLASMA = Series(studies.BLOOD_TIME, studies.PLASMA)
TAC, VD = studies.solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)
ONE_TISSUE_TAC, ONE_TISSUE_VD = studies.solve_ode(0.3, 0.06, vb=0.05)


def compute_point_estimates(tacs, config="fixed"):
    return studies.fit_with_blood(
        tacs, point_estimates=True, config=config, delay=0, weight=studies.FRAME_WEIGHTS
    ).maps


def test_methods_recover_noise_free_vd():
    maps = compute_point_estimates(TAC)
    # Nothing here is random. Least squares errs by up to 0.035%, and spectral analysis by 0.01%.
    np.testing.assert_allclose(maps["vd_nls_by_order"][1:], VD, rtol=0.001)
    assert maps["vd_spectral"] == pytest.approx(VD, rel=0.001)
    # The plots are not yet linear for two tissues, which leaves them 1.2% and 1.4% low.
    assert 0.985 * VD < maps["vd_logan"] < VD
    assert 0.985 * VD < maps["vd_ma1"] < VD


@pytest.mark.parametrize("name", ["vd_logan", "vd_ma1"])
def test_graphical_method_is_exact_for_one_tissue(name):
    assert compute_point_estimates(ONE_TISSUE_TAC)[name] == pytest.approx(ONE_TISSUE_VD, rel=0.001)


def test_least_squares_reaches_scipy_optimum():
    tacs, input_function = simulate_shuffled_tacs(300, 0.15, seed=2)
    assert (
        compute_excess_rss(make_fixed_context(tacs, input_function), tacs.values[:25]).max() < 1e-3
    )


def test_paper_least_squares_weights_by_predicted_tac():
    def predict_tac(phi, log_rate):
        return phi * Convolution(PLASMA, np.exp([log_rate])).evaluate(studies.FRAME_END)[:, 0]

    tac = studies.add_noise(predict_tac(0.3, np.log(0.05)), 0.2, 1)[0]

    def compute_residuals(parameters):
        predicted_tac = predict_tac(*parameters)
        weights = np.minimum(studies.FRAME_DURATION / predicted_tac, 1000)
        return (tac - predicted_tac) * np.sqrt(weights)

    phi, log_rate = least_squares(compute_residuals, [0.3, -3]).x
    actual = compute_point_estimates(tac, config="paper-vague")["vd_nls_by_order"][0]
    assert actual == pytest.approx(phi / np.exp(log_rate), rel=1e-3)


def test_spectral_analysis_matches_scipy():
    tacs = studies.add_noise(TAC, 0.15, 60).astype(np.float32)
    rates = np.geomspace(0.006, 3, 100)
    responses = Convolution(PLASMA, rates).compute_frame_values(FRAMES)
    blood_tac = Series(studies.BLOOD_TIME, studies.WHOLE_BLOOD).compute_frame_values(FRAMES)
    sqrt_weights = np.sqrt(studies.FRAME_WEIGHTS)
    design = sqrt_weights[:, None] * np.c_[responses, blood_tac]
    coefficients = np.array([nnls(design, sqrt_weights * tac)[0] for tac in tacs])
    expected = coefficients[:, :-1] @ (1 / rates) / (1 - coefficients[:, -1])
    np.testing.assert_allclose(compute_point_estimates(tacs)["vd_spectral"], expected, rtol=1e-4)


def test_information_criteria_select_true_order():
    one_tissue = compute_point_estimates(studies.add_noise(ONE_TISSUE_TAC, 0.01, 100))
    two_tissues = compute_point_estimates(studies.add_noise(TAC, 0.01, 100))
    for name in ("order_aic", "order_aicc", "order_bic"):
        assert np.mean(one_tissue[name] == 1) > 0.8
        assert np.mean(two_tissues[name] == 2) > 0.8
    assert np.all(two_tissues["order_aicc"] <= two_tissues["order_aic"])
    expected_vd = two_tissues["vd_nls_by_order"][np.arange(100), two_tissues["order_bic"] - 1]
    np.testing.assert_array_equal(two_tissues["vd_bic"], expected_vd)
