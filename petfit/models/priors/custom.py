"""Priors that a settings file specifies component by component, as the paper's presets do.

The field names of these records are the public keys of the `[prior]` table.
"""

from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, Struct

from petfit.models.parameters import MAX_ORDER

_Positive = Annotated[float, Meta(gt=0, le=1e6)]
# The response basis reaches the upper limit, and float32 resolves the range between the two.
_MIN_BOUND_PER_MINUTE = 1e-5
_MAX_BOUND_PER_MINUTE = 120.0


class Distribution(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The prior of one amplitude or rate, truncated to [low, high]."""

    family: Literal["uniform", "log-uniform", "normal"]
    low: Literal["previous"] | _Positive  # "previous" is the preceding component's rate
    high: _Positive
    mean: Annotated[float, Meta(ge=-1e6, le=1e6)] | None = None
    phi_over: _Positive | None = None  # the mean of theta is phi divided by this
    sd: _Positive | None = None

    def __post_init__(self) -> None:
        if self.low != "previous" and self.low >= self.high:
            raise ValueError("low must be below high")
        location_count = sum(value is not None for value in (self.mean, self.phi_over))
        has_sd = self.sd is not None
        if self.family == "normal" and not (location_count == 1 and has_sd):
            raise ValueError("a normal needs sd, and either mean or phi_over")
        if self.family != "normal" and (location_count or has_sd):
            raise ValueError("only a normal takes mean, phi_over or sd")


class ComponentPrior(Struct, frozen=True, forbid_unknown_fields=True):
    """The priors of one exponential component's amplitude `phi` and rate `theta`."""

    phi: Distribution
    theta: Distribution

    def __post_init__(self) -> None:
        if self.phi.low == "previous" or self.phi.phi_over is not None:
            raise ValueError('only theta may use "previous" or phi_over')


class PrecisionPrior(Struct, frozen=True, forbid_unknown_fields=True):
    """A gamma prior on the noise precision 1 / sigma^2, for activity in kBq/mL."""

    shape: _Positive
    rate: _Positive


class CustomPrior(Struct, frozen=True, forbid_unknown_fields=True):
    """A user's prior of the amplitudes and rates, which are per `time_unit`, and of the noise."""

    time_unit: Literal["s", "min"]
    components: Annotated[tuple[ComponentPrior, ...], Meta(min_length=1, max_length=MAX_ORDER)]
    precision: PrecisionPrior | None = None

    def __post_init__(self) -> None:
        if self.components[0].theta.low == "previous":
            raise ValueError('the first component has no "previous"')
        if not (self.is_exchangeable or self._has_ordered_rates()):
            raise ValueError(
                "components must be all alike, or listed from slow to fast, each theta starting "
                'at "previous" or at the high of the one before, and with a high no lower'
            )
        for component in self.components:
            self._validate_range(component.phi)
            self._validate_range(component.theta)

    @property
    def per_minute_factor(self) -> float:
        """The factor that converts a value per `time_unit` to one per minute."""
        return 60.0 if self.time_unit == "s" else 1.0

    @property
    def is_exchangeable(self) -> bool:
        """Whether the components are independent draws from one distribution."""
        return len(set(self.components)) == 1

    def get_component(self, index: int) -> ComponentPrior:
        """Return the prior of component `index`. The last one listed applies to all later ones."""
        return self.components[min(index, len(self.components) - 1)]

    def _has_ordered_rates(self) -> bool:
        """Return whether the bounds keep each component's rate above that of the one before."""
        rates = [self.get_component(index).theta for index in range(MAX_ORDER)]
        return all(
            faster.high >= slower.high and (faster.low == "previous" or faster.low >= slower.high)
            for slower, faster in pairwise(rates)
        )

    def _validate_range(self, distribution: Distribution) -> None:
        """Raise ValueError if a bound of `distribution` is outside the range that kernels cover."""
        low = distribution.high if distribution.low == "previous" else distribution.low
        if (
            low * self.per_minute_factor < _MIN_BOUND_PER_MINUTE
            or distribution.high * self.per_minute_factor > _MAX_BOUND_PER_MINUTE
        ):
            raise ValueError(
                f"bounds must lie between {_MIN_BOUND_PER_MINUTE:g} and "
                f"{_MAX_BOUND_PER_MINUTE:g} per minute; check time_unit"
            )
