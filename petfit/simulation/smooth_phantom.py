"""A brain-like phantom of a 90-minute carbon-11 receptor scan, which satisfies the model exactly.

Each voxel is a sum of exponentials convolved with the input function, plus blood and spatially
correlated additive noise. The kinetic parameters vary smoothly within each tissue.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.special import ndtr, stdtrit

from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.data.series import Series
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array, unmask_values


@dataclass(frozen=True)
class TissueKinetics:
    """The impulse response and blood volume fraction of one tissue."""

    k1: float  # mL/cm3/min
    rates: tuple[float, ...]  # per minute, slowest first
    amplitude_fractions: tuple[float, ...]  # of K1, one for each rate
    vb: float


# Labels count from 1 in this order. The lesion is cortex with a sixth of its slow component's V_D.
TISSUES = {
    "white matter": TissueKinetics(
        k1=0.14, rates=(0.022, 0.25), amplitude_fractions=(0.60, 0.40), vb=0.03
    ),
    "cortex": TissueKinetics(
        k1=0.40, rates=(0.025, 0.35), amplitude_fractions=(0.55, 0.45), vb=0.05
    ),
    "cerebellum": TissueKinetics(k1=0.35, rates=(0.08,), amplitude_fractions=(1.0,), vb=0.05),
    "deep nuclei": TissueKinetics(
        k1=0.50, rates=(0.016, 0.12, 1.2), amplitude_fractions=(0.40, 0.35, 0.25), vb=0.05
    ),
    "lesion": TissueKinetics(
        k1=0.40, rates=(0.025, 0.35), amplitude_fractions=(0.55 / 6, 1 - 0.55 / 6), vb=0.05
    ),
}
_LABELS = {name: label for label, name in enumerate(TISSUES, start=1)}
BRAIN_SEMI_AXES_MM = np.array([68.0, 86.0, 60.0])  # approximately an adult's
# In a large phantom, this is too few voxels to affect the learned prior, so the lesion tests the
# accuracy in rare tissue.
_MAX_LESION_VOXEL_COUNT = 100
# The frames are short while the bolus passes, and last 90 minutes in total.
_FRAME_DURATIONS_SECONDS = np.repeat([10.0, 30.0, 60.0, 120.0, 300.0, 600.0], [6, 4, 4, 4, 13, 1])
_FRAME_ENDS_SECONDS = np.cumsum(_FRAME_DURATIONS_SECONDS)
FRAMES = Frames(_FRAME_ENDS_SECONDS - _FRAME_DURATIONS_SECONDS, _FRAME_ENDS_SECONDS)
# Noise levels are specified for a standard frame with this time and duration.
STANDARD_FRAME_TIME_SECONDS = 2700
_STANDARD_FRAME_DURATION_SECONDS = 300
# Rates (per minute) are rounded to this grid, with 0.6% spacing, so that voxels can share
# responses. The true maps use the rounded rates.
_RATE_GRID = np.geomspace(0.005, 3.0, 1024)


@dataclass(frozen=True)
class Phantom:
    """A simulated dynamic image, with its input function and true parameter maps."""

    activity: Array  # kBq/mL, with shape (x, y, z, frame_count)
    affine: Array
    frames: Frames
    input_function: InputFunction
    truth: dict[str, Array]  # volumes of regions, model_order, vd, k1 and vb; 0 outside the brain
    region_names: tuple[str, ...] = tuple(TISSUES)  # for labels 1, 2, ...


@dataclass(frozen=True)
class NoiseParameters:
    """The magnitude and distribution of a phantom's noise."""

    level: float  # the SD divided by the mean TAC's activity, in a five-minute frame at 45 minutes
    smoothing: float = 1.0  # the Gaussian SD in voxels; at 1, neighbours correlate at 0.78
    mean_life: float = 1760.0  # of the isotope, in seconds; the default is carbon-11's
    degrees_of_freedom: float = np.inf  # of Student's t


class Anatomy(NamedTuple):
    """The geometry of a phantom."""

    labels: Array  # (x, y, z); 0 outside the brain
    positions: Array  # (x, y, z, 3), scaled so that the brain is the unit ball
    affine: Array


class BolusCurves(NamedTuple):
    """Noise-free blood curves."""

    plasma: Array  # kBq/mL, including metabolites
    whole_blood: Array  # kBq/mL
    parent_fraction: Array


