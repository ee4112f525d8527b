"""A cluster's devices and links, and the nominal cluster that stands in for a cluster file."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

from hetps._core.units import Flops, Rate, Seconds
from hetps._costmodel.device import HOST_BANDWIDTH, DeviceCostModel
from hetps._formats.cluster import Cluster, DeviceKind, Host, LinkSpeed
from hetps._formats.job import Job, WorkerConfig
from hetps._model.costs import ModelProfile

TYPICAL_INSIDE = LinkSpeed(Rate(5e9), Seconds(20e-6))
_NETWORK = LinkSpeed(Rate(1.25e9), Seconds(50e-6))
_SPEEDS = {"cpu": (Flops(100e9), Rate(HOST_BANDWIDTH)), "cuda": (Flops(20e12), Rate(500e9))}


class Placement(NamedTuple):
    """Where a rank runs. A server has no kind: it uses its host's processor."""

    host: str
    kind: str | None = None
    slowdown: float = 1.0
    helpers: tuple["Placement", ...] = ()
    """The other devices of a split stage. With them, it stands for that whole stage."""

    @property
    def members(self) -> tuple["Placement", ...]:
        return (self._replace(helpers=()), *self.helpers) if self.helpers else (self,)

    @staticmethod
    def join(members: Sequence["Placement"]) -> "Placement":
        """The stage that runs on these devices, of which the first is the leader."""
        return members[0]._replace(helpers=tuple(members[1:]))


def devices_in(stages: Iterable[Placement]) -> list[Placement]:
    """The single devices of these stages, in the order of their ranks."""
    return [device for stage in stages for device in stage.members]


class Topology:
    """A cluster as one model sees it: its devices, their costs for that model, and their links."""

    def __init__(self, cluster: Cluster, profile: ModelProfile) -> None:
        self.profile, self.noise = profile, cluster.noise
        self.hosts = {host.name: host for host in cluster.host}
        self.kinds = {kind.name: kind for kind in cluster.kind}
        self.devices = [
            Placement(host.name, kind, self.kinds[kind].slowdown)
            for host in cluster.host
            for kind in host.devices
        ]
        self._costs = {kind.name: DeviceCostModel(kind, profile) for kind in cluster.kind}
        self._links = {frozenset(link.between): link for link in cluster.link}
        self.link = cache(self._link)

    def costs_of(self, placement: Placement) -> DeviceCostModel:
        assert placement.kind
        return self._costs[placement.kind]

    def overhead(self, devices: Iterable[Placement]) -> float:
        """The fixed seconds of an action that these devices run together."""
        return max(self.costs_of(each).overhead(each.slowdown) for each in devices)

    def has_links(self, host: str) -> bool:
        """Whether a [[link]] table names the host, which sets it apart from others like it."""
        return any(host in pair for pair in self._links)

    def _link(self, source: str, dest: str) -> LinkSpeed:
        """The speed between ranks on these hosts, when there is no other traffic."""
        if source == dest:
            return self.hosts[source].inside or TYPICAL_INSIDE
        own = self._links.get(frozenset((source, dest)))
        ends = [end for name in (source, dest) if (end := self.hosts[name].network)]
        bandwidth = min(each.bandwidth for each in (*ends, own) if each)
        return LinkSpeed(bandwidth, own.latency if own else max(end.latency for end in ends))

    def shared_links(self, source: str, dest: str) -> list[tuple[str, float]]:
        """The name and bandwidth of each link that traffic between two different hosts takes."""
        links = {
            f"the link out of {source}": self.hosts[source].network,
            f"the link into {dest}": self.hosts[dest].network,
            f"the link from {source} to {dest}": self._links.get(frozenset((source, dest))),
        }
        return [(name, link.bandwidth) for name, link in links.items() if link]


def nominal_placements(worker: WorkerConfig) -> list[Placement]:
    """A worker's stages in the `nominal` cluster."""
    placements, columns = [], map(worker.each, ("devices", "hosts", "slowdown"))
    for name, label, slowdown in zip(*columns, strict=True):
        host, _, device = name.rpartition("/")
        kind = device.partition(":")[0] + f"-{slowdown:.10g}x" * (slowdown != 1)
        placements.append(Placement(label or host or "host", kind, slowdown))
    return [*map(Placement.join, worker.by_stage(placements))]


def typical_kind(name: str, device: Literal["cpu", "cuda"], slowdown: float) -> DeviceKind:
    flops, bandwidth = _SPEEDS[device]
    return DeviceKind(name, device, flops, memory_bandwidth=bandwidth, slowdown=slowdown)


def nominal(job: Job) -> Cluster:
    """The job's own devices at typical speeds, for when there is no cluster file."""
    stages = [stage for worker in job.workers for stage in nominal_placements(worker)]
    on_host: dict[str, tuple[str, ...]] = dict.fromkeys(job.hosts or (), ())
    kinds = {}
    for host, name, slowdown, _ in devices_in(stages):
        assert name
        on_host[host] = (*on_host.get(host, ()), name)
        kinds[name] = typical_kind(name, "cuda" if name.startswith("cuda") else "cpu", slowdown)
    typical = partial(Host, inside=TYPICAL_INSIDE, network=_NETWORK)
    hosts = (typical(name, devices=devices) for name, devices in on_host.items())
    return Cluster(kind=tuple(kinds.values()), host=tuple(hosts))
