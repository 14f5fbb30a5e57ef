"""Refit a RateMixture to weighted particles, by expectation-maximisation (EM)."""

from petfit.jit.compiler import kernel, unrolled
from petfit.jit.lanes import (
    allocate_scratch,
    maximum,
    reduce_sum,
    splat,
    view_rows,
)
from petfit.models.parameters import LOG_RATE, MAX_ORDER
from petfit.numerics.arrays import Array
from petfit.sampling.particles.layout import RATE_DENSITY, WEIGHT
from petfit.sampling.particles.particle_set import ParticleSet
from petfit.sampling.proposal.rate_mixture import (
    DEFENSIVE_WEIGHT,
    RateMixture,
    compute_component_density,
    factorise_covariance,
    remove_component,
)

# The components gain this much weight between them, so that one unlucky round cannot remove one.
_WEIGHT_SMOOTHING = 0.2
# An added component with less weight is removed, since each costs time for every particle.
_MIN_COMPONENT_WEIGHT = 0.04
# A refit counts the old component as this many particles, so that it cannot collapse onto one.
_PRIOR_PSEUDO_COUNT = 1.0
_COVARIANCE_ROWS = MAX_ORDER * MAX_ORDER


@unrolled
def compute_rate_moments(
    rate_count: int,
    mixture: RateMixture,
    particle_set: ParticleSet,
    particles: Array,
    component: int,
) -> None:
    """Set `mixture.moments` to the weighted mean and covariance of the particles' log rates.

    Each particle counts by its weight times the responsibility of `component`, or by its whole
    weight if `component` is -1.
    """
    moments = mixture.moments
    sums = allocate_scratch(MAX_ORDER)
    products = allocate_scratch(_COVARIANCE_ROWS)
    offset = allocate_scratch(MAX_ORDER)
    for i in range(rate_count):
        sums[i] = 0.0
        for k in range(i + 1):
            products[i * MAX_ORDER + k] = 0.0
    # Sums about a point inside the posterior keep float32 from cancelling a small variance.
    origin = particle_set.resampled_block[0]
    mass = splat(1e-20)
    for block in range(particle_set.block_count):
        particle = view_rows(particles[block])
        weight = particle[WEIGHT]
        if component >= 0:
            component_density = compute_component_density(rate_count, mixture, component, particle)
            weight *= maximum(component_density / particle[RATE_DENSITY], 1e-9)
        mass += weight
        for i in range(rate_count):
            offset[i] = particle[LOG_RATE + i] - origin[LOG_RATE + i, 0]
            sums[i] += weight * offset[i]
            for k in range(i + 1):
                products[i * MAX_ORDER + k] += weight * offset[i] * offset[k]
    moments.mass = reduce_sum(mass)
    for i in range(rate_count):
        mean = reduce_sum(sums[i]) / moments.mass
        moments.mean[i] = origin[LOG_RATE + i, 0] + mean
        for k in range(i + 1):
            cross_product = reduce_sum(products[i * MAX_ORDER + k]) - mean * reduce_sum(sums[k])
            moments.covariance[i, k] = cross_product / moments.mass


@kernel
def refit_mixture(mixture: RateMixture, particle_set: ParticleSet, particles: Array) -> None:
    """Update `mixture` by one regularised EM step on the current weights of `particles`."""
    rate_count = mixture.rate_count
    moments = mixture.moments
    total_weight = 0.0
    for component in range(mixture.component_count):
        compute_rate_moments(rate_count, mixture, particle_set, particles, component)
        weight = moments.mass / particle_set.total_weight
        effective_count = weight * particle_set.effective_size
        step_size = effective_count / (effective_count + _PRIOR_PSEUDO_COUNT)
        for i in range(rate_count):
            mixture.mean[component, i] += step_size * (moments.mean[i] - mixture.mean[component, i])
            for k in range(i + 1):
                change = moments.covariance[i, k] - mixture.covariance[component, i, k]
                mixture.covariance[component, i, k] += step_size * change
        factorise_covariance(mixture, component)
        mixture.weights[component] = weight
    # Most of a learned prior's components are far from any one voxel.
    for component in range(mixture.component_count - 1, 2 * rate_count - 2, -1):
        if mixture.weights[component] < _MIN_COMPONENT_WEIGHT:
            remove_component(mixture, component)
    for component in range(mixture.component_count):
        mixture.weights[component] += _WEIGHT_SMOOTHING / mixture.component_count
        total_weight += mixture.weights[component]
    for component in range(mixture.component_count):
        mixture.weights[component] *= (1 - DEFENSIVE_WEIGHT) / total_weight
