"""The low-dimensional subspace that contains every TAC that a model can predict.

With normal errors and sigma integrated out, the likelihood is RSS^(-frame_count / 2), where RSS is
the residual sum of squares. RSS is a squared distance within the subspace, plus a term from outside
it that does not depend on the parameters. So a fit needs only a TAC's projection.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from petfit.jit.structs import copy_struct
from petfit.models.compiled import BASIS_TOLERANCES, CompiledModel
from petfit.models.responses.basis import evaluate_responses
from petfit.numerics.arrays import Array, make_block_slices

# The maximum relative norm of a response outside the subspace, which equals the basis's tolerance.
SUBSPACE_TOLERANCE = BASIS_TOLERANCES["profile"]
MAIN_AXIS_COUNT = 6  # along later axes, voxels differ by little except their noise
_SPANNING_RATE_COUNT = 64  # responses are smooth in the rate, so this many span all the others
_MIN_SPANNING_RATE = 1e-4  # per minute; a slower rate is indistinguishable from trapping


class Projection(NamedTuple):
    """TACs projected onto a `ModelSubspace`, in the scaled units of `CompiledTac.values`."""

    coordinates: Array  # shape (tac_count, axis_count)
    residual_sum_of_squares: Array  # outside the subspace; shape (tac_count,)
    noise_variance: Array  # estimated from that residual; shape (tac_count,)


@dataclass(frozen=True)
class ModelSubspace:
    """An orthonormal basis of a model's scaled TACs, in descending order of singular value."""

    scale: Array  # converts activity to scaled units; shape (frame_count,)
    axes: Array  # shape (frame_count, axis_count)
    residual_axis: Array  # a unit vector that contains only noise; shape (frame_count,)

    @property
    def degrees_of_freedom(self) -> int:
        """The number of dimensions outside the subspace."""
        frame_count, axis_count = self.axes.shape
        return frame_count - axis_count

    def project_tacs(self, tacs: Array) -> Projection:
        """Scale `tacs`, shape (tac_count, frame_count), and project them onto the subspace."""
        coordinates = np.empty((len(tacs), self.axes.shape[1]), np.float32)
        rss = np.empty(len(tacs), np.float32)
        for block in make_block_slices(len(tacs)):
            scaled = tacs[block] * self.scale
            projected = scaled @ self.axes  # in float64, since the difference below cancels
            coordinates[block] = projected
            rss[block] = np.vecdot(scaled, scaled) - np.vecdot(projected, projected)
        return Projection(coordinates, rss, rss / max(self.degrees_of_freedom, 1))

    def reconstruct_tacs(self, coordinates: Array) -> Array:
        """Convert `coordinates`, shape (..., axis_count), to activity, shape (..., frame_count)."""
        return coordinates @ (self.axes.T / self.scale).astype(np.float32)

    def make_tac(self, coordinates: Array, residual_sum_of_squares: float) -> Array:
        """Return one TAC, as activity, whose projection has these coordinates and this residual."""
        residual = np.sqrt(residual_sum_of_squares) * self.residual_axis / self.scale
        return self.reconstruct_tacs(coordinates) + residual

    def project_model(self, model: CompiledModel, padding_count: int = 0) -> CompiledModel:
        """Return a copy of `model` that predicts subspace coordinates in place of frames.

        It has `padding_count` more frames, in which it predicts zero.
        """
        model = copy_struct(model)
        frame_count, axis_count = self.axes.shape
        for values in (model.blood_tac, model.basis.coefficients):
            values[..., :axis_count] = values[..., :frame_count] @ self.axes
            values[..., axis_count:] = 0.0
        model.frame_count = axis_count + padding_count
        model.scale[: model.frame_count] = 1.0
        return model


def make_model_subspace(model: CompiledModel) -> ModelSubspace:
    """Find, by SVD, the fewest axes that contain the model's responses and blood TAC.

    The relative norm that each leaves outside the axes is at most SUBSPACE_TOLERANCE.
    """
    frame_count = model.frame_count
    rates = np.geomspace(_MIN_SPANNING_RATE, model.prior.max_rate, _SPANNING_RATE_COUNT)
    responses = evaluate_responses(model.basis, frame_count, rates)
    tacs = np.vstack([responses, model.blood_tac[:frame_count]])
    tacs /= np.linalg.norm(tacs, axis=1, keepdims=True) + 1e-30
    axes = np.linalg.svd(tacs, full_matrices=False).Vh.T
    # The largest squared error from dropping the last axis, the last two, and so on.
    truncation_errors = np.cumsum((tacs @ axes)[:, ::-1] ** 2, axis=1).max(axis=0)
    axis_count = np.count_nonzero(truncation_errors > SUBSPACE_TOLERANCE**2)
    scale = model.scale[:frame_count].astype(float)
    return ModelSubspace(scale, axes[:, :axis_count], axes[:, -1])
