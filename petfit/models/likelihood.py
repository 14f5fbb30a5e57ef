"""The likelihood of a TAC y, with independent Student t or normal errors eps:

    y_j = mu_j + sigma sqrt(v_j) eps_j,    mu = (1 - vB) C + vB Cb

C is the sum of the components' responses, and Cb is whole blood. In scaled units (`compiled.py`)
the relative variance v_j is 1, except in the paper's model, where it is proportional to |mu_j|.
Densities include every normalising constant, so that the evidence of different models is
comparable.

A caller evaluates a block of particles with `expand_rates`, `predict_tac` and
`compute_log_likelihood`, in that order.
"""

import math

import numpy as np

from petfit.jit.compiler import inlined, kernel, unrolled
from petfit.jit.lanes import Lanes, Rows, allocate_scratch, exponent, mantissa, maximum, splat
from petfit.jit.maths import LOG_2, LOG_SQRT_TWO_PI, evaluate_polynomial, exp, log
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.models.parameters import (
    INVERSE_NU,
    LOG_RATE,
    LOG_SIGMA,
    LOG_ZERO_RATE,
    MAX_INVERSE_NU,
    MAX_ORDER,
    PHI,
    RATE,
    VB,
)
from petfit.models.priors.density import count_free_rates
from petfit.models.responses.basis import MAX_TERMS, expand_in_series, sum_series

# A product as (mantissa, binary exponent). It cannot overflow, so one log serves all frames.
type _SplitProduct = tuple[Lanes, Lanes]

EXPANSION_ROWS = MAX_ORDER * MAX_TERMS
# Below this, t is indistinguishable from normal, and log(1 + r^2 / nu) is lost to rounding.
_MIN_INVERSE_NU = 1e-4
# A fraction of the input's peak. It keeps a variance that follows the activity positive.
MIN_RELATIVE_ACTIVITY = 1e-6


def _fit_t_log_normaliser() -> tuple[float, ...]:
    """Fit a quartic polynomial in 1 / nu to the log density of Student's t at zero."""
    inverse_nu = np.linspace(_MIN_INVERSE_NU, MAX_INVERSE_NU, 100)
    log_densities = [
        math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - 0.5 * math.log(nu * math.pi)
        for nu in 1 / inverse_nu
    ]
    return tuple(np.polyfit(inverse_nu, log_densities, 4).tolist())


_T_LOG_NORMALISER_COEFFICIENTS = _fit_t_log_normaliser()


@kernel
def expand_rates(model: CompiledModel, order: int, particle: Rows, expansion: Rows) -> None:
    """Fill the particles' RATE rows from their log rates, and expand each rate in the basis.

    `expansion` receives MAX_TERMS rows for each component. A trapping component's log rate is
    first set to LOG_ZERO_RATE.
    """
    if count_free_rates(model.prior, order) < order:
        particle[LOG_RATE + order - 1] = LOG_ZERO_RATE
    rates = allocate_scratch(MAX_ORDER)
    for i in range(order):
        rate = exp(particle[LOG_RATE + i])
        rates[i] = rate
        particle[RATE + i] = rate
    expand_in_series(order, model.basis, rates, expansion)


@kernel
def predict_tac(
    model: CompiledModel, order: int, particle: Rows, expansion: Rows, predicted_tac: Rows
) -> None:
    """Write the particles' model TAC mu to `predicted_tac`, one row per frame, in scaled units.

    `expansion` comes from `expand_rates`. `predicted_tac` needs padding, as for `sum_series`.
    """
    tissue_terms = allocate_scratch(MAX_TERMS)
    _sum_components(order, model.basis.term_count, particle, expansion, tissue_terms)
    sum_series(
        model.basis, model.frame_count, tissue_terms, particle[VB], model.blood_tac, predicted_tac
    )


@unrolled
def _sum_components(
    order: int, term_count: int, particle: Rows, expansion: Rows, tissue_terms: Rows
) -> None:
    """Write the sum of the components' expansions, weighted by (1 - vB) phi, to `tissue_terms`."""
    amplitudes = allocate_scratch(MAX_ORDER)
    for i in range(order):
        amplitudes[i] = (1.0 - particle[VB]) * particle[PHI + i]
    for k in range(term_count):
        term = splat(0.0)
        for i in range(order):
            term += amplitudes[i] * expansion[i * MAX_TERMS + k]
        tissue_terms[k] = term


