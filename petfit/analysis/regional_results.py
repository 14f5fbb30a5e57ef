"""Read the regional results that a run saved, and align those of several runs for comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from petfit.data.estimate import Estimate
from petfit.errors import InputError, prefix_errors
from petfit.inference.derived_outcomes import INTERVAL_Z
from petfit.inference.map_specs import MapSpec, list_map_specs
from petfit.input_models.selection import select_input_model
from petfit.models.kinetics.base import Quantity
from petfit.models.kinetics.reference import BINDING
from petfit.numerics.arrays import Array
from petfit.preprocessing.atlas import resolve_region_names
from petfit.qc.flags import Flag
from petfit.storage.run_record import RunRecord, find_run_record
from petfit.storage.tables import Row, read_rows

# The reference region's own BP_ND and its SD are 0, apart from Monte Carlo errors below these.
_MAX_REFERENCE_BINDING = 0.02
_MAX_REFERENCE_SD = 0.002
_MAX_LISTED_REGIONS = 5  # in an error message


@dataclass(frozen=True)
class RegionalResults:
    """One scan's outcome in each region. Every array has shape (region_count,)."""

    record_path: Path
    table_path: Path
    record: RunRecord
    outcome: Quantity
    region_names: list[str]
    estimate: Estimate
    flags: Array

    @property
    def directory(self) -> Path:
        """The directory of the results, by which messages name the scan."""
        return self.record_path.parent

    @property
    def valid_mask(self) -> Array:
        """Whether each region has a value, and no flag except that for few effective samples."""
        serious_flags = self.flags & ~Flag.SAMPLER_SHORT.value
        return np.isfinite(self.estimate.value) & (serious_flags == 0)

    @property
    def reference_names(self) -> set[str]:
        """The regions that form the scan's reference, if they were given by name."""
        reference = self.record.estimates.reference
        return set(reference.regions) if reference else set()

    @property
    def reference_mask(self) -> Array:
        """Whether each region is the reference, whose BP_ND is 0 by definition."""
        is_zero = (np.abs(self.estimate.value) < _MAX_REFERENCE_BINDING) & (self.outcome == BINDING)
        is_exact = self.estimate.sd < _MAX_REFERENCE_SD
        return is_zero & (is_exact | np.isin(self.region_names, list(self.reference_names)))

    def select_regions(self, names: list[str]) -> RegionalResults:
        """Return the results of the regions `names`, in that order."""
        index_by_name = {name: index for index, name in enumerate(self.region_names)}
        indices = [index_by_name[name] for name in names]
        return replace(
            self,
            region_names=names,
            estimate=self.estimate.select(indices),
            flags=self.flags[indices],
        )


def read_regional_results(results: Path, binding: bool = False) -> RegionalResults:
    """Read each region's outcome, errors and flags from a finished run's table.

    Args:
        results: The run's directory, or its record.
        binding: Whether to read BP_ND instead of the main outcome, from a run that has both.

    Raises:
        InputError: The run has no such regional outcome, or its table was modified.
    """
    record_path, record = find_run_record(results)
    table_path = _find_table(record_path, record)
    outcome = BINDING if binding else record.settings.model.outcome
    specs = {spec.name: spec for spec in list_map_specs(record.settings)}
    if outcome.name not in specs:
        raise InputError(f"{results}: has no {outcome.symbol}. Fit it again with --reference.")
    rows = read_rows(table_path, record.format_version)
    name_column = next(iter(rows[0]))
    region_names = [str(row[name_column]) for row in rows]
    if len(set(region_names)) < len(region_names):
        raise InputError(f"{results}: two regions have one name. Rename or merge them.")
    return RegionalResults(
        record_path=record_path,
        table_path=table_path,
        record=record,
        outcome=outcome,
        region_names=region_names,
        estimate=_extract_estimate(rows, specs, outcome.name),
        flags=_extract_column(rows, specs, "flags").astype(int),
    )


