"""Quality control of a study's saved results: each by itself, and against its peers.

Peers are the results of one cohort, kind, model and set of regions. A result with a QC issue is
still summarised and compared, but the group level lists it for review.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, override

import numpy as np

from petfit.bids.derivative import make_source_settings
from petfit.bids.source import is_raw_blood_file
from petfit.config.effects import Affects, exclude_settings
from petfit.diagnostics import Diagnostic, WarningCode
from petfit.io.bids.names import parse_entities
from petfit.models.priors.learned import LearnedPrior
from petfit.storage.cache_key import SoftwareChange, find_software_changes
from petfit.storage.manifest import format_json
from petfit.storage.run_record import RunRecord
from petfit.storage.software import get_software_versions

# In robust SDs from the peers' median. It is high because the spread of a few scans is imprecise.
_OUTLIER_THRESHOLD_SDS = 4.0
_MIN_PEER_COUNT = 5  # for the test of outliers
_SD_PER_MAD = 1.48  # for a normal distribution


class _Statistic(NamedTuple):
    """A number from each result, in which outliers are sought."""

    name: str
    extract: Callable[[RunRecord], float | None]
    # A floor on the SD, so that a harmless difference is no outlier among scans that agree closely.
    min_sd: float


_STATISTICS = (
    _Statistic("median K1", lambda record: np.log(record.medians.get("k1") or np.nan), 0.15),
    _Statistic("median R1", lambda record: np.log(record.medians.get("r1") or np.nan), 0.08),
    _Statistic("median vB", lambda record: record.medians.get("vb"), 0.015),
    _Statistic("delay", lambda record: record.estimates.delay, 5.0),
    _Statistic(
        "residual of the mean curve",
        lambda record: record.estimates.mean_tac.relative_residual_norm,
        0.008,
    ),
)
# The aspects of processing that should be equal in all the peers, and how to extract each.
_PROCESSING_ASPECTS: dict[str, Callable[[RunRecord], object]] = {
    "options": lambda record: exclude_settings(
        Affects.SCAN_SPECIFIC, record.settings, record.input_options
    ),
    "blood (raw or processed)": lambda record: any(map(is_raw_blood_file, record.files.blood)),
    "space or preprocessing": lambda record: [
        parse_entities(record.files.tissue).get(key) for key in ("space", "desc")
    ],
}


class StudyIssue(Diagnostic, frozen=True):
    """A quality-control issue of one of a study's results. Such issues have no public code."""

    code = WarningCode.UNCODED


class FittedByEarlierModel(StudyIssue, frozen=True):
    """The result is from a release that saved no cache key, and whose model was different."""

    petfit_version: str

    @override
    def describe(self) -> str:
        return (
            f"An earlier petfit ({self.petfit_version}) made it, and the current version would "
            "give other numbers. Fit it again, with --overwrite."
        )


class SoftwareChanged(StudyIssue, frozen=True):
    """petfit's code or a library has changed since the fit."""

    changes: tuple[SoftwareChange, ...]

    @override
    def describe(self) -> str:
        causes = "; ".join(change.describe() for change in self.changes)
        return (
            f"It was fitted with other software: {causes}. A new fit could give other numbers. "
            "Fit it again, with --overwrite."
        )


class FittedUnderOtherPrior(StudyIssue, frozen=True):
    """The result's prior is not the one that the study now has."""

    @override
    def describe(self) -> str:
        return "It was not fitted under the study's present prior. Fit it again, with --overwrite."


class AbsentFromPrior(StudyIssue, frozen=True):
    """The study's prior was learned from a minority of the peers, which excludes this scan."""

    contributor_count: int
    peer_count: int

    @override
    def describe(self) -> str:
        return (
            f"The study's prior is from {self.contributor_count} of {self.peer_count} scans, and "
            "not this one. Run prepare --overwrite, and fit again."
        )


class ProcessingDiffers(StudyIssue, frozen=True):
    """The scan was processed differently from most of its peers."""

    aspect: str  # a key of `_PROCESSING_ASPECTS`

    @override
    def describe(self) -> str:
        return f"It differs from the others in its {self.aspect}."


class OutlyingStatistic(StudyIssue, frozen=True):
    """One of the result's statistics is an outlier among its peers'."""

    statistic_name: str
    is_above_median: bool

    @override
    def describe(self) -> str:
        direction = "above" if self.is_above_median else "below"
        return f"Its {self.statistic_name} is far {direction} the others'."


def check_result(
    record: RunRecord, is_table: bool, study_prior: LearnedPrior | None
) -> list[Diagnostic]:
    """Return one result's blocking warnings, and issues for other software or another prior.

    `is_table` says whether a table was fitted. `study_prior` is None if the study has none.
    """
    issues = [*record.blocking_warnings]
    if record.cache_key is None:
        issues.append(FittedByEarlierModel(record.versions["petfit"]))
    elif changes := find_software_changes(record.cache_key, get_software_versions()):
        issues.append(SoftwareChanged(tuple(changes)))
    if study_prior:
        expected_prior = make_source_settings(record.settings, is_table, study_prior).saved_prior
        if record.settings.saved_prior != expected_prior:
            issues.append(FittedUnderOtherPrior())
    return issues


def check_prior_coverage(
    scan_name: str, peer_names: list[str], contributor_names: list[str]
) -> list[Diagnostic]:
    """Return an issue if neither this scan nor half of `peer_names` contributed to the prior.

    `peer_names` includes `scan_name`. `contributor_names` are the scans from which the study's
    prior was learned.
    """
    contributor_count = sum(name in contributor_names for name in peer_names)
    if scan_name in contributor_names or 2 * contributor_count >= len(peer_names):
        return []
    return [AbsentFromPrior(contributor_count, len(peer_names))]


def check_peer_group(records: list[RunRecord]) -> list[list[Diagnostic]]:
    """Return, for each of `records`, the ways in which it differs from the others.

    It may have been processed differently from the majority, or have a statistic that is an outlier
    by the median absolute deviation.
    """
    issues_by_record: list[list[Diagnostic]] = [[] for _ in records]
    for index, issue in (*_find_processing_differences(records), *_find_outliers(records)):
        issues_by_record[index].append(issue)
    return issues_by_record


def _find_processing_differences(records: list[RunRecord]) -> Iterator[tuple[int, Diagnostic]]:
    """Yield the index of each record that lacks an aspect's most common value, with its issue."""
    for aspect, extract in _PROCESSING_ASPECTS.items():
        values = [format_json(extract(record)) for record in records]
        ((most_common_value, _),) = Counter(values).most_common(1)
        for index, value in enumerate(values):
            if value != most_common_value:
                yield index, ProcessingDiffers(aspect)


def _find_outliers(records: list[RunRecord]) -> Iterator[tuple[int, Diagnostic]]:
    """Yield the index of each record that is an outlier in a statistic, with its issue."""
    if len(records) < _MIN_PEER_COUNT:
        return
    for statistic in _STATISTICS:
        values = np.array([statistic.extract(record) for record in records], float)
        if not np.isfinite(values).all():
            continue
        deviations = values - np.median(values)
        robust_sd = max(_SD_PER_MAD * float(np.median(np.abs(deviations))), statistic.min_sd)
        is_outlier = np.abs(deviations) > _OUTLIER_THRESHOLD_SDS * robust_sd
        for index in np.flatnonzero(is_outlier).tolist():
            yield index, OutlyingStatistic(statistic.name, bool(deviations[index] > 0))
