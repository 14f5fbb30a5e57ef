"""Inputs that are measured in blood: arterial samples, or a blood pool in the image."""

from abc import abstractmethod
from dataclasses import replace
from typing import override

from petfit.config.request import InputFiles, Request
from petfit.config.settings import Settings
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.data.recording import BloodQuantity, Recording
from petfit.data.series import Series
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError, Remedy
from petfit.estimation.mean_tac import MeanTacFit, estimate_delay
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
from petfit.point_estimates.linear import LinearEstimator, PlasmaLinearEstimator
from petfit.preprocessing.blood.conversion import convert_recordings, get_recordings_unit
from petfit.preprocessing.blood.pool import make_pool_recordings
from petfit.preprocessing.blood.processing import process_blood
from petfit.qc.corrupt_frames import find_corrupt_region_frames
from petfit.qc.input_hypotheses import InputHypothesisTester, check_input_hypotheses
from petfit.qc.plausibility import (
    check_blood_volume,
    validate_activity_scale,
    validate_input_lag,
    validate_input_width,
)

_PARENT_FRACTION_REMEDY = Remedy(
    default="Give a table of them with --input, or give --no-metabolites if the tracer needs none.",
    bids="Add one to the scan's _blood.tsv, or give --no-metabolites if the tracer needs none.",
)


class ArrivalUnseen(Diagnostic, frozen=True):
    """The frames start after the bolus, so the delay cannot be estimated."""

    code = WarningCode.ARRIVAL_UNSEEN

    @override
    def describe(self) -> str:
        return "No frame shows the tracer arriving, so the delay is taken as 0."


class NoMetabolitesAssumed(Diagnostic, frozen=True):
    """A blood pool is used without a parent fraction."""

    code = WarningCode.PLASMA_ASSUMED

    @override
    def describe(self) -> str:
        return (
            "There is no parent fraction, so the tracer is taken to have no metabolites, as FDG "
            "has none. --no-metabolites confirms that."
        )


class BloodInput(InputModel):
    """A measured plasma input with whole blood, which has its own clock and activity unit."""

    fits_reference_column = True
    corrects_voxels = True
    error_description = "the input function's error, as the scatter of its samples showed it"

    def __init__(self, input_function: InputFunction, recordings: list[Recording]) -> None:
        """`recordings` are those that `input_function` was made from, on the files' clock."""
        self.input_function = input_function
        self.time_origin = input_function.time_origin
        self.peak = input_function.peak
        self.declared_unit = input_function.declared_unit
        self.recordings = [
            replace(recording, time=recording.time - self.time_origin) for recording in recordings
        ]

    @classmethod
    @override
    def validate_settings(cls, settings: Settings) -> None:
        if settings.has_reference_ratio and not settings.model.binds_reversibly:
            raise InputError("with trapping, give either blood or a reference, and not both.")
        if settings.named_model == "srtm":
            raise InputError("the model srtm is for a reference alone, and not for blood.")
        if settings.saved_prior and settings.saved_prior.reference:
            raise InputError("the saved prior is for a model whose input is a reference tissue.")

    @classmethod
    @override
    def create(
        cls, sources: InputSources, acquisition: Acquisition, request: Request, log: ProcessingLog
    ) -> InputModel:
        cls.validate_reference_role(sources, request.settings)
        recordings = sources.recordings
        if recordings:
            recordings = convert_recordings(recordings, acquisition, request.options, log)
        sources = sources._replace(recordings=recordings)
        recordings = cls._collect_recordings(sources, acquisition, request.settings, log)
        smooths_fraction = request.settings.parent_fraction == "smooth"
        input_function = process_blood(
            recordings, acquisition, request.options, smooths_fraction, log
        )
        return cls(input_function, recordings)

    @classmethod
    @abstractmethod
    def _collect_recordings(
        cls, sources: InputSources, acquisition: Acquisition, settings: Settings, log: ProcessingLog
    ) -> list[Recording]:
        """Return all the blood measurements, given samples that are in the tissue's unit."""

    @override
    def estimate_input(self, sample: TacSample, settings: Settings) -> InputEstimate:
        return InputEstimate(self.input_function, [])

    @override
    def estimate_delay(
        self, sample: TacSample, weights: Array, settings: Settings
    ) -> DelayEstimate:
        frames = sample.frames
        validate_input_lag(sample.mean_tac, frames, self.input_function)
        declared_delay = None if isinstance(settings.delay, str) else settings.delay
        best_delay = expected_delay = declared_delay or 0.0
        shifted_frames = replace(frames, start=frames.start - expected_delay)
        is_bolus_observed = self.input_function.is_bolus_observed(shifted_frames)
        if is_bolus_observed:
            best_delay = estimate_delay(
                sample.mean_tac, frames, self.input_function, weights, expected_delay
            )
        # A wrong clock is one of the hypotheses, so they are tested even with a declared delay.
        tester = InputHypothesisTester(
            sample.mean_tac, frames, self.input_function, best_delay, sample.data.isotope
        )
        diagnostics = check_input_hypotheses(tester, declared_delay)
        if declared_delay is not None:
            return DelayEstimate(declared_delay, diagnostics)
        if not is_bolus_observed:
            diagnostics = [*diagnostics, ArrivalUnseen()]
        return DelayEstimate(best_delay, diagnostics)

    @override
    def validate_scale(
        self, sample: TacSample, weights: Array, rate_grid: RateGrid, accept_unusual_k1: bool
    ) -> None:
        is_bolus_observed = self.input_function.is_bolus_observed(sample.frames)
        estimate, standard_error = rate_grid.estimate_amplitudes(sample.mean_tac, weights)
        if is_bolus_observed:
            _, vb_lower_bound = estimate - 2 * standard_error
            validate_input_width(vb_lower_bound, self.input_function)
        validate_activity_scale(
            estimate,
            standard_error,
            has_declared_units=bool(sample.data.unit and self.declared_unit),
            accept_unusual_k1=accept_unusual_k1,
            is_bolus_observed=is_bolus_observed,
        )

    @override
    def check_mean_fit(
        self, mean_fit: MeanTacFit, frames: Frames, accept_unusual_k1: bool
    ) -> list[Diagnostic]:
        if not self.input_function.is_bolus_observed(frames):
            return []
        return check_blood_volume(mean_fit, accept_unusual_k1)

    @override
    def make_linear_estimator(
        self, sample: TacSample, delay: float, settings: Settings
    ) -> LinearEstimator:
        return PlasmaLinearEstimator(
            sample.frames, self.input_function, sample.mean_tac, delay, settings
        )

    @property
    @override
    def saved_input_function(self) -> InputFunction:
        return self.input_function

    @property
    @override
    def plotted_series(self) -> dict[str, Series]:
        assert self.input_function.whole_blood is not None
        return {"Whole blood": self.input_function.whole_blood, "Input": self.input_function.tracer}

    @property
    @override
    def plotted_recordings(self) -> dict[str, list[Recording]]:
        return {"blood": self.recordings} if self.recordings else {}

    @override
    def describe_delay(self, delay: float) -> str:
        return f"{delay:g} s"

    @override
    def describe_methods(self, settings: Settings, delay: float, arrival_unseen: bool) -> list[str]:
        if arrival_unseen and settings.delay == "auto":
            sentence = "No frame showed the tracer arriving, so the delay was taken as 0 s."
        elif settings.has_local_delay:
            sentence = (
                f"The delay between blood and tissue was estimated for each {settings.delay}."
            )
        else:
            method = "estimated from the mean curve as" if settings.delay == "auto" else "fixed at"
            sentence = f"The delay between blood and tissue was {method} {delay:g} s."
        sentences = [sentence]
        if settings.has_reference_ratio:
            sentences.append(
                "BP_ND is the volume of distribution over that of a reference tissue, less 1."
            )
        return sentences

    @override
    def summarise(self, parameters: ScanParameters, tissue_unit: str | None) -> dict[str, str]:
        fit = parameters.mean_fit
        blood_unit = self.declared_unit or "not stated"
        return {
            "Units": f"tissue {tissue_unit or 'not stated'}, blood {blood_unit}",
            "Input": f"peaks at {self.peak:.4g} at {self.input_function.peak_time:g} s",
            "Delay": self.describe_delay(parameters.delay),
            "Mean curve": f"K1 {fit.k1:.3g} mL/cm3/min, vB {fit.vb:.3f}, V_D {fit.vd:.3g}; "
            f"the fit's relative residual is {fit.relative_residual_norm:.1%}",
        }


