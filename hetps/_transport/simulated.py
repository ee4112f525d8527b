"""Every rank in one process, on a virtual clock and a seeded network."""

import heapq
import itertools
import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from hetps._devices import Array, as_bytes
from hetps._errors import PeerTimeoutError
from hetps._transport.base import Transport
from hetps._transport.loop import Future, Loop

T = TypeVar("T")

_End = tuple[Array, Future[None]]
_Route = tuple[int, int, int]  # source, dest, tag


@dataclass(frozen=True)
class Hardware:
    latency: float = 10e-6
    bytes_per_second: float = 1e9
    operations_per_second: float = 1e10
    disorder: float = 0.0
    """Each duration is multiplied by a log-normal number with this sigma."""


class Simulation:
    """The strictest network that MPI allows, so that what works here works on any.

    No send finishes before its receive is posted, and data is read at the last moment: a
    buffer that is reused too early gives wrong numbers.
    """

    def __init__(self, size: int, hardware: Hardware | None = None, seed: int = 0) -> None:
        self.hardware = hardware or Hardware()
        self.loop = Loop(lambda: self._time, self._advance)
        self.ranks = [_SimulatedRank(self, rank, size) for rank in range(size)]
        self._time = 0.0
        self._random = random.Random(seed)
        self._sends: defaultdict[_Route, deque[_End]] = defaultdict(deque)
        self._receives: defaultdict[_Route, deque[_End]] = defaultdict(deque)
        self._in_flight: list[tuple[float, int, _End, _End]] = []
        self._order = itertools.count()

    def run(self, program: Callable[[Transport], Coroutine[Any, Any, T]]) -> list[T]:
        """Runs `program` on every rank, and returns the results in rank order."""
        return self.loop.run(self.loop.gather(program(rank) for rank in self.ranks))

    def after(self, seconds: float) -> float:
        return self._time + seconds * self._random.lognormvariate(0, self.hardware.disorder)

    def post(self, buffer: Array, route: _Route, sending: bool) -> Future[None]:
        future: Future[None] = Future()
        sends, receives = self._sends[route], self._receives[route]
        (sends if sending else receives).append((as_bytes(buffer), future))
        if sends and receives:
            send, receive = sends.popleft(), receives.popleft()
            seconds = self.hardware.latency + len(send[0]) / self.hardware.bytes_per_second
            heapq.heappush(self._in_flight, (self.after(seconds), next(self._order), send, receive))
        return future

    def _advance(self, until: float) -> None:
        if self._in_flight and self._in_flight[0][0] <= until:
            self._time, _, (message, sent), (buffer, received) = heapq.heappop(self._in_flight)
            buffer[: len(message)] = message
            sent.set(None)
            received.set(None)
        elif until < math.inf:
            self._time = max(self._time, until)
        else:
            waits = sorted({(to, of) for (of, to, _), posted in self._receives.items() if posted})
            raise PeerTimeoutError(
                "deadlock: " + ", ".join(f"rank {to} waits for rank {of}" for to, of in waits)
            )


class _SimulatedRank(Transport):
    def __init__(self, simulation: Simulation, rank: int, size: int) -> None:
        self._simulation = simulation
        self.rank, self.size, self.loop = rank, size, simulation.loop

    def send(self, buffer: Array, dest: int, tag: int) -> Future[None]:
        return self._simulation.post(buffer, (self.rank, dest, tag), sending=True)

    def receive(self, buffer: Array, source: int, tag: int) -> Future[None]:
        return self._simulation.post(buffer, (source, self.rank, tag), sending=False)

    def poll(self) -> bool:
        return False

    def when(self, condition: Callable[[], bool]) -> Future[None]:
        while not condition():  # The virtual clock stands still meanwhile.
            time.sleep(1e-4)
        return self.loop.sleep_until(self.loop.now())

    async def compute(self, work: Callable[[], T], cost: float, slowdown: float = 1.0) -> T:
        result = work()
        seconds = slowdown * cost / self._simulation.hardware.operations_per_second
        await self.loop.sleep_until(self._simulation.after(seconds))
        return result
