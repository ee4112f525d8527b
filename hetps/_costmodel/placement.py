"""Gives each of a job's ranks its place in a cluster."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from hetps._core.errors import InputError, count
from hetps._costmodel.topology import Placement, Topology, tp_group
from hetps._formats.cluster import check_known
from hetps._formats.job import Job, WorkerConfig


def placed(job: Job, topology: Topology) -> Job:
    """With a table for each worker, and its hosts, kinds and slowdowns filled in.

    A stage takes the first free device of the host and the kind that it names, if it names any.
    """
    workers, free = job.workers, Counter(topology.devices)
    constraints = {
        (number, rank): _wish(worker, rank, topology)
        for number, worker in enumerate(workers)
        for rank in range(worker.ranks)
    }
    if len(constraints) > len(topology.devices):
        raise InputError(
            f"the job has {count(len(constraints), 'device')}, and the cluster only "
            f"{count(len(topology.devices), 'device')}; `hetps plan` writes a job that fits it."
        )
    taken = {}
    for (number, rank), (host, kind) in sorted(constraints.items(), key=lambda w: w[1].count(None)):
        fitting = (s for s in free if host in (None, s.host) and kind in (None, s.kind))
        if not (placement := next(fitting, None)):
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
    placements = [placement for stage in stages for placement in stage.members]
    slowdowns = [placement.slowdown for placement in placements]
    return replace(
        worker,
        count=1,
        hosts=worker.nested(placement.host for placement in placements),
        kinds=worker.nested(placement.kind for placement in placements),
        slowdown=worker.nested(slowdowns) if len(set(slowdowns)) > 1 else slowdowns[0],
    )


def placements_of(worker: WorkerConfig) -> list[Placement]:
    """Of the stages of a worker that is `placed`."""
    placements = map(Placement, *map(worker.each, ("hosts", "kinds", "slowdown")))
    return [*map(tp_group, worker.by_stage(placements))]


def _wish(worker: WorkerConfig, rank: int, topology: Topology) -> tuple[str | None, str | None]:
    device, host, kind = (worker.each(key)[rank] for key in ("devices", "hosts", "kinds"))
    host = host or device.rpartition("/")[0]
    if host:
        check_known([host], topology.hosts, "the cluster has no host")
    if kind:
        check_known([kind], topology.kinds, "the cluster has no kind")
    return host or None, kind
