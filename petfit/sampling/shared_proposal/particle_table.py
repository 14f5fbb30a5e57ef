"""Tabulate a group proposal's particles with everything needed to reweight them for another TAC.

With normal errors and the noise SD integrated out, the likelihood is proportional to the residual
sum of squares raised to the power -frame_count / 2. Reweighting a particle therefore needs only its
predicted TAC, which the table holds as coordinates in the model's subspace.
"""

import math
from typing import Annotated

from petfit.data.frames import FRAME_CAPACITY
from petfit.jit.compiler import kernel
from petfit.jit.lanes import (
    LANES,
    Rows,
    allocate_scratch,
    floor,
    get_lane_indices,
    splat,
    view_rows,
    where,
)
from petfit.jit.maths import log
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.models.likelihood import EXPANSION_ROWS, expand_rates, predict_tac
from petfit.models.parameters import K1, ORDER_COUNT, OUTCOME, VB
from petfit.models.priors.local import KNOT_COUNT, compute_knot_position, compute_local_factor
from petfit.models.responses.basis import MAX_TERMS
from petfit.numerics.arrays import Array
from petfit.sampling.chunk_kernel import OrderState, SamplerContext
from petfit.sampling.particles.layout import WEIGHT
from petfit.sampling.particles.random_state import draw_uniform
from petfit.sampling.particles.summary import (
    OutcomeHistograms,
    compute_bin_position,
    is_away_from_bounds,
)

# The columns of a table, which has one row per particle.
LOG_BASE_WEIGHT = 0  # the log weight without the proposal's likelihood and local factor
SQUARED_NORM = 1  # of COORDINATES
KNOT_INDEX = 2  # of the local prior's knot below the particle's retention
KNOT_FRACTION = 3  # of the distance from that knot to the next
ORDER_BIN = 4  # the outcome's position in the histogram of the particle's order
COMMON_BIN = 5  # the outcome's position in the histogram that all orders share
PARTICLE_INDEX = 6  # in the order's particle set
# The remaining columns are averaged over each voxel's posterior.
FIRST_AVERAGED_COLUMN = 7
OUTCOME_OFFSET = FIRST_AVERAGED_COLUMN  # the outcome minus the centre of its order's histogram
SQUARED_OUTCOME_OFFSET = OUTCOME_OFFSET + 1
IS_AT_BOUND = SQUARED_OUTCOME_OFFSET + 1
K1_COLUMN = IS_AT_BOUND + 1
VB_COLUMN = K1_COLUMN + 1
COORDINATES = VB_COLUMN + 1  # of the predicted TAC minus the proposal's; one column per axis

# Shared proposals exclude order 0, so its histogram is free to hold the bins that all orders share.
COMMON_HISTOGRAM = 0
# A particle with a weight below this fraction of total_weight / ESS is kept with a probability
# proportional to its weight. That halves the table, and costs a few per cent of the ESS.
THINNING_THRESHOLD = 0.6
_MAX_AXIS_COUNT = MAX_TERMS + 1  # the response basis and the blood TAC


class GroupProposal:
    """The mean TAC of a group, with inflated noise. Its posterior is the group's proposal."""

    likelihood_exponent: float  # the likelihood is the sum of squares to minus this power
    residual_sum_of_squares: float  # outside the subspace
    voxel_target_ess: float
    coordinates: Annotated[Array, _MAX_AXIS_COUNT]  # in the subspace
    table_lengths: Annotated[Array, ORDER_COUNT]  # the number of particles in each order's table


