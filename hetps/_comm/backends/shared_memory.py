"""Collectives within one host, through shared memory.

Each pair of ranks has two boxes, and in every round each rank posts to one of them: first the
payload and the digest, then the round's number. After a round the boxes change direction:

    round 7   rank 0 --> [ box a ] --> rank 1      rank 0 <-- [ box b ] <-- rank 1
    round 8   rank 0 <-- [ box a ] <-- rank 1      rank 0 --> [ box b ] --> rank 1

So a rank writes only where it has just read. That needs no acknowledgement, and the cache lines
are already its own, where a fixed direction would move each of them twice. The code in native/
follows the same protocol. The box from a rank to itself holds the number of its last round.
"""

import functools
import os
import platform
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetps._comm.algorithms.task import Task
from hetps._comm.backends.handshake import Handshake
from hetps._comm.transport.base import Transport
from hetps._comm.transport.endpoint import has_extension
from hetps._comm.transport.shared_memory import is_allowed, map_shared
from hetps._core.devices import Array

_Buffers = tuple[Sequence[Array], Sequence[Array]]
"""The outgoing and the incoming buffer for each rank."""

_HEADER_BYTES = 64
_PAGE_BYTES = 4096
_BYTES_PER_RANK = 1 << 20
_MOST_PAGES = 32  # In a box. More would not stay in the cache.
_SKEW_BYTES = 2048  # Large arrays start near a page's edge, and copy badly to the same offset.
_ROUND, _DIGEST = 0, 1
_SPINS = 300  # Tens of microseconds, where every rank has a core.


def can_use_boxes() -> bool:
    # Python has no memory fence, so alone it needs a CPU that keeps stores in order.
    return is_allowed("SHARED_MEMORY") and (has_extension() or platform.machine() == "x86_64")


async def map_boxes(transport: Transport) -> memoryview | None:
    """The boxes of all pairs of ranks, or None on every rank. Call it on every rank."""
    pages = _BYTES_PER_RANK // transport.size // _PAGE_BYTES
    capacity = min(max(1, pages), _MOST_PAGES) * _PAGE_BYTES
    nbytes = _SKEW_BYTES + transport.size**2 * (_HEADER_BYTES + capacity)
    mapping = await map_shared(transport, nbytes)
    return memoryview(mapping)[_SKEW_BYTES:] if mapping else None


class SharedMemoryHandshake(Handshake):
    """A handshake through the boxes in shared memory, in one round between all pairs of ranks."""

    means = description = "shared memory, in Python"
    shares_memory = True

    def __init__(self, transport: Transport, memory: memoryview) -> None:
        self._transport, self._peers, self.memory = transport, transport.peers(), memory
        boxes = np.frombuffer(memory, np.uint8).reshape(transport.size, transport.size, -1)
        self.capacity = boxes.shape[2] - _HEADER_BYTES
        # The boxes that this rank reads after an even round, and after an odd one.
        turns = (boxes[:, transport.rank], boxes[transport.rank])
        self._headers = [[box[:_HEADER_BYTES].data.cast("Q") for box in turn] for turn in turns]
        payloads = [turn[:, _HEADER_BYTES:] for turn in turns]
        self._typed = (_typed_buffers(*payloads), _typed_buffers(*payloads[::-1]))
        self._own = self._headers[0][transport.rank]
        self._spins = _SPINS if transport.size <= (os.cpu_count() or 1) else 1

    def meet(self, digest: int, /) -> bool:
        self._own[_ROUND] = round_ = self._own[_ROUND] + 1
        outgoing, incoming = self._headers[1 - round_ % 2], self._headers[round_ % 2]
        for peer in self._peers:
            outgoing[peer][_DIGEST] = digest
            outgoing[peer][_ROUND] = round_
        agreed = True
        for peer in self._peers:
            for _ in range(self._spins):
                if incoming[peer][_ROUND] == round_:
                    break
            else:
                self._transport.wait_for(lambda: not self.absent(), self.absent)
            agreed &= incoming[peer][_DIGEST] == digest
        return agreed

    def direct(self, digest: int, task: Task, x: Array, out: Array) -> bool:
        """Every rank gives every other what it wants, a boxful in each round."""
        me, width = self._transport.rank, self.capacity // x.itemsize
        for start in range(0, task.longest or 1, width):
            routes = task.routes if task.longest <= width else task.routes_from(start, width)
            outgoing, incoming = self._typed[self._own[_ROUND] % 2](x.dtype)
            for peer in self._peers:
                payload = x[routes[peer][0]]
                outgoing[peer][: len(payload)] = payload
            if not self.meet(digest):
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

    def absent(self) -> list[int]:
        """The ranks that have not posted this rank's latest round."""
        headers = self._headers[(round_ := self._own[_ROUND]) % 2]
        return [peer for peer in self._peers if headers[peer][_ROUND] != round_]


def _typed_buffers(outgoing: Array, incoming: Array) -> Callable[[np.dtype[Any]], _Buffers]:
    """From rows of bytes, one for each rank, to the same rows in any dtype."""
    return functools.cache(lambda dtype: (list(outgoing.view(dtype)), list(incoming.view(dtype))))
