"""One prior, with its slowest rate, for all the scans of a cohort, so that groups can be compared.

The first job that needs it learns it from the whole data set, whichever participants that job is to
fit. Concurrent jobs wait for it and later ones read it, so adding a scan changes no earlier result.
"""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
from msgspec import Struct

from petfit.bids.derivative import Derivative
from petfit.bids.scan_runner import ScanRunner
from petfit.bids.source import ScanSource
from petfit.config.effects import Affects, select_settings
from petfit.config.settings import Settings
from petfit.diagnostics import Diagnostic, WarningCode
from petfit.errors import InputError
from petfit.estimation.empirical_bayes.gaussian_mixture import merge_priors
from petfit.estimation.empirical_bayes.learning import select_prior
from petfit.estimation.scan_parameters import ScanParameters
from petfit.execution.locks import wait_for_lock
from petfit.inference.scan_analysis import analyse_dataset
from petfit.io.priors import PRIOR_FILE, format_prior, read_prior
from petfit.models.priors.learned import LearnedPrior
from petfit.models.priors.rate_bounds import average_rate_bounds
from petfit.numerics.arrays import limit_blas_threads
from petfit.storage.cache_key import CacheKey, encode_settings
from petfit.storage.directory import OutputDirectory
from petfit.storage.files import hash_file
from petfit.storage.manifest import Manifest
from petfit.storage.software import get_software_versions

# The quantile of the scans' slowest rates that the study uses. It is low enough for a study's
# slowest group, yet is not set by one outlier among many scans.
_SLOWEST_RATE_QUANTILE = 0.25
_WAITING_MESSAGE = "Waiting for another job to learn the study's prior."

logger = logging.getLogger(__name__)


class StudyInput(Struct, frozen=True):
    """A file that a study's prior was learned from."""

    path: str  # relative to the data set's root
    sha256: str
    # The file's ctime. Any change updates it, so a job need not hash the whole study.
    changed_ns: int

    @classmethod
    def from_path(cls, path: Path, sha256: str, bids_root: Path) -> StudyInput:
        """Record the file at `path`, whose content had the hash `sha256` when it was read."""
        return cls(os.path.relpath(path, bids_root), sha256, path.stat().st_ctime_ns)

    def has_changed(self, bids_root: Path) -> bool:
        """Return whether the file is now missing from the data set, or has other content."""
        path = Path(os.path.normpath(bids_root.absolute() / self.path))
        if not path.is_file():
            return True
        return path.stat().st_ctime_ns != self.changed_ns and hash_file(path) != self.sha256


class StudyRecord(Manifest, kw_only=True):
    """The record of a study's prior: the names of the scans, and the files, that it is from."""

    scans: list[str]
    inputs: list[StudyInput]


class SavedStudyPrior(NamedTuple):
    """A study's prior as it was saved, with its record."""

    record: StudyRecord
    prior: LearnedPrior


class CohortPrior(NamedTuple):
    """The prior to fit a cohort under, and the scans that this job analysed to learn it."""

    prior: LearnedPrior | None  # None if the settings fix the prior, or if no scan can be used
    analysed_sources: frozenset[ScanSource] = frozenset()  # only those without an input error


class _ScanEvidence(NamedTuple):
    """What one scan contributes to the study's prior, small enough to send between processes."""

    parameters: ScanParameters  # with a sample of the TACs, but no array over all of them
    is_model_suitable: bool
    input_hashes: dict[str, str]  # by path


class StaleStudyPrior(Diagnostic, frozen=True):
    """Files that the study's prior was learned from have changed since."""

    code = WarningCode.UNCODED
    cohort: str
    changed_paths: tuple[str, ...]

    @override
    def describe(self) -> str:
        return (
            f"The study's prior for {self.cohort} is stale: it was learned before "
            f"{', '.join(self.changed_paths)} changed. Run prepare --overwrite, and then "
            "participant --overwrite."
        )


def read_study_prior(derivative: Derivative, cohort: str) -> SavedStudyPrior | None:
    """Return the prior that was last saved for `cohort`, whatever settings it was learned with.

    It returns None if there is none, or if its file was modified, which is logged.
    """
    directory = _make_output_directory(derivative, cohort)
    record = directory.read_record()
    if record is None:
        return None
    prior_path = _get_prior_path(directory)
    if not record.is_intact(directory.path):
        logger.warning(
            "%s is missing or was edited. prepare --overwrite learns it again.", prior_path
        )
        return None
    _warn_if_stale(derivative, cohort, record)
    return SavedStudyPrior(record, read_prior(prior_path))


def load_or_learn_study_prior(
    derivative: Derivative, cohort: str, runner: ScanRunner, relearn: bool
) -> CohortPrior:
    """Return the saved prior of `cohort`, first learning and saving it if there is none.

    Args:
        derivative: The study.
        cohort: The name of the scans that share the prior.
        runner: Analyses the scans. With its `overwrite` option, a prior from other settings or
            software is replaced.
        relearn: Whether to replace even a prior that is up to date.
    """
    if not _needs_learning(derivative.request.settings):
        return CohortPrior(None)
    directory = _make_output_directory(derivative, cohort)
    directory.path.mkdir(exist_ok=True)
    with wait_for_lock(directory.path / f".trc-{cohort}.lease", _WAITING_MESSAGE):
        previous_record = directory.read_record()
        # Every job of an array may be given --overwrite, and only the first must act on it.
        has_conflicts = bool(previous_record and directory.find_conflicts(previous_record))
        overwrite = relearn or (runner.execution_options.overwrite and has_conflicts)
        if record := directory.find_up_to_date_record(overwrite):
            _warn_if_stale(derivative, cohort, record)
            return CohortPrior(read_prior(_get_prior_path(directory)))
        evidence_by_source = _analyse_cohort(derivative, cohort, runner)
        if not evidence_by_source:
            return CohortPrior(None)
        prior = _learn_prior(evidence_by_source, derivative.request.settings, runner)
        _save_prior(directory, prior, evidence_by_source, derivative.bids_root)
        # It is read back, so that this job uses exactly what later jobs will.
        return CohortPrior(read_prior(_get_prior_path(directory)), frozenset(evidence_by_source))


