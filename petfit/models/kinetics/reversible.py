"""The model of one to three tissues that all wash out. Its outcome is V_D = sum(phi / theta)."""

import math
from typing import ClassVar, override

import numpy as np

from petfit.diagnostics import Diagnostic, WarningCode
from petfit.models.kinetics.base import KineticModel, Quantity, WashoutData
from petfit.models.parameters import MIN_RATE
from petfit.models.priors.learned import LearnedPrior, draw_in_support
from petfit.models.priors.rate_bounds import compute_bound_quantile
from petfit.models.responses.rate_grid import (
    DECISIVE_DEVIANCE,
    PLAUSIBLE_DEVIANCE,
    RateGrid,
    find_max_rate_within,
)
from petfit.numerics.arrays import Array

# A TAC shows trapping if the upper confidence limit of its slower rate is below this, per minute (a
# half-time of 4 hours), and if its last third retains this fraction of its first third, which a
# small slow tissue alone would not.
_MAX_TRAPPED_RATE = 0.003
_MIN_TRAPPED_LATE_FRACTION = 0.6
# The posterior quantile of the rates' lower bound that is taken as the bound that a scan requires.
_REQUIRED_BOUND_LEVEL = 0.9
# Per minute. A scan that requires a lower bound than this traps the tracer.
_MIN_REVERSIBLE_BOUND = 0.0015
# A learned prior is concentrated at its bound if over this fraction of its mass lies within this
# factor of the bound. A log-uniform prior has 2% there.
_MAX_MASS_NEAR_BOUND = 0.08
_NEAR_BOUND_FACTOR = 1.15
_DRAWS_PER_MIXTURE_COMPONENT = 500  # estimates that fraction to about 1%
# The half-time at the median of `rate_bound_prior`. A shorter scan cannot exclude an ordinary slow
# tissue, unless its mean TAC has already fallen below this fraction of its peak.
_MIN_SCAN_SECONDS = 3000.0
_WASHED_OUT_FRACTION = 0.2

VD = Quantity(
    name="vd",
    symbol="V_D",
    bids_name="VT",
    unit="mL/cm^3",
    description="the volume of distribution",
)


class IrreversibleKinetics(Diagnostic, frozen=True):
    """A scan that was fitted with a reversible model shows trapping."""

    code = WarningCode.UNSUITED_MODEL
    outcome_symbol: str

    @override
    def describe(self) -> str:
        return (
            "Most of the scan shows trapping and little washout, as with an irreversible tracer. "
            f"{self.outcome_symbol} does not exist then, and the maps only reflect the prior's "
            "slowest rate. Use --config irreversible, which maps Ki."
        )


class ShortScan(Diagnostic, frozen=True):
    """The scan ends too early to exclude a slow tissue."""

    code = WarningCode.SHORT_SCAN
    outcome_symbol: str

    @override
    def describe(self) -> str:
        return (
            f"The scan ends before {_MIN_SCAN_SECONDS / 60:.0f} minutes, with much of the tracer "
            f"still in the tissue. It cannot rule out a slow tissue, so {self.outcome_symbol} may "
            "be too low, by more than its interval shows."
        )


class WashoutBelowSavedBound(Diagnostic, frozen=True):
    """The scan requires slower rates than a saved prior allows. Both rates are per minute."""

    code = WarningCode.SLOW_WASHOUT
    outcome_symbol: str
    required_min_rate: float
    saved_min_rate: float

    @override
    def describe(self) -> str:
        return (
            f"This scan needs rates down to {self.required_min_rate:.2g}/min, but the saved prior "
            f"stops at {self.saved_min_rate:.2g}. {self.outcome_symbol} may be too low where the "
            "washout is slowest."
        )


class PriorMassAtBound(Diagnostic, frozen=True):
    """Much of a learned prior's mass lies at its lower bound `min_rate`, per minute."""

    code = WarningCode.SLOW_WASHOUT
    outcome_symbol: str
    mass: float
    min_rate: float

    @override
    def describe(self) -> str:
        return (
            f"About {self.mass:.0%} of the tissue washes out as slowly as the prior allows, "
            f"{self.min_rate:.2g}/min. If it is slower still, its {self.outcome_symbol} is too low "
            f"and its interval too narrow. See how {self.outcome_symbol} moves with a lower "
            "--slowest-rate."
        )


