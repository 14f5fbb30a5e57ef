"""The default sampler for many voxels, in which voxels with similar TACs share their particles.

A group's proposal is the posterior of its mean TAC with an inflated noise variance, so that it
covers the posteriors of the group's voxels. Each voxel reweights the proposal's particles by its
own likelihood and prior. A voxel for which that is inaccurate is sampled individually.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from petfit.config.sampler import SamplerOptions
from petfit.jit.compiler import compile_cached
from petfit.jit.lanes import LANES, allocate_aligned_zeros
from petfit.jit.maths import LOG_ZERO
from petfit.jit.structs import allocate, allocate_array, get_columns, get_records
from petfit.models.compiled import CompiledModel
from petfit.models.parameters import MAX_ORDER, ORDER_COUNT, PARAMETER_ROWS
from petfit.models.priors.local import KNOT_COUNT
from petfit.models.responses.subspace import (
    MAIN_AXIS_COUNT,
    SUBSPACE_TOLERANCE,
    make_model_subspace,
)
from petfit.numerics.arrays import Array
from petfit.sampling import posterior
from petfit.sampling.chunk_kernel import ChunkInputs, OrderState, SamplerContext, Workspace
from petfit.sampling.particles.summary import PosteriorSummary
from petfit.sampling.posterior import PosteriorBatch
from petfit.sampling.shared_proposal.group_kernel import (
    GroupInputs,
    GroupOutputs,
    ReweightingBuffers,
    reweight_group,
)
from petfit.sampling.shared_proposal.grouping import compute_posterior_features
from petfit.sampling.shared_proposal.importance_weights import VOXEL_COORDINATES
from petfit.sampling.shared_proposal.particle_table import (
    COMMON_HISTOGRAM,
    COORDINATES,
    THINNING_THRESHOLD,
    GroupProposal,
)

# Sampling a proposal costs as much as ten to twenty voxels, so smaller groups gain too little.
_MIN_GROUP_SIZE = 64
_MAX_UNSPLIT_GROUP_SIZE = 2 * _MIN_GROUP_SIZE
# Larger groups need more particles, and every voxel of the group must reweight them all.
_MAX_GROUP_SIZE = 512
# A group is split if its variance along its first principal axis exceeds this many noise variances.
_MAX_PRINCIPAL_VARIANCE = 2.5
# The proposal's noise variance, relative to its voxels', is intercept + slope * group variance.
# With less inflation, more voxels miss a minor mode of their posterior.
_INFLATION_INTERCEPT = 1.4
_INFLATION_SLOPE = 0.6
# The proposal's target effective sample size (ESS) relative to a voxel's, per unit of inflation and
# at most. A typical voxel retains half of the proposal's ESS, and one at the group's edge a tenth.
_ESS_RATIO_PER_INFLATION = 5.5
_MAX_ESS_RATIO = 24.0
_FITTED_PARAMETER_COUNT = 4  # approximately the degrees of freedom that a fit removes
# The proposal's local factors are a power mean of its voxels', with an exponent high enough to
# cover the most atypical voxel.
_LOCAL_FACTOR_EXPONENT = 8
# A voxel is sampled individually if it reaches less than this fraction of its target ESS.
_MIN_ESS_FRACTION = 0.7
# A voxel is also sampled individually if some model TAC could improve its log likelihood by this
# much, since its posterior may then have a mode that the proposal lacks.
_MAX_LIKELIHOOD_GAIN_NATS = 9.5
_MAX_LOG_WEIGHT_ERROR = 0.05  # that the subspace's tolerance may cause
_MIN_NOISE_DEGREES_OF_FREEDOM = 3  # frames beyond the subspace's dimension, which measure the noise
_MAX_RELATIVE_COST = 8.0  # above this, a proposal would need more particles than a workspace holds


class DrawRequest(NamedTuple):
    """A request for posterior draws, which are streamed because a chunk's would be too large.

    Attributes:
        count: The number of draws for each TAC and order.
        callback: Receives row indices and their draws, shaped as `PosteriorBatch.draws`. If it
            receives a row twice, the later draws supersede the earlier ones.
    """

    count: int  # type: ignore[assignment]
    callback: Callable[[Array, Array], None]


NO_DRAWS = DrawRequest(count=0, callback=lambda row_indices, draws: None)


def can_share_proposals(model: CompiledModel, tac_count: int, options: SamplerOptions) -> bool:
    """Return whether `sample_with_shared_proposals` is valid and worthwhile for these TACs.

    It needs the default sampler on the CPU, no order 0, and a likelihood that is a power of the
    residual sum of squares.
    """
    prior = model.prior
    if prior.has_t_errors or prior.precision_shape or model.variance_follows_activity:
        return False
    if prior.log_order_odds[0] > 0.5 * LOG_ZERO:
        return False
    return (
        options.sampler == "smc"
        and options.device == "cpu"
        and posterior.estimate_relative_cost(options) <= _MAX_RELATIVE_COST
        and tac_count >= _MIN_GROUP_SIZE
    )


def sample_with_shared_proposals(
    model: CompiledModel,
    tacs: Array,
    options: SamplerOptions,
    min_rate: float,
    *,
    local_factors: Array | None = None,
    draw_request: DrawRequest = NO_DRAWS,
) -> PosteriorBatch:
    """Sample the posterior of each TAC, sharing particles among similar TACs.

    The arguments and the result are those of `posterior.sample_posterior`, except that draws are
    passed to `draw_request.callback` and not returned.
    """
    sampler = _GroupSampler(model, tacs, options, min_rate, local_factors, draw_request)
    batch = sampler.sample_groups()
    failed_indices = sampler.find_failed_rows()
    split_points = range(_MAX_GROUP_SIZE, len(failed_indices), _MAX_GROUP_SIZE)
    for row_indices in np.split(failed_indices, split_points):
        fallback = posterior.sample_posterior(
            model,
            tacs[row_indices],
            options,
            min_rate,
            draw_count=draw_request.count,
            local_factors=sampler.local_factors[row_indices],
        )
        get_records(batch.summary)[row_indices] = get_records(fallback.summary)
        batch.predicted_tacs[row_indices] = fallback.predicted_tacs
        draw_request.callback(row_indices, fallback.draws)
    return batch


def sort_by_similarity(
    model: CompiledModel, tacs: Array, local_factors: Array | None, chunk_size: int
) -> Array:
    """Return a permutation of the rows of `tacs` in which each chunk holds similar TACs.

    Chunks are consecutive runs of `chunk_size` rows. `tacs` has shape (tac_count, frame_count), and
    `local_factors` has shape (tac_count, KNOT_COUNT).
    """
    projection = make_model_subspace(model).project_tacs(tacs)
    features = compute_posterior_features(model, projection, local_factors)
    groups = features.partition_rows(np.arange(len(tacs)), chunk_size)
    return np.concatenate([np.sort(group.row_indices) for group in groups])


@functools.cache
def load_reweighting_kernel() -> Callable[..., None]:
    """Compile `reweight_group`, or load it from the disk cache."""
    vector, matrix, blocks = (np.zeros((1,) * ndim, np.float32) for ndim in (1, 2, 4))
    inputs = GroupInputs(
        row_indices=np.zeros(1, int),
        coordinates=matrix,
        residual_sum_of_squares=vector,
        local_factors=matrix,
    )
    return compile_cached(
        reweight_group,
        "the reweighting kernel",
        allocate(CompiledModel),
        allocate(SamplerContext),
        allocate(GroupProposal),
        Workspace(allocate_array(OrderState, 1), blocks, blocks),
        _allocate_buffers(table_capacity=1, axis_count=1),
        inputs,
        GroupOutputs(allocate_array(PosteriorSummary, 1), matrix, np.zeros((1, 1, 1), int)),
    )


class _GroupSampler:
    """Groups the TACs of one chunk, and accumulates the results of each group."""

    def __init__(
        self,
        model: CompiledModel,
        tacs: Array,
        options: SamplerOptions,
        min_rate: float,
        local_factors: Array | None,
        draw_request: DrawRequest,
    ) -> None:
        """Project `tacs` onto the model's subspace, compute their features and allocate results.

        The arguments are those of `sample_with_shared_proposals`. Nothing is sampled yet.
        """
        self._model = model
        self._min_rate = min_rate
        self._draw_request = draw_request
        self._frame_count = tacs.shape[1]
        self._subspace = make_model_subspace(model)
        self._projected_model = self._subspace.project_model(model)
        self._projection = self._subspace.project_tacs(tacs)

        self.local_factors = np.ones((len(tacs), KNOT_COUNT), np.float32)
        if local_factors is not None:
            self.local_factors[:] = local_factors
        self._features = compute_posterior_features(
            model, self._projection, None if local_factors is None else self.local_factors
        )

        self._voxel_target_ess = posterior.compute_target_ess(options)
        self._context = posterior.make_sampler_context(options)
        proposal_options = options.derive(effort=options.effort * _MAX_ESS_RATIO / 2)
        self._workspace = posterior.get_thread_workspace(proposal_options)
        self._summaries = allocate_array(PosteriorSummary, len(tacs))
        self._predicted_coordinates = np.zeros_like(self._projection.coordinates)

    def sample_groups(self) -> PosteriorBatch:
        """Sample every group. The results are invalid in the rows that `find_failed_rows` gives."""
        row_indices = self._find_eligible_rows()
        for group in self._features.partition_rows(row_indices, LANES, _is_group_compact):
            group_variance = group.principal_variances[-2:].mean()
            inflation = _INFLATION_INTERCEPT + _INFLATION_SLOPE * group_variance
            is_affordable = inflation * _ESS_RATIO_PER_INFLATION < 2 * _MAX_ESS_RATIO
            if len(group.row_indices) >= _MIN_GROUP_SIZE and is_affordable:
                proposal = self._sample_proposal(group.row_indices, inflation)
                self._reweight_particles(group.row_indices, proposal)
        predicted_tacs = self._subspace.reconstruct_tacs(self._predicted_coordinates)
        return PosteriorBatch(get_columns(self._summaries), predicted_tacs, np.empty(0))

    def find_failed_rows(self) -> Array:
        """Return the indices of the rows that `sample_groups` skipped or sampled inaccurately."""
        summary = get_columns(self._summaries)
        is_sampled = summary.target_ess.any(axis=1)
        min_ess = _MIN_ESS_FRACTION * summary.target_ess
        has_enough_ess = np.all(summary.effective_size >= min_ess, axis=1)

        # Removing a squared residual r from a sum of squares s + r gains (n / 2) log(1 + r / s).
        max_ratio = np.expm1(2 * _MAX_LIKELIHOOD_GAIN_NATS / self._frame_count)
        max_squared_residual = self._projection.residual_sum_of_squares * max_ratio
        residuals = self._projection.coordinates - self._predicted_coordinates
        main_residuals = residuals[:, :MAIN_AXIS_COUNT]
        is_well_fitted = np.vecdot(main_residuals, main_residuals) < max_squared_residual
        return np.flatnonzero(~(is_sampled & has_enough_ess & is_well_fitted))

    def _find_eligible_rows(self) -> Array:
        """Return the indices of the TACs whose noise is measurable and dominates subspace error."""
        coordinates = self._projection.coordinates
        squared_norms = np.vecdot(coordinates, coordinates)
        min_variance = squared_norms * (SUBSPACE_TOLERANCE / _MAX_LOG_WEIGHT_ERROR) ** 2
        is_measurable = self._subspace.degrees_of_freedom >= _MIN_NOISE_DEGREES_OF_FREEDOM
        return np.flatnonzero((self._projection.noise_variance > min_variance) & is_measurable)

    def _sample_proposal(self, row_indices: Array, inflation: float) -> GroupProposal:
        """Sample the proposal of a group, and leave its particles in the workspace."""
        coordinates = self._projection.coordinates[row_indices].mean(axis=0)
        noise_variance = inflation * self._projection.noise_variance[row_indices].mean()
        residual_sum_of_squares = noise_variance * (self._frame_count - _FITTED_PARAMETER_COUNT)
        tac = self._subspace.make_tac(coordinates, residual_sum_of_squares)
        factor_powers = self.local_factors[row_indices] ** _LOCAL_FACTOR_EXPONENT
        local_factors = np.mean(factor_powers, axis=0, dtype=float) ** (1 / _LOCAL_FACTOR_EXPONENT)
        inputs = ChunkInputs(
            tacs=tac.astype(np.float32)[None],
            min_rates=np.full(1, self._min_rate, np.float32),
            local_factors=local_factors.astype(np.float32)[None],
        )
        outputs = posterior.allocate_outputs(1, self._frame_count, draw_count=0)
        ess_ratio = min(_ESS_RATIO_PER_INFLATION * inflation, _MAX_ESS_RATIO)
        self._context.target_ess = self._voxel_target_ess * ess_ratio
        sample_chunk = posterior.load_sampler_kernel("smc")
        sample_chunk(self._model, self._context, inputs, self._workspace, outputs)

        lower, median, upper = np.log(outputs.summaries[0].averaged_quantiles + 1e-30)
        histograms = self._context.histograms
        histograms.centre[COMMON_HISTOGRAM] = median
        histograms.spread[COMMON_HISTOGRAM] = (upper - lower) / 3 + 1e-5

        proposal = allocate(GroupProposal)
        proposal.likelihood_exponent = self._frame_count / 2
        proposal.residual_sum_of_squares = residual_sum_of_squares
        proposal.voxel_target_ess = self._voxel_target_ess
        proposal.coordinates[: len(coordinates)] = coordinates
        return proposal

    def _reweight_particles(self, row_indices: Array, proposal: GroupProposal) -> None:
        """Store the results of a group, unless its proposal has a non-finite ESS."""
        order_states = get_columns(self._workspace.order_states[1:])
        ess_by_order = np.asarray(order_states.particle_set.effective_size)
        if not np.isfinite(ess_by_order).all():
            return
        table_capacity = int(ess_by_order.max() / THINNING_THRESHOLD) + 2
        inputs = GroupInputs(
            row_indices=row_indices,
            coordinates=self._projection.coordinates,
            residual_sum_of_squares=self._projection.residual_sum_of_squares,
            local_factors=self.local_factors,
        )
        draw_indices = np.zeros((len(row_indices), MAX_ORDER, self._draw_request.count), int)
        load_reweighting_kernel()(
            self._projected_model,
            self._context,
            proposal,
            self._workspace,
            _allocate_buffers(table_capacity, axis_count=self._subspace.axes.shape[1]),
            inputs,
            GroupOutputs(self._summaries, self._predicted_coordinates, draw_indices),
        )
        if draw_indices.size:
            draws = _gather_draws(self._workspace.particles, draw_indices)
            self._draw_request.callback(row_indices, draws)


def _is_group_compact(size: int, principal_variances: Array) -> bool:
    """Return whether a group of `size` voxels needs no further splitting."""
    if size <= _MAX_UNSPLIT_GROUP_SIZE:
        return True
    return size <= _MAX_GROUP_SIZE and principal_variances[-1] <= _MAX_PRINCIPAL_VARIANCE


def _allocate_buffers(table_capacity: int, axis_count: int) -> ReweightingBuffers:
    """Return buffers for up to `table_capacity` particles per order in `axis_count` dimensions."""
    return ReweightingBuffers(
        tables=np.empty((ORDER_COUNT, table_capacity, COORDINATES + axis_count), np.float32),
        weights=allocate_aligned_zeros(table_capacity, LANES),
        blocks=allocate_aligned_zeros(ORDER_COUNT + 1, VOXEL_COORDINATES + axis_count, LANES),
    )


def _gather_draws(particles: Array, draw_indices: Array) -> Array:
    """Return the parameters of the particles at `draw_indices`, as in `PosteriorBatch.draws`."""
    block_count = draw_indices.max() // LANES + 1
    blocks = particles[1:, :block_count, :PARAMETER_ROWS].swapaxes(1, 2)
    parameters_by_order = blocks.reshape(MAX_ORDER, PARAMETER_ROWS, -1)
    draws_by_order = [
        parameters.take(draw_indices[:, i], axis=1)
        for i, parameters in enumerate(parameters_by_order)
    ]
    return np.transpose(draws_by_order, (2, 0, 1, 3))
