"""The outcome of all the checks of one scan."""

from dataclasses import dataclass

from petfit.diagnostics import Diagnostic, WarningCode
from petfit.numerics.arrays import Array
from petfit.qc.flags import Flag
from petfit.qc.motion import MotionTrace

# The warnings that apply to every voxel, however well it is fitted, and the flag that each sets.
_SCAN_WIDE_FLAGS = {
    WarningCode.INPUT_MISREAD: Flag.POOR_FIT,
    WarningCode.SCAN_JUMPS: Flag.POOR_FIT,
    WarningCode.UNSUITED_MODEL: Flag.PRIOR_LIMITED,
    WarningCode.SHORT_SCAN: Flag.PRIOR_LIMITED,
}
_INVALIDATING_CODES = (
    WarningCode.INPUT_MISREAD,
    WarningCode.SCAN_JUMPS,
    WarningCode.UNSUITED_MODEL,
)


@dataclass(frozen=True)
class QcReport:
    """What quality control found in a scan before its voxels were fitted."""

    diagnostics: list[Diagnostic]
    motions: list[MotionTrace]
    motion_affected_indices: Array  # the rows whose TAC head motion changed

    @property
    def scan_flags(self) -> Flag:
        """The flags that every fitted row gets."""
        flags = Flag(0)
        for diagnostic in self.diagnostics:
            flags |= _SCAN_WIDE_FLAGS.get(diagnostic.code, Flag(0))
        return flags

    @property
    def is_model_suitable(self) -> bool:
        """Whether the kinetic model describes the scan well enough to learn a study's prior."""
        return all(diagnostic.code not in _INVALIDATING_CODES for diagnostic in self.diagnostics)
