"""Time every command, option and kind of scan, as a complete process and through `petfit.fit`.

Costs are CPU time with two workers. The NNLS unit is timed on the TACs of the same scan.
"""

import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click
import nibabel
import numpy as np

from petfit.data.frames import Frames
from petfit.domains.volume import read_volume
from petfit.io.dataset import read_image_dataset
from petfit.io.settings import make_request
from petfit.numerics.arrays import Array
from petfit.simulation.count_phantom import make_count_phantom
from petfit.simulation.files import write_phantom
from petfit.simulation.smooth_phantom import FRAMES, make_smooth_phantom
from scripts import benchmark, phantoms
from scripts.command_line import shared_directory_argument
from scripts.fits import fit_arrays
from scripts.nnls_timing import ScanData, time_nnls_fit

# Keywords of `petfit.fit`, except that "labels" names a file in the scan's directory.
type FitOptions = dict[str, object]

_OPTION_SETS: list[FitOptions] = [
    {},
    {"spatial": True},
    {"labels": "true_regions.nii.gz"},
    {"delay": "region", "labels": "true_regions.nii.gz"},
    {"delay": "voxel"},
    {"errors": "normal"},
    {"null_order": "blood"},
    {"compare_errors": True},
    {"rate_constants": True},
    {"point_estimates": True},
    {"effort": 4},
    {"prior": "standard"},
    {"config": "fixed"},
    {"config": "paper-vague"},
    {"config": "paper-informative"},
]
_SEED = 2027
_DELAY_SECONDS = 8.0
_NOISE = 0.15
_WORKER_COUNT = 2


class TimedCommand(NamedTuple):
    """A petfit command to be timed."""

    label: str
    arguments: list[object]


def write_smooth_scan(
    directory: Path, voxel_count: int, frame_count: int = len(FRAMES), noise: float = _NOISE
) -> Path:
    """Write the smooth phantom with its 90 minutes in `frame_count` frames; return `directory`."""
    positions = np.linspace(0, len(FRAMES), frame_count + 1)
    edges = np.interp(positions, np.arange(len(FRAMES) + 1), [0, *FRAMES.end]).round()
    frames = Frames(edges[:-1], edges[1:])
    phantom = make_smooth_phantom(voxel_count, noise, _DELAY_SECONDS, _SEED, frames)
    directory.mkdir(exist_ok=True)
    write_phantom(phantom, None, directory.joinpath)
    return directory


def write_tracer_scan(directory: Path, voxel_count: int, tracer: str) -> Path:
    """Write a phantom with the kinetics of `phantoms.TRACERS[tracer]`, and return `directory`."""
    case = phantoms.PhantomCase(tracer, voxel_count=voxel_count, seed=_SEED, delay=_DELAY_SECONDS)
    simulated = phantoms.simulate_phantom(case)
    phantom = replace(
        make_smooth_phantom(voxel_count, _NOISE, _DELAY_SECONDS, _SEED),
        activity=simulated.activity,
        input_function=simulated.input_function,
    )
    write_phantom(phantom, None, directory.joinpath)
    return directory


def _perturb_slices(activity: Array) -> Array:
    """Scale each slice of `activity` by a random factor, and add half of each voxel's noise SD."""
    rng = np.random.default_rng(_SEED)
    # The second differences of white noise have six times its variance.
    noise_sd = np.diff(activity, 2, axis=-1).std(axis=-1) / 6**0.5
    scaled = activity * rng.lognormal(0, 0.1, (activity.shape[2], 1))
    return rng.normal(scaled, 0.5 * noise_sd[..., None]).astype(np.float32)


