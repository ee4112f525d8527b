"""The processors and the network of a simulated run, timed by the cost model."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from hetps._comm.transport.loop import Future
from hetps._comm.transport.simulated import Network, NetworkPath, Simulation
from hetps._costmodel.device import HOST_BANDWIDTH
from hetps._costmodel.topology import Placement, Topology
from hetps._formats.cluster import OVERHEAD
from hetps._model.costs import OpCost
from hetps._pipeline.processor import Processor

T = TypeVar("T")


class SimulatedProcessor(Processor):
    """A rank's device in a simulation. It works at once, then waits out the predicted time."""

    def __init__(
        self, simulation: Simulation, rank: int, topology: Topology, placement: Placement
    ) -> None:
        super().__init__(simulation.ranks[rank])
        self._simulation, self._host = simulation, topology.hosts[placement.host]
        self._busy_until = 0.0
        self._costs = topology.costs_of(placement) if placement.kind else None

    async def compute(self, work: Callable[[], T], cost: OpCost, slowdown: float = 1.0) -> T:
        simulation, loop, result = self._simulation, self.transport.loop, work()
        seconds, on_a_core = self._seconds(cost, slowdown)
        # A rank computes one thing at a time, whichever of its tasks asks.
        self._busy_until = max(self._busy_until, loop.now()) + simulation.varied(seconds)
        ended = loop.sleep_until(self._busy_until)
        if self._host.cores:  # Ranks share them as flows share a link.
            served: Future[None] = Future()
            cores = simulation.shared(f"the cores of {self._host.name}", self._host.cores)
            cores.carry(on_a_core, lambda: served.set(None))
            await served
        await ended
        return result

    def _seconds(self, cost: OpCost, slowdown: float) -> tuple[float, float]:
        """The work's duration if a CPU core is always free, and how much of it takes a core."""
        if not (device := self._costs):  # A server.
            seconds = OVERHEAD + cost.traffic / (self._host.memory_bandwidth or HOST_BANDWIDTH)
            return seconds, seconds
        seconds = device.seconds(cost)
        on_a_core = device.overhead(1) + seconds * (device.kind.device == "cpu")
        return device.overhead(slowdown) + slowdown * seconds + cost.stalled, on_a_core


class ClusterNetwork(Network):
    """The simulated links between ranks, given each rank's placement."""

    def __init__(self, topology: Topology, placements: Sequence[Placement]) -> None:
        super().__init__([each.host for each in placements], topology.noise)
        self._topology = topology

    def path(self, source: int, dest: int) -> NetworkPath:
        here, there = self.hosts[source], self.hosts[dest]
        link = self._topology.link(here, there)
        if here != there:
            return NetworkPath(link.latency, self._topology.shared_links(here, there))
        # Within a host each rank has a port of its own, as a GPU has on PCIe.
        ports = (f"the link out of rank {source}", f"the link into rank {dest}")
        return NetworkPath(link.latency, [(port, link.bandwidth) for port in ports])
