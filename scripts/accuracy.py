"""Compare the error of V_D with the baseline methods', on phantoms that were not used for tuning.

petfit is given neither the delay nor the noise profile. Errors are relative, and exclude the
lesion, which has a separate column.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import click
import joblib
import numpy as np

from petfit.analysis.occupancy import fit_lassen_plot
from petfit.inference.result import FitResult
from petfit.numerics.arrays import Array, select_evenly_spaced
from scripts import baselines
from scripts.command_line import format_row
from scripts.phantoms import LESION_LABEL, PhantomCase, SimulatedScan, simulate_phantom

_TWO_TISSUE_TRACERS = ("fast", "slow", "low-binding")
_BASELINE_VOXEL_COUNT = 3000
_OCCUPANCY = 0.7
# Per minute. Two-tissue least squares is also run with this bound, and printed in parentheses.
_FIXED_MIN_RATE = 0.006


class Score(NamedTuple):
    """The accuracy of one fit. Every field is in per cent."""

    rmse: float
    bias: float  # the median
    coverage: float
    lesion_error: float  # the error of the lesion's median
    order_accuracy: float


def _compute_relative_rmse(values: Array, truth: Array) -> float:
    """Return the RMS relative error of `values` in per cent, ignoring NaN."""
    return 100 * float(np.sqrt(np.nanmean((values / truth - 1) ** 2)))


def score_fit(simulated: SimulatedScan, fit: FitResult) -> Score:
    """Compare the outcome, intervals and model orders in `fit` with the phantom's true values."""
    truth = simulated.truth
    is_lesion = simulated.labels == LESION_LABEL
    outcome_name = fit.settings.model.outcome.name
    values, lower, upper = (
        fit.maps[outcome_name + suffix][simulated.mask] for suffix in ("", "_lower", "_upper")
    )
    return Score(
        rmse=_compute_relative_rmse(values[~is_lesion], truth[~is_lesion]),
        bias=100 * float(np.median(values / truth) - 1),
        coverage=100 * float(np.mean((lower <= truth) & (truth <= upper))),
        lesion_error=100 * float(np.median(values[is_lesion]) / np.median(truth[is_lesion]) - 1),
        order_accuracy=100
        * float(np.mean(fit.model_order[simulated.mask] == simulated.true_order)),
    )


def compute_baseline_errors(
    case: PhantomCase, simulated: SimulatedScan, min_rate: float, smoothing_sd: float
) -> dict[str, float]:
    """Return each baseline method's relative RMSE in per cent, on voxels outside the lesion.

    `min_rate` bounds the rates, per minute. The scan is first smoothed by `smoothing_sd` voxels.
    """
    candidate_indices = np.flatnonzero(simulated.labels != LESION_LABEL)
    row_indices = select_evenly_spaced(candidate_indices, _BASELINE_VOXEL_COUNT)
    tacs = baselines.smooth_tacs(simulated, smoothing_sd)[row_indices].astype(float)
    estimates = baselines.estimate_by_baselines(simulated, tacs, case.delay, min_rate)
    truth = simulated.truth[row_indices]
    return {name: _compute_relative_rmse(values, truth) for name, values in estimates.items()}


def compare_with_baselines(label: str, case: PhantomCase) -> str:
    """Fit the phantom of `case` by every method, and return its row of the table."""
    simulated = simulate_phantom(case)
    default_fit = simulated.fit(spatial=False, workers=1)
    default = score_fit(simulated, default_fit)
    spatial = score_fit(simulated, simulated.fit(spatial=True, workers=1))

    min_rate = default_fit.learned["slowest_rate"]
    errors = {
        sd: compute_baseline_errors(case, simulated, min_rate, sd) for sd in baselines.SMOOTHING_SDS
    }
    fixed_bound_error = compute_baseline_errors(case, simulated, _FIXED_MIN_RATE, 0)["2T"]
    unsmoothed_error, unsmoothed_method = min((error, name) for name, error in errors[0].items())
    best_error, best_method, best_sd = min(
        (error, name, sd) for sd in errors for name, error in errors[sd].items()
    )
    smoothing_suffix = f", {best_sd:g}" if best_sd else ""
    return format_row(
        label,
        f"{errors[0]['2T']:.1f} ({fixed_bound_error:.1f})",
        f"{unsmoothed_error:.1f} {unsmoothed_method}",
        f"{best_error:.1f} {best_method}{smoothing_suffix}",
        f"{default.rmse:.1f}, {spatial.rmse:.1f}",
        f"{default.coverage:.0f}, {spatial.coverage:.0f}",
        f"{default.lesion_error:+.0f}, {spatial.lesion_error:+.0f}",
        f"{default.order_accuracy:.1f}, {spatial.order_accuracy:.1f}",
    )