def _needs_learning(settings: Settings) -> bool:
    """Return whether the settings leave the prior or its slowest rate to be learned from data."""
    is_adaptive = settings.prior == "learned" or settings.slowest_rate == "auto"
    return is_adaptive and not (settings.custom_prior or settings.saved_prior)


def _make_output_directory(derivative: Derivative, cohort: str) -> OutputDirectory[StudyRecord]:
    """Return the OutputDirectory for the prior of `cohort`, in priors/. No file is created."""
    request = derivative.request
    settings = select_settings(Affects.STUDY_PRIOR, request.settings, request.options)
    prefix = f"trc-{cohort}_model-{request.settings.model.bids_label}"
    return OutputDirectory(
        path=derivative.path / "priors",
        record_name=f"{prefix}_study.json",
        record_type=StudyRecord,
        output_names=[f"{prefix}_{PRIOR_FILE}"],
        cache_key=CacheKey(get_software_versions("bids/study_prior.py"), encode_settings(settings)),
    )


def _get_prior_path(directory: OutputDirectory[StudyRecord]) -> Path:
    (name,) = directory.output_names
    return directory.path / name


def _warn_if_stale(derivative: Derivative, cohort: str, record: StudyRecord) -> None:
    """Log a warning if the prior's inputs have changed.

    The prior is still used, since learning it again would make every result of the cohort stale.
    """
    changed_paths = [file.path for file in record.inputs if file.has_changed(derivative.bids_root)]
    if changed_paths:
        logger.warning("%s", StaleStudyPrior(cohort, tuple(changed_paths)).format_message())


def _analyse_cohort(
    derivative: Derivative, cohort: str, runner: ScanRunner
) -> dict[ScanSource, _ScanEvidence]:
    """Analyse every scan of `cohort` in the data set, and return those without an input error."""
    sources = [source for source in derivative.find_fittable_sources() if source.cohort == cohort]
    logger.info("Learning the prior for %s on %d file(s).", cohort, len(sources))
    results = runner.map(partial(_analyse_source, derivative), sources)
    return {source: evidence for source, evidence in zip(sources, results, strict=True) if evidence}


def _analyse_source(derivative: Derivative, source: ScanSource) -> _ScanEvidence | None:
    """Read and analyse one scan, or return None if its inputs are invalid."""
    try:
        dataset = derivative.make_job(source, None).dataset
        analysis = analyse_dataset(dataset)
    except InputError:
        logger.info("%s cannot be used, and plays no part in the prior.", source.name)
        return None
    parameters = analysis.parameters
    return _ScanEvidence(
        parameters=replace(parameters.remove_row_arrays(), sample_tacs=parameters.sample_tacs),
        is_model_suitable=analysis.qc_report.is_model_suitable,
        input_hashes=dataset.file_registry.hashes,
    )


def _learn_prior(
    evidence_by_source: dict[ScanSource, _ScanEvidence], settings: Settings, runner: ScanRunner
) -> LearnedPrior:
    """Learn each scan's prior under the study's slowest rate, and merge them with equal weights.

    Scans that do not suit the model are left out. If none does, all of them set the slowest rate.
    """
    suitable_scans = {
        source: evidence.parameters
        for source, evidence in evidence_by_source.items()
        if evidence.is_model_suitable
    }
    all_scans = [evidence.parameters for evidence in evidence_by_source.values()]
    rate_scans = list(suitable_scans.values()) or all_scans
    slowest_rates = [parameters.slowest_rate for parameters in rate_scans]
    slowest_rate = float(np.quantile(slowest_rates, _SLOWEST_RATE_QUANTILE, method="lower"))
    rate_bounds = average_rate_bounds([parameters.rate_bounds for parameters in rate_scans])
    scan_priors = runner.map(
        select_prior,
        [
            replace(parameters, slowest_rate=slowest_rate, rate_bounds=rate_bounds)
            for parameters in suitable_scans.values()
        ],
        [settings] * len(suitable_scans),
        [source.is_table for source in suitable_scans],
    )
    mixture_priors = [prior for prior in scan_priors if prior and prior.mixture_components]
    with limit_blas_threads():
        return merge_priors(
            mixture_priors or [settings.model.make_learned_prior(slowest_rate, rate_bounds)]
        )


def _save_prior(
    directory: OutputDirectory[StudyRecord],
    prior: LearnedPrior,
    evidence_by_source: dict[ScanSource, _ScanEvidence],
    bids_root: Path,
) -> None:
    """Write `prior` to `directory` under its lock, with a record of its scans and input hashes."""
    input_hashes: dict[str, str] = {}
    for evidence in evidence_by_source.values():
        input_hashes |= evidence.input_hashes
    record = StudyRecord(
        scans=sorted({source.name for source in evidence_by_source}),
        inputs=[
            StudyInput.from_path(Path(path), sha256, bids_root)
            for path, sha256 in input_hashes.items()
        ],
    )
    with directory.lock() as lease, directory.publish(record, lease) as get_staging_path:
        get_staging_path(_get_prior_path(directory).name).write_text(format_prior(prior))
