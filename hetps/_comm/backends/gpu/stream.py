"""Keeps a process group's collectives in order on its GPU, and waits for them."""

from collections import deque
from collections.abc import Iterable, Sequence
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

    `ranks` are the group's in `world`, whose timeout applies.
    """

    def __init__(self, world: MpiTransport, ranks: Sequence[int], device: Gpu) -> None:
        self._world, self._ranks, self._gpu = world, ranks, device
        self._own = device.side_stream(urgent=True)
        self._queued: deque[_Queued] = deque()

    @property
    def timeout(self) -> float:
        return self._world.timeout

    def names(self, ranks: Iterable[int]) -> str:
        """Some of the group's ranks, for a message."""
        return self._world.names(self._ranks[rank] for rank in ranks)

    def queue(self, launch: Launch, x: Array, out: Array, in_line: bool = False) -> Any:
        """Returns the event of its end, without waiting. Raises if an earlier one has failed.

        It runs on the group's own stream, where it holds up neither the program's work nor another
        group's collective. With `in_line` it runs on the current stream instead.
        """
        with self._gpu.current():
            self._retire()
            stream = self._gpu.cupy.cuda.get_current_stream() if in_line else self._own
            if not in_line:
                stream.wait_event(self._gpu.mark())
            if self._queued:
                stream.wait_event(self._queued[-1].event)
            with stream:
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
