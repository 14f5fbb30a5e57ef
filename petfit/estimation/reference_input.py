"""Estimate a reference tissue's kinetics from the scan, and derive a virtual input from them.

The virtual input is the plasma curve that would produce the reference's TAC under given rate
constants. The likelihood of those constants is the evidence of a few target TACs, fitted with that
input. The scan is fitted with the input of the point estimate. The rest of the posterior, and the
noise of the reference's TAC, make up that input's uncertainty.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from petfit.config.settings import Settings
from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction, InputUncertainty
from petfit.data.series import Series
from petfit.estimation.reference_kinetics import (
    INITIAL_KINETICS,
    KineticsPosterior,
    estimate_pilot_posterior,
    refine_posterior,
)
from petfit.estimation.representative_tacs import (
    MAX_UNGROUPED_TAC_COUNT,
    make_representative_tacs,
    remove_low_uptake_tacs,
)
from petfit.estimation.whitening import whiten_regional_tac
from petfit.models.compiled import BASIS_TOLERANCES
from petfit.models.kinetics.base import KineticModel
from petfit.models.noise.covariance import ErrorModel
from petfit.models.noise.log_variance import fit_variance_model, make_default_variance_model
from petfit.models.parameters import MAX_RATE, MIN_RATE
from petfit.models.responses.basis import fit_basis
from petfit.models.responses.rate_grid import make_rate_grid
from petfit.models.responses.virtual_input import ReferenceKinetics, compute_virtual_inputs
from petfit.numerics.arrays import Array, round_mantissa, select_evenly_spaced
from petfit.point_estimates.reference import ReferenceMethods, average_high_binding_tacs
from petfit.sampling.particles.summary import PosteriorSummary
from petfit.sampling.posterior import compute_total_log_evidence, sample_pilot_posterior

# A reference is measured as its targets are, so only this fraction of an input's smooth errors
# (drifts, metabolites and scatter) remains.
_SMOOTH_ERROR_SCALE = 0.15
_MANTISSA_BIT_COUNT = 13  # rounding makes the draws independent of the activity unit

# The target TACs are means over these quantile ranges, from the fastest washout to the slowest.
# Slow tissue differs most from the reference, and so is the most informative. The extremes hold
# vessels and noise.
_TARGET_QUANTILE_RANGES = np.array(
    [(0.15, 0.3), (0.45, 0.6), (0.68, 0.76), (0.8, 0.86), (0.88, 0.93), (0.94, 0.99)]
)
_MAX_SORTED_TAC_COUNT = 8000
_SORTING_K2_PRIME_RANGE = (0.03, 0.8)  # per minute; sorting needs only an approximate value
_SAMPLER_EFFORT = 0.5  # gives a target's log evidence to about 0.12

# The resolution of the input's uncertainty. It divides the interpolant's points in a frame evenly.
_INTERVALS_PER_FRAME = 2
# A cubic through the frames at these offsets predicts a tissue's TAC closely, after the bolus.
_NEIGHBOUR_OFFSETS = np.array([-2, -1, 1, 2])
_BOLUS_SECONDS = 120.0
_SD_PER_MAD = 1.48

# This many alternative kinetics give an outcome's SD over them to about 20%.
_ALTERNATIVE_COUNT = 12
# For targets with less contrast to the reference, changes of the outcome are Monte Carlo noise.
_MIN_CONTRAST = 0.3


class VirtualInputEstimate(NamedTuple):
    """The input function that a reference tissue implies."""

    input_function: InputFunction
    two_tissue_probability: float = 0.0  # that the reference has two compartments
    # The relative SD that uncertain reference kinetics add to an outcome, per unit of its contrast.
    error_per_contrast: float = 0.0


@dataclass(frozen=True)
class _ReferenceTac:
    """A reference tissue's TAC, from which virtual inputs are derived."""

    frames: Frames
    values: Array

    def compute_tracers(self, kinetics: list[ReferenceKinetics]) -> list[Series]:
        """Return the virtual input for each of `kinetics`."""
        return compute_virtual_inputs(*self.frames.interpolate_means(self.values), kinetics)

    def make_input_function(
        self, kinetics: ReferenceKinetics, posterior: KineticsPosterior | None = None
    ) -> InputFunction:
        """Return the virtual input for `kinetics`, with its uncertainty.

        That has one mode for each draw of `posterior`, and one for the noise of each frame.
        """
        draws = posterior.draws if posterior else []
        draw_weights = posterior.weights if posterior else np.empty(0)
        tracer, *alternatives = self.compute_tracers([kinetics, *draws])
        for perturbed in self._perturb_frames():
            alternatives += _ReferenceTac(self.frames, perturbed).compute_tracers([kinetics])
        stride = len(tracer.time) // len(self.frames) // _INTERVALS_PER_FRAME // 2
        edges = np.union1d(tracer.time[:: max(stride, 1)], tracer.time[-1])
        area_changes = [
            np.diff(alternative.integrate(edges) - tracer.integrate(edges))
            for alternative in alternatives
        ]
        modes = np.transpose(area_changes) * np.sqrt(np.r_[draw_weights, np.ones(len(self.frames))])
        return InputFunction(
            tracer,
            uncertainty=InputUncertainty(edges, modes),
            reference_k1=kinetics.k1,
            smooth_error_scale=_SMOOTH_ERROR_SCALE,
        )

    def _perturb_frames(self) -> Array:
        """Return a copy of the TAC for each frame, in which that frame is one noise SD higher."""
        return self.values + np.diag(self._estimate_noise_sd())

    def _estimate_noise_sd(self) -> Array:
        """Return each frame's noise SD, scaled by the residuals from local cubic interpolation."""
        frames = self.frames
        relative_sd = make_default_variance_model(frames).compute_weights(self.values) ** -0.5
        log_time = np.log(frames.time - frames.start[0] + _BOLUS_SECONDS / 2)
        interior_indices = range(2, len(frames) - 2)
        late_indices = [
            j for j in interior_indices if frames.start[j] >= frames.start[0] + _BOLUS_SECONDS
        ]
        standardised_residuals = []
        for j in late_indices or interior_indices:
            neighbours = j + _NEIGHBOUR_OFFSETS
            coefficients = np.linalg.inv(np.vander(log_time[neighbours] - log_time[j]))[-1]
            residual = self.values[j] - coefficients @ self.values[neighbours]
            prediction_sd = np.linalg.norm(coefficients * relative_sd[neighbours])
            standardised_residuals.append(abs(residual) / np.hypot(relative_sd[j], prediction_sd))
        return _SD_PER_MAD * np.median(standardised_residuals) * relative_sd


