"""The local prior: a voxel-specific factor of the prior, learned from the voxel's neighbours.

A voxel's TAC determines its observed volume well (see `separation.py`). What noise obscures is its
retention, log(outcome / observed volume). The local prior keeps the scan's distribution of kinetics
conditional on the retention, and reweights only the retention's marginal distribution. The factor
is linear in the retention between evenly spaced knots, and constant beyond them.
"""

import math
from typing import Annotated

from petfit.jit.compiler import kernel
from petfit.jit.lanes import Lanes, Rows, maximum, splat
from petfit.jit.maths import clip, log
from petfit.models.parameters import ORDER_COUNT, OUTCOME
from petfit.models.priors.separation import compute_observed_volume
from petfit.numerics.arrays import Array

KNOT_COUNT = 16  # the spacing is then about one voxel's standard error of retention


class RetentionKnots:
    """The struct of the retention values at which every voxel's factor is tabulated."""

    is_enabled: bool  # false if there is no local prior
    start: float  # the first knot's retention
    spacing: float
    mass: Annotated[Array, ORDER_COUNT, KNOT_COUNT]  # each knot's prior probability in each order


class LocalPrior:
    """The struct of one voxel's local prior."""

    factors: Annotated[Array, KNOT_COUNT]
    log_mass: Annotated[Array, ORDER_COUNT]  # the log of the factor's prior mean in each order


@kernel
def load_local_prior(knots: RetentionKnots, factors: Array, local_prior: LocalPrior) -> None:
    """Fill `local_prior` with a voxel's `factors`, one for each knot, and their normalisers."""
    for knot in range(len(factors)):
        local_prior.factors[knot] = factors[knot]
    for order in range(1, ORDER_COUNT):
        mass = 1e-30
        for knot in range(len(factors)):
            mass += factors[knot] * knots.mass[order, knot]
        local_prior.log_mass[order] = math.log(mass) if knots.is_enabled else 0.0


@kernel
def compute_retention(order: int, particle: Rows) -> Lanes:
    """Return the particles' log(outcome / observed volume). The OUTCOME row must be filled."""
    observed_volume = splat(1e-12)
    for i in range(order):
        observed_volume += compute_observed_volume(particle, i)
    return log(maximum(particle[OUTCOME], 1e-12) / observed_volume)


@kernel
def compute_knot_position(knots: RetentionKnots, order: int, particle: Rows) -> Lanes:
    """Return the particles' retention as a fractional knot index, clipped to the knots' range."""
    position = (compute_retention(order, particle) - knots.start) * (1 / knots.spacing)
    return clip(position, 0, KNOT_COUNT - 1)


@kernel
def compute_local_factor(
    knots: RetentionKnots, factors: Array, order: int, particle: Rows
) -> Lanes:
    """Interpolate `factors`, shape (KNOT_COUNT,), linearly at the particles' retention."""
    position = compute_knot_position(knots, order, particle)
    factor = splat(0.0)
    for knot in range(KNOT_COUNT):
        distance = maximum(position - knot, knot - position)
        factor += factors[knot] * maximum(1.0 - distance, 0.0)
    return factor
