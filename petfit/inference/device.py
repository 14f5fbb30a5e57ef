"""Check that the requested device is available, and that a GPU gives the CPU's results."""

import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import numpy as np

from petfit.config.settings import Settings
from petfit.data.frames import FRAME_CAPACITY, MAX_FRAMES
from petfit.errors import DeviceError, InputError
from petfit.execution.dask_executor import require_dask
from petfit.execution.options import ExecutionOptions
from petfit.inference.batch_fit import fit_batch
from petfit.inference.batches import TacBatch
from petfit.inference.context import FitContext
from petfit.inference.gpu_agreement import CHECKED_VOXEL_COUNT, measure_disagreement
from petfit.inference.plan import FitPlan
from petfit.inference.result import GpuTrial
from petfit.jit.lanes import GPU_FRAME_FRACTION
from petfit.numerics.arrays import Maps, select_evenly_spaced

_REMEDY = "Leave out --device to fit on the CPU."
# A GPU thread's stack holds only a fraction of the frame buffer, of which the padding takes part.
_MAX_GPU_FRAME_COUNT = round(FRAME_CAPACITY * GPU_FRAME_FRACTION) - (FRAME_CAPACITY - MAX_FRAMES)

logger = logging.getLogger(__name__)


def validate_execution(execution_options: ExecutionOptions, settings: Settings) -> None:
    """Raise InputError if this machine cannot provide the requested scheduler or device.

    It needs no data, so call it before any input is read.
    """
    if execution_options.scheduler and settings.device == "cuda":
        raise InputError("--device cuda uses this machine's GPU, so leave out --scheduler.")
    if execution_options.scheduler:
        require_dask()
    if settings.device == "cuda":
        require_gpu()


def has_cuda_build() -> bool:
    """Return whether numba-cuda exists for this system. The `cuda` extra has the same condition."""
    return sys.version_info < (3, 15) and sys.platform != "darwin"


def require_gpu() -> None:
    """Raise DeviceError unless numba-cuda is installed and finds a GPU."""
    if importlib.util.find_spec("numba_cuda") is None:
        advice = (
            'Install it with pip install ".[cuda]" in a clone of petfit.'
            if has_cuda_build()
            else "That exists only for Python 3.14 on Linux and Windows: install petfit there, "
            'with pip install ".[cuda]".'
        )
        raise DeviceError(f"--device cuda needs an NVIDIA GPU and numba-cuda. {advice} {_REMEDY}")
    from numba import cuda

    if not cuda.is_available():
        raise DeviceError(
            "--device cuda found no usable NVIDIA GPU. Check that nvidia-smi lists one, and that "
            f"CUDA_VISIBLE_DEVICES does not hide it. {_REMEDY}"
        )


def run_gpu_trial(plan: FitPlan) -> GpuTrial:
    """Fit a few voxels on the GPU and on the CPU, and return the GPU's name and the differences.

    Raises:
        DeviceError: The scan has too many frames, or the GPU fails or disagrees with the CPU.
    """
    if len(plan.parameters.frames) > _MAX_GPU_FRAME_COUNT:
        raise DeviceError(f"--device cuda takes at most {_MAX_GPU_FRAME_COUNT} frames. {_REMEDY}")
    row_indices = plan.tacs.select_sample_rows(plan.parameters.usable_mask)
    batch = plan.batch.select(select_evenly_spaced(row_indices, CHECKED_VOXEL_COUNT))
    with _convert_gpu_errors():
        maps = fit_batch(plan.context, batch)
        gpu_name = _get_gpu_name()
    differences = _validate_agreement(plan.context, batch, maps)
    logger.info("The GPU (%s) agrees with the CPU on trial voxels.", gpu_name)
    return GpuTrial(gpu_name, version("numba-cuda"), differences)


def fit_batch_on_gpu(context: FitContext, batch: TacBatch) -> Maps:
    """Run `fit_batch` on the GPU, and raise DeviceError if it fails or disagrees with the CPU.

    Every batch is checked, since some faults appear only when a GPU is under load.
    """
    with _convert_gpu_errors():
        maps = fit_batch(context, batch)
    _validate_agreement(context, batch, maps)
    return maps


@contextmanager
def _convert_gpu_errors() -> Iterator[None]:
    """Re-raise any exception as a DeviceError."""
    try:
        yield
    except Exception as error:  # the driver, the compiler and the linker each have their own types
        raise DeviceError(f"the GPU cannot run the sampler ({error!r}). {_REMEDY}") from error


def _get_gpu_name() -> str:
    """Return the current CUDA device's name, or "simulator" under numba's CUDA simulator."""
    from numba import config, cuda

    return "simulator" if config.ENABLE_CUDASIM else str(cuda.get_current_device().name)


def _validate_agreement(context: FitContext, batch: TacBatch, maps: Maps) -> dict[str, float]:
    """Return the differences from the CPU relative to their limits, raising if any exceeds 1."""
    differences = measure_disagreement(context, batch, maps)
    for name, difference in differences.items():
        if not difference <= 1:  # true for NaN too
            finding = (
                f"differs by {difference:.2g} times the limit"
                if np.isfinite(difference)
                else "is missing"
            )
            raise DeviceError(f"the GPU disagrees with the CPU: {name} {finding}. {_REMEDY}")
    return differences
