"""Makes a worker's next minibatches in other processes while it computes.

Not on threads: a dataset's random numbers and the model's come from the same global generators.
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
    def __init__(
        self, feed: DataSplit, rows: Callable[[int], Array], minibatches: range, processes: int
    ) -> None:
        """`rows` gives the samples of each of the `minibatches`."""
        self._feed, self._rows, self._last = feed, rows, minibatches.stop - 1
        self._ahead, self._asked = 1 + processes, minibatches.start - 1
        self._coming: dict[int, Future[Batch]] = {}
        self._pool = None
        if processes:
            # Forked, as a DataLoader's are, so that the dataset need not be picklable.
            fork = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(processes, fork, _adopt, (feed,))
            self.ready(minibatches.start)

    def ready(self, minibatch: int) -> bool:
        while self._pool and self._asked < min(minibatch + self._ahead, self._last):
            self._asked += 1
            if len(rows := self._rows(self._asked)):
                with _naming_a_death():
                    self._coming[self._asked] = self._pool.submit(_make, rows, self._asked)
        return minibatch not in self._coming or self._coming[minibatch].done()

    def take(self, minibatch: int) -> Batch:
        """Of a minibatch that is not empty. They must be taken in order."""
        if minibatch in self._coming:
            with _naming_a_death():
                return self._coming.pop(minibatch).result()
        return self._feed.batch(self._rows(minibatch), minibatch)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


@contextmanager
def _naming_a_death() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise HetpsError(
            "a loader process died: the dataset crashed it, or the host ran out of memory. With "
            "data.loaders = 0 the rank reads the data itself."
        ) from None


def _adopt(feed: DataSplit) -> None:
    # A launcher signals the whole process group, and the rank needs data until it has come to rest.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    end_with_parent(signal.SIGKILL)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its parent's threads are not here.
    _inherited.append(feed)


def _make(rows: Array, minibatch: int) -> Batch:
    return _inherited[0].batch(rows, minibatch)
