"""Outcomes derived from the fitted one: BP_ND from a ratio of V_D, V_D/f_P, and CMRglc.

BP_ND = V_D / V_D,ref - 1. Its error is propagated by the delta method on the log scale. With a
and s the relative independent and shared SDs, and rho the correlation of the shared errors,

    var(log(1 + BP_ND)) = a^2 + a_ref^2 + (s - s_ref)^2 + 2 (1 - rho) s s_ref.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from petfit.config.settings import Settings
from petfit.data.estimate import Estimate
from petfit.numerics.arrays import Array, Maps

# The half-width of a central 90% normal interval, in SDs.
INTERVAL_Z = ndtri(0.95)
# rho. It is under 1 because a tissue with slower washout depends more on the input's late error.
_SHARED_ERROR_CORRELATION = 0.9
# CMRglc is per 100 g of tissue, which is taken to occupy 100 cm^3.
_CMRGLC_TISSUE_GRAMS = 100.0
_EPSILON = 1e-30  # keeps logarithms and quotients finite
_SCALED_MAP_SUFFIXES = ("", "_sd", "_lower", "_upper")


def make_vd_estimate(maps: Maps) -> Estimate:
    """Return V_D with its independent and shared SDs, from the maps of a fit.

    If the maps do not decompose the SD, all of it counts as independent.
    """
    value = np.maximum(maps["vd"].astype(float), _EPSILON)
    independent_sd = maps.get("vd_own_sd", maps["vd_sd"])
    shared_sd = maps.get("vd_shared_sd", np.zeros_like(value))
    return Estimate(value, independent_sd, shared_sd)


def compute_derived_maps(maps: Maps, settings: Settings, reference_vd: Estimate | None) -> Maps:
    """Return the BP_ND, V_D/f_P and CMRglc maps that the settings request, from a fit's `maps`.

    `reference_vd` has one row, and is given if BP_ND is to be computed as a ratio of V_D.
    """
    derived_maps = {} if reference_vd is None else _compute_binding_maps(maps, reference_vd)
    binding_maps = maps | derived_maps
    if "bp" in binding_maps:
        derived_maps["bp_probability"] = _compute_positive_probability(
            binding_maps["bp"], binding_maps["bp_lower"], binding_maps["bp_upper"]
        )
    outcome_name = settings.model.outcome.name
    for name, factor in _compute_scale_factors(settings).items():
        for suffix in _SCALED_MAP_SUFFIXES:
            derived_maps[name + suffix] = factor * maps[outcome_name + suffix]
    return derived_maps


def _compute_scale_factors(settings: Settings) -> dict[str, float]:
    """Return the factor that converts the outcome to each requested map, by the map's name."""
    factors = {}
    if settings.free_fraction:
        factors["vd_fp"] = 1 / settings.free_fraction
    if settings.glucose and settings.lumped_constant:
        factors["cmrglc"] = _CMRGLC_TISSUE_GRAMS * settings.glucose / settings.lumped_constant
    return factors


def _compute_binding_maps(maps: Maps, reference_vd: Estimate) -> Maps:
    """Return BP_ND with its SD and interval.

    The target's interval keeps its skew, and is narrowed to the error that the ratio leaves.
    """
    target_vd = make_vd_estimate(maps)
    independent_sd = target_vd.relative_independent_sd
    shared_sd = target_vd.relative_shared_sd
    reference_independent_sd = reference_vd.relative_independent_sd
    reference_shared_sd = reference_vd.relative_shared_sd

    uncancelled_variance = (shared_sd - reference_shared_sd) ** 2
    uncancelled_variance += 2 * (1 - _SHARED_ERROR_CORRELATION) * shared_sd * reference_shared_sd
    relative_sd = np.sqrt(independent_sd**2 + reference_independent_sd**2 + uncancelled_variance)
    interval_scale = np.sqrt(
        (independent_sd**2 + uncancelled_variance) / (independent_sd**2 + shared_sd**2 + _EPSILON)
    )

    def compute_log_width(vd_limit: Array) -> Array:
        target_width = interval_scale * np.log(np.maximum(vd_limit, _EPSILON) / target_vd.value)
        return np.hypot(target_width, INTERVAL_Z * reference_independent_sd)

    ratio = target_vd.value / reference_vd.value
    return {
        "bp": ratio - 1,
        "bp_sd": ratio * relative_sd,
        "bp_lower": ratio * np.exp(-compute_log_width(maps["vd_lower"])) - 1,
        "bp_upper": ratio * np.exp(compute_log_width(maps["vd_upper"])) - 1,
    }


def _compute_positive_probability(median: Array, lower: Array, upper: Array) -> Array:
    """Return P(BP_ND > 0), from the median and the 90% interval of BP_ND.

    log(1 + BP_ND) is taken as split normal, so that the probability agrees with the interval.
    """
    log_median, log_lower, log_upper = (
        np.log(np.maximum(1.0 + binding, _EPSILON)) for binding in (median, lower, upper)
    )
    limit_towards_zero = np.where(log_median > 0, log_lower, log_upper)
    return ndtr(INTERVAL_Z * log_median / (np.abs(log_median - limit_towards_zero) + _EPSILON))
