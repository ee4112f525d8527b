"""Measures a job's model and links on its real ranks."""

import os
import re
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from hetps._bench.links import LinkProber, ranks_by_host, rounds
from hetps._comm.transport.base import USER
from hetps._comm.transport.channel import Channel, meet, share, together
from hetps._core.devices import HOST, Gpu
from hetps._core.errors import InputError
from hetps._core.processes import is_out_of_memory, usable_memory
from hetps._core.threads import threads_in_use, usable_cores
from hetps._data.samples import Batch
from hetps._formats.cluster import Cluster
from hetps._formats.job import Job
from hetps._launch.assignment import processor_name
from hetps._launch.ranks import RankContext, set_up_ranks
from hetps._planner.profiler.measurements import DeviceSignature, RankMeasurements, as_cluster
from hetps._planner.profiler.timer import LayerTimer


def profile(load_job: Callable[[], Job], batch_sizes: Sequence[int]) -> Cluster | None:
    """Call on every rank. Rank 0 returns the cluster."""
    rank = set_up_ranks(load_job)
    transport, plan = rank.transport, rank.plan
    largest = max(worker.batch_size or 1 for worker in plan.layout.workers)
    sizes = sorted({*batch_sizes} or {max(2, largest * n // 16) for n in (1, 4, 16, 32)})
    with rank.device.current(), np.errstate(all="ignore"):
        batch = transport.loop.run(_shared_batch(rank, sizes[-1]))
        report = together(transport, lambda: _measure(rank, batch, sizes))
        report = report._replace(links=_links(rank))
    reports = transport.loop.run(share(transport, report, RankMeasurements))
    transport.loop.run(transport.flush())
    return None if transport.rank else as_cluster(reports, transport.hosts, plan.model, sizes)


async def _shared_batch(rank: RankContext, samples: int) -> Batch:
    """A batch that rank 0 reads and sends to all ranks."""
    transport = rank.transport
    if transport.rank or not rank.dataset:
        _, arrays = await Channel(transport, 0, USER).receive()
        return Batch(tuple(arrays[:-1]), arrays[-1])
    batch = rank.dataset.train.batch(np.arange(samples) % len(rank.dataset.train))
    for peer in range(1, transport.size):
        Channel(transport, peer, USER).send(None, *batch.inputs, batch.targets)
    await transport.flush()
    return batch


def _measure(rank: RankContext, batch: Batch, sizes: Sequence[int]) -> RankMeasurements:
    """Times this rank. All do so at once, to compete for memory and cores as in a run."""
    transport, device, plan = rank.transport, rank.device, rank.plan
    run, model = transport.loop.run, plan.model
    on_host = run(LayerTimer(transport, HOST, model, 1).bandwidth())
    if transport.rank in plan.layout.servers:
        return RankMeasurements(None, usable_cores(), _features(), 0, 0, on_host, [], [])
    role = plan.layout.stages[transport.rank]
    timer, figures = LayerTimer(transport, device, model, role.slowdown), []
    is_modelled = plan.job.train.emulation == "modelled"
    for size in () if is_modelled else sizes:
        some = Batch(tuple(array[:size].copy() for array in batch.inputs), batch.targets[:size])
        try:
            figures.append(run(timer.layers(plan.layout.parts(role.worker), some)))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"{device.name} is out of memory at a batch of {size:,}; lower --batch-sizes."
            ) from None
    if isinstance(device, Gpu):
        signature, memory = DeviceSignature(True, device.model, 0, role.slowdown), device.memory
    else:
        signature = DeviceSignature(False, processor_name(), threads_in_use(), role.slowdown)
        memory = usable_memory() // transport.hosts.count(transport.hosts[transport.rank])
    cores, bandwidth = usable_cores(), 0 if is_modelled else run(timer.bandwidth())
    return RankMeasurements(signature, cores, _features(), memory, bandwidth, on_host, figures, [])


def _features() -> str | None:
    """This node's Slurm features, as a constraint that asks for nodes like it."""
    if not (node := os.environ.get("SLURMD_NODENAME")):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        command = ["sinfo", "--noheader", "--Node", f"--nodes={node}", "--format=%f"]
        listing = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
        if found := re.match(r"[\w.,-]+$", listing, re.M):
            return found[0].replace(",", "&")
    return None


def _links(rank: RankContext) -> list[tuple[int, float, float]]:
    """Times the links between the first ranks of each two hosts, and one within each host."""
    transport, me = rank.transport, rank.transport.rank
    prober, found = LinkProber(transport, rank.carrier, rank.device), []
    on_host = ranks_by_host(transport.hosts)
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
