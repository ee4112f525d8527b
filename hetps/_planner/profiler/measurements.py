"""What each rank has measured for a profile, and the cluster that it all describes."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace

from hetps._core.errors import count
from hetps._core.units import Bytes, Rate, Seconds
from hetps._costmodel.topology import TYPICAL_INSIDE, typical_kind
from hetps._formats.cluster import (
    OVERHEAD,
    Cluster,
    DeviceKind,
    Host,
    HostLink,
    LayerProfile,
    LinkSpeed,
    Profile,
)
from hetps._model.costs import Pass
from hetps._model.interface import Model
from hetps._planner.profiler.timer import Figures

_ALIKE = 1.25  # A pair of hosts gets a [[link]] of its own if it differs by more than this.


class DeviceSignature(NamedTuple):
    """Devices that agree in all of these count as one kind."""

    gpu: bool
    hardware: str
    threads: int
    slowdown: float


class RankMeasurements(NamedTuple):
    """One rank's report on its device, its host and its links."""

    signature: DeviceSignature | None
    """None for a server."""
    cores: set[int]
    features: str | None
    """Its host's, under Slurm."""
    memory: int
    bandwidth: float
    host_bandwidth: float
    figures: list[Figures]
    """For each batch size. A device whose time is modelled has none."""
    links: list[tuple[int, float, float]]
    """To later ranks: the peer, seconds of latency, and bytes a second."""


def as_cluster(
    reports: list[RankMeasurements], hosts: Sequence[str], model: Model, sizes: Sequence[int]
) -> Cluster:
    """Merges all ranks' reports. A kind's figures are the medians over its devices."""
    by_signature = defaultdict(list)
    for report in reports:
        if report.signature:
            by_signature[report.signature].append(report)
    kinds: dict[DeviceSignature, DeviceKind] = {}
    for signature, alike in by_signature.items():
        name = _plain(signature.hardware) if signature.gpu else "cpu"
        name += f"-{signature.slowdown:g}x-slower".replace("+", "") * (signature.slowdown != 1)
        name += f"-{len(kinds) + 1}" * any(kind.name == name for kind in kinds.values())
        kind = typical_kind(name, "cuda" if signature.gpu else "cpu", signature.slowdown)
        if alike[0].figures:
            bandwidth = Rate(statistics.median(report.bandwidth for report in alike))
            profile = _profile(alike, model, sizes)
            kind = replace(kind, flops=None, memory_bandwidth=bandwidth, profile=profile)
        memory = Bytes(min(report.memory for report in alike))
        kinds[signature] = replace(kind, memory=memory, hardware=signature.hardware)

    names = [_plain(host) for host in hosts]
    links = {
        (names[rank], names[peer]): LinkSpeed(Rate(rate), Seconds(latency))
        for rank, report in enumerate(reports)
        for peer, latency, rate in report.links
    }
    inside = {a: link for (a, b), link in links.items() if a == b}
    described = {}
    for name in dict.fromkeys(names):
        here = [report for report, host in zip(reports, names, strict=True) if host == name]
        outward = [link for pair, link in links.items() if pair.count(name) == 1]
        described[name] = Host(
            name,
            devices=tuple(kinds[report.signature].name for report in here if report.signature),
            memory_bandwidth=Rate(max(report.host_bandwidth for report in here)),
            cores=len(set().union(*(report.cores for report in here))),
            constraint=here[0].features,
            # A lone rank has none to measure it with, so another host's stands in.
            inside=inside.get(name) or next(iter(inside.values()), TYPICAL_INSIDE),
            assumed=() if name in inside else ("inside",),
            network=_best(outward) if outward else None,
        )
    special = (
        HostLink(link.bandwidth, link.latency, pair)
        for pair, link in links.items()
        if pair[0] != pair[1] and _stands_out(link, [described[name].network for name in pair])
    )
    return Cluster(kind=tuple(kinds.values()), host=tuple(described.values()), link=tuple(special))


def _best(links: Sequence[LinkSpeed]) -> LinkSpeed:
    return LinkSpeed(max(link.bandwidth for link in links), min(link.latency for link in links))


def _stands_out(link: LinkSpeed, ends: Sequence[LinkSpeed | None]) -> bool:
    slower = _ALIKE * link.bandwidth < min(end.bandwidth for end in ends if end)
    return slower or link.latency > OVERHEAD + _ALIKE * max(end.latency for end in ends if end)


def _profile(reports: list[RankMeasurements], model: Model, sizes: Sequence[int]) -> Profile:
    def medians(key: str, layer: int) -> list[float]:
        by_size = zip(*(report.figures for report in reports), strict=True)
        return [statistics.median(each[key][layer] for each in ranks) for ranks in by_size]

    def layer(index: int, label: str) -> LayerProfile:
        times = {
            f"{name}_ms": tuple(float(f"{1e3 * each:.4g}") for each in medians(name, index))
            for name in get_args(Pass)
        }
        return LayerProfile(label, **times, kept_bytes=tuple(map(round, medians("kept", index))))

    layers = tuple(layer(n, f"{n}: {each.label}") for n, each in enumerate(model.layers))
    stage = layer(len(layers), "a stage itself")
    parameters = count(sum(parameter.size for parameter in model.parameters), "parameter")
    words = f"{count(len(layers), 'layer')}, {parameters}, {model.half_dtype or model.dtype}"
    return Profile(words, model.profile.fingerprint, tuple(sizes), stage, layers)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", name.lower()).strip("-_.") or "unnamed"
