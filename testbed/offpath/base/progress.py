"""Progress with time left, on standard error: a bar on a terminal, a few lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

LINES = 5


@contextmanager
def progress(name: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with how many steps are done, and how many there are."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn()
    # It draws only between samples; a thread that refreshed it would disturb them.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    task = bar.add_task(f"{name}: setting up", total=None)
    began = time.monotonic()

    def update(done: int, total: int) -> None:
        nonlocal began
        if done == 0:
            began = time.monotonic()
            return
        left = round((time.monotonic() - began) / done * (total - done))
        text = f"{name}: {done}/{total}, {left // 60}:{left % 60:02} left"
        if console.is_terminal:
            bar.update(task, description=text, completed=done, total=total, refresh=True)
        elif done < total and done * LINES // total != (done - 1) * LINES // total:
            print(text, file=sys.stderr, flush=True)

    if console.is_terminal:
        with bar:
            yield update
    else:
        print(f"{name}: setting up", file=sys.stderr, flush=True)
        yield update
