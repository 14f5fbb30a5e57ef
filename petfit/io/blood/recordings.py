"""Read blood tables and their sidecars, and check that they suit the scan."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from petfit.config.input_options import MAX_DISPERSION_SECONDS, InputOptions
from petfit.data.acquisition import Acquisition, ScanIdentity
from petfit.data.frames import Frames
from petfit.data.recording import ACTIVITY_QUANTITIES, MAX_BLOOD_SAMPLES, BloodQuantity, Recording
from petfit.data.units import resolve_activity_unit, validate_suv_units
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.errors import InputError, prefix_errors
from petfit.io.bids.fields import (
    Sidecar,
    parse_boolean_field,
    parse_number_field,
    parse_unit_field,
)
from petfit.io.bids.names import read_sidecar
from petfit.io.blood.blood_columns import (
    BLOOD_TO_PLASMA_RATIO_KEYS,
    TIMING_KEYS,
    TOTAL_PLASMA_KEYS,
    BloodColumn,
    identify_blood_columns,
    is_blood_header,
    may_describe_metabolites,
    validate_sampling_site,
)
from petfit.io.blood.recovery import RECOVERY_KEYS, apply_recovery_correction
from petfit.io.blood.site import is_venous
from petfit.io.blood.time_unit import parse_sample_times
from petfit.io.files import InputFileRegistry, prefix_read_errors
from petfit.io.identity import check_blood_identity, parse_identity
from petfit.io.tables import Column, Table, parse_table
from petfit.io.tissue.timing import get_pmod_unit
from petfit.numerics.arrays import Array

# Either of these quantities accounts for metabolites.
_METABOLITE_CORRECTIONS = {BloodQuantity.INPUT, BloodQuantity.PARENT_FRACTION}
# A ratio closer to zero than this has no reciprocal, and counts as missing.
_MIN_INVERTIBLE_RATIO = 1e-9


class UnusedBloodColumns(Diagnostic, frozen=True):
    """A blood table has columns that are not recognised."""

    code = WarningCode.COLUMNS_UNUSED
    headers: tuple[str, ...]

    def describe(self) -> str:
        """Return the headers of the unused columns."""
        return f"These columns are not used: {', '.join(map(repr, self.headers))}."


@dataclass(frozen=True)
class _BloodFile:
    """A file's recording, with the facts that can be validated only once all files are read."""

    recording: Recording
    identity: ScanIdentity
    possible_metabolite_columns: list[Column]  # unused, though they may describe metabolites
    has_total_plasma: bool  # its plasma is known to include metabolites
    empty_quantities: list[BloodQuantity]  # these have a column, but no non-zero value


def read_recordings(
    paths: list[Path],
    acquisition: Acquisition,
    options: InputOptions,
    file_registry: InputFileRegistry,
    log: ProcessingLog,
) -> list[Recording]:
    """Read one recording from each distinct blood table in `paths`.

    Times are converted to seconds. Activities keep their declared unit and decay correction, which
    `convert_recordings` then matches to the scan's.

    Raises:
        InputError: A table is invalid or of another scan, or a needed metabolite correction is
            missing.
    """
    files = [
        _read_blood_file(path, acquisition.frames, options, file_registry, log)
        for path in dict.fromkeys(paths)
    ]
    identities = [file.identity for file in files]
    log.add_diagnostics(*check_blood_identity(acquisition.identity, identities))
    quantities = {quantity for file in files for quantity in file.recording.columns}
    lacks_correction = acquisition.has_metabolites and not quantities & _METABOLITE_CORRECTIONS
    for file in files:
        if lacks_correction:
            with prefix_errors(file.recording.name):
                _validate_uncorrected_file(file)
        if units := set(file.recording.units.values()):
            with prefix_errors(f"{acquisition.identity.source} with {file.recording.name}"):
                validate_suv_units(units | {acquisition.unit})
    return [file.recording for file in files]


def _validate_uncorrected_file(file: _BloodFile) -> None:
    """Raise InputError if `file` shows that the metabolite correction is missing by mistake."""
    if file.possible_metabolite_columns:
        raise InputError(
            f"the column {file.possible_metabolite_columns[0].header!r} may describe metabolites. "
            "Name it parent_fraction or AIF if that is what it holds, or remove it."
        )
    if file.has_total_plasma:
        raise InputError(
            "its plasma includes metabolites, and there is no parent fraction. Add a "
            "parent_fraction column, or give --no-metabolites if the tracer needs none."
        )
    for quantity in file.empty_quantities:
        if quantity in _METABOLITE_CORRECTIONS:
            raise InputError(f"{quantity} has no values. Fill the column in, or remove it.")