def generate_cases(voxel_count: int, seed: int) -> Iterator[tuple[str, PhantomCase]]:
    """Yield the label and the case of each row of the table. Their seeds count up from `seed`."""
    for noise in (0.15, 0.05, 0.3):
        for index, tracer in enumerate((*_TWO_TISSUE_TRACERS, "one-tissue")):
            case = PhantomCase(tracer, noise, voxel_count=voxel_count, seed=seed + index)
            yield f"{tracer}, {noise:.0%}", case
    variants: dict[str, Callable[[PhantomCase], PhantomCase]] = {
        "rough tissue": partial(replace, texture="rough"),
        "uniform tissue": partial(replace, texture="flat"),
        "white noise": partial(replace, smoothing=0.0),
        "correlation 0.9": partial(replace, smoothing=1.55),
        "t noise": partial(replace, degrees_of_freedom=4.0),
        "moved frame": partial(replace, has_motion=True),
    }
    for index, (name, make_variant) in enumerate(variants.items()):
        tracer = _TWO_TISSUE_TRACERS[index % len(_TWO_TISSUE_TRACERS)]
        case = PhantomCase(tracer, voxel_count=voxel_count, seed=seed + 4 + index)
        yield f"{tracer}, {name}", make_variant(case)


def _estimate_occupancy(baseline_vd: Array, blocked_vd: Array, labels: Array) -> float:
    """Return the slope of the Lassen plot of the regions' mean V_D, in per cent."""
    baseline_means, blocked_means = (
        np.array([vd[labels == label].mean() for label in range(1, LESION_LABEL)])
        for vd in (baseline_vd, blocked_vd)
    )
    return 100 * fit_lassen_plot(baseline_means, blocked_means).occupancy


def compute_occupancy_errors(case: PhantomCase) -> dict[str, float]:
    """Return the error of the occupancy for each choice of prior, in percentage points.

    The true value is the slope of the Lassen plot of the true V_D.
    """
    baseline = simulate_phantom(replace(case, occupancy=0.0))
    blocked = simulate_phantom(replace(case, occupancy=_OCCUPANCY))
    fits = {"per-scan": [scan.fit(workers=1) for scan in (baseline, blocked)]}
    priors = [fit.prior for fit in fits["per-scan"]]
    for name, prior in (("merged", priors), ("baseline's", priors[0])):
        fits[name] = [scan.fit(prior=prior, workers=1) for scan in (baseline, blocked)]
    labels = baseline.labels
    mask = baseline.mask
    truth = _estimate_occupancy(baseline.truth, blocked.truth, labels)
    return {
        name: _estimate_occupancy(baseline_fit.vd[mask], blocked_fit.vd[mask], labels) - truth
        for name, (baseline_fit, blocked_fit) in fits.items()
    }


def _report_occupancy(case: PhantomCase) -> str:
    errors = compute_occupancy_errors(case)
    error_text = ", ".join(f"{name} {error:+.1f}" for name, error in errors.items())
    return f"Occupancy error in points, {case.tracer}, by prior: {error_text}"


def _report_bias(case: PhantomCase, preset: str) -> str:
    simulated = simulate_phantom(case)
    result = score_fit(simulated, simulated.fit(config=preset, workers=1))
    return (
        f"{case.tracer}, {case.noise:.0%} noise: median bias {result.bias:+.1f}%, "
        f"RMSE {result.rmse:.1f}%, coverage {result.coverage:.0f}%"
    )


def _generate_jobs(voxel_count: int, seed: int) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield the label of each line of output, and a function that computes the line."""
    for label, case in generate_cases(voxel_count, seed):
        yield label, partial(compare_with_baselines, label, case)
    make_case = partial(PhantomCase, voxel_count=voxel_count, seed=seed)
    for tracer in _TWO_TISSUE_TRACERS:
        yield "occupancy", partial(_report_occupancy, make_case(tracer, 0.15))
    for tracer in ("very-slow", "very-slow-two"):
        yield "bias", partial(_report_bias, make_case(tracer, 0.03), "default")
    for noise in (0.05, 0.15):
        yield "bias", partial(_report_bias, make_case("trapped", noise), "irreversible")


@click.command(context_settings={"show_default": True})
@click.option("--voxels", "voxel_count", default=40_000)
@click.option("--seed", default=200)
@click.option("--only", "label_filter", default="", help="Only the rows whose label contains this.")
def main(voxel_count: int, seed: int, label_filter: str) -> None:
    """Print the accuracy of V_D on each phantom, then occupancy errors and biases."""
    click.echo(
        "Pairs are without and with --spatial. A baseline's number is its smoothing SD, in voxels."
    )
    click.echo(
        "| Phantom | 2T | Best baseline | With smoothing | petfit | Coverage | Lesion | Order |"
    )
    jobs = (
        joblib.delayed(job)()
        for label, job in _generate_jobs(voxel_count, seed)
        if label_filter in label
    )
    for line in joblib.Parallel(-1, return_as="generator")(jobs):
        click.echo(line)


if __name__ == "__main__":
    main()
