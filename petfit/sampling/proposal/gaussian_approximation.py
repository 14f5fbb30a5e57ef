"""A low-rank Gaussian approximation to one voxel's likelihood, for proposing amplitudes.

Frames get the robust weights of the t distribution, as in iteratively reweighted least squares. A
QR factorisation of the weighted columns [blood, Chebyshev terms, data] then gives coordinates in
which any model TAC needs only `rank` numbers, as few as the voxel's noise can resolve. Errors here
cost only efficiency, because particles are weighted by the exact likelihood.
"""

import math
from typing import Annotated

from petfit.data.frames import FRAME_CAPACITY
from petfit.jit.compiler import kernel
from petfit.jit.lanes import (
    LANES,
    Rows,
    allocate_frame_scratch,
    allocate_scratch,
    reduce_sum,
    splat,
    view_rows,
)
from petfit.jit.maths import exp
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.models.likelihood import (
    EXPANSION_ROWS,
    compute_relative_variance,
    expand_rates,
    predict_tac,
)
from petfit.models.parameters import INVERSE_NU, K1, LOG_SIGMA, MAX_INVERSE_NU, ORDER_COUNT, VB
from petfit.models.priors.density import Prior
from petfit.models.priors.distributions import FAMILY, MEAN, NORMAL, SD
from petfit.models.responses.basis import MAX_TERMS
from petfit.numerics.arrays import Array
from petfit.sampling.particles.particle_set import ParticleSet, compute_weighted_moments

# A higher rank would follow very precise TACs better, and enlarge the scratch arrays.
MAX_RANK = 16
_COLUMN_COUNT = MAX_TERMS + 2  # with blood and the data
_MATRIX_ROWS = _COLUMN_COUNT * FRAME_CAPACITY // LANES
# A direction is dropped if no model TAC extends further along it than this many noise SDs. A higher
# value makes each particle cheaper and the weights less even.
_NEGLIGIBLE_NOISE_SDS = 0.6
# The flat prior of 1 / nu counts as this many particles when its proposal is refitted, so that a
# few particles cannot tilt it far.
_PRIOR_PSEUDO_COUNT = 4.0
# The paper's variance vanishes before the tracer arrives, but measured noise does not. So the
# initial approximation adds this fraction of the TAC's root mean square to it.
_BACKGROUND_FRACTION = 0.05


class GaussianApproximation:
    """The weighted linear least-squares problem that approximates one order's likelihood."""

    order: int
    robust_weight: Annotated[Array, FRAME_CAPACITY]  # near 0 for an outlier
    sqrt_weight: Annotated[Array, FRAME_CAPACITY]  # of the robust weight over the variance
    rank: int
    r_factor: Annotated[Array, MAX_RANK, _COLUMN_COUNT]  # of the QR factorisation
    residual_sum_of_squares: float  # the data's squared norm outside the first `rank` directions
    noise_sd: float
    # Weak normal pseudo-priors keep draws plausible where the columns are nearly collinear.
    prior_mean: Annotated[Array, ORDER_COUNT]  # of each amplitude, then of vB
    prior_sd: Annotated[Array, ORDER_COUNT]
    nu_tilt: float  # above 1, 1 / nu is drawn nearer to zero
    mean_inverse_nu: float  # the 1 / nu that the frame weights correspond to
    log_sigma_slope: float  # against 1 / nu
    log_sigma_sd: float


@kernel
def initialise_approximation(
    model: CompiledModel, tac: CompiledTac, approximation: GaussianApproximation
) -> None:
    """Set the initial frame weights, pseudo-priors and noise proposal of `approximation` in place.

    No particle has been drawn yet, so the weights and K1's pseudo-prior assume a TAC with the shape
    of the basis's first term and the norm of `tac`. The other values are constants. The weighted
    design is then factorised.
    """
    tac_squared_norm = 0.0
    response_squared_norm = 0.0
    for j in range(model.frame_count):
        tac_squared_norm += tac.values[j] * tac.values[j]
        response_squared_norm += model.basis.coefficients[0, j] * model.basis.coefficients[0, j]
    background = (
        _BACKGROUND_FRACTION
        * math.sqrt(tac_squared_norm / model.frame_count)
        * model.variance_follows_activity
    )
    for j in range(model.frame_count):
        typical_activity = splat(
            model.basis.coefficients[0, j] * math.sqrt(tac_squared_norm / response_squared_norm)
        )
        variance = reduce_sum(compute_relative_variance(model, typical_activity, j)) / LANES
        approximation.robust_weight[j] = variance / (variance + background)
        approximation.sqrt_weight[j] = math.sqrt(approximation.robust_weight[j] / variance)
    k1 = (
        0.5 * math.exp(model.basis.log_centre) * math.sqrt(tac_squared_norm / response_squared_norm)
    )
    # These are initial values, which `refit_approximation` replaces.
    _set_pseudo_priors(model.prior, approximation, (k1, 3 * k1 + 0.01), (0.05, 0.3))
    approximation.nu_tilt = 1.5
    approximation.mean_inverse_nu = 0.0
    approximation.log_sigma_slope = -0.7
    approximation.log_sigma_sd = math.sqrt(1.5 / model.frame_count)
    _factorise_design(model, tac, approximation)


