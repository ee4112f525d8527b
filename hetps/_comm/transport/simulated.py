"""Every rank in one process, on a virtual clock and a seeded network."""

import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from hetps._comm.transport.base import NAP_SECONDS, YIELD_SECONDS, Ranks, Transport
from hetps._comm.transport.loop import Future, Loop
from hetps._comm.transport.network import Event, SharedLink, VirtualClock
from hetps._core.devices import Array, MetaArray, as_bytes
from hetps._core.errors import PeerTimeoutError

T = TypeVar("T")

_End = tuple[Array, Future[None], float]  # With the time at which it was posted.
_Route = tuple[int, int, int]  # source, dest, tag

_PACKET_BYTES = 1500  # One packet slips between the others, and takes no share of a link.


class NetworkPath(NamedTuple):
    """The latency and the links between two ranks."""

    latency: float
    links: Sequence[tuple[str, float]]
    """Their names and bandwidths. Paths share the links that have one name."""


class Network:
    """The ranks' hosts, and the paths between them. Subclasses override `path`.

    In this base class every message takes a microsecond.
    """

    def __init__(self, hosts: Sequence[str], noise: float = 0.0) -> None:
        """Each duration is multiplied by a log-normal number with mean 1 and the sigma `noise`."""
        self.hosts, self.noise = hosts, noise

    def path(self, source: int, dest: int) -> NetworkPath:
        return NetworkPath(1e-6, ())


class Simulation:
    """Simulates all ranks on the strictest network that MPI allows, so what works here is safe.

    No send finishes before its receive is posted, and data is read at the last moment: a buffer
    that is reused too early gives wrong numbers. A message takes its share of all links of its path
    at once, and arrives one latency after the last of them has carried it.
    """

    def __init__(self, network: Network, seed: int = 0) -> None:
        self._network, self._clock = network, VirtualClock()
        self.loop = Loop(lambda: self._clock.now, self._advance)
        self.ranks = [_SimulatedRank(self, n, network.hosts) for n in range(len(network.hosts))]
        self.links: dict[str, SharedLink] = {}
        self._random, self._path = random.Random(seed), cache(self._find_path)
        self._sends: defaultdict[_Route, deque[_End]] = defaultdict(deque)
        self._receives: defaultdict[_Route, deque[_End]] = defaultdict(deque)

    def run(self, program: Callable[[Transport], Coroutine[Any, Any, T]]) -> list[T]:
        """Runs `program` on every rank, and returns the results in rank order."""
        return self.loop.run(self.loop.gather(program(rank) for rank in self.ranks))

    def varied(self, amount: float) -> float:
        """`amount` with the network's noise."""
        sigma = self._network.noise
        return amount * self._random.lognormvariate(-sigma * sigma / 2, sigma) if sigma else amount

    def post(self, buffer: Array, route: _Route, sending: bool) -> Future[None]:
        future: Future[None] = Future()
        sends, receives = self._sends[route], self._receives[route]
        (sends if sending else receives).append((buffer, future, self._clock.now))
        if sends and receives:
            (message, sent, _), (target, received, since) = sends.popleft(), receives.popleft()

            def arrive() -> None:
                if not isinstance(message, MetaArray):
                    as_bytes(target)[: message.nbytes] = as_bytes(message)
                sent.set(None)
                received.set(None)

            latency, links = self._path(*route[:2])
            if self._clock.now - since > YIELD_SECONDS:
                latency += NAP_SECONDS / 2  # A real rank has fallen asleep by now.
            self._transfer(message.nbytes, latency, links, arrive)
        return future

    def _find_path(self, source: int, dest: int) -> tuple[float, list[SharedLink]]:
        latency, links = self._network.path(source, dest) if source != dest else NetworkPath(0, ())
        return latency, [self.shared(*link) for link in links]

    def shared(self, name: str, rate: float) -> SharedLink:
        """The link of this name, which is made on first use."""
        if name not in self.links:
            self.links[name] = SharedLink(self._clock, rate)
        return self.links[name]

    def _transfer(self, nbytes: int, latency: float, links: list[SharedLink], done: Event) -> None:
        if nbytes <= _PACKET_BYTES or not links:
            slowest = min((link.bandwidth for link in links), default=math.inf)
            self._clock.after(self.varied(latency + nbytes / slowest), done)
            return
        ahead, load = len(links), self.varied(nbytes)

        def passed() -> None:
            nonlocal ahead
            if not (ahead := ahead - 1):
                self._clock.after(self.varied(latency), done)

        for link in links:
            link.carry(load, passed)

    def _advance(self, until: float) -> None:
        if self._clock.tick(until):
            return
        if until == math.inf:
            waits = sorted({(to, of) for (of, to, _), posted in self._receives.items() if posted})
            raise PeerTimeoutError(
                "deadlock: " + ", ".join(f"rank {to} waits for rank {of}" for to, of in waits)
            )
        self._clock.now = max(self._clock.now, until)


class _SimulatedRank(Transport):
    """One rank's transport in a `Simulation`."""

    def __init__(self, simulation: Simulation, rank: int, hosts: Sequence[str]) -> None:
        self._simulation, self.hosts = simulation, hosts
        self.rank, self.size, self.loop = rank, len(hosts), simulation.loop

    def send(self, buffer: Array, dest: int, tag: int) -> Future[None]:
        return self._simulation.post(buffer, (self.rank, dest, tag), sending=True)

    def receive(self, buffer: Array, source: int, tag: int) -> Future[None]:
        return self._simulation.post(buffer, (source, self.rank, tag), sending=False)

    def poll(self) -> bool:
        return False

    def when(self, condition: Callable[[], bool], awaited: Ranks = tuple) -> Future[None]:
        while not condition():  # The virtual clock stands still meanwhile.
            time.sleep(1e-4)
        return self.loop.sleep_until(self.loop.now())
