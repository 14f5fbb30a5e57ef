"""Check that a job's files are of one scan, by their subject, session and other labels.

Labels come from a file's directories, its name and its identifier columns. A mismatch that proves
a wrong file raises InputError. One that may be intended is returned as a diagnostic.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from petfit.data.acquisition import ScanIdentity
from petfit.diagnostics import Diagnostic, WarningCode
from petfit.errors import InputError
from petfit.io.files import get_stem, is_standard_input
from petfit.io.headers import normalise_key

# Each label's key, and its noun in messages.
_LABEL_NOUNS = {
    "sub": "subject",
    "ses": "session",
    "trc": "tracer",
    "run": "run",
    "scan": "scan",
    "patient": "patient",
    "code": "code",
}
# Files that differ in one of these labels are certainly of different scans.
_DEFINITIVE_KEYS = ("sub", "ses", "trc", "scan", "patient")
_BIDS_ENTITY = re.compile(r"(?:^|_)(sub|ses|trc|run)-([^\W_]+)")
# Labels in names that do not follow BIDS, such as "patient_07".
_NUMBERED_LABELS = {
    "sub": re.compile(
        r"(?<![a-z])(?:sub|subj|subject|participant|pat|patient)[-_ ]?(\d+)(?![^\W_])"
    ),
    "ses": re.compile(r"(?<![a-z])(?:ses|session)[-_ ]?(\d+)(?![^\W_])"),
}
# A prefix such as S001 or pilot_2, which often identifies a scan, but not always.
_SCAN_CODE = re.compile(r"([a-z]+)[-_]?\d+(?![^\W_])")
_TEMPLATE_SPACE = re.compile(r"_space-(MNI|tal|fsaverage)", re.IGNORECASE)
_ANATOMICAL_SPACE = re.compile("T1w|space-anat")
# The parent directories that may hold labels: pet, the session's and the subject's.
_LABELLED_DIRECTORY_COUNT = 3


class LabelMismatch(Diagnostic, frozen=True):
    """Two files of one job have different values of a label."""

    code = WarningCode.FILES_DISAGREE
    role: str  # what the first file is used as, such as "mask"
    key: str  # such as "sub"
    path: str
    label: str
    other_path: str
    other_label: str

    def describe(self) -> str:
        """Return the two labels, and the advice to check the first file."""
        return f"{self.describe_labels()} Check the {self.role}."

    def describe_labels(self) -> str:
        """Return a sentence that gives each file's label."""
        noun = _LABEL_NOUNS[self.key]
        return (
            f"{self.path} is labelled {noun} {self.label}, "
            f"but {self.other_path} {noun} {self.other_label}."
        )


def parse_identity(path: Path, column_labels: Mapping[str, str] | None = None) -> ScanIdentity:
    """Collect a file's labels from its directories, its name and its identifier columns.

    Later sources take precedence. `column_labels` is a table's `labels`, such as {"sub": "01"}.

    Raises:
        InputError: The name and the columns identify different scans.
    """
    stem = get_stem(path)
    name_labels = _parse_name_labels(stem)
    row_labels = dict(column_labels or {})
    row_labels |= _parse_name_labels(row_labels.get("scan", ""))
    if key := _find_differing_key(name_labels, row_labels, _DEFINITIVE_KEYS):
        noun = _LABEL_NOUNS[key]
        raise InputError(
            f"is named for {noun} {name_labels[key]}, but its rows are of {noun} "
            f"{row_labels[key]}. Check whose data it holds, and correct the wrong label."
        )
    if not name_labels and (code := _SCAN_CODE.match(stem.lower())):
        name_labels["code"] = stem[: code.end()]
    return ScanIdentity(str(path), _parse_directory_labels(path) | name_labels | row_labels)


def check_blood_identity(
    scan_identity: ScanIdentity, blood_identities: list[ScanIdentity]
) -> list[Diagnostic]:
    """Return a diagnostic for each blood file whose scan code differs from the scan's.

    Raises:
        InputError: A blood file is certainly of another scan than the image or the other files.
    """
    for index, identity in enumerate(blood_identities):
        for other in (scan_identity, *blood_identities[:index]):
            _validate_labels(identity, other, _DEFINITIVE_KEYS, "blood")
    # The runs of one injection may share blood, so one file that matches the scan's run is enough.
    if blood_identities and all(
        _find_differing_key(identity.labels, scan_identity.labels, ["run"])
        for identity in blood_identities
    ):
        _validate_labels(blood_identities[0], scan_identity, ["run"], "blood")
    diagnostics = []
    for identity in blood_identities:
        # Codes with different letters belong to different naming schemes, and are not comparable.
        if _get_code_letters(identity) == _get_code_letters(scan_identity):
            diagnostics += _check_labels(identity, scan_identity, ["code"], "blood")
    return diagnostics


