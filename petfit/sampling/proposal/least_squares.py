"""Each particle's linear least-squares problem for its amplitudes, in the low-rank coordinates.

Given the rates, the model is linear in (1 - vB) phi and vB. Gram-Schmidt is used because the normal
equations fail in float32 for nearly equal rates and little noise. The triangular system gives vB's
solution, and then each amplitude's, from fastest to slowest, given those before it.
"""

from petfit.jit.compiler import kernel, unrolled
from petfit.jit.lanes import Lanes, Rows, allocate_scratch, maximum, splat
from petfit.jit.maths import clip
from petfit.models.compiled import CompiledModel
from petfit.models.parameters import MAX_ORDER, PHI, VB
from petfit.models.priors.density import Prior
from petfit.models.priors.distributions import HIGH, LOW
from petfit.models.responses.basis import MAX_TERMS
from petfit.sampling.proposal.gaussian_approximation import (
    MAX_RANK,
    GaussianApproximation,
    compute_dot_product,
)

# The columns are the components, then blood, then the data.
_COLUMN_COUNT = MAX_ORDER + 2
_COLUMN_LENGTH = MAX_RANK + _COLUMN_COUNT
_MATRIX_ROWS = _COLUMN_COUNT * _COLUMN_LENGTH
SYSTEM_ROWS = _COLUMN_COUNT * _COLUMN_COUNT
# (1 - vB) divides the amplitudes, so it may not round to zero.
_MAX_VB = 1 - 1e-6


@kernel
def solve_amplitudes(
    model: CompiledModel,
    order: int,
    approximation: GaussianApproximation,
    expansion: Rows,
    system: Rows,
) -> Lanes:
    """Fill the triangular `system` for one block of particles, and return each one's minimum rss.

    `expansion` holds the Chebyshev coefficients of the particles' rates, and `system` has
    SYSTEM_ROWS rows.
    """
    matrix = allocate_scratch(_MATRIX_ROWS)
    _fill_columns(order, model, approximation, expansion, matrix)
    return _factorise_columns(order, approximation, matrix, system)


@kernel
def get_conditional_solution(
    prior: Prior, order: int, i: int, system: Rows, particle: Rows
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return the least-squares solution, curvature, and lower and upper bound of one coefficient.

    That is vB if `i` equals `order`. Otherwise it is phi[i], given the vB and the faster amplitudes
    in `particle`. `system` comes from `solve_amplitudes`.
    """
    mean = system[i * _COLUMN_COUNT + order + 1]
    curvature = system[i * _COLUMN_COUNT + i]
    if i == order:
        return mean, curvature, splat(0.0), splat(_MAX_VB * prior.max_vb)
    tissue_fraction = 1.0 - particle[VB]
    faster_phi_sum = splat(0.0)
    mean = (mean - system[i * _COLUMN_COUNT + order] * particle[VB]) / tissue_fraction
    for later in range(i + 1, order):
        mean -= system[i * _COLUMN_COUNT + later] * particle[PHI + later]
        faster_phi_sum += particle[PHI + later]
    # The slowest amplitude must bring K1 into its range.
    low = maximum(prior.min_k1 - faster_phi_sum if i == 0 else splat(0.0), prior.phi_priors[i, LOW])
    high = clip(prior.max_k1 - faster_phi_sum, 1e-6, prior.phi_priors[i, HIGH])
    return mean, curvature * tissue_fraction * tissue_fraction, low, high


@unrolled
def _fill_columns(
    order: int,
    model: CompiledModel,
    approximation: GaussianApproximation,
    expansion: Rows,
    matrix: Rows,
) -> None:
    """Fill `matrix` with the components' responses, blood and the data, in low-rank coordinates."""
    term_count = model.basis.term_count
    r_factor = approximation.r_factor
    even_sums = allocate_scratch(MAX_ORDER)
    odd_sums = allocate_scratch(MAX_ORDER)
    # Two rows at a time share their loads. A surplus row is overwritten by a pseudo-prior.
    for pair in range((approximation.rank + 1) >> 1):
        row = 2 * pair
        for i in range(order):
            even_sums[i] = 0.0
            odd_sums[i] = 0.0
        # The R factor is zero left of its diagonal, and its first column is blood.
        for k in range(row - 1 if row else 0, term_count):
            for i in range(order):
                even_sums[i] += r_factor[row, k + 1] * expansion[i * MAX_TERMS + k]
                odd_sums[i] += r_factor[row + 1, k + 1] * expansion[i * MAX_TERMS + k]
        for i in range(order):
            matrix[i * _COLUMN_LENGTH + row] = even_sums[i]
            matrix[i * _COLUMN_LENGTH + row + 1] = odd_sums[i]
    for row in range(approximation.rank):
        matrix[order * _COLUMN_LENGTH + row] = 0.0 if row else r_factor[0, 0]
        matrix[(order + 1) * _COLUMN_LENGTH + row] = r_factor[row, term_count + 1]


@kernel
def _factorise_columns(
    order: int, approximation: GaussianApproximation, matrix: Rows, system: Rows
) -> Lanes:
    """Orthogonalise the columns, each with its pseudo-prior as one more row, and return the rss.

    Row p of `system` holds column p's squared norm and its coefficients in the later columns.
    """
    data_column = order + 1
    for pivot in range(data_column):
        mean = approximation.prior_mean[pivot]
        prior_weight = approximation.noise_sd / approximation.prior_sd[pivot]
        start = pivot * _COLUMN_LENGTH
        prior_row = approximation.rank + pivot
        for column in range(pivot + 1, data_column):
            matrix[column * _COLUMN_LENGTH + prior_row] = 0.0
        matrix[start + prior_row] = prior_weight
        matrix[data_column * _COLUMN_LENGTH + prior_row] = prior_weight * mean
        _eliminate_column(order - pivot, pivot, prior_row + 1, matrix, system)
    return approximation.residual_sum_of_squares + compute_dot_product(
        matrix,
        data_column * _COLUMN_LENGTH,
        data_column * _COLUMN_LENGTH,
        approximation.rank + data_column,
    )


@unrolled
def _eliminate_column(
    intermediate_count: int, pivot: int, row_count: int, matrix: Rows, system: Rows
) -> None:
    """Project column `pivot` out of the data's column, and out of the columns between the two."""
    sums = allocate_scratch(_COLUMN_COUNT)
    start = pivot * _COLUMN_LENGTH
    column_count = intermediate_count + 2
    for column in range(column_count):
        sums[column] = 0.0
    for row in range(start, start + row_count):
        for column in range(column_count):
            sums[column] += matrix[row] * matrix[row + column * _COLUMN_LENGTH]
    system[pivot * _COLUMN_COUNT + pivot] = sums[0]
    inverse = 1.0 / sums[0]
    for column in range(1, column_count):
        sums[column] *= inverse
        system[pivot * _COLUMN_COUNT + pivot + column] = sums[column]
    for row in range(start, start + row_count):
        direction = matrix[row]
        for column in range(1, column_count):
            matrix[row + column * _COLUMN_LENGTH] -= sums[column] * direction
