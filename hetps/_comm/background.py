"""The thread on which a communicator's non-blocking calls run."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from hetps._comm.transport.world import allows_threads
from hetps._core.devices.cuda import current_streams
from hetps._core.errors import HetpsError

T = TypeVar("T")


class Background:
    """Runs actions one after another. Where MPI allows no threads, each runs as it is started."""

    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(max_workers=1, thread_name_prefix="hetps")
        self._thread: threading.Thread | None = None
        self._last_finished = self._last_in_python = threading.Event()
        self._last_finished.set()

    @property
    def is_idle(self) -> bool:
        return self._last_finished.is_set()

    @property
    def is_current(self) -> bool:
        """Whether the caller is one of the actions."""
        return threading.current_thread() is self._thread

    @property
    def allows_c(self) -> bool:
        """Whether work may go to the C extension's thread: all that is queued has gone there."""
        return self._last_in_python.is_set() and allows_threads()

    def start(self, action: Callable[[], T], in_c: bool = False) -> futures.Future[T]:
        """Queues `action`. It will run on the CUDA streams that are current now.

        `in_c` says that it only follows work that is on the C extension's thread.
        """
        if not allows_threads():
            result: futures.Future[T] = futures.Future()
            try:
                result.set_result(action())
            except HetpsError as error:
                result.set_exception(error)
            return result
        # An event and not the future, which would keep the result alive.
        on_callers_streams, finished = current_streams(), threading.Event()

        def run() -> T:
            self._thread = threading.current_thread()
            try:
                with on_callers_streams():
                    return action()
            finally:
                finished.set()

        result = self._pool.submit(run)
        self._last_finished = finished
        self._last_in_python = self._last_in_python if in_c else finished
        return result

    def wait(self) -> bool:
        """Waits for all queued actions. Called from one of them, it returns False at once."""
        if self._thread and self.is_current:
            return False
        if not self.is_idle:
            self._last_finished.wait()
        return True
