"""Weighted least squares of tissue responses plus blood, over a fixed grid of rates.

Given its rates the model is linear, so these fits need no iteration or starting values. With normal
errors of unknown variance, a rate's deviance is degrees_of_freedom * log(RSS / minimum RSS): twice
the profile log likelihood that it loses against the best rate. RSS is the residual sum of squares.

Throughout, `tacs` has shape (tac_count, frame_count), and `weights`, shape (frame_count,), are
proportional to the inverse noise variances.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.models.parameters import MAX_RATE, MIN_RATE, NOISE_FLOOR
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array

GRID_RATES = np.geomspace(MIN_RATE, MAX_RATE, 160)  # per minute, 5.6% apart
PLAUSIBLE_DEVIANCE = 4.0  # two standard errors
DECISIVE_DEVIANCE = 9.2  # a likelihood ratio of 100
_MAX_NNLS_ITERATIONS = 5000  # far more than any TAC has needed


class Spectrum(NamedTuple):
    """A non-negative combination of the grid's responses and blood that fits one TAC."""

    coefficients: Array  # one for each of GRID_RATES, in mL/cm3/min, and then vB
    predicted_tac: Array

    @property
    def amplitudes(self) -> Array:
        """The coefficients of GRID_RATES, without that of blood."""
        return self.coefficients[:-1]


class OneTissueFits(NamedTuple):
    """The fits of one tissue plus blood. Each field has shape (tac_count,)."""

    best_rate_index: Array  # into GRID_RATES
    bounded_deviance: Array  # of the best rate that is not below the lower bound
    min_rate_deviance: Array  # of the grid's lowest rate


class AmplitudeEstimate(NamedTuple):
    """The least-squares estimate of [(1 - vB) K1, vB], with K1 in mL/cm3/min."""

    value: Array
    standard_error: Array


class _ProjectedTacs(NamedTuple):
    """Weighted responses and TACs from which the blood TAC has been projected out."""

    unit_responses: Array  # of norm 1; shape (frame_count, rate_count)
    inner_products: Array  # of the TACs with those; shape (tac_count, rate_count)
    sum_of_squares: Array  # shape (tac_count, 1)


