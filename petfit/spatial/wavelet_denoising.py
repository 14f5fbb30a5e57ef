"""Denoise the kinetics of voxels spatially, without crossing edges or overstating the precision.

A TAC's kinetics are summarised by a few principal components. Their images are decomposed into
detail bands by edge-avoiding a trous wavelets (Dammertz et al., 2010), and each band is shrunk by a
Wiener filter. The TACs' projections on the noise subspace are images of pure noise, with the scan's
own spatial correlation. They pass through the same filter, and so measure both the noise power in
each band and the error that remains.

Each component is then scaled up until that error equals the voxel's original noise. Under a model
that is scaled alike, the TAC's posterior is narrower by exactly the gain in precision.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from petfit.domains.neighbours import GridNeighbours
from petfit.execution.threads import map_in_threads
from petfit.models.noise.variance_profile import SubspaceDecomposition
from petfit.numerics.arrays import MAX_SAMPLE_SIZE, Array, make_block_slices, select_evenly_spaced

# Detail bands, at scales of 1 to 8 voxels. Each costs a pass over the image, and coarser ones hold
# little of the noise.
_BAND_COUNT = 4
MAX_NEIGHBOUR_DISTANCE = 2 ** (_BAND_COUNT - 1)  # in voxels
# Later principal components hold little but noise, and each costs an image in memory.
_COMPONENT_COUNT = 5
# Only the first components guide the detection of edges, since they have the best signal-to-noise.
_GUIDE_COUNT = 3
# The squared standardised difference at which a neighbour's weight is halved. Noise alone gives
# about 3, one for each guide image, and seldom this much.
_EDGE_SQUARED_DISTANCE = 12.0
# The lower quartile of |N(0, 1)|. As an estimate of scale, it ignores pairs that straddle an edge.
_HALF_NORMAL_LOWER_QUARTILE = 0.3186
# For each noise reduction level, the fraction of a voxel's noise variance that smoothing leaves.
_RESIDUAL_VARIANCE_FRACTIONS = 2.0 ** -np.arange(7)
# The measured fraction is multiplied by this, since the edge weights depend on the components'
# noise but not on the noise images.
_SELECTION_BIAS_FACTOR = 2.0
# The error variance grows by this multiple of the noise correlation, to allow for correlated noise
# that the prior has learned as kinetics.
_PRIOR_ERROR_FACTOR = 0.4
_BLOCK_SIZE = 2048  # voxels at a time, which bounds the memory that their 27 neighbours take
_KERNEL_OFFSETS = np.array(list(itertools.product((-1, 0, 1), repeat=3)))
_KERNEL_WEIGHTS = (0.5 ** np.abs(_KERNEL_OFFSETS).sum(axis=1)).astype(np.float32)


@dataclass(frozen=True)
class ComponentRescaling:
    """The linear map that scales denoised components until their error equals a voxel's noise."""

    decomposition: SubspaceDecomposition
    analysis: Array  # shape (frame_count, component_count): from a TAC to its components
    synthesis: Array  # shape (component_count, frame_count): from components to a TAC
    factors: Array  # shape (level_count, component_count)

    def compute_matrix(self, level: int) -> Array:
        """Return the matrix that rescales a model's TACs, for voxels at a noise reduction level."""
        change = self.analysis * (self.factors[level] - 1) @ self.synthesis
        return np.eye(len(change)) + change

    def reconstruct_tacs(self, tacs: Array, components: Array, level: int) -> Array:
        """Return the winsorised `tacs`, with their components replaced by denoised, rescaled ones.

        `tacs` has shape (voxel_count, frame_count), and `components` has shape (voxel_count,
        component_count). All the voxels must be at the noise reduction `level`.
        """
        tacs = self.decomposition.winsorise_tacs(tacs)
        return tacs + (components * self.factors[level] - tacs @ self.analysis) @ self.synthesis


@dataclass(frozen=True)
class DenoisedComponents:
    """The denoised principal components of a scan's usable voxels, and their remaining error."""

    components: Array  # shape (voxel_count, component_count)
    # For each voxel: at level n, smoothing leaves about 2^-n of its noise variance.
    noise_reduction_levels: Array
    rescaling: ComponentRescaling
    noise_sd: Array  # of each voxel, before denoising
    # Shape (voxel_count, noise_image_count): the noise images after denoising, over `noise_sd`.
    filtered_noise: Array
    noise_correlation: float  # between adjacent voxels, before denoising


