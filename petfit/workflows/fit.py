"""`petfit run` and `petfit curves`: fit one scan or table, and save its results."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from petfit.config.request import Request
from petfit.errors import DeviceError, prefix_errors
from petfit.execution.checkpoint import Checkpoint
from petfit.execution.options import ExecutionOptions
from petfit.execution.threads import run_concurrently, thread_count
from petfit.inference.fit import FittedScan, fit_scan
from petfit.inference.map_specs import MASK_SPEC, MapSpec, list_map_specs
from petfit.inference.scan_analysis import analyse_dataset
from petfit.io.dataset import Dataset, read_image_dataset, read_table_dataset
from petfit.io.priors import PRIOR_FILE, format_prior
from petfit.storage.directory import OutputDirectory, StagingPathGetter
from petfit.storage.layout import (
    INPUT_FUNCTION_FILE,
    RECORD_FILE,
    REFERENCE_FILE,
    REFERENCE_SIDECAR_FILE,
    REGIONS_FILE,
    REPORT_FILE,
    RESULTS_FILE,
    STABILITY_FILE,
    SUMMARY_FILE,
    Layout,
)
from petfit.storage.manifest import format_json
from petfit.storage.provenance import get_input_paths, make_cache_key, make_run_record
from petfit.storage.run_record import RunRecord
from petfit.storage.tables import (
    Row,
    format_input_function,
    format_reference_tac,
    format_rows,
    make_curve_rows,
    make_rows,
    make_summary_rows,
    read_rows,
)
from petfit.workflows.reporting import finish_report, start_report

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitJob:
    """One scan or table to fit, and the destination of its results."""

    dataset: Dataset
    output_path: Path
    layout: Layout = field(default_factory=Layout)

    @property
    def map_specs(self) -> list[MapSpec]:
        """The maps that the job saves. A table's job saves none."""
        if not self.dataset.domain.has_maps:
            return []
        request = self.dataset.request
        specs = list_map_specs(request.settings)
        return specs if request.files.mask else [*specs, MASK_SPEC]

    @cached_property
    def output_directory(self) -> OutputDirectory[RunRecord]:
        """The job's directory, with the names of its outputs and its cache key.

        It must first be read before the TACs are loaded. Loading adds to the data set's log, which
        is part of the cache key, and a rerun that is up to date does not load them.
        """
        sidecars = self.layout.make_sidecars(self.map_specs)
        output_names = [
            *map(self.layout.get_map_name, self.map_specs),
            *sidecars,
            *map(self.layout.get_file_name, self._list_text_outputs()),
        ]
        cited_sources = [sidecar.get("Sources") for sidecar in sidecars.values()]
        return OutputDirectory(
            path=self.output_path,
            record_name=self.layout.get_file_name(RECORD_FILE),
            record_type=RunRecord,
            output_names=output_names,
            cache_key=make_cache_key(self.dataset, [output_names, cited_sources]),
            input_paths=get_input_paths(self.dataset),
        )

    def _list_text_outputs(self) -> list[str]:
        """Return the default names of the outputs other than maps and their sidecars."""
        settings = self.dataset.request.settings
        has_maps = self.dataset.domain.has_maps
        has_labels = self.dataset.request.files.labels is not None
        is_written = {
            RESULTS_FILE: not has_maps,
            REGIONS_FILE: has_labels,
            INPUT_FUNCTION_FILE: self.dataset.input_model.saved_input_function is not None,
            REFERENCE_FILE: settings.has_reference,
            REFERENCE_SIDECAR_FILE: settings.has_reference,
            PRIOR_FILE: not settings.custom_prior,
            SUMMARY_FILE: has_labels or not has_maps,
            STABILITY_FILE: settings.stability,
            REPORT_FILE: True,
        }
        return [name for name in is_written if is_written[name]]


class CurvesResult(NamedTuple):
    """The record of a table's fit, and one row of results for each of its TACs."""

    record: RunRecord
    rows: list[Row]


def run_scan(
    path: Path, output_path: Path, request: Request, execution_options: ExecutionOptions
) -> RunRecord:
    """Fit the 4D image at `path`, save its maps in `output_path`, and return the run's record."""
    return run_job(FitJob(read_image_dataset(path, request), output_path), execution_options)


def run_curves(
    path: Path, output_path: Path | None, request: Request, execution_options: ExecutionOptions
) -> CurvesResult:
    """Fit the table of regional TACs at `path`, and save the results if `output_path` is given."""
    dataset = read_table_dataset(path, request)
    if output_path:
        record = run_job(FitJob(dataset, output_path), execution_options)
        return CurvesResult(record, read_rows(output_path / RESULTS_FILE, record.format_version))
    analysis = analyse_dataset(dataset)
    fitted_scan = fit_scan(analysis, dataset.request.settings, execution_options, dataset.log)
    record = make_run_record(dataset, fitted_scan.plan.tacs, fitted_scan.result, None)
    _log_warnings(record)
    return CurvesResult(record, _make_result_rows(fitted_scan))


def run_job(job: FitJob, execution_options: ExecutionOptions) -> RunRecord:
    """Fit and save `job` unless its results are up to date, and return their record.

    An interrupted run of the same job is resumed from its checkpoint.
    """
    if record := job.output_directory.find_up_to_date_record(execution_options.overwrite):
        logger.info("The results in %s are up to date.", job.output_path)
        _log_warnings(record)
        return record
    with thread_count.set(execution_options.thread_count):
        return _fit_and_save(job, execution_options)


