"""Parse BIDS file names, and find a file's sidecars and blood by the inheritance principle.

An entity is a key-value pair in a name, such as sub-01. A file inherits from those in its directory
or above whose entities are a subset of its own. A derivative, such as a preprocessed image, also
takes metadata from the raw scan that it was made from.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from petfit.errors import InputError, Remedy
from petfit.io.bids.fields import Sidecar
from petfit.io.blood.site import is_venous
from petfit.io.files import (
    InputFileRegistry,
    get_stem,
    is_standard_input,
    parse_json,
    prefix_read_errors,
)

DATASET_DESCRIPTION = "dataset_description.json"
# The entities that distinguish one scan from another.
SCAN_KEYS = ("sub", "ses", "task", "acq", "ce", "trc", "rec", "run")
# Some tools omit the directory `pet`.
_SCAN_DIRECTORY_PATTERNS = ("sub-*", "sub-*/pet", "sub-*/ses-*", "sub-*/ses-*/pet")
# The number of parents to search for a data set's root: pet, session, subject and root.
_MAX_ROOT_DEPTH = 4
# The number of parents to search for the directory `derivatives`.
_MAX_DERIVATIVES_DEPTH = 6


def parse_entities(path: Path) -> dict[str, str]:
    """Return the entities in the file's name, such as {"sub": "01", "run": "2"}."""
    parts = (part.partition("-") for part in get_stem(path).split("_"))
    return {key: value for key, dash, value in parts if dash}


def parse_suffix(path: Path) -> str:
    """Return the BIDS suffix of the file's name, such as "pet" for sub-01_pet.nii.gz."""
    return get_stem(path).rpartition("_")[2]


def get_entity_set(path: Path, keys: Collection[str] | None = None) -> frozenset[tuple[str, str]]:
    """Return the file's entities as (key, value) pairs: all of them, or those with these `keys`."""
    entities = parse_entities(path).items()
    return frozenset((key, value) for key, value in entities if keys is None or key in keys)


def get_run_sort_key(path: Path) -> tuple[int, str]:
    """Return a key that sorts files by run number, so that run-10 comes after run-9."""
    label = parse_entities(path).get("run", "")
    return int(label) if label.isdecimal() else 0, label


def get_sidecar_path(path: Path) -> Path:
    """Return the path of the JSON file with the same stem as `path`, whether or not it exists."""
    return path.parent / f"{get_stem(path)}.json"


def select_matching_files(
    files: Iterable[Path], path: Path, keys: Collection[str] | None = None, exact: bool = False
) -> list[Path]:
    """Return the `files` that apply to `path` by inheritance, from most general to most specific.

    Args:
        files: The candidates. Hidden files are ignored.
        path: The file that inherits.
        keys: The entities to compare, or None for all.
        exact: Whether a candidate must have the same entities as `path`, rather than a subset.
    """
    target = get_entity_set(path, keys)
    entities_by_file = {
        file: get_entity_set(file, keys) for file in files if not file.name.startswith(".")
    }
    matches = (
        file
        for file, entities in entities_by_file.items()
        if (entities == target if exact else entities <= target)
    )
    return sorted(matches, key=lambda file: len(entities_by_file[file]))


def find_scan_files(root: Path) -> list[Path]:
    """Return the sorted paths named sub-* in every directory under `root` that may hold a scan."""
    return sorted(
        path for pattern in _SCAN_DIRECTORY_PATTERNS for path in root.glob(f"{pattern}/sub-*")
    )


def find_inherited_files(path: Path, pattern: str) -> list[Path]:
    """Return the files matching the glob `pattern` that `path` inherits, most general first."""
    return _find_applicable_files(_list_dataset_directories(path), pattern, path)


def find_combined_runs(path: Path) -> list[Path]:
    """Return one raw file for each run that the derivative at `path` combines, in run order.

    The list is empty if `path` is not a derivative or names a run, or if a raw file names none.
    """
    raw_directories = _list_raw_directories(path)
    if not raw_directories or "run" in parse_entities(path):
        return []
    scan_entities = get_entity_set(path, SCAN_KEYS)
    files_by_run = {
        parse_entities(file).get("run"): file
        for file in sorted(raw_directories[-1].glob("sub-*_pet.*"))
        if get_entity_set(file, set(SCAN_KEYS) - {"run"}) == scan_entities
    }
    return [] if None in files_by_run else sorted(files_by_run.values(), key=get_run_sort_key)


def find_blood_files(path: Path, later_runs: Sequence[Path] = ()) -> list[Path]:
    """Return the arterial _blood.tsv files of the scan at `path` and of its `later_runs`.

    Files beside the scan take precedence over those of the raw scan that it was made from.

    Raises:
        InputError: There are none.
    """
    runs = find_combined_runs(path) or [path, *later_runs]
    if _has_subject_entity(path):
        # Blood above the session's directory would apply to several injections, so it is ignored.
        is_in_pet_directory = path.absolute().parent.name == "pet"
        local_directories = _list_parents(path)[1::-1] if is_in_pet_directory else [path.parent]
        for directories in (local_directories, _list_raw_directories(path)[-2:]):
            files = [file for run in runs for file in _find_arterial_recordings(directories, run)]
            if files:
                return list(dict.fromkeys(files))
    advice = "Put the scan's BIDS _blood.tsv files beside it"
    raise InputError(
        f"{path}: no blood.", Remedy(default=f"{advice}, or give --input.", bids=f"{advice}.")
    )


