"""The BIDS derivative that holds a study's results, and the fit job of each of its scans."""

import json
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import override

from msgspec import Struct, field, structs

from petfit import __version__
from petfit.bids.discovery import DiscoveryOptions, find_sources
from petfit.bids.source import ScanSource
from petfit.config.request import InputFiles, Request
from petfit.config.settings import Settings
from petfit.diagnostics import Diagnostic, WarningCode
from petfit.errors import InputError, OutputDirectoryError
from petfit.io.bids.names import DATASET_DESCRIPTION, parse_entities
from petfit.io.dataset import read_dataset
from petfit.io.files import InputFileRegistry, parse_json, prefix_read_errors
from petfit.models.priors.learned import LearnedPrior
from petfit.storage.files import write_atomically
from petfit.storage.layout import BidsLayout, Sidecar
from petfit.workflows.fit import FitJob

_ERROR_FILE = "error.txt"
# An unrelated program has the same name, so the description is what identifies this one.
_GENERATOR = {"Name": "petfit", "Description": "Bayesian model averaging for dynamic PET"}
_BIDSIGNORE_PATTERNS = (
    # Names that only the draft extension has.
    "*_mimap.nii.gz",
    "*_mimap.json",
    "*_kinpar.tsv",
    "*_kinpar.json",
    # Names that only petfit has.
    "*_mimap-*",
    "*_kinpar-*",
    "/priors",
    "/comparisons",
    "occupancy.tsv",
    "retest.tsv",
    "group.tsv",
    "index.html",
)

logger = logging.getLogger(__name__)


class ScanOutcome(Struct, frozen=True):
    """What `petfit bids` did with one scan or comparison: an item of its --json output."""

    name: str
    kind: str  # "maps", "regions" or "comparison"
    status: str
    messages: list[str]
    exit_code: int = 0
    warning_codes: list[WarningCode] = []
    blocking_messages: list[str] = field(default=[], name="doubts")  # those that fail --strict


class RawBloodUsed(Diagnostic, frozen=True):
    """A scan uses its raw blood, although other scans of the study have processed blood."""

    code = WarningCode.RAW_BLOOD_USED

    @override
    def describe(self) -> str:
        return (
            "The study's processed blood has no file for this scan, so its raw blood is used. "
            "Process it too, or give --raw-blood to treat all scans alike."
        )


