"""Read the reference tissue and the blood pool that a request names."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from petfit.config.input_options import InputOptions
from petfit.config.request import InputFiles, Request
from petfit.data.acquisition import Acquisition
from petfit.data.frames import FRAME_TOLERANCE_SECONDS, Frames
from petfit.data.region_tac import RegionTac
from petfit.data.units import get_activity_factor
from petfit.diagnostics import ProcessingLog
from petfit.errors import InputError, prefix_errors
from petfit.input_models.selection import select_input_model
from petfit.io.files import InputFileRegistry
from petfit.io.identity import check_blood_identity, check_volume_identity
from petfit.io.tissue import images
from petfit.io.tissue.curves import read_tac_table
from petfit.io.tissue.formats import is_image_file
from petfit.numerics.arrays import Array
from petfit.preprocessing.atlas import Atlas, resolve_region_names
from petfit.preprocessing.decay import compute_tissue_decay_factors
from petfit.preprocessing.input_regions import RegionExtractor

# In a reference file with several TACs, the one to use has one of these names.
_REFERENCE_COLUMN_NAMES = ("reference", "ref")


class TableReference(NamedTuple):
    """A table's reference tissue, if it has one, and the indices of the TACs to fit."""

    reference: RegionTac | None
    fitted_rows: list[int]


@dataclass(frozen=True)
class InputRegionReader:
    """Reads the input regions that `request` names, for the scan that `acquisition` describes."""

    acquisition: Acquisition
    request: Request
    file_registry: InputFileRegistry
    log: ProcessingLog

    def read_blood_pool(self, scan: images.Image, extractor: RegionExtractor) -> RegionTac | None:
        """Return the mean TAC of `scan` within the request's input mask, or None if it has none."""
        path = self.request.files.input_mask
        if path is None:
            return None
        mask_values = self._read_mask_values(path, "input mask", scan)
        threshold = self.request.options.mask_threshold
        name = f"the input mask {path.name}"
        return extractor.extract_blood_pool(name, mask_values, threshold, self.log)

    def read_image_reference(
        self, scan: images.Image, extractor: RegionExtractor, atlas: Atlas | None
    ) -> RegionTac | None:
        """Return an image's reference TAC, from a mask, a table or `atlas`; None if it has none."""
        path = self.request.files.reference
        options = self.request.options
        reference = None
        if path and is_image_file(path):
            mask_values = self._read_mask_values(path, "reference mask", scan)
            name = f"the reference mask {path.name}"
            reference = extractor.extract_masked_region(name, mask_values, options.mask_threshold)
        elif path:
            reference = self._read_reference_file(path)
        if options.reference_regions:
            with prefix_errors(self.request.files.labels):
                reference = extractor.extract_labelled_reference(options.reference_regions, atlas)
        return reference

    def read_table_reference(self, names: list[str], tacs: Array) -> TableReference:
        """Return a table's reference TAC, from another file or from its own columns.

        `tacs` has one row for each of `names`. A column that is the model's input is not fitted
        against itself.
        """
        files = self.request.files
        queries = self.request.options.reference_regions
        fitted_rows = list(range(len(names)))
        if files.input_mask or (files.reference and is_image_file(files.reference)):
            raise InputError(
                "is a table, so a mask cannot be used with it. Name one of its columns."
            )
        if files.reference:
            return TableReference(self._read_reference_file(files.reference), fitted_rows)
        if not queries:
            return TableReference(None, fitted_rows)

        reference_rows = resolve_region_names(queries, dict(enumerate(names)))
        if len(reference_rows) > 1:
            self.log.add_step("The reference is the unweighted mean of its columns.")
        elif not select_input_model(self.request.settings, files).fits_reference_column:
            fitted_rows.remove(reference_rows[0])
        if not fitted_rows:
            raise InputError("has no curve but the reference. Add the curves to be fitted.")
        region_names = tuple(names[row] for row in reference_rows)
        reference = RegionTac(
            name=f"the reference {', '.join(map(repr, region_names))}",
            values=tacs[reference_rows].mean(axis=0, dtype=float),
            region_names=region_names,
        )
        return TableReference(reference, fitted_rows)

    def _read_mask_values(self, path: Path, role: str, scan: images.Image) -> Array:
        """Read the mask at `path` onto the grid of `scan`. `role` names it in messages."""
        self.log.add_diagnostics(*check_volume_identity(self.acquisition.identity, path, role))
        values, _ = images.read_resampled_labels(path, role, scan, self.file_registry, self.log)
        return values

    def _read_reference_file(self, path: Path) -> RegionTac:
        """Read a reference TAC from a table with the scan's frames, in the scan's unit."""
        scan = self.acquisition
        # The other options describe the scan, and not this file.
        options = InputOptions(
            frame_time_unit=self.request.options.frame_time_unit,
            scan_name=self.request.options.scan_name,
        )
        request = replace(self.request, options=options, files=InputFiles())
        acquisition, names, tacs = read_tac_table(path, request, self.file_registry, self.log)
        self.log.add_diagnostics(*check_blood_identity(scan.identity, [acquisition.identity]))

        declares_decay_correction = acquisition.is_decay_corrected is not None
        with prefix_errors(path):
            row = _find_reference_row(names)
            _validate_same_frames(acquisition.frames, scan.frames)
            factor: float | Array = get_activity_factor(acquisition.unit, scan.unit)
            if declares_decay_correction:
                acquisition = replace(acquisition, isotope=acquisition.isotope or scan.isotope)
                factor = factor * compute_tissue_decay_factors(acquisition, options, self.log)
        if not declares_decay_correction:
            self.log.add_step(
                "The reference is taken to be corrected for decay as the scan is.", path.name
            )
        return RegionTac(
            name=f"the reference {names[row]!r}",
            values=factor * tacs[row].astype(float),
            is_decay_corrected=declares_decay_correction,
        )


def _find_reference_row(names: list[str]) -> int:
    """Return the index of a reference file's only TAC, or else of the one named "reference".

    It raises InputError if there are several TACs and not exactly one has such a name.
    """
    if len(names) == 1:
        return 0
    rows = [row for row, name in enumerate(names) if name.casefold() in _REFERENCE_COLUMN_NAMES]
    if len(rows) != 1:
        raise InputError(f"has {len(names)} curves. Keep one, or name one of them reference.")
    return rows[0]


def _validate_same_frames(frames: Frames, scan_frames: Frames) -> None:
    """Raise InputError unless a reference's `frames` equal the scan's, apart from rounding."""
    if len(frames) == len(scan_frames):
        differences = [frames.start - scan_frames.start, frames.end - scan_frames.end]
        if np.abs(differences).max() <= FRAME_TOLERANCE_SECONDS:
            return
    raise InputError(
        f"has {len(frames)} frames to {frames.end[-1]:g} s, which are not the scan's "
        f"{len(scan_frames)} to {scan_frames.end[-1]:g} s. Give the reference in the same frames."
    )
