"""How a command talks to its user."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from nnseg_ext.errors import InputError
from nnseg_ext.progress import console


class _ConsoleHandler(logging.Handler):
    """Prints through the console that draws the progress bars, so the two do not garble each other."""

    def __init__(self) -> None:
        super().__init__()
        self._notes: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = f"Note: {record.getMessage()}" if warning else record.getMessage()
        if text not in self._notes:
            console.print(text, style="yellow" if warning else None, soft_wrap=True)
        if warning:
            self._notes.add(text)


@contextmanager
def reported() -> Iterator[None]:
    """Show the package's log, and end on bad input with its message and no traceback."""
    log, handler = logging.getLogger("nnseg_ext"), _ConsoleHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # nnU-Net's loader gives the root logger a handler, which would repeat each line.
    try:
        yield
    except (InputError, OSError, MemoryError) as error:
        cause = (
            "Memory ran out. Free some, and repeat the command." if isinstance(error, MemoryError) else error
        )
        console.print(f"Error: {cause}", style="red", soft_wrap=True)
        raise SystemExit(1) from error
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True
