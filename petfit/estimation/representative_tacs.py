"""Select a few precise TACs that represent a scan, and estimate the model discrepancy from them.

The discrepancy is the SD of the model's relative error, which noise hides in any single voxel. Its
posterior is computed on a grid. The TACs share their errors, so they are not independent evidence.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from petfit.config.sampler import SamplerOptions
from petfit.config.settings import Settings
from petfit.estimation.whitening import (
    ERROR_DECOMPOSITION_DRAW_COUNT,
    WhitenedTac,
    whiten_regional_tac,
)
from petfit.jit.structs import copy_struct
from petfit.models.compiled import CompiledModel
from petfit.models.noise.covariance import ErrorModel, TacErrors
from petfit.models.priors.rate_bounds import MinRateDistribution, load_rate_bounds
from petfit.models.responses.rate_grid import RateGrid
from petfit.numerics.arrays import Array
from petfit.sampling.posterior import (
    PosteriorBatch,
    compute_total_log_evidence,
    sample_pilot_posterior,
)

# Up to this many TACs represent themselves. More are averaged in groups.
MAX_UNGROUPED_TAC_COUNT = 10
_GROUP_COUNT = 6  # few enough that their means are precise even in a small scan
# Of the median TAC's uptake. Skull and cerebrospinal fluid take up less, and are excluded.
_MIN_UPTAKE_FRACTION = 0.25
# The grid of discrepancy SDs, and its prior. Measured scans have about 0.02. Beyond the last value,
# the input's drifts would be too large to be linear, and the fit is flagged as poor instead.
_DISCREPANCY_SDS = np.array([0.0005, 0.002, 0.005, 0.01, 0.02, 0.03, 0.045])
_DISCREPANCY_PRIOR = np.array([0.15, 0.15, 0.15, 0.2, 0.2, 0.12, 0.03])
_EVIDENCE_EFFORT = 2.0  # gives each log evidence to about 0.06
_FINAL_EFFORT = 8.0  # gives each posterior mean TAC to a twentieth of its posterior SD


@dataclass(frozen=True)
class RepresentativeFit:
    """The posterior of one representative TAC under its correlated errors."""

    errors: TacErrors
    whitened: WhitenedTac
    posteriors: PosteriorBatch


@dataclass(frozen=True)
class RepresentativeTacs:
    """A scan's representative TACs, with the error model and kinetic model that fit them."""

    error_model: ErrorModel
    tac_errors: list[TacErrors]
    base_model: CompiledModel  # its rate bounds are replaced for each fit
    settings: Settings

    def compile_model(self, rate_bounds: MinRateDistribution) -> CompiledModel:
        """Return a copy of the compiled model whose prior averages over `rate_bounds`."""
        compiled = copy_struct(self.base_model)
        separates_tissues = self.settings.model.separates_tissues
        load_rate_bounds(rate_bounds, separates_tissues, compiled.prior.rate_bounds)
        return compiled

    def fit_tacs(self, rate_bounds: MinRateDistribution) -> list[RepresentativeFit]:
        """Sample each TAC's posterior precisely, with draws, under these `rate_bounds`."""
        compiled = self.compile_model(rate_bounds)
        return [
            _fit_tac(
                compiled,
                errors,
                self.error_model.discrepancy_sd,
                self.settings.sampler_options,
                effort=_FINAL_EFFORT,
                draw_count=ERROR_DECOMPOSITION_DRAW_COUNT,
            )
            for errors in self.tac_errors
        ]


def remove_low_uptake_tacs(tacs: Array, weights: Array) -> Array:
    """Return the rows of `tacs` except those whose uptake is far below the median.

    Uptake is a TAC's inner product with the mean TAC, using the frames' `weights`.
    """
    uptake = tacs @ (weights * tacs.mean(axis=0))
    return tacs[uptake >= min(_MIN_UPTAKE_FRACTION * np.median(uptake), uptake.max())]


