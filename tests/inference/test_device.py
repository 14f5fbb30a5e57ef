"""--device cuda, in numba's simulator and with mocks of a GPU that is absent or faulty."""

import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest

from petfit.domains.volume import read_volume
from petfit.errors import DeviceError, InputError
from petfit.inference import chunks, device
from petfit.inference.batch_fit import fit_batch
from petfit.io.settings import load_settings
from petfit.jit.structs import get_columns
from petfit.numerics.arrays import select_evenly_spaced
from petfit.sampling import posterior
from petfit.storage import software
from tests import studies
from tests.commands import make_run_arguments
from tests.skips import NO_CUDA_BUILD

TAC, VD = studies.solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)
TACS = studies.add_noise(TAC, 0.1, 300)
# For runs of the phantom whose posterior is irrelevant. The preset needs no pilot fits.
FAST_GPU_OPTIONS = ["--device", "cuda", "--config", "fixed", "--delay", 5]
needs_numba_cuda = pytest.mark.skipif(not device.has_cuda_build(), reason=NO_CUDA_BUILD)
COMPILE_TO_PTX = """
import gc
gc.disable()  # collections take much of the compiler's time
import numba, types
from numba import cuda
from petfit.sampling import gpu
cuda.dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(9, 0))
signature = tuple(map(numba.typeof, gpu.make_example_arguments()))
# NVIDIA's optimiser would double the time.
options = {"cc": (9, 0), "abi": "numba", "device": False, "opt": False}
print(cuda.compile_ptx(gpu.sample_grid, signature, **options)[0])
"""


def run_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@needs_numba_cuda
def test_kernels_compile_to_ptx():
    """This is first because it needs no CPU kernel, which another worker compiles meanwhile."""
    process = run_python("-c", COMPILE_TO_PTX)
    assert process.returncode == 0, process.stderr
    for instruction in (".target sm_90", "shfl.sync", "bar.warp.sync", "vote.sync"):
        assert instruction in process.stdout


@needs_numba_cuda
def test_cuda_simulator_matches_cpu_maps(cli, phantom, tmp_path):
    cli(*make_run_arguments(phantom, tmp_path / "prior"))
    image = nibabel.load(phantom / "true_regions.nii.gz")
    labels = np.asarray(image.dataobj)
    mask = np.zeros(image.shape, np.uint8)
    for label in (1, 2, 3):
        mask[tuple(np.argwhere(labels == label)[0])] = 1
    mask_path = tmp_path / "three_voxels.nii"
    nibabel.save(nibabel.Nifti1Image(mask, image.affine), mask_path)
    options = ["--prior", tmp_path / "prior", "--rate-constants"]
    cpu_arguments, gpu_arguments = (
        [*make_run_arguments(phantom, tmp_path / name, mask=mask_path), *options]
        for name in ("cpu", "gpu")
    )
    cli(*cpu_arguments)
    process = run_python(
        "-m", "petfit", *gpu_arguments, "--device", "cuda", NUMBA_ENABLE_CUDASIM="1"
    )
    assert process.returncode == 0, process.stderr
    assert "agrees with the CPU" in process.stderr

    def read_map(directory_name, map_name):
        return read_volume(tmp_path / directory_name / f"{map_name}.nii.gz")[mask == 1]

    # Rounding may change a voxel's random draws, so these limits allow for Monte Carlo error.
    z_scores = (read_map("gpu", "vd") - read_map("cpu", "vd")) / read_map("cpu", "vd_sd")
    assert np.abs(z_scores).max() < 0.5
    for name, tolerance in (("order_probabilities", 0.1), ("k1_by_order", 0.05)):
        np.testing.assert_allclose(read_map("gpu", name), read_map("cpu", name), atol=tolerance)
    cli("show", tmp_path / "gpu", "--voxel", *np.argwhere(mask)[0], "-o", tmp_path / "voxel.png")


