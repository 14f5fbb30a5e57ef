"""Fit TACs that a script has already read or simulated."""

from pathlib import Path
from typing import Any

import numpy as np

import petfit
from petfit.config.settings import Settings
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.data.tacs import TacData
from petfit.diagnostics import ProcessingLog
from petfit.domains.base import ArrayDomain
from petfit.estimation.empirical_bayes.learning import select_prior
from petfit.execution.options import ExecutionOptions
from petfit.inference.fit import fit_scan
from petfit.inference.plan import FitPlan, make_fit_plan
from petfit.inference.result import FitResult
from petfit.inference.scan_analysis import ScanAnalysis, analyse_scan
from petfit.input_models.blood import ArterialInput
from petfit.io.settings import make_request
from petfit.numerics.arrays import Array
from petfit.simulation.manual_samples import ManualSamples
from petfit.storage.tables import Row
from petfit.workflows.fit import run_curves

INTERVAL_WIDTH_IN_SDS = 3.29  # of the central 90% of a normal distribution


def fit_arrays(
    activity: Array,
    frames: Frames,
    blood: InputFunction | ManualSamples | None = None,
    /,
    **options: Any,
) -> FitResult:
    """Call `petfit.fit` with the timing in `frames`, the samples in `blood`, and `options`.

    The last axis of `activity` is the frames. Without `blood`, `options` must give a reference.
    """
    if isinstance(blood, ManualSamples):
        options |= {
            "blood_time": blood.time,
            "plasma": blood.plasma,
            "whole_blood": blood.whole_blood,
            "parent_fraction": blood.parent_fraction,
        }
    elif blood is not None:
        assert blood.whole_blood is not None
        options |= {
            "blood_time": blood.tracer.time,
            "plasma": blood.tracer.value,
            "whole_blood": blood.whole_blood.value,
        }
    return petfit.fit(activity, frame_start=frames.start, frame_end=frames.end, **options)


def make_tac_data(values: Array, frames: Frames) -> TacData:
    """Wrap TACs in kBq/mL, of shape (row_count, frame_count), as voxels without neighbours."""
    acquisition = Acquisition(frames, "kBq/mL", is_decay_corrected=True)
    return TacData(values, acquisition, ArrayDomain(np.ones(len(values), bool)))


def analyse_tacs(tacs: TacData, input_function: InputFunction, settings: Settings) -> ScanAnalysis:
    """Check `tacs` and estimate their shared parameters, with an arterial `input_function`."""
    return analyse_scan(tacs, ArterialInput(input_function, recordings=[]), settings)


def plan_voxel_fit(tacs: TacData, input_function: InputFunction, settings: Settings) -> FitPlan:
    """Analyse the voxels in `tacs` and learn their prior, without fitting them."""
    analysis = analyse_tacs(tacs, input_function, settings)
    prior = select_prior(analysis.parameters, settings, is_regional=False)
    return make_fit_plan(analysis, settings, prior)


def fit_tacs(
    tacs: TacData,
    input_function: InputFunction,
    settings: Settings,
    worker_count: int | None = None,
) -> FitResult:
    """Fit `tacs` with an `input_function` that is used as it is, without blood processing."""
    analysis = analyse_tacs(tacs, input_function, settings)
    return fit_scan(analysis, settings, ExecutionOptions(worker_count), ProcessingLog()).result


def fit_table_file(path: Path, **options: Any) -> list[Row]:
    """Fit the table at `path` on one thread, as `petfit curves` does, and return its result rows.

    `options` are the keywords of `make_request`.
    """
    return run_curves(path, None, make_request(**options), ExecutionOptions(1)).rows
