"""The variance profile: the relative noise variance of each frame.

Only its shape matters, since each voxel has a separate noise scale. Every model TAC lies near a
low-dimensional kinetic subspace, so whatever lies outside that subspace is noise.

Throughout, `tacs` has shape (tac_count, frame_count), and `responses`, shape
(frame_count, response_count), span the TACs that the model can predict.
"""

import math
from dataclasses import dataclass

import numpy as np

from petfit.data.frames import Frames
from petfit.models.parameters import NOISE_FLOOR
from petfit.numerics.arrays import Array

# With fewer TACs, an estimated profile's sampling error would exceed the error of the formula.
MIN_PROFILE_TAC_COUNT = 200
# This many estimate a frame's variance to about 2%, if their noise is normal and independent.
_MAX_PROFILE_TAC_COUNT = 5000
# The whitening depends on the profile, so the two are estimated alternately. More iterations cost
# time.
_PROFILE_ITERATIONS = 12
# Responses are smooth in the rate, so few dimensions hold them. More would leave fewer for noise.
_MAX_KINETIC_DIMENSIONS = 10
# This many estimate a voxel's noise SD to about 16%. Each is one more image to denoise.
_MAX_NOISE_DIMENSIONS = 20
# In median absolute residuals. That is 2.7 SDs, which alters under 1% of normal noise.
_WINSORISATION_THRESHOLD = 4.0
# An outlier biases the fit towards itself, and each iteration removes part of that bias.
_WINSORISATION_ITERATIONS = 6
# Relative to the median frame's. A frame before the tracer arrives can be exactly zero, and must
# not outweigh the whole scan.
_MIN_RELATIVE_VARIANCE = 0.05**2
# A fraction of the peak. Randoms and scatter make a frame noisy even before the tracer arrives.
_BACKGROUND_FRACTION = 0.1
# Squared residuals are capped at this quantile, so that a few outliers do not set a frame's weight.
_RESIDUAL_CAP_QUANTILE = 0.99


@dataclass(frozen=True)
class SubspaceDecomposition:
    """Bases of the kinetic subspace and of a pure-noise subspace that is orthogonal to it.

    Both include the square roots of the weights, so the noise of `tacs @ basis` is white.
    """

    weights: Array  # shape (frame_count,)
    kinetic_basis: Array  # shape (frame_count, kinetic_dimension_count)
    noise_basis: Array  # shape (frame_count, noise_dimension_count)

    def winsorise_tacs(self, tacs: Array) -> Array:
        """Return `tacs` with each outlying frame's residual from the kinetic subspace clipped.

        The results are Huber's pseudo-observations, shape (tac_count, frame_count).
        """
        sqrt_weights = np.sqrt(self.weights)
        basis = self.kinetic_basis / sqrt_weights[:, None]
        hat_matrix = basis @ basis.T
        leverage = np.sum(basis**2, axis=1)
        residual_sd = np.sqrt(np.maximum(1 - leverage, 0.1))
        residual_matrix = np.eye(len(sqrt_weights)) - hat_matrix
        residuals = tacs @ (sqrt_weights[:, None] * residual_matrix / residual_sd)
        residuals = residuals.astype(np.float32)
        # The standardised residuals are linear in the removed excess, so refitting is cheap.
        refit_matrix = (residual_sd[:, None] * hat_matrix / residual_sd).astype(np.float32)
        excess = _compute_excess(residuals)
        outlier_rows = np.flatnonzero(excess.any(axis=1))
        residuals = residuals[outlier_rows]
        excess = excess[outlier_rows]
        for _ in range(_WINSORISATION_ITERATIONS - 1):
            excess = _compute_excess(residuals + excess @ refit_matrix)
        winsorised = np.array(tacs, float)
        winsorised[outlier_rows] -= excess * (residual_sd / sqrt_weights)
        return winsorised

    def estimate_noise_sd(self, tacs: Array) -> Array:
        """Return each TAC's noise SD in a frame of weight 1, shape (tac_count,)."""
        noise = (tacs @ self.noise_basis.astype(np.float32)).astype(float)
        variance = np.mean(noise**2, axis=1)
        min_sd = NOISE_FLOOR * np.abs(tacs).max(axis=1) * np.sqrt(np.median(self.weights))
        return np.sqrt(variance + min_sd**2).astype(np.float32)


