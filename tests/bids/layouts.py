"""Small synthetic studies, with the file names that PETPrep and bloodstream use."""

import json
from dataclasses import dataclass
from functools import cache

import nibabel
import numpy as np

from petfit.bids.derivative import Derivative
from petfit.bids.discovery import DiscoveryOptions
from petfit.errors import Interface
from petfit.io.settings import make_request
from tests import studies
from tests.commands import parse_tsv

DECAY_RATE = np.log(2) / (60 * 20.364)  # of C-11, per second
GRID_SHAPE = (5, 4, 3)
PETPREP = "derivatives/petprep"
BLOODSTREAM = "derivatives/bloodstream/Primary_Analysis"
_SPACES = ("space-MNI152NLin2009cAsym", "space-T1w")
_SIDECAR = {
    "TracerName": "X",
    "TracerRadionuclide": "C11",
    "Units": "kBq/mL",
    "InjectedRadioactivity": 400,
    "InjectedRadioactivityUnits": "MBq",
    "ImageDecayCorrected": True,
    "ImageDecayCorrectionTime": 0,
}
# The only fields of the raw sidecar that PETPrep copies.
_PETPREP_SIDECAR_KEYS = (
    "FrameTimesStart",
    "FrameDuration",
    "InjectedRadioactivity",
    "InjectedRadioactivityUnits",
)


def write_file(path, content):
    """Write `content` as it is if it is a string, and otherwise as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def write_placeholders(root, *relative_paths):
    """Write an empty JSON object to each file, for tests in which only names matter."""
    for relative_path in relative_paths:
        write_file(root / relative_path, {})


def make_derivative(root, **discovery_options):
    request = make_request("fixed", interface=Interface.BIDS)
    return Derivative(root, root / "out", request, DiscoveryOptions(**discovery_options))


def list_sources(root, **discovery_options):
    """Return the study's fittable sources."""
    return make_derivative(root, **discovery_options).find_fittable_sources()


def read_group_table(output_directory):
    return parse_tsv((output_directory / "group.tsv").read_text())


def get_true_vd():
    return _solve_true_model()[1]


@cache
def simulate_tacs():
    """Return TACs of shape (voxel_count, frame_count) in kBq/mL, corrected to the injection."""
    return studies.add_noise(_solve_true_model()[0], 0.01, np.prod(GRID_SHAPE))


def _solve_true_model():
    return studies.solve_ode(0.3, 0.1, vb=0.04)


@dataclass(frozen=True)
class Run:
    """Some frames of the scan, on a clock that starts `clock_offset` s after the injection."""

    frames: slice = slice(None)
    clock_offset: int = 0

    @property
    def sidecar(self):
        hours, minutes = divmod(self.clock_offset // 60, 60)
        return _SIDECAR | {
            "TimeZero": f"{(23 + hours) % 24:02}:{minutes:02}:00",
            "InjectionStart": -self.clock_offset,
            "FrameTimesStart": (studies.FRAME_START[self.frames] - self.clock_offset).tolist(),
            "FrameDuration": studies.FRAME_DURATION[self.frames].tolist(),
        }

    @property
    def tacs(self):
        """The run's TACs, decay-corrected to time 0 of its clock."""
        return simulate_tacs()[:, self.frames] * np.exp(-DECAY_RATE * self.clock_offset)


FULL_RUN = Run()
EARLY_RUN = Run(slice(22))
# Ten minutes after the early run has ended, and after midnight.
LATE_RUN = Run(slice(24, None), clock_offset=3600)


def write_image(path, values, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    volume = np.squeeze(values.reshape(*GRID_SHAPE, -1))
    image = nibabel.Nifti1Image(volume, np.eye(4) if affine is None else affine, dtype="f4")
    image.to_filename(path)


def write_table(path, sidecar, tacs, names=("cortex", "putamen")):
    """Write the first rows of `tacs` as the columns `names`, with the frames of `sidecar`."""
    start = np.array(sidecar["FrameTimesStart"])
    columns = {"frame_start": start, "frame_end": start + sidecar["FrameDuration"]}
    columns |= dict(zip(names, tacs, strict=False))
    write_file(path, studies.format_table(columns, "\t"))


def write_blood(path, time_range=(0, np.inf), clock_offset=0, plasma_scale=1.0):
    """Write the samples in `time_range` (s from the injection), with a sidecar."""
    start, end = time_range
    sample_mask = (start <= studies.BLOOD_TIME) & (end > studies.BLOOD_TIME)
    decay_factor = np.exp(-DECAY_RATE * clock_offset)
    columns = {
        "time": studies.BLOOD_TIME[sample_mask] - clock_offset,
        "AIF": studies.PLASMA[sample_mask] * decay_factor * plasma_scale,
        "whole_blood_radioactivity": studies.WHOLE_BLOOD[sample_mask] * decay_factor,
    }
    write_file(path, studies.format_table(columns, "\t"))
    units = {name: {"Units": "s" if name == "time" else "kBq/mL"} for name in columns}
    write_file(path.with_suffix(".json"), units)


def write_raw_scan(root, name, run, scale=1.0, **sidecar_overrides):
    """Write a run's image and sidecar. An override of None removes the field."""
    write_file(root / "dataset_description.json", {"Name": "Synthetic", "BIDSVersion": "1.10.0"})
    fields = run.sidecar | sidecar_overrides
    sidecar = {key: value for key, value in fields.items() if value is not None}
    write_file(root / f"sub-1/pet/{name}_pet.json", sidecar)
    write_image(root / f"sub-1/pet/{name}_pet.nii.gz", run.tacs * scale)


def write_petprep_outputs(root, name, raw_sidecar, tacs):
    """Write PETPrep's default outputs for one scan."""
    directory = root / PETPREP / "sub-1/pet"
    sidecar = {key: raw_sidecar[key] for key in _PETPREP_SIDECAR_KEYS}
    for space in _SPACES:
        write_image(directory / f"{name}_{space}_desc-preproc_pet.nii.gz", tacs)
        write_file(directory / f"{name}_{space}_desc-preproc_pet.json", sidecar)
        write_image(directory / f"{name}_{space}_desc-brain_mask.nii.gz", np.ones(GRID_SHAPE))
    write_table(directory / f"{name}_desc-preproc_seg-gtm_tacs.tsv", sidecar, tacs)


def write_two_run_scan(root):
    """Write a scan in two runs, each with its own clock and blood."""
    write_raw_scan(root, "sub-1_run-1", EARLY_RUN)
    write_raw_scan(root, "sub-1_run-2", LATE_RUN)
    directory = root / "sub-1/pet"
    write_blood(directory / "sub-1_run-1_recording-manual_blood.tsv", (0, 3000))
    write_blood(
        directory / "sub-1_run-2_recording-manual_blood.tsv", (3000, 9000), LATE_RUN.clock_offset
    )
