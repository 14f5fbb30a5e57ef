"""A log-linear model of the frames' noise variance in regional TACs, fitted to their residuals.

The log variance is linear in time, log duration, log activity and the log of any declared weights.
The coefficients have a normal prior that is centred on counting statistics with moderate decay,
whatever the isotope. So declared weights count only as far as the residuals support them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from petfit.data.frames import Frames
from petfit.models.noise.outliers import RobustFit, fit_robust_spectrum
from petfit.models.noise.variance_profile import add_background_activity
from petfit.models.responses.rate_grid import RateGrid
from petfit.numerics.arrays import Array, select_evenly_spaced

# The coefficients' prior. Over 90 minutes, decay adds 0.6 to the log variance with fluorine-18 and
# 3 with carbon-11. The exponents' SDs cover noise that is constant, or a constant percentage.
_PRIOR_MEANS = np.array([2.0, -1.0, 1.0, 0.0])
_PRIOR_SDS = np.array([2.0, 0.5, 0.5, 0.5])
_MAX_TAC_COUNT = 24  # estimates a frame's variance to 30%, which is ample for four coefficients
_REWEIGHTING_ITERATIONS = 4  # the fits depend on the weights, so the two are estimated alternately
_NEWTON_ITERATIONS = 4
# The largest deviation of a log variance from the median, so that no frame outweighs the scan.
_MAX_LOG_VARIANCE_DEVIATION = 8.0


class SmoothedTac(NamedTuple):
    """A robust fit of one TAC, and the frame weights that it used."""

    fit: RobustFit
    weights: Array


@dataclass(frozen=True)
class LogVarianceModel:
    """The regression of a frame's log noise variance on its timing and activity."""

    frames: Frames
    declared_weights: Array | None  # a table's `weight` column; shape (frame_count,)
    coefficients: Array  # of the four columns of `compute_features`

    def compute_features(self, smooth_tac: Array) -> Array:
        """Return the centred regressors, shape (frame_count, 4), for a noise-free `smooth_tac`."""
        frames = self.frames
        columns = (
            frames.time / frames.end[-1],
            np.log(frames.duration),
            np.log(add_background_activity(smooth_tac)),
        )
        # The last coefficient moves the log variance from the prior's formula to the declared one.
        declared_deviation = np.zeros(len(frames))
        if self.declared_weights is not None:
            prior_log_variance = np.column_stack(columns) @ _PRIOR_MEANS[:-1]
            declared_deviation = -np.log(self.declared_weights) - prior_log_variance
        features = np.column_stack([*columns, declared_deviation])
        return features - features.mean(axis=0)

    def compute_weights(self, smooth_tac: Array) -> Array:
        """Return the frames' inverse variances, with median 1, for a noise-free `smooth_tac`."""
        log_variance = self.compute_features(smooth_tac) @ self.coefficients
        log_variance -= np.median(log_variance)
        limit = _MAX_LOG_VARIANCE_DEVIATION
        return np.exp(-np.clip(log_variance, -limit, limit))

    def smooth_tac(self, tac: Array, rate_grid: RateGrid) -> SmoothedTac:
        """Fit a robust spectrum to `tac`, shape (frame_count,), with this model's weights.

        The weights come from a pilot fit, since weights from the noisy values would bias it low.
        """
        pilot_fit = rate_grid.fit_spectrum(tac, self.frames.duration)
        weights = self.compute_weights(pilot_fit.predicted_tac)
        return SmoothedTac(fit_robust_spectrum(tac, weights, rate_grid), weights)


def make_default_variance_model(
    frames: Frames, declared_weights: Array | None = None
) -> LogVarianceModel:
    """Return the model at its prior mean, which is counting statistics with moderate decay."""
    return LogVarianceModel(frames, declared_weights, _PRIOR_MEANS)


def fit_variance_model(
    tacs: Array, frames: Frames, declared_weights: Array | None, rate_grid: RateGrid
) -> LogVarianceModel:
    """Estimate the coefficients from the residuals of `tacs`, shape (tac_count, frame_count)."""
    tacs = select_evenly_spaced(tacs, _MAX_TAC_COUNT)
    model = make_default_variance_model(frames, declared_weights)
    pilot_tacs = [rate_grid.fit_spectrum(tac, frames.duration).predicted_tac for tac in tacs]
    features = np.array([model.compute_features(pilot_tac) for pilot_tac in pilot_tacs])
    for _ in range(_REWEIGHTING_ITERATIONS):
        fits = [model.smooth_tac(tac, rate_grid).fit for tac in tacs]
        squared_residuals = np.array([(fit.cleaned_tac - fit.predicted_tac) ** 2 for fit in fits])
        degrees_of_freedom = np.array([1 - fit.leverage for fit in fits])
        coefficients = _maximise_posterior(
            features, squared_residuals, degrees_of_freedom, model.coefficients
        )
        model = LogVarianceModel(frames, declared_weights, coefficients)
    return model


def _maximise_posterior(
    features: Array, squared_residuals: Array, degrees_of_freedom: Array, coefficients: Array
) -> Array:
    """Take Newton steps from `coefficients` towards the maximum of prior times REML likelihood.

    Each TAC has a separate variance scale, which is profiled out. `features` has shape
    (tac_count, frame_count, 4), and the next two arrays have shape (tac_count, frame_count).
    """
    total_degrees = degrees_of_freedom.sum(axis=1)[:, None] + 1e-9
    mean_features = np.einsum("cj,cjk->ck", degrees_of_freedom, features) / total_degrees
    centred = features - mean_features[:, None]
    for _ in range(_NEWTON_ITERATIONS):
        weighted = squared_residuals * np.exp(-np.clip(centred @ coefficients, -50, 50))
        standardised = total_degrees * weighted / (weighted.sum(axis=1, keepdims=True) + 1e-300)
        score = np.einsum("cj,cjk->k", standardised, centred) / 2
        gradient = score - (coefficients - _PRIOR_MEANS) / _PRIOR_SDS**2
        # With the larger of the observed and the expected information, a step never overshoots.
        frame_information = np.maximum(standardised, degrees_of_freedom)
        information = np.einsum("cj,cjk,cjl->kl", frame_information, centred, centred) / 2
        precision = information + np.diag(_PRIOR_SDS**-2.0)
        coefficients = coefficients + np.linalg.solve(precision, gradient)
    return coefficients
