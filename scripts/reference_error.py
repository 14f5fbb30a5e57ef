"""Measure the Monte Carlo error against reference posteriors from a slow float64 sampler.

The error is the root mean square over TACs, seeds and the orders with at least 1% posterior
probability. Rows whose two reference runs differ by more than 0.1 in log evidence are excluded.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from scipy.special import softmax

from petfit.domains.base import TableDomain
from petfit.io.dataset import read_table_dataset
from petfit.io.settings import load_settings, make_request
from scripts.command_line import shared_directory_argument
from scripts.fits import fit_tacs
from scripts.nnls_timing import ScanData, simulate_shuffled_tacs, time_nnls_fit

# Each is a preset and a noise distribution.
CASES = (
    ("fixed", "t"),
    ("paper-vague", "t"),
    ("paper-vague", "normal"),
    ("paper-informative", "t"),
    ("paper-informative", "normal"),
)
_MIN_ORDER_PROBABILITY = 0.01
_MAX_LOG_EVIDENCE_SPREAD = 0.1


class MonteCarloError(NamedTuple):
    """A sampler's RMS errors, and its cost."""

    log_evidence: float
    vd: float  # in posterior SDs
    seconds: float  # per TAC, on one thread


def _read_scan(table_path: Path, blood_path: Path, preset: str, tac_names: list[str]) -> ScanData:
    """Read the columns `tac_names` of a table, in that order, and its input function."""
    dataset = read_table_dataset(table_path, make_request(preset, blood=(blood_path,)))
    tacs = dataset.load_tacs()
    row_names = tacs.domain.row_names
    input_function = dataset.input_model.saved_input_function
    assert row_names is not None and input_function is not None
    values = tacs.values[[row_names.index(name) for name in tac_names]]
    return ScanData(replace(tacs, values=values, domain=TableDomain(tac_names)), input_function)


def measure_error(
    shared_directory: Path, preset: str, errors: str, seed_count: int, **options: object
) -> MonteCarloError:
    """Fit the reference TACs with `seed_count` seeds, and compare with the reference posteriors.

    `preset` and `errors` are one of CASES, and `options` are further settings.
    """
    family, _, prior_name = preset.partition("-")
    directory = shared_directory / "reference" / family
    if prior_name:
        posterior_path = directory / f"posterior_{prior_name}.tsv"
        blood_path = shared_directory / "data/diprenorphine/input.csv"
    else:
        posterior_path = directory / "posterior.tsv"
        blood_path = directory / "input.tsv"
    reference = np.genfromtxt(posterior_path, names=True, dtype=None)
    reference = reference[reference["errors"] == errors].reshape(-1, 3)  # by TAC and order
    is_included = softmax(reference["log_evidence"], axis=1) >= _MIN_ORDER_PROBABILITY
    is_included &= reference["log_evidence_spread"] <= _MAX_LOG_EVIDENCE_SPREAD
    scan = _read_scan(
        directory / "curves.tsv", blood_path, preset, reference["curve"][:, 0].tolist()
    )

    errors_by_seed = []
    seconds = 0.0
    for seed in range(seed_count):
        settings = load_settings(preset, {"delay": 0, "errors": errors, "seed": seed, **options})
        fit = fit_tacs(scan.tacs, scan.input_function, settings, worker_count=1)
        evidence_errors = fit.log_evidence - reference["log_evidence"]
        reference_vd = reference[f"vd_{settings.vd_statistic}"]
        vd_errors = (fit.vd_by_order - reference_vd) / reference["vd_sd"]
        errors_by_seed.append([evidence_errors[is_included], vd_errors[is_included]])
        seconds += fit.seconds["fit"] / (seed_count * len(reference))
    evidence_rms, vd_rms = np.sqrt(np.mean(np.square(errors_by_seed), axis=(0, 2)))
    return MonteCarloError(evidence_rms, vd_rms, seconds)


@click.command(context_settings={"show_default": True})
@shared_directory_argument
@click.option("--sampler", default="smc")
@click.option("--seeds", "seed_count", default=30)
@click.option("--effort", default=1.0)
def main(shared_directory: Path, sampler: str, seed_count: int, effort: float) -> None:
    """Print a sampler's error and cost on the reference posteriors in the directory SHARED."""
    timing_scan = simulate_shuffled_tacs(10_000, 0.15, seed=1)
    for preset, errors in CASES:
        error = measure_error(
            shared_directory, preset, errors, seed_count, sampler=sampler, effort=effort
        )
        relative_cost = error.seconds / time_nnls_fit(timing_scan)
        click.echo(
            f"{preset}, {errors}: log evidence {error.log_evidence:.3f}, V_D {error.vd:.3f} SD, "
            f"{error.seconds * 1e3:.2f} ms or {relative_cost:.1f} NNLS units"
        )


if __name__ == "__main__":
    main()
