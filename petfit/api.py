"""`petfit.fit`: the equivalent of `petfit run`, on arrays."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from petfit.config.input_options import InputOptions
from petfit.config.request import InputFiles, Request
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames, make_frames
from petfit.data.recording import BloodQuantity, Recording, make_recording
from petfit.data.region_tac import RegionTac
from petfit.data.units import get_seconds_per_unit, parse_activity_unit
from petfit.diagnostics import ProcessingLog
from petfit.domains.volume import make_domain
from petfit.errors import InputError, Interface
from petfit.execution.options import ExecutionOptions
from petfit.execution.threads import thread_count
from petfit.inference.device import validate_execution
from petfit.inference.fit import fit_scan
from petfit.inference.result import FitResult
from petfit.inference.scan_analysis import analyse_dataset
from petfit.input_models.base import InputSources
from petfit.input_models.selection import choose_reference_role, validate_array_sources
from petfit.io.dataset import Dataset, TissueSource, make_dataset
from petfit.io.settings import make_request
from petfit.numerics.arrays import Array
from petfit.preprocessing.acquisition import apply_input_options
from petfit.preprocessing.atlas import Atlas, label_masked_voxels, make_atlas
from petfit.preprocessing.input_regions import RegionExtractor
from petfit.preprocessing.masks import binarise_mask, integrate_volumes, make_automatic_mask


def fit(
    activity: ArrayLike,
    *,
    frame_start: ArrayLike,
    frame_end: ArrayLike,
    blood_time: ArrayLike | None = None,
    plasma: ArrayLike | None = None,
    whole_blood: ArrayLike | None = None,
    parent_fraction: ArrayLike | None = None,
    plasma_to_blood_ratio: ArrayLike | None = None,
    reference: ArrayLike | str | None = None,
    input_mask: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    mask: ArrayLike | Literal["auto"] | None = None,
    voxel_size: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    label_names: Mapping[int, str] | None = None,
    merge_table: Mapping[int | str, str] | None = None,
    config: str | os.PathLike[str] = "default",
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    unit: str | None = None,
    **options: Any,
) -> FitResult:
    """Fit one, two and three tissue compartments to each TAC, and average V_D over the models.

    Unless options say otherwise, times are in seconds, and tissue and blood are corrected for decay
    and share one activity unit.

    Args:
        activity: One time-activity curve (TAC), a table or an image, with frames along the last
            axis.
        frame_start: The start time of each frame, shape (frame_count,).
        frame_end: The end time of each frame, shape (frame_count,).
        blood_time: The time of each blood sample, shape (sample_count,). The other blood arrays
            have this shape, and NaN in them marks a sample that was not measured.
        plasma: The input function, or total plasma when `parent_fraction` is given.
        whole_blood: The activity in whole blood, for the blood volume term.
        parent_fraction: The unmetabolised fraction of the activity in plasma.
        plasma_to_blood_ratio: Converts whole blood to plasma where the latter was not measured.
        reference: A reference tissue, for BP_ND: its TAC, a mask shaped like `mask`, or the name
            or number of a region of `labels`, or a list of them. Without blood it is the input.
        input_mask: A blood pool in the image, shaped like `mask`, which gives whole blood.
        weight: 1 / relative variance of each frame, in place of a measured profile. With under
            200 TACs it is only a hint, which their residuals can overrule.
        mask: Shaped like `activity` without its last axis. Results are 0 where it is 0. "auto"
            makes one from the image. Without one, every TAC is fitted.
        voxel_size: In mm, along each of a 3D image's axes. With it, head motion is measured.
        labels: Integers, shaped like `mask`, for results by region. 0 is no region.
        label_names: The regions' names, by label.
        merge_table: For regions by label or name, the name of the region that they merge into.
        config: A preset's name or a TOML file.
        workers: The number of threads; by default, one for each core that the process may use.
        scheduler: The address of a Dask scheduler to fit on.
        progress: Whether to show a progress bar.
        unit: The activity unit of both tissue and blood, such as "Bq/mL". Without it, an unusual
            K1 is refused as a likely unit mistake, and the paper's priors assume kBq/mL.
        **options: Any other option of `petfit run`, with underscores for its hyphens, such as
            `isotope="C11"`, `extend_blood=True` or `exclude_frames=[3, 7]`; and any setting, which
            overrides `config`. `prior` may be another fit's `prior`, or a list of them.

    Returns:
        Arrays named like the command's maps and shaped like `mask`, with `settings`, `learned`,
        `prior`, `flag_counts`, `applied`, `warnings`, `warning_codes` and `seconds`. `maps`
        holds the arrays by name, and `regions` the columns of the regional table.

    Raises:
        InputError: The arrays or settings are inconsistent.
    """
    validate_array_sources(blood_time, input_mask, reference)
    if reference is not None:
        options["reference_role"] = choose_reference_role(blood_time, input_mask)
    request = _make_array_request(config, unit, options)
    if workers is not None and workers < 1:
        raise InputError(f"workers is {workers}; it must be at least 1.")
    execution_options = ExecutionOptions(workers, progress=progress, scheduler=scheduler)
    validate_execution(execution_options, request.settings)

    log = ProcessingLog()
    input_options = request.options
    threshold = input_options.mask_threshold
    acquisition = _make_acquisition(frame_start, frame_end, weight, input_options, log)
    blood_columns = {
        BloodQuantity.PLASMA: plasma,
        BloodQuantity.WHOLE_BLOOD: whole_blood,
        BloodQuantity.PARENT_FRACTION: parent_fraction,
        BloodQuantity.PLASMA_TO_BLOOD_RATIO: plasma_to_blood_ratio,
    }
    recordings = _make_recordings(blood_time, blood_columns, input_options)

    values = _convert_activity(activity, acquisition.frames)
    grid_shape = values.shape[:-1]
    voxel_mask = _make_mask(mask, values, acquisition.frames, threshold, log)
    atlas = None
    if labels is not None:
        atlas = make_atlas(_convert_volume(labels, "labels", grid_shape), label_names or {})
    merges = {str(region): name for region, name in (merge_table or {}).items()}
    row_labels = label_masked_voxels(atlas, voxel_mask, merges, input_options.merge_sides)
    voxel_size_mm = _convert_voxel_size(voxel_size, grid_shape)
    domain = make_domain(voxel_mask, voxel_size_mm)
    tissue = TissueSource(
        acquisition=acquisition,
        domain=domain,
        read_tacs=partial(domain.extract_tacs, values),
        row_labels=row_labels,
    )

    extractor = RegionExtractor(values.__getitem__, acquisition.frames, voxel_size_mm)
    reference_tac = None
    if reference is not None:
        reference_tac = _make_reference(reference, extractor, grid_shape, atlas)
    pool_tac = None
    if input_mask is not None:
        pool_mask = _convert_volume(input_mask, "input_mask", grid_shape)
        pool_tac = extractor.extract_blood_pool("input_mask", pool_mask, threshold, log)
    dataset = make_dataset(request, tissue, InputSources(recordings, reference_tac, pool_tac), log)
    return _fit_dataset(dataset, execution_options)


def _fit_dataset(dataset: Dataset, execution_options: ExecutionOptions) -> FitResult:
    """Fit `dataset`, and give the result's maps the shape of its mask."""
    with thread_count.set(execution_options.thread_count):
        analysis = analyse_dataset(dataset)
        result = fit_scan(analysis, dataset.request.settings, execution_options, dataset.log).result
    maps = {name: dataset.domain.unmask(values) for name, values in result.maps.items()}
    return replace(result, maps=maps)