def write_stacked_slices(slice_directory: Path, directory: Path, voxel_count: int) -> Path:
    """Stack copies of a measured slice to about `voxel_count` voxels, and return `directory`.

    The copies are perturbed, because identical TACs would overstate the gain from shared proposals.
    """
    slice_voxel_count = np.count_nonzero(read_volume(slice_directory / "mask.nii.gz"))
    copy_count = round(voxel_count / slice_voxel_count)
    for file_name in ("scan.nii.gz", "mask.nii.gz"):
        image: Any = nibabel.load(slice_directory / file_name)
        stack = np.repeat(np.asarray(image.dataobj), copy_count, axis=2)
        if file_name == "scan.nii.gz":
            stack = _perturb_slices(stack)
        nibabel.save(nibabel.Nifti1Image(stack, image.affine), directory / file_name)
    shutil.copy(slice_directory / "scan.json", directory)
    shutil.copy(slice_directory / "surrogate_input.csv", directory / "blood.csv")
    return directory


def read_scan(directory: Path) -> ScanData:
    """Read the masked TACs and the input function of the scan in `directory`."""
    request = make_request(blood=(directory / "blood.csv",), mask=directory / "mask.nii.gz")
    dataset = read_image_dataset(directory / "scan.nii.gz", request)
    input_function = dataset.input_model.saved_input_function
    assert input_function is not None
    return ScanData(dataset.load_tacs(), input_function)


def time_command(directory: Path, options: FitOptions) -> float:
    """Return the CPU seconds of a `petfit run` process on the scan in `directory`."""
    arguments = []
    for key, value in options.items():
        arguments.append(f"--{key.replace('_', '-')}")
        if key == "labels":
            arguments.append(str(directory / str(value)))
        elif value is not True:
            arguments.append(str(value))
    return benchmark.time_phantom_fit(directory, _WORKER_COUNT, *arguments).cpu_seconds


def time_api_call(directory: Path, scan: ScanData, options: FitOptions) -> float:
    """Return the CPU seconds of `petfit.fit` on `scan`, which was read from `directory`."""
    tacs, input_function = scan
    assert input_function.whole_blood is not None
    activity = tacs.domain.unmask(tacs.values)
    mask = tacs.domain.unmask(np.ones(len(tacs.values), bool))
    options = options | {
        "blood_time": input_function.tracer.time,
        "plasma": input_function.tracer.value,
        "whole_blood": input_function.whole_blood.interpolate(input_function.tracer.time),
    }
    if "labels" in options:
        options["labels"] = read_volume(directory / str(options["labels"]))
    start_time = time.process_time()
    fit_arrays(activity, tacs.frames, mask=mask, workers=_WORKER_COUNT, **options)
    return time.process_time() - start_time


def print_fit_costs(label: str, directory: Path, **options: object) -> None:
    """Print the CPU time of fitting the scan in `directory` through both interfaces."""
    scan = read_scan(directory)
    nnls_seconds_before = time_nnls_fit(scan, _DELAY_SECONDS)
    command_seconds = time_command(directory, options)
    api_seconds = time_api_call(directory, scan, options)
    nnls_seconds = (nnls_seconds_before + time_nnls_fit(scan, _DELAY_SECONDS)) / 2
    total_nnls_seconds = len(scan.tacs.values) * nnls_seconds
    command_cost, api_cost = (
        f"{seconds:.2f} s, {seconds / total_nnls_seconds:.2f} NNLS units"
        for seconds in (command_seconds, api_seconds)
    )
    click.echo(f"{label}: petfit run {command_cost}; petfit.fit {api_cost}")


def write_region_table(directory: Path, region_count: int) -> Path:
    """Average the scan in `directory` into `region_count` TACs, and return their table's path."""
    tacs = read_scan(directory).tacs
    mean_tacs = [block.mean(axis=0) for block in np.array_split(tacs.values, region_count)]
    region_names = [f"region {index}" for index in range(region_count)]
    header = "\t".join(["frame_start", "frame_end", *region_names])
    table = np.column_stack([tacs.frames.start, tacs.frames.end, *mean_tacs])
    path = directory / f"{region_count}.tsv"
    np.savetxt(path, table, "%.7g", "\t", header=header, comments="")
    return path


