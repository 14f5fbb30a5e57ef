"""The declaration of every map. The writers, tables, report and manual are generated from it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from petfit.config.settings import Settings
from petfit.models.kinetics.base import K1, KineticModel, Quantity
from petfit.models.kinetics.rate_constants import RATE_CONSTANT_NAMES
from petfit.models.kinetics.reference import BINDING


@dataclass(frozen=True)
class MapSpec:
    """The name, meaning and storage of one map, which is also a column of the regional tables."""

    name: str
    description: str
    unit: str = "unitless"
    is_by_order: bool = False  # it has a value for each order from 1, and so is a 4D image
    dtype: type = np.float32
    bids_override: str = ""  # its BIDS name, where that is not `name` with hyphens
    symbol: str = ""  # set if the report shows its median
    is_summarised: bool = False  # run.json holds its median
    sd_of: str = ""  # the name of the map whose SD it is

    @property
    def bids_name(self) -> str:
        """Its name in the file names and columns of a BIDS derivative."""
        return self.bids_override or self.name.replace("_", "-")


class MapGroup(NamedTuple):
    """Maps that one option enables together."""

    option: str  # as the manual names it; "" if every run has these maps
    is_enabled: Callable[[Settings], bool]
    make_specs: Callable[[KineticModel], Iterable[MapSpec]]


# No fit produces it, so it is in no group.
MASK_SPEC = MapSpec("mask", "The mask that was made from the scan", dtype=np.uint8)

_VD_FP = Quantity(name="vd_fp", symbol="V_D/f_P", bids_name="VTfp", unit="mL/cm^3", description="")
_CMRGLC = Quantity(
    name="cmrglc", symbol="CMR_glc", bids_name="CMRglc", unit="umol/100g/min", description=""
)
_LINEAR_METHOD_NAMES = {
    "spectral": "spectral analysis",
    "logan": "Logan's plot",
    "ma1": "Ichise's MA1",
    "patlak": "Patlak's plot",
    "srtm": "the simplified reference tissue model",
    "srtm2": "SRTM2",
    "mrtm2": "Ichise's MRTM2",
}
_INFORMATION_CRITERIA = ("AIC", "AICc", "BIC")
_QUANTILE_NAMES = {"_lower": "5% point", "": "median", "_upper": "95% point"}  # by suffix


def _make_spec(quantity: Quantity, suffix: str, template: str) -> MapSpec:
    """Declare the map of `quantity` with this suffix. In `template`, {} stands for its symbol."""
    return MapSpec(
        name=quantity.name + suffix,
        description=template.format(quantity.symbol),
        unit=quantity.unit,
        is_by_order=suffix.endswith("_by_order"),
        bids_override=quantity.bids_name + suffix.replace("_", "-"),
    )


def _make_interval_specs(quantity: Quantity, template: str, symbol: str = "") -> list[MapSpec]:
    """Declare the maps of a quantity's value, SD and 90% interval."""
    specs = (
        replace(_make_spec(quantity, "", template), symbol=symbol),
        replace(_make_spec(quantity, "_sd", "The posterior SD of {}"), sd_of=quantity.name),
        _make_spec(quantity, "_lower", "The lower end of the central 90% interval of {}"),
        _make_spec(quantity, "_upper", "The upper end of the central 90% interval of {}"),
    )
    return [replace(spec, is_summarised=True) for spec in specs]


def make_outcome_specs(model: KineticModel) -> Iterator[MapSpec]:
    """Declare the maps of the model's outcome: model-averaged, for the best order, and by order."""
    outcome = model.outcome
    template = f"{{}}, {outcome.description}, averaged over the orders"
    yield from _make_interval_specs(outcome, template, outcome.symbol)
    yield _make_spec(outcome, "_selected", "{} under the most probable order")
    yield _make_spec(outcome, "_by_order", "{} under each order")


def _make_common_specs(model: KineticModel) -> Iterator[MapSpec]:
    """Declare the maps of the orders, the evidence, the posterior means and the flags."""
    yield MapSpec("model_order", "The most probable number of tissues", dtype=np.uint8)
    yield MapSpec("model_probability", "The probability of that order")
    yield MapSpec("order_probabilities", "The probability of each order", is_by_order=True)
    yield MapSpec("log_evidence", "The log evidence of each order", is_by_order=True)
    for quantity in model.averages:
        spec = _make_spec(quantity, "", f"The posterior mean of {{}}, {quantity.description}")
        yield replace(spec, symbol=quantity.symbol, is_summarised=True)
    yield MapSpec("flags", "The sum of the flags; 0 where all is well", dtype=np.uint8)


def _make_sd_component_specs(model: KineticModel) -> Iterator[MapSpec]:
    """Declare the maps of the independent and the shared part of the outcome's SD."""
    outcome = model.outcome
    yield _make_spec(
        outcome, "_own_sd", "The part of the SD of {} that is the voxel's or region's own"
    )
    spec = _make_spec(outcome, "_shared_sd", "The part of the SD of {} that the whole scan shares")
    yield replace(spec, is_summarised=True)


def _make_binding_specs(model: KineticModel) -> list[MapSpec]:
    """Declare the maps of BP_ND as a ratio of V_D, with its SD and 90% interval."""
    return _make_interval_specs(BINDING, "{}, as V_D over the reference's, less 1", BINDING.symbol)


def _make_binding_probability_specs(model: KineticModel) -> Iterator[MapSpec]:
    description = f"The probability that {BINDING.symbol} is above 0"
    yield MapSpec("bp_probability", description, bids_override=f"{BINDING.bids_name}-probability")


