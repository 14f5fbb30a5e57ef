"""The conventional reference-tissue methods, for many TACs C against one reference R.

SRTM:   C = R1 R + (k2 - R1 k2a) exp(-k2a t) conv R      BP = k2 / k2a - 1
SRTM2:  the same, with k2 = R1 k2'
MRTM:   C = g1 int R + g2 int C + g3 R                   k2' = g1 / g3
MRTM2:  C = g1 (int R + R / k2') + g2 int C              BP = -g1 / g2 - 1
Logan:  int C / C = DVR (int R + R / k2') / C + b
Patlak: C / R = Ki int R / R + b

SRTM and SRTM2 are fitted by basis functions: linear least squares at each k2a on a grid.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from petfit.config.settings import Settings
from petfit.data.frames import Frames
from petfit.data.series import Series
from petfit.errors import InputError
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array
from petfit.point_estimates.graphical import fit_patlak, make_integration_matrix

_K2A_GRID = np.geomspace(0.004, 2.0, 250)  # per minute, 2.5% apart; a parabola refines the best
_HIGH_BINDING_FRACTION = 0.1  # of the TACs, from whose mean k2' is estimated
_MIN_SUVR_COVERAGE = 0.5  # the fraction of an SUVR's window that fitted frames must cover
_MAX_SUVR_OVERHANG_SECONDS = 60.0  # by which that window may pass the scan's ends, as by rounding


class K2PrimeEstimates(NamedTuple):
    """The reference's efflux rate k2', per minute, as each family of methods estimates it."""

    srtm: float
    mrtm: float


class SrtmFit(NamedTuple):
    """SRTM's BP_ND and k2', per minute, for each TAC."""

    bp: Array
    k2_prime: Array


class Srtm2Fit(NamedTuple):
    """SRTM2's BP_ND and apparent efflux rate k2a, per minute, for each TAC."""

    bp: Array
    k2a: Array


@dataclass(frozen=True)
class ReferenceMethods:
    """The methods for one reference. `tacs` always has shape (row_count, frame_count)."""

    frames: Frames
    reference_tac: Array
    weights: Array  # each frame's inverse relative variance

    def fit_srtm(self, tacs: Array) -> SrtmFit:
        """Fit the simplified reference tissue model to each of `tacs`."""
        projector = self.weights * self.reference_tac / (self.weights @ self.reference_tac**2)
        basis_projections = projector @ self._basis_functions
        orthogonal_basis = self._basis_functions - np.outer(self.reference_tac, basis_projections)
        amplitudes, explained = self._regress_on_each_column(tacs, orthogonal_basis)
        r1 = (tacs @ projector)[:, None] - amplitudes * basis_projections
        dvr, r1, k2a = _interpolate_at_maximum(
            explained, r1 + amplitudes / _K2A_GRID, r1, np.broadcast_to(_K2A_GRID, r1.shape)
        )
        return SrtmFit(dvr - 1, dvr * k2a / r1)

    def fit_srtm2(self, tacs: Array, k2_prime: float) -> Srtm2Fit:
        """Fit SRTM to each of `tacs`, with the reference efflux fixed at `k2_prime` per minute."""
        columns = self.reference_tac[:, None] + (k2_prime - _K2A_GRID) * self._basis_functions
        r1, explained = self._regress_on_each_column(tacs, columns)
        dvr, k2a = _interpolate_at_maximum(
            explained, r1 * k2_prime / _K2A_GRID, np.broadcast_to(_K2A_GRID, r1.shape)
        )
        return Srtm2Fit(dvr - 1, k2a)

    def estimate_mrtm_k2_prime(self, tac: Array) -> float:
        """Return the reference's k2' per minute, from MRTM's fit of one high-binding TAC."""
        integrate = self._integration_matrix
        columns = np.array([integrate @ self.reference_tac, integrate @ tac, self.reference_tac])
        sqrt_weights = np.sqrt(self.weights)
        g1, _, g3 = np.linalg.lstsq((sqrt_weights * columns).T, sqrt_weights * tac)[0]
        return float(g1 / g3)

    def fit_mrtm2(self, tacs: Array, k2_prime: float) -> Array:
        """Return BP_ND of each of `tacs` by MRTM2, with `k2_prime` per minute."""
        integrals = tacs @ self._integration_matrix.T
        g1, g2 = _regress_on_two(self._make_regressor(k2_prime), integrals, tacs, self.weights)
        return -g1 / g2 - 1

    def fit_logan(self, tacs: Array, k2_prime: float, late_mask: Array) -> Array:
        """Return BP_ND of each of `tacs` by the reference Logan plot, with `k2_prime` per minute.

        The fit is unweighted, over the frames in `late_mask` in which the TAC is positive.
        """
        is_used = late_mask & (tacs > 0)
        divisors = np.where(is_used, tacs, 1.0)
        x = self._make_regressor(k2_prime) / divisors
        y = tacs @ self._integration_matrix.T / divisors
        dvr, _ = _regress_on_two(x, np.ones(len(late_mask)), y, is_used)
        return np.where(is_used.sum(axis=1) > 1, dvr - 1, np.nan)

    def fit_patlak(self, tacs: Array, late_mask: Array) -> Array:
        """Return the slope of each TAC's reference Patlak plot over `late_mask`, per minute."""
        reference_integral = self._integration_matrix[late_mask] @ self.reference_tac
        return fit_patlak(tacs[:, late_mask], self.reference_tac[late_mask], reference_integral)

    @cached_property
    def _integration_matrix(self) -> Array:
        return make_integration_matrix(self.frames)

    @cached_property
    def _basis_functions(self) -> Array:
        """The reference convolved with exp(-k2a t), with shape (frame_count, len(_K2A_GRID))."""
        curve = self.frames.interpolate_means(self.reference_tac)
        convolution = Convolution(Series(curve.time, curve.value), _K2A_GRID)
        return convolution.compute_frame_values(self.frames)

    def _regress_on_each_column(self, tacs: Array, columns: Array) -> tuple[Array, Array]:
        """Return each TAC's coefficient on each column alone, and the explained sum of squares."""
        inner_products = (tacs * self.weights) @ columns
        coefficients = inner_products / (self.weights @ columns**2)
        return coefficients, coefficients * inner_products

    def _make_regressor(self, k2_prime: float) -> Array:
        """Return the reference TAC's integral from time 0, plus that TAC over `k2_prime`.

        This is proportional to the integral of the plasma input. `k2_prime` is per minute.
        """
        return self._integration_matrix @ self.reference_tac + self.reference_tac / k2_prime


