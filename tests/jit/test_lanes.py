"""The compiled lane operations, against their definitions in numpy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from petfit.jit import lanes
from petfit.jit.compiler import entry_point
from petfit.jit.lanes import LANES, view_rows

VALUES = arrays(np.float32, LANES, elements=st.floats(-64, 64, width=32, allow_subnormal=False))


def apply_all_operations(first, second, results):
    a = view_rows(first)[0]
    b = view_rows(second)[0]
    rows = view_rows(results)
    magnitude = lanes.maximum(a, 0.0 - a) + 0.5
    rows[0] = lanes.minimum(a, b)
    rows[1] = lanes.sqrt(magnitude)
    rows[2] = lanes.floor(a)
    rows[3] = lanes.exponent(magnitude)
    rows[4] = lanes.mantissa(magnitude)
    rows[5] = lanes.power_of_two(lanes.floor(b))
    rows[6] = lanes.where((a < b) & (b >= 1), a, 2.0)
    rows[7] = lanes.reduce_max(a)
    rows[8] = lanes.reduce_sum(lanes.floor(a) * lanes.get_lane_indices())
    rows[9] = 1.0 if lanes.reduce_any(a > b) else 0.0
    # Lanes are values, so an augmented assignment must leave an alias unchanged.
    alias = a
    a /= magnitude
    rows[10] = a
    lanes.skip_rows(rows, 9)[2] = alias


apply_all_operations_compiled = entry_point(apply_all_operations)


@given(VALUES, VALUES)
def test_compiled_lane_operations_match_numpy(first, second):
    expected, actual = np.zeros((2, 12, LANES), np.float32)
    apply_all_operations(first, second, expected)
    apply_all_operations_compiled(first, second, actual)
    np.testing.assert_allclose(actual, expected, rtol=2e-7)