def _make_suvr_specs(model: KineticModel) -> Iterator[MapSpec]:
    description = "The activity in the window over the reference's"
    yield MapSpec("suvr", description, bids_override="SUVR", is_summarised=True)


def _make_free_fraction_specs(model: KineticModel) -> list[MapSpec]:
    return _make_interval_specs(_VD_FP, "{}, which is V_D over the free fraction in plasma")


def _make_glucose_specs(model: KineticModel) -> list[MapSpec]:
    return _make_interval_specs(_CMRGLC, "{}, the metabolic rate of glucose")


def _make_delay_specs(model: KineticModel) -> Iterator[MapSpec]:
    yield MapSpec("delay", "How much later the tracer arrives than the blood samples show", "s")


def _make_path_sampling_specs(model: KineticModel) -> Iterator[MapSpec]:
    yield MapSpec("log_evidence_path", "The log evidence by path sampling", is_by_order=True)


def _make_mcmc_specs(model: KineticModel) -> Iterator[MapSpec]:
    """Declare the maps of the MCMC sampler's convergence diagnostics, by order."""
    symbol = model.outcome.symbol
    descriptions = {
        "acceptance": "The share of moves that were accepted",
        "variance_ratio": f"The variance of {symbol} in the chains' last tenth, over that in all",
        "rhat": f"The split R-hat of {symbol}",
        "ess": f"The effective sample size of {symbol}",
    }
    for name, description in descriptions.items():
        yield MapSpec(f"mcmc_{name}", description, is_by_order=True)


def _make_null_order_specs(model: KineticModel) -> Iterator[MapSpec]:
    yield MapSpec("order_probabilities_0", "The probability of no tissue")
    yield MapSpec("log_evidence_0", "The log evidence of no tissue")


def _make_error_comparison_specs(model: KineticModel) -> Iterator[MapSpec]:
    """Declare the map of the log Bayes factor of t over normal errors."""
    yield MapSpec("log_bayes_factor_t", "The log Bayes factor of t over normal errors")


def _make_rate_constant_specs(model: KineticModel) -> Iterator[MapSpec]:
    """Declare the maps of each rate constant's posterior median and 90% interval, by order."""
    for name in RATE_CONSTANT_NAMES:
        if name == K1.name:
            quantity = K1
        else:
            quantity = Quantity(
                name=name, symbol=name, bids_name=name, unit="1/min", description=""
            )
        for suffix, quantile_name in _QUANTILE_NAMES.items():
            yield _make_spec(
                quantity, f"{suffix}_by_order", f"The posterior {quantile_name} of {{}}"
            )


def _make_point_estimate_specs(model: KineticModel) -> Iterator[MapSpec]:
    """Declare the maps of least squares, its information criteria and the linear methods."""
    outcome = model.outcome
    yield _make_spec(outcome, "_nls_by_order", "{} by least squares")
    for criterion in _INFORMATION_CRITERIA:
        description = f"The order that {criterion} chooses"
        yield MapSpec(f"order_{criterion.lower()}", description, dtype=np.uint8)
    for criterion in _INFORMATION_CRITERIA:
        template = f"{{}} by least squares, in the order that {criterion} chooses"
        yield _make_spec(outcome, f"_{criterion.lower()}", template)
    for method in model.linear_methods:
        yield _make_spec(outcome, f"_{method}", f"{{}} by {_LINEAR_METHOD_NAMES[method]}")


MAP_GROUPS = (
    MapGroup("", lambda settings: True, make_outcome_specs),
    MapGroup("", lambda settings: True, _make_common_specs),
    MapGroup(
        "shared_errors", lambda settings: settings.has_shared_errors, _make_sd_component_specs
    ),
    MapGroup(
        "--reference with --input",
        lambda settings: settings.has_reference_ratio,
        _make_binding_specs,
    ),
    MapGroup(
        "--reference",
        lambda settings: settings.has_reference_ratio or settings.model.outcome == BINDING,
        _make_binding_probability_specs,
    ),
    MapGroup("--suvr", lambda settings: bool(settings.suvr), _make_suvr_specs),
    MapGroup(
        "--free-fraction", lambda settings: bool(settings.free_fraction), _make_free_fraction_specs
    ),
    MapGroup("--glucose", lambda settings: bool(settings.glucose), _make_glucose_specs),
    MapGroup("--delay voxel|region", lambda settings: settings.has_local_delay, _make_delay_specs),
    MapGroup(
        "--sampler smc-prior",
        lambda settings: settings.sampler == "smc-prior",
        _make_path_sampling_specs,
    ),
    MapGroup("--sampler mcmc", lambda settings: settings.sampler == "mcmc", _make_mcmc_specs),
    MapGroup("--null-order", lambda settings: settings.null_order != "off", _make_null_order_specs),
    MapGroup(
        "--compare-errors", lambda settings: settings.compare_errors, _make_error_comparison_specs
    ),
    MapGroup(
        "--rate-constants", lambda settings: settings.rate_constants, _make_rate_constant_specs
    ),
    MapGroup(
        "--point-estimates", lambda settings: settings.point_estimates, _make_point_estimate_specs
    ),
)


def list_map_specs(settings: Settings) -> list[MapSpec]:
    """Return the maps of a fit with these settings, in the order of a table's columns."""
    enabled_groups = (group for group in MAP_GROUPS if group.is_enabled(settings))
    return [spec for group in enabled_groups for spec in group.make_specs(settings.model)]
