"""Draw sorted log rates from a RateMixture, by rejection of those outside the prior's support."""

import numpy as np

from petfit.jit.compiler import inlined, kernel, unrolled
from petfit.jit.lanes import (
    LANES,
    Rows,
    allocate_scratch,
    maximum,
    minimum,
    splat,
    sqrt,
    view_rows,
    where,
)
from petfit.models.parameters import LOG_RATE, MAX_ORDER
from petfit.numerics.arrays import Array
from petfit.sampling.particles.random_state import (
    RandomState,
    draw_quasi_random_lanes,
    draw_uniform_lanes,
    shift_quasi_random_points,
)
from petfit.sampling.proposal.rate_mixture import DEFENSIVE_WEIGHT, RateMixture, is_in_support

RATE_DIMENSIONS = MAX_ORDER + 1  # one more chooses the mixture's component


@inlined
def insert_sorted(rates: Rows, last: int) -> None:
    """Move row `last` of `rates` into the ascending rows before it, separately in each lane."""
    for k in range(last, 0, -1):
        slower = rates[k - 1]
        faster = rates[k]
        rates[k - 1] = minimum(slower, faster)
        rates[k] = maximum(slower, faster)


@unrolled
def _draw_candidates(rate_count: int, mixture: RateMixture, random_state: RandomState) -> None:
    """Fill `mixture.candidates` with one block of quasi-random draws."""
    rates = allocate_scratch(MAX_ORDER)
    t_variates = allocate_scratch(MAX_ORDER)
    for i in range(rate_count):
        u = draw_quasi_random_lanes(random_state, i + 1)
        t_variates[i] = (u + u - 1.0) / sqrt((u + u) * (1.0 - u))
        rates[i] = mixture.min_log_rate + u * (mixture.max_log_rate - mixture.min_log_rate)
        insert_sorted(rates, i)
    component_selector = draw_quasi_random_lanes(random_state, 0) - DEFENSIVE_WEIGHT
    for component in range(mixture.component_count):
        for i in range(rate_count):
            log_rate = splat(mixture.mean[component, i])
            for k in range(i + 1):
                log_rate += mixture.scale_cholesky[component, i, k] * t_variates[k]
            rates[i] = where(component_selector > 0.0, log_rate, rates[i])
        component_selector -= mixture.weights[component]
    for i in range(rate_count):
        view_rows(mixture.candidates)[i] = rates[i]


@kernel
def draw_rates(mixture: RateMixture, random_state: RandomState, particles: Array) -> float:
    """Fill the log rates of every block of `particles` with draws inside the prior's support.

    Returns the number of attempts that these draws took, including the rejected ones.
    """
    attempt_count = 0
    queued_count = 0
    queue = view_rows(mixture.queue)
    for block in range(len(particles)):
        while queued_count < LANES:
            _draw_candidates(mixture.rate_count, mixture, random_state)
            queued_count = _enqueue_supported(mixture, queued_count)
            attempt_count += LANES
        for i in range(mixture.rate_count):
            view_rows(particles[block])[LOG_RATE + i] = queue[2 * i]
            queue[2 * i] = queue[2 * i + 1]
        queued_count -= LANES
    used_count = len(particles) * LANES
    return attempt_count * used_count / (used_count + queued_count)


@kernel
def draw_from_mixture_pair(
    first: RateMixture, second: RateMixture, random_state: RandomState, particle: Rows
) -> None:
    """Fill one block's log rates with independent draws from the average of two mixtures.

    The draws may lie outside the prior's support.
    """
    shift_quasi_random_points(random_state)
    _draw_candidates(first.rate_count, first, random_state)
    _draw_candidates(second.rate_count, second, random_state)
    is_from_first = draw_uniform_lanes(random_state) < 0.5
    for i in range(first.rate_count):
        particle[LOG_RATE + i] = where(
            is_from_first, view_rows(first.candidates)[i], view_rows(second.candidates)[i]
        )


@kernel
def _enqueue_supported(mixture: RateMixture, queued_count: int) -> int:
    """Append the candidates in the prior's support to the queue, and return its new length."""
    view_rows(mixture.lane_buffer)[0] = where(
        is_in_support(mixture, view_rows(mixture.candidates)), 1.0, 0.0
    )
    for lane in range(LANES):
        # A rejected candidate is overwritten by the next, which avoids an unpredictable branch.
        for i in range(MAX_ORDER):
            mixture.queue[i, np.uint64(queued_count)] = mixture.candidates[i, lane]
        queued_count += mixture.lane_buffer[lane] > 0
    return queued_count
