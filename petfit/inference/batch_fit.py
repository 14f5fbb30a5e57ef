"""Fit a batch of TACs, and fill in every map that the settings request."""

from dataclasses import replace

import numpy as np

from petfit.config.settings import Settings
from petfit.inference.batches import TacBatch, TacGroup, group_by_model
from petfit.inference.context import FitContext, make_regional_context
from petfit.inference.derived_outcomes import compute_derived_maps
from petfit.inference.map_specs import list_map_specs
from petfit.inference.model_averaging import compute_outcome_maps
from petfit.inference.scan_analysis import ScanAnalysis
from petfit.jit.structs import copy_struct
from petfit.models.kinetics.base import KineticModel
from petfit.models.kinetics.rate_constants import RATE_CONSTANT_DRAW_COUNT
from petfit.numerics.arrays import Array, Maps
from petfit.point_estimates.least_squares import estimate_by_least_squares
from petfit.qc.flags import Flag, compute_flags
from petfit.sampling.particles.summary import PosteriorSummary
from petfit.sampling.posterior import PosteriorBatch, compute_total_log_evidence
from petfit.sampling.shared_proposal.sampler import DrawRequest

# The sampler reports a log evidence far below this if no particle had any weight.
_MIN_LOG_EVIDENCE = -1e14


def make_empty_maps(row_count: int, settings: Settings) -> Maps:
    """Return every requested map for `row_count` unfitted rows: NaN or 0, and flagged BAD_DATA.

    A map has shape (row_count,), or (row_count, order_count) if it has a value for each order.
    """
    maps: Maps = {}
    for spec in list_map_specs(settings):
        shape = (row_count, len(settings.model.orders)) if spec.is_by_order else (row_count,)
        fill_value = np.nan if spec.dtype is np.float32 else 0
        maps[spec.name] = np.full(shape, fill_value, spec.dtype)
    maps["flags"][:] = Flag.BAD_DATA
    return maps


def fit_batch(context: FitContext, batch: TacBatch) -> Maps:
    """Fit the batch's TACs, and return every requested map with one row for each.

    A row whose TAC is unusable, or for which the sampler failed, is flagged and left as NaN.
    """
    maps = make_empty_maps(len(batch.tacs), context.settings)
    outcome_name = context.settings.model.outcome.name
    for group in group_by_model(context, batch):
        group_maps = _fit_group(context, group)
        is_valid = np.all(group_maps["log_evidence"] > _MIN_LOG_EVIDENCE, axis=1)
        is_valid &= np.isfinite(group_maps[f"{outcome_name}_sd"])
        for name, values in maps.items():
            values[group.row_indices[is_valid]] = group_maps[name][is_valid]
        maps["flags"][group.row_indices[~is_valid]] = Flag.SAMPLER_SHORT
    return maps


def fit_regional_tacs(analysis: ScanAnalysis, settings: Settings, batch: TacBatch) -> Maps:
    """Fit the batch's TACs as regions of the analysed scan, on the CPU with no learned prior."""
    return fit_batch(make_regional_context(analysis, settings, batch.delays), batch)


def _fit_group(context: FitContext, group: TacGroup) -> Maps:
    """Return the requested maps of one group, among others that cost nothing to compute."""
    settings = context.settings
    row_count = len(group.row_indices)
    rate_constants = _RateConstantCollector(settings, row_count)
    posteriors = group.sampler_input.sample(context.sampler_options, rate_constants.draw_request)

    maps = compute_outcome_maps(context, group.sampler_input, posteriors)
    maps |= rate_constants.maps
    maps |= _get_sampler_maps(posteriors.summary, settings.model)
    maps["flags"] = _compute_group_flags(context, group, posteriors)
    maps["vb"] += np.float32(settings.fixed_vb or 0)
    maps["delay"] = np.full(row_count, group.delay_model.delay)
    maps |= compute_derived_maps(maps, settings, context.reference_vd)
    reference = context.parameters.reference
    if reference and reference.suvr_weights is not None:
        reference_activity = reference.tac @ reference.suvr_weights
        maps["suvr"] = group.measured_tacs @ reference.suvr_weights / reference_activity
    if settings.compare_errors:
        maps["log_bayes_factor_t"] = _compute_error_bayes_factor(context, group)
    if settings.point_estimates:
        maps |= _compute_point_estimates(context, group)
    return maps


