"""Random numbers for one TAC, seeded from its values so that chunking cannot affect results.

Pseudo-random numbers come from SplitMix64 (Steele, Lea and Flood, 2014). Proposals use a randomised
quasi-Monte Carlo Kronecker sequence, frac(shift + i sqrt(p)), with one prime p per dimension. It
covers the unit cube more evenly, and the random shift makes every point marginally uniform.
"""

from typing import Annotated

import numpy as np

from petfit.jit.compiler import kernel
from petfit.jit.lanes import LANES, Lanes, floor, view_rows
from petfit.numerics.arrays import Array

# Variates are multiples of this, so that float32 adds them exactly.
_RESOLUTION = 2.0**-23
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)
QUASI_RANDOM_DIMENSIONS = len(_PRIMES)
_POINT_INCREMENTS = np.round(np.sqrt(_PRIMES) % 1 / _RESOLUTION) * _RESOLUTION
_INITIAL_POINTS = (np.outer(_POINT_INCREMENTS, np.arange(LANES)) % 1).astype(np.float32)
_BLOCK_INCREMENTS = (_POINT_INCREMENTS * LANES % 1).astype(np.float32)


class RandomState:
    """The state of the pseudo-random generator and of the quasi-random sequence."""

    state: int  # of SplitMix64
    points: Annotated[Array, QUASI_RANDOM_DIMENSIONS, LANES]  # the latest quasi-random points
    buffer: Annotated[Array, LANES]


@kernel
def _draw_bits(random_state: RandomState) -> np.uint64:
    """Advance SplitMix64, and return its next 64 bits."""
    bits = np.uint64(random_state.state) + np.uint64(0x9E3779B97F4A7C15)
    random_state.state = np.int64(bits)  # type: ignore[assignment]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def seed_random_state(random_state: RandomState, seed: int, tac: Array) -> None:
    """Seed the generator with a hash of `seed` and the bits of `tac`, which may be empty."""
    random_state.state = seed
    for frame in range(len(tac)):
        word = np.uint64(np.float32(tac[frame]).view(np.uint32))
        random_state.state = np.int64(_draw_bits(random_state) ^ word)  # type: ignore[assignment]


@kernel
def draw_uniform(random_state: RandomState) -> float:
    """Return a uniform variate in [0, 1), made from the generator's top 23 bits."""
    return float(np.int64(_draw_bits(random_state) >> np.uint64(41))) * _RESOLUTION


@kernel
def draw_uniform_lanes(random_state: RandomState) -> Lanes:
    """Return an independent uniform variate in (0, 1) for each lane."""
    for lane in range(LANES):
        random_state.buffer[lane] = draw_uniform(random_state)
    return view_rows(random_state.buffer)[0] + 0.5 * _RESOLUTION


@kernel
def shift_quasi_random_points(random_state: RandomState) -> None:
    """Restart the quasi-random sequence with a new shift, independent of all earlier ones."""
    points = view_rows(random_state.points)
    for dimension in range(QUASI_RANDOM_DIMENSIONS):
        point = view_rows(_INITIAL_POINTS)[dimension] + draw_uniform(random_state)
        points[dimension] = point - floor(point)


@kernel
def draw_quasi_random_lanes(random_state: RandomState, dimension: int) -> Lanes:
    """Return the next LANES values of the quasi-random sequence in `dimension`, in (0, 1)."""
    points = view_rows(random_state.points)
    point = points[dimension] + _BLOCK_INCREMENTS[dimension]
    points[dimension] = point - floor(point)
    return points[dimension] + 0.5 * _RESOLUTION
