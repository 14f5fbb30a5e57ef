"""Blood processing from end to end: from converted recordings to the input function."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from petfit.config.input_options import InputOptions
from petfit.data.acquisition import Acquisition
from petfit.data.input_function import InputFunction
from petfit.data.recording import BloodQuantity, Recording
from petfit.data.series import Series
from petfit.diagnostics import ProcessingLog
from petfit.errors import InputError, prefix_errors
from petfit.preprocessing.blood.cleaning import clean_recording
from petfit.preprocessing.blood.conversion import get_recordings_unit
from petfit.preprocessing.blood.coverage import (
    RequiredCoverage,
    extrapolate_to_scan,
    validate_peak_sampled,
)
from petfit.preprocessing.blood.dispersion import correct_dispersion, has_dense_stretch
from petfit.preprocessing.blood.gaps import check_gaps, interpolate_gaps, validate_gaps
from petfit.preprocessing.blood.injection_time import estimate_injection_time
from petfit.preprocessing.blood.merging import (
    BloodCurves,
    complete_plasma,
    complete_whole_blood,
    merge_recordings,
)
from petfit.preprocessing.blood.parent_fraction import fit_parent_fraction
from petfit.preprocessing.blood.uncertainty import estimate_input_uncertainty


def process_blood(
    recordings: list[Recording],
    acquisition: Acquisition,
    options: InputOptions,
    smooth_parent_fraction: bool,
    log: ProcessingLog,
) -> InputFunction:
    """Clean and merge `recordings`, correct them for metabolites, and extend them over the scan.

    If there is a parent fraction, plasma is taken as total plasma. Otherwise it is taken as parent
    tracer.

    Args:
        recordings: In the tissue's unit and decay-corrected, with times on the files' clock.
        acquisition: Gives the end of the scan and any declared time of injection.
        options: Gives the dispersion constant, and whether long gaps are allowed.
        smooth_parent_fraction: Whether to fit a curve to the parent fraction, or to interpolate
            its samples linearly.
        log: Receives the steps and warnings.

    Returns:
        The input function, with times in seconds from the injection.

    Raises:
        InputError: The samples are inconsistent, or do not cover the peak or the scan.
    """
    cleaned = [_clean_and_correct(recording, log) for recording in recordings]
    with prefix_errors(" and ".join(recording.name for recording in recordings)):
        if options.dispersion:
            cleaned = correct_dispersion(cleaned, options.dispersion, log)
        curves = merge_recordings(cleaned, log)
        coverage = _find_required_coverage(curves, acquisition, options)
        injection_time = coverage.injection_time
        curves = {
            quantity: Series(series.time - injection_time, series.value)
            for quantity, series in curves.items()
        }
        with _explain_time_origin(injection_time, log):
            input_function = _make_input_function(curves, coverage, smooth_parent_fraction, log)
    return replace(input_function, declared_unit=get_recordings_unit(recordings))


def _clean_and_correct(recording: Recording, log: ProcessingLog) -> BloodCurves:
    """Clean `recording`, and correct it for the dispersion that its sidecar declares."""
    with prefix_errors(recording.name):
        curves = clean_recording(recording, log)
        # Manual samples may inherit the autosampler's constant, and are left as they are.
        if recording.dispersion_seconds and has_dense_stretch(curves):
            return correct_dispersion([curves], recording.dispersion_seconds, log)[0]
    return curves


def _find_required_coverage(
    curves: BloodCurves, acquisition: Acquisition, options: InputOptions
) -> RequiredCoverage:
    """Return the period from the injection to the scan's end. `curves` are on the files' clock."""
    injection_time = estimate_injection_time(curves, acquisition.injection_start)
    scan_end = acquisition.frames.scan_end
    if injection_time >= scan_end:
        raise InputError(
            f"the tracer arrives in the blood at about {injection_time:.0f} s, after the scan's "
            f"end at {scan_end:g} s. Count both from the same time zero."
        )
    return RequiredCoverage(scan_end - injection_time, injection_time, options.extend_blood)


@contextmanager
def _explain_time_origin(injection_time: float, log: ProcessingLog) -> Iterator[None]:
    """Say in the log, and in any InputError of the block, that times count from the injection."""
    if not injection_time:
        yield
        return
    origin = f"from the injection, at {injection_time:g} s on the files' clock."
    log.add_step(f"From here on, times count {origin}")
    try:
        yield
    except InputError as error:
        raise InputError(f"{error.cause} These times count {origin}", error.remedy) from None


def _make_input_function(
    curves: BloodCurves,
    coverage: RequiredCoverage,
    smooth_parent_fraction: bool,
    log: ProcessingLog,
) -> InputFunction:
    """Make the input function from merged `curves`, whose times count from the injection."""
    if BloodQuantity.INPUT in curves:
        quantity = BloodQuantity.INPUT
        samples = curves[quantity]
        fraction_samples = None
    else:
        quantity = BloodQuantity.PLASMA
        samples = complete_plasma(curves, log)
        fraction_samples = curves.get(BloodQuantity.PARENT_FRACTION)
    plasma = _make_plasma_curve(quantity, samples, coverage, log)
    # A metabolite-corrected input stands in for total plasma only if the latter was not measured.
    is_corrected = quantity == BloodQuantity.INPUT
    total_plasma = curves.get(BloodQuantity.PLASMA, plasma) if is_corrected else plasma
    whole_blood = _make_whole_blood_curve(curves, total_plasma, coverage, log)

    if fraction_samples is None:
        log.add_step(f"{quantity.capitalize()} is used as it is, as parent tracer in plasma.")
        parent_fraction = None
        tracer = plasma
    else:
        parent_fraction = fit_parent_fraction(
            fraction_samples,
            coverage.scan_end,
            smooth=smooth_parent_fraction,
            allow_long_gaps=coverage.allows_long_gaps,
            log=log,
        )
        tracer = _apply_parent_fraction(plasma, parent_fraction)
    uncertainty = estimate_input_uncertainty(samples, fraction_samples, tracer, coverage.scan_end)
    return InputFunction(
        tracer=tracer,
        whole_blood=whole_blood,
        uncertainty=uncertainty,
        time_origin=coverage.injection_time,
        parent_fraction=parent_fraction,
    )


def _make_plasma_curve(
    quantity: BloodQuantity, samples: Series, coverage: RequiredCoverage, log: ProcessingLog
) -> Series:
    """Validate the `samples` of plasma or of the input, and extend them over the scan."""
    validate_peak_sampled(quantity, samples)
    if not coverage.allows_long_gaps:
        validate_gaps(quantity, samples, coverage.scan_end)
    log.add_diagnostics(*check_gaps(quantity, samples, coverage.scan_end))
    return interpolate_gaps(extrapolate_to_scan(quantity, samples, coverage, log))


def _make_whole_blood_curve(
    curves: BloodCurves, total_plasma: Series, coverage: RequiredCoverage, log: ProcessingLog
) -> Series:
    """Complete the samples of whole blood from `total_plasma`, and extend them over the scan."""
    samples = complete_whole_blood(curves.get(BloodQuantity.WHOLE_BLOOD), total_plasma, log)
    # Whole blood enters the model only through vB, so a long extrapolation is acceptable.
    coverage = coverage._replace(allows_long_gaps=True)
    return interpolate_gaps(extrapolate_to_scan(BloodQuantity.WHOLE_BLOOD, samples, coverage, log))


def _apply_parent_fraction(plasma: Series, parent_fraction: Series) -> Series:
    """Return `plasma` times `parent_fraction`, at the sample times of both."""
    time = np.union1d(plasma.time, parent_fraction.time[parent_fraction.time > plasma.time[0]])
    fractions = np.interp(time, parent_fraction.time, parent_fraction.value)
    return Series(time, plasma.interpolate(time) * fractions)
