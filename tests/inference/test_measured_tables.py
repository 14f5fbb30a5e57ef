"""The sensitivity of V_D to frame weights and scan length, in the PBR28 test-retest study."""

import numpy as np
import pytest

from scripts import stability


@pytest.fixture(scope="module")
def unweighted_scans(shared, tmp_path_factory):
    return stability.write_pbr28_scans(shared, tmp_path_factory.mktemp("unweighted"), False)


@pytest.fixture(scope="module")
def weighted_scans(shared, tmp_path_factory):
    return stability.write_pbr28_scans(shared, tmp_path_factory.mktemp("weighted"), True)


@pytest.fixture(scope="module")
def estimates_by_weighting(unweighted_scans, weighted_scans):
    """The estimates with no weights, with the isotope's decay, and with the study's weights."""
    return list(stability.fit_weightings(unweighted_scans, weighted_scans).values())


def test_vd_is_insensitive_to_frame_weights(weighted_scans, estimates_by_weighting):
    vd_by_weighting = np.array([estimates.vd for estimates in estimates_by_weighting])
    assert np.quantile(vd_by_weighting.max(axis=0) / vd_by_weighting.min(axis=0), 0.95) < 1.15
    least_squares_vd = stability.estimate_least_squares_vd(
        weighted_scans, estimates_by_weighting[2]
    )
    for estimates in estimates_by_weighting:
        assert stability.compute_retest_variability(estimates.vd) <= 17.5
        assert estimates.half_width <= 20
        assert estimates.is_covered(vd_by_weighting).mean(axis=1).min() >= 0.9
        assert 0.95 <= np.median(estimates.vd / least_squares_vd) <= 1.15


def test_60_minute_scan_covers_vd_of_full_scan(unweighted_scans, estimates_by_weighting):
    full_scan_vd = estimates_by_weighting[0].vd
    estimates = stability.estimate_vd(unweighted_scans, end_time=3600)
    assert np.median(estimates.vd / full_scan_vd) == pytest.approx(1, abs=0.1)
    assert estimates.is_covered(full_scan_vd).mean() >= 0.8
    assert estimates.half_width <= 30


def test_30_minute_scan_covers_vd_of_full_scan_or_is_flagged(
    unweighted_scans, estimates_by_weighting
):
    estimates = stability.estimate_vd(unweighted_scans[:5], end_time=1800)
    full_scan_vd = estimates_by_weighting[0].vd[: len(estimates.vd)]
    assert np.all(estimates.is_covered(full_scan_vd) | (estimates.flags > 0))
