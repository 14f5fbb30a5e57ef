"""The interface of a spatial domain, and the two domains whose rows have no neighbours."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, override

import numpy as np

from petfit.domains.downsampling import DownsampledFrames
from petfit.domains.neighbours import GridNeighbours
from petfit.errors import InputError
from petfit.numerics.arrays import Array, unmask_values


class MaskedTacs(NamedTuple):
    """The TACs of a domain's rows, and low-resolution whole frames if the domain has any."""

    values: Array  # shape (row_count, frame_count)
    downsampled_frames: DownsampledFrames | None = None


class SpatialDomain(ABC):
    """The geometry of a scan's rows. A row is one TAC: a masked voxel or a column of a table."""

    row_noun: ClassVar[str] = "voxels"  # what messages call the rows
    # Regional TACs share neither a prior nor a noise profile, whereas voxels do.
    is_regional: ClassVar[bool] = False
    has_neighbours: ClassVar[bool] = False  # whether `make_neighbours` is available

    @property
    @abstractmethod
    def row_count(self) -> int:
        """The number of TACs."""

    @property
    def element_count(self) -> int:
        """The size of one map, including the elements outside the mask; 0 if there are no maps."""
        return 0

    @property
    def has_maps(self) -> bool:
        """Whether results are saved as map files by `write_map`, and not as one table."""
        return False

    @property
    def row_names(self) -> list[str] | None:
        """A name for each row, or None if the rows are voxels that mean little one by one."""
        return None

    @abstractmethod
    def describe_row(self, row: int) -> str:
        """Return how a message or a figure names the row with this index."""

    def find_row(self, coordinates: tuple[int, ...]) -> int:
        """Return the index of the row at these voxel coordinates, which count from 0.

        Raises:
            InputError: No row lies there.
        """
        raise InputError("holds curves, so give --curve NAME.")

    def unmask(self, values: Array) -> Array:
        """Arrange `values`, of shape (row_count, ...), as the input was, with 0 outside a mask."""
        return values

    def extract_tacs(self, activity: Array) -> MaskedTacs:
        """Return a copy of the rows of `activity`, an unmasked array whose last axis is frames."""
        return MaskedTacs(activity.copy())

    def make_sample_domain(self, row_count: int) -> SpatialDomain:
        """Return the domain of a sample of `row_count` rows, which has no neighbours or maps."""
        return ArrayDomain(np.ones(row_count, bool))

    def validate_neighbours(self) -> None:
        """Raise an InputError if the rows have no neighbours, which the `spatial` setting needs."""
        if not self.has_neighbours:
            raise InputError(
                "spatial needs a 2D or 3D image, since separate curves have no neighbours."
            )

    def make_neighbours(self, row_mask: Array, radius: int) -> GridNeighbours:
        """Return the neighbour operator of the rows for which `row_mask` is true.

        `radius` is the largest offset along an axis that will be looked up, in voxels.
        """
        raise TypeError(f"the rows of a {type(self).__name__} have no neighbours")

    def write_map(self, path: Path, values: Array) -> None:
        """Save `values`, of shape (row_count,) or (row_count, volume_count), as a map file."""
        raise TypeError(f"a {type(self).__name__} has no map files")


@dataclass(frozen=True)
class TableDomain(SpatialDomain):
    """Named regional TACs, such as the columns of a table."""

    row_noun = "curves"
    is_regional = True

    names: list[str]

    @property
    @override
    def row_count(self) -> int:
        return len(self.names)

    @property
    @override
    def row_names(self) -> list[str]:
        return self.names

    @override
    def describe_row(self, row: int) -> str:
        return self.names[row]

    @override
    def make_sample_domain(self, row_count: int) -> SpatialDomain:
        return self  # a table's sample is all of its rows


@dataclass(frozen=True)
class ArrayDomain(SpatialDomain):
    """Voxels that a boolean `mask` selects from an array whose axes imply no adjacency."""

    mask: Array

    @property
    @override
    def row_count(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    @override
    def element_count(self) -> int:
        return self.mask.size

    @property
    @override
    def row_names(self) -> list[str] | None:
        # One TAC or a list of them may as well be regions, so they are named by their index.
        return [str(row) for row in range(self.row_count)] if self.mask.ndim < 2 else None

    @override
    def describe_row(self, row: int) -> str:
        coordinates = np.unravel_index(np.flatnonzero(self.mask)[row], self.mask.shape)
        return "voxel " + " ".join(map(str, coordinates))

    @override
    def find_row(self, coordinates: tuple[int, ...]) -> int:
        name = "Voxel " + " ".join(map(str, coordinates))
        shape = self.mask.shape
        if not all(0 <= index < size for index, size in zip(coordinates, shape, strict=True)):
            raise InputError(f"{name} is outside the grid {shape}. Indices count from 0.")
        if not self.mask[coordinates]:
            raise InputError(f"{name} is outside the mask. Indices count from 0.")
        return int(np.count_nonzero(self.mask.ravel()[: np.ravel_multi_index(coordinates, shape)]))

    @override
    def unmask(self, values: Array) -> Array:
        return unmask_values(values, self.mask)

    @override
    def extract_tacs(self, activity: Array) -> MaskedTacs:
        return MaskedTacs(activity[self.mask])
