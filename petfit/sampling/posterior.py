"""The Python interface of the samplers, which maps TACs to posterior summaries."""

import functools
import math
import threading
from typing import NamedTuple

import numpy as np

from petfit.config.sampler import SamplerName, SamplerOptions
from petfit.jit.compiler import compile_cached
from petfit.jit.lanes import LANES, allocate_aligned_zeros
from petfit.jit.structs import allocate, allocate_array, get_columns
from petfit.models.compiled import CompiledModel
from petfit.models.parameters import MAX_ORDER, ORDER_COUNT, PARAMETER_ROWS
from petfit.models.priors.draws import draw_from_prior
from petfit.models.priors.local import KNOT_COUNT
from petfit.numerics.arrays import Array
from petfit.sampling import mcmc
from petfit.sampling.adaptive_importance import sampler as adaptive_importance
from petfit.sampling.adaptive_importance.tempered_smc import CHAIN_BLOCK_COUNT
from petfit.sampling.chunk_kernel import (
    ChunkInputs,
    ChunkKernel,
    ChunkOutputs,
    OrderState,
    SamplerContext,
    Workspace,
)
from petfit.sampling.particles.layout import PARTICLE_ROWS
from petfit.sampling.particles.random_walk import WALK_BLOCK_COUNT
from petfit.sampling.particles.summary import PosteriorSummary
from petfit.sampling.smc_prior import tempering

_CHUNK_KERNELS: dict[SamplerName, ChunkKernel] = {
    "smc": adaptive_importance.sample_chunk,
    "mcmc": mcmc.sample_chunk,
    "smc-prior": tempering.sample_chunk,
}
# The default sampler's particle capacity per unit of target effective sample size (ESS). A lower
# capacity saves memory, but makes more voxels fall back to tempered SMC, which is slower.
_PARTICLES_PER_TARGET_ESS = 40
_MAX_PARTICLE_COUNT = 200_000  # bounds each worker's memory at a high effort
# The default sampler's target ESS at an effort of 1. Results of the other samplers are flagged if
# their ESS is far below this times the effort.
_DEFAULT_TARGET_ESS = 100
# The approximate number of MCMC steps, and of smc-prior's particle moves, that cost as much as the
# default sampler. They only size chunks and estimate run times, so they affect no result.
_MCMC_STEPS_PER_UNIT_COST = 30
_SMC_PRIOR_MOVES_PER_UNIT_COST = 3
# Workspaces per thread: one for a group's shared proposal, and one for individual voxels.
_CACHED_WORKSPACE_COUNT = 2

_thread_state = threading.local()


class PosteriorBatch(NamedTuple):
    """The posteriors of several TACs.

    Attributes:
        summary: A column view, in which every field has a leading axis of TACs.
        predicted_tacs: The posterior mean TAC of the most probable order, in the unit of the data,
            with shape (tac_count, frame_count).
        draws: Equally weighted draws for orders 1 and above, with shape
            (tac_count, MAX_ORDER, PARAMETER_ROWS, draw_count).
    """

    summary: PosteriorSummary
    predicted_tacs: Array
    draws: Array


def sample_posterior(
    model: CompiledModel,
    tacs: Array,
    options: SamplerOptions,
    min_rate: float | Array,
    *,
    draw_count: int = 0,
    local_factors: Array | None = None,
    seeds_by_index: bool = False,
) -> PosteriorBatch:
    """Sample the posterior of each TAC independently, for every model order.

    Args:
        model: The likelihood and prior that the TACs share.
        tacs: Finite activities, with shape (tac_count, frame_count).
        options: The sampler, device, effort and seed.
        min_rate: The prior's lower bound on the rates, per minute: a scalar or one value per TAC.
        draw_count: The number of draws to return for each TAC and order; a multiple of LANES.
        local_factors: Each TAC's local prior, with shape (tac_count, KNOT_COUNT). None is uniform.
        seeds_by_index: Seed each TAC's random numbers from its row index, not from its values.
    """
    tac_count, frame_count = tacs.shape
    if local_factors is None:
        local_factors = np.ones((tac_count, KNOT_COUNT))
    inputs = ChunkInputs(
        tacs=np.array(tacs, np.float32, order="C"),
        min_rates=np.full(tac_count, min_rate, np.float32),
        local_factors=np.array(local_factors, np.float32, order="C"),
    )
    context = make_sampler_context(options)
    context.seeds_by_index = seeds_by_index
    outputs = allocate_outputs(tac_count, frame_count, draw_count)

    if options.device == "cuda":
        from petfit.sampling.gpu import launch_sampler  # needs the optional numba-cuda

        launch_sampler(model, context, inputs, _compute_block_capacity(options), outputs)
    else:
        _sample_on_cpu(model, context, inputs, options, outputs)

    # Move the block axis next to the lane axis, and merge the two into one axis of draws.
    draw_blocks = outputs.draw_blocks[:, :, :, :PARAMETER_ROWS].swapaxes(2, 3)
    draws = draw_blocks.reshape(tac_count, MAX_ORDER, PARAMETER_ROWS, draw_count)
    return PosteriorBatch(get_columns(outputs.summaries), outputs.predicted_tacs, draws)


