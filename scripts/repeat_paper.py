"""Reproduce Tables 1 to 5 of Zhou, Aston and Johansen (2013), and print them as Markdown.

Tables 1 to 4 are the simulation study, and Table 5 compares normal errors with t errors.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from scipy.linalg import eig

from petfit.config.input_options import InputOptions
from petfit.data.acquisition import Acquisition
from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.diagnostics import ProcessingLog
from petfit.inference.result import FitResult
from petfit.io.blood.recordings import read_recordings
from petfit.io.dataset import read_table_dataset
from petfit.io.files import InputFileRegistry
from petfit.io.settings import load_settings, make_request
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array
from petfit.preprocessing.blood.conversion import convert_recordings
from petfit.preprocessing.blood.processing import process_blood
from petfit.simulation.smooth_phantom import make_bolus_input
from scripts.command_line import format_row
from scripts.fits import fit_tacs, make_tac_data

_NOISE_LEVELS = 0.01 * 2.0 ** np.arange(10)
_TRUE_VD = 10.0
_FRAME_DURATIONS_SECONDS = np.repeat(
    [27.5, 32.5, 10, 20, 30, 75, 120, 210, 300, 450, 600], [1, 1, 2, 1, 6, 1, 11, 1, 5, 1, 2]
)
_FRAME_ENDS_SECONDS = np.cumsum(_FRAME_DURATIONS_SECONDS)
FRAMES = Frames(_FRAME_ENDS_SECONDS - _FRAME_DURATIONS_SECONDS, _FRAME_ENDS_SECONDS)
_PRIOR_NAMES = ("vague", "informative")
_TABLE_TITLES = {
    1: "MSE of V_D with three tissues",
    2: "Orders chosen by information criteria, %",
    3: "Orders chosen by evidence, %",
    4: "MSE of V_D with the chosen order",
}

type Column = dict[str, str]  # the cells of a table's column, by row label


def compute_true_tac(input_function: InputFunction) -> Array:
    """Return the paper's noise-free three-tissue TAC, at the end of each frame."""
    k1, k2, k3, k4, k5, k6 = 60 * np.array([6e-3, 3e-3, 5.5e-3, 1.5e-3, 1e-3, 3e-3])
    rates, eigenvectors = eig([[k2 + k3 + k5, -k4, -k6], [-k3, k4, 0], [-k5, 0, k6]])
    amplitudes = eigenvectors.sum(axis=0) * np.linalg.solve(eigenvectors, [k1, 0, 0])
    return Convolution(input_function.tracer, rates.real).evaluate(FRAMES.end) @ amplitudes


def draw_noisy_tacs(tac: Array, level: float, count: int, rng: np.random.Generator) -> Array:
    """Return `count` noisy copies of `tac`, with shape (count, frame_count).

    The noise variance is proportional to activity over frame duration, and its maximum is `level`.
    """
    variance = np.abs(tac) / FRAMES.duration
    return tac + np.sqrt(level * variance / variance.max()) * rng.normal(size=(count, len(tac)))


def _fit_paper_model(
    tacs: Array, frames: Frames, input_function: InputFunction, prior_name: str, **options: object
) -> FitResult:
    """Fit `tacs`, in kBq/mL, with the preset for one of the paper's priors."""
    return fit_tacs(
        make_tac_data(tacs.astype(np.float32), frames),
        replace(input_function, declared_unit="kBq/mL"),
        load_settings(f"paper-{prior_name}", options),
    )


def _format_mse(vd: Array) -> str:
    return f"{np.mean((vd - _TRUE_VD) ** 2):.4f}"


def _format_order_percentages(method: str, orders: Array) -> Column:
    return {f"{method}, {order}": f"{100 * np.mean(orders == order):.1f}" for order in (1, 2, 3)}


