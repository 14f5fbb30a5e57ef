"""Transform a particle's rates and uniform variates into its amplitudes and noise parameters.

The amplitudes are drawn one at a time around their conditional least-squares solution, each from a
logistic truncated to the prior's support, as in the Geweke-Hajivassiliou-Keane (GHK) simulator. The
noise parameters are then drawn given the residual sum of squares.
"""

import math

from petfit.jit.compiler import inlined, kernel
from petfit.jit.lanes import Lanes, Rows, maximum, minimum, skip_rows, splat, sqrt, where
from petfit.jit.maths import log
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.models.likelihood import EXPANSION_ROWS, compute_relative_variance, expand_rates
from petfit.models.parameters import INVERSE_NU, LOG_SIGMA, MAX_INVERSE_NU, PHI, VB
from petfit.models.priors.density import VB_OFFSET
from petfit.sampling.particles.layout import (
    LOW_UPTAKE,
    NU_UNIFORM,
    PARTICLE_ROWS,
    PHI_UNIFORM,
    SIGMA_UNIFORM,
    VB_UNIFORM,
)
from petfit.sampling.proposal.gaussian_approximation import GaussianApproximation
from petfit.sampling.proposal.least_squares import (
    SYSTEM_ROWS,
    get_conditional_solution,
    solve_amplitudes,
)
from petfit.sampling.proposal.logistic import (
    MAX_UNIFORM,
    compute_logistic_cdf,
    compute_logistic_quantile,
)

# The logistic scale that best approximates a unit normal.
_SCALE_PER_SD = 0.6
# The pseudo-priors add about as much to the rss as this many frames.
_PSEUDO_FRAME_COUNT = 3.0
_ZERO_WEIGHT_DENSITY = 1e30  # a proposal density so high that the importance weight vanishes
# A block's workspace holds its least-squares system, and then these rows.
RESIDUAL_SUM_OF_SQUARES = SYSTEM_ROWS  # under the Gaussian approximation
DENSITY = RESIDUAL_SUM_OF_SQUARES + 1  # the proposal density of the amplitudes and vB
EXPANSION = DENSITY + 1  # the first row of the rates' Chebyshev expansion
WORKSPACE_ROWS = EXPANSION + EXPANSION_ROWS
# In widths of the allowed range. A wider logistic is no flatter there, and only loses digits.
_MAX_RELATIVE_SCALE = 100.0
# Of the approximation's noise SD. A proposal that is too narrow costs more than one too wide.
_MIN_NOISE_FRACTION = 0.7
# Log sigma has no upper bound, but a truncated logistic needs one. No draw comes near this.
MAX_LOG_SIGMA = 100.0


@kernel
def draw_amplitudes(
    model: CompiledModel,
    tac: CompiledTac,
    approximation: GaussianApproximation,
    blocks: Rows,
    workspaces: Rows,
    block_count: int,
    has_low_uptake: bool,
) -> None:
    """Fill phi and vB in `block_count` consecutive `blocks` of particles, from their uniforms.

    `workspaces` has WORKSPACE_ROWS for each block, and receives its rss and proposal density. With
    `has_low_uptake`, lanes marked LOW_UPTAKE keep their amplitudes, and get uniforms to match.
    """
    for block in range(block_count):
        _prepare_workspace(
            model,
            approximation,
            skip_rows(blocks, block * PARTICLE_ROWS),
            skip_rows(workspaces, block * WORKSPACE_ROWS),
        )
    # Each draw depends on the one before, so the blocks are interleaved to hide that latency.
    for i in range(approximation.order, -1, -1):
        for block in range(block_count):
            particle = skip_rows(blocks, block * PARTICLE_ROWS)
            workspace = skip_rows(workspaces, block * WORKSPACE_ROWS)
            _draw_coefficient(model, tac, approximation, i, particle, workspace, has_low_uptake)


@kernel
def _prepare_workspace(
    model: CompiledModel, approximation: GaussianApproximation, particle: Rows, workspace: Rows
) -> None:
    """Expand the block's rates, and solve its least-squares problem into `workspace`."""
    expansion = skip_rows(workspace, EXPANSION)
    expand_rates(model, approximation.order, particle, expansion)
    workspace[RESIDUAL_SUM_OF_SQUARES] = solve_amplitudes(
        model, approximation.order, approximation, expansion, workspace
    )
    workspace[DENSITY] = 1.0


@inlined
def _draw_coefficient(
    model: CompiledModel,
    tac: CompiledTac,
    approximation: GaussianApproximation,
    i: int,
    particle: Rows,
    workspace: Rows,
    has_low_uptake: bool,
) -> None:
    """Draw phi[i], or vB if `i` is the order, and update the density and rss in `workspace`."""
    order = approximation.order
    row, uniform_row = (PHI + i, PHI_UNIFORM + i) if i < order else (VB, VB_UNIFORM)
    centre, curvature, low, high = get_conditional_solution(
        model.prior, order, i, workspace, particle
    )
    if i < order or model.prior.fits_vb[order]:
        bound_excess = maximum(low - centre, centre - high)
        scale = _compute_logistic_scale(
            model, tac, approximation, workspace[RESIDUAL_SUM_OF_SQUARES], curvature, bound_excess
        )
        scale = minimum(scale, _MAX_RELATIVE_SCALE * (high - low))
        tilt = _compute_vb_tilt(centre, scale) if i == order else splat(1.0)
        if has_low_uptake:
            matching_uniform = compute_logistic_cdf(particle[row], centre, scale, low, high)
            matching_uniform = _tilt_uniform(matching_uniform, 1.0 / tilt)[0]
            particle[uniform_row] = where(
                particle[LOW_UPTAKE] > 0.0, matching_uniform, particle[uniform_row]
            )
        u, tilt_density = (
            _tilt_uniform(particle[uniform_row], tilt)
            if i == order
            else (particle[uniform_row], tilt)
        )
        value, logistic_density = compute_logistic_quantile(u, centre, scale, low, high)
        if has_low_uptake:
            logistic_density = where(
                _is_unreachable(particle, row, value, scale), _ZERO_WEIGHT_DENSITY, logistic_density
            )
        particle[row] = value
        workspace[DENSITY] *= tilt_density * logistic_density
    else:
        particle[row] = 0.0
    workspace[RESIDUAL_SUM_OF_SQUARES] += (
        curvature * (particle[row] - centre) * (particle[row] - centre)
    )


