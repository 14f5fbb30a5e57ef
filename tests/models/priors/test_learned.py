"""The density of a learned prior, and the merging of several such priors."""

import math

import numpy as np
import pytest
from scipy import stats

from petfit.estimation.empirical_bayes.gaussian_mixture import make_mixture_component, merge_priors
from petfit.jit.compiler import entry_point
from petfit.jit.lanes import LANES, view_rows
from petfit.models.parameters import K1, LOG_RATE, PARAMETER_ROWS, PHI
from petfit.models.priors.density import compute_log_prior, make_kinetic_prior
from petfit.models.priors.learned import LearnedPrior, estimate_support_mass, load_learned_mixture

MIN_RATE = 0.01
COVARIANCE = 0.04 * np.eye(4) + 0.02
# The second is centred near MIN_RATE, so much of its mass is truncated.
COMPONENTS = (
    make_mixture_component(2, 0.5, np.log([0.03, 0.4, 0.1, 0.2]), COVARIANCE),
    make_mixture_component(2, 0.3, np.log([0.011, 0.2, 0.05, 0.1]), 2 * COVARIANCE),
    make_mixture_component(1, 0.2, np.log([0.1, 0.3]), COVARIANCE[:2, :2]),
)
PRIOR = LearnedPrior(1, False, MIN_RATE, COMPONENTS)


@entry_point
def evaluate_two_tissue_prior(prior, particles, log_density):
    view_rows(log_density)[0] = compute_log_prior(
        prior, math.log(MIN_RATE), 2, view_rows(particles)
    )


def test_learned_density_is_t_mixture_plus_standard_prior():
    prior = make_kinetic_prior(None)
    odds = load_learned_mixture(PRIOR, np.array([0.0, 1, 1, 1]), prior.mixture)
    expected_odds = 0.98 * np.array([0.2, 0.8, 0]) + 0.02 / 3
    np.testing.assert_allclose(odds[1:] / odds.sum(), expected_odds, rtol=1e-6)

    offsets = np.random.default_rng(0).normal(size=(LANES, 4)) * np.linspace(0, 0.5, LANES)[:, None]
    points = COMPONENTS[0].mean + offsets
    phi = np.exp(points[:, 2:])
    particles = np.zeros((PARAMETER_ROWS, LANES), np.float32)
    particles[LOG_RATE : LOG_RATE + 2] = points[:, :2].T
    particles[PHI : PHI + 2] = phi.T
    particles[K1] = phi.sum(axis=1)
    actual = np.zeros(LANES, np.float32)
    evaluate_two_tissue_prior(prior, particles, actual)

    density = 0.02 / 3 * 2 / (np.log(3 / MIN_RATE) ** 2 * np.log(5000) * phi.sum(axis=1) ** 2)
    for component in COMPONENTS[:2]:
        scale_matrix = np.array(component.covariance) * 6 / 8
        distribution = stats.multivariate_t(component.mean, scale_matrix, 8, seed=1)
        mass = np.mean(distribution.rvs(200_000)[:, 0] > np.log(MIN_RATE))
        assert estimate_support_mass(component, MIN_RATE) == pytest.approx(mass, abs=0.02)
        density += 0.98 * component.weight * distribution.pdf(points) / phi.prod(axis=1) / mass
    np.testing.assert_allclose(actual, np.log(density / expected_odds[1]), atol=0.03)


def test_load_learned_mixture_keeps_excluded_order_at_zero_odds():
    odds = load_learned_mixture(PRIOR, np.array([0.0, 0, 1, 1]), make_kinetic_prior(None).mixture)
    assert odds[1] == 0
    assert odds.sum() == pytest.approx(2)


def test_merge_priors_weights_priors_equally_and_commutes():
    slow_component = make_mixture_component(1, 1, np.log([0.02, 0.3]), np.eye(2) / 50)
    slow_prior = LearnedPrior(1, False, 0.005, (slow_component,))
    merged = merge_priors([PRIOR, slow_prior])
    assert merged == merge_priors([slow_prior, PRIOR])
    assert merged.slowest_rate == 0.005
    components = merged.mixture_components
    slow_weight = sum(
        component.weight
        for component in components
        if component.order == 1 and component.mean[0] < np.log(0.045)
    )
    assert slow_weight == pytest.approx(0.5, abs=0.01)
    two_tissue_weight = sum(component.weight for component in components if component.order == 2)
    assert two_tissue_weight == pytest.approx(0.4, abs=0.01)