def _compute_excess(residuals: Array) -> Array:
    """Return the signed amount by which each residual exceeds its row's clipping threshold."""
    median_magnitude = np.sort(np.abs(residuals), axis=1)[:, residuals.shape[1] // 2, None]
    threshold = _WINSORISATION_THRESHOLD * median_magnitude
    return residuals - np.maximum(np.minimum(residuals, threshold), -threshold)


def make_subspace_decomposition(responses: Array, weights: Array) -> SubspaceDecomposition:
    """Decompose the weighted frames into the span of `responses` and a pure-noise subspace.

    `responses` has shape (frame_count, response_count), and `weights` has shape (frame_count,).
    """
    sqrt_weights = np.sqrt(weights)[:, None]
    kinetic_basis = _compute_kinetic_basis(sqrt_weights * responses)
    frame_count, kinetic_count = kinetic_basis.shape
    # Random combinations of the frames, so that every noise direction has the scan's typical noise.
    combinations = np.random.default_rng(0).standard_normal((frame_count, _MAX_NOISE_DIMENSIONS))
    noise_basis = np.linalg.qr(np.column_stack([kinetic_basis, combinations])).Q[:, kinetic_count:]
    return SubspaceDecomposition(weights, sqrt_weights * kinetic_basis, sqrt_weights * noise_basis)


def add_background_activity(tac: Array) -> Array:
    """Return `tac`, clipped at zero, plus a fraction of its peak for randoms and scatter.

    A variance that is proportional to the result is positive even before the tracer arrives.
    """
    return np.maximum(tac, 0) + _BACKGROUND_FRACTION * np.abs(tac).max() + 1e-300


def compute_counting_variance(mean_tac: Array, frames: Frames, decay_rate: float = 0.0) -> Array:
    """Return each frame's variance under counting statistics, normalised to a median of 1.

    `mean_tac` is decay-corrected, and `decay_rate` is the isotope's decay constant per second.
    """
    variance = add_background_activity(mean_tac) / frames.duration
    # Decay correction amplifies the few late counts, and their noise with them.
    variance *= np.exp(np.minimum(decay_rate * (frames.start + frames.end) / 2, 20))
    return variance / np.median(variance)


def estimate_variance_profile(tacs: Array, responses: Array, initial_variance: Array) -> Array:
    """Estimate each frame's relative variance from what the kinetics cannot explain in many TACs.

    This is factor analysis within the span of `responses`: a direction counts as signal only as far
    as the TACs vary more along it than noise would, so few degrees of freedom are lost.

    Args:
        tacs: Shape (tac_count, frame_count).
        responses: Columns that span the model's TACs; shape (frame_count, response_count).
        initial_variance: The profile from which the iteration starts; shape (frame_count,).

    Returns:
        Shape (frame_count,), with a median of 1.
    """
    tacs = tacs[:: math.ceil(len(tacs) / _MAX_PROFILE_TAC_COUNT)]
    min_sd = NOISE_FLOOR * np.abs(tacs).max(axis=1, keepdims=True)
    variance = initial_variance
    for _ in range(_PROFILE_ITERATIONS):
        whitened = tacs / np.sqrt(variance)
        basis = _compute_kinetic_basis(responses / np.sqrt(variance)[:, None])
        residuals = whitened - whitened @ basis @ basis.T
        degrees_of_freedom = len(variance) - basis.shape[1]
        rss = np.sum(residuals**2, axis=1, keepdims=True)
        noise_sd = np.sqrt(rss / degrees_of_freedom + min_sd**2)
        variance_ratio = _estimate_residual_variance(whitened / noise_sd, basis)
        # Residuals below the noise floor carry no information, and leave the profile unchanged.
        variance = variance * (variance_ratio + np.mean((min_sd / noise_sd) ** 2))
        variance = np.maximum(variance / np.median(variance), _MIN_RELATIVE_VARIANCE)
    return variance


def _estimate_residual_variance(standardised: Array, basis: Array) -> Array:
    """Return each frame's noise variance in `standardised` TACs; a correct profile gives 1.

    The signal is removed by a Wiener filter within the span of the orthonormal `basis`.
    """
    second_moments = basis.T @ (standardised.T @ standardised) @ basis / len(standardised)
    eigenvalues, eigenvectors = np.linalg.eigh(second_moments)
    factors = basis @ eigenvectors
    smoother = factors * (1 - 1 / np.maximum(eigenvalues, 1)) @ factors.T
    squares = (standardised - standardised @ smoother) ** 2
    squares = np.minimum(squares, np.quantile(squares, _RESIDUAL_CAP_QUANTILE, axis=0))
    return squares.mean(axis=0) / np.maximum(1 - np.diag(smoother), 1e-6)


def _compute_kinetic_basis(responses: Array) -> Array:
    """Return the leading left singular vectors of `responses`, at most one for every two frames."""
    unit_responses = responses / np.linalg.norm(responses, axis=0)
    vectors = np.linalg.svd(unit_responses, full_matrices=False).U
    return vectors[:, : min(_MAX_KINETIC_DIMENSIONS, len(responses) // 2)]
