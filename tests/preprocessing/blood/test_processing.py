"""Blood processing handles missing-value codes, outliers, gaps and shifted clocks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from petfit import InputError
from petfit.config.input_options import InputOptions
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.recording import BloodQuantity, make_recording
from petfit.diagnostics import ProcessingLog, WarningCode
from petfit.preprocessing.blood.conversion import convert_recordings
from petfit.preprocessing.blood.gaps import GapAtPeak
from petfit.preprocessing.blood.outliers import OutliersRemoved
from petfit.preprocessing.blood.processing import process_blood
from petfit.simulation.manual_samples import draw_manual_samples
from tests.studies import (
    BLOOD_TIME,
    FRAME_END,
    FRAME_START,
    PLASMA,
    WHOLE_BLOOD,
    add_noise,
    fit_with_blood,
    solve_ode,
)

ROWS_AFTER_ARRIVAL = range(int(np.argmax(PLASMA > 0)) + 1, len(BLOOD_TIME))
TAC, VD = solve_ode(0.2, 0.1, (0.05, 0.05), vb=0.05)


def process_samples(
    blood_time=BLOOD_TIME,
    plasma=PLASMA,
    whole_blood=WHOLE_BLOOD,
    parent_fraction=None,
    unit="kBq/mL",
    **options,
):
    """Return the InputFunction and the ProcessingLog, for a scan in kBq/mL."""
    columns = {
        BloodQuantity.PLASMA: plasma,
        BloodQuantity.WHOLE_BLOOD: whole_blood,
        BloodQuantity.PARENT_FRACTION: parent_fraction,
    }
    acquisition = Acquisition(Frames(FRAME_START, FRAME_END), "kBq/mL")
    input_options = InputOptions(**options)
    log = ProcessingLog()
    recording = make_recording(blood_time, columns, unit)
    recordings = convert_recordings([recording], acquisition, input_options, log)
    return process_blood(recordings, acquisition, input_options, True, log), log


def compute_areas(input_function):
    """Return the input's area up to the end of each frame after the first minute."""
    return input_function.tracer.integrate(FRAME_END[4:])


def replace_value(values, row, value):
    return np.where(np.arange(len(values)) == row, value, values)


def join_steps(log):
    return " ".join(step.description for step in log.steps)


def make_samples_with_gap(start, end):
    """Return the blood arrays by keyword, without the samples between `start` and `end`."""
    keep_mask = (start >= BLOOD_TIME) | (end <= BLOOD_TIME)
    return {
        "blood_time": BLOOD_TIME[keep_mask],
        "plasma": PLASMA[keep_mask],
        "whole_blood": WHOLE_BLOOD[keep_mask],
    }


@given(
    st.sampled_from(ROWS_AFTER_ARRIVAL),
    st.sampled_from([-1, -99, -999, -9999]),
    st.sampled_from([("kBq/mL", 1), ("Bq/mL", 1000)]),
)
def test_missing_value_code_equals_nan_in_any_unit(row, code, unit_and_scale):
    unit, scale = unit_and_scale
    actual, log = process_samples(
        plasma=replace_value(scale * PLASMA, row, code), whole_blood=scale * WHOLE_BLOOD, unit=unit
    )
    expected, _ = process_samples(plasma=replace_value(PLASMA, row, np.nan))
    np.testing.assert_allclose(compute_areas(actual), compute_areas(expected), rtol=1e-9)
    assert f"line(s) {row + 1}," in join_steps(log)


@pytest.mark.parametrize("factor", [0.01, 0.1, 10, 1000])
def test_misplaced_decimal_point_is_removed_and_reported_in_any_row(factor):
    """An outlier that barely changes the area is logged as a step, and not as a warning."""
    clean_input, _ = process_samples()
    expected_area = pytest.approx(compute_areas(clean_input)[-1], rel=0.01)
    for row in ROWS_AFTER_ARRIVAL:
        actual, log = process_samples(plasma=replace_value(PLASMA, row, factor * PLASMA[row]))
        has_warning = any(
            isinstance(diagnostic, OutliersRemoved) and diagnostic.line_numbers == (row + 1,)
            for diagnostic in log.diagnostics
        )
        assert has_warning or f"left out of line(s) {row + 1}:" in join_steps(log)
        assert compute_areas(actual)[-1] == expected_area


