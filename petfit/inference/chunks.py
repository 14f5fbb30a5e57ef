"""Split a scan's rows into chunks, and fit them on threads, a GPU or a Dask cluster.

The chunks depend only on the scan and the settings, so the results do not depend on the workers.
"""

import logging
import math
from functools import partial

import numpy as np

from petfit.data.frames import TYPICAL_FRAME_COUNT
from petfit.execution.checkpoint import Checkpoint
from petfit.execution.dask_executor import DaskExecutor
from petfit.execution.executors import Executor, ThreadExecutor
from petfit.execution.options import ExecutionOptions
from petfit.execution.progress import report_progress
from petfit.inference.batch_fit import fit_batch, make_empty_maps
from petfit.inference.batches import TacBatch
from petfit.inference.context import FitContext
from petfit.inference.device import fit_batch_on_gpu
from petfit.jit.lanes import LANES
from petfit.numerics.arrays import Array, Maps
from petfit.sampling.posterior import estimate_relative_cost
from petfit.sampling.shared_proposal.sampler import can_share_proposals, sort_by_similarity

# Rows * frames * relative cost, by device. A chunk takes under a second, so an interrupted job
# loses little.
_CHUNK_WORK = {"cpu": 512 * TYPICAL_FRAME_COUNT, "cuda": 32_768 * TYPICAL_FRAME_COUNT}
# Shared proposals make a row so much cheaper that a chunk can hold this many times as many.
_MAX_SHARED_PROPOSAL_GROWTH = 8
# Chunks grow only as far as leaves this many to distribute among the workers.
_MIN_CHUNK_COUNT = 12
# Each row's posterior draws take 0.1 MB.
_MAX_CHUNK_SIZE_WITH_DRAWS = 1024
# Bounds the memory that sorting by similarity takes.
_CHUNKS_PER_SORT = 64

logger = logging.getLogger(__name__)


def fit_in_chunks(
    context: FitContext,
    batch: TacBatch,
    execution_options: ExecutionOptions,
    checkpoint: Checkpoint | None,
) -> Maps:
    """Fit the batch's TACs in parallel, and return every requested map with one row for each.

    Chunks that `checkpoint` holds are not fitted again, and each new one is saved to it.
    """
    row_count = len(batch.tacs)
    chunks = split_into_chunks(context, batch)
    maps = make_empty_maps(row_count, context.settings)
    restored_indices = checkpoint.restore_chunks(maps, chunks) if checkpoint else set()
    restored_row_count = sum(len(chunks[index]) for index in restored_indices)
    if restored_row_count:
        logger.info(
            "Resuming: %s of %s voxels are already fitted.",
            f"{restored_row_count:,}",
            f"{row_count:,}",
        )
    pending = {index: rows for index, rows in enumerate(chunks) if index not in restored_indices}
    if not pending:
        return maps
    with (
        report_progress(
            restored_row_count, row_count, unit="voxel", is_enabled=execution_options.progress
        ) as advance_progress,
        _make_executor(execution_options, len(pending)) as executor,
    ):
        chunk_batches = (batch.select(row_indices) for row_indices in pending.values())
        fit_chunk = partial(_fit_chunk, context)
        for index, chunk_maps in executor.map_unordered(fit_chunk, pending.keys(), chunk_batches):
            for name, values in chunk_maps.items():
                maps[name][chunks[index]] = values
            if checkpoint:
                checkpoint.save_chunk(maps, chunks, index)
            advance_progress(len(chunks[index]))
    return maps


def _make_executor(execution_options: ExecutionOptions, chunk_count: int) -> Executor:
    """Return a Dask executor if a scheduler is set, or else up to `chunk_count` threads."""
    if execution_options.scheduler:
        return DaskExecutor(execution_options.scheduler)
    # The kernels release the GIL.
    return ThreadExecutor(min(execution_options.thread_count, chunk_count))


def _fit_chunk(context: FitContext, index: int, batch: TacBatch) -> tuple[int, Maps]:
    """Fit a chunk on the context's device. Its index is returned too, to identify the maps."""
    if context.sampler_options.device == "cuda":
        return index, fit_batch_on_gpu(context, batch)
    return index, fit_batch(context, batch)


def split_into_chunks(context: FitContext, batch: TacBatch) -> list[Array]:
    """Return the row indices of each chunk of the batch. All but the last have the same size.

    Rows with the same model are kept together, as are similar rows that can share a proposal.
    """
    options = context.sampler_options
    row_count, frame_count = batch.tacs.shape
    row_work = max(frame_count, TYPICAL_FRAME_COUNT) * estimate_relative_cost(options)
    chunk_size = math.ceil(_CHUNK_WORK[options.device] / row_work)
    row_indices = np.arange(row_count)
    compiled = context.scan_model.compiled
    if not context.has_independent_noise and can_share_proposals(compiled, row_count, options):
        growth = row_count // (chunk_size * _MIN_CHUNK_COUNT)
        chunk_size *= int(np.clip(growth, 1, _MAX_SHARED_PROPOSAL_GROWTH))
        chunk_size = LANES * math.ceil(chunk_size / LANES)
        blocks = _split_by_size(row_indices, _CHUNKS_PER_SORT * chunk_size)
        row_indices = np.concatenate(
            [_sort_block(context, batch, block, chunk_size) for block in blocks]
        )
    elif context.settings.rate_constants:
        chunk_size = min(chunk_size, _MAX_CHUNK_SIZE_WITH_DRAWS)
    return _split_by_size(batch.sort_by_model(row_indices), chunk_size)


def _split_by_size(values: Array, size: int) -> list[Array]:
    """Split `values` into consecutive arrays of `size` rows. The last may be shorter."""
    return np.split(values, range(size, len(values), size))


def _sort_block(context: FitContext, batch: TacBatch, row_indices: Array, chunk_size: int) -> Array:
    """Order consecutive `row_indices` so that each chunk has similar TACs, unusable ones last."""
    block = batch.select(slice(row_indices[0], row_indices[-1] + 1))
    usable_mask = block.find_usable_rows(context.parameters)
    if np.count_nonzero(usable_mask) <= chunk_size:
        return row_indices
    tacs = block.tacs[np.ix_(usable_mask, context.parameters.frame_mask)]
    local_factors = None if block.local_factors is None else block.local_factors[usable_mask]
    order = sort_by_similarity(context.scan_model.compiled, tacs, local_factors, chunk_size)
    return np.append(row_indices[usable_mask][order], row_indices[~usable_mask])
