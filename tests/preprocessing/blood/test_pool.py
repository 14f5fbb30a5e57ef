"""An image-derived input function, from the aorta of a simulated body with FDG-like kinetics."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import petfit
from petfit import InputError
from petfit.diagnostics import WarningCode
from tests.studies import (
    BLOOD_TIME,
    FRAME_END,
    FRAME_START,
    PLASMA,
    WHOLE_BLOOD,
    add_noise,
    solve_ode,
)

K1 = 0.1
K2 = 0.13
K3 = 0.07
EXPECTED_KI = pytest.approx(K1 * K3 / (K2 + K3), rel=0.03)
SAMPLE_INDICES = np.searchsorted(BLOOD_TIME, [20, 60, 180, 300, 600, 1200, 2400, 3600, 5000])
SAMPLE_TIME = BLOOD_TIME[SAMPLE_INDICES]
SAMPLED_WHOLE_BLOOD = WHOLE_BLOOD[SAMPLE_INDICES]
RATIO_SAMPLES = {
    "blood_time": SAMPLE_TIME,
    "plasma_to_blood_ratio": PLASMA[SAMPLE_INDICES] / SAMPLED_WHOLE_BLOOD,
}
FDG_OPTIONS = {"config": "irreversible", "no_metabolites": True}


def simulate_body(vessel_radius_mm=13.0, mask_radius_mm=6.0, recovery=1.0):
    """Return the image and masks of a vessel in tissue, in 2 mm voxels with a 4 mm FWHM blur."""
    distance_mm = 2 * np.hypot(*np.indices((32, 24, 6))[:2] - 11.5)
    tissue_tac, _ = solve_ode(K1, K2, (K3, 1e-12), vb=0.05)
    blood_tac, _ = solve_ode(0, 1, vb=1)
    blood_fraction = gaussian_filter(1.0 * (distance_mm < vessel_radius_mm), 0.85)[..., None]
    image = recovery * blood_fraction * blood_tac + (1 - blood_fraction) * tissue_tac
    image *= add_noise(np.ones(len(FRAME_END)), 0.03, distance_mm.size).reshape(image.shape)
    return {"activity": image, "mask": distance_mm > 34, "input_mask": distance_mm < mask_radius_mm}


def fit_body(body, **options):
    return petfit.fit(
        **body, frame_start=FRAME_START, frame_end=FRAME_END, voxel_size=[2] * 3, **options
    )


def test_aorta_input_recovers_ki():
    body = simulate_body()
    result = fit_body(body, **RATIO_SAMPLES, **FDG_OPTIONS)
    assert np.median(result.ki[body["mask"]]) == EXPECTED_KI
    assert not result.diagnostics


def test_late_samples_rescale_pool_with_low_recovery():
    body = simulate_body(recovery=0.8)
    late_samples = np.where(SAMPLE_TIME > 2000, SAMPLED_WHOLE_BLOOD, np.nan)
    result = fit_body(body, **RATIO_SAMPLES, whole_blood=late_samples, **FDG_OPTIONS)
    assert np.median(result.ki[body["mask"]]) == EXPECTED_KI
    assert "multiplied by 1.2" in " ".join(result.applied)


def test_carotid_sized_pool_gives_warning():
    body = simulate_body(vessel_radius_mm=3.5, mask_radius_mm=3.5)
    result = fit_body(body, **RATIO_SAMPLES, **FDG_OPTIONS, unusual_k1=True)
    assert WarningCode.POOL_SMALL in result.warning_codes


def test_pool_without_plasma_samples_gives_warning():
    assert WarningCode.PLASMA_ASSUMED in fit_body(simulate_body(), **FDG_OPTIONS).warning_codes


def test_pool_without_parent_fraction_is_rejected_for_vd():
    with pytest.raises(InputError, match="no parent fraction"):
        fit_body(simulate_body())


def test_tissue_is_rejected_as_pool():
    body = simulate_body()
    with pytest.raises(InputError, match="looks like a tissue"):
        fit_body(body | {"input_mask": body["mask"]}, **FDG_OPTIONS)


def test_corrupt_frame_is_excluded_from_pool_input():
    body = simulate_body()
    body["activity"][..., 18] = 0
    result = fit_body(body, **RATIO_SAMPLES, **FDG_OPTIONS)
    assert np.median(result.ki[body["mask"]]) == EXPECTED_KI


def test_samples_too_early_to_rescale_pool_give_warning():
    early_samples = np.where(SAMPLE_TIME < 200, SAMPLED_WHOLE_BLOOD, np.nan)
    result = fit_body(simulate_body(), **RATIO_SAMPLES, whole_blood=early_samples, **FDG_OPTIONS)
    assert WarningCode.POOL_UNSCALED in result.warning_codes
