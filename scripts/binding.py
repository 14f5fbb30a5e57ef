"""Compare BP_ND from a reference tissue with the baseline methods', on simulated and real data."""

import csv
from pathlib import Path
from typing import NamedTuple

import click
import joblib
import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.special import ndtr

from petfit.data.frames import Frames
from petfit.inference.result import FitResult
from petfit.io.settings import load_settings
from petfit.models.parameters import MAX_RATE
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array
from petfit.point_estimates.linear import ReferenceLinearEstimator
from petfit.simulation.count_phantom import TracerKinetics, compute_exponential_components
from petfit.simulation.manual_samples import draw_manual_samples
from petfit.simulation.smooth_phantom import (
    FRAMES,
    NoiseParameters,
    compute_noise_sd,
    draw_random_field,
    make_bolus_input,
)
from petfit.storage.tables import Row
from scripts.baselines import SMOOTHING_SDS
from scripts.command_line import format_row
from scripts.fits import fit_arrays, fit_table_file
from scripts.phantoms import CARBON_11_MEAN_LIFE_SECONDS

_VB = 0.04
_REFERENCE_VOXEL_COUNT = 400  # the number of independent voxels in a cerebellum
_RATE_GRID = np.geomspace(0.001, 5, 3000)  # per minute
_MAX_BASELINE_BP = 10  # estimates are clipped, so that one outlier cannot dominate the RMSE
# Substrings of the region names in the measured [11C]DASB table.
_SUBCORTICAL = ("thalamus", "caudate", "putamen", "pallidum", "hippoc", "amygdala", "accumbens")
_GREY_MATTER = ("ctx", *_SUBCORTICAL)
_RESCAN_FILE = "sub-01_ses-rescan_pvc-agtm.tsv"
_TISSUE_CLASSES = ("grey", "white", "binding")


class Tracer(NamedTuple):
    """A simulated tracer, and the length of its scans."""

    reference_kinetics: TracerKinetics
    max_bp: float
    scan_seconds: float


TRACERS = {
    "raclopride": Tracer(TracerKinetics(0.1, 0.36, 0.03, 0.09), max_bp=4, scan_seconds=3600),
    "DASB": Tracer(TracerKinetics(0.55, 0.056, 0, 1), max_bp=4, scan_seconds=5400),
    "PiB": Tracer(TracerKinetics(0.32, 0.16, 0.012, 0.02), max_bp=2, scan_seconds=5400),
}


class ReferenceScan(NamedTuple):
    """A simulated cube of tissue, with a reference TAC and the true BP_ND."""

    activity: Array  # shape (x, y, z, frame_count)
    reference_tac: Array
    frames: Frames
    weights: Array  # the true inverse variance of each frame of the mean TAC
    true_bp: Array  # shape (x, y, z)
    tissue_classes: Array  # indices into _TISSUE_CLASSES, with shape (x, y, z)

    @property
    def tacs(self) -> Array:
        """The voxels' TACs, with shape (voxel_count, frame_count)."""
        return self.activity.reshape(-1, len(self.frames))

    def fit(self, **options: object) -> FitResult:
        """Fit the scan on one thread with `petfit.fit`, which receives `options`."""
        return fit_arrays(
            self.activity, self.frames, reference=self.reference_tac, workers=1, **options
        )


class ReferenceScore(NamedTuple):
    """The accuracy of BP_ND with a reference as the input. Errors are in units of BP_ND."""

    rmse: float
    baseline_rmse: float  # of the best baseline method
    coverage: float  # a fraction
    grey_bias: float
    white_bias: float
    binding_bias: float


class RatioScore(NamedTuple):
    """The accuracy of BP_ND from a ratio of V_D values. Every field is a mean over regions."""

    absolute_error: float
    coverage: float  # a fraction
    dvr_relative_sd: float
    vd_relative_sd: float


class _Tissue(NamedTuple):
    """Noise-free TACs and their distribution volumes, both including blood."""

    tacs: Array
    volumes: Array