@kernel
def _is_unreachable(particle: Rows, row: int, value: Lanes, scale: Lanes) -> Lanes:
    """Return a mask of the low-uptake lanes whose value no float32 uniform maps to.

    All such values collapse onto the last reachable one, where the proposal density is then far too
    low. The posterior is negligible that far out, so those particles must get no weight.
    """
    displacement = maximum(value - particle[row], particle[row] - value)
    return (particle[LOW_UPTAKE] > 0.0) & (displacement > 0.5 * scale)


@kernel
def _tilt_uniform(u: Lanes, tilt: Lanes) -> tuple[Lanes, Lanes]:
    """Return a Moebius map of uniform `u`, and its density: `tilt` at 0, and 1 / `tilt` at 1."""
    divisor = u + tilt * (1.0 - u)
    return minimum(u / divisor, MAX_UNIFORM), divisor * divisor / tilt


@kernel
def _compute_vb_tilt(centre: Lanes, scale: Lanes) -> Lanes:
    """Return the tilt that follows the decrease of vB's prior across the range of the draws."""
    low, high = maximum(centre - scale, 0.0), minimum(maximum(centre, 0.0) + 1.5 * scale, 1.0)
    return (high + VB_OFFSET) / (minimum(low, high) + VB_OFFSET)


@kernel
def _compute_logistic_scale(
    model: CompiledModel,
    tac: CompiledTac,
    approximation: GaussianApproximation,
    rss: Lanes,
    curvature: Lanes,
    bound_excess: Lanes,
) -> Lanes:
    """Return the scale for a coefficient whose solution lies `bound_excess` beyond its bounds."""
    degrees_of_freedom = model.frame_count - 3.0
    min_noise_sd = max(tac.noise_floor, _MIN_NOISE_FRACTION * approximation.noise_sd)
    variance = maximum(rss * (1 / degrees_of_freedom), min_noise_sd * min_noise_sd)
    # Weighted least squares overstates the curvature of a t likelihood.
    scale = _SCALE_PER_SD * sqrt(variance * (1 + approximation.mean_inverse_nu) / curvature)
    # Far outside the bounds sigma grows with the distance, and the tail is polynomial.
    return maximum(scale, bound_excess * (1.5 / degrees_of_freedom))


@kernel
def compute_activity_weighted_rss(
    model: CompiledModel, tac: CompiledTac, approximation: GaussianApproximation, predicted: Rows
) -> Lanes:
    """Return each particle's rss, with frames weighted by the variance that it predicts.

    `predicted` has one row for each frame. The sum includes the approximation's robust weights, the
    gamma prior on the precision, and an allowance for the pseudo-priors.
    """
    rss = splat(2 * model.prior.precision_rate)
    for j in range(model.frame_count):
        residual = tac.values[j] - predicted[j]
        rss += (
            approximation.robust_weight[j]
            * residual
            * residual
            / compute_relative_variance(model, predicted[j], j)
        )
    return rss * (1 + _PSEUDO_FRAME_COUNT / model.frame_count)


@kernel
def draw_noise_parameters(
    model: CompiledModel,
    tac: CompiledTac,
    approximation: GaussianApproximation,
    rss: Lanes,
    particle: Rows,
) -> Lanes:
    """Set the particle's 1 / nu, and then its log sigma near the best value for `rss`.

    Both come from the particle's uniforms. Returns their joint proposal density.
    """
    centre = 0.5 * log(
        rss * (1 / (model.frame_count + _PSEUDO_FRAME_COUNT + 2 * model.prior.precision_shape))
    )
    inverse_nu = splat(0.0)
    density = splat(1.0)
    if model.prior.has_t_errors:
        tilted_uniform, tilt_density = _tilt_uniform(
            particle[NU_UNIFORM], splat(approximation.nu_tilt)
        )
        inverse_nu = MAX_INVERSE_NU * tilted_uniform
        density = tilt_density * (1 / MAX_INVERSE_NU)
        centre += approximation.log_sigma_slope * (inverse_nu - approximation.mean_inverse_nu)
    log_sigma, logistic_density = compute_logistic_quantile(
        particle[SIGMA_UNIFORM],
        centre,
        splat(_SCALE_PER_SD * approximation.log_sigma_sd),
        splat(math.log(tac.noise_floor)),
        splat(MAX_LOG_SIGMA),
    )
    particle[INVERSE_NU] = inverse_nu
    particle[LOG_SIGMA] = log_sigma
    return density * logistic_density