@kernel
def compute_relative_variance(model: CompiledModel, predicted: Lanes, frame_index: int) -> Lanes:
    """Return a frame's noise variance divided by sigma^2, given its `predicted` scaled value."""
    if not model.variance_follows_activity:
        return splat(1.0)
    magnitude = maximum(predicted, 0.0 - predicted)
    return maximum(magnitude * model.relative_activity_scale[frame_index], MIN_RELATIVE_ACTIVITY)


@kernel
def compute_log_likelihood(
    model: CompiledModel, tac: CompiledTac, particle: Rows, predicted_tac: Rows
) -> Lanes:
    """Return each particle's log likelihood of `tac.values`, given its `predicted_tac`.

    Adding `model.log_jacobian` gives the log density of the unscaled activity.
    """
    precision = exp(0.0 - particle[LOG_SIGMA])
    precision *= precision
    if model.prior.has_t_errors:
        inverse_nu = maximum(particle[INVERSE_NU], _MIN_INVERSE_NU)
        log_normaliser = evaluate_polynomial(_T_LOG_NORMALISER_COEFFICIENTS, inverse_nu)
        factor = precision * inverse_nu
        deviance = (1.0 + 1.0 / inverse_nu) * _sum_t_log_terms(model, tac, predicted_tac, factor)
    else:
        log_normaliser = splat(-LOG_SQRT_TWO_PI)
        deviance = splat(0.0)
        for j in range(model.frame_count):
            deviance += precision * _compute_squared_residual(model, tac, predicted_tac, j)
    if model.variance_follows_activity:
        deviance += _sum_log_variances(model, predicted_tac)
    return model.frame_count * (log_normaliser - particle[LOG_SIGMA]) - 0.5 * deviance


@inlined
def _compute_squared_residual(
    model: CompiledModel, tac: CompiledTac, predicted_tac: Rows, frame_index: int
) -> Lanes:
    """Return a frame's squared residual, divided by its relative variance."""
    predicted = predicted_tac[frame_index]
    residual = tac.values[frame_index] - predicted
    if model.variance_follows_activity:
        return residual * residual / compute_relative_variance(model, predicted, frame_index)
    return residual * residual


@kernel
def _sum_t_log_terms(
    model: CompiledModel, tac: CompiledTac, predicted_tac: Rows, factor: Lanes
) -> Lanes:
    """Return the sum over frames of log(1 + factor * squared residual).

    Frames are taken in pairs. An odd count reads one frame after the last, whose residual is zero.
    """
    product = splat(1.0), splat(0.0)
    for pair in range((model.frame_count + 1) >> 1):
        first = 1.0 + factor * _compute_squared_residual(model, tac, predicted_tac, 2 * pair)
        second = 1.0 + factor * _compute_squared_residual(model, tac, predicted_tac, 2 * pair + 1)
        product = _multiply_split_product(product, first * second)
    return _compute_product_log(product)


@kernel
def _sum_log_variances(model: CompiledModel, predicted_tac: Rows) -> Lanes:
    """Return the sum over frames of the log relative variance."""
    product = splat(1.0), splat(0.0)
    for j in range(model.frame_count):
        variance = compute_relative_variance(model, predicted_tac[j], j)
        product = _multiply_split_product(product, variance)
    return _compute_product_log(product)


@kernel
def _multiply_split_product(product: _SplitProduct, factor: Lanes) -> _SplitProduct:
    """Multiply `product` by the positive `factor`, and renormalise its mantissa."""
    unnormalised = product[0] * factor
    return mantissa(unnormalised), product[1] + exponent(unnormalised)


@kernel
def _compute_product_log(product: _SplitProduct) -> Lanes:
    """Return the natural logarithm of `product`, a (mantissa, binary exponent) pair."""
    return log(product[0]) + LOG_2 * product[1]
