"""The particles of SMC from the prior: their densities, and their random-walk moves.

The prior of sigma is improper, or so wide that its draws underflow. So log sigma starts from a wide
logistic around each particle's own residual SD, and the ratio of its prior to that is tempered with
the likelihood. In a particle, LOG_PROPOSAL is the log of the initial density, and LOG_WEIGHT that
of the factor that is tempered.
"""

import math

from petfit.data.frames import FRAME_CAPACITY
from petfit.jit.compiler import kernel
from petfit.jit.lanes import LANES, Lanes, Rows, allocate_scratch, maximum, reduce_max, splat, where
from petfit.jit.maths import LOG_ZERO, exp, log
from petfit.models.compiled import CompiledModel, CompiledTac, compute_tac_log_prior
from petfit.models.likelihood import (
    EXPANSION_ROWS,
    compute_log_likelihood,
    expand_rates,
    predict_tac,
)
from petfit.models.parameters import INVERSE_NU, LOG_RATE, LOG_SIGMA, LOG_ZERO_RATE, PHI, VB
from petfit.models.priors.density import (
    compute_log_sigma_prior,
    count_free_rates,
    fill_macroparameters,
)
from petfit.sampling.chunk_kernel import OrderState, TemperingState
from petfit.sampling.particles.layout import (
    LOG_PROPOSAL,
    LOG_RESIDUAL_SD,
    LOG_WEIGHT,
    PARTICLE_ROWS,
)
from petfit.sampling.particles.random_state import RandomState, draw_uniform_lanes
from petfit.sampling.particles.random_walk import (
    MAX_WALK_DIMENSIONS,
    accept_or_reject,
    compute_log_target_ratio,
    propose_step,
)
from petfit.sampling.proposal.conditional import MAX_LOG_SIGMA, compute_activity_weighted_rss
from petfit.sampling.proposal.gaussian_approximation import GaussianApproximation
from petfit.sampling.proposal.logistic import (
    compute_logistic_log_density,
    compute_logistic_quantile,
)
from petfit.sampling.proposal.rate_mixture import is_in_support

# Of that logistic. It is wider than log sigma's posterior on a typical scan, and so covers it.
_LOG_SIGMA_SCALE = 0.25
# Path sampling squares the log weights, and the square must stay finite in float32.
_MIN_LOG_WEIGHT = -1e15


@kernel
def predict_with_residual_sd(
    model: CompiledModel,
    tac: CompiledTac,
    approximation: GaussianApproximation,
    particle: Rows,
    expansion: Rows,
    predicted: Rows,
) -> None:
    """Fill `predicted` with a block's TACs, and LOG_RESIDUAL_SD with the log SD of their residuals.

    `expansion` holds the Chebyshev coefficients of the particles' rates.
    """
    predict_tac(model, approximation.order, particle, expansion, predicted)
    variance = compute_activity_weighted_rss(model, tac, approximation, predicted) * (
        1 / model.frame_count
    )
    particle[LOG_RESIDUAL_SD] = 0.5 * log(variance + tac.noise_floor * tac.noise_floor)


@kernel
def _get_sigma_distribution(tac: CompiledTac, particle: Rows) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return the centre, scale and bounds of the logistic from which log sigma starts."""
    low = splat(math.log(tac.noise_floor))
    return particle[LOG_RESIDUAL_SD], splat(_LOG_SIGMA_SCALE), low, splat(MAX_LOG_SIGMA)


@kernel
def draw_initial_sigma(tac: CompiledTac, random_state: RandomState, particle: Rows) -> None:
    """Draw a block's log sigma from its initial distribution, around LOG_RESIDUAL_SD."""
    centre, scale, low, high = _get_sigma_distribution(tac, particle)
    particle[LOG_SIGMA] = compute_logistic_quantile(
        draw_uniform_lanes(random_state), centre, scale, low, high
    )[0]


@kernel
def evaluate_particles(
    model: CompiledModel,
    tac: CompiledTac,
    tempering: TemperingState,
    approximation: GaussianApproximation,
    particle: Rows,
) -> None:
    """Predict a block's TACs, and set its LOG_RESIDUAL_SD, LOG_PROPOSAL and LOG_WEIGHT."""
    expansion = allocate_scratch(EXPANSION_ROWS)
    predicted = allocate_scratch(FRAME_CAPACITY)
    expand_rates(model, approximation.order, particle, expansion)
    predict_with_residual_sd(model, tac, approximation, particle, expansion, predicted)
    compute_log_densities(model, tac, approximation.order, tempering, particle, predicted)


