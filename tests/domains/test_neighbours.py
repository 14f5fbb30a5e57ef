"""The neighbour operator of voxels on a grid."""

import numpy as np
from scipy.spatial.distance import cdist

from petfit.domains.neighbours import GaussianSmoother


def test_gaussian_smoother_matches_sum_over_all_pairs():
    widths = np.array([2.0, 3.0, 1.5])
    coordinates = np.argwhere(np.random.default_rng(0).random((20, 18, 10)) < 0.6)
    # The first image is constant, and normalises the two that have an edge.
    images = np.column_stack(
        [np.ones(len(coordinates)), coordinates[:, 0] > 9, coordinates[:, 2] > 4]
    )
    squared_distances = cdist(coordinates / widths, coordinates / widths, "sqeuclidean")
    expected = np.exp(-0.5 * squared_distances) @ images
    actual = GaussianSmoother(coordinates, widths).compute_weighted_sums(images.astype(np.float32))
    # Across an edge, a Gaussian that is 30% too wide has an error of 0.06.
    np.testing.assert_allclose(actual / actual[:, :1], expected / expected[:, :1], atol=0.04)
