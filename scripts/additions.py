"""Add a tissue of known volume to some measured TACs, and measure how much of it V_D recovers.

The model is linear in the tissue's response, so the addition raises a voxel's V_D by exactly its
volume, under real noise and model discrepancy. The truth for such a voxel is its V_D in the
unchanged scan plus that volume.
"""

from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from petfit.data.tacs import TacData
from petfit.diagnostics import ProcessingLog
from petfit.domains.base import ArrayDomain
from petfit.execution.options import ExecutionOptions
from petfit.inference.fit import FittedScan, fit_scan
from petfit.inference.scan_analysis import analyse_scan
from petfit.io.dataset import read_image_dataset
from petfit.io.settings import make_request
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array, select_evenly_spaced
from scripts.command_line import format_row, shared_directory_argument

_ADDED_VOLUME = 2.0  # mL/cm3, about the cortex's own V_D
_ADDED_RATES = (0.007, 0.012, 0.02, 0.05)  # per minute
_CHANGED_FRACTION = 0.005  # of the TACs for each rate, which is too few to shape the learned prior


class Recovery(NamedTuple):
    """The accuracy in the TACs that received one tissue, in per cent."""

    recovered: float  # the median rise in V_D, over the added volume
    coverage: float


def measure_recovery(
    shared_directory: Path, max_vertex_count: int, seeds: range
) -> dict[float, Recovery]:
    """Return the recovery of each added tissue on the [11C]MC1 cortical surface, by its rate.

    Each seed changes other vertices, and the results are averaged over the seeds.
    """
    directory = shared_directory / "data/cortex-surface"
    request = make_request(blood=(directory / "blood.tsv",))
    dataset = read_image_dataset(directory / "lh.nii.gz", request)
    surface = dataset.load_tacs()
    tacs = select_evenly_spaced(surface.values, max_vertex_count)

    def fit_values(values: Array) -> FittedScan:
        data = TacData(values, surface.acquisition, ArrayDomain(np.ones(len(values), bool)))
        analysis = analyse_scan(data, dataset.input_model, request.settings)
        return fit_scan(analysis, request.settings, ExecutionOptions(), ProcessingLog())

    plan, original = fit_values(tacs)
    rates = np.array(_ADDED_RATES)
    convolution = Convolution(plan.parameters.input_function.tracer, rates)
    responses = convolution.compute_frame_values(surface.frames, plan.parameters.delay).T
    added_tacs = _ADDED_VOLUME * rates[:, None] * responses
    fitted_rows = np.flatnonzero(original.maps["flags"] == 0)
    shape = (len(rates), round(_CHANGED_FRACTION * len(tacs)))
    scores = []
    for seed in seeds:
        rows = np.random.default_rng(seed).choice(fitted_rows, shape, replace=False)
        changed_tacs = tacs.copy()
        changed_tacs[rows] += (1 - original.maps["vb"][rows, None]) * added_tacs[:, None]
        maps = fit_values(changed_tacs).result.maps
        original_vd = original.maps["vd"][rows]
        true_vd = original_vd + _ADDED_VOLUME
        is_covered = (maps["vd_lower"][rows] <= true_vd) & (true_vd <= maps["vd_upper"][rows])
        recovered = np.median(maps["vd"][rows] - original_vd, axis=1) / _ADDED_VOLUME
        scores.append(100 * np.column_stack([recovered, is_covered.mean(axis=1)]))
    return dict(zip(_ADDED_RATES, map(Recovery._make, np.mean(scores, axis=0)), strict=True))


@click.command(context_settings={"show_default": True})
@shared_directory_argument
@click.option("--vertices", "max_vertex_count", default=50_000)
@click.option("--seed", default=100, help="The first seed.")
@click.option("--seeds", "seed_count", default=3)
def main(shared_directory: Path, max_vertex_count: int, seed: int, seed_count: int) -> None:
    """Print the recovered fraction of each added tissue, and the coverage, in per cent."""
    click.echo(format_row("Rate per minute", "Recovered", "Coverage"))
    seeds = range(seed, seed + seed_count)
    for rate, recovery in measure_recovery(shared_directory, max_vertex_count, seeds).items():
        click.echo(format_row(f"{rate:g}", *(f"{value:.0f}" for value in recovery)))


if __name__ == "__main__":
    main()
