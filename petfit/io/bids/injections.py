"""Group a scan's runs by injection, using their sidecars.

BIDS uses `run` both for a scan with a break and for a repeated injection. Three tests distinguish
them: whether the frames follow each other when timed from the injection, whether the injections
have the same time of day, and whether they have the same dose.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from petfit.config.input_options import InputOptions
from petfit.data.frames import FRAME_TOLERANCE_SECONDS, Frames
from petfit.data.units import get_activity_factor, parse_activity_unit
from petfit.errors import InputError
from petfit.io.bids.fields import Sidecar, parse_number_field, parse_text_field
from petfit.io.bids.names import get_run_sort_key, read_scan_sidecar
from petfit.io.files import InputFileRegistry
from petfit.io.tissue.timing import parse_sidecar_frames, read_frames
from petfit.preprocessing.decay import find_isotope, get_decay_constant

_BIDS_TIME_OPTIONS = InputOptions(frame_time_unit="s")
_SECONDS_PER_DAY = 24 * 3600
_TIME_OF_DAY = re.compile(r"(\d\d?):(\d\d):(\d\d(?:\.\d+)?)")
# TimeZero and InjectionStart are each rounded to a second, in each of two runs.
_INJECTION_TIME_TOLERANCE_SECONDS = 2.0
# Doses are often given to three significant digits.
_DOSE_RELATIVE_TOLERANCE = 0.005
# A run that starts later than this after its injection has missed the bolus.
_BOLUS_END_SECONDS = 120.0
# The longest frame's duration over the shortest's. A run that captures a bolus has frames from
# seconds to minutes long, whereas those of a late run have similar durations.
_MIN_BOLUS_DURATION_RATIO = 4


@dataclass(frozen=True)
class _Run:
    """The metadata that identify a run's injection. Times are in seconds."""

    path: Path
    time_zero: float | None  # since midnight
    injection_start: float  # since time zero
    start: float  # of the first frame, since the injection
    end: float  # of the last frame, since the injection
    has_bolus_framing: bool
    dose: float | None  # in Bq, if its unit is known
    isotope: str | None


def group_by_injection(paths: Sequence[Path]) -> list[list[Path]]:
    """Group the runs at `paths` by injection, with each group in chronological order.

    Each run without usable frame times forms its own group, at the end.

    Raises:
        InputError: The sidecars leave it ambiguous whether two runs are of one injection.
    """
    runs_by_path = {
        path: _read_run(path, InputFileRegistry()) for path in sorted(paths, key=get_run_sort_key)
    }
    timed_runs = [run for run in runs_by_path.values() if run is not None]
    # Runs that start during the bolus tie, and so stay in the order of their run labels.
    timed_runs.sort(key=lambda run: max(run.start, _BOLUS_END_SECONDS))
    groups: list[list[_Run]] = []
    for run in timed_runs:
        if group := _find_continued_group(groups, run):
            group.append(run)
        else:
            groups.append([run])
    untimed_groups = [[path] for path, run in runs_by_path.items() if run is None]
    return [[run.path for run in group] for group in groups] + untimed_groups


def read_clock_offsets(paths: Sequence[Path], file_registry: InputFileRegistry) -> list[float]:
    """Return each run's time zero, in seconds after the first's, for the runs of one injection."""
    injection_starts = [
        _parse_injection_start(read_scan_sidecar(path, file_registry)) for path in paths
    ]
    return [injection_starts[0] - injection_start for injection_start in injection_starts]


def _find_continued_group(groups: list[list[_Run]], run: _Run) -> list[_Run] | None:
    """Return the one group that `run` continues, or None if it starts a new injection.

    It raises InputError if the sidecars leave the choice ambiguous.
    """
    results = [_is_continuation(group[-1], run) for group in groups]
    if results.count(True) == 1:
        return groups[results.index(True)]
    for group, result in zip(groups, results, strict=True):
        if result is not False:
            raise InputError(_describe_ambiguity(group[-1], run))
    return None


def _is_continuation(first: _Run, second: _Run) -> bool | None:
    """Return whether `second` continues the injection of `first`, or None if that is ambiguous."""
    if first.isotope and second.isotope and first.isotope != second.isotope:
        return False
    is_same_time = _has_same_injection_time(first, second)
    is_same_dose = _has_same_dose(first, second)
    if _has_consecutive_frames(first, second):
        # The result is definite if at least one test applies, and those that apply agree.
        results = {is_same_time, is_same_dose} - {None}
        return results.pop() if len(results) == 1 else None
    if second.has_bolus_framing or is_same_dose is False or not (is_same_time or is_same_dose):
        return False
    return None


def _has_consecutive_frames(first: _Run, second: _Run) -> bool:
    """Return whether `second` starts no earlier than `first` ends, within a tolerance."""
    return second.start >= first.end - FRAME_TOLERANCE_SECONDS


