"""Save a phantom as the input files of a real study, together with its true maps."""

import json
from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy as np

from petfit.domains.volume import write_volume
from petfit.errors import InputError
from petfit.numerics.arrays import Array
from petfit.simulation.manual_samples import ManualSamples
from petfit.simulation.smooth_phantom import Phantom

_TRUE_MAP_NAMES = ("regions", "model_order", "vd", "k1", "vb")
PHANTOM_FILES = (
    "scan.nii.gz",
    "scan.json",
    "mask.nii.gz",
    "blood.csv",
    "true_regions.tsv",
    *(f"true_{name}.nii.gz" for name in _TRUE_MAP_NAMES),
)
REFERENCE = "cerebellum"  # the name of the reference region
REFERENCE_FILES = ("reference.nii.gz", "true_bp.nii.gz")


def write_phantom(
    phantom: Phantom, samples: ManualSamples | None, get_path: Callable[[str], Path]
) -> None:
    """Write each of PHANTOM_FILES to the path that `get_path` returns for its name.

    The blood file holds `samples`, or the phantom's exact input function if `samples` is None.
    """
    brain_mask = phantom.truth["regions"] > 0
    _write_phantom_volume(phantom, phantom.activity, get_path("scan.nii.gz"))
    _write_phantom_volume(phantom, brain_mask.astype(np.uint8), get_path("mask.nii.gz"))
    for name in _TRUE_MAP_NAMES:
        _write_phantom_volume(phantom, phantom.truth[name], get_path(f"true_{name}.nii.gz"))
    sidecar = {
        "Units": "kBq/mL",
        "TracerRadionuclide": "C11",
        "ImageDecayCorrected": True,
        "ImageDecayCorrectionTime": 0,
        "FrameTimesStart": phantom.frames.start.tolist(),
        "FrameDuration": phantom.frames.duration.tolist(),
    }
    get_path("scan.json").write_text(json.dumps(sidecar, indent=2) + "\n")
    _write_blood(phantom, samples, get_path("blood.csv"))
    label_rows = [f"{label}\t{name}\n" for label, name in enumerate(phantom.region_names, start=1)]
    get_path("true_regions.tsv").write_text("index\tname\n" + "".join(label_rows))


def write_reference(phantom: Phantom, get_path: Callable[[str], Path]) -> None:
    """Write REFERENCE_FILES: the mask of the reference region and the true BP_ND map.

    BP_ND is computed from distribution volumes that include blood, since a reference tissue model
    cannot separate blood from tissue.

    Raises:
        InputError: If the phantom is too small to contain the reference region.
    """
    labels = phantom.truth["regions"]
    reference_mask = labels == phantom.region_names.index(REFERENCE) + 1
    if not reference_mask.any():
        raise InputError(f"the phantom is too small to contain a {REFERENCE}. Increase --voxels.")
    vb = phantom.truth["vb"]
    total_volume = (1 - vb) * phantom.truth["vd"] + vb
    binding_potential = (labels > 0) * (total_volume / total_volume[reference_mask].mean() - 1)
    mask_name, binding_name = REFERENCE_FILES
    _write_phantom_volume(phantom, reference_mask.astype(np.uint8), get_path(mask_name))
    _write_phantom_volume(phantom, binding_potential.astype(np.float32), get_path(binding_name))


def _write_phantom_volume(phantom: Phantom, volume: Array, path: Path) -> None:
    """Write `volume` as a NIfTI image with the phantom's affine."""
    image = nibabel.Nifti1Image(volume, phantom.affine)
    image.header.set_xyzt_units("mm")
    write_volume(path, volume, image)


def _write_blood(phantom: Phantom, samples: ManualSamples | None, path: Path) -> None:
    """Write `samples`, or else the exact input function, as CSV with empty cells for NaN."""
    header = "time[s],plasma[kBq/mL],whole_blood[kBq/mL]"
    if samples is None:
        plasma = phantom.input_function.tracer
        whole_blood = phantom.input_function.whole_blood
        assert whole_blood is not None
        columns = [plasma.time, plasma.value, whole_blood.value]
    else:
        header += ",parent_fraction"
        columns = list(samples)
    cells = np.strings.replace(np.strings.mod("%.8g", np.transpose(columns)), "nan", "")
    np.savetxt(path, cells, fmt="%s", delimiter=",", header=header, comments="")
