"""Simulation-based calibration: draw parameters from the prior, and test the posteriors on them.

If the sampler is correct, the true V_D falls below the posterior's 5%, 50% and 95% quantiles with
those frequencies, each order is true as often as its probability states, and posterior means are
unbiased over the prior.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple
from unittest import mock

import click
import numpy as np
from scipy import stats
from scipy.optimize import nnls
from scipy.special import factorial, softmax

from petfit.data.input_function import InputFunction
from petfit.inference.result import FitResult
from petfit.io.settings import load_settings
from petfit.models.kinetics.base import KineticModel
from petfit.models.parameters import ORDER_COUNT
from petfit.models.priors.density import Prior
from petfit.models.priors.draws import draw_kinetics
from petfit.models.priors.learned import LearnedPrior
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array
from petfit.simulation.count_phantom import PBR28
from petfit.simulation.smooth_phantom import FRAMES, make_bolus_input
from scripts.fits import fit_arrays
from scripts.lesions import TUNING_FOCI, make_lesion_phantom

# Six tests at this significance level reject a correct sampler once in 170 runs.
SIGNIFICANCE_LEVEL = 0.001
_MIN_SIGMA = 0.01
_MAX_SIGMA = 30.0
# The standard prior's range of rates, per minute.
_MIN_RATE = 0.006
_MAX_RATE = 3
_FRAME_WEIGHTS = FRAMES.duration / np.exp(np.log(FRAMES.duration).mean())


class PriorSample(NamedTuple):
    """Simulated TACs and their true parameters. The first axis of every array is the TACs."""

    tacs: Array
    order: Array
    vd: Array
    k1: Array
    vb: Array


class _Kinetics(NamedTuple):
    """Impulse responses. Rates are per minute, and amplitudes beyond a row's order are 0."""

    order: Array
    rates: Array  # shape (tac_count, 3)
    amplitudes: Array


class CalibrationResult(NamedTuple):
    """The outcome of the calibration tests."""

    p_values: dict[str, float]  # by the name of the test
    # How many true V_D values lie in the four bins that the 5%, 50% and 95% quantiles separate.
    bin_counts: Array


def draw_prior_sample(
    count: int, errors: str, input_function: InputFunction, rng: np.random.Generator
) -> PriorSample:
    """Draw `count` TACs from the standard prior, and return those with a moderate noise level.

    `errors` is the noise distribution: "t" or "normal".
    """
    order = rng.integers(1, 4, count)
    rates = np.exp(rng.uniform(np.log(_MIN_RATE), np.log(_MAX_RATE), (count, 3)))
    component_weights = rng.exponential(size=(count, 3)) * (np.arange(3) < order[:, None])
    k1 = np.exp(rng.uniform(np.log(0.001), np.log(5), count))
    amplitudes = k1[:, None] * component_weights / component_weights.sum(axis=1, keepdims=True)
    return _simulate_tacs(_Kinetics(order, rates, amplitudes), errors, input_function, rng)


def draw_learned_sample(
    count: int, prior: LearnedPrior, input_function: InputFunction, rng: np.random.Generator
) -> PriorSample:
    """Draw `count` TACs from `prior` with normal errors, and return those with moderate noise."""
    compiled_prior = load_settings("default", {}).model.make_prior(prior)
    order = rng.choice(ORDER_COUNT, count, p=softmax(compiled_prior.log_order_odds.astype(float)))
    rates = np.ones((count, 3))
    amplitudes = np.zeros((count, 3))
    for size in range(1, ORDER_COUNT):
        mask = order == size
        draws = draw_kinetics(compiled_prior, prior.slowest_rate, size, mask.sum(), rng)
        rates[mask, :size] = np.exp(draws.log_rates.T)
        amplitudes[mask, :size] = draws.phi.T
    return _simulate_tacs(_Kinetics(order, rates, amplitudes), "normal", input_function, rng)


def _simulate_tacs(
    kinetics: _Kinetics, errors: str, input_function: InputFunction, rng: np.random.Generator
) -> PriorSample:
    """Draw vB and noise from their priors, and return the TACs with a moderate noise level."""
    order, rates, amplitudes = kinetics
    count = len(order)
    vb = 1 / rng.uniform(1 / 1.05, 1 / 0.05, count) - 0.05
    responses = Convolution(input_function.tracer, rates.ravel()).compute_frame_values(FRAMES)
    tissue_tacs = np.einsum("jvi,vi->vj", responses.reshape(-1, count, 3), amplitudes)
    tacs = (1 - vb[:, None]) * tissue_tacs + vb[:, None] * input_function.compute_blood_tac(FRAMES)

    sigma = np.exp(rng.uniform(np.log(_MIN_SIGMA), np.log(_MAX_SIGMA), (count, 1)))
    nu = 1 / rng.uniform(0, 0.5, (count, 1))
    noise = rng.standard_t(nu, tacs.shape) if errors == "t" else rng.normal(size=tacs.shape)
    tacs += sigma * noise / np.sqrt(_FRAME_WEIGHTS)

    keep_mask = _has_moderate_noise(tacs, input_function)
    return PriorSample(
        tacs=tacs[keep_mask],
        order=order[keep_mask],
        vd=(amplitudes / rates).sum(axis=1)[keep_mask],
        k1=amplitudes.sum(axis=1)[keep_mask],
        vb=vb[keep_mask],
    )


