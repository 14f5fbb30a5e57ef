"""Detect common mistakes in preparing a blood input, by refitting the mean TAC under each.

The hypotheses are a missing metabolite correction, a missing or repeated decay correction, and an
offset between the clocks. A mistake that only lowers the input's tail fits as well as the truth,
since a slow compartment compensates for it. Only the late slope of the blood can reveal that one.
"""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, override

import numpy as np

from petfit.config.settings import MAX_DELAY_SECONDS
from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.data.series import Series
from petfit.diagnostics import Diagnostic, WarningCode
from petfit.errors import InputError
from petfit.estimation.mean_tac import (
    DELAY_SEARCH_RADIUS_SECONDS,
    estimate_delay,
    fit_mean_tac_at_delay,
)
from petfit.models.noise.log_variance import make_default_variance_model
from petfit.models.responses.convolution import Convolution
from petfit.models.responses.rate_grid import GRID_RATES
from petfit.numerics.arrays import Array
from petfit.preprocessing.decay import (
    DEFAULT_ISOTOPE,
    compute_frame_decay_factors,
    get_decay_constant,
)

# An alternative must divide the residual norm by this. On valid measured scans none exceeds 1.8.
_DECISIVE_RESIDUAL_RATIO = 2.2
# Valid scans have relative residual norms up to this, so no alternative is tried below it.
_ACCEPTABLE_RESIDUAL_NORM = 0.015
# The search for a clock offset moves the blood's peak in these steps over the start of the scan.
# It then takes longer steps, since later frames are longer and locate the peak less precisely.
_CLOCK_STEP_SECONDS = 40.0
_FINE_CLOCK_RANGE_SECONDS = 640.0
_MAX_CLOCK_RANGE_SECONDS = 3600.0
# Hill curves of the parent fraction, from a slowly to a quickly metabolised tracer: the half-time
# in seconds, and the plateau.
_TRIAL_PARENT_FRACTIONS = ((2400.0, 0.3), (900.0, 0.15), (400.0, 0.05))

# Slopes are of log activity, per second. Late in a scan, measured whole blood falls by at most 0.9%
# a minute and rises by under 0.2%. Beyond three times that fall, decay is the likelier cause.
_MIN_BLOOD_SLOPE = -0.025 / 60
_MAX_BLOOD_SLOPE = 0.012 / 60
# A decay correction must leave a slope above this. Measured parent plasma stays above -1.3%/min.
_MIN_CORRECTED_SLOPE = -0.018 / 60
# Whole blood whose slope is closer than this to the input's was derived from the input.
_MIN_SLOPE_DIFFERENCE = 0.003 / 60
# Blood is nearly level after this fraction of a scan, provided that the scan lasts this long.
_LATE_SCAN_FRACTION = 0.4
_MIN_SCAN_SECONDS = 2400.0

# Decay is not tested in a scan of more mean lifetimes, which uncorrected would end as pure noise.
_MAX_LIFETIME_COUNT = 12
# Tissue that falls more slowly than this fraction of the decay constant has been corrected.
_MIN_DECAY_CONSTANT_FRACTION = 0.6


class InputHypothesis(enum.Enum):
    """A mistake that may have been made in preparing the tissue or the blood."""

    METABOLITES_UNCORRECTED = enum.auto()
    TISSUE_DECAY_UNCORRECTED = enum.auto()
    TISSUE_DECAY_CORRECTED_TWICE = enum.auto()
    BLOOD_DECAY_CORRECTED_TWICE = enum.auto()


class HypothesisFit(NamedTuple):
    """How well the mean TAC is fitted once a hypothetical mistake has been undone."""

    hypothesis: InputHypothesis
    relative_residual_norm: float


