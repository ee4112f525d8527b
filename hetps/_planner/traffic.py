"""Where the servers might go, and how long a round takes once links and servers are counted."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hetps._core.devices import Array
from hetps._costmodel.device import HOST_BANDWIDTH
from hetps._costmodel.topology import Topology, devices_in
from hetps._formats.cluster import OVERHEAD
from hetps._formats.job import Job
from hetps._model.costs import ADD
from hetps._planner.fitting import Fit
from hetps._sync import codecs
from hetps._sync.compression import DECODE, ENCODE
from hetps._sync.modes.base import SyncMode
from hetps._sync.modes.diloco import OUTER_TRAFFIC
from hetps._sync.strategy import Strategy
from hetps._sync.updates import step_traffic

_SyncCost = tuple[Array, float, float]
"""For one wave: the bytes moved, a server's busy seconds, and the seconds from push to answer."""


class Servers(NamedTuple):
    """The host of each parameter server. If `local`, each holds the layers that run on its host."""

    hosts: tuple[str, ...] = ()
    local: bool = False

    def __str__(self) -> str:
        return f"{len(self.hosts)}" + " local" * self.local


class Estimate(NamedTuple):
    """The predicted time of a round, and what limits it."""

    seconds: float
    limit: str
    """The bottleneck, in words."""


