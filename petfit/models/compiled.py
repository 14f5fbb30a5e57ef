"""The structs that kernels read: `CompiledModel` for a scan, and `CompiledTac` for one TAC.

Kernels work in scaled units: each frame of a TAC or a response is multiplied by
sqrt(weight) / (peak of the input). The noise variance is then the same in every frame, or depends
only on the activity, and float32 suffices for any activity unit.
"""

import math
from typing import Annotated

import numpy as np

from petfit.data.frames import FRAME_CAPACITY, Frames
from petfit.data.input_function import InputFunction
from petfit.jit.compiler import kernel
from petfit.jit.lanes import Lanes, Rows
from petfit.jit.maths import log
from petfit.jit.structs import allocate, copy_struct
from petfit.models.parameters import NOISE_FLOOR, PHI, RATE, VB
from petfit.models.priors.custom import PrecisionPrior
from petfit.models.priors.density import Prior, compute_log_prior
from petfit.models.priors.local import LocalPrior, compute_local_factor
from petfit.models.responses.basis import ResponseBasis, evaluate_responses, fit_basis
from petfit.numerics.arrays import Array

# The maximum error of a response relative to its peak, for each variance model. The first is a
# tenth of the noise floor. If the variance follows the activity, frames far below the peak are
# precise, and need the second.
BASIS_TOLERANCES = {"profile": 1e-4, "activity": 2e-5}
# In s mL/kBq. The paper caps its least-squares weights, duration / activity, at this value.
_MAX_ACTIVITY_WEIGHT = 1000.0
# With a gamma prior on the precision, the noise floor is this fraction of the sigma that the prior
# gives a perfect fit. The posterior has negligible mass below that.
_GAMMA_NOISE_FLOOR_FRACTION = 0.3


class CompiledModel:
    """The struct of a scan's likelihood and prior, for one input function and delay."""

    frame_count: int
    variance_follows_activity: bool
    log_jacobian: float  # converts a log density of scaled values to one of the activity
    input_peak: float  # in the activity's unit
    scale: Annotated[Array, FRAME_CAPACITY]  # converts activity to scaled units
    # Converts scaled units to fractions of the input's peak.
    relative_activity_scale: Annotated[Array, FRAME_CAPACITY]
    min_variance: Annotated[Array, FRAME_CAPACITY]  # relative; used only by least squares
    blood_tac: Annotated[Array, FRAME_CAPACITY]  # in scaled units
    basis: ResponseBasis  # in scaled units
    prior: Prior


class CompiledTac:
    """The struct of one TAC, and of the parts of the prior that are specific to it."""

    values: Annotated[Array, FRAME_CAPACITY]  # in scaled units, and zero after the last frame
    noise_floor: float  # the lower bound of sigma, in scaled units
    log_min_rate: float  # the prior's lower bound on the log rates per minute
    local_prior: LocalPrior


def compile_model(
    frames: Frames,
    input_function: InputFunction,
    delay: float,
    variance: str,
    prior: Prior,
    precision_prior: PrecisionPrior | None,
    kbq_factor: float,
) -> CompiledModel:
    """Build the struct that kernels read. Apply `apply_frame_weights` to it before fitting.

    Args:
        frames: The frames to fit.
        input_function: The input, in the TACs' unit.
        delay: The seconds by which the tissue lags the input.
        variance: The variance model, "profile" or "activity".
        prior: The prior of every parameter except sigma. It is copied.
        precision_prior: A gamma prior on 1 / sigma^2, or None for a flat prior on log sigma.
        kbq_factor: The factor that converts activity to kBq/mL, the unit of `precision_prior`.
    """
    follows_activity = variance == "activity"
    frame_count = len(frames)
    peak = input_function.peak

    model = allocate(CompiledModel)
    model.frame_count = frame_count
    model.variance_follows_activity = follows_activity
    model.input_peak = peak
    model.scale[:frame_count] = 1.0
    if follows_activity:
        max_relative_weight = _MAX_ACTIVITY_WEIGHT * peak * kbq_factor
        model.min_variance[:frame_count] = frames.duration / max_relative_weight
    model.blood_tac[:frame_count] = input_function.compute_blood_tac(frames, delay)
    model.prior = prior
    if precision_prior:
        peak_kbq = peak * kbq_factor
        typical_duration = np.exp(np.log(frames.duration).mean())
        # The ratio of sigma^2 in the unit of `precision_prior` to sigma^2 in scaled units.
        variance_ratio = peak_kbq * (typical_duration if follows_activity else peak_kbq)
        model.prior.precision_shape = precision_prior.shape
        model.prior.precision_rate = precision_prior.rate / variance_ratio
    tolerance = BASIS_TOLERANCES[variance]
    model.basis = fit_basis(input_function.tracer, frames, delay, prior.max_rate, tolerance)
    return model


