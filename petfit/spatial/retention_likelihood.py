"""The likelihood of a voxel's TAC at each knot of retention, under the scan's prior.

This is a fast approximation to the model's likelihood. The prior predictive distribution at a knot
is summarised by a Gaussian mixture, with one component for each range of the TAC's norm, in the few
principal components that hold the kinetics.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from petfit.estimation.empirical_bayes.support_points import select_vb_prior
from petfit.jit.structs import allocate
from petfit.models.compiled import CompiledModel, predict_tacs
from petfit.models.kinetics.base import KineticModel
from petfit.models.priors.draws import compute_draw_retentions, draw_kinetics
from petfit.models.priors.local import KNOT_COUNT, RetentionKnots
from petfit.models.priors.rate_bounds import make_particle_blocks
from petfit.numerics.arrays import Array

_DRAW_COUNT = 8192  # for each model order, which gives the mass at a rare knot to about 10%
# The prior quantiles of the first and last knots. The lower tail is mostly the standard prior.
_KNOT_QUANTILE_RANGE = (0.02, 0.99)
# These quantiles of the TAC's norm divide a knot's draws into components. The outer components take
# the standard prior's extreme TACs.
_NORM_QUANTILES = np.array([0.03, 0.25, 0.5, 0.75, 0.97])
# Further ones hold only noise, in any voxel that is noisy enough to need a prior.
_PRINCIPAL_COMPONENT_COUNT = 6
# Log noise variances are rounded to multiples of this, so that voxels can share their coefficients.
_LOG_VARIANCE_STEP = 0.15
# Relative to a voxel's most probable component, so that no knot has a likelihood of zero.
_MIN_LOG_DENSITY = -20.0


@dataclass(frozen=True)
class PriorPredictiveSample:
    """TACs drawn from the scan's prior, and the knots that span their retention."""

    knots: RetentionKnots
    tacs: Array  # shape (draw_count, frame_count), in the compiled model's scale
    blood_mode: Array  # the change in a TAC for one SD of vB
    weights: Array  # shape (draw_count, KNOT_COUNT); the whole array sums to 1

    @property
    def knot_probabilities(self) -> Array:
        """The prior probability of each knot."""
        return self.weights.sum(axis=0)


class _GaussianComponent(NamedTuple):
    log_weight: float
    mean: Array
    covariance: Array


def draw_prior_predictive(
    compiled: CompiledModel, model: KineticModel, slowest_rate: float, mean_tac_vb: float
) -> PriorPredictiveSample:
    """Draw noiseless TACs from the prior, and assign them to evenly spaced knots of retention.

    Args:
        compiled: The scan's compiled model, which holds the prior.
        model: The kinetic model, for its model orders.
        slowest_rate: The prior's lower bound on rates, per minute.
        mean_tac_vb: The blood volume fraction of the scan's mean TAC.
    """
    prior = compiled.prior
    rng = np.random.default_rng(0)
    component_counts = [model.count_components(order) for order in model.orders]
    draws_by_order = [
        draw_kinetics(prior, slowest_rate, component_count, _DRAW_COUNT, rng)
        for component_count in component_counts
    ]
    order_probabilities = softmax(prior.log_order_odds[component_counts].astype(float))
    draw_weights = np.repeat(order_probabilities, _DRAW_COUNT) / _DRAW_COUNT
    retentions = np.concatenate([compute_draw_retentions(prior, draws) for draws in draws_by_order])

    first_knot, last_knot = np.quantile(
        retentions, _KNOT_QUANTILE_RANGE, weights=draw_weights, method="inverted_cdf"
    )
    knots = allocate(RetentionKnots)
    knots.is_enabled = True
    knots.start = first_knot
    knots.spacing = (last_knot - first_knot) / (KNOT_COUNT - 1) + 1e-6
    positions = np.clip((retentions - first_knot) / knots.spacing, 0, KNOT_COUNT - 1)
    # Linear interpolation shares each draw between its two nearest knots.
    knot_weights = np.maximum(1 - np.abs(positions[:, None] - np.arange(KNOT_COUNT)), 1e-7)
    knots.mass[component_counts] = knot_weights.reshape(-1, _DRAW_COUNT, KNOT_COUNT).mean(axis=1)

    tissue_tacs = np.vstack(
        [
            predict_tacs(
                compiled, len(phi), make_particle_blocks(log_rates, phi).reshape(-1, _DRAW_COUNT)
            )
            for log_rates, phi in draws_by_order
        ]
    )
    vb = select_vb_prior(compiled, mean_tac_vb)
    blood_tac = compiled.blood_tac[: compiled.frame_count]
    return PriorPredictiveSample(
        knots=knots,
        tacs=(1 - vb.mean) * tissue_tacs + vb.mean * blood_tac,
        blood_mode=vb.sd * blood_tac,
        weights=draw_weights[:, None] * knot_weights,
    )


