"""Render a fit's report, partly while the fit runs. A failure loses the report, never the results.

The report package is imported on first use, because matplotlib is slow to import and a rerun that
is up to date does not need it.
"""

import html
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from typing import override

from petfit.diagnostics import Diagnostic, WarningCode
from petfit.inference.fit import FittedScan
from petfit.inference.scan_analysis import ScanAnalysis
from petfit.io.dataset import Dataset
from petfit.storage.run_record import RunRecord

logger = logging.getLogger(__name__)

type PendingFigures = Future[dict[str, str]]


class ReportFailed(Diagnostic, frozen=True):
    """Rendering the report raised an exception."""

    code = WarningCode.REPORT_FAILED
    exception_repr: str

    @override
    def describe(self) -> str:
        return (
            f"The report could not be drawn ({self.exception_repr}). The other results are "
            "complete."
        )


def start_report(analysis: ScanAnalysis, has_idle_core: bool) -> PendingFigures:
    """Start rendering the figures that do not depend on the fit, and return their future.

    Learning the prior uses only one core, so if `has_idle_core` they are rendered meanwhile.
    Otherwise this waits for them.
    """

    def render_figures() -> dict[str, str]:
        from petfit.report.page import render_scan_figures

        return render_scan_figures(analysis)

    executor = ThreadPoolExecutor(1)
    scan_figures = executor.submit(render_figures)
    executor.shutdown(wait=not has_idle_core)
    return scan_figures


def finish_report(
    scan_figures: PendingFigures, dataset: Dataset, fitted_scan: FittedScan, record: RunRecord
) -> str:
    """Return the report as HTML, using the figures from `start_report`.

    If rendering fails, it adds a warning to `record` and returns a page with only that warning.
    """
    try:
        figures = scan_figures.result()
        from petfit.report.page import render_report

        assert dataset.path is not None
        plan, result = fitted_scan
        return render_report(dataset.path.name, plan, result, record, figures)
    except Exception as error:
        diagnostic = ReportFailed(repr(error))
        record.add_diagnostic(diagnostic)
        message = diagnostic.format_message()
        logger.warning("%s", message)
        return f'<!doctype html><meta charset="utf-8"><title>petfit</title>{html.escape(message)}'
