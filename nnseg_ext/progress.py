"""What the user sees while work goes on: progress bars and tables."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import rich.box
import rich.progress
from rich.console import Console
from rich.table import Table

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each worker holds a whole scan, so memory sets this limit.
MAX_WORKERS = 4

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    return rich.progress.track(
        items, description, total, console=console, transient=True, disable=not console.is_terminal
    )


def map_cases(work: Callable[[Item], Result], items: Sequence[Item], description: str) -> list[Result]:
    """Threads suffice: decompression and array work release the interpreter lock."""
    with ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1)) as pool:
        try:
            return list(track(pool.map(work, items), description, len(items)))
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C waits for the cases under way, and no others.


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Shown where the package's log shows information, as it does under the `nnseg` command."""
    if not logging.getLogger(__package__).isEnabledFor(logging.INFO):
        return
    table = Table(box=rich.box.SIMPLE_HEAD)
    for heading in header:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    # A log file has no width to respect.
    output = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160)
    with output.capture() as drawn:
        output.print(title, style="bold")
        output.print(table)
    # A pipe's encoding may lack a name's letters.
    output.file.write(drawn.get().encode(output.encoding, "replace").decode(output.encoding))
    output.file.flush()
