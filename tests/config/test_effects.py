"""Each setting declares what it affects, and settings are selected by that tag."""

import json
from typing import Annotated

import pytest
from msgspec import Meta, Struct

from petfit.config.effects import Affects, exclude_settings, get_field_effects, select_settings
from petfit.config.input_options import InputOptions
from petfit.config.settings import Settings
from petfit.io.settings import make_request


class Section(Struct):
    size: int = 3


class FirstRecord(Struct):
    effort: Annotated[float, Meta(ge=0), Affects.THIS_RUN] = 1.0
    errors: Annotated[str, Affects.MODEL] = "t"
    section: Annotated[Section | None, Affects.STUDY_PRIOR] = None


class SecondRecord(Struct):
    end_time: Annotated[float | None, Affects.REGIONAL_RESULTS] = None
    glucose: Annotated[float, Affects.SCAN_SPECIFIC] = 5.0


class UntaggedRecord(Struct):
    value: int


class ConstrainedUntaggedRecord(Struct):
    value: Annotated[int, Meta(ge=0)]


class DoublyTaggedRecord(Struct):
    value: Annotated[int, Affects.THIS_RUN, Affects.MODEL]


RECORDS = (FirstRecord(section=Section()), SecondRecord())
VALUES = {"effort": 1.0, "errors": "t", "section": {"size": 3}, "end_time": None, "glucose": 5.0}


@pytest.mark.parametrize("record_type", [Settings, InputOptions])
def test_every_field_has_one_affects_tag(record_type):
    assert set(get_field_effects(record_type)) == set(record_type.__struct_fields__)


def test_settings_and_input_options_share_no_key():
    """Their fields are selected into one dictionary, where a shared key would hide a value."""
    assert set(Settings.__struct_fields__).isdisjoint(InputOptions.__struct_fields__)


@pytest.mark.parametrize(
    "record_type", [UntaggedRecord, ConstrainedUntaggedRecord, DoublyTaggedRecord]
)
def test_get_field_effects_rejects_field_without_exactly_one_tag(record_type):
    with pytest.raises(TypeError, match=rf"{record_type.__name__}\.value needs exactly one"):
        get_field_effects(record_type)


@pytest.mark.parametrize(
    "effect, selected_keys",
    [
        (Affects.REGIONAL_RESULTS, {"errors", "end_time"}),
        (Affects.STUDY_PRIOR, {"errors", "section"}),
        (Affects.SCAN_SPECIFIC, {"glucose"}),
        (Affects.MODEL, {"errors"}),
    ],
)
def test_select_and_exclude_settings_partition_fields(effect, selected_keys):
    excluded_keys = VALUES.keys() - selected_keys
    assert select_settings(effect, *RECORDS) == {key: VALUES[key] for key in selected_keys}
    assert exclude_settings(effect, *RECORDS) == {key: VALUES[key] for key in excluded_keys}


def test_selected_settings_are_json_serialisable():
    request = make_request(exclude_frames=[3])
    values = exclude_settings(Affects.SCAN_SPECIFIC, request.settings, request.options)
    decoded = json.loads(json.dumps(values))
    assert decoded["exclude_frames"] == [3]
    assert decoded["smc"] == {"effective_size": request.settings.smc.effective_size}


@pytest.mark.parametrize(
    "change, expected",
    [
        ({"errors": "normal"}, {Affects.REGIONAL_RESULTS, Affects.STUDY_PRIOR}),
        ({"dispersion": 4}, {Affects.REGIONAL_RESULTS, Affects.STUDY_PRIOR}),
        ({"end_time": 3000}, {Affects.REGIONAL_RESULTS}),
        ({"vd_statistic": "mean"}, {Affects.REGIONAL_RESULTS}),
        ({"isotope": "C11"}, {Affects.STUDY_PRIOR}),
        ({"free_fraction": 0.1}, {Affects.SCAN_SPECIFIC}),
        ({"effort": 2}, set()),
    ],
)
def test_option_changes_only_selections_that_it_affects(change, expected):
    def select_values(effect, request):
        return select_settings(effect, request.settings, request.options)

    default_request = make_request()
    changed_request = make_request(**change)
    actual = {
        effect
        for effect in Affects
        if select_values(effect, changed_request) != select_values(effect, default_request)
    }
    assert actual == expected