def _fit_and_save(job: FitJob, execution_options: ExecutionOptions) -> RunRecord:
    """Analyse the scan, then fit it and publish its outputs under the directory's lock.

    It resumes from any checkpoint of the same job. A DeviceError discards the checkpoints.
    """
    dataset = job.dataset
    directory = job.output_directory
    start_time = dataset.file_registry.start_time
    # The analysis comes first, so that bad input leaves the directory untouched.
    analysis = analyse_dataset(dataset)
    read_seconds = time.perf_counter() - start_time
    checkpoint = Checkpoint(directory.checkpoint_directory)
    with directory.lock() as lease:
        # Another job may have written here meanwhile, in which case this raises.
        directory.find_up_to_date_record(execution_options.overwrite)
        directory.prepare_checkpoint()
        scan_figures = start_report(analysis, has_idle_core=execution_options.thread_count > 1)
        try:
            with prefix_errors(dataset.label):
                fitted_scan = fit_scan(
                    analysis, dataset.request.settings, execution_options, dataset.log, checkpoint
                )
        except DeviceError:
            directory.discard_checkpoints()  # the GPU's earlier chunks cannot be trusted either
            raise
        record = make_run_record(dataset, analysis.tacs, fitted_scan.result, job.output_path)
        _log_warnings(record)
        with directory.publish(record, lease) as get_staging_path:
            render_report = partial(finish_report, scan_figures, dataset, fitted_scan, record)
            _write_outputs(job, fitted_scan, get_staging_path, render_report)
            total_seconds = time.perf_counter() - start_time
            record.seconds |= {"read": read_seconds, "total": total_seconds}
    logger.info("Wrote the results to %s in %.1f s.", job.output_path, total_seconds)
    return record


def _write_outputs(
    job: FitJob,
    fitted_scan: FittedScan,
    get_staging_path: StagingPathGetter,
    render_report: Callable[[], str],
) -> None:
    """Write the maps and, concurrently, the text files and the report."""
    result = fitted_scan.result
    domain = job.dataset.domain

    def write_texts() -> None:
        texts = _format_text_outputs(job, fitted_scan)
        texts[job.layout.get_file_name(REPORT_FILE)] = render_report()
        for name, text in texts.items():
            get_staging_path(name).write_bytes(text.encode(errors="replace"))

    def write_maps() -> None:
        for spec in job.map_specs:
            is_mask = spec is MASK_SPEC
            values = np.ones(domain.row_count, spec.dtype) if is_mask else result.maps[spec.name]
            domain.write_map(get_staging_path(job.layout.get_map_name(spec)), values)

    # If one fails, this still waits for the other, so nothing is written after the lock's release.
    run_concurrently(write_texts, write_maps)


def _format_text_outputs(job: FitJob, fitted_scan: FittedScan) -> dict[str, str]:
    """Return the content of every text output except the report, by file name."""
    result = fitted_scan.result
    has_maps = job.dataset.domain.has_maps
    texts = _format_input_tables(fitted_scan)
    if not has_maps:
        rows = _make_result_rows(fitted_scan)
        texts[RESULTS_FILE] = job.layout.format_results(rows, list_map_specs(result.settings))
    if result.regions:
        texts[REGIONS_FILE] = format_rows(make_rows(result.regions))
    if result.regions or not has_maps:
        texts[SUMMARY_FILE] = _format_summary(fitted_scan)
    if result.stability:
        texts[STABILITY_FILE] = format_rows(make_rows(result.stability))
    if result.prior:
        texts[PRIOR_FILE] = format_prior(result.prior)
    texts = {job.layout.get_file_name(name): text for name, text in texts.items()}
    for name, sidecar in job.layout.make_sidecars(job.map_specs).items():
        texts[name] = format_json(sidecar)
    return texts


def _format_input_tables(fitted_scan: FittedScan) -> dict[str, str]:
    """Return the files with the input function and the reference TAC that the fit used."""
    plan = fitted_scan.plan
    input_model = plan.analysis.input_model
    unit = plan.parameters.unit
    texts = {}
    if input_function := input_model.saved_input_function:
        texts[INPUT_FUNCTION_FILE] = format_input_function(input_function, unit)
    if reference := plan.parameters.reference:
        texts[REFERENCE_SIDECAR_FILE] = format_json({"ImageDecayCorrected": True}) + "\n"
        texts[REFERENCE_FILE] = format_reference_tac(
            reference.source, plan.tacs.frames, input_model.time_origin, unit
        )
    return texts


def _format_summary(fitted_scan: FittedScan) -> str:
    """Return summary.tsv, for the labelled regions of an image or else for a table's TACs."""
    result = fitted_scan.result
    outcome_names = [spec.sd_of for spec in list_map_specs(result.settings) if spec.sd_of]
    if result.settings.shared_k1_k2:
        outcome_names.append("vd_coupled")
    columns = result.regions or result.maps
    return format_rows(make_summary_rows(fitted_scan.plan.region_names, columns, outcome_names))


def _make_result_rows(fitted_scan: FittedScan) -> list[Row]:
    """Return one row of results for each TAC of a table."""
    names = fitted_scan.plan.tacs.domain.row_names
    assert names is not None
    return make_curve_rows(names, fitted_scan.result.maps)


def _log_warnings(record: RunRecord) -> None:
    for message in record.warnings:
        logger.warning("%s", message)