def test_run_gpu_trial_rejects_too_many_frames():
    plan = SimpleNamespace(parameters=SimpleNamespace(frames=range(201)))
    with pytest.raises(DeviceError, match="at most 200 frames"):
        device.run_gpu_trial(plan)


@needs_numba_cuda
def test_run_without_gpu_writes_nothing(phantom, tmp_path):
    arguments = [*make_run_arguments(phantom, tmp_path / "output"), "--device", "cuda"]
    process = run_python("-m", "petfit", *arguments, CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 2
    assert "no usable NVIDIA GPU" in process.stderr
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize(
    "has_build, advice", [(True, "Install it"), (False, "Python 3.14 on Linux")]
)
def test_run_names_missing_cuda_library(cli, phantom, tmp_path, monkeypatch, has_build, advice):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    monkeypatch.setattr(device, "has_cuda_build", lambda: has_build)
    result = cli(*make_run_arguments(phantom, tmp_path / "output"), "--device", "cuda", code=2)
    assert "numba-cuda" in result.stderr
    assert advice in result.stderr
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize(
    "options, cause",
    [(["--sampler", "mcmc"], "only the default"), (["--scheduler", "here"], "leave out --sch")],
)
def test_run_rejects_option_unsupported_on_gpu(cli, phantom, tmp_path, options, cause):
    arguments = [*make_run_arguments(phantom, tmp_path), "--device", "cuda", *options]
    assert cause in cli(*arguments, code=2).stderr


@pytest.fixture
def install_mock_gpu(monkeypatch):
    """A function that replaces the GPU with the CPU under another seed.

    Its `transform` is then applied to one `field`, of the sampler's outputs or of their summaries.
    """
    cpu_options = load_settings("default", {}).sampler_options

    def install(field="log_evidence", transform=lambda values: values):
        def launch_sampler(model, context, inputs, block_count, outputs):
            context.seed += 1
            posterior._sample_on_cpu(model, context, inputs, cpu_options, outputs)
            record = outputs if field in outputs._fields else get_columns(outputs.summaries)
            values = getattr(record, field)
            values[:] = transform(values)

        module = SimpleNamespace(launch_sampler=launch_sampler)
        monkeypatch.setitem(sys.modules, "petfit.sampling.gpu", module)

    monkeypatch.setattr(device, "require_gpu", lambda: None)
    monkeypatch.setattr(device, "_get_gpu_name", lambda: "mock")
    if not device.has_cuda_build():
        for module in (device, software):
            monkeypatch.setattr(module, "version", lambda library: "0")
    return install


def test_agreement_check_accepts_monte_carlo_error(install_mock_gpu):
    install_mock_gpu()
    result = studies.fit_with_blood(TACS, device="cuda")
    assert np.median(result.vd) == pytest.approx(VD, rel=0.05)
    assert result.learned["gpu"]["name"] == "mock"
    assert 0 < result.learned["gpu"]["trial_differences"]["value"] < 0.6


@pytest.mark.parametrize("options", [{}, {"config": "paper-vague"}, {"effort": 0.25}], ids=str)
def test_agreement_check_accepts_chunk_of_one_noise_voxel(install_mock_gpu, monkeypatch, options):
    install_mock_gpu()
    monkeypatch.setitem(chunks._CHUNK_WORK, "cuda", 1)
    tacs = np.vstack([TACS[:30], TACS[30:45] - TAC])
    assert np.isfinite(studies.fit_with_blood(tacs, device="cuda", workers=1, **options).vd).all()


def double_late_rows(values):
    return np.vstack([values[:100], 2 * values[100:]])


@pytest.mark.parametrize(
    "field, transform, quantity",
    [
        ("averaged_quantiles", lambda values: 1.1 * values, "value"),
        ("averaged_quantiles", lambda values: values * [1, 1, 1.2], "interval"),
        ("averaged_quantiles", double_late_rows, "value"),
        ("outcome_variance", lambda values: 9 * values, "log SD"),
        ("median_outcome", lambda values: 2 * values, "value by order"),
        ("probability", lambda values: values * [1, 1, 0.7, 1], "(log SD|probability)"),
        ("predicted_tacs", lambda values: 0.5 * values, "flag 8"),
        ("draw_blocks", lambda values: 2 * values, "log rate constants"),
        ("log_evidence", lambda values: values + 1, "log evidence"),
        ("k1_mean", lambda values: 1.5 * values, "log K1"),
        ("vb_mean", lambda values: 0 * values, "vB"),
    ],
)
def test_agreement_check_rejects_wrong_sampler_output(install_mock_gpu, field, transform, quantity):
    install_mock_gpu(field, transform)
    with pytest.raises(InputError, match=f"the GPU disagrees with the CPU: {quantity} differs"):
        studies.fit_with_blood(TACS, device="cuda", rate_constants=field == "draw_blocks")


@pytest.mark.parametrize(
    "map_name, quantity",
    [("order_probabilities", "probability"), ("log_bayes_factor_t", "log Bayes factor")],
)
def test_agreement_check_rejects_one_wrong_map(install_mock_gpu, monkeypatch, map_name, quantity):
    def fit_batch_with_offset(context, batch):
        maps = fit_batch(context, batch)
        return maps | {map_name: maps[map_name] + 2}

    install_mock_gpu()
    monkeypatch.setattr(device, "fit_batch", fit_batch_with_offset)
    with pytest.raises(InputError, match=f"the GPU disagrees with the CPU: {quantity} differs"):
        studies.fit_with_blood(TACS, device="cuda", compare_errors=True, point_estimates=True)


def test_agreement_check_rejects_one_missing_voxel(install_mock_gpu):
    def erase_row(values):
        return np.where(np.arange(len(values))[:, None] == 30, np.nan, values)

    install_mock_gpu("mean_outcome", erase_row)
    with pytest.raises(InputError, match="the GPU disagrees with the CPU: value is missing"):
        studies.fit_with_blood(TACS, device="cuda")


def test_agreement_check_detects_fault_despite_empty_voxels(install_mock_gpu):
    install_mock_gpu("averaged_quantiles", lambda values: values * (2 if len(values) > 16 else 1))
    tacs = TACS.copy()
    tacs[select_evenly_spaced(np.arange(len(tacs)), 16)] = 0
    with pytest.raises(InputError, match="the GPU disagrees"):
        studies.fit_with_blood(tacs, device="cuda")


def test_rejected_gpu_leaves_no_checkpoint(install_mock_gpu, monkeypatch, cli, phantom, tmp_path):
    monkeypatch.setitem(chunks._CHUNK_WORK, "cuda", 64 * 32)
    call_counter = itertools.count()
    install_mock_gpu(
        "averaged_quantiles", lambda values: values * (2 if next(call_counter) > 2 else 1)
    )
    arguments = [*make_run_arguments(phantom, tmp_path / "output"), *FAST_GPU_OPTIONS, "-j", 1]
    assert "the GPU disagrees" in cli(*arguments, code=2).stderr
    assert not list((tmp_path / "output").iterdir())


@pytest.mark.parametrize("successful_call_count", [0, 1])
def test_gpu_failure_stops_study_without_scan_error_files(
    install_mock_gpu, cli, study, successful_call_count
):
    call_counter = itertools.count()

    def raise_out_of_memory(values):
        if next(call_counter) >= successful_call_count:
            raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")
        return values

    install_mock_gpu(transform=raise_out_of_memory)
    output_directory = study / "derivatives/petfit-bayes"
    message = cli("bids", study, output_directory, "participant", *FAST_GPU_OPTIONS, code=2).stderr
    assert "Error: the GPU cannot run the sampler" in message
    assert "OUT_OF_MEMORY" in message
    assert "[1/2]" in message
    assert "[2/2]" not in message
    assert not list(output_directory.glob("sub-0[12]/**/*error.txt"))
    assert not list(output_directory.rglob("*.nii.gz"))