class BetterInputHypothesis(Diagnostic, frozen=True):
    """The mean TAC fits decisively better if a mistake in the inputs is assumed."""

    code = WarningCode.INPUT_MISREAD
    relative_residual_norm: float  # with the inputs as they are
    alternatives: tuple[HypothesisFit, ...]  # the best first
    declared_isotope: str | None

    @override
    def describe(self) -> str:
        best, *others = self.alternatives
        sentences = [
            f"The mean curve is missed by {self.relative_residual_norm:.1%}, but by only "
            f"{best.relative_residual_norm:.1%} if {self._describe_mistake(best.hypothesis)}.",
            "The results are then wrong.",
            self._describe_correction(best.hypothesis),
        ]
        for other in others:
            sentences.append(f"It also fits if {self._describe_mistake(other.hypothesis)}.")
            sentences.append(self._describe_correction(other.hypothesis))
        return " ".join(sentences)

    def _describe_mistake(self, hypothesis: InputHypothesis) -> str:
        """Return a clause that states the mistake in the input that `hypothesis` assumes."""
        isotope = self.declared_isotope or DEFAULT_ISOTOPE
        match hypothesis:
            case InputHypothesis.METABOLITES_UNCORRECTED:
                return "the plasma still holds metabolites"
            case InputHypothesis.TISSUE_DECAY_UNCORRECTED:
                return f"the tissue was not corrected for the decay of {isotope}"
            case InputHypothesis.TISSUE_DECAY_CORRECTED_TWICE:
                return f"the tissue was corrected twice for the decay of {isotope}"
            case InputHypothesis.BLOOD_DECAY_CORRECTED_TWICE:
                return f"the blood was corrected twice for the decay of {isotope}"

    def _describe_correction(self, hypothesis: InputHypothesis) -> str:
        """Return a sentence that tells the user how to correct the mistake of `hypothesis`."""
        if hypothesis is InputHypothesis.METABOLITES_UNCORRECTED:
            return "Add a parent_fraction column beside the total plasma."
        if hypothesis is InputHypothesis.TISSUE_DECAY_UNCORRECTED:
            return f"Give {_format_decay_options('tissue', self.declared_isotope)}."
        return "Make sure that no option or sidecar asks for a correction that was made already."


class UncorrectedBloodDecay(Diagnostic, frozen=True):
    """The blood falls late in the scan as fast as it would without decay correction."""

    code = WarningCode.INPUT_MISREAD
    quantity: Literal["whole blood", "plasma"]
    log_slope: float  # per second
    uncorrected_data: Literal["blood", "both"]  # the value to advise for --not-decay-corrected
    declared_isotope: str | None

    @override
    def describe(self) -> str:
        isotope = self.declared_isotope or DEFAULT_ISOTOPE
        return (
            f"Late {self.quantity} falls by {-60 * self.log_slope:.1%} a minute, as it does when "
            f"it was not corrected for the decay of {isotope}. The results are then wrong. If so, "
            f"give {_format_decay_options(self.uncorrected_data, self.declared_isotope)}."
        )


class ClockMismatch(Diagnostic, frozen=True):
    """The delay that fits best is far from the one that the user declared."""

    code = WarningCode.INPUT_MISREAD
    delay: float  # the best, in seconds

    @override
    def describe(self) -> str:
        return f"The tissue and the blood are {_describe_clock_offset(self.delay)}"


def _format_decay_options(uncorrected_data: str, declared_isotope: str | None) -> str:
    """Return the command-line options that make petfit correct `uncorrected_data` for decay."""
    options = f"--not-decay-corrected {uncorrected_data}"
    return options if declared_isotope else f"{options} --isotope {DEFAULT_ISOTOPE}"


def _describe_clock_offset(delay: float) -> str:
    """Complete the sentence "the tissue and the blood are", and add the advice."""
    direction = "earlier" if delay < 0 else "later"
    text = (
        f"more than {DELAY_SEARCH_RADIUS_SECONDS:g} s apart: the blood's clock fits best "
        f"{abs(delay):.0f} s {direction}. Count both from the same time zero, and check the time "
        "units."
    )
    if abs(delay) <= MAX_DELAY_SECONDS:
        text += f" If they are right, give --delay {delay:.0f}."
    return text


@dataclass(frozen=True)
class InputHypothesisTester:
    """A scan's mean TAC and blood input, with the statistics by which hypotheses are compared."""

    mean_tac: Array
    frames: Frames
    input_function: InputFunction
    delay: float  # the best within DELAY_SEARCH_RADIUS_SECONDS
    isotope: str | None  # if it was declared

    @property
    def decay_constant(self) -> float:
        """The decay constant of the declared or else the default isotope, per second."""
        return get_decay_constant(self.isotope or DEFAULT_ISOTOPE)

    def compute_residual_norm(
        self, tissue_factors: Array | float = 1.0, input_function: InputFunction | None = None
    ) -> float:
        """Return the relative residual norm of a spectral fit of the mean TAC.

        The TAC is first multiplied by `tissue_factors`, one for each frame. `input_function`
        replaces the scan's, if it is given.
        """
        tac = self.mean_tac * tissue_factors
        input_function = input_function or self.input_function
        weights = make_default_variance_model(self.frames).compute_weights(tac)
        convolution = Convolution(input_function.tracer, GRID_RATES)
        return fit_mean_tac_at_delay(
            tac, weights, self.frames, convolution, input_function, self.delay
        ).relative_residual_norm

    def estimate_late_slope(self, series: Series | None) -> float:
        """Return the slope per second of the logarithm of `series`, late in the scan.

        The result is NaN if there is no series, it is not positive, or the scan is too short.
        """
        scan_end = self.frames.end[-1]
        if series is None or scan_end < _MIN_SCAN_SECONDS:
            return np.nan
        times = np.linspace(_LATE_SCAN_FRACTION * scan_end, scan_end, 8)
        values = series.interpolate(times)
        if not np.all(values > 0):
            return np.nan
        return float(np.polyfit(times, np.log(values), 1)[0])

    def estimate_whole_blood_slope(self) -> float:
        """Return the late slope of whole blood, or NaN if that was not measured independently."""
        whole_blood_slope = self.estimate_late_slope(self.input_function.whole_blood)
        tracer_slope = self.estimate_late_slope(self.input_function.tracer)
        is_independent = abs(whole_blood_slope - tracer_slope) > _MIN_SLOPE_DIFFERENCE
        return whole_blood_slope if is_independent else np.nan