class ArterialInput(BloodInput):
    """Blood that was sampled from an artery."""

    @classmethod
    @override
    def needs_blood_files(cls, files: InputFiles) -> bool:
        return True

    @classmethod
    @override
    def _collect_recordings(
        cls, sources: InputSources, acquisition: Acquisition, settings: Settings, log: ProcessingLog
    ) -> list[Recording]:
        return sources.recordings


class BloodPoolInput(BloodInput):
    """Whole blood from a pool in the image, such as the aorta, with any samples to correct it."""

    @classmethod
    @override
    def needs_blood_files(cls, files: InputFiles) -> bool:
        return bool(files.blood)

    @classmethod
    @override
    def _collect_recordings(
        cls, sources: InputSources, acquisition: Acquisition, settings: Settings, log: ProcessingLog
    ) -> list[Recording]:
        samples, pool = sources.recordings, sources.pool
        assert pool is not None
        corrections = {BloodQuantity.PARENT_FRACTION, BloodQuantity.INPUT}
        is_corrected = any(recording.columns.keys() & corrections for recording in samples)
        if acquisition.has_metabolites and not is_corrected:
            if settings.outputs_vd:
                raise InputError(
                    f"{pool.name} includes metabolites, and there is no parent fraction.",
                    _PARENT_FRACTION_REMEDY,
                )
            log.add_diagnostics(NoMetabolitesAssumed())
        frames = acquisition.frames
        frame_check = find_corrupt_region_frames(pool, frames, frames.fit_mask)
        log.add_diagnostics(*frame_check.diagnostics)
        valid_frames = replace(frames, excluded_mask=~frame_check.frame_mask)
        unit = acquisition.unit or get_recordings_unit(samples)
        return make_pool_recordings(pool, valid_frames, unit, samples, log)

    @override
    def describe_methods(self, settings: Settings, delay: float, arrival_unseen: bool) -> list[str]:
        return [
            "Whole blood was taken from a pool in the image.",
            *super().describe_methods(settings, delay, arrival_unseen),
        ]
