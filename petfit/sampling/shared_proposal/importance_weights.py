"""Reweight a group proposal's particles for LANES voxels at once, with one voxel in each lane.

For a voxel with coordinates y and a particle whose predicted TAC has coordinates x,

    weight = base_weight * local_factor * ((rss + |y - x|^2) / proposal_rss) ** -exponent,

where rss is the voxel's sum of squares outside the subspace. The squared distance is expanded as
|y|^2 - 2 y.x + |x|^2, so that only the dot product depends on both the voxel and the particle.
"""

from petfit.jit.compiler import kernel
from petfit.jit.lanes import (
    Lanes,
    Rows,
    allocate_scratch,
    maximum,
    minimum,
    skip_rows,
    splat,
    view_rows,
    where,
)
from petfit.jit.maths import LOG_ZERO, exp, log
from petfit.models.parameters import ORDER_COUNT
from petfit.models.priors.density import Prior
from petfit.models.priors.local import KNOT_COUNT
from petfit.numerics.arrays import Array
from petfit.sampling.adaptive_importance.sampler import compute_effort_fraction
from petfit.sampling.particles.summary import (
    BIN_COUNT,
    QUANTILE_COUNT,
    OutcomeHistograms,
    get_quantile_level,
    invert_bin_position,
)
from petfit.sampling.shared_proposal.particle_table import (
    COMMON_BIN,
    COMMON_HISTOGRAM,
    COORDINATES,
    FIRST_AVERAGED_COLUMN,
    KNOT_FRACTION,
    KNOT_INDEX,
    LOG_BASE_WEIGHT,
    ORDER_BIN,
    SQUARED_NORM,
    GroupProposal,
)

# The rows of a block of voxels. Coordinates are relative to the proposal's.
VOXEL_LOCAL_FACTORS = 0  # one row per knot
VOXEL_SUM_OF_SQUARES = VOXEL_LOCAL_FACTORS + KNOT_COUNT  # rss + |y|^2
VOXEL_COORDINATES = VOXEL_SUM_OF_SQUARES + 1  # -2 y; one row per axis

# The rows of a block of one order's results. From FIRST_AVERAGED_COLUMN on, each row holds the
# posterior mean of the table column with the same index.
LOG_EVIDENCE = 0  # includes the log mass of the voxel's local prior
PROBABILITY = 1
EFFECTIVE_SIZE = 2
MEDIAN_OUTCOME = 3
TOTAL_WEIGHT = 4
EFFORT_FRACTION = 5

# The block of results for order 0 holds the quantiles of the model average instead.
QUANTILE_BLOCK = 0
# The common bins hold BIN_COUNT rows for each order. Those of order 0 receive the model average.
COMMON_BIN_ROWS = ORDER_COUNT * BIN_COUNT


@kernel
def reweight_order(
    proposal: GroupProposal,
    histograms: OutcomeHistograms,
    order: int,
    table: Array,
    voxels: Rows,
    weights: Rows,
    common_bins: Rows,
    result: Rows,
) -> None:
    """Reweight the particles of one order for a block of voxels, and summarise them in `result`.

    `weights` receives one row for each particle of `table`, and `common_bins` receives the order's
    histogram in the bins that all orders share.
    """
    _compute_weights(proposal, table, voxels, weights, result)
    _average_columns(table, weights, result)
    _fill_histograms(histograms, order, table, weights, common_bins, result)


@kernel
def average_orders(
    prior: Prior, histograms: OutcomeHistograms, common_bins: Rows, results: Array
) -> None:
    """Compute each order's probability and effort fraction, and the model average's quantiles.

    `results` has one block for each order, which `reweight_order` has filled.
    """
    # The PROBABILITY row holds the log odds, then the odds, and finally the probability.
    max_log_odds = splat(LOG_ZERO)
    for order in range(1, ORDER_COUNT):
        result = view_rows(results[order])
        result[PROBABILITY] = result[LOG_EVIDENCE] + prior.log_order_odds[order]
        max_log_odds = maximum(result[PROBABILITY], max_log_odds)

    total_odds = splat(0.0)
    for order in range(1, ORDER_COUNT):
        result = view_rows(results[order])
        log_odds = result[PROBABILITY]
        result[EFFORT_FRACTION] = compute_effort_fraction(max_log_odds - log_odds)
        is_allowed = log_odds > 0.5 * LOG_ZERO
        result[PROBABILITY] = where(is_allowed, exp(log_odds - max_log_odds), 0.0)
        total_odds += result[PROBABILITY]

    for i in range(BIN_COUNT):
        common_bins[i] = 0.0
    for order in range(1, ORDER_COUNT):
        result = view_rows(results[order])
        result[PROBABILITY] /= total_odds
        scale = result[PROBABILITY] / result[TOTAL_WEIGHT]
        for i in range(BIN_COUNT):
            common_bins[i] += scale * common_bins[order * BIN_COUNT + i]

    quantiles = view_rows(results[QUANTILE_BLOCK])
    for i in range(QUANTILE_COUNT):
        level = splat(get_quantile_level(i))
        quantiles[i] = _compute_quantile(histograms, COMMON_HISTOGRAM, common_bins, level)


