"""The full posterior of one voxel or region: its draws, and the TACs that they predict."""

from dataclasses import dataclass

import numpy as np

from petfit.inference.batches import group_by_model
from petfit.inference.model_averaging import compute_outcome_maps
from petfit.inference.plan import FitPlan
from petfit.models.compiled import predict_tacs
from petfit.models.kinetics.base import KineticModel
from petfit.models.likelihood import MIN_RELATIVE_ACTIVITY
from petfit.models.parameters import INVERSE_NU, K1, LOG_SIGMA, OUTCOME, PHI, RATE, VB
from petfit.numerics.arrays import Array, Maps

# A multiple of the SIMD width. This many independent draws locate the 5% quantile to within about
# 0.05 posterior SD.
DRAW_COUNT = 2048
_MIN_EFFORT = 20.0  # enough for smooth credible bands and histograms


@dataclass(frozen=True, kw_only=True)
class VoxelPosterior:
    """One TAC with its posterior draws. Sequences by order start at order 1."""

    measured_tac: Array  # in the fitted frames
    noise_scale: Array  # in each fitted frame
    results: Maps  # this TAC's row of the model-averaged maps
    order_probabilities: Array  # by order, before the order transition matrix is applied
    draws: list[Array]  # by order, each of shape (PARAMETER_ROWS, DRAW_COUNT)
    predicted_tacs: list[Array]  # by order, each of shape (DRAW_COUNT, fitted_frame_count)
    model: KineticModel
    reference_k1: float | None  # converts K1 to R1, if the model reports R1

    @property
    def draw_orders(self) -> Array:
        """An order for each draw, by stratified sampling of the orders; 0 is the null order."""
        cumulative_probabilities = np.cumsum(self.order_probabilities)
        strata = (np.arange(DRAW_COUNT) + 0.5) / DRAW_COUNT
        orders = np.searchsorted(cumulative_probabilities, strata) + 1
        # Strata beyond the last order belong to the null order, which has the remaining mass.
        orders %= len(cumulative_probabilities) + 1
        return np.random.default_rng(0).permutation(orders)

    def mix_orders(self, draws_by_order: list[Array]) -> Array:
        """Return model-averaged draws, taking each from the order that `draw_orders` gives it.

        Every array has shape (DRAW_COUNT, ...), as has the result. The null order's draws are 0.
        """
        stacked = np.array([np.zeros_like(draws_by_order[0]), *draws_by_order])
        return stacked[self.draw_orders, np.arange(DRAW_COUNT)]

    def make_draw_table(self) -> Maps:
        """Return equally weighted model-averaged draws, as one column for each parameter.

        A parameter is NaN in the draws whose order does not have it.
        """
        draws = self.mix_orders([order_draws.T for order_draws in self.draws]).T
        orders = self.draw_orders
        columns = {"order": orders, self.model.outcome.name: draws[OUTCOME]}
        if any(quantity.name == "r1" for quantity in self.model.averages):
            return columns | {"r1": draws[K1] / self.reference_k1}
        columns["k1"] = draws[K1]
        columns["vb"] = np.where(orders > 0, draws[VB], np.nan)
        for i in range(len(self.model.orders)):
            columns[f"phi_{i + 1}"] = np.where(orders > i, draws[PHI + i], np.nan)
            columns[f"theta_{i + 1}"] = np.where(orders > i, draws[RATE + i], np.nan)
        columns["inverse_nu"] = np.where(orders > 0, draws[INVERSE_NU], np.nan)
        return columns


def sample_voxel_posterior(plan: FitPlan, row: int) -> VoxelPosterior | None:
    """Sample the posterior of the plan's TAC at index `row`, on the CPU and with a high effort.

    Return None if the TAC is unusable.
    """
    context = plan.context
    model = plan.settings.model
    group = next(group_by_model(context, plan.batch.select(np.array([row]))), None)
    if group is None:
        return None
    effort = max(context.sampler_options.effort, _MIN_EFFORT)
    options = context.sampler_options.derive(sampler="smc", effort=effort, device="cpu")
    posteriors = group.sampler_input.sample_individually(options, DRAW_COUNT)
    maps = compute_outcome_maps(context, group.sampler_input, posteriors)

    # Predictions are compared with the measured TAC, so this model is not whitened or denoised.
    compiled = group.delay_model.compiled
    if not context.has_independent_noise:
        compiled = plan.parameters.apply_voxel_correction(compiled)
    frame_count = group.measured_tacs.shape[1]
    component_counts = [model.count_components(order) for order in model.orders]
    draws = [posteriors.draws[0, component_count - 1] for component_count in component_counts]
    predicted_tacs = [
        predict_tacs(compiled, component_count, order_draws) / compiled.scale[:frame_count]
        for component_count, order_draws in zip(component_counts, draws, strict=True)
    ]

    order_probabilities = model.select_tissue_orders(posteriors.summary.probability[0])
    sigma = np.exp(np.median(draws[order_probabilities.argmax()][LOG_SIGMA]))
    noise_scale = sigma / group.sampler_input.compiled.scale[:frame_count]
    if compiled.variance_follows_activity:
        relative_activity = np.abs(posteriors.predicted_tacs[0]) / compiled.input_peak
        noise_scale *= np.sqrt(relative_activity + MIN_RELATIVE_ACTIVITY)

    for order_draws in draws:
        order_draws[OUTCOME] += model.outcome_offset
    return VoxelPosterior(
        measured_tac=group.measured_tacs[0],
        noise_scale=noise_scale,
        results={name: values[0] for name, values in maps.items()},
        order_probabilities=order_probabilities,
        draws=draws,
        predicted_tacs=predicted_tacs,
        model=model,
        reference_k1=plan.parameters.input_function.reference_k1,
    )
