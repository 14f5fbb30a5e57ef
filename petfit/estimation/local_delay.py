"""Estimate a delay for each voxel or region, for scans in which the bolus arrival varies.

Only the frames around the arrival depend on the delay, and over so short a time one tissue plus
blood fits any kinetics. That model is fitted on a grid of delays. One voxel's likelihood is weak,
so its delay is the posterior median under a prior that EM estimates from the whole scan (NPMLE).
"""

from typing import NamedTuple

import numpy as np

from petfit.config.settings import Settings
from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.data.tacs import TacData
from petfit.errors import InputError
from petfit.estimation.mean_tac import compute_vb_penalty
from petfit.models.noise.variance_profile import MIN_PROFILE_TAC_COUNT
from petfit.models.parameters import MAX_RATE, NOISE_FLOOR
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array, select_evenly_spaced

# From the scan's delay. The step is finer than typical frames, and each offset costs a fit.
_DELAY_OFFSETS_SECONDS = np.arange(-60.0, 61.0)
# Per minute. In so short a window, all slower rates are indistinguishable from no washout.
_RATES = np.geomspace(0.01, MAX_RATE, 160)
_VOXEL_RATES = _RATES[::8]  # a noisy voxel needs only a coarse grid
# Wider than for the mean TAC, since organs differ more than scans of a brain do.
_VB_PRIOR_SCALE = 0.03
# The early frames end this long after the bolus peak. One tissue would not fit a longer window.
_EARLY_WINDOW_SECONDS = 150.0
_MIN_EARLY_FRAME_COUNT = 6  # two more than the parameters: delay, rate, amplitude and vB
_BLOCK_SIZE = 24  # TACs fitted at a time, so that their arrays stay in the processor's cache
# The prior over delays need only be approximate, and more voxels or iterations cost time.
_PRIOR_VOXEL_COUNT = 4000
_EM_ITERATION_COUNT = 100
# The weight of a uniform component, so that clear data can select a delay that the sample lacks.
_UNIFORM_PRIOR_WEIGHT = 0.02


class _EarlyFit(NamedTuple):
    """Least-squares fits at the best rate. Each field has shape (tac_count, delay_count)."""

    rate_index: Array
    tissue_amplitude: Array
    vb: Array
    residual_sum_of_squares: Array


class _Regressors(NamedTuple):
    """The TACs of a unit of tissue and of blood."""

    tissue: Array  # shape (delay_count, rate_count, frame_count)
    blood: Array  # shape (delay_count, frame_count)


