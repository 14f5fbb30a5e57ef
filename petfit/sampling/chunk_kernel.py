"""The loop over a chunk's TACs and the averaging over model orders, which all samplers share.

A sampler estimates the evidence Z_m of each order m. With prior odds p_m, the posterior probability
of order m is p_m Z_m / sum(p_k Z_k), and the model average is the mixture with those weights.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from petfit.jit.compiler import kernel
from petfit.jit.maths import LOG_ZERO
from petfit.jit.structs import StructArray
from petfit.models.compiled import CompiledModel, CompiledTac, load_tac
from petfit.models.parameters import ORDER_COUNT
from petfit.models.priors.local import load_local_prior
from petfit.numerics.arrays import Array
from petfit.sampling.particles.particle_set import ParticleSet, resample_particles
from petfit.sampling.particles.random_state import RandomState, draw_uniform, seed_random_state
from petfit.sampling.particles.random_walk import RandomWalk
from petfit.sampling.particles.summary import (
    OutcomeHistograms,
    PosteriorSummary,
    predict_mean_tac,
    summarise_model_average,
    summarise_order,
)
from petfit.sampling.proposal.joint import Proposal
from petfit.sampling.proposal.rate_mixture import RateMixture


class OrderState:
    """The sampler's state for one model order of the current TAC."""

    proposal: Proposal
    particle_set: ParticleSet
    random_walk: RandomWalk
    log_prior_odds: float
    log_evidence: float  # of CompiledTac.values
    effective_size: float  # unlike the particle set's, this allows for correlated particles


class TemperingState:
    """The settings and state of the smc-prior sampler."""

    move_count: int  # Metropolis moves at each power
    step_count: int  # of a fixed schedule; 0 selects the adaptive schedule
    schedule_exponent: float  # of a fixed schedule
    conditional_ess: float  # the fraction of the ESS that an adaptive step keeps
    power: float  # the current inverse temperature
    jump_count: int  # independence moves per particle at this power
    accepted_jump_count: float
    max_log_weight: float  # over all particles ever proposed
    rate_mixture: RateMixture  # fitted to the particles at this power


class SamplerContext:
    """The samplers' settings, and the state that all orders of the current TAC share."""

    seed: int
    seeds_by_index: bool  # seed each TAC from its row index, not from its values
    target_ess: float  # the effective sample size for a probable order
    log_odds_margin: float  # nats added to the gap beyond which an order counts as improbable
    burn_in: int  # MCMC steps that are discarded
    iterations: int  # MCMC steps after the burn-in
    tempering: TemperingState
    tac: CompiledTac
    random_state: RandomState
    histograms: OutcomeHistograms


class ChunkInputs(NamedTuple):
    """The data of a chunk, as C-contiguous float32 arrays."""

    tacs: Array  # (tac_count, frame_count)
    min_rates: Array  # (tac_count,); the prior's lower bound on the rates, per minute
    local_factors: Array  # (tac_count, KNOT_COUNT)


class Workspace(NamedTuple):
    """The memory in which one TAC at a time is sampled. Every array's first axis is the order."""

    order_states: StructArray[OrderState]
    particles: Array  # (ORDER_COUNT, block_count, PARTICLE_ROWS, LANES)
    particle_buffer: Array  # temporary blocks, such as the destination of resampling


class ChunkOutputs(NamedTuple):
    """The arrays that a chunk kernel fills. They must be zeroed beforehand."""

    summaries: StructArray[PosteriorSummary]  # one per TAC
    predicted_tacs: Array  # (tac_count, frame_count)
    draw_blocks: Array  # (tac_count, MAX_ORDER, draw_count / LANES, PARTICLE_ROWS, LANES)


type TacKernel = Callable[
    [CompiledModel, SamplerContext, StructArray[OrderState], Array, Array, PosteriorSummary], None
]
type ChunkKernel = Callable[
    [CompiledModel, SamplerContext, ChunkInputs, Workspace, ChunkOutputs], None
]


