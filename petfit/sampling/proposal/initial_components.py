"""Components that initialise a RateMixture near the posterior, and so save rounds of adaptation."""

import math

from petfit.jit.compiler import kernel
from petfit.jit.lanes import (
    LANES,
    allocate_scratch,
    get_lane_indices,
    reduce_max,
    reduce_sum,
    view_rows,
    where,
)
from petfit.jit.maths import LOG_ZERO, exp, log
from petfit.models.compiled import CompiledModel, CompiledTac
from petfit.models.likelihood import EXPANSION_ROWS, expand_rates
from petfit.models.parameters import LOG_RATE, PARAMETER_ROWS
from petfit.sampling.particles.layout import LOG_PROPOSAL, LOG_WEIGHT, PARTICLE_ROWS
from petfit.sampling.proposal.gaussian_approximation import GaussianApproximation
from petfit.sampling.proposal.joint import Proposal, compute_importance_weights
from petfit.sampling.proposal.least_squares import SYSTEM_ROWS, solve_amplitudes
from petfit.sampling.proposal.rate_mixture import RateMixture, add_component, factorise_covariance

# Each pass evaluates one rate in each lane. The first finds the peak, and the second its width.
_SEARCH_PASS_COUNT = 2
# The next pass spans this many SDs either way, which hold nearly all of a normal peak.
_SEARCH_HALF_WIDTH_SDS = 3
# Most draws start at the best rate. The rest stay wide, in case outliers have biased that fit.
_BEST_RATE_WEIGHT = 0.8
# The approximation has no robust weights yet, so its likelihood is tempered by this power.
_LIKELIHOOD_POWER = 0.6
# The largest fraction of the first round's draws that the learned prior's components get. The rest
# serve a voxel that fits none of them.
_MAX_PRIOR_WEIGHT = 0.75
# The posterior at a component's mean shows only roughly how well it fits, so its odds are tempered.
_ODDS_POWER = 0.35
# A prior component with a lower probability is left out, since each costs time for every particle.
_MIN_COMPONENT_PROBABILITY = 0.04


@kernel
def add_best_rate_component(
    model: CompiledModel, order: int, approximation: GaussianApproximation, mixture: RateMixture
) -> None:
    """Add a component at the best-fitting rate to a `mixture` over one rate, by grid search."""
    particle = allocate_scratch(PARAMETER_ROWS)
    expansion = allocate_scratch(EXPANSION_ROWS)
    low = float(mixture.min_log_rate)
    high = float(mixture.max_log_rate)
    mean = 0.0
    variance = 0.0
    for _ in range(_SEARCH_PASS_COUNT):
        log_rate = particle[LOG_RATE] = low + (high - low) / LANES * (get_lane_indices() + 0.5)
        expand_rates(model, order, particle, expansion)
        rss = solve_amplitudes(
            model, order, approximation, expansion, allocate_scratch(SYSTEM_ROWS)
        )
        log_weight = (-0.5 * _LIKELIHOOD_POWER * model.frame_count) * log(rss)
        weight = exp(log_weight - reduce_max(log_weight))
        mean = reduce_sum(weight * log_rate) / reduce_sum(weight)
        variance = reduce_sum(weight * (log_rate - mean) * (log_rate - mean)) / reduce_sum(weight)
        variance += ((high - low) / LANES) ** 2 / 8
        half_width = _SEARCH_HALF_WIDTH_SDS * math.sqrt(variance)
        low, high = (
            max(mean - half_width, mixture.min_log_rate),
            min(mean + half_width, mixture.max_log_rate),
        )
    component = add_component(mixture, _BEST_RATE_WEIGHT)
    mixture.mean[component, 0] = mean
    mixture.covariance[component, 0, 0] = variance
    factorise_covariance(mixture, component)


@kernel
def add_prior_components(model: CompiledModel, tac: CompiledTac, proposal: Proposal) -> None:
    """Add each component of the learned prior that may fit `tac` to the proposal's rate mixture.

    Those components are narrow, so a broad proposal would easily miss them.
    """
    prior_mixture = model.prior.mixture
    order = proposal.order
    mixture = proposal.rates
    prior_count = int(prior_mixture.component_count[order])
    particle = allocate_scratch(PARTICLE_ROWS)
    for row in range(PARTICLE_ROWS):
        particle[row] = 0.5
    for i in range(mixture.rate_count):
        for lane in range(LANES):
            mixture.lane_buffer[lane] = prior_mixture.mean[order, lane % prior_count, i]
        particle[LOG_RATE + i] = view_rows(mixture.lane_buffer)[0]
    compute_importance_weights(model, tac, proposal, particle, 1, False)
    log_posterior = where(
        get_lane_indices() < prior_count, particle[LOG_WEIGHT] + particle[LOG_PROPOSAL], LOG_ZERO
    )
    odds = exp(_ODDS_POWER * (log_posterior - reduce_max(log_posterior)))
    view_rows(mixture.lane_buffer)[0] = odds * (1 / reduce_sum(odds))
    total_weight = _MAX_PRIOR_WEIGHT * prior_mixture.total_weight[order]
    assigned_weight = 0.0
    for prior_index in range(prior_count):
        if mixture.lane_buffer[prior_index] > _MIN_COMPONENT_PROBABILITY:
            assigned_weight += total_weight * mixture.lane_buffer[prior_index]
            component = add_component(
                mixture,
                total_weight
                * mixture.lane_buffer[prior_index]
                / (1 - total_weight + assigned_weight),
            )
            for i in range(mixture.rate_count):
                mixture.mean[component, i] = prior_mixture.mean[order, prior_index, i]
                for k in range(i + 1):
                    mixture.covariance[component, i, k] = prior_mixture.covariance[
                        order, prior_index, i, k
                    ]
            factorise_covariance(mixture, component)
