"""A phantom that violates the model as a real scan does, with noise from reconstructed counts.

Its voxels also mix tissues (the partial volume effect), so the true V_D is defined as the image of
the tissues' V_D that the scanner would produce without noise.
"""

from typing import NamedTuple

import numpy as np

from petfit.data.input_function import InputFunction
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array
from petfit.simulation.scanner import VOXEL_SIZE_MM, Scanner, make_scanner
from petfit.simulation.smooth_phantom import (
    BRAIN_SEMI_AXES_MM,
    FRAMES,
    STANDARD_FRAME_TIME_SECONDS,
    NoiseParameters,
    Phantom,
    compute_relative_counts,
    make_bolus_input,
)


class TracerKinetics(NamedTuple):
    """The two-tissue rate constants of a tracer in the cortex, per minute."""

    k1: float
    k2: float
    k3: float
    k4: float


class RegionKinetics(NamedTuple):
    """The kinetics of a region relative to the cortex, and its blood volume fraction."""

    delivery: float  # multiplies the cortex's K1 and k2
    binding: float  # multiplies the cortex's k3
    vb: float


class ExponentialComponents(NamedTuple):
    """The impulse response sum(amplitudes * exp(-rates * t)), with the slower component first."""

    amplitudes: Array
    rates: Array


PBR28 = TracerKinetics(k1=0.11, k2=0.10, k3=0.055, k4=0.03)
DIPRENORPHINE = TracerKinetics(k1=0.35, k2=0.22, k3=0.14, k4=0.045)
# Labels count from 1 in this order.
REGIONS = {
    "white matter": RegionKinetics(delivery=0.4, binding=0.5, vb=0.025),
    "cortex": RegionKinetics(delivery=1.0, binding=1.0, vb=0.05),
    "cerebellum": RegionKinetics(delivery=0.95, binding=0.0, vb=0.05),
    "striatum": RegionKinetics(delivery=1.1, binding=1.8, vb=0.045),
    "thalamus": RegionKinetics(delivery=1.1, binding=1.4, vb=0.05),
    "nucleus": RegionKinetics(delivery=1.0, binding=2.2, vb=0.05),
    "cortical patch": RegionKinetics(delivery=1.0, binding=1.0, vb=0.05),
    "ventricles": RegionKinetics(delivery=0.0, binding=0.0, vb=0.0),
    "sinus": RegionKinetics(delivery=0.0, binding=0.0, vb=0.8),
}
_LABELS = {name: label for label, name in enumerate(REGIONS, start=1)}
_NUCLEUS_RADIUS_MM = 7.0  # independent of the brain's size
_PADDING_VOXELS = 3  # around the brain, so that the blur decays within the volume
# Noise decreases more slowly than 1 / sqrt(counts), so the sensitivity is found iteratively.
_CALIBRATION_ITERATION_COUNT = 4
# A lower noise level would need more counts than can be drawn, and is treated as zero.
_MIN_NOISE_LEVEL = 1e-4
# Fewer voxels cannot contain all the regions, and more take over a minute to reconstruct.
VOXEL_COUNT_RANGE = (1000, 1_000_000)


