"""Time-stability analysis: each region's outcome from progressively truncated scans.

Each truncated scan is analysed anew, as if it had been the whole scan, but keeps the delay.
"""

from dataclasses import replace

import numpy as np

from petfit.data.frames import MIN_FRAMES
from petfit.data.tacs import TacData
from petfit.errors import InputError
from petfit.inference.batch_fit import fit_regional_tacs
from petfit.inference.plan import FitPlan
from petfit.inference.scan_analysis import analyse_scan
from petfit.numerics.arrays import Array, Maps

# For a scan of 90 minutes, these are every ten minutes down to 30.
_DURATION_FRACTIONS = np.linspace(1, 1 / 3, 7)


def make_stability_table(plan: FitPlan) -> Maps:
    """Fit the plan's regions to truncated scans, and return the results as columns.

    There is one row for each duration and region, the longest duration first. `minutes` is the
    duration, and `change` the outcome's difference from the longest, as a percentage.
    """
    model = plan.settings.model
    outcome_name = model.outcome.name
    region_names = plan.region_names
    sample = _make_measured_sample(plan)
    maps_by_end_time = {
        end_time: maps
        for end_time in _select_end_times(sample.frames.end[plan.parameters.frame_mask])
        if (maps := _fit_truncated_scan(plan, sample, end_time))
    }
    duration_count = len(maps_by_end_time)
    map_names = (outcome_name, f"{outcome_name}_lower", f"{outcome_name}_upper")
    columns = {
        name: np.concatenate([maps[name] for maps in maps_by_end_time.values()])
        for name in (*map_names, "model_order", "flags")
    }
    outcomes = columns[outcome_name].reshape(duration_count, -1) - model.outcome_offset
    with np.errstate(all="ignore"):
        percent_change = 100 * (outcomes / outcomes[0] - 1).ravel()
    return {
        "curve": np.tile(region_names, duration_count),
        "minutes": np.repeat(np.array(list(maps_by_end_time)) / 60, len(region_names)),
        **columns,
        "change": percent_change,
    }


def _select_end_times(frame_ends: Array) -> Array:
    """Return the frame ends nearest to `_DURATION_FRACTIONS` of the last, in descending order."""
    distances = np.abs(frame_ends[:, None] - _DURATION_FRACTIONS * frame_ends[-1])
    frame_indices = np.unique(distances.argmin(axis=0))[::-1]
    return frame_ends[frame_indices[frame_indices >= MIN_FRAMES - 1]]


def _make_measured_sample(plan: FitPlan) -> TacData:
    """Return the TACs that `analyse_scan` uses, with any fixed blood volume added back."""
    tacs = plan.tacs
    parameters = plan.parameters
    values = tacs.values
    if not parameters.has_independent_noise:
        values = values[tacs.select_sample_rows(parameters.usable_mask)]
    values = values.copy()
    vb = plan.settings.fixed_vb or 0.0
    frame_mask = parameters.frame_mask
    values[:, frame_mask] = (1 - vb) * values[:, frame_mask] + vb * parameters.rate_grid.blood_tac
    domain = tacs.domain.make_sample_domain(len(values))
    # The table has no ratios, so a reference that is only their denominator is left out.
    reference = None if plan.settings.has_reference_ratio else tacs.reference
    # The whole scan's analysis has already checked an undeclared decay correction.
    acquisition = replace(tacs.acquisition, is_decay_corrected=True)
    return TacData(values, acquisition, domain, reference=reference)


def _fit_truncated_scan(plan: FitPlan, sample: TacData, end_time: float) -> Maps | None:
    """Fit the regions up to `end_time`, in seconds. Return None if that is too short to fit."""
    parameters = plan.parameters
    settings = plan.settings.make_auxiliary(delay=parameters.delay)
    truncated = sample.exclude_frames(parameters.frame_mask & (sample.frames.end <= end_time))
    try:
        analysis = analyse_scan(
            truncated, plan.analysis.input_model, settings, accept_unusual_k1=True
        )
    except InputError:
        if end_time == parameters.frames.end[-1]:
            raise
        return None
    return fit_regional_tacs(analysis, settings, plan.regional_plan.batch)
