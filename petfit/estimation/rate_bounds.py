"""Estimate the prior's lower bound on rates, on which V_D depends more than on any other setting.

A rate far below 1 / scan length cannot be distinguished from trapping, and a trace of such a
component inflates V_D, yet some tracers do wash out that slowly. So the bound is a discrete
hyperparameter. The prior averages over it, with probabilities that the scan's representative TACs
update.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from petfit.config.settings import Settings
from petfit.data.input_function import InputFunction
from petfit.diagnostics import Diagnostic
from petfit.estimation.representative_tacs import (
    MAX_UNGROUPED_TAC_COUNT,
    RepresentativeFit,
    RepresentativeTacs,
    make_representative_tacs,
    select_representative_tacs,
)
from petfit.estimation.shared_errors import SharedErrors, estimate_shared_errors
from petfit.models.kinetics.base import WashoutData
from petfit.models.noise.covariance import ErrorModel
from petfit.models.noise.log_variance import fit_variance_model, make_default_variance_model
from petfit.models.parameters import LOG_RATE
from petfit.models.priors.density import count_free_rates, make_kinetic_prior
from petfit.models.priors.rate_bounds import MinRateDistribution, compute_bound_quantile
from petfit.models.responses.rate_grid import make_rate_grid
from petfit.numerics.arrays import Array, round_mantissa

# Where a single bound is needed, it is this quantile of the posterior. A higher one would cut off
# the scan's slowest small regions, and a lower one makes noisy voxels noisier.
_SINGLE_BOUND_QUANTILE = 0.3
# Rounding makes the draws independent of the activity unit, and adds 1/30 of the noise floor.
_MANTISSA_BIT_COUNT = 13
# Added to each TAC's Bayes factor, so that bone or a corrupt region cannot exclude a bound alone.
_MIN_BAYES_FACTOR = 1e-3


class RateBoundEstimate(NamedTuple):
    """A scan's lower bound on rates, and the shared errors that were estimated under it."""

    slowest_rate: float  # per minute; the single bound, for methods that need one
    rate_bounds: MinRateDistribution  # over which the standard prior averages; may be empty
    shared_errors: SharedErrors | None
    diagnostics: list[Diagnostic]


def estimate_rate_bounds(
    washout: WashoutData,
    input_function: InputFunction,
    delay: float,
    settings: Settings,
    *,
    has_independent_noise: bool,
    corrects_voxels: bool,
) -> RateBoundEstimate:
    """Estimate the lower bound on a scan's rates and its shared errors, and check its washout.

    Args:
        washout: A sample of the scan's TACs, with their frames and weights.
        input_function: The input, in the TACs' unit.
        delay: The input delay in seconds.
        settings: A bound or a prior that they declare takes precedence over the estimate.
        has_independent_noise: Whether the TACs are too few or too unlike to share a noise profile.
        corrects_voxels: As for `estimate_shared_errors`.
    """
    model = settings.model
    saved_prior = settings.saved_prior
    declared_rate = _get_declared_rate(settings)
    if declared_rate and not (saved_prior or settings.has_shared_errors):
        return RateBoundEstimate(
            slowest_rate=declared_rate,
            rate_bounds=(),
            shared_errors=None,
            diagnostics=model.check_washout(washout, None),
        )

    representatives = _prepare_representatives(
        washout, input_function, delay, has_independent_noise, settings
    )
    log_evidence = _compute_mean_log_evidence(representatives.fit_tacs(model.rate_bound_prior))
    posterior = _update_rate_bounds(model.rate_bound_prior, log_evidence)
    slowest_rate = declared_rate or compute_bound_quantile(posterior, _SINGLE_BOUND_QUANTILE)
    if declared_rate:
        rate_bounds = saved_prior.bounds if saved_prior else ()
    else:
        # A TAC that represents itself adds its own evidence when it is fitted, so its fraction of
        # the evidence must not count twice.
        is_ungrouped = len(washout.tacs) <= MAX_UNGROUPED_TAC_COUNT
        reused_fraction = 1 / len(representatives.tac_errors) if is_ungrouped else 0.0
        discounted_log_evidence = (1 - reused_fraction) * log_evidence
        rate_bounds = _update_rate_bounds(model.rate_bound_prior, discounted_log_evidence)

    shared_errors = None
    if settings.has_shared_errors:
        shared_errors = estimate_shared_errors(
            representatives, rate_bounds or ((slowest_rate, 1.0),), input_function, corrects_voxels
        )
    saved_rate = None
    if saved_prior and (saved_prior.mixture_components or not saved_prior.bounds):
        saved_rate = saved_prior.slowest_rate
    return RateBoundEstimate(
        slowest_rate=slowest_rate,
        rate_bounds=rate_bounds,
        shared_errors=shared_errors,
        diagnostics=model.check_washout(washout._replace(rate_bounds=posterior), saved_rate),
    )


