"""`petfit check`: report how the inputs are interpreted, without fitting any voxel."""

from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from petfit.config.request import Request
from petfit.diagnostics import ProcessingLog
from petfit.estimation.scan_parameters import ScanParameters
from petfit.inference.result import summarise_scan
from petfit.inference.scan_analysis import ScanAnalysis, analyse_dataset
from petfit.io.dataset import read_dataset
from petfit.storage.provenance import make_scan_record
from petfit.storage.run_record import ScanRecord
from petfit.workflows.cost import CostEstimate, estimate_cost

_LABEL_WIDTH = 13  # characters


class CheckRecord(ScanRecord, kw_only=True):
    """The output of `petfit check --json`: a scan's record, and the estimated cost of its fit."""

    estimate: CostEstimate


class CheckResult(NamedTuple):
    """The record of a check, and the analysis that it summarises."""

    record: CheckRecord
    analysis: ScanAnalysis


def check_inputs(path: Path, request: Request, workers: int) -> CheckResult:
    """Read and analyse the scan or table at `path`, and estimate a fit on `workers` cores."""
    dataset = read_dataset(path, request)
    analysis = analyse_dataset(dataset)
    diagnostics = [*dataset.log.diagnostics, *analysis.qc_report.diagnostics]
    log = ProcessingLog(dataset.log.steps, diagnostics)
    scan_record = make_scan_record(dataset, analysis.tacs, summarise_scan(analysis), log)
    blood_sample_count = sum(len(recording.time) for recording in dataset.input_model.recordings)
    cost = estimate_cost(analysis.tacs, blood_sample_count, request.settings, workers)
    return CheckResult(CheckRecord(**structs.asdict(scan_record), estimate=cost), analysis)


def format_check_summary(record: CheckRecord, analysis: ScanAnalysis) -> str:
    """Return the text that `petfit check` prints: a label and a value for each finding."""
    parameters = analysis.parameters
    frames = parameters.frames
    input_summary = analysis.input_model.summarise(parameters, record.units.tissue)
    shared_errors = parameters.shared_errors
    cost = record.estimate
    texts_by_label = {
        "Files": "\n".join(file.path for file in record.inputs),
        "Curves": f"{record.tac_count:,}",
        "Frames": f"{len(frames)} of {len(parameters.frame_mask)} fitted, "
        f"from {frames.start[0]:g} s to {frames.scan_end:g} s",
        "Units": input_summary["Units"],
        "Isotope": record.isotope or "not stated",
        "Input": input_summary["Input"],
        "Applied": "\n".join(record.processing_steps),
        "Delay": input_summary["Delay"],
        "Mean curve": input_summary["Mean curve"],
        "Slowest rate": _describe_slowest_rate(parameters),
        "Discrepancy": f"{shared_errors.model.discrepancy_sd:.1%}"
        if shared_errors
        else "not modelled",
        "Noise": _describe_noise(parameters),
        "Estimate": f"very roughly {cost.seconds:,} s on {cost.workers} recent core(s), and "
        f"{cost.megabytes:,} MB",
        "Reference": _describe_reference(parameters),
        "Warnings": "\n".join(record.warnings) or "none",
    }
    return "\n".join(
        label.ljust(_LABEL_WIDTH) + text.replace("\n", "\n" + " " * _LABEL_WIDTH)
        for label, text in texts_by_label.items()
        if text
    )


def _describe_slowest_rate(parameters: ScanParameters) -> str:
    text = f"{parameters.slowest_rate:.3g} per minute"
    if parameters.rate_bounds:
        text += ", a typical value of those that are averaged over"
    return text


def _describe_noise(parameters: ScanParameters) -> str:
    """Return the noise profile's source, and the ratio of its largest SD to its smallest."""
    sd_ratio = parameters.relative_sd.max() / parameters.relative_sd.min()
    return (
        f"from the {parameters.noise_source}; the noisiest frame has {sd_ratio:.1f} times the "
        "least noisy one's SD"
    )


def _describe_reference(parameters: ScanParameters) -> str:
    """Return the reference region's name and size, or "" if the scan has no reference."""
    if not parameters.reference:
        return ""
    region = parameters.reference.source
    return f"{region.name}, {region.voxel_count:,} voxels" if region.voxel_count else region.name
