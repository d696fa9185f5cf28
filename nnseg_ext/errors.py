"""The error that users see without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Something the user gave cannot be used. The message names the file, the cause and the cure."""


class StalePlansError(InputError):
    """The data set has changed in a way that needs new plans."""


class DiskFullError(OSError):
    """No case's fault, so it ends a command at once, and what is finished stays."""


class Problems:
    """Gathers input errors, so that one run reports every bad case."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        self.messages.append(message)

    @contextmanager
    def caught(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add(str(error))

    def raise_any(self) -> None:
        if self.messages:
            raise InputError("\n".join(sorted(set(self.messages))))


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
        raise InputError(f"{subject}: memory ran out. {cure}") from error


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
