"""A Potts prior on the model order: a voxel probably has the order of neighbours that resemble it.

    p'(order) is proportional to p(order) exp(strength sum_j w_j p_j(order))

The sum is over six neighbours j, with edge weights w_j. This is one mean-field update, so that no
voxel's evidence returns to it. The strength maximises the pseudo-likelihood (Besag, 1975).

Adjacent voxels have correlated noise, so their agreement is weak evidence. The neighbours are
therefore taken at a distance where that correlation is low, and the strength is discounted by it.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from petfit.domains.neighbours import FACE_OFFSETS, GridNeighbours
from petfit.numerics.arrays import MAX_SAMPLE_SIZE, Array, make_block_slices, select_evenly_spaced
from petfit.spatial.wavelet_denoising import (
    MAX_NEIGHBOUR_DISTANCE,
    DenoisedComponents,
    compute_edge_weights,
    standardise_guide_images,
)

# Neighbours are far enough apart below this. A lower limit would reach past small structures.
_MAX_ERROR_CORRELATION = 0.5
# In nats per neighbour, so that a voxel's own evidence of over six nats outweighs all six.
_MAX_STRENGTH = 1.0
_BLOCK_SIZE = 16_384  # voxels at a time, which bounds the memory that their neighbours take


class PottsPosterior(NamedTuple):
    """The model orders' probabilities under the Potts prior, and its estimated hyperparameters."""

    probabilities: Array  # shape (voxel_count, order_count)
    distance: int  # from a voxel to its neighbours, in voxels
    strength: float  # in nats per neighbour


def apply_potts_prior(
    probabilities: Array, denoised: DenoisedComponents, neighbours: GridNeighbours
) -> PottsPosterior:
    """Update each voxel's model order probabilities with those of similar neighbours.

    `probabilities` has shape (voxel_count, order_count). A voxel whose fit failed has NaN, and
    keeps it. `denoised` supplies the edges, and the spatial correlation of the errors.
    """
    for distance in range(1, MAX_NEIGHBOUR_DISTANCE + 1):
        correlation = neighbours.compute_autocorrelation(denoised.filtered_noise, distance)
        correlation = max(correlation, 0.0)
        if correlation < _MAX_ERROR_CORRELATION:
            break

    finite_probabilities = np.nan_to_num(probabilities)
    guides = standardise_guide_images(denoised.components, denoised.noise_sd, neighbours, distance)
    mean_field = np.empty_like(probabilities)
    for rows in make_block_slices(len(probabilities), _BLOCK_SIZE):
        neighbour_rows = neighbours.find_neighbours(distance * FACE_OFFSETS, rows)
        weights = compute_edge_weights(guides, denoised.noise_sd, rows, neighbour_rows)
        mean_field[rows] = (weights[:, None] @ finite_probabilities[neighbour_rows])[:, 0]

    fitted_rows = np.flatnonzero(finite_probabilities.any(axis=1))
    sample_rows = select_evenly_spaced(fitted_rows, MAX_SAMPLE_SIZE)
    strength = _estimate_strength(finite_probabilities[sample_rows], mean_field[sample_rows])
    strength *= 1 - correlation
    odds = probabilities * np.exp(strength * mean_field)
    return PottsPosterior(odds / odds.sum(axis=1, keepdims=True), distance, strength)


def _estimate_strength(probabilities: Array, mean_field: Array) -> float:
    """Return the coupling strength that maximises the pseudo-likelihood.

    A voxel's posterior over the scan's mean posterior serves as its likelihood of each order.
    """
    if not mean_field.any():
        return 0.0
    mean_probabilities = probabilities.mean(axis=0, dtype=float)

    def compute_loss(strength: float) -> float:
        prior_factors = np.exp(strength * mean_field.astype(float))
        normalisers = prior_factors @ mean_probabilities
        return -np.mean(np.log(np.sum(probabilities * prior_factors, axis=1) / normalisers))

    return float(minimize_scalar(compute_loss, bounds=(0, _MAX_STRENGTH), method="bounded").x)
