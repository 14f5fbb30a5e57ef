"""A defensive component of the proposal, for a voxel with almost no uptake.

The standard prior of K1 is log-uniform, so it has a spike near zero. That holds real mass when the
uptake is within a few noise SDs of none, and a normal approximation misses it. In such a voxel some
of the particles take their amplitudes from the prior, near the fit of blood alone.
"""

import math

from petfit.jit.compiler import kernel
from petfit.jit.lanes import Lanes, Rows, splat, where
from petfit.jit.maths import exp, log
from petfit.models.compiled import CompiledModel
from petfit.models.parameters import K1, PHI, VB
from petfit.models.priors.density import VB_OFFSET
from petfit.sampling.particles.random_state import RandomState, draw_uniform_lanes
from petfit.sampling.proposal.gaussian_approximation import GaussianApproximation

# The uptake, in noise SDs, beyond which the likelihood leaves the prior's spike no real mass.
_CLEAR_UPTAKE_NOISE_SDS = 6.0
# The mixture weight before any particle is weighted. It then follows the posterior mass that such
# draws account for, between 5% and 90%, so that neither kind of draw dies out.
_INITIAL_WEIGHT = 0.3
_MIN_WEIGHT = 0.05
_WEIGHT_RANGE = 0.85
# In standard errors around the fit of blood alone. A wider range wastes draws.
_VB_HALF_WIDTH = 2.5


class LowUptakeProposal:
    """The component of the proposal that draws K1 log-uniformly from just above its minimum."""

    mixture_weight: float  # 0 where the uptake is clear
    log_k1_range: float
    # vB is drawn from its prior on an interval, where 1 / (vB + VB_OFFSET) is uniform.
    min_inverse_vb: float
    max_inverse_vb: float


@kernel
def fit_low_uptake(
    model: CompiledModel,
    approximation: GaussianApproximation,
    responsibility: float,
    low_uptake: LowUptakeProposal,
) -> None:
    """Set `low_uptake` for one voxel, or give it a weight of 0 if the uptake is clear.

    `responsibility` is the fraction of the importance weight that its draws account for, or
    negative before any have been made.
    """
    data_column = model.basis.term_count + 1
    prior = model.prior
    is_applicable = prior.is_standard and approximation.order > 0
    if not (
        is_applicable
        and approximation.r_factor[1, data_column]
        < _CLEAR_UPTAKE_NOISE_SDS * approximation.noise_sd
    ):
        low_uptake.mixture_weight = 0.0
        return
    low_uptake.mixture_weight = (
        _INITIAL_WEIGHT if responsibility < 0 else _MIN_WEIGHT + _WEIGHT_RANGE * responsibility
    )
    low_uptake.log_k1_range = math.log(min(approximation.prior_sd[0] / prior.min_k1 + 10, 1e3))
    vb_estimate = min(
        max(approximation.r_factor[0, data_column] / approximation.r_factor[0, 0], 0.0),
        0.99 * prior.max_vb,
    )
    half_width = _VB_HALF_WIDTH * approximation.noise_sd / approximation.r_factor[0, 0]
    low_uptake.min_inverse_vb = 1 / (
        min(vb_estimate + half_width, 0.999 * prior.max_vb) + VB_OFFSET
    )
    low_uptake.max_inverse_vb = 1 / (max(vb_estimate - half_width, 0.0) + VB_OFFSET)


@kernel
def draw_low_uptake(
    model: CompiledModel,
    order: int,
    low_uptake: LowUptakeProposal,
    random_state: RandomState,
    particle: Rows,
) -> None:
    """Fill a block's phi and vB: K1 is log-uniform, and is split by a flat Dirichlet draw."""
    phi_sum = splat(0.0)
    for i in range(order):
        particle[PHI + i] = 0.0 - log(draw_uniform_lanes(random_state))
        phi_sum += particle[PHI + i]
    k1 = model.prior.min_k1 * exp(low_uptake.log_k1_range * draw_uniform_lanes(random_state))
    for i in range(order):
        particle[PHI + i] *= k1 / phi_sum
    width = low_uptake.max_inverse_vb - low_uptake.min_inverse_vb
    particle[VB] = (
        1.0 / (low_uptake.min_inverse_vb + width * draw_uniform_lanes(random_state)) - VB_OFFSET
    )


@kernel
def compute_low_uptake_density(
    model: CompiledModel, order: int, low_uptake: LowUptakeProposal, particle: Rows
) -> Lanes:
    """Return the density with which `draw_low_uptake` gives each particle's phi and vB."""
    density = splat(1 / low_uptake.log_k1_range)
    for i in range(order):
        density *= max(i, 1) / particle[K1]
    is_supported = particle[K1] <= model.prior.min_k1 * math.exp(low_uptake.log_k1_range)
    if model.prior.fits_vb[order]:
        inverse = 1.0 / (particle[VB] + VB_OFFSET)
        density *= inverse * inverse / (low_uptake.max_inverse_vb - low_uptake.min_inverse_vb)
        is_supported &= (inverse >= low_uptake.min_inverse_vb) & (
            inverse <= low_uptake.max_inverse_vb
        )
    return where(is_supported, density, 0.0)
