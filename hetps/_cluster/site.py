"""A cluster as it is for one model: its devices with their paces, and the links between them."""

from collections.abc import Sequence
from typing import NamedTuple

from hetps._cluster.pace import HOST_BANDWIDTH, Pace
from hetps._cluster.spec import Cluster, Host, Kind, Wire
from hetps._costs import Anatomy
from hetps._job.spec import Job, Worker
from hetps._units import Flops, Rate, Seconds


class Seat(NamedTuple):
    """Where a rank runs. A server has no kind: it uses its host's processor."""

    host: str
    kind: str | None = None
    slowdown: float = 1.0
    helpers: tuple["Seat", ...] = ()
    """With these it stands for a split stage, which it leads."""

    @property
    def members(self) -> tuple["Seat", ...]:
        return (self._replace(helpers=()), *self.helpers) if self.helpers else (self,)


def crew(members: Sequence[Seat]) -> Seat:
    return members[0]._replace(helpers=tuple(members[1:]))


class Site:
    def __init__(self, cluster: Cluster, anatomy: Anatomy) -> None:
        self.anatomy, self.noise = anatomy, cluster.noise
        self.hosts = {host.name: host for host in cluster.host}
        self.kinds = {kind.name: kind for kind in cluster.kind}
        self.devices = [
            Seat(host.name, kind, self.kinds[kind].slowdown)
            for host in cluster.host
            for kind in host.devices
        ]
        self._paces = {kind.name: Pace(kind, anatomy) for kind in cluster.kind}
        self._links = {frozenset(link.between): link for link in cluster.link}
        self._wires: dict[tuple[str, str], Wire] = {}

    def pace(self, seat: Seat) -> Pace:
        assert seat.kind
        return self._paces[seat.kind]

    def has_links(self, host: str) -> bool:
        """Whether a [[link]] sets it apart from hosts that are otherwise alike."""
        return any(host in pair for pair in self._links)

    def wire(self, source: str, dest: str) -> Wire:
        """Between ranks on these hosts, when nothing else is on its way."""
        if (source, dest) not in self._wires:
            if source == dest:
                wire = self.hosts[source].inside or TYPICAL_INSIDE
            else:
                own = self._links.get(frozenset((source, dest)))
                ends = [end for name in (source, dest) if (end := self.hosts[name].network)]
                bandwidth = min(each.bandwidth for each in (*ends, own) if each)
                wire = Wire(bandwidth, own.latency if own else max(end.latency for end in ends))
            self._wires[source, dest] = wire
        return self._wires[source, dest]

    def shared(self, source: str, dest: str) -> list[tuple[str, float]]:
        """What traffic between two different hosts shares with other traffic, and its bandwidth."""
        links = {
            f"the link out of {source}": self.hosts[source].network,
            f"the link into {dest}": self.hosts[dest].network,
            f"the link from {source} to {dest}": self._links.get(frozenset((source, dest))),
        }
        return [(name, wire.bandwidth) for name, wire in links.items() if wire]


TYPICAL_INSIDE = Wire(Rate(5e9), Seconds(20e-6))
_NETWORK = Wire(Rate(1.25e9), Seconds(50e-6))
_SPEEDS = {"cpu": (Flops(100e9), Rate(HOST_BANDWIDTH)), "cuda": (Flops(20e12), Rate(500e9))}


def nominal_seats(worker: Worker) -> list[Seat]:
    """A worker's stages in the `nominal` cluster."""
    seats = []
    for name, label, slowdown in zip(
        *map(worker.each, ("devices", "hosts", "slowdown")), strict=True
    ):
        host, _, device = name.rpartition("/")
        kind = device.partition(":")[0] + f"-{slowdown:.10g}x" * (slowdown != 1)
        seats.append(Seat(label or host or "host", kind, slowdown))
    return [*map(crew, worker.by_stage(seats))]


def nominal(job: Job) -> Cluster:
    """The job's own devices at typical speeds, for when there is no cluster file."""
    seats = [
        seat for worker in job.workers for stage in nominal_seats(worker) for seat in stage.members
    ]
    hosts: dict[str, list[str]] = {name: [] for name in job.hosts or ()}
    kinds = {}
    for host, name, slowdown, _ in seats:
        assert name
        hosts.setdefault(host, []).append(name)
        flops, bandwidth = _SPEEDS[name.partition("-")[0]]
        kinds[name] = Kind(
            name,
            "cuda" if name.startswith("cuda") else "cpu",
            flops,
            memory_bandwidth=bandwidth,
            slowdown=slowdown,
        )
    return Cluster(
        kind=tuple(kinds.values()),
        host=tuple(
            Host(name, devices=tuple(devices), inside=TYPICAL_INSIDE, network=_NETWORK)
            for name, devices in hosts.items()
        ),
    )
