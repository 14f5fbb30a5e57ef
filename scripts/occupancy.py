"""Compare the joint fit of occupancy and V_ND with a Lassen plot of least-squares V_D values."""

from functools import partial
from typing import NamedTuple

import click
import joblib
import numpy as np

from petfit.analysis.occupancy import fit_lassen_plot, fit_occupancy
from petfit.data.estimate import Estimate
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array
from petfit.simulation.count_phantom import (
    DIPRENORPHINE,
    PBR28,
    TracerKinetics,
    compute_exponential_components,
)
from petfit.simulation.smooth_phantom import (
    FRAMES,
    NoiseParameters,
    compute_noise_sd,
    make_bolus_input,
)
from scripts.fits import INTERVAL_WIDTH_IN_SDS, fit_arrays

_REGION_COUNT = 12
_VB = 0.05
_NOISE_LEVELS = np.geomspace(0.01, 0.08, _REGION_COUNT)  # from a lobe to a small nucleus


class _ScanEstimates(NamedTuple):
    """The V_D of one scan's regions, by two methods."""

    posterior: Estimate
    least_squares_vd: Array  # with two tissues


class ParameterScore(NamedTuple):
    """The accuracy of one parameter in one simulated study."""

    joint_error: float  # absolute
    lassen_error: float  # absolute
    is_covered: bool  # by the joint fit's interval


def _simulate_and_fit_scan(
    tracer: TracerKinetics,
    deliveries: Array,
    bindings: Array,
    noise_levels: Array,
    rng: np.random.Generator,
) -> _ScanEstimates:
    """Fit regions whose K1 and k2 are scaled by `deliveries`, and whose k3 by `bindings`."""
    input_function = make_bolus_input()
    blood_tac = input_function.compute_blood_tac(FRAMES)
    tacs = []
    for delivery, binding, noise_level in zip(deliveries, bindings, noise_levels, strict=True):
        rate_constants = np.multiply(tracer, [delivery, delivery, binding, 1])
        amplitudes, rates = compute_exponential_components(*rate_constants)
        responses = Convolution(input_function.tracer, rates).compute_frame_values(FRAMES)
        tac = (1 - _VB) * responses @ amplitudes + _VB * blood_tac
        noise_sd = compute_noise_sd(tac, tac, FRAMES, NoiseParameters(noise_level))
        tacs.append(rng.normal(tac, noise_sd))

    fit_regions = partial(fit_arrays, np.array(tacs), FRAMES, input_function, workers=1)
    fit = fit_regions()
    least_squares_fit = fit_regions(config="fixed", point_estimates=True, isotope="C11")
    sd_factor = (fit.vd_upper - fit.vd_lower) / INTERVAL_WIDTH_IN_SDS / fit.vd_sd
    posterior = Estimate(fit.vd.astype(float), fit.vd_own_sd, fit.vd_shared_sd)
    return _ScanEstimates(
        posterior.scale_errors(sd_factor), least_squares_fit.vd_nls_by_order[:, 1]
    )


def _score_parameter(quantiles: Array, lassen_value: float, truth: float) -> ParameterScore:
    median, lower, upper = quantiles
    return ParameterScore(abs(median - truth), abs(lassen_value - truth), lower <= truth <= upper)


def score_study(seed: int) -> dict[str, ParameterScore]:
    """Simulate a baseline and a blocked scan, and score the estimates of "Occupancy" and "V_ND"."""
    rng = np.random.default_rng(seed)
    tracer = DIPRENORPHINE if seed % 2 else PBR28
    occupancy = rng.uniform(0.3, 0.85)
    deliveries = rng.uniform(0.6, 1.2, _REGION_COUNT)
    bindings = rng.uniform(0.3, 2.2, _REGION_COUNT)
    noise_levels = rng.permutation(_NOISE_LEVELS)
    blocked_bindings = bindings * (1 - occupancy)
    baseline = _simulate_and_fit_scan(tracer, deliveries, bindings, noise_levels, rng)
    blocked = _simulate_and_fit_scan(tracer, deliveries, blocked_bindings, noise_levels, rng)
    joint_fit = fit_occupancy(baseline.posterior, blocked.posterior)
    lassen_fit = fit_lassen_plot(baseline.least_squares_vd, blocked.least_squares_vd)
    return {
        "Occupancy": _score_parameter(joint_fit.occupancy, lassen_fit.occupancy, occupancy),
        "V_ND": _score_parameter(joint_fit.vnd, lassen_fit.vnd, tracer.k1 / tracer.k2),
    }


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=200, help="The first seed. Constants were tuned on lower ones.")
@click.option("--studies", "study_count", default=30)
def main(seed: int, study_count: int) -> None:
    """Print both methods' median errors over simulated studies, and the joint fit's coverage."""
    studies = joblib.Parallel(-1)(
        joblib.delayed(score_study)(seed + offset) for offset in range(study_count)
    )
    for name in ("Occupancy", "V_ND"):
        scores: list[ParameterScore] = [study[name] for study in studies]
        joint_error = np.median([score.joint_error for score in scores])
        lassen_error = np.median([score.lassen_error for score in scores])
        coverage = np.mean([score.is_covered for score in scores])
        click.echo(
            f"{name}: median error {joint_error:.3f}, Lassen's {lassen_error:.3f}, a ratio of "
            f"{joint_error / lassen_error:.2f}; {coverage:.0%} covered"
        )


if __name__ == "__main__":
    main()