class _EarlyFrameModel:
    """Non-negative least squares of one tissue plus blood in the early frames, at each delay."""

    def __init__(self, early_mask: Array, weights: Array, tissue: Array, blood: Array) -> None:
        """Orthonormalise each pair of a tissue response and blood.

        Args:
            early_mask: Selects the early frames among the fitted ones.
            weights: The inverse variance of each fitted frame.
            tissue: Responses of shape (delay_count, rate_count, early_frame_count).
            blood: Whole blood, of shape (delay_count, early_frame_count).
        """
        self._early_mask = early_mask
        self._sqrt_weights = np.sqrt(weights[early_mask])
        self._tissue, self._tissue_norm = _normalise_vectors(self._sqrt_weights * tissue)
        self._blood, self._blood_norm = _normalise_vectors(self._sqrt_weights * blood)
        # Of the angle between blood and each tissue response.
        cosine = np.einsum("drj,dj->dr", self._tissue, self._blood)
        self._orthogonal_blood, self._sine = _normalise_vectors(
            self._blood[:, None] - cosine[..., None] * self._tissue
        )
        self._cotangent = cosine / self._sine

    def reduce_precision(self) -> None:
        """Switch to float32, which is twice as fast, and precise enough for voxels."""
        self._tissue = self._tissue.astype(np.float32)
        self._orthogonal_blood = self._orthogonal_blood.astype(np.float32)
        self._cotangent = self._cotangent.astype(np.float32)

    def fit_tacs(self, tacs: Array) -> _EarlyFit:
        """Fit `tacs`, of shape (tac_count, frame_count), at every delay."""
        weighted_tacs = tacs[:, self._early_mask] * self._sqrt_weights
        cast_tacs = weighted_tacs.astype(self._tissue.dtype)
        # Projections on each tissue response and on the orthogonal part of blood, which have shape
        # (tac_count, delay_count, rate_count).
        parallel = np.tensordot(cast_tacs, self._tissue, (1, 2))
        orthogonal = np.tensordot(cast_tacs, self._orthogonal_blood, (1, 2))
        np.maximum(orthogonal, 0, out=orthogonal)
        # The explained sum of squares, or 0 where the tissue's amplitude would be negative.
        explained = (parallel * parallel + orthogonal * orthogonal) * (
            parallel > self._cotangent * orthogonal
        )
        rate_index = explained.argmax(axis=2)
        best_pair = np.arange(len(self._blood)), rate_index
        best = np.arange(len(weighted_tacs))[:, None], *best_pair

        blood_only = np.maximum(weighted_tacs @ self._blood.T, 0)
        has_tissue = explained[best] > blood_only**2
        tissue = has_tissue * (parallel[best] - self._cotangent[best_pair] * orthogonal[best])
        blood = np.where(has_tissue, orthogonal[best] / self._sine[best_pair], blood_only)
        total = (1 + NOISE_FLOOR**2) * np.sum(weighted_tacs**2, axis=1, keepdims=True) + 1e-100
        residual = np.maximum(total - np.maximum(explained[best], blood_only**2), 1e-9 * total)
        return _EarlyFit(
            rate_index=rate_index,
            tissue_amplitude=tissue / self._tissue_norm[best_pair],
            vb=blood / self._blood_norm,
            residual_sum_of_squares=residual,
        )

    def compute_likelihood(self, tacs: Array) -> Array:
        """Return the relative likelihood of each delay, with shape (tac_count, delay_count).

        The noise scale is integrated out, and the prior on vB is included.
        """
        fit = self.fit_tacs(tacs)
        degrees_of_freedom = self._early_mask.sum() - 2
        vb_penalty = compute_vb_penalty(fit.vb, _VB_PRIOR_SCALE)
        deviance = degrees_of_freedom * np.log(fit.residual_sum_of_squares) + vb_penalty
        return np.exp((deviance.min(axis=1, keepdims=True) - deviance) / 2)


