"""Shows how training is going: a bar on a terminal, plain lines elsewhere."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from hetps._cli.launch import TERMINAL_COLUMNS
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.chief import Progress

_BAR_SECONDS = 0.1
_FIRST_LINE_SECONDS, _MOST_LINE_SECONDS = 0.5, 30.0

Show = Callable[[Progress], None]


def status(progress: Progress, blueprint: Blueprint) -> tuple[float, str]:
    """The share that is done, and the figures."""
    done = progress.samples / blueprint.dealer.samples_through(blueprint.minibatches)
    if limit := blueprint.job.train.max_seconds:
        done = min(1.0, max(done, progress.seconds / limit))
    left = timedelta(seconds=round(min(progress.seconds * (1 - done) / done, 1e9)))
    accuracy = "" if progress.accuracy is None else f"  accuracy {progress.accuracy:.1%}"
    speed = progress.samples / progress.seconds
    return (
        done,
        f"{done:4.0%}  loss {progress.loss:.4f}{accuracy}  {speed:,.0f} samples/s  {left} left",
    )


@contextmanager
def display(blueprint: Blueprint) -> Iterator[Show]:
    columns = os.environ.get(TERMINAL_COLUMNS)
    with (_bar if columns or sys.stdout.isatty() else _lines)(blueprint) as show:
        yield lambda progress: show(progress) if progress.samples else None


@contextmanager
def _lines(blueprint: Blueprint) -> Iterator[Show]:
    due = 0.0

    def show(progress: Progress) -> None:
        nonlocal due
        if progress.seconds >= due:
            print(status(progress, blueprint)[1], flush=True)
            # Often at first, and seldom later, so that a week's log stays readable.
            pause = min(max(progress.seconds / 4, _FIRST_LINE_SECONDS), _MOST_LINE_SECONDS)
            due = progress.seconds + pause

    yield show


@contextmanager
def _bar(blueprint: Blueprint) -> Iterator[Show]:
    from rich import progress as rich
    from rich.console import Console

    console = Console(force_terminal=True, width=int(os.environ.get(TERMINAL_COLUMNS, 0)) or None)
    columns = (rich.BarColumn(bar_width=None), rich.TextColumn("{task.description}"))
    due = 0.0
    # No refreshing thread: it would take turns with the stage that this rank runs.
    with rich.Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=1)

        def show(progress: Progress) -> None:
            nonlocal due
            if progress.seconds >= due:
                done, figures = status(progress, blueprint)
                bar.update(task, completed=done, description=figures, refresh=True)
                due = progress.seconds + _BAR_SECONDS

        yield show