class Reversible(KineticModel):
    """One to three reversible tissues with a plasma input."""

    outcome = VD
    bids_label = "BMA"
    description_template = "{}"
    linear_methods: ClassVar[tuple[str, ...]] = ("spectral", "logan", "ma1")
    main_component = ("slowest", 0)
    binds_reversibly = True
    # Tracers are chosen to wash out within a scan, so most of the weight lies above 0.01/min. Below
    # 0.004/min, a half-time of three hours, model discrepancy is far likelier than a tissue, and
    # only a scan that the model fits closely can outweigh that.
    rate_bound_prior = (
        (MIN_RATE, 0.00002), (0.0008, 0.00004), (0.0013, 0.0001), (0.002, 0.0004),
        (0.003, 0.003), (0.0045, 0.03), (0.007, 0.08), (0.011, 0.25), (0.016, 0.32), (0.024, 0.32),
    )  # fmt: skip

    @override
    def compute_outcome(self, phi: Array, rates: Array) -> Array:
        return np.sum(phi / rates, axis=-1)

    @override
    def check_washout(self, washout: WashoutData, saved_min_rate: float | None) -> list[Diagnostic]:
        symbol = self.outcome.symbol
        required_min_rate = math.inf
        if washout.rate_bounds:
            required_min_rate = compute_bound_quantile(washout.rate_bounds, _REQUIRED_BOUND_LEVEL)
        if required_min_rate < _MIN_REVERSIBLE_BOUND or _has_trapping(washout):
            return [IrreversibleKinetics(symbol)]
        if saved_min_rate and required_min_rate < saved_min_rate:
            return [WashoutBelowSavedBound(symbol, required_min_rate, saved_min_rate)]
        if washout.rate_bounds and _is_scan_too_short(washout):
            return [ShortScan(symbol)]
        return []

    @override
    def check_prior(self, prior: LearnedPrior) -> list[Diagnostic]:
        """Warn if much of the mass of `prior` has its slowest rate near `prior.slowest_rate`.

        That is the prior's lower bound on the rates, and no single noisy voxel can show that it is
        too high. It is not lowered in response, because in tissue whose rate is merely near the
        bound, that would add more error than it removes.
        """
        rng = np.random.default_rng(0)
        min_rate = prior.slowest_rate
        log_threshold = np.log(_NEAR_BOUND_FACTOR * min_rate)
        mass = 0.0
        for component in prior.mixture_components:
            points = draw_in_support(component, min_rate, _DRAWS_PER_MIXTURE_COMPONENT, rng)
            mass += component.weight * float(np.mean(points[:, 0] < log_threshold))
        if mass > _MAX_MASS_NEAR_BOUND:
            return [PriorMassAtBound(self.outcome.symbol, mass, min_rate)]
        return []

    @override
    def find_prior_limited(
        self,
        tacs: Array,
        weights: Array,
        rate_grid: RateGrid,
        min_rate: float,
        averages_bounds: bool,
    ) -> Array:
        fits = rate_grid.fit_one_tissue(tacs, weights, min_rate)
        is_below_bound = fits.bounded_deviance > DECISIVE_DEVIANCE
        if not averages_bounds:
            return is_below_bound
        # A mixture of bounds covers any washout that the TAC distinguishes from none.
        return is_below_bound & (fits.min_rate_deviance <= PLAUSIBLE_DEVIANCE)


def _has_trapping(washout: WashoutData) -> bool:
    """Return whether the median TAC is sustained by a component that barely washes out."""
    median_tac = np.median(washout.tacs, axis=0)
    deviance = washout.rate_grid.compute_two_tissue_deviance(median_tac[None], washout.weights)
    max_slow_rate = find_max_rate_within(deviance, PLAUSIBLE_DEVIANCE)[0]
    is_after_uptake = washout.frames.start >= washout.frames.end[-1] / 10
    early, _, late = np.array_split(median_tac[is_after_uptake], 3)
    return bool(
        max_slow_rate <= _MAX_TRAPPED_RATE
        and late.size
        and late.mean() >= _MIN_TRAPPED_LATE_FRACTION * early.mean()
    )


def _is_scan_too_short(washout: WashoutData) -> bool:
    """Return whether the scan ends early, with much of the tracer still in the tissue."""
    spectrum = washout.rate_grid.fit_spectrum(washout.tacs.mean(axis=0), washout.weights)
    tissue_tac = washout.rate_grid.responses @ spectrum.amplitudes
    return bool(
        washout.frames.end[-1] < _MIN_SCAN_SECONDS
        and tissue_tac[-1] > _WASHED_OUT_FRACTION * tissue_tac.max()
    )
