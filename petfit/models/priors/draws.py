"""Random draws from the prior, made with numpy.

As in kernels, `order` is the number of components. Each mixture component of a learned prior has a
separate random stream, so that nearly equal priors give nearly equal draws.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from petfit.jit.lanes import LANES, Rows
from petfit.models.parameters import (
    INVERSE_NU,
    LOG_RATE,
    LOG_ZERO_RATE,
    MAX_INVERSE_NU,
    MAX_K1,
    MAX_ORDER,
    MAX_RATE,
    MIN_K1,
    PARAMETER_ROWS,
    PHI,
    RATE,
    VB,
)
from petfit.models.priors.density import VB_OFFSET, Prior, count_free_rates, fill_macroparameters
from petfit.models.priors.distributions import compute_quantiles
from petfit.models.priors.learned import LearnedMixture, MixtureComponent, draw_in_support
from petfit.models.priors.local import compute_local_factor, compute_retention
from petfit.models.priors.rate_bounds import RateBoundMixture, make_particle_blocks
from petfit.models.priors.separation import compute_separation_factor
from petfit.numerics.arrays import Array


class KineticDraws(NamedTuple):
    """Draws of the components' rates and amplitudes, with one column for each draw."""

    log_rates: Array  # per minute and ascending; a trapping component has no row
    phi: Array  # mL/cm3/min


def draw_from_prior(
    prior: Prior,
    min_rate: float,
    order: int,
    count: int,
    rng: np.random.Generator,
    local_factors: Array | None = None,
) -> Array:
    """Draw `count` particles from the prior of one order.

    Args:
        prior: The prior to draw from.
        min_rate: The standard prior's lower bound per minute, unless it has a mixture of bounds.
        order: The number of components.
        count: The number of draws.
        rng: The source of randomness.
        local_factors: A voxel's local prior, shape (KNOT_COUNT,), if it has one.

    Returns:
        Shape (PARAMETER_ROWS, count). Only the log rates, phi, vB and 1 / nu are filled.
    """
    propose = partial(draw_kinetics, prior, min_rate, order, rng=rng)
    if prior.knots.is_enabled and order and local_factors is not None:
        relative_factors = local_factors / local_factors.max()
        compute_acceptance = partial(_compute_local_acceptance, prior, relative_factors, order)
        log_rates, phi = _sample_by_rejection(propose, compute_acceptance, count, rng)
    else:
        log_rates, phi = propose(count)
    draws = np.zeros((PARAMETER_ROWS, count))
    draws[LOG_RATE : LOG_RATE + len(log_rates)] = log_rates
    draws[PHI : PHI + order] = phi
    if prior.fits_vb[order]:
        # Under vB's prior, 1 / (vB + VB_OFFSET) is uniform.
        reciprocals = rng.uniform(1 / (prior.max_vb + VB_OFFSET), 1 / VB_OFFSET, count)
        draws[VB] = 1 / reciprocals - VB_OFFSET
    if prior.has_t_errors:
        draws[INVERSE_NU] = rng.uniform(0, MAX_INVERSE_NU, count)
    return draws


def draw_kinetics(
    prior: Prior, min_rate: float, order: int, count: int, rng: np.random.Generator
) -> KineticDraws:
    """Draw the rates and amplitudes of `order` components from `prior`, with no local factor.

    `min_rate` is the standard prior's lower bound per minute, unless it has a mixture of bounds.
    """
    if not prior.is_standard:
        return _draw_custom(prior, order, count, rng)
    rate_count = count_free_rates(prior, order)
    if prior.rate_bounds.bound_count and rate_count:
        draws = _draw_from_bound_mixture(prior.rate_bounds, rate_count, order, count, rng)
    else:
        draws = _draw_standard(rate_count, min_rate, order, count, rng)
    _substitute_learned_draws(prior.mixture, draws, rng.spawn(1)[0])
    return draws


def compute_draw_retentions(prior: Prior, draws: KineticDraws) -> Array:
    """Return the retention (see `local.py`) of each draw. Their count is a multiple of LANES."""
    particles = make_particle_blocks(draws.log_rates, draws.phi)
    _fill_block_macroparameters(prior, particles)
    return np.ravel(compute_retention(len(draws.phi), particles))


def _fill_block_macroparameters(prior: Prior, particles: Rows) -> None:
    """Fill the K1 and OUTCOME rows of the output of `make_particle_blocks`."""
    order = int(particles[PHI : PHI + MAX_ORDER].any(axis=(1, 2)).sum())
    particles[RATE : RATE + order] += math.exp(LOG_ZERO_RATE)  # a trapping rate must not be 0
    fill_macroparameters(prior, order, particles)


