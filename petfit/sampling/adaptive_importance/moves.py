"""Random-walk Metropolis moves of a particle's state, for the target proposal * weight^power.

The walk's coordinates are the log rates, followed by the logits of the uniform variates that the
model uses.
"""

from petfit.jit.compiler import kernel
from petfit.jit.lanes import LANES, Rows, allocate_scratch, splat, view_rows, where
from petfit.jit.maths import LOG_ZERO, clip, log, sigmoid
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.models.parameters import LOG_RATE
from petfit.models.priors.density import count_free_rates
from petfit.numerics.arrays import Array
from petfit.sampling.chunk_kernel import OrderState
from petfit.sampling.particles.layout import (
    NU_UNIFORM,
    PARTICLE_ROWS,
    PHI_UNIFORM,
    SIGMA_UNIFORM,
    VB_UNIFORM,
)
from petfit.sampling.particles.random_state import RandomState
from petfit.sampling.particles.random_walk import (
    MAX_WALK_DIMENSIONS,
    accept_or_reject,
    compute_log_target_ratio,
    propose_step,
    reset_walk,
    store_archive_points,
)
from petfit.sampling.proposal.joint import compute_importance_weights
from petfit.sampling.proposal.logistic import MAX_UNIFORM, MIN_UNIFORM
from petfit.sampling.proposal.rate_mixture import is_in_support


@kernel
def initialise_moves(model: CompiledModel, state: OrderState, particles: Array) -> None:
    """Reset the random walk of `state`, with equally weighted `particles` as its archive.

    `particles` has at most WALK_BLOCK_COUNT blocks.
    """
    position = allocate_scratch(MAX_WALK_DIMENSIONS)
    for block in range(len(particles)):
        particle = view_rows(particles[block])
        dimension_count = _convert_to_position(model, state.proposal.order, particle, position)
        reset_walk(state.random_walk, dimension_count, len(particles))
        store_archive_points(state.random_walk, block, position)


@kernel
def apply_metropolis_move(
    model: CompiledModel,
    tac: CompiledTac,
    state: OrderState,
    random_state: RandomState,
    power: float,
    particle: Rows,
) -> None:
    """Apply one Metropolis move to the block `particle` in place, and count its acceptances."""
    proposal = state.proposal
    order = proposal.order
    walk = state.random_walk
    position = allocate_scratch(MAX_WALK_DIMENSIONS)
    proposed = allocate_scratch(PARTICLE_ROWS)
    _convert_to_position(model, order, particle, position)
    propose_step(walk, random_state, position)

    rate_count = proposal.rates.rate_count
    for i in range(rate_count):
        proposed[LOG_RATE + i] = position[i]
    dimension = rate_count
    jacobian_ratio = splat(1.0)  # of the logit transforms
    for row in range(VB_UNIFORM, PHI_UNIFORM + order):
        old_uniform = particle[row]
        proposed[row] = old_uniform
        if _is_uniform_used(model, order, row):
            new_uniform = clip(sigmoid(position[dimension]), MIN_UNIFORM, MAX_UNIFORM)
            proposed[row] = new_uniform
            jacobian_ratio *= (
                new_uniform * (1.0 - new_uniform) / (old_uniform * (1.0 - old_uniform))
            )
            dimension += 1

    compute_importance_weights(model, tac, proposal, proposed, 1, False)
    log_ratio = log(jacobian_ratio) + compute_log_target_ratio(power, proposed, particle)
    log_ratio = where(is_in_support(proposal.rates, proposed), log_ratio, LOG_ZERO)
    walk.accepted_count += accept_or_reject(random_state, log_ratio, proposed, particle, particle)
    walk.proposed_count += LANES


@kernel
def _is_uniform_used(model: CompiledModel, order: int, row: int) -> bool:
    """Return whether the uniform variate in `row` determines a parameter of this model."""
    if row == VB_UNIFORM:
        return model.prior.fits_vb[order] > 0
    return model.prior.has_t_errors if row == NU_UNIFORM else row >= SIGMA_UNIFORM


@kernel
def _convert_to_position(model: CompiledModel, order: int, particle: Rows, position: Rows) -> int:
    """Fill `position` with the walk's coordinates of `particle`, and return their number."""
    dimension_count = count_free_rates(model.prior, order)
    for i in range(dimension_count):
        position[i] = particle[LOG_RATE + i]
    for row in range(VB_UNIFORM, PHI_UNIFORM + order):
        if _is_uniform_used(model, order, row):
            position[dimension_count] = log(particle[row] / (1.0 - particle[row]))
            dimension_count += 1
    return dimension_count