class KnotLikelihood:
    """A Gaussian mixture for each knot, which approximates the density of a noisy TAC."""

    def __init__(self, sample: PriorPredictiveSample, frame_slice: slice) -> None:
        """Fit the mixtures to `sample`, using only the frames in `frame_slice`."""
        tacs = sample.tacs[:, frame_slice]
        blood_mode = sample.blood_mode[frame_slice]
        norms = np.linalg.norm(tacs, axis=1)
        directions = tacs * (np.sqrt(sample.weights.sum(axis=1)) / norms)[:, None]
        blood_moment = np.outer(blood_mode, blood_mode) / np.median(norms) ** 2
        second_moment = directions.T @ directions + blood_moment
        self._frame_slice = frame_slice
        self._axes = np.linalg.eigh(second_moment).eigenvectors[:, -_PRINCIPAL_COMPONENT_COUNT:]

        scores = tacs @ self._axes
        blood_scores = blood_mode @ self._axes
        components = [
            component
            for knot_weights in sample.weights.T
            for component in _fit_components_by_norm(scores, norms, knot_weights)
        ]
        self._log_weights = np.array([component.log_weight for component in components])
        self._means = np.array([component.mean for component in components])
        covariances = np.array([component.covariance for component in components])
        self._eigenvalues, self._eigenvectors = np.linalg.eigh(
            covariances + np.outer(blood_scores, blood_scores)
        )
        self._coefficients_by_level: dict[int, Array] = {}

    def evaluate(self, tacs: Array, noise_sd: Array) -> Array:
        """Return each TAC's likelihood at each knot, up to a factor for each TAC.

        `tacs`, of shape (tac_count, frame_count), and `noise_sd`, of shape (tac_count,), are in the
        compiled model's scale. The result has shape (tac_count, KNOT_COUNT).
        """
        tac_count = len(tacs)
        noise_levels = np.round(2 * np.log(noise_sd) / _LOG_VARIANCE_STEP).astype(int)
        sort_indices = np.argsort(noise_levels, kind="stable")
        # With a constant as the last coordinate, a log density is linear in the pairwise products.
        scores = self._axes.T @ tacs[sort_indices, self._frame_slice].T
        coordinates = np.vstack([scores, np.ones(tac_count)])
        i, j = np.triu_indices(len(coordinates))
        products = coordinates[i] * coordinates[j]

        log_densities = np.empty((len(self._means), tac_count))
        levels, starts = np.unique(noise_levels[sort_indices], return_index=True)
        for level, start, stop in zip(levels, starts, [*starts[1:], tac_count], strict=True):
            if level not in self._coefficients_by_level:
                self._coefficients_by_level[level] = self._compute_coefficients(level)
            coefficients = self._coefficients_by_level[level]
            np.matmul(coefficients, products[:, start:stop], out=log_densities[:, start:stop])

        densities = np.empty(log_densities.shape, np.float32)
        np.subtract(log_densities, log_densities.max(axis=0), out=densities)
        np.maximum(densities, _MIN_LOG_DENSITY, out=densities)
        np.exp(densities, out=densities)
        sorted_likelihood = densities.reshape(KNOT_COUNT, -1, tac_count).sum(axis=1).T
        return sorted_likelihood[np.argsort(sort_indices)]

    def _compute_coefficients(self, noise_level: int) -> Array:
        """Return a row for each component: its log density as a quadratic form in the scores."""
        variances = np.maximum(self._eigenvalues, 0) + np.exp(noise_level * _LOG_VARIANCE_STEP)
        precision = self._eigenvectors / variances[:, None] @ self._eigenvectors.swapaxes(1, 2)
        linear = np.matvec(precision, self._means)
        log_determinant = np.log(variances).sum(axis=1)
        constant = self._log_weights - (log_determinant + np.vecdot(linear, self._means)) / 2
        quadratic_form = np.block(
            [[-precision, linear[:, :, None]], [linear[:, None], 2 * constant[:, None, None]]]
        )
        i, j = np.triu_indices(quadratic_form.shape[1])
        return quadratic_form[:, i, j] * np.where(i == j, 0.5, 1)


def _fit_components_by_norm(
    scores: Array, norms: Array, weights: Array
) -> Iterator[_GaussianComponent]:
    """Yield the weighted moments of one knot's draws in each range of their TACs' norms."""
    is_near_knot = weights > 1e-6 * weights.max()
    scores = scores[is_near_knot]
    norms = norms[is_near_knot]
    weights = weights[is_near_knot] / weights[is_near_knot].sum()
    edges = np.quantile(norms, _NORM_QUANTILES, weights=weights, method="inverted_cdf")
    range_indices = np.searchsorted(edges, norms)
    for range_index in range(len(edges) + 1):
        masses = weights * (range_indices == range_index) + 1e-12 * weights
        mean = masses @ scores / masses.sum()
        covariance = (masses * (scores - mean).T) @ (scores - mean) / masses.sum()
        yield _GaussianComponent(np.log(masses.sum()), mean, covariance)
