"""Warnings as coded records, and the log of what was done to the inputs.

A check returns `Diagnostic` records, whose fields hold what it measured. They become text only
where they leave the program: in `run.json`, on standard error, in a report and in `FitResult`.
"""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple, Self, override

from msgspec import Struct, structs

from petfit.errors import Interface, Remedy, append_remedy


class WarningCode(enum.StrEnum):
    """The kind of a warning. The values are public and stable, whereas messages may change."""

    UNIT_ASSUMED = "unit_assumed"
    COLUMNS_UNUSED = "columns_unused"
    DECAY_CORRECTED_AGAIN = "decay_corrected_again"
    DECAY_CONTRADICTED = "decay_contradicted"
    FILES_DISAGREE = "files_disagree"
    RECOVERY_UNCORRECTED = "recovery_uncorrected"
    SIDES_UNKNOWN = "sides_unknown"
    MASK_MADE = "mask_made"
    BLOOD_TIME_TYPO = "blood_time_typo"
    BLOOD_SAMPLE_ODD = "blood_sample_odd"
    BLOOD_GAP = "blood_gap"
    BLOOD_FILES_DIFFER = "blood_files_differ"
    RAW_BLOOD_USED = "raw_blood_used"
    MERGED_BLOOD_DECAY = "merged_blood_decay"
    BLOOD_EXTRAPOLATED = "blood_extrapolated"
    FRACTION_EXTRAPOLATED = "fraction_extrapolated"
    NO_WHOLE_BLOOD = "no_whole_blood"
    ARRIVAL_UNSEEN = "arrival_unseen"
    HIGH_BLOOD_VOLUME = "high_blood_volume"
    FRAME_DAMAGED = "frame_damaged"
    SCAN_JUMPS = "scan_jumps"
    HEAD_MOVED = "head_moved"
    INPUT_MISREAD = "input_misread"
    REFERENCE_DOUBTFUL = "reference_doubtful"
    POOL_SMALL = "pool_small"
    POOL_UNSCALED = "pool_unscaled"
    DECAY_DOUBTFUL = "decay_doubtful"
    PLASMA_ASSUMED = "plasma_assumed"
    COUPLING_FAILS = "coupling_fails"
    POOR_MEAN_FIT = "poor_mean_fit"
    UNSUITED_MODEL = "unsuited_model"
    SHORT_SCAN = "short_scan"
    SLOW_WASHOUT = "slow_washout"
    OCCUPANCY_UNEVEN = "occupancy_uneven"
    NO_OCCUPANCY = "no_occupancy"
    FITTED_UNALIKE = "fitted_unalike"
    FEW_PAIRS = "few_pairs"
    FLAGGED = "flagged"
    REPORT_FAILED = "report_failed"
    UNCODED = "uncoded"


class Diagnostic(Struct, frozen=True, kw_only=True):
    """A finding that may make results wrong.

    Each subclass sets `code`, declares the measured values as fields, and implements `describe`.
    """

    sources: tuple[str, ...] = ()  # the scan, file or region that it concerns, outermost first

    @property
    def code(self) -> WarningCode:
        """The public code under which it is reported."""
        raise NotImplementedError

    @property
    def remedy(self) -> Remedy | None:
        """Advice that depends on the interface. Any other advice is part of `describe`."""
        return None

    def describe(self) -> str:
        """Return the finding as whole sentences, made from the fields."""
        raise NotImplementedError

    def add_source(self, source: object) -> Self:
        """Return a copy whose message starts with "`source`: "."""
        return structs.replace(self, sources=(str(source), *self.sources))

    def format_message(self, interface: Interface = Interface.DEFAULT) -> str:
        """Return the text for users: the sources, the finding and the remedy for `interface`."""
        return ": ".join((*self.sources, append_remedy(self.describe(), self.remedy, interface)))


class StoredDiagnostic(Diagnostic, frozen=True):
    """A warning that was read from a saved record, which holds only its code and its text."""

    stored_code: WarningCode
    text: str

    @property
    @override
    def code(self) -> WarningCode:
        return self.stored_code

    @override
    def describe(self) -> str:
        return self.text


class ProcessingStep(NamedTuple):
    """A conversion or correction that was applied to the inputs.

    The file names are kept apart from the description, so that a cache key can ignore them.
    """

    description: str
    file_names: tuple[str, ...] = ()

    def format_message(self) -> str:
        """Return the description, prefixed with the names of the files that it concerns."""
        if not self.file_names:
            return self.description
        return f"{', '.join(self.file_names)}: {self.description}"


@dataclass
class ProcessingLog:
    """An append-only record of the steps applied to one job's inputs, and of their warnings."""

    steps: list[ProcessingStep] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def add_step(self, description: str, *file_names: object) -> None:
        """Record a step that was applied to these files. `description` must not name them."""
        self.steps.append(ProcessingStep(description, tuple(map(str, file_names))))

    def add_diagnostics(self, *diagnostics: Diagnostic) -> None:
        """Record warnings, in the order in which they are to be reported."""
        self.diagnostics.extend(diagnostics)
