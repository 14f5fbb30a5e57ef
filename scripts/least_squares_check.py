"""Measure how often two-tissue least squares reaches SciPy's multi-start optimum, and its cost."""

import time

import click
import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import least_squares

from petfit.data.input_function import InputFunction
from petfit.data.tacs import TacData
from petfit.inference.context import FitContext, make_regional_context
from petfit.io.settings import load_settings
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array
from petfit.point_estimates.least_squares import fit_least_squares
from scripts.fits import analyse_tacs
from scripts.nnls_timing import simulate_shuffled_tacs, time_nnls_fit

# Residual sums of squares within this fraction of each other count as the same optimum.
_RSS_TOLERANCE = 1e-3
_START_COUNT = 12
_PARAMETER_COUNT = 5  # two amplitudes, two log rates and vB
_PHANTOM_VOXEL_COUNT = 5000


def make_fixed_context(tacs: TacData, input_function: InputFunction) -> FitContext:
    """Build the model of `tacs` with the preset "fixed" and no delay."""
    settings = load_settings("fixed", {"delay": 0})
    analysis = analyse_tacs(tacs, input_function, settings)
    return make_regional_context(analysis, settings, delays=np.empty(0))


def _fit_two_tissues(context: FitContext, tacs: Array) -> Array:
    """Return petfit's least-squares parameters, with shape (row_count, _PARAMETER_COUNT)."""
    min_rates = np.full(len(tacs), context.parameters.slowest_rate)
    fit = fit_least_squares(context.scan_model.compiled, tacs, min_rates, range(2, 3))
    return fit.parameters[:, 0, :_PARAMETER_COUNT]


def compute_excess_rss(context: FitContext, tacs: Array) -> Array:
    """Return the relative excess of petfit's residual sum of squares over SciPy's, for each TAC.

    `tacs` has shape (row_count, frame_count). Both sums are evaluated in float64.
    """
    scan_parameters = context.parameters
    min_log_rate = np.log(scan_parameters.slowest_rate)
    max_log_rate = np.log(3)
    knots = np.linspace(min_log_rate - 0.01, max_log_rate + 0.01, 200)
    convolution = Convolution(scan_parameters.input_function.tracer, np.exp(knots))
    responses = convolution.compute_frame_values(scan_parameters.frames, scan_parameters.delay)
    response_spline = CubicSpline(knots, responses.T)
    sqrt_weights = np.sqrt(scan_parameters.weights)

    def compute_residuals(parameters: Array, tac: Array) -> Array:
        amplitudes = parameters[:2]
        log_rates = parameters[2:4]
        vb = parameters[4]
        tissue_term = (1 - vb) * amplitudes @ response_spline(log_rates)
        return sqrt_weights * (tissue_term + vb * scan_parameters.rate_grid.blood_tac - tac)

    bounds = ([0, 0, min_log_rate, min_log_rate, 0], [5, 5, max_log_rate, max_log_rate, 0.99])
    min_start = [0.01, 0.01, min_log_rate, min_log_rate, 0]
    max_start = [0.4, 0.4, max_log_rate, max_log_rate, 0.1]
    rng = np.random.default_rng(0)
    excesses = []
    for tac, parameters in zip(tacs, _fit_two_tissues(context, tacs), strict=True):
        scipy_fits = (
            least_squares(compute_residuals, start, bounds=bounds, x_scale="jac", args=(tac,))
            for start in rng.uniform(min_start, max_start, (_START_COUNT, _PARAMETER_COUNT))
        )
        scipy_rss = min(2 * fit.cost for fit in scipy_fits)
        excesses.append(np.sum(compute_residuals(parameters, tac) ** 2) / scipy_rss - 1)
    return np.array(excesses)


@click.command(context_settings={"show_default": True})
@click.option("--voxels", "voxel_count", default=500, help="Fitted by SciPy, in about 0.2 s each.")
@click.option("--noise", default=0.15)
def main(voxel_count: int, noise: float) -> None:
    """Print how often petfit reaches or improves on SciPy's optimum, and its time per voxel."""
    scan = simulate_shuffled_tacs(_PHANTOM_VOXEL_COUNT, noise, seed=1)
    context = make_fixed_context(scan.tacs, scan.input_function)
    excesses = compute_excess_rss(context, scan.tacs.values[:voxel_count])
    reached_fraction = np.mean(excesses < _RSS_TOLERANCE)
    improved_fraction = np.mean(excesses < -_RSS_TOLERANCE)
    click.echo(f"Reached SciPy's optimum on {reached_fraction:.1%} of {voxel_count} voxels")
    click.echo(f"Improved on it on {improved_fraction:.1%}; worst excess {excesses.max():.2%}")
    start_time = time.process_time()
    _fit_two_tissues(context, scan.tacs.values)
    seconds = (time.process_time() - start_time) / len(scan.tacs.values)
    click.echo(
        f"{seconds * 1e3:.3f} ms per voxel, or {seconds / time_nnls_fit(scan):.2f} NNLS units"
    )


if __name__ == "__main__":
    main()
