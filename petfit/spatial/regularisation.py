"""The two stages of `--spatial`: wavelet denoising before the fit, and a Potts prior after it."""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct, field

from petfit.data.tacs import TacData
from petfit.domains.neighbours import GridNeighbours
from petfit.estimation.scan_parameters import ScanParameters
from petfit.models.noise.variance_profile import make_subspace_decomposition
from petfit.numerics.arrays import Array, Maps
from petfit.spatial.potts import apply_potts_prior
from petfit.spatial.wavelet_denoising import (
    MAX_NEIGHBOUR_DISTANCE,
    DenoisedComponents,
    denoise_tacs,
)


class SpatialSummary(Struct, frozen=True):
    """The hyperparameters that `--spatial` estimated, as they are stored in `run.json`."""

    noise_correlation: float  # between adjacent voxels
    # Each component's error SD after denoising, over that before.
    residual_error_ratios: list[float] = field(name="error_kept")
    potts_distance: int  # in voxels
    potts_strength: float  # in nats per neighbour


@dataclass(frozen=True)
class SpatialRegularisation:
    """A scan's denoised components, and the neighbour operator that the Potts prior needs."""

    usable_mask: Array  # selects, among all rows, the voxels that the other fields describe
    neighbours: GridNeighbours
    denoised: DenoisedComponents

    def update_order_maps(self, maps: Maps, outcome_name: str) -> SpatialSummary:
        """Apply the Potts prior to the model order maps in place, and return the hyperparameters.

        The order probabilities change, and with them the most probable order, its probability and
        the map `{outcome_name}_selected`.
        """
        rows = np.flatnonzero(self.usable_mask)
        # Order 0 has its own map, and only in a model that allows it.
        order_zero = maps.get("order_probabilities_0", np.zeros(len(self.usable_mask), np.float32))
        probabilities = np.column_stack([order_zero[rows], maps["order_probabilities"][rows]])
        potts = apply_potts_prior(probabilities, self.denoised, self.neighbours)

        is_fitted = np.isfinite(potts.probabilities).all(axis=1)
        rows = rows[is_fitted]
        probabilities = potts.probabilities[is_fitted]
        best_orders = probabilities.argmax(axis=1)
        order_zero[rows] = probabilities[:, 0]
        maps["order_probabilities"][rows] = probabilities[:, 1:]
        maps["model_order"][rows] = best_orders
        maps["model_probability"][rows] = probabilities.max(axis=1)
        selected_outcomes = maps[f"{outcome_name}_by_order"][rows, best_orders - 1]
        maps[f"{outcome_name}_selected"][rows] = (best_orders > 0) * selected_outcomes

        median_level = int(np.median(self.denoised.noise_reduction_levels))
        error_ratios = 1 / self.denoised.rescaling.factors[median_level]
        return SpatialSummary(
            noise_correlation=self.denoised.noise_correlation,
            residual_error_ratios=sorted(error_ratios.tolist()),
            potts_distance=potts.distance,
            potts_strength=potts.strength,
        )


def make_spatial_regularisation(
    tacs: TacData, scan_parameters: ScanParameters
) -> SpatialRegularisation:
    """Denoise the usable voxels of `tacs`, whose domain must have neighbours."""
    usable_mask = scan_parameters.usable_mask
    usable_tacs = tacs.values[np.ix_(usable_mask, scan_parameters.frame_mask)]
    neighbours = tacs.domain.make_neighbours(usable_mask, MAX_NEIGHBOUR_DISTANCE)
    decomposition = make_subspace_decomposition(
        scan_parameters.rate_grid.columns, scan_parameters.weights
    )
    denoised = denoise_tacs(usable_tacs, decomposition, neighbours)
    return SpatialRegularisation(usable_mask, neighbours, denoised)
