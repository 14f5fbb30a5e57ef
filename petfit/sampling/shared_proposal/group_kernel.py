"""The kernel that converts the particles of a group's proposal into its voxels' posteriors."""

import math
from typing import NamedTuple

from petfit.jit.compiler import kernel
from petfit.jit.lanes import LANES, allocate_scratch, view_rows
from petfit.jit.structs import StructArray
from petfit.models.compiled import CompiledModel
from petfit.models.parameters import ORDER_COUNT
from petfit.models.priors.local import KNOT_COUNT, load_local_prior
from petfit.numerics.arrays import Array
from petfit.sampling.chunk_kernel import SamplerContext, Workspace
from petfit.sampling.particles.summary import QUANTILE_COUNT, PosteriorSummary
from petfit.sampling.shared_proposal.importance_weights import (
    COMMON_BIN_ROWS,
    EFFECTIVE_SIZE,
    EFFORT_FRACTION,
    LOG_EVIDENCE,
    MEDIAN_OUTCOME,
    PROBABILITY,
    QUANTILE_BLOCK,
    TOTAL_WEIGHT,
    VOXEL_COORDINATES,
    VOXEL_LOCAL_FACTORS,
    VOXEL_SUM_OF_SQUARES,
    average_orders,
    reweight_order,
)
from petfit.sampling.shared_proposal.particle_table import (
    COORDINATES,
    IS_AT_BOUND,
    K1_COLUMN,
    OUTCOME_OFFSET,
    PARTICLE_INDEX,
    SQUARED_OUTCOME_OFFSET,
    VB_COLUMN,
    GroupProposal,
    build_particle_table,
)

_VOXEL_BLOCK = ORDER_COUNT  # follows the orders' results in ReweightingBuffers.blocks


class GroupInputs(NamedTuple):
    """The projected TACs of a whole chunk, and the rows among them that form one group."""

    row_indices: Array  # (group_size,)
    coordinates: Array  # (tac_count, axis_count)
    residual_sum_of_squares: Array  # (tac_count,); outside the subspace
    local_factors: Array  # (tac_count, KNOT_COUNT)


class ReweightingBuffers(NamedTuple):
    """The temporary memory of `reweight_group`."""

    tables: Array  # (ORDER_COUNT, table_capacity, column_count)
    weights: Array  # (table_capacity, LANES)
    blocks: Array  # (ORDER_COUNT + 1, row_count, LANES): each order's results, then the voxels


class GroupOutputs(NamedTuple):
    """The arrays that `reweight_group` fills."""

    summaries: StructArray[PosteriorSummary]  # one per TAC of the chunk
    predicted_coordinates: Array  # (tac_count, axis_count); the most probable order's mean TAC
    draw_indices: Array  # (group_size, MAX_ORDER, draw_count); equally weighted particle indices


@kernel
def reweight_group(
    model: CompiledModel,
    context: SamplerContext,
    proposal: GroupProposal,
    workspace: Workspace,
    buffers: ReweightingBuffers,
    inputs: GroupInputs,
    outputs: GroupOutputs,
) -> None:
    """Fill `outputs` for the voxels of one group, by reweighting the particles of `proposal`.

    `model` is projected onto the subspace. `context` and `workspace` must be as the chunk kernel
    left them after sampling `proposal`.
    """
    tables, weights, blocks = buffers
    common_bins = allocate_scratch(COMMON_BIN_ROWS)
    for order in range(1, ORDER_COUNT):
        state = workspace.order_states[order]
        particles = workspace.particles[order]
        proposal.table_lengths[order] = build_particle_table(
            model, context, proposal, order, state, particles, blocks[0], tables[order]
        )
        state.log_evidence += context.tac.local_prior.log_mass[order]

    group_size = len(inputs.row_indices)
    for start in range(0, group_size, LANES):
        voxel_count = min(LANES, group_size - start)
        for lane in range(LANES):
            # Unused lanes repeat the last voxel.
            row = inputs.row_indices[start + min(lane, voxel_count - 1)]
            _load_voxel(proposal, inputs, row, blocks[_VOXEL_BLOCK], lane)

        for order in range(1, ORDER_COUNT):
            state = workspace.order_states[order]
            table = tables[order, : int(proposal.table_lengths[order])]
            voxels = view_rows(blocks[_VOXEL_BLOCK])
            weight_rows = view_rows(weights)
            result = view_rows(blocks[order])
            reweight_order(
                proposal, context.histograms, order, table, voxels, weight_rows, common_bins, result
            )
            result[LOG_EVIDENCE] += state.log_evidence
            # Particles from tempered SMC are correlated, so their weights overstate their ESS.
            ess_ratio = state.effective_size / state.particle_set.effective_size
            result[EFFECTIVE_SIZE] *= min(ess_ratio, 1)
            for lane in range(voxel_count):
                total_weight = blocks[order, TOTAL_WEIGHT, lane]
                draw_indices = outputs.draw_indices[start + lane, order - 1]
                _resample_indices(table, weights[:, lane], total_weight, draw_indices)
        average_orders(model.prior, context.histograms, common_bins, blocks)

        for lane in range(voxel_count):
            row = inputs.row_indices[start + lane]
            summary = outputs.summaries[row]
            load_local_prior(model.prior.knots, inputs.local_factors[row], context.tac.local_prior)
            best_order = _store_summary(model, context, proposal, blocks, lane, summary)
            for axis in range(model.frame_count):
                offset = blocks[best_order, COORDINATES + axis, lane]
                outputs.predicted_coordinates[row, axis] = proposal.coordinates[axis] + offset


