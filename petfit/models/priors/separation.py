"""A factor of the prior that vanishes where a model reduces to one with fewer tissues.

A tissue with almost no contribution, or with almost its neighbour's rate, costs almost no evidence.
Without this factor, a precise TAC would be assigned tissues that it does not show. With it, the
order is the number of distinguishable tissues (a non-local prior: Johnson and Rossell, 2010).
"""

from petfit.jit.compiler import kernel, unrolled
from petfit.jit.lanes import Lanes, Rows, splat
from petfit.models.parameters import LOG_RATE, PHI, RATE

# The factor is one half at this gap between log rates. Two rates a factor of three apart differ
# from one rate by about 2% of the TAC, which is the limit of what a well-averaged region can show.
_HALF_FACTOR_LOG_RATE_GAP = 1.1
# It is also one half at this mean of a tissue's fractions of K1 and of the observed volume.
_HALF_FACTOR_CONTRIBUTION = 0.08
# Per minute. A scan observes tracer for about half an hour on average, however long it is retained.
OBSERVATION_RATE = 0.035


@kernel
def compute_observed_volume(particle: Rows, component: int) -> Lanes:
    """Return the part of a component's volume of distribution that a scan observes, in mL/cm3.

    It is phi / (rate + OBSERVATION_RATE), and measures the component's contribution to the TAC.
    """
    return particle[PHI + component] / (particle[RATE + component] + OBSERVATION_RATE)


@unrolled
def compute_separation_factor(tissue_count: int, particle: Rows) -> Lanes:
    """Return a factor in (0, 1] that is small if a tissue is negligible or two rates are close."""
    factor = splat(1.0)
    k1 = splat(1e-12)
    total_volume = splat(1e-12)
    if tissue_count < 2:
        return factor
    for i in range(tissue_count):
        k1 += particle[PHI + i]
        total_volume += compute_observed_volume(particle, i)
    for i in range(tissue_count):
        k1_fraction = particle[PHI + i] / k1
        volume_fraction = compute_observed_volume(particle, i) / total_volume
        contribution = 0.5 * (k1_fraction + volume_fraction)
        factor *= _evaluate_hill_function(contribution * (1 / _HALF_FACTOR_CONTRIBUTION))
        if i:
            log_rate_gap = particle[LOG_RATE + i] - particle[LOG_RATE + i - 1]
            factor *= _evaluate_hill_function(log_rate_gap * (1 / _HALF_FACTOR_LOG_RATE_GAP))
    return factor


@kernel
def _evaluate_hill_function(x: Lanes) -> Lanes:
    """Return x^4 / (1 + x^4), with a floor of 1e-6.

    With the fourth power, a superfluous tissue loses evidence quickly as the noise decreases.
    """
    fourth_power = (x * x) * (x * x) + 1e-6
    return fourth_power / (1.0 + fourth_power)
