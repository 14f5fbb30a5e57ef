"""Rigid registration of a head in successive downsampled frames.

The tracer's distribution also changes between frames, but slowly, and as a mixture of a few images.
So each frame's edge image (a difference of Gaussians) is regressed on running means of the earlier
edge images and on their derivatives with respect to the pose, in Gauss-Newton steps.

A pose is three translations in mm and a rotation vector in radians, about the mask's centroid.
"""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from petfit.numerics.arrays import Array

# The first Gaussian suppresses noise, and subtracting the second removes the local mean.
_EDGE_FILTER_SDS_CELLS = (1.0, 2.5)
# Each exponential running mean keeps this fraction of its previous value at each frame.
_FORGETTING_FACTORS = (0.0, 0.6, 0.9)
_MAX_ITERATION_COUNT = 15
_CONVERGENCE_TOLERANCE_MM = 0.1
# Motion must reach a partial R^2 above the sum of two terms. Kinetics alone can reach the first.
# Noise alone can reach the second divided by the number of cells in the head.
_KINETIC_R_SQUARED = 0.008
_NOISE_R_SQUARED_NUMERATOR = 280
# A cell is in the head if it has this fraction of the first image's highest values.
_HEAD_ACTIVITY_FRACTION = 0.2


class RigidRegistration:
    """Tracks the `pose` of a head, relative to the first image, as frames are added in order."""

    def __init__(
        self, first_image: Array, mask_fraction: Array, cell_size: Array, axis_mask: Array
    ) -> None:
        """Start from `first_image`, whose pose is zero.

        Args:
            first_image: A 3D image.
            mask_fraction: The fraction of each of its cells that lies in the brain mask.
            cell_size: In mm along each axis.
            axis_mask: True for the axes along which the image is long enough to show motion.
        """
        self._cell_size = cell_size
        self._axis_mask = axis_mask
        coordinates = np.indices(mask_fraction.shape).reshape(3, -1).T
        cell_weights = mask_fraction.ravel() / mask_fraction.sum()
        self._centroid = cell_weights @ coordinates
        positions = (coordinates - self._centroid) * cell_size
        self._position_covariance = (cell_weights * positions.T) @ positions
        # Boundary cells are ignored, since activity that enters or leaves the field is not motion.
        is_between_faces = (coordinates > 0) & (coordinates < np.array(mask_fraction.shape) - 1)
        is_interior = np.all(~axis_mask | is_between_faces, axis=1)
        self._interior_indices = np.flatnonzero(is_interior)
        self._interior_positions = positions[is_interior]
        head_threshold = _HEAD_ACTIVITY_FRACTION * np.quantile(first_image, 0.999)
        head_cell_count = max(int(np.sum(first_image > head_threshold)), 1)
        self._min_r_squared = _KINETIC_R_SQUARED + _NOISE_R_SQUARED_NUMERATOR / head_cell_count
        self._running_means = np.array([self._filter_edges(first_image)] * len(_FORGETTING_FACTORS))
        self.pose: Array = np.zeros(6)

    def register_frame(self, image: Array) -> None:
        """Update `pose` to that of the next frame's `image`, and add it to the running means."""
        edges = self._filter_edges(image)
        self._update_pose(edges)
        factors = np.array(_FORGETTING_FACTORS, np.float32)[:, None, None, None]
        realigned_edges = self.resample_image(edges)
        self._running_means = factors * self._running_means + (1 - factors) * realigned_edges

    def resample_image(self, image: Array) -> Array:
        """Return `image`, which was acquired at the current pose, realigned to the first image."""
        if not self.pose.any():
            return image
        rotation = Rotation.from_rotvec(self.pose[3:]).as_matrix()
        matrix = rotation * self._cell_size / self._cell_size[:, None]
        offset = self._centroid + self.pose[:3] / self._cell_size - matrix @ self._centroid
        return ndimage.affine_transform(image, matrix, offset, order=1, mode="nearest")

    def compute_rms_displacement(self, pose: Array) -> float:
        """Return the root mean square distance in mm by which `pose` moves the mask's cells."""
        rotation_change = Rotation.from_rotvec(pose[3:]).as_matrix() - np.eye(3)
        rotation_term = np.trace(rotation_change @ self._position_covariance @ rotation_change.T)
        return float(np.sqrt(pose[:3] @ pose[:3] + rotation_term))

    def _filter_edges(self, image: Array) -> Array:
        """Return the difference of Gaussians of `image`, scaled to unit norm."""
        sharp, blurred = (
            ndimage.gaussian_filter(image, sd * self._axis_mask, mode="nearest")
            for sd in _EDGE_FILTER_SDS_CELLS
        )
        edges = sharp - blurred
        return edges / (np.linalg.norm(edges) + 1e-30)

    def _update_pose(self, edges: Array) -> None:
        """Take Gauss-Newton steps from the current pose, if motion explains enough of `edges`."""
        design = self._make_design_matrix()
        mean_count = len(_FORGETTING_FACTORS)
        gram = design @ design.T
        full_inverse = np.linalg.pinv(gram, 1e-12)
        static_inverse = np.linalg.pinv(gram[:mean_count, :mean_count], 1e-12)
        for iteration in range(_MAX_ITERATION_COUNT):
            values = self.resample_image(edges).ravel()[self._interior_indices].astype(float)
            projections = design @ values
            # Resampling smooths the noise, so the test for motion is valid only before any step.
            if iteration == 0:
                static_projections = projections[:mean_count]
                static_explained = static_projections @ static_inverse @ static_projections
                motion_explained = projections @ full_inverse @ projections - static_explained
                r_squared = motion_explained / (values @ values - static_explained + 1e-6)
                if r_squared < self._min_r_squared:
                    return
            step = (full_inverse @ projections)[mean_count:]
            if self.compute_rms_displacement(step) < _CONVERGENCE_TOLERANCE_MM:
                return
            self.pose = self.pose + step

    def _make_design_matrix(self) -> Array:
        """Return a row for each running mean, then the derivative by each parameter of the pose."""
        gradients = np.zeros((len(self._interior_indices), 3))
        for axis in np.flatnonzero(self._axis_mask).tolist():
            gradient = np.gradient(self._running_means[1], self._cell_size[axis], axis=axis)
            gradients[:, axis] = gradient.ravel()[self._interior_indices]
        # A rotation about one axis is visible only if the image extends along the other two.
        is_rotation_visible = np.roll(self._axis_mask, 1) & np.roll(self._axis_mask, 2)
        rotation_gradients = np.cross(self._interior_positions, gradients) * is_rotation_visible
        means = self._running_means.reshape(len(_FORGETTING_FACTORS), -1)[:, self._interior_indices]
        return np.vstack([means, -gradients.T, -rotation_gradients.T])
