"""Assign each scan its reference tissue and its segmentation, from PETPrep's masks and tables."""

from dataclasses import replace
from pathlib import Path

from petfit.bids.source import ScanSource, get_scan_key
from petfit.io.bids.names import (
    find_scan_files,
    parse_entities,
    parse_suffix,
    select_matching_files,
)
from petfit.io.tissue.images import is_image_file

_ANATOMICAL_FILE_PATTERNS = ("sub-*/anat/sub-*", "sub-*/ses-*/anat/sub-*")
# The entities that may hold a segmentation's name.
_SEGMENTATION_KEYS = ("seg", "atlas", "desc")
# The `desc` of a reference's file: PETPrep's, and the draft BIDS extension's.
_REFERENCE_DESCRIPTIONS = ("ref", "reference")


def assign_references(
    sources: list[ScanSource], directories: list[Path], label: str
) -> list[ScanSource]:
    """Return `sources`, each with its mask or table of the reference region called `label`.

    The files are sought in `directories`. Tables that hold only a reference's TAC are dropped from
    the sources.
    """
    paths = [path for path in _list_files(directories) if _is_reference_with_label(path, label)]
    masks = [path for path in paths if parse_suffix(path) == "mask" and is_image_file(path)]
    tables = [path for path in paths if path.name.endswith("_tacs.tsv")]
    return [
        _assign_reference(source, masks, tables, label)
        for source in sources
        if not (source.is_table and is_reference_file(source.path))
    ]


def assign_segmentations(
    sources: list[ScanSource], directories: list[Path], name: str
) -> list[ScanSource]:
    """Return `sources`, with each image's `labels` set to the segmentation called `name`.

    The files are sought in `directories`. An image that has none in its space gets an error.
    """
    segmentations = [
        path for path in _list_files(directories) if _is_segmentation_with_name(path, name)
    ]
    return [
        source if source.is_table else _assign_segmentation(source, segmentations, name)
        for source in sources
    ]


def is_reference_file(path: Path) -> bool:
    """Return whether the file's name marks it as the mask or the TAC of a reference region."""
    entities = parse_entities(path)
    return "label" in entities or entities.get("desc") in _REFERENCE_DESCRIPTIONS


def _is_reference_with_label(path: Path, label: str) -> bool:
    """Return whether `path` is a file of the reference region called `label`.

    A file whose name has no label matches "ref" and "reference".
    """
    entities = parse_entities(path)
    file_label = entities.get("label") or entities.get("ref")
    accepted_labels = (file_label.casefold(),) if file_label else _REFERENCE_DESCRIPTIONS
    return label.casefold() in accepted_labels and is_reference_file(path)


def _is_segmentation_with_name(path: Path, name: str) -> bool:
    """Return whether `path` is a _dseg image with `name`, in any case, in a segmentation entity."""
    if parse_suffix(path) != "dseg" or not is_image_file(path):
        return False
    entities = parse_entities(path)
    return name.casefold() in {entities.get(key, "").casefold() for key in _SEGMENTATION_KEYS}


def _list_files(directories: list[Path]) -> list[Path]:
    """Return the anatomical and PET files of all the participants in `directories`, sorted."""
    paths: list[Path] = []
    for directory in directories:
        paths += find_scan_files(directory)
        for pattern in _ANATOMICAL_FILE_PATTERNS:
            paths += directory.glob(pattern)
    return sorted(paths)


def _assign_segmentation(source: ScanSource, segmentations: list[Path], name: str) -> ScanSource:
    """Return `source` with its match in `segmentations` as `labels`, or else with an error."""
    if labels := _find_volume_for_image(segmentations, source.path):
        return replace(source, labels=labels)
    return source.add_error(
        f"has no segmentation called {name}. petfit looks for a _seg-{name}_dseg image in the "
        "image's space."
    )


def _assign_reference(
    source: ScanSource, masks: list[Path], tables: list[Path], label: str
) -> ScanSource:
    """Return `source` with `reference` set to its match in `masks`, or else in `tables`.

    An image prefers a mask, since the reference TAC is then measured exactly as the voxels' are.
    Without a match, a table or a labelled image is returned unchanged, and any other source gets an
    error.
    """
    if not source.is_table and (mask := _find_volume_for_image(masks, source.path)):
        return replace(source, reference=mask)
    pvc_method = parse_entities(source.path).get("pvc")
    for table in tables:
        is_same_scan = get_scan_key(table) == get_scan_key(source.path)
        if is_same_scan and parse_entities(table).get("pvc") == pvc_method:
            return replace(source, reference=table)
    # The reference may also be one of a table's columns, or one of an image's labels.
    if source.is_table or source.labels:
        return source
    return source.add_error(
        f"has no reference called {label}. petfit looks for a _label-{label}_desc-ref_mask in the "
        f"image's space, or a _label-{label}_ table of curves."
    )


def _find_volume_for_image(volumes: list[Path], image_path: Path) -> Path | None:
    """Return the most specific of `volumes` with the image's participant and space, or None."""
    prefix = f"sub-{parse_entities(image_path)['sub']}_"
    candidates = [
        path
        for path in volumes
        if path.name.startswith(prefix) and _infer_space(path) == _infer_space(image_path)
    ]
    participant_volumes = select_matching_files(candidates, image_path, ("sub",))
    session_volumes = select_matching_files(participant_volumes, image_path, ("ses", "trc", "rec"))
    if session_volumes:
        return session_volumes[-1]
    # PETPrep may have made one anatomical image for all the sessions.
    if len(participant_volumes) == 1 and participant_volumes[0].parent.name == "anat":
        return participant_volumes[0]
    return None


def _infer_space(path: Path) -> str | None:
    """Return a volume's space, which defaults to T1w if it is anatomical and else to None."""
    return parse_entities(path).get("space", "T1w" if path.parent.name == "anat" else None)