class _VoxelKinetics(NamedTuple):
    """The noise-free TACs and the true parameters of the brain's voxels."""

    tacs: Array  # (voxel_count, frame_count)
    truth: dict[str, Array]  # each of shape (voxel_count,)


def make_smooth_phantom(
    voxel_count: int, noise: float, delay: float, seed: int, frames: Frames = FRAMES
) -> Phantom:
    """Simulate a dynamic scan of the tissues in TISSUES.

    Args:
        voxel_count: The exact number of voxels in the brain.
        noise: The relative noise SD, as `NoiseParameters.level` defines it.
        delay: The delay of the tissue relative to the input function, in seconds.
        seed: The seed of the noise.
        frames: The frame timing.
    """
    labels, positions, affine = make_anatomy(voxel_count)
    mask = labels > 0
    input_function = make_bolus_input()
    kinetics = _simulate_kinetics(labels[mask], positions[mask], frames, input_function, delay)
    rng = np.random.default_rng(seed)
    true_maps = {name: unmask_values(values, mask) for name, values in kinetics.truth.items()}
    return Phantom(
        activity=make_noisy_image(kinetics.tacs, mask, frames, NoiseParameters(noise), rng),
        affine=affine,
        frames=frames,
        input_function=input_function,
        truth={"regions": labels, **true_maps},
    )


def compute_relative_counts(frames: Frames, noise: NoiseParameters) -> Array:
    """Return each frame's counts per unit of activity, relative to the standard frame's."""
    relative_decay = np.exp((STANDARD_FRAME_TIME_SECONDS - frames.time) / noise.mean_life)
    return frames.duration / _STANDARD_FRAME_DURATION_SECONDS * relative_decay


def compute_noise_sd(tacs: Array, mean_tac: Array, frames: Frames, noise: NoiseParameters) -> Array:
    """Return the noise SD of `tacs`, with their shape and unit. The last axis is the frames.

    Reconstruction spreads noise between voxels, so the variance is a sum of three terms: one
    proportional to the voxel's own activity, one proportional to `mean_tac`, and a constant.
    """
    standard_activity = np.interp(STANDARD_FRAME_TIME_SECONDS, frames.time, mean_tac)
    mixed_activity = 0.5 * tacs + (0.4 * mean_tac).astype(tacs.dtype)
    relative_variance = mixed_activity / float(standard_activity) + 0.1
    frame_sd = noise.level * standard_activity / np.sqrt(compute_relative_counts(frames, noise))
    return np.sqrt(relative_variance) * frame_sd.astype(tacs.dtype)


def make_noisy_image(
    tacs: Array, mask: Array, frames: Frames, noise: NoiseParameters, rng: np.random.Generator
) -> Array:
    """Return a dynamic image that holds `tacs` plus noise within `mask`, and zero elsewhere.

    `tacs` has shape (voxel_count, frame_count), with one row for each true element of `mask`.
    """
    image = np.zeros((*mask.shape, len(frames)), np.float32, order="F")
    noise_sd = compute_noise_sd(tacs, tacs.mean(axis=0), frames, noise)
    for frame in range(len(frames)):
        errors = draw_random_field(mask.shape, noise.smoothing, rng)[mask]
        if noise.degrees_of_freedom < np.inf:
            # Transform the normal marginals to Student's t with unit variance.
            t_scale = np.sqrt(1 - 2 / noise.degrees_of_freedom)
            errors = stdtrit(noise.degrees_of_freedom, ndtr(errors)) * t_scale
        image[mask, frame] = tacs[:, frame] + noise_sd[:, frame] * errors
    return image


def draw_random_field(shape: tuple[int, ...], smoothing: float, rng: np.random.Generator) -> Array:
    """Return unit-variance normal noise, smoothed by a Gaussian whose SD is `smoothing` voxels."""
    field = gaussian_filter(rng.standard_normal(shape), smoothing, mode="wrap")
    return field / np.sqrt(np.mean(field**2))