def _read_blood_file(
    path: Path,
    frames: Frames,
    options: InputOptions,
    file_registry: InputFileRegistry,
    log: ProcessingLog,
) -> _BloodFile:
    """Read one blood table and its sidecar."""
    sidecar = read_sidecar(path, file_registry)
    with prefix_read_errors(path):
        table = _read_blood_table(path, file_registry, options.scan_name)
        blood_columns = identify_blood_columns(table, path.stem)
        values = _parse_measured_values(table, blood_columns, sidecar)
        time = parse_sample_times(
            path, table, values, sidecar, frames, options.blood_time_unit, log
        )
        has_parent_fraction = BloodQuantity.PARENT_FRACTION in values
        recovery_column = table.find_column(RECOVERY_KEYS) if has_parent_fraction else None
        if recovery_column and BloodQuantity.INPUT not in values:
            values[BloodQuantity.PARENT_FRACTION] = apply_recovery_correction(
                parent_fraction=values[BloodQuantity.PARENT_FRACTION],
                recovery=table.parse_numbers(recovery_column),
                time=time,
                sidecar=sidecar,
                file_name=str(path),
                log=log,
            )
        units = {
            quantity: _resolve_unit(table, blood_columns[quantity].column, sidecar, options)
            for quantity in ACTIVITY_QUANTITIES
            if quantity in values
        }
        recording = Recording(
            name=str(path),
            time=time,
            columns=values,
            line_numbers=np.array(table.line_numbers),
            units=units,
            is_decay_corrected=parse_boolean_field(sidecar, "DecayCorrected"),
            dispersion_seconds=_parse_uncorrected_dispersion(sidecar, options),
        )
        used_columns = [recovery_column, *(column for _, column in blood_columns.values())]
        unused_columns = [
            column
            for column in table.columns
            if column not in used_columns and column.key not in TIMING_KEYS
        ]
        _log_column_usage(recording, unused_columns, log)
        validate_sampling_site(unused_columns)
        identity = parse_identity(path, table.labels)
    return _BloodFile(
        recording=recording,
        identity=identity,
        possible_metabolite_columns=[
            column for column in unused_columns if may_describe_metabolites(table, column, sidecar)
        ],
        has_total_plasma=_has_total_plasma(blood_columns),
        empty_quantities=[quantity for quantity in blood_columns if quantity not in values],
    )


def _read_blood_table(path: Path, file_registry: InputFileRegistry, scan_name: str | None) -> Table:
    """Parse the blood table at `path`. Raise InputError if its name marks it as venous.

    `scan_name` selects one scan's rows from a table that holds several.
    """
    if is_venous(path.name):
        raise InputError("is named as venous blood, which cannot stand for arterial blood.")
    return parse_table(
        file_registry.read_table_text(path),
        is_header=is_blood_header,
        header_description="time and plasma, AIF, whole_blood or parent_fraction",
        max_row_count=MAX_BLOOD_SAMPLES,
        scan_name=scan_name,
    )


def _parse_measured_values(
    table: Table, blood_columns: dict[BloodQuantity, BloodColumn], sidecar: Sidecar
) -> dict[BloodQuantity, Array]:
    """Return the values of each quantity that has any non-zero ones, in `BloodQuantity` order."""
    measured_values = {}
    for quantity in BloodQuantity:
        if quantity in blood_columns:
            values = _parse_column_values(table, blood_columns[quantity])
            if np.nan_to_num(values).any():
                measured_values[quantity] = values
    if not measured_values:
        raise InputError("is never above zero. Check that its columns hold activity.")
    for quantity in measured_values:
        description = sidecar.get(blood_columns[quantity].column.name.lower())
        if is_venous(str(description)):
            raise InputError(
                "is described as venous in its sidecar, and cannot stand for arterial blood."
            )
    return measured_values


def _parse_column_values(table: Table, blood_column: BloodColumn) -> Array:
    """Return the column's values, inverting a blood-to-plasma ratio."""
    values = table.parse_numbers(blood_column.column)
    if blood_column.key in BLOOD_TO_PLASMA_RATIO_KEYS:
        return 1 / np.where(np.abs(values) > _MIN_INVERTIBLE_RATIO, values, np.nan)
    return values


def _resolve_unit(
    table: Table, column: Column, sidecar: Sidecar, options: InputOptions
) -> str | None:
    """Return the activity unit of `column`, on which all that declare one must agree."""
    return resolve_activity_unit(
        {
            f"the header {column.header!r}": column.unit,
            "the header of the ends": get_pmod_unit(table),
            "its sidecar": parse_unit_field(sidecar.get(column.name.lower())),
            "--blood-unit": options.blood_unit,
        }
    )


def _parse_uncorrected_dispersion(sidecar: Sidecar, options: InputOptions) -> float:
    """Return the sidecar's dispersion time constant in seconds.

    It is 0 if the data are corrected already, or if --dispersion overrides the sidecar.
    """
    if parse_boolean_field(sidecar, "DispersionCorrected"):
        if options.dispersion:
            raise InputError("is corrected for dispersion already. Leave out --dispersion.")
        return 0.0
    if options.dispersion:
        return 0.0
    seconds = parse_number_field(sidecar, "DispersionConstant") or 0.0
    if not 0 <= seconds <= MAX_DISPERSION_SECONDS:
        raise InputError(
            f"DispersionConstant is {sidecar['dispersionconstant']!r} in its sidecar. Give seconds "
            f"from 0 to {MAX_DISPERSION_SECONDS}, there or with --dispersion."
        )
    return seconds


def _has_total_plasma(blood_columns: dict[BloodQuantity, BloodColumn]) -> bool:
    """Return whether the columns' names show that the plasma includes metabolites."""
    if BloodQuantity.PLASMA_TO_BLOOD_RATIO in blood_columns:
        return True
    plasma = blood_columns.get(BloodQuantity.PLASMA)
    return plasma is not None and plasma.key in TOTAL_PLASMA_KEYS


def _log_column_usage(
    recording: Recording, unused_columns: list[Column], log: ProcessingLog
) -> None:
    """Log the quantities that were read, and the columns that were not.

    Unused columns are a warning only if the file has no metabolite correction, which one may be.
    """
    if unused_columns:
        diagnostic = UnusedBloodColumns(headers=tuple(column.header for column in unused_columns))
        if recording.columns.keys() & _METABOLITE_CORRECTIONS:
            log.add_step(diagnostic.describe(), recording.name)
        else:
            log.add_diagnostics(diagnostic.add_source(recording.name))
    log.add_step(f"The table gives {', '.join(recording.columns)}.", recording.name)
