"""Tempered SMC from the prior to the posterior, through the targets prior * likelihood^power.

Each step reweights the particles, resamples, and makes several Metropolis moves whose scale follows
the acceptance rate. Since it resamples every time, the conditional effective sample size of a step
is that of its weights. A short pilot run of the adaptive importance sampler shapes some of the
moves; none of its particles or weights enters the result.
"""

import math

from petfit.jit.compiler import kernel
from petfit.jit.lanes import LANES, allocate_scratch, view_rows
from petfit.jit.maths import LOG_ZERO
from petfit.jit.structs import StructArray
from petfit.models.compiled import CompiledModel
from petfit.models.parameters import ORDER_COUNT
from petfit.numerics.arrays import Array
from petfit.sampling.adaptive_importance.importance import draw_until_target_ess
from petfit.sampling.adaptive_importance.sampler import PILOT_ESS, adapt_all_orders
from petfit.sampling.chunk_kernel import (
    OrderState,
    SamplerContext,
    TemperingState,
    get_first_order,
    make_chunk_kernel,
)
from petfit.sampling.particles.layout import LOG_WEIGHT, RATE_DENSITY
from petfit.sampling.particles.particle_set import (
    compute_weighted_moments,
    copy_block,
    resample_particles,
    temper_to_ess,
    temper_weights,
)
from petfit.sampling.particles.random_state import draw_uniform
from petfit.sampling.particles.random_walk import (
    MAX_WALK_DIMENSIONS,
    WALK_BLOCK_COUNT,
    reset_walk,
    store_archive_points,
    tune_step_scale,
)
from petfit.sampling.particles.summary import PosteriorSummary
from petfit.sampling.proposal.rate_fit import refit_mixture
from petfit.sampling.proposal.rate_mixture import (
    compute_mixture_density,
    initialise_mixture,
    temper_mixture,
)
from petfit.sampling.smc_prior.jumps import apply_jump_moves
from petfit.sampling.smc_prior.population import (
    apply_random_walk_move,
    convert_to_walk_coordinates,
    draw_initial_sigma,
    evaluate_particles,
)

# This ends an adaptive schedule that stalls: the last step goes straight to the posterior.
_MAX_STEP_COUNT = 5000
# In one adaptive step, the best fit ever proposed may gain this many nats on the particles. More
# would take fewer steps, but could pass the abrupt change to curves that fit.
_MAX_GAIN_NATS = 1.5
# Jumps are pointless until the tempered likelihood counts as much as this many frames.
_MIN_FRAMES_FOR_JUMPS = 1.0
# At this acceptance rate a particle makes as many jumps as random-walk moves, and at a lower one
# more. The cap on that ratio bounds the time that a step takes.
_TYPICAL_ACCEPTANCE = 0.3
_MAX_JUMPS_PER_MOVE = 5.0
# The search for a step starts at this multiple of the previous one, so that steps grow gradually.
_MAX_STEP_GROWTH = 3
# The target changes at every step, so the gain of the random walk's tuning stays high.
_TUNING_GAIN = 3.0


@kernel
def _sample_voxel(
    model: CompiledModel,
    context: SamplerContext,
    order_states: StructArray[OrderState],
    particles: Array,
    particle_buffer: Array,
    summary: PosteriorSummary,
) -> None:
    """Sample every order of one voxel. `particle_buffer` arrives holding draws from the prior."""
    adapt_all_orders(model, context, order_states, particles, math.inf)
    for order in range(get_first_order(model), ORDER_COUNT):
        draw_until_target_ess(
            model,
            context.tac,
            order_states[order],
            context.random_state,
            particles[order],
            PILOT_ESS,
        )
        _initialise_particles(
            model, context, order_states[order], particle_buffer[order], particles[order]
        )
        path_log_evidence = _run_tempering(
            model, context, order_states[order], particle_buffer[order], particles[order]
        )
        summary.log_evidence_path[order] = path_log_evidence + model.log_jacobian
        summary.target_ess[order] = context.target_ess


