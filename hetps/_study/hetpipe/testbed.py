"""The paper's cluster, calibrated for one model; and clusters that differ from a given one."""

import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from hetps._core.units import Flops, Rate
from hetps._costmodel.device import DeviceCostModel
from hetps._formats.cluster import Cluster, DeviceKind, LinkSpeed
from hetps._model.costs import ModelProfile, OpCost

FOLDER = Path(__file__).parent


def calibrated(
    cluster: Cluster, profile: ModelProfile, published: Mapping[str, float], batch_size: int
) -> Cluster:
    """Scales each kind so that it trains at its `published` samples/s.

    A kind without one gets the mean factor of the others.
    """
    work = OpCost(("forward", "backward"), range(len(profile)), batch_size)

    def factor(kind: DeviceKind) -> float:
        whole, half = (DeviceCostModel(_faster(kind, n), profile).seconds(work) for n in (1, 2))
        scaling = 2 * (whole - half)  # The rest is the cost of launching kernels.
        return scaling / (batch_size / published[kind.name] - (whole - scaling))

    known = {kind.name: factor(kind) for kind in cluster.kind if kind.name in published}
    return with_devices(cluster, lambda name: known.get(name, statistics.fmean(known.values())))


def with_devices(cluster: Cluster, factor: Callable[[str], float]) -> Cluster:
    """With each kind of device so many times as fast."""
    return replace(cluster, kind=tuple(_faster(kind, factor(kind.name)) for kind in cluster.kind))


def _faster(kind: DeviceKind, factor: float) -> DeviceKind:
    bandwidth = kind.memory_bandwidth and Rate(kind.memory_bandwidth * factor)
    return replace(kind, flops=Flops((kind.flops or 0) * factor), memory_bandwidth=bandwidth)


def with_links(cluster: Cluster, factor: float = 1, network: Rate | None = None) -> Cluster:
    """With every link so many times as fast, or with another `network`."""

    def changed(link: LinkSpeed | None, rate: Rate | None = None) -> LinkSpeed | None:
        return link and replace(link, bandwidth=rate or Rate(link.bandwidth * factor))

    hosts = (
        replace(each, inside=changed(each.inside), network=changed(each.network, network))
        for each in cluster.host
    )
    return replace(cluster, host=tuple(hosts))
