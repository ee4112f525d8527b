"""Measures a job's model and links on its real ranks, and describes them as a cluster."""

import os
import re
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, get_args

import numpy as np

from hetps._api.cores import threads_in_use, usable_cores
from hetps._api.landing import processor_name
from hetps._api.ranks import Rank, get_ready
from hetps._api.stopwatch import Figures, Stopwatch
from hetps._bench.links import Prober, rounds
from hetps._cluster.site import TYPICAL_INSIDE
from hetps._cluster.spec import OVERHEAD, Cluster, Host, Kind, LayerProfile, Link, Profile, Wire
from hetps._costs import Pass
from hetps._data.samples import Batch
from hetps._devices import HOST, Gpu
from hetps._errors import InputError, count
from hetps._job.spec import Job
from hetps._nn.model import Model
from hetps._processes import usable_memory
from hetps._transport.base import Topic
from hetps._transport.channel import Channel, meet, share, together
from hetps._units import Bytes, Rate, Seconds

_ALIKE = 1.25  # A pair of hosts gets a [[link]] of its own if it differs by more than this.


class _Sort(NamedTuple):
    """What makes devices one kind."""

    gpu: bool
    hardware: str
    threads: int
    slowdown: float


class _Report(NamedTuple):
    sort: _Sort | None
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


def profile(load_job: Callable[[], Job], batch_sizes: Sequence[int]) -> Cluster | None:
    """Call on every rank. Rank 0 returns the cluster."""
    rank = get_ready(load_job)
    transport, blueprint = rank.transport, rank.blueprint
    largest = max(worker.batch_size or 1 for worker in blueprint.workers)
    sizes = sorted({*batch_sizes} or {max(2, largest * n // 16) for n in (1, 4, 16, 32)})
    with rank.device.current(), np.errstate(all="ignore"):
        batch = transport.loop.run(_shared_batch(rank, sizes[-1]))
        report = together(transport, lambda: _measure(rank, batch, sizes))
        report = report._replace(wires=_wires(rank))
    reports = transport.loop.run(share(transport, report, _Report))
    transport.loop.run(transport.flush())
    return None if transport.rank else _cluster(reports, transport.hosts, blueprint.model, sizes)


async def _shared_batch(rank: Rank, samples: int) -> Batch:
    transport = rank.transport
    if transport.rank or not rank.dataset:
        _, arrays = await Channel(transport, 0, Topic.USER).receive()
        return Batch(tuple(arrays[:-1]), arrays[-1])
    batch = rank.dataset.train.batch(np.arange(samples) % len(rank.dataset.train))
    for peer in range(1, transport.size):
        Channel(transport, peer, Topic.USER).send(None, *batch.inputs, batch.targets)
    await transport.flush()
    return batch


def _measure(rank: Rank, batch: Batch, sizes: Sequence[int]) -> _Report:
    """All ranks at once, as in a run: they compete for the same memory and cores."""
    transport, _, device, blueprint, _ = rank
    run, model = transport.loop.run, blueprint.model
    on_host = run(Stopwatch(transport, HOST, model, 1).bandwidth())
    if transport.rank in blueprint.servers:
        return _Report(None, usable_cores(), _features(), 0, 0, on_host, [], [])
    role = blueprint.stages[transport.rank]
    slowdown = blueprint.slowdown(role)
    stopwatch, figures = Stopwatch(transport, device, model, slowdown), []
    for size in sizes:
        some = Batch(tuple(array[:size].copy() for array in batch.inputs), batch.targets[:size])
        try:
            figures.append(run(stopwatch.layers(blueprint.parts(role.worker), some)))
        except MemoryError:
            raise InputError(
                f"{device.name} is out of memory at a batch of {size:,}; lower --batch-sizes."
            ) from None
    if isinstance(device, Gpu):
        sort, memory = _Sort(True, device.model, 0, slowdown), device.memory
    else:
        sort = _Sort(False, processor_name(), threads_in_use(), slowdown)
        memory = usable_memory() // transport.hosts.count(transport.hosts[transport.rank])
    return _Report(
        sort, usable_cores(), _features(), memory, run(stopwatch.bandwidth()), on_host, figures, []
    )


def _features() -> str | None:
    """As a constraint, which asks Slurm for hosts like this one."""
    if not (node := os.environ.get("SLURMD_NODENAME")):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        command = ["sinfo", "--noheader", "--Node", f"--nodes={node}", "--format=%f"]
        listing = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
        if found := re.match(r"[\w.,-]+$", listing, re.M):
            return found[0].replace(",", "&")
    return None


def _wires(rank: Rank) -> list[tuple[int, float, float]]:
    """Between each two hosts' first ranks, and each host's first two."""
    transport, me = rank.transport, rank.transport.rank
    prober, found = Prober(transport, rank.carrier, rank.device), []
    on_host = defaultdict(list)
    for number, host in enumerate(transport.hosts):
        on_host[host].append(number)
    firsts = [ranks[0] for ranks in on_host.values()]
    turns = [[(ranks[0], ranks[1]) for ranks in on_host.values() if ranks[1:]]]
    turns += [[(firsts[a], firsts[b]) for a, b in pairs] for pairs in rounds([*on_host])]
    for pairs in turns:
        for a, b in (pair for pair in pairs if me in pair):
            latency = prober.latency_us(a + b - me) / 1e6
            rate = 1e9 * min(prober.one_way(a, b), prober.one_way(b, a))
            found += [(b, latency, rate)] * (me == a)
        transport.loop.run(meet(transport, None, None))
    return found


def _cluster(
    reports: list[_Report], hosts: list[str], model: Model, sizes: Sequence[int]
) -> Cluster:
    by_sort = defaultdict(list)
    for report in reports:
        if report.sort:
            by_sort[report.sort].append(report)
    kinds: dict[_Sort, Kind] = {}
    for sort, alike in by_sort.items():
        name = _plain(sort.hardware) if sort.gpu else "cpu"
        name += f"-{sort.slowdown:g}x-slower".replace("+", "") * (sort.slowdown != 1)
        name += f"-{len(kinds) + 1}" * any(kind.name == name for kind in kinds.values())
        kinds[sort] = Kind(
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
        (names[rank], names[peer]): Wire(Rate(rate), Seconds(latency))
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
            network=Wire(max(w.bandwidth for w in outward), min(w.latency for w in outward))
            if outward
            else None,
        )
    links = (
        Link(wire.bandwidth, wire.latency, pair)
        for pair, wire in wires.items()
        if pair[0] != pair[1] and _stands_out(wire, [described[name].network for name in pair])
    )
    return Cluster(kind=tuple(kinds.values()), host=tuple(described.values()), link=tuple(links))


def _stands_out(wire: Wire, ends: Sequence[Wire | None]) -> bool:
    slower = _ALIKE * wire.bandwidth < min(end.bandwidth for end in ends if end)
    return slower or wire.latency > OVERHEAD + _ALIKE * max(end.latency for end in ends if end)


def _profile(reports: list[_Report], model: Model, sizes: Sequence[int]) -> Profile:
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
    words = f"{count(len(layers), 'layer')}, {parameters}, {model.narrow or model.dtype}"
    return Profile(words, model.anatomy.fingerprint, tuple(sizes), stage, tuple(layers))


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", name.lower()).strip("-_.") or "unnamed"
