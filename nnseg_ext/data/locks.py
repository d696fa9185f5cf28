"""One writer to a folder at a time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from nnseg_ext.errors import InputError

log = logging.getLogger(__name__)

LOCK = ".lock"


@contextmanager
def locked(folder: Path, wait: bool = False, beside: bool = False) -> Iterator[None]:
    """The system frees the lock when its process dies. A process may take one that it holds.

    With `beside` the lock's file lies outside, so that the folder can be renamed or deleted meanwhile.
    Windows and NFS refuse that for a folder with an open file.
    """
    file = folder.with_name(folder.name + LOCK) if beside else folder / LOCK
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(file.resolve(), is_singleton=True)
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
        if beside:
            with suppress(OSError):
                file.unlink()
