"""One-tissue responses at any rate, as a short Chebyshev series.

    response_j(rate) = sum_k coefficients[k, j] T_k(x) / (rate + offset)

Here j is the frame, and x maps log(rate + offset) onto [-1, 1]. The division removes the 1 / rate
decline of fast responses, and the offset lets one series reach a rate of zero. A model TAC is then
a small matrix product.
"""

import math
from typing import Annotated

import numpy as np
from numpy.polynomial import chebyshev

from petfit.data.frames import FRAME_CAPACITY, Frames
from petfit.data.series import Series
from petfit.jit.compiler import kernel, unrolled
from petfit.jit.lanes import Lanes, Rows, allocate_scratch
from petfit.jit.maths import log
from petfit.jit.structs import allocate
from petfit.jit.vector import ACCUMULATOR_COUNT
from petfit.models.parameters import MAX_ORDER
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array

# The capacity of the kernels' arrays. A scan uses only as many terms as its tolerance requires.
MAX_TERMS = 40
_MIN_TERMS = 3
# The offset times the scan's duration. Responses change little at rates far below 1 / duration, so
# the series needs no terms to resolve those.
_OFFSET_TIMES_DURATION = 4
_NODES = chebyshev.chebpts1(MAX_TERMS)
_VANDERMONDE = chebyshev.chebvander(_NODES, MAX_TERMS - 1)
_INVERSE_VANDERMONDE = np.linalg.inv(_VANDERMONDE)


class ResponseBasis:
    """The struct of the series. x = (log(rate + offset) - log_centre) / log_half_range."""

    term_count: int
    offset: float  # per minute
    log_centre: float
    log_half_range: float
    coefficients: Annotated[Array, MAX_TERMS, FRAME_CAPACITY]


def fit_basis(
    tracer: Series, frames: Frames, delay: float, max_rate: float, tolerance: float
) -> ResponseBasis:
    """Fit the shortest series whose error is at most `tolerance` times each response's peak.

    The responses are to the input `tracer`, delayed by `delay` seconds, at rates from zero to
    `max_rate` per minute.
    """
    offset = _OFFSET_TIMES_DURATION / (frames.end[-1] / 60)
    log_low = math.log(offset)
    log_high = math.log(max_rate + offset)
    log_centre = (log_low + log_high) / 2
    log_half_range = (log_high - log_low) / 2
    shifted_rates = np.exp(log_centre + _NODES * log_half_range)
    responses = Convolution(tracer, shifted_rates - offset).compute_frame_values(frames, delay)
    node_values = (responses * shifted_rates).T
    coefficients = _INVERSE_VANDERMONDE @ node_values

    terms = _VANDERMONDE.T[:, :, None] * coefficients[:, None, :]  # by term, node and frame
    truncation_errors = np.abs(np.cumsum(terms, axis=0) - node_values).max(axis=2)
    relative_errors = truncation_errors / np.abs(node_values).max(axis=1)
    term_count = np.count_nonzero(relative_errors.max(axis=1) > tolerance) + 1

    basis = allocate(ResponseBasis)
    basis.term_count = int(np.clip(term_count, _MIN_TERMS, MAX_TERMS))
    basis.offset = offset
    basis.log_centre = log_centre
    basis.log_half_range = log_half_range
    basis.coefficients[:, : len(frames)] = coefficients
    return basis


def evaluate_responses(basis: ResponseBasis, frame_count: int, rates: Array) -> Array:
    """Return the unit-amplitude response at each of `rates`, per minute, using numpy.

    The result has shape (*rates.shape, frame_count).
    """
    shifted_rates = rates + basis.offset
    x = (np.log(shifted_rates) - basis.log_centre) / basis.log_half_range
    terms = chebyshev.chebvander(x, basis.term_count - 1) / shifted_rates[..., None]
    return terms @ basis.coefficients[: basis.term_count, :frame_count]


@unrolled
def expand_in_series(order: int, basis: ResponseBasis, rates: Rows, terms: Rows) -> None:
    """Write T_k(x) / (rate + offset) to `terms`, in MAX_TERMS rows for each of `order` rates."""
    two_x = allocate_scratch(MAX_ORDER)
    previous = allocate_scratch(MAX_ORDER)
    current = allocate_scratch(MAX_ORDER)
    for i in range(order):
        shifted_rate = rates[i] + basis.offset
        x = (log(shifted_rate) - basis.log_centre) * (1 / basis.log_half_range)
        two_x[i] = x + x
        previous[i] = 1.0 / shifted_rate
        current[i] = previous[i] * x
    # The rates' recurrences are interleaved, since each alone is limited by its latency.
    for k in range(basis.term_count):
        for i in range(order):
            terms[i * MAX_TERMS + k] = previous[i]
            previous[i], current[i] = current[i], two_x[i] * current[i] - previous[i]


@kernel
def sum_series(
    basis: ResponseBasis, frame_count: int, terms: Rows, vb: Lanes, blood_tac: Array, result: Rows
) -> None:
    """Set result[j] = vb * blood_tac[j] + sum_k terms[k] coefficients[k, j] for each frame j.

    `frame_count` is rounded up to a multiple of ACCUMULATOR_COUNT, and `result` needs those rows.
    """
    sums = allocate_scratch(ACCUMULATOR_COUNT)
    for start in range(0, frame_count, ACCUMULATOR_COUNT):
        # An unsigned index spares numba's test for a negative one.
        for i in range(ACCUMULATOR_COUNT):
            sums[i] = vb * blood_tac[np.uint64(start + i)]
        for k in range(basis.term_count):
            for i in range(ACCUMULATOR_COUNT):
                sums[i] += terms[k] * basis.coefficients[k, np.uint64(start + i)]
        for i in range(ACCUMULATOR_COUNT):
            result[start + i] = sums[i]
