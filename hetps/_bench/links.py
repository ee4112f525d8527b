"""Measures latency and bandwidth between every pair of ranks, and finds the slow links."""

import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from hetps._bench.results import FORMAT
from hetps._comm.communicator import Communicator
from hetps._comm.transport.base import PROBE, Transport
from hetps._comm.transport.loop import wait_all
from hetps._comm.transport.mpi import MpiTransport
from hetps._core.devices import HOST, Array, Device

_TAG = PROBE.tag()
_FIRST_BYTES, _MOST_BYTES = 256 << 10, 32 << 20
_LONG_ENOUGH_SECONDS = 0.06
_TRIES, _PINGS = 3, 50
_SLOW = 1 / 3  # Of similar links' upper quartile. Healthy links within a host differ twofold.


class LinkMeasurement(msgspec.Struct):
    """The latency and bandwidth between two ranks."""

    ranks: tuple[int, int]
    latency_us: float
    one_way: tuple[float, float]
    """GB/s from the first rank to the second, and back."""
    both_ways: float
    """GB/s, summed over the two directions."""


class LinkSurvey(msgspec.Struct, kw_only=True):
    """The result of `hetps bench links`, as its JSON file stores it. `hosts` is by rank."""

    format: int = FORMAT
    collective: str = "links"
    hosts: list[str]
    devices: list[str] = []
    mpi: str
    versions: dict[str, str]
    links: list[LinkMeasurement]
    all_at_once: float
    """GB/s per rank when every rank sends to every other, until the last has finished."""


def rounds(hosts: Sequence[str]) -> list[list[tuple[int, int]]]:
    """All pairs of ranks, in rounds in which no two share a rank or a host's network link."""
    schedule: list[tuple[list[tuple[int, int]], set[int | str]]] = []
    # In the order of a round-robin tournament, first fit finds close to the fewest rounds.
    every_pair = itertools.combinations(range(len(hosts)), 2)
    for a, b in sorted(every_pair, key=lambda pair: sum(pair) % len(hosts)):
        needs: set[int | str] = {a, b} if hosts[a] == hosts[b] else {a, b, hosts[a], hosts[b]}
        free = next((each for each in schedule if not each[1] & needs), None)
        if free is None:
            schedule.append(free := ([], set()))
        free[0].append((a, b))
        free[1].update(needs)
    return [pairs for pairs, _ in schedule]


class LinkProber:
    """Times point-to-point transfers. The best try counts, since noise only slows a link."""

    def __init__(self, transport: MpiTransport, carrier: Transport, device: Device) -> None:
        """`carrier` is the transport for buffers on `device`."""
        self._transport, self._carrier = transport, carrier
        self._outgoing, self._incoming = device.put(np.ones((2, _MOST_BYTES), np.uint8))

    @classmethod
    def of(cls, comm: Communicator) -> "LinkProber":
        transport, gpus = comm._dispatcher.transport, comm._dispatcher.gpus
        carrier, device = (gpus.transport, gpus.device) if gpus else (transport, HOST)
        return cls(transport, carrier, device)

    def latency_us(self, peer: int) -> float:
        """Half of the fastest ping-pong with `peer`, which must make the same call."""
        transport, ping, best = self._transport, self._incoming[:8], np.inf

        def by_mpi(begin: Any) -> None:
            transport.wait(begin(ping, peer, _TAG).Test, lambda: [peer])

        turns = [partial(by_mpi, transport.comm.Isend), partial(by_mpi, transport.comm.Irecv)]
        if self._carrier is not transport:
            turns = [
                partial(self._transfer, [(ping, peer)], []),
                partial(self._transfer, [], [(ping, peer)]),
            ]
        for _ in range(_PINGS):
            start = time.perf_counter()
            for turn in turns[:: 1 if transport.rank < peer else -1]:
                turn()
            best = min(best, time.perf_counter() - start)
        return 1e6 * best / 2

    def one_way(self, sender: int, receiver: int) -> float:
        if self._transport.rank == sender:
            return self.rate([receiver], [])
        return self.rate([], [sender])

    def rate(self, to: Sequence[int], sources: Sequence[int]) -> float:
        """GB/s to or from each peer. All ranks that take part must be each other's peers."""
        peers, size, best = sorted({*to, *sources}), _FIRST_BYTES, 0.0
        most, tries = _MOST_BYTES // len(peers), 0
        while tries < _TRIES:
            size = min(size, most)
            self._greatest(0.0, peers)
            start = time.perf_counter()
            receives = [(self._incoming[n * size :][:size], peer) for n, peer in enumerate(sources)]
            self._transfer([(self._outgoing[:size], peer) for peer in to], receives)
            seconds = self._greatest(time.perf_counter() - start, peers)
            if seconds < _LONG_ENOUGH_SECONDS and size < most:
                size, best, tries = 4 * size, 0.0, 0
            else:
                best, tries = max(best, size / seconds / 1e9), tries + 1
        return best

    def _greatest(self, value: float, peers: Sequence[int]) -> float:
        """The maximum of `value` over this rank and its peers. It also acts as a barrier."""
        mine, theirs = np.array([value]), np.zeros((len(peers), 1))
        self._transfer([(mine, peer) for peer in peers], list(zip(theirs, peers, strict=True)))
        return max(value, float(theirs.max()))

    def _transfer(self, sends: list[tuple[Array, int]], receives: list[tuple[Array, int]]) -> None:
        transport = self._carrier
        transfers = [transport.receive(*receive, _TAG) for receive in receives]
        transfers += [transport.send(*send, _TAG) for send in sends]
        transport.loop.run(wait_all(transfers))


