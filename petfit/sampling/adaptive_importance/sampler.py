"""The default sampler's kernel, which allocates effort to orders by their posterior probability.

An order's gap is the log posterior odds of the most probable order minus its own. An order with a
large gap contributes little to the model average, so it gets a lower effective sample size (ESS).
"""

import math

from petfit.jit.compiler import kernel
from petfit.jit.lanes import Lanes, maximum, reduce_max, splat, where
from petfit.jit.maths import LOG_ZERO, exp
from petfit.jit.structs import StructArray
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.models.parameters import ORDER_COUNT
from petfit.models.priors.density import count_free_rates
from petfit.numerics.arrays import Array
from petfit.sampling.adaptive_importance.importance import (
    adapt_until_efficient,
    draw_until_target_ess,
    estimate_log_evidence_upper_bound,
)
from petfit.sampling.adaptive_importance.tempered_smc import run_tempered_smc
from petfit.sampling.chunk_kernel import (
    OrderState,
    SamplerContext,
    compute_log_posterior_odds,
    find_most_probable_order,
    get_first_order,
    make_chunk_kernel,
)
from petfit.sampling.particles.particle_set import resample_particles
from petfit.sampling.particles.random_state import RandomState, draw_uniform
from petfit.sampling.particles.summary import PosteriorSummary
from petfit.sampling.proposal.gaussian_approximation import (
    initialise_approximation,
    refit_approximation,
)
from petfit.sampling.proposal.initial_components import (
    add_best_rate_component,
    add_prior_components,
)
from petfit.sampling.proposal.low_uptake import fit_low_uptake
from petfit.sampling.proposal.rate_fit import compute_rate_moments
from petfit.sampling.proposal.rate_mixture import initialise_mixture

# An order with this gap has a posterior probability below 1%, and is called minor.
_MINOR_ORDER_GAP_NATS = 4.8
# The fraction of the target ESS for an order with exactly that gap. The fraction then decreases
# with the square root of the order's probability, down to the minimum.
_MINOR_ORDER_EFFORT_FRACTION = 0.12
_MIN_EFFORT_FRACTION = 0.04
# An adaptation round draws this many blocks per component, plus one. Its particles are discarded,
# so larger rounds waste draws, whereas smaller ones fit the proposal worse.
_ROUND_BLOCKS_PER_COMPONENT = 4
# An order whose log prior odds are this far below a lower order's is seldom the most probable, so
# its adaptation rounds are halved.
_UNLIKELY_PRIOR_GAP_NATS = 2.0
# The log evidence that the first draws may miss, because a learned prior's components are narrow.
_LEARNED_PRIOR_MARGIN_NATS = 7.0
# Adaptation caps a deficit in log prior odds at this, so that an order which the prior excludes
# still reports its evidence.
_MAX_PRIOR_GAP_NATS = 20.0
# Added to _MINOR_ORDER_GAP_NATS per unit of log effort, so that precise runs neglect fewer orders.
_MARGIN_NATS_PER_LOG_EFFORT = 2.0
# Importance sampling that reaches this fraction of its target ESS is as accurate as tempered SMC.
_MIN_ESS_FRACTION = 0.4
# The ESS of the pilot run from which the other samplers construct their moves. It equals the
# default sampler's target at an effort of 1.
PILOT_ESS = 100.0
# The second pass revisits an order only if its target has grown by more than rounding error.
_MIN_TARGET_GROWTH = 1.01


def compute_log_odds_margin(target_ess: float) -> float:
    """Return the nats by which a high `target_ess` increases the gap that makes an order minor."""
    return max(math.log(target_ess / PILOT_ESS), 0.0) * _MARGIN_NATS_PER_LOG_EFFORT


@kernel
def compute_effort_fraction(gap: Lanes) -> Lanes:
    """Return the fraction of the target ESS for an order whose gap is `gap` nats."""
    minor_fraction = _MINOR_ORDER_EFFORT_FRACTION * exp(0.5 * (_MINOR_ORDER_GAP_NATS - gap))
    return where(gap < _MINOR_ORDER_GAP_NATS, 1.0, maximum(minor_fraction, _MIN_EFFORT_FRACTION))