def _write_bids_dataset(root: Path, prefixes: Iterable[str], data_path: Path, suffix: str) -> Path:
    """Copy `data_path`, with the sidecar and blood beside it, to each of `prefixes` in `root`."""
    blood_table = data_path.with_name("blood.csv").read_text().replace(",", "\t")
    for relative_prefix in prefixes:
        prefix = root / relative_prefix
        prefix.parent.mkdir(parents=True)
        shutil.copy(data_path, f"{prefix}_{suffix}")
        shutil.copy(data_path.with_name("scan.json"), f"{prefix}_pet.json")
        Path(f"{prefix}_recording-manual_blood.tsv").write_text(blood_table)
    (root / "dataset_description.json").write_text(json.dumps({"Name": "phantoms"}))
    return root


def write_image_dataset(directory: Path, subject_count: int) -> Path:
    """Write a BIDS data set of copies of the scan in `directory`, and return its root."""
    prefixes = (f"sub-{subject}/pet/sub-{subject}" for subject in range(1, subject_count + 1))
    return _write_bids_dataset(
        directory / "bids", prefixes, directory / "scan.nii.gz", "pet.nii.gz"
    )


def write_retest_dataset(directory: Path, subject_count: int) -> Path:
    """Write a BIDS test-retest study of regional tables in `directory`, and return its root."""
    prefixes = (
        f"sub-{subject}/ses-{session}/pet/sub-{subject}_ses-{session}"
        for subject, session in itertools.product(range(subject_count), ("test", "retest"))
    )
    table_path = write_region_table(directory, 20)
    return _write_bids_dataset(
        directory / f"pairs{subject_count}", prefixes, table_path, "tacs.tsv"
    )


def generate_study_commands(directory: Path) -> Iterator[TimedCommand]:
    """Yield `petfit bids` commands on studies that are made from the scan in `directory`."""
    for subject_count in (5, 50):
        dataset = write_retest_dataset(directory, subject_count)
        bids = ["bids", dataset, directory / f"results{subject_count}"]
        yield TimedCommand(f"bids, {2 * subject_count} tables", [*bids, "participant"])
        yield TimedCommand("bids group", [*bids, "group", "--retest", "test", "retest"])
        yield TimedCommand("with occupancies", [*bids, "group", "--occupancy", "test", "retest"])


