"""A job's seats in a cluster, as the simulated transport sees them."""

from collections.abc import Sequence

from hetps._cluster.pace import bandwidth_or_default
from hetps._cluster.site import Seat, Site
from hetps._cluster.spec import OVERHEAD
from hetps._costs import Effort
from hetps._transport.simulated import Hardware, Path, Task


class SeatedHardware(Hardware):
    def __init__(self, site: Site, seats: Sequence[Seat]) -> None:
        super().__init__(site.noise)
        self._site, self._seats = site, seats

    def task(self, rank: int, effort: Effort, slowdown: float) -> Task:
        seat = self._seats[rank]
        host = self._site.hosts[seat.host]
        cores = (f"the cores of {host.name}", host.cores) if host.cores else None
        if not seat.kind:
            seconds = OVERHEAD + effort.traffic / bandwidth_or_default(host.memory_bandwidth)
            return Task(seconds, cores, seconds)
        seconds = (pace := self._site.pace(seat)).seconds(effort)
        on_a_core = pace.overhead(1) + seconds * (pace.kind.device == "cpu")
        return Task(pace.overhead(slowdown) + slowdown * seconds + effort.stalled, cores, on_a_core)

    def path(self, source: int, dest: int) -> Path:
        here, there = self._seats[source].host, self._seats[dest].host
        wire = self._site.wire(here, there)
        if here != there:
            return Path(wire.latency, self._site.shared(here, there))
        # Within a host each rank has a port of its own, as a GPU has on PCIe.
        ports = (f"the link out of rank {source}", f"the link into rank {dest}")
        return Path(wire.latency, [(port, wire.bandwidth) for port in ports])
