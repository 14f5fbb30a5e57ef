"""Figures of what a whole scan shares: the input, the mean TAC, the noise, motion and the prior."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from petfit.data.recording import BloodQuantity, Recording
from petfit.data.series import Series
from petfit.estimation.scan_parameters import ScanParameters
from petfit.inference.scan_analysis import ScanAnalysis
from petfit.models.kinetics.base import K1, KineticModel
from petfit.models.parameters import MAX_RATE
from petfit.models.priors.learned import LearnedPrior, draw_in_support
from petfit.numerics.arrays import Array, select_evenly_spaced
from petfit.preprocessing.blood.parent_fraction import MAX_PARENT_FRACTION
from petfit.qc.motion import MotionTrace
from petfit.report import plotting


class _Style(NamedTuple):
    """The legend label, colour and matplotlib format string of one series."""

    label: str
    colour: str
    line_format: str


_SAMPLE_STYLES = {
    BloodQuantity.WHOLE_BLOOD: _Style("Whole blood", plotting.WHOLE_BLOOD_COLOUR, "s"),
    BloodQuantity.PLASMA: _Style("Plasma", plotting.SECONDARY_COLOUR, "o"),
    BloodQuantity.INPUT: _Style("Input", plotting.PLASMA_COLOUR, "o"),
}
# By the labels of `InputModel.plotted_series`.
_INPUT_STYLES = {
    "Whole blood": _Style("Whole blood", plotting.WHOLE_BLOOD_COLOUR, ":"),
    "Input": _Style("Input", plotting.PLASMA_COLOUR, "-"),
}
# By `MotionTrace.source`.
_MOTION_STYLES = {
    "measured": _Style("Measured in the frames as given", plotting.TISSUE_COLOUR, "o-"),
    "corrected": _Style("Corrected by the preprocessing", plotting.SECONDARY_COLOUR, "o-"),
}
# The early panels end this long after the input's peak, which is enough to show the bolus.
_MINUTES_AFTER_PEAK = 3.0
# These keep small values from filling their axes and looking large.
_MIN_MOTION_AXIS_MM = 4.0
_MIN_RESIDUAL_AXIS_PERCENT = 3.0
# With this many samples or more, markers are made small so that they do not hide the line.
_DENSE_SAMPLE_COUNT = 200
# More points could not be distinguished, and would take much memory.
_MAX_PLOTTED_POINTS = 20_000
# More draws would saturate even the components of low weight, and take longer to plot.
_PRIOR_DRAW_COUNT = 2500


def plot_input_and_mean_tac(analysis: ScanAnalysis) -> Figure:
    """Plot the input, the mean TAC and its fit together, which reveals a wrong clock or unit."""
    parameters = analysis.parameters
    figure, (early_axes, full_axes) = plotting.make_panels(
        1, 2, 3.4, width_ratios=(2, 3), wspace=0.18
    )
    for axes in (early_axes, full_axes):
        _draw_input_and_mean_tac(axes, analysis)

    early_axes.set_xlim(0, _get_early_limit_minutes(parameters))
    delay_text = analysis.input_model.describe_delay(parameters.delay)
    title = f"Arrival, with the blood delayed by {delay_text}" if delay_text else "Arrival"
    plotting.set_title(early_axes, title)

    reference_peak = parameters.reference.tac.max() if parameters.reference else 0
    tissue_peak = max(parameters.mean_fit.tac.max(), reference_peak)
    full_axes.set(xlim=(0, parameters.frames.end[-1] / 60), ylim=(0, 1.3 * tissue_peak))
    plotting.set_title(full_axes, "Whole scan")
    full_axes.legend(loc="upper right", ncols=5, frameon=False, fontsize=9)
    return figure


def _draw_input_and_mean_tac(axes: Axes, analysis: ScanAnalysis) -> None:
    """Draw the input shifted by the delay, any reference TAC, and the mean TAC with its fit."""
    parameters = analysis.parameters
    for label, series in analysis.input_model.plotted_series.items():
        style = _INPUT_STYLES[label]
        minutes = _thin_points((series.time + parameters.delay) / 60)
        values = _thin_points(series.value)
        axes.plot(minutes, values, style.line_format, color=style.colour, label=style.label)
    frame_minutes = plotting.get_frame_minutes(parameters.frames)
    if parameters.reference:
        axes.plot(
            frame_minutes,
            parameters.reference.tac,
            "s-",
            color=plotting.REFERENCE_COLOUR,
            markersize=3,
            linewidth=1,
            label="Reference",
        )
    mean_fit = parameters.mean_fit
    colour = plotting.TISSUE_COLOUR
    axes.plot(frame_minutes, mean_fit.tac, "o", color=colour, markersize=4, label="Mean tissue")
    axes.plot(frame_minutes, mean_fit.predicted_tac, color=colour, linewidth=1, label="Fit")
    axes.set(xlabel="Minutes", ylabel=parameters.unit or "Activity")


def plot_blood_samples(parameters: ScanParameters, recordings: list[Recording]) -> Figure:
    """Plot the recorded blood samples and any parent fractions, with the curves made from them."""
    fraction_recordings = _select_recordings(recordings, BloodQuantity.PARENT_FRACTION)
    figure, panels = plotting.make_panels(1, 3 if fraction_recordings else 2, 3.4)
    early_axes, full_axes = panels[:2]
    for axes in (early_axes, full_axes):
        _draw_blood_samples(axes, parameters, recordings)

    early_axes.set_xlim(0, _get_early_limit_minutes(parameters))
    early_axes.legend(frameon=False, fontsize=9, loc="upper right")
    plotting.set_title(early_axes, "Peak")

    tracer = parameters.input_function.tracer
    end_minutes = parameters.frames.end[-1] / 60
    is_after_peak = tracer.time >= tracer.time[tracer.value.argmax()]
    tail_values = tracer.value[is_after_peak & (tracer.value > 0)]
    lower_limit = np.quantile(tail_values, 0.005) / 2
    full_axes.set(yscale="log", xlim=(0, 1.03 * end_minutes), ylim=(lower_limit, None))
    plotting.set_title(full_axes, "Whole scan, on a log scale")

    if fraction_recordings:
        fitted_fraction = parameters.input_function.parent_fraction
        _draw_parent_fraction(panels[2], fraction_recordings, fitted_fraction, end_minutes)
    return figure


def _draw_blood_samples(
    axes: Axes, parameters: ScanParameters, recordings: list[Recording]
) -> None:
    """Draw the activity samples in `recordings`, and the input function that the fit used."""
    for quantity, style in _SAMPLE_STYLES.items():
        selected = _select_recordings(recordings, quantity)
        if not selected:
            continue
        minutes = _thin_points(np.concatenate([recording.time / 60 for recording in selected]))
        values = _thin_points(
            np.concatenate([recording.columns[quantity] for recording in selected])
        )
        axes.plot(
            minutes,
            values,
            style.line_format,
            color=style.colour,
            markersize=3.5 if np.isfinite(values).sum() < _DENSE_SAMPLE_COUNT else 1.5,
            markerfacecolor="none",
            label=style.label,
        )
    tracer = parameters.input_function.tracer
    axes.plot(
        _thin_points(tracer.time / 60),
        _thin_points(tracer.value),
        color=plotting.PLASMA_COLOUR,
        linewidth=2,
        label="Input, as used",
    )
    axes.set(xlabel="Minutes", ylabel=parameters.unit or "Activity")


def _draw_parent_fraction(
    axes: Axes, recordings: list[Recording], fitted_fraction: Series | None, end_minutes: float
) -> None:
    """Draw the measured parent fractions, and any `fitted_fraction` from 0 to `end_minutes`."""
    for recording in recordings:
        fractions = recording.columns[BloodQuantity.PARENT_FRACTION]
        is_percentage = np.nanmax(fractions, initial=0) > MAX_PARENT_FRACTION
        if is_percentage:
            fractions = fractions / 100
        axes.plot(
            recording.time / 60, fractions, "o", color=plotting.SECONDARY_COLOUR, markersize=4
        )
    if fitted_fraction:
        seconds = np.linspace(0, 60 * end_minutes, 200)
        fractions = np.interp(seconds, fitted_fraction.time, fitted_fraction.value)
        axes.plot(seconds / 60, fractions, color=plotting.PLASMA_COLOUR, linewidth=2)
    axes.set(xlabel="Minutes", xlim=(0, 1.03 * end_minutes), ylim=(0, None))
    title = "Parent fraction, and the curve used" if fitted_fraction else "Parent fraction"
    plotting.set_title(axes, title)


def _select_recordings(recordings: list[Recording], quantity: BloodQuantity) -> list[Recording]:
    return [recording for recording in recordings if quantity in recording.columns]


def _thin_points(values: Array) -> Array:
    """Return at most `_MAX_PLOTTED_POINTS` evenly spaced elements of `values`."""
    return select_evenly_spaced(values, _MAX_PLOTTED_POINTS)


def _get_early_limit_minutes(parameters: ScanParameters) -> float:
    """Return the end of a plot of the input's peak: `_MINUTES_AFTER_PEAK` after that peak."""
    return parameters.input_function.peak_time / 60 + _MINUTES_AFTER_PEAK