@kernel
def compute_log_densities(
    model: CompiledModel,
    tac: CompiledTac,
    order: int,
    tempering: TemperingState,
    particle: Rows,
    predicted: Rows,
) -> None:
    """Set a block's LOG_PROPOSAL and LOG_WEIGHT from its `predicted` TACs.

    The highest LOG_WEIGHT within the prior's support updates `tempering.max_log_weight`.
    """
    centre, scale, low, high = _get_sigma_distribution(tac, particle)
    fill_macroparameters(model.prior, order, particle)
    log_prior = compute_tac_log_prior(model, tac, order, particle)
    is_supported = is_in_support(tempering.rate_mixture, particle) & (log_prior > 0.5 * LOG_ZERO)
    is_supported &= particle[LOG_SIGMA] >= low
    log_sigma_density = compute_logistic_log_density(particle[LOG_SIGMA], centre, scale, low, high)
    log_tempered_factor = compute_log_likelihood(model, tac, particle, predicted)
    log_tempered_factor += compute_log_sigma_prior(model.prior, particle) - log_sigma_density
    particle[LOG_PROPOSAL] = where(is_supported, log_prior + log_sigma_density, LOG_ZERO)
    particle[LOG_WEIGHT] = maximum(log_tempered_factor, _MIN_LOG_WEIGHT)
    tempering.max_log_weight = max(
        tempering.max_log_weight, reduce_max(where(is_supported, particle[LOG_WEIGHT], LOG_ZERO))
    )


@kernel
def apply_random_walk_move(
    model: CompiledModel,
    tac: CompiledTac,
    tempering: TemperingState,
    order_state: OrderState,
    random_state: RandomState,
    particle: Rows,
) -> None:
    """Apply one random-walk Metropolis move to a block, in place, for the tempered posterior."""
    order = order_state.proposal.order
    position = allocate_scratch(MAX_WALK_DIMENSIONS)
    proposed = allocate_scratch(PARTICLE_ROWS)
    convert_to_walk_coordinates(model, order, particle, position)
    propose_step(order_state.random_walk, random_state, position)
    _convert_from_walk_coordinates(model, order, position, proposed)
    evaluate_particles(model, tac, tempering, order_state.proposal.approximation, proposed)
    jacobian = splat(1.0)
    for i in range(order):
        jacobian *= proposed[PHI + i] / particle[PHI + i]
    log_ratio = compute_log_target_ratio(tempering.power, proposed, particle) + log(jacobian)
    order_state.random_walk.accepted_count += accept_or_reject(
        random_state, log_ratio, proposed, particle, particle
    )
    order_state.random_walk.proposed_count += LANES


@kernel
def _compute_unit_area(model: CompiledModel, particle: Rows, i: int) -> Lanes:
    """Return roughly how much a unit of component `i`'s amplitude adds to the TAC's area."""
    return 1.0 / (exp(particle[LOG_RATE + i]) + 0.5 * model.basis.offset)


@kernel
def convert_to_walk_coordinates(
    model: CompiledModel, order: int, particle: Rows, position: Rows
) -> int:
    """Fill `position` with a block's random-walk coordinates, and return how many there are.

    The amplitudes become the log of their total area, which the data fix tightly whatever the
    rates, and the log ratios of the later components' areas to the first's.
    """
    total_area = splat(0.0)
    first_area = splat(1.0)
    for i in range(order):
        area = particle[PHI + i] * _compute_unit_area(model, particle, i)
        first_area = first_area if i else area
        total_area += area
        position[i] = log(area / first_area)
        position[order + i] = particle[LOG_RATE + i]
    position[0] = log(total_area)
    dimension_count = order + count_free_rates(model.prior, order)
    for row in (LOG_SIGMA, VB, INVERSE_NU):
        if _is_free_parameter(model, order, row):
            position[dimension_count] = particle[row]
            dimension_count += 1
    return dimension_count


@kernel
def _convert_from_walk_coordinates(
    model: CompiledModel, order: int, position: Rows, particle: Rows
) -> None:
    """Set a block's parameters from `position`. This inverts `convert_to_walk_coordinates`."""
    total_area = splat(0.0)
    dimension_count = order + count_free_rates(model.prior, order)
    for i in range(order):
        is_free = order + i < dimension_count
        particle[LOG_RATE + i] = position[order + i] if is_free else splat(LOG_ZERO_RATE)
        particle[PHI + i] = exp(position[i]) if i else splat(1.0)
        total_area += particle[PHI + i]
    for i in range(order):
        particle[PHI + i] *= exp(position[0]) / (
            total_area * _compute_unit_area(model, particle, i)
        )
    for row in (LOG_SIGMA, VB, INVERSE_NU):
        particle[row] = 0.0
        if _is_free_parameter(model, order, row):
            particle[row] = position[dimension_count]
            dimension_count += 1


@kernel
def _is_free_parameter(model: CompiledModel, order: int, row: int) -> bool:
    """Return whether the particle's `row` for vB, log sigma or 1 / nu is sampled in this model."""
    if row == VB:
        return model.prior.fits_vb[order] > 0
    return model.prior.has_t_errors or row == LOG_SIGMA
