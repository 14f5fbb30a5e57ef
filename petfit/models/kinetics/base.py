"""The interface of a kinetic model.

A tissue's impulse response is a sum of components phi exp(-theta t), each with an amplitude phi and
a rate theta. Here the order is the number of reversible tissues. Each has one component, and a
model may add components whose rate is zero. Kernels index their results by the component count.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.diagnostics import Diagnostic
from petfit.jit.maths import LOG_ZERO
from petfit.models.compiled import CompiledModel, compile_model
from petfit.models.kinetics.rate_constants import compute_rate_constant_quantiles
from petfit.models.parameters import MAX_ORDER, MAX_RATE, MAX_VB_WITHOUT_BOLUS, ORDER_COUNT
from petfit.models.priors.custom import CustomPrior
from petfit.models.priors.density import Prior, make_kinetic_prior
from petfit.models.priors.learned import (
    PRIOR_FORMAT_VERSION,
    LearnedPrior,
    MixtureComponent,
    load_learned_mixture,
)
from petfit.models.priors.rate_bounds import MinRateDistribution, load_rate_bounds
from petfit.models.responses.rate_grid import RateGrid
from petfit.numerics.arrays import Array, Maps


class Quantity(NamedTuple):
    """The names and unit of a quantity that is reported."""

    name: str  # in the names of maps and columns
    symbol: str  # an underscore starts its subscript
    bids_name: str
    unit: str
    description: str  # a noun phrase


K1 = Quantity(
    name="k1",
    symbol="K_1",
    bids_name="K1",
    unit="mL/cm^3/min",
    description="the rate of delivery",
)
VB = Quantity(
    name="vb",
    symbol="v_B",
    bids_name="VB",
    unit="unitless",
    description="the blood volume fraction",
)


class LikelihoodOptions(NamedTuple):
    """The settings that select the likelihood."""

    errors: str  # "robust", "t" or "normal"
    variance: str  # "profile" or "activity"
    blood_volume: bool  # whether vB is fitted
    shared_errors: bool = False  # whether the input's error and model discrepancy are included


class WashoutData(NamedTuple):
    """The data from which a model judges whether a scan's slowest washout suits it."""

    tacs: Array  # a sample of the scan, shape (tac_count, frame_count)
    frames: Frames  # the fitted frames
    weights: Array  # shape (frame_count,)
    rate_grid: RateGrid
    rate_bounds: MinRateDistribution  # the lower bound's posterior; empty if it was not estimated