def survey(comm: Communicator, **facts: Any) -> LinkSurvey:
    """Measures every link. All ranks must call it. `facts` are further fields of the result."""
    dispatcher, prober, mine = comm._dispatcher, LinkProber.of(comm), []
    for pairs in rounds(dispatcher.transport.hosts):
        for a, b in (pair for pair in pairs if comm.rank in pair):
            peer = a + b - comm.rank
            latency, rates = prober.latency_us(peer), (prober.one_way(a, b), prober.one_way(b, a))
            link = LinkMeasurement((a, b), latency, rates, 2 * prober.rate([peer], [peer]))
            mine += [link] * (comm.rank == a)
        comm.barrier()
    peers = [rank for rank in range(comm.size) if rank != comm.rank]
    sent = len(peers) * prober.rate(peers, peers)
    by_rank = dispatcher.share("links", mine, list[LinkMeasurement])
    links = sorted(itertools.chain(*by_rank), key=lambda link: link.ranks)
    return LinkSurvey(links=links, all_at_once=sent, **facts)


def slow_links(result: LinkSurvey, expected: float | None = None) -> list[LinkMeasurement]:
    """The links below `expected` GB/s either way, or by default far below similar links."""
    slow = []
    for between_hosts in (False, True):
        alike = [link for link in result.links if _crosses(result, link) == between_hosts]
        rates = sorted(max(link.one_way) for link in alike)
        if rates:
            floor = _SLOW * rates[3 * len(rates) // 4] if expected is None else expected
            slow += [link for link in alike if min(link.one_way) < floor]
    return slow


def blame(result: LinkSurvey, slow: list[LinkMeasurement]) -> Iterator[str]:
    """Describes the slow links. It names a host instead if all its links to others are slow."""
    crossing = [link for link in result.links if _crosses(result, link)]
    unexplained = list(slow)
    for host in dict.fromkeys(result.hosts) if any(link not in slow for link in crossing) else ():
        own = [link for link in crossing if host in (result.hosts[rank] for rank in link.ranks)]
        if all(link in slow for link in own):
            best = max(min(link.one_way) for link in own)
            yield f"host {host} is slow: its links to other hosts reach {best:.3g} GB/s at most"
            unexplained = [link for link in unexplained if link not in own]
    for link in unexplained:
        a, b = (f"rank {rank} on {result.hosts[rank]}" for rank in link.ranks)
        yield f"the link between {a} and {b} is slow: {min(link.one_way):.3g} GB/s"


def _crosses(result: LinkSurvey, link: LinkMeasurement) -> bool:
    return result.hosts[link.ranks[0]] != result.hosts[link.ranks[1]]
