"""Progress reports: a bar on a terminal, or else an occasional line in the log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_LOG_INTERVAL_SECONDS = 30.0

logger = logging.getLogger(__name__)


@contextmanager
def report_progress(
    completed_count: int, total_count: int, *, unit: str, is_enabled: bool
) -> Iterator[Callable[[int], None]]:
    """Report the progress of a fit, and yield a function that adds newly completed items to it.

    Args:
        completed_count: The number of items that were complete at the start.
        total_count: The number of items in all.
        unit: The singular noun for an item.
        is_enabled: If false, nothing is reported.
    """
    shows_bar = is_enabled and bool(sys.stderr and sys.stderr.isatty())
    last_log_time = time.monotonic()

    def advance(item_count: int) -> None:
        nonlocal completed_count, last_log_time
        completed_count += item_count
        bar.update(item_count)
        if (
            is_enabled
            and not shows_bar
            and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS
        ):
            logger.info("Fitted %s of %s %ss.", f"{completed_count:,}", f"{total_count:,}", unit)
            last_log_time = time.monotonic()

    with tqdm(
        total=total_count,
        initial=completed_count,
        unit=unit,
        unit_scale=True,
        disable=not shows_bar,
    ) as bar:
        yield advance
