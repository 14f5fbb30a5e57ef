"""What the user declares about the inputs, where their files do not."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from petfit.config.effects import Affects

# Tubing disperses the blood curve by a few seconds, so more than a minute is a typing error.
MAX_DISPERSION_SECONDS = 60

_FrameNumber = Annotated[int, Meta(ge=1)]  # counted from 1


class InputOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """The units, corrections and selections of one scan. `run.json` stores it as `stated`."""

    tissue_unit: Annotated[str | None, Affects.STUDY_PRIOR] = None
    blood_unit: Annotated[str | None, Affects.STUDY_PRIOR] = None
    frame_time_unit: Annotated[str | None, Affects.STUDY_PRIOR] = None
    blood_time_unit: Annotated[str | None, Affects.STUDY_PRIOR] = None
    isotope: Annotated[str | None, Affects.STUDY_PRIOR] = None
    not_decay_corrected: Annotated[
        Literal["tissue", "blood", "both"] | None, Affects.STUDY_PRIOR
    ] = None
    exclude_frames: Annotated[tuple[_FrameNumber, ...], Affects.THIS_RUN] = ()
    end_time: Annotated[float | None, Affects.REGIONAL_RESULTS] = None  # in seconds
    no_metabolites: Annotated[bool, Affects.STUDY_PRIOR] = False
    extend_blood: Annotated[bool, Affects.THIS_RUN] = False
    unusual_k1: Annotated[bool, Affects.THIS_RUN] = False
    dispersion: Annotated[float, Meta(ge=0, le=MAX_DISPERSION_SECONDS), Affects.MODEL] = 0.0
    mask_threshold: Annotated[float | None, Affects.THIS_RUN] = None
    merge_sides: Annotated[bool, Affects.THIS_RUN] = False
    # Labels by name or number, or the columns of a table.
    reference_regions: Annotated[tuple[str, ...], Affects.STUDY_PRIOR] = ()
    # Selects one scan from tables that hold several.
    scan_name: Annotated[str | None, Affects.STUDY_PRIOR] = None

    def __post_init__(self) -> None:
        if not all(math.isfinite(value or 0) for value in (self.end_time, self.mask_threshold)):
            raise ValueError("end_time and mask_threshold must be finite")

    def needs_decay_correction(
        self, measurement: Literal["tissue", "blood"], is_declared_corrected: bool | None
    ) -> bool:
        """Return whether its sidecar or `not_decay_corrected` calls `measurement` uncorrected.

        `is_declared_corrected` is what the sidecar says, or None if it says nothing.
        """
        return is_declared_corrected is False or self.not_decay_corrected in (measurement, "both")
