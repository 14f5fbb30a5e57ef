"""Measure the sensitivity of V_D on real scans to weights, scan length and blood processing."""

import csv
import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import joblib
import numpy as np

from petfit.errors import InputError
from petfit.execution.options import ExecutionOptions
from petfit.io.settings import make_request
from petfit.numerics.arrays import Array
from petfit.storage.tables import Row
from petfit.workflows.fit import run_curves
from scripts.command_line import shared_directory_argument
from scripts.fits import fit_table_file

BIDS_DATASET_NAMES = ("ds004869", "ds005619")
_PBR28_REGION_COUNT = 6
# Per minute. Conventional least squares has practically no lower bound on the slow rate.
_LEAST_SQUARES_MIN_RATE = 0.001


class ScanFiles(NamedTuple):
    """The table of a scan's regional TACs, and its blood files unless BIDS names locate them."""

    table: Path
    blood: tuple[Path, ...] = ()


class Estimates(NamedTuple):
    """The results of several scans, concatenated. Every array has one value for each TAC."""

    vd: Array
    lower: Array
    upper: Array
    flags: Array
    order: Array
    delay: Array  # in seconds

    @property
    def half_width(self) -> float:
        """The median half-width of the intervals, as a percentage of V_D."""
        return 100 * float(np.median((self.upper - self.lower) / self.vd / 2))

    @property
    def flagged_fraction(self) -> float:
        """The fraction of the TACs that have any flag."""
        return float(np.mean(self.flags > 0))

    def is_covered(self, values: Array) -> Array:
        """Return a mask of the `values` that lie within the corresponding TACs' intervals."""
        return (self.lower <= values) & (values <= self.upper)


def _fit_scan(scan: ScanFiles, **options: Any) -> list[Row]:
    """Return the result rows of `scan`, with its delay as an additional column."""
    request = make_request(blood=scan.blood, **options)
    record, rows = run_curves(scan.table, None, request, ExecutionOptions(1))
    return [row | {"delay": record.estimates.delay} for row in rows]


def estimate_vd(scans: list[ScanFiles], **options: object) -> Estimates:
    """Fit every TAC of `scans`, with `options` as the settings and input options."""
    tables = joblib.Parallel()(joblib.delayed(_fit_scan)(scan, **options) for scan in scans)
    rows = [row for table in tables for row in table]
    column_names = ("vd", "vd_lower", "vd_upper", "flags", "model_order", "delay")
    return Estimates(*np.array([[row[name] for row in rows] for name in column_names], float))


def estimate_least_squares_vd(scans: list[ScanFiles], estimates: Estimates) -> Array:
    """Return the V_D of every TAC of the PBR28 `scans` by two-tissue least squares.

    The delays are those of `estimates`, a default fit of `scans`. Least squares depends on nothing
    else in the preset, so the cheapest preset is used.
    """
    options = {"config": "fixed", "point_estimates": True, "slowest_rate": _LEAST_SQUARES_MIN_RATE}
    delays = estimates.delay[::_PBR28_REGION_COUNT].tolist()
    tables = [
        _fit_scan(scan, delay=delay, **options) for scan, delay in zip(scans, delays, strict=True)
    ]
    return np.array([row["vd_nls_by_order_2"] for table in tables for row in table], float)


def compute_retest_variability(vd: Array) -> float:
    """Return the mean absolute test-retest difference of the PBR28 study, in per cent.

    `vd` concatenates the regions of all scans, and each retest scan follows its test scan.
    """
    first, second = vd.reshape(-1, 2, _PBR28_REGION_COUNT).swapaxes(0, 1)
    return float(np.mean(200 * np.abs(first - second) / (first + second)))


