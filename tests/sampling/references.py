"""The signed errors of fits against the exact posteriors in the shared directory."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from petfit.diagnostics import ProcessingLog
from petfit.domains.base import TableDomain
from petfit.execution.options import ExecutionOptions
from petfit.inference.fit import fit_scan
from petfit.inference.scan_analysis import analyse_scan
from petfit.input_models.blood import ArterialInput
from petfit.io.dataset import read_table_dataset
from petfit.io.settings import load_settings, make_request
from tests.monte_carlo import make_jittered_copies


def measure_signed_errors(shared, preset, errors, repeat_count, *, input_scale=1.0, **options):
    """Return the errors of log evidence, and of V_D in posterior SDs.

    Each has shape (repeat_count, posterior_count). The posteriors are those that
    `scripts.reference_error` includes: the orders with at least 1% probability whose two reference
    runs agree within 0.1. `input_scale` multiplies the plasma.
    """
    family, _, prior = preset.partition("-")
    directory = shared / "reference" / family
    file_name = f"posterior_{prior}.tsv" if prior else "posterior.tsv"
    expected = np.genfromtxt(directory / file_name, names=True, dtype=None)
    expected = expected[expected["errors"] == errors].reshape(-1, 3)
    include_mask = softmax(expected["log_evidence"], axis=1) >= 0.01
    include_mask &= expected["log_evidence_spread"] <= 0.1

    blood_path = shared / "data/diprenorphine/input.csv" if prior else directory / "input.tsv"
    request = make_request(preset, blood=(blood_path,))
    dataset = read_table_dataset(directory / "curves.tsv", request)
    table = dataset.load_tacs()
    row_indices = [table.domain.row_names.index(name) for name in expected["curve"][:, 0]]
    values = np.concatenate(make_jittered_copies(table.values[row_indices], repeat_count))
    tacs = replace(table, values=values, domain=TableDomain(list(map(str, range(len(values))))))
    input_function = dataset.input_model.input_function
    plasma = replace(input_function.tracer, value=input_scale * input_function.tracer.value)
    input_model = ArterialInput(replace(input_function, tracer=plasma), recordings=[])

    settings = load_settings(preset, {"delay": 0, "errors": errors, **options})
    analysis = analyse_scan(tacs, input_model, settings)
    result = fit_scan(analysis, settings, ExecutionOptions(1), ProcessingLog()).result
    evidence_errors = result.log_evidence.reshape(repeat_count, -1, 3) - expected["log_evidence"]
    vd = result.vd_by_order.reshape(repeat_count, -1, 3)
    vd_errors = (vd - expected[f"vd_{settings.vd_statistic}"]) / expected["vd_sd"]
    return evidence_errors[:, include_mask], vd_errors[:, include_mask]