class Traffic:
    """Estimates a round's time from the workers' fits, the links, the cores and the servers.

    It keeps the bytes that cross between hosts as a matrix, by source and destination.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology, self._names = topology, list(topology.hosts)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        links = [[topology.link(a, b) for b in self._names] for a in self._names]
        self._pairs = np.array([[link.bandwidth for link in row] for row in links])
        self._latencies = np.array([[link.latency for link in row] for row in links])
        hosts = topology.hosts.values()
        self._cards = np.array([h.network.bandwidth if h.network else np.inf for h in hosts])
        self._memories = np.array([h.memory_bandwidth or HOST_BANDWIDTH for h in hosts])
        self._cores = np.array([host.cores or np.inf for host in hosts])
        self._weights = topology.profile.columns["weights"]

    def _server_options(self, mode: SyncMode, fits: Sequence[Fit]) -> Iterator[Servers]:
        """None, if the mode allows; one; or one or two on every used host; or on spare hosts."""
        if not mode.needs_server:
            yield Servers()
        if not mode.allows_server:
            return
        hosts = [device.host for fit in fits for device in devices_in(fit.placements)]
        used = tuple(dict.fromkeys(hosts))
        spare = tuple(name for name in self._names if name not in used)

        def score(host: str) -> tuple[float, int]:
            return self._cards[self._numbers[host]], hosts.count(host)

        options = [(max(used, key=score),), used, used * 2]
        options += [(max(spare, key=score),), spare] if spare else []
        yield from map(Servers, dict.fromkeys(options))
        if len(used) > 1:
            yield Servers(used, local=True)

    def estimates(self, job: Job, strategy: Strategy, fits: list[Fit]) -> dict[Servers, Estimate]:
        """The time of a round for each placement of the servers that is worth trying."""
        rule, homes = strategy.rule, np.array([self._homes(fit) for fit in fits])
        slowest = max(range(len(fits)), key=lambda n: fits[n].period)
        passing, on_cores, found = self._activations(fits), np.zeros(len(self._names)), {}
        for fit in fits:
            for part, host in enumerate(self._hosts(fit)):
                on_cores[host] += fit.pipeline.on_cores(part, fit.computing[part])
        latency = max(fit.latency for fit in fits)
        # So many minibatches may start between a wave's last one and the first that needs it.
        lead = rule.delay + rule.wave * (rule.bound != 0)
        rest = max(0, rule.wave - lead)  # Of a long wave, over which that wait is spread.
        stepping = step_traffic(job.optimizer) / len(fits) if rule.combined else 0
        stepping += OUTER_TRAFFIC / len(fits) * rule.outer
        stepping += (ENCODE + DECODE) * (compresses := job.sync.compress != "none")
        kept = codecs.ratio(job.sync.compress, np.dtype(job.model.wide).itemsize)
        members = min(len(fits), job.sync.group_size) if strategy.grouping else len(fits)
        for servers in self._server_options(strategy.mode, fits):
            if servers.hosts:
                moved, serving, wait = self._via_servers(servers, homes, stepping, kept)
            elif compresses:
                continue
            else:
                moved, serving, wait = self._via_all_reduce(members, homes)
            crowding = (on_cores + self._ranks(servers) * serving / rule.wave) / self._cores
            limits = (
                Estimate(fits[slowest].period, f"the pipeline of worker {slowest}"),
                self._slowest_link(passing + moved / rule.wave),
                Estimate(crowding.max(), f"the cores of {self._names[crowding.argmax()]}"),
                Estimate(serving / rule.wave, "the servers"),
                Estimate(
                    (latency + wait + rest * fits[slowest].period) / (lead + rest),
                    "the wait for weights",
                ),
            )
            found[servers] = max(limits, key=lambda limit: limit.seconds)
        return found

    def _ranks(self, servers: Servers) -> Array:
        """The number of servers on each host."""
        numbers = np.array([self._numbers[host] for host in servers.hosts], int)
        return np.bincount(numbers, minlength=len(self._names))

    def _hosts(self, fit: Fit) -> list[int]:
        """The host of each part of the model."""
        return [self._numbers[fit.placements[stage].host] for stage in fit.pipeline.stage_of]

    def _homes(self, fit: Fit) -> Array:
        """The host of each layer."""
        return np.repeat(self._hosts(fit), np.diff([0, *fit.cuts, len(self._weights)]))

    def _activations(self, fits: Sequence[Fit]) -> Array:
        """The bytes of a round's activations and their gradients, between each two hosts."""
        moved = np.zeros_like(self._pairs)
        for fit in fits:
            crossing = self._topology.profile.crossing(fit.batch_size)
            for cut, pair in zip(fit.cuts, pairwise(self._hosts(fit)), strict=False):
                moved[pair] += crossing[cut]
        return np.asarray(moved + moved.T)

    def _slowest_link(self, moved: Array) -> Estimate:
        crossing = moved - np.diag(moved.diagonal())
        cards = np.maximum(crossing.sum(axis=0), crossing.sum(axis=1)) / self._cards
        seconds = np.maximum(cards, (crossing / self._pairs).max(axis=1))
        return Estimate(float(seconds.max()), f"the links of {self._names[seconds.argmax()]}")

    def _via_servers(
        self, servers: Servers, homes: Array, stepping: float, kept: float
    ) -> _SyncCost:
        """Of each byte, a server moves `stepping` besides the sum, and `kept` crosses a link."""
        hosts, layers = len(self._names), np.arange(len(self._weights))
        ranks = self._ranks(servers)
        owners = np.zeros((hosts, len(layers)))
        np.add.at(owners, (homes, layers), 1)
        holders = ranks[:, None] * ((owners > 0) if servers.local else np.ones(len(layers)))
        pushed = (owners * self._weights) @ (holders / holders.sum(axis=0)).T
        each = np.maximum(ranks, 1)
        adding = ((ADD + stepping) * pushed.sum(axis=0) / each / self._memories).max()
        adding += len(homes) * OVERHEAD
        pushed *= kept
        port = (pushed.diagonal() / each / self._pairs.diagonal()).max()
        one_way = max(self._slowest_link(pushed)[0], port) + 2 * self._latencies[pushed > 0].max()
        return pushed + pushed.T, max(adding, port), 2 * one_way + adding

    def _via_all_reduce(self, members: int, homes: Array) -> _SyncCost:
        sent = self._weights * 2 * (members - 1) / members
        moved, following = np.zeros_like(self._pairs), np.roll(homes, -1, axis=0)
        np.add.at(moved, (homes, following), np.broadcast_to(sent, homes.shape))
        within = (sent * (homes == following) / self._pairs[homes, homes]).sum(axis=1).max()
        steps = 2 * (members - 1) * self._latencies[homes, following].max()
        return moved, 0.0, max(self._slowest_link(moved)[0], within) + steps
