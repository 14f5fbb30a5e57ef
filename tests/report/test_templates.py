"""The reports of a reference-tissue fit and of tables, and `petfit show` on their results.

A template raises for an undefined variable, and the run then only warns with `report_failed`. So
each test checks for that code, and for the sections whose branches of the template it is to cover.
"""

import json
import re

import numpy as np
import pytest
from jinja2 import UndefinedError

from petfit.domains.volume import read_volume
from petfit.report import page, region_figures
from petfit.report.html import render_template
from petfit.workflows.simulate import save_phantom
from tests import references, studies
from tests.commands import parse_tsv

pytestmark = pytest.mark.builds_figures

MARKUP = "<img src=x onerror=alert(1)> $a_$"
FRAMES = {"frame_start": studies.FRAME_START, "frame_end": studies.FRAME_END}


def read_report(directory):
    """Return the HTML of a run's report, and assert that rendering it did not fail."""
    record = json.loads((directory / "run.json").read_text())
    assert "report_failed" not in record["warning_codes"], record["warnings"]
    return (directory / "report.html").read_text()


def find_headings(report):
    return set(re.findall("<h2>(.*?)</h2>", report))


@pytest.mark.parametrize("name", ["report.html", "comparison.html", "index.html"])
def test_render_template_rejects_undefined_variable(name):
    with pytest.raises(UndefinedError):
        render_template(name, name="title")


def test_reference_fit_has_maps_report_and_posterior(cli, tmp_path):
    inputs = tmp_path / "inputs"
    output = tmp_path / "out"
    save_phantom(inputs, voxels=1500, noise=0.1, delay=5.0, seed=1, overwrite=False, reference=True)
    command = ["run", inputs / "scan.nii.gz", "--mask", inputs / "mask.nii.gz", "-o", output]
    command += ["--reference", inputs / "reference.nii.gz", "--spatial", "--strict", "-j", 1]
    cli(*command)
    bp = read_volume(output / "bp.nii.gz")
    error = bp - read_volume(inputs / "true_bp.nii.gz")
    cortex_mask = read_volume(inputs / "true_regions.nii.gz") == 2
    assert np.median(error[cortex_mask]) == pytest.approx(0, abs=0.05)
    assert not {"vd.nii.gz", "input_function.tsv"} & {path.name for path in output.iterdir()}
    assert "up to date" in cli(*command).stderr

    report = read_report(output)
    assert "a reference tissue as the input" in report
    assert "with spatial regularisation" in report
    assert {"Maps", "Typical and worst voxels", "The prior"} <= find_headings(report)
    assert "Blood" not in find_headings(report)

    voxel = tuple(np.argwhere(cortex_mask)[50])
    draw_table = tmp_path / "draws.tsv"
    cli("show", output, "--voxel", *voxel, "-o", tmp_path / "figure.png", "--draws", draw_table)
    draws = [float(row["bp"]) for row in parse_tsv(draw_table.read_text())]
    assert np.median(draws) == pytest.approx(bp[voxel], abs=0.03)


@pytest.mark.parametrize("options", [["--config", "irreversible", "--null-order", "blood"], []])
def test_table_has_report_and_posterior_figure(cli, tmp_path, monkeypatch, options):
    true_tac, _ = studies.solve_ode(0.1, 0.13, (0.06, 1e-9), vb=0.04)
    (tac,) = studies.add_noise(true_tac, 0.05, 1)
    tacs = FRAMES | {MARKUP: tac, "empty": 0 * tac}
    (tmp_path / "tacs.csv").write_text(studies.format_table(tacs))
    blood = {"time": studies.BLOOD_TIME, "plasma": studies.PLASMA}
    (tmp_path / "blood.csv").write_text(studies.format_table(blood))
    monkeypatch.chdir(tmp_path)
    cli("curves", "tacs.csv", "--input", "blood.csv", "-o", "out", *options)
    report = read_report(tmp_path / "out")
    assert {"Curves", "Regional fits", "Blood"} <= find_headings(report)
    assert "(flag 1)" in report
    figure = tmp_path / cli("show", "out", "--curve", MARKUP).stdout.strip()
    assert figure.stat().st_size > 10_000
    assert "no fit" in cli("show", "out", "--curve", "empty", code=2).stderr


@pytest.mark.parametrize(
    "options, expected_texts",
    [
        (["--k2-prime", 0.12], ["With a reference, systematic residuals", "are the first 1 of 2"]),
        (
            ["--input", "blood.csv", "--delay", 0, "--stability"],
            ["<h2>Shorter scans", '<th class="number">BP<sub>ND', "Only the first 1 regions"],
        ),
    ],
)
def test_table_report_has_optional_sections(cli, tmp_path, monkeypatch, options, expected_texts):
    monkeypatch.setattr(page, "_MAX_TABLE_ROWS", 1)
    monkeypatch.setattr(region_figures, "MAX_PLOTTED_REGIONS", 1)
    reference_tac, target_tacs = references.make_target_tacs(references.ONE_TISSUE)
    tacs = FRAMES | {"pons": reference_tac, "a": target_tacs[1], "b": target_tacs[2]}
    (tmp_path / "tacs.csv").write_text(studies.format_table(tacs))
    blood = {"time": studies.BLOOD_TIME, "plasma": studies.PLASMA}
    (tmp_path / "blood.csv").write_text(studies.format_table(blood))
    monkeypatch.chdir(tmp_path)
    command = ["curves", "tacs.csv", "--reference", "pons", "-o", "out"]
    cli(*command, "--config", "fixed", "--effort", 0.25, *options)
    report = read_report(tmp_path / "out")
    assert [text for text in expected_texts if text not in report] == []
