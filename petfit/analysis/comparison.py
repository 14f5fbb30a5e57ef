"""Compare the saved results of several scans, as an occupancy or as test and retest."""

from dataclasses import dataclass
from typing import override

import numpy as np

from petfit.analysis.occupancy import (
    MIN_UNEVEN_SPREAD,
    LassenFit,
    OccupancyFit,
    fit_lassen_plot,
    fit_occupancy,
)
from petfit.analysis.regional_results import RegionalResults, align_regions
from petfit.analysis.retest import compute_retest_statistics
from petfit.config.effects import Affects, select_settings
from petfit.diagnostics import Diagnostic, WarningCode
from petfit.errors import InputError
from petfit.models.kinetics.reference import BINDING
from petfit.numerics.arrays import Array
from petfit.storage.tables import Row, make_curve_rows, make_rows

_MIN_REGION_COUNT = 3  # for an occupancy from V_D, since two regions always lie on a line
_MAX_LISTED_FLAGGED_REGIONS = 5
# Above this probability of an uneven occupancy, a warning lists the regions that deviate most.
_MAX_UNEVEN_PROBABILITY = 0.9
_OUTLIER_THRESHOLD_SDS = 2.0
_MAX_LISTED_OUTLIERS = 3
# An occupancy whose interval reaches below this may be 0.
_MIN_DETECTABLE_OCCUPANCY = 0.02
# With fewer pairs, an estimated ICC of 0.8 is compatible with any value from 0 to 1.
_MIN_PAIR_COUNT = 5


@dataclass(frozen=True)
class Comparison:
    """The table and the warnings of a comparison, and the results that it was computed from."""

    scans: list[RegionalResults]  # consecutive pairs, restricted to the regions that were used
    rows: list[Row]
    diagnostics: list[Diagnostic]
    occupancy: OccupancyFit | None = None  # None for a test-retest comparison

    def stack_pairs(self) -> Array:
        """Return the outcome in the first and second scans, shape (2, pair_count, region_count)."""
        return _stack_pairs([scan.estimate.value for scan in self.scans])

    @property
    def sds(self) -> Array:
        """The total SD of each value of `stack_pairs`, with the same shape."""
        return _stack_pairs([scan.estimate.sd for scan in self.scans])


class FlaggedRegionsExcluded(Diagnostic, frozen=True):
    """Some regions were left out of an occupancy, because either scan flags them."""

    code = WarningCode.FLAGGED
    region_names: tuple[str, ...]

    @override
    def describe(self) -> str:
        examples = list(self.region_names[:_MAX_LISTED_FLAGGED_REGIONS])
        return f"{len(self.region_names)} flagged region(s) are left out, such as {examples}."


class UnevenOccupancy(Diagnostic, frozen=True):
    """The regions deviate too much from the line of a single occupancy."""

    code = WarningCode.OCCUPANCY_UNEVEN
    outlier_names: tuple[str, ...]  # the largest deviation first

    @override
    def describe(self) -> str:
        return (
            "One occupancy does not fit all the regions: they deviate from its line by "
            f"{MIN_UNEVEN_SPREAD:.0%} or more. The worst: "
            f"{', '.join(map(repr, self.outlier_names))}. The result is their average. --regions "
            "chooses some of them."
        )


class NoOccupancy(Diagnostic, frozen=True):
    """The blocked scan is not credibly lower than the baseline."""

    code = WarningCode.NO_OCCUPANCY

    @override
    def describe(self) -> str:
        return (
            "The second scan is not credibly lower than the first. Check that the baseline was "
            "given first."
        )


class TooFewPairs(Diagnostic, frozen=True):
    """There are too few participants for precise test-retest statistics."""

    code = WarningCode.FEW_PAIRS
    pair_count: int

    @override
    def describe(self) -> str:
        return f"There are only {self.pair_count} pair(s), so these statistics are rough."


class SettingsDiffer(Diagnostic, frozen=True):
    """The scans were fitted with different values of settings that affect regional results."""

    code = WarningCode.FITTED_UNALIKE
    keys: tuple[str, ...]

    @override
    def describe(self) -> str:
        return (
            f"The scans were fitted with different {', '.join(self.keys)}. That alone can change "
            "their results."
        )


def compare_occupancy(
    baseline: RegionalResults, blocked: RegionalResults, requested_regions: tuple[str, ...] = ()
) -> Comparison:
    """Estimate the occupancy and V_ND from one participant's baseline and blocked scans.

    It uses the unflagged regions among `requested_regions`, or among all if that is empty. The
    table has one row.

    Raises:
        InputError: The scans are not comparable V_D or BP_ND results, or too few regions remain.
    """
    scans = align_regions([baseline, blocked], requested_regions)
    is_binding = baseline.outcome == BINDING
    if not (is_binding or baseline.record.settings.outputs_vd):
        raise InputError(
            f"{baseline.directory}: has {baseline.outcome.symbol}, and an occupancy needs V_D "
            "or BP_ND."
        )
    _validate_distinct(scans)
    valid_names = _find_valid_regions(scans, min_count=1 if is_binding else _MIN_REGION_COUNT)
    flagged_names = tuple(name for name in scans[0].region_names if name not in valid_names)
    scans = [scan.select_regions(valid_names) for scan in scans]

    baseline, blocked = scans
    fit = fit_occupancy(baseline.estimate, blocked.estimate, is_binding)
    lassen_fit = fit_lassen_plot(baseline.estimate.value, blocked.estimate.value, is_binding)
    diagnostics: list[Diagnostic] = [FlaggedRegionsExcluded(flagged_names)] if flagged_names else []
    diagnostics += _check_occupancy(fit, baseline, blocked)
    diagnostics += _check_scans(scans)
    row = _make_occupancy_row(fit, lassen_fit, len(valid_names))
    return Comparison(scans=scans, rows=[row], diagnostics=diagnostics, occupancy=fit)


