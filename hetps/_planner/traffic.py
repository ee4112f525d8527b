"""Where the servers might go, and how long a round takes once links and servers are counted."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hetps._core.devices import Array
from hetps._costmodel.device import bandwidth_or_default
from hetps._costmodel.topology import Topology
from hetps._formats.cluster import OVERHEAD
from hetps._formats.job import Job
from hetps._model.costs import ADD
from hetps._planner.fitting import Fit
from hetps._sync.strategy import strategy_of
from hetps._sync.updates import step_traffic


class Servers(NamedTuple):
    hosts: tuple[str, ...] = ()
    local: bool = False

    def __str__(self) -> str:
        return f"{len(self.hosts)}" + " local" * self.local


class Estimate(NamedTuple):
    seconds: float
    """Of a round."""
    limit: str
    """The bottleneck, in words."""


class Traffic:
    """Bytes between hosts are kept as a matrix, by source and destination."""

    def __init__(self, topology: Topology) -> None:
        self._topology, self._names = topology, list(topology.hosts)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        wires = [[topology.wire(a, b) for b in self._names] for a in self._names]
        self._pairs = np.array([[wire.bandwidth for wire in row] for row in wires])
        self._latencies = np.array([[wire.latency for wire in row] for row in wires])
        hosts = topology.hosts.values()
        self._cards = np.array([h.network.bandwidth if h.network else np.inf for h in hosts])
        self._memories = np.array([bandwidth_or_default(h.memory_bandwidth) for h in hosts])
        self._cores = np.array([host.cores or np.inf for host in hosts])
        self._weights = topology.profile.columns["weights"]

    def placements(self, job: Job, fits: Sequence[Fit]) -> Iterator[Servers]:
        mode = strategy_of(job).mode
        if not mode.needs_server:
            yield Servers()
        if not mode.allows_server:
            return
        placements = [
            placement.host
            for fit in fits
            for stage in fit.placements
            for placement in stage.members
        ]
        used = tuple(dict.fromkeys(placements))
        spare = tuple(name for name in self._names if name not in used)

        def merit(host: str) -> tuple[float, int]:
            return self._cards[self._numbers[host]], placements.count(host)

        options = [(max(used, key=merit),), used, used * 2]
        options += [(max(spare, key=merit),), spare] if spare else []
        yield from map(Servers, dict.fromkeys(options))
        if len(used) > 1:
            yield Servers(used, local=True)

    def estimates(self, job: Job, fits: Sequence[Fit]) -> Iterator[tuple[Servers, Estimate]]:
        rule, homes = strategy_of(job).rule, np.array([self._homes(fit) for fit in fits])
        slowest = max(range(len(fits)), key=lambda n: fits[n].period)
        passing, on_cores = self._activations(fits), np.zeros(len(self._names))
        for fit in fits:
            for placement, seconds in zip(fit.by_part, fit.on_cores, strict=True):
                on_cores[self._numbers[placement.host]] += seconds
        for servers in self.placements(job, fits):
            if servers.hosts:
                moved, serving, wait = self._through_servers(job, servers, homes)
            else:
                moved, serving, wait = self._by_all_reduce(job, homes)
            # So many minibatches may start between a wave's last one and the first that needs it.
            lead = rule.delay + rule.wave * (rule.bound != 0)
            on_links, link = self._slowest_link(passing + moved / rule.wave)
            crowding = (on_cores + self._ranks(servers) * serving / rule.wave) / self._cores
            latency = max(fit.latency for fit in fits)
            yield (
                servers,
                max(
                    Estimate(fits[slowest].period, f"the pipeline of worker {slowest}"),
                    Estimate(on_links, link),
                    Estimate(crowding.max(), f"the cores of {self._names[crowding.argmax()]}"),
                    Estimate(serving / rule.wave, "the servers"),
                    Estimate((latency + wait) / lead, "the wait for weights"),
                    key=lambda estimate: estimate.seconds,
                ),
            )

    def _ranks(self, servers: Servers) -> Array:
        """On each host."""
        numbers = np.array([self._numbers[host] for host in servers.hosts], int)
        return np.bincount(numbers, minlength=len(self._names))

    def _homes(self, fit: Fit) -> Array:
        """The host of each layer."""
        lengths = np.diff([0, *fit.cuts, len(self._weights)])
        hosts = [self._numbers[placement.host] for placement in fit.by_part]
        return np.repeat(hosts, lengths)

    def _activations(self, fits: Sequence[Fit]) -> Array:
        moved = np.zeros_like(self._pairs)
        for fit in fits:
            crossing = self._topology.profile.crossing(fit.batch_size)
            hosts = [self._numbers[placement.host] for placement in fit.by_part]
            for cut, pair in zip(fit.cuts, pairwise(hosts), strict=False):
                moved[pair] += crossing[cut]
        both_ways: Array = moved + moved.T
        return both_ways

    def _slowest_link(self, moved: Array) -> tuple[float, str]:
        crossing = moved - np.diag(moved.diagonal())
        cards = np.maximum(crossing.sum(axis=0), crossing.sum(axis=1)) / self._cards
        seconds = np.maximum(cards, (crossing / self._pairs).max(axis=1))
        return float(seconds.max()), f"the links of {self._names[seconds.argmax()]}"

    def _through_servers(
        self, job: Job, servers: Servers, homes: Array
    ) -> tuple[Array, float, float]:
        """For a wave: the bytes moved, a server's busy seconds, and those from push to answer."""
        hosts, layers = len(self._names), np.arange(len(self._weights))
        ranks = self._ranks(servers)
        owners = np.zeros((hosts, len(layers)))
        np.add.at(owners, (homes, layers), 1)
        holders = ranks[:, None] * ((owners > 0) if servers.local else np.ones(len(layers)))
        pushed = (owners * self._weights) @ (holders / holders.sum(axis=0)).T
        each = np.maximum(ranks, 1)
        port = (pushed.diagonal() / each / self._pairs.diagonal()).max()
        stepping = step_traffic(job.optimizer) / len(homes) if strategy_of(job).rule.combined else 0
        adding = ((ADD + stepping) * pushed.sum(axis=0) / each / self._memories).max()
        adding += len(homes) * OVERHEAD
        one_way = max(self._slowest_link(pushed)[0], port) + 2 * self._latencies[pushed > 0].max()
        return pushed + pushed.T, max(adding, port), 2 * one_way + adding

    def _by_all_reduce(self, job: Job, homes: Array) -> tuple[Array, float, float]:
        members = min(len(homes), job.sync.group_size) if strategy_of(job).grouping else len(homes)
        sent = self._weights * 2 * (members - 1) / members
        moved, following = np.zeros_like(self._pairs), np.roll(homes, -1, axis=0)
        np.add.at(moved, (homes, following), np.broadcast_to(sent, homes.shape))
        within = (sent * (homes == following) / self._pairs[homes, homes]).sum(axis=1).max()
        steps = 2 * (members - 1) * self._latencies[homes, following].max()
        return moved, 0.0, max(self._slowest_link(moved)[0], within) + steps