def apply_frame_weights(model: CompiledModel, weights: Array) -> CompiledModel:
    """Return a copy of `model` whose frames have these `weights`, in place of any earlier ones.

    `weights`, shape (frame_count,), are proportional to the inverse noise variances.
    """
    model = copy_struct(model)
    frame_count = len(weights)
    scale = np.sqrt(weights / np.exp(np.log(weights).mean())) / model.input_peak
    scale_ratio = scale / model.scale[:frame_count]
    model.blood_tac[:frame_count] *= scale_ratio
    model.basis.coefficients[:, :frame_count] *= scale_ratio
    model.scale[:frame_count] = scale
    model.relative_activity_scale[:frame_count] = 1 / (scale * model.input_peak)
    model.log_jacobian = np.log(scale).sum()
    return model


def apply_linear_transform(model: CompiledModel, matrix: Array) -> CompiledModel:
    """Return a copy of `model` that fits `tacs @ matrix` in place of `tacs`.

    `matrix` has shape (frame_count, frame_count), and acts on activity, not on scaled values.
    """
    model = copy_struct(model)
    frame_count = len(matrix)
    scale = model.scale[:frame_count]
    for values in (model.blood_tac[:frame_count], model.basis.coefficients[:, :frame_count]):
        values[:] = (values / scale) @ matrix * scale
    model.log_jacobian += np.linalg.slogdet(matrix)[1]
    return model


def apply_frame_factors(model: CompiledModel, factors: Array) -> CompiledModel:
    """Return a copy of `model` whose predictions are multiplied by `factors`, one per frame."""
    model = copy_struct(model)
    frame_count = len(factors)
    model.blood_tac[:frame_count] *= factors
    model.basis.coefficients[:, :frame_count] *= factors
    return model


def predict_tacs(model: CompiledModel, component_count: int, particles: Array) -> Array:
    """Return the TAC that each particle predicts, in scaled units, using numpy.

    `particles` has shape (PARAMETER_ROWS, particle_count), and the result has shape
    (particle_count, frame_count).
    """
    vb = particles[VB, :, None]
    phi = particles[PHI : PHI + component_count]
    rates = particles[RATE : RATE + component_count].astype(float)
    responses = evaluate_responses(model.basis, model.frame_count, rates)
    tissue_tacs = np.einsum("ip,ipj->pj", phi, responses)
    return (1 - vb) * tissue_tacs + vb * model.blood_tac[: model.frame_count]


@kernel
def load_tac(model: CompiledModel, activity: Array, min_rate: float, tac: CompiledTac) -> None:
    """Fill `tac` with the scaled `activity`, its noise floor and its lower bound on the rates.

    `activity` has shape (frame_count,), and `min_rate` is per minute.
    """
    peak = 0.0
    prior = model.prior
    for j in range(model.frame_count):
        tac.values[j] = activity[j] * model.scale[j]
        if abs(activity[j]) > peak:
            peak = abs(activity[j])
    tac.noise_floor = NOISE_FLOOR * peak / model.input_peak
    if prior.precision_shape:
        posterior_shape = 0.5 * model.frame_count + prior.precision_shape
        perfect_fit_variance = prior.precision_rate / posterior_shape
        tac.noise_floor = _GAMMA_NOISE_FLOOR_FRACTION * math.sqrt(perfect_fit_variance)
    tac.log_min_rate = math.log(min_rate)


@kernel
def compute_tac_log_prior(
    model: CompiledModel, tac: CompiledTac, order: int, particle: Rows
) -> Lanes:
    """Return the particles' log prior density under the rate bound and local prior of `tac`.

    As in `compute_log_prior`, the prior of sigma is excluded.
    """
    log_density = compute_log_prior(model.prior, tac.log_min_rate, order, particle)
    if model.prior.knots.is_enabled and order:
        factor = compute_local_factor(model.prior.knots, tac.local_prior.factors, order, particle)
        log_density += log(factor) - tac.local_prior.log_mass[order]
    return log_density
