"""The prior over rate bounds and distinct tissues, against draws that share none of its code."""

import numpy as np
import pytest
from scipy.special import gammaln, logsumexp

from petfit.data.frames import Frames
from petfit.data.series import Series
from petfit.io.settings import load_settings
from petfit.models.responses.convolution import Convolution
from tests import studies
from tests.models.likelihoods import compute_weighted_rss
from tests.monte_carlo import LIGHT_SMC_PRIOR, make_jittered_copies

RATE_BOUNDS = ((0.002, 0.2), (0.01, 0.5), (0.04, 0.3))  # each with its probability
TAC = studies.add_noise(studies.solve_ode(0.2, 0.1, (0.05, 0.02))[0], 0.8, 1)[0]
DRAW_COUNT = 200_000  # for each order and bound


def draw_kinetics(order, min_rate, rng):
    """Return rates, amplitudes, and the normalised separation factor as the manual defines it."""
    rates = np.sort(min_rate * (3 / min_rate) ** rng.random((DRAW_COUNT, order)), axis=1)
    phi = 0.001 * 5000 ** rng.random((DRAW_COUNT, 1)) * rng.dirichlet(np.ones(order), DRAW_COUNT)
    volumes = phi / (rates + 0.035)
    amplitude_fractions = phi / phi.sum(axis=1, keepdims=True)
    volume_fractions = volumes / volumes.sum(axis=1, keepdims=True)
    fractions = (amplitude_fractions + volume_fractions) / 2
    powers = np.column_stack([fractions / 0.08, np.diff(np.log(rates)) / 1.1]) ** 4
    separation = np.prod(powers / (1 + powers), axis=1)
    return rates, phi, separation / separation.mean()


@pytest.fixture(scope="module")
def expected_evidence():
    """The log evidence by order, and its standard error. Sigma integrates out."""
    rng = np.random.default_rng(0)
    grid_rates = np.geomspace(0.002, 3, 2000)
    convolution = Convolution(Series(studies.BLOOD_TIME, studies.PLASMA), grid_rates)
    responses = convolution.compute_frame_values(Frames(studies.FRAME_START, studies.FRAME_END)).T
    half_count = len(TAC) / 2
    estimates = []
    for order in (1, 2, 3):
        log_weights = []
        for min_rate, probability in RATE_BOUNDS:
            rates, phi, separation = draw_kinetics(order, min_rate, rng)
            rss = compute_weighted_rss(TAC, responses, phi, np.searchsorted(grid_rates, rates.T))
            log_likelihood = np.log(0.5) + gammaln(half_count) - half_count * np.log(np.pi * rss)
            log_weights.append(log_likelihood + np.log(probability * separation / DRAW_COUNT))
        log_evidence = logsumexp(log_weights)
        estimates.append((log_evidence, np.linalg.norm(np.exp(log_weights - log_evidence))))
    return np.transpose(estimates)


def compute_z_scores(expected_evidence, sampler, **overrides):
    """Return the error of each order's log evidence, in standard errors."""
    expected, expected_error = expected_evidence
    actual = studies.fit_with_blood(
        make_jittered_copies(TAC, 32),
        sampler=sampler,
        prior=load_settings("default", {}).model.make_learned_prior(0.01, RATE_BOUNDS),
        order_prior=[1, 1, 1],
        errors="normal",
        shared_errors=False,
        blood_volume=False,
        delay=0,
        weight=studies.FRAME_WEIGHTS,
        effort=5,
        **overrides,
    ).log_evidence
    standard_error = np.hypot(expected_error, actual.std(axis=0) / np.sqrt(len(actual)))
    assert standard_error.max() < 0.025
    return (actual.mean(axis=0) - expected) / standard_error


@pytest.mark.parametrize("sampler", ["smc", "mcmc", "smc-prior"])
def test_sampler_evidence_matches_draws_from_prior(expected_evidence, sampler):
    z_scores = compute_z_scores(expected_evidence, sampler, smc_prior=LIGHT_SMC_PRIOR)
    assert np.abs(z_scores).max() < 4


def test_evidence_without_distinct_tissues_differs_from_draws(expected_evidence):
    z_scores = compute_z_scores(expected_evidence, "smc", distinct_tissues=False)
    assert np.abs(z_scores).max() > 4
