"""Results of each released format, as that release wrote them: see scripts/archive_results.sh.

They must be readable by `show`, `--prior`, `compare` and `bids group` even after petfit's code or
its libraries have changed, although `run` and `curves` then treat them as stale.
"""

import json
import shutil
import tarfile
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

from petfit.domains.volume import read_volume
from petfit.io.priors import read_prior
from petfit.storage.manifest import format_json, read_manifest
from petfit.storage.run_record import RunRecord
from tests.commands import parse_tsv, read_files

DERIVATIVE = "derivatives/petfit-bayes"
RUN_COUNTS = {1: 4, 2: 9}  # by format version
# The changelog's settings for the model of version 0.1.0.
FORMAT_1_SETTINGS = """
errors = "t"
shared_errors = false
distinct_tissues = false
local_prior = false
order_prior = [1, 1, 1]
"""
only_format_2 = pytest.mark.parametrize("format_version", [2], ids=["format-2"])


@pytest.fixture(params=RUN_COUNTS, ids="format-{}".format)
def format_version(request):
    return request.param


@pytest.fixture
def archive_root(format_version, tmp_path):
    """Extract the archive, and return its root directory."""
    with tarfile.open(Path(__file__).with_name(f"format-{format_version}.tar.xz")) as archive:
        archive.extractall(tmp_path)
    for path in tmp_path.rglob("*run.json"):
        write_blank_report(path)
    return tmp_path


def write_blank_report(record_path):
    """Write a blank file for the report that the archive omits, and update the record's hashes.

    The record is edited as text, so that everything else stays as its release wrote it.
    """
    text = record_path.read_text()
    record = json.loads(text)
    (index,) = (i for i, name in enumerate(record["outputs"]) if name.endswith(".html"))
    report = b" " * record["output_bytes"][index]
    (record_path.parent / record["outputs"][index]).write_bytes(report)
    if "seal" in record:  # format 1 has no hashes
        text = text.replace(record["output_sha256"][index], sha256(report).hexdigest())
        checksum = sha256(text.replace(record["seal"], "").encode()).hexdigest()
        record_path.write_text(text.replace(record["seal"], checksum))


def is_subset(expected, actual):
    """Return whether `actual` has every nested key of `expected`, with an equal value."""
    if isinstance(expected, dict):
        return all(key in actual and is_subset(expected[key], actual[key]) for key in expected)
    return actual == expected


def assert_tables_match(actual_text, expected_text):
    """Compare two TSV tables, allowing for another processor's rounding."""
    actual_rows, expected_rows = parse_tsv(actual_text), parse_tsv(expected_text)
    assert list(actual_rows[0]) == list(expected_rows[0])
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        for column, cell in expected.items():
            if actual[column] != cell:
                assert float(actual[column]) == pytest.approx(float(cell), rel=1e-4), column


def assert_draws_match(path, column, median, sd):
    draws = [float(row[column]) for row in parse_tsv(path.read_text())]
    # Four Monte Carlo errors of the stored median.
    assert np.median(draws) == pytest.approx(float(median), abs=0.36 * float(sd))


def test_read_manifest_reads_every_record_without_loss(archive_root, format_version):
    paths = list(archive_root.rglob("*run.json"))
    assert len(paths) == RUN_COUNTS[format_version]
    for path in paths:
        record = read_manifest(path, RunRecord)
        assert record.format_version == format_version
        assert is_subset(json.loads(path.read_text()), json.loads(format_json(record)))
        assert record.is_intact(path.parent) and len(record.warning_codes) == len(record.warnings)


def test_show_draws_the_stored_posterior(cli, archive_root, format_version):
    draws_path = archive_root / "a.tsv"
    options = ["-o", archive_root / "a.png", "--draws", draws_path, "--overwrite"]
    result = cli("show", archive_root / "maps", "--voxel", 5, 7, 6, *options)
    assert format_version > 1 or "current version's model" in result.stderr
    vd, sd = (
        read_volume(archive_root / f"maps/{name}.nii.gz")[5, 7, 6] for name in ("vd", "vd_sd")
    )
    assert_draws_match(draws_path, "vd", vd, sd)

    cli("show", archive_root / "curves", "--curve", "cortex", *options)
    (row,) = parse_tsv((archive_root / "curves/results.tsv").read_text())
    assert_draws_match(draws_path, "ki", row["ki"], row["ki_sd"])


@only_format_2
def test_show_draws_a_region_of_a_reference_run(cli, archive_root):
    options = ["-o", archive_root / "a.png", "--draws", archive_root / "a.tsv"]
    cli("show", archive_root / "reference", "--curve", "cortex", *options)
    regions = parse_tsv((archive_root / "reference/regions.tsv").read_text())
    (row,) = (row for row in regions if row["region"] == "cortex")
    assert_draws_match(archive_root / "a.tsv", "bp", row["bp"], row["bp_sd"])


