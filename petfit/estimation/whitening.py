"""Whiten a regional TAC against correlated errors, and decompose its posterior variance.

A TAC's errors are its independent noise, plus errors that the whole scan shares: those of the input
and the model discrepancy. Multiplying the TAC and the model's responses by a whitening matrix makes
the frames' errors independent, as the samplers assume.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from petfit.models.compiled import (
    CompiledModel,
    apply_frame_weights,
    apply_linear_transform,
    predict_tacs,
)
from petfit.models.noise.covariance import TacErrors
from petfit.models.parameters import LOG_SIGMA, OUTCOME
from petfit.numerics.arrays import Array
from petfit.sampling.posterior import PosteriorBatch

# For each model order. Their Monte Carlo error adds under 2% to a TAC's independent variance.
ERROR_DECOMPOSITION_DRAW_COUNT = 512


class _PosteriorPredictions(NamedTuple):
    """The posterior draws of all model orders."""

    weights: Array  # shape (draw_count,); they sum to 1
    tacs: Array  # shape (draw_count, frame_count), in the compiled model's scale


@dataclass(frozen=True)
class WhitenedTac:
    """One TAC and its model, both transformed so that the frames' errors are independent.

    The methods take the `posteriors` of this TAC alone, which must include draws.
    """

    compiled: CompiledModel
    tac: Array  # the original TAC times `matrix`
    matrix: Array  # shape (frame_count, frame_count)

    def compute_residual(self, posteriors: PosteriorBatch) -> Array:
        """Return the whitened TAC minus its posterior mean prediction.

        The sampler's own mean prediction is not used. It averages only sixteen draws, which vary
        widely under shared errors.
        """
        predictions = self._predict_draws(posteriors)
        return self.tac - predictions.weights @ predictions.tacs / self._frame_scale

    def invert_whitening(self, whitened_tac: Array) -> Array:
        """Return the TAC that, multiplied by `matrix`, gives `whitened_tac`."""
        return np.linalg.solve(self.matrix.T, whitened_tac)

    def compute_independent_variance_fraction(self, posteriors: PosteriorBatch) -> float:
        """Return the fraction of the outcome's posterior variance that is due to independent noise.

        The gradient of the posterior mean with respect to the data is the outcome's covariance with
        the predicted TAC, over the noise variance. The whitened noise is propagated through it.
        """
        weights, predicted_tacs = self._predict_draws(posteriors)
        draws = np.hstack(posteriors.draws[0])
        # The scale is compressed, so that a rare draw of a huge outcome cannot dominate.
        outcome = np.arcsinh(draws[OUTCOME] / (0.5 * weights @ draws[OUTCOME] + 1e-30))
        outcome -= weights @ outcome
        gradient = (weights * outcome) @ predicted_tacs / np.exp(weights @ draws[LOG_SIGMA])
        scaled_matrix = self.matrix * self._frame_scale / self._frame_scale[:, None]
        independent_variance = np.sum((scaled_matrix @ gradient) ** 2)
        return float(min(independent_variance / (weights @ outcome**2 + 1e-30), 1.0))

    @property
    def _frame_scale(self) -> Array:
        return self.compiled.scale[: len(self.tac)].astype(float)

    def _predict_draws(self, posteriors: PosteriorBatch) -> _PosteriorPredictions:
        predicted_tacs = [
            predict_tacs(self.compiled, component_count, draws)
            for component_count, draws in enumerate(posteriors.draws[0], start=1)
        ]
        order_probabilities = posteriors.summary.probability[0, 1:].astype(float) + 1e-30
        weights = np.repeat(order_probabilities, posteriors.draws.shape[-1])
        return _PosteriorPredictions(weights / weights.sum(), np.vstack(predicted_tacs))


def whiten_regional_tac(
    compiled: CompiledModel, tac_errors: TacErrors, discrepancy_sd: float
) -> WhitenedTac:
    """Transform the TAC in `tac_errors`, and a copy of `compiled`, to independent errors.

    `discrepancy_sd` is the SD of the model's relative error.
    """
    matrix = tac_errors.compute_whitening_matrix(discrepancy_sd)
    model = apply_linear_transform(apply_frame_weights(compiled, tac_errors.weights), matrix)
    return WhitenedTac(model, tac_errors.tac @ matrix, matrix)