def _get_declared_rate(settings: Settings) -> float | None:
    """Return the bound per minute that a custom prior, a saved prior or a setting fixes, if any."""
    if settings.custom_prior:
        return float(make_kinetic_prior(settings.custom_prior).min_rate)
    if settings.saved_prior:
        return settings.saved_prior.slowest_rate
    return None if settings.slowest_rate == "auto" else settings.slowest_rate


def _prepare_representatives(
    washout: WashoutData,
    input_function: InputFunction,
    delay: float,
    has_independent_noise: bool,
    settings: Settings,
) -> RepresentativeTacs:
    """Select the representative TACs, divide them by the input's peak, and model their errors."""
    frames = washout.frames
    peak = input_function.peak
    normalised_input = input_function.normalise_to_peak()
    default_weights = make_default_variance_model(frames).compute_weights(washout.tacs.mean(axis=0))
    tacs = select_representative_tacs(washout.tacs, default_weights)
    tacs = round_mantissa(tacs / peak, _MANTISSA_BIT_COUNT)
    rate_grid = make_rate_grid(frames, normalised_input, delay)
    if has_independent_noise:
        all_tacs = round_mantissa(washout.tacs / peak, _MANTISSA_BIT_COUNT)
        variance_model = fit_variance_model(all_tacs, frames, frames.weight, rate_grid)
    else:
        weights = round_mantissa(washout.weights / washout.weights.max(), _MANTISSA_BIT_COUNT)
        variance_model = fit_variance_model(tacs, frames, weights, rate_grid)
    error_model = ErrorModel(normalised_input, variance_model)
    return make_representative_tacs(tacs, error_model, rate_grid, delay, settings)


def _compute_mean_log_evidence(fits: list[RepresentativeFit]) -> Array:
    """Return each bound's log Bayes factor, averaged over the TACs."""
    log_factors = [np.log(_compute_bayes_factors(fit) + _MIN_BAYES_FACTOR) for fit in fits]
    return np.mean(log_factors, axis=0)


def _compute_bayes_factors(fit: RepresentativeFit) -> Array:
    """Return each bound's posterior over its prior probability, from one TAC's draws."""
    prior = fit.whitened.compiled.prior
    bounds = prior.rate_bounds
    bound_count = bounds.bound_count
    order_probabilities = fit.posteriors.summary.probability[0]
    posterior = np.zeros(bound_count)
    for component_count, draws in enumerate(fit.posteriors.draws[0], start=1):
        if component_count < prior.min_component_count:
            continue
        is_allowed = draws[LOG_RATE, :, None] >= bounds.log_min_rate[:bound_count]
        rate_count = count_free_rates(prior, component_count)
        densities = is_allowed * bounds.weighted_density[rate_count, :bound_count] + 1e-30
        responsibilities = densities / densities.sum(axis=1)[:, None]
        posterior += order_probabilities[component_count] * np.mean(responsibilities, axis=0)
    return posterior / bounds.probability[:bound_count]


def _update_rate_bounds(prior: MinRateDistribution, log_evidence: Array) -> MinRateDistribution:
    """Apply Bayes' rule, and round the probabilities to three significant digits."""
    rates, prior_probabilities = np.array(prior).T
    posterior = softmax(np.log(prior_probabilities) + log_evidence)
    return tuple(
        (float(rate), float(f"{probability:.3g}"))
        for rate, probability in zip(rates, posterior, strict=True)
    )
