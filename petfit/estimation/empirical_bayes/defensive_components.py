"""Defensive mixture components, for tissue that is too rare to be learned, such as a small lesion.

Beside narrow learned components, the standard prior alone has too little density, since it is
spread over the kinetics of every tracer.
"""

import math

import numpy as np
from msgspec import structs

from petfit.estimation.empirical_bayes.gaussian_mixture import make_mixture_component
from petfit.estimation.empirical_bayes.npmle_kernel import LOG_SCALE_SD
from petfit.estimation.empirical_bayes.support_points import SupportPoints
from petfit.models.kinetics.base import KineticModel
from petfit.models.priors.learned import MixtureComponent

# One broad component has this weight, and this multiple of the pilot draws' covariance. More of
# either protects rare tissue better, and leaves common tissue noisier.
_BROAD_WEIGHT = 0.2
_BROAD_VARIANCE_INFLATION = 2.0

# Tissue with a little binding looks much like tissue with none, and would be shrunk to none. So the
# heaviest one-tissue components each get a two-tissue variant at these odds, up to a total weight.
_BINDING_ODDS = 0.7
_MAX_BINDING_WEIGHT = 0.15
_MAX_VARIANT_COUNT = 3
# A variant's slow rate over the prior's lower bound, and its slow over its fast volume, are
# log-normal. The SDs are wide, because the scan shows too little of such tissue to estimate them.
_SLOW_RATE_RATIO_MEDIAN = 2.2
_SLOW_RATE_LOG_SD = 0.5
_VOLUME_RATIO_MEDIAN = 0.35
_VOLUME_RATIO_LOG_SD = 0.6
# Added to the parent's log rate and log amplitude, since binding changes the fast term too.
_FAST_TERM_LOG_SD = 0.1
# Maps the logs of (fast rate, fast amplitude, slow rate, volume ratio) to a support point.
_VARIANT_TRANSFORM = np.array(
    [
        [0, 0, 1, 0],  # slow rate
        [1, 0, 0, 0],  # fast rate
        [-1, 1, 1, 1],  # slow amplitude
        [0, 1, 0, 0],  # fast amplitude
    ]
)


def add_defensive_components(
    components: list[MixtureComponent],
    pilot_supports: list[SupportPoints],
    slowest_rate: float,
    model: KineticModel,
) -> list[MixtureComponent]:
    """Append components that cover rare kinetics, and scale down the learned ones to compensate.

    Args:
        components: The components that were learned from the scan.
        pilot_supports: Posterior draws from the whole scan under the standard prior.
        slowest_rate: The prior's lower bound on rates, per minute.
        model: If its binding is reversible, components with weak binding are added too.
    """
    broad_component = _make_broad_component(pilot_supports)
    defensive = [broad_component]
    if broad_component.order == 2 and model.binds_reversibly:
        defensive += _make_binding_variants(components, _SLOW_RATE_RATIO_MEDIAN * slowest_rate)
    remaining_weight = 1 - sum(component.weight for component in defensive)
    rescaled = [
        structs.replace(component, weight=round(remaining_weight * component.weight, 7))
        for component in components
    ]
    return rescaled + defensive


def _make_broad_component(pilot_supports: list[SupportPoints]) -> MixtureComponent:
    """Return a component that covers the pilot draws of the model order nearest to 2."""
    support = min(pilot_supports, key=lambda support: abs(support.order - 2))
    min_covariance = LOG_SCALE_SD**2 * np.eye(support.points.shape[1])
    covariance = _BROAD_VARIANCE_INFLATION * np.cov(support.points.T, bias=True) + min_covariance
    mean = support.points.mean(axis=0)
    return make_mixture_component(support.order, _BROAD_WEIGHT, mean, covariance)


def _make_binding_variants(
    components: list[MixtureComponent], slow_rate: float
) -> list[MixtureComponent]:
    """Copy the heaviest components of one fast tissue, adding a small term near `slow_rate`."""
    parents = [
        component
        for component in components
        if component.order == 1 and component.mean[0] > math.log(2 * slow_rate)
    ]
    parents = sorted(parents, key=lambda parent: -parent.weight)[:_MAX_VARIANT_COUNT]
    total_weight = sum(parent.weight for parent in parents)
    log_sds = [_FAST_TERM_LOG_SD, _FAST_TERM_LOG_SD, _SLOW_RATE_LOG_SD, _VOLUME_RATIO_LOG_SD]
    variants = []
    for parent in parents:
        weight = parent.weight * min(_BINDING_ODDS, _MAX_BINDING_WEIGHT / total_weight)
        mean = [*parent.mean, math.log(slow_rate), math.log(_VOLUME_RATIO_MEDIAN)]
        covariance = np.diag(log_sds) ** 2
        covariance[:2, :2] += parent.covariance
        variants.append(
            make_mixture_component(
                order=2,
                weight=weight,
                mean=_VARIANT_TRANSFORM @ mean,
                covariance=_VARIANT_TRANSFORM @ covariance @ _VARIANT_TRANSFORM.T,
            )
        )
    return variants