def denoise_tacs(
    tacs: Array, decomposition: SubspaceDecomposition, neighbours: GridNeighbours
) -> DenoisedComponents:
    """Denoise the principal components of `tacs` by edge-avoiding wavelet shrinkage.

    Args:
        tacs: Usable TACs, of shape (voxel_count, frame_count). They are winsorised in place.
        decomposition: Separates their kinetic subspace from their noise subspace.
        neighbours: Of the same voxels, with a radius of MAX_NEIGHBOUR_DISTANCE.
    """
    # A weighted mean is not robust, so one voxel's outlier would spread to its neighbours.
    for rows in make_block_slices(len(tacs), _BLOCK_SIZE):
        tacs[rows] = decomposition.winsorise_tacs(tacs[rows])
    noise_sd = decomposition.estimate_noise_sd(tacs)
    sample_rows = select_evenly_spaced(np.arange(len(tacs)), MAX_SAMPLE_SIZE)
    sample_sd = noise_sd[sample_rows, None]
    axes = _find_principal_axes(tacs[sample_rows], sample_sd, decomposition)

    # The images of the components are followed by images of pure noise.
    component_count = axes.shape[1]
    signal_columns = slice(None, component_count)
    noise_columns = slice(component_count, None)
    smoothed = tacs @ np.column_stack([axes, decomposition.noise_basis]).astype(np.float32)
    denoised = smoothed.copy()
    unfiltered_noise = smoothed[sample_rows, noise_columns] / sample_sd
    noise_correlation = neighbours.compute_autocorrelation(
        smoothed[:, noise_columns] / noise_sd[:, None], 1
    )
    noise_gains = []
    band_noise_powers = []
    for band_index in range(_BAND_COUNT):
        detail = smoothed
        smoothed = _smooth_images(detail, noise_sd, neighbours, distance=2**band_index)
        detail -= smoothed
        sample_detail = detail[sample_rows] / sample_sd
        sample_noise = sample_detail[:, noise_columns]
        gain = _compute_noise_gain(sample_detail[:, signal_columns], sample_noise)
        mean_gain = np.float32(np.trace(gain) / component_count)
        denoised[:, signal_columns] -= detail[:, signal_columns] @ gain.astype(np.float32)
        denoised[:, noise_columns] -= detail[:, noise_columns] * mean_gain
        noise_gains.append(gain)
        band_noise_powers.append(max(np.mean(sample_noise * unfiltered_noise), 1e-9))

    # The components are rotated so that the filter reduces the noise of each independently.
    removed_fractions, rotation = np.linalg.eigh(
        np.average(noise_gains, axis=0, weights=band_noise_powers)
    )
    rotated_axes = axes @ rotation
    return DenoisedComponents(
        noise_reduction_levels=_compute_reduction_levels(smoothed[:, noise_columns], noise_sd),
        components=denoised[:, signal_columns] @ rotation.astype(np.float32),
        rescaling=ComponentRescaling(
            decomposition=decomposition,
            analysis=rotated_axes,
            synthesis=rotated_axes.T / decomposition.weights,
            factors=_compute_rescaling_factors(removed_fractions, noise_correlation),
        ),
        noise_sd=noise_sd,
        filtered_noise=denoised[:, noise_columns] / noise_sd[:, None],
        noise_correlation=noise_correlation,
    )


def standardise_guide_images(
    images: Array, noise_sd: Array, neighbours: GridNeighbours, distance: int
) -> Array:
    """Scale each image so that voxels `distance` apart in one tissue differ by their noise SD.

    `images` has shape (voxel_count, image_count), and `noise_sd` has shape (voxel_count,).
    """
    sample_rows = select_evenly_spaced(np.arange(len(images)), MAX_SAMPLE_SIZE)
    first_rows, second_rows = neighbours.find_pairs(distance, sample_rows)
    if len(first_rows) == 0:
        return images
    pair_sd = np.hypot(noise_sd[first_rows], noise_sd[second_rows])
    differences = (images[first_rows] - images[second_rows]) / pair_sd[:, None]
    scales = np.quantile(np.abs(differences), 0.25, axis=0) / _HALF_NORMAL_LOWER_QUARTILE
    return images / (scales + 1e-3)


