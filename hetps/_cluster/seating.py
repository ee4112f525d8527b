"""Gives each of a job's ranks its place in a cluster."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from hetps._cluster.site import Seat, Site, crew
from hetps._cluster.spec import check_known
from hetps._errors import InputError, count
from hetps._job.spec import Job, Worker


def seated(job: Job, site: Site) -> Job:
    """With a table for each worker, and its hosts, kinds and slowdowns filled in.

    A stage takes the first free device of the host and the kind that it names, if it names any.
    """
    workers, free = job.workers, Counter(site.devices)
    wishes = {
        (number, rank): _wish(worker, rank, site)
        for number, worker in enumerate(workers)
        for rank in range(worker.ranks)
    }
    if len(wishes) > len(site.devices):
        raise InputError(
            f"the job has {count(len(wishes), 'device')}, and the cluster only "
            f"{count(len(site.devices), 'device')}; `hetps plan` writes a job that fits it."
        )
    taken = {}
    for (number, rank), (host, kind) in sorted(wishes.items(), key=lambda w: w[1].count(None)):
        fitting = (s for s in free if host in (None, s.host) and kind in (None, s.kind))
        if not (seat := next(fitting, None)):
            raise InputError(
                f"the cluster has no free {kind or 'device'}{f' on {host}' if host else ''} for "
                f"device {rank} of worker {number}; change its hosts or kinds, or run `hetps plan`."
            )
        free[seat] -= 1
        if not free[seat]:
            del free[seat]
        # The job's own slowdown takes the place of the kind's.
        own = workers[number].each("slowdown")[rank]
        taken[number, rank] = seat if own == 1 else seat._replace(slowdown=own)
    check_known(job.sync.hosts or (), site.hosts, "the cluster has no host")
    tables = (
        on_seats(worker, [taken[number, rank] for rank in range(worker.ranks)])
        for number, worker in enumerate(workers)
    )
    return replace(job, worker=tuple(tables))


def on_seats(worker: Worker, stages: Sequence[Seat]) -> Worker:
    seats = [seat for stage in stages for seat in stage.members]
    slowdowns = [seat.slowdown for seat in seats]
    return replace(
        worker,
        count=1,
        hosts=worker.nested(seat.host for seat in seats),
        kinds=worker.nested(seat.kind for seat in seats),
        slowdown=worker.nested(slowdowns) if len(set(slowdowns)) > 1 else slowdowns[0],
    )


def seats_of(worker: Worker) -> list[Seat]:
    """Of the stages of a worker that is `seated`."""
    seats = map(Seat, *map(worker.each, ("hosts", "kinds", "slowdown")))
    return [*map(crew, worker.by_stage(seats))]


def _wish(worker: Worker, rank: int, site: Site) -> tuple[str | None, str | None]:
    device, host, kind = (worker.each(key)[rank] for key in ("devices", "hosts", "kinds"))
    host = host or device.rpartition("/")[0]
    if host:
        check_known([host], site.hosts, "the cluster has no host")
    if kind:
        check_known([kind], site.kinds, "the cluster has no kind")
    return host or None, kind