def make_anatomy(voxel_count: int) -> Anatomy:
    """Return an adult-sized ellipsoidal brain, divided into exactly `voxel_count` voxels."""
    voxel_size = (4 / 3 * np.pi * BRAIN_SEMI_AXES_MM.prod() / voxel_count) ** (1 / 3)
    centre_index = np.ceil(BRAIN_SEMI_AXES_MM / voxel_size).astype(int) + 2
    indices = np.moveaxis(np.indices(tuple(2 * centre_index + 1)), 0, -1)
    positions = (indices - centre_index) * voxel_size / BRAIN_SEMI_AXES_MM
    x, y, z = np.moveaxis(positions, -1, 0)
    radius = np.linalg.norm(positions, axis=-1)

    cortical_folds = 0.07 * np.sin(9 * np.arctan2(y, x)) * np.cos(5 * z)
    labels = np.full(radius.shape, _LABELS["cortex"], np.uint8)
    labels[radius < 0.7 + cortical_folds] = _LABELS["white matter"]
    labels[(y < -0.3) & (z < -0.3)] = _LABELS["cerebellum"]
    labels[np.sqrt((abs(x) - 0.27) ** 2 + (0.7 * y) ** 2 + z**2) < 0.2] = _LABELS["deep nuclei"]
    lesion_distance = np.linalg.norm(positions - [0.62, 0.52, 0.0], axis=-1)
    lesion_voxel_count = min(_MAX_LESION_VOXEL_COUNT, voxel_count // 50)
    labels.flat[np.argsort(lesion_distance, axis=None)[:lesion_voxel_count]] = _LABELS["lesion"]
    labels.flat[np.argsort(radius, axis=None, kind="stable")[voxel_count:]] = 0

    affine = np.diag([voxel_size, voxel_size, voxel_size, 1.0])
    affine[:3, 3] = -centre_index * voxel_size
    return Anatomy(labels, positions, affine)


def make_bolus_input() -> InputFunction:
    """Return a noise-free input function, sampled every second for 5 minutes, then every minute."""
    time = np.concatenate([np.arange(0.0, 300), np.arange(300.0, 5701, 60)])
    plasma, whole_blood, parent_fraction = compute_bolus_curves(time)
    return InputFunction(Series(time, plasma * parent_fraction), Series(time, whole_blood))


def compute_bolus_curves(time: Array) -> BolusCurves:
    """Evaluate the blood curves of a bolus that arrives at 15 s. `time` is in seconds."""
    minutes = np.maximum(time - 15, 0) / 60
    peak = 900 * minutes**2 * np.exp(-6 * minutes)
    tail = (1 - np.exp(-4 * minutes)) * (6 * np.exp(-0.2 * minutes) + 2 * np.exp(-0.012 * minutes))
    plasma = peak + tail
    return BolusCurves(
        plasma=plasma,
        whole_blood=0.85 * plasma,
        parent_fraction=0.25 + 0.75 * np.exp(-0.04 * minutes),
    )


def _simulate_kinetics(
    labels: Array, positions: Array, frames: Frames, input_function: InputFunction, delay: float
) -> _VoxelKinetics:
    """Simulate voxels whose K1 and rates vary smoothly with position around their tissue's."""
    convolution = Convolution(input_function.tracer, _RATE_GRID)
    responses = convolution.compute_frame_values(frames, delay).T
    blood_tac = input_function.compute_blood_tac(frames, delay)
    k1_factors = 1 + 0.15 * np.sin(positions @ [3.0, 2.0, 4.0])
    rate_factors = 1 + 0.12 * np.sin(positions @ [-2.0, 4.0, 1.0] + 1)
    tacs = np.zeros((len(labels), len(frames)), np.float32)
    vd, k1, vb = np.zeros((3, len(labels)), np.float32)
    model_order = np.zeros(len(labels), np.uint8)
    for name, tissue in TISSUES.items():
        mask = labels == _LABELS[name]
        k1[mask] = tissue.k1 * k1_factors[mask]
        vb[mask] = tissue.vb
        model_order[mask] = len(tissue.rates)
        tacs[mask] = tissue.vb * blood_tac
        for rate, fraction in zip(tissue.rates, tissue.amplitude_fractions, strict=True):
            rate_indices = np.searchsorted(_RATE_GRID, rate * rate_factors[mask])
            tacs[mask] += (1 - tissue.vb) * fraction * k1[mask, None] * responses[rate_indices]
            vd[mask] += fraction * k1[mask] / _RATE_GRID[rate_indices]
    return _VoxelKinetics(tacs, {"model_order": model_order, "vd": vd, "k1": k1, "vb": vb})
