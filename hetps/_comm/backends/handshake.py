"""The handshake that opens every call, and the algorithm "direct" that rides on it.

Its pattern of messages depends only on the communicator, never on a call's arguments.
"""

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

Buffers = tuple[Sequence[Array], Sequence[Array]]
"""The outgoing and the incoming buffer for each rank."""

# No call has these digests. The first says that a rank cannot tell what the others are doing.
UNSURE, AGREED = 0, 1

_DIGEST_BYTES = 16  # Twice what it needs, which keeps every dtype aligned.
_PAGE_BYTES, _PAGES_PER_RANK = 4096, 8
_TAG = HANDSHAKE.tag()


class Handshake(Backend):
    """An exchange, in rounds, of a digest and up to `capacity` bytes between all pairs of ranks.

    Every call opens with one, whatever its arguments, so ranks that disagree still meet, and a
    timeout knows exactly who is absent. The methods return whether all digests were the same.
    If they were not, nothing has been written.
    """

    description: str
    capacity: int
    shares_memory, on_host = False, True

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._peers = transport.peers()

    @abstractmethod
    def _buffers(self, dtype: np.dtype[Any]) -> Buffers:
        """For the next round: where the payload for each rank goes, and where each one's lands."""

    @abstractmethod
    def _round(self, digest: int, nbytes: Sequence[int]) -> bool:
        """Runs one round. `nbytes` is the size of the payload for each of the other ranks."""

    def prepare(self, algorithm: str, task: Task) -> Operation:
        async def run(x: Array, out: Array) -> None:
            await run_blocking(lambda: self.direct(AGREED, task, x, out))

        return run

    def meet(self, digest: int, /) -> bool:
        """Runs one round without a payload."""
        return self._round(digest, [0] * len(self._peers))

    def direct(self, digest: int, task: Task, x: Array, out: Array) -> bool:
        """The algorithm "direct": every rank gives every other what it wants, round by round."""
        me, width = self._transport.rank, self.capacity // x.itemsize
        for start in range(0, task.longest or 1, width):
            routes = task.routes if task.longest <= width else task.routes_from(start, width)
            (outgoing, incoming), nbytes = self._buffers(x.dtype), []
            for peer in self._peers:
                payload = x[routes[peer][0]]
                outgoing[peer][: len(payload)] = payload
                nbytes.append(payload.nbytes)
            if not self._round(digest, nbytes):
                return False
            own, home = x[routes[me][0]], out[routes[me][1]]
            if task.reduction:
                values = [buffer[: len(home)] for buffer in incoming]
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
        """A fast path that makes the common calls itself, and passes the others to `general`."""
        return general

    def learn(self, call: Call, task: Task, most_bytes: int) -> None:
        """Lets the fast path take calls like this one, of any shape and root, up to that size."""


class MessageHandshake(Handshake):
    """A handshake by point-to-point messages, for ranks that do not all share memory."""

    description = "MPI messages"

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport)
        self.capacity = _PAGE_BYTES * max(1, _PAGES_PER_RANK // max(1, len(self._peers)))
        rows = np.empty((2, transport.size, _DIGEST_BYTES + self.capacity), np.uint8)
        self._outgoing = [rows[0, peer].data for peer in self._peers]
        self._incoming = [rows[1, peer].data for peer in self._peers]
        self._typed = typed_buffers(*rows[:, :, _DIGEST_BYTES:])

    def _buffers(self, dtype: np.dtype[Any]) -> Buffers:
        return self._typed(dtype)

    def _round(self, digest: int, nbytes: Sequence[int]) -> bool:
        head, messages = digest.to_bytes(_DIGEST_BYTES), []
        for buffer, length in zip(self._outgoing, nbytes, strict=True):
            buffer[:_DIGEST_BYTES] = head
            messages.append(buffer[: _DIGEST_BYTES + length])
        self._transport.exchange(self._peers, messages, self._incoming, _TAG)
        return all(buffer[:_DIGEST_BYTES] == head for buffer in self._incoming)


def typed_buffers(outgoing: Array, incoming: Array) -> Callable[[np.dtype[Any]], Buffers]:
    """From rows of bytes, one for each rank, to the same rows in any dtype."""
    return functools.cache(lambda dtype: (list(outgoing.view(dtype)), list(incoming.view(dtype))))