def _make_array_request(
    config: str | os.PathLike[str], unit: str | None, options: Mapping[str, object]
) -> Request:
    """Make a Request from the keywords of `fit`, none of which may name a file."""
    if unit:
        if options.get("tissue_unit") or options.get("blood_unit"):
            raise InputError("unit is for both sides. Give it, or tissue_unit and blood_unit.")
        options = {**options, "tissue_unit": unit, "blood_unit": unit, "unusual_k1": True}
    request = make_request(config, Interface.DEFAULT, **options)
    if request.files != InputFiles():
        raise InputError("petfit.fit takes arrays, not files. See help(petfit.fit).")
    return request


def _make_acquisition(
    frame_start: ArrayLike,
    frame_end: ArrayLike,
    weight: ArrayLike | None,
    options: InputOptions,
    log: ProcessingLog,
) -> Acquisition:
    """Make the scan's metadata from its frame times and `options`."""
    frames = make_frames(
        _convert_to_seconds(frame_start, options.frame_time_unit),
        _convert_to_seconds(frame_end, options.frame_time_unit),
        _convert_optional_array(weight),
    )
    acquisition = Acquisition(frames, _parse_optional_unit(options.tissue_unit))
    return apply_input_options(acquisition, options, log)


def _make_recordings(
    blood_time: ArrayLike | None,
    blood_columns: Mapping[BloodQuantity, ArrayLike | None],
    options: InputOptions,
) -> list[Recording]:
    """Return the blood arrays as a list of one recording, or an empty list if there are none."""
    columns = {
        quantity: _convert_optional_array(values) for quantity, values in blood_columns.items()
    }
    has_values = any(values is not None for values in columns.values())
    if has_values != (blood_time is not None):
        raise InputError("blood_time and the blood's values must be given together.")
    if blood_time is None:
        return []
    time = _convert_to_seconds(blood_time, options.blood_time_unit)
    return [make_recording(time, columns, _parse_optional_unit(options.blood_unit))]


