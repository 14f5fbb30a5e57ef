"""Measure the accuracy of V_D in small foci whose kinetics differ from the rest of the scan.

The phantom is a sphere of white matter in a shell of grey matter. K1, V_ND, k3 and k4 all vary
smoothly within it. Each kind of focus occurs three times in the grey matter.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import click
import numpy as np

from petfit.inference.result import FitResult
from petfit.numerics.arrays import Array
from petfit.qc.flags import Flag
from petfit.simulation.count_phantom import DIPRENORPHINE, PBR28, TracerKinetics
from petfit.simulation.smooth_phantom import (
    FRAMES,
    NoiseParameters,
    draw_random_field,
    make_bolus_input,
    make_noisy_image,
)
from scripts.command_line import format_row
from scripts.fits import fit_arrays
from scripts.phantoms import VoxelParameters, compute_tacs

TRACERS = {"PBR28": PBR28, "diprenorphine": DIPRENORPHINE}


class Factors(NamedTuple):
    """Multiples of the grey matter's parameters. `k1` scales k2 too, so that V_ND is unchanged."""

    k1: float = 1.0
    vnd: float = 1.0
    k3: float = 1.0
    k4: float = 1.0


# A focus is either relative to the grey matter around it, or has its own rate constants.
type Focus = Factors | TracerKinetics

TUNING_FOCI: dict[str, Focus] = {
    "k3 x 0.15": Factors(k3=0.15),
    "k3 x 2": Factors(k3=2),
    "K1 x 0.4": Factors(k1=0.4),
    "K1 x 1.6, k3 x 2.5": Factors(k1=1.6, k3=2.5),
    "k4 x 0.55": Factors(k4=0.55),
    "low flow": TracerKinetics(0.1, 0.04, 0.15, 0.05),
    "trapping": TracerKinetics(0.3, 0.17, 0.06, 0.0),
}
# No constant of the prior was chosen on these.
HELD_OUT_FOCI: dict[str, Focus] = {
    "k4 x 2": Factors(k4=2),
    "V_ND x 1.5": Factors(vnd=1.5),
    "V_ND x 0.6": Factors(vnd=0.6),
    "K1 x 2": Factors(k1=2),
    "K1 x 0.6, k3 x 1.8": Factors(k1=0.6, k3=1.8),
    "k3 x 0.5, k4 x 0.5": Factors(k3=0.5, k4=0.5),
    "k3 x 3": Factors(k3=3),
}
_GREY_LABEL = 1
_WHITE_LABEL = 2
_SKULL_LABEL = 3
_FIRST_FOCUS_LABEL = 4
_WHITE_FACTORS = Factors(k1=0.4, k3=0.5)
# Bone takes up little tracer and releases it slowly.
_SKULL = TracerKinetics(0.015, 0.06, 0.03, 0.004)
_TEXTURE_SDS = Factors(k1=0.10, vnd=0.08, k3=0.15, k4=0.10)  # of the logs
_TEXTURE_SMOOTHING_VOXELS = 4.0
_NOISE_SMOOTHING_VOXELS = 0.7
_FOCUS_COUNT = 3  # of each kind
_FOCUS_VOXEL_COUNT = 50
# As fractions of the brain's radius.
_WHITE_RADIUS = 0.68
_FOCUS_CENTRE_RADIUS = 0.84
_SKULL_RADIUS = 1.04
_GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))
_DELAY_SECONDS = 5.0
_VB = 0.04


@dataclass(frozen=True)
class LesionPhantom:
    """A simulated scan, whose volumes all have the shape (x, y, z)."""

    activity: Array  # with a last axis of frames
    masks: dict[str, Array]  # of "grey", "white", "skull" and each kind of focus
    true_vd: Array  # infinite where the tracer is trapped

    @property
    def background_mask(self) -> Array:
        """The grey and white matter outside the foci."""
        return self.masks["grey"] | self.masks["white"]

    @property
    def brain_mask(self) -> Array:
        """Every tissue except the skull."""
        return (self.true_vd > 0) & ~self.masks["skull"]

    def fit(self, mask: Array | None = None) -> FitResult:
        """Fit the voxels in `mask`, or else the brain, with `petfit.fit`."""
        mask = self.brain_mask if mask is None else mask
        return fit_arrays(self.activity, FRAMES, make_bolus_input(), mask=mask)


