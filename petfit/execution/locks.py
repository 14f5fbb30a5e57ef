"""Locks between jobs. They are leases on files, since many cluster file systems lack `flock`.

A holder renews its lease while it runs. If it is killed, a job on the same machine takes the lock
over at once, and a job on another machine does so when the lease has expired.
"""

import logging
from contextlib import suppress
from pathlib import Path

import filelock

# A busy network disk may stall for several seconds, and a requeued job should not wait long.
LEASE_SECONDS = 30.0
# Long enough to take over from a killed job. A shorter wait is not worth a log message.
_SHORT_TIMEOUT_SECONDS = 0.5

logger = logging.getLogger(__name__)

type AcquiredLock = filelock.AcquireReturnProxy[filelock.SoftFileLease]


def acquire_lock(path: Path) -> AcquiredLock:
    """Acquire the lock file at `path`, and return a context manager that releases it.

    If the holder is on another machine, wait up to `LEASE_SECONDS` for its lease to expire.

    Raises:
        filelock.Timeout: A running job holds the lock.
    """
    lease = filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS)
    try:
        return lease.acquire(_SHORT_TIMEOUT_SECONDS)
    except filelock.Timeout as timeout:
        # filelock names the holder only if this machine cannot tell whether it is running.
        if str(timeout) == str(filelock.Timeout(timeout.lock_file)):
            raise
    logger.info(
        "Waiting up to %.0f s to see whether another job still holds %s.", LEASE_SECONDS, path
    )
    return _acquire_after_expiry(lease)


def wait_for_lock(path: Path, message: str = "") -> AcquiredLock:
    """Acquire the lock file at `path` with no timeout, logging `message` if another job holds it.

    The result is a context manager that releases the lock.
    """
    lease = filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS)
    with suppress(filelock.Timeout):
        return lease.acquire(_SHORT_TIMEOUT_SECONDS)
    if message:
        logger.info("%s", message)
    while True:
        with suppress(filelock.Timeout):
            return _acquire_after_expiry(lease)


def _acquire_after_expiry(lease: filelock.SoftFileLease) -> AcquiredLock:
    """Wait for one lease duration, and raise `filelock.Timeout` if the holder renewed it."""
    with suppress(filelock.Timeout):
        return lease.acquire(LEASE_SECONDS + _SHORT_TIMEOUT_SECONDS)
    # A crash can leave the file empty, and a lease without an owner never expires.
    with suppress(FileNotFoundError):
        if not Path(lease.lock_file).stat().st_size:
            lease.force_break()
    return lease.acquire(_SHORT_TIMEOUT_SECONDS)
