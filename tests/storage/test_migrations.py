"""Upgrading the archived records and tables of released formats in memory."""

import copy
import json
import tarfile
from functools import cache
from pathlib import Path

import pytest

from petfit.storage.migrations import migrate_column_names, migrate_record

DERIVATIVE = "study/derivatives/petfit-bayes"
STUDY_RECORD = f"{DERIVATIVE}/priors/trc-UNKNOWN_model-BMA_study.json"
IMAGE_RECORD = f"{DERIVATIVE}/sub-01/pet/sub-01_model-BMA_mimap-run.json"
TABLE = f"{DERIVATIVE}/sub-01/pet/sub-01_model-BMA_kinpar.tsv"
FORMAT_2_FEATURES = ("shared_errors", "distinct_tissues", "local_prior")


@cache
def read_archive(format_version):
    """Return the content of each file in the format's archive, by path."""
    with tarfile.open(Path(__file__).with_name(f"format-{format_version}.tar.xz")) as archive:
        return {file.name: archive.extractfile(file).read() for file in archive if file.isfile()}


def read_record(format_version, path):
    return json.loads(read_archive(format_version)[path])


def read_all_records(format_version):
    suffixes = ("run.json", "study.json", "comparison.json")
    paths = [path for path in read_archive(format_version) if path.endswith(suffixes)]
    return [read_record(format_version, path) for path in paths]


def read_column_names(format_version):
    return read_archive(format_version)[TABLE].decode().splitlines()[0].split("\t")


def migrate_copy(record):
    migrated = copy.deepcopy(record)
    migrate_record(migrated)
    return migrated


@pytest.mark.parametrize(
    "path, warning_codes",
    [
        ("maps/run.json", []),
        ("curves/run.json", ["uncoded", "flagged"]),
        (IMAGE_RECORD, ["mask_made"]),
    ],
    ids=["maps", "curves", "bids"],
)
def test_migrate_record_adds_only_codes_and_disabled_features_to_format_1_run(path, warning_codes):
    record = read_record(1, path)
    assert record["settings"].keys().isdisjoint(FORMAT_2_FEATURES)
    settings = record["settings"] | dict.fromkeys(FORMAT_2_FEATURES, False)
    assert migrate_copy(record) == record | {"settings": settings, "warning_codes": warning_codes}


def test_migrate_record_adds_empty_inputs_to_format_1_study():
    record = read_record(1, STUDY_RECORD)
    assert "inputs" not in record
    assert migrate_copy(record) == record | {"inputs": []}


def test_migrate_record_leaves_format_2_records_unchanged():
    records = read_all_records(2)
    assert len(records) == 14
    assert [migrate_copy(record) for record in records] == records


def test_migrate_record_is_idempotent():
    records = [migrate_copy(record) for record in read_all_records(1)]
    assert len(records) == 5
    assert [migrate_copy(record) for record in records] == records


def test_migrate_record_infers_codes_if_their_count_differs_from_warnings():
    record = read_record(2, "curves/run.json")
    record["warning_codes"].pop()
    assert migrate_copy(record)["warning_codes"] == ["uncoded", "flagged"]


@pytest.mark.parametrize(
    "reference, expected",
    [
        ({"name": "the reference 'pons'"}, ["pons"]),
        ({"name": "the reference 'left lobe', 'right lobe'"}, ["left lobe", "right lobe"]),
        ({"name": "the reference 'a, b'", "regions": ["a, b"]}, ["a, b"]),
    ],
    ids=["one", "two", "already listed"],
)
def test_migrate_record_lists_regions_of_named_reference(reference, expected):
    """The archived reference is a mask, so the record is edited to have a named one."""
    record = read_record(2, "reference/run.json")
    record["stated"]["reference_regions"] = ["pattern"]
    record["learned"]["reference"] |= reference
    assert migrate_copy(record)["learned"]["reference"]["regions"] == expected


@pytest.mark.parametrize("key", ["settings", "warnings", "stated", "learned"])
@pytest.mark.parametrize("value", [None, 3, "text"])
def test_migrate_record_leaves_value_of_wrong_type_for_schema_to_reject(key, value):
    record = read_record(1, "curves/run.json") | {key: value}
    assert migrate_copy(record)[key] == value


def test_migrate_column_names_converts_format_1_header_to_format_2():
    names = read_column_names(1)
    assert "vB" in names
    # Format 2 also appends columns.
    assert migrate_column_names(names, 1) == read_column_names(2)[: len(names)]


def test_migrate_column_names_leaves_format_2_header_unchanged():
    names = [*read_column_names(2), "vB"]
    assert migrate_column_names(names, 2) == names