class Scores(NamedTuple):
    """The accuracy of V_D in a set of voxels, in per cent."""

    median_bias: float
    rmse: float
    coverage: float
    flagged: float  # as limited by the prior


def _make_labels(voxel_count: int, kind_count: int, rng: np.random.Generator) -> Array:
    """Return a label volume whose foci are evenly spread over the grey matter, in random order."""
    brain_radius = np.cbrt(voxel_count / (4 / 3 * np.pi))
    half_width = int(_SKULL_RADIUS * brain_radius) + 2
    positions = (
        np.moveaxis(np.indices((2 * half_width + 1,) * 3), 0, -1) - half_width
    ) / brain_radius
    radius = np.linalg.norm(positions, axis=-1)
    labels = np.select(
        [radius < _WHITE_RADIUS, radius < 1, radius < _SKULL_RADIUS],
        [_WHITE_LABEL, _GREY_LABEL, _SKULL_LABEL],
    )
    focus_labels = rng.permutation(np.repeat(np.arange(kind_count), _FOCUS_COUNT))
    for index, label in enumerate(_FIRST_FOCUS_LABEL + focus_labels):
        z = 1 - (2 * index + 1) / len(focus_labels)
        xy = np.sqrt(1 - z**2) * np.exp(1j * _GOLDEN_ANGLE * index)
        centre = _FOCUS_CENTRE_RADIUS * np.array([xy.real, xy.imag, z])
        distances = np.linalg.norm(positions - centre, axis=-1)
        labels.flat[np.argsort(distances, axis=None)[:_FOCUS_VOXEL_COUNT]] = label
    return labels


def _get_factors(focus: Focus, tracer: TracerKinetics) -> Factors:
    """Return `focus` relative to `tracer`."""
    if isinstance(focus, Factors):
        return focus
    k1, k2, k3, k4 = np.divide(focus, tracer)
    return Factors(k1=k1, vnd=k1 / k2, k3=k3, k4=k4)


def make_lesion_phantom(
    tracer: TracerKinetics,
    foci: dict[str, Focus],
    seed: int,
    voxel_count: int = 30_000,
    noise: float = 0.15,
) -> LesionPhantom:
    """Simulate about `voxel_count` voxels of brain, and a skull. `noise` is a relative SD."""
    rng = np.random.default_rng(seed)
    labels = _make_labels(voxel_count, len(foci), rng)
    mask = labels > 0
    tissues: dict[str, Focus] = {
        "grey": Factors(),
        "white": _WHITE_FACTORS,
        "skull": _SKULL,
        **foci,
    }
    factors_by_label = np.array([_get_factors(tissue, tracer) for tissue in tissues.values()])
    textures = [
        np.exp(sd * draw_random_field(mask.shape, _TEXTURE_SMOOTHING_VOXELS, rng)[mask])
        for sd in _TEXTURE_SDS
    ]
    k1_factor, vnd_factor, k3_factor, k4_factor = factors_by_label[labels[mask] - 1].T * textures
    parameters = VoxelParameters(
        k1=tracer.k1 * k1_factor,
        k2=tracer.k2 * k1_factor / vnd_factor,
        k3=tracer.k3 * k3_factor,
        k4=tracer.k4 * k4_factor,
        vb=np.full(mask.sum(), _VB),
    )
    tacs = compute_tacs(parameters, make_bolus_input(), _DELAY_SECONDS)
    true_vd = np.zeros(mask.shape)
    with np.errstate(divide="ignore"):
        true_vd[mask] = parameters.k1 / parameters.k2 * (1 + parameters.k3 / parameters.k4)
    noise_parameters = NoiseParameters(noise, _NOISE_SMOOTHING_VOXELS)
    return LesionPhantom(
        activity=make_noisy_image(tacs, mask, FRAMES, noise_parameters, rng),
        masks={name: labels == label for label, name in enumerate(tissues, start=1)},
        true_vd=true_vd,
    )


