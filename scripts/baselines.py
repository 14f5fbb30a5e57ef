"""Estimate V_D by the conventional methods, with the true delay and weights, and with smoothing."""

import numpy as np
from scipy.ndimage import gaussian_filter

from petfit.io.settings import load_settings
from petfit.models.compiled import apply_frame_weights
from petfit.models.parameters import MAX_RATE
from petfit.numerics.arrays import Array
from petfit.point_estimates.least_squares import estimate_by_least_squares
from petfit.point_estimates.linear import PlasmaLinearEstimator
from petfit.simulation.smooth_phantom import FRAMES
from scripts.phantoms import SimulatedScan

SMOOTHING_SDS = (0.0, 0.4, 0.5, 0.7, 1.0, 1.5)  # of a Gaussian filter, in voxels


def smooth_tacs(simulated: SimulatedScan, smoothing_sd: float) -> Array:
    """Return the masked voxels' TACs after a Gaussian filter whose SD is in voxels.

    The filter is normalised within the mask, so that the background does not bias the brain's edge.
    """
    mask = simulated.mask
    tacs = gaussian_filter(simulated.activity, (smoothing_sd, smoothing_sd, smoothing_sd, 0))[mask]
    return tacs / gaussian_filter(mask.astype(float), smoothing_sd)[mask][:, None]


def estimate_by_baselines(
    simulated: SimulatedScan, tacs: Array, delay: float, min_rate: float
) -> dict[str, Array]:
    """Return the V_D of `tacs` by each baseline method, keyed by the method's name.

    Args:
        simulated: The scan that provides the input function and the frame weights.
        tacs: Shape (row_count, frame_count).
        delay: In seconds.
        min_rate: The lower bound on the rates, per minute, which prevents extreme estimates.
    """
    settings = load_settings("fixed", {"graphical_vb": 0.04})
    compiled = settings.model.compile(FRAMES, simulated.input_function, delay)
    compiled = apply_frame_weights(compiled, simulated.weights)
    maps = estimate_by_least_squares(compiled, tacs, np.full(len(tacs), min_rate), settings.model)
    estimator = PlasmaLinearEstimator(
        FRAMES, simulated.input_function, tacs.mean(axis=0), delay, settings
    )
    linear_maps = estimator.estimate(tacs, delay, simulated.weights, (min_rate, MAX_RATE))
    return {
        "Logan": linear_maps["logan"],
        "MA1": linear_maps["ma1"],
        "spectral": linear_maps["spectral"],
        "1T": maps["vd_nls_by_order"][:, 0],
        "2T": maps["vd_nls_by_order"][:, 1],
        "AICc": maps["vd_aicc"],
    }