@dataclass(frozen=True)
class KineticModel(ABC):
    """A family of compartment models, one for each order, with their likelihood and prior."""

    likelihood: LikelihoodOptions
    custom_prior: CustomPrior | None
    order_prior: tuple[float, ...]  # the odds of orders 1 to 3, or of orders 0 to 3
    null_order: str  # the model of order 0: "off", "blood" or "nothing"
    separates_tissues: bool = False  # whether the standard prior has the separation factor

    outcome: ClassVar[Quantity]  # the main result, such as V_D or Ki
    bids_label: ClassVar[str]
    description_template: ClassVar[str]  # {} is replaced by a phrase for the reversible tissues
    linear_methods: ClassVar[tuple[str, ...]]  # the point estimators of its outcome
    # The name and index of the component on which the outcome depends most.
    main_component: ClassVar[tuple[str, int]]
    binds_reversibly: ClassVar[bool]  # whether weak binding appears as one more slow tissue
    rate_bound_prior: ClassVar[MinRateDistribution]  # the hyperprior of the rates' lower bound
    zero_rate_count: ClassVar[int] = 0  # the components that never wash out, which come last
    averages: ClassVar[tuple[Quantity, ...]] = (K1, VB)  # reported as posterior means
    outcome_offset: ClassVar[float] = 0.0  # added to the result of kernels and `compute_outcome`
    uses_reference: ClassVar[bool] = False  # whether its input is derived from a reference tissue
    input_description: ClassVar[str] = "a plasma input function"

    @property
    def orders(self) -> range:
        """The orders that have at least one tissue."""
        return range(1, MAX_ORDER - self.zero_rate_count + 1)

    @property
    def order_odds(self) -> Array:
        """The standard prior's odds of 0 to 3 components.

        If order 0 is enabled and `order_prior` omits it, it gets the mean odds of the others.
        """
        tissue_odds = self.order_prior[-MAX_ORDER:][: len(self.orders)]
        odds = np.zeros(ORDER_COUNT)
        self.select_tissue_orders(odds)[:] = tissue_odds
        if len(self.order_prior) == ORDER_COUNT:
            odds[0] = self.order_prior[0]
        elif self.null_order != "off":
            odds[0] = sum(tissue_odds) / len(tissue_odds)
        return odds

    def count_components(self, order: int) -> int:
        """Return the number of components of the model with `order` reversible tissues."""
        return order + self.zero_rate_count

    def convert_to_order(self, component_counts: Array) -> Array:
        """Return the number of reversible tissues for each of `component_counts`."""
        return np.maximum(component_counts - self.zero_rate_count, 0)

    def select_tissue_orders(self, values: Array) -> Array:
        """Return a view of `values` whose last axis covers `orders`, and not 0 to 3 components."""
        return values[..., self.count_components(1) :]

    def make_prior(self, learned_prior: LearnedPrior | None) -> Prior:
        """Build the kernels' prior, with the mixture and rate bounds of `learned_prior`, if any."""
        prior = make_kinetic_prior(self.custom_prior)
        order_odds = self.order_odds
        if learned_prior:
            order_odds = load_learned_mixture(learned_prior, order_odds, prior.mixture)
            if learned_prior.bounds or self.separates_tissues:
                rate_bounds = learned_prior.effective_bounds
                load_rate_bounds(rate_bounds, self.separates_tissues, prior.rate_bounds)
        prior.log_order_odds[:] = [math.log(odds) if odds else LOG_ZERO for odds in order_odds]
        prior.min_component_count = self.count_components(1)
        prior.fits_vb[0] = self.null_order == "blood"
        prior.fits_vb[1:] = self.likelihood.blood_volume
        prior.has_t_errors = self.likelihood.errors == "t"
        return prior

    def make_learned_prior(
        self,
        min_rate: float,
        rate_bounds: MinRateDistribution = (),
        mixture_components: tuple[MixtureComponent, ...] = (),
    ) -> LearnedPrior:
        """Return a prior for this model in the form that `prior.json` stores.

        `min_rate` is per minute. Without `mixture_components`, the result is the standard prior.
        """
        return LearnedPrior(
            format_version=PRIOR_FORMAT_VERSION,
            trapping=bool(self.zero_rate_count),
            slowest_rate=min_rate,
            mixture_components=mixture_components,
            bounds=rate_bounds,
            reference=self.uses_reference,
        )

    def compile(
        self,
        frames: Frames,
        input_function: InputFunction,
        delay: float,
        learned_prior: LearnedPrior | None = None,
        kbq_factor: float = 1.0,
    ) -> CompiledModel:
        """Build the kernels' likelihood and prior. Apply `apply_frame_weights` before fitting.

        `delay` is in seconds, and `kbq_factor` converts the TACs' unit to kBq/mL.
        """
        prior = self.make_prior(learned_prior)
        if self.likelihood.shared_errors and not input_function.is_bolus_observed(frames):
            prior.max_vb = MAX_VB_WITHOUT_BOLUS
        return compile_model(
            frames,
            input_function,
            delay,
            variance=self.likelihood.variance,
            prior=prior,
            precision_prior=self.custom_prior.precision if self.custom_prior else None,
            kbq_factor=kbq_factor,
        )

    def summarise_rate_constants(self, draws: Array) -> Maps:
        """Return the posterior median and 90% interval of K1 and k2 to k6 in each order.

        `draws` has shape (tac_count, MAX_ORDER, PARAMETER_ROWS, draw_count), and each result has
        shape (tac_count, len(orders)).
        """
        return compute_rate_constant_quantiles(draws, self.zero_rate_count)

    @abstractmethod
    def compute_outcome(self, phi: Array, rates: Array) -> Array:
        """Return the outcome, before `outcome_offset`, of the components along the last axis.

        `phi` is in mL/cm3/min and `rates` are per minute. Kernels use `fill_macroparameters`.
        """

    @abstractmethod
    def check_washout(self, washout: WashoutData, saved_min_rate: float | None) -> list[Diagnostic]:
        """Return warnings if the scan's slowest washout does not suit this model or its prior.

        `saved_min_rate` is the lower bound, per minute, that a saved prior imposes, if any. The
        code UNSUITED_MODEL means that the outcome may not exist in this scan.
        """

    def check_prior(self, prior: LearnedPrior) -> list[Diagnostic]:
        """Return warnings about a learned `prior` that limits the outcome."""
        return []

    def find_prior_limited(
        self,
        tacs: Array,
        weights: Array,
        rate_grid: RateGrid,
        min_rate: float,
        averages_bounds: bool,
    ) -> Array:
        """Return a mask of the TACs that wash out too slowly for the data to determine the outcome.

        Args:
            tacs: Shape (tac_count, frame_count).
            weights: The frames' inverse variances, on any scale.
            rate_grid: The responses in those frames.
            min_rate: The prior's lower bound on the rates, per minute.
            averages_bounds: Whether the prior is a mixture over several lower bounds.
        """
        return np.zeros(len(tacs), bool)

    def get_spectrum_min_rate(self, min_rate: float) -> float:
        """Return the lowest rate that a spectrum needs to represent all of the model's components.

        `min_rate` is the prior's lower bound on the reversible rates. Both are per minute.
        """
        return 0.0 if self.zero_rate_count else min(min_rate, MAX_RATE)

    def compute_reference_contrast(self, outcome: Array, r1: Array) -> Array:
        """Return |log(DVR / R1)|, the difference between a tissue's washout and the reference's.

        An error in the reference's kinetics affects the outcome in proportion to this. `outcome`
        is without `outcome_offset`. The result is zero for a model whose outcome is not BP_ND.
        """
        return np.zeros_like(outcome)