def _simulate_tissue(tracer: Tracer, r1: Array, dvr: Array, frames: Frames) -> _Tissue:
    """Return tissue with delivery `r1` and distribution volume `dvr`, relative to the reference.

    Binding raises k3 if the tracer has one, and k2 accounts for the rest of `dvr`.
    """
    reference = tracer.reference_kinetics
    reference_ratio = reference.k3 / reference.k4
    binding_ratio = np.zeros(dvr.shape)
    if reference_ratio:
        binding_ratio = np.maximum(dvr * (1 + reference_ratio) - 1, reference_ratio)
    k2 = r1 * reference.k2 * (1 + binding_ratio) / (dvr * (1 + reference_ratio))
    amplitudes, rates = compute_exponential_components(
        r1 * reference.k1, k2, binding_ratio * reference.k4, np.full_like(k2, reference.k4)
    )
    plasma = make_bolus_input().tracer
    rate_indices = np.searchsorted(_RATE_GRID, rates)
    responses = Convolution(plasma, _RATE_GRID).compute_frame_values(frames).T
    tissue_tacs = np.einsum("c...,c...j->...j", amplitudes, responses[rate_indices])
    return _Tissue(
        tacs=(1 - _VB) * tissue_tacs + _VB * plasma.compute_frame_values(frames),
        volumes=(1 - _VB) * np.sum(amplitudes / _RATE_GRID[rate_indices], axis=0) + _VB,
    )


def simulate_scan(
    tracer: Tracer, noise: float, seed: int, edge_length: int = 20, is_correlated: bool = False
) -> ReferenceScan:
    """Simulate a cube of grey matter, white matter and tissue with specific binding.

    Args:
        tracer: The kinetics and the scan's length.
        noise: The relative noise SD in the last frame.
        seed: The seed of the tissue and the noise.
        edge_length: Of the cube, in voxels.
        is_correlated: Whether neighbouring voxels have correlated kinetics and noise.
    """
    rng = np.random.default_rng(seed)
    shape = (edge_length,) * 3
    frames = FRAMES.select(FRAMES.end <= tracer.scan_seconds)
    tissue_smoothing = 3.0 if is_correlated else 0.0
    noise_smoothing = 1.0 if is_correlated else 0.0

    class_field, volume_field, flow_field, binding_field = (
        draw_random_field(shape, tissue_smoothing, rng) for _ in range(4)
    )
    quartiles = np.quantile(class_field, [0.25, 0.75])
    tissue_classes = np.searchsorted(quartiles, class_field).choose([1, 0, 2])
    grey_dvr = 1.16 * np.exp(0.15 * volume_field)
    white_dvr = np.exp(0.1 * volume_field)
    binding_dvr = 1.3 + (tracer.max_bp - 0.3) * ndtr(binding_field)
    dvr = tissue_classes.choose([grey_dvr, white_dvr, binding_dvr])
    r1 = tissue_classes.choose([1.0, 0.45, 1.0]) * np.exp(0.12 * flow_field)
    tissue = _simulate_tissue(tracer, r1, dvr, frames)
    reference = _simulate_tissue(tracer, np.ones(1), np.ones(1), frames)

    mean_tac = tissue.tacs.mean(axis=(0, 1, 2))
    relative_counts = frames.duration * np.exp(-frames.time / CARBON_11_MEAN_LIFE_SECONDS)
    variance_per_activity = noise**2 * mean_tac[-1] * relative_counts[-1] / relative_counts

    def compute_sd(tacs: Array) -> Array:
        return np.sqrt(variance_per_activity * (0.5 * tacs + 0.4 * mean_tac + 0.1 * mean_tac[-1]))

    noise_fields = [draw_random_field(shape, noise_smoothing, rng) for _ in range(len(frames))]
    reference_sd = compute_sd(reference.tacs[0]) / np.sqrt(_REFERENCE_VOXEL_COUNT)
    return ReferenceScan(
        activity=tissue.tacs + compute_sd(tissue.tacs) * np.stack(noise_fields, axis=-1),
        reference_tac=rng.normal(reference.tacs[0], reference_sd),
        frames=frames,
        weights=compute_sd(mean_tac) ** -2,
        true_bp=tissue.volumes / reference.volumes - 1,
        tissue_classes=tissue_classes,
    )


