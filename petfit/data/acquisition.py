"""The metadata of a scan: its timing, unit and isotope, and whose scan it is."""

from dataclasses import dataclass, field

from petfit.data.frames import Frames


@dataclass(frozen=True)
class ScanIdentity:
    """The subject, session and other labels that a file's path or columns declare."""

    source: str = ""  # the file's path
    labels: dict[str, str] = field(default_factory=dict)  # such as {"sub": "01", "ses": "test"}


@dataclass(frozen=True)
class Acquisition:
    """How a scan was acquired, according to its files and the user's options.

    A field is None if nothing declares it. Times are in seconds, on the frames' clock.
    """

    frames: Frames
    unit: str | None = None  # of activity concentration, in its standard spelling
    isotope: str | None = None
    is_decay_corrected: bool | None = None
    decay_reference_time: float = 0.0  # the time to which the activity is decay-corrected
    has_metabolites: bool = True  # false for tracers such as FDG and water
    injection_start: float | None = None
    identity: ScanIdentity = field(default_factory=ScanIdentity)