def sample_pilot_posterior(
    model: CompiledModel,
    tacs: Array,
    options: SamplerOptions,
    min_rate: float,
    *,
    effort: float,
    draw_count: int = 0,
) -> PosteriorBatch:
    """Sample posteriors from which scan-wide parameters are estimated.

    Those parameters must not depend on the user's seed, sampler or activity unit, so this runs the
    default sampler on the CPU at `effort`, with seeds taken from the row indices. The other
    arguments are those of `sample_posterior`.
    """
    pilot_options = options.derive(sampler="smc", effort=effort, seed=0)
    return sample_posterior(
        model, tacs, pilot_options, min_rate, draw_count=draw_count, seeds_by_index=True
    )


def compute_total_log_evidence(summary: PosteriorSummary) -> Array:
    """Return the log of each TAC's evidence summed over orders, weighted by their prior odds."""
    return np.logaddexp.reduce(summary.log_evidence.astype(float) + summary.log_prior_odds, axis=1)


def compute_target_ess(options: SamplerOptions) -> float:
    """Return the effective sample size that a probable order should reach under `options`."""
    ess = options.smc.effective_size if options.sampler == "smc" else _DEFAULT_TARGET_ESS
    return ess * options.effort


def estimate_relative_cost(options: SamplerOptions) -> float:
    """Estimate the time per voxel, relative to the default sampler at an effort of 1."""
    mcmc_step_count = options.mcmc.burn_in + options.mcmc.iterations
    smc_prior_move_count = options.smc_prior.particles * options.smc_prior.moves
    costs = {
        "smc": options.smc.effective_size / _DEFAULT_TARGET_ESS,
        "mcmc": mcmc_step_count / _MCMC_STEPS_PER_UNIT_COST,
        "smc-prior": smc_prior_move_count / _SMC_PRIOR_MOVES_PER_UNIT_COST,
    }
    return costs[options.sampler] * options.effort


@functools.cache
def load_sampler_kernel(sampler: SamplerName) -> ChunkKernel:
    """Compile the chunk kernel of `sampler` for the CPU, or load it from the disk cache."""
    matrix = np.zeros((1, 1), np.float32)
    return compile_cached(
        _CHUNK_KERNELS[sampler],
        f"the {sampler} sampler",
        allocate(CompiledModel),
        allocate(SamplerContext),
        ChunkInputs(tacs=matrix, min_rates=np.ones(1, np.float32), local_factors=matrix),
        _allocate_workspace(sampler, block_count=1),
        allocate_outputs(tac_count=1, frame_count=1, draw_count=0),
    )


def make_sampler_context(options: SamplerOptions) -> SamplerContext:
    """Convert `options` to the record that kernels read, with the effort applied."""
    target_ess = compute_target_ess(options)
    context = allocate(SamplerContext)
    context.seed = options.seed
    context.target_ess = target_ess
    context.log_odds_margin = adaptive_importance.compute_log_odds_margin(target_ess)
    context.burn_in = math.ceil(options.mcmc.burn_in * options.effort)
    context.iterations = math.ceil(options.mcmc.iterations * options.effort)

    smc_prior = options.smc_prior
    state = context.tempering
    state.move_count = smc_prior.moves
    state.conditional_ess = smc_prior.conditional_ess
    state.step_count = smc_prior.steps if smc_prior.schedule == "power" else 0
    state.schedule_exponent = smc_prior.power
    return context