@kernel
def refit_approximation(
    model: CompiledModel,
    tac: CompiledTac,
    order: int,
    approximation: GaussianApproximation,
    particle_set: ParticleSet,
    particles: Array,
) -> None:
    """Refit `approximation` to weighted `particles` with `order` components.

    That order may be below the approximation's own. `particle_set.resampled_block` must be current.
    """
    # Each pseudo-prior is much wider than the posterior. vB's is centred low, like its prior.
    k1, k1_variance = compute_weighted_moments(particle_set, particles, K1)
    vb, vb_variance = compute_weighted_moments(particle_set, particles, VB)
    k1_sd = math.sqrt(0.2 * k1 * k1 + 1.5 * k1_variance + 1e-12)
    vb_sd = math.sqrt(vb * vb + 2 * vb_variance + 1e-4)
    _set_pseudo_priors(model.prior, approximation, (k1, k1_sd), (0.2 * vb, vb_sd))
    approximation.nu_tilt = 1.0
    if model.prior.has_t_errors:
        mean = compute_weighted_moments(particle_set, particles, INVERSE_NU)[0] / MAX_INVERSE_NU
        mean = 0.5 + (mean - 0.5) * particle_set.effective_size / (
            particle_set.effective_size + _PRIOR_PSEUDO_COUNT
        )
        approximation.nu_tilt = math.exp(1.4 * math.log((1 - mean) / mean))
    _update_frame_weights(model, tac, order, approximation, view_rows(particle_set.resampled_block))
    _factorise_design(model, tac, approximation)


@kernel
def _set_pseudo_priors(
    prior: Prior,
    approximation: GaussianApproximation,
    k1: tuple[float, float],
    vb: tuple[float, float],
) -> None:
    """Set the pseudo-priors from a mean and an SD of K1 and of vB, or from a normal `prior`."""
    for i in range(approximation.order):
        distribution = prior.phi_priors[i]
        approximation.prior_mean[i] = k1[0] / approximation.order
        approximation.prior_sd[i] = k1[1]
        if distribution[FAMILY] == NORMAL:
            approximation.prior_mean[i] = distribution[MEAN]
            approximation.prior_sd[i] = 1.2 * distribution[SD]
        else:
            approximation.prior_sd[i] *= prior.k1_tail_factor
    approximation.prior_mean[approximation.order], approximation.prior_sd[approximation.order] = vb


@kernel
def _update_frame_weights(
    model: CompiledModel,
    tac: CompiledTac,
    order: int,
    approximation: GaussianApproximation,
    particle: Rows,
) -> None:
    """Average the t weights, (1 + 1/nu) / (1 + d/nu) at squared distance d, over one block.

    The best sigma solves sum(weight * d) = frame_count. Differentiating that gives its slope
    against 1 / nu, and the curvature of its posterior.
    """
    expansion = allocate_scratch(EXPANSION_ROWS)
    predicted = allocate_frame_scratch(FRAME_CAPACITY)
    expand_rates(model, order, particle, expansion)
    predict_tac(model, order, particle, expansion, predicted)
    inverse_nu = particle[INVERSE_NU]
    inverse_sigma = exp(0.0 - particle[LOG_SIGMA])
    cross_derivative = splat(0.0)
    curvature = splat(0.0)
    for j in range(model.frame_count):
        residual = (tac.values[j] - predicted[j]) * inverse_sigma
        precision = splat(1.0)
        if model.variance_follows_activity:
            precision /= compute_relative_variance(model, predicted[j], j)
        distance = residual * residual * precision
        damping = 1.0 / (1.0 + inverse_nu * distance)
        approximation.robust_weight[j] = reduce_sum((1.0 + inverse_nu) * damping) / LANES
        approximation.sqrt_weight[j] = math.sqrt(
            reduce_sum((1.0 + inverse_nu) * damping * precision) / LANES
        )
        cross_derivative += (distance * damping) * ((1.0 - distance) * damping)
        curvature += 2.0 * (1.0 + inverse_nu) * (distance * damping) * damping
    # Residuals far below the noise floor have no curvature; the floor bounds sigma instead.
    log_sigma_precision = reduce_sum(curvature) / LANES + 0.1 * model.frame_count
    approximation.mean_inverse_nu = reduce_sum(inverse_nu) / LANES
    approximation.log_sigma_slope = reduce_sum(cross_derivative) / LANES / log_sigma_precision
    approximation.log_sigma_sd = 1.1 / math.sqrt(log_sigma_precision)


