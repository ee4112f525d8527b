"""The handshake that opens every call, and the algorithm "direct" that rides on it.

Its pattern of messages depends only on the communicator, never on a call's arguments.
"""

import struct
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from hetps._comm.algorithms.built_in import HANDSHAKE_PLAN, two_level_doubling_all_reduce
from hetps._comm.algorithms.collective import Distribution, Team
from hetps._comm.algorithms.reductions import Reduction
from hetps._comm.algorithms.registry import DIRECT
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.base import Backend, Operation
from hetps._comm.call import Call
from hetps._comm.transport.base import HANDSHAKE, Transport
from hetps._comm.transport.loop import run_blocking, wait_all
from hetps._core.devices import Array

# No call has these digests. The first says that a rank cannot tell what the others are doing.
UNSURE, AGREED = 0, 1
ANY_SIZE = 2**62

_HEADER = struct.Struct("4Q")  # As `Message` in native/handshake.h: digest, differs, start, stop.
_CACHE_LINE = 64
_TAG = HANDSHAKE.tag()
# Between two hosts, doubling sends no more than a ring. With more, it sends log2(n) times as much.
_TWO_HOST_CAPACITY, _CAPACITY = 1 << 20, 64 << 10
_CUT_BYTES = 32 << 10  # Where a rank wants only a piece, it gets all the others too.


class Handshake(Backend):
    """Compares the ranks' digests, and carries up to `capacity` bytes with them in each round.

    Every call opens with one, whatever its arguments, so ranks that disagree still meet. The
    methods return whether all digests were the same. If they were not, nothing has been written.
    """

    means: str
    """What it goes through, as the tuning file names that."""
    description: str
    capacity: int
    shares_memory, on_host = False, True
    sums_like = DIRECT
    """The algorithm whose order its sums have. For "direct" that is the ranks' order."""

    @abstractmethod
    def meet(self, digest: int, /) -> bool:
        """Compares the digests, without a payload."""

    @abstractmethod
    def direct(self, digest: int, task: Task, x: Array, out: Array) -> bool:
        """Compares the digests and runs the task, in as many rounds as that takes."""

    def most_bytes(self, task: Task) -> int:
        """The size up to which "direct" is the best way to run tasks like this one."""
        return ANY_SIZE

    def prepare(self, algorithm: str, task: Task) -> Operation:
        async def run(x: Array, out: Array) -> None:
            await run_blocking(lambda: self.direct(AGREED, task, x, out))

        return run

    def release(self) -> None:
        """Frees the memory now, where reference cycles would keep it. Other ranks keep theirs."""
        self.__dict__ = {"description": self.description}

    def speed_up(
        self, general: Callable[..., Any], fail: Callable[[int, BaseException], object], /
    ) -> Callable[..., Any]:
        """A fast path that makes the common calls itself, and passes the others to `general`."""
        return general

    def learn(self, call: Call, task: Task, most_bytes: int) -> None:
        """Lets the fast path take calls like this one, of any shape and root, up to that size."""