def _find_table(record_path: Path, record: RunRecord) -> Path:
    """Return the path of the run's regional table. Raise InputError if it is absent or modified."""
    directory = record_path.parent
    if not (name := record.regional_table_name):
        raise InputError(f"{directory}: has maps but no regions. Fit it again with --labels.")
    if record.is_output_modified(record_path, name):
        raise InputError(
            f"{directory / name}: was edited or removed since the fit. Fit it again, with "
            "--overwrite."
        )
    return directory / name


def _extract_estimate(rows: list[Row], specs: dict[str, MapSpec], name: str) -> Estimate:
    """Return the outcome `name`, with errors that are scaled to the width of its 90% interval.

    A posterior's long tail can inflate its SD, so the saved SDs only give the ratio of the errors.
    """
    value, lower, upper, independent_sd, shared_sd = (
        _extract_column(rows, specs, name + suffix)
        for suffix in ("", "_lower", "_upper", "_own_sd", "_shared_sd")
    )
    total_sd = (upper - lower) / (2 * INTERVAL_Z)
    angle = np.arctan2(shared_sd, independent_sd)
    return Estimate(value, total_sd * np.cos(angle), total_sd * np.sin(angle))


def _extract_column(rows: list[Row], specs: dict[str, MapSpec], name: str) -> Array:
    """Return the column `name`, which may have its BIDS name, or zeros if the table lacks it."""
    column_name = specs[name].bids_name if name in specs and name not in rows[0] else name
    return np.array([row.get(column_name, 0) for row in rows], float)


def align_regions(
    scans: Sequence[RegionalResults], requested_regions: tuple[str, ...] = ()
) -> list[RegionalResults]:
    """Restrict `scans` to the same regions in the same order, leaving out any reference region.

    The regions are those that `requested_regions` name, or all of them if it is empty.

    Raises:
        InputError: The scans cannot be compared, or no region remains.
    """
    first, *others = scans
    names = first.region_names
    if requested_regions:
        with prefix_errors(first.directory):
            indices = resolve_region_names(requested_regions, dict(enumerate(names)))
        names = [names[index] for index in indices]
    for other in others:
        with prefix_errors(f"{first.directory} and {other.directory} cannot be compared"):
            _validate_comparable(first, other, set(names), is_subset=bool(requested_regions))
    reference_names = {
        name for scan in scans for name in compress(scan.region_names, scan.reference_mask)
    }
    target_names = [name for name in names if name not in reference_names]
    if not target_names:
        raise InputError("the only region is the reference itself. Name one that binds the tracer.")
    return [scan.select_regions(target_names) for scan in scans]


def _validate_comparable(
    first: RegionalResults, other: RegionalResults, names: set[str], is_subset: bool
) -> None:
    """Raise unless both scans measure the same quantity in the regions `names` of `first`.

    `other` may have additional regions only if `is_subset`.
    """
    if first.outcome != other.outcome:
        raise InputError(
            f"one has {first.outcome.symbol} ({first.outcome.unit}) and the other "
            f"{other.outcome.symbol} ({other.outcome.unit}). Fit both with the same model and kind "
            "of input."
        )
    other_names = set(other.region_names)
    if unmatched_names := sorted(names - other_names if is_subset else names ^ other_names):
        raise InputError(
            f"only one has the regions {unmatched_names[:_MAX_LISTED_REGIONS]}. Use one atlas, or "
            "name those to compare with --regions."
        )
    if len({select_input_model(scan.record.settings) for scan in (first, other)}) > 1:
        raise InputError(
            "one has BP_ND from blood and the other from a reference alone. Fit both alike."
        )
    references = [sorted(scan.reference_names) for scan in (first, other)]
    if first.outcome == BINDING and all(references) and references[0] != references[1]:
        raise InputError(
            f"one has the reference {references[0]} and the other {references[1]}. Use one."
        )
    if (first.record.format_version == 1) != (other.record.format_version == 1):
        raise InputError(
            "petfit 0.1.0 made one of them, with another model. Fit it again, with --overwrite."
        )