def generate_scan_commands(directory: Path) -> Iterator[TimedCommand]:
    """Yield petfit's commands for the scan in `directory`. Later ones read earlier ones' output."""
    blood = ["--input", directory / "blood.csv"]
    yield TimedCommand("--help", ["--help"])

    yield TimedCommand("curves, 1 region", ["curves", write_region_table(directory, 1), *blood])
    curves = ["curves", write_region_table(directory, 100), *blood]
    yield TimedCommand("curves, 100 regions", [*curves])
    yield TimedCommand("the same with a report", [*curves, "-o", directory / "regions"])
    for sampler in ("mcmc", "smc-prior"):
        yield TimedCommand(f"the same by {sampler}", [*curves, "--sampler", sampler])
    yield TimedCommand("curves, 3,000", ["curves", write_region_table(directory, 3000), *blood])

    mask_path = directory / "mask.nii.gz"
    maps_directory = directory.with_name(f"maps{_WORKER_COUNT}")
    yield TimedCommand("check", ["check", directory / "scan.nii.gz", "--mask", mask_path, *blood])
    run = benchmark.make_run_arguments(directory, maps_directory.name, _WORKER_COUNT)
    yield TimedCommand("run", [*run, "--overwrite"])
    centre = [axis_length // 2 for axis_length in read_volume(mask_path).shape]
    figure_path = directory / "voxel.png"
    yield TimedCommand("show", ["show", maps_directory, "--voxel", *centre, "-o", figure_path])

    bids = ["bids", write_image_dataset(directory, 3), directory / "out"]
    yield TimedCommand("bids, 3 scans", [*bids, "participant"])
    yield TimedCommand("bids group", [*bids, "group"])
    yield TimedCommand("simulate", ["simulate", "-o", directory / "phantom", "--voxels", 250_000])
    yield TimedCommand("demo", ["demo", "-o", directory / "demo"])


def _compile_kernels(directory: Path) -> None:
    """Compile every kernel for both interfaces, and print the command's compilation time."""
    scan = read_scan(write_smooth_scan(directory, benchmark.WARM_UP_VOXEL_COUNT))
    option_sets: list[FitOptions] = [
        {"point_estimates": True},
        {"sampler": "mcmc"},
        {"sampler": "smc-prior"},
    ]
    for options in option_sets:
        cold_seconds = time_command(directory, options)
        warm_seconds = time_command(directory, options)
        click.echo(f"Compiling for {options}: {cold_seconds - warm_seconds:.1f} s")
        time_api_call(directory, scan, options)


def _print_scan_costs(directory: Path, shared_directory: Path, voxel_count: int) -> None:
    """Write each kind of scan to `directory` in turn, and print the cost of fitting it."""
    for count in (1, 3000, voxel_count):
        print_fit_costs(f"{count:,} voxels", write_smooth_scan(directory, count))
    for frame_count in (20, 60, 150):
        write_smooth_scan(directory, voxel_count, frame_count)
        print_fit_costs(f"{frame_count} frames", directory)
    for noise in (0.02, 0.05, 0.3, 0.6):
        write_smooth_scan(directory, voxel_count, noise=noise)
        print_fit_costs(f"{noise:.0%} noise", directory)
    for tracer in ("slow", "one-tissue"):
        print_fit_costs(tracer, write_tracer_scan(directory, voxel_count, tracer))
    write_tracer_scan(directory, voxel_count, "trapped")
    print_fit_costs("trapped", directory, config="irreversible")
    count_phantom = make_count_phantom(voxel_count, _NOISE, _DELAY_SECONDS, _SEED)
    write_phantom(count_phantom, None, directory.joinpath)
    print_fit_costs("counts", directory)
    write_stacked_slices(shared_directory / "data/brain-slice", directory, voxel_count)
    print_fit_costs("brain-slice", directory)


def _print_command_times(work_directory: Path, commands: Iterable[TimedCommand]) -> None:
    for label, arguments in commands:
        usage = benchmark.run_petfit(work_directory, *arguments)
        click.echo(f"{label}: {usage.wall_seconds:.2f} s (CPU {usage.cpu_seconds:.2f})")


@click.command(context_settings={"show_default": True})
@shared_directory_argument
@click.option("--voxels", "voxel_count", default=250_000, help="Of a whole brain.")
@click.option("--only", "option_filters", multiple=True, help="Only options that contain this.")
@click.option("--part", "parts", multiple=True, default=["scans", "options", "commands", "studies"])
def main(
    shared_directory: Path,
    voxel_count: int,
    option_filters: tuple[str, ...],
    parts: tuple[str, ...],
) -> None:
    """Print the cost of each scan, option and command. SHARED holds the measured brain slice."""
    with tempfile.TemporaryDirectory() as directory_name:
        work_directory = Path(directory_name)
        directory = work_directory / "scan"
        _compile_kernels(directory)
        if "scans" in parts:
            _print_scan_costs(directory, shared_directory, voxel_count)
        write_smooth_scan(directory, voxel_count)
        if "options" in parts:
            for options in _OPTION_SETS:
                label = str(options)
                if not option_filters or any(text in label for text in option_filters):
                    print_fit_costs(label, directory, **options)
        if "commands" in parts:
            _print_command_times(work_directory, generate_scan_commands(directory))
        if "studies" in parts:
            _print_command_times(work_directory, generate_study_commands(directory))


if __name__ == "__main__":
    main()
