"""Fit a scan's mean TAC by spectral analysis, and estimate the input delay from that fit.

    C(t) = vB B(t - delay) + (1 - vB) sum_i phi_i exp(-theta_i t) conv P(t - delay),  phi_i >= 0

P is the input and B is whole blood. A non-negative spectrum (Cunningham and Jones, 1993) fits any
mixture of tissues. The delay is the posterior mode. An earlier arrival looks almost exactly like a
higher vB, so where the TAC cannot separate them, a heavy-tailed prior on vB decides.
"""

from dataclasses import dataclass

import numpy as np

from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.models.parameters import NOISE_FLOOR
from petfit.models.responses.convolution import Convolution
from petfit.models.responses.rate_grid import GRID_RATES, RateGrid
from petfit.numerics.arrays import Array

# A longer delay, of either sign, more probably means that the clocks or the time units differ.
DELAY_SEARCH_RADIUS_SECONDS = 120.0
# The radius and step of each grid search, in seconds. Each refines the previous one, which takes
# far fewer fits than one fine grid. The second is wide, since the delay trades off against vB.
_GRID_SEARCH_STAGES = ((DELAY_SEARCH_RADIUS_SECONDS, 12.0), (18.0, 2.0), (2.0, 0.5), (0.5, 0.1))
# This normal prior is weak, and decides only between delays that fit about equally well.
_DELAY_PRIOR_SD_SECONDS = 30.0
# The Cauchy prior on vB. Blood fills about 3 to 6% of a brain.
_VB_PRIOR_LOCATION = 0.045
_VB_PRIOR_SCALE = 0.015
# Smaller differences in the relative residual norm are numerical, and must not outweigh the priors.
_MIN_RESIDUAL_NORM = 0.1 * NOISE_FLOOR


@dataclass(frozen=True)
class MeanTacFit:
    """The spectral fit of a scan's mean TAC."""

    tac: Array
    predicted_tac: Array
    k1: float  # mL/cm3/min
    vb: float
    vd: float  # mL/cm3
    relative_residual_norm: float  # the norm of the weighted residuals over that of the TAC
    residual_autocorrelation: float  # at lag 1


def fit_mean_tac(
    mean_tac: Array, weights: Array, rate_grid: RateGrid, slowest_rate: float
) -> MeanTacFit:
    """Fit `mean_tac` by non-negative least squares, with blood and the rates of `rate_grid`.

    `weights` are the frames' inverse variances. Rates below `slowest_rate`, per minute, are unused.
    """
    amplitudes, predicted_tac = rate_grid.fit_spectrum(mean_tac, weights, slowest_rate)
    vb = amplitudes[-1]
    phi = amplitudes[:-1] / max(1 - vb, 0.01)
    sqrt_weights = np.sqrt(weights)
    residuals = sqrt_weights * (mean_tac - predicted_tac) / np.linalg.norm(sqrt_weights * mean_tac)
    autocorrelation = residuals[1:] @ residuals[:-1] / (residuals @ residuals + 1e-300)
    return MeanTacFit(
        tac=mean_tac,
        predicted_tac=predicted_tac,
        k1=float(phi.sum()),
        vb=float(vb),
        vd=float(phi @ (1 / GRID_RATES)),
        relative_residual_norm=float(np.linalg.norm(residuals)),
        residual_autocorrelation=float(autocorrelation),
    )


def fit_mean_tac_at_delay(
    mean_tac: Array,
    weights: Array,
    frames: Frames,
    convolution: Convolution,
    input_function: InputFunction,
    delay: float,
) -> MeanTacFit:
    """Fit `mean_tac` with every rate of the grid, and with the input delayed by `delay` seconds.

    `convolution` is that of the input's tracer with GRID_RATES, which callers reuse across delays.
    """
    rate_grid = RateGrid(
        convolution.compute_frame_values(frames, delay),
        input_function.compute_blood_tac(frames, delay),
    )
    return fit_mean_tac(mean_tac, weights, rate_grid, 0.0)


def compute_vb_penalty(vb: Array | float, scale: float) -> Array:
    """Return -2 log of a Cauchy prior density with this `scale` at `vb`, up to a constant."""
    return 2 * np.log1p(((vb - _VB_PRIOR_LOCATION) / scale) ** 2)


def estimate_delay(
    mean_tac: Array,
    frames: Frames,
    input_function: InputFunction,
    weights: Array,
    expected_delay: float = 0.0,
) -> float:
    """Return the posterior mode of the input delay, rounded to 0.1 s.

    The delay is positive if the tracer reaches the tissue later than the blood samples show. Its
    prior and its search are centred on `expected_delay`. `weights` are inverse variances.
    """
    convolution = Convolution(input_function.tracer, GRID_RATES)

    def compute_deviance(delay: float) -> float:
        fit = fit_mean_tac_at_delay(mean_tac, weights, frames, convolution, input_function, delay)
        delay_penalty = ((delay - expected_delay) / _DELAY_PRIOR_SD_SECONDS) ** 2
        penalty = compute_vb_penalty(fit.vb, _VB_PRIOR_SCALE) + delay_penalty
        return len(frames) * np.log(fit.relative_residual_norm**2 + _MIN_RESIDUAL_NORM**2) + penalty

    best_delay = expected_delay
    for radius, step in _GRID_SEARCH_STAGES:
        trial_delays = best_delay + np.arange(-radius, radius + step / 2, step)
        best_delay = min(trial_delays, key=compute_deviance)
    return round(float(best_delay), 1) + 0.0  # adding zero turns -0.0 into 0.0
