"""Count the checks' false positives on measured scans, and false negatives on injected faults."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import joblib
import numpy as np

from petfit.data.acquisition import Acquisition
from petfit.data.recording import ACTIVITY_QUANTITIES, BloodQuantity, Recording
from petfit.data.tacs import TacData
from petfit.diagnostics import ProcessingLog
from petfit.errors import InputError
from petfit.io.dataset import read_table_dataset
from petfit.io.settings import make_request
from petfit.numerics.arrays import Array
from petfit.preprocessing.blood.processing import process_blood
from petfit.preprocessing.decay import compute_frame_decay_factors, get_decay_constant
from scripts import stability
from scripts.command_line import format_row, shared_directory_argument
from scripts.fits import analyse_tacs

_REFUSED_CODE = "refused"  # counted like a warning code, for an InputError

# Maps sample times in seconds to the factors by which blood activities are multiplied.
type BloodFactor = Callable[[Array], Array | float]


@dataclass(frozen=True)
class MeasuredScan:
    """A scan's regional TACs and its unprocessed blood recordings, in one unit and on one clock."""

    tacs: TacData
    recordings: list[Recording]

    def replace_tissue(self, values: Array) -> MeasuredScan:
        """Return a copy whose TACs are `values`, of shape (region_count, frame_count)."""
        return replace(self, tacs=replace(self.tacs, values=values))

    def scale_tissue(self, frame_factors: Array) -> MeasuredScan:
        """Return a copy with every TAC multiplied by `frame_factors`, of shape (frame_count,)."""
        return self.replace_tissue(self.tacs.values * frame_factors)

    def scale_blood(self, compute_factor: BloodFactor) -> MeasuredScan:
        """Return a copy with every blood activity multiplied by a function of its sample time."""
        recordings = [
            recording.scale_activities(compute_factor(recording.time))
            for recording in self.recordings
        ]
        return replace(self, recordings=recordings)


# Returns a faulty copy of a scan, or None if the scan lacks the data that the fault affects.
type FaultInjector = Callable[[MeasuredScan, np.random.Generator], MeasuredScan | None]


class CheckOutcome(NamedTuple):
    """What the checks report for one scan."""

    code_counts: Counter[str]
    vd: float  # of the mean TAC; NaN if the scan is refused


class FaultTrials(NamedTuple):
    """What the checks report for one scan, without faults and with each of them."""

    code_counts: Counter[str]  # without a fault
    vd_changes: dict[str, float]  # relative, by fault; NaN if the fault was detected


def run_checks(scan: MeasuredScan) -> CheckOutcome:
    """Process the blood and analyse `scan` with the default settings, without fitting its TACs."""
    request = make_request()
    log = ProcessingLog()
    frames = scan.tacs.frames
    try:
        input_function = process_blood(
            scan.recordings,
            Acquisition(frames),
            request.options,
            smooth_parent_fraction=True,
            log=log,
        )
        origin = input_function.time_origin
        frames = replace(frames, start=frames.start - origin, end=frames.end - origin)
        tacs = replace(scan.tacs, acquisition=replace(scan.tacs.acquisition, frames=frames))
        analysis = analyse_tacs(tacs, input_function, request.settings)
    except InputError:
        return CheckOutcome(Counter([_REFUSED_CODE]), np.nan)
    diagnostics = log.diagnostics + analysis.qc_report.diagnostics
    code_counts = Counter(str(diagnostic.code) for diagnostic in diagnostics)
    return CheckOutcome(code_counts, analysis.parameters.mean_fit.vd)


def _scale_one_sample(
    factor: float,
    quantities: tuple[BloodQuantity, ...],
    scan: MeasuredScan,
    rng: np.random.Generator,
) -> MeasuredScan | None:
    """Multiply one sample after the bolus, of the first of `quantities` in the first recording."""
    recording, *other_recordings = scan.recordings
    quantity = next((quantity for quantity in quantities if quantity in recording.columns), None)
    if quantity is None:
        return None
    values = recording.columns[quantity].copy()
    values[rng.choice(np.flatnonzero((values > 0) & (recording.time > 120)))] *= factor
    recording = replace(recording, columns=recording.columns | {quantity: values})
    return replace(scan, recordings=[recording, *other_recordings])


