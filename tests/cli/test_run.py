"""`petfit run`, which fits an image and saves its maps."""

import gzip
import json
import shutil
import signal
import subprocess
import time

import nibabel
import numpy as np
import pytest

from petfit.domains.volume import VolumeDomain, read_volume
from tests.commands import make_run_arguments, read_files, read_reproducible_files
from tests.processes import PETFIT_WITHOUT_REPORT

MAP_NAMES = [
    *("vd", "vd_sd", "vd_lower", "vd_upper", "vd_selected", "vd_by_order", "model_order"),
    *("model_probability", "order_probabilities", "log_evidence", "k1", "vb", "flags"),
    *("vd_own_sd", "vd_shared_sd"),
]
TEXT_FILES = {"run.json", "input_function.tsv", "prior.json", "report.html"}
# For tests of files, to which the posterior is irrelevant.
FAST_OPTIONS = ("--config", "fixed", "--delay", 5, "--effort", 0.25, "-j", 1)


@pytest.fixture(scope="module")
def results(cli, phantom, tmp_path_factory):
    """The phantom's results with the default settings, which must pass --strict."""
    output = tmp_path_factory.mktemp("results")
    cli(*make_run_arguments(phantom, output), "-j", 1, "--strict")
    return output


@pytest.fixture(scope="module")
def fast_results(cli, phantom, tmp_path_factory):
    """The phantom's results with FAST_OPTIONS."""
    output = tmp_path_factory.mktemp("fast_results")
    cli(*make_run_arguments(phantom, output), *FAST_OPTIONS)
    return output


@pytest.fixture
def inputs(phantom, tmp_path):
    """A copy of the phantom's directory, which a test may change."""
    return shutil.copytree(phantom, tmp_path / "inputs")


def edit_image(name, transform):
    """Return a function that rewrites a directory's image with `transform(values, affine)`."""

    def apply_edit(directory):
        image = nibabel.load(directory / name)
        values, affine = transform(image.get_fdata(), image.affine)
        nibabel.Nifti1Image(values, affine).to_filename(directory / name)

    return apply_edit


def edit_values(name, transform):
    """Return a function that rewrites a directory's image with `transform(values)`."""
    return edit_image(name, lambda values, affine: (transform(values), affine))


def edit_bytes(name, transform):
    """Return a function that rewrites a directory's file with `transform(content)`."""

    def apply_edit(directory):
        path = directory / name
        path.write_bytes(transform(path.read_bytes()))

    return apply_edit


def inflate_header_shape(content):
    """Return a gzipped NIfTI file whose header declares more voxels than it holds."""
    image = bytearray(gzip.decompress(content))
    image[42:48] = np.array([700, 700, 700], "<i2").tobytes()
    return gzip.compress(image, compresslevel=1)


def test_run_writes_every_map_on_scan_grid(phantom, results):
    scan = nibabel.load(phantom / "scan.nii.gz")
    mask = read_volume(phantom / "mask.nii.gz") > 0
    assert set(read_files(results)) == {f"{name}.nii.gz" for name in MAP_NAMES} | TEXT_FILES
    for name in MAP_NAMES:
        image = nibabel.load(results / f"{name}.nii.gz")
        order_axis = (3,) if name in ("vd_by_order", "order_probabilities", "log_evidence") else ()
        assert image.shape == scan.shape[:3] + order_axis
        assert image.get_data_dtype() == ("uint8" if name in ("model_order", "flags") else "f4")
        assert image.header.get_xyzt_units()[0] == "mm"
        np.testing.assert_array_equal(image.affine, scan.affine)
        assert not image.get_fdata()[~mask].any()
    ratio = read_volume(results / "vd.nii.gz")[mask] / read_volume(phantom / "true_vd.nii.gz")[mask]
    assert np.median(ratio) == pytest.approx(1, abs=0.04)


def test_run_records_settings_inputs_and_estimates(results):
    record = json.loads((results / "run.json").read_text())
    assert record["settings"]["seed"] == 0
    assert record["units"]["tissue"] == "kBq/mL"
    assert len(record["inputs"]) == 4
    assert len(record["learned"]["noise_profile"]["relative_sd"]) == 32


def test_run_and_check_give_same_estimates(cli, phantom, results):
    options = ["--mask", phantom / "mask.nii.gz", "--input", phantom / "blood.csv", "--json"]
    actual = json.loads(cli("check", phantom / "scan.nii.gz", *options).stdout)["learned"]
    expected = json.loads((results / "run.json").read_text())["learned"]
    assert actual == {key: value for key, value in expected.items() if "prior" not in key}
    assert actual["mean_curve"]["misfit"] < 0.05


def test_run_is_independent_of_worker_count(cli, phantom, results, tmp_path):
    result = cli(*make_run_arguments(phantom, tmp_path), "-j", 2, "--quiet", "--json")
    assert json.loads(result.stdout)["curves"] == 1200
    assert result.stderr == ""
    assert read_reproducible_files(tmp_path) == read_reproducible_files(results)


