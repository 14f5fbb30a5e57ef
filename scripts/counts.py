"""Measure the accuracy of V_D by region on the phantom with Poisson noise, over several seeds."""

from typing import NamedTuple

import click
import joblib
import numpy as np

from petfit.inference.result import FitResult
from petfit.numerics.arrays import Array
from petfit.simulation.count_phantom import (
    DIPRENORPHINE,
    PBR28,
    REGIONS,
    TracerKinetics,
    make_count_phantom,
)
from petfit.simulation.smooth_phantom import Phantom
from scripts.command_line import format_row
from scripts.fits import fit_arrays

_TRACERS = {"PBR28": PBR28, "diprenorphine": DIPRENORPHINE}
_REPORTED_REGION_COUNT = 6  # the first labels, of which the nucleus is the last
_MAX_TISSUE_LABEL = 7  # the cortical patch; higher labels are fluid and blood
_DELAY_SECONDS = 5.0
# These regions' k3 is multiplied by this factor in the second scan of a pair.
_BINDING_FACTORS = {"cortical patch": 1.4, "nucleus": 1.5}
_SECOND_SCAN_SEED_OFFSET = 500


class RegionScores(NamedTuple):
    """The accuracy of V_D in per cent. The arrays have one value for each reported region."""

    bias: Array  # of the mean of a region's voxels
    coverage: Array
    mean_tac_bias: Array  # of the fit to a region's mean TAC
    rmse: float  # relative, over all voxels of tissue


class EffectSizes(NamedTuple):
    """The log ratio of two scans' mean V_D, for each region in _BINDING_FACTORS."""

    fitted: Array
    true: Array


def fit_phantom(phantom: Phantom, **options: object) -> FitResult:
    """Fit the brain of `phantom` on one thread with `petfit.fit`, which receives `options`."""
    mask = phantom.truth["regions"] > 0
    return fit_arrays(
        phantom.activity, phantom.frames, phantom.input_function, mask=mask, workers=1, **options
    )


def _compute_region_means(values: Array, labels: Array) -> Array:
    return np.array([values[labels == label].mean() for label in range(1, _MAX_TISSUE_LABEL + 1)])


def score_regions(
    tracer: TracerKinetics, noise: float, voxel_count: int, seed: int
) -> RegionScores:
    """Simulate and fit one phantom with the relative noise SD `noise`, and score its V_D."""
    phantom = make_count_phantom(voxel_count, noise, _DELAY_SECONDS, seed, tracer)
    labels = phantom.truth["regions"]
    true_vd = phantom.truth["vd"]
    fit = fit_phantom(phantom, labels=labels)
    assert fit.regions is not None
    reported = slice(_REPORTED_REGION_COUNT)
    true_means = _compute_region_means(true_vd, labels)[reported]
    is_covered = (fit.vd_lower <= true_vd) & (true_vd <= fit.vd_upper)
    is_tissue = (labels > 0) & (labels <= _MAX_TISSUE_LABEL)
    return RegionScores(
        bias=100 * (_compute_region_means(fit.vd, labels)[reported] / true_means - 1),
        coverage=100 * _compute_region_means(is_covered, labels)[reported],
        mean_tac_bias=100 * (fit.regions["vd"][reported] / true_means - 1),
        rmse=100 * np.sqrt(np.mean((fit.vd[is_tissue] / true_vd[is_tissue] - 1) ** 2)),
    )


def measure_effect_sizes(
    tracer: TracerKinetics, noise: float, voxel_count: int, seed: int
) -> EffectSizes:
    """Simulate a scan and one with increased binding, and fit both with the first scan's prior."""
    increased_regions = {
        name: kinetics._replace(binding=kinetics.binding * _BINDING_FACTORS.get(name, 1.0))
        for name, kinetics in REGIONS.items()
    }
    second_seed = seed + _SECOND_SCAN_SEED_OFFSET
    first = make_count_phantom(voxel_count, noise, _DELAY_SECONDS, seed, tracer)
    second = make_count_phantom(
        voxel_count, noise, _DELAY_SECONDS, second_seed, tracer, increased_regions
    )
    first_fit = fit_phantom(first)
    second_fit = fit_phantom(second, prior=first_fit.prior)
    labels = first.truth["regions"]
    region_indices = [list(REGIONS).index(name) for name in _BINDING_FACTORS]

    def compute_log_ratios(first_vd: Array, second_vd: Array) -> Array:
        ratios = _compute_region_means(second_vd, labels) / _compute_region_means(first_vd, labels)
        return np.log(ratios[region_indices])

    return EffectSizes(
        fitted=compute_log_ratios(first_fit.vd, second_fit.vd),
        true=compute_log_ratios(first.truth["vd"], second.truth["vd"]),
    )


def _measure_cells(
    tracer: TracerKinetics, noise: float, voxel_count: int, seeds: range
) -> list[str]:
    """Return the cells of one row of the table, averaged over `seeds`."""
    run_jobs = joblib.Parallel(-1, "threading")
    scores = run_jobs(
        joblib.delayed(score_regions)(tracer, noise, voxel_count, seed) for seed in seeds
    )
    effect_sizes = run_jobs(
        joblib.delayed(measure_effect_sizes)(tracer, noise, voxel_count, seed) for seed in seeds
    )
    columns = [np.mean(field_values, axis=0) for field_values in zip(*scores, strict=True)]
    mean_effect_sizes = EffectSizes(*np.mean(effect_sizes, axis=0))
    columns.append(100 * mean_effect_sizes.fitted / mean_effect_sizes.true)
    return [", ".join(f"{value:.1f}" for value in np.atleast_1d(column)) for column in columns]


@click.command(context_settings={"show_default": True})
@click.option("--voxels", "voxel_count", default=90_000)
@click.option("--seed", default=200, help="The first seed. Constants were tuned on lower ones.")
@click.option("--seeds", "seed_count", default=4)
def main(voxel_count: int, seed: int, seed_count: int) -> None:
    """Print the regions' bias and coverage, and the percentage of an effect that is recovered."""
    click.echo("Regions: " + ", ".join(list(REGIONS)[:_REPORTED_REGION_COUNT]))
    click.echo(
        "| Tracer, noise | Bias | Coverage | Bias of the mean TACs | RMSE | Effect recovered |"
    )
    for name, tracer in _TRACERS.items():
        for noise in (0.15, 0.3):
            cells = _measure_cells(tracer, noise, voxel_count, range(seed, seed + seed_count))
            click.echo(format_row(f"{name}, {noise:.0%}", *cells))


if __name__ == "__main__":
    main()
