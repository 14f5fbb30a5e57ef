"""The report of an image with blood, with all its figures, and `petfit show` on its results."""

import json
import os
import re
import shutil
import subprocess

import nibabel
import numpy as np
import pytest

from petfit.domains.volume import read_volume
from petfit.report import map_figures, page
from tests.commands import make_run_arguments, parse_tsv

pytestmark = pytest.mark.renders_figures

FIGURE_COUNT = 9
MARKUP = "<img src=x onerror=alert(1)> $a_$"
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
BROWSER_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--dump-dom"),
)
# Sets the title to the numbers of images that are visible before a click, after it, and only after.
COUNT_IMAGES_SCRIPT = """<script>onload = () => {
    const findVisible = () => [...document.images].filter(i => i.offsetWidth && i.naturalWidth);
    const before = findVisible();
    document.querySelector("input").click();
    const after = findVisible();
    document.title = [before.length, after.length, after.filter(i => !before.includes(i)).length];
}</script>"""


@pytest.fixture(scope="module")
def results(cli, phantom, tmp_path_factory):
    """The results of a scan whose file name and one of whose regions are HTML markup."""
    directory = tmp_path_factory.mktemp("report")
    inputs = shutil.copytree(phantom, directory / "inputs")
    for suffix in (".nii.gz", ".json"):
        (inputs / f"scan{suffix}").rename(inputs / f"{MARKUP}{suffix}")
    (inputs / "true_regions.tsv").write_text(f"index\tname\n2\t{MARKUP}\n")
    arguments = make_run_arguments(inputs, directory / "out", scan=f"{MARKUP}.nii.gz")
    cli(*arguments, "--labels", inputs / "true_regions.nii.gz", "-j", 2)
    return directory / "out"


def read_vd_draws(path):
    return [float(row["vd"]) for row in parse_tsv(path.read_text())]


def test_report_has_every_section(results):
    record = json.loads((results / "run.json").read_text())
    assert "report_failed" not in record["warning_codes"], record["warnings"]
    assert re.findall("<h2>(.*?)</h2>", (results / "report.html").read_text()) == [
        *("Regions", "Regional fits", "Maps", "Blood", "The mean of all voxels", "Head motion"),
        *("Typical and worst voxels", "The prior", "Methods, for a paper", "Inputs"),
    ]


def test_report_is_self_contained_and_escapes_markup(results):
    report = (results / "report.html").read_text()
    assert "<img src=x" not in report
    assert report.count("&lt;img src=x") >= 3
    url_prefixes = re.findall(r'(?:src|href)="(.{5})', report)
    assert set(url_prefixes) == {"data:"}
    assert len(url_prefixes) > FIGURE_COUNT


def test_report_loads_in_browser(results, tmp_path):
    browser = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not browser:
        pytest.skip("no Chromium on the PATH")
    # The page forbids scripts, so a copy without that policy reports how its images loaded.
    report = re.sub(r"<meta http-equiv.*", "", (results / "report.html").read_text())
    path = tmp_path / "page.html"
    path.write_text(report + COUNT_IMAGES_SCRIPT)
    flags = [*BROWSER_FLAGS, f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [browser, *flags, path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    # One slice of each plane is visible, and a click changes one of them.
    assert f"<title>{FIGURE_COUNT + 3},{FIGURE_COUNT + 3},1</title>" in dom
    assert "Methods, for a paper" in dom


@pytest.mark.parametrize("orientation", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, -1], [1, 1]]])
def test_axial_slice_runs_left_to_right_in_any_orientation(orientation):
    ramp = np.indices((6, 7, 8))[0].astype(np.float32)
    image = nibabel.Nifti1Image(ramp, np.diag([2.0, 3, 4, 1])).as_reoriented(orientation)
    axial = map_figures._select_central_slices(np.ones(image.shape, bool), image.affine)[0]
    assert axial.side_labels == "LR"
    assert axial.size == (12, 21)
    assert np.all(np.diff(image.get_fdata().ravel()[axial.row_indices], axis=1) == 1)


def test_failed_report_keeps_maps(cli, phantom, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "render_scan_figures", lambda analysis: {})
    monkeypatch.setattr(page, "render_report", lambda *arguments: 1 / 0)
    result = cli(*make_run_arguments(phantom, tmp_path), "--config", "fixed", "--effort", 0.25)
    assert read_volume(tmp_path / "vd.nii.gz").any()
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["warning_codes"][-1] == "report_failed"
    assert "ZeroDivisionError" in record["warnings"][-1]
    assert record["warnings"][-1] in result.stderr


def test_show_matches_map_after_results_and_inputs_move(cli, results, tmp_path):
    moved = shutil.copytree(results.parent, tmp_path / "moved")
    record = moved / "out/run.json"
    record.write_text(record.read_text().replace(str(results.parent), str(tmp_path / "missing")))
    voxel = (5, 9, 8)
    command = ["show", moved / "out", "--voxel", *voxel]
    command += ["-o", tmp_path / "figure.svg", "--draws", tmp_path / "draws.tsv"]
    cli(*command)
    draws = read_vd_draws(tmp_path / "draws.tsv")
    vd = read_volume(results / "vd.nii.gz")[voxel]
    sd = float(read_volume(results / "vd_sd.nii.gz")[voxel])
    assert np.median(draws) == pytest.approx(vd, abs=0.4 * sd)
    assert len(draws) == 2048
    assert "exists" in cli(*command, code=2).stderr
    blood = moved / "inputs/blood.csv"
    blood.write_text(blood.read_text() + "\n")
    assert "has changed" in cli(*command, "--overwrite", code=2).stderr


def test_show_matches_regional_result(cli, results, tmp_path):
    draw_table = tmp_path / "draws.tsv"
    cli("show", results, "--curve", MARKUP, "-o", tmp_path / "figure.png", "--draws", draw_table)
    rows = parse_tsv((results / "regions.tsv").read_text())
    (row,) = (row for row in rows if row["label"] == "2")
    expected = pytest.approx(float(row["vd"]), abs=0.4 * float(row["vd_sd"]))
    assert np.median(read_vd_draws(draw_table)) == expected


@pytest.mark.parametrize(
    "options, cause",
    [
        (["--voxel", 0, 0, 0], "outside the mask"),
        (["--voxel", -1, 0, 0], "outside the grid"),
        ([], "give --voxel"),
        (["--curve", "a"], "one of its names"),
    ],
)
def test_show_rejects_invalid_selection(cli, results, options, cause):
    assert cause in cli("show", results, *options, code=2).stderr
