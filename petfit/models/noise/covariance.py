"""The error covariance of one regional TAC: noise, the input's error, and model discrepancy.

A measured TAC never follows its measured input exactly. If the frames' errors were independent,
that discrepancy would be attributed to a slow tissue. The two shared errors are Gaussian and are
linearised about a smooth fit, so they integrate out into the frames' covariance:

    covariance = noise_sd^2 diag(1 / weights) + M M^T

Each column of M, a mode, is the effect of one SD of an independent error. The sampler then fits the
whitened TAC.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction, make_interval_edges
from petfit.models.noise.log_variance import LogVarianceModel
from petfit.models.responses.rate_grid import GRID_RATES, RateGrid
from petfit.numerics.arrays import Array

# The discrepancy is a Gaussian process on the TAC's relative error, over log(time + offset), with a
# squared-exponential kernel. It varies about as fast as the TAC's features do. This length scale
# and the SDs below were tuned on measured PBR28 TACs, for a stable V_D and a calibrated interval.
_DISCREPANCY_LENGTH_SCALE = 0.45
_TIME_OFFSET_SECONDS = 60.0
# A scan with discrepancy also has smooth errors, which neither its residuals nor the blood samples'
# scatter show. The input's relative error has terms in these powers of the elapsed fraction of the
# scan, with these SDs for each unit of the discrepancy SD.
_DRIFT_POWERS = np.array([0.0, 0.5, 1.0, 2.0])
_DRIFT_SDS = np.array([0.7, 3.3, 3.3, 3.3])
# Metabolites and scatter add to the TAC itself late in the scan, as this power of time. This SD is
# reached after this many seconds, or at the end of a longer scan.
_LATE_ERROR_POWER = 2.5
_LATE_ERROR_SD = 3.2
_LATE_ERROR_SECONDS = 4500.0
# Per minute. The input's errors are propagated through a fit with no slower rate. A slower one may
# itself be such an error, and would mask the TAC's response to a late change of the input.
_MIN_LINEARISATION_RATE = 0.016
_RESPONSE_NODE_COUNT = 200  # the times at which a response is tabulated, 4% apart


@dataclass(frozen=True)
class TacErrors:
    """One TAC and the terms of its error covariance, in the TAC's unit."""

    tac: Array  # with outliers removed; shape (frame_count,)
    weights: Array  # shape (frame_count,)
    noise_sd: float  # in a frame of weight 1
    input_modes: Array  # from the input's sampling error; shape (frame_count, mode_count)
    discrepancy_modes: Array  # for a discrepancy SD of 1; shape (frame_count, mode_count)

    def stack_shared_modes(self, discrepancy_sd: float) -> Array:
        """Return M, shape (frame_count, mode_count), with M M^T the shared errors' covariance."""
        return np.column_stack([self.input_modes, discrepancy_sd * self.discrepancy_modes])

    def compute_whitening_matrix(self, discrepancy_sd: float) -> Array:
        """Return W, such that the errors of `tac @ W` have the covariance of the noise alone.

        W has shape (frame_count, frame_count). It derives from a symmetric square root, so each
        whitened value still corresponds to its frame.
        """
        sqrt_weights = np.sqrt(self.weights)[:, None]
        modes = sqrt_weights * self.stack_shared_modes(discrepancy_sd) / self.noise_sd
        directions, singular_values, _ = np.linalg.svd(modes, full_matrices=False)
        shrinkage = directions * (1 - (1 + singular_values**2) ** -0.5) @ directions.T
        return np.eye(len(sqrt_weights)) - sqrt_weights * shrinkage / sqrt_weights.T


