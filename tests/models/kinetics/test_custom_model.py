"""A new kinetic model and a new kind of input need no change to the rest of petfit."""

import re
from pathlib import Path

import nibabel
import numpy as np
import pytest
from msgspec import structs

import petfit
from petfit.config.request import Request
from petfit.config.settings import Settings
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.data.series import Series
from petfit.data.tacs import TacData
from petfit.diagnostics import ProcessingLog
from petfit.domains.volume import make_domain
from petfit.execution.options import ExecutionOptions
from petfit.input_models.base import InputEstimate
from petfit.input_models.reference import ReferenceTissueInput
from petfit.io.dataset import Dataset
from petfit.io.settings import load_settings
from petfit.models.kinetics.base import Quantity
from petfit.models.kinetics.reversible import Reversible
from petfit.point_estimates.linear import PlasmaLinearEstimator
from petfit.workflows.fit import FitJob, run_job
from tests import studies


class RatioModel(Reversible):
    """Against the free tracer in a reference tissue, V_D is a ratio of volumes."""

    outcome = Quantity("dvr", "R_V", "DVR", "unitless", "the ratio of volumes")
    bids_label = "BMAratio"


class RatioSettings(Settings, frozen=True):
    @property
    def model(self):
        return RatioModel(**vars(super().model))


class FreeTracerInput(ReferenceTissueInput):
    """A known concentration of free tracer, which has no delay, unit check or whole blood."""

    def __init__(self, tracer):
        self.input_function = InputFunction(tracer, smooth_error_scale=0.15)  # as for a reference
        self.time_origin = 0.0
        self.peak = self.input_function.peak
        self.declared_unit = None
        self.recordings = []

    def estimate_input(self, sample, settings):
        return InputEstimate(self.input_function, [])

    def make_linear_estimator(self, sample, delay, settings):
        return PlasmaLinearEstimator(
            sample.frames, self.input_function, sample.mean_tac, delay, settings
        )


def test_custom_model_gets_maps_summary_and_report_under_its_names(tmp_path):
    tac, vd = studies.solve_ode(0.3, 0.15, (0.06, 0.04))
    scale = 50.0  # blood with this scale would be rejected as having another unit
    input_model = FreeTracerInput(Series(studies.BLOOD_TIME, scale * studies.PLASMA))
    image = nibabel.Nifti1Image(np.zeros((10, 10, 6, 1)), np.eye(4))
    domain = make_domain(np.ones((10, 10, 6), bool), image=image)
    acquisition = Acquisition(Frames(studies.FRAME_START, studies.FRAME_END))
    tacs = TacData(studies.add_noise(tac, 0.1, 600).astype(np.float32), acquisition, domain)
    overrides = {"point_estimates": True, "blood_volume": False}
    settings = RatioSettings(**structs.asdict(load_settings("default", overrides)))
    dataset = Dataset(
        request=Request(settings),
        load_tacs=lambda: tacs,
        domain=domain,
        input_model=input_model,
        log=ProcessingLog(),
        path=tmp_path,
    )
    output_directory = tmp_path / "output"
    record = run_job(FitJob(dataset, output_directory), ExecutionOptions())

    assert record.diagnostics == []
    assert record.estimates.prior_kind == "learned"
    assert not list(output_directory.glob("vd*"))
    assert (output_directory / "dvr_logan.nii.gz").exists()
    assert record.medians["dvr"] == pytest.approx(vd / scale, rel=0.02)
    assert record.medians["vb"] == record.estimates.delay == 0
    report = (output_directory / "report.html").read_text()
    assert "Median R<sub>V</sub>" in report
    assert "The ratio of volumes is the median" in report


def test_only_models_and_settings_branch_on_trapping():
    package_directory = Path(petfit.__file__).parent
    pattern = re.compile(r"""[."'](has_)?trapping\b|\bzero_rate_count\b|\bTrapping\b|["']ki["'_]""")
    paths = (*package_directory.rglob("*.py"), *package_directory.rglob("*.html"))
    matching_paths = [path for path in paths if pattern.search(path.read_text())]
    matching_paths.remove(package_directory / "config/settings.py")  # it selects the model
    assert {path.relative_to(package_directory).parts[0] for path in matching_paths} == {"models"}
