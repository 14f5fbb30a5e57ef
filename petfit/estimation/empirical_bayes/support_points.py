"""Support points of a discrete prior over kinetics, and their likelihood for a sample of voxels.

The likelihood is a fast approximation to the model's: the noise is normal, and its scale, vB and
the scale of the TAC are integrated out.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from petfit.estimation.empirical_bayes.npmle_kernel import load_npmle_kernel
from petfit.jit.lanes import LANES
from petfit.jit.maths import LOG_ZERO
from petfit.models.compiled import CompiledModel
from petfit.models.noise.variance_profile import SubspaceDecomposition
from petfit.models.responses.basis import evaluate_responses
from petfit.numerics.arrays import Array

# The likelihood is tempered by this power. A voxel's noise does not follow the scan's profile
# exactly, and the excess would be learned as kinetics. A lower power shrinks small regions more.
_LIKELIHOOD_POWER = 0.92
# Around the scan's vB. It is wider than tissue varies, so that blood is not mistaken for kinetics.
_VB_SD = 0.08


class VbPrior(NamedTuple):
    """A normal approximation to the distribution of vB over a scan's voxels."""

    mean: float
    sd: float


# For a scan whose frames miss the bolus, and so cannot show vB.
_TYPICAL_BRAIN_VB = VbPrior(mean=0.04, sd=0.015)


@dataclass(frozen=True)
class SupportPoints:
    """Weighted kinetic parameter vectors of one model order."""

    order: int
    points: Array  # one row for each: the log rates, then the log amplitudes
    weights: Array  # fractions of the whole prior


class _EmResult(NamedTuple):
    weights: Array  # of all support points, in their original order
    sort_indices: Array  # sorts the points by the norm of their TAC
    likelihood: Array  # shape (voxel_count, padded_point_count), in that sorted order


@dataclass(frozen=True)
class VoxelSample:
    """Voxels' TACs, without their mean blood, in coordinates that whiten their noise and vB."""

    model: CompiledModel
    whitening_matrix: Array  # shape (frame_count, frame_count)
    tissue_fraction: float  # 1 - vB
    tacs: Array  # shape (voxel_count, frame_count)
    noise_variances: Array  # shape (voxel_count,)

    def estimate_weights(
        self, supports: list[SupportPoints], penalties: Array, iteration_count: int
    ) -> Array:
        """Return the concatenated weights of `supports` after `iteration_count` EM iterations.

        `penalties` has one value for each point, in nats per voxel.
        """
        return self._run_em(supports, penalties, iteration_count).weights

    def compute_responsibilities(self, supports: list[SupportPoints]) -> Array:
        """Return each voxel's posterior probability of belonging to each set of points.

        The result has shape (voxel_count, len(supports)).
        """
        sizes = [len(support.weights) for support in supports]
        set_indices = np.repeat(np.arange(len(supports)), sizes)
        result = self._run_em(supports, np.zeros(len(set_indices)), iteration_count=0)
        weights_by_set = result.weights[:, None] * np.eye(len(supports))[set_indices]
        sorted_weights = weights_by_set[result.sort_indices].astype(np.float32)
        joint = result.likelihood[:, : len(sorted_weights)] @ sorted_weights
        return joint / joint.sum(axis=1, keepdims=True)

    def predict_component_tacs(self, order: int, points: Array) -> Array:
        """Return the whitened TAC of each kinetic component at each of `points`.

        The result has shape (point_count, component_count, frame_count).
        """
        phi = np.exp(points[:, order:])
        rates = np.zeros(phi.shape)  # a trapping component keeps a rate of 0
        rates[:, :order] = np.exp(points[:, :order])
        responses = evaluate_responses(self.model.basis, len(self.whitening_matrix), rates)
        return self.tissue_fraction * phi[:, :, None] * responses @ self.whitening_matrix

    def _run_em(
        self, supports: list[SupportPoints], penalties: Array, iteration_count: int
    ) -> _EmResult:
        """Arrange the points in sorted blocks of SIMD lanes, and run the EM kernel on them."""
        support_tacs = np.vstack(
            [
                self.predict_component_tacs(support.order, support.points).sum(axis=1)
                for support in supports
            ]
        )
        point_count, frame_count = support_tacs.shape
        norms = np.linalg.norm(support_tacs, axis=1) + 1e-15
        sort_indices = np.argsort(norms, kind="stable")
        directions = np.resize(
            (support_tacs / norms[:, None])[sort_indices],
            (_round_up_to_lanes(point_count), frame_count),
        )
        # These are projections, until the kernel overwrites them.
        likelihood = self.tacs @ directions.T.astype(np.float32)
        initial_weights = np.concatenate([support.weights for support in supports])
        weight_blocks = _make_lane_blocks(initial_weights[sort_indices], 0.0)
        load_npmle_kernel()(
            _LIKELIHOOD_POWER * frame_count / 2,
            iteration_count,
            np.vecdot(self.tacs, self.tacs),
            self.noise_variances,
            _make_lane_blocks(norms[sort_indices], 1.0),
            _make_lane_blocks(penalties[sort_indices], -LOG_ZERO),
            likelihood.reshape(len(likelihood), -1, LANES),
            np.zeros((len(likelihood), 2), int),
            weight_blocks,
            np.zeros_like(weight_blocks),
        )
        weights = np.empty(point_count)
        weights[sort_indices] = weight_blocks.ravel()[:point_count]
        return _EmResult(weights, sort_indices, likelihood)


