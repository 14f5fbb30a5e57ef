"""The joint proposal for one order: draw particles, compute their weights, and adapt to those."""

import math

from petfit.data.frames import FRAME_CAPACITY
from petfit.jit.compiler import kernel
from petfit.jit.lanes import (
    LANES,
    Rows,
    allocate_frame_scratch,
    allocate_scratch,
    maximum,
    reduce_sum,
    skip_rows,
    splat,
    view_rows,
    where,
)
from petfit.jit.maths import LOG_ZERO, log
from petfit.models.compiled import CompiledModel, CompiledTac, compute_tac_log_prior
from petfit.models.likelihood import compute_log_likelihood, predict_tac
from petfit.models.parameters import LOG_SIGMA
from petfit.models.priors.density import compute_log_sigma_prior, fill_macroparameters
from petfit.numerics.arrays import Array
from petfit.sampling.particles.layout import (
    LOG_PROPOSAL,
    LOG_WEIGHT,
    LOW_UPTAKE,
    PARTICLE_ROWS,
    PHI_UNIFORM,
    RATE_DENSITY,
    VB_UNIFORM,
)
from petfit.sampling.particles.particle_set import ParticleSet, compute_weighted_moments
from petfit.sampling.particles.random_state import (
    QUASI_RANDOM_DIMENSIONS,
    RandomState,
    draw_quasi_random_lanes,
)
from petfit.sampling.proposal.conditional import (
    DENSITY,
    EXPANSION,
    RESIDUAL_SUM_OF_SQUARES,
    WORKSPACE_ROWS,
    compute_activity_weighted_rss,
    draw_amplitudes,
    draw_noise_parameters,
)
from petfit.sampling.proposal.gaussian_approximation import (
    GaussianApproximation,
    refit_approximation,
)
from petfit.sampling.proposal.low_uptake import (
    LowUptakeProposal,
    compute_low_uptake_density,
    draw_low_uptake,
    fit_low_uptake,
)
from petfit.sampling.proposal.rate_draws import RATE_DIMENSIONS, draw_rates
from petfit.sampling.proposal.rate_fit import refit_mixture
from petfit.sampling.proposal.rate_mixture import RateMixture, compute_mixture_density

# Blocks that are interleaved to hide each one's latency. More need more scratch space.
_BATCH_BLOCK_COUNT = 4
_BATCH_ROWS = _BATCH_BLOCK_COUNT * WORKSPACE_ROWS


class Proposal:
    """The proposal for the posterior with `order` exponential components."""

    order: int
    rates: RateMixture
    approximation: GaussianApproximation
    low_uptake: LowUptakeProposal


@kernel
def draw_particles(
    model: CompiledModel,
    tac: CompiledTac,
    proposal: Proposal,
    random_state: RandomState,
    particles: Array,
) -> float:
    """Fill `particles` with draws from `proposal` and their importance weights.

    The shape is (block_count, PARTICLE_ROWS, LANES). Returns the number of draws that this took,
    including those rejected for lying outside the prior's support.
    """
    attempt_count = draw_rates(proposal.rates, random_state, particles)
    low_uptake = proposal.low_uptake
    for block in range(len(particles)):
        particle = view_rows(particles[block])
        for row in range(VB_UNIFORM, PHI_UNIFORM + proposal.order):
            particle[row] = draw_quasi_random_lanes(
                random_state, RATE_DIMENSIONS + row - VB_UNIFORM
            )
        if low_uptake.mixture_weight:
            particle[LOW_UPTAKE] = where(
                draw_quasi_random_lanes(random_state, QUASI_RANDOM_DIMENSIONS - 1)
                < low_uptake.mixture_weight,
                1.0,
                0.0,
            )
            draw_low_uptake(model, proposal.order, low_uptake, random_state, particle)
    for first_block in range(0, len(particles), _BATCH_BLOCK_COUNT):
        block_count = min(_BATCH_BLOCK_COUNT, len(particles) - first_block)
        compute_importance_weights(
            model,
            tac,
            proposal,
            view_rows(particles[first_block:]),
            block_count,
            low_uptake.mixture_weight > 0,
        )
    return attempt_count