sample_chunk = make_chunk_kernel(_sample_voxel)


@kernel
def _initialise_particles(
    model: CompiledModel,
    context: SamplerContext,
    order_state: OrderState,
    prior_draws: Array,
    particles: Array,
) -> None:
    """Replace the pilot's `particles` by `prior_draws`, and reset the tempering to a power of 0."""
    tempering = context.tempering
    pilot = order_state.proposal.rates
    order = order_state.proposal.order
    approximation = order_state.proposal.approximation
    broad_moments = tempering.rate_mixture.moments
    for i in range(pilot.rate_count):
        broad_moments.mean[i] = (
            pilot.min_log_rate
            + (pilot.max_log_rate - pilot.min_log_rate) * (i + 1) / pilot.rate_count
        )
        for k in range(i + 1):
            broad_moments.covariance[i, k] = i == k
    initialise_mixture(
        tempering.rate_mixture,
        pilot.rate_count,
        pilot.min_log_rate,
        pilot.max_log_rate,
        broad_moments,
    )
    tempering.power = 0.0
    tempering.max_log_weight = LOG_ZERO
    tempering.jump_count = tempering.move_count
    tempering.accepted_jump_count = 0.0
    resample_particles(
        order_state.particle_set,
        particles,
        draw_uniform(context.random_state),
        order_state.particle_set.resampled_block,
    )
    evaluate_particles(
        model,
        context.tac,
        tempering,
        approximation,
        view_rows(order_state.particle_set.resampled_block),
    )
    for block in range(len(particles)):
        particle = view_rows(particles[block])
        copy_block(view_rows(prior_draws[block]), particle)
        # The first pass only finds the residual SD, around which sigma is drawn.
        evaluate_particles(model, context.tac, tempering, approximation, particle)
        draw_initial_sigma(context.tac, context.random_state, particle)
        evaluate_particles(model, context.tac, tempering, approximation, particle)
    order_state.particle_set.block_count = len(particles)
    order_state.particle_set.draw_count = len(particles) * LANES
    reset_walk(
        order_state.random_walk,
        convert_to_walk_coordinates(
            model, order, view_rows(particles[0]), allocate_scratch(MAX_WALK_DIMENSIONS)
        ),
        WALK_BLOCK_COUNT,
    )


@kernel
def _run_tempering(
    model: CompiledModel,
    context: SamplerContext,
    order_state: OrderState,
    particle_buffer: Array,
    particles: Array,
) -> float:
    """Raise the power to 1, and return the path-sampling estimate of the log evidence.

    The standard SMC estimate is left in `order_state`.
    """
    tempering = context.tempering
    step = 1.0
    log_evidence = 0.0
    path_log_evidence = 0.0
    variance = 1 / order_state.particle_set.draw_count
    derivatives = _compute_evidence_derivatives(order_state, particles, 0.0)
    for index in range(1, _MAX_STEP_COUNT + 1):
        step = _choose_next_step(tempering, order_state, particles, index, step)
        temper_weights(order_state.particle_set, particles, step)
        log_evidence += order_state.particle_set.log_mean_weight
        variance += (
            1 / order_state.particle_set.effective_size - 1 / order_state.particle_set.draw_count
        )
        is_last_step = step >= 1.0 - tempering.power
        if not is_last_step:
            tempering.power += step
            _adapt_jump_proposals(context, order_state, particles)
            resample_particles(
                order_state.particle_set,
                particles,
                draw_uniform(context.random_state),
                particle_buffer,
            )
            _move_particles(model, context, order_state, particle_buffer, particles)
        # The trapezoid rule, corrected by the curvature at its ends.
        previous = derivatives
        derivatives = _compute_evidence_derivatives(
            order_state, particles, step if is_last_step else 0.0
        )
        path_log_evidence += (
            step * (previous[0] + derivatives[0]) / 2
            + step * step * (previous[1] - derivatives[1]) / 12
        )
        if is_last_step:
            break
    order_state.log_evidence = log_evidence
    order_state.effective_size = 1 / variance
    return path_log_evidence


