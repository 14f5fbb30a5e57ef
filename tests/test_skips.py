"""The plugin that fails unexpected skips under PETFIT_NO_SKIPS."""

import pytest

from tests.skips import NO_CUDA_BUILD


@pytest.mark.parametrize(
    "no_skips, reason, expected_outcome",
    [("1", "no browser", "failed"), ("1", NO_CUDA_BUILD, "skipped"), ("", "no browser", "skipped")],
)
def test_no_skips_fails_only_unexpected_skip(
    pytester, monkeypatch, no_skips, reason, expected_outcome
):
    monkeypatch.setenv("PETFIT_NO_SKIPS", no_skips)
    pytester.makepyfile(f"import pytest\ndef test_skip(): pytest.skip({reason!r})")
    pytester.runpytest("-p", "tests.skips").assert_outcomes(**{expected_outcome: 1})
