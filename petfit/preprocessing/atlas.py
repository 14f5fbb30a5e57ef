"""A label image with its regions' names: look-up of regions by name or number, and merging."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from petfit.errors import InputError, Remedy
from petfit.numerics.arrays import Array
from petfit.preprocessing.masks import convert_to_labels

# The larger of two fractions must reach this: labelled voxels that lie in the mask, and mask voxels
# that are labelled. The first is high for an atlas of few regions, and the second for a small mask.
_MIN_OVERLAP_FRACTION = 0.6
# A hemisphere as a separate word, as in Left-Putamen, ctx-lh-insula, Putamen_L or "Pallidum (R)".
_HEMISPHERE_PATTERN = re.compile(
    r"(?:^|[\s_.,(-]+)(?:left|right|lh|rh|l|r)(?:\)|(?=$|[\s_.,-]))", re.IGNORECASE
)
_SUGGESTION_COUNT = 5


@dataclass(frozen=True)
class Atlas:
    """A label image on the scan's grid, in which 0 is no region, and the regions' names."""

    labels: Array  # int32
    names: dict[int, str]  # by label; may be incomplete or empty

    def get_name(self, label: int) -> str:
        """Return the name of the region `label`, or its number if it has no name."""
        return self.names.get(label) or str(label)

    def find_labels(self, queries: tuple[str, ...]) -> list[int]:
        """Return the sorted labels that `queries` name or number. See `resolve_region_names`."""
        return resolve_region_names(queries, self.names, self._find_present_labels())

    def merge_regions(self, merge_table: Mapping[str, str], merge_sides: bool) -> Atlas:
        """Return an atlas in which regions are renamed, and those that share a name are merged.

        `merge_table` maps a region's name or number to its new name, and `merge_sides` removes the
        hemisphere from every name. A merged region takes the lowest of its labels.
        """
        if not (merge_table or merge_sides):
            return self
        new_names = self._rename_regions(merge_table, merge_sides)
        lowest_label = {name: label for label, name in sorted(new_names.items(), reverse=True)}
        old_labels = sorted({0, *new_names})
        new_labels = np.array(
            [lowest_label[new_names[label]] if label else 0 for label in old_labels], np.int32
        )
        return Atlas(
            labels=new_labels[np.searchsorted(old_labels, self.labels)],
            names={label: name for name, label in lowest_label.items()},
        )

    def validate_overlap(self, mask: Array) -> None:
        """Raise InputError if the regions barely overlap `mask`, as in another space."""
        is_labelled = self.labels != 0
        overlap_count = np.sum(is_labelled & mask)
        fraction_of_labelled = overlap_count / is_labelled.sum()
        fraction_of_mask = overlap_count / mask.sum()
        if max(fraction_of_labelled, fraction_of_mask) < _MIN_OVERLAP_FRACTION:
            raise InputError(
                f"does not overlie the scan: {fraction_of_labelled:.0%} of its labelled voxels are "
                f"in the mask, and they fill {fraction_of_mask:.0%} of it. Bring the two into one "
                "space."
            )

    def _rename_regions(self, merge_table: Mapping[str, str], merge_sides: bool) -> dict[int, str]:
        """Return the new name of every label in the image."""
        if merge_sides and not self.names:
            raise InputError(
                "--merge-sides needs the regions' names.",
                Remedy(default="Give --label-names.", bids="Give `petfit run --label-names`."),
            )
        present_labels = self._find_present_labels()
        new_names = {label: self.get_name(label) for label in present_labels}
        if merge_sides:
            new_names = {label: remove_hemisphere(name) for label, name in new_names.items()}
        for query, new_name in merge_table.items():
            for label in resolve_region_names([query], self.names, {*present_labels, *self.names}):
                if label in new_names:
                    new_names[label] = new_name
        return new_names

    def _find_present_labels(self) -> list[int]:
        """Return the nonzero labels that occur in the image, in ascending order."""
        return [label for label in np.unique(self.labels).tolist() if label]


@dataclass(frozen=True)
class RowLabels:
    """The region of each TAC, and the regions' names. The defaults mean that there is no atlas."""

    labels: Array | None = None  # int32, shape (row_count,); 0 is no region
    names: dict[int, str] = field(default_factory=dict)


def make_atlas(values: Array, names: Mapping[int, str]) -> Atlas:
    """Make an Atlas from an image's `values`, or raise InputError if they are not valid labels."""
    return Atlas(convert_to_labels(values), dict(names))


def label_masked_voxels(
    atlas: Atlas | None, mask: Array, merge_table: Mapping[str, str], merge_sides: bool
) -> RowLabels:
    """Return the label of each voxel in the boolean `mask`, after `Atlas.merge_regions`.

    Raises:
        InputError: Regions are to be merged without an atlas, or the mask contains no region.
    """
    if atlas is None:
        if merge_table or merge_sides:
            raise InputError("regions can be merged only with --labels.")
        return RowLabels()
    merged = atlas.merge_regions(merge_table, merge_sides)
    return RowLabels(convert_to_labels(merged.labels[mask]), merged.names)


def remove_hemisphere(name: str) -> str:
    """Return a region's `name` without "Left", "rh" or the like, unless nothing would remain."""
    return _HEMISPHERE_PATTERN.sub("", name).strip(" _.,-") or name


def resolve_region_names(
    queries: Iterable[str], names: Mapping[int, str], numbered_labels: Iterable[int] = ()
) -> list[int]:
    """Return the sorted labels of the regions that a user's `queries` refer to.

    An exact name takes precedence. Otherwise case and separators are ignored, and a name without
    its hemisphere selects both hemispheres.

    Args:
        queries: Names or numbers. Commas separate regions, unless they are part of a name.
        names: The regions' names, by label.
        numbered_labels: The labels that may also be selected by their number.

    Raises:
        InputError: A query matches no region.
    """
    exact_matches = {name: [label] for label, name in names.items()}
    loose_matches = _index_labels_by_alias(names, numbered_labels)
    selected_labels: set[int] = set()
    for query in queries:
        terms = [query] if _normalise_name(query) in loose_matches else query.split(",")
        for term in terms:
            labels = exact_matches.get(term.strip()) or loose_matches.get(_normalise_name(term))
            if labels is None:
                candidates = list(exact_matches or loose_matches)
                nearest = difflib.get_close_matches(term, candidates, _SUGGESTION_COUNT, cutoff=0)
                raise InputError(
                    f"no region has the name or number {term.strip()!r}. The nearest are {nearest}."
                )
            selected_labels.update(labels)
    return sorted(selected_labels)


def _index_labels_by_alias(
    names: Mapping[int, str], numbered_labels: Iterable[int]
) -> dict[str, list[int]]:
    """Map each number, and each normalised name with and without its hemisphere, to its labels."""
    labels_by_alias = {str(label): [label] for label in numbered_labels}
    for label, name in names.items():
        full_name = _normalise_name(name)
        bilateral_name = _normalise_name(remove_hemisphere(name))
        labels_by_alias.setdefault(full_name, []).append(label)
        if bilateral_name != full_name:
            labels_by_alias.setdefault(bilateral_name, []).append(label)
    return labels_by_alias


def _normalise_name(name: str) -> str:
    """Return `name` in lower case, with single spaces in place of its separators."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
