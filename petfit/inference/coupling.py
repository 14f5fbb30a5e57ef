"""V_D of two-tissue regions that share K1/k2, the distribution volume of their first tissue.

A kernel density estimate of each region's posterior draws gives its likelihood for the shared
log(K1/k2), on a grid. The product of these is the shared value's posterior. Each region's draws are
then importance-weighted by the leave-one-out posterior from the other regions.
"""

from typing import NamedTuple, override

import numpy as np
from scipy.special import softmax

from petfit.diagnostics import Diagnostic, WarningCode
from petfit.inference.inspection import sample_voxel_posterior
from petfit.inference.plan import FitPlan
from petfit.models.parameters import K1, OUTCOME, PHI, RATE
from petfit.numerics.arrays import Array, Maps

_LOG_K1_K2_GRID = np.linspace(np.log(0.01), np.log(100), 600)
# The SD of a region's log(K1/k2) about the shared value. With none, no draw would match it.
_KERNEL_BANDWIDTH = 0.03
_MAX_SQUARED_KERNEL_DISTANCE = 200  # in bandwidths; keeps the weights from underflowing to 0
# A floor under each region's likelihood, so that one outlying region cannot exclude a value.
_MIN_LIKELIHOOD = 1e-4
# With a lower effective sample size, the region contradicts the shared value.
_MIN_EFFECTIVE_SAMPLE_SIZE = 20.0
_QUANTILE_LEVELS = {"vd_coupled": 0.5, "vd_coupled_lower": 0.05, "vd_coupled_upper": 0.95}
_MAX_LISTED_REGIONS = 3


class CouplingContradicted(Diagnostic, frozen=True):
    """Some regions' posteriors have no mass near the shared K1/k2."""

    code = WarningCode.COUPLING_FAILS
    region_names: tuple[str, ...]
    k1_k2: float

    @override
    def describe(self) -> str:
        examples = list(self.region_names[:_MAX_LISTED_REGIONS])
        return (
            f"{len(self.region_names)} region(s), such as {examples}, contradict the shared K1/k2 "
            f"of {self.k1_k2:.3g}, and have no vd_coupled."
        )


class CoupledFit(NamedTuple):
    """Columns with one row for each region, and a warning if any region has no coupled V_D."""

    columns: Maps
    diagnostics: list[Diagnostic]


class _TwoTissueDraws(NamedTuple):
    """One region's posterior draws under the two-tissue model."""

    log_k1_k2: Array
    vd: Array


def fit_shared_k1_k2(plan: FitPlan) -> CoupledFit:
    """Estimate one K1/k2 for all of the plan's regions, and each region's V_D given that value.

    The columns are `vd_coupled`, its 90% interval, and `k1_k2`, all in mL/cm^3.
    """
    region_names = plan.region_names
    draws_by_row = {
        row: _extract_two_tissue_draws(posterior.draws[1])
        for row in range(len(region_names))
        if (posterior := sample_voxel_posterior(plan.regional_plan, row))
    }
    log_likelihoods = {
        row: np.log(_evaluate_kernel(draws.log_k1_k2).mean(axis=0) + _MIN_LIKELIHOOD)
        for row, draws in draws_by_row.items()
    }
    log_posterior = sum(log_likelihoods.values(), np.zeros(len(_LOG_K1_K2_GRID)))
    k1_k2 = np.exp(
        np.quantile(_LOG_K1_K2_GRID, 0.5, weights=softmax(log_posterior), method="inverted_cdf")
    )

    quantiles = np.full((len(region_names), len(_QUANTILE_LEVELS)), np.nan)
    for row, draws in draws_by_row.items():
        quantiles[row] = _compute_vd_quantiles(draws, softmax(log_posterior - log_likelihoods[row]))
    columns = dict(zip(_QUANTILE_LEVELS, quantiles.T, strict=True))
    columns["k1_k2"] = np.full(len(region_names), k1_k2)

    failed_names = [str(region_names[row]) for row in draws_by_row if np.isnan(quantiles[row, 0])]
    if failed_names:
        return CoupledFit(columns, [CouplingContradicted(tuple(failed_names), float(k1_k2))])
    return CoupledFit(columns, [])


def _extract_two_tissue_draws(draws: Array) -> _TwoTissueDraws:
    """Convert draws of shape (PARAMETER_ROWS, draw_count), using k2 = sum(phi theta) / K1."""
    k2 = np.sum(draws[PHI : PHI + 2] * draws[RATE : RATE + 2], axis=0) / draws[K1]
    return _TwoTissueDraws(np.log(draws[K1] / k2), draws[OUTCOME].astype(float))


def _evaluate_kernel(log_k1_k2: Array) -> Array:
    """Return the unnormalised Gaussian kernel, of shape (draw_count, grid_size)."""
    squared_distance = ((log_k1_k2[:, None] - _LOG_K1_K2_GRID) / _KERNEL_BANDWIDTH) ** 2
    return np.exp(-0.5 * np.minimum(squared_distance, _MAX_SQUARED_KERNEL_DISTANCE))


def _compute_vd_quantiles(draws: _TwoTissueDraws, grid_probabilities: Array) -> Array:
    """Return one region's median, 5% and 95% quantiles of V_D, given the shared K1/k2.

    `grid_probabilities` is the distribution of the shared log(K1/k2) on its grid, by which `draws`
    are reweighted. All three are NaN if the weights' mean or effective sample size is too low.
    """
    weights = _evaluate_kernel(draws.log_k1_k2) @ grid_probabilities
    has_enough_draws = weights.sum() ** 2 > _MIN_EFFECTIVE_SAMPLE_SIZE * (weights @ weights)
    if not (weights.mean() > _MIN_LIKELIHOOD and has_enough_draws):
        return np.full(len(_QUANTILE_LEVELS), np.nan)
    levels = list(_QUANTILE_LEVELS.values())
    return np.quantile(draws.vd, levels, weights=weights, method="inverted_cdf")