@kernel
def adapt_all_orders(
    model: CompiledModel,
    context: SamplerContext,
    order_states: StructArray[OrderState],
    particles: Array,
    max_gap: float,
) -> None:
    """Adapt each order's proposal to its posterior, starting from the previous order's posterior.

    Adaptation of an order stops early if its gap clearly exceeds `max_gap` nats.
    """
    tac = context.tac
    random_state = context.random_state
    max_log_odds = LOG_ZERO
    max_log_prior_odds = LOG_ZERO
    for order in range(get_first_order(model), ORDER_COUNT):
        _initialise_proposal(model, tac, random_state, order_states, particles, order)
        state = order_states[order]
        log_prior_odds = state.log_prior_odds
        capped_log_prior_odds = max(log_prior_odds, max_log_prior_odds - _MAX_PRIOR_GAP_NATS)
        min_log_evidence = max_log_odds - max_gap - capped_log_prior_odds
        block_count = _ROUND_BLOCKS_PER_COMPONENT * max(order, 1) + 1
        if model.prior.mixture.component_count[order]:
            min_log_evidence -= _LEARNED_PRIOR_MARGIN_NATS
            block_count -= order
        elif log_prior_odds < max_log_prior_odds - _UNLIKELY_PRIOR_GAP_NATS:
            block_count //= 2
        adapt_until_efficient(
            model, tac, state, random_state, particles[order], block_count, min_log_evidence
        )
        max_log_odds = max(max_log_odds, compute_log_posterior_odds(order_states, order))
        max_log_prior_odds = max(max_log_prior_odds, log_prior_odds)


@kernel
def _initialise_proposal(
    model: CompiledModel,
    tac: CompiledTac,
    random_state: RandomState,
    order_states: StructArray[OrderState],
    particles: Array,
    order: int,
) -> None:
    """Initialise the proposal of `order` from the previous order's particles, if it has tissue."""
    proposal = order_states[order].proposal
    approximation = proposal.approximation
    proposal.order = order
    approximation.order = order

    previous_order = max(order - 1, 0)
    previous_rates = order_states[previous_order].proposal.rates
    if previous_order:
        previous_set = order_states[previous_order].particle_set
        previous_particles = particles[previous_order]
        offset = draw_uniform(random_state)
        resample_particles(previous_set, previous_particles, offset, previous_set.resampled_block)
        refit_approximation(
            model, tac, previous_order, approximation, previous_set, previous_particles
        )
        compute_rate_moments(
            previous_rates.rate_count, previous_rates, previous_set, previous_particles, -1
        )
    else:
        initialise_approximation(model, tac, approximation)
    fit_low_uptake(model, approximation, -1.0, proposal.low_uptake)

    rate_count = count_free_rates(model.prior, order)
    log_max_rate = math.log(model.prior.max_rate)
    initialise_mixture(
        proposal.rates, rate_count, tac.log_min_rate, log_max_rate, previous_rates.moments
    )
    if rate_count == 1:
        add_best_rate_component(model, order, approximation, proposal.rates)
    elif model.prior.mixture.component_count[order]:
        add_prior_components(model, tac, proposal)


@kernel
def _sample_tac(
    model: CompiledModel,
    context: SamplerContext,
    order_states: StructArray[OrderState],
    particles: Array,
    particle_buffer: Array,
    summary: PosteriorSummary,
) -> None:
    """Adapt every order's proposal, and then sample each order to the ESS that its gap requires."""
    tac = context.tac
    random_state = context.random_state
    max_gap = _MINOR_ORDER_GAP_NATS + context.log_odds_margin
    adapt_all_orders(model, context, order_states, particles, max_gap)
    # The second pass raises the target of an order whose gap was overestimated in the first.
    for _ in range(2):
        for order in range(get_first_order(model), ORDER_COUNT):
            state = order_states[order]
            best_order = find_most_probable_order(model, order_states)
            max_log_odds = compute_log_posterior_odds(order_states, best_order)
            gap = max_log_odds - estimate_log_evidence_upper_bound(state) - state.log_prior_odds
            effort_fraction = compute_effort_fraction(splat(gap - context.log_odds_margin))
            target_ess = context.target_ess * reduce_max(effort_fraction)
            # An order with too few components serves only to initialise the next one.
            is_auxiliary = 0 < order < model.prior.min_component_count
            if target_ess > _MIN_TARGET_GROWTH * summary.target_ess[order] and not is_auxiliary:
                summary.target_ess[order] = target_ess
                blocks = particles[order]
                draw_until_target_ess(model, tac, state, random_state, blocks, target_ess)
                if state.effective_size < _MIN_ESS_FRACTION * target_ess:
                    run_tempered_smc(model, tac, state, random_state, blocks, particle_buffer[0])


sample_chunk = make_chunk_kernel(_sample_tac)