@kernel
def _compute_weights(
    proposal: GroupProposal, table: Array, voxels: Rows, weights: Rows, result: Rows
) -> None:
    """Fill `weights`, and store the log evidence, total weight and ESS in `result`."""
    # `weights` holds the sums of squares, then the log weights, and finally the weights.
    _compute_sums_of_squares(table, voxels, weights)
    scale = splat(1 / proposal.residual_sum_of_squares)
    exponent = splat(proposal.likelihood_exponent)
    max_log_weight = splat(LOG_ZERO)
    for i in range(len(table)):
        weights[i] = table[i, LOG_BASE_WEIGHT] - exponent * log(scale * weights[i])
        max_log_weight = maximum(weights[i], max_log_weight)

    total_weight = splat(0.0)
    total_squared_weight = splat(0.0)
    for i in range(len(table)):
        knot_row = VOXEL_LOCAL_FACTORS + int(table[i, KNOT_INDEX])
        left_factor, right_factor = voxels[knot_row], voxels[knot_row + 1]
        local_factor = left_factor + table[i, KNOT_FRACTION] * (right_factor - left_factor)
        weight = exp(weights[i] - max_log_weight) * local_factor
        weights[i] = weight
        total_weight += weight
        total_squared_weight += weight * weight
    result[LOG_EVIDENCE] = max_log_weight + log(total_weight)
    result[TOTAL_WEIGHT] = total_weight
    result[EFFECTIVE_SIZE] = total_weight * total_weight / total_squared_weight


@kernel
def _compute_sums_of_squares(table: Array, voxels: Rows, sums_of_squares: Rows) -> None:
    """Store each particle's residual sum of squares for the voxels.

    Four particles are accumulated at once, since a single sum is limited by instruction latency.
    """
    last_row = len(table) - 1
    for row_0 in range(0, len(table), 4):
        row_1 = min(row_0 + 1, last_row)
        row_2 = min(row_0 + 2, last_row)
        row_3 = min(row_0 + 3, last_row)
        sum_0 = voxels[VOXEL_SUM_OF_SQUARES] + table[row_0, SQUARED_NORM]
        sum_1 = voxels[VOXEL_SUM_OF_SQUARES] + table[row_1, SQUARED_NORM]
        sum_2 = voxels[VOXEL_SUM_OF_SQUARES] + table[row_2, SQUARED_NORM]
        sum_3 = voxels[VOXEL_SUM_OF_SQUARES] + table[row_3, SQUARED_NORM]
        for column in range(COORDINATES, table.shape[1]):
            coordinate = voxels[VOXEL_COORDINATES - COORDINATES + column]
            sum_0 += coordinate * table[row_0, column]
            sum_1 += coordinate * table[row_1, column]
            sum_2 += coordinate * table[row_2, column]
            sum_3 += coordinate * table[row_3, column]
        sums_of_squares[row_0] = sum_0
        sums_of_squares[row_1] = sum_1
        sums_of_squares[row_2] = sum_2
        sums_of_squares[row_3] = sum_3


@kernel
def _average_columns(table: Array, weights: Rows, result: Rows) -> None:
    """Store the weighted mean of each averaged column of `table` in `result`.

    Four columns are accumulated at once, since a single sum is limited by instruction latency.
    """
    column_count = table.shape[1]
    for start in range(FIRST_AVERAGED_COLUMN, column_count, 4):
        column = min(start, column_count - 4)  # the last four may overlap the previous four
        sum_0 = sum_1 = sum_2 = sum_3 = splat(0.0)
        for i in range(len(table)):
            sum_0 += weights[i] * table[i, column]
            sum_1 += weights[i] * table[i, column + 1]
            sum_2 += weights[i] * table[i, column + 2]
            sum_3 += weights[i] * table[i, column + 3]
        scale = 1.0 / result[TOTAL_WEIGHT]
        result[column] = scale * sum_0
        result[column + 1] = scale * sum_1
        result[column + 2] = scale * sum_2
        result[column + 3] = scale * sum_3


@kernel
def _fill_histograms(
    histograms: OutcomeHistograms,
    order: int,
    table: Array,
    weights: Rows,
    common_bins: Rows,
    result: Rows,
) -> None:
    """Fill the order's rows of `common_bins`, and store its median outcome in `result`."""
    order_bins = allocate_scratch(BIN_COUNT)
    order_common_bins = skip_rows(common_bins, order * BIN_COUNT)
    for i in range(BIN_COUNT):
        order_bins[i] = 0.0
        order_common_bins[i] = 0.0
    for i in range(len(table)):
        order_bins[int(table[i, ORDER_BIN])] += weights[i]
        order_common_bins[int(table[i, COMMON_BIN])] += weights[i]
    half_weight = 0.5 * result[TOTAL_WEIGHT]
    result[MEDIAN_OUTCOME] = _compute_quantile(histograms, order, order_bins, half_weight)


@kernel
def _compute_quantile(histograms: OutcomeHistograms, order: int, bins: Rows, level: Lanes) -> Lanes:
    """Return the outcome at which the cumulative weight of `bins` reaches `level`."""
    bin_index = splat(0.0)
    cumulative = splat(0.0)
    # These become the cumulative weights at the edges of the bin that contains `level`.
    lower = splat(0.0)
    upper = splat(-LOG_ZERO)
    for i in range(BIN_COUNT):
        cumulative += bins[i]
        is_below = cumulative < level
        bin_index += where(is_below, 1.0, 0.0)
        lower = where(is_below, cumulative, lower)
        upper = where(is_below, upper, minimum(cumulative, upper))
    position = bin_index + (level - lower) / (upper - lower)
    return exp(invert_bin_position(histograms, order, position))
