"""What each rank has measured for a profile, and the cluster that it all describes."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, get_args

from hetps._core.errors import count
from hetps._core.units import Bytes, Rate, Seconds
from hetps._costmodel.topology import TYPICAL_INSIDE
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
    """What makes devices one kind."""

    gpu: bool
    hardware: str
    threads: int
    slowdown: float


class RankMeasurements(NamedTuple):
    sort: DeviceSignature | None
    """None for a server."""
    cores: set[int]
    features: str | None
    """Its host's, under Slurm."""
    memory: int
    bandwidth: float
    host_bandwidth: float
    figures: list[Figures]
    """For each batch size."""
    wires: list[tuple[int, float, float]]
    """To later ranks: the peer, seconds of latency, and bytes a second."""


def as_cluster(
    reports: list[RankMeasurements], hosts: Sequence[str], model: Model, sizes: Sequence[int]
) -> Cluster:
    by_sort = defaultdict(list)
    for report in reports:
        if report.sort:
            by_sort[report.sort].append(report)
    kinds: dict[DeviceSignature, DeviceKind] = {}
    for sort, alike in by_sort.items():
        name = _plain(sort.hardware) if sort.gpu else "cpu"
        name += f"-{sort.slowdown:g}x-slower".replace("+", "") * (sort.slowdown != 1)
        name += f"-{len(kinds) + 1}" * any(kind.name == name for kind in kinds.values())
        kinds[sort] = DeviceKind(
            name,
            "cuda" if sort.gpu else "cpu",
            memory=Bytes(min(report.memory for report in alike)),
            memory_bandwidth=Rate(statistics.median(report.bandwidth for report in alike)),
            slowdown=sort.slowdown,
            hardware=sort.hardware,
            profile=_profile(alike, model, sizes),
        )

    names = [_plain(host) for host in hosts]
    wires = {
        (names[rank], names[peer]): LinkSpeed(Rate(rate), Seconds(latency))
        for rank, report in enumerate(reports)
        for peer, latency, rate in report.wires
    }
    inside = {a: wire for (a, b), wire in wires.items() if a == b}
    described = {}
    for name in dict.fromkeys(names):
        here = [report for report, host in zip(reports, names, strict=True) if host == name]
        outward = [wire for pair, wire in wires.items() if pair.count(name) == 1]
        described[name] = Host(
            name,
            devices=tuple(kinds[report.sort].name for report in here if report.sort),
            memory_bandwidth=Rate(max(report.host_bandwidth for report in here)),
            cores=len(set().union(*(report.cores for report in here))),
            constraint=here[0].features,
            # A lone rank has none to measure it with, so another host's stands in.
            inside=inside.get(name) or next(iter(inside.values()), TYPICAL_INSIDE),
            assumed=() if name in inside else ("inside",),
            network=LinkSpeed(max(w.bandwidth for w in outward), min(w.latency for w in outward))
            if outward
            else None,
        )
    links = (
        HostLink(wire.bandwidth, wire.latency, pair)
        for pair, wire in wires.items()
        if pair[0] != pair[1] and _stands_out(wire, [described[name].network for name in pair])
    )
    return Cluster(kind=tuple(kinds.values()), host=tuple(described.values()), link=tuple(links))


def _stands_out(wire: LinkSpeed, ends: Sequence[LinkSpeed | None]) -> bool:
    slower = _ALIKE * wire.bandwidth < min(end.bandwidth for end in ends if end)
    return slower or wire.latency > OVERHEAD + _ALIKE * max(end.latency for end in ends if end)


def _profile(reports: list[RankMeasurements], model: Model, sizes: Sequence[int]) -> Profile:
    def medians(key: str, layer: int) -> list[float]:
        by_size = zip(*(report.figures for report in reports), strict=True)
        return [statistics.median(each[key][layer] for each in ranks) for ranks in by_size]

    labels = [f"{index}: {layer.label}" for index, layer in enumerate(model.layers)]
    *layers, stage = (
        LayerProfile(
            label,
            **{
                f"{name}_ms": tuple(float(f"{1e3 * each:.4g}") for each in medians(name, index))
                for name in get_args(Pass)
            },
            kept_bytes=tuple(map(round, medians("kept", index))),
        )
        for index, label in enumerate([*labels, "a stage itself"])
    )
    parameters = count(sum(parameter.size for parameter in model.parameters), "parameter")
    words = f"{count(len(layers), 'layer')}, {parameters}, {model.half_dtype or model.dtype}"
    return Profile(words, model.profile.fingerprint, tuple(sizes), stage, tuple(layers))


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", name.lower()).strip("-_.") or "unnamed"
