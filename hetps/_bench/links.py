"""Measures latency and bandwidth between pairs of ranks."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from hetps._bench.causes import Flow
from hetps._bench.findings import Finding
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

Schedule = list[list[tuple[int, int]]]
"""Rounds, each with the pairs of ranks that are timed at once."""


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
    findings: list[Finding] = []

    def __post_init__(self) -> None:
        ranks = {rank for link in self.links for rank in link.ranks}
        if not ranks or not ranks <= {*range(len(self.hosts))}:
            raise ValueError("its links do not fit its hosts")

    def rates(self) -> dict[Flow, float]:
        """GB/s by sender and receiver."""
        return {
            flow: rate
            for link in self.links
            for flow, rate in zip((link.ranks, link.ranks[::-1]), link.one_way, strict=True)
        }


def rounds(hosts: Sequence[str]) -> Schedule:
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


def ranks_by_host(hosts: Sequence[str]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for rank, host in enumerate(hosts):
        found[host].append(rank)
    return dict(found)


def rail_rounds(hosts: Sequence[str]) -> Schedule:
    """All pairs within a host; between hosts, only those of one *rail*: each host's nth rank."""
    by_host = ranks_by_host(hosts).values()

    def among(ranks: list[int]) -> Schedule:
        own = rounds([hosts[rank] for rank in ranks])
        return [[(ranks[a], ranks[b]) for a, b in pairs] for pairs in own]

    inside = itertools.zip_longest(*map(among, by_host), fillvalue=[])
    schedule = [[*itertools.chain(*each)] for each in inside]
    for rail in range(max(map(len, by_host))):
        schedule += among(sorted(ranks[rail] for ranks in by_host if rail < len(ranks)))
    return schedule


def best_rate(seconds_for: Callable[[int], float], most_bytes: int = _MOST_BYTES) -> float:
    """GB/s, by a transfer long enough to time. The best try counts, since noise only slows it."""
    size, best, tries = min(_FIRST_BYTES, most_bytes), 0.0, 0
    while tries < _TRIES:
        seconds = seconds_for(size)
        if seconds < _LONG_ENOUGH_SECONDS and size < most_bytes:
            size, best, tries = min(4 * size, most_bytes), 0.0, 0
        else:
            best, tries = max(best, size / seconds / 1e9), tries + 1
    return best


class LinkProber:
    """Times point-to-point transfers."""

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
        peers = sorted({*to, *sources})

        def seconds_for(size: int) -> float:
            self._greatest(0.0, peers)
            start = time.perf_counter()
            receives = [(self._incoming[n * size :][:size], peer) for n, peer in enumerate(sources)]
            self._transfer([(self._outgoing[:size], peer) for peer in to], receives)
            return self._greatest(time.perf_counter() - start, peers)

        return best_rate(seconds_for, _MOST_BYTES // len(peers))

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


def survey(comm: Communicator, prober: LinkProber, schedule: Schedule, **facts: Any) -> LinkSurvey:
    """Measures those links. All ranks must call it. `facts` are further fields of the result."""
    mine = []
    for pairs in schedule:
        for a, b in (pair for pair in pairs if comm.rank in pair):
            peer = a + b - comm.rank
            latency, rates = prober.latency_us(peer), (prober.one_way(a, b), prober.one_way(b, a))
            link = LinkMeasurement((a, b), latency, rates, 2 * prober.rate([peer], [peer]))
            mine += [link] * (comm.rank == a)
        comm.barrier()
    by_rank = comm._dispatcher.share("links", mine, list[LinkMeasurement])
    links = sorted(itertools.chain(*by_rank), key=lambda link: link.ranks)
    others = [rank for rank in range(comm.size) if rank != comm.rank]
    return LinkSurvey(links=links, all_at_once=len(others) * prober.rate(others, others), **facts)


def flow_rates(comm: Communicator, prober: LinkProber, flows: Sequence[Flow]) -> list[float]:
    """The GB/s of flows that run at once. They share no rank, and all ranks must call it."""
    rates = np.zeros(len(flows))
    comm.barrier()
    for number, flow in enumerate(flows):
        if comm.rank in flow:
            rates[number] = prober.one_way(*flow)
    return [*map(float, comm.all_reduce(rates, "max"))]
