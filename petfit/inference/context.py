"""What a worker needs to fit any of a scan's TACs: the settings, and a model for each delay."""

from dataclasses import dataclass

import numpy as np

from petfit.config.sampler import SamplerOptions
from petfit.config.settings import Settings
from petfit.data.estimate import Estimate
from petfit.estimation.scan_parameters import ScanParameters
from petfit.inference.scan_analysis import ScanAnalysis
from petfit.models.compiled import CompiledModel
from petfit.models.priors.learned import LearnedPrior
from petfit.models.priors.local import RetentionKnots
from petfit.models.responses.rate_grid import RateGrid, make_rate_grid
from petfit.numerics.arrays import Array
from petfit.qc.flags import Flag
from petfit.spatial.wavelet_denoising import ComponentRescaling


@dataclass(frozen=True)
class DelayModel:
    """The kinetic model at one delay, in the forms that the samplers and least squares take."""

    delay: float  # in seconds
    weights: Array  # of the fitted frames, in least squares
    rate_grid: RateGrid
    compiled: CompiledModel


@dataclass(frozen=True, kw_only=True)
class FitContext:
    """The state that all of a scan's TACs are fitted with. It is sent with every chunk."""

    parameters: ScanParameters
    settings: Settings
    sampler_options: SamplerOptions  # these apply, not those in `settings`
    scan_flags: Flag  # set in every fitted row
    delay_models: dict[float, DelayModel]  # by delay in seconds
    has_independent_noise: bool  # each TAC has its own error model, as a regional TAC does
    rescaling: ComponentRescaling | None = None  # if the TACs were spatially denoised
    # Moves probability to higher orders whose extra tissue is undetectable; rows sum to 1.
    order_transitions: Array | None = None
    reference_vd: Estimate | None = None  # if V_D is divided by it to give BP_ND

    @property
    def scan_model(self) -> DelayModel:
        """The model at the delay that was estimated for the whole scan."""
        return self.delay_models[self.parameters.delay]


def make_regional_context(
    analysis: ScanAnalysis, settings: Settings, delays: Array, reference_vd: Estimate | None = None
) -> FitContext:
    """Return a context that fits regional TACs with these `delays`, in seconds, on the CPU.

    It has no learned prior, since a prior for single voxels does not suit a mean of many.
    """
    return FitContext(
        parameters=analysis.parameters,
        settings=settings,
        sampler_options=settings.sampler_options.derive(device="cpu"),
        scan_flags=analysis.qc_report.scan_flags,
        delay_models=make_delay_models(analysis.parameters, settings, delays, prior=None),
        has_independent_noise=True,
        reference_vd=reference_vd,
    )


def make_delay_models(
    parameters: ScanParameters,
    settings: Settings,
    delays: Array,
    prior: LearnedPrior | None,
    knots: RetentionKnots | None = None,
) -> dict[float, DelayModel]:
    """Build a model for the scan's delay and for each distinct value of `delays`, in seconds.

    Without a `prior`, the models have the standard or the custom one. `knots` are those of the
    local prior, if there is one.
    """
    # The counting formula is applied to each TAC later, so it gives the scan no noise profile.
    has_noise_profile = parameters.weight_source != "formula"
    delay_models = {}
    for delay in {parameters.delay, *np.unique(delays).tolist()}:
        compiled = parameters.compile_model(settings.model, delay, prior, has_noise_profile)
        if knots is not None:
            compiled.prior.knots = knots
        rate_grid = make_rate_grid(parameters.frames, parameters.input_function, delay)
        delay_models[delay] = DelayModel(
            delay=delay, weights=parameters.weights, rate_grid=rate_grid, compiled=compiled
        )
    return delay_models
