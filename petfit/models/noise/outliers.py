"""Robust treatment of outlying frames, after which the noise is modelled as normal.

Voxels are winsorised, and regional TACs are fitted by iteratively reweighted least squares. Student
t errors would also be robust, but under skewed noise they estimate the mode, which is below the
mean.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from petfit.models.noise.variance_profile import SubspaceDecomposition
from petfit.models.parameters import NOISE_FLOOR
from petfit.models.responses.rate_grid import RateGrid
from petfit.numerics.arrays import Array

# A frame keeps half its weight at this many SDs, which normal noise reaches once in 16,000 frames.
_HALF_WEIGHT_RESIDUAL_SDS = 4.0
# An outlier biases the fit towards itself, and each iteration removes most of that bias.
_REWEIGHTING_ITERATIONS = 5
# In a voxel's noise SDs. Skewness biases a winsorised frame by less than this; a larger change is
# the removal of corrupt data.
_MAX_BIAS_CORRECTION_SDS = 0.1


@dataclass(frozen=True)
class Winsoriser:
    """Winsorisation of voxel TACs, with a correction for its bias.

    Right-skewed noise is clipped more above than below, so each frame's mean loss is added back.
    """

    decomposition: SubspaceDecomposition
    bias_correction: Array  # in units of a voxel's noise SD; shape (frame_count,)

    def __call__(self, tacs: Array) -> Array:
        """Return `tacs`, shape (tac_count, frame_count), winsorised and corrected for bias."""
        winsorised = self.decomposition.winsorise_tacs(tacs)
        noise_sd = self.decomposition.estimate_noise_sd(winsorised)
        return winsorised + noise_sd[:, None] * self.bias_correction


def fit_winsoriser(sample_tacs: Array, decomposition: SubspaceDecomposition) -> Winsoriser:
    """Estimate winsorisation's bias in each frame from `sample_tacs`, (tac_count, frame_count)."""
    winsorised = decomposition.winsorise_tacs(sample_tacs)
    noise_sd = decomposition.estimate_noise_sd(winsorised)
    mean_loss = np.mean((sample_tacs - winsorised) / noise_sd[:, None], axis=0)
    limit = _MAX_BIAS_CORRECTION_SDS / np.sqrt(decomposition.weights)
    return Winsoriser(decomposition, np.clip(mean_loss, -limit, limit))


class RobustFit(NamedTuple):
    """A robust spectral fit of one TAC. Arrays have shape (frame_count,), except `amplitudes`."""

    cleaned_tac: Array  # the data, with outliers shrunk towards the fit
    predicted_tac: Array
    amplitudes: Array  # one for each of GRID_RATES
    leverage: Array  # the diagonal of the hat matrix
    noise_sd: float  # in a frame of weight 1


def fit_robust_spectrum(tac: Array, weights: Array, rate_grid: RateGrid) -> RobustFit:
    """Fit a non-negative spectrum to a regional TAC, with redescending weights for outliers.

    `tac` and its inverse variances `weights` have shape (frame_count,). The noise is assumed to be
    symmetric, which that of a single voxel is not.
    """
    sqrt_weights = np.sqrt(weights)
    min_sd = NOISE_FLOOR * np.abs(tac).max() * np.median(sqrt_weights)
    columns = np.column_stack([rate_grid.responses, rate_grid.blood_tac])
    robust_weights = np.ones(len(tac))
    for _ in range(_REWEIGHTING_ITERATIONS):
        total_weights = robust_weights * weights
        spectrum = rate_grid.fit_spectrum(tac, total_weights)
        residuals = tac - spectrum.predicted_tac
        design = np.sqrt(total_weights)[:, None] * columns[:, spectrum.coefficients > 0]
        leverage = np.sum(np.linalg.qr(design).Q ** 2, axis=1)
        # Residuals are studentised, since the fit follows a frame of high leverage and hides it.
        magnitudes = np.abs(sqrt_weights * residuals) / np.sqrt(np.maximum(1 - leverage, 0.05))
        median_magnitude = np.median(magnitudes[leverage < 0.95].tolist() or [0.0])
        robust_sd = median_magnitude / ndtri(0.75) + min_sd
        robust_weights = 1 / (1 + (magnitudes / (_HALF_WEIGHT_RESIDUAL_SDS * robust_sd)) ** 6)
    shrunk_residuals = robust_weights * residuals
    degrees_of_freedom = max(np.sum(robust_weights * (1 - leverage)), 1.0)
    noise_sd = np.sqrt(np.sum(weights * shrunk_residuals**2) / degrees_of_freedom + min_sd**2)
    return RobustFit(
        cleaned_tac=spectrum.predicted_tac + shrunk_residuals,
        predicted_tac=spectrum.predicted_tac,
        amplitudes=spectrum.amplitudes,
        leverage=leverage,
        noise_sd=float(noise_sd),
    )
