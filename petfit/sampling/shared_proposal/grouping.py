"""Partition TACs into groups with similar posteriors. A poor partition only costs time.

Groups are bisected recursively across their first principal axis. Distances are in noise SDs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from petfit.models.compiled import CompiledModel
from petfit.models.responses.subspace import MAIN_AXIS_COUNT, Projection
from petfit.numerics.arrays import Array, select_evenly_spaced

# The distance for a unit change in the log noise SD, which is sqrt(2 * posterior dimensions).
_DISTANCE_PER_LOG_NOISE_SD = 2.8
# A shift of the local prior moves the posterior by approximately this fraction of the shift.
_DISTANCE_PER_LOCAL_PRIOR_SD = 0.7
# The number of TACs from which a group's principal axes, or the local priors' SD, are estimated.
_MAX_SUBSAMPLE_SIZE = 500

# Decides from a group's size and principal variances whether to stop splitting it.
type StoppingRule = Callable[[int, Array], bool]


class TacGroup(NamedTuple):
    """A set of similar TACs."""

    row_indices: Array
    principal_variances: Array  # of their features, in noise variances and in ascending order


@dataclass(frozen=True)
class PosteriorFeatures:
    """Features of TACs, whose distances approximate the differences between their posteriors.

    Attributes:
        values: One row per TAC: its main subspace coordinates, then its log noise level and the
            location of its local prior. Only the last two are already in units of SDs.
        noise_variance: One value per TAC.
    """

    values: Array
    noise_variance: Array

    def partition_rows(
        self, row_indices: Array, size_multiple: int, is_compact: StoppingRule | None = None
    ) -> Iterator[TacGroup]:
        """Yield groups of similar TACs that together contain each of `row_indices` once.

        A group is bisected until it has at most `size_multiple` rows or satisfies `is_compact`. The
        size of every group but the last is a multiple of `size_multiple`.
        """
        row_count = len(row_indices)
        if not row_count:
            return
        sample_indices = select_evenly_spaced(row_indices, _MAX_SUBSAMPLE_SIZE)
        scale = np.ones(self.values.shape[1], np.float32)
        scale[:-2] = self.noise_variance[sample_indices].mean() ** -0.5
        sample = self.values[sample_indices] * scale
        sample -= sample.mean(axis=0)
        variances, axes = np.linalg.eigh(sample.T @ sample / len(sample_indices))
        if row_count <= size_multiple or (is_compact and is_compact(row_count, variances)):
            yield TacGroup(row_indices, variances)
            return
        split_index = size_multiple * ((row_count + size_multiple - 1) // (2 * size_multiple))
        scores = self.values.take(row_indices, axis=0) @ (scale * axes[:, -1])
        ranked_indices = row_indices[np.argpartition(scores, split_index)]
        yield from self.partition_rows(ranked_indices[:split_index], size_multiple, is_compact)
        yield from self.partition_rows(ranked_indices[split_index:], size_multiple, is_compact)


def compute_posterior_features(
    model: CompiledModel, projection: Projection, local_factors: Array | None
) -> PosteriorFeatures:
    """Return the features of the TACs in `projection`.

    `local_factors` has shape (tac_count, KNOT_COUNT), or is None if there is no local prior.
    """
    noise_variance = np.maximum(projection.noise_variance, 1e-30)
    noise_feature = _DISTANCE_PER_LOG_NOISE_SD / 2 * np.log(noise_variance)
    if local_factors is None:
        prior_feature = np.zeros(len(noise_variance))
    else:
        knot_masses = np.exp(model.prior.log_order_odds) @ model.prior.knots.mass
        prior_feature = _compute_local_prior_feature(local_factors, knot_masses)
    columns = (projection.coordinates[:, :MAIN_AXIS_COUNT], noise_feature, prior_feature)
    return PosteriorFeatures(np.column_stack(columns).astype(np.float32), noise_variance)


def _compute_local_prior_feature(local_factors: Array, knot_masses: Array) -> Array:
    """Return the mean knot index under each TAC's prior, scaled by the median SD of that index."""
    index_powers = np.vander(np.arange(len(knot_masses), dtype=np.float32), 3, increasing=True)
    moments = local_factors @ (knot_masses[:, None] * index_powers) + 1e-30
    mass, first_moment, second_moment = moments.T
    variances = second_moment / mass - (first_moment / mass) ** 2
    median_variance = np.median(select_evenly_spaced(variances, _MAX_SUBSAMPLE_SIZE))
    return _DISTANCE_PER_LOCAL_PRIOR_SD * first_moment / mass / np.sqrt(median_variance + 1e-3)
