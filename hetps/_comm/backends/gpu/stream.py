"""Keeps a process group's collectives in order on its GPU, and waits for them."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from hetps._comm.backends.base import Backend, Launch
from hetps._comm.transport.mpi import MpiTransport
from hetps._core.devices import Array, Gpu


class _Queued(NamedTuple):
    """A collective that may still be running."""

    event: Any
    backend: Backend
    needs: object
    """Kept alive, or a memory pool would hand it to work on another stream."""


class CollectiveStream:
    """Queues collectives one after another, each after the work on the current stream.

    They go on that stream, unless `concurrent`. Then they get one of their own, so that they hold
    up no other work. `ranks` are the group's in `world`, whose timeout applies.
    """

    def __init__(
        self, world: MpiTransport, ranks: Sequence[int], device: Gpu, concurrent: bool
    ) -> None:
        self._world, self._ranks, self._gpu = world, ranks, device
        self._own = device.side_stream(urgent=True) if concurrent else None
        self._queued: deque[_Queued] = deque()

    @property
    def timeout(self) -> float:
        return self._world.timeout

    def names(self, ranks: Iterable[int]) -> str:
        """Some of the group's ranks, for a message."""
        return self._world.names(self._ranks[rank] for rank in ranks)

    def queue(self, launch: Launch, x: Array, out: Array) -> Any:
        """Returns the event of its end, without waiting. Raises if an earlier one has failed."""
        with self._gpu.current():
            self._retire()
            if self._own:
                self._own.wait_event(self._gpu.mark())
            elif self._queued:
                self._gpu.cupy.cuda.get_current_stream().wait_event(self._queued[-1].event)
            with self._own or nullcontext():
                launch.queue(x, out)
                event = self._gpu.mark()
        self._queued.append(_Queued(event, launch.backend, (launch, x, out)))
        return event

    async def run(self, launch: Launch, x: Array, out: Array) -> None:
        await self.completion(self.queue(launch, x, out))

    async def completion(self, event: Any = None) -> None:
        """Waits for the collective that ends with `event`, or else for all."""

        def is_over() -> bool:
            self._retire()
            return not any(event is None or each.event is event for each in self._queued)

        await self._world.when(is_over, self._awaited)

    def drain(self) -> None:
        """Blocks until the GPU has left the collectives, which must have ended or been aborted."""
        while self._queued:
            self._queued.popleft().event.synchronize()

    def _retire(self) -> None:
        while self._queued:
            event, backend, _ = self._queued[0]
            reached = self._gpu.reached(event)
            backend.check(reached)  # Afterwards, since a failure also reaches the event.
            if not reached:
                return
            self._queued.popleft()

    def _awaited(self) -> list[int]:
        known = self._queued[0].backend.awaited() if self._queued else []
        ranks = [self._ranks[rank] for rank in known] or self._ranks
        return [rank for rank in ranks if rank != self._world.rank]
