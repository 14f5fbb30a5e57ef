"""Units of activity concentration and of time, as PET files spell them."""

import re
from collections.abc import Mapping

from petfit.errors import InputError

# Activity over the dose per body weight. It can be fitted only against blood on the same scale.
SUV = "SUV"
_SUV_SPELLINGS = {"suv", "suvbw"}

_BECQUERELS_PER_UNIT = {"Bq": 1.0, "kBq": 1e3, "MBq": 1e6, "nCi": 37.0, "uCi": 37e3, "mCi": 37e6}
# Lower case cannot distinguish milli from mega, but PET uses neither mBq nor MCi.
_UNITS_BY_LOWER_CASE = {name.lower(): name for name in _BECQUERELS_PER_UNIT}
_ACTIVITY_UNIT_PATTERN = re.compile(
    rf"({'|'.join(_UNITS_BY_LOWER_CASE)})(?:(?:/|per)?(?:ml|cc|ccm|cm\^?[3³])(?:\^?-1)?)?"
)
_SECONDS_PER_UNIT = {
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 1e-3),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600.0),
}


def is_activity_unit(text: str) -> bool:
    """Return whether `text` spells a known unit of activity concentration, such as "kBq/cc"."""
    return _ACTIVITY_UNIT_PATTERN.fullmatch(_normalise_spelling(text)) is not None


def is_time_unit(text: str) -> bool:
    """Return whether `text` spells milliseconds, seconds, minutes or hours."""
    return _normalise_spelling(text) in _SECONDS_PER_UNIT


def is_unit(text: str) -> bool:
    """Return whether `text` is a unit of time, a unit of activity concentration, or "%"."""
    return is_time_unit(text) or is_activity_unit(text) or text == "%"


def parse_activity_unit(text: str) -> str:
    """Return the standard spelling of an activity unit, such as "kBq/mL", or raise InputError."""
    match = _ACTIVITY_UNIT_PATTERN.fullmatch(_normalise_spelling(text))
    if match is None:
        raise InputError(
            f"{text!r} is not a known unit of activity concentration. "
            f"Use {', '.join(_BECQUERELS_PER_UNIT)} per mL, cc or cm3."
        )
    return f"{_UNITS_BY_LOWER_CASE[match[1]]}/mL"


def resolve_activity_unit(spellings_by_source: Mapping[str, str | None]) -> str | None:
    """Return the standard activity unit on which all sources agree, or None if none declares one.

    Each key describes a source for the error message, such as "its sidecar". Each value is the
    unit as that source spells it, or None.

    Raises:
        InputError: A unit is unknown, or two sources disagree.
    """
    units = {
        source: SUV if _normalise_spelling(text) in _SUV_SPELLINGS else parse_activity_unit(text)
        for source, text in spellings_by_source.items()
        if text is not None
    }
    if len(set(units.values())) > 1:
        declarations = " but ".join(f"{source} says {unit}" for source, unit in units.items())
        raise InputError(f"the activity units disagree: {declarations}. Correct the wrong one.")
    return next(iter(units.values()), None)


def get_activity_factor(source_unit: str | None, target_unit: str | None) -> float:
    """Return the factor that converts activity from `source_unit` to `target_unit`.

    Both have their standard spelling. A unit that is None is assumed to equal the other.
    """
    if source_unit is None or target_unit is None or source_unit == target_unit:
        return 1.0
    validate_suv_units({source_unit, target_unit})
    source_becquerels = _BECQUERELS_PER_UNIT[source_unit.removesuffix("/mL")]
    target_becquerels = _BECQUERELS_PER_UNIT[target_unit.removesuffix("/mL")]
    return source_becquerels / target_becquerels


def validate_suv_units(units: set[str | None]) -> None:
    """Raise InputError if SUV is mixed with other `units` among curves that are fitted together."""
    if SUV in units and len(units) > 1:
        raise InputError(
            "SUV is not a known unit of activity concentration, and serves only if the tissue and "
            "all the blood state it. Convert it back to Bq/mL."
        )


def get_seconds_per_unit(time_unit: str) -> float:
    """Return the length of `time_unit` in seconds, or raise InputError if it is unknown."""
    if not is_time_unit(time_unit):
        raise InputError(f"{time_unit!r} is not a known unit of time. Use s, min, h or ms.")
    return _SECONDS_PER_UNIT[_normalise_spelling(time_unit)]


def _normalise_spelling(text: str) -> str:
    """Return `text` in lower case, without spaces or underscores, and with "u" for micro."""
    # Case folding turns the micro sign into Greek mu.
    return re.sub(r"[\s_]", "", text.casefold().replace("\N{GREEK SMALL LETTER MU}", "u"))
