"""The report of an occupancy or test-retest comparison, and its figure."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from petfit.analysis.comparison import Comparison
from petfit.inference.derived_outcomes import INTERVAL_Z
from petfit.report import plotting
from petfit.report.html import render_template

_LABELLED_OUTLIER_COUNT = 3  # where there are too many regions to label all
_MAX_LABEL_LENGTH = 20


class ComparisonPage(NamedTuple):
    """A comparison's page, and the figure that it embeds."""

    html: str
    png: bytes


def render_comparison(name: str, comparison: Comparison) -> ComparisonPage:
    """Render the page titled `name`, with a Lassen plot or else a Bland-Altman plot."""
    figure = _plot_occupancy(comparison) if comparison.occupancy else _plot_bland_altman(comparison)
    png = plotting.encode_figure(figure, "png")
    html = render_template(
        "comparison.html",
        name=name,
        comparison=comparison,
        warnings=[diagnostic.format_message() for diagnostic in comparison.diagnostics],
        outcome=comparison.scans[0].outcome,
        figure=plotting.make_data_url(png),
    )
    return ComparisonPage(html, png)


def _plot_occupancy(comparison: Comparison) -> Figure:
    """Plot the Lassen plot beside the standardised residuals of the joint fit."""
    figure, (lassen_axes, residual_axes) = plotting.make_panels(1, 2, 4.4, width_ratios=(3, 2))
    _draw_lassen_plot(lassen_axes, comparison)
    _draw_occupancy_residuals(residual_axes, comparison)
    return figure


def _draw_lassen_plot(axes: Axes, comparison: Comparison) -> None:
    """Draw baseline minus blocked against baseline, with the joint fit's and Lassen's lines."""
    (row,) = comparison.rows
    baseline, blocked = comparison.stack_pairs()[:, 0]
    baseline_sd, blocked_sd = comparison.sds[:, 0]
    axes.errorbar(
        baseline,
        baseline - blocked,
        yerr=INTERVAL_Z * np.hypot(baseline_sd, blocked_sd),
        xerr=INTERVAL_Z * baseline_sd,
        fmt="o",
        color=plotting.TISSUE_COLOUR,
        markersize=4,
        elinewidth=0.5,
    )
    x_limits = np.array([min(0, baseline.min()), 1.08 * baseline.max()])
    axes.plot(
        x_limits,
        row["occupancy"] * (x_limits - (row["vnd"] or 0)),
        color=plotting.WHOLE_BLOOD_COLOUR,
        label=f"Joint fit: {row['occupancy']:.0%}",
    )
    axes.plot(
        x_limits,
        row["lassen_occupancy"] * (x_limits - (row["lassen_vnd"] or 0)),
        "k--",
        linewidth=1,
        label=f"Lassen regression: {row['lassen_occupancy']:.0%}",
    )
    axes.axhline(0, color=plotting.ZERO_LINE_COLOUR, linewidth=0.6)
    outcome_label = plotting.format_axis_label(comparison.scans[0].outcome)
    axes.set(xlabel=f"Baseline {outcome_label}", ylabel="Baseline minus blocked")
    axes.legend(frameon=False, loc="upper left")
    plotting.set_title(axes, "Lassen plot, with 90% intervals")


def _draw_occupancy_residuals(axes: Axes, comparison: Comparison) -> None:
    """Draw each region's standardised residual against its baseline value, with region names."""
    assert comparison.occupancy is not None
    residuals = comparison.occupancy.residuals
    baseline = comparison.stack_pairs()[0, 0]
    region_names = comparison.scans[0].region_names
    axes.plot(baseline, residuals, "o", color=plotting.TISSUE_COLOUR, markersize=4)
    labelled_indices = np.argsort(-np.abs(residuals))
    if len(baseline) > plotting.MAX_LABELLED_REGIONS:
        labelled_indices = labelled_indices[:_LABELLED_OUTLIER_COUNT]
    for index in labelled_indices:
        axes.annotate(
            region_names[index][:_MAX_LABEL_LENGTH],
            xy=(baseline[index], residuals[index]),
            xytext=(4, 3),
            textcoords="offset points",
            fontsize=8,
            parse_math=False,
        )
    axes.axhspan(-2, 2, color=plotting.BAND_COLOUR)
    symbol = plotting.format_symbol(comparison.scans[0].outcome)
    axes.set(xlabel=f"Baseline {symbol}", ylabel="Standardised residual", xmargin=0.25)
    plotting.set_title(axes, "Blocked value minus the joint fit")


def _plot_bland_altman(comparison: Comparison) -> Figure:
    first, second = comparison.stack_pairs()
    means = (first + second) / 2
    differences = second - first
    region_names = comparison.scans[0].region_names
    figure, (axes,) = plotting.make_panels(1, 1, 4.6, right=0.8)
    if len(region_names) <= plotting.MAX_LABELLED_REGIONS:
        labels = [plotting.escape_legend_label(name) for name in region_names]
        axes.plot(means, differences, "o", markersize=4, label=labels)
    else:
        axes.plot(means.ravel(), differences.ravel(), "o", markersize=3, alpha=0.5)
    finite_differences = differences[np.isfinite(differences)]
    if len(finite_differences) > 1:
        bias = finite_differences.mean()
        half_width = ndtri(0.975) * finite_differences.std(ddof=1)
        axes.axhline(bias, color="black", linewidth=0.9, label="Mean difference")
        for limit, label in (
            (bias + half_width, "95% limits of agreement"),
            (bias - half_width, ""),
        ):
            axes.axhline(limit, color="black", linestyle="--", linewidth=0.9, label=label)
    outcome_label = plotting.format_axis_label(comparison.scans[0].outcome)
    axes.set(xlabel=f"Mean of both scans' {outcome_label}", ylabel="Second minus first")
    axes.legend(frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1))
    plotting.set_title(axes, "Bland-Altman plot, with a point for each pair and region")
    return figure