def compute_study_columns(tacs: Array, input_function: InputFunction) -> dict[int, Column]:
    """Fit the `tacs` of one noise level, and return its column of Tables 1 to 4, by number."""
    columns: dict[int, Column] = {number: {} for number in _TABLE_TITLES}
    for prior_name in _PRIOR_NAMES:
        has_point_estimates = prior_name == "vague"
        fit = _fit_paper_model(
            tacs,
            FRAMES,
            input_function,
            prior_name,
            errors="normal",
            point_estimates=has_point_estimates,
        )
        if has_point_estimates:
            columns[1]["NLS"] = _format_mse(fit.maps["vd_nls_by_order"][:, 2])
            # What the paper calls AIC has the small-sample correction.
            for criterion in ("AICc", "BIC"):
                key = criterion.lower()
                columns[2] |= _format_order_percentages(criterion, fit.maps[f"order_{key}"])
                columns[4][criterion] = _format_mse(fit.maps[f"vd_{key}"])
        label = prior_name.title()
        columns[1][label] = _format_mse(fit.vd_by_order[:, 2])
        columns[3] |= _format_order_percentages(label, fit.model_order)
        columns[4][label] = _format_mse(fit.vd_selected)
        columns[4][f"{label}, averaged"] = _format_mse(fit.vd)
    return columns


def compare_error_models(
    tacs: Array, frames: Frames, input_function: InputFunction, seed_count: int
) -> list[list[str]]:
    """Return the rows of Table 5: each TAC's three-tissue log evidence, as mean ± SD over seeds."""
    rows = []
    for prior_name in _PRIOR_NAMES:
        for errors in ("normal", "t"):
            fits = (
                _fit_paper_model(tacs, frames, input_function, prior_name, errors=errors, seed=seed)
                for seed in range(seed_count)
            )
            log_evidence_by_tac = np.array([fit.log_evidence[:, 2] for fit in fits]).T
            cells = (f"{values.mean():.1f} ± {values.std():.2f}" for values in log_evidence_by_tac)
            rows.append([f"{prior_name.title()}, {errors}", *cells])
    return rows


def _print_table(title: str, column_names: list[str], rows: Iterable[list[str]]) -> None:
    header = ["", *column_names]
    lines = [format_row(*cells) for cells in (header, ["---"] * len(header), *rows)]
    click.echo("\n".join([title, "", *lines, ""]))


def _read_input_function(path: Path) -> InputFunction:
    acquisition = Acquisition(FRAMES, "kBq/mL")
    options = InputOptions()
    log = ProcessingLog()
    recordings = read_recordings([path], acquisition, options, InputFileRegistry(), log)
    recordings = convert_recordings(recordings, acquisition, options, log)
    return process_blood(recordings, acquisition, options, smooth_parent_fraction=True, log=log)


@click.command(context_settings={"show_default": True})
@click.option("--input", "blood_path", type=Path, help="Blood in kBq/mL.  [default: the demo's]")
@click.option("--curves", "table_path", type=Path, help="Voxels for Table 5.  [default: simulated]")
@click.option("--count", "tac_count", default=2000, help="TACs at each noise level.")
@click.option("--seeds", "seed_count", default=50, help="Repeats of Table 5.")
def main(blood_path: Path | None, table_path: Path | None, tac_count: int, seed_count: int) -> None:
    """Print Tables 1 to 5 of the paper, as petfit computes them."""
    if table_path and not blood_path:
        raise click.UsageError("--curves needs --input, the blood of the same scan.")
    input_function = _read_input_function(blood_path) if blood_path else make_bolus_input()
    rng = np.random.default_rng(0)
    true_tac = compute_true_tac(input_function)
    results = [
        compute_study_columns(draw_noisy_tacs(true_tac, level, tac_count, rng), input_function)
        for level in _NOISE_LEVELS
    ]
    for number, title in _TABLE_TITLES.items():
        columns = [result[number] for result in results]
        rows = ([label, *(column[label] for column in columns)] for label in columns[0])
        _print_table(f"Table {number}. {title}", [f"{level:g}" for level in _NOISE_LEVELS], rows)

    if table_path:
        request = make_request("paper-vague", blood=(blood_path,))
        table = read_table_dataset(table_path, request).load_tacs()
        assert table.domain.row_names is not None
        names = table.domain.row_names
        frames = table.frames
        tacs = table.values
    else:
        names = ["voxel_1", "voxel_2", "voxel_3"]
        frames = FRAMES
        # Like measured voxels, these are noisy before the tracer arrives.
        standard_noise = rng.normal(size=(len(names), len(frames)))
        tacs = true_tac + 0.5 * true_tac.max() * standard_noise / np.sqrt(frames.duration)
    title = "Table 5. Log evidence of three tissues, with its Monte Carlo SD"
    _print_table(title, names, compare_error_models(tacs, frames, input_function, seed_count))


if __name__ == "__main__":
    main()