@kernel
def _compute_evidence_derivatives(
    order_state: OrderState, particles: Array, step: float
) -> tuple[float, float]:
    """Return the first two derivatives of the log evidence by the power, `step` further on.

    They are the mean and the variance of the log of the tempered factor.
    """
    temper_weights(order_state.particle_set, particles, step)
    return compute_weighted_moments(order_state.particle_set, particles, LOG_WEIGHT)


@kernel
def _choose_next_step(
    tempering: TemperingState,
    order_state: OrderState,
    particles: Array,
    index: int,
    previous_step: float,
) -> float:
    """Return the next increment of the power, from the fixed or the adaptive schedule."""
    if index == (tempering.step_count if tempering.step_count else _MAX_STEP_COUNT):
        return 1.0 - tempering.power
    if tempering.step_count:
        return (index / tempering.step_count) ** tempering.schedule_exponent - tempering.power
    target_ess = tempering.conditional_ess * order_state.particle_set.draw_count
    step = temper_to_ess(
        order_state.particle_set,
        particles,
        min(1.0 - tempering.power, _MAX_STEP_GROWTH * previous_step),
        target_ess,
    )
    # The weights cannot reveal a far better fit that no particle has moved to yet.
    best_fit_advantage = tempering.max_log_weight - order_state.particle_set.log_mean_weight / step
    return min(step, _MAX_GAIN_NATS / max(best_fit_advantage, 1.0))


@kernel
def _adapt_jump_proposals(
    context: SamplerContext, order_state: OrderState, particles: Array
) -> None:
    """Refit the particles' rate mixture, and widen the pilot's for the current power."""
    resample_particles(
        order_state.particle_set,
        particles,
        draw_uniform(context.random_state),
        order_state.particle_set.resampled_block,
    )
    for block in range(len(particles)):
        view_rows(particles[block])[RATE_DENSITY] = compute_mixture_density(
            context.tempering.rate_mixture, view_rows(particles[block])
        )
    refit_mixture(context.tempering.rate_mixture, order_state.particle_set, particles)
    temper_mixture(order_state.proposal.rates, context.tempering.power)


@kernel
def _move_particles(
    model: CompiledModel,
    context: SamplerContext,
    order_state: OrderState,
    resampled: Array,
    particles: Array,
) -> None:
    """Copy `resampled` to `particles`, apply jumps and random-walk moves, and tune both."""
    tempering = context.tempering
    position = allocate_scratch(MAX_WALK_DIMENSIONS)
    for block in range(WALK_BLOCK_COUNT):
        convert_to_walk_coordinates(
            model,
            order_state.proposal.order,
            view_rows(resampled[block * len(particles) // WALK_BLOCK_COUNT]),
            position,
        )
        store_archive_points(order_state.random_walk, block, position)
    for block in range(len(particles)):
        particle = view_rows(particles[block])
        copy_block(view_rows(resampled[block]), particle)
        if tempering.power * model.frame_count > _MIN_FRAMES_FOR_JUMPS:
            apply_jump_moves(
                model, context.tac, tempering, order_state.proposal, context.random_state, particle
            )
        for _ in range(tempering.move_count):
            apply_random_walk_move(
                model, context.tac, tempering, order_state, context.random_state, particle
            )
    tune_step_scale(order_state.random_walk, _TUNING_GAIN)
    if tempering.accepted_jump_count:
        # Jump more where jumps fail, which is where the particles change regime.
        acceptance = tempering.accepted_jump_count / (
            tempering.jump_count * order_state.particle_set.draw_count
        )
        tempering.accepted_jump_count = 0.0
        tempering.jump_count = math.ceil(
            tempering.move_count
            * min(max(_TYPICAL_ACCEPTANCE / acceptance, 0.5), _MAX_JUMPS_PER_MOVE)
        )
