"""Check a scan, and estimate the parameters that all its TACs share.

Checks and estimates alternate, because each check needs the estimates before it, and protects those
after it. Input that cannot be fitted is refused here, before any output is touched.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from petfit.config.settings import Settings
from petfit.data.input_function import InputFunction
from petfit.data.tacs import TacData
from petfit.diagnostics import Diagnostic
from petfit.errors import InputError, prefix_errors
from petfit.estimation.local_delay import align_tacs, estimate_local_delays
from petfit.estimation.mean_tac import fit_mean_tac
from petfit.estimation.rate_bounds import estimate_rate_bounds
from petfit.estimation.scan_parameters import ReferenceParameters, ScanParameters, WeightSource
from petfit.execution.threads import run_concurrently
from petfit.input_models.base import InputModel, TacSample
from petfit.io.dataset import Dataset
from petfit.models.kinetics.base import WashoutData
from petfit.models.noise.log_variance import make_default_variance_model
from petfit.models.noise.outliers import Winsoriser, fit_winsoriser
from petfit.models.noise.variance_profile import (
    MIN_PROFILE_TAC_COUNT,
    compute_counting_variance,
    estimate_variance_profile,
    make_subspace_decomposition,
)
from petfit.models.responses.rate_grid import RateGrid, make_rate_grid
from petfit.numerics.arrays import Array, limit_blas_threads
from petfit.point_estimates.reference import compute_suvr_weights
from petfit.preprocessing.decay import get_decay_constant
from petfit.qc.corrupt_frames import find_corrupt_frames, find_corrupt_region_frames
from petfit.qc.motion import assess_motion
from petfit.qc.plausibility import check_mean_fit, compute_mean_tac, validate_mask_activity
from petfit.qc.reference_tissue import check_reference_tac
from petfit.qc.report import QcReport


class ScanAnalysis(NamedTuple):
    """A scan that is ready to be fitted."""

    tacs: TacData
    parameters: ScanParameters
    qc_report: QcReport
    input_model: InputModel


class _Estimated[T](NamedTuple):
    value: T
    diagnostics: list[Diagnostic]


class _ScanInput(NamedTuple):
    input_function: InputFunction
    reference: ReferenceParameters | None
    diagnostics: list[Diagnostic]


class _NoiseProfile(NamedTuple):
    weights: Array
    source: WeightSource
    winsoriser: Winsoriser | None = None


def analyse_dataset(dataset: Dataset) -> ScanAnalysis:
    """Load a dataset's TACs and analyse them, naming its files in any InputError.

    A blood volume that the settings fix is subtracted from the returned TACs.
    """
    tacs = dataset.load_tacs()
    request = dataset.request
    with prefix_errors(dataset.label):
        analysis = analyse_scan(
            tacs, dataset.input_model, request.settings, request.options.unusual_k1
        )
    if request.settings.fixed_vb:
        return _subtract_fixed_vb(analysis, request.settings.fixed_vb)
    return analysis


def analyse_scan(
    tacs: TacData, input_model: InputModel, settings: Settings, accept_unusual_k1: bool = False
) -> ScanAnalysis:
    """Check a scan, and estimate its input, delay, noise profile, rate bounds and shared errors.

    Args:
        tacs: The scan, which is returned unchanged.
        input_model: The source of its input function.
        settings: The model that is to be fitted.
        accept_unusual_k1: Whether to accept a K1 that suggests an error of units.

    Raises:
        InputError: The scan cannot be fitted with this input and these settings.
    """
    with limit_blas_threads():
        if tacs.downsampled_frames:
            validate_mask_activity(tacs.downsampled_frames, tacs.frames, tacs.frames.fit_mask)
        frame_mask, diagnostics = _select_valid_frames(tacs)
        valid_tacs = tacs.exclude_frames(frame_mask)
        parameters, motion = run_concurrently(
            lambda: _estimate_scan_parameters(valid_tacs, input_model, settings, accept_unusual_k1),
            lambda: assess_motion(valid_tacs, frame_mask),
        )
    qc_report = QcReport(
        diagnostics=[*diagnostics, *motion.diagnostics, *parameters.diagnostics],
        motions=motion.motions,
        motion_affected_indices=motion.affected_indices,
    )
    return ScanAnalysis(tacs, parameters.value, qc_report, input_model)


def _select_valid_frames(tacs: TacData) -> _Estimated[Array]:
    """Return a mask of the frames that are corrupt neither in the scan nor in its reference."""
    frame_mask, diagnostics = find_corrupt_frames(tacs)
    if tacs.reference is None:
        return _Estimated(frame_mask, diagnostics)
    reference_check = find_corrupt_region_frames(tacs.reference, tacs.frames, frame_mask)
    return _Estimated(reference_check.frame_mask, diagnostics + reference_check.diagnostics)


def _estimate_scan_parameters(
    tacs: TacData, input_model: InputModel, settings: Settings, accept_unusual_k1: bool
) -> _Estimated[ScanParameters]:
    """Estimate the input, delay, noise profile and rate bounds from a sample of `tacs`.

    The result also holds the warnings of each step. The arguments are those of `analyse_scan`.
    """
    usable_mask = tacs.find_usable_rows(input_model.peak)
    _validate_domain(tacs, usable_mask, settings)
    sample_rows = tacs.select_sample_rows(usable_mask)
    sample = _take_sample(tacs, sample_rows, settings)
    frames = sample.frames
    decay_rate = get_decay_constant(tacs.isotope) if tacs.isotope else 0.0
    has_independent_noise = tacs.domain.is_regional or len(sample.tacs) < MIN_PROFILE_TAC_COUNT
    noise = _make_initial_noise_profile(sample, decay_rate, settings)

    input_function, reference, input_diagnostics = _estimate_input(sample, input_model, settings)

    delay_weights = noise.weights
    if has_independent_noise and settings.has_shared_errors:
        # The noise will be learned, so neither the isotope nor declared weights may set the delay.
        delay_weights = make_default_variance_model(frames).compute_weights(sample.mean_tac)
    delay, delay_diagnostics = input_model.estimate_delay(sample, delay_weights, settings)
    rate_grid = make_rate_grid(frames, input_function, delay)
    delays = np.broadcast_to(delay, len(usable_mask))
    if settings.has_local_delay:
        delays = estimate_local_delays(
            tacs, usable_mask, input_function, frames, noise.weights, delay, settings
        )
        aligned_tacs = align_tacs(
            sample.tacs, delays[sample_rows], frames, input_function, noise.weights, delay
        )
        sample = sample._replace(tacs=aligned_tacs, mean_tac=aligned_tacs.mean(axis=0))
    input_model.validate_scale(sample, noise.weights, rate_grid, accept_unusual_k1)

    linear_estimator = None
    if settings.point_estimates:
        linear_estimator = input_model.make_linear_estimator(sample, delay, settings)

    sample_tacs = sample.tacs
    if settings.fixed_vb:
        sample_tacs = _subtract_blood_volume(sample_tacs, rate_grid.blood_tac, settings.fixed_vb)
    if not has_independent_noise:
        noise = _refine_noise_profile(noise, sample_tacs, rate_grid, settings)
    if noise.winsoriser:
        sample_tacs = noise.winsoriser(sample_tacs)

    bounds = estimate_rate_bounds(
        WashoutData(sample_tacs, frames, noise.weights, rate_grid, ()),
        input_function,
        delay,
        settings,
        has_independent_noise=has_independent_noise,
        corrects_voxels=input_model.corrects_voxels,
    )
    spectrum_min_rate = settings.model.get_spectrum_min_rate(bounds.slowest_rate)
    mean_fit = fit_mean_tac(sample.mean_tac, noise.weights, rate_grid, spectrum_min_rate)

    parameters = ScanParameters(
        frame_mask=tacs.frames.fit_mask,
        frames=frames,
        input_function=input_function,
        unit=tacs.unit or input_model.declared_unit,
        decay_rate=decay_rate,
        delay=delay,
        weights=noise.weights,
        weight_source=noise.source,
        has_independent_noise=has_independent_noise,
        slowest_rate=bounds.slowest_rate,
        rate_bounds=bounds.rate_bounds,
        shared_errors=bounds.shared_errors,
        winsoriser=noise.winsoriser,
        rate_grid=rate_grid,
        mean_fit=mean_fit,
        reference=reference,
        linear_estimator=linear_estimator,
        usable_mask=usable_mask,
        delays=delays,
        sample_tacs=sample_tacs,
    )
    diagnostics = [
        *input_diagnostics,
        *delay_diagnostics,
        *input_model.check_mean_fit(mean_fit, frames, accept_unusual_k1),
        *bounds.diagnostics,
        *check_mean_fit(mean_fit),
    ]
    return _Estimated(parameters, diagnostics)


def _validate_domain(tacs: TacData, usable_mask: Array, settings: Settings) -> None:
    """Raise an InputError if the scan lacks the regions or neighbours that `settings` need."""
    domain = tacs.domain
    is_short_list = domain.row_names is not None and len(usable_mask) < MIN_PROFILE_TAC_COUNT
    has_regions = domain.is_regional or is_short_list or tacs.labels is not None
    if settings.shared_k1_k2 and not has_regions:
        raise InputError("--shared-k1-k2 is for regions. Give --labels.")
    if settings.spatial:
        domain.validate_neighbours()
    if settings.spatial and np.count_nonzero(usable_mask) < MIN_PROFILE_TAC_COUNT:
        raise InputError(
            f"spatial needs {MIN_PROFILE_TAC_COUNT} voxels to measure the noise. Use a larger mask."
        )


def _take_sample(tacs: TacData, row_indices: Array, settings: Settings) -> TacSample:
    """Return the TACs at `row_indices` in the fitted frames, with those frames and their mean."""
    frame_mask = tacs.frames.fit_mask
    frames = replace(
        tacs.frames.select(frame_mask), is_sampled_at_end=settings.frame_value == "end"
    )
    sample_tacs = tacs.values[row_indices][:, frame_mask].astype(float)
    return TacSample(tacs, frames, sample_tacs, compute_mean_tac(sample_tacs))


def _estimate_input(sample: TacSample, input_model: InputModel, settings: Settings) -> _ScanInput:
    """Check any reference tissue, and get the input function, which may depend on it."""
    region = sample.data.reference
    if region is None:
        estimate = input_model.estimate_input(sample, settings)
        return _ScanInput(estimate.input_function, None, estimate.diagnostics)
    reference_tac = region.values[sample.data.frames.fit_mask]
    diagnostics = check_reference_tac(region, reference_tac, sample.tacs, sample.frames)
    suvr_weights = None
    if settings.suvr:
        suvr_weights = compute_suvr_weights(sample.frames, settings.suvr, input_model.time_origin)
    estimate = input_model.estimate_input(sample, settings)
    reference = ReferenceParameters(
        source=region,
        tac=reference_tac,
        suvr_weights=suvr_weights,
        two_tissue_probability=estimate.two_tissue_probability,
        error_per_contrast=estimate.error_per_contrast,
    )
    return _ScanInput(estimate.input_function, reference, diagnostics + estimate.diagnostics)


def _make_initial_noise_profile(
    sample: TacSample, decay_rate: float, settings: Settings
) -> _NoiseProfile:
    """Return the user's frame weights, or else those of counting statistics."""
    if sample.frames.weight is not None and settings.variance == "profile":
        return _NoiseProfile(sample.frames.weight, "weights")
    variance = compute_counting_variance(sample.mean_tac, sample.frames, decay_rate)
    return _NoiseProfile(1 / variance, "formula")


