"""SIMD types and operations: sixteen float32 values, or lanes, that undergo the same arithmetic.

Kernels read as scalar formulas for one particle and run on sixteen. A comparison of `Lanes` gives a
mask, for `where`. `Rows` is a pointer to consecutive `Lanes`.

The numpy bodies here define each function, and are what numba's CUDA simulator runs. Compiled
kernels use the versions in `lowering.py`, which check no bounds and never promote to float64.
"""

from typing import Any

import numpy as np

from petfit.numerics.arrays import Array

LANES = 16
# The fraction of the CPU's frame capacity that a GPU gets, since each thread's stack holds a copy.
GPU_FRAME_FRACTION = 13 / 63

# These are numba types in compiled code and arrays or scalars in Python, so mypy cannot check them.
Lanes = Any
Rows = Any


class _LaneArray(np.ndarray):
    """An array with a number's value semantics: `x += y` rebinds `x` and modifies nothing."""

    def _decline_in_place(self, other: object) -> Any:
        """Return NotImplemented, so that Python evaluates `x += y` as `x = x + y`."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __iand__ = _decline_in_place


class _RowView:
    """The Python implementation of `Rows`. Reading a row copies it, as loading a register does."""

    def __init__(self, values: Array) -> None:
        """View `values` as rows of LANES elements, dropping any incomplete last row."""
        row_count = values.size // LANES
        self.values = values.reshape(-1)[: row_count * LANES].reshape(-1, LANES)

    def __getitem__(self, row: int) -> Lanes:
        return self.values[row].copy().view(_LaneArray)

    def __setitem__(self, row: int, value: Lanes) -> None:
        self.values[row] = value


def view_rows(array: Array) -> Rows:
    """Return a writable view of a C-contiguous float32 array, with sixteen values in each row."""
    return _RowView(np.asarray(array))


def allocate_scratch(row_count: int) -> Rows:
    """Allocate uninitialised rows on the stack, which are valid until the calling kernel returns.

    `row_count` must be a compile-time constant.
    """
    return _RowView(np.full(row_count * LANES, np.nan, np.float32))


def allocate_frame_scratch(row_count: int) -> Rows:
    """Allocate scratch rows whose constant `row_count` is proportional to the frame capacity.

    A GPU accepts fewer frames, so it gets only `GPU_FRAME_FRACTION` of the rows.
    """
    return allocate_scratch(row_count)


def skip_rows(source: Rows, row_count: int) -> Rows:
    """Return a view of `source` without its first `row_count` rows."""
    return _RowView(source.values[row_count:])


def splat(x: Any) -> Lanes:
    """Broadcast the scalar `x` to every lane.

    In Python, `x` may also be any array whose last axis is the lanes, so numpy can run a kernel.
    """
    return (np.asarray(x, np.float32) + np.zeros(LANES, np.float32)).view(_LaneArray)


def get_lane_indices() -> Lanes:
    """Return each lane's index, 0 to 15, as a float."""
    return splat(range(LANES))


def where(mask: Lanes, a: Lanes, b: Lanes) -> Lanes:
    """Select `a` in the lanes where `mask` is true, and `b` in the others."""
    return splat(np.where(mask, a, b))


def maximum(a: Lanes, b: Lanes) -> Lanes:
    """Return the larger of `a` and `b` in each lane, and `b` where either is NaN."""
    return where(a > b, a, b)


def minimum(a: Lanes, b: Lanes) -> Lanes:
    """Return the smaller of `a` and `b` in each lane, and `b` where either is NaN."""
    return where(a < b, a, b)


def sqrt(x: Lanes) -> Lanes:
    """Return the square root of each lane."""
    return np.sqrt(splat(x))


def floor(x: Lanes) -> Lanes:
    """Round each lane down to an integer, which is returned as a float."""
    return np.floor(splat(x))


def exponent(x: Lanes) -> Lanes:
    """Return the binary exponent of positive `x`, so that x = mantissa(x) * 2 ** exponent(x)."""
    return splat(np.frexp(np.asarray(x))[1] - 1)


def mantissa(x: Lanes) -> Lanes:
    """Return the binary mantissa of positive `x`, in [1, 2)."""
    return splat(2 * np.frexp(np.asarray(x))[0])


def power_of_two(n: Lanes) -> Lanes:
    """Return 2 ** n in each lane. `n` must be integer-valued."""
    return np.exp2(splat(n))


def reduce_sum(x: Lanes) -> float:
    """Return the sum of the lanes, as a float32 scalar."""
    return np.asarray(x).sum()


def reduce_max(x: Lanes) -> float:
    """Return the largest lane that is not NaN, as a float32 scalar."""
    return np.fmax.reduce(np.asarray(x))


def reduce_any(mask: Lanes) -> bool:
    """Return whether `mask` is true in any lane."""
    return bool(np.asarray(mask).any())


def allocate_aligned_zeros(*shape: int) -> Array:
    """Return a zeroed float32 array that is aligned so that no row of lanes spans two cache lines.

    This is for Python callers, and is not available in kernels.
    """
    size = int(np.prod(shape))
    buffer = np.zeros(size + LANES, np.float32)
    start = -(buffer.ctypes.data // buffer.itemsize) % LANES
    return buffer[start : start + size].reshape(shape)
