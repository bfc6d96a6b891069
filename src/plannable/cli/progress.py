"""Progress on stderr: bars with an ETA in a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from plannable.runtime.progress import Progress

LOG_SECONDS = 10.0


@contextmanager
def progress_display() -> Iterator[Progress]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _Log()
        return
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(20),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[note]}", markup=False),
    )
    tasks: dict[str, bars.TaskID] = {}
    with bars.Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as display:

        def show(task: str, done: float, note: str) -> None:
            if task not in tasks:
                tasks[task] = display.add_task(task, total=1.0, note=note)
            display.update(tasks[task], completed=done, note=note)

        yield show


class _Log:
    def __init__(self) -> None:
        self.first: dict[str, tuple[float, float]] = {}
        self.printed = time.monotonic()

    def __call__(self, task: str, done: float, note: str) -> None:
        now = time.monotonic()
        began, done_then = self.first.setdefault(task, (now, done))
        if done >= 1:
            status = "done"
        elif now - self.printed > LOG_SECONDS and done > done_then:
            status = f"{done:.0%}, ETA {(now - began) * (1 - done) / (done - done_then):.0f} s"
        else:
            return
        print(f"{task}: {status}. {note}".rstrip(), file=sys.stderr, flush=True)
        self.printed = now
