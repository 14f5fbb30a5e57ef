"""Bounded weighted least squares of one order, by Levenberg-Marquardt from many starts at once.

Each SIMD lane holds one start, and the starts are spread over the sorted rates, so the search is
global. A parameter at an active bound is held fixed for the step. In the paper's model the weights
are duration / predicted activity, capped, and so belong to the objective.

A `point` has one row for each parameter: the amplitudes phi, then the log rates, then vB. `order`
counts exponential components, and `rss` is the weighted residual sum of squares.
"""

import math

import numpy as np

from petfit.data.frames import FRAME_CAPACITY
from petfit.jit.compiler import kernel, unrolled
from petfit.jit.lanes import (
    LANES,
    Lanes,
    Rows,
    allocate_scratch,
    get_lane_indices,
    maximum,
    reduce_any,
    reduce_max,
    reduce_sum,
    splat,
    view_rows,
    where,
)
from petfit.jit.maths import clip, exp, log
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.models.likelihood import (
    EXPANSION_ROWS,
    compute_relative_variance,
    expand_rates,
    predict_tac,
)
from petfit.models.parameters import LOG_RATE, LOG_ZERO_RATE, MAX_ORDER, PARAMETER_ROWS, PHI, VB
from petfit.models.priors.density import count_free_rates
from petfit.models.priors.distributions import HIGH, LOW
from petfit.models.priors.separation import OBSERVATION_RATE
from petfit.models.responses.basis import MAX_TERMS, expand_in_series, sum_series
from petfit.numerics.arrays import Array

MAX_PARAMETER_COUNT = 2 * MAX_ORDER + 1
_JACOBIAN_ROWS = MAX_PARAMETER_COUNT * FRAME_CAPACITY
_SYSTEM_WIDTH = MAX_PARAMETER_COUNT + 1  # the normal equations, with their right-hand side
_SYSTEM_ROWS = MAX_PARAMETER_COUNT * _SYSTEM_WIDTH
_MAX_ITERATIONS = 100  # bounds the time spent in a flat valley of the objective
# Of the central difference, in log rate. A much smaller step would lose its digits in float32.
_LOG_RATE_STEP = 0.01
_MAX_VB = 0.99  # the Jacobian divides by 1 - vB
# The search ends when no competitive start has lowered the rss by this fraction for so many
# iterations. Smaller gains cost more time than they are worth, and a few rejected steps let the
# damping adapt.
_MIN_RELATIVE_GAIN = 2e-5
_MAX_STALLED_ITERATIONS = 4
# A start is competitive if this many more gains like its last would make it the best. More would
# keep slow starts going for longer.
_EXTRAPOLATED_ITERATIONS = 50.0
# Marquardt's damping starts near a Gauss-Newton step, and is then multiplied by one of two factors.
_INITIAL_DAMPING = 0.01
_DAMPING_FACTOR_ON_ACCEPT = 0.25
_DAMPING_FACTOR_ON_REJECT = 5.0
_MIN_DAMPING = 1e-6  # less would vanish in float32's rounding
_MAX_DAMPING = 1e6  # more would leave no step to take
_INITIAL_VB = 0.05  # about a brain's
_NEW_COMPONENT_FRACTION = 0.1  # of the TAC; a much smaller component would be slow to grow
_FIXED_DIAGONAL = 1e15  # so large that its parameter does not move


def _make_start_points(order: int) -> Array:
    """Return sorted quasi-random points of the unit cube, with shape (rounds, MAX_ORDER, LANES)."""
    count = MAX_ORDER * LANES
    points = (np.outer(np.arange(count), np.sqrt([2, 3, 5])[:order]) + 0.5) % 1
    padded = np.zeros((count, MAX_ORDER), np.float32)
    padded[:, :order] = np.sort(points)
    return padded.reshape(-1, LANES, MAX_ORDER).swapaxes(1, 2)


_START_POINTS = np.ascontiguousarray(
    [_make_start_points(order) for order in range(1, MAX_ORDER + 1)]
)


