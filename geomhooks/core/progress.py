"""A progress bar on standard error."""

__lazy_modules__ = ["rich", "rich.console"]

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


@contextmanager
def show_progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Shows a bar on a terminal or in a notebook, and yields a function that sets its count."""
    is_hidden = not (sys.stderr.isatty() or Console().is_jupyter)
    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn(description),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, quiet=is_hidden),
        transient=True,
        disable=is_hidden,
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda count: bar.update(task, completed=count)
