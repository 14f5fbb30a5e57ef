"""What each setting affects, declared in its annotation as `Annotated[type, Affects.X]`."""

import enum
import functools
from typing import Any, get_type_hints

import msgspec
from msgspec import Struct


class Affects(enum.Flag):
    """What a setting can change, beyond the maps and the time of the run that it is given to."""

    # Only voxel maps, additional outputs, Monte Carlo error or speed.
    THIS_RUN = 0
    # The posterior of a regional TAC, so scans that are compared should agree in it.
    REGIONAL_RESULTS = 1
    # The prior that is learned for a study, so all the jobs that share the prior must agree in it.
    STUDY_PRIOR = 2
    # A value that is expected to differ between the scans of one study.
    SCAN_SPECIFIC = 4
    # The likelihood or the prior.
    MODEL = REGIONAL_RESULTS | STUDY_PRIOR


@functools.cache
def get_field_effects(record_type: type[Struct]) -> dict[str, Affects]:
    """Return the `Affects` tag of each field. A field without exactly one is a TypeError."""
    effects = {}
    for name, annotation in get_type_hints(record_type, include_extras=True).items():
        metadata = getattr(annotation, "__metadata__", ())
        tags = [item for item in metadata if isinstance(item, Affects)]
        if len(tags) != 1:
            raise TypeError(f"{record_type.__name__}.{name} needs exactly one Affects tag")
        effects[name] = tags[0]
    return effects


def select_settings(effect: Affects, *records: Struct) -> dict[str, Any]:
    """Return the fields of `records` that have `effect`, as JSON-compatible values by key."""
    return _filter_settings(effect, records, has_effect=True)


def exclude_settings(effect: Affects, *records: Struct) -> dict[str, Any]:
    """Return the fields of `records` that lack `effect`, as JSON-compatible values by key."""
    return _filter_settings(effect, records, has_effect=False)


def _filter_settings(
    effect: Affects, records: tuple[Struct, ...], has_effect: bool
) -> dict[str, Any]:
    """Return the fields of `records` that have `effect` if `has_effect`, or else that lack it."""
    return {
        name: msgspec.to_builtins(getattr(record, name))
        for record in records
        for name, effects in get_field_effects(type(record)).items()
        if (effect in effects) == has_effect
    }
