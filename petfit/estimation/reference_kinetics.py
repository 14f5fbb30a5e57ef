"""The posterior of a reference tissue's rate constants, with one tissue compartment or two.

One tissue has only k2, which is integrated on an adaptively refined grid. Two tissues are
integrated by adaptive multiple importance sampling with Gaussian proposals (Cornuet et al., 2012).
Their coordinates are the logarithms of k2 / (1 + k3 / k4), k3 / k4 and k4. Scans determine the
first, so the posterior's ridge is straight in these coordinates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from petfit.models.responses.virtual_input import ReferenceKinetics
from petfit.numerics.arrays import Array

# A normal prior on log k2, log(k3 / k4) and log k4, with equal odds of one and two tissues. Two SDs
# span what has been measured in reference regions: k2 of 0.03 to 0.8, k3 / k4 of 0.1 to 2.5, and k4
# of 0.008 to 0.2 per minute.
_PRIOR_MEANS = np.log([0.15, 0.5, 0.04])
_PRIOR_SDS = np.array([0.8, 0.8, 0.8])
# A k2 that is too high only gives the targets one more tissue, so this fits almost any scan.
INITIAL_KINETICS = ReferenceKinetics(0.5)
_INITIAL_GRID_Z_SCORES = np.linspace(-3, 3, 13)
# Where SRTM holds, the evidence has a peak about 1% wide in k2, and falls steeply on one side. Each
# bisection adds a point on either side of the best, and seven reduce the grid's step to 0.3%.
_BISECTION_COUNT = 7
_PILOT_BISECTION_COUNT = 3
_ROUND_COUNT = 4
_DRAW_COUNT = 28  # in each round
_PILOT_DRAW_COUNT = 42
# Importance weights are tempered to this effective sample size before a proposal is fitted to them.
_MIN_ESS = 6.0
_VARIANCE_INFLATION = 1.5  # so that a proposal covers the posterior's tails

# Returns the scan's log evidence for each of the kinetics.
type LogEvidenceFunction = Callable[[list[ReferenceKinetics]], Array]


class _Gaussian(NamedTuple):
    mean: Array
    cholesky: Array  # the lower triangular factor of the covariance

    def draw_points(self, count: int, rng: np.random.Generator) -> Array:
        """Draw `count` points in antithetic pairs, so that even a few surround the mean."""
        offsets = rng.standard_normal((count // 2, len(self.mean))) @ self.cholesky.T
        return self.mean + np.vstack([offsets, -offsets])

    def compute_log_density(self, points: Array) -> Array:
        """Return the log density at each row of `points`."""
        z_scores = np.linalg.solve(self.cholesky, (points - self.mean).T)
        log_normaliser = np.log(np.sqrt(2 * np.pi) * np.diag(self.cholesky)).sum()
        return -0.5 * np.sum(z_scores**2, axis=0) - log_normaliser


@dataclass(frozen=True)
class KineticsPosterior:
    """Weighted draws from the posterior of a reference tissue's rate constants."""

    point_estimate: ReferenceKinetics
    draws: list[ReferenceKinetics]
    log_prior_mass: Array  # that each draw represents
    log_evidence: Array  # of the scan, given each draw
    two_tissue_probability: float
    proposal: _Gaussian | None  # adapted to the two-tissue posterior, if two are allowed

    @property
    def weights(self) -> Array:
        """The posterior probability of each draw."""
        return softmax(self.log_prior_mass + self.log_evidence)

    def resample_tempered(self, power: float, count: int) -> list[ReferenceKinetics]:
        """Return `count` equally weighted draws, with the evidence raised to `power`.

        The resampling is systematic, and involves no random numbers.
        """
        cumulative = np.cumsum(softmax(self.log_prior_mass + power * self.log_evidence))
        levels = (np.arange(count) + 0.5) / count
        return [self.draws[index] for index in np.searchsorted(cumulative, levels)]


class _WeightedPoints(NamedTuple):
    """The quadrature nodes or importance samples for one number of tissues."""

    points: Array  # shape (point_count, 1) for one tissue, or (point_count, 3) for two
    log_posterior: Array  # unnormalised
    log_weights: Array  # the weights sum to the marginal likelihood

    @property
    def log_evidence(self) -> Array:
        """The scan's log evidence at each point."""
        return self.log_posterior - _compute_log_prior(self.points)


def estimate_pilot_posterior(
    compute_log_evidence: LogEvidenceFunction, one_tissue: bool
) -> KineticsPosterior:
    """Return a coarse posterior of the reference's kinetics, from which to start refining.

    If `one_tissue` is true, two tissues are not considered.
    """
    return _integrate_posterior(
        compute_log_evidence,
        proposal=None if one_tissue else _make_prior(len(_PRIOR_MEANS)),
        bisection_count=_PILOT_BISECTION_COUNT,
        round_count=1,
        draw_count=_PILOT_DRAW_COUNT,
    )


def refine_posterior(
    compute_log_evidence: LogEvidenceFunction, pilot: KineticsPosterior
) -> KineticsPosterior:
    """Return the posterior of the reference's kinetics, starting from the proposal of `pilot`."""
    return _integrate_posterior(
        compute_log_evidence,
        proposal=pilot.proposal,
        bisection_count=_BISECTION_COUNT,
        round_count=_ROUND_COUNT,
        draw_count=_DRAW_COUNT,
    )