def compute_best_baseline_rmse(scan: ReferenceScan, smoothing_sds: tuple[float, ...]) -> float:
    """Return the lowest RMSE of BP_ND over the baseline methods and `smoothing_sds`, in voxels.

    The methods are given the true frame weights.
    """
    settings = load_settings("default", {"reference_role": "input"})
    estimator = ReferenceLinearEstimator(
        scan.frames, scan.reference_tac, scan.tacs, scan.tacs.mean(axis=0), settings
    )
    rmses = []
    for smoothing_sd in smoothing_sds:
        smoothed = gaussian_filter(scan.activity, smoothing_sd, mode="wrap", axes=(0, 1, 2))
        tacs = smoothed.reshape(-1, len(scan.frames))
        estimates = estimator.estimate(tacs, 0.0, scan.weights, rate_range=(0.0, MAX_RATE))
        for bp in estimates.values():
            errors = np.clip(np.nan_to_num(bp), -1, _MAX_BASELINE_BP) - scan.true_bp.ravel()
            rmses.append(float(np.sqrt(np.mean(errors**2))))
    return min(rmses)


def score_reference_fit(tracer: Tracer, noise: float, seed: int, spatial: bool) -> ReferenceScore:
    """Simulate one scan, fit it with its reference as the input, and compare BP_ND with the truth.

    `noise` is the relative SD in the last frame. With `spatial`, neighbouring voxels are
    correlated, petfit uses --spatial, and the baseline methods may smooth the scan.
    """
    scan = simulate_scan(tracer, noise, seed, 28 if spatial else 20, is_correlated=spatial)
    fit = scan.fit(spatial=spatial)
    errors = fit.bp - scan.true_bp
    is_covered = (fit.bp_lower <= scan.true_bp) & (scan.true_bp <= fit.bp_upper)
    grey_bias, white_bias, binding_bias = (
        errors[scan.tissue_classes == index].mean() for index in range(len(_TISSUE_CLASSES))
    )
    return ReferenceScore(
        rmse=np.sqrt(np.mean(errors**2)),
        baseline_rmse=compute_best_baseline_rmse(scan, SMOOTHING_SDS if spatial else (0.0,)),
        coverage=is_covered.mean(),
        grey_bias=grey_bias,
        white_bias=white_bias,
        binding_bias=binding_bias,
    )


def score_ratio_fit(seed: int) -> RatioScore:
    """Fit four simulated regions at 2% noise with manual blood samples and a reference."""
    rng = np.random.default_rng(seed)
    input_function = make_bolus_input()
    dvr = np.array([1, 1.2, 1.5, 2, 3])  # the first region is the reference
    r1 = rng.uniform(0.7, 1.2, len(dvr))
    tacs, volumes = _simulate_tissue(TRACERS["raclopride"], r1, dvr, FRAMES)
    plasma_tac = input_function.tracer.compute_frame_values(FRAMES)
    tacs += _VB * (input_function.compute_blood_tac(FRAMES) - plasma_tac)
    noise_sds = [compute_noise_sd(tac, tac, FRAMES, NoiseParameters(0.02)) for tac in tacs]
    tacs = rng.normal(tacs, noise_sds)

    fit = fit_arrays(tacs[1:], FRAMES, draw_manual_samples(rng), reference=tacs[0], workers=1)
    true_bp = (volumes[1:] - _VB) / (volumes[0] - _VB) - 1
    return RatioScore(
        absolute_error=np.mean(np.abs(fit.bp - true_bp)),
        coverage=np.mean((fit.bp_lower <= true_bp) & (true_bp <= fit.bp_upper)),
        dvr_relative_sd=np.mean(fit.bp_sd / (1 + fit.bp), dtype=float),
        vd_relative_sd=np.mean(fit.vd_sd / fit.vd, dtype=float),
    )


def _fit_rescan(directory: Path, name_patterns: tuple[str, ...], **options: object) -> list[Row]:
    """Fit the [11C]DASB rescan, and return the rows whose name contains one of `name_patterns`."""
    rows = fit_table_file(directory / _RESCAN_FILE, reference="reference", **options)
    return [row for row in rows if any(pattern in str(row["curve"]) for pattern in name_patterns)]


def _get_dvr(rows: list[Row], bp_column: str) -> Array:
    return 1 + np.array([row[bp_column] for row in rows], float)


