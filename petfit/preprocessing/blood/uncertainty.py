"""Estimate the uncertainty of the input function from its own samples.

The result is the covariance of the input's area in each of a fixed set of time intervals. It sums
independent relative errors:

- the scatter of each plasma sample, spread to its neighbourhood by linear interpolation;
- three systematic errors, each fully correlated over time: an unsampled rise or peak, the shape of
  the curve between samples, and the extrapolated tail;
- the error of the fitted parent fraction.
"""

import numpy as np
from scipy import sparse
from scipy.ndimage import uniform_filter1d

from petfit.data.input_function import InputUncertainty, make_interval_edges
from petfit.data.series import Series
from petfit.numerics.arrays import Array
from petfit.preprocessing.blood.gaps import find_gap_at_peak
from petfit.preprocessing.blood.parent_fraction import estimate_fraction_covariance

# Samples over which the scatter is estimated. Fewer would give a noisier estimate.
_SCATTER_WINDOW_SIZE = 25
# Samples that are further apart than this are manual, and their scatter is estimated separately.
_MIN_SPARSE_INTERVAL_SECONDS = 45.0
# Residuals are winsorised at this many times their median, which is 3.4 SDs. A larger one says
# nothing about its neighbours.
_MAX_RESIDUAL_MEDIANS = 5.0
# Until the curve reaches this fraction of its peak, it is too steep to separate scatter from shape.
_RISE_PEAK_FRACTION = 0.2
# A sample's own residual is a sharp feature or an error, and this fraction of it adds to its SD.
_RESIDUAL_SD_FRACTION = 0.3
# Before the first sample, the tracer may have arrived at once, or only just before that sample.
_UNSAMPLED_RISE_RELATIVE_SD = 0.5
# A bolus can triple the area between two samples that miss it.
_UNSAMPLED_PEAK_RELATIVE_SD = 1.5
# An extrapolated tail may err by this fraction of its log fall, since the washout usually slows.
_TAIL_SD_PER_LOG_FALL = 0.4
# Even a level tail may err by this much for each e-fold of time.
_TAIL_SD_PER_LOG_TIME = 0.1


def estimate_input_uncertainty(
    plasma_samples: Series, fraction_samples: Series | None, tracer: Series, scan_end: float
) -> InputUncertainty:
    """Return the independent error modes of the input function's area in each time interval.

    All times are in seconds from the injection.

    Args:
        plasma_samples: The measured plasma activity, before interpolation or extrapolation.
        fraction_samples: The measured parent fraction, or None if none was applied.
        tracer: The finished input function.
        scan_end: The end of the last interval.
    """
    edges = make_interval_edges(scan_end)
    is_in_scan = (plasma_samples.time > 0) & (plasma_samples.time < edges[-1])
    # Segments subdivide the intervals at the sample times.
    segment_edges = np.union1d(edges, plasma_samples.time[is_in_scan])
    midpoints = (segment_edges[1:] + segment_edges[:-1]) / 2
    interval_indices = np.searchsorted(edges, midpoints) - 1
    segment_areas = np.diff(tracer.integrate(segment_edges))
    # Maps the segments' relative errors to errors of the intervals' areas.
    area_matrix = sparse.csr_array((segment_areas, (interval_indices, np.arange(len(midpoints)))))

    interpolation = _make_interpolation_matrix(plasma_samples.time, midpoints)
    scatter_modes = (area_matrix @ interpolation) * _estimate_relative_sd(plasma_samples)
    systematic_modes = area_matrix @ np.column_stack(
        [
            _estimate_rise_error(plasma_samples, midpoints),
            _estimate_interpolation_error(plasma_samples, midpoints),
            _estimate_tail_error(plasma_samples, tracer, midpoints),
        ]
    )
    scatter_covariance = (scatter_modes @ scatter_modes.T).toarray()
    covariance = scatter_covariance + systematic_modes @ systematic_modes.T
    if fraction_samples is not None:
        areas = np.diff(tracer.integrate(edges))
        covariance += np.outer(areas, areas) * estimate_fraction_covariance(fraction_samples, edges)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return InputUncertainty(edges, eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)))


