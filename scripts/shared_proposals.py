"""Compare the Monte Carlo errors of shared proposals and of sampling each voxel individually."""

from typing import NamedTuple

import click
import numpy as np

from petfit.data.acquisition import Acquisition
from petfit.data.tacs import TacData
from petfit.domains.volume import make_domain
from petfit.inference.batches import group_by_model
from petfit.inference.chunks import split_into_chunks
from petfit.io.settings import load_settings
from petfit.jit.structs import get_columns, get_records
from petfit.numerics.arrays import Array, select_evenly_spaced
from petfit.sampling.particles.summary import PosteriorSummary
from petfit.sampling.shared_proposal.sampler import NO_DRAWS
from petfit.simulation.smooth_phantom import FRAMES
from scripts.command_line import format_row
from scripts.fits import INTERVAL_WIDTH_IN_SDS, plan_voxel_fit
from scripts.phantoms import PhantomCase, simulate_phantom

_NOISE_BY_TRACER = {"fast": 0.05, "slow": 0.15, "low-binding": 0.3, "one-tissue": 0.6}
_CHECKED_VOXELS_PER_CHUNK = 400
_REFERENCE_EFFORT = 10.0
_MIN_ORDER_PROBABILITY = 0.01
_LARGE_ERROR_SDS = 0.5

type ErrorsByStatistic = dict[str, Array]


class SamplingErrors(NamedTuple):
    """The Monte Carlo errors of the same voxels, from two ways of sampling them."""

    shared: ErrorsByStatistic
    individual: ErrorsByStatistic


def make_image_tacs(activity: Array, mask: Array) -> TacData:
    """Return the TACs within `mask` of a phantom's `activity`, of shape (x, y, z, frame_count)."""
    acquisition = Acquisition(FRAMES, is_decay_corrected=True)
    return TacData(activity[mask].astype(np.float32), acquisition, make_domain(mask))


def compute_posterior_errors(
    summary: PosteriorSummary, reference: PosteriorSummary
) -> ErrorsByStatistic:
    """Return the errors of `summary` relative to a more precise `reference` for the same TACs.

    "lower", "median" and "upper" are errors of the outcome's quantiles, in posterior SDs.
    "log evidence" is in nats, and covers the orders with more than 1% posterior probability.
    """
    lower, _, upper = reference.averaged_quantiles.T
    posterior_sd = (upper - lower) / INTERVAL_WIDTH_IN_SDS
    quantile_errors = (summary.averaged_quantiles - reference.averaged_quantiles).T / posterior_sd
    errors = dict(zip(("lower", "median", "upper"), quantile_errors, strict=True))
    is_probable = reference.probability > _MIN_ORDER_PROBABILITY
    errors["log evidence"] = (summary.log_evidence - reference.log_evidence)[is_probable]
    return errors


def _concatenate_errors(chunks: list[ErrorsByStatistic]) -> ErrorsByStatistic:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def measure_errors(case: PhantomCase) -> SamplingErrors:
    """Sample some voxels of each chunk of a phantom in both ways, and return their errors."""
    simulated = simulate_phantom(case)
    settings = load_settings("default", {})
    options = settings.sampler_options
    reference_options = options.derive(effort=_REFERENCE_EFFORT, seed=1)
    plan = plan_voxel_fit(
        make_image_tacs(simulated.activity, simulated.mask), simulated.input_function, settings
    )
    shared_errors = []
    individual_errors = []
    for chunk in split_into_chunks(plan.context, plan.batch):
        row_indices = select_evenly_spaced(np.arange(len(chunk)), _CHECKED_VOXELS_PER_CHUNK)
        chunk_input, subset_input = (
            next(group_by_model(plan.context, plan.batch.select(indices))).sampler_input
            for indices in (chunk, chunk[row_indices])
        )
        reference = subset_input.sample_individually(reference_options).summary
        chunk_summary = chunk_input.sample(options, NO_DRAWS).summary
        shared = get_columns(get_records(chunk_summary)[row_indices])
        individual = subset_input.sample_individually(options).summary
        shared_errors.append(compute_posterior_errors(shared, reference))
        individual_errors.append(compute_posterior_errors(individual, reference))
    return SamplingErrors(
        _concatenate_errors(shared_errors), _concatenate_errors(individual_errors)
    )


@click.command(context_settings={"show_default": True})
@click.option("--voxels", "voxel_count", default=100_000)
@click.option("--seed", default=200)
def main(voxel_count: int, seed: int) -> None:
    """Print the RMS Monte Carlo errors on four phantoms, with and without shared proposals."""
    click.echo("Pairs are with shared proposals and without.")
    click.echo("| Phantom | Lower | Median | Upper | Log evidence | Median errors over 0.5 SD |")
    for tracer, noise in _NOISE_BY_TRACER.items():
        error_pair = measure_errors(PhantomCase(tracer, noise, voxel_count=voxel_count, seed=seed))
        rms_cells = [
            ", ".join(f"{np.mean(errors[name] ** 2) ** 0.5:.3f}" for errors in error_pair)
            for name in error_pair.shared
        ]
        large_counts = [
            np.sum(np.abs(errors["median"]) > _LARGE_ERROR_SDS) for errors in error_pair
        ]
        count_cell = f"{', '.join(map(str, large_counts))} of {len(error_pair.shared['median']):,}"
        click.echo(format_row(f"{tracer}, {noise:.0%}", *rms_cells, count_cell))


if __name__ == "__main__":
    main()
