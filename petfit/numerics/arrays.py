"""The array types used in annotations, and small helpers for numpy."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

Array = NDArray[Any]
# Result arrays by name. Each has one row per TAC.
type Maps = dict[str, Array]

# The number of voxels that represent a whole scan. The standard error of their mean is under 1% of
# one voxel's noise.
MAX_SAMPLE_SIZE = 20_000
# A longer list would obscure the message that contains it.
_MAX_LISTED_RANGES = 20


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context manager within which BLAS uses one thread.

    More threads would compete with the workers, and could change the last digit of a sum.
    """
    return threadpool_limits(1)


def unmask_values(values: Array, mask: Array) -> Array:
    """Put the rows of `values` at the true elements of `mask`, with zeros elsewhere.

    `values` has shape (true_count, ...), and the result has shape (*mask.shape, ...).
    """
    volume = np.zeros(mask.shape + values.shape[1:], values.dtype)
    volume[mask] = values
    return volume


def select_evenly_spaced(values: Array, max_count: int) -> Array:
    """Return at most `max_count` rows of `values`, evenly spaced from the first to the last."""
    count = min(len(values), max_count)
    return values[np.linspace(0, len(values) - 1, count).astype(int)]


def make_block_slices(row_count: int, block_size: int = MAX_SAMPLE_SIZE) -> list[slice]:
    """Split `row_count` rows into consecutive slices of at most `block_size` rows.

    Processing one block at a time keeps temporary arrays small.
    """
    return [slice(start, start + block_size) for start in range(0, row_count, block_size)]


def round_mantissa(values: Array, bit_count: int) -> Array:
    """Round `values` to `bit_count` significant bits.

    A sampler's draws depend on every digit of its data. Estimates made from the draws are the same
    in another activity unit only if the digits that the conversion alters are dropped first.
    """
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.round(np.ldexp(mantissa, bit_count)), exponent - bit_count)


def format_ranges(integers: Array | tuple[int, ...]) -> str:
    """Format `integers` for a message, with consecutive ones as ranges, as in "3,7-9"."""
    ordered = np.unique(integers)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    text = ",".join(ranges[:_MAX_LISTED_RANGES])
    return f"{text} and more" if len(ranges) > _MAX_LISTED_RANGES else text


def flatten_order_columns(maps: Maps) -> Maps:
    """Split each array of shape (row_count, order_count) into columns NAME_1, NAME_2 and so on.

    One-dimensional arrays are returned unchanged.
    """
    columns: Maps = {}
    for name, values in maps.items():
        if values.ndim == 1:
            columns[name] = values
        else:
            columns |= {f"{name}_{order}": column for order, column in enumerate(values.T, start=1)}
    return columns
