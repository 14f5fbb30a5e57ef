"""Tempering, resampling and moments of weighted particles.

`particles` is an array of shape (capacity, PARTICLE_ROWS, LANES), and a `ParticleSet` describes the
blocks that are in use. The effective sample size (ESS) is Kish's, sum(w)^2 / sum(w^2).
"""

import math
from typing import Annotated

import numpy as np

from petfit.jit.compiler import kernel
from petfit.jit.lanes import LANES, Rows, maximum, reduce_max, reduce_sum, splat, view_rows
from petfit.jit.maths import LOG_ZERO, exp
from petfit.numerics.arrays import Array
from petfit.sampling.particles.layout import LOG_WEIGHT, PARTICLE_ROWS, WEIGHT

# The ratio of successive powers in `temper_to_ess`. A ratio closer to 1 finds a higher power, but
# needs more passes over the weights.
_POWER_RATIO = 0.7
# This ends the search if no power reaches the ESS.
_MIN_POWER = 1e-15


class ParticleSet:
    """The size and the weight statistics of an array of particles."""

    block_count: int  # blocks in use
    draw_count: float  # particles, plus the proposed draws that fell outside the prior's support
    # These three describe the WEIGHT row, as `temper_weights` last set it.
    total_weight: float
    log_mean_weight: float  # at a power of 1, this estimates the log evidence
    effective_size: float
    resampled_block: Annotated[Array, 1, PARTICLE_ROWS, LANES]  # LANES equally weighted particles


@kernel
def temper_weights(particle_set: ParticleSet, particles: Array, power: float) -> None:
    """Set each WEIGHT to the importance weight raised to `power`, and update `particle_set`."""
    lane_maxima = splat(LOG_ZERO)
    for block in range(particle_set.block_count):
        lane_maxima = maximum(view_rows(particles[block])[LOG_WEIGHT], lane_maxima)
    max_log_weight = reduce_max(lane_maxima)

    weight_sums = splat(0.0)
    squared_weight_sums = splat(0.0)
    for block in range(particle_set.block_count):
        particle = view_rows(particles[block])
        weight = exp(power * (particle[LOG_WEIGHT] - max_log_weight))
        particle[WEIGHT] = weight
        weight_sums += weight
        squared_weight_sums += weight * weight

    total_weight = reduce_sum(weight_sums)
    mean_weight = total_weight / particle_set.draw_count
    particle_set.total_weight = total_weight
    particle_set.log_mean_weight = power * max_log_weight + math.log(mean_weight)
    particle_set.effective_size = total_weight * total_weight / reduce_sum(squared_weight_sums)


@kernel
def temper_to_ess(
    particle_set: ParticleSet, particles: Array, max_power: float, min_ess: float
) -> float:
    """Temper the weights until their ESS is at least `min_ess`, and return the power used.

    The powers that are tried decrease geometrically from `max_power`.
    """
    power = max_power
    temper_weights(particle_set, particles, power)
    while particle_set.effective_size < min_ess and power > _MIN_POWER:
        power *= _POWER_RATIO
        temper_weights(particle_set, particles, power)
    return power


@kernel
def resample_particles(
    particle_set: ParticleSet, particles: Array, offset: float, destination: Array
) -> None:
    """Fill the blocks of `destination` by systematic resampling. `offset` is uniform on [0, 1)."""
    draw_count = len(destination) * LANES
    spacing = particle_set.total_weight / draw_count
    block = 0
    preceding_weight = 0.0
    block_weight = reduce_sum(view_rows(particles[0])[WEIGHT])
    for draw in range(draw_count):
        # Find the block, and then the lane, in which the cumulative weight passes this level.
        level = (draw + offset) * spacing
        while preceding_weight + block_weight <= level and block < particle_set.block_count - 1:
            block += 1
            preceding_weight += block_weight
            block_weight = reduce_sum(view_rows(particles[block])[WEIGHT])
        source = particles[block]
        source_lane = 0
        remaining_weight = np.float32(level - preceding_weight)
        for lane in range(LANES - 1):
            remaining_weight -= source[WEIGHT, lane]
            source_lane += remaining_weight >= 0
        for row in range(PARTICLE_ROWS):
            destination[draw // LANES, row, draw % LANES] = source[row, source_lane]


@kernel
def copy_block(source: Rows, destination: Rows) -> None:
    """Copy every row of one block of particles."""
    for row in range(PARTICLE_ROWS):
        destination[row] = source[row]


@kernel
def compute_weighted_moments(
    particle_set: ParticleSet, particles: Array, row: int
) -> tuple[float, float]:
    """Return the weighted mean and variance of the quantity in `row`."""
    sums = splat(0.0)
    for block in range(particle_set.block_count):
        particle = view_rows(particles[block])
        sums += particle[WEIGHT] * particle[row]
    mean = reduce_sum(sums) / particle_set.total_weight

    sums_of_squares = splat(0.0)
    for block in range(particle_set.block_count):
        particle = view_rows(particles[block])
        deviation = particle[row] - mean
        sums_of_squares += particle[WEIGHT] * deviation * deviation
    return mean, reduce_sum(sums_of_squares) / particle_set.total_weight