def _read_csv(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def _write_scan_tables(rows: list[dict[str, str]], directory: Path, suffix: str) -> list[Path]:
    """Write the rows of each scan to a separate CSV file, and return the paths in sorted order."""
    paths = []
    for scan_name in sorted({row["PET"] for row in rows}):
        lines = [list(rows[0]), *(list(row.values()) for row in rows if row["PET"] == scan_name)]
        path = directory / f"{scan_name}_{suffix}.csv"
        path.write_text("".join(",".join(line) + "\n" for line in lines))
        paths.append(path)
    return paths


def write_pbr28_scans(
    shared_directory: Path, output_directory: Path, keeps_weights: bool
) -> list[ScanFiles]:
    """Split the PBR28 study into one TAC table and one blood table for each scan.

    Unless `weights` is true, the Weights column and the frames of zero weight are dropped.
    """
    tac_rows = _read_csv(shared_directory / "data/pbr28/pbr28_tacdata.csv")
    blood_rows = _read_csv(shared_directory / "data/pbr28/pbr28_blooddata.csv")
    if not keeps_weights:
        tac_rows = [row for row in tac_rows if float(row["Weights"])]
        for row in tac_rows:
            del row["Weights"]
    tac_paths = _write_scan_tables(tac_rows, output_directory, f"tac_{keeps_weights}")
    blood_paths = _write_scan_tables(blood_rows, output_directory, f"blood_{keeps_weights}")
    return [
        ScanFiles(tac_path, (blood_path,))
        for tac_path, blood_path in zip(tac_paths, blood_paths, strict=True)
    ]


def fit_weightings(
    unweighted_scans: list[ScanFiles], weighted_scans: list[ScanFiles], **options: object
) -> dict[str, Estimates]:
    """Fit the scans with each of three sources of frame weights, keyed by its description."""
    return {
        "No isotope": estimate_vd(unweighted_scans, **options),
        "--isotope C11": estimate_vd(unweighted_scans, isotope="C11", **options),
        "The Weights column": estimate_vd(weighted_scans, **options),
    }


def report_weightings(weightings: dict[str, Estimates], least_squares_vd: Array) -> Iterator[str]:
    """Yield lines that compare the `weightings` with each other and with least squares."""
    variability = compute_retest_variability(least_squares_vd)
    yield f"Two-tissue least squares: test-retest {variability:.1f}%"
    for name, estimates in weightings.items():
        min_coverage = min(estimates.is_covered(other.vd).mean() for other in weightings.values())
        order_counts = np.bincount(estimates.order.astype(int))[1:]
        yield (
            f"{name}: test-retest {compute_retest_variability(estimates.vd):.1f}%, "
            f"half-width {estimates.half_width:.1f}%, covers {min_coverage:.0%} of the others, "
            f"{np.median(estimates.vd / least_squares_vd):.3f} of least squares, "
            f"orders {order_counts}, {estimates.flagged_fraction:.0%} flagged"
        )
    vd = np.array([estimates.vd for estimates in weightings.values()])
    changes = vd.max(axis=0) / vd.min(axis=0) - 1
    yield (
        f"95% of TACs change by under {np.quantile(changes, 0.95):.1%}, all by {changes.max():.1%}"
    )


def report_truncations(
    scans: list[ScanFiles], lengths_minutes: tuple[int, ...], **options: object
) -> Iterator[str]:
    """Yield lines that compare `scans`, truncated to each length, with the full scans."""
    full = estimate_vd(scans, **options)
    yield f"Full length: half-width {full.half_width:.1f}%, {full.flagged_fraction:.0%} flagged"
    for minutes in lengths_minutes:
        truncated = estimate_vd(scans, end_time=60 * minutes, **options)
        is_covered = truncated.is_covered(full.vd)
        median_change = np.median(truncated.vd / full.vd) - 1
        yield (
            f"Truncated to {minutes} min: V_D changes by {median_change:+.1%}, "
            f"half-width {truncated.half_width:.1f}%, covers {is_covered.mean():.0%}, "
            f"{truncated.flagged_fraction:.0%} flagged, "
            f"{np.mean(~is_covered & (truncated.flags == 0)):.0%} neither"
        )


def find_accepted_scans(dataset_directory: Path) -> list[ScanFiles]:
    """Return the regional tables of a BIDS data set that petfit fits without an InputError."""
    scans = []
    for table in sorted(dataset_directory.glob("derivatives/petprep_extract_tacs/**/*_tacs.tsv")):
        try:
            fit_table_file(table, config="fixed")
        except InputError:
            continue
        scans.append(ScanFiles(table))
    return scans


def compute_bloodstream_ratios(dataset_directory: Path, **options: object) -> dict[str, Array]:
    """Return V_D with the raw blood over V_D with bloodstream's input, keyed by "sub-*/ses-*".

    Each array has one value for each region. `options` are settings of both fits.
    """
    ratios = {}
    derivatives = dataset_directory / "derivatives"
    for input_path in sorted(derivatives.glob("bloodstream/**/*_inputfunction.tsv")):
        scan_name = "/".join(input_path.parts[-4:-2])
        for table in derivatives.glob(f"petprep_extract_tacs/{scan_name}/*_tacs.tsv"):
            raw = estimate_vd([ScanFiles(table)], **options)
            processed = estimate_vd([ScanFiles(table, (input_path,))], **options)
            ratios[scan_name] = raw.vd / processed.vd
    return ratios


def _print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines))


@click.command()
@shared_directory_argument
@click.option("--seed", default=0)
@click.option("--held-out/--no-held-out", default=True, help="Include the two held-out tracers.")
def main(shared_directory: Path, seed: int, held_out: bool) -> None:
    """Print how V_D and its intervals change on the measured scans in the directory SHARED."""
    logging.disable(logging.WARNING)
    click.get_current_context().with_resource(joblib.parallel_config("threading", n_jobs=-1))
    with tempfile.TemporaryDirectory() as directory:
        unweighted_scans = write_pbr28_scans(shared_directory, Path(directory), keeps_weights=False)
        weighted_scans = write_pbr28_scans(shared_directory, Path(directory), keeps_weights=True)
        weightings = fit_weightings(unweighted_scans, weighted_scans, seed=seed)
        click.echo("PBR28")
        weighted_estimates = weightings["The Weights column"]
        least_squares_vd = estimate_least_squares_vd(weighted_scans, weighted_estimates)
        _print_lines(report_weightings(weightings, least_squares_vd))
        _print_lines(report_truncations(unweighted_scans, (60, 30), seed=seed))
    if not held_out:
        return
    for dataset_name in BIDS_DATASET_NAMES:
        dataset_directory = shared_directory / "data/bids" / dataset_name
        scans = find_accepted_scans(dataset_directory)
        click.echo(f"{dataset_name}, {len(scans)} scans")
        _print_lines(report_truncations(scans, (90, 60, 30), seed=seed))
        for scan_name, ratios in compute_bloodstream_ratios(dataset_directory).items():
            percentiles = np.percentile(ratios, [0, 5, 50, 95, 100]).round(3)
            click.echo(
                f"{scan_name}, raw blood over bloodstream's, at 0, 5, 50, 95 and 100%: "
                f"{percentiles}"
            )


if __name__ == "__main__":
    main()
