"""The mean TAC of a region that serves as an input: a reference tissue or a blood pool."""

from dataclasses import dataclass

from petfit.numerics.arrays import Array


@dataclass(frozen=True)
class RegionTac:
    """A region's mean activity in every frame, including the frames that are not fitted."""

    name: str  # a phrase for messages, such as "the reference 'cerebellum'"
    values: Array  # shape (frame_count,), in the scan's unit
    voxel_count: int | None = None  # None if it was given as a TAC
    # Whether it was decay-corrected according to its own file. Otherwise it needs the same
    # correction as the scan.
    is_decay_corrected: bool = False
    region_names: tuple[str, ...] = ()  # the labels or columns that were averaged, if any
