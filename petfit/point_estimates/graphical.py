"""Logan's and Patlak's plots and Ichise's MA1, from the frames after the time of equilibrium, t*.

    Logan:  int C / C = V_D int Cp / C + b
    MA1:    C = g1 int Cp + g2 int C,    V_D = -g1 / g2
    Patlak: C / Cp = Ki int Cp / Cp + b

Each is a linear regression on two columns. The plots are unweighted, as they are usually run.
"""

import math
from typing import NamedTuple

import numpy as np

from petfit.config.settings import Settings
from petfit.data.frames import Frames
from petfit.errors import InputError
from petfit.jit.compiler import kernel
from petfit.numerics.arrays import Array

# No plot is linear after so few seconds, so a t* up to this was probably given in minutes.
_MAX_IMPLAUSIBLE_START_SECONDS = 90.0
# A plot is linear from the first frame after which no point deviates from the line by this
# fraction. The conventional 0.1 suits one region's noise, and would start a scan's smooth mean TAC
# too early.
_MAX_RELATIVE_DEVIATION = 0.03
_MIN_LINEAR_POINT_COUNT = 4
_MIN_LATE_FRAME_COUNT = 3  # one more than the regression's parameters


class _NormalEquations(NamedTuple):
    """The weighted sums of products for the regression of y on two columns, a and b."""

    aa: float
    ab: float
    bb: float
    ay: float
    by: float


def choose_start_time(
    mean_tac: Array, input_tac: Array, frames: Frames, settings: Settings
) -> float:
    """Return t* in seconds: as given, a third of the scan, or where the plot becomes linear.

    `settings.graphical_start` decides which. `mean_tac` is the scan's, and `input_tac` holds the
    frame values of the plasma or of the reference tissue.
    """
    start = settings.graphical_start
    if start == "auto":
        return float(frames.end[-1] / 3)
    if start == "linear":
        is_logan = "logan" in settings.model.linear_methods
        return _find_linear_start(mean_tac, input_tac, frames, is_logan)
    if 0 < start <= _MAX_IMPLAUSIBLE_START_SECONDS < frames.end[-1] / 10:
        raise InputError(f"t* is {start:g} s, so it may be in minutes. Give seconds.")
    return start


def _find_linear_start(mean_tac: Array, input_tac: Array, frames: Frames, is_logan: bool) -> float:
    """Return the start of the first frame from which the Logan or Patlak plot is a line.

    If there is none, it returns the start of the last `_MIN_LINEAR_POINT_COUNT` frames.
    """
    integral, input_integral = np.array([mean_tac, input_tac]) @ make_integration_matrix(frames).T
    with np.errstate(all="ignore"):
        if is_logan:
            x, y = np.array([input_integral, integral]) / mean_tac
        else:
            x, y = np.array([input_integral, mean_tac]) / input_tac
    first_index = int(np.argmax((mean_tac > mean_tac.max() / 4) & (input_tac > 0)))
    last_index = len(frames) - _MIN_LINEAR_POINT_COUNT
    linear_indices = (j for j in range(first_index, last_index) if _is_linear(x[j:], y[j:]))
    return float(frames.start[next(linear_indices, last_index)])


def _is_linear(x: Array, y: Array) -> bool:
    """Return whether every `y` is within `_MAX_RELATIVE_DEVIATION` of the regression line on `x`.

    The result is False if any value is not finite.
    """
    if not np.isfinite([x, y]).all():
        return False
    deviations = np.abs(np.polyval(np.polyfit(x, y, 1), x) - y)
    return bool(np.all(deviations <= _MAX_RELATIVE_DEVIATION * np.abs(y)))


def select_late_frames(frames: Frames, start_time: float) -> Array:
    """Return a mask of the frames that start at or after `start_time`, in seconds.

    Raises:
        InputError: There are too few of them for a regression.
    """
    late_mask = frames.start >= start_time
    if late_mask.sum() < _MIN_LATE_FRAME_COUNT:
        raise InputError(
            f"the graphical methods need three frames after {start_time:g} s, but there are "
            f"{late_mask.sum()}. Give an earlier --t-star."
        )
    return late_mask


def make_integration_matrix(frames: Frames) -> Array:
    """Return the square matrix that maps a TAC to its running integral, in activity times minutes.

    Each row integrates from time 0 to its frame's `time`. A frame mean gives its own frame's area
    exactly. Gaps, and values at frame ends, are joined by straight lines that start from zero.
    """
    identity = np.eye(len(frames))
    adjacent_sum = identity + np.eye(len(frames), k=-1)
    if frames.is_sampled_at_end:
        return np.cumsum(np.diff(frames.end, prepend=0)[:, None] * adjacent_sum / 120, axis=0)
    gaps = frames.start - np.append(0, frames.end[:-1])
    frame_areas = frames.duration[:, None] * identity
    up_to_frame_end = np.cumsum(gaps[:, None] * adjacent_sum / 2 + frame_areas, axis=0)
    return (up_to_frame_end - frame_areas / 2) / 60


def fit_patlak(tacs: Array, plasma: Array, plasma_integral: Array) -> Array:
    """Return the slope of each TAC's Patlak plot, Ki, or NaN if `plasma` is not all positive.

    `tacs` has shape (row_count, late_frame_count), and `plasma_integral` counts minutes.
    """
    if plasma.min() <= 0:
        return np.full(len(tacs), np.nan)
    normalised_time = plasma_integral / plasma
    centred_time = normalised_time - normalised_time.mean()
    return (tacs / plasma) @ centred_time / (centred_time @ centred_time)


@kernel
def fit_logan(tac: Array, tac_integral: Array, plasma_integral: Array) -> float:
    """Return V_D as the slope of one TAC's Logan plot, from its late frames that are positive.

    All three arrays have shape (late_frame_count,). With under two such frames, V_D is NaN.
    """
    sums = _NormalEquations(0.0, 0.0, 0.0, 0.0, 0.0)
    for j in range(len(tac)):
        if tac[j] > 0:
            sums = _add_point(sums, plasma_integral[j] / tac[j], 1.0, tac_integral[j] / tac[j], 1.0)
    point_count = sums.bb
    return _solve_normal_equations(sums)[0] if point_count > 1 else math.nan


@kernel
def fit_ma1(tac: Array, tac_integral: Array, plasma_integral: Array, weights: Array) -> float:
    """Return V_D of one TAC by Ichise's multilinear analysis, MA1.

    All four arrays have shape (late_frame_count,).
    """
    sums = _NormalEquations(0.0, 0.0, 0.0, 0.0, 0.0)
    for j in range(len(tac)):
        sums = _add_point(sums, plasma_integral[j], tac_integral[j], tac[j], weights[j])
    g1, g2 = _solve_normal_equations(sums)
    return -g1 / g2


@kernel
def _add_point(
    sums: _NormalEquations, a: float, b: float, y: float, weight: float
) -> _NormalEquations:
    """Return `sums` with one weighted observation added, for regressing `y` on `a` and `b`."""
    return _NormalEquations(
        sums.aa + weight * a * a,
        sums.ab + weight * a * b,
        sums.bb + weight * b * b,
        sums.ay + weight * a * y,
        sums.by + weight * b * y,
    )


@kernel
def _solve_normal_equations(sums: _NormalEquations) -> tuple[float, float]:
    """Return the coefficients of a and of b."""
    aa, ab, bb, ay, by = sums
    determinant = aa * bb - ab * ab
    return (ay * bb - by * ab) / determinant, (by * aa - ay * ab) / determinant
