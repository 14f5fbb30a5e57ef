"""A pytest plugin that fails a test which skips for a missing resource, under PETFIT_NO_SKIPS."""

import os

import pytest

# Nothing that a machine could install would let these run.
NO_CUDA_BUILD = "numba-cuda has no build for this system"


def _fail_unexpected_skip(report):
    if report.skipped and os.environ.get("PETFIT_NO_SKIPS"):
        reason = str(report.longrepr)
        if NO_CUDA_BUILD not in reason:
            report.outcome = "failed"
            report.longrepr = f"Unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_unexpected_skip((yield))