@dataclass(frozen=True)
class RateGrid:
    """The frame values of a unit-amplitude response at each of GRID_RATES, and of whole blood."""

    responses: Array  # shape (frame_count, rate_count)
    blood_tac: Array  # shape (frame_count,); zero if the input has no whole blood

    @property
    def columns(self) -> Array:
        """The responses, and blood unless it is zero. They span all of the model's TACs."""
        if not self.blood_tac.any():
            return self.responses
        return np.column_stack([self.responses, self.blood_tac])

    def fit_spectrum(self, tac: Array, weights: Array, min_rate: float = 0.0) -> Spectrum:
        """Fit one TAC by non-negative least squares on blood and the rates from `min_rate` up.

        This is spectral analysis (Cunningham and Jones, 1993). `min_rate` is per minute.
        """
        sqrt_weights = np.sqrt(weights)
        column_mask = np.append(min_rate <= GRID_RATES, True)
        design = np.column_stack([self.responses, self.blood_tac])[:, column_mask]
        weighted_design = sqrt_weights[:, None] * design
        weighted_tac = sqrt_weights * tac
        column_norms = np.linalg.norm(weighted_design, axis=0) + 1e-300
        tac_norm = np.linalg.norm(weighted_tac)
        solution, _ = nnls(
            weighted_design / column_norms,
            weighted_tac / (tac_norm + 1e-300),
            maxiter=_MAX_NNLS_ITERATIONS,
        )
        coefficients = np.zeros(len(column_mask))
        coefficients[column_mask] = solution / column_norms * tac_norm
        return Spectrum(coefficients, design @ coefficients[column_mask])

    def fit_one_tissue(self, tacs: Array, weights: Array, min_rate: float = 0.0) -> OneTissueFits:
        """Find each TAC's best one-tissue rate, and the deviance of bounding it by `min_rate`."""
        _, inner_products, sum_of_squares = self._project_out_blood(tacs, weights)
        np.maximum(inner_products, 0, out=inner_products)  # an amplitude cannot be negative
        best_indices = inner_products.argmax(axis=1)
        at_best_rate = inner_products[np.arange(len(tacs)), best_indices]
        at_bounded_rate = inner_products[:, np.searchsorted(GRID_RATES, min_rate) :].max(axis=1)
        at_lowest_rate = inner_products[:, 0]
        explained = np.column_stack([at_best_rate, at_bounded_rate, at_lowest_rate]) ** 2
        degrees_of_freedom = int(np.count_nonzero(weights)) - 3
        deviance = _compute_deviance(sum_of_squares - explained, degrees_of_freedom)
        return OneTissueFits(best_indices, deviance[:, 1], deviance[:, 2])

    def compute_two_tissue_deviance(self, tacs: Array, weights: Array) -> Array:
        """Return the profile deviance of the slower of two rates, shape (tac_count, rate_count).

        Memory grows as tac_count * rate_count^2, so pass only a few TACs.
        """
        unit_responses, inner_products, sum_of_squares = self._project_out_blood(tacs, weights)
        cosine = unit_responses.T @ unit_responses
        sine_squared = np.maximum(1 - cosine**2, 1e-12)
        slow = inner_products[:, :, None]
        fast = inner_products[:, None, :]
        has_positive_amplitudes = (slow > cosine * fast) & (fast > cosine * slow)
        is_valid_pair = has_positive_amplitudes & (GRID_RATES[:, None] < GRID_RATES)
        explained_by_pair = slow**2 + (fast - cosine * slow) ** 2 / sine_squared
        explained_by_two = np.where(is_valid_pair, explained_by_pair, 0).max(axis=2)
        explained_by_one = np.maximum(inner_products, 0) ** 2
        explained = np.maximum(explained_by_two, explained_by_one)
        degrees_of_freedom = max(int(np.count_nonzero(weights)) - 5, 1)
        return _compute_deviance(sum_of_squares - explained, degrees_of_freedom)

    def estimate_amplitudes(self, tac: Array, weights: Array) -> AmplitudeEstimate:
        """Estimate (1 - vB) K1 and vB of one TAC, unconstrained, at its best one-tissue rate."""
        best_index = self.fit_one_tissue(tac[None], weights).best_rate_index[0]
        sqrt_weights = np.sqrt(weights)
        columns = np.column_stack([self.responses[:, best_index], self.blood_tac])
        design = sqrt_weights[:, None] * columns
        weighted_tac = sqrt_weights * tac
        pseudo_inverse = np.linalg.pinv(design)
        estimate = pseudo_inverse @ weighted_tac
        noise_sd = np.linalg.norm(weighted_tac - design @ estimate) / np.sqrt(len(tac) - 3)
        return AmplitudeEstimate(estimate, noise_sd * np.linalg.norm(pseudo_inverse, axis=1))

    def _project_out_blood(self, tacs: Array, weights: Array) -> _ProjectedTacs:
        """Weight the responses and `tacs`, and remove their components along the blood TAC."""
        sqrt_weights = np.sqrt(weights)
        weighted_blood = sqrt_weights * self.blood_tac
        unit_blood = weighted_blood / (np.linalg.norm(weighted_blood) + 1e-300)
        responses = sqrt_weights[:, None] * self.responses
        responses = responses - np.outer(unit_blood, unit_blood @ responses)
        responses /= np.linalg.norm(responses, axis=0) + 1e-300
        weighted_tacs = tacs * sqrt_weights
        # The total is inflated so that no fit's residual is below the noise floor.
        total = (1 + NOISE_FLOOR**2) * np.sum(weighted_tacs**2, axis=1)
        sum_of_squares = total - (weighted_tacs @ unit_blood) ** 2 + 1e-300
        return _ProjectedTacs(responses, weighted_tacs @ responses, sum_of_squares[:, None])


def make_rate_grid(frames: Frames, input_function: InputFunction, delay: float) -> RateGrid:
    """Tabulate the responses to `input_function`, delayed by `delay` seconds, in these `frames`.

    Raises:
        InputError: The input is zero in every frame.
    """
    blood_tac = input_function.compute_blood_tac(frames, delay)
    responses = Convolution(input_function.tracer, GRID_RATES).compute_frame_values(frames, delay)
    input_function.validate_overlap(frames, delay, responses)
    return RateGrid(responses, blood_tac)


def find_max_rate_within(deviance: Array, max_deviance: float) -> Array:
    """Return each TAC's highest grid rate, per minute, whose deviance is at most `max_deviance`.

    This is an upper confidence limit. `deviance` has shape (tac_count, rate_count).
    """
    return np.where(deviance <= max_deviance, GRID_RATES, 0).max(axis=1)


def _compute_deviance(rss: Array, degrees_of_freedom: int) -> Array:
    """Return the deviance of each residual sum of squares against the smallest in its row."""
    return degrees_of_freedom * np.log(rss / rss.min(axis=1, keepdims=True))
