"""The paper's sampler: random-walk Metropolis, with the Gelfand-Dey estimator of the evidence.

One chain runs in each lane. The chains move in the proposal's coordinates, in which the curved
ridges of the amplitudes are straight. A short pilot run of adaptive importance sampling provides
the steps and overdispersed initial states. The step scale is tuned during burn-in and then fixed.

For any density g, 1 / evidence is the posterior mean of g / (likelihood * prior) (Gelfand and Dey,
1994). Here g is the pilot's proposal, truncated to the region where the importance weight exceeds a
threshold, so that the ratio is bounded.
"""

import math

from petfit.jit.compiler import kernel
from petfit.jit.lanes import LANES, Lanes, Rows, reduce_sum, splat, view_rows, where
from petfit.jit.maths import exp
from petfit.jit.structs import StructArray
from petfit.models.compiled import CompiledModel
from petfit.models.parameters import ORDER_COUNT, OUTCOME
from petfit.numerics.arrays import Array
from petfit.sampling.adaptive_importance.importance import draw_until_target_ess, redraw_particles
from petfit.sampling.adaptive_importance.moves import apply_metropolis_move, initialise_moves
from petfit.sampling.adaptive_importance.sampler import PILOT_ESS, adapt_all_orders
from petfit.sampling.chunk_kernel import (
    OrderState,
    SamplerContext,
    get_first_order,
    make_chunk_kernel,
)
from petfit.sampling.particles.layout import LOG_WEIGHT
from petfit.sampling.particles.particle_set import (
    compute_weighted_moments,
    copy_block,
    resample_particles,
    temper_weights,
)
from petfit.sampling.particles.random_state import draw_uniform
from petfit.sampling.particles.random_walk import WALK_BLOCK_COUNT, tune_step_scale
from petfit.sampling.particles.summary import PosteriorSummary

# Initial states are drawn with weights raised to this power, which doubles the posterior's width.
_OVERDISPERSION_POWER = 0.25
# With LANES chains, this many steps estimate the acceptance rate to a few percentage points.
_TUNING_INTERVAL_STEPS = 10
# g is truncated this far below the posterior mean of the log weight. A lower threshold includes
# more of the chains' states, but increases the variance of their ratios.
_TRUNCATION_DEPTH_NATS = 1.5
# These 1,024 draws estimate the mass of g's region to a few per cent. Each order's particle array
# must hold this many blocks.
_REGION_MASS_BLOCK_COUNT = 64
# The tuning gain starts high to correct a poor initial scale, and decays so that tuning converges.
_INITIAL_TUNING_GAIN = 4


@kernel
def _sample_tac(
    model: CompiledModel,
    context: SamplerContext,
    order_states: StructArray[OrderState],
    particles: Array,
    particle_buffer: Array,
    summary: PosteriorSummary,
) -> None:
    """Run the pilot and the chains of every order, and estimate its evidence and convergence."""
    adapt_all_orders(model, context, order_states, particles, math.inf)
    buffer = particle_buffer[0]
    for order in range(get_first_order(model), ORDER_COUNT):
        state = order_states[order]
        blocks = particles[order]
        draw_until_target_ess(model, context.tac, state, context.random_state, blocks, PILOT_ESS)
        offset = draw_uniform(context.random_state)
        resample_particles(state.particle_set, blocks, offset, buffer[:1])
        mean_log_weight = reduce_sum(view_rows(buffer[0])[LOG_WEIGHT]) / LANES
        min_log_weight = mean_log_weight - _TRUNCATION_DEPTH_NATS

        _initialise_chains(model, context, state, blocks, buffer)
        region_mass = _estimate_region_mass(model, context, state, blocks, min_log_weight)
        _run_chains(model, context, state, blocks, view_rows(buffer[0]))

        walk = state.random_walk
        summary.acceptance[order] = walk.accepted_count / walk.proposed_count
        state.log_evidence = _estimate_log_evidence(state, blocks, min_log_weight, region_mass)
        temper_weights(state.particle_set, blocks, 0.0)  # the chains' states have equal weights
        _compute_convergence_diagnostics(state, blocks, order, summary)
        summary.target_ess[order] = context.target_ess


sample_chunk = make_chunk_kernel(_sample_tac)


@kernel
def _initialise_chains(
    model: CompiledModel,
    context: SamplerContext,
    state: OrderState,
    particles: Array,
    buffer: Array,
) -> None:
    """Fill the random walk's archive, and leave the chains' initial states in `buffer[0]`."""
    particle_set = state.particle_set
    archive_blocks = buffer[:WALK_BLOCK_COUNT]
    resample_particles(particle_set, particles, draw_uniform(context.random_state), archive_blocks)
    initialise_moves(model, state, archive_blocks)
    temper_weights(particle_set, particles, _OVERDISPERSION_POWER)
    resample_particles(particle_set, particles, draw_uniform(context.random_state), buffer[:1])


