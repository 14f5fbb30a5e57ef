"""The prior that is learned from scans: a mixture of multivariate t's and the standard prior.

Each mixture component (a "cluster" in `prior.json`) is a multivariate t over one order's log rates
and log amplitudes, truncated to the standard prior's support. In d dimensions its density is
proportional to (1 + Mahalanobis distance^2 / nu)^-((nu + d) / 2), with nu + d = 12. The heavy tails
limit how far slightly atypical tissue is shrunk towards the component's mean.
"""

import functools
import math
from typing import Annotated, Final, Literal

import numpy as np
from msgspec import Meta, Struct, field

from petfit.jit.compiler import kernel, unrolled
from petfit.jit.lanes import Lanes, Rows, allocate_scratch, maximum, splat, where
from petfit.jit.maths import log
from petfit.models.parameters import LOG_RATE, MAX_K1, MAX_ORDER, MAX_RATE, MIN_K1, ORDER_COUNT, PHI
from petfit.models.priors.rate_bounds import MAX_BOUND_COUNT, MinRate, MinRateDistribution
from petfit.numerics.arrays import Array

PRIOR_FORMAT_VERSION: Final = 2  # format 1 had no `bounds`
# The standard prior keeps this weight, and any that the mixture components leave, so that
# informative data can still reach kinetics that no component covers.
STANDARD_PRIOR_WEIGHT = 0.02
# For each order. Each costs time for every particle, and the sampler tries them all in one block.
MAX_MIXTURE_COMPONENTS = 12
_MAX_DIMENSIONS = 2 * MAX_ORDER
# nu + d. The density then falls as a sixth power, which is cheap to compute.
_NU_PLUS_DIMENSIONS = 12
# This many draws estimate a component's mass in the support with a standard error under 0.01.
_SUPPORT_DRAW_COUNT = 4096
# With less mass in the support, that estimate is imprecise and rejection sampling is slow.
_MIN_SUPPORT_MASS = 0.01
# In any direction. Kernels whiten in float32, which could not resolve a much narrower component.
_MIN_VARIANCE = 1e-6

_Coordinates = Annotated[
    tuple[Annotated[float, Meta(ge=-50, le=50)], ...], Meta(max_length=_MAX_DIMENSIONS)
]


class MixtureComponent(Struct, frozen=True, forbid_unknown_fields=True):
    """One multivariate t of a learned prior. Its moments are those before truncation.

    Its coordinates are the log rates per minute, slowest first, and then the log amplitudes. With
    trapping, there is one more amplitude, which has no rate and comes last.
    """

    order: Annotated[int, Meta(ge=1, le=MAX_ORDER)]  # the number of reversible tissues
    weight: Annotated[float, Meta(gt=0, le=1)]
    mean: _Coordinates
    covariance: tuple[_Coordinates, ...]

    def __post_init__(self) -> None:
        if any(len(row) != len(self.mean) for row in (self.covariance, *self.covariance)):
            raise ValueError("covariance needs a row and a column for each value of mean")
        if not self.mean or np.linalg.eigvalsh(self.covariance).min() < _MIN_VARIANCE:
            raise ValueError("covariance must be positive definite")

    @property
    def degrees_of_freedom(self) -> int:
        """The t distribution's nu, which is set by its number of dimensions."""
        return _NU_PLUS_DIMENSIONS - len(self.mean)

    @property
    def scale_cholesky(self) -> Array:
        """The lower Cholesky factor of the scale matrix, which is covariance * (1 - 2 / nu)."""
        return np.linalg.cholesky(self.covariance) * math.sqrt(1 - 2 / self.degrees_of_freedom)

    def draw_points(self, count: int, rng: np.random.Generator) -> Array:
        """Draw from the untruncated t. The result has shape (count, dimension_count)."""
        nu = self.degrees_of_freedom
        scales = np.sqrt(nu / rng.chisquare(nu, (count, 1)))
        standard_t = scales * rng.standard_normal((count, len(self.mean)))
        return self.mean + standard_t @ self.scale_cholesky.T


