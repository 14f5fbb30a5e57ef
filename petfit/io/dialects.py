"""Convert DFT and PMOD .acqtimes files to tab-separated tables with one header row.

Every line keeps its number, so that later error messages point into the original file.
"""

import re
from collections import Counter

from petfit.errors import InputError

_DFT_SIGNATURE = re.compile(r'\s*"?DFT\d?"?[ \t]')
# The title rows hold names, secondary names such as the hemisphere, planes, and volumes. Their
# first cells are the signature, the study, the activity unit and the time unit.
_DFT_TITLE_ROW_COUNT = 4
_DFT_TIME_TITLE = re.compile(r"(times?)\s*\((.*)\)", re.IGNORECASE)
_DFT_PLACEHOLDERS = {"", ".", "all", "unknown"}
_ACQTIMES_TITLE = re.compile(
    r"\s*#\s*Acquisition times.*?in (?P<unit>\w+).*\n\s*(?P<frame_count>\d{1,9})\s*(#.*)?\n",
    re.IGNORECASE,
)


def convert_to_standard_table(text: str) -> str:
    """Return a DFT or .acqtimes file as a standard table, and any other `text` unchanged.

    The lines of `text` must end with a line feed alone.
    """
    if _DFT_SIGNATURE.match(text):
        return _convert_dft(text.split("\n"))
    if title := _ACQTIMES_TITLE.match(text):
        return _convert_acqtimes(title, text[title.end() :].split("\n"))
    return text


def _convert_acqtimes(title: re.Match[str], lines: list[str]) -> str:
    """Convert a PMOD .acqtimes file to a tab-separated table with the columns start and end.

    `title` matches the file's heading, with the groups "unit" and "frame_count". Each of `lines`
    that is neither blank nor a comment has one frame's start and end. Line numbers are preserved.

    Raises:
        InputError: The number of frames in `lines` is not the declared one.
    """
    frame_count = sum(map(_has_content, lines))
    if frame_count != int(title["frame_count"]):
        raise InputError(
            f"declares {title['frame_count']} frames but lists {frame_count}. Save it again."
        )
    blank_lines = [""] * (title[0].count("\n") - 1)
    header = f"start[{title['unit']}]\tend[{title['unit']}]"
    rows = ["\t".join(line.split()) for line in lines]
    return "\n".join([*blank_lines, header, *rows])


def _convert_dft(lines: list[str]) -> str:
    """Convert a file in the Turku PET Centre's DFT format to a tab-separated table of TACs.

    Raises:
        InputError: A space-separated row has another number of cells than the header.
    """
    content_indices = [index for index, line in enumerate(lines) if _has_content(line)]
    is_tab_separated = "\t" in lines[content_indices[0]]
    rows = [_split_dft_line(line, is_tab_separated) for line in lines]
    header = _make_dft_header([rows[index] for index in content_indices[:_DFT_TITLE_ROW_COUNT]])
    for index in content_indices[_DFT_TITLE_ROW_COUNT:]:
        # With spaces as separators, a missing cell would shift the others to the wrong TACs.
        if not is_tab_separated and len(rows[index]) != len(header):
            raise InputError(
                f"line {index + 1} has {len(rows[index])} cells where its titles declare "
                f"{len(header)}. Mark a missing value with a full stop."
            )
    last_title_index = content_indices[_DFT_TITLE_ROW_COUNT - 1]
    table_rows = [header, *rows[last_title_index + 1 :]]
    return "\n" * last_title_index + "\n".join(map("\t".join, table_rows))


def _make_dft_header(title_rows: list[list[str]]) -> list[str]:
    """Combine the title rows into one header, with units in brackets."""
    time_title = _DFT_TIME_TITLE.match(" ".join(title_rows[-1]))
    if len(title_rows) < _DFT_TITLE_ROW_COUNT or not time_title:
        raise InputError(
            "is not a complete DFT file: its fourth line should begin as 'Times (min)' does. "
            "Save it again."
        )
    time_label, time_unit = time_title.groups()
    time_names = ("start", "end") if time_label.lower() == "times" else ("time",)
    activity_unit = _remove_dft_placeholder(title_rows[2][0])
    unit_suffix = f"[{activity_unit}]" if activity_unit else ""
    tac_headers = [
        name if name.lower() == "weight" else name + unit_suffix
        for name in _make_dft_tac_names(title_rows)
    ]
    return [*(f"{name}[{time_unit}]" for name in time_names), *tac_headers]


def _make_dft_tac_names(title_rows: list[list[str]]) -> list[str]:
    """Join each TAC's name and hemisphere, and its plane too if those two are not unique."""
    tac_count = len(title_rows[0]) - 1
    padded_rows = [(row[1:] + [""] * tac_count)[:tac_count] for row in title_rows[:3]]
    tac_titles = [
        tuple(map(_remove_dft_placeholder, column)) for column in zip(*padded_rows, strict=True)
    ]
    name_counts = Counter((name, hemisphere) for name, hemisphere, _ in tac_titles)
    tac_names = []
    for name, hemisphere, plane in tac_titles:
        is_unique = name_counts[name, hemisphere] == 1
        parts = (name, hemisphere) if is_unique else (name, hemisphere, plane)
        tac_names.append(" ".join(filter(None, parts)) or "value")
    return tac_names


def _remove_dft_placeholder(cell: str) -> str:
    """Return "" if `cell` is one of DFT's placeholders for an empty field, and otherwise `cell`."""
    return "" if cell.lower() in _DFT_PLACEHOLDERS else cell


def _split_dft_line(line: str, is_tab_separated: bool) -> list[str]:
    """Return the cells of `line` without quotes, or none if it is blank or a comment."""
    if not _has_content(line):
        return []
    cells = line.rstrip().split("\t") if is_tab_separated else line.split()
    return [cell.strip(' "') for cell in cells]


def _has_content(line: str) -> bool:
    """Return whether `line` is neither blank nor a comment."""
    return line.strip()[:1] not in ("", "#")
