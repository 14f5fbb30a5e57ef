"""Read the plasma free fraction, the part of the tracer not bound to proteins, from sidecars."""

import math
from pathlib import Path

from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.io.bids.fields import parse_number_field
from petfit.io.bids.names import read_sidecar
from petfit.io.files import InputFileRegistry

_FREE_FRACTION_FIELD = "PlasmaFreeFraction"
# The largest value over the smallest. Two sidecars may round one value differently.
_MAX_ROUNDING_RATIO = 1.02


class AmbiguousFreeFraction(Diagnostic, frozen=True):
    """The sidecars' free fractions are not one unambiguous percentage."""

    code = WarningCode.FILES_DISAGREE
    values: tuple[float, ...]

    def describe(self) -> str:
        """Return the declared values, and the option that replaces them."""
        values = " and ".join(f"{value:g}" for value in self.values)
        return (
            f"{_FREE_FRACTION_FIELD} is {values}, which is not one unambiguous percentage, so "
            "vd_fp is not mapped. --free-fraction states it."
        )


def read_free_fraction(
    paths: list[Path], file_registry: InputFileRegistry, log: ProcessingLog
) -> float | None:
    """Return the free fraction, from 0 to 1, in the sidecars of the blood tables at `paths`.

    The result is None if none declares it, if they disagree, or if the value is ambiguous: BIDS
    specifies a percentage, but a value of 1 or less could also be a fraction.
    """
    values = (
        parse_number_field(read_sidecar(path, file_registry), _FREE_FRACTION_FIELD)
        for path in paths
    )
    percentages = [value for value in values if value and not math.isnan(value)]
    if not percentages:
        return None
    min_percentage = min(percentages)
    if min_percentage > 1 and max(percentages) <= min(100, _MAX_ROUNDING_RATIO * min_percentage):
        log.add_step(f"The free fraction is {percentages[0]:g}%, by {_FREE_FRACTION_FIELD}.")
        return percentages[0] / 100
    diagnostic = AmbiguousFreeFraction(values=tuple(percentages))
    # Only a disagreement between files is a warning.
    if len(set(percentages)) > 1:
        log.add_diagnostics(diagnostic)
    else:
        log.add_step(diagnostic.describe())
    return None
