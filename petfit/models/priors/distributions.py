"""Bounded distributions of one amplitude or rate: uniform, log-uniform and truncated normal.

Each is encoded as a row of numbers, so that kernels and numpy read the same values. All values are
per minute.
"""

import math

import numpy as np

from petfit.jit.compiler import kernel
from petfit.jit.lanes import Lanes, maximum, splat, where
from petfit.jit.maths import LOG_SQRT_TWO_PI, LOG_ZERO, evaluate_polynomial, exp, log
from petfit.models.priors.custom import Distribution
from petfit.numerics.arrays import Array

# The values of FAMILY.
UNIFORM = 0
LOG_UNIFORM = 1
NORMAL = 2
_FAMILY_CODES = {"uniform": UNIFORM, "log-uniform": LOG_UNIFORM, "normal": NORMAL}

# The indices of an encoded distribution's fields.
FAMILY = 0
LOW = 1
HIGH = 2
MEAN = 3
MEAN_PER_PHI = 4  # a normal's mean is MEAN + MEAN_PER_PHI * phi
SD = 5
STARTS_AT_PREVIOUS = 6  # 1 if the lower bound is the preceding component's rate
DISTRIBUTION_FIELD_COUNT = STARTS_AT_PREVIOUS + 1

# Over a narrower interval the two tail probabilities cancel in float32, and the midpoint rule is
# more accurate than their difference.
_MAX_MIDPOINT_RULE_WIDTH = 0.05


def encode_distribution(
    distribution: Distribution, per_minute_factor: float, previous_low: float
) -> list[float]:
    """Return the DISTRIBUTION_FIELD_COUNT numbers that describe `distribution` to kernels.

    `per_minute_factor` converts its values to per minute. `previous_low` is the lower bound of the
    preceding component's rate, per minute, which becomes LOW if `distribution.low` is "previous".
    """
    return [
        _FAMILY_CODES[distribution.family],
        previous_low if distribution.low == "previous" else distribution.low * per_minute_factor,
        distribution.high * per_minute_factor,
        (distribution.mean or 0.0) * per_minute_factor,
        1 / distribution.phi_over if distribution.phi_over else 0.0,
        (distribution.sd or 0.0) * per_minute_factor,
        distribution.low == "previous",
    ]


def compute_quantiles(
    distribution: Array, phi: Array, previous_rate: Array, levels: Array
) -> Array:
    """Return the quantiles of an encoded `distribution` at the probabilities `levels`.

    The distribution is conditional on the component's `phi` and on the preceding component's
    `previous_rate`. Both have the shape of `levels`, as does the result.
    """
    from scipy.stats import truncnorm  # slow to import, and only one sampler draws from the prior

    low = previous_rate if distribution[STARTS_AT_PREVIOUS] else float(distribution[LOW])
    high = float(distribution[HIGH])
    if distribution[FAMILY] == UNIFORM:
        return low + levels * (high - low)
    if distribution[FAMILY] == LOG_UNIFORM:
        return low * (high / low) ** levels
    mean = distribution[MEAN] + distribution[MEAN_PER_PHI] * phi
    sd = float(distribution[SD])
    return truncnorm.ppf(levels, (low - mean) / sd, (high - mean) / sd, mean, sd)


@kernel
def compute_log_density(
    distribution: Array, value: Lanes, phi: Lanes, previous_rate: Lanes
) -> Lanes:
    """Return the log density of an encoded `distribution` at `value`, or LOG_ZERO out of bounds.

    It is conditional on the component's `phi` and on the preceding component's `previous_rate`.
    """
    low = previous_rate if distribution[STARTS_AT_PREVIOUS] else splat(distribution[LOW])
    high = distribution[HIGH]
    if distribution[FAMILY] == UNIFORM:
        log_density = 0.0 - log(high - low)
    elif distribution[FAMILY] == LOG_UNIFORM:
        log_density = 0.0 - log(value * log(high / low))
    else:
        mean = distribution[MEAN] + distribution[MEAN_PER_PHI] * phi
        inverse_sd = 1 / distribution[SD]
        z = (value - mean) * inverse_sd
        log_mass = compute_normal_log_mass((low - mean) * inverse_sd, (high - low) * inverse_sd)
        log_density = (math.log(inverse_sd) - LOG_SQRT_TWO_PI) - 0.5 * z * z - log_mass
    return where((value >= low) & (value <= high) & (low < high), log_density, LOG_ZERO)


def _fit_normal_tail() -> tuple[float, ...]:
    """Fit a polynomial in t = 1 / (1 + x / 3) to P(Z > x) exp(x^2 / 2) / t, for standard normal Z.

    That function is smooth in t, which maps x >= 0 to (0, 1].
    """
    t = np.linspace(0.08, 1, 400)
    scaled_tails = [0.5 * math.erfc(x / math.sqrt(2)) * math.exp(x**2 / 2) for x in 3 / t - 3]
    return tuple(np.polyfit(t, scaled_tails / t, 8).tolist())


_NORMAL_TAIL_COEFFICIENTS = _fit_normal_tail()


@kernel
def _compute_normal_log_survival(x: Lanes) -> Lanes:
    """Return log P(Z > x) for standard normal Z."""
    t = 3.0 / (3.0 + maximum(x, 0.0 - x))
    log_tail = log(t * evaluate_polynomial(_NORMAL_TAIL_COEFFICIENTS, t)) - 0.5 * x * x
    return where(x > 0.0, log_tail, log(1.0 - exp(log_tail)))


@kernel
def compute_normal_log_mass(start: Lanes, width: Lanes) -> Lanes:
    """Return log P(start < Z < start + width) for standard normal Z.

    The result stays accurate far into a tail, and as `width` tends to zero.
    """
    midpoint = start + 0.5 * width
    distance = maximum(midpoint, 0.0 - midpoint)
    log_near_tail = _compute_normal_log_survival(distance - 0.5 * width)
    log_far_tail = _compute_normal_log_survival(distance + 0.5 * width)
    from_tails = log_near_tail + log(1.0 - exp(log_far_tail - log_near_tail))
    from_midpoint = log(width) - 0.5 * midpoint * midpoint - LOG_SQRT_TWO_PI
    return where(width * (1.0 + distance) < _MAX_MIDPOINT_RULE_WIDTH, from_midpoint, from_tails)
