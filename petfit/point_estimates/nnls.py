"""Non-negative least squares, by the active-set method of Lawson and Hanson (1974)."""

import math
from typing import NamedTuple

import numpy as np

from petfit.jit.compiler import kernel
from petfit.numerics.arrays import Array

# A spectrum seldom needs more than five columns.
_MAX_ACTIVE_COLUMNS = 16
# Relative to the data's norm. A column with a smaller gradient would enter the active set on
# rounding error, and could cycle.
_GRADIENT_TOLERANCE = 1e-10
_MAX_ITERATIONS_PER_COLUMN = 3  # Lawson and Hanson's limit


class NnlsWorkspace(NamedTuple):
    """The solution and the scratch arrays of `solve_nnls`, since kernels cannot allocate."""

    coefficients: Array  # the solution, with one value for each column
    gradient: Array
    active_indices: Array  # of the columns whose coefficients may be positive
    # Each row is an orthogonalised column, followed by the combination of active columns that was
    # subtracted from it. The last row is thus the residual, followed by the unconstrained solution.
    factorisation: Array


def allocate_nnls_workspace(row_count: int, column_count: int) -> NnlsWorkspace:
    """Return a workspace for a design matrix of shape (row_count, column_count)."""
    return NnlsWorkspace(
        coefficients=np.zeros(column_count),
        gradient=np.zeros(column_count),
        active_indices=np.zeros(_MAX_ACTIVE_COLUMNS + 1, np.int64),
        factorisation=np.zeros((_MAX_ACTIVE_COLUMNS + 1, row_count + _MAX_ACTIVE_COLUMNS)),
    )


@kernel
def solve_nnls(design: Array, data: Array, workspace: NnlsWorkspace) -> None:
    """Set `workspace.coefficients` to the x >= 0 that minimises the norm of design @ x - data.

    `design` has shape (len(data), column_count), and columns of unit length.
    """
    coefficients, gradient = workspace.coefficients, workspace.gradient
    residual = workspace.factorisation[_MAX_ACTIVE_COLUMNS]
    row_count, column_count = len(data), len(coefficients)
    for k in range(column_count):
        coefficients[k] = 0.0
    active_count = 0
    _solve_active_set(design, data, active_count, workspace)
    tolerance = _GRADIENT_TOLERANCE * math.sqrt(_dot(data, data, row_count))
    for _ in range(_MAX_ITERATIONS_PER_COLUMN * column_count):
        for k in range(column_count):
            gradient[k] = 0.0
        for j in range(row_count):
            row_residual, row = residual[j], design[j]
            for k in range(column_count):
                gradient[k] += row_residual * row[k]
        best_index, best_gradient = -1, tolerance
        for k in range(column_count):
            if gradient[k] > best_gradient and coefficients[k] == 0:
                best_index, best_gradient = k, gradient[k]
        if best_index < 0 or active_count == min(_MAX_ACTIVE_COLUMNS, row_count):
            return
        workspace.active_indices[active_count] = best_index
        active_count = _restore_feasibility(design, data, active_count + 1, workspace)


@kernel
def _restore_feasibility(
    design: Array, data: Array, active_count: int, workspace: NnlsWorkspace
) -> int:
    """Step towards the active columns' solution, removing each that would become negative.

    Returns the number of columns that remain active.
    """
    coefficients, active_indices = workspace.coefficients, workspace.active_indices
    solution = workspace.factorisation[_MAX_ACTIVE_COLUMNS, len(data) :]
    while True:
        _solve_active_set(design, data, active_count, workspace)
        step, blocking_index = 1.0, -1
        for i in range(active_count):
            current = coefficients[active_indices[i]]
            if solution[i] <= 0 and current <= step * (current - solution[i]):
                step, blocking_index = current / (current - solution[i] + 1e-300), i
        for i in range(active_count):
            column = active_indices[i]
            coefficients[column] += step * (solution[i] - coefficients[column])
        if blocking_index < 0:
            return active_count
        active_count -= 1
        coefficients[active_indices[blocking_index]] = 0.0
        active_indices[blocking_index] = active_indices[active_count]


@kernel
def _solve_active_set(
    design: Array, data: Array, active_count: int, workspace: NnlsWorkspace
) -> None:
    """Fill `workspace.factorisation` for the active columns, by modified Gram-Schmidt."""
    row_count, factorisation = len(data), workspace.factorisation
    for i in range(active_count + 1):
        vector = factorisation[i if i < active_count else _MAX_ACTIVE_COLUMNS]
        for j in range(row_count):
            vector[j] = design[j, workspace.active_indices[i]] if i < active_count else data[j]
        for k in range(active_count):
            vector[row_count + k] = -1.0 if k == i else 0.0
        for earlier in factorisation[:i]:
            squared_norm = _dot(earlier, earlier, row_count) + 1e-300
            projection = _dot(earlier, vector, row_count) / squared_norm
            for j in range(row_count + active_count):
                vector[j] -= projection * earlier[j]


@kernel
def _dot(first: Array, second: Array, length: int) -> float:
    """Return the dot product of the first `length` elements of `first` and `second`."""
    result = 0.0
    for j in range(length):
        result += first[j] * second[j]
    return result
