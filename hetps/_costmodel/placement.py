"""Assigns each rank of a job to a device of a cluster."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from hetps._core.errors import InputError, count
from hetps._costmodel.topology import Placement, Topology, devices_in
from hetps._formats.cluster import check_known
from hetps._formats.job import Job, WorkerConfig


def placed(job: Job, topology: Topology) -> Job:
    """The job with one table for each worker, whose hosts, kinds and slowdowns are filled in.

    A rank takes the first free device of the host and the kind that it names, if it names any.
    """
    workers, free = job.workers, Counter(topology.devices)
    requests = {
        (number, rank): _request(worker, rank, topology)
        for number, worker in enumerate(workers)
        for rank in range(worker.ranks)
    }
    if len(requests) > len(topology.devices):
        raise InputError(
            f"the job has {count(len(requests), 'device')}, and the cluster only "
            f"{count(len(topology.devices), 'device')}; `hetps plan` writes a job that fits it."
        )
    taken = {}
    for (number, rank), (host, kind) in sorted(requests.items(), key=lambda w: w[1].count(None)):
        left = (d for d in free if host in (None, d.host) and kind in (None, d.kind))
        if not (placement := next(left, None)):
            raise InputError(
                f"the cluster has no free {kind or 'device'}{f' on {host}' if host else ''} for "
                f"device {rank} of worker {number}; change its hosts or kinds, or run `hetps plan`."
            )
        free[placement] -= 1
        if not free[placement]:
            del free[placement]
        # The job's own slowdown takes the place of the kind's.
        own = workers[number].each("slowdown")[rank]
        taken[number, rank] = placement if own == 1 else placement._replace(slowdown=own)
    check_known(job.sync.hosts or (), topology.hosts, "the cluster has no host")
    tables = (
        on_placements(worker, [taken[number, rank] for rank in range(worker.ranks)])
        for number, worker in enumerate(workers)
    )
    return replace(job, worker=tuple(tables))


def on_placements(worker: WorkerConfig, stages: Sequence[Placement]) -> WorkerConfig:
    """The worker's table, with the hosts, kinds and slowdowns of these stages."""
    placements = devices_in(stages)
    slowdowns = [placement.slowdown for placement in placements]
    return replace(
        worker,
        count=1,
        hosts=worker.nested(placement.host for placement in placements),
        kinds=worker.nested(placement.kind for placement in placements),
        slowdown=worker.nested(slowdowns) if len(set(slowdowns)) > 1 else slowdowns[0],
    )


def placements_of(worker: WorkerConfig) -> list[Placement]:
    """The stages of a worker of a job that `placed` returned."""
    placements = map(Placement, *map(worker.each, ("hosts", "kinds", "slowdown")))
    return [*map(Placement.join, worker.by_stage(placements))]


def _request(worker: WorkerConfig, rank: int, topology: Topology) -> tuple[str | None, str | None]:
    """The host and the kind that a rank asks for. None stands for any."""
    device, host, kind = (worker.each(key)[rank] for key in ("devices", "hosts", "kinds"))
    host = host or device.rpartition("/")[0]
    if host:
        check_known([host], topology.hosts, "the cluster has no host")
    if kind:
        check_known([kind], topology.kinds, "the cluster has no kind")
    return host or None, kind
