"""Measure the accuracy of V_D and the model order on simulated tables of six regions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import click
import joblib
import numpy as np

from petfit.data.frames import Frames
from petfit.inference.result import FitResult
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array
from petfit.simulation.count_phantom import (
    DIPRENORPHINE,
    PBR28,
    ExponentialComponents,
    TracerKinetics,
    compute_exponential_components,
)
from petfit.simulation.manual_samples import draw_manual_samples
from petfit.simulation.smooth_phantom import (
    FRAMES,
    NoiseParameters,
    compute_noise_sd,
    make_bolus_input,
)
from scripts.command_line import format_row
from scripts.fits import fit_arrays

_REGION_COUNT = 6
_DELAY_SECONDS = 5.0
_VB = 0.05
_LOG_RATE_CONSTANT_SD = 0.2  # between regions
_FIRST_LATE_FRAME_INDEX = 18

# Draws amplitudes and rates of shape (component_count, _REGION_COUNT).
type KineticsSampler = Callable[[np.random.Generator], ExponentialComponents]


def make_two_tissue_sampler(tracer: TracerKinetics) -> KineticsSampler:
    """Return a sampler of regions whose rate constants are log-normal around those of `tracer`."""

    def draw_kinetics(rng: np.random.Generator) -> ExponentialComponents:
        log_factors = _LOG_RATE_CONSTANT_SD * rng.standard_normal((3, _REGION_COUNT))
        flow, binding, dissociation = np.exp(log_factors)
        k1, k2, k3, k4 = tracer
        return compute_exponential_components(
            k1 * flow, k2 * flow, k3 * binding, k4 * dissociation**0.5
        )

    return draw_kinetics


def make_component_sampler(amplitudes: list[float], rates: list[float]) -> KineticsSampler:
    """Return a sampler of regions, log-normal around `amplitudes` and `rates` (per minute)."""

    def draw_kinetics(rng: np.random.Generator) -> ExponentialComponents:
        shape = (2, len(amplitudes), _REGION_COUNT)
        log_factors = _LOG_RATE_CONSTANT_SD / 2 * rng.standard_normal(shape)
        amplitude_factors, rate_factors = np.exp(log_factors)
        return ExponentialComponents(
            np.array(amplitudes)[:, None] * amplitude_factors,
            np.array(rates)[:, None] * rate_factors,
        )

    return draw_kinetics


@dataclass(frozen=True)
class Case:
    """The parameters of a family of simulated tables."""

    draw_kinetics: KineticsSampler
    noise: float = 0.015  # the relative SD, as `NoiseParameters.level` defines it
    has_manual_samples: bool = False  # the blood is sparse and noisy, instead of exact
    fitted_frames: slice = slice(None)
    corrupt_frame_factor: float = 1.0  # multiplies one random late frame
    preset: str = "default"


class TableFit(NamedTuple):
    """The fit of one simulated table, with the true values."""

    fit: FitResult
    true_outcome: Array  # V_D or Ki of each region
    true_order: int


class Score(NamedTuple):
    """The accuracy over the regions of several tables. Every field is in per cent."""

    bias: float  # the median
    rmse: float
    coverage: float
    half_width: float  # the median
    order_accuracy: float
    flagged: float


def fit_table(case: Case, seed: int, **options: object) -> TableFit:
    """Simulate one table of `case`, and fit it with `petfit.fit`, which receives `options`."""
    rng = np.random.default_rng(seed)
    input_function = make_bolus_input()
    amplitudes, rates = case.draw_kinetics(rng)
    convolution = Convolution(input_function.tracer, np.maximum(rates, 1e-6).ravel())
    responses = convolution.compute_frame_values(FRAMES, _DELAY_SECONDS)
    tissue_tacs = np.einsum("jir,ir->rj", responses.reshape(-1, *rates.shape), amplitudes)
    tacs = (1 - _VB) * tissue_tacs + _VB * input_function.compute_blood_tac(FRAMES, _DELAY_SECONDS)
    noise_sd = compute_noise_sd(tacs, tacs.mean(axis=0), FRAMES, NoiseParameters(case.noise))
    tacs += noise_sd * rng.standard_normal(tacs.shape)
    tacs[:, rng.integers(_FIRST_LATE_FRAME_INDEX, len(FRAMES) - 1)] *= case.corrupt_frame_factor

    blood = draw_manual_samples(rng) if case.has_manual_samples else input_function
    frames = Frames(FRAMES.start[case.fitted_frames], FRAMES.end[case.fitted_frames])
    fit = fit_arrays(
        tacs[:, case.fitted_frames], frames, blood, config=case.preset, workers=1, **options
    )
    if case.preset == "irreversible":
        return TableFit(fit, amplitudes[0], len(amplitudes) - 1)
    return TableFit(fit, np.sum(amplitudes / rates, axis=0), len(amplitudes))


def score_case(case: Case, seeds: range, **options: object) -> Score:
    """Fit one table of `case` for each of `seeds`, and compare the results with the truth."""
    tables = []
    for seed in seeds:
        fit, true_outcome, true_order = fit_table(case, seed, **options)
        name = fit.settings.model.outcome.name
        ratios = [fit.maps[name + suffix] / true_outcome for suffix in ("", "_lower", "_upper")]
        tables.append([*ratios, fit.model_order == true_order, fit.flags > 0])
    ratio, lower, upper, has_true_order, is_flagged = np.hstack(tables)
    return Score(
        bias=100 * float(np.median(ratio) - 1),
        rmse=100 * float(np.sqrt(np.mean((ratio - 1) ** 2))),
        coverage=100 * float(np.mean((lower <= 1) & (upper >= 1))),
        half_width=100 * float(np.median((upper - lower) / ratio / 2)),
        order_accuracy=100 * float(has_true_order.mean()),
        flagged=100 * float(is_flagged.mean()),
    )


def generate_cases() -> Iterator[tuple[str, Case]]:
    """Yield the label and the case of each row of the table."""
    for name, tracer in (("PBR28-like", PBR28), ("Diprenorphine-like", DIPRENORPHINE)):
        default = Case(make_two_tissue_sampler(tracer))
        yield f"{name}, exact blood", default
        yield f"{name}, blood by hand", replace(default, has_manual_samples=True)
        yield f"{name}, 5% noise", replace(default, noise=0.05)
        yield f"{name}, one frame halved", replace(default, corrupt_frame_factor=0.5)
        yield f"{name}, the first 60 min", replace(default, fitted_frames=slice(0, 26))
        yield f"{name}, without the first 15 min", replace(default, fitted_frames=slice(18, None))

    # Its slower rate is 0.006 per minute.
    slow_binding = Case(make_two_tissue_sampler(TracerKinetics(0.3, 0.15, 0.1, 0.0102)))
    yield "Slow binding, exact blood", slow_binding
    yield "Slow binding, 3% noise", replace(slow_binding, noise=0.03)
    yield "Slow binding, blood by hand", replace(slow_binding, has_manual_samples=True)

    samplers = {
        "One tissue": make_component_sampler([0.3], [0.05]),
        "Two tissues": make_component_sampler([0.18, 0.15], [0.025, 0.3]),
        "Three tissues": make_component_sampler([0.2, 0.175, 0.125], [0.016, 0.12, 1.2]),
    }
    for name, sampler in samplers.items():
        yield f"{name}, 1% noise", Case(sampler, noise=0.01)

    fdg = Case(
        make_two_tissue_sampler(TracerKinetics(0.1, 0.14, 0.065, 0.0)), preset="irreversible"
    )
    yield "FDG-like Ki, exact blood", fdg
    yield "FDG-like Ki, blood by hand", replace(fdg, has_manual_samples=True)


@click.command(context_settings={"show_default": True})
@click.option("--tables", "table_count", default=40, help="For each case.")
@click.option("--seed", default=1000, help="The first seed. Constants were tuned on 0 to 19.")
@click.option("--only", "label_filter", default="", help="Only cases whose label contains this.")
def main(table_count: int, seed: int, label_filter: str) -> None:
    """Print the accuracy of the outcome, its interval and the model order in each case."""
    selected_cases = {label: case for label, case in generate_cases() if label_filter in label}
    seeds = range(seed, seed + table_count)
    results = joblib.Parallel(-1, "threading", return_as="generator")(
        joblib.delayed(score_case)(case, seeds) for case in selected_cases.values()
    )
    click.echo("| Case | Bias | RMSE | Coverage | Half-width | Correct order | Flagged |")
    for label, result in zip(selected_cases, results, strict=True):
        cells = map(format, result, ("+.1f", ".1f", ".0f", ".1f", ".0f", ".0f"), strict=True)
        click.echo(format_row(label, *cells))


if __name__ == "__main__":
    main()