@kernel
def fit_order(
    model: CompiledModel,
    tac: CompiledTac,
    order: int,
    parameters: Array,
    has_lower_fit: bool,
    lower_fit: Array,
) -> tuple[float, float]:
    """Fit `order` exponential components to one TAC, and store the optimum in `parameters`.

    If `has_lower_fit`, then `lower_fit` holds the optimum of the order below. Both arrays have
    MAX_PARAMETER_COUNT values. Returns the rss, and the sum of the frames' log weights.
    """
    point, predicted = allocate_scratch(MAX_PARAMETER_COUNT), allocate_scratch(FRAME_CAPACITY)
    best_rss, log_weight_sum = math.inf, 0.0
    # Over all orders the problem is convex, so the last order starts from the one below.
    is_nested = has_lower_fit and order == MAX_ORDER and not model.variance_follows_activity
    for round_index in range(MAX_ORDER if order == MAX_ORDER and not is_nested else 1):
        if is_nested:
            _initialise_from_lower_order(model, tac, order, lower_fit, point)
        else:
            _initialise_point(
                model, tac, order, view_rows(_START_POINTS[order - 1, round_index]), point
            )
        rss = _minimise_rss(model, tac, order, point, predicted, best_rss)
        min_rss = -reduce_max(0.0 - rss)
        if min_rss < best_rss:
            best_rss = min_rss
            is_best = where(rss <= min_rss, splat(1.0), 0.0)
            # Tied lanes may hold different parameters, so the last of them is selected.
            tie_ranks = is_best * (1.0 + get_lane_indices())
            selector = where(tie_ranks >= reduce_max(tie_ranks), 1.0, 0.0)
            for p in range(2 * order + 1):
                parameters[p] = reduce_sum(selector * point[p])
            _predict_at_point(model, order, point, predicted)
            log_weight_sum = 0.0
            for j in range(model.frame_count):
                log_weight_sum -= reduce_sum(
                    selector * log(_compute_variance(model, predicted[j], j))
                )
    return best_rss, log_weight_sum


@kernel
def _get_bounds(model: CompiledModel, tac: CompiledTac, order: int, p: int) -> tuple[float, float]:
    """Return the widest bounds on parameter `p` in any component's prior, as they may permute."""
    distributions = model.prior.phi_priors
    if p < order:
        low = min(distributions[0, LOW], distributions[1, LOW], distributions[2, LOW])
        return low, max(distributions[0, HIGH], distributions[1, HIGH], distributions[2, HIGH])
    if order + count_free_rates(model.prior, order) <= p < 2 * order:
        return LOG_ZERO_RATE, LOG_ZERO_RATE
    if p < 2 * order:
        return tac.log_min_rate, math.log(model.prior.max_rate)
    return 0.0, _MAX_VB * model.prior.fits_vb[order]


@kernel
def _initialise_point(
    model: CompiledModel, tac: CompiledTac, order: int, uniforms: Rows, point: Rows
) -> None:
    """Set `point` so that each component explains an equal part of the TAC."""
    response, derivative = allocate_scratch(FRAME_CAPACITY), allocate_scratch(FRAME_CAPACITY)
    for i in range(order):
        low, high = _get_bounds(model, tac, order, order + i)
        point[order + i] = low + (high - low) * uniforms[i]
        _compute_response(model, point[order + i], response, derivative)
        inner_product, squared_norm = splat(0.0), splat(0.0)
        for j in range(model.frame_count):
            inner_product += response[j] * tac.values[j]
            squared_norm += response[j] * response[j]
        low, high = _get_bounds(model, tac, order, i)
        point[i] = clip(inner_product / (squared_norm * order), low + 1e-6, high)
    point[2 * order] = _INITIAL_VB * model.prior.fits_vb[order]


@kernel
def _initialise_from_lower_order(
    model: CompiledModel, tac: CompiledTac, order: int, lower_fit: Array, point: Rows
) -> None:
    """Set `point` to `lower_fit` plus a small first component, at a different rate in each lane."""
    for i in range(1, order):
        point[i], point[order + i] = lower_fit[i - 1], lower_fit[order + i - 2]
    low, high = _get_bounds(model, tac, order, order)
    point[order] = low + (high - low) / (LANES - 1) * get_lane_indices()
    observed_volume, rate = 0.0, exp(point[order])
    for i in range(order - 1):
        observed_volume += lower_fit[i] / (math.exp(lower_fit[order - 1 + i]) + OBSERVATION_RATE)
    low, high = _get_bounds(model, tac, order, 0)
    point[0] = clip(
        _NEW_COMPONENT_FRACTION * observed_volume * (rate + OBSERVATION_RATE), low + 1e-6, high
    )
    point[2 * order] = lower_fit[2 * order - 2]


