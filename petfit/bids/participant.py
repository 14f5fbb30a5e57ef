"""The participant level: check every scan, then fit each one, continuing past any that fails."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from petfit.bids.derivative import Derivative, ScanOutcome
from petfit.bids.scan_runner import ScanRunner, open_scan_runner
from petfit.bids.source import ScanSource
from petfit.bids.study_prior import load_or_learn_study_prior, read_study_prior
from petfit.diagnostics import Diagnostic
from petfit.errors import DeviceError, InputError, Interface, OutputDirectoryError, format_error
from petfit.execution.options import ExecutionOptions
from petfit.inference.scan_analysis import analyse_dataset
from petfit.io.bids.names import parse_entities
from petfit.models.priors.learned import LearnedPrior
from petfit.qc.strict import select_blocking_warnings
from petfit.storage.files import write_atomically
from petfit.workflows.fit import run_job

logger = logging.getLogger(__name__)

_CHECKED_STATUS = "checked"
_INPUT_ERROR_EXIT_CODE = 2
_FAILURE_EXIT_CODE = 1


@dataclass(frozen=True)
class _ScanTask:
    """Everything that a worker needs to check or fit one scan."""

    derivative: Derivative
    source: ScanSource
    prior: LearnedPrior | None
    execution_options: ExecutionOptions


class _StepResult(NamedTuple):
    """The result of a check or a fit that succeeded."""

    status: str
    diagnostics: list[Diagnostic]
    blocking_warnings: list[Diagnostic]


type _Step = Callable[[_ScanTask], _StepResult]


def run_participant_level(
    derivative: Derivative, participants: set[str], execution_options: ExecutionOptions, fit: bool
) -> list[ScanOutcome]:
    """Learn the study's priors as needed, then check and fit the scans, and report on each.

    Args:
        derivative: The study.
        participants: The labels of the participants to process, or empty for all of them.
        execution_options: How to run the fits.
        fit: Whether to fit the scans. If not, they are only checked, as the level `prepare` does.
    """
    all_sources = derivative.find_all_sources(participants)
    derivative.initialise_directory()
    skipped_outcomes = []
    for source in all_sources:
        if reason := source.skip_reason:
            logger.info("%s: %s", source.name, reason)
            skipped_outcomes.append(ScanOutcome(source.name, source.kind, "skipped", [reason]))
    _log_differences_between_scans(derivative.find_fittable_sources())
    sources = [source for source in all_sources if not source.skip_reason]
    with open_scan_runner(sources, derivative.request.settings, execution_options) as runner:
        return _check_and_fit(derivative, sources, runner, fit) + skipped_outcomes


def _check_and_fit(
    derivative: Derivative, sources: list[ScanSource], runner: ScanRunner, fit: bool
) -> list[ScanOutcome]:
    """Check all of `sources` before fitting any, so that input errors are reported early."""
    execution_options = runner.execution_options
    relearn = execution_options.overwrite and not fit
    cohort_priors = {
        cohort: load_or_learn_study_prior(derivative, cohort, runner, relearn)
        for cohort in sorted({source.cohort for source in sources})
    }

    def run_steps(steps: dict[ScanSource, _Step]) -> dict[ScanSource, ScanOutcome]:
        tasks = [
            _ScanTask(derivative, source, cohort_priors[source.cohort].prior, execution_options)
            for source in steps
        ]
        return dict(zip(steps, runner.map(_run_step, list(steps.values()), tasks), strict=True))

    logger.info("Checking %d file(s).", len(sources))
    checks: dict[ScanSource, _Step] = {}
    for source in sources:
        # A scan that was just analysed for the prior need not be analysed again before its fit.
        is_analysed = source in cohort_priors[source.cohort].analysed_sources
        checks[source] = partial(_check_scan, skip_analysis=fit and is_analysed)
    outcomes = run_steps(checks)

    valid_sources = [source for source in sources if not outcomes[source].exit_code]
    for cohort in sorted({source.cohort for source in valid_sources if not source.is_table}):
        prior = cohort_priors[cohort].prior
        if prior and not prior.mixture_components:
            _warn_if_prior_predates_images(derivative, cohort)

    if fit:
        pending = [source for source in sources if outcomes[source].status == _CHECKED_STATUS]
        outcomes |= run_steps(
            {
                source: partial(_fit_scan, progress_label=f"[{number}/{len(pending)}]")
                for number, source in enumerate(pending, start=1)
            }
        )
    return list(outcomes.values())


def _log_differences_between_scans(sources: list[ScanSource]) -> None:
    """Log the study's cohorts and space, and warn if only some images or blood are processed."""
    cohorts = sorted({source.cohort for source in sources})
    if len(cohorts) > 1:
        logger.info("Each of these has its own prior: %s.", ", ".join(cohorts))
    images = [source for source in sources if not (source.is_table or source.error_message)]
    if spaces := {parse_entities(image.path).get("space") for image in images} - {None}:
        logger.info("Images are fitted in the space %s.", *spaces)
    raw_image_count = sum(not image.is_processed for image in images)
    if 0 < raw_image_count < len(images):
        logger.warning(
            "%d of %d images are fitted raw, unlike the rest.", raw_image_count, len(images)
        )
    if raw_blood_count := sum(source.lacks_processed_blood for source in sources):
        logger.warning(
            "Only %d of %d files have processed blood, and the rest use raw blood. --raw-blood "
            "treats them all alike.",
            len(sources) - raw_blood_count,
            len(sources),
        )


