"""A simple tomograph: blur, 2D projection of each slice, Poisson counts, OSEM and a post-filter.

OSEM is ordered-subsets expectation maximisation (Hudson and Larkin, 1994). It keeps every voxel
positive, so its noise is skewed where counts are low.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter

from petfit.numerics.arrays import Array

VOXEL_SIZE_MM = 2.5
# The resolution and the reconstruction settings are those of a clinical scanner.
_RESOLUTION_FWHM_MM = 4.0
_POST_FILTER_FWHM_MM = 3.5
_SUBSET_COUNT = 9
_ITERATION_COUNT = 5
_ANGLE_COUNT = 8 * _SUBSET_COUNT
_BACKGROUND_FRACTION = 0.3  # scatter and randoms, relative to the mean true counts
_SD_PER_FWHM = 1 / np.sqrt(8 * np.log(2))


@dataclass(frozen=True)
class Scanner:
    """A tomograph for volumes with one slice shape.

    Attributes:
        projectors: The system matrix of each subset of angles, with one row per line of response
            and one column per pixel of a slice.
    """

    projectors: list[sparse.csr_array]

    def acquire_image(
        self, activity: Array, sensitivity: float = 1.0, rng: np.random.Generator | None = None
    ) -> Array:
        """Simulate the acquisition of the volume `activity`, and return its reconstruction.

        `sensitivity` is the expected counts per unit of activity. Without `rng` there is no noise.
        """
        slices = _blur_volume(sensitivity * activity, _RESOLUTION_FWHM_MM)
        slices = slices.reshape(-1, activity.shape[2])
        true_counts = [projector @ slices for projector in self.projectors]
        background = np.float32(_BACKGROUND_FRACTION * np.mean(true_counts) + 1e-12)
        sinograms = [counts + background for counts in true_counts]
        if rng:
            sinograms = [rng.poisson(counts).astype(np.float32) for counts in sinograms]
        image = self._run_osem(sinograms, background, np.full_like(slices, slices.mean()))
        return _blur_volume(image.reshape(activity.shape), _POST_FILTER_FWHM_MM) / sensitivity

    def _run_osem(self, sinograms: list[Array], background: np.float32, image: Array) -> Array:
        """Update the initial estimate `image` in place from the subsets' counts, and return it."""
        for _ in range(_ITERATION_COUNT):
            for projector, counts in zip(self.projectors, sinograms, strict=True):
                image *= projector.T @ (counts / (projector @ image + background))
        return image


def make_scanner(shape: tuple[int, ...]) -> Scanner:
    """Return a parallel-beam scanner for volumes of `shape`, with slices along the last axis.

    At each angle, a pixel is divided linearly between the two nearest lines of response. Its
    weights sum to 1 within each subset, so OSEM needs no sensitivity image.
    """
    slice_centre = (np.array(shape[:2])[:, None] - 1) / 2
    x, y = np.indices(shape[:2]).reshape(2, -1) - slice_centre
    pixel_count = len(x)
    line_count = int(np.hypot(shape[0], shape[1])) + 2
    pixel_indices = np.tile(np.arange(pixel_count), 2)
    views = []
    for angle in np.linspace(0, np.pi, _ANGLE_COUNT, endpoint=False):
        radial_position = x * np.cos(angle) + y * np.sin(angle) + (line_count - 1) / 2
        lower_line, fraction = np.divmod(radial_position, 1)
        weights = np.r_[1 - fraction, fraction] * _SUBSET_COUNT / _ANGLE_COUNT
        line_indices = np.r_[lower_line, lower_line + 1].astype(int)
        entries = (weights, (line_indices, pixel_indices))
        views.append(sparse.csr_array(entries, (line_count, pixel_count), np.float32))
    return Scanner(
        [sparse.vstack(views[subset::_SUBSET_COUNT], "csr") for subset in range(_SUBSET_COUNT)]
    )


def _blur_volume(volume: Array, fwhm_mm: float) -> Array:
    """Return `volume` as float32, smoothed by a Gaussian whose FWHM is `fwhm_mm`."""
    return gaussian_filter(volume.astype(np.float32), fwhm_mm * _SD_PER_FWHM / VOXEL_SIZE_MM)
