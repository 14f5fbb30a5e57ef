"""Everything that a preset, a settings file or an option may choose.

The field names are the public keys of a settings file. The defaults are in `configs/default.toml`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from petfit.config.effects import Affects
from petfit.config.sampler import (
    DeviceName,
    McmcSettings,
    SamplerName,
    SamplerOptions,
    SmcPriorSettings,
    SmcSettings,
)
from petfit.models.kinetics.base import VB, KineticModel, LikelihoodOptions
from petfit.models.kinetics.reference import ReferenceReversible, ReferenceTrapping
from petfit.models.kinetics.reversible import Reversible
from petfit.models.kinetics.trapping import Trapping
from petfit.models.parameters import MAX_RATE_BOUND, MIN_RATE
from petfit.models.priors.custom import CustomPrior
from petfit.models.priors.learned import LearnedPrior

MAX_DELAY_SECONDS = 600  # no blood takes longer to arrive, so beyond it the clocks differ
_MAX_GLUCOSE_MMOL_PER_L = 35  # a higher value is in mg/dL

# The reference tissue is absent, is the input, or has the V_D by which the outcome is divided.
ReferenceRole = Literal["none", "input", "ratio"]
_Odds = Annotated[float, Meta(ge=0, le=1e12)]
_OrderOdds = Annotated[tuple[_Odds, ...], Meta(min_length=3, max_length=4)]
_DelaySeconds = Annotated[float, Meta(ge=-MAX_DELAY_SECONDS, le=MAX_DELAY_SECONDS)]
_ClockSeconds = Annotated[float, Meta(ge=-86_400, le=172_800)]
_StartSeconds = Annotated[float, Meta(ge=0, le=86_400)]
_RateBound = Annotated[float, Meta(ge=MIN_RATE, le=MAX_RATE_BOUND)]  # per minute
_K2Prime = Annotated[float, Meta(ge=0.005, le=3)]  # per minute
_BloodVolume = Annotated[float, Meta(ge=0, le=0.5)]
_FreeFraction = Annotated[float, Meta(ge=1e-5, le=1)]
_Glucose = Annotated[float, Meta(ge=0.5, le=_MAX_GLUCOSE_MMOL_PER_L)]
_LumpedConstant = Annotated[float, Meta(ge=0.1, le=3)]

# The kinetic model without and with trapping, for each role of the reference.
_KINETIC_MODELS: dict[ReferenceRole, tuple[type[KineticModel], type[KineticModel]]] = {
    "none": (Reversible, Trapping),
    "ratio": (Reversible, Trapping),
    "input": (ReferenceReversible, ReferenceTrapping),
}


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """The model, the sampler and the optional outputs of a fit. `docs/settings.md` has each key.

    What only one kind of input allows is checked by `InputModel.validate_settings`.
    """

    frame_value: Annotated[Literal["mean", "end"], Affects.MODEL]
    blood_volume: Annotated[bool, Affects.MODEL]
    variance: Annotated[Literal["profile", "activity"], Affects.MODEL]
    errors: Annotated[Literal["robust", "t", "normal"], Affects.MODEL]
    delay: Annotated[Literal["auto", "voxel", "region"] | _DelaySeconds, Affects.THIS_RUN]
    parent_fraction: Annotated[Literal["smooth", "linear"], Affects.MODEL]
    trapping: Annotated[bool, Affects.MODEL]
    prior: Annotated[Literal["learned", "standard"] | CustomPrior, Affects.MODEL]
    slowest_rate: Annotated[Literal["auto"] | _RateBound, Affects.MODEL]
    order_prior: Annotated[_OrderOdds, Affects.MODEL]
    null_order: Annotated[Literal["off", "blood", "nothing"], Affects.MODEL]
    spatial: Annotated[bool, Affects.THIS_RUN]
    vd_statistic: Annotated[Literal["median", "mean"], Affects.REGIONAL_RESULTS]
    point_estimates: Annotated[bool, Affects.THIS_RUN]
    graphical_start: Annotated[Literal["auto", "linear"] | _StartSeconds, Affects.THIS_RUN]
    graphical_vb: Annotated[_BloodVolume, Affects.THIS_RUN]
    rate_constants: Annotated[bool, Affects.THIS_RUN]
    compare_errors: Annotated[bool, Affects.THIS_RUN]
    sampler: Annotated[SamplerName, Affects.THIS_RUN]
    effort: Annotated[float, Meta(ge=0.25, le=50), Affects.THIS_RUN]
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1), Affects.THIS_RUN]
    smc: Annotated[SmcSettings, Affects.STUDY_PRIOR]  # the pilot fits of the prior use it
    mcmc: Annotated[McmcSettings, Affects.THIS_RUN]
    smc_prior: Annotated[SmcPriorSettings, Affects.THIS_RUN]
    device: Annotated[DeviceName, Affects.SCAN_SPECIFIC] = "cpu"
    shared_errors: Annotated[bool, Affects.MODEL] = False
    distinct_tissues: Annotated[bool, Affects.MODEL] = False
    local_prior: Annotated[bool, Affects.THIS_RUN] = False
    reference_role: Annotated[ReferenceRole, Affects.STUDY_PRIOR] = "none"
    named_model: Annotated[Literal["1tcm", "2tcm", "3tcm", "srtm"] | None, Affects.MODEL] = None
    fixed_vb: Annotated[_BloodVolume | None, Affects.MODEL] = None
    shared_k1_k2: Annotated[bool, Affects.THIS_RUN] = False
    stability: Annotated[bool, Affects.THIS_RUN] = False
    k2_prime: Annotated[Literal["auto"] | _K2Prime, Affects.REGIONAL_RESULTS] = "auto"
    suvr: Annotated[tuple[_ClockSeconds, _ClockSeconds] | None, Affects.THIS_RUN] = None
    free_fraction: Annotated[_FreeFraction | None, Affects.SCAN_SPECIFIC] = None
    glucose: Annotated[_Glucose | None, Affects.SCAN_SPECIFIC] = None
    lumped_constant: Annotated[_LumpedConstant | None, Affects.SCAN_SPECIFIC] = None
    # Used in place of learning a prior. In a study, images and tables get different ones.
    saved_prior: Annotated[LearnedPrior | None, Affects.SCAN_SPECIFIC] = None

    def __post_init__(self) -> None:
        self._validate_model()
        self._validate_prior()
        self._validate_outputs()
        if self.spatial and self.variance == "activity":
            raise ValueError('spatial needs variance = "profile"')
        if self.device == "cuda" and self.sampler != "smc":
            raise ValueError('device = "cuda" runs only the default sampler, smc')

    @property
    def model(self) -> KineticModel:
        """The kinetic model, with its likelihood and its prior over orders."""
        model_type = _KINETIC_MODELS[self.reference_role][self.trapping]
        fits_vb = self.blood_volume and self.fixed_vb is None and VB in model_type.averages
        likelihood = LikelihoodOptions(self.errors, self.variance, fits_vb, self.has_shared_errors)
        order_odds = self.order_prior
        separates_tissues = self.distinct_tissues
        if self.named_model:
            order = 1
            if self.named_model != "srtm":
                order = int(self.named_model[0]) - model_type.zero_rate_count
            order_odds = tuple(float(candidate == order) for candidate in (1, 2, 3))
            separates_tissues = False
        return model_type(
            likelihood, self.custom_prior, order_odds, self.null_order, separates_tissues
        )

    @property
    def sampler_options(self) -> SamplerOptions:
        """The part of the settings that a sampler reads."""
        return SamplerOptions(
            sampler=self.sampler,
            effort=self.effort,
            seed=self.seed,
            device=self.device,
            smc=self.smc,
            mcmc=self.mcmc,
            smc_prior=self.smc_prior,
        )

    @property
    def custom_prior(self) -> CustomPrior | None:
        """The prior that the settings define component by component, if they define one."""
        return None if isinstance(self.prior, str) else self.prior

    @property
    def outputs_vd(self) -> bool:
        """Whether the outcome is V_D against plasma."""
        return self.model.outcome == Reversible.outcome

    @property
    def has_reference(self) -> bool:
        """Whether a reference tissue is given, in either role."""
        return self.reference_role != "none"

    @property
    def has_reference_ratio(self) -> bool:
        """Whether BP_ND is derived by dividing V_D by the reference tissue's."""
        return self.reference_role == "ratio"

    @property
    def has_local_delay(self) -> bool:
        """Whether each voxel or region gets a delay of its own."""
        return self.delay in ("voxel", "region")

    @property
    def has_shared_errors(self) -> bool:
        """Whether intervals include the input's error and the model discrepancy.

        This requires `shared_errors`, the "profile" variance model and no custom prior on the
        precision, because both errors are estimated against a noise profile whose scale is free.
        """
        has_scale_prior = self.custom_prior is not None and self.custom_prior.precision is not None
        return self.shared_errors and self.variance == "profile" and not has_scale_prior

    def make_auxiliary(self, **overrides: object) -> Settings:
        """Return the settings of a separate, auxiliary fit of the same model, such as a refit.

        It runs on the CPU, omits the outputs that are derived from a fit, and has `overrides`.
        """
        changes: dict[str, object] = {
            "device": "cpu",
            "spatial": False,
            "point_estimates": False,
            "shared_k1_k2": False,
            "stability": False,
            "suvr": None,
            "reference_role": "none" if self.has_reference_ratio else self.reference_role,
        }
        return structs.replace(self, **(changes | overrides))

    def _validate_model(self) -> None:
        """Raise ValueError if the model, trapping, fixed vB and order settings conflict."""
        if self.named_model == "1tcm" and self.trapping:
            raise ValueError("trapping takes a second tissue, so the model must be 2tcm or 3tcm")
        needs_fitted_vb = self.has_local_delay or self.suvr or self.null_order == "blood"
        if self.fixed_vb is not None and needs_fitted_vb:
            raise ValueError(
                "a fixed vB cannot be used with local delays, suvr or an order of blood"
            )
        if not self.model.order_odds[1:].any():
            raise ValueError(f"order_prior must allow an order from 1 to {self.model.orders[-1]}")
        if len(self.order_prior) == 4 and self.null_order == "off":
            raise ValueError("order_prior has a value for order 0, so null_order must be on")

    def _validate_prior(self) -> None:
        """Raise ValueError if a custom or saved prior contradicts `slowest_rate` or `trapping`."""
        if self.custom_prior and self.slowest_rate != "auto":
            raise ValueError("slowest_rate is for the standard prior; this one has its own bounds")
        if self.custom_prior and self.trapping:
            raise ValueError("trapping needs the learned or the standard prior")
        if self.saved_prior is None:
            return
        if self.slowest_rate not in ("auto", self.saved_prior.slowest_rate):
            raise ValueError("the saved prior has another slowest rate; leave slowest_rate at auto")
        if self.saved_prior.trapping != self.trapping:
            preposition = "with" if self.saved_prior.trapping else "without"
            raise ValueError(f"the saved prior is for a model {preposition} trapping")

    def _validate_outputs(self) -> None:
        """Raise ValueError if a requested output lacks the model or setting that it needs."""
        if self.shared_k1_k2 and (self.trapping or not self.model.order_odds[2]):
            raise ValueError("shared_k1_k2 needs blood and two reversible tissues")
        if self.suvr and not (self.has_reference and self.suvr[0] < self.suvr[1]):
            raise ValueError("suvr needs a reference, and a start before its end")
        if (self.glucose is None) != (self.lumped_constant is None):
            raise ValueError("glucose and lumped_constant must be given together")
        if self.glucose and not self.trapping:
            raise ValueError("glucose needs blood and --config irreversible")
        if self.free_fraction and self.trapping:
            raise ValueError("free_fraction needs blood and a model that maps V_D")
