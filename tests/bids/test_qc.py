"""The group level's outlier rule, on constructed records."""

from pathlib import Path

import numpy as np
import pytest

from petfit.bids.qc import OutlyingStatistic, check_peer_group
from petfit.inference.result import MeanTacSummary, NoiseProfile, ScanSummary
from petfit.io.settings import make_request
from petfit.storage.run_record import RunFiles, RunRecord, Units

REQUEST = make_request()
TYPICAL_VALUES = {"k1": 0.3, "r1": 1.0, "vb": 0.1, "delay": 5.0, "residual": 0.05}
STATISTIC_NAMES = {
    "k1": "median K1",
    "r1": "median R1",
    "vb": "median vB",
    "delay": "delay",
    "residual": "residual of the mean curve",
}
# Four times each statistic's minimum SD. That of K1 and R1 is on a logarithmic scale.
MIN_OUTLIER_DEVIATIONS = {"k1": 0.6, "r1": 0.32, "vb": 0.06, "delay": 20.0, "residual": 0.032}


def make_record(**overrides):
    """Return a record with `TYPICAL_VALUES`, except for `overrides`."""
    values = TYPICAL_VALUES | overrides
    mean_tac = MeanTacSummary(k1=0.3, vb=0.1, vd=3.0, relative_residual_norm=values["residual"])
    estimates = ScanSummary(
        delay=values["delay"],
        slowest_rate=0.01,
        noise_profile=NoiseProfile("formula", [1.0]),
        mean_tac=mean_tac,
        fitted_frames=[0],
    )
    return RunRecord(
        inputs=[],
        input_options=REQUEST.options,
        units=Units(None, None, 1.0),
        isotope=None,
        processing_steps=[],
        tac_count=1,
        estimates=estimates,
        warnings=[],
        warning_codes=[],
        versions={},
        finished="",
        files=RunFiles(tissue=Path("sub-1_pet.nii"), output=None),
        settings=REQUEST.settings,
        medians={key: values[key] for key in ("k1", "r1", "vb")},
        flagged_count=0,
        flag_counts={},
        seconds={},
    )


def make_deviating_record(key, relative_deviation):
    """Return a record whose statistic deviates by this multiple of its smallest outlier's."""
    deviation = relative_deviation * MIN_OUTLIER_DEVIATIONS[key]
    if key in ("k1", "r1"):
        return make_record(**{key: TYPICAL_VALUES[key] * np.exp(deviation)})
    return make_record(**{key: TYPICAL_VALUES[key] + deviation})


@pytest.mark.parametrize("sign", [1, -1], ids=["above", "below"])
@pytest.mark.parametrize("key", STATISTIC_NAMES)
def test_check_peer_group_names_outlier_and_its_direction(key, sign):
    deviations = [-0.1, 0.05, 1.05 * sign, 0, 0]
    actual = check_peer_group([make_deviating_record(key, value) for value in deviations])
    expected = OutlyingStatistic(STATISTIC_NAMES[key], is_above_median=sign > 0)
    assert actual == [[], [], [expected], [], []]


@pytest.mark.parametrize("sign", [1, -1], ids=["above", "below"])
@pytest.mark.parametrize("key", STATISTIC_NAMES)
def test_check_peer_group_ignores_small_deviation_among_identical_peers(key, sign):
    records = [make_record()] * 4 + [make_deviating_record(key, 0.95 * sign)]
    assert check_peer_group(records) == [[]] * 5


@pytest.mark.parametrize("record_count", [1, 3, 4])
def test_check_peer_group_finds_no_outlier_among_fewer_than_five(record_count):
    outlier = make_record(k1=3.0, vb=0.5, delay=200.0, residual=0.5)
    records = [outlier] + [make_record()] * (record_count - 1)
    assert check_peer_group(records) == [[]] * record_count


@pytest.mark.parametrize("delay, is_outlier", [(115.0, False), (122.0, True)])
def test_check_peer_group_scales_threshold_with_spread_of_peers(delay, is_outlier):
    """The median is 0 s and the MAD is 20 s, so four robust SDs are 118 s."""
    records = [make_record(delay=value) for value in (-20.0, -20.0, 0.0, 20.0, delay)]
    expected = [OutlyingStatistic("delay", is_above_median=True)] if is_outlier else []
    assert check_peer_group(records) == [[], [], [], [], expected]


def test_check_peer_group_finds_several_outliers_that_do_not_mask_each_other():
    records = [make_record(k1=3.0, vb=0.0), make_record(k1=3.0)] + [make_record()] * 3
    high_k1 = OutlyingStatistic("median K1", is_above_median=True)
    low_vb = OutlyingStatistic("median vB", is_above_median=False)
    assert check_peer_group(records) == [[high_k1, low_vb], [high_k1], [], [], []]


def test_check_peer_group_skips_only_statistic_that_is_missing():
    records = [make_record(k1=None, r1=None, vb=None, delay=delay) for delay in (0, 0, 0, 0, 60)]
    expected = OutlyingStatistic("delay", is_above_median=True)
    assert check_peer_group(records) == [[], [], [], [], [expected]]


@pytest.mark.parametrize("is_above_median, direction", [(True, "above"), (False, "below")])
def test_outlier_message_names_statistic_and_direction(is_above_median, direction):
    message = OutlyingStatistic("median K1", is_above_median).format_message()
    assert f"median K1 is far {direction}" in message
