"""Identify the quantity in each column of a blood table.

A key is a column's name in lower case and without punctuation or unit (see `Column.key`).
"""

import re
import unicodedata
from typing import NamedTuple

import numpy as np

from petfit.data.recording import BloodQuantity
from petfit.data.units import is_activity_unit
from petfit.errors import InputError
from petfit.io.bids.fields import Sidecar, parse_unit_field
from petfit.io.blood.site import is_venous
from petfit.io.headers import split_words
from petfit.io.tables import Column, Table
from petfit.numerics.arrays import Array
from petfit.preprocessing.blood.parent_fraction import MAX_PARENT_FRACTION

SAMPLE_TIME_KEYS = {
    "time",
    "times",
    "t",
    "sampletime",
    "samplingtime",
    "timepi",
    "timeafterinjection",
    "taif",
    "timeaif",
    "tplasma",
    "tblood",
    "midtime",
}
# PMOD gives each of an autosampler's counts a start and an end, as it does frames.
_INTERVAL_KEYS = {"start", "end"}
TIMING_KEYS = SAMPLE_TIME_KEYS | _INTERVAL_KEYS
# BIDS defines plasma_radioactivity as total plasma, metabolites included.
TOTAL_PLASMA_KEYS = {"plasmaradioactivity", "totalplasma", "plasmatotal"}
# These columns hold the reciprocal of the plasma-to-blood ratio.
BLOOD_TO_PLASMA_RATIO_KEYS = {
    "bloodtoplasmaratio",
    "bloodplasmaratio",
    "wholebloodplasmaratio",
    "bpr",
}
_KEYS_BY_QUANTITY = {
    BloodQuantity.INPUT: {
        "aif",
        "input",
        "inputfunction",
        "parentplasma",
        "plasmaparent",
        "cplmetabcorr",
    },
    BloodQuantity.PLASMA: {"plasma", "cp", "plasmaactivity", "arterialplasma", *TOTAL_PLASMA_KEYS},
    BloodQuantity.WHOLE_BLOOD: {
        "wholeblood",
        "blood",
        "cb",
        "wb",
        "cwb",
        "cbldispcorr",
        "wholebloodradioactivity",
        "wholebloodactivity",
    },
    BloodQuantity.PARENT_FRACTION: {
        "parentfraction",
        "metaboliteparentfraction",
        "plasmaparentfraction",
    },
    BloodQuantity.PLASMA_TO_BLOOD_RATIO: {
        "plasmatobloodratio",
        "plasmabloodratio",
        "plasmawholebloodratio",
        "plasmafraction",  # PMOD's name
        *BLOOD_TO_PLASMA_RATIO_KEYS,
    },
}
_QUANTITY_BY_KEY = {key: quantity for quantity, keys in _KEYS_BY_QUANTITY.items() for key in keys}
# PMOD names a file's only column "value" or "parent", and gives the quantity in the file's name.
_AMBIGUOUS_KEYS = {"value", "values", "activity", "parent", "ratio"}
_VALUE_KEYS = _AMBIGUOUS_KEYS.union(_QUANTITY_BY_KEY)
# Affixes that do not change the quantity. PMOD numbers its input curves, as in plasma.1.
_IGNORED_AFFIX = re.compile(r"^arterial|(shifted|1)$")

_FILE_NAME_KEYWORD = re.compile(r"plasma|blood|ratio(?!n)|parent|fraction|total|^aif$|corr|metab")
# The keywords of a file's name, in order, and the column key that they imply.
_KEY_BY_FILE_NAME_KEYWORDS = {
    "plasma blood ratio": "plasmatobloodratio",
    "blood plasma ratio": "bloodtoplasmaratio",
    "plasma fraction": "plasmafraction",
    "parent fraction": "parentfraction",
    "plasma parent fraction": "parentfraction",
    "parent": "parent",
    "plasma parent": "parent",
    "parent plasma": "parent",
    "aif": "aif",
    "plasma": "plasma",
    "total plasma": "totalplasma",
    "plasma total": "totalplasma",
    "blood": "wholeblood",
}

_METABOLITE_HINT = re.compile(r"parent|frac|metab|intact|unchanged|authentic|hplc|corr|^p?pf$")
_PLASMA_HINT = re.compile(r"plasma|^cp")
_FREE_FRACTION_KEYS = {"freefraction", "plasmafreefraction"}
# A molar or mass concentration, as of glucose, an amino acid or a drug.
_CHEMICAL_UNIT = re.compile(r"[munp\N{GREEK SMALL LETTER MU}]?(M|(mol|g)/[mdMD]?[lL])")
# Activity falls far below this fraction of its peak, and an endogenous substance does not.
_MIN_ENDOGENOUS_PEAK_FRACTION = 0.5
# A parent fraction starts above this value.
_MIN_INITIAL_PARENT_FRACTION = 0.7
# It ends below this multiple of its first value.
_MAX_FINAL_TO_INITIAL_RATIO = 0.75
# It seldom rises by this much between two samples.
_MAX_PARENT_FRACTION_INCREASE = 0.1


class BloodColumn(NamedTuple):
    """A column whose quantity is known."""

    key: str  # the recognised key, which may have been inferred from the file's name
    column: Column


