"""Merge a scan's sidecars, and parse them into an `Acquisition`."""

import re

from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.diagnostics import ProcessingLog
from petfit.io.bids.decay_fields import (
    SCANNER_DECAY_FIELDS,
    is_decay_corrected,
    parse_decay_reference_time,
    parse_isotope,
)
from petfit.io.bids.fields import Sidecar, parse_time_field

_BIDS_DECAY_FIELDS = {"imagedecaycorrected", "imagedecaycorrectiontime"}
# Tracers whose plasma needs no correction for metabolites.
_UNMETABOLISED_TRACER = re.compile(r"fdg(?!al)|fluorodeoxyglucose|deoxy.*glucose|h2o|h215o|water")


def merge_sidecars(*sidecars: Sidecar) -> Sidecar:
    """Merge `sidecars`, with later ones taking precedence.

    One that changes a BIDS decay field also discards the scanner's decay fields in earlier ones.
    """
    merged: Sidecar = {}
    for sidecar in sidecars:
        if any(merged.get(key) != sidecar[key] for key in sidecar.keys() & _BIDS_DECAY_FIELDS):
            for key in SCANNER_DECAY_FIELDS:
                merged.pop(key, None)
        merged |= sidecar
    return merged


def parse_acquisition(
    frames: Frames, unit: str | None, sidecar: Sidecar, log: ProcessingLog
) -> Acquisition:
    """Combine `frames` and the activity `unit` with the sidecar's decay and tracer fields."""
    isotope = parse_isotope(sidecar)
    is_corrected = is_decay_corrected(sidecar, log)
    if is_corrected is False:
        decay_reference_time = 0.0
    else:
        decay_reference_time = parse_decay_reference_time(sidecar, frames, isotope, log)
    return Acquisition(
        frames=frames,
        unit=unit,
        isotope=isotope,
        is_decay_corrected=is_corrected,
        decay_reference_time=decay_reference_time,
        has_metabolites=not _is_unmetabolised_tracer(sidecar),
        injection_start=parse_time_field(sidecar, "InjectionStart"),
    )


def _is_unmetabolised_tracer(sidecar: Sidecar) -> bool:
    """Return whether TracerName is FDG or water.

    dcm2niix's field Radiopharmaceutical is ignored, since a scanner may have left it at FDG.
    """
    name = re.sub(r"[^a-z0-9]", "", str(sidecar.get("tracername", "")).lower())
    return _UNMETABOLISED_TRACER.search(name) is not None