def test_noisy_manual_samples_give_no_false_positive():
    for seed in range(100):
        _, log = process_samples(*draw_manual_samples(np.random.default_rng(seed)))
        assert not log.diagnostics
        assert "left out" not in join_steps(log)


@pytest.mark.parametrize("first_row, row_count, factor", [(58, 3, 10), (57, 6, 0.1), (6, 9, 0.02)])
def test_run_of_outliers_is_removed_entirely(first_row, row_count, factor):
    plasma = PLASMA.copy()
    plasma[first_row : first_row + row_count] *= factor
    _, log = process_samples(plasma=plasma)
    assert log.diagnostics[0].code == WarningCode.BLOOD_SAMPLE_ODD
    assert log.diagnostics[0].line_numbers == tuple(range(first_row + 1, first_row + row_count + 1))


def test_persistent_level_shift_is_rejected_with_line_number():
    with pytest.raises(InputError, match="at line 65 and stays there"):
        process_samples(plasma=np.r_[PLASMA[:64], PLASMA[64:] / 10])


def test_large_negative_value_is_removed():
    actual, log = process_samples(plasma=replace_value(PLASMA, 2, -88))
    expected, _ = process_samples()
    np.testing.assert_allclose(compute_areas(actual), compute_areas(expected))
    assert log.diagnostics[0].code == WarningCode.BLOOD_SAMPLE_ODD
    assert log.diagnostics[0].line_numbers == (3,)


def test_gap_in_tail_is_interpolated_and_widens_interval():
    tacs = add_noise(TAC, 0.01, 4)
    complete_result = fit_with_blood(tacs)
    result = fit_with_blood(tacs, **make_samples_with_gap(600, 3000))
    assert result.warning_codes == [WarningCode.BLOOD_GAP]
    assert np.all((result.vd_lower < VD) & (result.vd_upper > VD))
    assert np.all(result.vd_sd > complete_result.vd_sd)
    assert result.vd.mean() == pytest.approx(VD, rel=0.04)


def test_long_gap_is_rejected_unless_extend_blood_is_set():
    samples = make_samples_with_gap(190, 4000)
    with pytest.raises(InputError, match=r"no sample from 180 to 4\d+.*--extend-blood"):
        process_samples(**samples)
    _, log = process_samples(**samples, extend_blood=True)
    assert log.diagnostics[0].code == WarningCode.BLOOD_GAP


def test_gap_at_peak_gives_warning_and_widens_interval():
    result = fit_with_blood(add_noise(TAC, 0.02, 3), **make_samples_with_gap(17, 110))
    assert result.diagnostics[0] == GapAtPeak(BloodQuantity.PLASMA, start=16, end=112)
    assert np.all(result.vd_lower < VD)


def fit_with_clock_offset(offset_seconds):
    """Fit with a sparse parent fraction, after adding `offset_seconds` to all the times."""
    is_measured = np.arange(len(BLOOD_TIME)) % 6 == 3
    return fit_with_blood(
        add_noise(TAC, 0.02, 3),
        frame_start=FRAME_START + offset_seconds,
        frame_end=FRAME_END + offset_seconds,
        blood_time=BLOOD_TIME + offset_seconds,
        plasma=PLASMA * (1 + BLOOD_TIME / 1500),
        parent_fraction=np.where(is_measured, 1 / (1 + BLOOD_TIME / 1500), np.nan),
    )


@pytest.fixture(scope="module")
def unshifted_result():
    return fit_with_clock_offset(0)


@pytest.mark.parametrize("offset_seconds", [-900, 400, 30000])
def test_fit_is_invariant_to_common_clock_offset(unshifted_result, offset_seconds):
    actual = fit_with_clock_offset(offset_seconds)
    np.testing.assert_allclose(actual.vd, unshifted_result.vd, rtol=0.015)
    assert actual.warning_codes == unshifted_result.warning_codes


def test_blood_that_starts_after_scan_is_rejected():
    with pytest.raises(InputError, match="after the scan's end"):
        process_samples(blood_time=BLOOD_TIME + 9 * 3600)
