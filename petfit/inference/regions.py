"""Results for each labelled region: the fit of its mean TAC, and statistics of its voxels."""

import numpy as np

from petfit.inference.batch_fit import fit_batch
from petfit.inference.plan import FitPlan
from petfit.numerics.arrays import Array, Maps
from petfit.qc.flags import Flag

# A region is flagged if motion affected a larger fraction of its voxels. A smaller one changes its
# mean by less than about 1%.
_MAX_MOVED_FRACTION = 0.1
_VOXEL_STATISTICS = ("mean", "sd", "q1", "median", "q3")


def make_region_table(plan: FitPlan, voxel_maps: Maps) -> Maps:
    """Fit each label's mean TAC, and summarise its voxels' outcomes and flags in `voxel_maps`.

    The result's columns have one row for each label that has voxels in the mask.
    """
    outcome_name = plan.settings.model.outcome.name
    rows_by_label = plan.tacs.group_rows_by_label()
    voxel_flags = [voxel_maps["flags"][rows] for rows in rows_by_label.values()]
    voxel_outcomes = [voxel_maps[outcome_name][rows] for rows in rows_by_label.values()]
    voxel_outcomes = [values[np.isfinite(values)] for values in voxel_outcomes]

    regional_maps = fit_batch(plan.regional_plan.context, plan.regional_plan.batch)
    moved_fractions = np.array([np.mean(flags & Flag.MOVED.value > 0) for flags in voxel_flags])
    regional_maps["flags"][moved_fractions > _MAX_MOVED_FRACTION] |= Flag.MOVED.value

    statistics = np.array([_compute_voxel_statistics(values) for values in voxel_outcomes])
    statistic_columns = {
        f"voxel_{outcome_name}_{name}": column
        for name, column in zip(_VOXEL_STATISTICS, statistics.T, strict=True)
    }
    return {
        "region": plan.region_names,
        "label": np.array(list(rows_by_label), int),
        "voxels": np.array([len(values) for values in voxel_outcomes]),
        **regional_maps,
        **statistic_columns,
        "voxels_flagged": np.array([np.count_nonzero(flags) for flags in voxel_flags]),
    }


def _compute_voxel_statistics(values: Array) -> list[float]:
    """Return the statistics that `_VOXEL_STATISTICS` names, or NaNs if there are no values."""
    if len(values) == 0:
        return [np.nan] * len(_VOXEL_STATISTICS)
    quartiles = np.quantile(values, [0.25, 0.5, 0.75])
    return [values.mean(dtype=float), values.std(dtype=float), *quartiles]
