"""Summarise each order's weighted particles, and their model average, by moments and quantiles.

Sorting would cost as much as sampling, so the outcome's quantiles come from one histogram per
order. Its bins have equal widths in z / sqrt(2 + z^2), where z is the standardised log outcome, so
they are narrow at the centre and still cover the whole real line.
"""

import math
from typing import Annotated

from petfit.data.frames import FRAME_CAPACITY
from petfit.jit.compiler import kernel
from petfit.jit.lanes import (
    LANES,
    Lanes,
    Rows,
    allocate_frame_scratch,
    allocate_scratch,
    get_lane_indices,
    reduce_max,
    reduce_sum,
    splat,
    sqrt,
    view_rows,
    where,
)
from petfit.jit.maths import clip, log
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.models.likelihood import EXPANSION_ROWS, expand_rates, predict_tac
from petfit.models.parameters import K1, LOG_RATE, ORDER_COUNT, OUTCOME, PHI, VB
from petfit.models.priors.density import Prior, count_free_rates
from petfit.models.priors.distributions import HIGH
from petfit.numerics.arrays import Array
from petfit.sampling.particles.layout import WEIGHT
from petfit.sampling.particles.particle_set import ParticleSet, compute_weighted_moments

# A power of two, for the binary search. The central bins are about a thirtieth of an SD wide.
BIN_COUNT = 128
_EDGE_COUNT = BIN_COUNT + 1
QUANTILE_COUNT = 3  # 5%, 50% and 95%
# A parameter is at a bound if it is within this fraction of it, which is a small part of any
# prior's typical range.
_BOUND_TOLERANCE = 0.1
# Each pass divides the search interval by LANES, so three locate a quantile to 1/4096 of it.
_SEARCH_PASS_COUNT = 3
# A less probable order cannot noticeably move a quantile, and would only widen the search interval.
_MIN_ORDER_PROBABILITY = 1e-4
# The SD is estimated from only LANES draws, so it is inflated to keep the tails out of wide bins.
_SPREAD_PER_SD = 1.5


class PosteriorSummary:
    """The posterior of one TAC. All fields but `averaged_quantiles` are indexed by model order.

    The outcome is the quantity that the kinetic model reports, such as V_D or Ki.
    """

    log_evidence: Annotated[Array, ORDER_COUNT]  # the log marginal likelihood, in the data's unit
    log_prior_odds: Annotated[Array, ORDER_COUNT]
    probability: Annotated[Array, ORDER_COUNT]
    effective_size: Annotated[Array, ORDER_COUNT]  # the effective sample size reached
    target_ess: Annotated[Array, ORDER_COUNT]  # the effective sample size sought
    mean_outcome: Annotated[Array, ORDER_COUNT]
    outcome_variance: Annotated[Array, ORDER_COUNT]
    median_outcome: Annotated[Array, ORDER_COUNT]
    k1_mean: Annotated[Array, ORDER_COUNT]
    vb_mean: Annotated[Array, ORDER_COUNT]
    mass_at_bound: Annotated[Array, ORDER_COUNT]  # of the slowest rate or the amplitudes
    averaged_quantiles: Annotated[Array, QUANTILE_COUNT]  # of the model-averaged outcome
    # Only the smc-prior sampler sets this.
    log_evidence_path: Annotated[Array, ORDER_COUNT]  # the path sampling estimate
    # Only the mcmc sampler sets these.
    acceptance: Annotated[Array, ORDER_COUNT]
    variance_ratio: Annotated[Array, ORDER_COUNT]  # of the chains' last tenth to the whole chains
    rhat: Annotated[Array, ORDER_COUNT]


class OutcomeHistograms:
    """A weighted histogram of the log outcome for each order."""

    centre: Annotated[Array, ORDER_COUNT]  # z = (log outcome - centre) / spread
    spread: Annotated[Array, ORDER_COUNT]
    cdf: Annotated[Array, ORDER_COUNT, _EDGE_COUNT]  # at the bin edges
    buffer: Annotated[Array, LANES]


