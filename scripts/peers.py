"""Compare petfit with PETPAL and NiftyPAD, on the same phantoms and in one run.

The other programs are timed on their fits alone. petfit's time includes its scan analysis and the
learning of its prior.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from petfit.numerics.arrays import Array
from petfit.point_estimates.reference import average_high_binding_tacs
from petfit.simulation.smooth_phantom import FRAMES
from scripts import binding, phantoms
from scripts.benchmark import WARM_UP_VOXEL_COUNT
from scripts.command_line import format_row
from scripts.nnls_timing import MAX_TIMED_VOXEL_COUNT, simulate_shuffled_tacs, time_nnls_fit

_PEER_VOXEL_COUNT = 5000  # the size of the random sample that the other programs receive
_SEED = 300


class Comparison(NamedTuple):
    """A phantom, in the forms that petfit and the other programs take."""

    fit_with_petfit: Callable[[], Array]  # returns the outcome of every voxel
    tacs: Array  # shape (voxel_count, frame_count)
    truth: Array  # shape (voxel_count,)
    # Errors are relative to the truth plus this, which turns BP_ND into a ratio of volumes.
    outcome_offset: float
    peer_inputs: dict[str, Array]  # the other arrays that `scripts.peer_fits` reads


def make_plasma_comparison(voxel_count: int) -> Comparison:
    """Simulate a phantom whose outcome is V_D, with a plasma input."""
    simulated = phantoms.simulate_phantom(
        phantoms.PhantomCase("fast", voxel_count=voxel_count, seed=_SEED, delay=0.0)
    )
    plasma = simulated.input_function.tracer
    return Comparison(
        fit_with_petfit=lambda: simulated.fit(workers=1).vd[simulated.mask],
        tacs=simulated.activity[simulated.mask],
        truth=simulated.truth,
        outcome_offset=0.0,
        peer_inputs={
            "frame_edges": np.array([FRAMES.start, FRAMES.end]),
            "input_tac": plasma.compute_frame_values(FRAMES),
            "blood_time": plasma.time,
            "plasma": plasma.value,
        },
    )


def make_reference_comparison(voxel_count: int) -> Comparison:
    """Simulate a cube of about `voxel_count` voxels whose outcome is BP_ND, with a reference."""
    edge_length = round(voxel_count ** (1 / 3))
    scan = binding.simulate_scan(binding.TRACERS["raclopride"], 0.25, _SEED, edge_length)
    return Comparison(
        fit_with_petfit=lambda: scan.fit().bp.ravel(),
        tacs=scan.tacs,
        truth=scan.true_bp.ravel(),
        outcome_offset=1.0,
        peer_inputs={
            "frame_edges": np.array([scan.frames.start, scan.frames.end]),
            "input_tac": scan.reference_tac,
            "weights": scan.weights,
            "high_binding_tac": average_high_binding_tacs(scan.tacs, scan.frames),
        },
    )


def print_comparison(python_path: Path, comparison: Comparison) -> None:
    """Print each method's cost and errors. `python_path` is the other programs' interpreter."""
    voxel_count = len(comparison.truth)
    row_indices = np.random.default_rng(0).permutation(voxel_count)[:_PEER_VOXEL_COUNT]
    nnls_seconds = time_nnls_fit(simulate_shuffled_tacs(MAX_TIMED_VOXEL_COUNT, 0.15, seed=1))
    start_time = time.process_time()
    petfit_values = comparison.fit_with_petfit()[row_indices]
    results = {"petfit": ((time.process_time() - start_time) / voxel_count, petfit_values)}
    with tempfile.TemporaryDirectory() as directory:
        scan_path = Path(directory, "scan.npz")
        tacs = comparison.tacs[row_indices].astype(float)
        np.savez(scan_path, allow_pickle=False, tacs=tacs, **comparison.peer_inputs)
        script_path = Path(__file__).with_name("peer_fits.py")
        output = subprocess.check_output([python_path, "-I", script_path, scan_path])
        results |= json.loads(output.splitlines()[-1])
    for method, (seconds, values) in results.items():
        truth = comparison.truth[row_indices[: len(values)]]
        errors = np.abs(values - truth) / (truth + comparison.outcome_offset)
        errors = np.nan_to_num(errors, nan=np.inf)
        median, percentile_95 = 100 * np.quantile(errors, [0.5, 0.95], method="lower")
        error_cell = f"{median:.1f}, {percentile_95:.1f}"
        click.echo(
            format_row(method, f"{seconds / nnls_seconds:.2f}", error_cell, str(len(values)))
        )


@click.command(context_settings={"show_default": True})
@click.argument("python_path", type=click.Path(exists=True, path_type=Path), metavar="PYTHON")
@click.option("--voxels", "voxel_count", default=250_000)
def main(python_path: Path, voxel_count: int) -> None:
    """Print the cost and error of each method. PYTHON must have PETPAL and NiftyPAD installed."""
    click.echo("| Method | NNLS units | Error in %: median, 95th percentile | Voxels |")
    phantoms.simulate_phantom(
        phantoms.PhantomCase("fast", voxel_count=WARM_UP_VOXEL_COUNT)
    ).fit()  # loads the kernels
    print_comparison(python_path, make_plasma_comparison(voxel_count))
    print_comparison(python_path, make_reference_comparison(voxel_count))


if __name__ == "__main__":
    main()