def is_blood_header(keys: set[str]) -> bool:
    """Return whether a row with these `keys` names both sample times and a blood quantity."""
    has_times = bool(keys & SAMPLE_TIME_KEYS) or keys >= _INTERVAL_KEYS
    return has_times and any(normalise_blood_key(key) in _VALUE_KEYS for key in keys)


def normalise_blood_key(key: str) -> str:
    """Return `key` without affixes that do not change the quantity, such as "arterial"."""
    return _IGNORED_AFFIX.sub("", key)


def identify_blood_columns(table: Table, file_name: str) -> dict[BloodQuantity, BloodColumn]:
    """Return the column of each quantity in `table`, using `file_name` for ambiguous headers.

    Raises:
        InputError: Two columns hold one quantity, or an ambiguous header cannot be resolved.
    """
    blood_columns: dict[BloodQuantity, BloodColumn] = {}
    for column in table.columns:
        key = normalise_blood_key(column.key)
        if key in _AMBIGUOUS_KEYS:
            key = _resolve_ambiguous_key(table, column, file_name)
        quantity = _QUANTITY_BY_KEY.get(key)
        if quantity is None:
            continue
        if quantity in blood_columns:
            raise InputError(
                f"the columns {blood_columns[quantity].column.header!r} and {column.header!r} "
                "name the same quantity. Remove or rename one."
            )
        blood_columns[quantity] = BloodColumn(key, column)
    return blood_columns


def _resolve_ambiguous_key(table: Table, column: Column, file_name: str) -> str:
    """Return the specific key of a column with a header such as "value" or "parent"."""
    key: str | None = normalise_blood_key(column.key)
    if key != "parent":
        value_column_count = sum(other.key not in TIMING_KEYS for other in table.columns)
        key = _infer_key_from_file_name(file_name) if value_column_count == 1 else None
    if key == "parent":
        key = _resolve_parent_key(table, column)
    if key is None:
        raise InputError(
            f"the column {column.header!r} does not say what it holds. Name it plasma, "
            "whole_blood, AIF, parent_fraction or plasma_to_blood_ratio."
        )
    return key


def _infer_key_from_file_name(file_name: str) -> str | None:
    """Return the blood column key that the keywords in `file_name` imply, or None."""
    keywords = (
        keyword for word in split_words(file_name) for keyword in _FILE_NAME_KEYWORD.findall(word)
    )
    return _KEY_BY_FILE_NAME_KEYWORDS.get(" ".join(keywords))


def _resolve_parent_key(table: Table, column: Column) -> str | None:
    """Decide from its unit or its range whether "parent" is an activity or a fraction."""
    if column.unit:
        return "aif" if is_activity_unit(column.unit) else "parentfraction"
    if np.nanmax(table.parse_numbers(column), initial=0) <= MAX_PARENT_FRACTION:
        return "parentfraction"
    return None


def validate_sampling_site(unused_columns: list[Column]) -> None:
    """Raise InputError if a column of remarks marks any sample as venous."""
    for column in unused_columns:
        if any(map(is_venous, set(column.cells))):
            raise InputError(
                f"the column {column.header!r} marks venous samples, which cannot stand for "
                "arterial ones. Remove those rows."
            )


def may_describe_metabolites(table: Table, column: Column, sidecar: Sidecar) -> bool:
    """Return whether an unrecognised `column` could be a metabolite correction.

    The test uses its name, its unit and its values. V_D may depend on such a column, so it cannot
    be ignored.
    """
    unit = column.unit or parse_unit_field(sidecar.get(column.name.lower())) or ""
    is_chemical = _CHEMICAL_UNIT.fullmatch(unicodedata.normalize("NFKC", unit))
    if column.key in _FREE_FRACTION_KEYS or is_chemical:
        return False
    if _METABOLITE_HINT.search(column.key):
        return True
    values = _parse_finite_values(table, column)
    if is_venous(column.header) or "decay" in column.key or len(values) < 2:
        return False
    if _PLASMA_HINT.search(column.key):
        is_fraction = values.max() <= MAX_PARENT_FRACTION
        is_activity = values.min() < _MIN_ENDOGENOUS_PEAK_FRACTION * values.max()
        return bool(is_fraction or is_activity)
    return _has_parent_fraction_shape(values)


def _has_parent_fraction_shape(values: Array) -> bool:
    """Return whether `values` start near 1 and then decrease almost monotonically."""
    starts_near_one = (
        _MIN_INITIAL_PARENT_FRACTION < values[0] <= values.max() <= MAX_PARENT_FRACTION
    )
    decreases = values.min() > 0 and values[-1] < _MAX_FINAL_TO_INITIAL_RATIO * values[0]
    return bool(
        starts_near_one and decreases and np.diff(values).max() < _MAX_PARENT_FRACTION_INCREASE
    )


def _parse_finite_values(table: Table, column: Column) -> Array:
    """Return the finite values of `column`, or none if it holds text such as remarks."""
    try:
        values = table.parse_numbers(column)
    except InputError:
        return np.empty(0)
    return values[np.isfinite(values)]