def _refine_noise_profile(
    noise: _NoiseProfile, sample_tacs: Array, rate_grid: RateGrid, settings: Settings
) -> _NoiseProfile:
    """Estimate the frames' variances and outliers from voxels that share a noise profile."""
    if noise.source == "formula" and settings.variance == "profile":
        variance = estimate_variance_profile(sample_tacs, rate_grid.columns, 1 / noise.weights)
        noise = _NoiseProfile(1 / variance, "scan")
    if settings.errors != "robust":
        return noise
    decomposition = make_subspace_decomposition(rate_grid.columns, noise.weights)
    return noise._replace(winsoriser=fit_winsoriser(sample_tacs, decomposition))


def _subtract_blood_volume(tacs: Array, blood_tac: Array, vb: float) -> Array:
    """Return the tissue's part of `tacs`, of which the fraction `vb` is blood."""
    return (tacs - (vb * blood_tac).astype(tacs.dtype)) / (1 - vb)


def _subtract_fixed_vb(analysis: ScanAnalysis, vb: float) -> ScanAnalysis:
    """Subtract the blood from every usable TAC and from the reference, so that no vB is fitted."""
    tacs, parameters = analysis.tacs, analysis.parameters
    fitted_frames = tacs.frames.select(parameters.frame_mask)
    blood_tac = parameters.input_function.compute_blood_tac(fitted_frames, parameters.delay)
    values = tacs.values.copy()
    fitted_cells = np.ix_(parameters.usable_mask, parameters.frame_mask)
    values[fitted_cells] = _subtract_blood_volume(values[fitted_cells], blood_tac, vb)
    if reference := parameters.reference:
        reference_values = reference.source.values.copy()
        reference_values[parameters.frame_mask] = _subtract_blood_volume(
            reference.tac, blood_tac, vb
        )
        source = replace(reference.source, values=reference_values)
        parameters = replace(parameters, reference=replace(reference, source=source))
    return analysis._replace(tacs=replace(tacs, values=values), parameters=parameters)
