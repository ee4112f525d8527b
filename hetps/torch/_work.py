"""The handles that torch.distributed's calls return."""

import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hetps._comm.nonblocking import Handle

Tensors = list[torch.Tensor]
_Limit = Callable[[futures.Future[Any], float], object]


class Work(dist.Work):
    """A call whose results go into `tensors`. Whoever carries it out calls `complete`.

    `wait_within(future, seconds)` raises unless the future ends in time.
    """

    def __init__(self, tensors: Tensors, wait_within: _Limit = lambda *_: None) -> None:
        super().__init__()
        self._tensors, self._wait_within = tensors, wait_within
        self._outcome: futures.Future[Any] = futures.Future()

    def complete(self, action: Callable[[], object]) -> None:
        """Runs `action`, and then the callbacks of `get_future`. A failure is kept for `wait`."""
        try:
            result = action()
        except Exception as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(result)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:  # To PyTorch, 0 is no limit.
            self._wait_within(self._outcome, timeout.total_seconds())
        self._outcome.result()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self._outcome.done()

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> Tensors:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        ended: torch.futures.Future[None] = torch.futures.Future()
        outcome, tensors = self._outcome, self._tensors

        # PyTorch's C++ code sees an error in a future only if a callback has raised it.
        def result(_: object) -> Tensors:
            outcome.result()
            return tensors

        future = ended.then(result)
        outcome.add_done_callback(lambda _: ended.set_result(None))
        return future


class ReceiveWork(Work):
    """A receive. It has no thread of its own, unless a future is asked for."""

    def __init__(self, tensors: Tensors, handle: Handle[Any], unpack: Callable[[], None]) -> None:
        super().__init__(tensors)
        self._handle, self._unpack, self._lock = handle, unpack, threading.Lock()

    def _take(self) -> Any:
        received = self._handle.wait()
        self._unpack()
        return received

    def _settle(self) -> None:
        with self._lock:
            if not self._outcome.done():
                self.complete(self._take)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self._handle.wait(timeout.total_seconds())
        self._settle()
        return super().wait()

    def is_completed(self) -> bool:
        if not self._lock.locked() and self._handle.done():
            self._settle()
        return self._outcome.done()

    def _source_rank(self) -> int:
        """Of a receive from any rank."""
        return int(self._outcome.result()[1])

    source_rank = _source_rank

    def get_future(self) -> Any:
        threading.Thread(target=self._settle, name="hetps recv", daemon=True).start()
        return super().get_future()