@kernel
def _compute_response(
    model: CompiledModel, log_rate: Lanes, response: Rows, derivative: Rows
) -> None:
    """Fill one rate's response, and its derivative by the log rate from a central difference."""
    rates = allocate_scratch(2)
    terms = allocate_scratch(EXPANSION_ROWS)
    change = allocate_scratch(MAX_TERMS)
    rates[0] = exp(log_rate + _LOG_RATE_STEP)
    rates[1] = rates[0] * math.exp(-2 * _LOG_RATE_STEP)
    expand_in_series(2, model.basis, rates, terms)
    for k in range(model.basis.term_count):
        change[k] = (terms[k] - terms[MAX_TERMS + k]) * (0.5 / _LOG_RATE_STEP)
        terms[k] -= _LOG_RATE_STEP * change[k]
    sum_series(model.basis, model.frame_count, terms, splat(0.0), model.blood_tac, response)
    sum_series(model.basis, model.frame_count, change, splat(0.0), model.blood_tac, derivative)


@kernel
def _predict_at_point(model: CompiledModel, order: int, point: Rows, predicted: Rows) -> None:
    """Fill `predicted` with the TAC at `point`: `order` amplitudes, `order` log rates, then vB."""
    particle, expansion = allocate_scratch(PARAMETER_ROWS), allocate_scratch(EXPANSION_ROWS)
    particle[VB] = point[2 * order]
    for i in range(order):
        particle[PHI + i], particle[LOG_RATE + i] = point[i], point[order + i]
    expand_rates(model, order, particle, expansion)
    predict_tac(model, order, particle, expansion, predicted)


@kernel
def _compute_variance(model: CompiledModel, predicted: Lanes, frame: int) -> Lanes:
    """Return the relative variance in `frame` at `predicted`, floored at the frame's minimum."""
    return maximum(compute_relative_variance(model, predicted, frame), model.min_variance[frame])


@kernel
def _compute_rss(model: CompiledModel, tac: CompiledTac, predicted: Rows) -> Lanes:
    """Return each lane's sum of squared residuals, divided by the frames' relative variances."""
    rss = splat(0.0)
    for j in range(model.frame_count):
        residual = tac.values[j] - predicted[j]
        rss += residual * residual / _compute_variance(model, predicted[j], j)
    return rss


@kernel
def _minimise_rss(
    model: CompiledModel,
    tac: CompiledTac,
    order: int,
    point: Rows,
    predicted: Rows,
    best_rss: float,
) -> Lanes:
    """Iterate from `point` in place, and return each lane's rss. `best_rss` is the best so far."""
    trial = allocate_scratch(MAX_PARAMETER_COUNT)
    trial_prediction = allocate_scratch(FRAME_CAPACITY)
    system = allocate_scratch(_SYSTEM_ROWS)
    _predict_at_point(model, order, point, predicted)
    rss = _compute_rss(model, tac, predicted)
    damping = splat(_INITIAL_DAMPING)
    stalled_count = 0
    for _ in range(_MAX_ITERATIONS):
        _build_normal_equations(model, tac, order, point, predicted, system)
        _solve_damped_step(model, tac, order, point, system, damping, trial)
        _predict_at_point(model, order, trial, trial_prediction)
        trial_rss = _compute_rss(model, tac, trial_prediction)
        is_accepted = trial_rss < rss
        for p in range(2 * order + 1):
            point[p] = where(is_accepted, trial[p], point[p])
        for j in range(model.frame_count):
            predicted[j] = where(is_accepted, trial_prediction[j], predicted[j])
        min_rss = min(-reduce_max(0.0 - rss), best_rss)
        gain = rss - trial_rss
        is_competitive = (gain > _MIN_RELATIVE_GAIN * min_rss) & (
            trial_rss - _EXTRAPOLATED_ITERATIONS * gain < min_rss
        )
        stalled_count = 0 if reduce_any(is_competitive) else stalled_count + 1
        rss = where(is_accepted, trial_rss, rss)
        factor = where(is_accepted, _DAMPING_FACTOR_ON_ACCEPT, _DAMPING_FACTOR_ON_REJECT)
        damping = clip(damping * factor, _MIN_DAMPING, _MAX_DAMPING)
        if stalled_count == _MAX_STALLED_ITERATIONS:
            break
    return rss