def _compute_local_acceptance(
    prior: Prior, relative_factors: Array, order: int, particles: Rows
) -> Array:
    """Return each particle's local factor, which is a probability since the largest factor is 1."""
    _fill_block_macroparameters(prior, particles)
    return compute_local_factor(prior.knots, relative_factors, order, particles)


def _sample_by_rejection(
    propose: Callable[[int], KineticDraws],
    compute_acceptance: Callable[[Rows], Array],
    count: int,
    rng: np.random.Generator,
) -> KineticDraws:
    """Return `count` draws of `propose`, each accepted with the probability computed for it."""
    block_count = count // 4 + 1  # about a quarter are accepted, so one batch often suffices
    batches: list[Array] = []
    while sum(batch.shape[1] for batch in batches) < count:
        log_rates, phi = propose(LANES * block_count)
        uniforms = rng.random((block_count, LANES))
        is_accepted = np.ravel(uniforms < compute_acceptance(make_particle_blocks(log_rates, phi)))
        batches.append(np.vstack([log_rates, phi])[:, is_accepted])
    accepted = np.hstack(batches)[:, :count]
    return KineticDraws(accepted[: len(log_rates)], accepted[len(log_rates) :])


def _draw_from_bound_mixture(
    mixture: RateBoundMixture, rate_count: int, order: int, count: int, rng: np.random.Generator
) -> KineticDraws:
    """Draw a lower bound for each particle, and then its kinetics from the standard prior."""
    draws = KineticDraws(np.zeros((rate_count, count)), np.zeros((order, count)))
    cumulative_probability = np.cumsum(mixture.probability[: mixture.bound_count - 1])
    bound_indices = np.searchsorted(cumulative_probability, rng.random(count))
    compute_acceptance = partial(compute_separation_factor, rate_count)
    for index in np.unique(bound_indices):
        mask = bound_indices == index
        draw_count = int(np.sum(mask))
        min_rate = math.exp(mixture.log_min_rate[index])
        propose = partial(_draw_standard, rate_count, min_rate, order, rng=rng)
        if mixture.separates_tissues:
            log_rates, phi = _sample_by_rejection(propose, compute_acceptance, draw_count, rng)
        else:
            log_rates, phi = propose(draw_count)
        draws.log_rates[:, mask] = log_rates
        draws.phi[:, mask] = phi
    return draws


def _draw_standard(
    rate_count: int, min_rate: float, order: int, count: int, rng: np.random.Generator
) -> KineticDraws:
    """Draw log-uniform rates, a log-uniform K1, and flat Dirichlet fractions of that K1."""
    log_rates = rng.uniform(math.log(min_rate), math.log(MAX_RATE), (rate_count, count))
    k1 = MIN_K1 * (MAX_K1 / MIN_K1) ** rng.random(count)
    exponentials = rng.exponential(size=(order, count))
    phi = k1 * exponentials / (exponentials.sum(axis=0) + 1e-300)
    return KineticDraws(np.sort(log_rates, axis=0), phi)


def _substitute_learned_draws(
    mixture: LearnedMixture, draws: KineticDraws, rng: np.random.Generator
) -> None:
    """Overwrite each of `draws` with a mixture component's, with that component's probability."""
    rate_count = len(draws.log_rates)
    order, count = draws.phi.shape
    if not mixture.component_count[order]:
        return
    size = rate_count + order
    min_rate = math.exp(mixture.log_min_rate)
    # An index beyond the last component keeps the standard prior's draw.
    component_indices = np.searchsorted(np.cumsum(mixture.weight[order]), rng.random(count))
    for index, component_rng in enumerate(rng.spawn(int(mixture.component_count[order]))):
        component = MixtureComponent(
            order=rate_count,
            weight=1.0,
            mean=mixture.mean[order, index, :size].tolist(),
            covariance=mixture.covariance[order, index, :size, :size].tolist(),
        )
        mask = component_indices == index
        points = draw_in_support(component, min_rate, int(np.sum(mask)), component_rng).T
        draws.log_rates[:, mask] = points[:rate_count]
        draws.phi[:, mask] = np.exp(points[rate_count:])


def _draw_custom(prior: Prior, order: int, count: int, rng: np.random.Generator) -> KineticDraws:
    """Draw each component of a custom prior by inversion, and then sort the components by rate."""
    rates = np.zeros((order, count))
    phi = np.zeros((order, count))
    for i in range(order):
        phi[i] = compute_quantiles(prior.phi_priors[i], phi[i], rates[i - 1], rng.random(count))
        rates[i] = compute_quantiles(prior.rate_priors[i], phi[i], rates[i - 1], rng.random(count))
    sort_indices = np.argsort(rates, axis=0)
    return KineticDraws(
        np.log(np.take_along_axis(rates, sort_indices, axis=0)),
        np.take_along_axis(phi, sort_indices, axis=0),
    )
