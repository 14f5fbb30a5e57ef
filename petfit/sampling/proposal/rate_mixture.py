"""The proposal for sorted log rates: a defensive mixture, refitted to weighted particles by EM.

A surplus compartment can take any rate, or split another in two, so the posterior of order m is
often m ridges that meet in m - 1 corners. The mixture has one component for each of those,
initialised from the posterior of order m - 1. A component is an affine image of independent t
variables with two degrees of freedom: their tails are heavy and their density needs no exponential.
A fixed fraction of the draws is uniform over the whole range, so that a mode which the fit has lost
can still be found.
"""

import math
from typing import Annotated

import numpy as np

from petfit.jit.compiler import inlined, kernel, unrolled
from petfit.jit.lanes import (
    LANES,
    Lanes,
    Rows,
    allocate_scratch,
    minimum,
    splat,
    sqrt,
)
from petfit.models.parameters import LOG_RATE, MAX_ORDER
from petfit.models.priors.learned import MAX_MIXTURE_COMPONENTS
from petfit.numerics.arrays import Array

# The weight of the uniform, defensive component. Most of its draws are wasted on a narrow
# posterior, but fewer would find a lost mode later.
DEFENSIVE_WEIGHT = 0.08
# A little above the t scale that best approximates a unit normal.
_SCALE_PER_SD = 0.9
_QUADRATIC_INFLATION = 0.5  # a variance v is widened to v + _QUADRATIC_INFLATION * v**2
# Multiplies the lower order's variances, since a new rate loosens those that were there.
_BIRTH_INFLATION = 2.0
_MIN_VARIANCE = 1e-8  # keeps a collapsed component's Cholesky factor invertible
_MAX_COMPONENTS = 2 * MAX_ORDER - 1 + MAX_MIXTURE_COMPONENTS
_QUEUE_CAPACITY = 2 * LANES
# Its power of 1.5 must stay finite in float32.
_MAX_PRODUCT = 1e18


class RateMoments:
    """The total weight, mean and covariance of some particles' log rates."""

    mass: float
    mean: Annotated[Array, MAX_ORDER]
    covariance: Annotated[Array, MAX_ORDER, MAX_ORDER]  # lower triangle


class RateMixture:
    """A mixture of t components and one uniform component, over sorted log rates."""

    rate_count: int
    min_log_rate: float
    max_log_rate: float
    component_count: int
    weights: Annotated[Array, _MAX_COMPONENTS]  # they sum to 1 - DEFENSIVE_WEIGHT
    mean: Annotated[Array, _MAX_COMPONENTS, MAX_ORDER]
    covariance: Annotated[Array, _MAX_COMPONENTS, MAX_ORDER, MAX_ORDER]
    scale_cholesky: Annotated[Array, _MAX_COMPONENTS, MAX_ORDER, MAX_ORDER]  # lower triangular
    # The rest is workspace.
    candidates: Annotated[Array, MAX_ORDER, LANES]  # draws that may yet be rejected
    lane_buffer: Annotated[Array, LANES]
    queue: Annotated[Array, MAX_ORDER, _QUEUE_CAPACITY]  # accepted draws that await a full block
    moments: RateMoments


@kernel
def initialise_mixture(
    mixture: RateMixture,
    rate_count: int,
    min_log_rate: float,
    max_log_rate: float,
    lower_moments: RateMoments,
) -> None:
    """Give `mixture` a component for each way of adding one rate to the order below.

    The new rate lies between two old ones, or splits one. `lower_moments` describes the posterior
    with `rate_count` - 1 rates, and is not used if there are none.
    """
    mixture.rate_count = rate_count
    mixture.min_log_rate = min_log_rate
    mixture.max_log_rate = max_log_rate
    mixture.component_count = 2 * rate_count - 1
    for component in range(mixture.component_count):
        mixture.weights[component] = (1 - DEFENSIVE_WEIGHT) / mixture.component_count
        mean = mixture.mean[component]
        covariance = mixture.covariance[component]
        new_index = component // 2
        is_split = component % 2 == 1
        for i in range(rate_count):
            lower_index = i - 1 if i > new_index else i
            mean[i] = lower_moments.mean[lower_index]
            for k in range(i + 1):
                lower_covariance = lower_moments.covariance[
                    lower_index, k - 1 if k > new_index else k
                ]
                covariance[i, k] = (
                    0.0 if i == new_index or k == new_index else _BIRTH_INFLATION * lower_covariance
                )
        if is_split:
            # A rate whose SD is s can split by about sqrt(s) each way before the fit worsens.
            variance = math.sqrt(abs(lower_moments.covariance[new_index, new_index]))
            mean[new_index] -= math.sqrt(variance)
            mean[new_index + 1] += math.sqrt(variance)
            covariance[new_index, new_index] = 0.5 * variance
            covariance[new_index + 1, new_index + 1] += 0.5 * variance
        else:
            below = lower_moments.mean[new_index - 1] if new_index > 0 else min_log_rate
            above = lower_moments.mean[new_index] if new_index < rate_count - 1 else max_log_rate
            mean[new_index] = (below + above) / 2
            covariance[new_index, new_index] = (above - below) * (above - below) / 12 + 0.1
        factorise_covariance(mixture, component)


