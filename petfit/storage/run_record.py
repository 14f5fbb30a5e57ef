"""The schema of run.json, which records the inputs, settings and findings of one fit."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

from msgspec import Struct, field

from petfit.config.input_options import InputOptions
from petfit.config.request import InputFiles
from petfit.config.settings import Settings
from petfit.diagnostics import Diagnostic, StoredDiagnostic, WarningCode
from petfit.errors import InputError, Interface
from petfit.inference.result import ScanSummary
from petfit.qc.strict import select_blocking_warnings
from petfit.storage.layout import RECORD_FILE, REGIONS_FILE, RESULTS_FILE
from petfit.storage.manifest import Manifest, has_maps, read_manifest


class HashedFile(Struct, frozen=True):
    """An input file, with the hash of the content that was read."""

    path: str
    sha256: str


class Units(Struct, frozen=True):
    """The declared activity units, and the factor that converted the blood's to the tissue's."""

    tissue: str | None
    blood: str | None
    blood_multiplied_by: float


@dataclass(frozen=True, kw_only=True)
class RunFiles(InputFiles):
    """The absolute path of each of a fit's files, by role, so that they can be read again."""

    tissue: Path  # the scan or table
    output: Path | None  # the output directory, or None if the results were not saved

    def relocate_path(self, path: Path | str, output_directory: Path) -> Path:
        """Return where the input `path` is if it was moved together with the results.

        `output_directory` is the directory that holds the results now.
        """
        relative_path = os.path.relpath(path, self.output)
        return Path(os.path.normpath(output_directory.absolute() / relative_path))


def transform_paths(files: InputFiles, transform: Callable[[Path], Path]) -> InputFiles:
    """Return the `InputFiles` fields of `files`, with `transform` applied to every path."""
    values = {role.name: getattr(files, role.name) for role in fields(InputFiles)}
    for role, value in values.items():
        if isinstance(value, Path):
            values[role] = transform(value)
        elif value is not None:
            values[role] = tuple(map(transform, value))
    return InputFiles(**values)


class ScanRecord(Manifest, kw_only=True):
    """What is known about a scan and its inputs before any voxel is fitted."""

    inputs: list[HashedFile]
    input_options: InputOptions = field(name="stated")
    units: Units
    isotope: str | None
    processing_steps: list[str] = field(name="applied")
    tac_count: int = field(name="curves")
    estimates: ScanSummary = field(name="learned")
    warnings: list[str]
    warning_codes: list[WarningCode]  # one for each warning

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The warnings, each with its code."""
        return list(map(StoredDiagnostic, self.warning_codes, self.warnings, strict=True))

    @property
    def blocking_warnings(self) -> list[Diagnostic]:
        """The warnings that make the results unreliable, and so fail --strict."""
        return select_blocking_warnings(self.diagnostics)

    def add_diagnostic(
        self, diagnostic: Diagnostic, interface: Interface = Interface.DEFAULT
    ) -> None:
        """Append the message and the code of `diagnostic`, worded for `interface`."""
        self.warnings.append(diagnostic.format_message(interface))
        self.warning_codes.append(diagnostic.code)

    def select_warnings_except(self, *excluded_codes: WarningCode) -> list[str]:
        """Return the messages of the warnings whose code is not one of `excluded_codes`."""
        warnings = zip(self.warning_codes, self.warnings, strict=True)
        return [message for code, message in warnings if code not in excluded_codes]


class RunRecord(ScanRecord, kw_only=True):
    """The record of a finished fit: the content of run.json."""

    versions: dict[str, str]
    finished: str  # in ISO 8601
    files: RunFiles
    preset: str | None = None  # the preset or the settings file, as the user named it
    settings: Settings
    medians: dict[str, float | None]  # by map name; None if no TAC could be fitted
    flagged_count: int = field(name="flagged")
    flag_counts: dict[str, int]
    seconds: dict[str, float]  # by stage

    @property
    def has_maps(self) -> bool:
        """Whether the results were saved as maps, and not as one table."""
        return has_maps(self.outputs)

    @property
    def blocking_warnings(self) -> list[Diagnostic]:
        """The warnings that fail --strict. Flags count only if enough of the TACs have them."""
        return select_blocking_warnings(
            self.diagnostics, self.flagged_count, self.tac_count, self.has_maps
        )

    @property
    def regional_table_name(self) -> str | None:
        """The name of the output that has a row for each region or curve, if there is one."""
        endings = (RESULTS_FILE, REGIONS_FILE, "_kinpar.tsv")
        return next((name for name in self.outputs if name.endswith(endings)), None)


def find_run_record(results: Path) -> tuple[Path, RunRecord]:
    """Return the path and the content of a finished run's record.

    `results` is the record's file, or a directory that holds exactly one.

    Raises:
        InputError: There is no finished run, or there are several.
    """
    paths = sorted(results.glob(f"*{RECORD_FILE}")) if results.is_dir() else [results]
    if len(paths) > 1:
        names = ", ".join(path.name for path in paths)
        raise InputError(f"{results}: holds several runs. Give one of these files: {names}.")
    record = read_manifest(paths[0], RunRecord) if paths else None
    if record is None or not record.complete:
        raise InputError(
            f"{results}: holds no finished run. Give a directory with a {RECORD_FILE}."
        )
    return paths[0], record