@dataclass(frozen=True)
class ErrorModel:
    """A scan's model of the errors of its regional TACs."""

    input_function: InputFunction
    variance_model: LogVarianceModel
    discrepancy_sd: float = 0.0  # the SD of the kinetic model's relative error

    def estimate_tac_errors(self, tac: Array, rate_grid: RateGrid, delay: float) -> TacErrors:
        """Estimate the noise of `tac`, and linearise the shared errors about a smooth fit of it.

        `tac` has shape (frame_count,), and `rate_grid` is for the same `delay`, in seconds.
        """
        fit, weights = self.variance_model.smooth_tac(tac, rate_grid)
        spectrum = rate_grid.fit_spectrum(fit.cleaned_tac, weights, _MIN_LINEARISATION_RATE)
        sensitivity = _compute_input_sensitivity(
            spectrum.amplitudes, self._interval_edges, self.variance_model.frames, delay
        )
        uncertainty = self.input_function.uncertainty
        input_modes = sensitivity @ uncertainty.modes if uncertainty else np.zeros((len(tac), 0))
        drift_modes = sensitivity @ self._input_drift_modes
        tissue_modes = fit.predicted_tac[:, None] * self._relative_error_modes
        return TacErrors(
            tac=fit.cleaned_tac,
            weights=weights,
            noise_sd=fit.noise_sd,
            input_modes=input_modes,
            discrepancy_modes=np.column_stack([drift_modes, tissue_modes]),
        )

    @cached_property
    def _interval_edges(self) -> Array:
        """The edges, in seconds, of the intervals over which the input's errors are tabulated."""
        if uncertainty := self.input_function.uncertainty:
            return uncertainty.edges
        return make_interval_edges(self.variance_model.frames.end[-1])

    @cached_property
    def _input_drift_modes(self) -> Array:
        """The smooth errors of the input's area in each interval, for a discrepancy SD of 1."""
        edges = self._interval_edges
        elapsed_fraction = (edges[1:] + edges[:-1]) / 2 / self.variance_model.frames.end[-1]
        areas = np.diff(self.input_function.tracer.integrate(edges))
        modes = areas[:, None] * elapsed_fraction[:, None] ** _DRIFT_POWERS * _DRIFT_SDS
        return modes * self.input_function.smooth_error_scale

    @cached_property
    def _relative_error_modes(self) -> Array:
        """A square root of the TAC's relative error covariance, for a discrepancy SD of 1."""
        time = np.maximum(self.variance_model.frames.time, 0)
        x = np.log(time + _TIME_OFFSET_SECONDS) / _DISCREPANCY_LENGTH_SCALE
        eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-0.5 * (x - x[:, None]) ** 2))
        keep_mask = eigenvalues > 1e-8 * eigenvalues[-1]
        process_modes = eigenvectors[:, keep_mask] * np.sqrt(eigenvalues[keep_mask])
        late_sd = self.input_function.smooth_error_scale * _LATE_ERROR_SD
        late_mode = late_sd * (time / max(_LATE_ERROR_SECONDS, time[-1])) ** _LATE_ERROR_POWER
        return np.column_stack([process_modes, late_mode])


def _compute_input_sensitivity(
    amplitudes: Array, edges: Array, frames: Frames, delay: float
) -> Array:
    """Return the derivative of each frame's mean with respect to the input's area in each interval.

    `amplitudes` are the tissue's at GRID_RATES, and `edges` and `delay` are in seconds. The result
    has shape (frame_count, interval_count).
    """
    is_active = amplitudes > 0
    rates = GRID_RATES[is_active]
    lags = np.append(0, np.geomspace(1, 2 * edges[-1], _RESPONSE_NODE_COUNT))
    # The impulse response, integrated from zero to each lag.
    step_response = -np.expm1(-np.outer(lags, rates / 60)) @ (amplitudes[is_active] / rates)
    arrival_times = (edges[1:] + edges[:-1]) / 2 + delay
    at_start = np.interp(frames.start[:, None] - arrival_times, lags, step_response)
    at_end = np.interp(frames.end[:, None] - arrival_times, lags, step_response)
    return (at_end - at_start) / frames.duration[:, None]
