"""A job's seats in a cluster, as the simulated transport sees them."""

from collections.abc import Sequence

from hetps._comm.transport.simulated import ComputeTime, Hardware, NetworkPath
from hetps._costmodel.device import bandwidth_or_default
from hetps._costmodel.topology import Placement, Topology
from hetps._formats.cluster import OVERHEAD
from hetps._model.costs import OpCost


class ClusterHardware(Hardware):
    def __init__(self, topology: Topology, placements: Sequence[Placement]) -> None:
        super().__init__(topology.noise)
        self._topology, self._placements = topology, placements

    def task(self, rank: int, op_cost: OpCost, slowdown: float) -> ComputeTime:
        placement = self._placements[rank]
        host = self._topology.hosts[placement.host]
        cores = (f"the cores of {host.name}", host.cores) if host.cores else None
        if not placement.kind:
            seconds = OVERHEAD + op_cost.traffic / bandwidth_or_default(host.memory_bandwidth)
            return ComputeTime(seconds, cores, seconds)
        seconds = (device_costs := self._topology.device_costs(placement)).seconds(op_cost)
        on_a_core = device_costs.overhead(1) + seconds * (device_costs.kind.device == "cpu")
        return ComputeTime(
            device_costs.overhead(slowdown) + slowdown * seconds + op_cost.stalled, cores, on_a_core
        )

    def path(self, source: int, dest: int) -> NetworkPath:
        here, there = self._placements[source].host, self._placements[dest].host
        wire = self._topology.wire(here, there)
        if here != there:
            return NetworkPath(wire.latency, self._topology.shared(here, there))
        # Within a host each rank has a port of its own, as a GPU has on PCIe.
        ports = (f"the link out of rank {source}", f"the link into rank {dest}")
        return NetworkPath(wire.latency, [(port, wire.bandwidth) for port in ports])
