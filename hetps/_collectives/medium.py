"""How the ranks of a communicator meet. It depends on the communicator, never on a call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetps._collectives.call import Call
from hetps._collectives.task import Task
from hetps._devices import Array, as_bytes
from hetps._transport.base import Topic
from hetps._transport.loop import wait_all
from hetps._transport.mpi import MpiTransport

_DIGEST_BYTES = 16  # Eight are used; the rest keeps every dtype aligned.


class Medium(ABC):
    """Rounds in which every rank gives every other a digest and up to `capacity` bytes.

    Every call opens with one, whatever its arguments, so ranks that disagree still meet, and a
    timeout knows exactly who is absent. The methods return whether all digests were the same.
    If they were not, nothing has been written.
    """

    description: str
    capacity: int
    shares_memory = False

    def __init__(self, transport: MpiTransport) -> None:
        self._transport = transport
        self._peers = [rank for rank in range(transport.size) if rank != transport.rank]

    @abstractmethod
    def _round(self, digest: int, payloads: Sequence[Array]) -> Sequence[Array] | None:
        """From bytes for each rank, or for none, to room that starts with the bytes from each."""

    def meet(self, digest: int, /) -> bool:
        return self._round(digest, ()) is not None

    def direct(self, digest: int, task: Task, x: Array, out: Array) -> bool:
        """The algorithm "direct": every rank gives every other what it wants, round by round."""
        me, width = self._transport.rank, self.capacity // x.itemsize
        for start in range(0, task.longest or 1, width):
            cut = slice(start, start + width)
            sends = [x[given][cut] for given, _ in task.routes]
            homes = [out[gotten][cut] for _, gotten in task.routes]
            rooms = self._round(digest, [as_bytes(send) for send in sends])
            if rooms is None:
                return False
            values = [r[: home.nbytes].view(x.dtype) for r, home in zip(rooms, homes, strict=True)]
            values[me] = sends[me]
            if task.reduction:
                task.reduction.fold(values, homes[me])
            else:
                for home, value in zip(homes, values, strict=True):
                    home[...] = value
        return True

    def speed_up(
        self, general: Callable[..., Any], fail: Callable[[int, BaseException], object], /
    ) -> Callable[..., Any]:
        """A stand-in for `Engine.call` that makes the common calls itself, if it can."""
        return general

    def learn(self, call: Call, task: Task, most_bytes: int) -> None:  # noqa: B027
        """Lets the stand-in take calls like this one, of any shape and root, up to that size."""


class Messages(Medium):
    description = "MPI messages"
    capacity = 4096

    def __init__(self, transport: MpiTransport) -> None:
        super().__init__(transport)
        rows = np.empty((2, transport.size, _DIGEST_BYTES + self.capacity), np.uint8)
        self._outgoing, self._incoming = list(rows[0]), list(rows[1])
        self._digests = rows.view(np.uint64)[:, :, 0]
        self._rooms = list(rows[1, :, _DIGEST_BYTES:])

    def _round(self, digest: int, payloads: Sequence[Array]) -> Sequence[Array] | None:
        transport, tag = self._transport, Topic.OPENING.tag()
        self._digests[0] = self._digests[1, transport.rank] = digest
        transfers = []
        for peer in self._peers:
            end = _DIGEST_BYTES + (len(payloads[peer]) if payloads else 0)
            if payloads:
                self._outgoing[peer][_DIGEST_BYTES:end] = payloads[peer]
            transfers.append(transport.send(self._outgoing[peer][:end], peer, tag))
            transfers.append(transport.receive(self._incoming[peer], peer, tag))
        transport.loop.run(wait_all(transfers))
        return self._rooms if set(self._digests[1].tolist()) == {digest} else None