class LearnedPrior(Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `prior.json`. Without mixture components, it is the standard prior."""

    format_version: Literal[1, 2]
    trapping: bool
    slowest_rate: MinRate  # the mixture components' lower bound on the rates, per minute
    mixture_components: Annotated[
        tuple[MixtureComponent, ...], Meta(max_length=MAX_ORDER * MAX_MIXTURE_COMPONENTS)
    ] = field(name="clusters")
    # The distribution of the standard prior's lower bound. If empty, that bound is `slowest_rate`.
    bounds: Annotated[MinRateDistribution, Meta(max_length=MAX_BOUND_COUNT)] = ()
    reference: bool = False  # whether the kinetics are relative to a reference tissue

    def __post_init__(self) -> None:
        orders = [component.order for component in self.mixture_components]
        for component in self.mixture_components:
            if len(component.mean) != 2 * component.order + self.trapping:
                raise ValueError("a cluster's mean needs one value for each rate and amplitude")
            if orders.count(component.order) > MAX_MIXTURE_COMPONENTS:
                raise ValueError(f"an order may have at most {MAX_MIXTURE_COMPONENTS} clusters")
            if not estimate_support_mass(component, self.slowest_rate):
                raise ValueError("a cluster lies outside the range of rates or of K1")

    @property
    def clusters(self) -> tuple[MixtureComponent, ...]:
        """`mixture_components`, under the name that `prior.json` and the Python API give them."""
        return self.mixture_components

    @property
    def effective_bounds(self) -> MinRateDistribution:
        """`bounds`, or a point mass at `slowest_rate` if there are none."""
        return self.bounds or ((self.slowest_rate, 1.0),)

    def has_same_model(self, other: LearnedPrior) -> bool:
        """Return whether `other` agrees with this prior on trapping and on the kind of input."""
        return (self.trapping, self.reference) == (other.trapping, other.reference)


def is_in_prior_support(points: Array, order: int, min_rate: float) -> Array:
    """Return a mask of the `points` whose rates are sorted and in range, and whose K1 is in range.

    `points` has one row of `MixtureComponent` coordinates for each point, with `order` log rates.
    """
    log_rate_gaps = np.diff(
        points[:, :order], prepend=math.log(min_rate), append=math.log(MAX_RATE)
    )
    k1 = np.exp(np.minimum(points[:, order:], 50)).sum(axis=1)
    return (log_rate_gaps.min(axis=1) >= 0) & (k1 >= MIN_K1) & (k1 <= MAX_K1)


def draw_in_support(
    component: MixtureComponent, min_rate: float, count: int, rng: np.random.Generator
) -> Array:
    """Draw from `component` truncated to the prior's support, by rejection.

    `min_rate` is per minute, and the result has shape (count, dimension_count).
    """
    # A power of two, so that a small change of `count` leaves the first draws unchanged.
    batch_size = 2 << count.bit_length()
    points = np.empty((0, len(component.mean)))
    while len(points) < count:
        batch = component.draw_points(batch_size, rng)
        points = np.vstack([points, batch[is_in_prior_support(batch, component.order, min_rate)]])
    return points[:count]


@functools.lru_cache(maxsize=256)
def estimate_support_mass(component: MixtureComponent, min_rate: float) -> float:
    """Estimate the probability that `component` gives the prior's support, by Monte Carlo.

    The result is 0 if it is below `_MIN_SUPPORT_MASS`, and the component should then be discarded.
    """
    points = component.draw_points(_SUPPORT_DRAW_COUNT, np.random.default_rng(0))
    mass = float(is_in_prior_support(points, component.order, min_rate).mean())
    return mass if mass >= _MIN_SUPPORT_MASS else 0.0


class LearnedMixture:
    """The struct of a learned prior's mixture components.

    The first axis of each array is the kernels' order, which counts a trapping component. The
    second is the mixture component. Weights are conditional on the order.
    """

    log_min_rate: float
    component_count: Annotated[Array, ORDER_COUNT]
    total_weight: Annotated[Array, ORDER_COUNT]  # the standard prior has the remainder
    weight: Annotated[Array, ORDER_COUNT, MAX_MIXTURE_COMPONENTS]
    # The weight times the truncated density at the mean.
    peak_density: Annotated[Array, ORDER_COUNT, MAX_MIXTURE_COMPONENTS]
    mean: Annotated[Array, ORDER_COUNT, MAX_MIXTURE_COMPONENTS, _MAX_DIMENSIONS]
    covariance: Annotated[
        Array, ORDER_COUNT, MAX_MIXTURE_COMPONENTS, _MAX_DIMENSIONS, _MAX_DIMENSIONS
    ]
    # |whitening_matrix @ point + whitening_offset|^2 is the squared Mahalanobis distance over nu.
    whitening_offset: Annotated[Array, ORDER_COUNT, MAX_MIXTURE_COMPONENTS, _MAX_DIMENSIONS]
    whitening_matrix: Annotated[
        Array, ORDER_COUNT, MAX_MIXTURE_COMPONENTS, _MAX_DIMENSIONS, _MAX_DIMENSIONS
    ]


def load_learned_mixture(
    learned_prior: LearnedPrior, standard_odds: Array, mixture: LearnedMixture
) -> Array:
    """Fill the zeroed `mixture` from `learned_prior`, and return the orders' odds under that prior.

    `standard_odds` and the result have shape (ORDER_COUNT,). An order whose standard odds are zero
    gets no components.
    """
    mixture.log_min_rate = math.log(learned_prior.slowest_rate)
    order_weights = np.zeros(ORDER_COUNT)
    for component in learned_prior.mixture_components:
        order = component.order + learned_prior.trapping
        if standard_odds[order]:
            _append_component(component, order, learned_prior.slowest_rate, mixture)
            order_weights[order] += component.weight

    # The odds of order 0 and the sum of the other orders' odds stay unchanged.
    tissue_odds = standard_odds[1:].sum()
    odds_per_weight = (1 - STANDARD_PRIOR_WEIGHT) * tissue_odds / max(order_weights.sum(), 1)
    standard_weight = 1 - odds_per_weight * order_weights.sum() / tissue_odds
    odds = np.append(
        standard_odds[0], standard_weight * standard_odds[1:] + odds_per_weight * order_weights[1:]
    )
    conditional_scale = odds_per_weight / np.maximum(odds, 1e-30)
    mixture.total_weight[:] = conditional_scale * order_weights
    mixture.weight *= conditional_scale[:, None]
    mixture.peak_density *= conditional_scale[:, None]
    return odds


def _append_component(
    component: MixtureComponent, order: int, min_rate: float, mixture: LearnedMixture
) -> None:
    """Write `component`, with its unconditional weight, to the next free entry of `order`."""
    index = order, int(mixture.component_count[order])
    size = len(component.mean)
    nu = component.degrees_of_freedom
    mass = estimate_support_mass(component, min_rate)
    whitening = np.linalg.inv(component.scale_cholesky * math.sqrt(nu))
    gamma_ratio = math.gamma(_NU_PLUS_DIMENSIONS / 2) / math.gamma(nu / 2)
    normaliser = gamma_ratio / math.pi ** (size / 2)
    mixture.weight[index] = component.weight
    mixture.peak_density[index] = component.weight * normaliser * np.linalg.det(whitening) / mass
    mixture.mean[index][:size] = component.mean
    mixture.covariance[index][:size, :size] = component.covariance
    # A kernel's point also holds a trapping component's log rate, whose row and column stay zero.
    used = np.r_[: component.order, order : 2 * order]
    mixture.whitening_matrix[index][np.ix_(used, used)] = whitening
    mixture.whitening_offset[index][used] = -whitening @ component.mean
    mixture.component_count[order] += 1


@unrolled
def compute_learned_density(order: int, mixture: LearnedMixture, particle: Rows) -> Lanes:
    """Return the weighted sum of the components' densities of the log rates and the amplitudes."""
    point = allocate_scratch(_MAX_DIMENSIONS)
    jacobian = splat(1.0)  # of the amplitudes with respect to their logs
    for i in range(order):
        amplitude = maximum(particle[PHI + i], 1e-12)
        point[i] = particle[LOG_RATE + i]
        point[order + i] = log(amplitude)
        jacobian *= amplitude
    density = splat(0.0)
    for component in range(int(mixture.component_count[order])):
        quadratic = splat(1.0)
        for i in range(2 * order):
            whitened = splat(mixture.whitening_offset[order, component, i])
            for k in range(i + 1):
                whitened += mixture.whitening_matrix[order, component, i, k] * point[k]
            quadratic += whitened * whitened
        density += mixture.peak_density[order, component] * _compute_inverse_sixth_power(quadratic)
    return where(point[0] >= mixture.log_min_rate, density / jacobian, 0.0)


@kernel
def _compute_inverse_sixth_power(x: Lanes) -> Lanes:
    """Return x^-6, with a floor that avoids subnormal numbers, which are slow."""
    inverse_square = maximum(1.0 / (x * x), 1e-10)
    return inverse_square * inverse_square * inverse_square
