"""Select the columns of a table that are regional TACs, by their names, units and values."""

import re
from typing import NamedTuple

import numpy as np

from petfit.data.frames import Frames
from petfit.diagnostics import Diagnostic, ProcessingLog, WarningCode
from petfit.io.cells import has_only_text
from petfit.io.headers import split_words
from petfit.io.tables import Column, Table
from petfit.numerics.arrays import Array
from petfit.preprocessing.decay import find_isotope_by_half_life

# Any other text in brackets, as in "Putamen (left)", is part of a TAC's name.
_ACTIVITY_UNIT_HINT = re.compile(r"bq|ci\b|ciml|/(ml|cc|cm)|suv", re.IGNORECASE)
_NON_ACTIVITY_UNIT = re.compile(
    r"[cm]m(\^?3)?|ccm?|ml|voxels?|pixels?|counts?|k?c[pt][sm]|%|1/1|k?g|deg|rad", re.IGNORECASE
)
_NON_REGION_WORDS = {
    *("decay", "dcf", "counts", "prompts", "trues", "randoms", "deadtime", "voxels"),
    *("stdev", "stddev", "stdv", "variance", "displacement", "dvars"),
}
# Some of these could abbreviate a region, so they count only if the rest names another column.
_STATISTIC_WORDS = {
    *("sd", "std", "se", "sem", "var", "cv", "err", "error"),
    *("min", "max", "n", "count", "vol", "volume", "sum", "total"),
}
_MEAN_WORDS = {"mean", "avg", "average", "averaged"}
# The relative error of times and decay factors that were rounded for a table.
_ROUNDING_TOLERANCE = 0.01
# A first frame precedes the tracer's arrival if it is at most this long,
_MAX_PRE_ARRIVAL_FRAME_SECONDS = 30.0
# and if at least half of the TACs are then below this fraction of their peak.
_MAX_PRE_ARRIVAL_PEAK_FRACTION = 0.2
# No tissue is above this fraction of its peak in such a frame and in every later one.
_PLATEAU_PEAK_FRACTION = 0.5


class NonTacColumns(Diagnostic, frozen=True):
    """Some columns of a table of TACs hold something else, and are not fitted."""

    code = WarningCode.COLUMNS_UNUSED
    exclusions: tuple[tuple[str, str], ...]  # each column's header, and what it seems to hold

    def describe(self) -> str:
        """Return each excluded column with its reason."""
        exclusions = format_reasons(dict(self.exclusions))
        return f"These columns are not curves, and are left out: {exclusions}."


class ColumnSelection(NamedTuple):
    """The columns that are TACs, and the reason why each other one is not, by header."""

    tac_columns: list[Column]
    exclusion_reasons: dict[str, str]


def get_activity_unit(column: Column) -> str | None:
    """Return the unit in the column's header if it resembles one of activity, or else None."""
    return column.unit if column.unit and _ACTIVITY_UNIT_HINT.search(column.unit) else None


def get_tac_name(column: Column) -> str:
    """Return the column's header without any activity unit."""
    return column.name if get_activity_unit(column) else column.header


def select_tac_columns(
    table: Table, columns: list[Column], frames: Frames, log: ProcessingLog
) -> ColumnSelection:
    """Select the TACs among `columns` of `table`, and log a warning about any others.

    A column with an activity unit is tested only by its header. Others are tested by value too.
    """
    region_word_sets = {_get_name_words(column) - _MEAN_WORDS for column in columns}
    reasons = {
        column.header: reason
        for column in columns
        if (reason := _find_header_exclusion(column, region_word_sets))
    }
    values_by_header = {
        column.header: table.parse_numbers(column)
        for column in columns
        if column.header not in reasons
    }
    starts_before_arrival = _has_pre_arrival_frame(list(values_by_header.values()), frames)
    for column in columns:
        if column.header not in values_by_header or get_activity_unit(column):
            continue
        values = values_by_header[column.header]
        if reason := _find_value_exclusion(values, frames, starts_before_arrival):
            reasons[column.header] = reason
    if reasons:
        log.add_diagnostics(NonTacColumns(exclusions=tuple(reasons.items())))
    return ColumnSelection([column for column in columns if column.header not in reasons], reasons)


