"""Measure whether `--shared-k1-k2` improves V_D, on simulated tables and on the PBR28 study."""

import logging
import tempfile
from pathlib import Path
from typing import NamedTuple, cast

import click
import numpy as np
from scipy.stats import sem

from petfit.numerics.arrays import Array
from petfit.simulation.count_phantom import PBR28, ExponentialComponents
from scripts import regional, stability
from scripts.command_line import format_row, shared_directory_argument
from scripts.fits import fit_table_file

# The relative noise SD of each region, as a column that broadcasts over the frames.
_REGION_NOISE = np.array([0.015] * 5 + [0.08])[:, None]
_NOISY_REGION_INDEX = int(_REGION_NOISE.argmax())
_LOG_K1_K2_SDS = (0.0, 0.1, 0.2)  # between regions
_QUANTILE_SUFFIXES = ("", "_lower", "_upper")
# The settings of each fit, and the column of each estimator that the fit provides, by label.
_FITS: tuple[tuple[dict[str, object], dict[str, str]], ...] = (
    ({"shared_k1_k2": True}, {"Default": "vd", "Coupled": "vd_coupled"}),
    ({"named_model": "2tcm"}, {"Two tissues": "vd"}),
)

# By estimator label: the median, lower and upper limit of V_D, of shape (3, table_count, 6).
type QuantilesByEstimator = dict[str, Array]


class Accuracy(NamedTuple):
    """The accuracy of one estimator of V_D. Every field is in per cent."""

    rmse: float
    half_width: float  # the median
    coverage: float


def make_case(log_k1_k2_sd: float) -> regional.Case:
    """Return PBR28-like tables whose log(K1/k2) has the SD `log_k1_k2_sd` between regions."""
    draw_shared_kinetics = regional.make_two_tissue_sampler(PBR28)

    def draw_kinetics(rng: np.random.Generator) -> ExponentialComponents:
        amplitudes, rates = draw_shared_kinetics(rng)
        # Scaling both amplitudes scales K1, and leaves k2, k3 and k4 unchanged.
        k1_factors = np.exp(log_k1_k2_sd * rng.standard_normal(len(_REGION_NOISE)))
        return ExponentialComponents(amplitudes * k1_factors, rates)

    return regional.Case(draw_kinetics, noise=cast(float, _REGION_NOISE))


def compute_ratios_to_truth(tables: list[regional.TableFit], column_name: str) -> Array:
    """Return `column_name` and its two limits over the true V_D, of shape (3, table_count, 6)."""
    return np.array(
        [
            [table.fit.maps[column_name + suffix] / table.true_outcome for table in tables]
            for suffix in _QUANTILE_SUFFIXES
        ]
    )


def fit_simulated_tables(log_k1_k2_sd: float, seeds: range) -> QuantilesByEstimator:
    """Fit one table for each of `seeds`, and return the quantiles divided by the true V_D."""
    case = make_case(log_k1_k2_sd)
    quantiles = {}
    for options, column_names in _FITS:
        tables = [regional.fit_table(case, seed, **options) for seed in seeds]
        for label, name in column_names.items():
            quantiles[label] = compute_ratios_to_truth(tables, name)
    return quantiles


def fit_measured_scans(scans: list[stability.ScanFiles]) -> QuantilesByEstimator:
    """Fit the regional table of each of `scans`, and return the quantiles in mL/cm^3."""
    quantiles = {}
    for options, column_names in _FITS:
        tables = [fit_table_file(scan.table, blood=scan.blood, **options) for scan in scans]
        for label, name in column_names.items():
            quantiles[label] = np.array(
                [
                    [[row[name + suffix] for row in table] for table in tables]
                    for suffix in _QUANTILE_SUFFIXES
                ],
                float,
            )
    return quantiles


def compute_half_width(quantiles: Array) -> float:
    """Return the median half-width of `quantiles`, of shape (3, ...), in per cent of V_D."""
    median, lower, upper = quantiles
    return 100 * float(np.median((upper - lower) / median / 2))


