"""The prior density of the sorted log rates, the amplitudes phi, vB, log sigma and 1 / nu.

- In the standard prior, the rates and K1 = sum(phi) are log-uniform, the fractions phi / K1 are
  flat Dirichlet, and log sigma has the improper density 1 above the noise floor.
- A learned prior mixes the standard one with multivariate t components.
- A custom prior specifies each amplitude's and rate's distribution, and may put a gamma
  distribution on the noise precision.

In all three, vB has a density proportional to 1 / (vB + 0.05)^2, and 1 / nu is uniform.
"""

import math
from typing import Annotated

from petfit.jit.compiler import kernel
from petfit.jit.lanes import Lanes, Rows, splat, where
from petfit.jit.maths import LOG_ZERO, exp, log
from petfit.jit.structs import allocate
from petfit.models.parameters import (
    INVERSE_NU,
    K1,
    LOG_RATE,
    LOG_SIGMA,
    MAX_INVERSE_NU,
    MAX_K1,
    MAX_ORDER,
    MAX_RATE,
    MIN_K1,
    MIN_RATE,
    ORDER_COUNT,
    OUTCOME,
    PHI,
    RATE,
    VB,
)
from petfit.models.priors.custom import CustomPrior
from petfit.models.priors.distributions import (
    DISTRIBUTION_FIELD_COUNT,
    HIGH,
    LOW,
    compute_log_density,
    encode_distribution,
)
from petfit.models.priors.learned import LearnedMixture, compute_learned_density
from petfit.models.priors.local import RetentionKnots
from petfit.models.priors.rate_bounds import RateBoundMixture, compute_rate_density
from petfit.numerics.arrays import Array

# About a brain's vB. The prior's median is then 4.5%, and its tail still reaches a vessel's vB.
VB_OFFSET = 0.05
# Unlike the standard prior, a flat one does not constrain the amplitudes to the scale of K1.
_CUSTOM_K1_TAIL_FACTOR = 5.0


class Prior:
    """The struct of the prior. Rates are per minute, and amplitudes in mL/cm3/min."""

    log_order_odds: Annotated[Array, ORDER_COUNT]
    fits_vb: Annotated[Array, ORDER_COUNT]  # 1 for an order that has vB as a parameter, else 0
    has_t_errors: bool
    has_trapping: bool
    min_component_count: int  # of an order with tissue
    k1_tail_factor: float  # by which K1 may vary more than the TAC's magnitude suggests
    is_standard: bool  # true for the standard and learned priors, and false for a custom one
    rate_bounds: RateBoundMixture
    mixture: LearnedMixture
    knots: RetentionKnots
    is_exchangeable: bool  # whether a custom prior's components are identically distributed
    # One encoded distribution for each component. The standard prior fills only phi's HIGH.
    phi_priors: Annotated[Array, MAX_ORDER, DISTRIBUTION_FIELD_COUNT]
    rate_priors: Annotated[Array, MAX_ORDER, DISTRIBUTION_FIELD_COUNT]
    min_rate: float
    max_rate: float
    max_vb: float
    min_k1: float
    max_k1: float
    precision_shape: float  # 0 for a flat prior on log sigma
    precision_rate: float  # for sigma in the units of CompiledTac.values


def make_kinetic_prior(custom_prior: CustomPrior | None) -> Prior:
    """Return a `Prior` with the amplitudes and rates of `custom_prior`, or else the standard ones.

    `KineticModel.make_prior` fills the remaining fields.
    """
    prior = allocate(Prior)
    prior.max_vb = 1.0
    if custom_prior is None:
        _load_standard_kinetics(prior)
    else:
        _load_custom_kinetics(custom_prior, prior)
    return prior


def _load_standard_kinetics(prior: Prior) -> None:
    prior.is_standard = True
    prior.k1_tail_factor = 1.0
    prior.phi_priors[:, HIGH] = MAX_K1
    prior.min_rate = MIN_RATE
    prior.max_rate = MAX_RATE
    prior.min_k1 = MIN_K1
    prior.max_k1 = MAX_K1


def _load_custom_kinetics(custom_prior: CustomPrior, prior: Prior) -> None:
    factor = custom_prior.per_minute_factor
    for i in range(MAX_ORDER):
        component = custom_prior.get_component(i)
        previous_low = prior.rate_priors[i - 1, LOW]
        prior.phi_priors[i] = encode_distribution(component.phi, factor, 0.0)
        prior.rate_priors[i] = encode_distribution(component.theta, factor, previous_low)
    prior.is_exchangeable = custom_prior.is_exchangeable
    prior.k1_tail_factor = _CUSTOM_K1_TAIL_FACTOR
    prior.min_rate = prior.rate_priors[0, LOW]
    prior.max_rate = prior.rate_priors[-1, HIGH]
    prior.max_k1 = 2 * prior.phi_priors[:, HIGH].sum()  # unattainable, so K1 has no limit


