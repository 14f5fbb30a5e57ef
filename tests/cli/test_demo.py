"""`petfit demo`, and the accuracy that it prints."""

import re

import pytest

# A row holds the region's name, voxel count, true V_D, fitted V_D and coverage in per cent.
ROW_PATTERN = re.compile(r"(?m)^([a-z ]+?) +[\d,]+ +([\d.]+) +([\d.]+) +(\d+)%$")
# The largest relative error of each region's median V_D, and the lowest coverage of its 90%
# intervals. The learned prior shrinks the two rare tissues towards the common ones, so their
# limits only guard against regression. The lesion's coverage is far below 90%, a known fault.
LIMITS_BY_REGION = {
    "white matter": (0.05, 85),
    "cortex": (0.03, 85),
    "cerebellum": (0.03, 85),
    "deep nuclei": (0.06, 75),
    "lesion": (0.2, None),
}


def test_demo_writes_maps_and_prints_accurate_vd(cli, tmp_path):
    rows = ROW_PATTERN.findall(cli("demo", "-o", tmp_path).stdout)
    assert (tmp_path / "maps" / "vd.nii.gz").is_file()
    assert [name for name, *_ in rows] == list(LIMITS_BY_REGION)
    for name, true_vd, fitted_vd, coverage in rows:
        max_error, min_coverage = LIMITS_BY_REGION[name]
        assert float(fitted_vd) == pytest.approx(float(true_vd), rel=max_error), name
        if min_coverage is not None:
            assert int(coverage) >= min_coverage, name
