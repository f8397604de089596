"""A progress bar on standard error, where that is a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opkiln.codegen.settings import Progress


def shows_bar() -> bool:
    """An install that only runs modules and bundles lacks rich."""
    return sys.stderr.isatty() and find_spec("rich") is not None


@contextmanager
def terminal_progress() -> Iterator["Progress"]:
    """Yield the hook that moves the bar. The bar is gone afterwards."""
    if not shows_bar():
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
    )
    # Refreshing by itself would take a thread, and builds fork.
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("")
        yield lambda doing, done, total: bar.update(task, description=doing, completed=done, total=total, refresh=True)


def warning(text: str) -> None:
    print(f"opkiln: warning: {text}", file=sys.stderr)


def notice(text: str) -> None:
    print(f"opkiln: note: {text}", file=sys.stderr)