@kernel
def add_component(mixture: RateMixture, weight: float) -> int:
    """Append a component with this relative `weight`, rescale the others, and return its index.

    The caller sets its mean and covariance.
    """
    for component in range(mixture.component_count):
        mixture.weights[component] *= 1 - weight
    mixture.weights[mixture.component_count] = weight * (1 - DEFENSIVE_WEIGHT)
    mixture.component_count += 1
    return mixture.component_count - 1


@kernel
def remove_component(mixture: RateMixture, component: int) -> None:
    """Replace `component` by the last one. The caller must normalise the weights afterwards."""
    mixture.component_count -= 1
    last = mixture.component_count
    mixture.weights[component] = mixture.weights[last]
    for i in range(mixture.rate_count):
        mixture.mean[component, i] = mixture.mean[last, i]
        for k in range(i + 1):
            mixture.covariance[component, i, k] = mixture.covariance[last, i, k]
            mixture.scale_cholesky[component, i, k] = mixture.scale_cholesky[last, i, k]


@kernel
def factorise_covariance(mixture: RateMixture, component: int) -> None:
    """Set the Cholesky factor of a component's t scale matrix from its widened covariance."""
    covariance = mixture.covariance[component]
    cholesky = mixture.scale_cholesky[component]
    for i in range(mixture.rate_count):
        for k in range(i + 1):
            remainder = covariance[i, k]
            if k == i:
                # A wide posterior is flat up to the bounds, so its proposal extends past them.
                remainder += _QUADRATIC_INFLATION * remainder * remainder
            remainder *= _SCALE_PER_SD * _SCALE_PER_SD
            for earlier in range(k):
                remainder -= cholesky[i, earlier] * cholesky[k, earlier]
            if k < i:
                cholesky[i, k] = remainder / cholesky[k, k]
            else:
                min_variance = _MIN_VARIANCE + 1e-4 * covariance[i, i]
                cholesky[i, i] = math.sqrt(remainder if remainder > min_variance else min_variance)


@kernel
def temper_mixture(mixture: RateMixture, inverse_temperature: float) -> None:
    """Widen a mixture fitted to the posterior, to suit a likelihood raised to a power below 1."""
    for component in range(mixture.component_count):
        factorise_covariance(mixture, component)
        for i in range(mixture.rate_count):
            # A rate that already spans its range cannot spread further.
            max_inflation = 0.5 / (mixture.covariance[component, i, i] + _MIN_VARIANCE)
            for k in range(i + 1):
                mixture.scale_cholesky[component, i, k] *= math.sqrt(
                    1 + min(1.5 * (1 - inverse_temperature) / inverse_temperature, max_inflation)
                )


@inlined
def compute_component_density(
    rate_count: int, mixture: RateMixture, component: int, particle: Rows
) -> Lanes:
    """Return one component's density at each particle's log rates, times its mixture weight."""
    cholesky = mixture.scale_cholesky[component]
    t_variates = allocate_scratch(MAX_ORDER)
    normaliser = mixture.weights[component]
    product = splat(1.0)
    for i in range(rate_count):
        z = particle[LOG_RATE + i] - mixture.mean[component, i]
        for k in range(i):
            z -= cholesky[i, k] * t_variates[k]
        inverse = np.float32(1) / cholesky[i, i]  # a bare 1 would promote it to float64
        t_variates[i] = z * inverse
        normaliser *= inverse
        product *= 2.0 + t_variates[i] * t_variates[i]
    product = minimum(product, _MAX_PRODUCT)
    return normaliser / (product * sqrt(product))


@kernel
def compute_mixture_density(mixture: RateMixture, particle: Rows) -> Lanes:
    """Return the density of the whole mixture at each particle's log rates."""
    return _sum_component_densities(mixture.rate_count, mixture, particle)


@unrolled
def _sum_component_densities(rate_count: int, mixture: RateMixture, particle: Rows) -> Lanes:
    """Return the mixture's density at the particles' log rates, including its uniform component."""
    uniform_density = DEFENSIVE_WEIGHT if rate_count else 1.0
    for i in range(rate_count):
        uniform_density *= (i + 1) / (mixture.max_log_rate - mixture.min_log_rate)
    density = splat(uniform_density)
    for component in range(mixture.component_count):
        density += compute_component_density(rate_count, mixture, component, particle)
    return density


@kernel
def is_in_support(mixture: RateMixture, log_rates: Rows) -> Lanes:
    """Return a mask of the lanes whose `log_rates` ascend and lie within the mixture's bounds."""
    slower = splat(mixture.min_log_rate)
    is_supported = slower <= mixture.max_log_rate
    for i in range(mixture.rate_count):
        is_supported &= log_rates[i] >= slower
        slower = log_rates[i]
    return is_supported & (slower <= mixture.max_log_rate)