def test_stale_results_are_replaced_only_with_overwrite(cli, archive_root, format_version):
    table, before = (
        archive_root / "study/sub-01/pet/sub-01_tacs.tsv",
        read_files(archive_root / "curves"),
    )
    command = ["curves", table, "--config", "irreversible", "-o", archive_root / "curves"]
    if format_version == 1:
        expected_cause = "an earlier petfit made them"
    else:
        command, expected_cause = [*command, "--seed", 1], "seed"
    assert expected_cause in cli(*command, code=2).stderr
    assert read_files(archive_root / "curves") == before
    cli(*command, "--overwrite")
    assert "up to date" in cli(*command).stderr


def test_run_with_stored_prior_reproduces_stored_maps(cli, archive_root, format_version):
    scan, mask = (
        archive_root / "study/sub-01/pet/sub-01_pet.nii.gz",
        archive_root / "phantom/mask.nii.gz",
    )
    command = ["run", scan, "--mask", mask, "--prior", archive_root / "maps"]
    output_directory = archive_root / "default"
    cli(*command, "-o", output_directory)
    prior = read_prior(archive_root / "maps")
    assert json.loads((archive_root / "default/prior.json").read_text())["clusters"]
    assert read_prior(archive_root / "default") == prior
    if format_version == 1:
        (archive_root / "old.toml").write_text(FORMAT_1_SETTINGS)
        output_directory = archive_root / "old_model"
        cli(*command, "--config", archive_root / "old.toml", "-o", output_directory)
    expected, sd = (read_volume(archive_root / f"maps/{name}.nii.gz") for name in ("vd", "vd_sd"))
    errors = (read_volume(output_directory / "vd.nii.gz") - expected)[sd > 0] / sd[sd > 0]
    # Another processor rounds differently, and two runs then differ by 0.13 SD.
    assert np.sqrt(np.mean(errors**2)) < 0.15


def test_compare_retest_reads_a_stored_table(cli, archive_root):
    shutil.copytree(archive_root / "curves", archive_root / "copy")
    (archive_root / "pairs.tsv").write_text("first\tsecond\ncurves\tcopy\n")
    (actual,) = parse_tsv(cli("compare", "retest", archive_root / "pairs.tsv").stdout)
    (expected,) = parse_tsv((archive_root / "curves/results.tsv").read_text())
    assert actual["curve"] == "cortex" and float(actual["variability"]) == 0
    assert float(actual["mean"]) == pytest.approx(float(expected["ki"]))


@only_format_2
def test_compare_retest_reads_the_regions_of_a_reference_run(cli, archive_root):
    shutil.copytree(archive_root / "reference", archive_root / "copy")
    (archive_root / "pairs.tsv").write_text("first\tsecond\nreference\tcopy\n")
    command = ["compare", "retest", archive_root / "pairs.tsv", "--regions", "cortex"]
    (actual,) = parse_tsv(cli(*command).stdout)
    regions = parse_tsv((archive_root / "reference/regions.tsv").read_text())
    (expected,) = (row for row in regions if row["region"] == "cortex")
    assert float(actual["mean"]) == pytest.approx(float(expected["bp"]))


@only_format_2
@pytest.mark.parametrize(
    "kind, names", [("retest", ["pairs.tsv"]), ("occupancy", ["baseline", "blocked"])]
)
def test_compare_reproduces_the_stored_comparison(cli, archive_root, kind, names):
    directory = archive_root / "regional"
    result = cli("compare", kind, *(directory / name for name in names))
    assert_tables_match(result.stdout, (directory / kind / f"{kind}.tsv").read_text())


def test_bids_group_reproduces_the_stored_table(cli, archive_root, format_version):
    table = archive_root / "study" / DERIVATIVE / "group.tsv"
    expected_rows = parse_tsv(table.read_text())
    table.unlink()
    cli("bids", archive_root / "study", table.parent, "group")
    assert [row["status"] for row in expected_rows] == ["fitted", "fitted"]
    for actual, expected in zip(parse_tsv(table.read_text()), expected_rows, strict=True):
        assert format_version > 1 or "An earlier petfit (0.1.0) made it" in actual["doubts"]
        assert is_subset(expected, actual | {"doubts": expected["doubts"]})


@only_format_2
def test_bids_group_reproduces_the_stored_occupancy(cli, archive_root):
    table = archive_root / "sessions" / DERIVATIVE / "occupancy.tsv"
    expected_text = table.read_text()
    table.unlink()
    shutil.rmtree(table.parent / "comparisons")
    cli(
        "bids",
        archive_root / "sessions",
        table.parent,
        "group",
        "--occupancy",
        "baseline",
        "blocked",
    )
    assert_tables_match(table.read_text(), expected_text)