def _make_mask(
    mask: ArrayLike | None,
    activity: Array,
    frames: Frames,
    threshold: float | None,
    log: ProcessingLog,
) -> Array:
    """Return the boolean mask for the `mask` argument of `fit`: None, "auto" or an array."""
    grid_shape = activity.shape[:-1]
    if mask is None:
        return binarise_mask(np.ones(grid_shape))
    if isinstance(mask, str) and mask == "auto":
        if len(grid_shape) < 2:
            raise InputError(
                'mask="auto" needs an image, with two or three axes before its frames.'
            )
        volumes = np.moveaxis(activity, -1, 0)
        return make_automatic_mask(integrate_volumes(volumes, grid_shape, frames), log)
    voxel_mask = binarise_mask(_convert_array(mask), threshold)
    if voxel_mask.shape != grid_shape:
        raise InputError(
            f"the mask has shape {voxel_mask.shape}, but activity has {activity.shape}."
        )
    return voxel_mask


def _make_reference(
    reference: ArrayLike,
    extractor: RegionExtractor,
    grid_shape: tuple[int, ...],
    atlas: Atlas | None,
) -> RegionTac:
    """Return the TAC for the `reference` argument of `fit`: a mask, a TAC or regions of `atlas`.

    An array that has the shape of both a mask and a TAC is a mask only if it is boolean.
    """
    values = np.asarray(reference)
    frame_count = len(extractor.frames)
    kind = values.dtype.kind  # "f" is float, "i" and "u" are integer, and "U" is text
    if values.shape == (frame_count,) and kind in "fiu":
        return RegionTac("the reference", _convert_array(values))
    if values.shape == grid_shape and values.ndim > 0 and kind != "U":
        return extractor.extract_masked_region("the reference", _convert_array(values), None)
    if values.ndim > 1 or kind not in "iuU":
        raise InputError(
            f"reference has shape {values.shape}, but a curve has {frame_count} values and a mask "
            f"the shape {grid_shape}."
        )
    return extractor.extract_labelled_reference(tuple(map(str, values.ravel())), atlas)


def _convert_activity(activity: ArrayLike, frames: Frames) -> Array:
    """Return `activity` as float32, or raise InputError if its last axis is not the frames."""
    values = _convert_array(activity, np.float32)
    if values.shape[-1:] != (len(frames),):
        raise InputError(
            f"activity has shape {values.shape}, but its last axis must hold {len(frames)} frames."
        )
    return values


def _convert_volume(volume: ArrayLike, keyword: str, grid_shape: tuple[int, ...]) -> Array:
    """Return the argument named `keyword` as an array, which must have `grid_shape`."""
    values = _convert_array(volume)
    if values.shape != grid_shape:
        raise InputError(f"{keyword} has shape {values.shape}, but the image has {grid_shape}.")
    return values


def _convert_voxel_size(voxel_size: ArrayLike | None, grid_shape: tuple[int, ...]) -> Array | None:
    """Return `voxel_size` as an array of three positive lengths, or None if it is not given."""
    if voxel_size is None:
        return None
    lengths = _convert_array(voxel_size)
    is_3d = len(grid_shape) == 3 and lengths.shape == (3,)
    if not (is_3d and np.all(np.isfinite(lengths) & (lengths > 0))):
        raise InputError("voxel_size must be three lengths in mm, for a 3D image.")
    return lengths


def _convert_to_seconds(times: ArrayLike, time_unit: str | None) -> Array:
    """Convert `times` from `time_unit` to an array of seconds. A unit of None means seconds."""
    return _convert_array(times) * get_seconds_per_unit(time_unit or "s")


def _parse_optional_unit(text: str | None) -> str | None:
    """Return the standard spelling of the activity unit `text`, or None if it is None or empty."""
    return parse_activity_unit(text) if text else None


def _convert_array(values: ArrayLike, dtype: DTypeLike = np.float64) -> Array:
    """Return `values` as an array of `dtype`, with NaN for any elements that numpy.ma masks."""
    try:
        with np.errstate(over="ignore"):
            return np.ma.filled(np.ma.asarray(values, dtype), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"expected an array of numbers: {error}") from None


def _convert_optional_array(values: ArrayLike | None) -> Array | None:
    return None if values is None else _convert_array(values)
