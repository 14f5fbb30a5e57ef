"""The linear and graphical methods of one scan, behind one interface for either kind of input."""

from abc import ABC, abstractmethod
from typing import override

import numpy as np

from petfit.config.settings import Settings
from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.numerics.arrays import Array, Maps
from petfit.point_estimates.graphical import choose_start_time, select_late_frames
from petfit.point_estimates.plasma import (
    fit_plasma_methods,
    make_graphical_design,
    make_spectral_design,
)
from petfit.point_estimates.reference import ReferenceMethods, estimate_k2_prime


class LinearEstimator(ABC):
    """Estimates the kinetic model's outcome by each of its `linear_methods`."""

    def __init__(
        self, frames: Frames, input_tac: Array, mean_tac: Array, settings: Settings
    ) -> None:
        """Choose t* from the scan's `mean_tac` and the input's frame values, `input_tac`.

        Raises:
            InputError: Fewer than three frames follow t*.
        """
        self.start_time = choose_start_time(mean_tac, input_tac, frames, settings)  # t*, in seconds
        self.k2_prime: dict[str, float] = {}  # per minute, for each family of methods that uses one
        self._frames = frames
        self._late_mask = select_late_frames(frames, self.start_time)
        self._methods = settings.model.linear_methods

    @abstractmethod
    def estimate(
        self, tacs: Array, delay: float, weights: Array, rate_range: tuple[float, float]
    ) -> Maps:
        """Return the outcome of each TAC by each method, keyed by the method's name.

        Args:
            tacs: Shape (row_count, frame_count).
            delay: Of the input, in seconds.
            weights: Each frame's inverse relative variance.
            rate_range: The lowest and highest rate of spectral analysis, per minute.
        """


class PlasmaLinearEstimator(LinearEstimator):
    """Spectral analysis, Logan's plot, MA1 and Patlak's plot, against a plasma input."""

    def __init__(
        self,
        frames: Frames,
        input_function: InputFunction,
        mean_tac: Array,
        delay: float,
        settings: Settings,
    ) -> None:
        """`mean_tac` is the scan's, and `delay` is the input's in seconds."""
        plasma_tac = input_function.tracer.compute_frame_values(frames, delay)
        super().__init__(frames, plasma_tac, mean_tac, settings)
        self._input_function = input_function
        self._fits_vb = settings.model.likelihood.blood_volume
        # A fixed vB has been subtracted from the TACs already.
        self._graphical_vb = settings.graphical_vb if settings.fixed_vb is None else 0.0

    @override
    def estimate(
        self, tacs: Array, delay: float, weights: Array, rate_range: tuple[float, float]
    ) -> Maps:
        spectral = make_spectral_design(
            self._frames, self._input_function, delay, weights, rate_range, self._fits_vb
        )
        graphical = make_graphical_design(
            self._frames, self._input_function, delay, weights, self._late_mask, self._graphical_vb
        )
        return fit_plasma_methods(spectral, graphical, tacs, self._methods)


class ReferenceLinearEstimator(LinearEstimator):
    """SRTM, SRTM2, MRTM2 and the reference Logan and Patlak plots."""

    def __init__(
        self,
        frames: Frames,
        reference_tac: Array,
        sample_tacs: Array,
        mean_tac: Array,
        settings: Settings,
    ) -> None:
        """k2' is estimated from `sample_tacs`, of shape (row_count, frame_count), unless given."""
        super().__init__(frames, reference_tac, mean_tac, settings)
        estimates = estimate_k2_prime(reference_tac, sample_tacs, frames, settings)
        self.k2_prime = {"srtm": estimates.srtm, "mrtm": estimates.mrtm}
        self._reference_tac = reference_tac

    @override
    def estimate(
        self, tacs: Array, delay: float, weights: Array, rate_range: tuple[float, float]
    ) -> Maps:
        methods = ReferenceMethods(self._frames, self._reference_tac, weights)
        estimators = {
            "srtm": lambda: methods.fit_srtm(tacs).bp,
            "srtm2": lambda: methods.fit_srtm2(tacs, self.k2_prime["srtm"]).bp,
            "mrtm2": lambda: methods.fit_mrtm2(tacs, self.k2_prime["mrtm"]),
            "logan": lambda: methods.fit_logan(tacs, self.k2_prime["mrtm"], self._late_mask),
            "patlak": lambda: methods.fit_patlak(tacs, self._late_mask),
        }
        with np.errstate(all="ignore"):
            return {name: estimators[name]() for name in self._methods}