@kernel
def compute_importance_weights(
    model: CompiledModel,
    tac: CompiledTac,
    proposal: Proposal,
    blocks: Rows,
    block_count: int,
    has_low_uptake: bool,
) -> None:
    """Complete particles from their log rates and uniforms, and set their LOG_WEIGHT.

    Every other row but WEIGHT is filled too. `blocks` holds `block_count` blocks, at most
    _BATCH_BLOCK_COUNT, whose rates are in the prior's support. With `has_low_uptake`, lanes marked
    LOW_UPTAKE keep their amplitudes.
    """
    workspaces = allocate_scratch(_BATCH_ROWS)
    draw_amplitudes(
        model, tac, proposal.approximation, blocks, workspaces, block_count, has_low_uptake
    )
    for block in range(block_count):
        particle = skip_rows(blocks, block * PARTICLE_ROWS)
        workspace = skip_rows(workspaces, block * WORKSPACE_ROWS)
        _compute_block_weights(model, tac, proposal, particle, workspace)


@kernel
def _compute_block_weights(
    model: CompiledModel, tac: CompiledTac, proposal: Proposal, particle: Rows, workspace: Rows
) -> None:
    """Draw one block's noise parameters, and set LOG_WEIGHT to log(target / proposal)."""
    order = proposal.order
    approximation = proposal.approximation
    low_uptake = proposal.low_uptake
    density = workspace[DENSITY]
    rss = workspace[RESIDUAL_SUM_OF_SQUARES]
    predicted = allocate_frame_scratch(FRAME_CAPACITY)
    fill_macroparameters(model.prior, order, particle)
    predict_tac(model, order, particle, skip_rows(workspace, EXPANSION), predicted)
    if model.variance_follows_activity:
        rss = compute_activity_weighted_rss(model, tac, approximation, predicted)
    log_conditional = log(density * draw_noise_parameters(model, tac, approximation, rss, particle))

    low_uptake_ratio = splat(0.0)
    if low_uptake.mixture_weight:
        low_uptake_ratio = (
            low_uptake.mixture_weight
            * compute_low_uptake_density(model, order, low_uptake, particle)
            / maximum(density, 1e-20)
        )
    uniforms_density = low_uptake_ratio + (1 - low_uptake.mixture_weight)
    particle[LOW_UPTAKE] = low_uptake_ratio / uniforms_density
    particle[RATE_DENSITY] = compute_mixture_density(proposal.rates, particle)
    particle[LOG_PROPOSAL] = log(particle[RATE_DENSITY] * uniforms_density)

    log_target = compute_log_likelihood(model, tac, particle, predicted)
    log_target += compute_tac_log_prior(model, tac, order, particle)
    log_target += compute_log_sigma_prior(model.prior, particle)
    particle[LOG_WEIGHT] = maximum(log_target - log_conditional - particle[LOG_PROPOSAL], LOG_ZERO)


@kernel
def adapt_proposal(
    model: CompiledModel,
    tac: CompiledTac,
    proposal: Proposal,
    particle_set: ParticleSet,
    particles: Array,
) -> None:
    """Refit `proposal` to the current weights and the resampled block of `particle_set`."""
    refit_mixture(proposal.rates, particle_set, particles)
    refit_approximation(model, tac, proposal.order, proposal.approximation, particle_set, particles)
    # If the prior keeps the model from fitting the data, sigma exceeds the approximation's noise.
    noise_sd = math.exp(reduce_sum(view_rows(particle_set.resampled_block)[LOG_SIGMA]) / LANES)
    proposal.approximation.noise_sd = max(proposal.approximation.noise_sd, noise_sd)
    fit_low_uptake(
        model,
        proposal.approximation,
        compute_weighted_moments(particle_set, particles, LOW_UPTAKE)[0],
        proposal.low_uptake,
    )