@kernel
def summarise_order(
    model: CompiledModel,
    tac: CompiledTac,
    order: int,
    particle_set: ParticleSet,
    particles: Array,
    histograms: OutcomeHistograms,
    summary: PosteriorSummary,
) -> None:
    """Fill the histogram of `order`, and its moments, median and mass at bound in `summary`.

    `particle_set.resampled_block` must hold a fresh resample of `particles`.
    """
    mean, variance = compute_weighted_moments(particle_set, particles, OUTCOME)
    summary.mean_outcome[order] = mean
    summary.outcome_variance[order] = variance
    summary.k1_mean[order] = compute_weighted_moments(particle_set, particles, K1)[0]
    summary.vb_mean[order] = compute_weighted_moments(particle_set, particles, VB)[0]
    summary.mass_at_bound[order] = _compute_mass_at_bound(
        model.prior, tac, order, particle_set, particles
    )
    _fill_histogram(histograms, order, particle_set, particles)
    summary.median_outcome[order] = (
        math.exp(_compute_log_quantile(histograms, order, 0.5)) if order else 0.0
    )


@kernel
def summarise_model_average(histograms: OutcomeHistograms, summary: PosteriorSummary) -> None:
    """Fill `summary.averaged_quantiles` from every order's histogram and probability."""
    for i in range(QUANTILE_COUNT):
        summary.averaged_quantiles[i] = _compute_mixture_quantile(
            histograms, summary.probability, get_quantile_level(i)
        )


@kernel
def predict_mean_tac(
    model: CompiledModel, order: int, particle_set: ParticleSet, mean_tac: Array
) -> None:
    """Set `mean_tac` to the mean prediction of the resampled block, in the data's unit."""
    expansion = allocate_scratch(EXPANSION_ROWS)
    predicted = allocate_frame_scratch(FRAME_CAPACITY)
    particle = view_rows(particle_set.resampled_block)
    expand_rates(model, order, particle, expansion)
    predict_tac(model, order, particle, expansion, predicted)
    for frame in range(model.frame_count):
        mean_tac[frame] = reduce_sum(predicted[frame]) / (LANES * model.scale[frame])


@kernel
def is_away_from_bounds(prior: Prior, tac: CompiledTac, order: int, particle: Rows) -> Lanes:
    """Return 0 in lanes whose slowest rate, K1 or first amplitude is at a bound, else 1."""
    lower_factor = 1 + _BOUND_TOLERANCE
    upper_factor = 1 - _BOUND_TOLERANCE
    k1 = particle[K1]
    is_interior = particle[LOG_RATE] > tac.log_min_rate + _BOUND_TOLERANCE
    is_interior &= (k1 > lower_factor * prior.min_k1) & (k1 < upper_factor * prior.max_k1)
    is_interior &= particle[PHI] < upper_factor * prior.phi_priors[0, HIGH]
    return where(is_interior, 1.0, 0.0) if count_free_rates(prior, order) else splat(1.0)


@kernel
def get_quantile_level(index: int) -> float:
    """Return the probability level of `averaged_quantiles[index]`: 0.05, 0.5 or 0.95."""
    return 0.05 + 0.45 * index


@kernel
def compute_bin_position(histograms: OutcomeHistograms, order: int, log_outcome: Lanes) -> Lanes:
    """Return the fractional bin index of `log_outcome` in the histogram of `order`."""
    z = (log_outcome - histograms.centre[order]) * (1 / histograms.spread[order])
    return clip((0.5 * BIN_COUNT) * (1.0 + z / sqrt(2.0 + z * z)), 0.0, BIN_COUNT - 1e-3)


@kernel
def invert_bin_position(histograms: OutcomeHistograms, order: int, position: Lanes) -> Lanes:
    """Return the log outcome at the fractional bin index `position` in the histogram of `order`."""
    x = clip(position * (2 / BIN_COUNT) - 1.0, -0.9999, 0.9999)
    return histograms.centre[order] + histograms.spread[order] * x * sqrt(2.0 / (1.0 - x * x))