def test_run_reads_scaled_integers_other_units_and_flipped_mask(cli, inputs, results, tmp_path):
    scan = nibabel.load(inputs / "scan.nii.gz")
    scaled_scan = nibabel.Nifti1Image(1000 * scan.get_fdata(), scan.affine, dtype="int16")
    scaled_scan.to_filename(inputs / "scan.nii")
    mask = nibabel.load(inputs / "mask.nii.gz")
    mask.as_reoriented([[1, -1], [0, 1], [2, -1]]).to_filename(inputs / "mask.nii.gz")
    sidecar = inputs / "scan.json"
    sidecar.write_text(sidecar.read_text().replace("kBq/mL", "BQML"))
    output = tmp_path / "out"
    cli(*make_run_arguments(inputs, output, scan="scan.nii"), "--prior", results, "-j", 1)
    sd = read_volume(results / "vd_sd.nii.gz")
    difference = read_volume(output / "vd.nii.gz") - read_volume(results / "vd.nii.gz")
    z_scores = difference[sd > 0] / sd[sd > 0]
    assert np.sqrt(np.mean(z_scores**2)) < 0.15
    assert nibabel.load(output / "vd.nii.gz").get_data_dtype() == "f4"


@pytest.mark.parametrize(
    "image_class, name", [(nibabel.Nifti2Image, "a.nii"), (nibabel.AnalyzeImage, "a.hdr")]
)
def test_run_reads_other_formats_with_sif_file(
    cli, inputs, fast_results, tmp_path, image_class, name
):
    for source, target in (("scan.nii.gz", name), ("mask.nii.gz", f"m{name}")):
        image = nibabel.load(inputs / source)
        image_class(np.asarray(image.dataobj), image.affine).to_filename(inputs / target)
    sidecar = json.loads((inputs / "scan.json").read_text())
    frames = zip(sidecar["FrameTimesStart"], sidecar["FrameDuration"], strict=True)
    rows = "".join(f"{start:6g} {start + duration:6g} 900 10\n" for start, duration in frames)
    (inputs / "a.sif").write_text("4/12/2002 18:11:32  32 4 1 X1 C-11\n" + rows)
    cli(*make_run_arguments(inputs, tmp_path / "out", scan=name, mask=f"m{name}"), *FAST_OPTIONS)
    actual = nibabel.load(tmp_path / "out" / "vd.nii.gz")
    np.testing.assert_array_equal(actual.dataobj, read_volume(fast_results / "vd.nii.gz"))
    np.testing.assert_allclose(actual.affine, nibabel.load(inputs / name).affine, atol=1e-4)


def test_run_saves_automatic_mask_and_keeps_it_as_input(cli, phantom, tmp_path):
    command = ["run", phantom / "scan.nii.gz", "--input", phantom / "blood.csv", "-o", tmp_path]
    result = cli(*command, *FAST_OPTIONS, "--json")
    record = json.loads(result.stdout)
    assert record["warnings"][record["warning_codes"].index("mask_made")] in result.stderr
    automatic_mask = read_volume(tmp_path / "mask.nii.gz")
    assert np.mean(automatic_mask[read_volume(phantom / "mask.nii.gz") > 0]) > 0.98
    np.testing.assert_array_equal(read_volume(tmp_path / "vd.nii.gz") > 0, automatic_mask)
    cli(*command, *FAST_OPTIONS, "--mask", tmp_path / "mask.nii.gz", "--overwrite")
    assert (tmp_path / "mask.nii.gz").exists()


@pytest.mark.parametrize("scale, options", [(7, []), (0.8, ["--mask-threshold", 0.5])])
def test_run_accepts_4d_label_and_probability_masks(
    cli, inputs, fast_results, tmp_path, scale, options
):
    edit_values("mask.nii.gz", lambda values: scale * values[..., None])(inputs)
    cli(*make_run_arguments(inputs, tmp_path / "out"), *FAST_OPTIONS, *options)
    assert read_files(tmp_path / "out")["vd.nii.gz"] == read_files(fast_results)["vd.nii.gz"]


