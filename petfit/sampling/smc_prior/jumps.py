"""Independence Metropolis moves (jumps), for what a random walk cannot explore.

With sigma unknown, prior * likelihood^power passes abruptly from curves that ignore the data to
curves that fit, and a vague prior almost never draws a slow rate. A jump proposes new rates, draws
the amplitudes around their least-squares solution, and shifts log sigma with the residuals.

With sigma integrated out, an amplitude at distance r sinh(v) from its solution, where r doubles the
rss, has density cosh(v)^-f in v. The degrees of freedom f are power * frame_count less the
amplitudes still to be drawn. A logistic in v matches that, down to the nearly scale-free tails of
small f.
"""

import math

from petfit.data.frames import FRAME_CAPACITY
from petfit.jit.compiler import kernel
from petfit.jit.lanes import Lanes, Rows, allocate_scratch, splat, sqrt
from petfit.jit.maths import arcsinh, clip, exp, log
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.models.likelihood import EXPANSION_ROWS, expand_rates
from petfit.models.parameters import INVERSE_NU, LOG_RATE, LOG_SIGMA, PHI, VB
from petfit.sampling.chunk_kernel import TemperingState
from petfit.sampling.particles.layout import AMPLITUDE_DENSITY, LOG_RESIDUAL_SD, PARTICLE_ROWS
from petfit.sampling.particles.random_state import RandomState, draw_uniform, draw_uniform_lanes
from petfit.sampling.particles.random_walk import accept_or_reject, compute_log_target_ratio
from petfit.sampling.proposal.gaussian_approximation import GaussianApproximation
from petfit.sampling.proposal.joint import Proposal
from petfit.sampling.proposal.least_squares import (
    SYSTEM_ROWS,
    get_conditional_solution,
    solve_amplitudes,
)
from petfit.sampling.proposal.logistic import (
    compute_logistic_log_density,
    compute_logistic_quantile,
)
from petfit.sampling.proposal.rate_draws import draw_from_mixture_pair, insert_sorted
from petfit.sampling.proposal.rate_mixture import RateMixture, compute_mixture_density
from petfit.sampling.smc_prior.population import compute_log_densities, predict_with_residual_sd

# At a low power f would be zero or less, which has no density. This floor keeps the tails wide.
_MIN_DEGREES_OF_FREEDOM = 0.4
# The fraction of jumps that redraw one rate from its whole range, and so can find what both
# mixtures miss. More would leave fewer for the mixtures' better-targeted draws.
_SINGLE_RATE_PROBABILITY = 0.2


@kernel
def apply_jump_moves(
    model: CompiledModel,
    tac: CompiledTac,
    tempering: TemperingState,
    pilot: Proposal,
    random_state: RandomState,
    particle: Rows,
) -> None:
    """Apply `tempering.jump_count` Metropolis-Hastings jumps to one block of particles, in place.

    The proposals use `pilot`, which was adapted to the untempered posterior.
    """
    proposed = allocate_scratch(PARTICLE_ROWS)
    predicted = allocate_scratch(FRAME_CAPACITY)
    _evaluate_amplitude_proposal(
        model, tac, pilot.approximation, tempering.power, random_state, particle, predicted, False
    )
    for _ in range(tempering.jump_count):
        log_ratio = _propose_rates(tempering, pilot, random_state, particle, proposed)
        _evaluate_amplitude_proposal(
            model,
            tac,
            pilot.approximation,
            tempering.power,
            random_state,
            proposed,
            predicted,
            True,
        )
        proposed[LOG_SIGMA] = (
            particle[LOG_SIGMA] + proposed[LOG_RESIDUAL_SD] - particle[LOG_RESIDUAL_SD]
        )
        proposed[INVERSE_NU] = particle[INVERSE_NU]
        compute_log_densities(model, tac, pilot.order, tempering, proposed, predicted)
        log_ratio += particle[AMPLITUDE_DENSITY] - proposed[AMPLITUDE_DENSITY]
        tempering.accepted_jump_count += accept_or_reject(
            random_state,
            log_ratio + compute_log_target_ratio(tempering.power, proposed, particle),
            proposed,
            particle,
            particle,
        )