def format_reasons(reasons: dict[str, str]) -> str:
    """Return a comma-separated list of excluded headers, each with its reason in brackets."""
    return ", ".join(f"{header!r} ({reason})" for header, reason in reasons.items())


def matches_frame_times(values: Array, frames: Frames) -> bool:
    """Return whether `values` are frame numbers, or any frame times in seconds or minutes."""
    if np.all(np.diff(values) == 1):
        return True
    candidates = (frames.start, frames.end, frames.duration, (frames.start + frames.end) / 2)
    return any(
        np.allclose(
            values, seconds / seconds_per_unit, rtol=_ROUNDING_TOLERANCE, atol=1 / seconds_per_unit
        )
        for seconds in candidates
        for seconds_per_unit in (1, 60)
    )


def _get_name_words(column: Column) -> frozenset[str]:
    """Return the lower-case words of the column's header, without its activity unit."""
    return frozenset(split_words(get_tac_name(column)))


def _find_header_exclusion(column: Column, region_word_sets: set[frozenset[str]]) -> str | None:
    """Return why `column` is not a TAC, judging without parsing its numbers, or None."""
    if has_only_text(column.cells):
        return "no numbers"
    has_other_unit = column.unit and _NON_ACTIVITY_UNIT.fullmatch(column.unit)
    # Round brackets may hold part of a region's name, such as "(CC)".
    if has_other_unit and column.header.endswith(("]", "%")):
        return f"in {column.unit}"
    words = _get_name_words(column)
    if words & _STATISTIC_WORDS and words - _STATISTIC_WORDS in region_word_sets:
        return "a statistic of another column"
    is_decay_corrected_activity = "decay" in words and get_activity_unit(column)
    if (words | {column.key}) & _NON_REGION_WORDS and not is_decay_corrected_activity:
        return "named as something other than activity"
    return None


def _find_value_exclusion(values: Array, frames: Frames, starts_before_arrival: bool) -> str | None:
    """Return why `values` are not a TAC, or None.

    All-zero and non-finite TACs are kept, so that they are flagged in the results.
    """
    if not np.isfinite(values).all() or not values.any():
        return None
    fitted_values = values[frames.fit_mask]
    with np.errstate(all="ignore"):
        if np.ptp(values) == 0:
            return "the same in every frame"
        if matches_frame_times(values, frames):
            return "times or frame numbers"
        if values.min() > 0 and _is_decay_factor(fitted_values, frames):
            return "decay factors"
        if starts_before_arrival and fitted_values.min() > _PLATEAU_PEAK_FRACTION * values.max():
            return "level while the tracer arrives"
    return None


def _is_decay_factor(fitted_values: Array, frames: Frames) -> bool:
    """Return whether the positive `fitted_values` are an exponential with an isotope's half-life.

    They must also be within a factor of 2 of 1, at time zero or in the first frame.
    """
    time = frames.time[frames.fit_mask]
    log_values = np.log(fitted_values)
    slope, intercept = np.polyfit(time, log_values, 1)
    is_exponential = np.abs(log_values - slope * time - intercept).max() < _ROUNDING_TOLERANCE
    starts_near_one = min(abs(intercept), abs(log_values[0])) < np.log(2)
    return bool(
        is_exponential and starts_near_one and find_isotope_by_half_life(np.log(2) / abs(slope))
    )


def _has_pre_arrival_frame(tacs: list[Array], frames: Frames) -> bool:
    """Return whether the first fitted frame precedes the tracer's arrival in the tissue."""
    first_index = np.flatnonzero(frames.fit_mask)[0]
    low_tac_count = sum(
        abs(tac[first_index]) < _MAX_PRE_ARRIVAL_PEAK_FRACTION * tac.max() for tac in tacs
    )
    is_short = frames.duration[first_index] <= _MAX_PRE_ARRIVAL_FRAME_SECONDS
    return bool(is_short and 2 * low_tac_count >= len(tacs))