def select_representative_tacs(tacs: Array, weights: Array) -> Array:
    """Return the rows of `tacs` if they are few, or else the means of groups of similar uptake.

    TACs of low uptake are omitted. Uptake is measured along the mean TAC, so the noise that sorted
    a voxel into its group changes that group's amplitude and not its shape.
    """
    tissue_tacs = remove_low_uptake_tacs(tacs, weights)
    if len(tacs) <= MAX_UNGROUPED_TAC_COUNT:
        return tissue_tacs
    uptake = tissue_tacs @ (weights * tacs.mean(axis=0))
    sorted_tacs = tissue_tacs[np.argsort(uptake, kind="stable")]
    groups = np.array_split(sorted_tacs, min(_GROUP_COUNT, len(sorted_tacs)))
    return np.array([group.mean(axis=0) for group in groups])


def make_representative_tacs(
    tacs: Array, error_model: ErrorModel, rate_grid: RateGrid, delay: float, settings: Settings
) -> RepresentativeTacs:
    """Prepare `tacs` for fitting, and estimate the discrepancy SD of their `error_model`.

    `tacs` has shape (tac_count, frame_count), and `delay` is in seconds. They are always fitted
    with the standard prior and normal errors, whatever `settings` selects for the scan.
    """
    likelihood = settings.model.likelihood._replace(errors="normal", variance="profile")
    model = replace(settings.model, custom_prior=None, likelihood=likelihood)
    base_model = model.compile(error_model.variance_model.frames, error_model.input_function, delay)
    representatives = RepresentativeTacs(
        error_model=error_model,
        tac_errors=[error_model.estimate_tac_errors(tac, rate_grid, delay) for tac in tacs],
        base_model=base_model,
        settings=settings,
    )
    discrepancy_sd = estimate_discrepancy_sd(
        representatives.compile_model(model.rate_bound_prior),
        representatives.tac_errors,
        settings.sampler_options,
    )
    return replace(representatives, error_model=replace(error_model, discrepancy_sd=discrepancy_sd))


def estimate_discrepancy_sd(
    compiled: CompiledModel, tac_errors: list[TacErrors], options: SamplerOptions
) -> float:
    """Return the posterior root mean square of the model discrepancy's SD, given a few TACs.

    That value gives the error covariance averaged over the posterior.
    """

    def compute_log_evidence(errors: TacErrors, discrepancy_sd: float) -> float:
        fit = _fit_tac(compiled, errors, discrepancy_sd, options, effort=_EVIDENCE_EFFORT)
        return compute_total_log_evidence(fit.posteriors.summary)[0]

    log_evidence = np.array(
        [[compute_log_evidence(errors, sd) for errors in tac_errors] for sd in _DISCREPANCY_SDS]
    )
    # The TACs have independent noise but the same discrepancy, so n of them count as about sqrt(n).
    tempered_log_evidence = log_evidence.sum(axis=1) / np.sqrt(len(tac_errors))
    posterior = softmax(np.log(_DISCREPANCY_PRIOR) + tempered_log_evidence)
    return float(np.sqrt(posterior @ _DISCREPANCY_SDS**2))


def _fit_tac(
    compiled: CompiledModel,
    errors: TacErrors,
    discrepancy_sd: float,
    options: SamplerOptions,
    *,
    effort: float,
    draw_count: int = 0,
) -> RepresentativeFit:
    """Whiten the TAC in `errors`, and sample its posterior."""
    min_rate = float(np.exp(compiled.prior.rate_bounds.log_min_rate[0]))
    whitened = whiten_regional_tac(compiled, errors, discrepancy_sd)
    posteriors = sample_pilot_posterior(
        whitened.compiled,
        whitened.tac[None],
        options,
        min_rate,
        effort=effort,
        draw_count=draw_count,
    )
    return RepresentativeFit(errors, whitened, posteriors)
