"""`petfit.fit` validates its arguments, and gives the same results as `petfit run`."""

import inspect
import json

import nibabel
import numpy as np
import pytest

import petfit
from petfit import InputError
from petfit.cli.run import run
from petfit.config.input_options import InputOptions
from petfit.config.settings import Settings
from petfit.domains.volume import read_volume
from tests.studies import (
    FRAME_DURATION,
    FRAME_END,
    FRAME_START,
    FRAME_WEIGHTS,
    PLASMA,
    WHOLE_BLOOD,
    add_noise,
    fit_with_blood,
    format_table,
    solve_ode,
)

# The options of `petfit run` that concern files, standard streams or the exit code.
COMMAND_ONLY_OPTIONS = {
    "scan",
    "output",
    "blood",
    "frames",
    "overwrite",
    "quiet",
    "as_json",
    "strict",
}


@pytest.fixture(scope="module")
def tacs():
    tac, _ = solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)
    return add_noise(tac, 0.1, 1200)


@pytest.fixture(scope="module")
def unscaled_result(tacs):
    return fit_with_blood(tacs[:300])


def format_command_options(keywords):
    """Return the command-line words for these keywords of `petfit.fit`."""
    words = []
    for key, value in keywords.items():
        words.append(f"--{key.replace('_', '-')}")
        if isinstance(value, list):
            words.extend(value)
        elif value is not True:
            words.append(value)
    return words


def test_fit_returns_maps_shaped_like_mask(tacs):
    image = tacs[:24].reshape(2, 3, 4, -1)
    mask = np.arange(24).reshape(2, 3, 4) % 2
    result = fit_with_blood(image, mask=mask)
    assert result.vd.shape == (2, 3, 4)
    assert result.log_evidence.shape == (2, 3, 4, 3)
    assert not result.vd[mask == 0].any()
    np.testing.assert_array_equal(result.vd[mask == 1], fit_with_blood(tacs[1:24:2]).vd)


def test_fit_depends_on_seed_but_not_on_workers_or_chunks(tacs):
    options = {"config": "fixed", "delay": 0, "weight": FRAME_WEIGHTS}
    expected = fit_with_blood(tacs, workers=1, **options)
    actual = fit_with_blood(tacs[100:], workers=2, **options)
    for name, values in expected.maps.items():
        np.testing.assert_array_equal(getattr(actual, name), values[100:], name)
    reseeded = fit_with_blood(tacs[:9], seed=1, **options)
    assert np.all(reseeded.log_evidence != expected.log_evidence[:9])


@pytest.mark.parametrize("factor", [1e-6, 1000])
def test_activity_unit_only_shifts_log_evidence(tacs, unscaled_result, factor):
    result = fit_with_blood(
        factor * tacs[:300], plasma=factor * PLASMA, whole_blood=factor * WHOLE_BLOOD
    )
    z_scores = (unscaled_result.vd - result.vd) / unscaled_result.vd_sd
    assert np.sqrt(np.mean(z_scores**2)) < 0.15
    log_jacobian = len(FRAME_END) * np.log(factor)
    differences = result.log_evidence - unscaled_result.log_evidence + log_jacobian
    assert abs(differences.mean()) < 0.02


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"frame_end": FRAME_END[1:]}, "30 frame starts but 29"),
        ({"frame_end": FRAME_DURATION}, "before its start"),
        ({"frame_start": FRAME_START * 1000, "frame_end": FRAME_END * 1000}, "milliseconds"),
        ({"mask": np.ones(3)}, "mask has shape"),
        ({"plasma": "text"}, "array of numbers"),
        ({"efort": 2}, "efort"),
        ({"effort": 0}, "effort"),
        ({"delay": float("nan")}, "delay"),
        ({"config": "missing"}, "no such preset"),
        ({"dispersion": -1}, "dispersion"),
        ({"end_time": float("nan")}, "must be finite"),
        ({"isotope": "C99"}, "is not known"),
        ({"frames": "frames.csv"}, "not files"),
        ({"unit": "Bq/mL", "blood_unit": "kBq/mL"}, "both sides"),
        ({"blood_time": None}, "there is no input"),
        ({"glucose": 5}, "given together"),
        ({"suvr": (0, 600)}, "needs a reference"),
        ({"free_fraction": 15}, "free_fraction"),
        ({"workers": 0}, "at least 1"),
    ],
)
def test_fit_rejects_invalid_argument_with_cause(tacs, options, cause):
    with pytest.raises(InputError, match=cause):
        fit_with_blood(tacs[:2], **options)


def test_fit_accepts_every_option_of_run():
    keywords = {
        *inspect.signature(petfit.fit).parameters,
        *Settings.__struct_fields__,
        *InputOptions.__struct_fields__,
    }
    assert {option.name for option in run.params} - COMMAND_ONLY_OPTIONS <= keywords


@pytest.mark.parametrize(
    "options",
    [
        {"extend_blood": True, "dispersion": 4},
        {"extend_blood": True, "isotope": "F-18", "not_decay_corrected": "both"},
        {"end_time": 3000, "exclude_frames": [3], "tissue_unit": "nCi/mL", "blood_unit": "Bq/mL"},
        {"extend_blood": True, "mask": "auto"},
    ],
)
def test_fit_matches_run_with_same_options(cli, phantom, tmp_path, options):
    sidecar = json.loads((phantom / "scan.json").read_text())
    frame_start = np.array(sidecar["FrameTimesStart"])
    frame_times = {"frame_start": frame_start, "frame_end": frame_start + sidecar["FrameDuration"]}
    image = nibabel.load(phantom / "scan.nii.gz")
    blood = np.loadtxt(phantom / "blood.csv", delimiter=",", skiprows=1)[:350]
    if "blood_unit" in options:
        blood[:, 1:] *= 37  # Bq per nCi

    (tmp_path / "frames.csv").write_text(format_table(frame_times))
    np.savetxt(tmp_path / "b.csv", blood, header="time[s] plasma whole_blood", comments="")
    image.to_filename(tmp_path / "scan.nii")
    command_keywords = {
        "frames": tmp_path / "frames.csv",
        "input": tmp_path / "b.csv",
        "mask": phantom / "mask.nii.gz",
        "config": "fixed",
        "output": tmp_path / "output",
    } | options
    if options.get("mask") == "auto":
        del command_keywords["mask"]
    command_options = format_command_options(command_keywords)
    record = json.loads(cli("run", tmp_path / "scan.nii", *command_options, "--json").stdout)

    samples = dict(zip(("blood_time", "plasma", "whole_blood"), blood.T, strict=True))
    grid = {
        "mask": read_volume(phantom / "mask.nii.gz"),
        "voxel_size": image.header.get_zooms()[:3],
    }
    result = petfit.fit(
        image.get_fdata(), **frame_times, **samples, **(grid | options), config="fixed"
    )
    np.testing.assert_array_equal(result.vd, read_volume(tmp_path / "output/vd.nii.gz"))
    assert result.learned == record["learned"]
    assert result.warning_codes == record["warning_codes"]


def test_fit_names_regions_by_label_names_or_number(tacs):
    result = fit_with_blood(tacs[:6], labels=[1, 1, 1, 4, 4, 0], label_names={4: "pons"})
    assert result.regions["region"].tolist() == ["1", "pons"]
