"""How the ranks of a communicator meet. It depends on the communicator, never on a call."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetps._collectives.algorithms import ALL_REDUCE
from hetps._collectives.executor import execute
from hetps._collectives.reductions import Reduction
from hetps._devices import Array, as_bytes
from hetps._transport.base import Topic
from hetps._transport.loop import wait_all
from hetps._transport.mpi import MpiTransport

_DIGEST_BYTES = 16  # Eight are used; the rest keeps every dtype aligned.
_SMALL_BYTES = 4096


class Medium(ABC):
    """Every call opens alike, whatever its arguments, so ranks that disagree still meet.

    `meet` and the reductions return whether all ranks gave the same digest. If they did not,
    nothing has been written. Arrays are flat, and `out` is `x` or apart from it.
    """

    description: str

    def __init__(self, transport: MpiTransport) -> None:
        self._transport = transport

    @abstractmethod
    def meet(self, digest: int) -> bool: ...

    @abstractmethod
    def all_reduce(self, digest: int, reduction: Reduction, x: Array, out: Array) -> bool:
        """By the best algorithm for this medium."""

    def all_reduce_by(
        self, algorithm: str, digest: int, reduction: Reduction, x: Array, out: Array
    ) -> bool:
        if not self.meet(digest):
            return False
        transport = self._transport
        plan = ALL_REDUCE[algorithm](transport.rank, transport.size)
        ranks = range(transport.size)
        transport.loop.run(execute(plan, transport, ranks, reduction.combine, x, out))
        self._finish(reduction, out)
        return True

    def shortcut(self, x: object, op: object, out: object, /) -> Any:
        """A whole `all_reduce` on unchecked arguments: the result, False, or None to decline."""
        return None

    def _fold(self, reduction: Reduction, values: Sequence[Array], out: Array) -> None:
        """Combines one value per rank in rank order, so that every rank gets the same bits."""
        so_far = values[0]
        for value in values[1:]:
            so_far = reduction.combine(so_far, value, out=out)
        if so_far is not out:
            out[...] = so_far
        self._finish(reduction, out)

    def _finish(self, reduction: Reduction, out: Array) -> None:
        if reduction.op == "mean":
            out /= self._transport.size


class Messages(Medium):
    """Every rank tells every other, so a timeout knows exactly who is absent."""

    description = "MPI messages"

    def meet(self, digest: int) -> bool:
        return self._exchange(digest, np.empty(0, np.uint8)) is not None

    def all_reduce(self, digest: int, reduction: Reduction, x: Array, out: Array) -> bool:
        if x.nbytes > _SMALL_BYTES:
            return self.all_reduce_by("ring", digest, reduction, x, out)
        values = self._exchange(digest, x)
        if values is not None:
            self._fold(reduction, list(values), out)
        return values is not None

    def _exchange(self, digest: int, payload: Array) -> Array | None:
        """Every rank's payload, one to a row."""
        transport, tag = self._transport, Topic.OPENING.tag()
        end = _DIGEST_BYTES + payload.nbytes
        rows = np.empty((transport.size, _DIGEST_BYTES + _SMALL_BYTES), np.uint8)
        digests, mine = rows.view(np.uint64)[:, 0], rows[transport.rank, :end]
        digests[transport.rank] = digest
        mine[_DIGEST_BYTES:] = as_bytes(payload)
        peers = [peer for peer in range(transport.size) if peer != transport.rank]
        receives = [transport.receive(rows[peer], peer, tag) for peer in peers]
        sends = [transport.send(mine, peer, tag) for peer in peers]
        transport.loop.run(wait_all(receives + sends))
        if any(theirs != digest for theirs in digests.tolist()):
            return None
        return rows[:, _DIGEST_BYTES:end].view(payload.dtype)
