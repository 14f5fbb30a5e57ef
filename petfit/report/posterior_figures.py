"""Figures of single TACs with their posteriors."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from petfit.data.frames import Frames
from petfit.inference.inspection import VoxelPosterior
from petfit.models.parameters import OUTCOME
from petfit.numerics.arrays import Array
from petfit.report import plotting

_BAND_QUANTILES = (0.05, 0.5, 0.95)  # the median and the 90% interval, as in the maps
_TICK_MINUTES = (0.2, 1, 5, 15, 30, 60, 90, 120, 180, 360, 720)  # spaced for a square-root scale
_EXAMPLE_COLUMN_COUNT = 3
_HISTOGRAM_BIN_COUNT = 40
_HISTOGRAM_RANGE_QUANTILES = (0.002, 0.995)


def plot_example_fits(
    posteriors_by_title: dict[str, VoxelPosterior], frames: Frames, unit: str | None
) -> Figure:
    """Plot each TAC in its own panel, with its model-averaged fit and 90% credible band.

    `frames` are the fitted frames, and `unit` is that of the activity, if it is known.
    """
    row_count = math.ceil(len(posteriors_by_title) / _EXAMPLE_COLUMN_COUNT)
    figure, panels = plotting.make_panels(row_count, _EXAMPLE_COLUMN_COUNT, 3.0)
    minutes = plotting.get_frame_minutes(frames)
    for axes, (title, posterior) in zip(panels, posteriors_by_title.items(), strict=False):
        _draw_measured_tac(axes, minutes, posterior.measured_tac, unit)
        predicted_tacs = posterior.mix_orders(posterior.predicted_tacs)
        _draw_credible_band(axes, minutes, predicted_tacs, plotting.TISSUE_COLOUR)
        plotting.set_title(axes, title)
    for axes in panels[len(posteriors_by_title) :]:
        axes.set_visible(False)
    return figure


def plot_voxel_posterior(
    name: str, posterior: VoxelPosterior, frames: Frames, unit: str | None
) -> Figure:
    """Plot one TAC with each order's fit, its residuals, and the posterior of the outcome.

    `frames` are the fitted frames, and `unit` is that of the activity, if it is known.
    """
    figure, (fit_axes, residual_axes, outcome_axes) = plotting.make_panels(
        1, 3, 4.0, width_ratios=(4, 3, 3)
    )
    minutes = plotting.get_frame_minutes(frames)
    frame_numbers = np.arange(1, len(minutes) + 1)
    _draw_measured_tac(fit_axes, minutes, posterior.measured_tac, unit)
    for order, predicted_tacs in enumerate(posterior.predicted_tacs, start=1):
        colour = plotting.ORDER_COLOURS[order]
        probability = posterior.results["order_probabilities"][order - 1]
        label = f"{plotting.format_tissue_count(order)}: {probability:.1%}"
        _draw_credible_band(fit_axes, minutes, predicted_tacs, colour, label)
        residuals = posterior.measured_tac - np.median(predicted_tacs, axis=0)
        standardised = residuals / posterior.noise_scale
        residual_axes.plot(frame_numbers, standardised, ".-", color=colour, linewidth=0.8)
    fit_axes.legend(fontsize=9, framealpha=0.9)
    plotting.set_title(fit_axes, f"{name}\nEach order's fit, with its 90% credible band")
    residual_axes.axhline(0, color="black", linewidth=0.6)
    residual_axes.set(xlabel="Fitted frame", ylabel="Residual divided by the noise scale")
    plotting.set_title(residual_axes, "Residuals")
    _draw_outcome_histogram(outcome_axes, posterior)
    return figure


def _draw_measured_tac(axes: Axes, minutes: Array, tac: Array, unit: str | None) -> None:
    """Draw `tac` as points, and set up the axes with a square-root time scale."""
    axes.plot(minutes, tac, "o", color=plotting.DATA_COLOUR, markersize=3, zorder=3, label="Data")
    # A square-root scale spreads out the first few minutes, in which half of the frames lie.
    axes.set_xscale("function", functions=(lambda x: np.sqrt(np.maximum(x, 0)), np.square))
    x_limit = 1.1 * minutes[-1]
    axes.set_xticks([tick for tick in _TICK_MINUTES if minutes[-1] / 100 < tick < x_limit])
    axes.set(xlabel="Minutes, on a square-root scale", ylabel=unit or "Activity", xlim=(0, x_limit))
    axes.axhline(0, color=plotting.ZERO_LINE_COLOUR, linewidth=0.6, zorder=0)


def _draw_credible_band(
    axes: Axes, minutes: Array, predicted_tacs: Array, colour: str, label: str = ""
) -> None:
    """Draw the pointwise median and 90% band of TACs of shape (draw_count, frame_count)."""
    lower, median, upper = np.quantile(predicted_tacs, _BAND_QUANTILES, axis=0)
    axes.fill_between(minutes, lower, upper, color=colour, alpha=0.3, linewidth=0)
    axes.plot(minutes, median, color=colour, linewidth=1.3, label=label)


def _draw_outcome_histogram(axes: Axes, posterior: VoxelPosterior) -> None:
    """Draw the outcome's posterior, stacked by order, with its estimate and 90% interval."""
    outcome = posterior.model.outcome
    draws_by_order = [draws[OUTCOME] for draws in posterior.draws]
    low, high = np.quantile(posterior.mix_orders(draws_by_order), _HISTOGRAM_RANGE_QUANTILES)
    bin_edges = np.linspace(low, high + 1e-9, _HISTOGRAM_BIN_COUNT + 1)
    weights = [
        np.full(len(draws), probability)
        for draws, probability in zip(draws_by_order, posterior.order_probabilities, strict=True)
    ]
    axes.hist(
        draws_by_order,
        bin_edges.tolist(),
        weights=weights,
        color=plotting.ORDER_COLOURS[1 : len(draws_by_order) + 1],
        histtype="stepfilled",
        stacked=True,
    )
    value = float(posterior.results[outcome.name])
    lower = float(posterior.results[f"{outcome.name}_lower"])
    upper = float(posterior.results[f"{outcome.name}_upper"])
    for x, line_style in ((lower, ":"), (value, "-"), (upper, ":")):
        axes.axvline(x, color="black", linestyle=line_style, linewidth=1)
    axes.set(xlabel=plotting.format_axis_label(outcome), yticks=[])
    estimate_text = f"{value:.3g}; 90% from {lower:.3g} to {upper:.3g}"
    plotting.set_title(axes, f"Posterior, stacked by order\n{estimate_text}")
