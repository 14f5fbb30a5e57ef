"""Apply the user's input options to a scan's metadata."""

from dataclasses import replace

import numpy as np

from petfit.config.input_options import InputOptions
from petfit.data.acquisition import Acquisition
from petfit.data.frames import FRAME_TOLERANCE_SECONDS, Frames, validate_frames
from petfit.diagnostics import ProcessingLog
from petfit.errors import InputError
from petfit.preprocessing.decay import find_isotope


def apply_input_options(
    acquisition: Acquisition, options: InputOptions, log: ProcessingLog
) -> Acquisition:
    """Return `acquisition` with the frame exclusions, isotope and metabolite flag of `options`.

    Raises:
        InputError: The remaining frames cannot be fitted, or an option contradicts the metadata.
    """
    return replace(
        acquisition,
        frames=_exclude_frames(acquisition.frames, options, log),
        isotope=_resolve_isotope(acquisition.isotope, options.isotope),
        has_metabolites=acquisition.has_metabolites and not options.no_metabolites,
    )


def _exclude_frames(frames: Frames, options: InputOptions, log: ProcessingLog) -> Frames:
    """Mark the frames that `options.exclude_frames` lists, or that end after `options.end_time`."""
    max_frame_number = max(options.exclude_frames, default=0)
    if max_frame_number > len(frames):
        raise InputError(
            f"has {len(frames)} frames, so frame {max_frame_number} cannot be excluded."
        )
    frame_numbers = np.arange(1, len(frames) + 1)
    excluded_mask = np.isin(frame_numbers, options.exclude_frames)
    if options.end_time is not None:
        excluded_mask |= frames.end > options.end_time + FRAME_TOLERANCE_SECONDS
    frames = replace(frames, excluded_mask=excluded_mask)
    validate_frames(frames)
    if not frames.fit_mask.all():
        listing = ", ".join(map(str, frame_numbers[~frames.fit_mask]))
        log.add_step(f"These frames are left out, counting from 1: {listing}.")
    return frames


def _resolve_isotope(sidecar_isotope: str | None, option_text: str | None) -> str | None:
    """Return the isotope that the sidecar or `--isotope` names. They must not disagree."""
    if option_text is None:
        return sidecar_isotope
    isotope = find_isotope(option_text)
    if isotope is None:
        raise InputError(f"--isotope {option_text} is not known. Write it as C11, 11C or F-18.")
    if sidecar_isotope not in (None, isotope):
        raise InputError(
            f"its sidecar says {sidecar_isotope} but --isotope says {isotope}. Correct one."
        )
    return isotope