def make_chunk_kernel(sample_tac: TacKernel) -> ChunkKernel:
    """Return a kernel that runs `sample_tac` on every TAC of a chunk and summarises the results.

    `sample_tac` receives the model, the context, the three arrays of the workspace and the TAC's
    summary. It must leave each order's log evidence and weighted particles in the workspace.
    """

    def sample_chunk(
        model: CompiledModel,
        context: SamplerContext,
        inputs: ChunkInputs,
        workspace: Workspace,
        outputs: ChunkOutputs,
    ) -> None:
        order_states, particles, particle_buffer = workspace
        for index in range(len(inputs.tacs)):
            tac = inputs.tacs[index]
            summary = outputs.summaries[index]
            load_tac(model, tac, inputs.min_rates[index], context.tac)
            _load_prior_odds(model, inputs.local_factors[index], context.tac, order_states)
            if context.seeds_by_index:
                seed_random_state(context.random_state, context.seed + index, tac[:0])
            else:
                seed_random_state(context.random_state, context.seed, tac)
            sample_tac(model, context, order_states, particles, particle_buffer, summary)
            _summarise_posterior(
                model, context, order_states, particles, summary, outputs.predicted_tacs[index]
            )
            for order in range(1, ORDER_COUNT):
                resample_particles(
                    order_states[order].particle_set,
                    particles[order],
                    draw_uniform(context.random_state),
                    outputs.draw_blocks[index, order - 1],
                )

    # numba's disk cache is keyed by this name, so it must differ between samplers.
    sample_chunk.__qualname__ = f"{sample_tac.__module__}.sample_chunk"
    return kernel(sample_chunk)


@kernel
def get_first_order(model: CompiledModel) -> int:
    """Return 0 if the prior allows order 0, which has no tissue, and otherwise 1."""
    return 0 if model.prior.log_order_odds[0] > 0.5 * LOG_ZERO else 1


@kernel
def compute_log_posterior_odds(order_states: StructArray[OrderState], order: int) -> float:
    """Return the unnormalised log posterior probability of `order`."""
    return order_states[order].log_evidence + order_states[order].log_prior_odds


@kernel
def find_most_probable_order(model: CompiledModel, order_states: StructArray[OrderState]) -> int:
    """Return the order with the highest posterior probability, or the lowest of several ties."""
    best_order = get_first_order(model)
    for order in range(best_order + 1, ORDER_COUNT):
        log_odds = compute_log_posterior_odds(order_states, order)
        if log_odds > compute_log_posterior_odds(order_states, best_order):
            best_order = order
    return best_order


@kernel
def _load_prior_odds(
    model: CompiledModel,
    local_factors: Array,
    tac: CompiledTac,
    order_states: StructArray[OrderState],
) -> None:
    """Load the TAC's local prior, and set each order's log prior odds under it."""
    load_local_prior(model.prior.knots, local_factors, tac.local_prior)
    for order in range(ORDER_COUNT):
        log_odds = model.prior.log_order_odds[order] + tac.local_prior.log_mass[order]
        order_states[order].log_prior_odds = log_odds


@kernel
def _summarise_posterior(
    model: CompiledModel,
    context: SamplerContext,
    order_states: StructArray[OrderState],
    particles: Array,
    summary: PosteriorSummary,
    predicted_tac: Array,
) -> None:
    """Fill `summary`, and set `predicted_tac` to the most probable order's posterior mean."""
    for order in range(ORDER_COUNT):
        summary.log_prior_odds[order] = order_states[order].log_prior_odds

    best_order = find_most_probable_order(model, order_states)
    best_log_odds = compute_log_posterior_odds(order_states, best_order)
    total_odds = 0.0
    for order in range(get_first_order(model), ORDER_COUNT):
        log_odds = compute_log_posterior_odds(order_states, order)
        summary.probability[order] = math.exp(log_odds - best_log_odds)
        total_odds += summary.probability[order]

    for order in range(get_first_order(model), ORDER_COUNT):
        state = order_states[order]
        particle_set = state.particle_set
        summary.probability[order] /= total_odds
        summary.log_evidence[order] = state.log_evidence + model.log_jacobian
        summary.effective_size[order] = state.effective_size
        offset = draw_uniform(context.random_state)
        resample_particles(particle_set, particles[order], offset, particle_set.resampled_block)
        summarise_order(
            model, context.tac, order, particle_set, particles[order], context.histograms, summary
        )
    summarise_model_average(context.histograms, summary)
    predict_mean_tac(model, best_order, order_states[best_order].particle_set, predicted_tac)
