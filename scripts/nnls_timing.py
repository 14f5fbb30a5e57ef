"""The unit of CPU time: one spectral-analysis fit by `scipy.optimize.nnls` with 100 bases."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from threadpoolctl import threadpool_limits

from petfit.data.input_function import InputFunction
from petfit.data.tacs import TacData
from petfit.models.noise.variance_profile import compute_counting_variance
from petfit.models.responses.convolution import Convolution
from petfit.simulation.smooth_phantom import make_smooth_phantom
from scripts.fits import make_tac_data

_BASIS_RATES = np.geomspace(0.006, 3, 100)  # per minute
MAX_TIMED_VOXEL_COUNT = 25_000


class ScanData(NamedTuple):
    """A scan's TACs with its arterial input."""

    tacs: TacData
    input_function: InputFunction


def simulate_shuffled_tacs(
    voxel_count: int, noise: float, seed: int, delay: float = 0.0
) -> ScanData:
    """Simulate the TACs of `petfit simulate`, shuffled so that any slice is a random sample.

    `noise` is a relative SD, as `NoiseParameters.level` defines it, and `delay` is in seconds.
    """
    phantom = make_smooth_phantom(voxel_count, noise, delay, seed)
    values = np.random.default_rng(seed).permutation(phantom.activity[phantom.truth["regions"] > 0])
    input_function = replace(phantom.input_function, declared_unit="kBq/mL")
    return ScanData(make_tac_data(values, phantom.frames), input_function)


def time_nnls_fit(scan: ScanData, delay: float = 0.0) -> float:
    """Return the mean CPU seconds of one NNLS fit to a TAC of `scan`, excluding the set-up.

    The first MAX_TIMED_VOXEL_COUNT TACs are fitted on one thread. `delay` is in seconds.
    """
    tacs = scan.tacs
    sqrt_weights = compute_counting_variance(tacs.values.mean(axis=0), tacs.frames) ** -0.5
    convolution = Convolution(scan.input_function.tracer, _BASIS_RATES)
    responses = convolution.compute_frame_values(tacs.frames, delay)
    bases = np.ascontiguousarray(sqrt_weights[:, None] * responses)
    weighted_tacs = np.ascontiguousarray(tacs.values[:MAX_TIMED_VOXEL_COUNT] * sqrt_weights)
    with threadpool_limits(1):
        start_time = time.process_time()
        for tac in weighted_tacs:
            nnls(bases, tac)
    return (time.process_time() - start_time) / len(weighted_tacs)
