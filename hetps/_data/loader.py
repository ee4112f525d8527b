"""Prefetches a worker's minibatches in other processes while it computes.

Threads would not do: the dataset and the model draw from the same global random generators.
"""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager

from hetps._core.devices import Array
from hetps._core.errors import HetpsError
from hetps._core.processes import STOP_SIGNALS, end_with_parent
from hetps._data.dataset import DataSplit
from hetps._data.samples import Batch

_inherited: list[DataSplit] = []


class Loader:
    """Makes one worker's minibatches in order, like PyTorch's `DataLoader`.

    With 0 processes, `take` makes each minibatch itself.
    """

    def __init__(
        self, split: DataSplit, rows: Callable[[int], Array], minibatches: range, processes: int
    ) -> None:
        """`rows` gives the samples of each of the `minibatches`."""
        self._split, self._rows, self._last = split, rows, minibatches.stop - 1
        self._ahead, self._submitted = 1 + processes, minibatches.start - 1
        self._pending: dict[int, Future[Batch]] = {}
        self._pool = None
        if processes:
            # Forked, as a DataLoader's are, so that the dataset need not be picklable.
            fork = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(processes, fork, _start_process, (split,))
            self.ready(minibatches.start)

    def ready(self, minibatch: int) -> bool:
        """Whether `take` need not wait for another process. It also starts the next prefetches."""
        while self._pool and self._submitted < min(minibatch + self._ahead, self._last):
            self._submitted += 1
            if len(rows := self._rows(self._submitted)):
                with _reporting_a_crash():
                    self._pending[self._submitted] = self._pool.submit(_load, rows, self._submitted)
        return minibatch not in self._pending or self._pending[minibatch].done()

    def take(self, minibatch: int) -> Batch:
        """Returns a minibatch, which must not be empty. They must be taken in order."""
        if minibatch in self._pending:
            with _reporting_a_crash():
                return self._pending.pop(minibatch).result()
        return self._split.batch(self._rows(minibatch), minibatch)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


@contextmanager
def _reporting_a_crash() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise HetpsError(
            "a loader process died: the dataset crashed it, or the host ran out of memory. With "
            "data.loaders = 0 the rank reads the data itself."
        ) from None


def _start_process(split: DataSplit) -> None:
    # A launcher signals the whole process group, and the rank needs data until it has stopped.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    end_with_parent(signal.SIGKILL)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its parent's threads are not here.
    _inherited.append(split)


def _load(rows: Array, minibatch: int) -> Batch:
    return _inherited[0].batch(rows, minibatch)
