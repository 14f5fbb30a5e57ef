"""Repeat a fit cheaply, and test its errors against their own Monte Carlo variance.

Errors have shape (repeat_count, case_count). A limit on their root mean square detects noise but
not a small bias, so their signed mean is tested too.
"""

import numpy as np

# A quarter of smc-prior's default work, for tests of its correctness and not its precision.
LIGHT_SMC_PRIOR = {"particles": 512, "moves": 3, "conditional_ess": 0.9}


def make_jittered_copies(tacs, copy_count):
    """Return copies, along a new first axis, with the same posterior but their own random draws.

    A TAC's draws are seeded by its bits, so the copies differ by about a part in a million. One fit
    of them all costs far less than a fit for each seed.
    """
    jitter = np.random.default_rng(0).uniform(-1e-6, 1e-6, (copy_count, *tacs.shape))
    return (tacs * (1 + jitter)).astype(np.float32)


def assert_evidence_errors(errors, *, rms, allowance=0.015):
    """Assert that errors of log evidence are small. `allowance` is for bias that does not average
    out.
    """
    # The estimate of the evidence is unbiased, so its log is low by half its variance.
    _assert_bias_and_rms(errors, errors.mean() + _compute_mean_variance(errors) / 2, rms, allowance)


def assert_outcome_errors(errors, *, rms, allowance=0.02):
    """Assert that errors of V_D or Ki, in posterior SDs, are small and unbiased."""
    _assert_bias_and_rms(errors, errors.mean(), rms, allowance)


def _assert_bias_and_rms(errors, bias, rms, allowance):
    limit = allowance + 4 * np.sqrt(_compute_mean_variance(errors) / errors.size)
    assert abs(bias) < limit, f"a bias of {bias:.3f} exceeds {limit:.3f}"
    actual_rms = np.sqrt(np.mean(errors**2))
    assert actual_rms < rms, f"a root mean square of {actual_rms:.3f} exceeds {rms}"


def _compute_mean_variance(errors):
    return errors.var(axis=0, ddof=1).mean()
