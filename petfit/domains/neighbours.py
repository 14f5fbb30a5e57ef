"""The neighbour operator of voxels on a regular grid: lookups, autocorrelation and smoothing."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from petfit.numerics.arrays import MAX_SAMPLE_SIZE, Array, make_block_slices, select_evenly_spaced

# The offsets of the six voxels that share a face with a voxel, the positive directions first.
FACE_OFFSETS = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
_ALL_AXES = (0, 1, 2)
# Interpolating to the coarse grid and back adds a variance of 1/3 cell^2, so the total is 1 cell^2.
_COARSE_GRID_SD_CELLS = np.sqrt(2 / 3)


class _LookupTable(NamedTuple):
    """A flattened 3D grid that bounds the voxels, with a margin for their neighbours."""

    strides: Array  # the change of flat index for a step along each axis
    flat_indices: Array  # of each voxel
    rows: Array  # the row of the voxel at each flat index, or -1


class GridNeighbours:
    """The spatial relations among a set of voxels, each of which is identified by its row index."""

    def __init__(self, coordinates: Array, radius: int) -> None:
        """Take the voxels' integer `coordinates`, of shape (voxel_count, 2 or 3).

        `radius` is the largest offset along an axis that will be looked up, in voxels.
        """
        self._coordinates = coordinates
        self._radius = radius

    @property
    def axis_count(self) -> int:
        """The number of the grid's axes."""
        return self._coordinates.shape[1]

    def find_central_rows(self, max_count: int) -> Array:
        """Return the sorted rows of up to `max_count` voxels in a cube around the median voxel."""
        centre = np.median(self._coordinates, axis=0)
        distances = np.abs(self._coordinates - centre).max(axis=1)
        return np.sort(np.argsort(distances, kind="stable")[:max_count])

    def select_rows(self, rows: Array) -> GridNeighbours:
        """Return the neighbour operator of only the voxels in `rows`, renumbered from 0."""
        return GridNeighbours(self._coordinates[rows], self._radius)

    def find_neighbours(self, offsets: Array, rows: Array | slice) -> Array:
        """Return the row of the voxel at each offset from each of `rows`, or -1 if there is none.

        `offsets` has shape (offset_count, 3), also for a 2D grid. The result has shape
        (row_count, offset_count).
        """
        table = self._lookup_table
        return table.rows[table.flat_indices[rows, None] + offsets @ table.strides]

    def find_pairs(
        self, distance: int, rows: Array, axes: Sequence[int] = _ALL_AXES
    ) -> tuple[Array, Array]:
        """Pair each of `rows` with the voxels that lie `distance` further along each of `axes`.

        Return the rows of the pairs' first members and those of their second members.
        """
        neighbour_rows = self.find_neighbours(distance * FACE_OFFSETS[list(axes)], rows).ravel()
        has_neighbour = neighbour_rows >= 0
        return np.repeat(rows, len(axes))[has_neighbour], neighbour_rows[has_neighbour]

    def compute_autocorrelation(
        self, images: Array, distance: int, axes: Sequence[int] = _ALL_AXES
    ) -> float:
        """Return the correlation between voxels that are `distance` apart along one of `axes`.

        It is pooled over `images`, of shape (voxel_count, image_count), and is 0 without two pairs.
        """
        sample_rows = select_evenly_spaced(np.arange(len(images)), MAX_SAMPLE_SIZE)
        first_rows, second_rows = self.find_pairs(distance, sample_rows, axes)
        if len(first_rows) < 2:
            return 0.0
        first = images[first_rows] - images[first_rows].mean(axis=0, dtype=float)
        second = images[second_rows] - images[second_rows].mean(axis=0, dtype=float)
        normaliser = np.sqrt(np.sum(first * first) * np.sum(second * second) + 1e-30)
        return float(np.sum(first * second) / normaliser)

    def make_gaussian_smoother(self, widths: Array) -> GaussianSmoother:
        """Return a Gaussian filter over the voxels, whose SD along each axis is `widths` voxels."""
        return GaussianSmoother(self._coordinates, widths)

    @cached_property
    def _lookup_table(self) -> _LookupTable:
        """The row at each flat index of the voxels' bounding box padded by the radius, or -1."""
        coordinates = np.zeros((len(self._coordinates), 3), int)
        coordinates[:, : self.axis_count] = self._coordinates
        coordinates += self._radius - coordinates.min(axis=0)
        shape = coordinates.max(axis=0) + self._radius + 1
        strides = np.array([shape[1] * shape[2], shape[2], 1])
        flat_indices = coordinates @ strides
        rows = np.full(shape.prod(), -1, np.int32)
        rows[flat_indices] = np.arange(len(coordinates))
        return _LookupTable(strides, flat_indices, rows)


class GaussianSmoother:
    """An approximate Gaussian filter over masked voxels.

    Values are spread multilinearly onto a coarse grid, whose cells are one SD wide. They are
    filtered there, and interpolated back to the voxels.
    """

    def __init__(self, coordinates: Array, widths: Array) -> None:
        """Take `coordinates`, of shape (voxel_count, axis_count), and each axis's SD in voxels."""
        from scipy import sparse  # slow to import, and a table does not need it

        origin = coordinates.min(axis=0)
        self._grid_shape = tuple(((coordinates.max(axis=0) - origin) / widths).astype(int) + 2)
        corners = np.array(list(itertools.product((0, 1), repeat=len(widths))))
        corner_offsets = np.ravel_multi_index(corners.T, self._grid_shape)
        corner_weights = np.empty((len(coordinates), len(corners)), np.float32)
        corner_indices = np.empty((len(coordinates), len(corners)), np.int32)
        for rows in make_block_slices(len(coordinates)):
            cells, fractions = np.divmod((coordinates[rows] - origin) / widths, 1)
            side_weights = np.array([1 - fractions.T, fractions.T], np.float32)
            axis_weights = [side_weights[sides, axis] for axis, sides in enumerate(corners.T)]
            corner_weights[rows] = np.prod(axis_weights, axis=0).T
            cell_indices = np.ravel_multi_index(cells.T.astype(int), self._grid_shape)
            corner_indices[rows] = cell_indices[:, None] + corner_offsets
        row_starts = np.arange(0, corner_weights.size + 1, len(corners), dtype=np.int32)
        self._interpolation_matrix = sparse.csr_array(
            (corner_weights.ravel(), corner_indices.ravel(), row_starts),
            shape=(len(coordinates), int(np.prod(self._grid_shape))),
        )

    def compute_weighted_sums(self, values: Array) -> Array:
        """Return the Gaussian-weighted sum of `values` around each voxel, without normalising it.

        `values` and the result have shape (voxel_count, image_count).
        """
        from scipy.ndimage import gaussian_filter  # slow to import, and a table does not need it

        grid = (self._interpolation_matrix.T @ values).reshape(*self._grid_shape, -1)
        axes = tuple(range(len(self._grid_shape)))
        grid = gaussian_filter(grid, _COARSE_GRID_SD_CELLS, mode="constant", radius=2, axes=axes)
        return self._interpolation_matrix @ grid.reshape(-1, values.shape[1])
