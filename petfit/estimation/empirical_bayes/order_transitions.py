"""Estimate how often a scan's noise could hide a further tissue compartment.

A learned prior gives each kind of TAC the fewest tissues that explain it, so its voxels are certain
of their model order even where one more tissue would fit as well. The standard prior, under which
tables are fitted, keeps that uncertainty. Its odds for the higher orders are transferred to voxels.
"""

import numpy as np

from petfit.config.settings import Settings
from petfit.estimation.scan_parameters import ScanParameters
from petfit.models.parameters import ORDER_COUNT
from petfit.models.priors.learned import LearnedPrior
from petfit.numerics.arrays import Array, select_evenly_spaced
from petfit.sampling.posterior import sample_pilot_posterior

_VOXEL_COUNT = 600  # gives each transition probability to about 0.01
_SAMPLER_EFFORT = 0.5


def estimate_order_transition_matrix(
    scan_parameters: ScanParameters, settings: Settings, prior: LearnedPrior
) -> Array:
    """Return a matrix that moves probability from the learned prior's model orders to higher ones.

    Element (m, n) is the probability of n >= m kinetic components under the standard prior, among
    voxels that have m under `prior`. The shape is (ORDER_COUNT, ORDER_COUNT), and rows sum to 1.
    """
    tacs = select_evenly_spaced(scan_parameters.sample_tacs, _VOXEL_COUNT)

    def compute_order_probabilities(learned_prior: LearnedPrior | None) -> Array:
        compiled = scan_parameters.apply_voxel_correction(
            scan_parameters.compile_model(settings.model, scan_parameters.delay, learned_prior)
        )
        posteriors = sample_pilot_posterior(
            compiled,
            tacs,
            settings.sampler_options,
            scan_parameters.min_rate,
            effort=_SAMPLER_EFFORT,
        )
        return np.nan_to_num(posteriors.summary.probability)

    learned_probabilities = compute_order_probabilities(prior)
    standard_probabilities = compute_order_probabilities(None)
    counts = np.eye(ORDER_COUNT)  # a pseudocount keeps an order that no voxel has unchanged
    for m in range(settings.model.count_components(1), ORDER_COUNT):
        tail = standard_probabilities[:, m:].astype(float) + 1e-30
        counts[m, m:] += learned_probabilities[:, m] @ (tail / tail.sum(axis=1, keepdims=True))
    return counts / counts.sum(axis=1, keepdims=True)
