"""The time-activity curves (TACs) of one scan or table."""

from dataclasses import dataclass, field, replace

import numpy as np

from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.region_tac import RegionTac
from petfit.domains.base import SpatialDomain
from petfit.domains.downsampling import DownsampledFrames
from petfit.errors import InputError
from petfit.numerics.arrays import MAX_SAMPLE_SIZE, Array, select_evenly_spaced

# The range of a TAC's peak over the input's. Values outside it are not activity, and would
# overflow or underflow float32 in the kernels.
_MIN_RELATIVE_PEAK = 1e-9
_MAX_RELATIVE_PEAK = 1e9
# A TAC whose peak is this many times the 95th percentile of the peaks would dominate the mean TAC.
_HOT_SPOT_FACTOR = 20


@dataclass(frozen=True)
class TacData:
    """TACs that are corrected for decay and timed from the injection, with their metadata."""

    values: Array  # float32, shape (row_count, frame_count), in `unit`
    acquisition: Acquisition
    domain: SpatialDomain
    labels: Array | None = None  # each row's atlas label; 0 for none
    label_names: dict[int, str] = field(default_factory=dict)
    downsampled_frames: DownsampledFrames | None = None
    # Shape (frame_count, 6), in mm: the head's pose, where preprocessing measured and corrected it.
    corrected_poses: Array | None = None
    reference: RegionTac | None = None

    @property
    def frames(self) -> Frames:
        """All the frames, including those that are excluded from the fit."""
        return self.acquisition.frames

    @property
    def unit(self) -> str | None:
        """The unit of activity concentration, if it is declared."""
        return self.acquisition.unit

    @property
    def isotope(self) -> str | None:
        """The radionuclide, such as "C11", if it is declared."""
        return self.acquisition.isotope

    def exclude_frames(self, keep_mask: Array) -> TacData:
        """Return the same data, with the frames where `keep_mask` is false excluded from fits."""
        frames = replace(self.frames, excluded_mask=~keep_mask)
        return replace(self, acquisition=replace(self.acquisition, frames=frames))

    def find_usable_rows(self, input_peak: float) -> Array:
        """Return a mask of the rows that can be fitted, as `find_usable_tacs` defines them."""
        blocks = np.array_split(self.values, len(self.values) // MAX_SAMPLE_SIZE + 1)
        frame_mask = self.frames.fit_mask
        return np.concatenate(
            [find_usable_tacs(block[:, frame_mask], input_peak) for block in blocks]
        )

    def group_rows_by_label(self) -> dict[int, Array]:
        """Return the row indices of each label other than 0, in ascending order of label."""
        assert self.labels is not None
        sorted_rows = np.argsort(self.labels, kind="stable")
        labels, starts = np.unique(self.labels[sorted_rows], return_index=True)
        groups = zip(labels.tolist(), np.split(sorted_rows, starts[1:]), strict=True)
        return {label: row_indices for label, row_indices in groups if label}

    def compute_region_means(self, labels: Array, row_mask: Array) -> Array:
        """Return the mean TAC of each of the sorted `labels`, over the rows in `row_mask`.

        The shape is (len(labels), frame_count). A region without such rows gets zeros.
        """
        assert self.labels is not None
        row_indices = np.flatnonzero(row_mask & np.isin(self.labels, labels))
        region_indices = np.searchsorted(labels, self.labels[row_indices])
        sums = [
            np.bincount(region_indices, frame[row_indices], len(labels)) for frame in self.values.T
        ]
        return (sums / np.maximum(np.bincount(region_indices, minlength=len(labels)), 1)).T

    def select_sample_rows(self, row_mask: Array) -> Array:
        """Return up to MAX_SAMPLE_SIZE evenly spaced indices from `row_mask`, without hot spots.

        Raises:
            InputError: `row_mask` is false everywhere.
        """
        row_indices = select_evenly_spaced(np.flatnonzero(row_mask), MAX_SAMPLE_SIZE)
        if len(row_indices) == 0:
            raise InputError(
                "every curve is empty or has a value that is not finite. Check that the mask lies "
                "on the brain, and leave out a corrupt frame with --exclude-frames."
            )
        peaks = np.abs(self.values[row_indices][:, self.frames.fit_mask]).max(axis=1).astype(float)
        return row_indices[peaks <= _HOT_SPOT_FACTOR * np.quantile(peaks, 0.95, method="lower")]


def find_usable_tacs(tacs: Array, input_peak: float) -> Array:
    """Return a mask of the TACs that are finite, not all zero, and of a plausible magnitude.

    `tacs` has shape (row_count, frame_count). `input_peak` is the input's peak, in the same unit.
    """
    relative_peaks = np.maximum(tacs.max(axis=1), -tacs.min(axis=1)).astype(float)
    relative_peaks /= input_peak
    return (relative_peaks > _MIN_RELATIVE_PEAK) & (relative_peaks < _MAX_RELATIVE_PEAK)