def plot_residuals_and_noise(parameters: ScanParameters) -> Figure:
    """Plot the mean TAC's residuals and the relative noise SD against the frame number."""
    figure, (residual_axes, noise_axes) = plotting.make_panels(1, 2, 3.0, wspace=0.18)
    frame_numbers = np.flatnonzero(parameters.frame_mask) + 1
    mean_fit = parameters.mean_fit
    colour = plotting.TISSUE_COLOUR

    percent_residuals = 100 * (mean_fit.tac - mean_fit.predicted_tac) / mean_fit.tac.max()
    limit = max(1.1 * np.abs(percent_residuals).max(), _MIN_RESIDUAL_AXIS_PERCENT)
    residual_axes.bar(frame_numbers, percent_residuals, color=colour)
    residual_axes.axhline(0, color="black", linewidth=0.6)
    residual_axes.set(xlabel="Frame", ylabel="% of the curve's peak", ylim=(-limit, limit))
    plotting.set_title(residual_axes, "Residuals of the mean curve")

    noise_axes.plot(frame_numbers, parameters.relative_sd, "o-", color=colour, markersize=4)
    noise_axes.set(xlabel="Frame", ylabel="SD relative to the median frame", ylim=(0, None))
    plotting.set_title(noise_axes, f"Noise profile, from the {parameters.noise_source}")
    return figure


