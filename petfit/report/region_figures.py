"""Figures of a scan's regions: their outcomes, their fits, and their time stability."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from petfit.inference.batches import group_by_model
from petfit.inference.plan import FitPlan
from petfit.models.kinetics.base import Quantity
from petfit.models.kinetics.reference import BINDING
from petfit.numerics.arrays import Array, Maps
from petfit.report import plotting

# Enough for a whole atlas. Each region takes some milliseconds to plot.
MAX_PLOTTED_REGIONS = 120

_MAX_NAME_LENGTH = 26
_FIT_COLUMN_COUNT = 4
_DRAWS_PER_ORDER = 128  # for the posterior mean TAC
_MIN_RELATIVE_RESIDUAL_LIMIT = 0.02  # of the peak; keeps tiny residuals from looking large
_STABLE_CHANGE_PERCENT = 5


def plot_region_values(table: Maps, outcome: Quantity) -> Figure:
    """Plot each region's outcome and 90% interval, from a table with a `region` column of names."""
    table = {name: column[:MAX_PLOTTED_REGIONS] for name, column in table.items()}
    region_count = len(table["region"])
    figure, (axes,) = plotting.make_panels(1, 1, 1.3 + 0.19 * region_count, left=0.22)
    positions = np.arange(region_count)
    colours = np.where(table["flags"], plotting.WHOLE_BLOOD_COLOUR, plotting.TISSUE_COLOUR).tolist()
    axes.hlines(positions, table[f"{outcome.name}_lower"], table[f"{outcome.name}_upper"], colours)
    axes.scatter(table[outcome.name], positions, s=16, c=colours)
    labels = [name[:_MAX_NAME_LENGTH] for name in table["region"]]
    axes.set_yticks(positions, labels, fontsize=9, parse_math=False)
    axes.set(xlabel=plotting.format_axis_label(outcome), ylim=(region_count - 0.4, -0.6))
    plotting.set_title(axes, "Each region's value and 90% interval. Flagged regions are red.")
    return figure


def plot_region_fits(plan: FitPlan) -> Figure | None:
    """Refit the plan's regions, and plot each one's TAC, fit and residuals in a grid.

    Return None if no region has a usable TAC.
    """
    regional_plan = plan.regional_plan
    names = plan.region_names[:MAX_PLOTTED_REGIONS]
    grid_row_count = math.ceil(len(names) / _FIT_COLUMN_COUNT)
    figure = Figure(figsize=(plotting.FIGURE_WIDTH_INCHES, 1.9 * grid_row_count))
    # Each region is a unit square of one Axes, since a hundred Axes take many seconds to draw.
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, _FIT_COLUMN_COUNT), ylim=(-grid_row_count, 0))
    axes.set_axis_off()
    time = np.maximum(plan.parameters.frames.time, 0)
    scaled_time = np.sqrt(time / time[-1])
    options = regional_plan.context.sampler_options.derive(sampler="smc", effort=1.0, device="cpu")
    batch = regional_plan.batch.select(np.arange(len(names)))
    for group in group_by_model(regional_plan.context, batch):
        posteriors = group.sampler_input.sample_individually(options, _DRAWS_PER_ORDER)
        residuals = group.sampler_input.compute_residuals(posteriors)
        for index, tac, residual in zip(
            group.row_indices, group.measured_tacs, residuals, strict=True
        ):
            _draw_region_fit(axes, index, names[index], scaled_time, tac, residual)
    return figure if axes.lines else None


def _draw_region_fit(
    axes: Axes, cell_index: int, name: str, scaled_time: Array, tac: Array, residual: Array
) -> None:
    """Draw one region in its cell of the grid. `scaled_time` runs from 0 to 1."""
    grid_row, grid_column = divmod(cell_index, _FIT_COLUMN_COUNT)
    left = grid_column + 0.06
    bottom = -grid_row - 1
    x = left + 0.88 * scaled_time
    peak = np.abs(tac).max()

    tac_baseline = bottom + 0.3
    measured_y = tac_baseline + 0.53 * tac / peak
    predicted_y = tac_baseline + 0.53 * (tac - residual) / peak
    axes.plot(x, measured_y, "o", color=plotting.DATA_COLOUR, markersize=2.5)
    axes.plot(x, predicted_y, color=plotting.TISSUE_COLOUR, linewidth=1.2)

    residual_baseline = bottom + 0.16
    residual_limit = max(np.abs(residual).max(), _MIN_RELATIVE_RESIDUAL_LIMIT * peak)
    residual_y = residual_baseline + 0.1 * residual / residual_limit
    axes.vlines(x, residual_baseline, residual_y, plotting.WHOLE_BLOOD_COLOUR)

    label = f"{name[:_MAX_NAME_LENGTH]}, ±{residual_limit / peak:.0%}"
    axes.text(left, bottom + 0.88, label, fontsize=9, parse_math=False)


def plot_stability(table: Maps, outcome: Quantity) -> Figure:
    """Plot each region's outcome, and its change, against the durations in a stability table."""
    figure, (value_axes, change_axes) = plotting.make_panels(1, 2, 3.8, right=0.84, wspace=0.2)
    minutes = np.unique(table["minutes"])[::-1]
    by_region = {name: column.reshape(len(minutes), -1).T for name, column in table.items()}
    region_names = by_region["curve"][:, 0]
    has_legend = len(region_names) <= plotting.MAX_LABELLED_REGIONS
    for index, name in enumerate(region_names[:MAX_PLOTTED_REGIONS]):
        (line,) = value_axes.plot(minutes, by_region[outcome.name][index], ".-", linewidth=1)
        label = plotting.escape_legend_label(name)
        change_axes.plot(minutes, by_region["change"][index], ".-", linewidth=1, label=label)
        if has_legend:
            lower = by_region[f"{outcome.name}_lower"][index]
            upper = by_region[f"{outcome.name}_upper"][index]
            value_axes.fill_between(minutes, lower, upper, color=line.get_color(), alpha=0.12)
    x_label = "Scan duration, minutes"
    value_axes.set(xlabel=x_label, ylabel=plotting.format_axis_label(outcome))
    plotting.set_title(value_axes, "Each region, from shorter scans")

    is_flagged = table["flags"] > 0
    change_axes.plot(table["minutes"][is_flagged], table["change"][is_flagged], "kx", markersize=5)
    symbol = plotting.format_symbol(outcome)
    denominator = f"1 + {symbol}" if outcome == BINDING else symbol
    change_axes.set(xlabel=x_label, ylabel=f"% of {denominator}")
    change_axes.axhspan(-_STABLE_CHANGE_PERCENT, _STABLE_CHANGE_PERCENT, color=plotting.BAND_COLOUR)
    if has_legend:
        change_axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    plotting.set_title(change_axes, "Change from the whole scan")
    return figure
