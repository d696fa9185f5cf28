"""The error that users see without a traceback."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

log = logging.getLogger(__name__)

MAX_LISTED = 5


class InputError(Exception):
    """Something the user gave cannot be used. The message names the file, the cause and the cure."""


class StalePlansError(InputError):
    """The data set has changed in a way that needs new plans."""


class MemoryShortError(InputError):
    """The device or the machine has too little memory for what was asked."""


class DiskFullError(OSError):
    """No case's fault, so it ends a command at once, and what is finished stays."""


class Problems:
    """Gathers input errors, so that one run reports every bad case, and the entries that it leaves out."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.skipped: dict[Path, str] = {}

    def add(self, message: str) -> None:
        self.messages.append(message)

    def skip(self, entry: Path, reason: str) -> None:
        self.skipped.setdefault(entry, reason)

    def report_skipped(self) -> None:
        """One line for each reason."""
        by_reason = defaultdict(list)
        for entry, reason in self.skipped.items():
            by_reason[reason].append(entry)
        for reason, entries in by_reason.items():
            crowded = Counter(entry.parent for entry in entries)
            shown = list(
                dict.fromkeys(
                    f"{crowded[e.parent]} in {e.parent}" if crowded[e.parent] > MAX_LISTED else str(e)
                    for e in entries
                )
            )
            more = f", and {len(shown) - MAX_LISTED} more" if len(shown) > MAX_LISTED else ""
            log.warning(f"Skipped ({reason}): {', '.join(shown[:MAX_LISTED])}{more}")

    @contextmanager
    def caught(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add(str(error))

    def raise_any(self) -> None:
        if self.messages:
            raise InputError("\n".join(sorted(set(self.messages))))


@contextmanager
def unreadable(file: Path, errors: tuple[type[Exception], ...], fault: str, cure: str) -> Iterator[None]:
    """Turn what a library raises for a bad file into an `InputError` with the library's last line."""
    try:
        yield
    except errors as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise InputError(f"{file}: {fault} ({cause}). {cure}") from error


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a RuntimeError, whose words depend on the device."""
    said = str(error) if isinstance(error, RuntimeError) else ""
    return isinstance(error, MemoryError) or "out of memory" in said or "can't allocate memory" in said


@contextmanager
def enough_memory(subject: object, cure: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryShortError(f"{subject}: memory ran out. {cure}") from error


class _Refusal(InputError, SystemExit):
    """Python prints an uncaught SystemExit as its message alone."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = message


@contextmanager
def without_traceback() -> Iterator[None]:
    """For code that another program's `main` calls. Python callers still catch an `InputError`."""
    try:
        yield
    except (InputError, DiskFullError) as error:
        raise _Refusal(str(error)) from error