@kernel
def _estimate_region_mass(
    model: CompiledModel,
    context: SamplerContext,
    state: OrderState,
    particles: Array,
    min_log_weight: float,
) -> float:
    """Estimate, from new draws, the proposal's probability of exceeding `min_log_weight`."""
    redraw_particles(
        model, context.tac, state, context.random_state, particles, _REGION_MASS_BLOCK_COUNT
    )
    counts = splat(0.0)
    for block in range(_REGION_MASS_BLOCK_COUNT):
        counts += where(view_rows(particles[block])[LOG_WEIGHT] > min_log_weight, 1.0, 0.0)
    return (reduce_sum(counts) + 0.5) / state.particle_set.draw_count


@kernel
def _run_chains(
    model: CompiledModel, context: SamplerContext, state: OrderState, particles: Array, chains: Rows
) -> None:
    """Advance `chains`, and fill `particles` with evenly spaced states from after the burn-in."""
    for step in range(1, context.burn_in + 1):
        apply_metropolis_move(model, context.tac, state, context.random_state, 1.0, chains)
        if step % _TUNING_INTERVAL_STEPS == 0 or step == context.burn_in:
            gain = _INITIAL_TUNING_GAIN / math.sqrt(1 + step / (2 * _TUNING_INTERVAL_STEPS))
            tune_step_scale(state.random_walk, gain)

    # The count is even, so that the split R-hat compares halves of equal length.
    stored_count = min(len(particles), context.iterations) // 2 * 2
    for step in range(context.iterations):
        apply_metropolis_move(model, context.tac, state, context.random_state, 1.0, chains)
        copy_block(chains, view_rows(particles[step * stored_count // context.iterations]))
    state.particle_set.block_count = stored_count
    state.particle_set.draw_count = stored_count * LANES


@kernel
def _estimate_log_evidence(
    state: OrderState, particles: Array, min_log_weight: float, region_mass: float
) -> float:
    """Return the Gelfand-Dey estimate of the log evidence from the chains' stored states."""
    ratio_sums = splat(0.0)
    for block in range(state.particle_set.block_count):
        log_excess = view_rows(particles[block])[LOG_WEIGHT] - min_log_weight
        ratio_sums += where(log_excess > 0.0, exp(0.0 - log_excess), 0.0)
    ratio_sum = reduce_sum(ratio_sums) + 0.5
    return min_log_weight + math.log(region_mass * state.particle_set.draw_count / ratio_sum)


@kernel
def _compute_chain_moments(
    particles: Array, start: int, stop: int, centre: float
) -> tuple[Lanes, Lanes]:
    """Return each chain's mean and mean square of outcome - `centre` in `particles[start:stop]`."""
    sums = splat(0.0)
    sums_of_squares = splat(0.0)
    for block in range(start, stop):
        deviation = view_rows(particles[block])[OUTCOME] - centre
        sums += deviation
        sums_of_squares += deviation * deviation
    return sums * (1 / (stop - start)), sums_of_squares * (1 / (stop - start))


@kernel
def _compute_convergence_diagnostics(
    state: OrderState, particles: Array, order: int, summary: PosteriorSummary
) -> None:
    """Store the outcome's split R-hat and variance ratio in `summary`, and its ESS in `state`.

    The effective sample size (ESS) comes from the variance between the means of the half chains.
    """
    length = state.particle_set.block_count
    mean, variance = compute_weighted_moments(state.particle_set, particles, OUTCOME)
    early_means = _compute_chain_moments(particles, 0, length // 2, mean)[0]
    late_means = _compute_chain_moments(particles, length // 2, length, mean)[0]
    half_chain_count = 2 * LANES
    squared_means = early_means * early_means + late_means * late_means
    variance_of_means = reduce_sum(squared_means) / half_chain_count
    between_variance = variance_of_means * half_chain_count / (half_chain_count - 1)
    within_variance = variance - variance_of_means
    unbiased_within_variance = within_variance * length / (length - 2)
    summary.rhat[order] = math.sqrt((within_variance + between_variance) / unbiased_within_variance)
    if order:
        state.effective_size = half_chain_count * variance / between_variance
    else:  # order 0 has no outcome to diagnose
        state.effective_size = state.particle_set.draw_count

    tail_start = length - length // 10
    tail_means, tail_mean_squares = _compute_chain_moments(particles, tail_start, length, mean)
    tail_mean = reduce_sum(tail_means) / LANES
    tail_variance = reduce_sum(tail_mean_squares) / LANES - tail_mean * tail_mean
    summary.variance_ratio[order] = tail_variance / variance
