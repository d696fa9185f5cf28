"""One writer to a folder at a time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from nnseg_ext.errors import InputError

log = logging.getLogger(__name__)

LOCK = ".lock"


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """The system frees the lock when its process dies. A process may take one that it holds."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.resolve() / LOCK, is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if not wait:
            raise InputError(
                f"{folder}: another process is working on it. Wait for that, or end it."
            ) from None
        log.info(f"Waiting for another process to finish with {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