@kernel
def _build_normal_equations(
    model: CompiledModel, tac: CompiledTac, order: int, point: Rows, predicted: Rows, system: Rows
) -> None:
    """Fill `system` with the upper triangle of J'J, and J'r as its last column."""
    jacobian = allocate_scratch(_JACOBIAN_ROWS)
    response = allocate_scratch(FRAME_CAPACITY)
    derivative = allocate_scratch(FRAME_CAPACITY)
    tissue_fraction = 1.0 - point[2 * order]
    for i in range(order):
        _compute_response(model, point[order + i], response, derivative)
        amplitude = tissue_fraction * point[i]
        for j in range(model.frame_count):
            jacobian[j * MAX_PARAMETER_COUNT + i] = tissue_fraction * response[j]
            jacobian[j * MAX_PARAMETER_COUNT + order + i] = amplitude * derivative[j]
    inverse = 1.0 / tissue_fraction
    for j in range(model.frame_count):
        jacobian[j * MAX_PARAMETER_COUNT + 2 * order] = (
            model.blood_tac[j] - predicted[j]
        ) * inverse
    _sum_products(order, model, tac, jacobian, predicted, system)


@unrolled
def _sum_products(
    order: int,
    model: CompiledModel,
    tac: CompiledTac,
    jacobian: Rows,
    predicted: Rows,
    system: Rows,
) -> None:
    """Sum the weighted products of the Jacobian's columns over the frames, into `system`."""
    count, sums = 2 * order + 1, allocate_scratch(_SYSTEM_ROWS)
    for p in range(count):
        for q in range(p, count + 1):
            sums[p * _SYSTEM_WIDTH + q] = 0.0
    for j in range(model.frame_count):
        row_start, residual = j * MAX_PARAMETER_COUNT, tac.values[j] - predicted[j]
        weight, gain = splat(1.0), splat(1.0)
        if model.variance_follows_activity:
            # Raising the prediction also lowers its weight, unless that is capped.
            variance = _compute_variance(model, predicted[j], j)
            is_capped = variance <= model.min_variance[j]
            gain = where(is_capped, 1.0, 1.0 + 0.5 * residual / predicted[j])
            weight = gain / variance
        for p in range(count):
            weighted = weight * jacobian[row_start + p]
            sums[p * _SYSTEM_WIDTH + count] += weighted * residual
            weighted *= gain
            for q in range(p, count):
                sums[p * _SYSTEM_WIDTH + q] += weighted * jacobian[row_start + q]
    for p in range(count):
        for q in range(p, count + 1):
            system[p * _SYSTEM_WIDTH + q] = sums[p * _SYSTEM_WIDTH + q]


@kernel
def _solve_damped_step(
    model: CompiledModel,
    tac: CompiledTac,
    order: int,
    point: Rows,
    system: Rows,
    damping: Lanes,
    trial: Rows,
) -> None:
    """Solve the damped `system` by Gaussian elimination, and set `trial` to the bounded step."""
    count = 2 * order + 1
    for p in range(count):
        low, high = _get_bounds(model, tac, order, p)
        distance_to_bound = where(
            system[p * _SYSTEM_WIDTH + count] > 0.0, high - point[p], point[p] - low
        )
        diagonal = system[p * _SYSTEM_WIDTH + p] * (1.0 + damping) + 1e-20
        system[p * _SYSTEM_WIDTH + p] = where(distance_to_bound > 0.0, diagonal, _FIXED_DIAGONAL)
    for p in range(count):
        inverse = 1.0 / system[p * _SYSTEM_WIDTH + p]
        for q in range(p + 1, count):
            multiplier = system[p * _SYSTEM_WIDTH + q] * inverse
            for column in range(q, count + 1):
                system[q * _SYSTEM_WIDTH + column] -= (
                    multiplier * system[p * _SYSTEM_WIDTH + column]
                )
    for p in range(count - 1, -1, -1):
        change = system[p * _SYSTEM_WIDTH + count]
        for q in range(p + 1, count):
            change -= system[p * _SYSTEM_WIDTH + q] * trial[q]
        trial[p] = change / system[p * _SYSTEM_WIDTH + p]
    for p in range(count):
        low, high = _get_bounds(model, tac, order, p)
        change = clip(trial[p], -1.0, 1.0) if order <= p < 2 * order else trial[p]
        trial[p] = clip(point[p] + change, low, high)
