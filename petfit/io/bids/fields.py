"""Parse single fields of a JSON sidecar, accepting the spellings that converters and users write.

Each parser returns None for a field that is absent, empty or "n/a". A `key` is given in its BIDS
spelling, which the error messages use.
"""

import math
from typing import Any

from petfit.errors import InputError

# The raw JSON fields of a sidecar, with the keys in lower case.
type Sidecar = dict[str, Any]

_MISSING_VALUES = (None, "", "n/a")
_TRUE_SPELLINGS = ("true", "yes", "1")
_FALSE_SPELLINGS = ("false", "no", "0")
# A time that is further from TimeZero than this is likely to be a time of day.
_MAX_TIME_OFFSET_SECONDS = 6 * 3600


def parse_unit_field(fields: object) -> str | None:
    """Return the `Units` of `fields`, which is a sidecar or one column's entry in a sidecar.

    The result is None if `Units` is missing.
    """
    unit = _unwrap_singleton(fields.get("units")) if isinstance(fields, dict) else None
    return None if unit in _MISSING_VALUES else str(unit)


def parse_text_field(sidecar: Sidecar, key: str) -> str | None:
    """Return the field `key` as text without surrounding white space, or None if it is missing."""
    value = _unwrap_singleton(sidecar.get(key.lower()))
    return None if value in _MISSING_VALUES else str(value).strip()


def parse_boolean_field(sidecar: Sidecar, key: str) -> bool | None:
    """Return the field `key` as a Boolean, or None if it is missing.

    Raises:
        InputError: The field is neither true nor false.
    """
    value = _unwrap_singleton(sidecar.get(key.lower()))
    if value in _MISSING_VALUES:
        return None
    spelling = str(value).strip().lower()
    if spelling not in _TRUE_SPELLINGS + _FALSE_SPELLINGS:
        raise InputError(f"{key} is {value!r} in its sidecar. Make it true or false.")
    return spelling in _TRUE_SPELLINGS


def parse_number_field(sidecar: Sidecar, key: str) -> float | None:
    """Return the field `key` as a number, None if it is missing, or NaN if it is not numeric."""
    value = _unwrap_singleton(sidecar.get(key.lower()))
    if value in _MISSING_VALUES:
        return None
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def parse_time_field(sidecar: Sidecar, key: str) -> float | None:
    """Return the field `key` in seconds from TimeZero, or None if it is missing.

    Raises:
        InputError: The field is not a number, or its magnitude is implausibly large.
    """
    seconds = parse_number_field(sidecar, key)
    # The negated comparison also rejects NaN.
    if seconds is not None and not abs(seconds) < _MAX_TIME_OFFSET_SECONDS:
        raise InputError(
            f"{key} is {sidecar[key.lower()]!r} in its sidecar. Give seconds from TimeZero."
        )
    return seconds


def _unwrap_singleton(value: object) -> object:
    """Return the element of a one-element list, which is how R writes a scalar, or else `value`."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value
