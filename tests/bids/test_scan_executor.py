"""A study of small scans, distributed among processes."""

import json
from collections import Counter

import pytest

from petfit.bids import participant, study_prior
from petfit.execution import executors
from petfit.inference.scan_analysis import analyse_dataset
from petfit.workflows import fit
from tests import studies
from tests.bids.layouts import write_file
from tests.processes import initialise_worker_without_figures


@pytest.fixture
def table_study(tmp_path):
    """Eight participants with regional TACs. The third's blood ends too early."""
    root = tmp_path / "study"
    tac, _ = studies.solve_ode(0.2, 0.15, (0.06, 0.04), vb=0.04)
    frame_columns = {"frame_start": studies.FRAME_START, "frame_end": studies.FRAME_END}
    for label in range(1, 9):
        prefix = f"sub-{label}/pet/sub-{label}"
        tacs = dict(zip("ab", studies.add_noise(tac, 0.02, 2, seed=label), strict=True))
        samples = slice(48 if label == 3 else None)
        blood = {"time": studies.BLOOD_TIME[samples], "AIF": studies.PLASMA[samples]}
        write_file(root / f"{prefix}_tacs.tsv", studies.format_table(frame_columns | tacs, "\t"))
        write_file(root / f"{prefix}_pet.json", {"TracerName": "X"})
        write_file(root / f"{prefix}_recording-manual_blood.tsv", studies.format_table(blood, "\t"))
    write_file(root / "dataset_description.json", {})
    return root


def test_processes_match_sequential_run_which_analyses_each_scan_twice(
    cli, table_study, tmp_path, monkeypatch
):
    analysis_counts = Counter()

    def count_and_analyse(dataset):
        analysis_counts[dataset.path] += 1
        return analyse_dataset(dataset)

    for module in (study_prior, participant, fit):
        monkeypatch.setattr(module, "analyse_dataset", count_and_analyse)
    monkeypatch.setattr(executors, "initialise_worker_process", initialise_worker_without_figures)

    def fit_study(name, worker_count):
        options = ["--json", "--delay", 0, "--effort", 0.25, "-j", worker_count]
        return cli("bids", table_study, tmp_path / name, "participant", *options, code=2)

    def read_tables(name):
        return [path.read_bytes() for path in sorted((tmp_path / name).rglob("*_kinpar.tsv"))]

    sequential = fit_study("sequential", 1)
    assert list(analysis_counts.values()) == [2] * 7  # for the prior, and for the fit
    analysis_counts.clear()
    parallel = fit_study("parallel", 2)
    assert not analysis_counts  # the workers did them all

    outcomes = json.loads(parallel.stdout)
    assert outcomes == json.loads(sequential.stdout)
    assert [outcome["status"] for outcome in outcomes].count("fitted") == 7
    assert "sub-3" in parallel.stderr
    assert "[7/7] sub-8" in parallel.stderr
    assert read_tables("parallel") == read_tables("sequential")
    assert len(read_tables("parallel")) == 7