class _RateConstantCollector:
    """Reduces posterior draws to the maps of rate constants as the sampler produces them.

    The draws of a whole group would take too much memory to keep.
    """

    def __init__(self, settings: Settings, row_count: int) -> None:
        """Start with no maps. Those added later have `row_count` rows and a column per order."""
        self.maps: Maps = {}
        self._model = settings.model
        self._map_shape = (row_count, len(self._model.orders))
        self._draw_count = RATE_CONSTANT_DRAW_COUNT if settings.rate_constants else 0

    @property
    def draw_request(self) -> DrawRequest:
        """The request to pass to the sampler, for no draws unless rate constants are enabled."""
        return DrawRequest(self._draw_count, self._add_draws)

    def _add_draws(self, row_indices: Array, draws: Array) -> None:
        """Store the rate constants' quantiles from `draws` in these rows of `maps`, if enabled."""
        if self._draw_count and len(row_indices):
            for name, values in self._model.summarise_rate_constants(draws).items():
                self.maps.setdefault(name, np.empty(self._map_shape))[row_indices] = values


def _get_sampler_maps(summary: PosteriorSummary, model: KineticModel) -> Maps:
    """Return the null order's results, and the diagnostics, which only their own sampler fills."""
    return {
        "order_probabilities_0": summary.probability[:, 0],
        "log_evidence_0": summary.log_evidence[:, 0],
        "log_evidence_path": model.select_tissue_orders(summary.log_evidence_path),
        "mcmc_acceptance": model.select_tissue_orders(summary.acceptance),
        "mcmc_variance_ratio": model.select_tissue_orders(summary.variance_ratio),
        "mcmc_rhat": model.select_tissue_orders(summary.rhat),
        "mcmc_ess": model.select_tissue_orders(summary.effective_size),
    }


def _compute_group_flags(context: FitContext, group: TacGroup, posteriors: PosteriorBatch) -> Array:
    """Return each row's flags, including those that hold for the whole scan."""
    delay_model = group.delay_model
    is_prior_limited = context.parameters.find_prior_limited(
        group.measured_tacs, delay_model.weights, delay_model.rate_grid, context.settings.model
    )
    sqrt_weights = np.sqrt(delay_model.weights)
    weighted_tacs = sqrt_weights * group.measured_tacs
    weighted_residuals = sqrt_weights * group.sampler_input.compute_residuals(posteriors)
    flags = compute_flags(posteriors.summary, is_prior_limited, weighted_tacs, weighted_residuals)
    return flags | np.uint8(context.scan_flags)


def _compute_error_bayes_factor(context: FitContext, group: TacGroup) -> Array:
    """Return the log Bayes factor of t over normal errors, each averaged over the orders."""
    sampler_input = group.sampler_input
    if not context.rescaling:
        # Outliers are what distinguishes the two error models, so winsorisation is undone.
        tacs = group.measured_tacs
        if sampler_input.whitened:
            tacs = tacs @ sampler_input.whitened.matrix
        sampler_input = replace(sampler_input, tacs=tacs)

    def compute_log_evidence(has_t_errors: bool) -> Array:
        compiled = copy_struct(sampler_input.compiled)
        compiled.prior.has_t_errors = has_t_errors
        variant = replace(sampler_input, compiled=compiled)
        posteriors = variant.sample_individually(context.sampler_options)
        return compute_total_log_evidence(posteriors.summary)

    return compute_log_evidence(has_t_errors=True) - compute_log_evidence(has_t_errors=False)


def _compute_point_estimates(context: FitContext, group: TacGroup) -> Maps:
    """Return the maps of nonlinear least squares, and of the model's linear methods."""
    parameters = context.parameters
    model = context.settings.model
    delay_model = group.delay_model
    tacs = group.measured_tacs
    assert parameters.linear_estimator is not None
    rate_range = (parameters.slowest_rate, float(delay_model.compiled.prior.max_rate))
    linear_estimates = parameters.linear_estimator.estimate(
        tacs, delay_model.delay, delay_model.weights, rate_range
    )
    min_rates = np.full(len(tacs), parameters.slowest_rate)
    maps = estimate_by_least_squares(delay_model.compiled, tacs, min_rates, model)
    for method in model.linear_methods:
        maps[f"{model.outcome.name}_{method}"] = linear_estimates[method]
    return maps