class _TargetModel:
    """Fits the target TACs with the virtual inputs of trial kinetics."""

    def __init__(
        self,
        reference: _ReferenceTac,
        target_tacs: Array,
        settings: Settings,
        kinetics: ReferenceKinetics,
    ) -> None:
        """Estimate the targets' errors once, with the input of `kinetics`, for all trials."""
        self._reference = reference
        self._options = settings.sampler_options
        input_function = reference.make_input_function(kinetics)
        rate_grid = make_rate_grid(reference.frames, input_function, 0.0)
        variance_model = fit_variance_model(target_tacs, reference.frames, None, rate_grid)
        error_model = ErrorModel(input_function, variance_model)
        targets = make_representative_tacs(target_tacs, error_model, rate_grid, 0.0, settings)
        compiled = targets.compile_model(settings.model.rate_bound_prior)
        self._targets = [
            whiten_regional_tac(compiled, errors, targets.error_model.discrepancy_sd)
            for errors in targets.tac_errors
        ]

    def fit_targets(self, kinetics: list[ReferenceKinetics]) -> list[list[PosteriorSummary]]:
        """Return, for each of `kinetics`, the posterior summary of each target."""
        return [
            self._fit_with_input(tracer) for tracer in self._reference.compute_tracers(kinetics)
        ]

    def compute_log_evidence(self, kinetics: list[ReferenceKinetics]) -> Array:
        """Return the sum of the targets' log evidence for each of `kinetics`."""
        totals = [
            np.concatenate([compute_total_log_evidence(summary) for summary in summaries]).sum()
            for summaries in self.fit_targets(kinetics)
        ]
        return np.nan_to_num(totals, nan=-1e30)

    def _fit_with_input(self, tracer: Series) -> list[PosteriorSummary]:
        frames = self._reference.frames
        frame_count = len(frames)
        basis = fit_basis(tracer, frames, 0.0, MAX_RATE, BASIS_TOLERANCES["profile"])
        coefficients = basis.coefficients[:, :frame_count]
        summaries = []
        for target in self._targets:
            # Only the responses depend on the input. They are replaced in place, since compiling
            # each model again would cost as much as its fit.
            compiled = target.compiled
            whitened_coefficients = coefficients @ target.matrix * compiled.scale[:frame_count]
            compiled.basis.term_count = basis.term_count
            compiled.basis.coefficients[:, :frame_count] = whitened_coefficients
            posteriors = sample_pilot_posterior(
                compiled, target.tac[None], self._options, MIN_RATE, effort=_SAMPLER_EFFORT
            )
            summaries.append(posteriors.summary)
        return summaries