def _integrate_posterior(
    compute_log_evidence: LogEvidenceFunction,
    *,
    proposal: _Gaussian | None,
    bisection_count: int,
    round_count: int,
    draw_count: int,
) -> KineticsPosterior:
    """Integrate over one tissue, and over two if there is a `proposal`, and combine the results."""
    one_tissue = _integrate_one_tissue(compute_log_evidence, bisection_count)
    samples = [one_tissue]
    if proposal:
        two_tissues = _sample_two_tissues(compute_log_evidence, proposal, round_count, draw_count)
        samples.append(two_tissues)
        proposal = _adapt_proposal(two_tissues, proposal)
    probabilities = softmax([logsumexp(sample.log_weights) for sample in samples])
    if proposal and probabilities[1] > probabilities[0]:
        # The best draw may lie anywhere along the ridge, so the weighted mean is more stable.
        best_point = proposal.mean
    else:
        best_point = one_tissue.points[one_tissue.log_posterior.argmax()]
    log_evidence = np.concatenate([sample.log_evidence for sample in samples])
    return KineticsPosterior(
        point_estimate=_convert_to_kinetics(best_point[None])[0],
        draws=[kinetics for sample in samples for kinetics in _convert_to_kinetics(sample.points)],
        log_prior_mass=np.concatenate([sample.log_weights for sample in samples]) - log_evidence,
        log_evidence=log_evidence,
        two_tissue_probability=float(probabilities[1:].sum()),
        proposal=proposal,
    )


def _make_prior(dimension_count: int) -> _Gaussian:
    return _Gaussian(_PRIOR_MEANS[:dimension_count], np.diag(_PRIOR_SDS[:dimension_count]))


def _convert_to_kinetics(points: Array) -> list[ReferenceKinetics]:
    """Convert rows of the module's logarithmic coordinates to rate constants."""
    if points.shape[1] == 1:
        return [ReferenceKinetics(k2) for k2 in np.exp(points[:, 0]).tolist()]
    return [
        ReferenceKinetics(apparent_k2 * (1 + k3_over_k4), k3_over_k4 * k4, k4)
        for apparent_k2, k3_over_k4, k4 in np.exp(points).tolist()
    ]


def _compute_log_prior(points: Array) -> Array:
    """Return the log prior density of each row of `points`, a reference tissue's kinetics."""
    log_k2 = np.log([kinetics.k2 for kinetics in _convert_to_kinetics(points)])
    prior = _make_prior(points.shape[1])
    return prior.compute_log_density(np.column_stack([log_k2, points[:, 1:]]))


def _compute_log_posterior(compute_log_evidence: LogEvidenceFunction, points: Array) -> Array:
    return compute_log_evidence(_convert_to_kinetics(points)) + _compute_log_prior(points)


def _integrate_one_tissue(
    compute_log_evidence: LogEvidenceFunction, bisection_count: int
) -> _WeightedPoints:
    """Evaluate the posterior on a grid of log k2, which is repeatedly bisected around its mode."""
    grid = _PRIOR_MEANS[0] + _PRIOR_SDS[0] * _INITIAL_GRID_Z_SCORES
    log_posterior = _compute_log_posterior(compute_log_evidence, grid[:, None])
    for _ in range(bisection_count):
        upper_indices = np.clip(log_posterior.argmax(), 1, len(grid) - 2) + np.arange(2)
        midpoints = (grid[upper_indices - 1] + grid[upper_indices]) / 2
        at_midpoints = _compute_log_posterior(compute_log_evidence, midpoints[:, None])
        grid = np.insert(grid, upper_indices, midpoints)
        log_posterior = np.insert(log_posterior, upper_indices, at_midpoints)
    return _WeightedPoints(grid[:, None], log_posterior, log_posterior + np.log(np.gradient(grid)))


def _sample_two_tissues(
    compute_log_evidence: LogEvidenceFunction,
    proposal: _Gaussian,
    round_count: int,
    draw_count: int,
) -> _WeightedPoints:
    """Sample in adaptive rounds, and weight all draws against the mixture of all proposals."""
    rng = np.random.default_rng(round_count)
    points = np.empty((0, len(_PRIOR_MEANS)))
    log_posterior = np.empty(0)
    proposals = []
    for _ in range(round_count):
        proposals.append(proposal)
        new_points = proposal.draw_points(draw_count, rng)
        points = np.vstack([points, new_points])
        at_new_points = _compute_log_posterior(compute_log_evidence, new_points)
        log_posterior = np.append(log_posterior, at_new_points)
        log_densities = [gaussian.compute_log_density(points) for gaussian in proposals]
        log_weights = log_posterior - logsumexp(log_densities, axis=0) - np.log(len(new_points))
        sample = _WeightedPoints(points, log_posterior, log_weights)
        proposal = _adapt_proposal(sample, proposal)
    return sample


def _temper_weights(log_weights: Array) -> Array:
    """Return normalised weights, raised to the highest power that gives an ESS of `_MIN_ESS`."""
    tempered = softmax(np.geomspace(1, 1e-6, 60)[:, None] * log_weights, axis=1)
    has_enough_ess = 1 / np.sum(tempered**2, axis=1) >= _MIN_ESS
    return tempered[has_enough_ess.argmax() if has_enough_ess.any() else -1]


def _adapt_proposal(sample: _WeightedPoints, previous: _Gaussian) -> _Gaussian:
    """Fit a Gaussian to the tempered `sample`.

    It is widened along the shift from the `previous` mean, or it would follow a ridge too slowly.
    """
    weights = _temper_weights(sample.log_weights)
    mean = weights @ sample.points
    deviations = sample.points - mean
    bessel_correction = 1 - np.minimum(weights @ weights, 0.5)
    covariance = (weights * deviations.T) @ deviations / bessel_correction
    shift = mean - previous.mean
    covariance = _VARIANCE_INFLATION * covariance + np.outer(shift, shift)
    return _Gaussian(mean, np.linalg.cholesky(covariance + 1e-5 * np.eye(len(mean))))
