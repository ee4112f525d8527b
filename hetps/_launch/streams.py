"""Standard output that survives a closed pipe, so that a command goes on after `| head` ends."""

import os
import select
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any, TextIO, cast

from hetps._comm.transport.world import launcher
from hetps._launch import terminal


@contextmanager
def tolerating_closed_pipes() -> Iterator[None]:
    out, errors = _Stream(sys.stdout, 1), _Stream(sys.stderr, 2)
    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, errors)):
        try:
            yield
        finally:
            out.flush()


class _Stream:
    """Wraps a text stream, and discards what is written once nobody reads it."""

    def __init__(self, stream: TextIO, descriptor: int) -> None:
        self._stream = stream
        # A launcher that writes to a closed pipe dies of it, and takes its ranks along.
        self._launcher_file = terminal.launcher_file(descriptor) if launcher() else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._writing():
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with self._writing():
            self._stream.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._launcher_file and _is_closed_pipe(self._launcher_file):
            self._discard()
        try:
            yield
        except BrokenPipeError:
            self._discard()

    def _discard(self) -> None:
        self._launcher_file = None
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), self._stream.fileno())


def _is_closed_pipe(path: Path) -> bool:
    with suppress(OSError):
        if path.is_fifo():
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as pipe:
                (poller := select.poll()).register(pipe, select.POLLERR)
                return bool(poller.poll(0))
    return False


def relay(pipe: IO[bytes], descriptor: int) -> None:
    """Copies what is waiting in a child's pipe to this process's output, if that has a reader."""
    os.set_blocking(pipe.fileno(), False)
    with suppress(BrokenPipeError), open(descriptor, "wb", closefd=False) as output:
        output.write(pipe.read() or b"")
