"""One image or table to fit in a BIDS data set, and the files that belong to it."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from petfit.errors import InputError
from petfit.io.bids.names import SCAN_KEYS, get_entity_set, parse_entities, read_scan_sidecar
from petfit.io.files import InputFileRegistry, get_stem

_ISOTOPE_PATTERN = re.compile(
    r"(?<![a-z\d])(11-?c|c-?11|18-?f|f-?18|15-?o|o-?15|68-?ga|ga-?68)(?!\d)"
)
_FDG_PATTERN = re.compile(r".*FLU(ORO)?2?DEOXY.*GLUCOSE")
_MAX_TRACER_NAME_CHARACTERS = 40
# BIDS reserves these reconstruction labels, and allows a number after each.
_SKIP_REASON_BY_RECONSTRUCTION = {
    "nacdyn": "not corrected for attenuation",
    "nacstat": "static, and not corrected for attenuation",
    "acstat": "static",
}

# The (key, label) entities that identify a scan. A subset is a more general key, as a file that
# applies to several scans has.
type ScanKey = frozenset[tuple[str, str]]


def get_scan_key(path: Path) -> ScanKey:
    """Return the entities in the file's name that identify its scan, such as subject and run."""
    return get_entity_set(path, SCAN_KEYS)


def is_raw_blood_file(path: Path) -> bool:
    """Return whether the file is named as a BIDS blood recording, and not as processed blood."""
    return path.name.endswith("_blood.tsv")


@dataclass(frozen=True)
class ScanSource:
    """An image or a table of regional TACs, with the later runs of the same injection."""

    path: Path
    is_table: bool
    mask: Path | None = None
    blood: tuple[Path, ...] = ()  # if empty, the raw recordings are found when the scan is read
    error_message: str | None = None  # why it cannot be fitted; it follows the path in a message
    later_runs: tuple[Path, ...] = ()
    omitted_entities: tuple[str, ...] = ()  # keys of the file's name that its results' names lack
    lacks_processed_blood: bool = False  # in a study that has some
    reference: Path | None = None  # a mask or a table
    labels: Path | None = None

    @property
    def runs(self) -> tuple[Path, ...]:
        """The files of all the injection's runs, in order."""
        return (self.path, *self.later_runs)

    @property
    def kind(self) -> str:
        """The kind of its results, as the study's outputs name it: "regions" or "maps"."""
        return "regions" if self.is_table else "maps"

    @property
    def participant(self) -> str:
        """The participant's label, without "sub-"."""
        return parse_entities(self.path)["sub"]

    @property
    def is_processed(self) -> bool:
        """Whether it is an image that was preprocessed or corrected for partial volume."""
        return not self.is_table and bool({"desc", "pvc"} & parse_entities(self.path).keys())

    @property
    def name(self) -> str:
        """The entities with which the names of its results start, such as "sub-01_ses-test"."""
        return self.format_name_without(*self.omitted_entities)

    @property
    def skip_reason(self) -> str | None:
        """Why its reconstruction is not meant to be fitted, or None if it is."""
        label = parse_entities(self.path).get("rec", "")
        reason = _SKIP_REASON_BY_RECONSTRUCTION.get(label.lower().rstrip("0123456789"))
        return reason and f"The reconstruction {label} is {reason}, so it is not fitted."

    @cached_property
    def tracer(self) -> str:
        """The tracer's name in upper case, without its isotope or punctuation, or "UNKNOWN"."""
        try:
            sidecar = read_scan_sidecar(self.path, InputFileRegistry())
        except InputError:
            sidecar = {}
        name = str(sidecar.get("tracername") or parse_entities(self.path).get("trc", ""))
        name = _ISOTOPE_PATTERN.sub("", unicodedata.normalize("NFKC", name.lower()))
        name = re.sub(r"[^A-Z0-9]", "", name.upper())
        return _FDG_PATTERN.sub("FDG", name)[:_MAX_TRACER_NAME_CHARACTERS] or "UNKNOWN"

    @property
    def cohort(self) -> str:
        """The name of the scans that share its prior: the tracer and any partial volume correction.

        The correction is included because it changes every value.
        """
        pvc_method = parse_entities(self.path).get("pvc")
        return f"{self.tracer}_pvc-{pvc_method}" if pvc_method else self.tracer

    def format_name_without(self, *keys: str) -> str:
        """Return the entities of the file's name, joined by "_", except those with these keys.

        An image's `desc` is always left out, since it only says that the image was preprocessed.
        """
        excluded_keys = keys if self.is_table else (*keys, "desc")
        *entities, _suffix = get_stem(self.path).split("_")
        return "_".join(
            entity for entity in entities if entity.partition("-")[0] not in excluded_keys
        )

    def add_error(self, message: str) -> ScanSource:
        """Return a copy that cannot be fitted because of `message`. An earlier error is kept."""
        return replace(self, error_message=self.error_message or message)

    def is_owner_of(self, path: Path) -> bool:
        """Return whether `path` is named for this scan or one of its runs, in any space."""
        entity_sets = [get_entity_set(run) for run in self.runs]
        result_entities = frozenset(
            (key, label) for key, label in entity_sets[0] if key not in self.omitted_entities
        )
        identities = map(self._select_identifying_entities, [*entity_sets, result_entities])
        return self._select_identifying_entities(get_entity_set(path)) in identities

    def _select_identifying_entities(self, entities: ScanKey) -> ScanKey:
        """Return the entities that distinguish two sources of this one's kind.

        For tables that is every entity, except the one that names the kind of result.
        """
        if self.is_table:
            return frozenset((key, label) for key, label in entities if key != "kinpar")
        return frozenset((key, label) for key, label in entities if key in (*SCAN_KEYS, "pvc"))
