"""Turns Ctrl-C and SIGTERM into a request to stop, so that a run keeps what it has learnt."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PATIENCE_SECONDS = 30
_ECHO_SECONDS = 2  # One key press may arrive twice: from the terminal, and from the launcher.


@contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Yields whether a signal has come. A second one ends the process, and so does waiting."""
    asked = False

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal asked
        if not asked:
            asked = True
            signal.alarm(_PATIENCE_SECONDS)
        elif signal.getitimer(signal.ITIMER_REAL)[0] < _PATIENCE_SECONDS - _ECHO_SECONDS:
            signal.raise_signal(signal.SIGALRM)

    with handling(note):
        try:
            yield lambda: asked
        finally:
            signal.alarm(0)


@contextmanager
def handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    previous = [signal.signal(number, handler) for number in _SIGNALS]
    try:
        yield
    finally:
        for number, earlier in zip(_SIGNALS, previous, strict=True):
            signal.signal(number, earlier)