def score_estimators(
    ratios: QuantilesByEstimator, regions: int | slice = slice(None)
) -> dict[str, Accuracy]:
    """Score the result of `fit_simulated_tables` in `regions`, where a coupled V_D exists."""
    has_coupled_vd = np.isfinite(ratios["Coupled"][0, :, regions])
    accuracies = {}
    for label, quantiles in ratios.items():
        median, lower, upper = selected = quantiles[:, :, regions][:, has_coupled_vd]
        accuracies[label] = Accuracy(
            rmse=100 * float(np.sqrt(np.mean((median - 1) ** 2))),
            half_width=compute_half_width(selected),
            coverage=100 * float(np.mean((lower <= 1) & (upper >= 1))),
        )
    return accuracies


def _print_simulated_accuracy(seeds: range) -> None:
    click.echo("Each cell gives the RMSE, the median half-width and the coverage, in per cent.")
    click.echo("Narrower counts the coupled intervals that are narrower than the default ones.")
    labels = ("Default", "Two tissues", "Coupled")
    click.echo(format_row("SD of log(K1/k2)", "Regions", *labels, "Narrower", "No coupled V_D"))
    for log_k1_k2_sd in _LOG_K1_K2_SDS:
        ratios = fit_simulated_tables(log_k1_k2_sd, seeds)
        for name, regions in (("All", slice(None)), ("Noisy", _NOISY_REGION_INDEX)):
            accuracies = score_estimators(ratios, regions)
            cells = ["{:.1f}, {:.1f}, {:.0f}".format(*accuracies[label]) for label in labels]
            is_missing = np.isnan(ratios["Coupled"][0, :, regions])
            coupled_width, default_width = (
                np.ptp(ratios[label][:, :, regions], axis=0) for label in ("Coupled", "Default")
            )
            cells.append(f"{np.sum(coupled_width < default_width)} of {np.sum(~is_missing)}")
            cells.append(f"{is_missing.sum()} of {is_missing.size}")
            click.echo(format_row(f"{log_k1_k2_sd:g}", name, *cells))


def _compute_retest_differences(vd: Array, has_coupled_vd: Array) -> Array:
    """Return each subject's mean absolute test-retest difference of `vd`, in per cent.

    Both arrays have shape (scan_count, region_count), and each retest scan follows its test scan.
    """
    first, second = vd[::2], vd[1::2]
    is_complete_pair = has_coupled_vd[::2] & has_coupled_vd[1::2]
    return np.mean(200 * np.abs(first - second) / (first + second), axis=1, where=is_complete_pair)


def _print_retest_differences(shared_directory: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        scans = stability.write_pbr28_scans(shared_directory, Path(directory), True)
        quantiles_by_estimator = fit_measured_scans(scans)
    has_coupled_vd = np.isfinite(quantiles_by_estimator["Coupled"][0])
    default_vd = quantiles_by_estimator["Default"][0]
    default_differences = _compute_retest_differences(default_vd, has_coupled_vd)
    click.echo(f"PBR28: {has_coupled_vd.sum()} of {has_coupled_vd.size} TACs have a coupled V_D")
    for label, quantiles in quantiles_by_estimator.items():
        differences = _compute_retest_differences(quantiles[0], has_coupled_vd)
        paired_changes = differences - default_differences
        click.echo(
            f"{label}: test-retest {differences.mean():.1f}% "
            f"({paired_changes.mean():+.1f} points from the default, "
            f"standard error over subjects {sem(paired_changes):.1f}), "
            f"half-width {compute_half_width(quantiles[:, has_coupled_vd]):.1f}%, "
            f"{np.median((quantiles[0] / default_vd)[has_coupled_vd]):.2f} of the default V_D"
        )


@click.command(context_settings={"show_default": True})
@shared_directory_argument
@click.option("--tables", "table_count", default=20, help="For each SD of log(K1/k2).")
@click.option("--seed", default=1000, help="The first seed.")
def main(shared_directory: Path, table_count: int, seed: int) -> None:
    """Compare the coupled V_D with the default and two-tissue V_D. SHARED holds the PBR28 data."""
    logging.disable(logging.WARNING)
    _print_simulated_accuracy(range(seed, seed + table_count))
    _print_retest_differences(shared_directory)


if __name__ == "__main__":
    main()
