"""The logistic distribution truncated to an interval, without cancellation in either tail.

`centre` and `scale` are its parameters before truncation, and `low` and `high` bound the interval.
"""

from petfit.jit.compiler import inlined, kernel
from petfit.jit.lanes import Lanes, maximum, reduce_any, splat
from petfit.jit.maths import clip, exp, log, sigmoid

# The smallest uniform has log odds of -17, so a bound beyond these log odds changes no draw
# noticeably. Its odds are then taken as the second value.
_NEGLIGIBLE_LOG_ODDS = -22.0
_MIN_ODDS = 1e-17
# This many scales outside the interval, the shape is exponential, and moving the centre further
# only loses digits.
_MAX_CENTRE_DISTANCE = 6.0
# A uniform must not round to 0 or 1 in float32, where its logit is infinite.
MIN_UNIFORM = 1e-12
MAX_UNIFORM = 1 - 1e-7


@inlined
def _compute_truncation_odds(
    centre: Lanes, scale: Lanes, low: Lanes, high: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Return the clipped centre, and the untruncated odds of lying below `low` and above `high`."""
    centre = clip(centre, low - _MAX_CENTRE_DISTANCE * scale, high + _MAX_CENTRE_DISTANCE * scale)
    inverse_scale = 1.0 / scale
    return (
        centre,
        _compute_tail_odds((low - centre) * inverse_scale),
        _compute_tail_odds((centre - high) * inverse_scale),
    )


@inlined
def _compute_tail_odds(log_odds: Lanes) -> Lanes:
    """Return exp(`log_odds`), skipping the exponential if it is negligible in every lane."""
    return exp(log_odds) if reduce_any(log_odds > _NEGLIGIBLE_LOG_ODDS) else splat(_MIN_ODDS)


@kernel
def compute_logistic_quantile(
    u: Lanes, centre: Lanes, scale: Lanes, low: Lanes, high: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the `u`-quantile of the logistic truncated to [low, high], and the density there."""
    centre, odds_below, odds_above = _compute_truncation_odds(centre, scale, low, high)
    normaliser = 1.0 - odds_below * odds_above
    left = odds_below * (1.0 + odds_above) + u * normaliser
    right = odds_above * (1.0 + odds_below) + (1.0 - u) * normaliser
    value = clip(centre + scale * log(left / right), low, high)
    return value, left * right / ((left + right) * normaliser * scale)


@kernel
def compute_logistic_cdf(
    value: Lanes, centre: Lanes, scale: Lanes, low: Lanes, high: Lanes
) -> Lanes:
    """Return the probability below `value` of the logistic truncated to [low, high]."""
    centre, odds_below, odds_above = _compute_truncation_odds(centre, scale, low, high)
    mass_from_low = sigmoid((value - centre) / scale) * (1.0 - exp((low - value) / scale))
    return clip(
        mass_from_low * (1.0 + odds_above) / (1.0 - odds_below * odds_above),
        MIN_UNIFORM,
        MAX_UNIFORM,
    )


@kernel
def compute_logistic_log_density(
    value: Lanes, centre: Lanes, scale: Lanes, low: Lanes, high: Lanes
) -> Lanes:
    """Return the log density at `value` of the logistic truncated to [low, high]."""
    centre, odds_below, odds_above = _compute_truncation_odds(centre, scale, low, high)
    mass = maximum(1.0 - odds_below * odds_above, 1e-7) / ((1.0 + odds_below) * (1.0 + odds_above))
    distance = maximum(value - centre, centre - value) / scale
    denominator = 1.0 + exp(0.0 - distance)
    return 0.0 - distance - log(denominator * denominator * scale * mass)
