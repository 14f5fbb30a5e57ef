"""A value with its two kinds of error."""

from typing import NamedTuple

import numpy as np

from petfit.numerics.arrays import Array


class Estimate(NamedTuple):
    """An outcome for each voxel or region, with standard deviations in the outcome's unit.

    The independent error differs between rows and averages out. The shared error, which comes from
    the input function and the model discrepancy, moves all the rows of a scan together.
    """

    value: Array
    independent_sd: Array
    shared_sd: Array

    @property
    def sd(self) -> Array:
        """The total standard deviation."""
        return np.hypot(self.independent_sd, self.shared_sd)

    @property
    def relative_independent_sd(self) -> Array:
        """The independent SD as a fraction of the value."""
        return self.independent_sd / self.value

    @property
    def relative_shared_sd(self) -> Array:
        """The shared SD as a fraction of the value."""
        return self.shared_sd / self.value

    def select(self, indices: Array | list[int]) -> Estimate:
        """Return the rows at `indices`."""
        return Estimate(self.value[indices], self.independent_sd[indices], self.shared_sd[indices])

    def scale_errors(self, factor: Array | float) -> Estimate:
        """Return the same values with both SDs multiplied by `factor`."""
        return Estimate(self.value, factor * self.independent_sd, factor * self.shared_sd)
