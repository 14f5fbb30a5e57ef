"""A reference tissue as the input.

Its kinetics are estimated from the scan, and give the virtual plasma input against which it has a
volume of distribution of 1. It shares the tissue's clock and unit, so there is no delay to
estimate, no unit to check and no blood volume to fit.
"""

from dataclasses import replace
from typing import override

import numpy as np

from petfit.config.request import InputFiles, Request
from petfit.config.settings import Settings
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.recording import Recording
from petfit.data.region_tac import RegionTac
from petfit.data.series import Series
from petfit.diagnostics import Diagnostic, ProcessingLog
from petfit.errors import InputError
from petfit.estimation.mean_tac import MeanTacFit
from petfit.estimation.reference_input import estimate_virtual_input
from petfit.estimation.scan_parameters import ScanParameters
from petfit.input_models.base import (
    DelayEstimate,
    InputEstimate,
    InputModel,
    InputSources,
    TacSample,
)
from petfit.models.responses.rate_grid import RateGrid
from petfit.numerics.arrays import Array
from petfit.point_estimates.linear import LinearEstimator, ReferenceLinearEstimator
from petfit.qc.reference_tissue import check_decay_correction, validate_uptake_observed

# If the first frame holds less than this fraction of the reference's peak, the tracer arrived after
# that frame began, and its start is taken as the time of injection.
_MAX_FRACTION_BEFORE_ARRIVAL = 0.25


class ReferenceTissueInput(InputModel):
    """The TAC of a region without specific binding, in place of blood."""

    fits_reference_column = False
    # The virtual input was chosen to fit the scan, and its errors move each tissue differently.
    corrects_voxels = False
    error_description = "the error of the input that the reference gave"

    def __init__(self, reference: RegionTac, acquisition: Acquisition) -> None:
        """`reference` is corrected for decay, and has a value for every frame of `acquisition`."""
        frames = acquisition.frames
        values = np.nan_to_num(reference.values, posinf=0, neginf=0)[frames.fit_mask]
        if not values.any():
            raise InputError(f"{reference.name} holds no activity. Give a region in the brain.")
        self.reference = reference
        self.time_origin = acquisition.injection_start or 0.0
        if abs(values[0]) < _MAX_FRACTION_BEFORE_ARRIVAL * values.max():
            self.time_origin = float(frames.start[frames.fit_mask][0])
        self.peak = np.abs(values).max()
        self.declared_unit = None
        self.recordings = []

    @classmethod
    @override
    def validate_settings(cls, settings: Settings) -> None:
        if settings.shared_k1_k2:
            raise InputError("shared_k1_k2 needs blood and two reversible tissues.")
        if settings.glucose:
            raise InputError("glucose needs blood and --config irreversible.")
        if settings.free_fraction:
            raise InputError("free_fraction needs blood and a model that maps V_D.")
        if settings.named_model not in (None, "srtm"):
            raise InputError(
                f"with a reference alone the model can only be srtm, not {settings.named_model}."
            )
        if settings.saved_prior and not settings.saved_prior.reference:
            raise InputError("the saved prior is for a model whose input is blood.")
        blood_features = {
            "the paper's presets": settings.variance == "activity" or settings.frame_value == "end",
            "a delay": settings.delay not in ("auto", 0),
            "a fixed vB": settings.fixed_vb is not None,
            "rate_constants": settings.rate_constants,
            'null_order = "blood"': settings.null_order == "blood",
        }
        for name, is_requested in blood_features.items():
            if is_requested:
                raise InputError(
                    f"{name} cannot be used with a reference tissue in place of blood."
                )

    @classmethod
    @override
    def needs_blood_files(cls, files: InputFiles) -> bool:
        return False

    @classmethod
    @override
    def create(
        cls, sources: InputSources, acquisition: Acquisition, request: Request, log: ProcessingLog
    ) -> InputModel:
        cls.validate_reference_role(sources, request.settings)
        assert sources.reference is not None
        return cls(sources.reference, acquisition)

    @override
    def estimate_input(self, sample: TacSample, settings: Settings) -> InputEstimate:
        reference_tac = self._select_fitted_frames(sample)
        validate_uptake_observed(reference_tac, sample.frames)
        diagnostics = []
        if sample.data.acquisition.is_decay_corrected is None:
            diagnostics = check_decay_correction(sample.tacs, sample.frames, sample.data.isotope)
        estimate = estimate_virtual_input(reference_tac, sample.tacs, sample.frames, settings)
        return InputEstimate(
            input_function=replace(estimate.input_function, time_origin=self.time_origin),
            diagnostics=diagnostics,
            two_tissue_probability=estimate.two_tissue_probability,
            error_per_contrast=estimate.error_per_contrast,
        )

    @override
    def estimate_delay(
        self, sample: TacSample, weights: Array, settings: Settings
    ) -> DelayEstimate:
        return DelayEstimate(0.0, [])

    @override
    def validate_scale(
        self, sample: TacSample, weights: Array, rate_grid: RateGrid, accept_unusual_k1: bool
    ) -> None:
        """Accept the scan, since `check_reference_tac` has compared it with the reference."""

    @override
    def check_mean_fit(
        self, mean_fit: MeanTacFit, frames: Frames, accept_unusual_k1: bool
    ) -> list[Diagnostic]:
        return []

    @override
    def make_linear_estimator(
        self, sample: TacSample, delay: float, settings: Settings
    ) -> LinearEstimator:
        reference_tac = self._select_fitted_frames(sample)
        return ReferenceLinearEstimator(
            sample.frames, reference_tac, sample.tacs, sample.mean_tac, settings
        )

    @property
    @override
    def saved_input_function(self) -> None:
        return None

    @property
    @override
    def plotted_series(self) -> dict[str, Series]:
        return {}

    @property
    @override
    def plotted_recordings(self) -> dict[str, list[Recording]]:
        return {}

    @override
    def describe_delay(self, delay: float) -> None:
        return None

    @override
    def describe_methods(self, settings: Settings, delay: float, arrival_unseen: bool) -> list[str]:
        one_tissue = "The reference had one tissue compartment"
        if settings.k2_prime != "auto":
            return [f"{one_tissue}, with a k2' of {settings.k2_prime:g} per minute."]
        if settings.named_model:
            return [f"{one_tissue}, whose k2' was inferred for the whole scan."]
        return [
            "The reference's own kinetics, with one or two tissue compartments, were inferred from "
            "the data."
        ]

    @override
    def summarise(self, parameters: ScanParameters, tissue_unit: str | None) -> dict[str, str]:
        fit = parameters.mean_fit
        return {
            "Units": f"tissue {tissue_unit or 'not stated'}",
            "Input": "",
            "Delay": "",
            "Mean curve": f"the fit's relative residual is {fit.relative_residual_norm:.1%}",
        }

    def _select_fitted_frames(self, sample: TacSample) -> Array:
        """Return the reference TAC's values in the frames that are fitted."""
        return self.reference.values[sample.data.frames.fit_mask]
