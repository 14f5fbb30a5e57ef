"""K1 and k2 to k6 from amplitudes and rates, for compartments that each exchange with the first.

With k3, k4 and k5, k6 in and out of the second and third, the response's Laplace transform H obeys

    K1 / H(s) = s + k2 / (1 + k3 / (s + k4) + k5 / (s + k6))

So k2 is the mean rate, weighted by phi; k4 and k6 are the zeros of sum(phi theta / (theta - k));
and k3 and k5 follow from the residues there. The two pairs are interchangeable, and are named so
that k4 < k6.
"""

import numpy as np

from petfit.models.parameters import MAX_ORDER, PHI, RATE
from petfit.numerics.arrays import Array, Maps

RATE_CONSTANT_DRAW_COUNT = 256  # estimates a 5% quantile to within 0.13 posterior SD
RATE_CONSTANT_NAMES = ("k1", "k2", "k3", "k4", "k5", "k6")
# The median and the 90% interval, as for the outcome, by the suffix of their map names.
_QUANTILE_LEVELS = {"_lower": 0.05, "": 0.5, "_upper": 0.95}
_MAP_NAMES = tuple(
    f"{name}{suffix}_by_order" for name in RATE_CONSTANT_NAMES for suffix in _QUANTILE_LEVELS
)


def compute_rate_constants(phi: Array, theta: Array) -> Array:
    """Convert amplitudes and ascending rates to K1, k2, k3 and so on, in the same units.

    `phi` and `theta` have shape (component_count, ...), and the result has shape
    (2 * component_count, ...).
    """
    flux = phi * theta
    k1 = phi.sum(axis=0)
    total_flux = flux.sum(axis=0)
    constants = [k1, total_flux / k1]
    for off_rate in _solve_off_rates(k1, flux, theta):
        derivative = np.sum(flux / np.maximum((theta - off_rate) ** 2, 1e-200), axis=0)
        on_rate = total_flux / (off_rate * derivative)
        constants += [on_rate, off_rate]
    return np.array(constants)


def _solve_off_rates(k1: Array, flux: Array, theta: Array) -> list[Array]:
    """Return k4 and k6, as far as they exist: the zeros in k of sum(flux / (theta - k))."""
    if len(theta) == 1:
        return []
    # The zeros solve a k = b for two components, and a k^2 - b k + c = 0 for three.
    a = flux.sum(axis=0)
    b = np.sum(flux * (theta.sum(axis=0) - theta), axis=0)
    if len(theta) == 2:
        return [b / a]
    c = k1 * theta.prod(axis=0)
    q = b + np.sqrt(np.maximum(b**2 - 4 * a * c, 0))  # this form avoids cancellation
    return [2 * c / q, q / (2 * a)]


def compute_rate_constant_quantiles(draws: Array, zero_rate_count: int) -> Maps:
    """Return the posterior median and 90% interval of each rate constant, keyed by map name.

    `draws` has shape (tac_count, MAX_ORDER, PARAMETER_ROWS, draw_count). Each result has one row
    for each TAC and one column for each order, and is NaN where the order lacks that constant.
    `zero_rate_count` is 1 with trapping, and otherwise 0.
    """
    tac_count = len(draws)
    shape = (len(RATE_CONSTANT_NAMES), len(_QUANTILE_LEVELS), tac_count, MAX_ORDER)
    quantiles = np.full(shape, np.nan)
    ranks = [round(level * draws.shape[-1] - 0.5) for level in _QUANTILE_LEVELS.values()]
    for count in range(1 + zero_rate_count, MAX_ORDER + 1):
        parameters = draws[:, count - 1].swapaxes(0, 1)
        # A trapping component is stored last, and the rates must ascend.
        phi = np.roll(parameters[PHI : PHI + count].astype(float), zero_rate_count, axis=0)
        theta = np.roll(parameters[RATE : RATE + count].astype(float), zero_rate_count, axis=0)
        constants = np.sort(compute_rate_constants(phi + 1e-30, theta), axis=-1)
        if zero_rate_count:
            # LOG_ZERO_RATE leaves k4 slightly positive.
            constants[RATE_CONSTANT_NAMES.index("k4")] = 0.0
        quantiles[: 2 * count, :, :, count - 1] = np.moveaxis(constants[..., ranks], -1, 1)
    maps = quantiles.reshape(len(_MAP_NAMES), tac_count, MAX_ORDER)[:, :, zero_rate_count:]
    return dict(zip(_MAP_NAMES, maps, strict=True))