def make_count_phantom(
    voxel_count: int,
    noise: float,
    delay: float,
    seed: int,
    tracer: TracerKinetics = PBR28,
    regions: dict[str, RegionKinetics] = REGIONS,
) -> Phantom:
    """Simulate a dynamic scan by projecting and reconstructing every frame.

    Args:
        voxel_count: The approximate number of voxels in the brain.
        noise: The cortex's noise SD divided by its activity, in a five-minute frame at 45 minutes.
        delay: The delay of the tissue relative to the input function, in seconds.
        seed: The seed of the Poisson counts.
        tracer: The cortex's rate constants.
        regions: The kinetics of each region, in the order of REGIONS.
    """
    labels = make_brain_labels(voxel_count)
    brain_mask = labels > 0
    scanner = make_scanner(labels.shape)
    input_function = make_bolus_input()
    region_kinetics = list(regions.values())
    tacs = [_compute_tac(tracer, region, input_function, delay) for region in region_kinetics]
    activity_by_label = np.vstack([np.zeros(len(FRAMES)), *tacs]).T  # (frame_count, label_count)

    rng = None
    sensitivity = 1.0
    if noise >= _MIN_NOISE_LEVEL:
        rng = np.random.default_rng(seed)
        standard_frame = np.searchsorted(FRAMES.end, STANDARD_FRAME_TIME_SECONDS)
        standard_activity = activity_by_label[standard_frame][labels]
        cortex_mask = labels == _LABELS["cortex"]
        sensitivity = _calibrate_sensitivity(scanner, standard_activity, cortex_mask, noise)

    image = np.zeros((*labels.shape, len(FRAMES)), np.float32, order="F")
    frame_sensitivities = sensitivity * compute_relative_counts(FRAMES, NoiseParameters(noise))
    for frame, frame_sensitivity in enumerate(frame_sensitivities):
        activity = activity_by_label[frame][labels]
        image[..., frame] = brain_mask * scanner.acquire_image(activity, frame_sensitivity, rng)

    affine = np.diag([VOXEL_SIZE_MM] * 3 + [1.0])
    affine[:3, 3] = -VOXEL_SIZE_MM * (np.array(labels.shape) - 1) / 2
    return Phantom(
        activity=image,
        affine=affine,
        frames=FRAMES,
        input_function=input_function,
        truth=_compute_true_maps(scanner, labels, tracer, region_kinetics),
        region_names=tuple(regions),
    )


def make_brain_labels(voxel_count: int) -> Array:
    """Return a volume of the labels of REGIONS, with approximately `voxel_count` nonzero voxels.

    The voxel size is the scanner's, so a brain with fewer voxels is physically smaller.
    """
    brain_volume = 4 / 3 * np.pi * BRAIN_SEMI_AXES_MM.prod()
    semi_axes = BRAIN_SEMI_AXES_MM * VOXEL_SIZE_MM * np.cbrt(voxel_count / brain_volume)
    centre_index = np.ceil(semi_axes / VOXEL_SIZE_MM).astype(int) + _PADDING_VOXELS
    indices = np.moveaxis(np.indices(tuple(2 * centre_index + 1)), 0, -1)
    positions_mm = (indices - centre_index) * VOXEL_SIZE_MM
    x, y, z = np.moveaxis(positions_mm / semi_axes, -1, 0)  # the brain is the unit ball
    radius = np.sqrt(x**2 + y**2 + z**2)

    def make_bilateral_mask(centre: tuple[float, ...], radii: tuple[float, ...]) -> Array:
        """Return the mask of an ellipsoid and of its reflection in the midline."""
        offsets = np.stack([abs(x), y, z], axis=-1) - centre
        return np.linalg.norm(offsets / radii, axis=-1) < 1

    brain_mask = radius < 1
    cortex_mask = radius > 0.8 + 0.1 * np.sin(11 * np.arctan2(y, x)) * np.cos(8 * z)
    patch_mask = (x > 0) & make_bilateral_mask(centre=(0.62, 0.6, 0.2), radii=(0.35, 0.3, 0.4))
    nucleus_distance = np.linalg.norm(positions_mm - semi_axes * [0, 0.05, -0.42], axis=-1)
    # Later regions overwrite earlier ones.
    region_masks = {
        "white matter": brain_mask,
        "cortex": cortex_mask,
        "cortical patch": cortex_mask & patch_mask,
        "cerebellum": (y < -0.35) & (z < -0.35),
        "striatum": make_bilateral_mask(centre=(0.33, 0.2, 0.0), radii=(0.15, 0.22, 0.2)),
        "thalamus": make_bilateral_mask(centre=(0.16, -0.2, 0.0), radii=(0.14, 0.17, 0.17)),
        "ventricles": make_bilateral_mask(centre=(0.12, 0.05, 0.32), radii=(0.08, 0.35, 0.1)),
        "nucleus": nucleus_distance <= _NUCLEUS_RADIUS_MM,
        "sinus": (abs(x) < 0.06) & (radius > 0.92) & (z > 0.2),
    }
    labels = np.zeros(radius.shape, np.uint8)
    for name, region_mask in region_masks.items():
        labels[region_mask & brain_mask] = _LABELS[name]
    return labels