@pytest.mark.parametrize(
    "corrupt_inputs, cause",
    [
        (edit_values("scan.nii.gz", lambda values: values[..., 0]), "dynamic scan is 4D"),
        (edit_values("scan.nii.gz", lambda values: values[..., 1:]), "has 31 volumes"),
        (edit_values("scan.nii.gz", lambda values: values * np.nan), "every curve is empty"),
        (edit_values("scan.nii.gz", lambda values: values * 1000), "units must be wrong"),
        (edit_values("mask.nii.gz", lambda values: 0 * values), "mask is empty"),
        (edit_values("mask.nii.gz", lambda values: 0.7 * values), "probability map"),
        (edit_values("mask.nii.gz", lambda values: values[1:]), "another grid"),
        (
            edit_image("mask.nii.gz", lambda values, affine: (values, affine + 4 * np.eye(4, k=3))),
            "another grid",
        ),
        (edit_bytes("scan.nii.gz", lambda data: data[:-5000]), "not a complete image"),
        (edit_bytes("scan.nii.gz", lambda data: data[:-8] + bytes(4) + data[-4:]), "CRC"),
        (edit_bytes("scan.nii.gz", inflate_header_shape), "header declares"),
        (edit_bytes("mask.nii.gz", lambda data: b"text"), "not a complete image"),
        (edit_bytes("scan.json", lambda data: data[:-9]), "not valid JSON"),
        (edit_bytes("scan.json", lambda data: data.replace(b"kBq/mL", b"SUV")), "known unit"),
        (edit_bytes("blood.csv", lambda data: data[:3000]), "too far to extrapolate"),
        (lambda directory: (directory / "scan.json").unlink(), "no frame times"),
    ],
)
def test_run_rejects_bad_input_with_one_line_and_no_output(
    cli, inputs, tmp_path, corrupt_inputs, cause
):
    corrupt_inputs(inputs)
    result = cli(*make_run_arguments(inputs, tmp_path / "out"), code=2)
    assert cause in result.stderr
    assert str(inputs) in result.stderr
    assert result.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_run_replaces_results_only_with_overwrite(cli, phantom, fast_results, tmp_path):
    output = shutil.copytree(fast_results, tmp_path / "out")
    (output / "notes.txt").write_text("notes")
    original_files = read_files(output)
    command = [*make_run_arguments(phantom, output), *FAST_OPTIONS]
    assert "up to date" in cli(*command).stderr
    assert "--overwrite" in cli(*command, "--seed", 1, code=2).stderr
    assert read_files(output) == original_files
    cli(*command, "--seed", 1, "--overwrite")
    assert read_files(output)["vd.nii.gz"] != original_files["vd.nii.gz"]
    assert read_files(output)["notes.txt"] == b"notes"


def test_run_never_replaces_input(cli, phantom, results, tmp_path):
    output = shutil.copytree(results, tmp_path / "out")
    command = make_run_arguments(phantom, output, blood=output / "input_function.tsv")
    assert "is an input" in cli(*command, "--overwrite", code=2).stderr


def test_run_never_replaces_foreign_file(cli, phantom, tmp_path):
    (tmp_path / "vd.nii.gz").write_text("foreign")
    cli(*make_run_arguments(phantom, tmp_path), "--overwrite", code=2)
    assert read_files(tmp_path) == {"vd.nii.gz": b"foreign"}


def test_failed_write_keeps_previous_results(cli, phantom, fast_results, tmp_path, monkeypatch):
    output = shutil.copytree(fast_results, tmp_path / "out")
    write_map = VolumeDomain.write_map

    def write_map_or_fail(domain, path, values):
        if path.name.startswith("k1.nii.gz"):
            raise OSError(28, "No space left on device")
        write_map(domain, path, values)

    monkeypatch.setattr(VolumeDomain, "write_map", write_map_or_fail)
    command = [*make_run_arguments(phantom, output), *FAST_OPTIONS]
    assert "No space left" in cli(*command, "--seed", 1, "--overwrite", code=1).stderr
    assert read_files(output) == read_files(fast_results)


@pytest.mark.usefixtures("results")  # compiles the kernels
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("stage, wait_seconds", [("Fitting", 0.5), ("Compiling", 1.5)])
def test_signal_stops_run_cleanly(
    phantom, tmp_path, monkeypatch, signal_number, stage, wait_seconds
):
    """With no prior to learn, the sampler's kernel starts well within `wait_seconds`."""
    if stage == "Compiling":
        monkeypatch.setenv("PETFIT_CACHE_DIR", str(tmp_path / "cache"))
    output = tmp_path / "out"
    arguments = [*make_run_arguments(phantom, output), "--prior", "standard", "--effort", "50"]
    command = [*PETFIT_WITHOUT_REPORT, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert stage in process.stderr.readline()
        time.sleep(wait_seconds)
        process.send_signal(signal_number)
        signal_time = time.monotonic()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + signal_number
    assert time.monotonic() - signal_time < 2
    assert not output.exists() or not read_files(output)


def test_run_writes_optional_maps_only_on_request(cli, phantom, tmp_path):
    options = ["--point-estimates", "--rate-constants", "--compare-errors", "--null-order", "blood"]
    command = [*make_run_arguments(phantom, tmp_path), *FAST_OPTIONS]
    cli(*command, *options)
    grid_shape = read_volume(phantom / "mask.nii.gz").shape
    for name in ("vd_logan", "order_bic", "log_bayes_factor_t", "log_evidence_0"):
        assert read_volume(tmp_path / f"{name}.nii.gz").shape == grid_shape
    assert read_volume(tmp_path / "k3_upper_by_order.nii.gz").shape == (*grid_shape, 3)
    cli(*command, "--overwrite")
    assert not (tmp_path / "vd_logan.nii.gz").exists()


def test_run_fits_measured_brain_slice_with_few_flags(cli, shared, tmp_path):
    directory = shared / "data" / "brain-slice"
    cli(*make_run_arguments(directory, tmp_path, blood="surrogate_input.csv"), "-j", 1)
    mask = read_volume(directory / "mask.nii.gz") > 0
    assert np.all(read_volume(tmp_path / "vd.nii.gz")[mask] > 0)
    assert np.mean(read_volume(tmp_path / "flags.nii.gz")[mask] == 0) > 0.98