def _scale_one_frame(
    factor: float, scan: MeasuredScan, rng: np.random.Generator, is_last: bool = False
) -> MeasuredScan:
    """Multiply the last frame, or else a random frame after five minutes."""
    frames = scan.tacs.frames
    late_indices = np.flatnonzero(frames.start > 300)
    frame_index = late_indices[-1] if is_last else rng.choice(late_indices)
    return scan.scale_tissue(np.where(np.arange(len(frames)) == frame_index, factor, 1))


def _duplicate_frame(scan: MeasuredScan, rng: np.random.Generator) -> MeasuredScan:
    values = scan.tacs.values.copy()
    frame_index = rng.integers(10, len(scan.tacs.frames))
    values[:, frame_index] = values[:, frame_index - 1]
    return scan.replace_tissue(values)


def _remove_parent_fraction(scan: MeasuredScan, rng: np.random.Generator) -> MeasuredScan | None:
    if not any(BloodQuantity.PARENT_FRACTION in recording.columns for recording in scan.recordings):
        return None
    recordings = []
    for recording in scan.recordings:
        columns = dict(recording.columns)
        columns.pop(BloodQuantity.PARENT_FRACTION, None)
        recordings.append(replace(recording, columns=columns))
    return replace(scan, recordings=recordings)


def _misapply_decay_correction(
    tissue_exponent: int, blood_exponent: int, scan: MeasuredScan, rng: np.random.Generator
) -> MeasuredScan:
    """Repeat the decay correction where an exponent is 1, and undo it where it is -1."""
    decay_constant = get_decay_constant(scan.tacs.isotope)
    frame_factors = compute_frame_decay_factors(scan.tacs.frames, decay_constant)
    scan = scan.scale_tissue(frame_factors**tissue_exponent)
    return scan.scale_blood(lambda time: np.exp(blood_exponent * decay_constant * time))


def _shift_blood_clock(
    seconds: float, scan: MeasuredScan, rng: np.random.Generator
) -> MeasuredScan:
    recordings = [
        replace(recording, time=recording.time + seconds) for recording in scan.recordings
    ]
    return replace(scan, recordings=recordings)


def _use_tissue_as_input(scan: MeasuredScan, rng: np.random.Generator) -> MeasuredScan:
    time = scan.tacs.frames.time
    recording = Recording(
        name="tissue",
        time=time,
        columns={BloodQuantity.INPUT: rng.choice(scan.tacs.values).astype(float)},
        line_numbers=np.arange(len(time)),
        units={},
    )
    return replace(scan, recordings=[recording])


def _remove_middle_samples(scan: MeasuredScan, rng: np.random.Generator) -> MeasuredScan:
    return scan.scale_blood(lambda time: np.where((time > 600) & (time < 3000), np.nan, 1))


def _scale_all_samples(factor: float, scan: MeasuredScan, rng: np.random.Generator) -> MeasuredScan:
    return scan.scale_blood(lambda time: factor)


FAULTS: dict[str, FaultInjector] = {
    "A plasma sample ten times too high": partial(_scale_one_sample, 10, ACTIVITY_QUANTITIES),
    "A plasma sample ten times too low": partial(_scale_one_sample, 0.1, ACTIVITY_QUANTITIES),
    "A parent fraction ten times too low": partial(
        _scale_one_sample, 0.1, (BloodQuantity.PARENT_FRACTION,)
    ),
    "No blood from 10 to 50 min": _remove_middle_samples,
    "Total plasma as the input": _remove_parent_fraction,
    "A tissue's curve as the input": _use_tissue_as_input,
    "The blood's clock 300 s late": partial(_shift_blood_clock, 300),
    "The blood's clock 300 s early": partial(_shift_blood_clock, -300),
    "Blood 1,000 times too high": partial(_scale_all_samples, 1e3),
    "Blood 1,000 times too low": partial(_scale_all_samples, 1e-3),
    "Blood 27 times too high": partial(_scale_all_samples, 27),
    "Blood 37 times too low": partial(_scale_all_samples, 1 / 37),
    "Tissue not corrected for decay": partial(_misapply_decay_correction, -1, 0),
    "Blood not corrected for decay": partial(_misapply_decay_correction, 0, -1),
    "Neither corrected for decay": partial(_misapply_decay_correction, -1, -1),
    "Tissue corrected twice": partial(_misapply_decay_correction, 1, 0),
    "Blood corrected twice": partial(_misapply_decay_correction, 0, 1),
    "A frame at half its value": partial(_scale_one_frame, 0.5),
    "The last frame at half its value": partial(_scale_one_frame, 0.5, is_last=True),
    "A frame of zeros": partial(_scale_one_frame, 0.0),
    "A repeated frame": _duplicate_frame,
}


