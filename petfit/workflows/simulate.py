"""`petfit simulate` and `petfit demo`: save a phantom, and compare fitted maps with its truth."""

import logging
from pathlib import Path

import numpy as np

from petfit.domains.volume import read_volume
from petfit.errors import InputError
from petfit.simulation.count_phantom import PBR28, VOXEL_COUNT_RANGE, make_count_phantom
from petfit.simulation.files import (
    PHANTOM_FILES,
    REFERENCE,
    REFERENCE_FILES,
    write_phantom,
    write_reference,
)
from petfit.simulation.manual_samples import draw_manual_samples
from petfit.simulation.smooth_phantom import TISSUES, make_smooth_phantom
from petfit.storage.cache_key import CacheKey, encode_settings
from petfit.storage.directory import OutputDirectory
from petfit.storage.manifest import Manifest
from petfit.storage.software import get_software_versions

logger = logging.getLogger(__name__)

type _PhantomSettings = dict[str, float | str]


class PhantomRecord(Manifest, kw_only=True):
    """The content of phantom.json."""

    settings: _PhantomSettings


def save_phantom(
    output: Path,
    voxels: int,
    noise: float,
    delay: float,
    seed: int,
    overwrite: bool,
    phantom: str = "smooth",
    blood: str = "exact",
    reference: bool = False,
    binding: float = 1.0,
) -> None:
    """Simulate a scan, and save it with its mask, blood and true maps unless they are up to date.

    The parameters are named after the options of `petfit simulate`.

    Args:
        output: The directory to write to.
        voxels: The approximate number of voxels in the mask.
        noise: The noise SD as a fraction of the activity, in a five-minute frame at 45 minutes.
        delay: The seconds by which the tissue lags the blood samples.
        seed: The random seed.
        overwrite: Whether to replace another phantom in `output`.
        phantom: "smooth" for uniform tissues with normal noise, or "counts" for a scan that is
            reconstructed from Poisson counts.
        blood: "exact" for the true input function, or "hand" for noisy manual samples.
        reference: Whether to also save a reference mask and the true BP_ND.
        binding: A factor on every region's specific binding, for the "counts" phantom.
    """
    _validate_phantom_options(phantom, voxels, binding)
    settings: _PhantomSettings = {
        "binding": binding,
        "voxels": voxels,
        "noise": noise,
        "delay": delay,
        "seed": seed,
        "phantom": phantom,
        "blood": blood,
    }
    if reference:
        settings["reference"] = REFERENCE
    directory = _make_output_directory(output, settings, reference)
    if not directory.find_up_to_date_record(overwrite):
        if phantom == "counts":
            tracer = PBR28._replace(k3=binding * PBR28.k3)
            simulation = make_count_phantom(voxels, noise, delay, seed, tracer)
        else:
            simulation = make_smooth_phantom(voxels, noise, delay, seed)
        # A separate random stream keeps the blood's noise independent of the first voxels' noise.
        samples = draw_manual_samples(np.random.default_rng([seed, 1])) if blood == "hand" else None
        record = PhantomRecord(settings=settings)
        with directory.lock() as lease, directory.publish(record, lease) as get_staging_path:
            write_phantom(simulation, samples, get_staging_path)
            if reference:
                write_reference(simulation, get_staging_path)
    logger.info("The phantom and its true maps are in %s.", output)


def _validate_phantom_options(phantom: str, voxel_count: int, binding: float) -> None:
    """Raise InputError if `voxel_count` or `binding` is not supported by this kind of `phantom`."""
    min_count, max_count = VOXEL_COUNT_RANGE
    if phantom == "counts" and not min_count <= voxel_count <= max_count:
        raise InputError(f"--phantom counts needs {min_count:,} to {max_count:,} voxels.")
    if binding != 1 and phantom != "counts":
        raise InputError("--binding needs --phantom counts.")


def _make_output_directory(
    path: Path, settings: _PhantomSettings, has_reference: bool
) -> OutputDirectory[PhantomRecord]:
    """Return the OutputDirectory of a phantom, whose cache key holds `settings`."""
    software = get_software_versions("simulation/", "workflows/simulate.py")
    return OutputDirectory(
        path=path,
        record_name="phantom.json",
        record_type=PhantomRecord,
        output_names=PHANTOM_FILES + REFERENCE_FILES if has_reference else PHANTOM_FILES,
        cache_key=CacheKey(software, encode_settings(settings)),
    )


def format_accuracy_table(phantom_directory: Path, maps_directory: Path) -> str:
    """Return a text table that compares a fit of the smooth phantom with the truth.

    Each region has its median true and fitted V_D, and the coverage of the 90% intervals.
    """
    labels = read_volume(phantom_directory / "true_regions.nii.gz")
    true_vd = read_volume(phantom_directory / "true_vd.nii.gz")
    fitted_vd = read_volume(maps_directory / "vd.nii.gz")
    lower = read_volume(maps_directory / "vd_lower.nii.gz")
    upper = read_volume(maps_directory / "vd_upper.nii.gz")
    is_covered = (lower <= true_vd) & (true_vd <= upper)
    lines = ["Region        Voxels  True V_D  Fitted V_D  90% interval holds the truth"]
    for label, name in enumerate(TISSUES, start=1):
        mask = labels == label
        lines.append(
            f"{name:13} {mask.sum():6,} {np.median(true_vd[mask]):9.2f} "
            f"{np.median(fitted_vd[mask]):11.2f} {is_covered[mask].mean():29.0%}"
        )
    return "\n".join(lines)
