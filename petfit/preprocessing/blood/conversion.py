"""Convert blood recordings to the tissue's activity unit and decay reference."""

from dataclasses import replace
from typing import Literal, override

import numpy as np

from petfit.config.input_options import InputOptions
from petfit.data.acquisition import Acquisition
from petfit.data.recording import ACTIVITY_QUANTITIES, BloodQuantity, Recording
from petfit.data.units import get_activity_factor
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError, prefix_errors
from petfit.preprocessing.blood.outliers import remove_missing_value_codes
from petfit.preprocessing.decay import get_decay_constant, log_decay_correction

# Keeps the decay factor of a mistyped time finite, until `clean_recording` reports that time.
_MAX_DECAY_EXPONENT = 100


class ColumnUnitAssumed(Diagnostic, frozen=True):
    """A blood column declares no unit, and is assumed to have that of the others."""

    code = WarningCode.UNIT_ASSUMED
    quantity: BloodQuantity
    unit: str

    @override
    def describe(self) -> str:
        return f"{self.quantity.capitalize()} states no unit and is taken as {self.unit}."


class SharedUnitAssumed(Diagnostic, frozen=True):
    """Only one of tissue and blood declares a unit, which is assumed for both."""

    code = WarningCode.UNIT_ASSUMED
    undeclared: Literal["tissue", "blood"]

    @override
    def describe(self) -> str:
        return f"The {self.undeclared} states no unit, so tissue and blood are taken to share one."


def get_recordings_unit(recordings: list[Recording]) -> str | None:
    """Return the first activity unit that `recordings` declare, or None if they declare none.

    This is the unit assumed for any column that does not declare one.

    Raises:
        InputError: A column declares no unit, and the others declare different ones.
    """
    declared_units = [
        unit
        for quantity in ACTIVITY_QUANTITIES
        for recording in recordings
        if (unit := recording.units.get(quantity))
    ]
    for recording in recordings:
        if None in recording.units.values() and len(set(declared_units)) > 1:
            raise InputError(
                f"{recording.name}: a column states no unit, and the others differ. State the unit "
                "of each column."
            )
    return next(iter(declared_units), None)


def convert_recordings(
    recordings: list[Recording], acquisition: Acquisition, options: InputOptions, log: ProcessingLog
) -> list[Recording]:
    """Return `recordings` in the tissue's unit, decay-corrected, and with NaN for missing values.

    If either the tissue or the blood declares no unit, the two are assumed to have the same one.
    """
    blood_unit = get_recordings_unit(recordings)
    target_unit = acquisition.unit or blood_unit
    converted = []
    for recording in recordings:
        recording = remove_missing_value_codes(recording, log)
        if options.needs_decay_correction("blood", recording.is_decay_corrected):
            with prefix_errors(recording.name):
                recording = _correct_decay(recording, acquisition.isotope, log)
        converted.append(_convert_units(recording, blood_unit, target_unit, log))
    _log_undeclared_units(acquisition.unit, blood_unit, log)
    return converted


def _correct_decay(recording: Recording, isotope: str | None, log: ProcessingLog) -> Recording:
    """Correct the activity columns of `recording` for decay to its time 0."""
    factors = np.exp(np.minimum(get_decay_constant(isotope) * recording.time, _MAX_DECAY_EXPONENT))
    log_decay_correction(recording.name, isotope, recording.is_decay_corrected, log)
    with np.errstate(over="ignore", invalid="ignore"):
        return recording.scale_activities(factors)


def _convert_units(
    recording: Recording, default_unit: str | None, target_unit: str | None, log: ProcessingLog
) -> Recording:
    """Convert each activity column to `target_unit`, from its own unit or else `default_unit`."""
    columns = dict(recording.columns)
    for quantity, declared_unit in recording.units.items():
        if default_unit and not declared_unit:
            diagnostic = ColumnUnitAssumed(quantity, default_unit)
            log.add_diagnostics(diagnostic.add_source(recording.name))
        source_unit = declared_unit or default_unit
        factor = get_activity_factor(source_unit, target_unit)
        if factor != 1:
            columns[quantity] = columns[quantity] * factor
            log.add_step(
                f"{quantity.capitalize()} is converted from {source_unit} to {target_unit}.",
                recording.name,
            )
    return replace(recording, columns=columns)


def _log_undeclared_units(
    tissue_unit: str | None, blood_unit: str | None, log: ProcessingLog
) -> None:
    """Log the assumption of a common unit: a warning if only one of the two declares a unit."""
    if not tissue_unit and not blood_unit:
        log.add_step("Neither side states a unit, so tissue and blood are taken to share one.")
    elif not tissue_unit or not blood_unit:
        log.add_diagnostics(SharedUnitAssumed("blood" if tissue_unit else "tissue"))