def _read_scan(files: stability.ScanFiles, isotope: str | None = None) -> MeasuredScan:
    dataset = read_table_dataset(files.table, make_request(blood=files.blood, isotope=isotope))
    return MeasuredScan(dataset.load_tacs(), dataset.input_model.recordings)


def read_valid_scans(shared_directory: Path) -> Iterator[MeasuredScan]:
    """Yield the PBR28 scans, then the BIDS scans that petfit accepts without changes."""
    with tempfile.TemporaryDirectory() as directory:
        for files in stability.write_pbr28_scans(
            shared_directory, Path(directory), keeps_weights=False
        ):
            yield _read_scan(files, isotope="C11")
    for dataset_name in stability.BIDS_DATASET_NAMES:
        for files in stability.find_accepted_scans(shared_directory / "data/bids" / dataset_name):
            yield _read_scan(files)


def run_fault_trials(scan: MeasuredScan, seed: int) -> FaultTrials:
    """Check `scan` as it is, and with each of FAULTS that applies to it.

    A fault is detected if it causes a refusal or an additional warning.
    """
    rng = np.random.default_rng(seed)
    original = run_checks(scan)
    vd_changes = {}
    for name, inject_fault in FAULTS.items():
        if faulty_scan := inject_fault(scan, rng):
            faulty = run_checks(faulty_scan)
            is_detected = bool(faulty.code_counts - original.code_counts)
            vd_changes[name] = np.nan if is_detected else faulty.vd / original.vd - 1
    return FaultTrials(original.code_counts, vd_changes)


def _format_false_negatives(fault_name: str, results: list[FaultTrials]) -> str:
    """Return how often a fault was not detected, with the largest change in V_D that it caused."""
    changes = [
        result.vd_changes[fault_name] for result in results if fault_name in result.vd_changes
    ]
    if not changes:
        return "-"
    undetected_changes = [change for change in changes if not np.isnan(change)]
    cell = f"{len(undetected_changes)} of {len(changes)}"
    if undetected_changes:
        cell += f" ({max(undetected_changes, key=abs):+.0%})"
    return cell


@click.command()
@shared_directory_argument
@click.option("--seed", default=0)
def main(shared_directory: Path, seed: int) -> None:
    """Print the warnings on the valid scans in the directory SHARED, and the undetected faults."""
    logging.disable(logging.WARNING)
    scans = list(read_valid_scans(shared_directory))
    results: list[FaultTrials] = joblib.Parallel(-1)(
        joblib.delayed(run_fault_trials)(scan, 1000 * seed + index)
        for index, scan in enumerate(scans)
    )
    scan_counts = Counter(code for result in results for code in result.code_counts)
    click.echo(f"Warnings on {len(scans)} valid scans: {dict(scan_counts)}")
    results_by_isotope = [
        [
            result
            for scan, result in zip(scans, results, strict=True)
            if scan.tacs.isotope == isotope
        ]
        for isotope in ("C11", "F18")
    ]
    click.echo("| Fault | Missed, carbon-11 (worst change in V_D) | Fluorine-18 |\n|---|---|---|")
    for name in FAULTS:
        cells = (_format_false_negatives(name, group) for group in results_by_isotope)
        click.echo(format_row(name, *cells))


if __name__ == "__main__":
    main()
