"""Gives each of a job's ranks its place in a cluster."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from hetps._cluster.site import Seat, Site
from hetps._errors import InputError, count, suggest
from hetps._job.spec import Job, Worker


def seated(job: Job, site: Site) -> Job:
    """With a table for each worker, and its hosts, kinds and slowdowns filled in.

    A stage takes the first free device of the host and the kind that it names, if it names any.
    """
    workers, free = job.workers, Counter(site.devices)
    wishes = {
        (number, stage): _wish(worker, stage, site)
        for number, worker in enumerate(workers)
        for stage in range(worker.stages)
    }
    if len(wishes) > len(site.devices):
        raise InputError(
            f"the job has {count(len(wishes), 'stage')}, and the cluster only "
            f"{count(len(site.devices), 'device')}; `hetps plan` writes a job that fits it."
        )
    taken = {}
    for (number, stage), (host, kind) in sorted(wishes.items(), key=lambda w: w[1].count(None)):
        fitting = (s for s in free if host in (None, s.host) and kind in (None, s.kind))
        if not (seat := next(fitting, None)):
            raise InputError(
                f"the cluster has no free {kind or 'device'}{f' on {host}' if host else ''} for "
                f"worker {number} stage {stage}; change its hosts or kinds, or run `hetps plan`."
            )
        free[seat] -= 1
        if not free[seat]:
            del free[seat]
        # The job's own slowdown takes the place of the kind's.
        own = workers[number].slowdown_of(stage)
        taken[number, stage] = seat if own == 1 else seat._replace(slowdown=own)
    for host in job.sync.hosts or ():
        _check_known("host", host, list(site.hosts))
    tables = (
        on_seats(worker, [taken[number, stage] for stage in range(worker.stages)])
        for number, worker in enumerate(workers)
    )
    return replace(job, worker=tuple(tables))


def on_seats(worker: Worker, seats: Sequence[Seat]) -> Worker:
    slowdowns = tuple(seat.slowdown for seat in seats)
    return replace(
        worker,
        count=1,
        hosts=tuple(seat.host for seat in seats),
        kinds=tuple(seat.kind or "" for seat in seats),
        slowdown=slowdowns if len(set(slowdowns)) > 1 else slowdowns[0],
    )


def seats_of(worker: Worker) -> list[Seat]:
    """Of a worker that is `seated`."""
    places = enumerate(zip(worker.hosts or (), worker.kinds or (), strict=True))
    return [Seat(host, kind, worker.slowdown_of(stage)) for stage, (host, kind) in places]


def _wish(worker: Worker, stage: int, site: Site) -> tuple[str | None, str | None]:
    host = worker.hosts[stage] if worker.hosts else worker.devices[stage].rpartition("/")[0]
    kind = worker.kinds[stage] if worker.kinds else None
    if host and host not in site.hosts:
        _check_known("host", host, list(site.hosts))
    if kind:
        _check_known("kind", kind, list(site.kinds))
    return host or None, kind


def _check_known(what: str, name: str, known: list[str]) -> None:
    if name not in known:
        raise InputError(f"the cluster has no {what} {name!r}. {suggest(name, known)}")