def plot_head_motion(parameters: ScanParameters, motions: list[MotionTrace]) -> Figure:
    """Plot each trace's displacement of the head, in mm, over the fitted frames."""
    figure, (axes,) = plotting.make_panels(1, 1, 2.4)
    minutes = plotting.get_frame_minutes(parameters.frames)
    for motion in motions:
        style = _MOTION_STYLES[motion.source]
        displacement = np.array(motion.displacement, float)[parameters.frame_mask]
        axes.plot(
            minutes,
            displacement,
            style.line_format,
            color=style.colour,
            markersize=4,
            label=style.label,
        )
    upper_limit = max(axes.get_ylim()[1], _MIN_MOTION_AXIS_MM)
    axes.set(xlabel="Minutes", ylabel="mm", ylim=(-0.1, upper_limit))
    axes.legend(frameon=False, fontsize=9, loc="upper left")
    plotting.set_title(axes, "Displacement of the head from its initial position")
    return figure


def plot_learned_prior(prior: LearnedPrior, model: KineticModel) -> Figure:
    """Plot the prior's weight for each order, and draws of the kinetics from its mixture."""
    figure, (weight_axes, k1_axes, fraction_axes) = plotting.make_panels(
        1, 3, 3.3, width_ratios=(2, 3, 3), wspace=0.3
    )
    rng = np.random.default_rng(0)
    main_name, main_index = model.main_component
    order_weights = np.zeros(len(model.orders) + 1)
    k1_draws = []
    for component in sorted(prior.mixture_components, key=lambda component: -component.weight):
        order = component.order
        draw_count = int(_PRIOR_DRAW_COUNT * component.weight) + 1
        draws = np.exp(draw_in_support(component, prior.slowest_rate, draw_count, rng))
        slowest_rates = draws[:, 0]
        amplitudes = draws[:, order:]
        k1 = amplitudes.sum(axis=1)
        colour = plotting.ORDER_COLOURS[order]
        for axes, values in ((k1_axes, k1), (fraction_axes, amplitudes[:, main_index] / k1)):
            axes.plot(slowest_rates, values, ".", alpha=0.5, color=colour, markersize=2)
        order_weights[order] += component.weight
        k1_draws.append(k1)

    labels = [
        plotting.format_tissue_count(order).replace(" ", "\n")
        for order in range(1, len(order_weights))
    ]
    weight_axes.bar(labels, 100 * order_weights[1:], color=plotting.ORDER_COLOURS[1:])
    weight_axes.set(ylabel="% of the prior", ylim=(0, 100))
    plotting.set_title(weight_axes, "Learned weight of each order")

    k1_label = "K$_1$, mL/cm³/min" if K1 in model.averages else "K$_1$ against the virtual input"
    _configure_rate_axes(k1_axes, k1_label, prior.slowest_rate)
    k1_axes.set_ylim(0, 1.3 * np.quantile(np.concatenate(k1_draws), 0.97))
    plotting.set_title(k1_axes, "Prior draws; the dashed line is the bound")

    _configure_rate_axes(fraction_axes, "Fraction of K$_1$", prior.slowest_rate)
    plotting.set_title(fraction_axes, f"Amplitude of the {main_name} component")
    return figure


def _configure_rate_axes(axes: Axes, y_label: str, min_rate: float) -> None:
    """Put the slowest rate on a logarithmic x axis, and mark the prior's bound on it."""
    axes.set(xlabel="Slowest rate, per minute", ylabel=y_label, xscale="log")
    axes.set_xlim(0.8 * min_rate, MAX_RATE)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.minorticks_off()
    axes.axvline(min_rate, color="black", linewidth=0.8, linestyle="--")