def _make_interpolation_matrix(sample_time: Array, time: Array) -> sparse.csr_array:
    """Return the matrix that linearly interpolates values at `sample_time` to `time`."""
    fractional_indices = np.interp(time, sample_time, np.arange(len(sample_time)))
    left_indices = np.minimum(fractional_indices.astype(int), len(sample_time) - 2)
    right_weights = fractional_indices - left_indices
    weights = np.r_[1 - right_weights, right_weights]
    rows = np.tile(np.arange(len(time)), 2)
    columns = np.r_[left_indices, left_indices + 1]
    return sparse.csr_array((weights, (rows, columns)), (len(time), len(sample_time)))


def _estimate_relative_sd(samples: Series) -> Array:
    """Return each sample's relative SD, from residuals about the line through its neighbours.

    The residuals are taken on log-log axes, and scaled to the SD of one sample (Gasser, Sroka and
    Jennen-Steinmetz, 1986).
    """
    has_risen = np.maximum.accumulate(samples.value) > _RISE_PEAK_FRACTION * samples.value.max()
    is_usable = has_risen & (samples.value > 0) & (samples.time > 0)
    time = samples.time[is_usable]
    if len(time) < 3:
        return np.zeros(len(samples.time))
    log_time = np.log(time)
    log_values = np.log(samples.value[is_usable])
    right_weights = (log_time[1:-1] - log_time[:-2]) / (log_time[2:] - log_time[:-2])
    left_weights = 1 - right_weights
    residuals = np.abs(
        log_values[1:-1] - left_weights * log_values[:-2] - right_weights * log_values[2:]
    )
    residuals /= np.sqrt(1 + right_weights**2 + left_weights**2)

    # Late manual samples have few counts, and an autosampler's scatter does not predict theirs.
    is_sparse = time[2:] - time[:-2] > 2 * _MIN_SPARSE_INTERVAL_SECONDS
    local_sd = np.zeros(len(residuals))
    for group_mask in (is_sparse, ~is_sparse):
        if group_mask.any():
            limit = _MAX_RESIDUAL_MEDIANS * np.median(residuals[group_mask])
            winsorised = np.minimum(residuals[group_mask], limit)
            local_variance = uniform_filter1d(winsorised**2, _SCATTER_WINDOW_SIZE)
            local_sd[group_mask] = np.sqrt(np.maximum(local_variance, 0))
    relative_sd = np.hypot(local_sd, _RESIDUAL_SD_FRACTION * residuals)
    return np.interp(samples.time, time[1:-1], relative_sd)


def _estimate_rise_error(samples: Series, time: Array) -> Array:
    """Return the relative SD at `time` due to an unsampled rise, or a gap beside the peak."""
    relative_sd = np.where(time < samples.time[0], _UNSAMPLED_RISE_RELATIVE_SD, 0.0)
    if gap := find_gap_at_peak(samples):
        relative_sd[(time > gap.start) & (time < gap.end)] += _UNSAMPLED_PEAK_RELATIVE_SD
    return relative_sd


def _estimate_interpolation_error(samples: Series, time: Array) -> Array:
    """Return the relative difference at `time` of power-law from linear interpolation.

    After the peak, the curve between two samples may follow either.
    """
    is_after_peak = samples.time >= samples.time[samples.value.argmax()]
    is_usable = is_after_peak & (samples.time > 0) & (samples.value > 0)
    sample_time = samples.time[is_usable]
    values = samples.value[is_usable]
    if len(sample_time) < 2:
        return np.zeros(len(time))
    power_law = np.exp(np.interp(np.log(time), np.log(sample_time), np.log(values)))
    return power_law / np.interp(time, sample_time, values) - 1


def _estimate_tail_error(samples: Series, tracer: Series, time: Array) -> Array:
    """Return the relative SD at `time` of the extrapolation. It is 0 up to the last sample."""
    last_time = samples.time[-1]
    tail_time = np.maximum(time, last_time)
    floor = 1e-9 * tracer.value.max()
    levels = np.maximum(tracer.interpolate(np.append(last_time, tail_time)), floor)
    log_fall = np.abs(np.log(levels[1:] / levels[0]))
    return _TAIL_SD_PER_LOG_FALL * log_fall + _TAIL_SD_PER_LOG_TIME * np.log(tail_time / last_time)
