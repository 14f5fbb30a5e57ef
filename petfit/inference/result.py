"""The result of a fit, and the summary of what was estimated from the whole scan."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np
from msgspec import Struct, field

from petfit.config.settings import Settings
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.estimation.scan_parameters import ScanParameters
from petfit.inference.scan_analysis import ScanAnalysis
from petfit.models.priors.learned import LearnedPrior
from petfit.models.priors.rate_bounds import MinRateDistribution
from petfit.numerics.arrays import Array, Maps, flatten_order_columns
from petfit.qc.motion import MotionTrace
from petfit.spatial.local_prior import LocalPriorSummary
from petfit.spatial.regularisation import SpatialSummary

if TYPE_CHECKING:
    import pandas as pd

PriorKind = Literal["learned", "saved", "standard", "custom"]

_INDEX_COLUMN_NAMES = "ijklmn"


class NoiseProfile(Struct, frozen=True):
    """Each fitted frame's noise SD relative to the median frame's, and where it came from."""

    source: str
    relative_sd: list[float]


class MeanTacSummary(Struct, frozen=True):
    """The spectral fit of the mean TAC."""

    k1: float
    vb: float
    vd: float
    relative_residual_norm: float = field(name="misfit")


class ReferenceSummary(Struct, frozen=True, omit_defaults=True):
    """The reference tissue, and what was estimated of its kinetics."""

    name: str
    voxel_count: int | None = field(default=None, name="voxels")
    two_tissue_probability: float | None = field(default=None, name="two_tissues")
    k2_prime: dict[str, float] = {}  # per minute, for each family of point estimates
    regions: tuple[str, ...] = ()  # the labels or columns that it was made from, if named


class GpuTrial(Struct, frozen=True):
    """A GPU, and its differences from the CPU on trial voxels as fractions of their limits."""

    name: str
    library_version: str = field(name="numba-cuda")
    trial_differences: dict[str, float]


class ScanSummary(Struct, frozen=True, omit_defaults=True):
    """What was estimated from the whole scan. It is the `learned` section of run.json."""

    delay: float  # in seconds
    slowest_rate: float  # per minute
    noise_profile: NoiseProfile
    mean_tac: MeanTacSummary = field(name="mean_curve")
    fitted_frames: list[int]  # indices from 0
    rate_bounds: MinRateDistribution = field(default=(), name="bounds")
    model_discrepancy_sd: float | None = field(default=None, name="misfit")  # relative
    injection_time: float = 0.0  # in seconds on the files' clock
    motion: list[MotionTrace] = []
    reference: ReferenceSummary | None = None
    graphical_start: float | None = None  # t*, in seconds from the injection
    # A fit sets the remaining fields, and `petfit check` does not.
    prior_kind: PriorKind | None = field(default=None, name="prior")
    gpu: GpuTrial | None = None
    local_prior: LocalPriorSummary | None = None
    spatial: SpatialSummary | None = None


def summarise_scan(analysis: ScanAnalysis) -> ScanSummary:
    """Return the serialisable summary of an analysed scan, without the fields that a fit sets."""
    parameters = analysis.parameters
    mean_fit = parameters.mean_fit
    shared_errors = parameters.shared_errors
    linear_estimator = parameters.linear_estimator
    return ScanSummary(
        delay=parameters.delay,
        slowest_rate=parameters.slowest_rate,
        noise_profile=NoiseProfile(parameters.noise_source, parameters.relative_sd.tolist()),
        mean_tac=MeanTacSummary(
            k1=mean_fit.k1,
            vb=mean_fit.vb,
            vd=mean_fit.vd,
            relative_residual_norm=mean_fit.relative_residual_norm,
        ),
        fitted_frames=np.flatnonzero(parameters.frame_mask).tolist(),
        rate_bounds=parameters.rate_bounds,
        model_discrepancy_sd=round(shared_errors.model.discrepancy_sd, 5)
        if shared_errors
        else None,
        injection_time=parameters.input_function.time_origin,
        motion=analysis.qc_report.motions,
        reference=_summarise_reference(parameters),
        graphical_start=linear_estimator.start_time if linear_estimator else None,
    )


def _summarise_reference(parameters: ScanParameters) -> ReferenceSummary | None:
    """Return the serialisable summary of the scan's reference tissue, or None if it has none."""
    reference = parameters.reference
    if reference is None:
        return None
    probability = reference.two_tissue_probability
    return ReferenceSummary(
        name=reference.source.name,
        voxel_count=reference.source.voxel_count,
        two_tissue_probability=None if probability is None else round(probability, 3),
        k2_prime=parameters.linear_estimator.k2_prime if parameters.linear_estimator else {},
        regions=reference.source.region_names,
    )


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """The maps and tables of a fit, with its settings, prior and warnings.

    Each map is also an attribute, so `result.vd` is `result.maps["vd"]`.
    """

    maps: Maps
    regions: Maps | None  # columns with one row for each label, if there are labels
    stability: Maps | None = None  # columns with one row for each scan duration and region
    prior: LearnedPrior | None  # None for a custom prior
    settings: Settings
    estimates: ScanSummary
    flag_counts: dict[str, int]
    log: ProcessingLog
    seconds: dict[str, float]  # the wall time of each stage

    @property
    def learned(self) -> dict[str, Any]:
        """`estimates` as built-in types, with the keys of run.json."""
        return msgspec.to_builtins(self.estimates)

    @property
    def applied(self) -> list[str]:
        """A description of each conversion or correction that was applied to the inputs."""
        return [step.format_message() for step in self.log.steps]

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The warnings, as records."""
        return self.log.diagnostics

    @property
    def warnings(self) -> list[str]:
        """The message of each warning."""
        return [diagnostic.format_message() for diagnostic in self.diagnostics]

    @property
    def warning_codes(self) -> list[WarningCode]:
        """The code of each warning."""
        return [diagnostic.code for diagnostic in self.diagnostics]

    def to_frame(
        self, what: Literal["auto", "maps", "regions", "stability"] = "auto"
    ) -> pd.DataFrame:
        """Return the maps, the regional table or the stability table as a pandas DataFrame.

        "auto" selects the regional table if there is one, and otherwise the maps. The maps have
        one row for each voxel in the mask, whose indices are the first columns.

        Raises:
            ValueError: The fit does not have the requested table.
        """
        import pandas as pd  # slow to import

        if what == "maps" or (what == "auto" and self.regions is None):
            return pd.DataFrame(flatten_order_columns(self._tabulate_maps()))
        columns = self.stability if what == "stability" else self.regions
        if columns is None:
            raise ValueError(f"this fit has no table of {what}")
        return pd.DataFrame(flatten_order_columns(columns))

    def _tabulate_maps(self) -> Maps:
        """Return the indices and values of the voxels in the mask. Outside it, every map is 0."""
        mask = (self.maps["flags"] > 0) | (self.maps["model_probability"] != 0)
        index_columns = dict(zip(_INDEX_COLUMN_NAMES, np.argwhere(mask).T, strict=False))
        return index_columns | {name: values[mask] for name, values in self.maps.items()}

    def __getattr__(self, name: str) -> Array:
        # `self.maps` would recurse while an instance is being unpickled.
        if name not in vars(self).get("maps", ()):
            raise AttributeError(f"this fit has no map or attribute {name!r}")
        return self.maps[name]