def check_input_hypotheses(
    tester: InputHypothesisTester, declared_delay: float | None
) -> list[Diagnostic]:
    """Warn if a mistake in the clocks, decay or metabolite correction explains the data better.

    `declared_delay` is the user's delay in seconds, or None if the delay is estimated.

    Raises:
        InputError: The clocks of tissue and blood differ, and no delay was declared.
    """
    residual_norm = tester.compute_residual_norm()
    is_fit_poor = residual_norm > _ACCEPTABLE_RESIDUAL_NORM
    alternatives = list(_fit_alternatives(tester)) if is_fit_poor else []
    alternatives.sort(key=lambda fit: fit.relative_residual_norm)
    decisive_norm = residual_norm / _DECISIVE_RESIDUAL_RATIO

    expected_delay = declared_delay or 0.0
    is_at_search_limit = abs(tester.delay - expected_delay) >= DELAY_SEARCH_RADIUS_SECONDS
    if is_fit_poor or is_at_search_limit:
        best_norm = min([decisive_norm, *(fit.relative_residual_norm for fit in alternatives)])
        max_norm = np.inf if is_at_search_limit else best_norm
        delay = _find_clock_offset(tester, expected_delay, max_norm)
        if delay is not None:
            if declared_delay is None:
                raise InputError(f"the tissue and the blood are {_describe_clock_offset(delay)}")
            return [ClockMismatch(delay)]

    decisive = tuple(fit for fit in alternatives if fit.relative_residual_norm < decisive_norm)
    if decisive:
        return [BetterInputHypothesis(residual_norm, decisive, tester.isotope)]
    return _check_blood_decay(tester, residual_norm)


def _fit_alternatives(tester: InputHypothesisTester) -> Iterator[HypothesisFit]:
    """Refit the mean TAC under each hypothesis that the data do not already rule out."""
    input_function = tester.input_function
    if input_function.parent_fraction is None:
        residual_norms = [
            tester.compute_residual_norm(
                input_function=_apply_parent_fraction(input_function, half_time, plateau)
            )
            for half_time, plateau in _TRIAL_PARENT_FRACTIONS
        ]
        yield HypothesisFit(InputHypothesis.METABOLITES_UNCORRECTED, min(residual_norms))

    decay_constant = tester.decay_constant
    if decay_constant * tester.frames.end[-1] > _MAX_LIFETIME_COUNT:
        return
    decay_factors = compute_frame_decay_factors(tester.frames, decay_constant)
    tissue_slope = tester.estimate_late_slope(Series(tester.frames.time, tester.mean_tac))
    if np.isnan(tissue_slope) or tissue_slope <= -_MIN_DECAY_CONSTANT_FRACTION * decay_constant:
        residual_norm = tester.compute_residual_norm(decay_factors)
        yield HypothesisFit(InputHypothesis.TISSUE_DECAY_UNCORRECTED, residual_norm)

    residual_norm = tester.compute_residual_norm(1 / decay_factors)
    yield HypothesisFit(InputHypothesis.TISSUE_DECAY_CORRECTED_TWICE, residual_norm)

    if (
        tester.estimate_whole_blood_slope() > _MAX_BLOOD_SLOPE
        or tester.estimate_late_slope(input_function.tracer) > 0
    ):
        corrected_once = _apply_exponential(input_function, -decay_constant)
        residual_norm = tester.compute_residual_norm(input_function=corrected_once)
        yield HypothesisFit(InputHypothesis.BLOOD_DECAY_CORRECTED_TWICE, residual_norm)