def _find_valid_regions(scans: list[RegionalResults], min_count: int) -> list[str]:
    """Return the names of the regions that neither scan flags, or raise if there are too few.

    A flagged value is a bound or a poor fit, and would bias the slope.
    """
    baseline, blocked = scans
    valid_mask = baseline.valid_mask & blocked.valid_mask
    if valid_mask.sum() < min_count:
        raise InputError(
            f"an occupancy needs {min_count} region(s) without a flag in either scan, but only "
            f"{valid_mask.sum()} of {len(valid_mask)} are so. Correct the problems that the two "
            "reports name, or add regions."
        )
    return [baseline.region_names[index] for index in np.flatnonzero(valid_mask)]


def _make_occupancy_row(fit: OccupancyFit, lassen_fit: LassenFit, region_count: int) -> Row:
    """Return the occupancy table's row: the joint fit with its intervals, and the Lassen fit."""
    values: dict[str, float] = {}
    for name, quantiles in {"occupancy": fit.occupancy, "vnd": fit.vnd}.items():
        values[name], values[f"{name}_lower"], values[f"{name}_upper"] = quantiles
    values |= {
        "regions": region_count,
        "uneven_probability": fit.uneven_probability,
        "lassen_occupancy": lassen_fit.occupancy,
        "lassen_vnd": lassen_fit.vnd,
    }
    (row,) = make_rows({name: np.array([value]) for name, value in values.items()})
    return row


def _check_occupancy(
    fit: OccupancyFit, baseline: RegionalResults, blocked: RegionalResults
) -> list[Diagnostic]:
    """Check that the occupancy is above 0, and that it is the same in all the regions."""
    diagnostics: list[Diagnostic] = []
    has_increased = np.median(blocked.estimate.value - baseline.estimate.value) > 0
    is_uneven = fit.uneven_probability > _MAX_UNEVEN_PROBABILITY
    if is_uneven and len(baseline.region_names) >= _MIN_REGION_COUNT and not has_increased:
        deviations = np.abs(fit.residuals)
        outlier_count = np.sum(deviations > _OUTLIER_THRESHOLD_SDS)
        indices = np.argsort(-deviations)[: np.clip(outlier_count, 1, _MAX_LISTED_OUTLIERS)]
        diagnostics.append(UnevenOccupancy(tuple(baseline.region_names[i] for i in indices)))
    _, lower_occupancy, _ = fit.occupancy
    if lower_occupancy < _MIN_DETECTABLE_OCCUPANCY or has_increased:
        diagnostics.append(NoOccupancy())
    return diagnostics


def compare_retest(
    scans: list[RegionalResults], requested_regions: tuple[str, ...] = ()
) -> Comparison:
    """Compute test-retest statistics, with a table row for each region.

    Args:
        scans: Each participant's first scan, followed by their second.
        requested_regions: The regions to compare, or empty for all of them.

    Raises:
        InputError: The scans cannot be compared, or one is given twice.
    """
    scans = align_regions(scans, requested_regions)
    _validate_distinct(scans)
    first, second = _stack_pairs([scan.estimate.value for scan in scans])
    sds = _stack_pairs([scan.estimate.sd for scan in scans])
    flags = _stack_pairs([scan.flags for scan in scans])
    columns = compute_retest_statistics(first, second, np.mean(sds**2, axis=0))
    columns["flagged_pairs"] = np.any(flags > 0, axis=0).sum(axis=0)
    diagnostics = _check_scans(scans)
    if len(first) < _MIN_PAIR_COUNT:
        diagnostics.append(TooFewPairs(len(first)))
    return Comparison(scans, make_curve_rows(scans[0].region_names, columns), diagnostics)


def _stack_pairs(values_by_scan: list[Array]) -> Array:
    """Stack the values of consecutive pairs of scans into shape (2, pair_count, region_count)."""
    pair_count = len(values_by_scan) // 2
    return np.array(values_by_scan).reshape(pair_count, 2, -1).swapaxes(0, 1)


def _validate_distinct(scans: list[RegionalResults]) -> None:
    """Raise InputError if two of `scans` were read from the same run record."""
    record_paths = set()
    for scan in scans:
        if scan.record_path.resolve() in record_paths:
            raise InputError(f"{scan.directory}: is given twice. Give each scan once.")
        record_paths.add(scan.record_path.resolve())


def _check_scans(scans: list[RegionalResults]) -> list[Diagnostic]:
    """Return each scan's blocking warnings, and a warning if their settings differ."""
    diagnostics = [
        warning.add_source(scan.directory)
        for scan in scans
        for warning in scan.record.blocking_warnings
    ]
    first, *others = (
        select_settings(Affects.REGIONAL_RESULTS, scan.record.settings, scan.record.input_options)
        for scan in scans
    )
    differing_keys = {key for other in others for key in first if other[key] != first[key]}
    if differing_keys:
        diagnostics.append(SettingsDiffer(tuple(sorted(differing_keys))))
    return diagnostics
