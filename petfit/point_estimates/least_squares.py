"""Nonlinear least squares of each model order, and the choice of order by AIC, AICc and BIC."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from petfit.jit.compiler import compile_cached
from petfit.jit.structs import allocate
from petfit.models.compiled import CompiledModel, CompiledTac, load_tac
from petfit.models.kinetics.base import KineticModel
from petfit.models.parameters import MAX_ORDER
from petfit.models.responses.subspace import make_model_subspace
from petfit.numerics.arrays import Array, Maps
from petfit.point_estimates.levenberg_marquardt import MAX_PARAMETER_COUNT, fit_order

# For this many TACs, fitting in the model's subspace saves more time than finding it takes.
_MIN_PROJECTED_TAC_COUNT = 8


class LeastSquaresFit(NamedTuple):
    """The best fit of each TAC in each order. The first two axes are (row_count, order_count)."""

    parameters: Array  # its last axis holds phi, then the log rates, then vB
    residual_sum_of_squares: Array  # weighted
    log_weight_sum: Array  # over the frames; nonzero only if the weights depend on the fit


def estimate_by_least_squares(
    compiled: CompiledModel, tacs: Array, min_rates: Array, model: KineticModel
) -> Maps:
    """Return the maps of the outcome in each order, and of each criterion's order and outcome.

    Args:
        compiled: `model` for the scan's frames and input.
        tacs: Shape (row_count, frame_count).
        min_rates: The lowest rate allowed for each TAC, per minute.
        model: The kinetic model.
    """
    component_counts = range(model.count_components(1), MAX_ORDER + 1)
    fit = fit_least_squares(compiled, tacs, min_rates, component_counts)
    parameters_by_order = zip(component_counts, fit.parameters.swapaxes(0, 1), strict=True)
    outcomes = np.column_stack(
        [
            model.compute_outcome(parameters[:, :count], np.exp(parameters[:, count : 2 * count]))
            for count, parameters in parameters_by_order
        ]
    )
    outcomes += model.outcome_offset
    name = model.outcome.name
    maps = {f"{name}_nls_by_order": outcomes}
    # Amplitudes, rates, vB and sigma.
    parameter_counts = np.add(component_counts, model.orders) + model.likelihood.blood_volume + 1
    for criterion, scores in _compute_criteria(fit, tacs.shape[1], parameter_counts).items():
        best_indices = scores.argmin(axis=1)
        maps[f"order_{criterion}"] = (best_indices + 1).astype(np.uint8)
        maps[f"{name}_{criterion}"] = outcomes[np.arange(len(outcomes)), best_indices]
    return maps


def fit_least_squares(
    compiled: CompiledModel, tacs: Array, min_rates: Array, component_counts: range
) -> LeastSquaresFit:
    """Fit each of `tacs` with each number of exponential components in `component_counts`.

    `tacs` has shape (row_count, frame_count). `min_rates` bounds each one's rates, per minute.
    """
    if not compiled.variance_follows_activity and len(tacs) >= _MIN_PROJECTED_TAC_COUNT:
        # The part of a TAC outside the subspace is one more coordinate, so residual sums are kept.
        subspace = make_model_subspace(compiled)
        projection = subspace.project_tacs(tacs)
        compiled = subspace.project_model(compiled, 1)
        residual_norms = np.sqrt(np.maximum(projection.residual_sum_of_squares, 0))
        tacs = np.column_stack([projection.coordinates, residual_norms])
    fit = _allocate_fit(len(tacs), len(component_counts))
    load_least_squares_kernel()(
        compiled,
        np.array(tacs, np.float32, order="C"),
        np.array(min_rates, np.float32),
        component_counts.start,
        allocate(CompiledTac),
        fit,
    )
    return fit


@functools.cache
def load_least_squares_kernel() -> Callable[..., None]:
    """Compile the Levenberg-Marquardt kernel, or load it from the disk cache."""
    return compile_cached(
        _fit_rows,
        "least squares",
        allocate(CompiledModel),
        np.zeros((1, 1), np.float32),
        np.zeros(1, np.float32),
        1,
        allocate(CompiledTac),
        _allocate_fit(1, 1),
    )


def _allocate_fit(row_count: int, order_count: int) -> LeastSquaresFit:
    shape = (row_count, order_count)
    return LeastSquaresFit(
        np.zeros((*shape, MAX_PARAMETER_COUNT)), np.zeros(shape), np.zeros(shape)
    )


def _compute_criteria(
    fit: LeastSquaresFit, frame_count: int, parameter_counts: Array
) -> dict[str, Array]:
    """Return AIC, AICc and BIC of each TAC in each order, up to a constant that orders share."""
    deviance = frame_count * np.log(fit.residual_sum_of_squares + 1e-300) - fit.log_weight_sum
    k = parameter_counts
    small_sample_correction = 2 * k * (k + 1) / np.maximum(frame_count - k - 1, 1e-9)
    return {
        "aic": deviance + 2 * k,
        "aicc": deviance + (2 * k + small_sample_correction),
        "bic": deviance + k * np.log(frame_count),
    }


def _fit_rows(
    model: CompiledModel,
    tacs: Array,
    min_rates: Array,
    first_component_count: int,
    tac: CompiledTac,
    fit: LeastSquaresFit,
) -> None:
    """Fill `fit`, with `tac` as the workspace for one row at a time."""
    for row in range(len(tacs)):
        load_tac(model, tacs[row], min_rates[row], tac)
        for i in range(fit.parameters.shape[1]):
            lower_order_parameters = fit.parameters[row, max(i - 1, 0)]
            fit.residual_sum_of_squares[row, i], fit.log_weight_sum[row, i] = fit_order(
                model,
                tac,
                first_component_count + i,
                fit.parameters[row, i],
                i > 0,
                lower_order_parameters,
            )
