"""Collectives within one host, through shared memory.

Each rank has two slots and posts its rounds to them in turn: first the payload and the call's
digest, then the round's number. It waits until all have posted that round, and reads their slots.

    rank 0   [ round 8 | digest | payload ] [ round 7 | digest | payload ]
    rank 1   [ round 6 | digest | payload ] [ round 7 | digest | payload ]   <- awaited

Whoever has posted round 8 has finished reading round 7, so once all have, round 9 may take
its place. _native.c follows the same protocol for the common ops and dtypes.
"""

import mmap
import os
import platform
from typing import Any

import numpy as np

from hetps._collectives.medium import Medium, Messages
from hetps._collectives.reductions import Reduction
from hetps._collectives.signature import Signature, all_reduce_call
from hetps._devices import Array
from hetps._transport.channel import share
from hetps._transport.mpi import MpiTransport
from hetps._transport.shared_memory import map_shared

_HEADER_BYTES = 64
_PAYLOAD_BYTES = 128 << 10
_ROUND, _DIGEST = 0, 1


def has_extension() -> bool:
    try:
        from hetps._collectives import _native  # noqa: F401
    except ImportError:
        return False
    return os.environ.get("HETPS_EXTENSION") != "0"


async def best_medium(transport: MpiTransport) -> Medium:
    """The fastest medium that every rank can use."""
    # Python has no memory fence, so alone it needs a CPU that keeps stores in order.
    able = has_extension() or platform.machine() in ("x86_64", "AMD64")
    willing = able and os.environ.get("HETPS_SHARED_MEMORY") != "0"
    votes = await share(transport, (willing, has_extension()), tuple[bool, bool])
    if transport.size > 1 and len(set(transport.hosts)) == 1 and all(vote[0] for vote in votes):
        memory = await map_shared(transport, transport.size * 2 * (_HEADER_BYTES + _PAYLOAD_BYTES))
        if memory is not None:
            native = all(vote[1] for vote in votes)
            return (NativeSharedMemory if native else SharedMemory)(transport, memory)
    return Messages(transport)


class SharedMemory(Medium):
    description = "shared memory, in Python"

    def __init__(self, transport: MpiTransport, memory: mmap.mmap) -> None:
        super().__init__(transport)
        slots = np.frombuffer(memory, np.uint8).reshape(transport.size, 2, -1).swapaxes(0, 1)
        self._headers: list[list[memoryview]] = [
            [slot[:_HEADER_BYTES].data.cast("Q") for slot in turn] for turn in slots
        ]
        self._payloads = slots[:, :, _HEADER_BYTES:]

    def meet(self, digest: int) -> bool:
        return self._post(self._next_round(), digest)

    def all_reduce(self, digest: int, reduction: Reduction, x: Array, out: Array) -> bool:
        length = _PAYLOAD_BYTES // x.itemsize
        for start in range(0, len(x) or 1, length):
            chunk, round_ = x[start : start + length], self._next_round()
            values = list(self._payloads[round_ % 2, :, : chunk.nbytes].view(x.dtype))
            values[self._transport.rank][...] = chunk
            if not self._post(round_, digest):
                return False
            self._fold(reduction, values, out[start : start + length])
        return True

    def _next_round(self) -> int:
        even, odd = self._headers
        return max(even[self._transport.rank][_ROUND], odd[self._transport.rank][_ROUND]) + 1

    def _post(self, round_: int, digest: int) -> bool:
        headers = self._headers[round_ % 2]
        mine = headers[self._transport.rank]
        mine[_DIGEST] = digest
        mine[_ROUND] = round_
        self._wait(round_)
        return all(header[_DIGEST] == digest for header in headers)

    def _wait(self, round_: int) -> None:
        headers = list(enumerate(self._headers[round_ % 2]))
        self._transport.wait_for(lambda: [r for r, header in headers if header[_ROUND] != round_])


class NativeSharedMemory(SharedMemory):
    description = "shared memory, with the C extension"

    def __init__(self, transport: MpiTransport, memory: mmap.mmap) -> None:
        from hetps._collectives import _native

        super().__init__(transport, memory)
        self._kernels = {
            (op, np.dtype(dtype)): index for index, (op, dtype) in enumerate(_native.kernels())
        }
        recipes: dict[str, dict[np.dtype[Any], tuple[int, int]]] = {}
        for (op, dtype), index in self._kernels.items():
            digest = Signature(all_reduce_call(op, "auto", dtype)).digest()
            recipes.setdefault(op, {})[dtype] = (digest, index)
        spin = transport.size <= (os.cpu_count() or 1)
        self._board = _native.Board(
            memory, transport.rank, transport.size, spin, self._wait, recipes
        )
        self.shortcut = self._board.all_reduce  # type: ignore[method-assign]
        self._nothing = np.empty(0, np.float64)

    def all_reduce(self, digest: int, reduction: Reduction, x: Array, out: Array) -> bool:
        kernel = self._kernels.get((reduction.op, reduction.dtype))
        if kernel is None:
            return super().all_reduce(digest, reduction, x, out)
        return self._reduce(digest, kernel, x, out)

    def _post(self, round_: int, digest: int) -> bool:
        # An empty reduction is one round, with the fences that Python lacks.
        return self._reduce(digest, 0, self._nothing, self._nothing)

    def _reduce(self, digest: int, kernel: int, x: Array, out: Array) -> bool:
        result = self._board.reduce(digest, kernel, x, out)
        assert result is not None, "prepared arrays suit the extension"
        return result is not False
