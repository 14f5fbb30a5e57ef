"""Measure how far a GPU's maps are from the CPU's, relative to their Monte Carlo error."""

from dataclasses import replace

import numpy as np

from petfit.inference.batch_fit import fit_batch
from petfit.inference.batches import TacBatch
from petfit.inference.context import FitContext
from petfit.numerics.arrays import Array, Maps, select_evenly_spaced
from petfit.qc.flags import Flag

CHECKED_VOXEL_COUNT = 16
# Each is over three times the difference between two seeds in a typical voxel. The names are keys
# of run.json.
_TOLERANCES = {
    "value": 0.5,  # in posterior SDs, as are the next two
    "value by order": 0.5,
    "interval": 1.0,
    "log SD": 0.5,
    "log evidence": 0.5,
    "probability": 0.2,
    "log K1": 0.2,
    "vB": 0.02,
    "flag 8": 0.5,
    "log rate constants": 0.5,
    "log Bayes factor": 0.5,
}
# A noisy voxel may differ by _SEED_SPREAD_FACTOR times its largest difference among
# _EXTRA_SEED_COUNT further seeds on the CPU.
_EXTRA_SEED_COUNT = 64
_SEED_SPREAD_FACTOR = 2.0
_EPSILON = 1e-9  # keeps logarithms and quotients finite

# An array with one value for each voxel, under each name in _TOLERANCES that applies.
type Differences = dict[str, Array]


def measure_disagreement(context: FitContext, batch: TacBatch, gpu_maps: Maps) -> dict[str, float]:
    """Refit a few of the batch's rows on the CPU, and compare the results with `gpu_maps`.

    Returns:
        For each compared quantity, the root mean square of its difference divided by its limit. A
        value over 1 is a disagreement, and NaN means that the GPU left a row unfitted.
    """
    outcome_name = context.settings.model.outcome.name
    row_indices = _select_rows_to_check(context, batch, np.isfinite(gpu_maps[outcome_name]))
    cpu_maps = _fit_on_cpu(context, batch.select(row_indices), context.sampler_options.seed)
    has_result = np.isfinite(cpu_maps[outcome_name])
    if not has_result.any():
        return {}
    cpu_maps = _select_rows(cpu_maps, has_result)
    row_indices = row_indices[has_result]
    differences = _compute_differences(cpu_maps, _select_rows(gpu_maps, row_indices), outcome_name)
    limits = {name: np.full(len(row_indices), _TOLERANCES[name]) for name in differences}
    if not all(rms <= 1 for rms in _compute_relative_rms(differences, limits).values()):
        limits = _widen_limits(limits, context, batch.select(row_indices), cpu_maps)
    return _compute_relative_rms(differences, limits)


def _select_rows_to_check(context: FitContext, batch: TacBatch, fitted_mask: Array) -> Array:
    """Return the indices of some fitted rows, the last included, and of some that failed."""
    failed_mask = ~fitted_mask & batch.find_usable_rows(context.parameters)
    return np.concatenate(
        [
            select_evenly_spaced(np.flatnonzero(mask), CHECKED_VOXEL_COUNT)
            for mask in (fitted_mask, failed_mask)
        ]
    )


def _fit_on_cpu(context: FitContext, batch: TacBatch, seed: int) -> Maps:
    """Fit the maps that depend on the sampler, and not the costlier point estimates."""
    settings = context.settings.make_auxiliary()
    sampler_options = context.sampler_options.derive(seed=seed, device="cpu")
    return fit_batch(replace(context, settings=settings, sampler_options=sampler_options), batch)


def _select_rows(maps: Maps, rows: Array) -> Maps:
    return {name: values[rows] for name, values in maps.items()}


def _widen_limits(
    limits: Differences, context: FitContext, batch: TacBatch, cpu_maps: Maps
) -> Differences:
    """Return limits that allow for each voxel's spread between CPU seeds.

    A voxel whose fit fails on the CPU with some seed gets a limit of NaN.
    """
    outcome_name = context.settings.model.outcome.name
    limits = dict(limits)
    for seed_number in range(1, _EXTRA_SEED_COUNT + 1):
        seed = context.sampler_options.seed ^ (seed_number << 32)
        seed_maps = _fit_on_cpu(context, batch, seed)
        for name, difference in _compute_differences(cpu_maps, seed_maps, outcome_name).items():
            limits[name] = np.maximum(limits[name], _SEED_SPREAD_FACTOR * difference)
    return limits


def _compute_relative_rms(differences: Differences, limits: Differences) -> dict[str, float]:
    """Return the root mean square of each difference over its limit. A NaN limit counts as 0."""
    ratios = {
        name: np.where(np.isnan(limits[name]), 0, difference / limits[name])
        for name, difference in differences.items()
    }
    return {name: float(np.sqrt(np.mean(ratio**2))) for name, ratio in ratios.items()}


def _compute_differences(expected: Maps, actual: Maps, outcome_name: str) -> Differences:
    """Return each voxel's absolute differences, which are NaN where `actual` has no result."""

    def compute_difference(name: str) -> Array:
        return np.abs(actual[name].astype(float) - expected[name])

    def compute_log_ratio(name: str) -> Array:
        return np.abs(np.log((np.abs(actual[name]) + _EPSILON) / (expected[name] + _EPSILON)))

    def average_over_orders(values: Array) -> Array:
        return np.sum(expected["order_probabilities"] * values, axis=1)

    sd = expected[f"{outcome_name}_sd"] + _EPSILON
    interval_difference = np.maximum(
        compute_difference(f"{outcome_name}_lower"), compute_difference(f"{outcome_name}_upper")
    )
    differences = {
        "value": compute_difference(outcome_name) / sd,
        "value by order": average_over_orders(compute_difference(f"{outcome_name}_by_order")) / sd,
        "interval": interval_difference / sd,
        "log SD": compute_log_ratio(f"{outcome_name}_sd"),
        "log evidence": average_over_orders(compute_difference("log_evidence")),
        "probability": compute_difference("order_probabilities").max(axis=1),
        "log K1": compute_log_ratio("k1" if "k1" in expected else "r1"),
        "flag 8": (actual["flags"] ^ expected["flags"]) & Flag.POOR_FIT.value > 0,
    }
    if "vb" in expected:
        differences["vB"] = compute_difference("vb")
    if "k2_by_order" in expected:
        # Between them, K1 and k2 depend on every amplitude and rate of the draws.
        log_ratios = np.maximum(compute_log_ratio("k1_by_order"), compute_log_ratio("k2_by_order"))
        differences["log rate constants"] = average_over_orders(log_ratios)
    if "log_bayes_factor_t" in expected:
        differences["log Bayes factor"] = compute_difference("log_bayes_factor_t")
    return differences
