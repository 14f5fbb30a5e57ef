"""The reference-tissue models, whose input is a virtual plasma curve (see `virtual_input.py`).

Against that input the reference has a volume of distribution of 1. So a tissue's V_D is the ratio
of volumes, DVR = 1 + BP_ND, and its Ki is the slope of the reference Patlak plot.
"""

from typing import override

import numpy as np

from petfit.models.kinetics.base import Quantity
from petfit.models.kinetics.reversible import Reversible
from petfit.models.kinetics.trapping import Trapping
from petfit.numerics.arrays import Array

BINDING = Quantity(
    name="bp",
    symbol="BP_ND",
    bids_name="BPND",
    unit="unitless",
    description="the binding potential",
)
R1 = Quantity(
    name="r1",
    symbol="R_1",
    bids_name="R1",
    unit="unitless",
    description="the rate of delivery over the reference's",
)
_INPUT_DESCRIPTION = "a reference tissue as the input"


class ReferenceReversible(Reversible):
    """One to three reversible tissues against a reference. The outcome is BP_ND = DVR - 1."""

    outcome = BINDING
    outcome_offset = -1.0
    averages = (R1,)
    bids_label = "BMAref"
    linear_methods = ("srtm", "srtm2", "mrtm2", "logan")
    uses_reference = True
    input_description = _INPUT_DESCRIPTION

    @override
    def compute_reference_contrast(self, outcome: Array, r1: Array) -> Array:
        return np.abs(np.log((outcome + 1e-3) / (r1 + 1e-3)))


class ReferenceTrapping(Trapping):
    """Irreversible trapping against a reference. The outcome is the relative influx rate Ki."""

    outcome = Quantity(
        name="ki",
        symbol="K_i",
        bids_name="Ki",
        unit="1/min",
        description="the influx rate against the reference",
    )
    reversible_outcome = BINDING
    averages = (R1,)
    bids_label = "BMArefirr"
    uses_reference = True
    input_description = _INPUT_DESCRIPTION
