"""Shows the progress of training: a bar on a terminal, and logged lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from hetps._core import log
from hetps._launch import terminal
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.run_io import Progress

_BAR_SECONDS, _MOST_BAR_COLUMNS = 0.1, 40
_ERASE_LINE = "\r\x1b[K"
_FIRST_LINE_SECONDS, _MOST_LINE_SECONDS = 0.5, 30.0

Show = Callable[[Progress], None]


def status(progress: Progress, plan: ExecutionPlan, waited: float) -> tuple[float, str]:
    """The share that is done, and a line of figures. `waited` is the wall-clock time so far."""
    through = plan.attempt.sampler.samples_through
    before, whole = through(min(plan.attempt.start)), through(plan.attempt.last)
    done = progress.samples / whole
    if limit := plan.job.train.max_seconds:
        done = min(1.0, max(done, progress.seconds / limit))
    seconds_left = waited * (1 - done) / max(done - before / whole, 1e-9)
    left = timedelta(seconds=round(min(seconds_left, 1e9)))
    accuracy = "" if progress.accuracy is None else f"  accuracy {progress.accuracy:.1%}"
    loss = "" if progress.loss is None else f"  loss {progress.loss:.4f}"
    speed = progress.samples / progress.seconds
    return done, f"{done:4.0%}{loss}{accuracy}  {speed:,.0f} samples/s  {left} left"


@contextmanager
def display(plan: ExecutionPlan) -> Iterator[Show]:
    """Yields a function to call with every report of progress. It shows only some of them."""
    on_terminal, due, start = bool(terminal.columns()), 0.0, time.monotonic()
    before = plan.attempt.sampler.samples_through(min(plan.attempt.start))

    def show(progress: Progress) -> None:
        nonlocal due
        if progress.samples <= before or (waited := time.monotonic() - start) < due:
            return
        done, figures = status(progress, plan, waited)
        if on_terminal:
            _draw_bar(done, figures)
            due = waited + _BAR_SECONDS
        else:
            log.progress.info(figures)
            # Often at first, and seldom later, so that a week's log stays readable.
            due = waited + min(max(waited / 4, _FIRST_LINE_SECONDS), _MOST_LINE_SECONDS)

    try:
        yield show
    finally:
        if on_terminal:
            print(_ERASE_LINE, end="", flush=True)


def _draw_bar(done: float, figures: str) -> None:
    columns = (terminal.columns() or 80) - 1
    width = min(_MOST_BAR_COLUMNS, columns - len(figures) - 3)
    bar = f"[{'=' * round(done * width):<{width}}] " if width > 0 else ""
    print(_ERASE_LINE + (bar + figures)[:columns], end="", flush=True)
