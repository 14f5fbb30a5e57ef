"""Everything that a user asks of one fit, whichever interface they used."""

from dataclasses import dataclass, field
from pathlib import Path

from petfit.config.input_options import InputOptions
from petfit.config.settings import Settings
from petfit.errors import Interface


@dataclass(frozen=True)
class InputFiles:
    """The files of a fit by role, apart from the scan or table itself."""

    blood: tuple[Path, ...] = ()  # if empty, they are sought beside the scan
    frames: Path | None = None
    mask: Path | None = None  # if None, one is made from the scan
    labels: Path | None = None
    label_names: Path | None = None  # if None, they are sought beside the labels
    later_runs: tuple[Path, ...] = ()  # of the same injection, fitted with the first as one scan
    reference: Path | None = None  # a mask or a table
    input_mask: Path | None = None
    merge_table: Path | None = None


@dataclass(frozen=True)
class Request:
    """The settings, input options and files of one fit."""

    settings: Settings
    options: InputOptions = field(default_factory=InputOptions)
    files: InputFiles = field(default_factory=InputFiles)
    preset: str | None = None  # the preset or the settings file, as the user named it
    interface: Interface = Interface.DEFAULT  # decides which options its messages recommend