def _check_blood_decay(tester: InputHypothesisTester, residual_norm: float) -> list[Diagnostic]:
    """Warn if the blood's late slope is implausible, and decay correction would make it plausible.

    Whole blood is nearly level. Plasma may fall, but not as fast as the isotope decays.
    """
    decay_constant = tester.decay_constant
    quantity: Literal["whole blood", "plasma"] = "whole blood"
    slope = tester.estimate_whole_blood_slope()
    min_slope = _MIN_BLOOD_SLOPE
    if np.isnan(slope):
        quantity = "plasma"
        slope = tester.estimate_late_slope(tester.input_function.tracer)
        min_slope = min(-decay_constant, _MIN_BLOOD_SLOPE)
    if not (slope < min_slope and _MIN_CORRECTED_SLOPE < slope + decay_constant < _MAX_BLOOD_SLOPE):
        return []
    # If correcting only the blood worsens the fit decisively, the tissue is uncorrected too.
    corrected = _apply_exponential(tester.input_function, decay_constant)
    max_norm = max(_DECISIVE_RESIDUAL_RATIO * residual_norm, _ACCEPTABLE_RESIDUAL_NORM)
    is_blood_only = tester.compute_residual_norm(input_function=corrected) < max_norm
    return [
        UncorrectedBloodDecay(
            quantity=quantity,
            log_slope=slope,
            uncorrected_data="blood" if is_blood_only else "both",
            declared_isotope=tester.isotope,
        )
    ]


def _find_clock_offset(
    tester: InputHypothesisTester, expected_delay: float, max_residual_norm: float
) -> float | None:
    """Search the scan for a delay, in seconds, beyond the search radius around `expected_delay`.

    Return None if the best delay is within that radius or fits worse than `max_residual_norm`. If
    that norm is infinite, the best delay is always returned.
    """
    mean_tac = tester.mean_tac
    frames = tester.frames
    input_function = tester.input_function
    weights = make_default_variance_model(frames).compute_weights(mean_tac)
    convolution = Convolution(input_function.tracer, GRID_RATES)

    def compute_residual_norm(delay: float) -> float:
        fit = fit_mean_tac_at_delay(mean_tac, weights, frames, convolution, input_function, delay)
        return fit.relative_residual_norm

    # Only a peak that lies within the frames can locate the blood in time.
    search_range = min(_MAX_CLOCK_RANGE_SECONDS, frames.end[-1] - frames.start[0])
    peak_offsets = np.append(
        np.arange(0, _FINE_CLOCK_RANGE_SECONDS, _CLOCK_STEP_SECONDS),
        np.arange(_FINE_CLOCK_RANGE_SECONDS, search_range, DELAY_SEARCH_RADIUS_SECONDS),
    )
    peak_times = frames.start[0] + peak_offsets[peak_offsets < search_range]
    coarse_delay = min(peak_times - input_function.peak_time, key=compute_residual_norm)
    if not np.isfinite(max_residual_norm):
        return estimate_delay(mean_tac, frames, input_function, weights, coarse_delay)
    if abs(coarse_delay - expected_delay) < DELAY_SEARCH_RADIUS_SECONDS - _CLOCK_STEP_SECONDS:
        return None
    delay = estimate_delay(mean_tac, frames, input_function, weights, coarse_delay)
    if abs(delay - expected_delay) < DELAY_SEARCH_RADIUS_SECONDS:
        return None
    return None if compute_residual_norm(delay) > max_residual_norm else delay


def _scale_series(series: Series, compute_factor: Callable[[Array], Array]) -> Series:
    """Multiply `series` by a function of time, which is clipped to the day after the injection."""
    return Series(series.time, series.value * compute_factor(np.clip(series.time, 0, 86400)))


def _apply_exponential(input_function: InputFunction, rate: float) -> InputFunction:
    """Multiply both the tracer and the whole blood by exp(`rate` t), with t in seconds."""

    def scale(series: Series) -> Series:
        return _scale_series(series, lambda time: np.exp(rate * time))

    assert input_function.whole_blood is not None
    return replace(
        input_function,
        tracer=scale(input_function.tracer),
        whole_blood=scale(input_function.whole_blood),
    )


def _apply_parent_fraction(
    input_function: InputFunction, half_time: float, plateau: float
) -> InputFunction:
    """Multiply the tracer by a Hill curve that falls from 1 to `plateau`."""
    tracer = _scale_series(
        input_function.tracer,
        lambda time: plateau + (1 - plateau) / (1 + (time / half_time) ** 1.5),
    )
    return replace(input_function, tracer=tracer)
