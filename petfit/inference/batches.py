"""Batches of TACs, and their division into groups that one call of a sampler can fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from petfit.config.sampler import SamplerOptions
from petfit.data.tacs import find_usable_tacs
from petfit.estimation.scan_parameters import ScanParameters
from petfit.estimation.whitening import (
    ERROR_DECOMPOSITION_DRAW_COUNT,
    WhitenedTac,
    whiten_regional_tac,
)
from petfit.inference.context import DelayModel, FitContext
from petfit.models.compiled import CompiledModel, apply_frame_weights, apply_linear_transform
from petfit.models.noise.outliers import fit_robust_spectrum
from petfit.models.noise.variance_profile import compute_counting_variance
from petfit.numerics.arrays import Array
from petfit.sampling.posterior import PosteriorBatch, sample_posterior
from petfit.sampling.shared_proposal.sampler import (
    DrawRequest,
    can_share_proposals,
    sample_with_shared_proposals,
)


@dataclass(frozen=True)
class TacBatch:
    """The inputs of a fit that vary by TAC. The first axis of every array is the rows."""

    tacs: Array  # with all frames, fitted or not
    delays: Array  # in seconds
    # These two come from spatial denoising, if it was requested.
    denoised_components: Array | None = None
    noise_reduction_levels: Array | None = None
    local_factors: Array | None = None  # of the local prior, at each of its knots

    def select(self, rows: Array | slice) -> TacBatch:
        """Return a batch of only these rows, given as indices or a slice."""
        arrays = {name: array for name, array in vars(self).items() if array is not None}
        return TacBatch(**{name: array[rows] for name, array in arrays.items()})

    def find_usable_rows(self, parameters: ScanParameters) -> Array:
        """Return a mask of the rows whose TACs are finite and non-zero in the fitted frames."""
        return find_usable_tacs(self.tacs[:, parameters.frame_mask], parameters.input_function.peak)

    def sort_by_model(self, row_indices: Array) -> Array:
        """Stably sort `row_indices` by delay and noise reduction level, which set a row's model."""
        keys = (self.noise_reduction_levels, self.delays)
        return row_indices[np.lexsort([key[row_indices] for key in keys if key is not None])]


@dataclass(frozen=True, kw_only=True)
class SamplerInput:
    """TACs and their model, after the winsorisation, denoising or whitening that applies."""

    compiled: CompiledModel
    tacs: Array  # shape (row_count, fitted_frame_count)
    min_rate: float  # per minute
    local_factors: Array | None = None
    whitened: WhitenedTac | None = None  # if there is one TAC, whose likelihood has shared errors

    def sample(self, options: SamplerOptions, draw_request: DrawRequest) -> PosteriorBatch:
        """Sample the posteriors, sharing proposals between similar TACs where that is possible.

        The draws go to the request's callback. The result is sure to hold them too only if the
        TAC is whitened.
        """
        if can_share_proposals(self.compiled, len(self.tacs), options):
            return sample_with_shared_proposals(
                self.compiled,
                self.tacs,
                options,
                self.min_rate,
                local_factors=self.local_factors,
                draw_request=draw_request,
            )
        draw_count = draw_request.count
        if self.whitened:
            draw_count = max(draw_count, ERROR_DECOMPOSITION_DRAW_COUNT)
        posteriors = self.sample_individually(options, draw_count)
        draw_request.callback(np.arange(len(self.tacs)), posteriors.draws)
        return posteriors

    def sample_individually(self, options: SamplerOptions, draw_count: int = 0) -> PosteriorBatch:
        """Sample each TAC's posterior by itself, and keep `draw_count` draws of each order."""
        return sample_posterior(
            self.compiled,
            self.tacs,
            options,
            self.min_rate,
            draw_count=draw_count,
            local_factors=self.local_factors,
        )

    def compute_residuals(self, posteriors: PosteriorBatch) -> Array:
        """Return `tacs` minus the posterior mean TACs, with any whitening undone."""
        if self.whitened:
            return self.whitened.invert_whitening(self.whitened.compute_residual(posteriors))[None]
        return self.tacs - posteriors.predicted_tacs


class TacGroup(NamedTuple):
    """The usable rows of a batch that share one model."""

    row_indices: Array  # in the batch
    measured_tacs: Array  # in the fitted frames
    delay_model: DelayModel
    sampler_input: SamplerInput


