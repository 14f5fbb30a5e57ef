"""The fit that every interface shares: select the prior, then fit the voxels and the regions."""

import logging
import time
from typing import NamedTuple

from msgspec import structs

from petfit.config.settings import Settings
from petfit.diagnostics import Diagnostic, ProcessingLog
from petfit.estimation.empirical_bayes.learning import select_prior
from petfit.execution.checkpoint import Checkpoint
from petfit.execution.options import ExecutionOptions
from petfit.inference.chunks import fit_in_chunks
from petfit.inference.coupling import fit_shared_k1_k2
from petfit.inference.device import run_gpu_trial
from petfit.inference.plan import FitPlan, make_fit_plan
from petfit.inference.regions import make_region_table
from petfit.inference.result import FitResult, PriorKind, summarise_scan
from petfit.inference.scan_analysis import ScanAnalysis
from petfit.inference.stability import make_stability_table
from petfit.models.priors.learned import LearnedPrior
from petfit.numerics.arrays import limit_blas_threads
from petfit.point_estimates.least_squares import load_least_squares_kernel
from petfit.point_estimates.plasma import load_linear_kernel
from petfit.qc.flags import Flag, check_flag_counts, count_flags
from petfit.sampling.posterior import load_sampler_kernel

logger = logging.getLogger(__name__)


class FittedScan(NamedTuple):
    """The result of a fit, and the plan from which a report can sample single voxels again."""

    plan: FitPlan
    result: FitResult


def fit_scan(
    analysis: ScanAnalysis,
    settings: Settings,
    execution_options: ExecutionOptions,
    log: ProcessingLog,
    checkpoint: Checkpoint | None = None,
) -> FittedScan:
    """Fit every TAC of an analysed scan, and compute the tables that the settings request.

    Args:
        analysis: The scan's TACs, their shared parameters and their QC report.
        settings: The model, the prior, the sampler and the outputs.
        execution_options: Where the chunks are fitted.
        log: What was done to the inputs. The result has a copy, with the fit's warnings added.
        checkpoint: Where progress is saved, and resumed from.

    Returns:
        The plan, and a result whose maps have one row for each TAC.
    """
    stopwatch = _Stopwatch()
    _log_start(analysis)
    _load_kernels(settings)
    stopwatch.end_stage("compile")
    with limit_blas_threads():
        plan = make_fit_plan(analysis, settings, _get_prior(analysis, settings, checkpoint))
        stopwatch.end_stage("learn")
        gpu_trial = None
        if settings.device == "cuda":
            gpu_trial = run_gpu_trial(plan)
            stopwatch.end_stage("start_gpu")

        maps = fit_in_chunks(plan.context, plan.batch, execution_options, checkpoint)
        maps["flags"][analysis.qc_report.motion_affected_indices] |= Flag.MOVED.value
        spatial_summary = None
        if plan.regularisation:
            spatial_summary = plan.regularisation.update_order_maps(
                maps, settings.model.outcome.name
            )

        regions = None if analysis.tacs.labels is None else make_region_table(plan, maps)
        diagnostics = list(log.diagnostics)
        if settings.shared_k1_k2:
            coupled_fit = fit_shared_k1_k2(plan)
            regional_columns = maps if regions is None else regions
            regional_columns.update(coupled_fit.columns)
            diagnostics += coupled_fit.diagnostics
        stability = make_stability_table(plan) if settings.stability else None
    stopwatch.end_stage("fit")

    flag_counts = count_flags(maps["flags"])
    diagnostics += _collect_diagnostics(plan, flag_counts)
    estimates = structs.replace(
        summarise_scan(analysis),
        prior_kind=_get_prior_kind(plan),
        gpu=gpu_trial,
        local_prior=plan.local_prior_summary,
        spatial=spatial_summary,
    )
    result = FitResult(
        maps=maps,
        regions=regions,
        stability=stability,
        prior=plan.prior,
        settings=settings,
        estimates=estimates,
        flag_counts=flag_counts,
        log=ProcessingLog(list(log.steps), diagnostics),
        seconds=stopwatch.seconds,
    )
    return FittedScan(plan, result)


class _Stopwatch:
    """Measures the wall time of consecutive stages."""

    def __init__(self) -> None:
        """Start timing the first stage."""
        self.seconds: dict[str, float] = {}
        self._stage_start = time.perf_counter()

    def end_stage(self, name: str) -> None:
        """Record the time since the previous stage ended, and start the next."""
        now = time.perf_counter()
        self.seconds[name] = now - self._stage_start
        self._stage_start = now


def _log_start(analysis: ScanAnalysis) -> None:
    """Log the number of TACs to fit, and the scan's delay, slowest rate and noise source."""
    parameters = analysis.parameters
    delay_text = analysis.input_model.describe_delay(parameters.delay)
    logger.info(
        "Fitting %s curve(s): %sslowest rate %.3g/min, noise profile from the %s.",
        f"{len(analysis.tacs.values):,}",
        f"delay {delay_text}, " if delay_text else "",
        parameters.slowest_rate,
        parameters.noise_source,
    )


def _load_kernels(settings: Settings) -> None:
    """Load or compile the kernels now, so that the workers do not each wait for the compiler."""
    load_sampler_kernel(settings.sampler)
    if settings.point_estimates:
        load_least_squares_kernel()
        load_linear_kernel()


def _get_prior(
    analysis: ScanAnalysis, settings: Settings, checkpoint: Checkpoint | None
) -> LearnedPrior | None:
    """Return the checkpoint's prior if it has one, and otherwise select or learn one."""

    def learn_prior() -> LearnedPrior | None:
        return select_prior(analysis.parameters, settings, analysis.tacs.domain.is_regional)

    if checkpoint is None:
        return learn_prior()
    return checkpoint.load_or_learn_prior(learn_prior, LearnedPrior | None)


def _get_prior_kind(plan: FitPlan) -> PriorKind:
    if plan.prior is None:
        return "custom"
    if plan.settings.saved_prior:
        return "saved"
    return "learned" if plan.prior.mixture_components else "standard"


def _collect_diagnostics(plan: FitPlan, flag_counts: dict[str, int]) -> list[Diagnostic]:
    """Return the warnings about the scan, its prior and its flags, in that order."""
    diagnostics = list(plan.analysis.qc_report.diagnostics)
    if plan.prior:
        diagnostics += plan.settings.model.check_prior(plan.prior)
    return diagnostics + check_flag_counts(flag_counts, len(plan.tacs.values))
