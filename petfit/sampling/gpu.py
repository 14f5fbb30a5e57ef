"""Run the default sampler's kernels on a CUDA GPU, with one thread block per voxel.

A slot is the context and workspace of one thread block, so it holds one voxel in progress.
"""

import functools
import math
import threading
import warnings
from typing import Any

import numpy as np
from numba import config, cuda

from petfit.jit.compiler import compile_cached
from petfit.jit.lanes import LANES
from petfit.jit.structs import StructArray, allocate_array, view_as_array
from petfit.models.compiled import CompiledModel
from petfit.models.parameters import ORDER_COUNT
from petfit.numerics.arrays import Array
from petfit.sampling.adaptive_importance import sampler
from petfit.sampling.adaptive_importance.tempered_smc import CHAIN_BLOCK_COUNT
from petfit.sampling.chunk_kernel import (
    ChunkInputs,
    ChunkOutputs,
    OrderState,
    SamplerContext,
    Workspace,
)
from petfit.sampling.particles.layout import PARTICLE_ROWS
from petfit.sampling.particles.summary import PosteriorSummary

if config.ENABLE_CUDASIM:
    # The simulator runs kernels as Python, in which one thread holds all the lanes.
    _THREADS_PER_BLOCK = 1
    _MAX_SLOT_COUNT = 2
    sample_chunk = np.errstate(all="ignore")(sampler.sample_chunk)
else:
    import petfit.jit.warp  # noqa: F401

    _THREADS_PER_BLOCK = LANES
    _MAX_SLOT_COUNT = 4096  # more thread blocks than the largest GPUs run concurrently
    sample_chunk = sampler.sample_chunk

# Per thread. This is half of the kernel's unconstrained use, which doubles the occupancy.
MAX_REGISTERS = 128
# The fraction of free device memory for workspaces. The threads' stacks need memory too.
_WORKSPACE_MEMORY_FRACTION = 0.3

# The trial launch and a scan's last chunk are intentionally small.
warnings.filterwarnings("ignore", ".*Grid size .* under-utilization")

# One worker thread uses the GPU at a time, while the others do their chunks' CPU work.
_device_lock = threading.Lock()


def sample_grid(
    models: StructArray[CompiledModel],
    tacs: Array,
    min_rates: Array,
    local_factors: Array,
    contexts: StructArray[SamplerContext],
    order_states: Array,
    particles: Array,
    particle_buffer: Array,
    summaries: StructArray[PosteriorSummary],
    predicted_tacs: Array,
    draw_blocks: Array,
) -> None:
    """Run `sample_chunk` on every voxel. This is the CUDA entry point, which takes flat arrays.

    `models` has length 1. `contexts` and the three workspace arrays have a leading axis of slots.
    """
    slot = cuda.blockIdx.x
    for voxel in range(slot, len(tacs), cuda.gridDim.x):
        sample_chunk(
            models[0],
            contexts[slot],
            ChunkInputs(tacs[voxel : voxel + 1], min_rates[voxel:], local_factors[voxel:]),
            Workspace(order_states[slot], particles[slot], particle_buffer[slot]),
            ChunkOutputs(summaries[voxel:], predicted_tacs[voxel:], draw_blocks[voxel:]),
        )


def launch_sampler(
    model: CompiledModel,
    context: SamplerContext,
    inputs: ChunkInputs,
    block_count: int,
    outputs: ChunkOutputs,
) -> None:
    """Fill `outputs` as `sample_chunk` would, with `block_count` particle blocks per order."""
    with _device_lock:
        workspace = _get_device_workspace(block_count)
        slot_count = min(len(workspace.order_states), len(inputs.tacs))
        contexts = np.repeat(view_as_array(context), slot_count)
        host_inputs = (view_as_array(model), *inputs, contexts)
        device_inputs = [cuda.to_device(array) for array in host_inputs]
        device_outputs = [cuda.to_device(array) for array in outputs]
        launch = _load_grid_kernel()[slot_count, _THREADS_PER_BLOCK]
        launch(*device_inputs, *workspace, *device_outputs)
        for device_array, host_array in zip(device_outputs, outputs, strict=True):
            device_array.copy_to_host(host_array)


@functools.lru_cache(maxsize=1)
def _get_device_workspace(block_count: int) -> Workspace:
    """Return a cached workspace in device memory, whose arrays have a leading axis of slots."""
    particle_shape = (ORDER_COUNT, block_count, PARTICLE_ROWS, LANES)
    buffer_shape = (1, CHAIN_BLOCK_COUNT, PARTICLE_ROWS, LANES)
    slot_bytes = np.dtype(np.float32).itemsize * math.prod(particle_shape)
    available_bytes = _WORKSPACE_MEMORY_FRACTION * cuda.current_context().get_memory_info().free
    slot_count = int(min(_MAX_SLOT_COUNT, 1 + available_bytes / slot_bytes))
    return Workspace(
        order_states=cuda.to_device(_allocate_order_states(slot_count)),
        particles=cuda.device_array((slot_count, *particle_shape), np.float32),
        particle_buffer=cuda.device_array((slot_count, *buffer_shape), np.float32),
    )


def _allocate_order_states(slot_count: int) -> Array:
    """Return zeroed OrderState records with shape (slot_count, ORDER_COUNT)."""
    records = allocate_array(OrderState, slot_count * ORDER_COUNT)
    return np.asarray(records).reshape(slot_count, ORDER_COUNT)


@functools.cache
def _load_grid_kernel() -> Any:
    """Compile `sample_grid` for the GPU, or load it from the disk cache."""
    if config.ENABLE_CUDASIM:
        return cuda.jit(sample_grid)
    # Link-time optimisation would compile everything twice, and there is nothing to link.
    jit = functools.partial(cuda.jit, lto=False, max_registers=MAX_REGISTERS)
    return compile_cached(sample_grid, "the GPU sampler", *make_example_arguments(), jit=jit)


def make_example_arguments() -> tuple[object, ...]:
    """Return host arrays that have the types of the arguments of `sample_grid`."""
    vector, matrix, blocks = (np.zeros((1,) * ndim, np.float32) for ndim in (1, 2, 5))
    inputs = (allocate_array(CompiledModel, 1), matrix, vector, matrix)
    slots = (allocate_array(SamplerContext, 1), _allocate_order_states(1), blocks, blocks)
    outputs = (allocate_array(PosteriorSummary, 1), matrix, blocks)
    return *inputs, *slots, *outputs
