"""The `spatial` option on correlated noise, on invalid voxels and on data that are no image."""

import numpy as np
import pytest

from petfit import InputError
from petfit.qc.flags import Flag
from tests import studies

TAC, VD = studies.solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)


def test_spatial_does_not_narrow_intervals_by_averaging_identical_noise():
    one_slice = studies.add_noise(TAC, 0.1, 300).reshape(20, 15, 1, -1)
    options = {"spatial": True, "prior": "standard"}
    single = studies.fit_with_blood(one_slice, **options)
    repeated = studies.fit_with_blood(np.repeat(one_slice, 4, axis=2), **options)
    assert np.median(repeated.vd_sd) > 0.7 * np.median(single.vd_sd)


def test_spatial_does_not_spread_nan_or_outlier():
    image = studies.add_noise(TAC, 0.1, 512).reshape(8, 8, 8, -1)
    image[2, 2, 2] = np.nan
    image[5, 5, 5, 25] = 100 * TAC.max()
    result = studies.fit_with_blood(image, spatial=True, null_order="blood")
    assert np.isnan(result.vd[2, 2, 2])
    assert result.flags[2, 2, 2] == Flag.BAD_DATA
    assert result.model_order[2, 2, 2] == 0
    assert np.nanmax(np.abs(result.vd / VD - 1)) < 0.15


@pytest.mark.parametrize("shape, cause", [((300,), "no neighbours"), ((9, 9), "200 voxels")])
def test_spatial_rejects_table_and_small_image(shape, cause):
    tac, _ = studies.solve_ode(0.3, 0.1)
    activity = studies.add_noise(tac, 0.1, np.prod(shape)).reshape(*shape, -1)
    with pytest.raises(InputError, match=cause):
        studies.fit_with_blood(activity, spatial=True)
