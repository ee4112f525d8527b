"""How the ranks of a communicator meet. It depends on the communicator, never on a call."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetps._comm.algorithms.task import Task
from hetps._comm.backends.base import Backend, Operation
from hetps._comm.call import Call
from hetps._comm.transport.base import HANDSHAKE, Transport
from hetps._comm.transport.loop import run_blocking
from hetps._core.devices import Array

Rooms = tuple[Sequence[Array], Sequence[Array]]

# No call has these digests. The first says that a rank cannot tell what the others are doing.
UNSURE, AGREED = 0, 1

_DIGEST_BYTES = 16  # Twice what it needs, which keeps every dtype aligned.
_PAGE_BYTES, _PAGES_PER_RANK = 4096, 8
_TAG = HANDSHAKE.tag()


class Handshake(Backend):
    """Rounds in which every rank gives every other a digest and up to `capacity` bytes.

    Every call opens with one, whatever its arguments, so ranks that disagree still meet, and a
    timeout knows exactly who is absent. The methods return whether all digests were the same.
    If they were not, nothing has been written.
    """

    description: str
    capacity: int
    shares_memory, on_host = False, True

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._peers = [rank for rank in range(transport.size) if rank != transport.rank]

    @abstractmethod
    def _rooms(self, dtype: np.dtype[Any]) -> Rooms:
        """For the next round: where the payload for each rank goes, and where each one's lands."""

    @abstractmethod
    def _round(self, digest: int, nbytes: Sequence[int]) -> bool:
        """`nbytes` is the size of the payload for each of the other ranks."""

    def prepare(self, algorithm: str, task: Task) -> Operation:
        async def run(x: Array, out: Array) -> None:
            await run_blocking(lambda: self.direct(AGREED, task, x, out))

        return run

    def meet(self, digest: int, /) -> bool:
        return self._round(digest, [0] * len(self._peers))

    def direct(self, digest: int, task: Task, x: Array, out: Array) -> bool:
        """The algorithm "direct": every rank gives every other what it wants, round by round."""
        me, width = self._transport.rank, self.capacity // x.itemsize
        for start in range(0, task.longest or 1, width):
            routes = task.routes if task.longest <= width else task.routes_from(start, width)
            (outgoing, incoming), nbytes = self._rooms(x.dtype), []
            for peer in self._peers:
                payload = x[routes[peer][0]]
                outgoing[peer][: len(payload)] = payload
                nbytes.append(payload.nbytes)
            if not self._round(digest, nbytes):
                return False
            own, home = x[routes[me][0]], out[routes[me][1]]
            if task.reduction:
                values = [room[: len(home)] for room in incoming]
                values[me] = own
                task.reduction.fold(values, home)
                continue
            home[...] = own
            for peer in self._peers:
                home = out[routes[peer][1]]
                home[...] = incoming[peer][: len(home)]
        return True

    def release(self) -> None:
        """Frees the memory now, where reference cycles would keep it. Other ranks keep theirs."""
        vars(self).clear()

    def speed_up(
        self, general: Callable[..., Any], fail: Callable[[int, BaseException], object], /
    ) -> Callable[..., Any]:
        """A stand-in for `Engine.call` that makes the common calls itself, if it can."""
        return general

    def learn(self, call: Call, task: Task, most_bytes: int) -> None:
        """Lets the stand-in take calls like this one, of any shape and root, up to that size."""


class MessageHandshake(Handshake):
    description = "MPI messages"

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport)
        self.capacity = _PAGE_BYTES * max(1, _PAGES_PER_RANK // max(1, len(self._peers)))
        rows = np.empty((2, transport.size, _DIGEST_BYTES + self.capacity), np.uint8)
        self._outgoing, self._incoming = (
            [side[peer].data for peer in self._peers] for side in rows
        )
        self._typed = typed_rooms(*rows[:, :, _DIGEST_BYTES:])

    def _rooms(self, dtype: np.dtype[Any]) -> Rooms:
        return self._typed(dtype)

    def _round(self, digest: int, nbytes: Sequence[int]) -> bool:
        head, messages = digest.to_bytes(_DIGEST_BYTES), []
        for room, length in zip(self._outgoing, nbytes, strict=True):
            room[:_DIGEST_BYTES] = head
            messages.append(room[: _DIGEST_BYTES + length])
        self._transport.exchange(self._peers, messages, self._incoming, _TAG)
        return all(room[:_DIGEST_BYTES] == head for room in self._incoming)


def typed_rooms(outgoing: Array, incoming: Array) -> Callable[[np.dtype[Any]], Rooms]:
    """From rows of bytes, one for each rank, to the same rows in any dtype."""
    return functools.cache(lambda dtype: (list(outgoing.view(dtype)), list(incoming.view(dtype))))