def compute_dasb_differences(
    directory: Path, name_patterns: tuple[str, ...] = _GREY_MATTER, **options: object
) -> Array:
    """Return the absolute relative differences of the rescan's DVR from the published SRTM2 DVR.

    `directory` holds the [11C]DASB data. There is one value for each region whose name contains
    one of `name_patterns`. `options` are settings of the fit.
    """
    rows = _fit_rescan(directory, name_patterns, **options)
    with (directory / "recorded.tsv").open() as file:
        published_bp = {
            row["region"]: row["srtm2_bp"]
            for row in csv.DictReader(file, delimiter="\t")
            if row["scan"] == Path(_RESCAN_FILE).stem
        }
    published_dvr = 1 + np.array([float(published_bp[str(row["curve"])]) for row in rows])
    return np.abs(_get_dvr(rows, "bp") / published_dvr - 1)


def compute_dasb_truncation_changes(directory: Path, end_time: float) -> dict[str, float]:
    """Return each method's median relative change in subcortical DVR when the rescan is truncated.

    `directory` holds the [11C]DASB data, and `end_time` is in seconds.
    """
    full_rows = _fit_rescan(directory, _SUBCORTICAL, point_estimates=True)
    truncated_rows = _fit_rescan(directory, _SUBCORTICAL, point_estimates=True, end_time=end_time)
    return {
        method: np.median(_get_dvr(truncated_rows, column) / _get_dvr(full_rows, column) - 1)
        for method, column in (("petfit", "bp"), ("SRTM2", "bp_srtm2"))
    }


def _print_dasb_results(directory: Path) -> None:
    for options in ({}, {"k2_prime": 0.092, "order_prior": (1, 0, 0)}):
        differences = compute_dasb_differences(directory, _GREY_MATTER, **options)
        click.echo(
            f"DASB {options}: median {np.median(differences):.1%}, "
            f"{np.mean(differences < 0.05):.0%} within 5%"
        )
    for minutes in (70, 60, 50, 40):
        changes = compute_dasb_truncation_changes(directory, 60 * minutes)
        change_text = ", ".join(f"{method} {change:+.1%}" for method, change in changes.items())
        click.echo(f"Truncated to {minutes} min: {change_text}")


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=200, help="The first seed. Constants were tuned on lower ones.")
@click.option(
    "--shared",
    "shared_directory",
    type=click.Path(exists=True, path_type=Path),
    envvar="PETFIT_SHARED",
)
@click.option("--seeds", "seed_count", default=4)
@click.option(
    "--spatial", is_flag=True, help="With spatial correlation, --spatial and smoothed baselines."
)
def main(seed: int, shared_directory: Path | None, seed_count: int, spatial: bool) -> None:
    """Print the accuracy of BP_ND in simulations, and its agreement on measured [11C]DASB."""
    bias_header = f"Bias: {', '.join(_TISSUE_CLASSES)}"
    click.echo(
        format_row("Tracer, noise", "RMSE", "Best baseline", "Ratio", "Coverage", bias_header)
    )
    seeds = range(seed, seed + seed_count)
    for name, tracer in TRACERS.items():
        for noise in (0.1, 0.25):
            jobs = (
                joblib.delayed(score_reference_fit)(tracer, noise, job_seed, spatial)
                for job_seed in seeds
            )
            mean = ReferenceScore(*np.mean(joblib.Parallel(-1, "threading")(jobs), axis=0))
            row = format_row(
                f"{name}, {noise:.0%}",
                f"{mean.rmse:.3f}",
                f"{mean.baseline_rmse:.3f}",
                f"{mean.rmse / mean.baseline_rmse:.2f}",
                f"{mean.coverage:.0%}",
                f"{mean.grey_bias:+.3f}, {mean.white_bias:+.3f}, {mean.binding_bias:+.3f}",
            )
            click.echo(row)
    ratio_scores = [score_ratio_fit(seed + offset) for offset in range(10 * seed_count)]
    mean_ratio_score = RatioScore(*np.mean(ratio_scores, axis=0))
    click.echo(
        f"With blood too, the regions' mean absolute error is "
        f"{mean_ratio_score.absolute_error:.3f}, and {mean_ratio_score.coverage:.0%} are covered."
    )
    if shared_directory:
        _print_dasb_results(shared_directory / "data/dasb")


if __name__ == "__main__":
    main()
