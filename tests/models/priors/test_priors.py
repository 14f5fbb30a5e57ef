"""Custom priors, the prior over orders, and the comparison of error distributions."""

import numpy as np
import pytest
from scipy import integrate

from petfit import InputError
from petfit.io.settings import load_settings
from petfit.jit.compiler import entry_point
from petfit.jit.lanes import LANES, splat, view_rows
from petfit.models.priors.distributions import compute_normal_log_mass
from tests import studies
from tests.monte_carlo import LIGHT_SMC_PRIOR

TACS = studies.add_noise(studies.solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)[0], 0.15, 30)
FRAME_COUNT = len(studies.FRAME_END)
LOG_UNIFORM = {"family": "log-uniform", "low": 0.01, "high": 2}


def make_component(phi=LOG_UNIFORM, **theta_overrides):
    return {"phi": phi, "theta": LOG_UNIFORM | theta_overrides}


def make_prior(*components, **fields):
    return {"time_unit": "min", "components": list(components), **fields}


@entry_point
def compute_log_masses(start, widths, log_masses):
    view_rows(log_masses)[0] = compute_normal_log_mass(splat(start), view_rows(widths)[0])


def integrate_normal_log_mass(start, end):
    """Return the standard normal's log mass in an interval, scaled so as not to underflow."""
    mode = np.clip(0, start, end)
    area, _ = integrate.quad(lambda z: np.exp((mode**2 - z**2) / 2), start, end)
    return np.log(area / np.sqrt(2 * np.pi)) - mode**2 / 2


@pytest.mark.parametrize("start", [-30.0, -4.0, -0.3, 0.0, 1.7, 6.0, 25.0])
def test_normal_log_mass_is_stable_for_any_interval(start):
    widths = np.geomspace(1e-7, 50, LANES, dtype=np.float32)
    actual = np.empty(LANES, np.float32)
    compute_log_masses(start, widths, actual)
    expected = [integrate_normal_log_mass(start, start + width) for width in widths.tolist()]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    "prior",
    [
        make_prior(make_component()),
        make_prior(
            make_component(high=0.1),
            make_component(
                {"family": "normal", "mean": 0.1, "sd": 0.2, "low": 0.001, "high": 1},
                low="previous",
            ),
            precision={"shape": 2, "rate": 1},
        ),
    ],
    ids=["exchangeable", "ordered"],
)
def test_custom_prior_density_matches_its_draws(prior):
    """The default sampler uses only the density, and smc-prior's evidence depends on the draws."""
    options = {"prior": prior, "delay": 0, "smc_prior": LIGHT_SMC_PRIOR}
    from_density = studies.fit_with_blood(TACS, sampler="smc", **options).log_evidence
    from_draws = studies.fit_with_blood(TACS, sampler="smc-prior", **options).log_evidence
    differences = from_density - from_draws
    standard_error = differences.std(axis=0) / np.sqrt(len(TACS))
    assert np.all(np.abs(differences.mean(axis=0)) < 4 * standard_error)


def test_paper_prior_is_converted_to_unit_of_image():
    blood = {"plasma": 1000 * studies.PLASMA, "whole_blood": 1000 * studies.WHOLE_BLOOD}
    options = {"config": "paper-informative", "errors": "normal"}
    in_kbq = studies.fit_with_blood(TACS, unit="kBq/mL", **options)
    in_bq = studies.fit_with_blood(1000 * TACS, unit="Bq/mL", **blood, **options)
    differences = in_bq.log_evidence - in_kbq.log_evidence + FRAME_COUNT * np.log(1000)
    assert abs(differences.mean()) < 0.03


def test_order_probabilities_follow_order_prior():
    result = studies.fit_with_blood(TACS, order_prior=[0, 3, 1])
    assert not result.order_probabilities[:, 0].any()
    actual_odds = result.order_probabilities[:, 1] / result.order_probabilities[:, 2]
    expected_odds = 3 * np.exp(result.log_evidence[:, 1] - result.log_evidence[:, 2])
    np.testing.assert_allclose(actual_odds, expected_odds, rtol=1e-3)


@pytest.mark.parametrize("null_order, vb", [("blood", 0.3), ("nothing", 0.0)])
def test_null_order_is_selected_only_without_tissue(null_order, vb):
    noise = np.random.default_rng(0).normal(size=(20, FRAME_COUNT)) / np.sqrt(studies.FRAME_WEIGHTS)
    null_tacs = studies.solve_ode(0, 1, vb=vb)[0] + 0.02 * noise
    result = studies.fit_with_blood(np.vstack([null_tacs, TACS]), null_order=null_order, delay=0)
    assert np.all(result.model_order[:20] == 0)
    assert not result.vd_selected[:20].any()
    assert np.all(result.model_order[20:] > 0)
    total = result.order_probabilities.sum(axis=1) + result.maps["order_probabilities_0"]
    np.testing.assert_allclose(total, 1, rtol=1e-5)


@pytest.mark.parametrize("errors", ["t", "normal"])
def test_compare_errors_favours_t_only_for_outliers(errors):
    tacs = TACS.copy()
    tacs[:10, 20] += 15
    result = studies.fit_with_blood(tacs, errors=errors, compare_errors=True)
    assert result.log_bayes_factor_t[:10].min() > 5
    assert np.median(result.log_bayes_factor_t[10:]) < 1


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"prior": make_prior(make_component(low=3))}, "below high"),
        ({"prior": make_prior(make_component(LOG_UNIFORM | {"sd": 1}))}, "only a normal"),
        ({"prior": make_prior(make_component(low="previous"))}, "first component"),
        ({"prior": make_prior(make_component(), make_component(low=0.1))}, "slow to fast"),
        ({"prior": make_prior(make_component(high=500))}, "time_unit"),
        ({"order_prior": [0, 0, 0]}, "allow an order"),
        ({"mcmc": {"length": 9}}, "length"),
    ],
)
def test_load_settings_names_cause_of_invalid_option(options, cause):
    with pytest.raises(InputError, match=cause):
        load_settings("default", options)
