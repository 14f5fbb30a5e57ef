"""The parameters that all the TACs of a scan share."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.data.region_tac import RegionTac
from petfit.data.units import get_activity_factor
from petfit.estimation.mean_tac import MeanTacFit
from petfit.estimation.shared_errors import SharedErrors
from petfit.models.compiled import CompiledModel, apply_frame_factors, apply_frame_weights
from petfit.models.kinetics.base import KineticModel
from petfit.models.noise.outliers import Winsoriser
from petfit.models.priors.learned import LearnedPrior
from petfit.models.priors.rate_bounds import MinRateDistribution
from petfit.models.responses.rate_grid import RateGrid
from petfit.numerics.arrays import Array
from petfit.point_estimates.linear import LinearEstimator

# The frame weights are the user's, are estimated from the scan's residuals, or follow from counting
# statistics, which each TAC then applies to its own activity.
WeightSource = Literal["weights", "scan", "formula"]


@dataclass(frozen=True)
class ReferenceParameters:
    """A reference tissue's TAC, and what was estimated about it."""

    source: RegionTac  # with every frame
    tac: Array  # in the fitted frames
    suvr_weights: Array | None  # the seconds of each fitted frame that lie in the SUVR's window
    # These two are estimated only if the reference is the input.
    two_tissue_probability: float | None = None
    # The outcome's relative SD for each unit of `KineticModel.compute_reference_contrast`.
    error_per_contrast: float = 0.0


@dataclass(frozen=True)
class ScanParameters:
    """What is estimated once for a scan. Arrays by frame cover only the fitted frames."""

    frame_mask: Array  # which of all the scan's frames are fitted
    frames: Frames  # the fitted frames
    input_function: InputFunction
    unit: str | None  # of the tissue and the input alike
    decay_rate: float  # per second; 0 if the isotope is not known
    delay: float  # in seconds; positive if the tissue lags the input
    weights: Array  # each frame's inverse relative variance
    weight_source: WeightSource
    has_independent_noise: bool  # the TACs are too few or too unlike to share a noise profile
    # Per minute: one lower bound on the rates, for the learned prior and for least squares.
    slowest_rate: float
    rate_bounds: MinRateDistribution  # over which the standard prior averages; may be empty
    shared_errors: SharedErrors | None
    winsoriser: Winsoriser | None  # for voxels, with robust errors
    rate_grid: RateGrid
    mean_fit: MeanTacFit
    reference: ReferenceParameters | None
    linear_estimator: LinearEstimator | None  # if point estimates are requested
    # These three grow with the scan.
    usable_mask: Array  # which rows can be fitted
    delays: Array  # of each row, in seconds
    sample_tacs: Array  # of some usable rows, winsorised and aligned to `delay`

    @property
    def noise_source(self) -> str:
        """Where the sampler's noise profile comes from: `weight_source`, or "curves"."""
        if self.shared_errors and self.has_independent_noise:
            return "curves"
        return self.weight_source

    @property
    def relative_sd(self) -> Array:
        """The noise SD of each frame in the sampler's profile, over that of the median frame."""
        weights = self.weights
        if self.shared_errors and self.has_independent_noise:
            variance_model = self.shared_errors.model.variance_model
            weights = variance_model.compute_weights(self.mean_fit.predicted_tac)
        return np.sqrt(np.median(weights) / weights)

    @property
    def min_rate(self) -> float:
        """The lowest rate that the prior allows under any of its bounds, per minute."""
        return min([self.slowest_rate, *(rate for rate, _ in self.rate_bounds)])

    def winsorise_tacs(self, tacs: Array) -> Array:
        """Return `tacs`, of shape (row_count, frame_count), winsorised if errors are robust."""
        return self.winsoriser(tacs) if self.winsoriser else tacs

    def remove_row_arrays(self) -> ScanParameters:
        """Return a copy without the arrays that grow with the scan, to send with every chunk."""
        return replace(self, usable_mask=np.empty(0), delays=np.empty(0), sample_tacs=np.empty(0))

    def compile_model(
        self,
        model: KineticModel,
        delay: float,
        prior: LearnedPrior | None,
        profile: bool = True,
    ) -> CompiledModel:
        """Return `model` for this scan's frames and input, in the form that kernels read.

        Args:
            model: The kinetic model.
            delay: Of the input, in seconds.
            prior: If None, the model's custom prior, or else the standard prior with the scan's
                rate bounds.
            profile: Whether to weight the frames by the scan's noise profile, if the likelihood has
                one. Otherwise they are weighted by their durations.
        """
        if prior is None and model.custom_prior is None:
            prior = model.make_learned_prior(self.slowest_rate, self.rate_bounds)
        kbq_factor = get_activity_factor(self.unit, "kBq/mL")
        compiled = model.compile(self.frames, self.input_function, delay, prior, kbq_factor)
        has_profile = profile and model.likelihood.variance == "profile"
        return apply_frame_weights(compiled, self.weights if has_profile else self.frames.duration)

    def apply_voxel_correction(self, compiled: CompiledModel) -> CompiledModel:
        """Return `compiled` with the shared errors at their most probable values.

        A single voxel is too noisy to reveal those errors.
        """
        if self.shared_errors is None:
            return compiled
        return apply_frame_factors(compiled, self.shared_errors.voxel_correction)

    def find_prior_limited(
        self, tacs: Array, weights: Array, rate_grid: RateGrid, model: KineticModel
    ) -> Array:
        """Return a mask of the TACs that wash out too slowly for the prior's bound on the rates.

        `tacs` has shape (row_count, frame_count), and `weights` shape (frame_count,).
        """
        return model.find_prior_limited(
            tacs, weights, rate_grid, self.slowest_rate, bool(self.rate_bounds)
        )
