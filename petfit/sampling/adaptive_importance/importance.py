"""Adaptive importance sampling of one order, which is often all that the default sampler needs.

Each round refits the proposal to the previous round's particles, whose weights are tempered until
their effective sample size (ESS) is sufficient. Only particles from the final proposal enter the
results. The efficiency of a proposal is its ESS divided by the number of particles.
"""

import math

from petfit.jit.compiler import kernel
from petfit.jit.lanes import LANES
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.numerics.arrays import Array
from petfit.sampling.chunk_kernel import OrderState
from petfit.sampling.particles.particle_set import (
    resample_particles,
    temper_to_ess,
    temper_weights,
)
from petfit.sampling.particles.random_state import (
    RandomState,
    draw_uniform,
    shift_quasi_random_points,
)
from petfit.sampling.proposal.joint import adapt_proposal, draw_particles

# This bounds the time spent on a proposal that does not converge.
_MAX_ADAPTATION_ROUNDS = 16
# The ESS to which weights are tempered for a refit. A lower ESS gives a noisy fit, and a higher one
# needs flatter weights and so more rounds.
_REFIT_ESS = 12.0
# The ESS required before an order can be abandoned, so that a single draw cannot decide it.
_MIN_ESS_TO_ABANDON = 2.0
# Divided by the ESS, this is added to a log evidence to bound it from above. A larger margin wastes
# draws on negligible orders.
_EVIDENCE_MARGIN_NATS = 2.0
# These three efficiencies balance the cost of adapting against the cost of drawing.
_CONVERGED_EFFICIENCY = 0.4  # adaptation stops at or above this
_REFERENCE_EFFICIENCY = 0.3  # an order with this efficiency is sampled to exactly its target ESS
_REFIT_EFFICIENCY = 0.15  # below this, the proposal may be refitted while drawing
# A refit discards the particles, so it pays only if their number would grow by this factor.
_MIN_GROWTH_TO_REFIT = 3
# Drawing slightly more than the estimated need usually avoids another pass over the weights.
_OVERSAMPLING_FACTOR = 1.05


@kernel
def adapt_until_efficient(
    model: CompiledModel,
    tac: CompiledTac,
    state: OrderState,
    random_state: RandomState,
    particles: Array,
    block_count: int,
    min_log_evidence: float,
) -> None:
    """Adapt a newly initialised proposal to the posterior, in rounds of `block_count` blocks.

    Adaptation stops early if the log evidence is clearly below `min_log_evidence`.
    """
    redraw_particles(model, tac, state, random_state, particles, block_count)
    for _ in range(_MAX_ADAPTATION_ROUNDS):
        if state.effective_size >= _CONVERGED_EFFICIENCY * block_count * LANES:
            break
        if (
            state.effective_size >= _MIN_ESS_TO_ABANDON
            and estimate_log_evidence_upper_bound(state) < min_log_evidence
        ):
            break
        power = _refit_and_redraw(model, tac, state, random_state, particles, block_count)
        if power == 1.0 and state.effective_size >= _REFIT_ESS:
            break


@kernel
def draw_until_target_ess(
    model: CompiledModel,
    tac: CompiledTac,
    state: OrderState,
    random_state: RandomState,
    particles: Array,
    target_ess: float,
) -> None:
    """Draw until the ESS is close to `target_ess` or `particles` is full.

    For a given cost, the summed error of several orders is lowest if each order's ESS is
    proportional to the square root of its efficiency. An inefficient order therefore stops at as
    little as half of `target_ess`.
    """
    capacity = len(particles)
    next_refit_block_count = 2 * state.particle_set.block_count
    while state.particle_set.block_count < capacity:
        block_count = state.particle_set.block_count
        efficiency = state.effective_size / (block_count * LANES)
        required_ess = target_ess * max(math.sqrt(efficiency / _REFERENCE_EFFICIENCY), 0.5)
        if not state.effective_size < required_ess:  # this also stops if the ESS is NaN
            break
        required_block_count = (
            int(_OVERSAMPLING_FACTOR * block_count * required_ess / state.effective_size) + 1
        )
        is_refit_worthwhile = (
            efficiency < _REFIT_EFFICIENCY
            and required_block_count > _MIN_GROWTH_TO_REFIT * block_count
        )
        if is_refit_worthwhile and next_refit_block_count <= block_count < capacity // 2:
            next_refit_block_count = 2 * block_count
            _refit_and_redraw(model, tac, state, random_state, particles, block_count)
        else:
            new_block_count = min(required_block_count, 2 * block_count, capacity)
            _extend_particles(model, tac, state, random_state, particles, new_block_count)


@kernel
def redraw_particles(
    model: CompiledModel,
    tac: CompiledTac,
    state: OrderState,
    random_state: RandomState,
    particles: Array,
    block_count: int,
) -> None:
    """Replace all particles with `block_count` new blocks, and update the evidence and ESS."""
    state.particle_set.block_count = 0
    state.particle_set.draw_count = 0.0
    _extend_particles(model, tac, state, random_state, particles, block_count)


@kernel
def estimate_log_evidence_upper_bound(state: OrderState) -> float:
    """Return the log evidence plus a margin of `_EVIDENCE_MARGIN_NATS` / ESS.

    Importance sampling usually underestimates the evidence when the ESS is low.
    """
    return state.log_evidence + _EVIDENCE_MARGIN_NATS / state.effective_size


@kernel
def _extend_particles(
    model: CompiledModel,
    tac: CompiledTac,
    state: OrderState,
    random_state: RandomState,
    particles: Array,
    block_count: int,
) -> None:
    """Draw particles until there are `block_count` blocks, and update the evidence and ESS."""
    particle_set = state.particle_set
    new_particles = particles[particle_set.block_count : block_count]
    shift_quasi_random_points(random_state)
    particle_set.draw_count += draw_particles(
        model, tac, state.proposal, random_state, new_particles
    )
    particle_set.block_count = block_count
    temper_weights(particle_set, particles, 1.0)
    state.log_evidence = particle_set.log_mean_weight
    state.effective_size = particle_set.effective_size


@kernel
def _refit_and_redraw(
    model: CompiledModel,
    tac: CompiledTac,
    state: OrderState,
    random_state: RandomState,
    particles: Array,
    block_count: int,
) -> float:
    """Refit the proposal, replace the particles, and return the tempering power of the fit."""
    particle_set = state.particle_set
    power = temper_to_ess(particle_set, particles, 1.0, _REFIT_ESS)
    offset = draw_uniform(random_state)
    resample_particles(particle_set, particles, offset, particle_set.resampled_block)
    adapt_proposal(model, tac, state.proposal, particle_set, particles)
    redraw_particles(model, tac, state, random_state, particles, block_count)
    return power
