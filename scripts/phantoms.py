"""Phantoms for the accuracy benchmark: several tracers in the anatomy of `petfit simulate`.

Rate constants differ between regions, and vary independently within a region. The cerebellum has no
binding, so it has one tissue compartment. The lesion is cortex with a sixth of its binding.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import shift

from petfit.data.input_function import InputFunction
from petfit.inference.result import FitResult
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array, unmask_values
from petfit.simulation.count_phantom import TracerKinetics, compute_exponential_components
from petfit.simulation.smooth_phantom import (
    FRAMES,
    NoiseParameters,
    compute_noise_sd,
    draw_random_field,
    make_anatomy,
    make_bolus_input,
    make_noisy_image,
)
from scripts.fits import fit_arrays

TRACERS = {
    # The method's constants were tuned on these.
    "tuning-a": TracerKinetics(0.40, 0.25, 0.12, 0.035),
    "tuning-b": TracerKinetics(0.15, 0.12, 0.045, 0.028),
    "tuning-c": TracerKinetics(0.25, 0.22, 0.03, 0.045),
    "tuning-d": TracerKinetics(0.30, 0.30, 0.30, 0.11),
    # These are held out, for the reported results.
    "fast": TracerKinetics(0.34, 0.38, 0.22, 0.08),
    "slow": TracerKinetics(0.12, 0.10, 0.055, 0.026),
    "low-binding": TracerKinetics(0.20, 0.17, 0.022, 0.035),
    "one-tissue": TracerKinetics(0.35, 0.025, 0.0, 1.0),
    "very-slow": TracerKinetics(0.30, 0.007, 0.0, 1.0),
    "very-slow-two": TracerKinetics(0.30, 0.15, 0.10, 0.013),
    "trapped": TracerKinetics(0.10, 0.14, 0.065, 0.0),
}
LESION_LABEL = 5
# Indexed by label: background, white matter, cortex, cerebellum, deep nuclei and the lesion.
_RELATIVE_DELIVERY = np.array([0.0, 0.4, 1.0, 0.9, 1.15, 1.0])
_RELATIVE_BINDING = np.array([0.0, 0.55, 1.0, 0.0, 1.6, 1 / 6])
_VB = np.array([0.0, 0.025, 0.05, 0.05, 0.045, 0.05])
# The SDs of each log rate constant within a region: the part that is correlated over a few
# centimetres, then the part that is independent between voxels.
_TEXTURE_SDS = {"smooth": (0.12, 0.0), "rough": (0.10, 0.07), "flat": (0.0, 0.0)}
_RATE_GRID = np.geomspace(1e-6, 10, 8000)  # per minute
_MOVED_FRAME_INDEX = 24
_MOTION_VOXELS = (1.5, 1.0, 0.0)
CARBON_11_MEAN_LIFE_SECONDS = 1760.0
_FLUORINE_18_MEAN_LIFE_SECONDS = 9500.0


@dataclass(frozen=True)
class PhantomCase:
    """The parameters of one phantom."""

    tracer: str  # a key of TRACERS
    noise: float = 0.15  # the relative SD, as `NoiseParameters.level` defines it
    texture: str = "smooth"  # a key of _TEXTURE_SDS
    smoothing: float = 1.0  # the Gaussian SD with which the noise is filtered, in voxels
    degrees_of_freedom: float = np.inf  # of the noise's t distribution
    has_motion: bool = False  # whether one frame is displaced
    occupancy: float = 0.0
    voxel_count: int = 20_000
    seed: int = 1
    delay: float = 7.0  # in seconds


@dataclass(frozen=True)
class SimulatedScan:
    """A simulated scan with its true parameters."""

    activity: Array  # shape (x, y, z, frame_count)
    mask: Array  # boolean, shape (x, y, z)
    input_function: InputFunction
    weights: Array  # the true inverse relative variance of each frame of the mean TAC
    # These three have one value for each voxel in the mask.
    labels: Array
    truth: Array  # V_D, or Ki for a trapped tracer
    true_order: Array

    def fit(self, **options: object) -> FitResult:
        """Fit the scan with `petfit.fit`, which receives `options`."""
        return fit_arrays(self.activity, FRAMES, self.input_function, mask=self.mask, **options)


class VoxelParameters(NamedTuple):
    """The rate constants, per minute, and the blood volume of each voxel in the mask."""

    k1: Array
    k2: Array
    k3: Array
    k4: Array
    vb: Array


def _draw_parameters(
    case: PhantomCase, label_volume: Array, rng: np.random.Generator
) -> VoxelParameters:
    """Draw the kinetics of every voxel whose label is not 0."""
    mask = label_volume > 0
    labels = label_volume[mask]
    tracer = TRACERS[case.tracer]
    correlated_sd, independent_sd = _TEXTURE_SDS[case.texture]

    def draw_factors() -> Array:
        field = draw_random_field(mask.shape, min(mask.shape) / 10, rng)[mask]
        return np.exp(correlated_sd * field + independent_sd * rng.standard_normal(len(labels)))

    flow, partition, density, dissociation, blood_volume = (draw_factors() for _ in range(5))
    delivery = _RELATIVE_DELIVERY[labels] * flow
    binding = _RELATIVE_BINDING[labels] * (1 - case.occupancy)
    k2 = tracer.k2 * delivery / partition**0.5
    k3 = tracer.k3 * binding * density
    if tracer.k3 == 0:
        # Binding that equilibrates instantly only slows the washout.
        k2 *= (1 + 3) / (1 + 3 * binding * density)
        if tracer.k2 < 0.01:
            k2 = np.clip(k2, 0.004, 0.01)
    if tracer.k4 == 0:
        k3 = tracer.k3 * np.where(binding, binding, 0.7) * density
    return VoxelParameters(
        k1=tracer.k1 * delivery,
        k2=k2,
        k3=k3,
        k4=tracer.k4 * dissociation**0.5,
        vb=_VB[labels] * blood_volume,
    )


def compute_tacs(parameters: VoxelParameters, input_function: InputFunction, delay: float) -> Array:
    """Return noise-free TACs of shape (voxel_count, frame_count), for a `delay` in seconds."""
    k1, k2, k3, k4, vb = parameters
    amplitudes, rates = compute_exponential_components(k1, k2, k3, k4)
    responses = Convolution(input_function.tracer, _RATE_GRID).compute_frame_values(FRAMES, delay).T
    tissue_tacs = sum(
        amplitude[:, None] * responses[np.searchsorted(_RATE_GRID * 0.999, rate)]
        for amplitude, rate in zip(amplitudes, rates, strict=True)
    )
    blood_tac = input_function.compute_blood_tac(FRAMES, delay)
    return (1 - vb[:, None]) * tissue_tacs + vb[:, None] * blood_tac


def simulate_phantom(case: PhantomCase) -> SimulatedScan:
    """Simulate the scan that `case` describes.

    Cases that differ only in their occupancy have the same tissue, and independent noise.
    """
    label_volume = make_anatomy(case.voxel_count).labels
    mask = label_volume > 0
    input_function = make_bolus_input()
    parameters = _draw_parameters(case, label_volume, np.random.default_rng(case.seed))
    tacs = compute_tacs(parameters, input_function, case.delay)
    if case.has_motion:
        frame = unmask_values(tacs[:, _MOVED_FRAME_INDEX], mask)
        tacs[:, _MOVED_FRAME_INDEX] = shift(frame, _MOTION_VOXELS, order=1)[mask]

    k1, k2, k3, k4, _ = parameters
    is_trapped = not k4.any()
    mean_life = _FLUORINE_18_MEAN_LIFE_SECONDS if is_trapped else CARBON_11_MEAN_LIFE_SECONDS
    noise = NoiseParameters(
        level=case.noise,
        smoothing=case.smoothing,
        mean_life=mean_life,
        degrees_of_freedom=case.degrees_of_freedom,
    )
    noise_rng = np.random.default_rng([case.seed, round(100 * case.occupancy), 1])
    activity = make_noisy_image(tacs, mask, FRAMES, noise, noise_rng)
    mean_tac = tacs.mean(axis=0)
    noise_sd = compute_noise_sd(
        mean_tac, mean_tac, FRAMES, NoiseParameters(1.0, mean_life=mean_life)
    )
    return SimulatedScan(
        activity=activity,
        mask=mask,
        input_function=input_function,
        weights=noise_sd**-2,
        labels=label_volume[mask],
        truth=k1 * k3 / (k2 + k3) if is_trapped else k1 / k2 * (1 + k3 / k4),
        true_order=np.where((k3 > 0) & (not is_trapped), 2, 1),
    )
