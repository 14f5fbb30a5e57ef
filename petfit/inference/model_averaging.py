"""Bayesian model averaging over the orders, and the addition of the scan's shared errors.

With p_m the posterior probability of order m, the outcome's mean is sum_m p_m mean_m, and its
variance follows from the law of total variance. The sampler supplies the mixture's quantiles.
Errors that the whole scan shares are added in quadrature to the SD and to each side of the
interval, unless the likelihood already had them.
"""

from dataclasses import dataclass, replace

import numpy as np

from petfit.estimation.shared_errors import SharedErrorTable
from petfit.inference.batches import SamplerInput
from petfit.inference.context import FitContext
from petfit.inference.derived_outcomes import INTERVAL_Z
from petfit.numerics.arrays import Array, Maps
from petfit.sampling.particles.summary import PosteriorSummary
from petfit.sampling.posterior import PosteriorBatch

_MIN_PROBABILITY = 1e-100  # keeps the outcome of an impossible order defined


@dataclass(frozen=True, kw_only=True)
class _AveragedOutcome:
    """The model-averaged outcome of each TAC, with its SD and central 90% interval."""

    value: Array
    sd: Array
    lower: Array
    upper: Array
    # The two parts of `sd`, once there is a shared error.
    independent_sd: Array | None = None
    shared_sd: Array | None = None

    def add_shared_error(
        self, relative_sd: Array, relative_lower_width: Array, relative_upper_width: Array
    ) -> _AveragedOutcome:
        """Add an error in quadrature, given its SD and interval widths as fractions of `value`."""
        value = self.value
        added_sd = value * relative_sd
        lower_width = np.hypot(value - self.lower, value * relative_lower_width)
        upper_width = np.hypot(self.upper - value, value * relative_upper_width)
        return _AveragedOutcome(
            value=value,
            sd=np.hypot(self.sd, added_sd),
            lower=np.maximum(value - lower_width, 0),
            upper=value + upper_width,
            independent_sd=self.sd if self.independent_sd is None else self.independent_sd,
            shared_sd=np.hypot(0.0 if self.shared_sd is None else self.shared_sd, added_sd),
        )


def compute_outcome_maps(
    context: FitContext, sampler_input: SamplerInput, posteriors: PosteriorBatch
) -> Maps:
    """Return the model-averaged outcome, K1, R1 and vB, and the results of each order, by map name.

    `posteriors` were sampled from `sampler_input`, and each array has one row for each of its TACs.
    """
    summary = posteriors.summary
    model = context.settings.model
    uses_median = context.settings.vd_statistic == "median"
    k1 = _average_over_orders(summary, summary.k1_mean)
    r1 = k1 / (context.parameters.input_function.reference_k1 or np.nan)

    outcome = _average_outcome(summary, uses_median)
    if sampler_input.whitened:
        fraction = sampler_input.whitened.compute_independent_variance_fraction(posteriors)
        outcome = _decompose_sd(outcome, fraction)
    elif shared_errors := context.parameters.shared_errors:
        outcome = _add_tabulated_error(outcome, shared_errors.voxel_error_table)
    reference = context.parameters.reference
    if reference and reference.error_per_contrast:
        contrast = model.compute_reference_contrast(outcome.value, r1)
        relative_sd = reference.error_per_contrast * contrast
        relative_width = INTERVAL_Z * relative_sd
        outcome = outcome.add_shared_error(relative_sd, relative_width, relative_width)

    probabilities = summary.probability
    outcome_by_order = summary.median_outcome if uses_median else summary.mean_outcome
    if context.order_transitions is not None:
        probabilities, outcome_by_order = _apply_order_transitions(
            probabilities, outcome_by_order, context.order_transitions
        )
    best_indices = probabilities.argmax(axis=1)

    name = model.outcome.name
    offset = np.float32(model.outcome_offset)
    maps = {
        name: outcome.value + offset,
        f"{name}_sd": outcome.sd,
        f"{name}_lower": outcome.lower + offset,
        f"{name}_upper": outcome.upper + offset,
        f"{name}_selected": outcome_by_order[np.arange(len(best_indices)), best_indices] + offset,
        f"{name}_by_order": model.select_tissue_orders(outcome_by_order) + offset,
        "model_order": model.convert_to_order(best_indices),
        "model_probability": probabilities.max(axis=1),
        "order_probabilities": model.select_tissue_orders(probabilities),
        "log_evidence": model.select_tissue_orders(summary.log_evidence),
        "k1": k1,
        "r1": r1,
        "vb": _average_over_orders(summary, summary.vb_mean),
    }
    if outcome.independent_sd is not None and outcome.shared_sd is not None:
        maps[f"{name}_own_sd"] = outcome.independent_sd
        maps[f"{name}_shared_sd"] = outcome.shared_sd
    return maps


def _average_over_orders(summary: PosteriorSummary, values: Array) -> Array:
    """Weight `values`, of shape (row_count, order_count), by the orders' probabilities."""
    return np.sum(summary.probability * values, axis=1)


def _average_outcome(summary: PosteriorSummary, uses_median: bool) -> _AveragedOutcome:
    """Return the model-averaged median (if `uses_median`) or mean, with its SD and 90% interval."""
    lower, median, upper = summary.averaged_quantiles.T
    mean = _average_over_orders(summary, summary.mean_outcome)
    variance = _average_over_orders(
        summary, summary.outcome_variance + (summary.mean_outcome - mean[:, None]) ** 2
    )
    return _AveragedOutcome(
        value=median if uses_median else mean, sd=np.sqrt(variance), lower=lower, upper=upper
    )


def _decompose_sd(outcome: _AveragedOutcome, independent_fraction: float) -> _AveragedOutcome:
    """Split an SD that includes the shared errors, given the variance's independent fraction."""
    return replace(
        outcome,
        independent_sd=independent_fraction**0.5 * outcome.sd,
        shared_sd=(1 - independent_fraction) ** 0.5 * outcome.sd,
    )


def _add_tabulated_error(outcome: _AveragedOutcome, table: SharedErrorTable) -> _AveragedOutcome:
    """Add to each voxel the shared error of the representative TACs with a similar outcome."""
    return outcome.add_shared_error(
        np.interp(outcome.value, table.outcome, table.relative_sd),
        np.interp(outcome.value, table.outcome, table.relative_lower_width),
        np.interp(outcome.value, table.outcome, table.relative_upper_width),
    )


def _apply_order_transitions(
    probabilities: Array, outcome_by_order: Array, transitions: Array
) -> tuple[Array, Array]:
    """Return both arrays after moving probability to orders whose extra tissue is undetectable.

    Such a tissue leaves the TAC, and therefore the outcome, as the lower order has it.
    """
    probabilities = probabilities.astype(float) + _MIN_PROBABILITY
    new_probabilities = probabilities @ transitions
    return new_probabilities, (probabilities * outcome_by_order) @ transitions / new_probabilities