def estimate_virtual_input(
    reference_tac: Array, sample_tacs: Array, frames: Frames, settings: Settings
) -> VirtualInputEstimate:
    """Estimate the reference tissue's rate constants, and return the input that they imply.

    Args:
        reference_tac: The reference's TAC in the fitted frames.
        sample_tacs: A sample of the scan's TACs, of shape (tac_count, frame_count).
        frames: The fitted frames.
        settings: If they declare `k2_prime`, the reference has one tissue with that k2.
    """
    reference = _ReferenceTac(frames, reference_tac)
    if settings.k2_prime != "auto":
        declared_kinetics = ReferenceKinetics(settings.k2_prime)
        return VirtualInputEstimate(reference.make_input_function(declared_kinetics))

    peak = np.abs(reference_tac).max()
    normalised = _ReferenceTac(frames, round_mantissa(reference_tac / peak, _MANTISSA_BIT_COUNT))
    target_tacs = _select_target_tacs(reference_tac, sample_tacs, frames)
    target_tacs = round_mantissa(target_tacs / peak, _MANTISSA_BIT_COUNT)

    pilot_model = _TargetModel(normalised, target_tacs, settings, INITIAL_KINETICS)
    pilot = estimate_pilot_posterior(
        pilot_model.compute_log_evidence, one_tissue=settings.named_model == "srtm"
    )
    target_model = _TargetModel(normalised, target_tacs, settings, pilot.point_estimate)
    posterior = refine_posterior(target_model.compute_log_evidence, pilot)
    return VirtualInputEstimate(
        reference.make_input_function(posterior.point_estimate, posterior),
        posterior.two_tissue_probability,
        _estimate_error_per_contrast(target_model, posterior, len(target_tacs), settings.model),
    )


def _select_target_tacs(reference_tac: Array, sample_tacs: Array, frames: Frames) -> Array:
    """Return the means of groups of TACs with a similar washout rate, or the TACs if they are few.

    A mean over dissimilar rates would be mistaken for a lower k2 in the reference.
    """
    weights = make_default_variance_model(frames).compute_weights(sample_tacs.mean(axis=0))
    tacs = select_evenly_spaced(remove_low_uptake_tacs(sample_tacs, weights), _MAX_SORTED_TAC_COUNT)
    if len(tacs) <= MAX_UNGROUPED_TAC_COUNT:
        return tacs
    methods = ReferenceMethods(frames, reference_tac, weights)
    with np.errstate(all="ignore"):
        high_binding_fit = methods.fit_srtm(average_high_binding_tacs(tacs, frames)[None])
        k2_prime = np.clip(np.nan_to_num(high_binding_fit.k2_prime[0]), *_SORTING_K2_PRIME_RANGE)
        washout_rates = methods.fit_srtm2(tacs, k2_prime).k2a
    sorted_tacs = tacs[np.argsort(-washout_rates, kind="stable")]
    index_ranges = (len(tacs) * _TARGET_QUANTILE_RANGES).astype(int)
    return np.array([sorted_tacs[first : last + 1].mean(axis=0) for first, last in index_ranges])


def _estimate_error_per_contrast(
    target_model: _TargetModel, posterior: KineticsPosterior, target_count: int, model: KineticModel
) -> float:
    """Return the relative SD of the targets' outcomes over plausible kinetics, per unit contrast.

    The evidence favours the kinetics under which the targets need the fewest tissues, and those
    need not be the true ones. So it is tempered here: n targets, which share their errors, count as
    sqrt(n).
    """
    alternatives = posterior.resample_tempered(target_count**-0.5, _ALTERNATIVE_COUNT)
    best_fit, *other_fits = target_model.fit_targets([posterior.point_estimate, *alternatives])
    outcomes = _get_median_outcomes(best_fit) + 1e-30
    relative_changes = [_get_median_outcomes(fit) / outcomes - 1 for fit in other_fits]
    variance = np.mean(np.square(relative_changes), axis=0).sum()
    k1 = np.concatenate(
        [np.sum(summary.probability * summary.k1_mean, axis=1) for summary in best_fit]
    )
    r1 = k1 / posterior.point_estimate.k1
    squared_contrast = np.sum(model.compute_reference_contrast(outcomes, r1) ** 2)
    return float(np.sqrt(variance / max(squared_contrast, _MIN_CONTRAST**2 * target_count)))


def _get_median_outcomes(summaries: Sequence[PosteriorSummary]) -> Array:
    """Return the median of each target's model-averaged outcome."""
    return np.concatenate([summary.averaged_quantiles[:, 1] for summary in summaries])
