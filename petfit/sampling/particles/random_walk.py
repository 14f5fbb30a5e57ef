"""Differential evolution Metropolis steps (ter Braak and Vrugt, 2008).

A step is a random multiple of the difference between two points of an archive. The archive is drawn
from the target, so steps have the target's scale and follow each of its ridges. The proposal is
symmetric as long as the archive stays fixed.
"""

import math
from typing import Annotated

from petfit.jit.compiler import kernel
from petfit.jit.lanes import LANES, Lanes, Rows, reduce_sum, view_rows, where
from petfit.jit.maths import log
from petfit.models.parameters import MAX_ORDER
from petfit.numerics.arrays import Array
from petfit.sampling.particles.layout import LOG_PROPOSAL, LOG_WEIGHT, PARTICLE_ROWS
from petfit.sampling.particles.random_state import RandomState, draw_uniform, draw_uniform_lanes

MAX_WALK_DIMENSIONS = 2 * MAX_ORDER + 3  # rates and amplitudes, then vB, nu and sigma
# The archive's capacity in blocks. More blocks give more varied steps, but raise the minimum size
# of a particle set.
WALK_BLOCK_COUNT = 16
_ARCHIVE_CAPACITY = WALK_BLOCK_COUNT * LANES
# Close to 0.234, the optimal rate for a random walk on a high-dimensional normal target.
_TARGET_ACCEPTANCE_RATE = 0.25
# The standard 2.38 / sqrt(2), since a difference of two points has twice the target's variance.
_INITIAL_STEP_SCALE = 1.7


class RandomWalk:
    """The archive, step scale and acceptance counts of a random walk."""

    dimension_count: int
    block_count: int  # of the archive that are in use
    scale: float
    accepted_count: float  # since the scale was last tuned
    proposed_count: float
    archive: Annotated[Array, MAX_WALK_DIMENSIONS, _ARCHIVE_CAPACITY]


@kernel
def reset_walk(walk: RandomWalk, dimension_count: int, block_count: int) -> None:
    """Set the shape of the archive, and reset the step scale and the acceptance counts."""
    walk.dimension_count = dimension_count
    walk.block_count = block_count
    walk.scale = _INITIAL_STEP_SCALE / math.sqrt(dimension_count)
    walk.accepted_count = 0.0
    walk.proposed_count = 0.0


@kernel
def store_archive_points(walk: RandomWalk, block: int, position: Rows) -> None:
    """Copy `position`, which has one row per dimension, to one block of the archive."""
    for dimension in range(walk.dimension_count):
        view_rows(walk.archive[dimension])[block] = position[dimension]


@kernel
def propose_step(walk: RandomWalk, random_state: RandomState, position: Rows) -> None:
    """Add a random step to `position`, which has one row per dimension."""
    # The lanes use two windows of LANES consecutive archive points.
    window_count = (walk.block_count - 1) * LANES + 1
    first_start = int(draw_uniform(random_state) * window_count)
    second_start = int(draw_uniform(random_state) * window_count)
    # Step lengths vary widely, because the width of a ridge does too.
    uniform = draw_uniform_lanes(random_state)
    step_length = walk.scale * (0.1 + 2.0 * uniform * uniform * uniform)
    for dimension in range(walk.dimension_count):
        points = walk.archive[dimension]
        difference = view_rows(points[first_start:])[0] - view_rows(points[second_start:])[0]
        position[dimension] += step_length * difference


@kernel
def compute_log_target_ratio(power: float, proposed: Rows, current: Rows) -> Lanes:
    """Return log(target(proposed) / target(current)), for the target proposal * weight^power."""
    log_weight_ratio = power * (proposed[LOG_WEIGHT] - current[LOG_WEIGHT])
    return proposed[LOG_PROPOSAL] - current[LOG_PROPOSAL] + log_weight_ratio


@kernel
def accept_or_reject(
    random_state: RandomState, log_ratio: Lanes, proposed: Rows, current: Rows, result: Rows
) -> float:
    """Apply the Metropolis-Hastings rule to each lane, and return the number of acceptances.

    `log_ratio` is the log acceptance ratio. `result` may alias `proposed` or `current`.
    """
    is_accepted = log(draw_uniform_lanes(random_state)) < log_ratio
    for row in range(PARTICLE_ROWS):
        result[row] = where(is_accepted, proposed[row], current[row])
    return reduce_sum(where(is_accepted, 1.0, 0.0))


@kernel
def tune_step_scale(walk: RandomWalk, gain: float) -> None:
    """Adjust the step scale towards the target acceptance rate, and reset the counts.

    The log scale changes by `gain` times the error in the acceptance rate.
    """
    acceptance_rate = walk.accepted_count / walk.proposed_count
    walk.scale *= math.exp(gain * (acceptance_rate - _TARGET_ACCEPTANCE_RATE))
    walk.accepted_count = 0.0
    walk.proposed_count = 0.0
