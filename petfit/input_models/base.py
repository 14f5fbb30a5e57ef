"""The interface of an input model, in the order in which a run uses it."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from petfit.config.request import InputFiles, Request
from petfit.config.settings import Settings
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.data.recording import Recording
from petfit.data.region_tac import RegionTac
from petfit.data.series import Series
from petfit.data.tacs import TacData
from petfit.diagnostics import Diagnostic, ProcessingLog
from petfit.errors import InputError
from petfit.estimation.mean_tac import MeanTacFit
from petfit.estimation.scan_parameters import ScanParameters
from petfit.models.responses.rate_grid import RateGrid
from petfit.numerics.arrays import Array
from petfit.point_estimates.linear import LinearEstimator


class InputSources(NamedTuple):
    """The measurements from which an input can be made. The TACs are corrected for decay."""

    recordings: list[Recording]  # blood samples, as their files declare them
    reference: RegionTac | None
    pool: RegionTac | None


class TacSample(NamedTuple):
    """The part of a scan from which its input and delay are estimated."""

    data: TacData  # the whole scan
    frames: Frames  # the fitted frames
    tacs: Array  # of some usable rows; shape (sample_size, frame_count)
    mean_tac: Array  # shape (frame_count,)


class InputEstimate(NamedTuple):
    """The input function to fit with. The last two fields are as in `ReferenceParameters`."""

    input_function: InputFunction
    diagnostics: list[Diagnostic]
    two_tissue_probability: float | None = None
    error_per_contrast: float = 0.0


class DelayEstimate(NamedTuple):
    """How many seconds the tissue lags the input, with the warnings from estimating that."""

    delay: float
    diagnostics: list[Diagnostic]


class InputModel(ABC):
    """The source of one scan's input function, and all the behaviour that depends on its kind."""

    # Whether a table's reference column is fitted like its other columns.
    fits_reference_column: ClassVar[bool]
    # Whether voxels are fitted with the shared errors' most probable values removed.
    corrects_voxels: ClassVar[bool]
    # Completes "Intervals include ..." in the methods paragraph.
    error_description: ClassVar[str]

    time_origin: float  # the time of injection on the files' clock, in seconds
    peak: float  # the largest measured value of the input, in the tissue's unit
    declared_unit: str | None  # of the input's own files
    recordings: list[Recording]  # in the tissue's unit, and timed from the injection

    # Reading

    @classmethod
    @abstractmethod
    def validate_settings(cls, settings: Settings) -> None:
        """Raise an InputError if `settings` ask for something that this input cannot give."""

    @classmethod
    @abstractmethod
    def needs_blood_files(cls, files: InputFiles) -> bool:
        """Return whether blood tables are to be read: those in `files`, or else those found."""

    @classmethod
    @abstractmethod
    def create(
        cls, sources: InputSources, acquisition: Acquisition, request: Request, log: ProcessingLog
    ) -> InputModel:
        """Process the measurements in `sources` for the scan that `acquisition` describes."""

    @staticmethod
    def validate_reference_role(sources: InputSources, settings: Settings) -> None:
        """Raise an InputError unless `sources` has a reference just when `settings` expect one."""
        if (sources.reference is not None) != settings.has_reference:
            raise InputError(
                "reference_role follows from the reference that is given. Leave it out."
            )

    # Estimation and checks

    @abstractmethod
    def estimate_input(self, sample: TacSample, settings: Settings) -> InputEstimate:
        """Return the input function, which may have to be estimated from the tissue."""

    @abstractmethod
    def estimate_delay(
        self, sample: TacSample, weights: Array, settings: Settings
    ) -> DelayEstimate:
        """Return the scan's delay: that in `settings`, or else one fitted with frame `weights`."""

    @abstractmethod
    def validate_scale(
        self, sample: TacSample, weights: Array, rate_grid: RateGrid, accept_unusual_k1: bool
    ) -> None:
        """Raise an InputError if the mean TAC is implausibly large or small for this input."""

    @abstractmethod
    def check_mean_fit(
        self, mean_fit: MeanTacFit, frames: Frames, accept_unusual_k1: bool
    ) -> list[Diagnostic]:
        """Return warnings about the parameters with which the mean TAC was fitted."""

    @abstractmethod
    def make_linear_estimator(
        self, sample: TacSample, delay: float, settings: Settings
    ) -> LinearEstimator:
        """Return the graphical and linear methods for this input, at `delay` seconds."""

    # Outputs

    @property
    @abstractmethod
    def saved_input_function(self) -> InputFunction | None:
        """The input function to save as a table, or None if it is not a measurement."""

    @property
    @abstractmethod
    def plotted_series(self) -> dict[str, Series]:
        """The measured curves that a figure of the input shows, by their labels."""

    @property
    @abstractmethod
    def plotted_recordings(self) -> dict[str, list[Recording]]:
        """The recordings of each figure of samples, by the figure's key in the report."""

    @abstractmethod
    def describe_delay(self, delay: float) -> str | None:
        """Return `delay`, in seconds, as text such as "5 s", or None if no delay applies."""

    @abstractmethod
    def describe_methods(self, settings: Settings, delay: float, arrival_unseen: bool) -> list[str]:
        """Return the sentences about this input for a paper's methods section.

        `delay` is in seconds. `arrival_unseen` is true if no frame showed the tracer arriving.
        """

    @abstractmethod
    def summarise(self, parameters: ScanParameters, tissue_unit: str | None) -> dict[str, str]:
        """Return the lines "Units", "Input", "Delay" and "Mean curve" of `petfit check`.

        A line that does not apply is empty.
        """
