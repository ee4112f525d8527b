"""Shows how training is going: a bar on a terminal, plain lines elsewhere."""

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
    """The share that is done, and the figures. `waited` is by the wall clock, as the rest is."""
    before, whole = map(plan.sampler.samples_through, (min(plan.attempt.start), plan.minibatches))
    done = progress.samples / whole
    if limit := plan.job.train.max_seconds:
        done = min(1.0, max(done, progress.seconds / limit))
    left = timedelta(
        seconds=round(min(waited * (1 - done) / max(done - before / whole, 1e-9), 1e9))
    )
    accuracy = "" if progress.accuracy is None else f"  accuracy {progress.accuracy:.1%}"
    loss = "" if progress.loss is None else f"  loss {progress.loss:.4f}"
    speed = progress.samples / progress.seconds
    return done, f"{done:4.0%}{loss}{accuracy}  {speed:,.0f} samples/s  {left} left"


@contextmanager
def display(plan: ExecutionPlan) -> Iterator[Show]:
    with (_bar if terminal.columns() else _lines)(plan) as show:
        before = plan.sampler.samples_through(min(plan.attempt.start))
        yield lambda progress: show(progress) if progress.samples > before else None


@contextmanager
def _lines(plan: ExecutionPlan) -> Iterator[Show]:
    due, start = 0.0, time.monotonic()

    def show(progress: Progress) -> None:
        nonlocal due
        if (waited := time.monotonic() - start) >= due:
            log.progress.info(status(progress, plan, waited)[1])
            # Often at first, and seldom later, so that a week's log stays readable.
            pause = min(max(waited / 4, _FIRST_LINE_SECONDS), _MOST_LINE_SECONDS)
            due = waited + pause

    yield show


@contextmanager
def _bar(plan: ExecutionPlan) -> Iterator[Show]:
    due, start = 0.0, time.monotonic()

    def show(progress: Progress) -> None:
        nonlocal due
        if (waited := time.monotonic() - start) >= due:
            done, figures = status(progress, plan, waited)
            room = (terminal.columns() or 80) - 1
            width = min(_MOST_BAR_COLUMNS, room - len(figures) - 3)
            bar = f"[{'=' * round(done * width):<{width}}] " if width > 0 else ""
            print(_ERASE_LINE + (bar + figures)[:room], end="", flush=True)
            due = waited + _BAR_SECONDS

    try:
        yield show
    finally:
        print(_ERASE_LINE, end="", flush=True)