def group_by_model(context: FitContext, batch: TacBatch) -> Iterator[TacGroup]:
    """Yield the batch's usable rows in groups, each of which one call of a sampler can fit."""
    usable_indices = np.flatnonzero(batch.find_usable_rows(context.parameters))
    batch = batch.select(usable_indices)
    tacs = np.ascontiguousarray(batch.tacs[:, context.parameters.frame_mask], float)
    for member_indices, delay_model in _partition_rows(context, batch):
        measured_tacs = tacs[member_indices]
        if context.has_independent_noise:
            if _uses_counting_variance(context):
                delay_model = _apply_counting_variance(context, delay_model, measured_tacs[0])
            sampler_input = _make_regional_input(context, delay_model, measured_tacs)
        else:
            members = batch.select(member_indices)
            sampler_input = _make_voxel_input(context, delay_model, measured_tacs, members)
        yield TacGroup(
            row_indices=usable_indices[member_indices],
            measured_tacs=measured_tacs,
            delay_model=delay_model,
            sampler_input=sampler_input,
        )


def _partition_rows(context: FitContext, batch: TacBatch) -> Iterator[tuple[Array, DelayModel]]:
    """Yield the indices of the rows with each delay and noise reduction level, and their model.

    A TAC whose error model depends on its own values is yielded alone.
    """
    has_tac_specific_errors = context.has_independent_noise and (
        _uses_counting_variance(context)
        or context.parameters.shared_errors is not None
        or context.settings.errors == "robust"
    )
    levels = batch.noise_reduction_levels
    if levels is None:
        levels = np.zeros(len(batch.tacs), int)
    for delay, level in set(zip(batch.delays.tolist(), levels.tolist(), strict=True)):
        row_indices = np.flatnonzero((batch.delays == delay) & (levels == level))
        groups = row_indices[:, None] if has_tac_specific_errors else row_indices[None]
        for group_indices in groups:
            yield group_indices, context.delay_models[delay]


def _uses_counting_variance(context: FitContext) -> bool:
    """Return whether a regional TAC's noise profile comes from the counting-statistics formula."""
    return context.parameters.weight_source == "formula" and context.settings.variance == "profile"


def _apply_counting_variance(
    context: FitContext, delay_model: DelayModel, tac: Array
) -> DelayModel:
    """Return the model with frame weights from the counting statistics of `tac`.

    The formula takes a smooth fit, since weights from the noisy values would favour low ones.
    """
    frames = context.parameters.frames
    smooth_tac = delay_model.rate_grid.fit_spectrum(tac, frames.duration).predicted_tac
    activity = smooth_tac if smooth_tac.any() else np.ones(len(tac))
    weights = 1 / compute_counting_variance(activity, frames, context.parameters.decay_rate)
    compiled = apply_frame_weights(delay_model.compiled, weights)
    return replace(delay_model, weights=weights, compiled=compiled)


def _make_regional_input(context: FitContext, delay_model: DelayModel, tacs: Array) -> SamplerInput:
    """Whiten or winsorise regional TACs. If either applies, `tacs` has only one row."""
    parameters = context.parameters
    is_robust = context.settings.errors == "robust"
    if parameters.shared_errors:
        error_model = parameters.shared_errors.model
        errors = error_model.estimate_tac_errors(tacs[0], delay_model.rate_grid, delay_model.delay)
        if not is_robust:
            errors = replace(errors, tac=tacs[0])  # undoes the winsorisation
        whitened = whiten_regional_tac(delay_model.compiled, errors, error_model.discrepancy_sd)
        return SamplerInput(
            compiled=whitened.compiled,
            tacs=whitened.tac[None],
            min_rate=parameters.min_rate,
            whitened=whitened,
        )
    if is_robust:
        robust_fit = fit_robust_spectrum(tacs[0], delay_model.weights, delay_model.rate_grid)
        tacs = robust_fit.cleaned_tac[None]
    return SamplerInput(compiled=delay_model.compiled, tacs=tacs, min_rate=parameters.min_rate)


def _make_voxel_input(
    context: FitContext, delay_model: DelayModel, tacs: Array, batch: TacBatch
) -> SamplerInput:
    """Denoise or winsorise voxels' TACs. `batch` has the same rows as `tacs`."""
    parameters = context.parameters
    compiled = parameters.apply_voxel_correction(delay_model.compiled)
    if context.rescaling:
        assert batch.denoised_components is not None and batch.noise_reduction_levels is not None
        level = batch.noise_reduction_levels[0]
        return SamplerInput(
            compiled=apply_linear_transform(compiled, context.rescaling.compute_matrix(level)),
            tacs=context.rescaling.reconstruct_tacs(tacs, batch.denoised_components, level),
            min_rate=parameters.min_rate,
        )
    return SamplerInput(
        compiled=compiled,
        tacs=parameters.winsorise_tacs(tacs),
        min_rate=parameters.min_rate,
        local_factors=batch.local_factors,
    )
