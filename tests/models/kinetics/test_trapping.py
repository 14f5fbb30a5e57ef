"""The irreversible model, and the warnings for a tracer that does not suit the fitted model."""

import numpy as np
import pytest
from scipy.special import gammaln, logsumexp

from petfit.data.frames import Frames
from petfit.data.series import Series
from petfit.models.kinetics.reversible import IrreversibleKinetics
from petfit.models.kinetics.trapping import ReversibleKinetics
from petfit.models.responses.convolution import Convolution
from petfit.qc.flags import Flag
from tests import studies
from tests.models.likelihoods import compute_weighted_rss
from tests.monte_carlo import make_jittered_copies

K1, K2, K3 = 0.1, 0.13, 0.06
KI = K1 * K3 / (K2 + K3)
TAC = studies.solve_ode(K1, K2, (K3, 1e-12), vb=0.05)[0]


def test_irreversible_model_recovers_noise_free_constants():
    result = studies.fit_with_blood(
        TAC, config="irreversible", point_estimates=True, rate_constants=True
    )
    assert not any(name.startswith("vd") for name in result.maps)
    assert not result.diagnostics
    assert result.model_order == 1
    # Ki is 0.05% low with any seed, and Patlak's 0.7%. The constants err by up to 0.16 ± 0.05%.
    assert result.ki == pytest.approx(KI, rel=0.001)
    assert result.ki_nls_by_order[0] == pytest.approx(KI, rel=0.001)
    assert result.ki_patlak == pytest.approx(KI, rel=0.008)
    constants = [result.maps[f"k{i}_by_order"][0] for i in (1, 2, 3, 4)]
    np.testing.assert_allclose(constants, [K1, K2, K3, 0], rtol=0.005)


@pytest.mark.parametrize("row_count", [100, 1500])
def test_ki_is_unbiased_under_standard_and_learned_prior(row_count):
    result = studies.fit_with_blood(studies.add_noise(TAC, 0.05, row_count), config="irreversible")
    assert np.median(result.ki) == pytest.approx(KI, rel=0.03)
    assert np.mean((result.ki_lower < KI) & (result.ki_upper > KI)) > 0.8
    assert result.order_probabilities.shape == (row_count, 2)
    assert np.mean(result.flags > 0) < 0.02


@pytest.mark.parametrize("config", ["default", "fixed", "paper-vague"])
def test_reversible_preset_warns_of_trapping(config):
    result = studies.fit_with_blood(studies.add_noise(TAC, 0.05, 20), config=config)
    assert np.all(result.flags & Flag.PRIOR_LIMITED)
    assert result.diagnostics[0] == IrreversibleKinetics(outcome_symbol="V_D")


def test_reversible_model_warns_of_weak_trapping():
    tac = studies.solve_ode(0.1, 0.13, (0.015, 1e-12), vb=0.05)[0]
    result = studies.fit_with_blood(studies.add_noise(tac, 0.05, 300))
    assert result.diagnostics[0] == IrreversibleKinetics(outcome_symbol="V_D")


def test_irreversible_model_warns_of_washout():
    tac = studies.solve_ode(0.12, 0.1, (0.05, 0.03), vb=0.05)[0]
    result = studies.fit_with_blood(studies.add_noise(tac, 0.1, 300), config="irreversible")
    assert isinstance(result.diagnostics[0], ReversibleKinetics)
    assert np.all(result.flags & Flag.PRIOR_LIMITED)


def integrate_over_prior(tac, order, draw_count=1_000_000):
    """Return the log evidence and the posterior mean of Ki, from draws from the prior.

    The errors are normal, so sigma integrates out.
    """
    rng = np.random.default_rng(1)
    rate_count = 500
    rates = np.append(0.03 * 100 ** ((np.arange(rate_count) + 0.5) / rate_count), 1e-7)
    convolution = Convolution(Series(studies.BLOOD_TIME, studies.PLASMA), rates)
    responses = convolution.compute_frame_values(Frames(studies.FRAME_START, studies.FRAME_END)).T
    k1 = 0.001 * 5000 ** rng.random((draw_count, 1))
    phi = k1 * rng.dirichlet(np.ones(order + 1), draw_count)
    rate_indices = [rng.integers(rate_count, size=draw_count) for _ in range(order)]
    rate_indices.append(rate_count)  # the trapped component
    rss = compute_weighted_rss(tac, responses, phi, rate_indices)
    half_count = len(tac) / 2
    log_likelihood = np.log(0.5) + gammaln(half_count) - half_count * np.log(np.pi * rss)
    mean_ki = np.average(phi[:, -1], weights=np.exp(log_likelihood - log_likelihood.max()))
    return logsumexp(log_likelihood) - np.log(draw_count), mean_ki


@pytest.mark.parametrize("order", [1, 2])
def test_evidence_and_mean_ki_match_draws_from_prior(order):
    """The noise is large enough for draws from the prior to cover the posterior."""
    tac = studies.add_noise(TAC, 0.6, 1)[0]
    expected_evidence, expected_ki = integrate_over_prior(tac, order)

    def assert_fit_matches(**overrides):
        result = studies.fit_with_blood(
            make_jittered_copies(tac, 32),
            config="fixed",
            trapping=True,
            errors="normal",
            blood_volume=False,
            delay=0,
            slowest_rate=0.03,
            weight=studies.FRAME_WEIGHTS,
            effort=30,
            vd_statistic="mean",
            **overrides,
        )
        # Four standard errors of the draws (0.007, 0.06%) and the mean of the fits (0.004, 0.04%).
        actual_evidence = result.log_evidence[:, order - 1].mean()
        assert actual_evidence == pytest.approx(expected_evidence, abs=0.032)
        actual_ki = result.ki_by_order[:, order - 1].mean()
        assert actual_ki == pytest.approx(expected_ki, rel=0.003), "Ki"

    assert_fit_matches()
    with pytest.raises(AssertionError, match="Ki"):
        assert_fit_matches(plasma=1.005 * studies.PLASMA)
