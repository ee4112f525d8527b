"""A progress thread, which runs an event loop while the program computes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from hetps._comm.transport.base import NAP_SECONDS
from hetps._comm.transport.loop import Loop
from hetps._core.errors import HetpsError


class ProgressThread:
    """Runs a loop's tasks, except while the program runs them itself, within `paused`.

    So only one thread at a time touches the tasks' state. It sleeps between polls and never spins,
    since that would take the GIL and a core from the program. Both run within `scope()`.
    """

    def __init__(self, loop: Loop, scope: Callable[[], AbstractContextManager[object]]) -> None:
        self._loop, self._scope = loop, scope
        self._turn, self._stopped = threading.RLock(), threading.Event()
        self._is_paused = False
        self._failure: Exception | None = None
        threading.Thread(target=self._run, name="hetps progress", daemon=True).start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Raises what a task has raised meanwhile. Any exception stops the thread."""
        with self._turn, self._scope():
            if self._is_paused:
                raise HetpsError(
                    "this call came from a signal handler, in the middle of another; set a flag "
                    "there, and make the call from your loop"
                )
            try:
                self._is_paused = True
                if self._failure:
                    raise self._failure
                yield
            except BaseException:
                self.stop()
                raise
            finally:
                self._is_paused = False

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def stop(self) -> None:
        """Call it within `paused`."""
        self._stopped.set()

    def _run(self) -> None:
        while not self._failure and not self._stopped.wait(NAP_SECONDS):
            with self._turn, self._scope():
                try:
                    if not self._stopped.is_set():
                        self._loop.catch_up()
                except Exception as error:
                    self._failure = error
