"""The tables and keys of a cluster file, which the planner and the simulator read."""

from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from hetps._core.errors import InputError, suggest
from hetps._core.units import Bytes, Flops, Rate, Seconds
from hetps._formats.job import MAX_RANKS, Slowdown
from hetps._formats.toml import Table

FORMAT = 1
OVERHEAD = Seconds(200e-6)
"""The default time that Python adds to each action of a stage, its messages included."""

Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,254}\Z")]
_Few = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
_Series = Annotated[tuple[Annotated[float, Meta(ge=0, le=1e18)], ...], Meta(min_length=1)]
_SlurmWords = Annotated[str, Meta(pattern=r"^[\w:.,&|*()\[\]-]+\Z")]


class LayerProfile(Table, frozen=True):
    """One layer's measured times and saved bytes. Each list has one figure per batch size.

    `to_inputs_ms` and `to_weights_ms` are the two halves of a backward pass that a schedule splits.
    """

    label: str
    forward_ms: _Series
    backward_ms: _Series
    to_inputs_ms: _Series
    to_weights_ms: _Series
    kept_bytes: _Series


class Profile(Table, frozen=True):
    """The measurements of one model on one kind of device, from `hetps profile`."""

    model: str
    fingerprint: str
    batch_sizes: Annotated[tuple[Annotated[int, Meta(ge=1, le=2**40)], ...], Meta(min_length=1)]
    stage: LayerProfile
    """The fixed cost of a stage, besides that of its layers."""
    layer: tuple[LayerProfile, ...]


class DeviceKind(Table, frozen=True):
    """A [[kind]] table: one type of device, with its rated speed or a measured profile."""

    name: Name
    device: Literal["cpu", "cuda"]
    flops: Flops | None = None
    efficiency: Annotated[float, Meta(ge=1e-6, le=1)] = 0.5
    memory: Bytes | None = None
    memory_bandwidth: Rate | None = None
    overhead: Seconds = OVERHEAD
    slowdown: Slowdown = 1.0
    hardware: str | None = None
    gres: _SlurmWords | None = None
    profile: Profile | None = None


class LinkSpeed(Table, frozen=True):
    """The bandwidth and latency of a connection."""

    bandwidth: Rate
    """Bytes per second in each direction."""
    latency: Seconds


class HostLink(LinkSpeed, frozen=True):
    """A [[link]] table: the connection between two named hosts."""

    between: tuple[str, str]


class Host(Table, frozen=True):
    """A [[host]] table: `count` identical machines, each with `devices` of the named kinds.

    `inside` is the connection between a host's own ranks, and `network` that to other hosts.
    """

    name: Name
    count: _Few = 1
    devices: tuple[str, ...] = ()
    memory_bandwidth: Rate | None = None
    """The CPU's memory bandwidth, which limits how fast a server adds updates."""
    cores: _Few | None = None
    """The number of cores that its servers and CPU devices share."""
    constraint: _SlurmWords | None = None
    partition: _SlurmWords | None = None
    inside: LinkSpeed | None = None
    network: LinkSpeed | None = None
    assumed: tuple[Literal["inside"], ...] = ()
    """The keys that `hetps profile` could not measure, and filled with a default."""


class Cluster(Table, frozen=True, kw_only=True):
    """A whole cluster file."""

    format: _Few = FORMAT
    noise: Annotated[float, Meta(ge=0, le=10)] = 0.0
    kind: Annotated[tuple[DeviceKind, ...], Meta(min_length=1)]
    host: Annotated[tuple[Host, ...], Meta(min_length=1)]
    link: tuple[HostLink, ...] = ()

    def of_hosts(self, hosts: Sequence[Host]) -> "Cluster":
        """With only these hosts, and the links among them."""
        names = {host.name for host in hosts}
        links = tuple(link for link in self.link if names.issuperset(link.between))
        return replace(self, host=tuple(hosts), link=links)


def check_known(names: Iterable[str], known: Collection[str], complaint: str) -> None:
    """Raises `InputError` for the first of `names` that is no `known` kind or host."""
    for name in (name for name in names if name not in known):
        raise InputError(f"{complaint} {name!r}. {suggest(name, known)}")