def compute_edge_weights(
    guides: Array, noise_sd: Array, rows: slice, neighbour_rows: Array
) -> Array:
    """Return each neighbour's weight: near 1 within a tissue, and 0 across an edge or the mask.

    Args:
        guides: Images from `standardise_guide_images`.
        noise_sd: The noise SD of each voxel.
        rows: The voxels whose neighbours are weighted.
        neighbour_rows: Shape (row_count, neighbour_count), as is the result; -1 outside the mask.
    """
    pair_sd = np.hypot(noise_sd[neighbour_rows], noise_sd[rows, None])
    differences = (guides[neighbour_rows] - guides[rows, None]) / pair_sd[:, :, None]
    squared_distances = np.einsum("vnc,vnc->vn", differences, differences)
    squared_ratios = np.minimum(squared_distances / _EDGE_SQUARED_DISTANCE, 1e3) ** 2
    return (neighbour_rows >= 0) / (1 + squared_ratios * squared_ratios)


def _find_principal_axes(
    tacs: Array, noise_sd: Array, decomposition: SubspaceDecomposition
) -> Array:
    """Return the leading principal axes of `tacs` / `noise_sd` within the kinetic subspace."""
    scores = tacs @ decomposition.kinetic_basis / noise_sd
    eigenvectors = np.linalg.eigh(scores.T @ scores).eigenvectors
    return decomposition.kinetic_basis @ eigenvectors[:, ::-1][:, :_COMPONENT_COUNT]


def _smooth_images(
    images: Array, noise_sd: Array, neighbours: GridNeighbours, distance: int
) -> Array:
    """Apply an edge-avoiding 3 x 3 x 3 filter whose taps are `distance` voxels apart."""
    guides = standardise_guide_images(images[:, :_GUIDE_COUNT], noise_sd, neighbours, distance)
    smoothed = np.empty_like(images)

    def smooth_block(rows: slice) -> None:
        neighbour_rows = neighbours.find_neighbours(distance * _KERNEL_OFFSETS, rows)
        weights = _KERNEL_WEIGHTS * compute_edge_weights(guides, noise_sd, rows, neighbour_rows)
        weighted_sums = (weights[:, None] @ images[neighbour_rows])[:, 0]
        smoothed[rows] = weighted_sums / weights.sum(axis=1)[:, None]

    map_in_threads(smooth_block, make_block_slices(len(images), _BLOCK_SIZE))
    return smoothed


def _compute_noise_gain(component_detail: Array, noise_detail: Array) -> Array:
    """Return the Wiener matrix that maps a detail band of the components to the noise in it."""
    powers, eigenvectors = np.linalg.eigh((component_detail.T @ component_detail).astype(float))
    noise_power = np.sum(noise_detail**2) / noise_detail.shape[1]
    return eigenvectors * (noise_power / np.maximum(powers, noise_power + 1e-30)) @ eigenvectors.T


def _compute_reduction_levels(smoothed_noise: Array, noise_sd: Array) -> Array:
    """Return each voxel's noise reduction level, from the noise left at the coarsest scale."""
    fractions = _SELECTION_BIAS_FACTOR * np.mean((smoothed_noise / noise_sd[:, None]) ** 2, axis=1)
    fractions = np.clip(fractions, _RESIDUAL_VARIANCE_FRACTIONS[-1], 1)
    return np.round(-np.log2(fractions)).astype(np.uint8)


def _compute_rescaling_factors(removed_fractions: Array, noise_correlation: float) -> Array:
    """Return 1 / relative error SD, for each noise reduction level and each component.

    `removed_fractions` are the fractions of the components' detail noise that the filter removes.
    """
    inflation = 1 + _PRIOR_ERROR_FACTOR * max(noise_correlation, 0.0)
    remaining_variances = 1 - np.outer(1 - _RESIDUAL_VARIANCE_FRACTIONS, removed_fractions)
    return np.minimum(inflation * remaining_variances, 1) ** -0.5
