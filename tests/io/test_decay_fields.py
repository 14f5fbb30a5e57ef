"""A sidecar's BIDS and DICOM fields about decay correction are checked against each other."""

import numpy as np
import pytest

from petfit import InputError
from petfit.data.frames import Frames
from petfit.diagnostics import ProcessingLog
from petfit.io.bids.decay_fields import (
    DecayModeConflict,
    DecayReferenceTimeConflict,
    InconsistentDecayFactors,
)
from petfit.io.bids.sidecar import merge_sidecars, parse_acquisition
from tests.studies import FRAME_DURATION, FRAME_END, FRAME_START

HALF_LIFE_SECONDS = 1220.04  # of C-11, as a scanner declares it
DECAY_CONSTANT = np.log(2) / HALF_LIFE_SECONDS
CORRECTED_TO_ZERO = {"ImageDecayCorrected": True, "ImageDecayCorrectionTime": 0}


def compute_decay_factors(reference_time, decay_constant=DECAY_CONSTANT):
    """Return the factor that corrects each frame's mean to `reference_time`."""
    start_fraction = np.exp(-decay_constant * (FRAME_START - reference_time))
    end_fraction = np.exp(-decay_constant * (FRAME_END - reference_time))
    return (decay_constant * FRAME_DURATION / (start_fraction - end_fraction)).tolist()


def parse_sidecars(*sidecars):
    """Return the Acquisition and the diagnostics of `sidecars`, of which later ones override."""
    log = ProcessingLog()
    lowercase_sidecars = [
        {key.lower(): value for key, value in sidecar.items()} for sidecar in sidecars
    ]
    merged = merge_sidecars({"radionuclidehalflife": HALF_LIFE_SECONDS}, *lowercase_sidecars)
    acquisition = parse_acquisition(Frames(FRAME_START, FRAME_END), None, merged, log)
    return acquisition, log.diagnostics


@pytest.mark.parametrize(
    "sidecar, is_corrected, reference_time, expected_diagnostics",
    [
        ({"DecayCorrection": "NONE"}, False, 0, []),
        ({"DecayCorrection": "ADMIN", "InjectionStart": -600}, True, -600, []),
        ({"DecayCorrection": "START", "ScanStart": 90}, True, 90, []),
        ({"DecayFactor": compute_decay_factors(-400)}, None, -400, []),
        (CORRECTED_TO_ZERO | {"DecayFactor": compute_decay_factors(-30)}, True, 0, []),
        (CORRECTED_TO_ZERO | {"DecayCorrectionFactor": [39.1]}, True, 0, []),
        (CORRECTED_TO_ZERO | {"DecayFactor": [1] * len(FRAME_START)}, True, 0, []),
        (
            CORRECTED_TO_ZERO | {"DecayCorrectionFactor": compute_decay_factors(-300)},
            True,
            0,
            [
                DecayReferenceTimeConflict(
                    declared_seconds=0,
                    dicom_field="DecayCorrectionFactor",
                    implied_seconds=pytest.approx(-300, abs=4),
                    relative_change=pytest.approx(-0.16, abs=0.005),
                )
            ],
        ),
        (
            CORRECTED_TO_ZERO | {"DecayCorrection": "ADMIN", "InjectionStart": -900},
            True,
            0,
            [
                DecayReferenceTimeConflict(
                    declared_seconds=0,
                    dicom_field="DecayCorrection of ADMIN",
                    implied_seconds=-900,
                    relative_change=pytest.approx(-0.40, abs=0.005),
                )
            ],
        ),
        (
            CORRECTED_TO_ZERO | {"DecayFactor": compute_decay_factors(0, DECAY_CONSTANT / 5)},
            True,
            0,
            [InconsistentDecayFactors(dicom_field="DecayFactor", isotope="C11")],
        ),
        (
            CORRECTED_TO_ZERO | {"DecayCorrection": "NONE"},
            True,
            0,
            [DecayModeConflict(is_corrected=True, dicom_mode="none")],
        ),
    ],
)
def test_parse_acquisition_reconciles_decay_fields(
    sidecar, is_corrected, reference_time, expected_diagnostics
):
    acquisition, diagnostics = parse_sidecars(sidecar)
    assert acquisition.isotope == "C11"
    assert acquisition.is_decay_corrected == is_corrected
    # The scanner's half-life is 0.15% below petfit's, which is 4 s at the median frame.
    assert acquisition.decay_reference_time == pytest.approx(reference_time, abs=4)
    assert diagnostics == expected_diagnostics
    assert acquisition.injection_start == sidecar.get("InjectionStart")


def test_derivative_sidecar_overrides_scanner_decay_mode():
    acquisition, diagnostics = parse_sidecars({"DecayCorrection": "NONE"}, CORRECTED_TO_ZERO)
    assert acquisition.is_decay_corrected
    assert not diagnostics


def test_parse_acquisition_rejects_half_life_of_another_isotope():
    with pytest.raises(InputError, match=r"F18 .* that of C11"):
        parse_sidecars({"TracerRadionuclide": "18F"})