def _has_same_injection_time(first: _Run, second: _Run) -> bool | None:
    """Return whether both injections have the same time of day, or None if either is unknown."""
    if first.time_zero is None or second.time_zero is None:
        return None
    difference = second.time_zero + second.injection_start - first.time_zero - first.injection_start
    return abs(math.remainder(difference, _SECONDS_PER_DAY)) <= _INJECTION_TIME_TOLERANCE_SECONDS


def _has_same_dose(first: _Run, second: _Run) -> bool | None:
    """Return whether the doses match, with or without decay, or None if either is unknown."""
    if not (first.dose and second.dose):
        return None
    candidate_doses = [first.dose]
    if first.isotope:
        # BIDS corrects the dose to each run's time zero, though many sidecars just repeat it.
        elapsed_times = [first.injection_start - second.injection_start]
        if first.time_zero is not None and second.time_zero is not None:
            elapsed_times.append(second.time_zero - first.time_zero)
        decay_constant = get_decay_constant(first.isotope)
        candidate_doses += [
            first.dose * math.exp(-decay_constant * (elapsed % _SECONDS_PER_DAY))
            for elapsed in elapsed_times
        ]
    return any(
        math.isclose(dose, second.dose, rel_tol=_DOSE_RELATIVE_TOLERANCE)
        for dose in candidate_doses
    )


def _describe_ambiguity(first: _Run, second: _Run) -> str:
    """Return the error message for two runs, with the result of each of the three tests."""
    phrases = {True: "the same", False: "different", None: "not stated"}
    frame_relation = "follow" if _has_consecutive_frames(first, second) else "overlap"
    return (
        f"{first.path.name} and {second.path.name} may be one injection or two. Counted from "
        f"InjectionStart, their frames {frame_relation} each other; the time of injection "
        f"(TimeZero plus InjectionStart) is {phrases[_has_same_injection_time(first, second)]}, "
        f"and InjectedRadioactivity is {phrases[_has_same_dose(first, second)]}. Correct their "
        "sidecars, or give --separate-runs to fit each run by itself."
    )


def _read_run(path: Path, file_registry: InputFileRegistry) -> _Run | None:
    """Read a run's metadata, or return None if it has no usable frame times.

    The error is not lost: it is raised again when the run is read to be fitted.
    """
    try:
        sidecar = read_scan_sidecar(path, file_registry)
        frames = _read_run_frames(path, sidecar, file_registry)
    except InputError:
        return None
    injection_start = _parse_injection_start(sidecar)
    start = frames.start[0] - injection_start
    return _Run(
        path=path,
        time_zero=_parse_time_zero(sidecar),
        injection_start=injection_start,
        start=start,
        end=frames.end[-1] - injection_start,
        has_bolus_framing=start < _BOLUS_END_SECONDS and _has_bolus_durations(frames),
        dose=_parse_dose(sidecar),
        isotope=find_isotope(str(sidecar.get("tracerradionuclide", ""))),
    )


def _read_run_frames(path: Path, sidecar: Sidecar, file_registry: InputFileRegistry) -> Frames:
    """Return the sidecar's frames or, for a table whose sidecar has none, the table's."""
    if "frametimesstart" in sidecar or path.suffix != ".tsv":
        return parse_sidecar_frames(sidecar, _BIDS_TIME_OPTIONS)
    return read_frames(path, InputOptions(), file_registry).frames


def _has_bolus_durations(frames: Frames) -> bool:
    """Return whether the frames' durations vary as much as those that capture a bolus do."""
    durations = frames.duration[frames.fit_mask]
    # The last frame of any run may be truncated, so it does not count as the shortest.
    min_duration = min(durations[:-1], default=math.inf)
    return bool(_MIN_BOLUS_DURATION_RATIO * min_duration <= durations.max())


def _parse_time_zero(sidecar: Sidecar) -> float | None:
    """Return TimeZero in seconds since midnight, or None if it is not a time of day."""
    match = _TIME_OF_DAY.fullmatch(parse_text_field(sidecar, "TimeZero") or "")
    if match is None:
        return None
    hours, minutes, seconds = match.groups()
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds)


def _parse_injection_start(sidecar: Sidecar) -> float:
    """Return InjectionStart in seconds, or 0 if it is missing or not a finite number."""
    return _parse_finite_number(sidecar, "InjectionStart") or 0.0


def _parse_dose(sidecar: Sidecar) -> float | None:
    """Return InjectedRadioactivity in Bq, or unconverted if its unit is unknown."""
    dose = _parse_finite_number(sidecar, "InjectedRadioactivity")
    with suppress(InputError):
        unit = parse_activity_unit(parse_text_field(sidecar, "InjectedRadioactivityUnits") or "")
        return dose and dose * get_activity_factor(unit, "Bq/mL")
    return dose


def _parse_finite_number(sidecar: Sidecar, key: str) -> float | None:
    """Return the field `key`, or None if it is not a finite number."""
    value = parse_number_field(sidecar, key)
    return value if value is not None and math.isfinite(value) else None