@dataclass(frozen=True)
class Derivative:
    """The directory `path` of a study's results, with the data set and options that fill it."""

    bids_root: Path
    path: Path
    request: Request  # without files, which differ between scans
    discovery_options: DiscoveryOptions

    def find_fittable_sources(self, participants: set[str] | None = None) -> list[ScanSource]:
        """Return the result of `find_all_sources`, without the reconstructions that are skipped."""
        return [source for source in self.find_all_sources(participants) if not source.skip_reason]

    def find_all_sources(self, participants: set[str] | None = None) -> list[ScanSource]:
        """Return the images and tables of the participants with these labels, or of all of them.

        Raises:
            InputError: The data set has nothing to fit, or lacks one of `participants`.
        """
        sources = find_sources(self.bids_root, self.path, self.discovery_options)
        if not sources:
            raise InputError(
                f"{self.bids_root}: has no sub-*/[ses-*/]pet/*_pet.nii[.gz] or *_tacs.tsv files, "
                "in it or in its derivatives. Give the data set's top directory."
            )
        if all(source.skip_reason for source in sources):
            raise InputError(
                f"{self.bids_root}: has only reconstructions that are static or not corrected for "
                "attenuation. Add the dynamic, corrected ones."
            )
        if not participants:
            return sources
        if unknown_labels := participants - {source.participant for source in sources}:
            raise InputError(
                f"{self.bids_root}: has no scan of {', '.join(sorted(unknown_labels))}."
            )
        return [source for source in sources if source.participant in participants]

    def initialise_directory(self) -> None:
        """Create the directory with its dataset_description.json and .bidsignore, as needed.

        Raises:
            OutputDirectoryError: The directory holds another program's data set.
        """
        description_path = self.path / DATASET_DESCRIPTION
        if description_path.exists():
            if _is_generated_by_petfit(description_path):
                self._update_bidsignore()
                return
        elif not any(self.path.glob("sub-*")):
            self._create_directory()
            return
        raise OutputDirectoryError(
            f"{self.path}: holds a data set that this program did not make. Choose another "
            f"directory, such as {self.bids_root / 'derivatives' / 'petfit-bayes'}."
        )

    def get_scan_directory(self, source: ScanSource) -> Path:
        """Return the directory sub-*/[ses-*/]pet for the results of `source`."""
        entities = parse_entities(source.path)
        parts = [f"{key}-{entities[key]}" for key in ("sub", "ses") if key in entities]
        return self.path.joinpath(*parts, "pet")

    def make_layout(self, source: ScanSource, blood: tuple[Path, ...] = ()) -> BidsLayout:
        """Return the file names and sidecar fields for `source`, which cite its `blood` files."""
        model = self.request.settings.model
        input_paths = [*source.runs, *blood, source.mask, source.reference, source.labels]
        metadata: Sidecar = {
            "ModelName": model.bids_label,
            "ModelDescription": "Bayesian average over compartment models with "
            f"{model.input_description}",
            "SoftwareName": "petfit",
            "SoftwareVersion": __version__,
            "Sources": [
                f"bids:source:{_format_relative_path(path, self.bids_root)}"
                for path in input_paths
                if path
            ],
        }
        suffix = "kinpar" if source.is_table else "mimap"
        return BidsLayout(f"{source.name}_model-{model.bids_label}", suffix, metadata)

    def get_error_path(self, source: ScanSource) -> Path:
        """Return the path of the file in which a failed attempt at `source` leaves its error."""
        suffix = self.make_layout(source).suffix
        return self.get_scan_directory(source) / f"{source.name}_{suffix}-{_ERROR_FILE}"

    def find_error_files(self, source: ScanSource) -> list[Path]:
        """Return the error files of all attempts at `source`, in any space or grouping of runs."""
        suffix = self.make_layout(source).suffix
        paths = self.get_scan_directory(source).glob(f"sub-*_{suffix}-{_ERROR_FILE}")
        return sorted(filter(source.is_owner_of, paths))

    def make_job(self, source: ScanSource, prior: LearnedPrior | None) -> FitJob:
        """Read the inputs of `source`, and return the job that fits it under the study's `prior`.

        Raises:
            InputError: The source has an error, or its inputs are invalid.
        """
        if source.error_message:
            raise InputError(f"{source.path}: {source.error_message}")
        dataset = read_dataset(source.path, self._make_request(source, prior))
        if not (source.is_table or source.is_processed):
            dataset.log.add_step("The raw image is fitted, with no correction for motion.")
        if source.lacks_processed_blood:
            dataset.log.add_diagnostics(RawBloodUsed())
        layout = self.make_layout(source, dataset.request.files.blood)
        return FitJob(dataset, self.get_scan_directory(source), layout)

    def _make_request(self, source: ScanSource, prior: LearnedPrior | None) -> Request:
        """Return the study's request, with the files and the options that apply to `source`."""
        options = self.request.options
        if source.is_table:
            options = structs.replace(options, merge_sides=False)
        if source.reference:
            options = structs.replace(options, reference_regions=())
        files = InputFiles(
            blood=source.blood,
            mask=source.mask,
            labels=source.labels,
            later_runs=source.later_runs,
            reference=source.reference,
        )
        settings = make_source_settings(self.request.settings, source.is_table, prior)
        return replace(self.request, settings=settings, options=options, files=files)

    def _create_directory(self) -> None:
        """Create the output directory, and write its .bidsignore and dataset_description.json."""
        if self.path.resolve().parts[-2:] == ("derivatives", "petfit"):
            logger.warning("The unrelated PETFit writes to %s. petfit-bayes is safer.", self.path)
        description = {
            "Name": "petfit results",
            "BIDSVersion": "1.10.0",
            "DatasetType": "derivative",
            "GeneratedBy": [_GENERATOR | {"Version": __version__}],
            "DatasetLinks": {"source": _format_relative_path(self.bids_root, self.path)},
        }
        self.path.mkdir(parents=True, exist_ok=True)
        self._update_bidsignore()
        content = json.dumps(description, indent=2).encode()
        write_atomically(self.path / DATASET_DESCRIPTION, content)

    def _update_bidsignore(self) -> None:
        """Append the missing patterns to .bidsignore, keeping the lines that it already has."""
        path = self.path / ".bidsignore"
        lines = path.read_bytes().splitlines() if path.exists() else []
        patterns = [pattern.encode() for pattern in _BIDSIGNORE_PATTERNS]
        if missing_patterns := [pattern for pattern in patterns if pattern not in lines]:
            write_atomically(path, b"\n".join([*lines, *missing_patterns]) + b"\n")


def make_source_settings(
    settings: Settings, is_table: bool, prior: LearnedPrior | None
) -> Settings:
    """Return the study's `settings` adapted to one image or table, with `prior` as saved prior.

    The prior's mixture describes voxels, so a table takes only its slowest rates. A table also has
    no neighbours, so `spatial` is turned off.
    """
    prior = prior or settings.saved_prior
    if is_table and prior:
        prior = structs.replace(prior, mixture_components=())
    return structs.replace(settings, saved_prior=prior, spatial=settings.spatial and not is_table)


def _is_generated_by_petfit(description_path: Path) -> bool:
    """Return whether the first GeneratedBy entry of a dataset_description.json is petfit."""
    with prefix_read_errors(description_path):
        generators = parse_json(InputFileRegistry().read_text(description_path)).get("generatedby")
    return isinstance(generators, list) and _GENERATOR["Description"] in str(generators[:1])


def _format_relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to the directory `start`, with forward slashes."""
    return Path(os.path.relpath(path, start)).as_posix()