class MessageHandshake(Handshake):
    """A handshake in log n rounds of messages, for ranks that do not all share memory.

    It is an all-reduce: up a tree within each host, by recursive doubling between the hosts'
    leaders, and down again. Each message has a digest, and the part of a payload that its sender
    knows of. The payload is all of the collective's chunks, end to end. Two messages are merged by
    the call's op, or else laid over each other, so that in the end every rank has every chunk.
    """

    means = description = "MPI messages"
    sums_like = HANDSHAKE_PLAN

    def __init__(self, transport: Transport, team: Team) -> None:
        self._transport = transport
        self.steps = two_level_doubling_all_reduce(team).steps
        self.capacity = _TWO_HOST_CAPACITY if team.size == 2 else _CAPACITY
        count = 1 + 2 * len(self.steps)
        self.memory = np.zeros(_CACHE_LINE + count * (_CACHE_LINE + self.capacity), np.uint8)
        self._meetings = self.memory[:8].data.cast("Q")
        rows = self.memory[_CACHE_LINE:].reshape(count, -1)
        self._messages = list(rows[:, : _HEADER.size + self.capacity])

    def most_bytes(self, task: Task) -> int:
        wants, size = task.collective.wants, task.team.size
        most = _CUT_BYTES if wants in (Distribution.OWN, Distribution.COLUMN) else self.capacity
        most = most * task.dtype.itemsize // max(task.dtype.itemsize, task.wire_dtype.itemsize)
        return most // size if wants is Distribution.COLUMN else most

    def meet(self, digest: int, /) -> bool:
        _HEADER.pack_into(self._messages[0].data, 0, digest, False, 0, 0)
        return self._circulate(None) is not None

    def direct(self, digest: int, task: Task, x: Array, out: Array) -> bool:
        (given, *wanted), dtype, first = task.places, task.wire_dtype, self._messages[0]
        width = self.capacity // dtype.itemsize
        for offset in range(0, sum(task.lengths) or 1, width):
            start, stop = _within(given, offset, width)
            edges = ((edge - offset) * dtype.itemsize for edge in (start, stop))
            _HEADER.pack_into(first.data, 0, digest, False, *edges)
            _payload(first)[1].view(dtype)[:] = x[start - given.start : stop - given.start]
            if (last := self._circulate(task.reduction)) is None:
                return False
            (skipped, payload), filled = _payload(last), 0
            values, origin = payload.view(dtype), offset + skipped // dtype.itemsize
            for span in wanted:
                start, stop = _within(span, offset, width)
                piece, home = values[start - origin :][: stop - start], out[filled:]
                home = home[start - span.start :][: stop - start]
                if task.reduction:
                    task.reduction.finish(piece, task.team.size, home)
                else:
                    home[...] = piece
                filled += span.stop - span.start
        return True

    def _circulate(self, reduction: Reduction | None) -> Array | None:
        """Takes the steps, from the first message. Returns the last, unless the digests differ."""
        transport, mine = self._transport, self._messages[0]

        async def take_steps() -> None:
            nonlocal mine
            sends = []
            for index, step in enumerate(self.steps):
                if step.verb == "send":
                    length = _HEADER.size + len(_payload(mine)[1])
                    sends.append(transport.send(mine[:length], step.peer, _TAG))
                    continue
                theirs, spare = self._messages[2 * index + 1 : 2 * index + 3]
                await transport.receive(theirs, step.peer, _TAG)
                a, b = (theirs, mine) if step.peer < transport.rank else (mine, theirs)
                mine = _merge(a, b, theirs, spare, reduction) if step.verb == "reduce" else theirs
            await wait_all(sends)

        self._meetings[0] = transport.meeting = self._meetings[0] + 1
        try:
            transport.loop.block_on(take_steps())
        finally:
            transport.meeting = 0
        return None if _HEADER.unpack_from(mine.data)[1] else mine


def _within(span: slice, offset: int, width: int) -> tuple[int, int]:
    start, stop = max(span.start, offset), min(span.stop, offset + width)
    return (start, stop) if start < stop else (offset, offset)


def _payload(message: Array) -> tuple[int, Array]:
    """Where the message's part of the payload starts, and its bytes."""
    _, _, start, stop = _HEADER.unpack_from(message.data)
    return start, message[_HEADER.size : _HEADER.size + stop - start]


def _merge(a: Array, b: Array, theirs: Array, spare: Array, reduction: Reduction | None) -> Array:
    """`a` is from the lower rank. Only `theirs`, which is `a` or `b`, and `spare` change."""
    (digest, differs, *a_edges), (b_digest, b_differs, *b_edges) = (
        _HEADER.unpack_from(each.data) for each in (a, b)
    )
    if differs or b_differs or digest != b_digest:
        _HEADER.pack_into(theirs.data, 0, 0, True, 0, 0)
        return theirs
    if a_edges[0] == a_edges[1] or b_edges[0] == b_edges[1]:
        return b if a_edges[0] == a_edges[1] else a
    if reduction:
        reduction.combine(*(_payload(each)[1].view(reduction.dtype) for each in (a, b, theirs)))
        return theirs
    _HEADER.pack_into(
        spare.data, 0, digest, False, min(*a_edges, *b_edges), max(*a_edges, *b_edges)
    )
    origin, merged = _payload(spare)
    merged.fill(0)
    for start, part in map(_payload, (a, b)):
        merged[start - origin :][: len(part)] |= part
    return spare
