"""The model of one or two reversible tissues and an irreversible one, whose amplitude is Ki."""

from typing import ClassVar, override

from petfit.diagnostics import Diagnostic, WarningCode
from petfit.models.kinetics.base import KineticModel, Quantity, WashoutData
from petfit.models.kinetics.reversible import VD
from petfit.models.priors.density import Prior
from petfit.models.priors.learned import LearnedPrior
from petfit.models.responses.rate_grid import DECISIVE_DEVIANCE, GRID_RATES
from petfit.numerics.arrays import Array

# Per minute. Half of such a component washes out in a scan of 90 minutes, so it is not trapped.
_MIN_REVERSIBLE_RATE = 0.008
# The trapped component alone sets the TAC's magnitude, so K1 can have a long tail.
_K1_TAIL_FACTOR = 4.0


class ReversibleKinetics(Diagnostic, frozen=True):
    """A scan that was fitted with trapping washes out."""

    code = WarningCode.UNSUITED_MODEL
    reversible_outcome_symbol: str

    @override
    def describe(self) -> str:
        return (
            "The scan as a whole washes out, as with a reversible tracer. Its Ki may be only slow "
            "washout that the scan is too short to see. Use --config default, which maps "
            f"{self.reversible_outcome_symbol}."
        )


class Trapping(KineticModel):
    """One or two reversible tissues and irreversible trapping, with a plasma input."""

    outcome = Quantity(
        name="ki",
        symbol="K_i",
        bids_name="Ki",
        unit="mL/cm^3/min",
        description="the net influx rate",
    )
    reversible_outcome: ClassVar[Quantity] = VD  # of the reversible model with the same input
    bids_label = "BMAirr"
    description_template = "{} plus irreversible trapping"
    linear_methods = ("patlak",)
    main_component = ("trapped", -1)
    binds_reversibly = False
    # A tissue that has not equilibrated within the scan takes its amplitude from Ki. Trapped
    # tracers are chosen to exchange within a few tens of minutes, so most of the weight lies there.
    rate_bound_prior = (
        (0.007, 0.01), (0.011, 0.02), (0.016, 0.04), (0.024, 0.13), (0.036, 0.35), (0.054, 0.3),
        (0.08, 0.15),
    )  # fmt: skip
    zero_rate_count = 1

    @override
    def make_prior(self, learned_prior: LearnedPrior | None) -> Prior:
        prior = super().make_prior(learned_prior)
        prior.has_trapping = True
        prior.k1_tail_factor = _K1_TAIL_FACTOR
        return prior

    @override
    def compute_outcome(self, phi: Array, rates: Array) -> Array:
        return phi[..., -1]

    @override
    def check_washout(self, washout: WashoutData, saved_min_rate: float | None) -> list[Diagnostic]:
        return [ReversibleKinetics(self.reversible_outcome.symbol)] if _has_washout(washout) else []


def _has_washout(washout: WashoutData) -> bool:
    """Return whether even the slower of the mean TAC's two rates is too fast to be trapping."""
    mean_tac = washout.tacs.mean(axis=0)
    deviance = washout.rate_grid.compute_two_tissue_deviance(mean_tac[None], washout.weights)[0]
    return bool(GRID_RATES[deviance <= DECISIVE_DEVIANCE].min() >= _MIN_REVERSIBLE_RATE)
