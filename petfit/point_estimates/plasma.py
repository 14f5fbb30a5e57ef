"""Spectral analysis and the graphical methods, for many TACs against one plasma input.

Spectral analysis (Cunningham and Jones, 1993) fits non-negative amplitudes phi to a grid of rates
theta, plus blood, and gives V_D = sum(phi / theta) / (1 - vB).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from petfit.data.frames import Frames
from petfit.data.input_function import InputFunction
from petfit.jit.compiler import compile_cached
from petfit.models.responses.convolution import Convolution
from petfit.numerics.arrays import Array, Maps
from petfit.point_estimates.graphical import fit_logan, fit_ma1, fit_patlak, make_integration_matrix
from petfit.point_estimates.nnls import NnlsWorkspace, allocate_nnls_workspace, solve_nnls

_KERNEL_METHODS = ("spectral", "logan", "ma1")  # in the order of the kernel's output columns
# The rates are then about 6% apart over a typical range. The time grows in proportion.
_SPECTRUM_RATE_COUNT = 100


class SpectralDesign(NamedTuple):
    """The design matrix of spectral analysis."""

    sqrt_weights: Array  # of each frame
    # Shape (frame_count, rate_count + 1): the weighted responses and then blood, of unit length.
    columns: Array
    vd_per_coefficient: Array  # for each rate
    vb_per_coefficient: float


class GraphicalDesign(NamedTuple):
    """The regressors of the graphical methods. The last four cover only the frames after t*."""

    blood_term: Array  # vB times whole blood, which is subtracted from every frame
    tissue_fraction: float  # 1 - vB
    integration_matrix: Array  # shape (late_frame_count, frame_count)
    plasma: Array
    plasma_integral: Array  # in activity times minutes
    weights: Array


class _PreparedTacs(NamedTuple):
    """TACs as the kernel reads them, with one row for each."""

    weighted: Array  # every frame, times the square root of its weight
    late_tissue: Array  # the frames after t*, without blood
    late_integral: Array  # the tissue's integral up to each of those


def make_spectral_design(
    frames: Frames,
    input_function: InputFunction,
    delay: float,
    weights: Array,
    rate_range: tuple[float, float],
    fits_vb: bool,
) -> SpectralDesign:
    """Return the design for rates in `rate_range`, per minute, and a `delay` in seconds.

    `weights` are the frames' inverse variances. Without `fits_vb`, the column of blood is zero.
    """
    rates = np.geomspace(*rate_range, _SPECTRUM_RATE_COUNT)
    sqrt_weights = np.sqrt(weights)
    blood_tac = input_function.compute_blood_tac(frames, delay)
    responses = Convolution(input_function.tracer, rates).compute_frame_values(frames, delay)
    columns = sqrt_weights * np.vstack([responses.T, blood_tac * fits_vb])
    norms = np.linalg.norm(columns, axis=1) + 1e-300
    return SpectralDesign(
        sqrt_weights=sqrt_weights,
        columns=np.ascontiguousarray(columns.T / norms),
        vd_per_coefficient=1 / (rates * norms[:-1]),
        vb_per_coefficient=1 / norms[-1],
    )


def make_graphical_design(
    frames: Frames,
    input_function: InputFunction,
    delay: float,
    weights: Array,
    late_mask: Array,
    vb: float,
) -> GraphicalDesign:
    """Return the regressors for the frames in `late_mask`, with a `delay` in seconds.

    `weights` are the frames' inverse variances, and `vb` is the blood volume to be subtracted.
    """
    plasma = input_function.tracer
    return GraphicalDesign(
        blood_term=vb * input_function.compute_blood_tac(frames, delay),
        tissue_fraction=1.0 - vb,
        integration_matrix=make_integration_matrix(frames)[late_mask],
        plasma=plasma.compute_frame_values(frames, delay)[late_mask],
        plasma_integral=plasma.integrate(frames.time[late_mask] - delay) / 60,
        weights=weights[late_mask],
    )


def fit_plasma_methods(
    spectral: SpectralDesign, graphical: GraphicalDesign, tacs: Array, methods: tuple[str, ...]
) -> Maps:
    """Return V_D, or Ki for "patlak", of `tacs` by each of `methods`, keyed by the method's name.

    `tacs` has shape (row_count, frame_count). The methods are "spectral", "logan", "ma1", "patlak".
    """
    prepared = _prepare_tacs(spectral, graphical, tacs)
    estimates = {}
    if "patlak" in methods:
        estimates["patlak"] = fit_patlak(
            prepared.late_tissue, graphical.plasma, graphical.plasma_integral
        )
    if set(methods) & set(_KERNEL_METHODS):
        results = np.zeros((len(tacs), len(_KERNEL_METHODS)))
        workspace = allocate_nnls_workspace(*spectral.columns.shape)
        load_linear_kernel()(spectral, graphical, prepared, workspace, results)
        estimates |= zip(_KERNEL_METHODS, results.T, strict=True)
    return {name: estimates[name] for name in methods}


@functools.cache
def load_linear_kernel() -> Callable[..., None]:
    """Compile the kernel of spectral analysis, Logan's plot and MA1, or load it from the cache."""
    vector, matrix = np.zeros(1), np.zeros((1, 1))
    return compile_cached(
        _fit_rows,
        "the linear methods",
        SpectralDesign(vector, matrix, vector, 1.0),
        GraphicalDesign(vector, 1.0, matrix, vector, vector, vector),
        _PreparedTacs(matrix, matrix, matrix),
        allocate_nnls_workspace(1, 1),
        matrix,
    )


def _prepare_tacs(
    spectral: SpectralDesign, graphical: GraphicalDesign, tacs: Array
) -> _PreparedTacs:
    """Return `tacs` weighted for spectral analysis, and their late tissue values and integrals.

    The tissue values, which the graphical methods use, are corrected for blood volume.
    """
    tissue = (tacs - graphical.blood_term) / graphical.tissue_fraction
    first_late_frame = tacs.shape[1] - len(graphical.integration_matrix)
    return _PreparedTacs(
        weighted=np.ascontiguousarray(tacs * spectral.sqrt_weights),
        late_tissue=np.ascontiguousarray(tissue[:, first_late_frame:]),
        late_integral=np.ascontiguousarray(tissue @ graphical.integration_matrix.T),
    )


def _fit_rows(
    spectral: SpectralDesign,
    graphical: GraphicalDesign,
    tacs: _PreparedTacs,
    workspace: NnlsWorkspace,
    results: Array,
) -> None:
    """Fill each row of `results` with V_D by each of `_KERNEL_METHODS`."""
    coefficients = workspace.coefficients
    for row in range(len(results)):
        solve_nnls(spectral.columns, tacs.weighted[row], workspace)
        vd = 0.0
        for k in range(len(spectral.vd_per_coefficient)):
            vd += coefficients[k] * spectral.vd_per_coefficient[k]
        vb = coefficients[-1] * spectral.vb_per_coefficient
        tissue, integral = tacs.late_tissue[row], tacs.late_integral[row]
        results[row, 0] = vd / (1 - vb) if vb < 1 else np.nan
        results[row, 1] = fit_logan(tissue, integral, graphical.plasma_integral)
        results[row, 2] = fit_ma1(tissue, integral, graphical.plasma_integral, graphical.weights)