def compute_exponential_components(
    k1: Array, k2: Array, k3: Array, k4: Array
) -> ExponentialComponents:
    """Convert two-tissue rate constants to an impulse response, with a leading axis of length 2."""
    rate_difference = np.sqrt((k2 + k3 + k4) ** 2 - 4 * k2 * k4)
    slow_rate = (k2 + k3 + k4 - rate_difference) / 2
    fast_rate = (k2 + k3 + k4 + rate_difference) / 2
    slow_fraction = (k3 + k4 - slow_rate) / rate_difference
    return ExponentialComponents(
        amplitudes=np.array([k1 * slow_fraction, k1 * (1 - slow_fraction)]),
        rates=np.array([slow_rate, fast_rate]),
    )


def _compute_tac(
    tracer: TracerKinetics, region: RegionKinetics, input_function: InputFunction, delay: float
) -> Array:
    """Return the noise-free TAC of one region in FRAMES."""
    tac = region.vb * input_function.compute_blood_tac(FRAMES, delay)
    if region.delivery:
        factors = [region.delivery, region.delivery, region.binding, 1.0]
        amplitudes, rates = compute_exponential_components(*np.multiply(tracer, factors))
        responses = Convolution(input_function.tracer, rates).compute_frame_values(FRAMES, delay)
        tac += (1 - region.vb) * (responses @ amplitudes)
    return np.maximum(tac, 0)


def _calibrate_sensitivity(
    scanner: Scanner, activity: Array, cortex_mask: Array, noise: float
) -> float:
    """Return the counts per unit of activity at which the cortex's relative SD is `noise`.

    The calibration has a fixed seed, so that the result is the same for every phantom's seed.
    """
    rng = np.random.default_rng(0)
    noise_free = scanner.acquire_image(activity)[cortex_mask]
    sensitivity = 1 / (noise_free.mean() * noise**2)
    for _ in range(_CALIBRATION_ITERATION_COUNT):
        noisy = scanner.acquire_image(activity, sensitivity, rng)[cortex_mask]
        relative_sd = np.std(noisy - noise_free) / noise_free.mean()
        sensitivity *= (relative_sd / noise) ** 2
    return float(sensitivity)


def _compute_true_maps(
    scanner: Scanner, labels: Array, tracer: TracerKinetics, regions: list[RegionKinetics]
) -> dict[str, Array]:
    """Return the volumes of `Phantom.truth`, with vB, V_D and K1 at the scanner's resolution."""
    brain_mask = labels > 0
    delivery, binding, vb = np.vstack([np.zeros(3), regions]).T  # indexed by label
    has_tissue = delivery > 0
    vd = has_tissue * tracer.k1 / tracer.k2 * (1 + binding * tracer.k3 / tracer.k4)
    model_order = (has_tissue * (1 + (binding > 0))).astype(np.uint8)
    vb_map = brain_mask * scanner.acquire_image(vb[labels])
    true_maps = {"regions": labels, "model_order": model_order[labels], "vb": vb_map}
    # In a mixed voxel, V_D and K1 are additive only when weighted by the tissue fraction, 1 - vB.
    for name, values in (("vd", vd), ("k1", tracer.k1 * delivery)):
        weighted_map = brain_mask * scanner.acquire_image(((1 - vb) * values)[labels])
        true_maps[name] = weighted_map / (1 - vb_map)
    return true_maps