def _has_moderate_noise(tacs: Array, input_function: InputFunction) -> Array:
    """Return a mask of the TACs whose noise is far from the simulated limits and the noise floor.

    The prior of sigma is improper, so it matches the simulation only there. A selection that
    depends only on the data preserves calibration.
    """
    convolution = Convolution(input_function.tracer, np.geomspace(_MIN_RATE, _MAX_RATE, 30))
    responses = convolution.compute_frame_values(FRAMES)
    sqrt_weights = np.sqrt(_FRAME_WEIGHTS)
    bases = sqrt_weights[:, None] * np.c_[responses, input_function.compute_blood_tac(FRAMES)]
    residual_norms = np.array([nnls(bases, sqrt_weights * tac)[1] for tac in tacs])
    residual_sd = residual_norms / np.sqrt(len(FRAMES))
    min_sd = np.maximum(4 * _MIN_SIGMA, 0.004 * np.abs(tacs).max(axis=1))
    return (residual_sd > min_sd) & (residual_sd < _MAX_SIGMA / 2)


def _compute_zero_mean_p_value(differences: Array) -> float:
    return float(stats.ttest_1samp(differences, 0).pvalue)


def run_calibration(count: int, errors: str, seed: int) -> CalibrationResult:
    """Simulate `count` TACs with "t" or "normal" `errors`, fit them, and test the posteriors."""
    input_function = make_bolus_input()
    sample = draw_prior_sample(count, errors, input_function, np.random.default_rng(seed))
    fit = fit_arrays(
        sample.tacs,
        FRAMES,
        input_function,
        weight=_FRAME_WEIGHTS,
        config="fixed",
        delay=0,
        errors=errors,
        unit="kBq/mL",
    )
    return _test_posteriors(sample, fit)


def run_default_calibration(count: int, seed: int) -> CalibrationResult:
    """Test the `default` preset on `count` TACs from the prior that it learns on a phantom.

    The simulation has no shared errors, so they are turned off.
    """
    prior = make_lesion_phantom(PBR28, TUNING_FOCI, seed).fit().prior
    assert prior is not None
    input_function = make_bolus_input()
    sample = draw_learned_sample(count, prior, input_function, np.random.default_rng(seed))
    fit = fit_arrays(
        sample.tacs,
        FRAMES,
        input_function,
        weight=_FRAME_WEIGHTS,
        prior=prior,
        shared_errors=False,
        delay=0,
        unit="kBq/mL",
    )
    return _test_posteriors(sample, fit)


def _test_posteriors(sample: PriorSample, fit: FitResult) -> CalibrationResult:
    """Compare the posteriors in `fit` with the true values in `sample`."""
    bin_edges = (fit.vd_lower, fit.vd, fit.vd_upper)
    bin_indices = np.sum([sample.vd > edge for edge in bin_edges], axis=0)
    bin_counts = np.bincount(bin_indices, minlength=4)
    expected_counts = len(sample.vd) * np.array([0.05, 0.45, 0.45, 0.05])
    p_values = {"V_D quantiles": float(stats.chisquare(bin_counts, expected_counts).pvalue)}
    for order, probability in enumerate(fit.order_probabilities.T, start=1):
        is_true_order = sample.order == order
        p_values[f"order {order}"] = _compute_zero_mean_p_value(is_true_order - probability)
    p_values["K1 mean"] = _compute_zero_mean_p_value(sample.k1 - fit.k1)
    p_values["vB mean"] = _compute_zero_mean_p_value(sample.vb - fit.vb)
    return CalibrationResult(p_values, bin_counts)


@contextmanager
def _inject_sampler_fault() -> Iterator[None]:
    """Make the sampler's prior density omit the factor order!, which is due to sorting the rates.

    The fault is in the struct that the kernels read, so they need no recompilation.
    """
    make_prior = KineticModel.make_prior

    def make_faulty_prior(model: KineticModel, learned_prior: LearnedPrior | None) -> Prior:
        prior = make_prior(model, learned_prior)
        prior.log_order_odds[:] -= np.log(factorial(np.arange(ORDER_COUNT)))
        return prior

    with mock.patch.object(KineticModel, "make_prior", make_faulty_prior):
        yield


@click.command(context_settings={"show_default": True})
@click.option("--count", default=20_000, help="Simulations; about two thirds are kept.")
@click.option("--config", type=click.Choice(["fixed", "default"]), default="fixed")
@click.option("--errors", type=click.Choice(["t", "normal"]), default="t", help="For `fixed`.")
@click.option("--seed", default=0)
@click.option(
    "--sabotage", "injects_fault", is_flag=True, help="Use a faulty sampler, which fails."
)
def main(count: int, config: str, errors: str, seed: int, injects_fault: bool) -> None:
    """Print the p-value of each calibration test, and whether all of them pass."""
    with _inject_sampler_fault() if injects_fault else nullcontext():
        if config == "default":
            p_values, bin_counts = run_default_calibration(count, seed)
        else:
            p_values, bin_counts = run_calibration(count, errors, seed)
    tac_count = bin_counts.sum()
    fractions = ", ".join(f"{fraction:.1%}" for fraction in np.cumsum(bin_counts)[:3] / tac_count)
    click.echo(f"{tac_count:,} TACs; truth below the 5%, 50% and 95% quantiles: {fractions}")
    for name, p_value in p_values.items():
        click.echo(f"{name}: p = {p_value:.2g}")
    click.echo(
        "Calibration " + ("passes" if min(p_values.values()) > SIGNIFICANCE_LEVEL else "fails")
    )


if __name__ == "__main__":
    main()