@kernel
def count_free_rates(prior: Prior, order: int) -> int:
    """Return how many of `order` components have a rate to estimate. A trapping one has none."""
    return order - 1 if prior.has_trapping and order else order


@kernel
def fill_macroparameters(prior: Prior, order: int, particle: Rows) -> None:
    """Compute the particles' K1 and OUTCOME rows from their amplitudes and rates.

    The outcome is Ki, the last amplitude, with trapping, and otherwise V_D = sum(phi / rate).
    """
    k1 = splat(0.0)
    vd = splat(0.0)
    for i in range(order):
        k1 += particle[PHI + i]
        vd += particle[PHI + i] / particle[RATE + i]
    particle[K1] = k1
    particle[OUTCOME] = particle[PHI + order - 1] if prior.has_trapping and order else vd


@kernel
def compute_log_prior(prior: Prior, log_min_rate: float, order: int, particle: Rows) -> Lanes:
    """Return the particles' log prior density of every parameter except log sigma.

    The K1 row must be filled, and the rates must be sorted and within the prior's range.
    `log_min_rate` is the standard prior's lower bound, unless it has a mixture of bounds.
    """
    if not order:
        log_density = splat(0.0)
    elif prior.is_standard:
        log_density = _compute_standard_log_density(prior, log_min_rate, order, particle)
    else:
        log_density = _compute_custom_log_density(prior, order, particle)
    vb = particle[VB]
    inverse_nu = particle[INVERSE_NU]
    nuisance_density = splat(1 / MAX_INVERSE_NU if prior.has_t_errors else 1.0)
    if prior.fits_vb[order]:
        vb_normaliser = VB_OFFSET * (1 + VB_OFFSET / prior.max_vb)
        nuisance_density *= vb_normaliser / ((vb + VB_OFFSET) * (vb + VB_OFFSET))
    is_in_support = (
        (vb >= 0.0) & (vb <= prior.max_vb) & (inverse_nu >= 0.0) & (inverse_nu <= MAX_INVERSE_NU)
    )
    return where(is_in_support, log_density + log(nuisance_density), LOG_ZERO)


@kernel
def _compute_standard_log_density(
    prior: Prior, log_min_rate: float, order: int, particle: Rows
) -> Lanes:
    """Return the log density of the log rates and amplitudes in the standard or learned prior."""
    k1 = particle[K1]
    log_rate_range = math.log(MAX_RATE) - log_min_rate
    normaliser = splat(math.log(MAX_K1 / MIN_K1))
    rate_count = count_free_rates(prior, order)
    for i in range(order):
        normaliser *= k1 * (1 / max(i, 1))  # the flat Dirichlet has the density (order - 1)!
    density = splat(1 - prior.mixture.total_weight[order])
    if prior.rate_bounds.bound_count and rate_count:
        density *= compute_rate_density(prior.rate_bounds, rate_count, particle)
    else:
        for i in range(rate_count):
            normaliser *= log_rate_range / (i + 1)  # sorting maps rate_count! permutations to one
    density /= normaliser
    if prior.mixture.component_count[order]:
        density += compute_learned_density(order, prior.mixture, particle)
    is_in_support = (k1 >= prior.min_k1) & (k1 <= prior.max_k1) & (density > 0.0)
    return where(is_in_support, log(density), LOG_ZERO)


@kernel
def _compute_custom_log_density(prior: Prior, order: int, particle: Rows) -> Lanes:
    """Return the log density of the log rates and amplitudes in a custom prior."""
    log_density = splat(0.0)
    previous_rate = splat(0.0)
    for i in range(order):
        phi = particle[PHI + i]
        rate = particle[RATE + i]
        log_density += compute_log_density(prior.phi_priors[i], phi, phi, previous_rate)
        rate_log_density = compute_log_density(prior.rate_priors[i], rate, phi, previous_rate)
        log_density += rate_log_density + particle[LOG_RATE + i]  # with the log rate's Jacobian
        if prior.is_exchangeable:
            log_density += math.log(i + 1)  # sorting maps order! permutations to one
        previous_rate = rate
    return log_density


@kernel
def compute_log_sigma_prior(prior: Prior, particle: Rows) -> Lanes:
    """Return the log prior density of the particles' log sigma, which must exceed the noise floor.

    It is 0, unless the precision 1 / sigma^2 has a gamma prior.
    """
    shape = prior.precision_shape
    if not shape:
        return splat(0.0)
    log_scaled_precision = math.log(prior.precision_rate) - 2.0 * particle[LOG_SIGMA]
    return (
        shape * log_scaled_precision
        - exp(log_scaled_precision)
        + (math.log(2.0) - math.lgamma(shape))
    )