def _warn_if_prior_predates_images(derivative: Derivative, cohort: str) -> None:
    """Warn if the saved prior, which is never updated, was learned before any image was usable."""
    saved = read_study_prior(derivative, cohort)
    sources = derivative.find_fittable_sources()
    image_names = {source.name for source in sources if not source.is_table}
    is_prior_learned = derivative.request.settings.prior == "learned"
    if saved and is_prior_learned and image_names.isdisjoint(saved.record.scans):
        logger.warning(
            "The study's prior for %s has learned nothing from these images. Run prepare "
            "--overwrite, and then participant --overwrite.",
            cohort,
        )


def _check_scan(task: _ScanTask, skip_analysis: bool) -> _StepResult:
    """Read a scan's inputs, and analyse it unless `skip_analysis` or it is up to date."""
    job = task.derivative.make_job(task.source, task.prior)
    if record := job.output_directory.find_up_to_date_record(task.execution_options.overwrite):
        return _StepResult("up to date", record.diagnostics, record.blocking_warnings)
    scan_diagnostics = [] if skip_analysis else analyse_dataset(job.dataset).qc_report.diagnostics
    diagnostics = [*job.dataset.log.diagnostics, *scan_diagnostics]
    return _StepResult(_CHECKED_STATUS, diagnostics, select_blocking_warnings(diagnostics))


def _fit_scan(task: _ScanTask, progress_label: str) -> _StepResult:
    """Log the scan's name, fit and save it unless it is up to date, and return its warnings."""
    logger.info("%s %s", progress_label, task.source.name)
    record = run_job(task.derivative.make_job(task.source, task.prior), task.execution_options)
    return _StepResult("fitted", record.diagnostics, record.blocking_warnings)


def _run_step(step: _Step, task: _ScanTask) -> ScanOutcome:
    """Run `step` on one scan, and turn any failure into an outcome. Only a GPU error propagates."""
    source = task.source
    try:
        result = step(task)
    except DeviceError:
        raise
    except Exception as error:
        return _record_failure(task, error)
    if result.status != _CHECKED_STATUS:
        for path in task.derivative.find_error_files(source):
            path.unlink(missing_ok=True)
    return ScanOutcome(
        name=source.name,
        kind=source.kind,
        status=result.status,
        messages=_format_messages(result.diagnostics),
        warning_codes=[diagnostic.code for diagnostic in result.diagnostics],
        blocking_messages=_format_messages(result.blocking_warnings),
    )


def _record_failure(task: _ScanTask, error: Exception) -> ScanOutcome:
    """Log `error`, and save it for the group level unless the fault is the output directory's."""
    source = task.source
    message = format_error(error, Interface.BIDS)
    logger.error("%s: %s", source.name, message)
    if not isinstance(error, OutputDirectoryError):
        error_path = task.derivative.get_error_path(source)
        with suppress(OSError):
            error_path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(error_path, f"{message}\n".encode(errors="replace"))
    return ScanOutcome(
        name=source.name,
        kind=source.kind,
        status="failed",
        messages=[message],
        exit_code=_INPUT_ERROR_EXIT_CODE if isinstance(error, InputError) else _FAILURE_EXIT_CODE,
    )


def _format_messages(diagnostics: list[Diagnostic]) -> list[str]:
    """Return the message of each of `diagnostics`, with the remedy for the BIDS interface."""
    return [diagnostic.format_message(Interface.BIDS) for diagnostic in diagnostics]
