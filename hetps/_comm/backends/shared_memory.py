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
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetps._comm.algorithms.collective import KINDS
from hetps._comm.algorithms.task import Task
from hetps._comm.backends.handshake import Buffers, Handshake, MessageHandshake, typed_buffers
from hetps._comm.call import Call, seed
from hetps._comm.transport.base import Transport
from hetps._comm.transport.channel import share
from hetps._comm.transport.shared_memory import map_shared
from hetps._core.devices import Array, as_bytes, dtype_name

_HEADER_BYTES = 64
_PAGE_BYTES = 4096
_BYTES_PER_RANK = 1 << 20
_SKEW_BYTES = 2048  # Large arrays start near a page's edge, and copy badly to the same offset.
_ROUND, _DIGEST = 0, 1
_NO_KERNEL = -1
_SPINS = 300  # Tens of microseconds, where every rank has a core.
_YIELDS, _FEW_YIELDS = 2000, 300  # In C, before Python takes over a wait and lets other tasks run.


def has_extension() -> bool:
    try:
        from hetps._comm import _native  # noqa: F401
    except ImportError:
        return False
    return os.environ.get("HETPS_EXTENSION") != "0"


async def best_handshake(transport: Transport, concurrent: bool) -> Handshake:
    """The fastest kind of handshake that every rank can use. Call it on every rank."""
    size = transport.size
    if size == 1 or len(set(transport.hosts)) > 1:
        return MessageHandshake(transport)
    # Python has no memory fence, so alone it needs a CPU that keeps stores in order.
    able = has_extension() or platform.machine() == "x86_64"
    vote = (able and os.environ.get("HETPS_SHARED_MEMORY") != "0", has_extension())
    willing, native = zip(*await share(transport, vote, tuple[bool, bool]), strict=True)
    capacity = max(1, _BYTES_PER_RANK // size // _PAGE_BYTES) * _PAGE_BYTES
    nbytes = _SKEW_BYTES + size**2 * (_HEADER_BYTES + capacity)
    if not all(willing) or not (mapping := await map_shared(transport, nbytes)):
        return MessageHandshake(transport)
    memory = memoryview(mapping)[_SKEW_BYTES:]
    if not all(native):
        return SharedMemoryHandshake(transport, memory)
    return NativeHandshake(transport, memory, _FEW_YIELDS if concurrent else _YIELDS)


class SharedMemoryHandshake(Handshake):
    """A handshake through the boxes in shared memory, written in Python."""

    description = "shared memory, in Python"
    shares_memory = True

    def __init__(self, transport: Transport, memory: memoryview) -> None:
        super().__init__(transport)
        boxes = np.frombuffer(memory, np.uint8).reshape(transport.size, transport.size, -1)
        self.capacity = boxes.shape[2] - _HEADER_BYTES
        # The boxes that this rank reads after an even round, and after an odd one.
        turns = (boxes[:, transport.rank], boxes[transport.rank])
        self._headers = [[box[:_HEADER_BYTES].data.cast("Q") for box in turn] for turn in turns]
        payloads = [turn[:, _HEADER_BYTES:] for turn in turns]
        self._typed = (typed_buffers(*payloads), typed_buffers(*payloads[::-1]))
        self._own = self._headers[0][transport.rank]
        self._spins = _SPINS if transport.size <= (os.cpu_count() or 1) else 1

    def _buffers(self, dtype: np.dtype[Any]) -> Buffers:
        last: int = self._own[_ROUND]
        return self._typed[last % 2](dtype)

    def _round(self, digest: int, nbytes: Sequence[int]) -> bool:
        return self.meet(digest)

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
                self._wait(round_)
            agreed &= incoming[peer][_DIGEST] == digest
        return agreed

    def _wait(self, round_: int) -> None:
        headers = self._headers[round_ % 2]
        self._transport.wait_for(lambda: [p for p in self._peers if headers[p][_ROUND] != round_])


class NativeHandshake(SharedMemoryHandshake):
    """The same handshake in the C extension, which also runs whole calls without Python.

    A *recipe* is what the extension needs for one collective, op and dtype; see native/module.c.
    """

    description = "shared memory, with the C extension"

    def __init__(self, transport: Transport, memory: memoryview, yields: int) -> None:
        from hetps._comm import _native

        super().__init__(transport, memory)
        self._kernels = {names: index for index, names in enumerate(_native.kernels())}
        self._recipes: list[dict[str | None, dict[np.dtype[Any], bytes]]]
        self._recipes = [{} for _ in KINDS]
        rank, size, spin = transport.rank, transport.size, self._spins > 1
        context = _native.Context(memory, rank, size, spin, yields, self._wait, self._recipes)
        self._context = context
        # Bound here and not wrapped: a Python call costs as much as a small collective.
        self.meet, self.speed_up = context.meet, context.bind  # type: ignore[method-assign]

    def direct(self, digest: int, task: Task, x: Array, out: Array) -> bool:
        kernel = self._kernel(task)
        if task.reduction and kernel == _NO_KERNEL:
            return super().direct(digest, task, x, out)
        kind, longest = KINDS.index(task.collective), task.longest * x.itemsize
        arguments = (kind, task.team.root, kernel, _packed(task), longest)
        return self._context.run(digest, *arguments, as_bytes(x), as_bytes(out))

    def learn(self, call: Call, task: Task, most_bytes: int) -> None:
        kernel = self._kernel(task)
        if kernel != _NO_KERNEL or not task.reduction:
            recipe = struct.pack("QQQq", seed(call), most_bytes, task.dtype.itemsize, kernel)
            self._recipes[KINDS.index(task.collective)].setdefault(call.op, {})[task.dtype] = recipe

    def _kernel(self, task: Task) -> int:
        op = task.reduction.op if task.reduction else ""
        return self._kernels.get((op, dtype_name(task.dtype)), _NO_KERNEL)


@functools.lru_cache(maxsize=1024)
def _packed(task: Task) -> bytes:
    """The task's routes as an array of `Route` in C."""
    spans = (span for route in task.routes for span in route)
    numbers = [n * task.dtype.itemsize for s in spans for n in (s.start, s.stop - s.start)]
    return struct.pack(f"{len(numbers)}N", *numbers)