def estimate_local_delays(
    tacs: TacData,
    usable_mask: Array,
    input_function: InputFunction,
    frames: Frames,
    weights: Array,
    scan_delay: float,
    settings: Settings,
) -> Array:
    """Return a delay in seconds for each row of `tacs`, from its own TAC or its region's mean.

    Args:
        tacs: All TACs of the scan.
        usable_mask: The rows to estimate. Other rows, and rows in no region, get `scan_delay`.
        input_function: The blood input.
        frames: The fitted frames.
        weights: Their inverse variances.
        scan_delay: The delay of the mean TAC, on which the search is centred.
        settings: Its `delay` is "voxel" or "region".

    Raises:
        InputError: Too few frames cover the bolus, or regional delays have no labels.
    """
    trial_delays = scan_delay + _DELAY_OFFSETS_SECONDS
    frame_mask = tacs.frames.fit_mask
    rows = np.flatnonzero(usable_mask)
    is_regional = tacs.domain.is_regional
    is_voxelwise = (
        settings.delay == "voxel" and len(rows) >= MIN_PROFILE_TAC_COUNT and not is_regional
    )
    early_mask = _find_early_frames(frames, input_function, scan_delay)
    rates = _VOXEL_RATES if is_voxelwise else _RATES
    regressors = _compute_regressors(frames.select(early_mask), input_function, rates, trial_delays)
    model = _EarlyFrameModel(early_mask, weights, regressors.tissue, regressors.blood)
    prior = np.ones(len(trial_delays))
    delays = np.full(len(tacs.values), scan_delay)

    if settings.delay == "region" and not is_regional:
        if tacs.labels is None:
            raise InputError("a delay for each region needs --labels.")
        rows = rows[tacs.labels[rows] != 0]
        labels, region_indices = np.unique(tacs.labels[rows], return_inverse=True)
        region_means = tacs.compute_region_means(labels, usable_mask)[:, frame_mask]
        likelihood = _compute_likelihood_in_blocks(model, region_means)
        delays[rows] = trial_delays[_find_median_indices(likelihood, prior)][region_indices]
        return delays

    if is_voxelwise:
        model.reduce_precision()
        sample_tacs = tacs.values[select_evenly_spaced(rows, _PRIOR_VOXEL_COUNT)][:, frame_mask]
        prior = _estimate_delay_prior(_compute_likelihood_in_blocks(model, sample_tacs))
    for block_rows in np.array_split(rows, len(rows) // _BLOCK_SIZE + 1):
        likelihood = model.compute_likelihood(tacs.values[block_rows][:, frame_mask])
        delays[block_rows] = trial_delays[_find_median_indices(likelihood, prior)]
    return delays


def align_tacs(
    tacs: Array,
    delays: Array,
    frames: Frames,
    input_function: InputFunction,
    weights: Array,
    scan_delay: float,
) -> Array:
    """Return a copy of `tacs`, shifted approximately from their own `delays` to `scan_delay`.

    Each TAC receives the change that the shift makes to its early-frame fit, so it keeps its noise.
    `tacs` has shape (tac_count, frame_count), and delays are in seconds.
    """
    aligned = tacs.copy()
    early_mask = _find_early_frames(frames, input_function, scan_delay)
    unique_delays = np.unique(delays)
    # The last regressors are those at the scan's delay.
    tissue, blood = _compute_regressors(
        frames, input_function, _RATES, np.append(unique_delays, scan_delay)
    )
    for i, delay in enumerate(unique_delays):
        rows = np.flatnonzero(delays == delay)
        model = _EarlyFrameModel(
            early_mask, weights, tissue[i : i + 1, :, early_mask], blood[i : i + 1, early_mask]
        )
        fit = model.fit_tacs(tacs[rows])
        aligned[rows] += fit.tissue_amplitude * (tissue[-1] - tissue[i])[fit.rate_index[:, 0]]
        aligned[rows] += fit.vb * (blood[-1] - blood[i])
    return aligned


def _normalise_vectors(vectors: Array) -> tuple[Array, Array]:
    """Return `vectors` scaled to unit norm along the last axis, and their norms."""
    norms = np.linalg.norm(vectors, axis=-1) + 1e-50
    return vectors / norms[..., None], norms


def _find_early_frames(frames: Frames, input_function: InputFunction, scan_delay: float) -> Array:
    """Return a mask of the frames around the bolus, or raise InputError if they are too few."""
    peak_time = input_function.peak_time + scan_delay
    early_mask = frames.end <= peak_time + _EARLY_WINDOW_SECONDS
    if early_mask.sum() < _MIN_EARLY_FRAME_COUNT or frames.start[0] > peak_time:
        raise InputError(
            f"a delay for each voxel or region needs {_MIN_EARLY_FRAME_COUNT} frames from before "
            f"the blood's peak to {_EARLY_WINDOW_SECONDS:g} s after it. Use --delay auto."
        )
    return early_mask


def _compute_regressors(
    frames: Frames, input_function: InputFunction, rates: Array, delays: Array
) -> _Regressors:
    """Return the one-tissue response at each of `rates`, and whole blood, at each of `delays`."""
    convolution = Convolution(input_function.tracer, rates)
    return _Regressors(
        tissue=np.array([convolution.compute_frame_values(frames, delay).T for delay in delays]),
        blood=np.array([input_function.compute_blood_tac(frames, delay) for delay in delays]),
    )


def _compute_likelihood_in_blocks(model: _EarlyFrameModel, tacs: Array) -> Array:
    blocks = np.array_split(tacs, len(tacs) // _BLOCK_SIZE + 1)
    return np.concatenate([model.compute_likelihood(block) for block in blocks])


def _estimate_delay_prior(likelihood: Array) -> Array:
    """Return the delays' mixture weights that EM fits to all TACs, plus a uniform component."""
    tac_count, delay_count = likelihood.shape
    prior = np.full(delay_count, 1 / delay_count)
    for _ in range(_EM_ITERATION_COUNT):
        prior *= (1 / (likelihood @ prior)) @ likelihood / tac_count
    return (1 - _UNIFORM_PRIOR_WEIGHT) * prior + _UNIFORM_PRIOR_WEIGHT / delay_count


def _find_median_indices(likelihood: Array, prior: Array) -> Array:
    """Return the index of each TAC's posterior median delay."""
    cumulative = np.cumsum(likelihood * prior, axis=1)
    return np.sum(cumulative < 0.5 * cumulative[:, -1:], axis=1)
