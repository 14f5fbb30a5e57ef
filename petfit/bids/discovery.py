"""Find what can be fitted in a BIDS data set: images and regional TACs, with masks and blood."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from petfit.bids.processed_blood import assign_processed_blood, find_processed_blood
from petfit.bids.references import assign_references, assign_segmentations
from petfit.bids.source import ScanKey, ScanSource, get_scan_key
from petfit.errors import InputError, Interface, format_error
from petfit.io.bids.injections import group_by_injection
from petfit.io.bids.names import (
    find_scan_files,
    parse_entities,
    parse_suffix,
    select_matching_files,
)
from petfit.io.tissue.images import is_image_file

# Labels of `desc`, from the most processed image to the raw one.
_PREFERRED_DESCRIPTIONS = ("preproc", "hmc", "mc", None)
# The least resampled space first; None is the scan's own. A template's voxels are interpolated, and
# there are many times as many.
_PREFERRED_SPACES = (None, "T1w")
# The entities in which a mask must agree with its image.
_GRID_KEYS = ("space", "cohort", "res")


@dataclass(frozen=True)
class DiscoveryOptions:
    """The options of `petfit bids` that select the data set's files."""

    space: str | None = None
    raw_blood: bool = False  # ignore processed blood
    processed_blood: str | None = None  # the name of an analysis or derivative
    separate_runs: bool = False
    reference: str | None = None  # the reference region's label
    labels: str | None = None  # a segmentation's name


def find_sources(bids_root: Path, output_path: Path, options: DiscoveryOptions) -> list[ScanSource]:
    """Return every image and table of a data set and its derivatives, ordered by participant.

    A scan that cannot be fitted is included, with its `error_message` set.

    Args:
        bids_root: A raw data set, or one of its derivatives.
        output_path: The directory of petfit's results, which is not searched.
        options: The user's choices among the files.
    """
    directories = [bids_root, *_list_derivatives(bids_root / "derivatives", output_path)]
    files = sorted(path for directory in directories for path in find_scan_files(directory))
    sources = _mark_name_clashes(_select_sources(_group_by(files, get_scan_key), options.space))
    if not options.separate_runs:
        sources = _join_runs(sources)
    if options.labels:
        sources = assign_segmentations(sources, directories, options.labels)
    if options.reference:
        sources = assign_references(sources, directories, options.reference)
    if not options.raw_blood:
        blood_directories = [*directories, *_list_sibling_derivatives(bids_root)]
        blood_files = find_processed_blood(blood_directories, options.processed_blood)
        sources = assign_processed_blood(sources, blood_files)
    return sorted(
        sources,
        key=lambda source: (source.participant, sorted(get_scan_key(source.path)), source.is_table),
    )


def _list_derivatives(parent: Path, excluded: Path) -> list[Path]:
    """Return the sorted subdirectories of `parent`, except `excluded`."""
    return [path for path in sorted(parent.glob("*/")) if path.resolve() != excluded.resolve()]


def _list_sibling_derivatives(bids_root: Path) -> list[Path]:
    """Return the data set's other derivatives, if `bids_root` is itself a derivative."""
    parent = bids_root.absolute().parent
    return _list_derivatives(parent, bids_root) if parent.name == "derivatives" else []