def find_confounds(path: Path) -> Path | None:
    """Return the table of head motion beside the preprocessed scan at `path`, or None."""
    if not _has_subject_entity(path):
        return None
    tables = sorted(path.parent.glob("sub-*.tsv"))
    files = select_matching_files(tables, path, SCAN_KEYS, exact=True)
    for file in files:
        if parse_suffix(file) == "timeseries" and parse_entities(file).get("desc") == "confounds":
            return file
    return next((file for file in files if parse_suffix(file) == "motion"), None)


def read_sidecar(path: Path, file_registry: InputFileRegistry) -> Sidecar:
    """Return the fields of the JSON file beside `path`, merged over those that it inherits."""
    if is_standard_input(path):
        return {}
    pattern = f"*{parse_suffix(path)}.json"
    inherited_files = find_inherited_files(path, pattern) if _has_subject_entity(path) else []
    return _read_merged_json([*inherited_files, get_sidecar_path(path)], file_registry)


def read_raw_sidecar(path: Path, file_registry: InputFileRegistry) -> Sidecar:
    """Return the sidecar of the raw scan that `path` was made from, or {} if there is none."""
    if not _has_subject_entity(path):
        return {}
    runs = find_combined_runs(path)
    first_run = runs[0] if runs else path
    files = _find_applicable_files(_list_raw_directories(path), "*pet.json", first_run)
    sidecar = _read_merged_json(files, file_registry)
    if len(runs) < 2:
        return sidecar
    # Combined runs keep the first one's clock, unit and decay reference, but not its frames.
    return {key: value for key, value in sidecar.items() if not isinstance(value, list)}


def read_scan_sidecar(path: Path, file_registry: InputFileRegistry) -> Sidecar:
    """Return the raw scan's sidecar, overridden by that of `path`, which may be preprocessed."""
    return read_raw_sidecar(path, file_registry) | read_sidecar(path, file_registry)


def _has_subject_entity(path: Path) -> bool:
    return "sub" in parse_entities(path)


def _find_arterial_recordings(directories: list[Path], path: Path) -> list[Path]:
    """Return the most specific file of each blood recording that applies to `path`."""
    files = _find_applicable_files(directories, "*_blood.tsv", path, ignored_key="recording")
    # A later file is more specific, and replaces an earlier one of the same recording.
    files_by_recording = {parse_entities(file).get("recording"): file for file in files}
    return [file for file in files_by_recording.values() if not is_venous(file.name)]


def _find_applicable_files(
    directories: list[Path], pattern: str, path: Path, ignored_key: str = ""
) -> list[Path]:
    """Return the files matching `pattern` that apply to `path`, from each directory in turn.

    The entity `ignored_key` may have any value.
    """
    applicable_files = []
    for directory in directories:
        files = sorted(directory.glob(pattern))
        keys = {key for file in files for key in parse_entities(file)} - {ignored_key}
        applicable_files += select_matching_files(files, path, keys)
    return applicable_files


def _list_parents(path: Path) -> list[Path]:
    """Return the absolute parent directories of `path`, nearest first.

    Symbolic links are not resolved, since a data set's files are often links into a separate store.
    """
    return list(Path(os.path.normpath(path.absolute())).parents)


def _list_dataset_directories(path: Path) -> list[Path]:
    """Return the directories from the data set's root to the file's, or just the file's."""
    parents = _list_parents(path)
    for depth, directory in enumerate(parents[:_MAX_ROOT_DEPTH]):
        if (directory / DATASET_DESCRIPTION).is_file():
            return parents[depth::-1]
    return parents[:1]


def _list_raw_directories(path: Path) -> list[Path]:
    """Return the directories from the raw data set's root to that of a derivative's raw scan.

    The list is empty if `path` is not under a directory named `derivatives`.
    """
    parents = _list_parents(path)[:_MAX_DERIVATIVES_DEPTH]
    root = next((parent.parent for parent in parents if parent.name == "derivatives"), None)
    if root is None:
        return []
    entities = parse_entities(path)
    names = [f"{key}-{entities[key]}" for key in ("sub", "ses") if key in entities]
    directories = [root]
    for name in (*names, "pet"):
        directories.append(directories[-1] / name)
    return directories


def _read_merged_json(paths: list[Path], file_registry: InputFileRegistry) -> Sidecar:
    """Merge the fields of those `paths` that exist. Later files take precedence."""
    sidecar: Sidecar = {}
    existing_paths = dict.fromkeys(path.absolute() for path in paths if path.is_file())
    for path in existing_paths:
        with prefix_read_errors(path):
            sidecar |= parse_json(file_registry.read_text(path))
    return sidecar
