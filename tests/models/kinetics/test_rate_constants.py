"""The conversion of amplitudes and rates to the rate constants K1 to k6."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from petfit.models.kinetics.rate_constants import compute_rate_constants
from tests import studies


@given(st.lists(st.floats(0.01, 1), min_size=6, max_size=6), st.integers(1, 3))
def test_compute_rate_constants_inverts_eigendecomposition(constants, order):
    k1, k2, k3, k4, k5, k6 = constants
    assume(k6 > 1.1 * k4)
    outflow = k2 + sum([k3, k5][: order - 1])
    matrix = np.array([[outflow, -k4, -k6], [-k3, k4, 0], [-k5, 0, k6]])[:order, :order]
    theta, vectors = np.linalg.eig(matrix)
    phi = vectors.sum(axis=0) * np.linalg.solve(vectors, [k1, 0, 0][:order])
    sorted_indices = np.argsort(theta)
    actual = compute_rate_constants(phi[sorted_indices], theta[sorted_indices])
    np.testing.assert_allclose(actual, constants[: 2 * order], rtol=1e-6)


def test_posterior_covers_true_rate_constants():
    tac = studies.solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)[0]
    maps = studies.fit_with_blood(tac, rate_constants=True).maps
    noisy_maps = studies.fit_with_blood(studies.add_noise(tac, 0.01, 100), rate_constants=True).maps
    for name, expected in {"k1": 0.3, "k2": 0.15, "k3": 0.06, "k4": 0.04}.items():
        # Each is within 0.1% on average, with an SD of up to 0.08% over seeds.
        assert maps[f"{name}_by_order"][1] == pytest.approx(expected, rel=0.005)
        lower = noisy_maps[f"{name}_lower_by_order"][:, 1]
        upper = noisy_maps[f"{name}_upper_by_order"][:, 1]
        coverage = np.mean((lower < expected) & (expected < upper))
        assert coverage > 0.78  # four standard errors below 90%
    assert np.isnan(maps["k5_by_order"][:2]).all()
    assert maps["k5_by_order"][2] > 0
