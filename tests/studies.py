"""A simulated study's frames and blood, with TACs from an ODE solver independent of petfit."""

import functools

import numpy as np
from scipy.integrate import solve_ivp

import petfit

FRAME_DURATION = np.repeat([15.0, 60.0, 180.0, 300.0], [8, 4, 3, 15])
FRAME_END = np.cumsum(FRAME_DURATION)
FRAME_START = FRAME_END - FRAME_DURATION
BLOOD_TIME = np.concatenate([np.arange(0, 180, 4.0), np.geomspace(180, 5600, 25)])
_MINUTES = np.maximum(BLOOD_TIME - 12, 0) / 60
PLASMA = 300 * _MINUTES * np.exp(-4 * _MINUTES) + 8 * np.tanh(3 * _MINUTES) / (1 + _MINUTES / 6)
WHOLE_BLOOD = PLASMA * (0.8 + _MINUTES / 60)
FRAME_WEIGHTS = FRAME_DURATION / np.exp(np.log(FRAME_DURATION).mean())


def solve_ode(k1, k2, *exchanges, vb=0.0, delay=0.0):
    """Return the frame means and V_D for rate constants per minute, and a delay in seconds.

    `exchanges` are (k3, k4) and (k5, k6).
    """
    tac, vd = _solve_ode_cached(k1, k2, tuple(map(tuple, exchanges)), vb, delay)
    return tac.copy(), vd


@functools.cache
def _solve_ode_cached(k1, k2, exchanges, vb, delay):
    compartment_count = 1 + len(exchanges)
    rate_matrix = np.zeros((compartment_count, compartment_count))
    rate_matrix[0, 0] = -k2
    for i, (k_on, k_off) in enumerate(exchanges, start=1):
        rate_matrix[0, 0] -= k_on
        rate_matrix[i, 0], rate_matrix[0, i], rate_matrix[i, i] = k_on, k_off, -k_off

    def compute_derivative(t, state):
        tissue = rate_matrix @ state[:-1] / 60
        tissue[0] += k1 / 60 * np.interp(t - delay, BLOOD_TIME, PLASMA)
        return [
            *tissue,
            (1 - vb) * state[:-1].sum() + vb * np.interp(t - delay, BLOOD_TIME, WHOLE_BLOOD),
        ]

    edges = np.append(0, FRAME_END)
    span = (min(delay, 0), FRAME_END[-1])
    area = solve_ivp(
        compute_derivative,
        span,
        np.zeros(compartment_count + 1),
        t_eval=edges,
        rtol=1e-9,
        atol=1e-9,
    ).y[-1]
    vd = k1 / k2 * (1 + sum(k_on / k_off for k_on, k_off in exchanges)) if k2 else np.inf
    return np.diff(area) / FRAME_DURATION, vd


def add_noise(tac, noise, row_count, seed=0):
    """Return noisy copies of `tac`. `noise` is the SD over its mean, in a five-minute frame."""
    sd = noise * tac.mean() * np.sqrt(300 / FRAME_DURATION)
    return tac + sd * np.random.default_rng(seed).normal(size=(row_count, len(tac)))


def fit_with_blood(activity, **options):
    """Call `petfit.fit` with the study's frames and blood, unless `options` replace them."""
    arrays = {
        "frame_start": FRAME_START,
        "frame_end": FRAME_END,
        "blood_time": BLOOD_TIME,
        "plasma": PLASMA,
        "whole_blood": WHOLE_BLOOD,
    }
    return petfit.fit(activity, **(arrays | options))


def format_table(columns, separator=","):
    """Return the text of a table, from its columns by header."""
    rows = zip(*columns.values(), strict=True)
    lines = [columns, *([f"{value:.9g}" for value in row] for row in rows)]
    return "".join(separator.join(line) + "\n" for line in lines)