@kernel
def _propose_rates(
    tempering: TemperingState,
    pilot: Proposal,
    random_state: RandomState,
    particle: Rows,
    proposed: Rows,
) -> Lanes:
    """Redraw one rate, or draw all from the particles' mixture or the pilot's, into `proposed`.

    Returns the log ratio of the reverse and forward proposal densities.
    """
    if draw_uniform(random_state) < _SINGLE_RATE_PROBABILITY:
        _replace_one_rate(tempering.rate_mixture, random_state, particle, proposed)
        return splat(0.0)
    draw_from_mixture_pair(tempering.rate_mixture, pilot.rates, random_state, proposed)
    reverse = compute_mixture_density(tempering.rate_mixture, particle) + compute_mixture_density(
        pilot.rates, particle
    )
    forward = compute_mixture_density(tempering.rate_mixture, proposed) + compute_mixture_density(
        pilot.rates, proposed
    )
    return log(reverse / forward)


@kernel
def _replace_one_rate(
    mixture: RateMixture, random_state: RandomState, current: Rows, proposed: Rows
) -> None:
    """Replace a random rate by a log-uniform draw, keeping the rates sorted. This is symmetric."""
    replaced_index = int(draw_uniform(random_state) * mixture.rate_count)
    for i in range(mixture.rate_count):
        proposed[LOG_RATE + i] = current[LOG_RATE + i]
        if i == replaced_index:
            proposed[LOG_RATE + i] = mixture.min_log_rate + draw_uniform_lanes(random_state) * (
                mixture.max_log_rate - mixture.min_log_rate
            )
        insert_sorted(proposed, i)


@kernel
def _evaluate_amplitude_proposal(
    model: CompiledModel,
    tac: CompiledTac,
    approximation: GaussianApproximation,
    power: float,
    random_state: RandomState,
    particle: Rows,
    predicted: Rows,
    redraw: bool,
) -> None:
    """Fill AMPLITUDE_DENSITY, LOG_RESIDUAL_SD and `predicted`, with new amplitudes if `redraw`."""
    order = approximation.order
    expansion = allocate_scratch(EXPANSION_ROWS)
    system = allocate_scratch(SYSTEM_ROWS)
    expand_rates(model, order, particle, expansion)
    rss = solve_amplitudes(model, order, approximation, expansion, system)
    rss += model.frame_count * tac.noise_floor * tac.noise_floor
    log_density = splat(0.0)
    for i in range(order, -1, -1):
        row = VB if i == order else PHI + i
        centre, curvature, low, high = get_conditional_solution(
            model.prior, order, i, system, particle
        )
        if row == VB and not model.prior.fits_vb[order]:
            particle[VB] = 0.0
        else:
            degrees_of_freedom = max(power * model.frame_count - (i + 1), _MIN_DEGREES_OF_FREEDOM)
            scale = splat(max(0.65 / math.sqrt(degrees_of_freedom), 1 / degrees_of_freedom))
            radius = sqrt(rss / curvature)
            v_low = arcsinh((low - centre) / radius)
            v_high = arcsinh((high - centre) / radius)
            if redraw:
                exp_v = exp(
                    compute_logistic_quantile(
                        draw_uniform_lanes(random_state), splat(0.0), scale, v_low, v_high
                    )[0]
                )
                particle[row] = clip(centre + 0.5 * radius * (exp_v - 1.0 / exp_v), low, high)
            z = (particle[row] - centre) / radius
            log_density += compute_logistic_log_density(
                arcsinh(z), splat(0.0), scale, v_low, v_high
            )
            log_density -= log(radius * sqrt(1.0 + z * z))
        rss += curvature * (particle[row] - centre) * (particle[row] - centre)
    particle[AMPLITUDE_DENSITY] = log_density
    predict_with_residual_sd(model, tac, approximation, particle, expansion, predicted)
