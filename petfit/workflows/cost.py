"""Estimate a fit's time and peak memory, for `petfit check`.

Every constant was measured on two recent cores, with the kernels already compiled.
"""

import math

import numpy as np
from msgspec import Struct

from petfit.config.settings import Settings
from petfit.data.frames import TYPICAL_FRAME_COUNT
from petfit.data.tacs import TacData
from petfit.inference.map_specs import list_map_specs
from petfit.sampling.posterior import estimate_relative_cost

# Times are for one core.
_STARTUP_SECONDS = 3.0  # importing the libraries, analysing the scan and drawing the report
_PRIOR_LEARNING_SECONDS = 1.5
_SECONDS_PER_VOXEL = 6.4e-5
_SECONDS_PER_REGION = 0.01
_SECONDS_PER_BLOOD_SAMPLE = 2.5e-5  # convolution
_SECONDS_PER_IMAGE_VALUE = 1.1e-8  # reading
_SECONDS_PER_FRAME_PAIR = 2e-5  # whitening

# Costs are relative to that of a voxel with TYPICAL_FRAME_COUNT frames that is sampled by itself.
_POINT_ESTIMATES_COST = 2.7
_RATE_CONSTANTS_COST = 1.8
_ERROR_COMPARISON_COST = 2
_ACTIVITY_VARIANCE_COST = 5
_SHARED_PROPOSAL_COST = 0.35
_COST_PER_FRAME = 0.3 / TYPICAL_FRAME_COUNT
# The cost of learning the prior grows up to about this many voxels, beyond which it subsamples.
_MAX_LEARNING_VOXEL_COUNT = 5000

_BASE_BYTES = 315e6  # the libraries and the kernels
_BYTES_PER_FRAME = 0.55e6  # the report's posterior draws
_BYTES_PER_BLOOD_SAMPLE = 450  # its text and its figures
_PRIOR_LEARNING_BYTES = 40e6
_PRIOR_LEARNING_BYTES_PER_FRAME = 0.3e6
_BYTES_PER_GRID_VOXEL = 14  # the volumes that are being written
_DRAW_BYTES_PER_WORKER = 35e6  # a chunk's posterior draws, for the rate constants
_BYTES_PER_VALUE = 4


class CostEstimate(Struct, frozen=True):
    """The expected wall-clock time and peak memory of a fit that uses `workers` cores."""

    workers: int
    seconds: int
    megabytes: int


def estimate_cost(
    tacs: TacData, blood_sample_count: int, settings: Settings, workers: int
) -> CostEstimate:
    """Estimate the time and peak memory of fitting `tacs` on `workers` cores."""
    seconds = _estimate_seconds(tacs, blood_sample_count, settings, workers)
    byte_count = _estimate_bytes(tacs, blood_sample_count, settings, workers)
    return CostEstimate(workers, math.ceil(seconds), round(byte_count / 1e6))


def _estimate_seconds(
    tacs: TacData, blood_sample_count: int, settings: Settings, workers: int
) -> float:
    """Estimate the wall-clock time of a whole run on `workers` cores, including reading."""
    tac_count, frame_count = tacs.values.shape
    fit_seconds = _PRIOR_LEARNING_SECONDS * _estimate_learning_fraction(tacs, settings)
    fit_seconds += _SECONDS_PER_REGION * _count_regions(tacs)
    fit_seconds += _SECONDS_PER_VOXEL * _estimate_voxel_cost(settings) * tac_count / workers
    read_seconds = _SECONDS_PER_BLOOD_SAMPLE * blood_sample_count
    read_seconds += _SECONDS_PER_IMAGE_VALUE * tacs.domain.element_count * frame_count
    whitening_seconds = _SECONDS_PER_FRAME_PAIR * frame_count**2
    frame_factor = 1 + _COST_PER_FRAME * (frame_count - TYPICAL_FRAME_COUNT)
    return _STARTUP_SECONDS + read_seconds + whitening_seconds + frame_factor * fit_seconds


def _estimate_voxel_cost(settings: Settings) -> float:
    """Return one voxel's cost, relative to sampling it by itself with the default effort."""
    shares_proposals = (
        settings.sampler == "smc" and settings.errors != "t" and settings.variance == "profile"
    )
    cost = _SHARED_PROPOSAL_COST if shares_proposals else 1
    if settings.compare_errors:
        cost += _ERROR_COMPARISON_COST
    # Below the default effort, most of a voxel's cost is not the sampling.
    cost *= max(estimate_relative_cost(settings.sampler_options), 1)
    if settings.rate_constants:
        cost += _RATE_CONSTANTS_COST
    if settings.point_estimates:
        cost += _POINT_ESTIMATES_COST
    if settings.variance != "profile":
        cost *= _ACTIVITY_VARIANCE_COST
    return cost


def _count_regions(tacs: TacData) -> int:
    """Return the number of rows of a table, or of distinct labels in an image, including 0."""
    if tacs.domain.is_regional:
        return len(tacs.values)
    return 0 if tacs.labels is None else len(np.unique(tacs.labels))


def _estimate_bytes(
    tacs: TacData, blood_sample_count: int, settings: Settings, workers: int
) -> float:
    """Estimate the peak memory of a whole run on `workers` cores."""
    tac_count, frame_count = tacs.values.shape
    # Denoising holds two more copies of each TAC, and the average map has two values per voxel.
    tac_copy_count = 3 if settings.spatial else 1
    values_per_tac = frame_count * tac_copy_count + 2 * len(list_map_specs(settings))
    array_bytes = _BYTES_PER_VALUE * tac_count * values_per_tac
    learning_bytes = _estimate_learning_fraction(tacs, settings) * (
        _PRIOR_LEARNING_BYTES + _PRIOR_LEARNING_BYTES_PER_FRAME * frame_count
    )
    stores_draws = settings.rate_constants and not tacs.domain.is_regional
    draw_bytes = _DRAW_BYTES_PER_WORKER * workers if stores_draws else 0
    input_bytes = (
        _BYTES_PER_FRAME * frame_count
        + _BYTES_PER_BLOOD_SAMPLE * blood_sample_count
        + _BYTES_PER_GRID_VOXEL * tacs.domain.element_count
    )
    return _BASE_BYTES + array_bytes + learning_bytes + draw_bytes + input_bytes


def _estimate_learning_fraction(tacs: TacData, settings: Settings) -> float:
    """Return the cost of learning the prior as a fraction of its maximum: 0 if it is fixed."""
    if settings.prior != "learned" or settings.saved_prior or tacs.domain.is_regional:
        return 0
    return min(len(tacs.values) / _MAX_LEARNING_VOXEL_COUNT, 1)