@kernel
def _load_voxel(
    proposal: GroupProposal, inputs: GroupInputs, row: int, voxel_block: Array, lane: int
) -> None:
    """Copy the voxel in `row` of `inputs` to one lane of `voxel_block`."""
    for knot in range(KNOT_COUNT):
        voxel_block[VOXEL_LOCAL_FACTORS + knot, lane] = inputs.local_factors[row, knot]
    sum_of_squares = inputs.residual_sum_of_squares[row]
    for axis in range(inputs.coordinates.shape[1]):
        offset = inputs.coordinates[row, axis] - proposal.coordinates[axis]
        voxel_block[VOXEL_COORDINATES + axis, lane] = -2 * offset
        sum_of_squares += offset * offset
    voxel_block[VOXEL_SUM_OF_SQUARES, lane] = sum_of_squares


@kernel
def _resample_indices(
    table: Array, weights: Array, total_weight: float, draw_indices: Array
) -> None:
    """Fill `draw_indices` with particle indices from `table`, by systematic resampling."""
    row = 0
    preceding_weight = 0.0
    for draw in range(len(draw_indices)):
        level = total_weight * (draw + 0.5) / len(draw_indices)
        while preceding_weight + weights[row] < level and row < len(table) - 1:
            preceding_weight += weights[row]
            row += 1
        draw_indices[draw] = table[row, PARTICLE_INDEX]


@kernel
def _store_summary(
    model: CompiledModel,
    context: SamplerContext,
    proposal: GroupProposal,
    results: Array,
    lane: int,
    summary: PosteriorSummary,
) -> int:
    """Copy one lane of `results` to `summary`, and return the most probable order."""
    best_order = 1
    summary.log_prior_odds[0] = model.prior.log_order_odds[0]
    for order in range(1, ORDER_COUNT):
        result = results[order, :, lane]
        log_mass = context.tac.local_prior.log_mass[order]
        is_allowed = order >= model.prior.min_component_count
        mean_offset = result[OUTCOME_OFFSET]
        summary.log_evidence[order] = result[LOG_EVIDENCE] - log_mass + model.log_jacobian
        summary.log_prior_odds[order] = model.prior.log_order_odds[order] + log_mass
        summary.probability[order] = result[PROBABILITY]
        summary.effective_size[order] = result[EFFECTIVE_SIZE]
        summary.target_ess[order] = is_allowed * proposal.voxel_target_ess * result[EFFORT_FRACTION]
        summary.mean_outcome[order] = mean_offset + math.exp(context.histograms.centre[order])
        summary.outcome_variance[order] = max(result[SQUARED_OUTCOME_OFFSET] - mean_offset**2, 0)
        summary.median_outcome[order] = result[MEDIAN_OUTCOME]
        summary.k1_mean[order] = result[K1_COLUMN]
        summary.vb_mean[order] = result[VB_COLUMN]
        summary.mass_at_bound[order] = result[IS_AT_BOUND]
        if summary.probability[order] > summary.probability[best_order]:
            best_order = order
    for i in range(QUANTILE_COUNT):
        summary.averaged_quantiles[i] = results[QUANTILE_BLOCK, i, lane]
    return best_order
