import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from petfit.cli import main
from petfit.numerics.arrays import limit_blas_threads
from petfit.workflows.simulate import save_phantom

pytest_plugins = ["pytester", "tests.skips"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# xdist assigns files to workers in collection order. The first file begins with a long compilation
# to PTX, during which another worker compiles the CPU kernels. The others follow in descending
# order of duration, so that the workers finish together.
SLOW_FILES = (
    "inference/test_device.py",
    "sampling/test_exactness.py",
    "estimation/test_empirical_bayes.py",
    "spatial/test_local_prior.py",
    "workflows/test_fault_tolerance.py",
    "inference/test_measured_tables.py",
    "cli/test_tutorial.py",
    "bids/test_participant.py",
    "cli/test_run.py",
    "sampling/test_samplers.py",
    "inference/test_simulated_tables.py",
    "models/kinetics/test_reference.py",
    "inference/test_batch_fit.py",
    "cli/test_reference.py",
    "workflows/test_memory.py",
)


def pytest_collection_modifyitems(items):
    """Move SLOW_FILES to the start. The sort is stable, so a file's tests keep their order."""
    indices = {Path(__file__).parent / name: index for index, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: indices.get(item.path, len(indices)))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Compile once for the whole run, without touching the user's cache."""
    if "PETFIT_CACHE_DIR" not in os.environ:
        temporary_directory = tmp_path_factory.getbasetemp()
        run_directory = (
            temporary_directory.parent
            if "PYTEST_XDIST_WORKER" in os.environ
            else temporary_directory
        )
        os.environ["PETFIT_CACHE_DIR"] = str(run_directory / "cache")


@pytest.fixture(scope="session", autouse=True)
def single_blas_thread():
    """Keep idle BLAS threads from spinning, as the command line does."""
    with limit_blas_threads():
        yield


@pytest.fixture(scope="module", autouse=True)
def blank_figures(request):
    """Skip the figures of reports, which take seconds, unless the module has a marker for them."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("renders_figures"):
            patch.setattr("petfit.report.page._embed_figure", lambda figure: "data:,")
        if not any(map(request.node.get_closest_marker, ("builds_figures", "renders_figures"))):
            blank_urls = dict.fromkeys(("blood", "mean", "residuals", "values"), "data:,")
            patch.setattr("petfit.report.page.render_scan_figures", lambda *_: blank_urls)
            patch.setattr("petfit.report.page._plot_result_figures", lambda *_: ())
            patch.setattr("petfit.report.map_figures.render_slice_stacks", lambda *_: [])
        yield


@pytest.fixture(scope="session")
def shared():
    """The directory of public data and exact posteriors."""
    if "PETFIT_SHARED" not in os.environ:
        pytest.skip("PETFIT_SHARED does not name the directory of public data")
    return Path(os.environ["PETFIT_SHARED"]).absolute()


@pytest.fixture(scope="session")
def phantom(tmp_path_factory):
    """A directory with a small simulated study. Tests must not change it."""
    directory = tmp_path_factory.mktemp("phantom")
    save_phantom(directory, voxels=1200, noise=0.15, delay=5.0, seed=0, overwrite=False)
    return directory


@pytest.fixture(scope="session")
def cli():
    """A function that runs `petfit` in this process, and asserts that its exit code is `code`."""

    def invoke(*arguments, code=0, stdin=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
        assert result.exit_code == code, result.stderr
        return result

    return invoke


@pytest.fixture
def study(phantom, tmp_path):
    """Three participants, of whom the last has too little blood."""
    root = tmp_path / "study"
    for label, tracer in (("01", "[11C]X-1"), ("02", "x1"), ("03", "X1")):
        prefix = root / f"sub-{label}/pet/sub-{label}"
        prefix.parent.mkdir(parents=True)
        sidecar = json.loads((phantom / "scan.json").read_text()) | {"TracerName": tracer}
        Path(f"{prefix}_pet.json").write_text(json.dumps(sidecar))
        shutil.copy(phantom / "scan.nii.gz", f"{prefix}_pet.nii.gz")
        lines = (phantom / "blood.csv").read_text().replace(",", "\t").splitlines(keepends=True)
        Path(f"{prefix}_recording-manual_blood.tsv").write_text(
            "".join(lines[: 310 if label == "03" else None])
        )
    (root / "dataset_description.json").write_text("{}")
    return root
