"""Turns Ctrl-C, SIGTERM and SIGUSR1 into a request to stop, so that a run can save its work."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from hetps._core.processes import STOP_SIGNALS

_ECHO_SECONDS = 2  # One key press may arrive twice: from the terminal, and from the launcher.


@contextmanager
def handling(first: Callable[[], object], again: Callable[[int], object]) -> Iterator[None]:
    """Calls `first` at the first stop signal, and `again` when a signal is repeated.

    A different signal is no repeat: a scheduler warns with one, and then sends another.
    """
    arrivals: dict[int, float] = {}

    def handle(number: int, frame: FrameType | None) -> None:
        is_first = not arrivals
        if time.monotonic() - arrivals.setdefault(number, time.monotonic()) > _ECHO_SECONDS:
            again(number)
        elif is_first:
            first()

    previous = [signal.signal(number, handle) for number in STOP_SIGNALS]
    try:
        yield
    finally:
        for number, earlier in zip(STOP_SIGNALS, previous, strict=True):
            signal.signal(number, earlier)


@contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether a stop signal has come. A repeat ends the process."""
    asked: list[bool] = []

    def obey(number: int) -> None:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with handling(lambda: asked.append(True), obey):
        yield lambda: bool(asked)
