"""Mean-preserving interpolation: a continuous curve from its means over time bins.

The cumulative integral F(t_j) = sum over i <= j of mean_i * duration_i is known exactly at the
bins' edges. A spline is passed through those points, and its derivative F' is the curve, which
therefore has the given mean in every bin. This is the histospline of Boneva, Kendall and Stefanov
(1971). The curve is assumed to start from zero, at time 0 or later.
"""

from typing import NamedTuple

import numpy as np

from petfit.numerics.arrays import Array

# Linear interpolation between this many points changes a bin's mean by under 0.05% of the peak.
_POINTS_PER_BIN = 8
# Midpoint-rule nodes for the mean over a gap.
_POINTS_PER_GAP = 16
# If the first bin's mean exceeds this fraction of the peak, the curve began to rise before it.
_ONSET_PEAK_FRACTION = 0.25
# Below this fraction of the peak, the arcsinh transform is about linear; above it, logarithmic.
_ARCSINH_PEAK_FRACTION = 0.02


class TimeBins(NamedTuple):
    """Intervals in ascending order, which may have gaps between them. Shapes are (bin_count,)."""

    start: Array
    end: Array
    time: Array  # the time that each bin's value represents, usually its midpoint
    gap_tolerance: float  # bins that are no further apart than this count as contiguous


class InterpolatedCurve(NamedTuple):
    """A curve and its derivative on a fine grid, which is the first axis of each array."""

    time: Array
    value: Array
    slope: Array  # per unit of time


def interpolate_bin_means(
    bins: TimeBins, means: Array, is_non_negative: bool = False
) -> InterpolatedCurve:
    """Return a continuous curve whose mean over each of `bins` equals `means`.

    Args:
        bins: The intervals over which the means were taken.
        means: Shape (bin_count, ...). Further axes are interpolated independently.
        is_non_negative: Whether to use a monotone (PCHIP) spline. The default cubic spline is
            smoother, but undershoots zero beside a sharp peak.
    """
    from scipy.interpolate import CubicSpline, PchipInterpolator  # slow to import

    edges, contiguous_means = _fill_gaps(bins, means)
    integral = np.cumsum((contiguous_means.T * np.diff(edges)).T, axis=0)
    integral = np.concatenate([np.zeros_like(integral[:1]), integral])
    if is_non_negative:
        spline = PchipInterpolator(edges, np.maximum.accumulate(integral))
    else:
        spline = CubicSpline(edges, integral, bc_type=((1, integral[0]), "not-a-knot"))
    fractional_indices = np.arange(_POINTS_PER_BIN * (len(edges) - 1) + 1) / _POINTS_PER_BIN
    time = np.interp(fractional_indices, np.arange(len(edges)), edges)
    return InterpolatedCurve(time, value=spline(time, 1), slope=spline(time, 2))


def _fill_gaps(bins: TimeBins, means: Array) -> tuple[Array, Array]:
    """Return the edges and means of contiguous bins.

    A bin is added for each gap, and one from time 0 if the curve rose before the first bin.
    """
    edges = [bins.start[0]]
    contiguous_means = []
    first_curve = means.reshape(len(means), -1)[:, 0]
    starts_late = bins.start[0] > bins.gap_tolerance
    if starts_late and first_curve[0] > _ONSET_PEAK_FRACTION * first_curve.max():
        # The ratio of the two bins' means, for a linear rise from zero at time 0.
        mean_ratio = bins.start[0] / (bins.start[0] + bins.end[0])
        edges = [0.0, bins.start[0]]
        contiguous_means = [mean_ratio * means[0]]
    for start, end, mean in zip(bins.start, bins.end, means, strict=True):
        if start > edges[-1] + bins.gap_tolerance:
            contiguous_means.append(_estimate_gap_mean(bins.time, means, edges[-1], start))
            edges.append(start)
        contiguous_means.append(mean)
        edges.append(end)
    return np.array(edges), np.array(contiguous_means)


def _estimate_gap_mean(time: Array, means: Array, gap_start: float, gap_end: float) -> Array:
    """Return the mean from `gap_start` to `gap_end` of a curve through `means` at `time`.

    A decaying curve is nearly straight on a logarithmic scale. The arcsinh transform extends that
    scale to values that noise has made zero or negative.
    """
    from scipy.interpolate import PchipInterpolator  # slow to import

    scale = _ARCSINH_PEAK_FRACTION * np.abs(means).max()
    nodes = gap_start + (gap_end - gap_start) * (np.arange(_POINTS_PER_GAP) + 0.5) / _POINTS_PER_GAP
    transformed_curve = PchipInterpolator(time, np.arcsinh(means / scale))
    return scale * np.sinh(transformed_curve(nodes)).mean(axis=0)