def allocate_outputs(tac_count: int, frame_count: int, draw_count: int) -> ChunkOutputs:
    """Return zeroed outputs for a chunk kernel. `draw_count` is a multiple of LANES."""
    draw_shape = (tac_count, MAX_ORDER, draw_count // LANES, PARTICLE_ROWS, LANES)
    return ChunkOutputs(
        summaries=allocate_array(PosteriorSummary, tac_count),
        predicted_tacs=np.zeros((tac_count, frame_count), np.float32),
        draw_blocks=np.zeros(draw_shape, np.float32),
    )


def get_thread_workspace(options: SamplerOptions) -> Workspace:
    """Return the calling thread's workspace for `options`, with its previous contents.

    Workspaces are reused because zeroing a new one costs as much as fitting a TAC.
    """
    if not hasattr(_thread_state, "get_workspace"):
        cache = functools.lru_cache(_CACHED_WORKSPACE_COUNT)
        _thread_state.get_workspace = cache(_allocate_workspace)
    return _thread_state.get_workspace(options.sampler, _compute_block_capacity(options))


def _allocate_workspace(sampler: SamplerName, block_count: int) -> Workspace:
    """Return a zeroed workspace with `block_count` blocks of particles for each order."""
    buffer_block_count = CHAIN_BLOCK_COUNT if sampler == "smc" else block_count
    block_shape = (PARTICLE_ROWS, LANES)
    return Workspace(
        order_states=allocate_array(OrderState, ORDER_COUNT),
        particles=allocate_aligned_zeros(ORDER_COUNT, block_count, *block_shape),
        particle_buffer=allocate_aligned_zeros(ORDER_COUNT, buffer_block_count, *block_shape),
    )


def _compute_block_capacity(options: SamplerOptions) -> int:
    """Return the number of particle blocks per order, a multiple of CHAIN_BLOCK_COUNT."""
    if options.sampler == "smc-prior":
        particle_count = options.smc_prior.particles * options.effort
    else:
        particle_count = _PARTICLES_PER_TARGET_ESS * compute_target_ess(options)
        particle_count = min(particle_count, _MAX_PARTICLE_COUNT)
    block_count = CHAIN_BLOCK_COUNT * math.ceil(particle_count / (CHAIN_BLOCK_COUNT * LANES))
    return max(block_count, WALK_BLOCK_COUNT)


def _sample_on_cpu(
    model: CompiledModel,
    context: SamplerContext,
    inputs: ChunkInputs,
    options: SamplerOptions,
    outputs: ChunkOutputs,
) -> None:
    """Fill `outputs` by running the chunk kernel in the calling thread."""
    sample_chunk = load_sampler_kernel(options.sampler)
    workspace = get_thread_workspace(options)
    if options.sampler != "smc-prior":
        sample_chunk(model, context, inputs, workspace, outputs)
        return
    # numpy draws smc-prior's initial particles, so the kernel is called for one TAC at a time.
    for index in range(len(inputs.tacs)):
        rows = slice(index, index + 1)
        _draw_initial_particles(model, inputs, index, options.seed, workspace.particle_buffer)
        tac_inputs = ChunkInputs._make(array[rows] for array in inputs)
        tac_outputs = ChunkOutputs._make(array[rows] for array in outputs)
        sample_chunk(model, context, tac_inputs, workspace, tac_outputs)


def _draw_initial_particles(
    model: CompiledModel, inputs: ChunkInputs, index: int, seed: int, particles: Array
) -> None:
    """Fill every order's `particles` with draws from the prior of the TAC in row `index`."""
    min_rate = inputs.min_rates[index]
    local_factors = inputs.local_factors[index]
    rng = np.random.default_rng([seed, *inputs.tacs[index].view(np.uint32).tolist()])
    for order, blocks in enumerate(particles):
        draw_count = len(blocks) * LANES
        draws = draw_from_prior(model.prior, min_rate, order, draw_count, rng, local_factors)
        blocks[:, :PARAMETER_ROWS] = draws.reshape(PARAMETER_ROWS, -1, LANES).swapaxes(0, 1)
