"""The standard prior of the rates, as a mixture over its uncertain lower bound.

Given a bound b, n rates are independent and log-uniform on [b, MAX_RATE], and then sorted, so their
logs have the density n! / log(MAX_RATE / b)^n. The mixture over a discrete distribution of b is a
step function of the slowest rate.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta

from petfit.jit.compiler import kernel
from petfit.jit.lanes import LANES, Lanes, Rows, splat, where
from petfit.models.parameters import (
    LOG_RATE,
    MAX_ORDER,
    MAX_RATE,
    MAX_RATE_BOUND,
    MIN_RATE,
    ORDER_COUNT,
    PARAMETER_ROWS,
    PHI,
    RATE,
)
from petfit.models.priors.separation import compute_separation_factor
from petfit.numerics.arrays import Array

MAX_BOUND_COUNT = 12
# This many draws estimate the normalising constant of the separation factor to 1%.
_NORMALISER_DRAW_COUNT = 16_384

MinRate = Annotated[float, Meta(ge=MIN_RATE, le=MAX_RATE_BOUND)]
# Pairs of a lower bound on the rates, per minute, and its probability.
MinRateDistribution = tuple[tuple[MinRate, Annotated[float, Meta(gt=0, le=1)]], ...]


class RateBoundMixture:
    """The struct of a `MinRateDistribution`, with its bounds in ascending order."""

    bound_count: int  # 0 if there is no mixture, and each TAC has one bound
    separates_tissues: bool  # whether the density is multiplied by the separation factor
    log_min_rate: Annotated[Array, MAX_BOUND_COUNT]
    probability: Annotated[Array, MAX_BOUND_COUNT]
    # Each bound's probability times its normalised density. The first axis is the number of rates.
    weighted_density: Annotated[Array, ORDER_COUNT, MAX_BOUND_COUNT]


def load_rate_bounds(
    rate_bounds: MinRateDistribution, separates_tissues: bool, mixture: RateBoundMixture
) -> None:
    """Fill `mixture` from `rate_bounds`, whose probabilities need not sum to 1."""
    rate_bounds = tuple(sorted(rate_bounds))
    mixture.bound_count = len(rate_bounds)
    mixture.separates_tissues = separates_tissues
    total_probability = sum(probability for _, probability in rate_bounds)
    for index, (min_rate, probability) in enumerate(rate_bounds):
        weight = probability / total_probability
        mixture.log_min_rate[index] = math.log(min_rate)
        mixture.probability[index] = weight
        for rate_count in range(1, ORDER_COUNT):
            density = math.factorial(rate_count) / math.log(MAX_RATE / min_rate) ** rate_count
            mass = _estimate_separated_mass(rate_count, min_rate) if separates_tissues else 1.0
            mixture.weighted_density[rate_count, index] = weight * density / mass


def compute_bound_cdf(rate_bounds: MinRateDistribution, rates: Array) -> Array:
    """Return the probability that the bound lies below each of `rates`, which are per minute."""
    log_bounds, cdf = _tabulate_cdf(rate_bounds)
    return np.interp(np.log(rates), log_bounds, cdf)


def compute_bound_quantile(rate_bounds: MinRateDistribution, level: float) -> float:
    """Return the `level` quantile of the bound, per minute, to three significant digits."""
    log_bounds, cdf = _tabulate_cdf(rate_bounds)
    return float(f"{math.exp(np.interp(level, cdf, log_bounds)):.3g}")


def _tabulate_cdf(rate_bounds: MinRateDistribution) -> tuple[Array, Array]:
    """Return the sorted log bounds, and the mid-distribution function at each.

    Each bound represents the rates around it, so half of its probability lies below it. The
    interpolated quantiles then vary continuously with the probabilities.
    """
    bounds, probabilities = np.array(sorted(rate_bounds)).T
    return np.log(bounds), (np.cumsum(probabilities) - probabilities / 2) / probabilities.sum()


def average_rate_bounds(distributions: Sequence[MinRateDistribution]) -> MinRateDistribution:
    """Return the equally weighted mixture of several scans' distributions, ignoring empty ones.

    Scans of one tracer share their model discrepancy, so their evidence must not be multiplied.
    """
    non_empty = [distribution for distribution in distributions if distribution]
    mixture = defaultdict[float, float](float)
    for min_rate, probability in sorted(itertools.chain(*non_empty)):
        mixture[min_rate] += probability / len(non_empty)
    return tuple((rate, float(f"{probability:.3g}")) for rate, probability in mixture.items())


def make_particle_blocks(log_rates: Array, phi: Array) -> Rows:
    """Arrange draws as particles on which a kernel can run uncompiled, vectorised by numpy.

    `log_rates` and `phi` have one row for each component and one column for each draw. The number
    of draws must be a multiple of LANES. The result has shape (PARAMETER_ROWS, block_count, LANES).
    """
    particles = np.zeros((PARAMETER_ROWS, phi.shape[1]), np.float32)
    particles[LOG_RATE : LOG_RATE + len(log_rates)] = log_rates
    particles[RATE : RATE + len(log_rates)] = np.exp(log_rates)
    particles[PHI : PHI + len(phi)] = phi
    return particles.reshape(PARAMETER_ROWS, -1, LANES)


@functools.cache
def _estimate_separated_mass(rate_count: int, min_rate: float) -> float:
    """Estimate the prior mean of the separation factor, its normaliser, by Monte Carlo."""
    uniforms, exponentials = _draw_common_variates()
    log_rates = math.log(min_rate) + math.log(MAX_RATE / min_rate) * uniforms[:rate_count]
    # Independent exponentials, once normalised, are flat Dirichlet. The factor ignores their scale.
    particles = make_particle_blocks(np.sort(log_rates, axis=0), exponentials[:rate_count])
    return float(compute_separation_factor(rate_count, particles).mean())


@functools.cache
def _draw_common_variates() -> tuple[Array, Array]:
    """Return the uniform and exponential variates that the estimates for all bounds share."""
    rng = np.random.default_rng(0)
    shape = (MAX_ORDER, _NORMALISER_DRAW_COUNT)
    return rng.random(shape), rng.exponential(size=shape)


@kernel
def compute_rate_density(mixture: RateBoundMixture, rate_count: int, particle: Rows) -> Lanes:
    """Return the density of the sorted log rates, times the separation factor if it is enabled."""
    density = splat(0.0)
    for index in range(mixture.bound_count):
        is_above_bound = particle[LOG_RATE] >= mixture.log_min_rate[index]
        density += where(is_above_bound, mixture.weighted_density[rate_count, index], 0.0)
    if mixture.separates_tissues:
        return density * compute_separation_factor(rate_count, particle)
    return density
