"""The TACs and residuals of many draws from a prior, computed independently of petfit's kernels."""

import functools

import numpy as np
from scipy.interpolate import CubicSpline

from tests import studies

LOG_RATE_RANGE = (np.log(0.006), np.log(3))  # of the preset "fixed", per minute
_BLOCK_SIZE = 2000  # a block's arrays fit in the processor's cache


@functools.cache
def _make_response_spline():
    knots = np.linspace(*LOG_RATE_RANGE, 14)
    return CubicSpline(knots, [studies.solve_ode(1, np.exp(knot))[0] for knot in knots])


def iterate_tissue_tacs(phi, log_rates):
    """Yield slices of the draws, each with those draws' TACs, interpolated from the ODE solver.

    Both arguments have shape (draw_count, order).
    """
    spline = _make_response_spline()
    for start in range(0, len(phi), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        yield rows, np.einsum("ni,nij->nj", phi[rows], spline(log_rates[rows]))


def compute_weighted_rss(tac, responses, phi, rate_indices):
    """Return each draw's weighted residual sum of squares from `tac`.

    Component i of a draw is `phi[:, i]` times row `rate_indices[i]` of `responses`, which has shape
    (rate_count, frame_count). Expanding the square avoids an array of every draw's TAC.
    """
    weighted_responses = responses * studies.FRAME_WEIGHTS
    gram_matrix = weighted_responses @ responses.T
    projections = weighted_responses @ tac
    rss = np.full(len(phi), studies.FRAME_WEIGHTS @ tac**2)
    for i, row_indices in enumerate(rate_indices):
        rss -= 2 * phi[:, i] * projections[row_indices]
        for j, column_indices in enumerate(rate_indices):
            rss += phi[:, i] * phi[:, j] * gram_matrix[row_indices, column_indices]
    return rss