def check_volume_identity(scan_identity: ScanIdentity, path: Path, role: str) -> list[Diagnostic]:
    """Return a diagnostic if the mask or label image at `path` may be of another scan.

    `role` names the image in messages, such as "mask".

    Raises:
        InputError: The image is of another subject, and is not in a template's space.
    """
    identity = parse_identity(path)
    # In a template's space, another subject's mask covers approximately the same brain.
    if _TEMPLATE_SPACE.search(path.name):
        return _check_labels(identity, scan_identity, ["sub"], role)
    _validate_labels(identity, scan_identity, ["sub"], role)
    # One anatomical image may serve all of a subject's sessions.
    if path.absolute().parent.name == "anat" or _ANATOMICAL_SPACE.search(path.name):
        return []
    return _check_labels(identity, scan_identity, ["ses"], role)


def check_frames_file_identity(scan_identity: ScanIdentity, path: Path | None) -> list[Diagnostic]:
    """Return a diagnostic if there is a frames file, and it is labelled as another scan's.

    This is not an error, since the scans of one protocol may have the same frames.
    """
    if path is None:
        return []
    return _check_labels(parse_identity(path), scan_identity, _DEFINITIVE_KEYS, "frame times")


def _parse_name_labels(name: str) -> dict[str, str]:
    """Return the labels in a file's or scan's name. BIDS entities take precedence."""
    numbered_labels = {
        key: match[1]
        for key, pattern in _NUMBERED_LABELS.items()
        if (match := pattern.search(name.lower()))
    }
    return numbered_labels | dict(_BIDS_ENTITY.findall(name))


def _parse_directory_labels(path: Path) -> dict[str, str]:
    """Return the BIDS entities that name the three nearest parent directories of `path`."""
    if is_standard_input(path):
        return {}
    directories = path.absolute().parents[:_LABELLED_DIRECTORY_COUNT]
    matches = (_BIDS_ENTITY.fullmatch(directory.name) for directory in directories)
    return {match[1]: match[2] for match in matches if match}


def _get_code_letters(identity: ScanIdentity) -> str:
    """Return only the letters of the "code" label, in lower case, or "" if there is no code."""
    return re.sub("[^a-z]", "", identity.labels.get("code", "").lower())


def _check_labels(
    identity: ScanIdentity, other: ScanIdentity, keys: Sequence[str], role: str
) -> list[Diagnostic]:
    """Return a diagnostic for the first of `keys` in which the identities differ, if any."""
    mismatch = _find_mismatch(identity, other, keys, role)
    return [] if mismatch is None else [mismatch]


def _validate_labels(
    identity: ScanIdentity, other: ScanIdentity, keys: Sequence[str], role: str
) -> None:
    """Raise InputError if the identities differ in any of `keys`."""
    mismatch = _find_mismatch(identity, other, keys, role)
    if mismatch is not None:
        raise InputError(
            f"{mismatch.describe_labels()} Give this scan's own {role}, or correct the wrong label."
        )


def _find_mismatch(
    identity: ScanIdentity, other: ScanIdentity, keys: Sequence[str], role: str
) -> LabelMismatch | None:
    """Return the first of `keys` with different labels in the two identities, or None."""
    key = _find_differing_key(identity.labels, other.labels, keys)
    if key is None:
        return None
    return LabelMismatch(
        role=role,
        key=key,
        path=identity.source,
        label=identity.labels[key],
        other_path=other.source,
        other_label=other.labels[key],
    )


def _find_differing_key(
    first: Mapping[str, str], second: Mapping[str, str], keys: Sequence[str]
) -> str | None:
    """Return the first of `keys` that both sets of labels have, with different values."""
    for key in keys:
        if key in first and key in second and not _is_same_label(key, first[key], second[key]):
            return key
    return None


def _is_same_label(key: str, first: str, second: str) -> bool:
    """Return whether two values of the label `key` could be spellings of the same value."""
    first = _normalise_label(key, first)
    second = _normalise_label(key, second)
    if key == "trc":
        return first in second or second in first
    if first.isdecimal() or second.isdecimal():
        # A column may give S01 as 1. A number cannot be compared with a word, such as "baseline".
        numbers = {re.sub(r"^\D+", "", label) for label in (first, second)}
        return len(numbers - {""}) == 1
    return first == second


def _normalise_label(key: str, label: str) -> str:
    """Remove what varies between spellings: case, punctuation, a prefix and leading zeros.

    Spreadsheets drop leading zeros and append ".0". A tracer's isotope is an optional prefix.
    """
    prefix = r"11c|c11|18f|f18" if key == "trc" else rf"{_LABEL_NOUNS[key]}|{key}"
    label = normalise_key(label.removesuffix(".0"))
    label = re.sub(rf"^({prefix})", "", label)
    return re.sub(r"(?<!\d)0+(?=\d)", "", label)