@kernel
def build_particle_table(
    model: CompiledModel,
    context: SamplerContext,
    proposal: GroupProposal,
    order: int,
    state: OrderState,
    particles: Array,
    block_buffer: Array,
    table: Array,
) -> int:
    """Fill `table` with the thinned particles of one order, and return the number of rows filled.

    `model` is projected onto the subspace. `table` has shape (capacity, column_count), and
    `block_buffer` has shape (column_count or more, LANES).
    """
    particle_set = state.particle_set
    min_weight = THINNING_THRESHOLD * particle_set.total_weight / particle_set.effective_size
    columns = view_rows(block_buffer)
    row_count = 0
    # Thinning is systematic: a particle is kept whenever this running sum reaches 1.
    cumulative_probability = draw_uniform(context.random_state)
    for block in range(particle_set.block_count):
        particle = view_rows(particles[block])
        _fill_likelihood_columns(model, proposal, order, particle, columns)
        _fill_local_prior_columns(model, context.tac, order, particle, columns)
        _fill_summary_columns(model, context.tac, order, context.histograms, particle, columns)
        weight = where(particle[WEIGHT] < min_weight, min_weight, particle[WEIGHT])
        columns[LOG_BASE_WEIGHT] += log(weight * (1 / particle_set.total_weight))
        columns[PARTICLE_INDEX] = get_lane_indices() + block * LANES
        for lane in range(LANES):
            cumulative_probability += min(particles[block, WEIGHT, lane] / min_weight, 1.0)
            if cumulative_probability >= 1.0 and row_count < len(table):
                for column in range(table.shape[1]):
                    table[row_count, column] = block_buffer[column, lane]
                cumulative_probability -= 1.0
                row_count += 1
    return row_count


@kernel
def _fill_likelihood_columns(
    model: CompiledModel, proposal: GroupProposal, order: int, particle: Rows, columns: Rows
) -> None:
    """Store the predicted TAC, and set the base weight to 1 / the proposal's likelihood."""
    expansion = allocate_scratch(EXPANSION_ROWS)
    predicted = allocate_scratch(FRAME_CAPACITY)
    expand_rates(model, order, particle, expansion)
    predict_tac(model, order, particle, expansion, predicted)
    squared_norm = splat(0.0)
    for axis in range(model.frame_count):
        offset = predicted[axis] - proposal.coordinates[axis]
        columns[COORDINATES + axis] = offset
        squared_norm += offset * offset
    columns[SQUARED_NORM] = squared_norm
    relative_sum_of_squares = 1.0 + squared_norm * (1 / proposal.residual_sum_of_squares)
    columns[LOG_BASE_WEIGHT] = proposal.likelihood_exponent * log(relative_sum_of_squares)


@kernel
def _fill_local_prior_columns(
    model: CompiledModel, tac: CompiledTac, order: int, particle: Rows, columns: Rows
) -> None:
    """Store the position among the knots, and divide the base weight by the local factor."""
    knots = model.prior.knots
    position = splat(0.0)
    if knots.is_enabled:
        position = compute_knot_position(knots, order, particle)
        local_factor = compute_local_factor(knots, tac.local_prior.factors, order, particle)
        columns[LOG_BASE_WEIGHT] -= log(local_factor)
    knot_index = where(position < KNOT_COUNT - 1, floor(position), KNOT_COUNT - 2)
    columns[KNOT_INDEX] = knot_index
    columns[KNOT_FRACTION] = position - knot_index


@kernel
def _fill_summary_columns(
    model: CompiledModel,
    tac: CompiledTac,
    order: int,
    histograms: OutcomeHistograms,
    particle: Rows,
    columns: Rows,
) -> None:
    """Store the quantities from which a voxel's posterior summary is computed."""
    log_outcome = log(particle[OUTCOME])
    columns[ORDER_BIN] = compute_bin_position(histograms, order, log_outcome)
    columns[COMMON_BIN] = compute_bin_position(histograms, COMMON_HISTOGRAM, log_outcome)
    offset = particle[OUTCOME] - math.exp(histograms.centre[order])
    columns[OUTCOME_OFFSET] = offset
    columns[SQUARED_OUTCOME_OFFSET] = offset * offset
    columns[IS_AT_BOUND] = 1.0 - is_away_from_bounds(model.prior, tac, order, particle)
    columns[K1_COLUMN] = particle[K1]
    columns[VB_COLUMN] = particle[VB]