def _group_by[T, K: Hashable](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def _select_sources(
    files_by_scan: dict[ScanKey, list[Path]], requested_space: str | None
) -> Iterator[ScanSource]:
    """Yield each scan's most processed images in the study's space, and its tables."""
    images_by_scan = {scan: _find_best_images(files) for scan, files in files_by_scan.items()}
    space = _select_study_space(list(images_by_scan.values()), requested_space)
    sources_by_scan = {
        scan: [
            *_select_in_space(images_by_scan[scan], files, space, requested_space is not None),
            *_find_tables(files),
        ]
        for scan, files in files_by_scan.items()
    }
    for scan, files in files_by_scan.items():
        # Those with a more general or a more specific key, such as a whole scan and its runs.
        related_sources = [
            source
            for other_scan in files_by_scan
            if other_scan < scan or scan < other_scan
            for source in sources_by_scan[other_scan]
        ]
        data_files = [path for path in files if parse_suffix(path) in ("pet", "blood")]
        if data_files and not sources_by_scan[scan] and not related_sources:
            yield ScanSource(data_files[0], is_table=False).add_error(
                "belongs to a scan with no raw or preprocessed image, and no regional curves."
            )
        # Preprocessing may have joined a scan's runs into one image, which supersedes the raw runs.
        has_joined_image = any(
            source.is_processed and get_scan_key(source.path) < scan for source in related_sources
        )
        for source in sources_by_scan[scan]:
            if source.is_table or source.is_processed or not has_joined_image:
                yield source


def _select_volumes(files: list[Path], suffix: str) -> list[Path]:
    """Return the images with this BIDS suffix. An Analyze image is represented by its header."""
    return [
        path
        for path in files
        if parse_suffix(path) == suffix and is_image_file(path) and ".img" not in path.suffixes
    ]


def _find_tables(files: list[Path]) -> list[ScanSource]:
    """Return a source for each of `files` that is named *_tacs.tsv."""
    return [ScanSource(path, is_table=True) for path in files if path.name.endswith("_tacs.tsv")]


def _find_best_images(files: list[Path]) -> list[ScanSource]:
    """Return a scan's most processed images, in every space and for each partial volume method."""
    volumes = _select_volumes(files, "pet")
    images = []
    for paths in _group_by(volumes, lambda path: parse_entities(path).get("pvc")).values():
        paths_by_description = _group_by(paths, lambda path: parse_entities(path).get("desc"))
        for description in _PREFERRED_DESCRIPTIONS:
            if best_paths := paths_by_description.get(description):
                images += [ScanSource(path, is_table=False) for path in best_paths]
                break
    return [image for image in images if image.is_processed] or images


def _get_space(image: ScanSource) -> str | None:
    """Return the `space` entity of the image's file name, or None if it has none."""
    return parse_entities(image.path).get("space")


def _is_raw(image: ScanSource) -> bool:
    """Return whether the image was neither preprocessed nor resampled."""
    return not (image.is_processed or _get_space(image))


def _format_spaces(spaces: Iterable[str | None]) -> str:
    """Return the distinct `spaces`, sorted and comma-separated, with "its own" for None."""
    return ", ".join(sorted({space or "its own" for space in spaces}))


def _select_study_space(
    images_by_scan: list[list[ScanSource]], requested_space: str | None
) -> str | None:
    """Return `requested_space`, or else the space in which most scans were preprocessed."""
    scan_counts = Counter[str | None]()
    for images in images_by_scan:
        scan_counts.update(
            {_get_space(image) for image in images if not (image.skip_reason or _is_raw(image))}
        )
    if requested_space and requested_space not in scan_counts and any(images_by_scan):
        raise InputError(
            f"no image is in the space {requested_space}. Each is in one of these: "
            f"{_format_spaces(scan_counts or [None])}. Give one with --space, or leave that out."
        )
    other_spaces = sorted(scan_counts.keys() - set(_PREFERRED_SPACES), key=str)
    candidates = [*_PREFERRED_SPACES, *other_spaces]  # the first wins a tie
    return requested_space or max(candidates, key=lambda space: scan_counts[space])


def _select_in_space(
    images: list[ScanSource], files: list[Path], space: str | None, is_space_requested: bool
) -> list[ScanSource]:
    """Return one scan's images in `space`, with their masks from `files`.

    Unless the user requested a space, a scan that was never preprocessed is fitted as it is.
    """
    accepts_raw = not is_space_requested and all(map(_is_raw, images))
    selected_images = [image for image in images if accepts_raw or _get_space(image) == space]
    if images and not selected_images:
        message = (
            f"is not in the study's space ({_format_spaces([space])}), but only in these: "
            f"{_format_spaces(map(_get_space, images))}. Preprocess it like the others, or choose "
            "another with --space."
        )
        return [images[0].add_error(message)]
    return [replace(image, mask=_find_mask(image.path, files)) for image in selected_images]


def _find_mask(image_path: Path, files: list[Path]) -> Path | None:
    """Return the brain mask on the image's grid, preferring one in its directory, or None."""
    volumes = _select_volumes(files, "mask")
    masks = [path for path in volumes if parse_entities(path).get("desc") == "brain"]
    masks.sort(key=lambda mask: mask.parent != image_path.parent)
    matching_masks = select_matching_files(masks, image_path, _GRID_KEYS, exact=True)
    return matching_masks[0] if matching_masks else None


def _mark_name_clashes(sources: Iterable[ScanSource]) -> list[ScanSource]:
    """Replace sources of one name, which would write the same files, with one that has an error."""
    unique_sources = []
    for group in _group_by(sources, lambda source: (source.name, source.is_table)).values():
        source, *duplicates = group
        if duplicates:
            source = ScanSource(source.path, source.is_table).add_error(
                f"has the same name as {duplicates[0].path}. Keep one, or give its directory as "
                "BIDS_DIR."
            )
        unique_sources.append(source)
    return unique_sources


def _join_runs(sources: list[ScanSource]) -> list[ScanSource]:
    """Replace the runs of each injection with one source."""
    existing_names = {(source.name, source.is_table) for source in sources}
    joined_sources = []
    for runs in _group_by(sources, _get_run_group_key).values():
        if len(runs) == 1:
            joined_sources += runs
            continue
        injections = _split_by_injection(runs)
        first = injections[0]
        is_name_free = (first.format_name_without("run"), first.is_table) not in existing_names
        # As in PETPrep and bloodstream, a scan that has all the runs is named without a run.
        if len(injections) == 1 and is_name_free:
            injections = [replace(first, omitted_entities=("run",))]
        joined_sources += injections
    return joined_sources


def _get_run_group_key(source: ScanSource) -> Hashable:
    """Return a key that is equal for the sources that may be runs of one injection."""
    if "run" in parse_entities(source.path) and not source.skip_reason:
        return (source.format_name_without("run"), source.is_table, source.tracer)
    return source.path


def _split_by_injection(runs: list[ScanSource]) -> list[ScanSource]:
    """Return one source for each injection among `runs`, with the first error of its runs."""
    runs_by_path = {run.path: run for run in runs}
    try:
        path_groups = group_by_injection(list(runs_by_path))
    except InputError as error:
        return [run.add_error(format_error(error, Interface.BIDS)) for run in runs]
    injections = []
    for first_path, *later_paths in path_groups:
        injection = replace(runs_by_path[first_path], later_runs=tuple(later_paths))
        for path in later_paths:
            if message := runs_by_path[path].error_message:
                injection = injection.add_error(f"continues in {path}, which {message}")
        injections.append(injection)
    return injections
