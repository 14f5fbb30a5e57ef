"""The EM kernel that estimates mixture weights over fixed support points (Laird's NPMLE, 1978).

With L_ij the likelihood of voxel i at support point j, each iteration is

    w_j <- w_j mean_i (L_ij / sum_k w_k L_ik)

Each SIMD lane holds one support point. The points are sorted by the norm of their TAC, so those
with a non-negligible likelihood for a voxel lie in one contiguous band of blocks.
"""

import functools
from collections.abc import Callable

import numpy as np

from petfit.jit.compiler import compile_cached, kernel
from petfit.jit.lanes import maximum, reduce_any, reduce_max, reduce_sum, splat, view_rows
from petfit.jit.maths import LOG_ZERO, exp, log
from petfit.numerics.arrays import Array

# A support point represents TACs of its shape whose log scale varies with this SD. A smaller value
# needs more points to cover a scan, and a larger one blurs the prior.
LOG_SCALE_SD = 0.06
_NEGLIGIBLE_LIKELIHOOD = 1e-5  # relative to a voxel's highest
_MIN_WEIGHT = 1e-12  # keeps float32 weights clear of zero and of subnormal numbers


@kernel
def estimate_support_weights(
    exponent: float,
    iteration_count: int,
    squared_norms: Array,
    noise_variances: Array,
    support_norms: Array,
    penalties: Array,
    likelihood: Array,
    bands: Array,
    weights: Array,
    em_factors: Array,
) -> None:
    """Fill `likelihood`, and update the support points' `weights` in place by EM.

    Arrays over support points have shape (block_count, LANES). TACs are whitened.

    Args:
        exponent: The likelihood is the residual sum of squares to the power of minus this.
        iteration_count: The number of EM iterations.
        squared_norms: The squared norm of each voxel's TAC.
        noise_variances: Each voxel's noise variance.
        support_norms: The norm of each support point's TAC.
        penalties: Subtracted from each support point's log likelihood.
        likelihood: Shape (voxel_count, block_count, LANES). On entry, each voxel's projection on
            each support point's direction. On return, the likelihood, relative to its maximum.
        bands: A workspace of integers, of shape (voxel_count, 2).
        weights: The initial weights on entry, and the estimate on return.
        em_factors: A workspace with the shape of `weights`.
    """
    for voxel in range(len(likelihood)):
        _convert_to_likelihood(
            exponent,
            squared_norms[voxel],
            noise_variances[voxel],
            support_norms,
            penalties,
            likelihood[voxel],
        )
        _find_band(likelihood[voxel], bands[voxel])
    for iteration in range(iteration_count):
        _compute_em_factors(likelihood, bands, weights, em_factors)
        weight_sum = splat(0.0)
        for block in range(len(weights)):
            factor = view_rows(em_factors)[block]
            # Every second update is over-relaxed by squaring it, since EM converges slowly.
            view_rows(weights)[block] *= factor * factor if iteration % 2 else factor
            weight_sum += view_rows(weights)[block]
        for block in range(len(weights)):
            view_rows(weights)[block] = (
                view_rows(weights)[block] * (1 / reduce_sum(weight_sum)) + _MIN_WEIGHT
            )


@kernel
def _convert_to_likelihood(
    exponent: float,
    squared_norm: float,
    noise_variance: float,
    support_norms: Array,
    penalties: Array,
    projections: Array,
) -> None:
    """Overwrite one voxel's `projections` with its likelihoods, scaled to a maximum of 1."""
    values = view_rows(projections)
    lane_maxima = splat(LOG_ZERO)
    for block in range(len(projections)):
        projection = values[block]
        support_norm = view_rows(support_norms)[block]
        # The uncertain scale inflates the variance along the support point's TAC.
        inflation = 1.0 + (LOG_SCALE_SD**2 / noise_variance) * support_norm * support_norm
        orthogonal_squares = maximum(squared_norm - projection * projection, 0.0)
        parallel_squares = (projection - support_norm) * (projection - support_norm) / inflation
        sum_of_squares = orthogonal_squares + parallel_squares + noise_variance
        values[block] = (
            0.0
            - exponent * log(sum_of_squares)
            - 0.5 * log(inflation)
            - view_rows(penalties)[block]
        )
        lane_maxima = maximum(values[block], lane_maxima)
    max_log_likelihood = reduce_max(lane_maxima)
    for block in range(len(projections)):
        values[block] = exp(values[block] - max_log_likelihood)


@kernel
def _find_band(likelihood: Array, band: Array) -> None:
    """Set `band` to the start and stop of the blocks where one voxel's likelihood matters."""
    band[0] = len(likelihood)
    band[1] = 0
    for block in range(len(likelihood)):
        if reduce_any(view_rows(likelihood)[block] > _NEGLIGIBLE_LIKELIHOOD):
            band[0] = min(band[0], block)
            band[1] = block + 1


@kernel
def _compute_em_factors(likelihood: Array, bands: Array, weights: Array, em_factors: Array) -> None:
    """Set `em_factors` to the factor by which one EM iteration multiplies each weight."""
    for block in range(len(em_factors)):
        view_rows(em_factors)[block] = 0.0
    for voxel in range(len(likelihood)):
        voxel_likelihood = view_rows(likelihood[voxel])
        marginal = splat(0.0)
        for block in range(bands[voxel, 0], bands[voxel, 1]):
            marginal += voxel_likelihood[block] * view_rows(weights)[block]
        scale = splat(1 / (len(likelihood) * reduce_sum(marginal)))
        for block in range(bands[voxel, 0], bands[voxel, 1]):
            view_rows(em_factors)[block] += scale * voxel_likelihood[block]


@functools.cache
def load_npmle_kernel() -> Callable[..., None]:
    """Return `estimate_support_weights` as machine code, from the compile cache if it is there."""
    by_voxel = np.zeros(1, np.float32)
    by_point = np.zeros((1, 1), np.float32)
    likelihood = np.zeros((1, 1, 1), np.float32)
    bands = np.zeros((1, 2), int)
    example = 1.0, 1, by_voxel, by_voxel, by_point, by_point, likelihood, bands, by_point, by_point
    return compile_cached(estimate_support_weights, "the learning of priors", *example)
