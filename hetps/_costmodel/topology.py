"""A cluster as it is for one model: its devices with their paces, and the links between them."""

from collections.abc import Sequence
from typing import NamedTuple

from hetps._core.units import Flops, Rate, Seconds
from hetps._costmodel.device import HOST_BANDWIDTH, DeviceCostModel
from hetps._formats.cluster import Cluster, DeviceKind, Host, LinkSpeed
from hetps._formats.job import Job, WorkerConfig
from hetps._model.costs import ModelProfile


class Placement(NamedTuple):
    """Where a rank runs. A server has no kind: it uses its host's processor."""

    host: str
    kind: str | None = None
    slowdown: float = 1.0
    helpers: tuple["Placement", ...] = ()
    """With these it stands for a split stage, which it leads."""

    @property
    def members(self) -> tuple["Placement", ...]:
        return (self._replace(helpers=()), *self.helpers) if self.helpers else (self,)


def tp_group(members: Sequence[Placement]) -> Placement:
    return members[0]._replace(helpers=tuple(members[1:]))


class Topology:
    def __init__(self, cluster: Cluster, profile: ModelProfile) -> None:
        self.profile, self.noise = profile, cluster.noise
        self.hosts = {host.name: host for host in cluster.host}
        self.kinds = {kind.name: kind for kind in cluster.kind}
        self.devices = [
            Placement(host.name, kind, self.kinds[kind].slowdown)
            for host in cluster.host
            for kind in host.devices
        ]
        self._device_costs = {kind.name: DeviceCostModel(kind, profile) for kind in cluster.kind}
        self._links = {frozenset(link.between): link for link in cluster.link}
        self._wires: dict[tuple[str, str], LinkSpeed] = {}

    def device_costs(self, placement: Placement) -> DeviceCostModel:
        assert placement.kind
        return self._device_costs[placement.kind]

    def has_links(self, host: str) -> bool:
        """Whether a [[link]] sets it apart from hosts that are otherwise alike."""
        return any(host in pair for pair in self._links)

    def wire(self, source: str, dest: str) -> LinkSpeed:
        """Between ranks on these hosts, when nothing else is on its way."""
        if (source, dest) not in self._wires:
            if source == dest:
                wire = self.hosts[source].inside or TYPICAL_INSIDE
            else:
                own = self._links.get(frozenset((source, dest)))
                ends = [end for name in (source, dest) if (end := self.hosts[name].network)]
                bandwidth = min(each.bandwidth for each in (*ends, own) if each)
                wire = LinkSpeed(
                    bandwidth, own.latency if own else max(end.latency for end in ends)
                )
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


TYPICAL_INSIDE = LinkSpeed(Rate(5e9), Seconds(20e-6))
_NETWORK = LinkSpeed(Rate(1.25e9), Seconds(50e-6))
_SPEEDS = {"cpu": (Flops(100e9), Rate(HOST_BANDWIDTH)), "cuda": (Flops(20e12), Rate(500e9))}


def nominal_placements(worker: WorkerConfig) -> list[Placement]:
    """A worker's stages in the `nominal` cluster."""
    placements = []
    for name, label, slowdown in zip(
        *map(worker.each, ("devices", "hosts", "slowdown")), strict=True
    ):
        host, _, device = name.rpartition("/")
        kind = device.partition(":")[0] + f"-{slowdown:.10g}x" * (slowdown != 1)
        placements.append(Placement(label or host or "host", kind, slowdown))
    return [*map(tp_group, worker.by_stage(placements))]


def nominal(job: Job) -> Cluster:
    """The job's own devices at typical speeds, for when there is no cluster file."""
    placements = [
        placement
        for worker in job.workers
        for stage in nominal_placements(worker)
        for placement in stage.members
    ]
    hosts: dict[str, list[str]] = {name: [] for name in job.hosts or ()}
    kinds = {}
    for host, name, slowdown, _ in placements:
        assert name
        hosts.setdefault(host, []).append(name)
        flops, bandwidth = _SPEEDS[name.partition("-")[0]]
        kinds[name] = DeviceKind(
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