def select_vb_prior(model: CompiledModel, mean_tac_vb: float) -> VbPrior:
    """Return the mean and SD of the voxels' vB, which are both 0 if `model` fits none.

    The mean is that of the scan's mean TAC, unless the frames miss the bolus and cannot show it.
    """
    if not model.prior.fits_vb[1]:
        return VbPrior(mean=0.0, sd=0.0)
    is_bolus_observed = model.prior.max_vb == 1
    return VbPrior(mean=mean_tac_vb, sd=_VB_SD) if is_bolus_observed else _TYPICAL_BRAIN_VB


def make_voxel_sample(
    model: CompiledModel, tacs: Array, decomposition: SubspaceDecomposition, mean_tac_vb: float
) -> VoxelSample:
    """Subtract the mean blood signal from `tacs`, and whiten their noise and variation in vB.

    `tacs` has shape (voxel_count, frame_count), and must be free of outliers. `decomposition`
    estimates each voxel's noise.
    """
    frame_count = tacs.shape[1]
    vb = select_vb_prior(model, mean_tac_vb)
    scale = model.scale[:frame_count]
    blood = model.blood_tac[:frame_count].astype(float)
    variance_scale = scale[0] ** 2 / decomposition.weights[0]
    noise_variances = decomposition.estimate_noise_sd(tacs) ** 2 * variance_scale
    whitening_matrix = np.eye(frame_count)
    if blood.any():
        variance_ratio = vb.sd**2 * (blood @ blood) / np.median(noise_variances)
        shrinkage = 1 - (1 + variance_ratio) ** -0.5
        whitening_matrix -= shrinkage * np.outer(blood, blood) / (blood @ blood)
    whitened_tacs = (tacs * scale - vb.mean * blood) @ whitening_matrix
    return VoxelSample(
        model=model,
        whitening_matrix=whitening_matrix,
        tissue_fraction=1 - vb.mean,
        tacs=whitened_tacs.astype(np.float32),
        noise_variances=noise_variances.astype(np.float32),
    )


def _round_up_to_lanes(count: int) -> int:
    return LANES * math.ceil(count / LANES)


def _make_lane_blocks(values: Array, fill_value: float) -> Array:
    """Return `values` as float32 with shape (block_count, LANES), padded with `fill_value`."""
    padded = np.full(_round_up_to_lanes(len(values)), fill_value, np.float32)
    padded[: len(values)] = values
    return padded.reshape(-1, LANES)
