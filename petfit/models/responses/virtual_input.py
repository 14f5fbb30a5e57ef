"""The virtual input u: the plasma curve that would give a reference tissue its measured TAC C.

Inverting the two-tissue model, with the reference's volume of distribution set to 1, gives

    u = (1 + k3 / k4) (C + C' / k2 - k3 exp(-(k3 + k4) t) conv C)

A noisy u may be negative in places. It is not clipped, since the tissues' convolution averages that
noise out again.
"""

from typing import NamedTuple

import numpy as np

from petfit.data.series import Series
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array


class ReferenceKinetics(NamedTuple):
    """A reference tissue's rate constants, per minute. With one tissue, k3 is 0."""

    k2: float
    k3: float = 0.0
    k4: float = 1.0

    @property
    def k1(self) -> float:
        """The reference's K1 against its virtual input, which makes its volume equal to 1."""
        return self.k2 / (1 + self.k3 / self.k4)


def compute_virtual_inputs(
    time: Array, activity: Array, slope: Array, kinetics: list[ReferenceKinetics]
) -> list[Series]:
    """Return the virtual input that a reference's curve implies under each of `kinetics`.

    The curve has the values `activity`, and the derivative `slope` per second, at `time` seconds.
    """
    k2, k3, k4 = np.array(kinetics).T
    second_tissue = k3 * Convolution(Series(time, activity), k3 + k4).evaluate(time)
    inputs = (1 + k3 / k4) * (activity[:, None] + 60 * slope[:, None] / k2 - second_tissue)
    return [Series(time, values) for values in inputs.T]