@kernel
def compute_dot_product(matrix: Rows, first: int, second: int, row_count: int) -> Rows:
    """Return, in each lane, the dot product of two runs of `row_count` rows of `matrix`.

    The runs start at the rows `first` and `second`.
    """
    result = splat(0.0)
    for i in range(row_count):
        result += matrix[first + i] * matrix[second + i]
    return result


@kernel
def _factorise_design(
    model: CompiledModel, tac: CompiledTac, approximation: GaussianApproximation
) -> None:
    """Apply Gram-Schmidt to the weighted columns. Here the lanes hold frames, not particles."""
    matrix = allocate_frame_scratch(_MATRIX_ROWS)
    row_count = (model.frame_count + LANES - 1) // LANES
    data_column = model.basis.term_count + 1
    for i in range(row_count):
        weight = view_rows(approximation.sqrt_weight)[i]
        matrix[i] = weight * view_rows(model.blood_tac)[i]
        matrix[data_column * row_count + i] = weight * view_rows(tac.values)[i]
        for k in range(model.basis.term_count):
            matrix[(k + 1) * row_count + i] = weight * view_rows(model.basis.coefficients[k])[i]
    approximation.residual_sum_of_squares = reduce_sum(
        compute_dot_product(matrix, data_column * row_count, data_column * row_count, row_count)
    )
    squared_amplitude = approximation.residual_sum_of_squares / reduce_sum(
        compute_dot_product(matrix, row_count, row_count, row_count)
    )
    approximation.rank = 0
    while (
        approximation.rank < MAX_RANK
        and approximation.rank < data_column
        and approximation.rank < model.frame_count - 1
    ):
        pivot = approximation.rank * row_count
        squared_norm = reduce_sum(compute_dot_product(matrix, pivot, pivot, row_count))
        if (
            approximation.rank > 2
            and squared_norm * squared_amplitude
            < (_NEGLIGIBLE_NOISE_SDS * approximation.noise_sd) ** 2
        ):
            break
        _orthogonalise_columns(
            matrix,
            row_count,
            approximation.rank,
            data_column,
            squared_norm,
            approximation.r_factor[approximation.rank],
        )
        approximation.rank += 1
        approximation.residual_sum_of_squares = reduce_sum(
            compute_dot_product(matrix, data_column * row_count, data_column * row_count, row_count)
        )
        approximation.residual_sum_of_squares += 2 * model.prior.precision_rate
        approximation.noise_sd = (
            math.sqrt(
                approximation.residual_sum_of_squares / (model.frame_count - approximation.rank)
            )
            + tac.noise_floor
        )


@kernel
def _orthogonalise_columns(
    matrix: Rows, row_count: int, first: int, last: int, squared_norm: float, r_row: Array
) -> None:
    """Project column `first` out of the later columns, and store the coefficients in `r_row`."""
    pivot = first * row_count
    r_row[first] = math.sqrt(squared_norm) + 1e-18
    for i in range(row_count):
        matrix[pivot + i] *= 1 / r_row[first]
    for column in range(first + 1, last + 1):
        r_row[column] = reduce_sum(
            compute_dot_product(matrix, pivot, column * row_count, row_count)
        )
    for i in range(row_count):
        direction = matrix[pivot + i]
        for column in range(first + 1, last + 1):
            matrix[column * row_count + i] -= r_row[column] * direction
