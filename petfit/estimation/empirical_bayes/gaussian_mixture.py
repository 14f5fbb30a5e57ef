"""Fit a Gaussian mixture to weighted points by EM, and merge several learned priors into one."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from petfit.models.priors.learned import (
    MAX_MIXTURE_COMPONENTS,
    PRIOR_FORMAT_VERSION,
    LearnedPrior,
    MixtureComponent,
    draw_in_support,
    estimate_support_mass,
)
from petfit.models.priors.rate_bounds import average_rate_bounds
from petfit.numerics.arrays import Array

# The mixture only summarises the points, so EM need not converge. More iterations cost time.
_EM_ITERATION_COUNT = 25
# Of the whole prior. A lighter component would represent about three of the sampled voxels.
_MIN_COMPONENT_WEIGHT = 0.001
# A model order's number of components is the maximum, times its total weight to this power.
_COMPONENT_COUNT_EXPONENT = 0.35
# Draws that represent all the priors in a merge. More lower its sampling error, and cost time.
_MERGE_DRAW_COUNT = 6000
# Each component gets this many more, so that a light one still shows its shape.
_MERGE_EXTRA_DRAW_COUNT = 20
# Components to be merged are already broadened, so this only keeps a covariance from collapsing.
_MERGE_MIN_SD = 0.01


def fit_gaussian_mixture(
    order: int, points: Array, weights: Array, min_sd: float, max_component_count: int
) -> list[MixtureComponent]:
    """Fit a Gaussian mixture to the weighted points of one model order, by EM.

    Args:
        order: The model order, with which the components are labelled.
        points: Shape (point_count, dimension_count).
        weights: Each point's fraction of the whole prior. The components' weights have their sum.
        min_sd: Its square is added to each component's variance in every direction.
        max_component_count: The number of components if `weights` sum to 1. Less weight gets fewer.
    """
    total_weight = weights.sum()
    if total_weight < _MIN_COMPONENT_WEIGHT:
        return []
    initial_count = math.ceil(
        max_component_count * min(total_weight, 1) ** _COMPONENT_COUNT_EXPONENT
    )
    responsibilities = _partition_points(points, weights, initial_count)
    for _ in range(_EM_ITERATION_COUNT):
        # The M step, which drops light components but always keeps the heaviest.
        masses = responsibilities * weights
        totals = masses.sum(axis=1)
        masses = masses[totals >= min(_MIN_COMPONENT_WEIGHT, totals.max())]
        mixture_weights = masses.sum(axis=1)
        means = masses @ points / mixture_weights[:, None]
        deviations = points - means[:, None]
        covariances = _compute_scatter_matrices(deviations, masses) / mixture_weights[:, None, None]
        covariances += min_sd**2 * np.eye(points.shape[1])

        # The E step.
        squared_distances = np.sum(deviations @ np.linalg.inv(covariances) * deviations, axis=2)
        log_peaks = np.log(mixture_weights) - np.linalg.slogdet(covariances).logabsdet / 2
        log_densities = log_peaks[:, None] - squared_distances / 2
        responsibilities = np.exp(np.maximum(log_densities - log_densities.max(axis=0), -50))
        responsibilities /= responsibilities.sum(axis=0)
    return [
        make_mixture_component(order, weight, mean, covariance)
        for weight, mean, covariance in zip(mixture_weights, means, covariances, strict=True)
    ]


def make_mixture_component(
    order: int, weight: float, mean: Array, covariance: Array
) -> MixtureComponent:
    """Return a component with rounded values, so that a saved prior is short and round-trips."""
    symmetric_covariance = (covariance + covariance.T) / 2
    return MixtureComponent(
        order=order,
        weight=round(min(float(weight), 1), 7),
        mean=tuple(mean.round(5).tolist()),
        covariance=tuple(map(tuple, symmetric_covariance.round(7).tolist())),
    )


def merge_priors(priors: Sequence[LearnedPrior]) -> LearnedPrior:
    """Return one prior that approximates the equally weighted average of `priors`.

    A mixture is refitted to draws from all of them. It has the lowest of their slowest rates, and
    its components do not depend on the order of `priors`.
    """
    if len(priors) == 1:
        return priors[0]
    rng = np.random.default_rng(0)
    # Each row is a draw's weight, followed by its coordinates.
    draws_by_order: dict[int, list[Array]] = defaultdict(list)
    for prior in sorted(priors, key=repr):
        total_weight = sum(component.weight for component in prior.mixture_components)
        normaliser = len(priors) * max(total_weight, 1)
        for component in prior.mixture_components:
            count = math.ceil(_MERGE_DRAW_COUNT * component.weight / normaliser)
            count += _MERGE_EXTRA_DRAW_COUNT
            points = draw_in_support(component, prior.slowest_rate, count, rng)
            weights = np.full(count, component.weight / normaliser / count)
            draws_by_order[component.order].append(np.column_stack([weights, points]))
    components = []
    for order, draw_blocks in sorted(draws_by_order.items()):
        draws = np.vstack(draw_blocks)
        components += fit_gaussian_mixture(
            order, draws[:, 1:], draws[:, 0], _MERGE_MIN_SD, MAX_MIXTURE_COMPONENTS
        )
    slowest_rate = min(prior.slowest_rate for prior in priors)
    return structs.replace(
        priors[0],
        format_version=PRIOR_FORMAT_VERSION,
        slowest_rate=slowest_rate,
        mixture_components=tuple(select_supported_components(components, slowest_rate)),
        bounds=average_rate_bounds([prior.bounds for prior in priors]),
    )


def select_supported_components(
    components: list[MixtureComponent], slowest_rate: float
) -> list[MixtureComponent]:
    """Return the components that have enough mass within the prior's bounds on rates and K1."""
    return [component for component in components if estimate_support_mass(component, slowest_rate)]


def _partition_points(points: Array, weights: Array, group_count: int) -> Array:
    """Return initial responsibilities, by repeatedly splitting a group across its principal axis.

    The group with the greatest scatter is split each time. Random centres would make the result
    jump with any rounding of the data. The result has shape (group_count, point_count).
    """
    labels = np.zeros(len(points), int)
    for new_label in range(1, group_count):
        masses = (labels == np.arange(new_label)[:, None]) * weights + 1e-300
        means = masses @ points / masses.sum(axis=1)[:, None]
        deviations = points - means[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(_compute_scatter_matrices(deviations, masses))
        widest = eigenvalues[:, -1].argmax()
        is_above_mean = deviations[widest] @ eigenvectors[widest, :, -1] > 0
        labels[(labels == widest) & is_above_mean] = new_label
    return labels == np.arange(group_count)[:, None]


def _compute_scatter_matrices(deviations: Array, masses: Array) -> Array:
    """Return each group's weighted sum of outer products.

    `deviations` has shape (group_count, point_count, dimension_count), and `masses` its first two.
    """
    return (deviations.swapaxes(1, 2) * masses[:, None]) @ deviations