@kernel
def _compute_mass_at_bound(
    prior: Prior, tac: CompiledTac, order: int, particle_set: ParticleSet, particles: Array
) -> float:
    """Return the posterior probability that a parameter is at a bound of the prior."""
    interior_weight = splat(0.0)
    for block in range(particle_set.block_count):
        particle = view_rows(particles[block])
        interior_weight += particle[WEIGHT] * is_away_from_bounds(prior, tac, order, particle)
    return 1 - reduce_sum(interior_weight) / particle_set.total_weight


@kernel
def _fill_histogram(
    histograms: OutcomeHistograms, order: int, particle_set: ParticleSet, particles: Array
) -> None:
    """Choose the bins of `order` from the resampled block, and compute the CDF at their edges."""
    log_sample = log(view_rows(particle_set.resampled_block)[OUTCOME])
    histograms.centre[order] = reduce_sum(log_sample) / LANES
    deviation = log_sample - histograms.centre[order]
    sample_sd = math.sqrt(reduce_sum(deviation * deviation) / LANES)
    histograms.spread[order] = _SPREAD_PER_SD * sample_sd + 1e-5

    # `cdf` holds each bin's weight at its upper edge, until the last loop accumulates them.
    cdf = histograms.cdf[order]
    for edge in range(_EDGE_COUNT):
        cdf[edge] = 0.0
    for block in range(particle_set.block_count):
        log_outcome = log(view_rows(particles[block])[OUTCOME])
        view_rows(histograms.buffer)[0] = compute_bin_position(histograms, order, log_outcome)
        for lane in range(LANES):
            cdf[int(histograms.buffer[lane]) + 1] += particles[block, WEIGHT, lane]
    for edge in range(1, _EDGE_COUNT):
        cdf[edge] = cdf[edge - 1] + cdf[edge] / particle_set.total_weight


@kernel
def _compute_log_quantile(histograms: OutcomeHistograms, order: int, level: float) -> float:
    """Return the log outcome's quantile at `level` for one order, by binary search of its CDF."""
    cdf = histograms.cdf[order]
    edge = 0
    step = BIN_COUNT // 2
    while step:
        edge += step * (cdf[edge + step] < level)
        step //= 2
    bin_fraction = (level - cdf[edge]) / (cdf[edge + 1] - cdf[edge] + 1e-20)
    return reduce_max(invert_bin_position(histograms, order, splat(edge + bin_fraction)))


@kernel
def _compute_mixture_quantile(
    histograms: OutcomeHistograms, probability: Array, level: float
) -> float:
    """Return the outcome's quantile at `level` for the mixture of orders with `probability`.

    It lies between the orders' own quantiles. Each pass of the search tests LANES points.
    """
    # The outcome of order 0 is zero, which is below every bin of the logarithmic histograms.
    level -= probability[0]
    if level <= 0:
        return 0.0
    lower, upper = math.inf, -math.inf
    for order in range(1, ORDER_COUNT):
        if probability[order] > _MIN_ORDER_PROBABILITY:
            log_quantile = _compute_log_quantile(histograms, order, level / (1 - probability[0]))
            lower = min(lower, log_quantile)
            upper = max(upper, log_quantile)
    width = upper - lower
    for _ in range(_SEARCH_PASS_COUNT if width else 0):
        width /= LANES
        points = lower + width * (get_lane_indices() + 1.0)
        mixture_cdf = splat(0.0)
        for order in range(1, ORDER_COUNT):
            if probability[order] > _MIN_ORDER_PROBABILITY:
                mixture_cdf += probability[order] * _interpolate_cdf(histograms, order, points)
        lower += width * reduce_sum(where(mixture_cdf < level, 1.0, 0.0))
    return math.exp(lower + width / 2)


@kernel
def _interpolate_cdf(histograms: OutcomeHistograms, order: int, log_outcome: Lanes) -> Lanes:
    """Return the CDF of `order` at `log_outcome`, interpolated linearly within each bin."""
    buffer = histograms.buffer
    cdf = histograms.cdf[order]
    view_rows(buffer)[0] = compute_bin_position(histograms, order, log_outcome)
    for lane in range(LANES):
        edge = int(buffer[lane])
        bin_mass = cdf[edge + 1] - cdf[edge]
        buffer[lane] = cdf[edge] + (buffer[lane] - edge) * bin_mass
    return view_rows(buffer)[0]