def _regress_on_two(a: Array, b: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted least-squares coefficients of y on a and on b, along the last axis."""
    aa, ab, bb, ay, by = (
        np.sum(weights * u * v, axis=-1) for u, v in ((a, a), (a, b), (b, b), (a, y), (b, y))
    )
    return (ay * bb - by * ab) / (aa * bb - ab**2), (by * aa - ay * ab) / (aa * bb - ab**2)


def _interpolate_at_maximum(scores: Array, *tables: Array) -> list[Array]:
    """Return each of `tables` where a parabola through the three best `scores` of a row peaks.

    All have shape (row_count, len(_K2A_GRID)).
    """
    rows = np.arange(len(scores))
    best = np.clip(scores.argmax(axis=1), 1, len(_K2A_GRID) - 2)
    left, centre, right = (scores[rows, best + offset] for offset in (-1, 0, 1))
    shift = np.clip((right - left) / (2 * np.maximum(2 * centre - left - right, 1e-300)), -1, 1)
    return [
        table[rows, best] + shift * (table[rows, best + 1] - table[rows, best - 1]) / 2
        for table in tables
    ]


def average_high_binding_tacs(tacs: Array, frames: Frames) -> Array:
    """Return the mean of the tenth of `tacs` with the most activity in the scan's second half.

    `tacs` has shape (row_count, frame_count).
    """
    late_integrals = tacs @ (frames.duration * (frames.end > frames.end[-1] / 2))
    threshold = np.quantile(late_integrals, 1 - _HIGH_BINDING_FRACTION)
    return tacs[late_integrals >= threshold].mean(axis=0)


def estimate_k2_prime(
    reference_tac: Array, sample_tacs: Array, frames: Frames, settings: Settings
) -> K2PrimeEstimates:
    """Return k2' from `settings`, or else estimate it from the high-binding `sample_tacs`.

    Those identify it best. `sample_tacs` has shape (row_count, frame_count).
    """
    if settings.k2_prime != "auto":
        return K2PrimeEstimates(settings.k2_prime, settings.k2_prime)
    high_binding_tac = average_high_binding_tacs(sample_tacs, frames)
    methods = ReferenceMethods(frames, reference_tac, frames.duration)
    with np.errstate(all="ignore"):
        return K2PrimeEstimates(
            srtm=float(methods.fit_srtm(high_binding_tac[None]).k2_prime[0]),
            mrtm=methods.estimate_mrtm_k2_prime(high_binding_tac),
        )


def compute_suvr_weights(frames: Frames, window: tuple[float, float], time_origin: float) -> Array:
    """Return how many seconds of each frame lie in the SUVR's `window`.

    `window` is in seconds on the files' clock, on which `frames` start counting at `time_origin`.

    Raises:
        InputError: The frames do not cover the window, or it seems to be in minutes.
    """
    start, end = np.subtract(window, time_origin)
    overlaps = np.maximum(np.minimum(frames.end, end) - np.maximum(frames.start, start), 0)
    overhang = max(frames.start[0] - start, end - frames.end[-1])
    is_covered = overlaps.sum() >= _MIN_SUVR_COVERAGE * (end - start)
    if overhang > _MAX_SUVR_OVERHANG_SECONDS or not is_covered:
        raise InputError(
            f"the fitted frames, from {frames.start[0] + time_origin:g} to "
            f"{frames.end[-1] + time_origin:g} s, do not cover --suvr {window[0]:g} "
            f"{window[1]:g}. Give seconds within them."
        )
    if end < frames.end[-1] / 20:
        raise InputError(f"--suvr ends at {window[1]:g} s, so it may be in minutes. Give seconds.")
    return overlaps