def score_voxels(phantom: LesionPhantom, fit: FitResult, mask: Array) -> Scores:
    """Compare the voxels of `fit` that lie in `mask` with the truth."""
    true_vd = phantom.true_vd[mask]
    errors = fit.vd[mask] / true_vd - 1
    is_covered = (fit.vd_lower[mask] <= true_vd) & (true_vd <= fit.vd_upper[mask])
    return Scores(
        median_bias=100 * np.median(errors),
        rmse=100 * np.sqrt(np.mean(errors**2)),
        coverage=100 * is_covered.mean(),
        flagged=100 * np.mean(fit.flags[mask] & Flag.PRIOR_LIMITED > 0),
    )


def measure_foci(
    tracer: TracerKinetics, foci: dict[str, Focus], seeds: Iterable[int]
) -> dict[str, Scores]:
    """Return the scores of the background and of each kind of focus, averaged over `seeds`."""
    scores = []
    for seed in seeds:
        phantom = make_lesion_phantom(tracer, foci, seed)
        fit = phantom.fit()
        masks = [phantom.background_mask, *(phantom.masks[name] for name in foci)]
        scores.append([score_voxels(phantom, fit, mask) for mask in masks])
    means = np.mean(scores, axis=0)
    return {name: Scores(*mean) for name, mean in zip(["background", *foci], means, strict=True)}


def measure_mask_effect(tracer: TracerKinetics, seed: int) -> dict[str, dict[str, Array]]:
    """Return how each tissue's median V_D moves under other masks, by mask and by tissue.

    Each value is the change in per cent, and then in median posterior SDs.
    """
    foci = {name: focus for name, focus in TUNING_FOCI.items() if name != "trapping"}
    phantom = make_lesion_phantom(tracer, foci, seed)
    brain_fit = phantom.fit()

    def compare_fit(mask: Array, names: Iterable[str]) -> dict[str, Array]:
        fit = phantom.fit(mask)
        changes = {}
        for name in names:
            tissue = phantom.masks[name]
            median = np.median(brain_fit.vd[tissue])
            change = np.median(fit.vd[tissue]) - median
            changes[name] = change / np.array([median / 100, np.median(brain_fit.vd_sd[tissue])])
        return changes

    return {
        "with the skull": compare_fit(phantom.true_vd > 0, ["grey", "white", *foci]),
        "alone": compare_fit(phantom.masks["grey"], ["grey"])
        | compare_fit(phantom.masks["white"], ["white"]),
    }


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=100, help="The first seed. Constants were tuned on lower ones.")
@click.option("--seeds", "seed_count", default=4)
def main(seed: int, seed_count: int) -> None:
    """Print the accuracy in each kind of focus, and the effect of the mask."""
    seeds = range(seed, seed + seed_count)
    click.echo(format_row("Tracer", "Tissue", "Median bias", "RMSE", "Coverage", "Flag 4"))
    for tracer_name, tracer in TRACERS.items():
        for foci in (TUNING_FOCI, HELD_OUT_FOCI):
            for name, scores in measure_foci(tracer, foci, seeds).items():
                click.echo(format_row(tracer_name, name, *(f"{score:.1f}" for score in scores)))
    click.echo(format_row("Tracer", "Mask", "Tissue", "Largest change, in % and in SDs"))
    for tracer_name, tracer in TRACERS.items():
        effects = [measure_mask_effect(tracer, seed) for seed in seeds]
        for mask_name, changes in effects[0].items():
            for name in changes:
                percent, sds = np.abs([effect[mask_name][name] for effect in effects]).max(axis=0)
                click.echo(format_row(tracer_name, mask_name, name, f"{percent:.1f}, {sds:.2f}"))


if __name__ == "__main__":
    main()
