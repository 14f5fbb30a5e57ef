"""Elementary functions on lanes, accurate to a few float32 rounding errors.

`Lanes` has no unary minus or `abs`, so kernels write `0.0 - x` and `maximum(x, 0.0 - x)`.
"""

import math

from petfit.jit.compiler import kernel
from petfit.jit.lanes import (
    Lanes,
    exponent,
    floor,
    mantissa,
    maximum,
    minimum,
    power_of_two,
    splat,
    sqrt,
    where,
)

LOG_2 = math.log(2)
LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
# Represents log(0). It is finite so that differences of log weights are never NaN.
LOG_ZERO = -1e30
_SQRT_2 = math.sqrt(2)


@kernel
def exp(x: Lanes) -> Lanes:
    """Return e^x, with `x` clipped to [-40, 40].

    The clipping keeps the square of the result from being subnormal, which would be slow.
    """
    clipped = clip(x, -40.0, 40.0)
    # e^x = 2^n e^r with |r| <= log(2) / 2, where a Taylor series of degree 6 suffices.
    n = floor(clipped * (1 / LOG_2) + 0.5)
    r = clipped - n * LOG_2
    higher_terms = 1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720)))
    return (1.0 + r * (1.0 + r * (0.5 + r * higher_terms))) * power_of_two(n)


@kernel
def log(x: Lanes) -> Lanes:
    """Return the natural logarithm of positive `x`.

    With x = m 2^n and m near 1, log(m) is the series of 2 artanh(s), where s = (m - 1) / (m + 1).
    """
    raw_mantissa = mantissa(x)
    is_halved = raw_mantissa > _SQRT_2
    m = where(is_halved, 0.5 * raw_mantissa, raw_mantissa)
    s = (m - 1.0) / (m + 1.0)
    s_squared = s * s
    log_m = s * (2.0 + s_squared * (2 / 3 + s_squared * (2 / 5 + s_squared * (2 / 7))))
    return log_m + (exponent(x) + where(is_halved, 1.0, 0.0)) * LOG_2


@kernel
def clip(x: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """Limit `x` to [low, high]. NaN becomes `low`."""
    return minimum(maximum(x, low), high)


@kernel
def sigmoid(x: Lanes) -> Lanes:
    """Return the logistic function 1 / (1 + e^-x)."""
    return 1.0 / (1.0 + exp(0.0 - x))


@kernel
def arcsinh(x: Lanes) -> Lanes:
    """Return the inverse hyperbolic sine of `x`."""
    magnitude = log(maximum(x, 0.0 - x) + sqrt(1.0 + x * x))
    return where(x < 0.0, 0.0 - magnitude, magnitude)


@kernel
def evaluate_polynomial(coefficients: tuple[float, ...], x: Lanes) -> Lanes:
    """Evaluate a polynomial at `x` by Horner's rule. `coefficients` start at the highest power."""
    value = splat(0.0)
    for coefficient in coefficients:
        value = value * x + coefficient
    return value
