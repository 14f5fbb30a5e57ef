"""Correct the parent fraction for HPLC recovery, the part of plasma activity that is extracted.

Plasma is nearly all parent at first, so the first sample's recovery is that of the parent, and any
later loss is of metabolites:

    parent_fraction(t) = measured_fraction(t) * min(recovery(t) / recovery(first sample), 1)

A recovery that is constant in time therefore changes nothing.
"""

import numpy as np

from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError
from petfit.io.bids.fields import Sidecar, parse_boolean_field
from petfit.numerics.arrays import Array

# The second key is the column's name in the first release of the BIDS specification for PET.
RECOVERY_KEYS = {"hplcrecoveryfractions", "metaboliterecoveryfractions", "hplcrecoveryfraction"}
# Relative to the first sample's. Recovery decreases with time, but not this far.
_MIN_RELATIVE_RECOVERY = 0.2
# Noise can raise it slightly above the first sample's.
_MAX_RELATIVE_RECOVERY = 1.25
# A smaller relative decrease is within an HPLC's measurement error, and raises no warning.
_NEGLIGIBLE_RECOVERY_DECREASE = 0.02


class UncorrectedRecovery(Diagnostic, frozen=True):
    """The HPLC recovery decreases, and the sidecar does not declare that this was corrected."""

    code = WarningCode.RECOVERY_UNCORRECTED
    relative_decrease: float
    is_declared_uncorrected: bool  # if so, petfit corrects it

    def describe(self) -> str:
        """Return the decrease, and whether the parent fraction is corrected for it."""
        finding = f"The HPLC recovery falls by {self.relative_decrease:.0%}"
        if self.is_declared_uncorrected:
            return (
                f"{finding}, and its sidecar says that this was not corrected. The parent fraction "
                "is lowered to match, which takes the lost activity as metabolites."
            )
        return (
            f"{finding}, and is not used. State MetaboliteRecoveryCorrectionApplied in its sidecar."
        )


def apply_recovery_correction(
    parent_fraction: Array,
    recovery: Array,
    time: Array,
    sidecar: Sidecar,
    file_name: str,
    log: ProcessingLog,
) -> Array:
    """Convert `parent_fraction` from a fraction of the recovered activity to one of all plasma.

    The arrays have shape (row_count,), with NaN where nothing was measured. The fraction is
    returned unchanged unless the sidecar's MetaboliteRecoveryCorrectionApplied is false.

    Raises:
        InputError: The recovery varies implausibly.
    """
    is_already_corrected = parse_boolean_field(sidecar, "MetaboliteRecoveryCorrectionApplied")
    if is_already_corrected:
        log.add_step("The parent fraction is corrected for recovery already.", file_name)
        return parent_fraction
    row_indices = np.flatnonzero((recovery > 0) & np.isfinite(recovery) & np.isfinite(time))
    if not row_indices.size:
        return parent_fraction
    row_indices = row_indices[np.argsort(time[row_indices])]
    relative_recovery = _compute_relative_recovery(recovery[row_indices])
    diagnostic = UncorrectedRecovery(
        relative_decrease=1 - float(relative_recovery.min()),
        is_declared_uncorrected=is_already_corrected is False,
    )
    if diagnostic.relative_decrease > _NEGLIGIBLE_RECOVERY_DECREASE:
        log.add_diagnostics(diagnostic.add_source(file_name))
    else:
        log.add_step(diagnostic.describe(), file_name)
    if is_already_corrected is None:
        return parent_fraction
    factor = np.minimum(np.interp(time, time[row_indices], relative_recovery), 1)
    return np.where(parent_fraction > 0, parent_fraction * factor, parent_fraction)


def _compute_relative_recovery(recovery: Array) -> Array:
    """Divide the chronological `recovery` by its first value, and validate the range."""
    with np.errstate(over="ignore"):
        relative = recovery / recovery[0]
    if not _MIN_RELATIVE_RECOVERY < relative.min() <= relative.max() < _MAX_RELATIVE_RECOVERY:
        raise InputError(
            f"its HPLC recovery runs from {recovery.min():g} to {recovery.max():g}, which no "
            "extraction does. Correct the column."
        )
    return relative
