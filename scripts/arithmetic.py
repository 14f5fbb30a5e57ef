"""Measure the fraction of a core's peak floating-point rate that the default sampler reaches.

Operations are counted by running its kernels as Python. The peak is the rate of a loop of only
fused multiply-adds on the same vector type.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from unittest import mock

import click
import numpy as np

from petfit.config.sampler import SamplerOptions
from petfit.inference.batches import SamplerInput, group_by_model
from petfit.io.settings import load_settings
from petfit.jit.compiler import entry_point, inlined
from petfit.jit.lanes import LANES, allocate_scratch, reduce_sum, splat
from petfit.numerics.arrays import Array
from petfit.sampling import posterior
from petfit.sampling.adaptive_importance.sampler import sample_chunk
from scripts.fits import plan_voxel_fit
from scripts.nnls_timing import simulate_shuffled_tacs

_COUNTED_UFUNCS = {np.add, np.subtract, np.multiply, np.divide, np.sqrt}
_PEAK_STEP_COUNT = 100_000_000
_MAX_ACCUMULATOR_COUNT = 12
_TIMED_VOXEL_COUNT = 50_000


@inlined
def _multiply_and_add(step_count: int, factor: float, accumulator_count: int) -> float:
    accumulators = allocate_scratch(_MAX_ACCUMULATOR_COUNT)
    for i in range(accumulator_count):
        accumulators[i] = i
    for _ in range(step_count):
        for i in range(accumulator_count):
            accumulators[i] = accumulators[i] * factor + factor
    for i in range(1, accumulator_count):
        accumulators[0] += accumulators[i]
    return reduce_sum(accumulators[0])


def _make_peak_loop(accumulator_count: int) -> Callable[[int, float], float]:
    """Return `_multiply_and_add` with `accumulator_count` as a compile-time constant."""
    return entry_point(
        lambda step_count, factor: _multiply_and_add(step_count, factor, accumulator_count)
    )


def measure_peak_rate() -> float:
    """Return one core's peak number of floating-point operations per second.

    Several numbers of accumulators are tried, since processors differ in their register counts.
    """
    rates = []
    for accumulator_count in (3, 6, _MAX_ACCUMULATOR_COUNT):
        run_loop = _make_peak_loop(accumulator_count)
        run_loop(1, 0.5)  # compiles the loop
        start_time = time.process_time()
        run_loop(_PEAK_STEP_COUNT, 0.5)
        seconds = time.process_time() - start_time
        rates.append(2 * LANES * accumulator_count * _PEAK_STEP_COUNT / seconds)
    return max(rates)


def count_operations(sampler_input: SamplerInput, options: SamplerOptions) -> int:
    """Return the number of floating-point operations on lanes in sampling each TAC individually."""
    operation_count = 0

    def apply_counted_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: object) -> Array:
        nonlocal operation_count
        if ufunc in _COUNTED_UFUNCS:
            operation_count += LANES
        return ufunc(*map(np.asarray, inputs)).view(type(self))

    with (
        mock.patch.object(type(splat(0)), "__array_ufunc__", apply_counted_ufunc),
        mock.patch.object(posterior, "load_sampler_kernel", return_value=sample_chunk),
        np.errstate(all="ignore"),
    ):
        sampler_input.sample_individually(options)
    return operation_count


@click.command(context_settings={"show_default": True})
@click.option("--voxels", "voxel_count", default=30, help="In which operations are counted.")
def main(voxel_count: int) -> None:
    """Print the sampler's operations per voxel, its floating-point rate and the core's peak."""
    settings = load_settings("default", {})
    scan = simulate_shuffled_tacs(_TIMED_VOXEL_COUNT, 0.15, seed=3)
    plan = plan_voxel_fit(scan.tacs, scan.input_function, settings)
    timed_input = next(group_by_model(plan.context, plan.batch)).sampler_input
    local_factors = timed_input.local_factors
    counted_input = replace(
        timed_input,
        tacs=timed_input.tacs[:voxel_count],
        local_factors=None if local_factors is None else local_factors[:voxel_count],
    )
    operations_per_voxel = count_operations(counted_input, settings.sampler_options) / voxel_count
    start_time = time.process_time()
    timed_input.sample_individually(settings.sampler_options)
    rate = operations_per_voxel * len(timed_input.tacs) / (time.process_time() - start_time)
    peak_rate = measure_peak_rate()
    click.echo(
        f"{operations_per_voxel / 1e6:.2f} million operations per voxel, "
        f"at {rate / 1e9:.0f} GFLOP/s"
    )
    click.echo(f"{rate / peak_rate:.0%} of the peak of {peak_rate / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
