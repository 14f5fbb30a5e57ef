"""Tempered SMC from the proposal q to the posterior, for orders where importance sampling fails.

The targets are q * weight^power, and each increase in the power is as large as the effective sample
size (ESS) allows. The scheme is waste-free SMC (Dau and Chopin, 2022): a few particles are
resampled, each starts a Metropolis chain, and every state of every chain joins the next particle
set. The variance between chains estimates the Monte Carlo error.
"""

from petfit.jit.compiler import kernel
from petfit.jit.lanes import LANES, reduce_sum, splat, view_rows
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.numerics.arrays import Array
from petfit.sampling.adaptive_importance.importance import redraw_particles
from petfit.sampling.adaptive_importance.moves import apply_metropolis_move, initialise_moves
from petfit.sampling.chunk_kernel import OrderState
from petfit.sampling.particles.layout import LOG_WEIGHT, WEIGHT
from petfit.sampling.particles.particle_set import (
    ParticleSet,
    copy_block,
    resample_particles,
    temper_to_ess,
)
from petfit.sampling.particles.random_state import (
    RandomState,
    draw_uniform,
    shift_quasi_random_points,
)
from petfit.sampling.particles.random_walk import accept_or_reject
from petfit.sampling.proposal.joint import draw_particles

# The number of blocks of chains. More chains are each shorter, and fewer give a noisier estimate of
# the Monte Carlo error.
CHAIN_BLOCK_COUNT = 4
_CHAIN_COUNT = CHAIN_BLOCK_COUNT * LANES
# The ESS that each stage keeps, as a fraction of the particles. A higher one needs more stages.
_MIN_STAGE_ESS_FRACTION = 0.25
# This bounds the time spent on one TAC. A run that reaches it reports a low ESS.
_MAX_STAGE_COUNT = 12
# Every third move is an independence move from the proposal, which can switch modes. More would
# leave fewer random-walk moves, which are the ones that help where the proposal fits badly.
_INDEPENDENCE_MOVE_PERIOD = 3


@kernel
def run_tempered_smc(
    model: CompiledModel,
    tac: CompiledTac,
    state: OrderState,
    random_state: RandomState,
    particles: Array,
    particle_buffer: Array,
) -> None:
    """Fill all of `particles` with weighted posterior draws, and update the evidence and ESS.

    `particle_buffer` has at least CHAIN_BLOCK_COUNT blocks, which are overwritten.
    """
    particle_set = state.particle_set
    chain_starts = particle_buffer[:CHAIN_BLOCK_COUNT]
    # The existing draws are known to have uneven weights, so reusing them would bias the evidence.
    redraw_particles(model, tac, state, random_state, particles, len(particles))
    power = 0.0
    log_evidence = 0.0
    log_evidence_variance = 0.0
    for stage in range(_MAX_STAGE_COUNT):
        remaining_power = 1.0 - power
        if stage < _MAX_STAGE_COUNT - 1:
            min_ess = _MIN_STAGE_ESS_FRACTION * particle_set.block_count * LANES
        else:
            min_ess = 0.0  # the last stage must reach the posterior, however low its ESS
        power_step = temper_to_ess(particle_set, particles, remaining_power, min_ess)
        log_evidence += particle_set.log_mean_weight
        log_evidence_variance += _estimate_stage_variance(particle_set, particles)
        if power_step == remaining_power:
            break
        power += power_step
        resample_particles(particle_set, particles, draw_uniform(random_state), chain_starts)
        _run_chains(model, tac, state, random_state, particles, chain_starts, power)
    state.log_evidence = log_evidence
    state.effective_size = 1 / (log_evidence_variance + 1 / particle_set.effective_size)


@kernel
def _estimate_stage_variance(particle_set: ParticleSet, particles: Array) -> float:
    """Estimate the variance of the log mean weight from each chain's fraction of the weight."""
    variance = 0.0
    for chain_block in range(CHAIN_BLOCK_COUNT):
        chain_weights = splat(0.0)
        for block in range(chain_block, particle_set.block_count, CHAIN_BLOCK_COUNT):
            chain_weights += view_rows(particles[block])[WEIGHT]
        deviation = chain_weights * (1 / particle_set.total_weight) - 1 / _CHAIN_COUNT
        variance += reduce_sum(deviation * deviation)
    return variance


@kernel
def _run_chains(
    model: CompiledModel,
    tac: CompiledTac,
    state: OrderState,
    random_state: RandomState,
    particles: Array,
    chain_starts: Array,
    power: float,
) -> None:
    """Overwrite `particles` with the states of Metropolis chains that begin at `chain_starts`.

    Successive states of a chain are CHAIN_BLOCK_COUNT blocks apart.
    """
    particle_set = state.particle_set
    initialise_moves(model, state, chain_starts)
    for block in range(particle_set.block_count):
        step = block // CHAIN_BLOCK_COUNT
        previous = view_rows(particles[block - CHAIN_BLOCK_COUNT] if step else chain_starts[block])
        current = view_rows(particles[block])
        if step % _INDEPENDENCE_MOVE_PERIOD == 1:
            shift_quasi_random_points(random_state)
            draw_particles(model, tac, state.proposal, random_state, particles[block : block + 1])
            log_ratio = power * (current[LOG_WEIGHT] - previous[LOG_WEIGHT])
            accept_or_reject(random_state, log_ratio, current, previous, current)
        else:
            copy_block(previous, current)
            apply_metropolis_move(model, tac, state, random_state, power, current)
    particle_set.draw_count = particle_set.block_count * LANES
