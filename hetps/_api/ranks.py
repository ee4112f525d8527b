"""Gets a job's ranks ready: each with its role, its device, and its part of the model and data."""

import signal
import sys
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from hetps._api import landing
from hetps._api.cores import share_cores
from hetps._api.prepare import Brief, prepare, trial
from hetps._collectives.medium import Medium
from hetps._collectives.shared import best_medium
from hetps._data import feed
from hetps._data.feed import Dataset
from hetps._data.samples import Batch
from hetps._devices import Device, Gpu
from hetps._errors import InputError, count
from hetps._job.spec import Job
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.checkpoints import Checkpoint
from hetps._runtime.rank import needs_data
from hetps._transport.base import Topic
from hetps._transport.channel import Channel, share, together
from hetps._transport.gpu import GpuTransport
from hetps._transport.mpi import MpiTransport
from hetps._transport.routes import bind, survey
from hetps._transport.world import join_job, load_mpi

START_UP_SECONDS = 1800.0


class Rank(NamedTuple):
    transport: MpiTransport
    """Its ranks are in the job's order, whatever the launcher's was."""
    carrier: MpiTransport | GpuTransport
    """For buffers on the device."""
    device: Device
    blueprint: Blueprint
    dataset: Dataset | None


def get_ready(
    load_job: Callable[[], Job], find_checkpoint: Callable[[], Checkpoint | None] = lambda: None
) -> Rank:
    """Call on every rank. Rank 0 alone reads the job, and looks for where it goes on from."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training starts, nothing can be lost.
    launched = MpiTransport(join_job(), START_UP_SECONDS)

    def check() -> tuple[Blueprint, Dataset]:
        _check_size(job := load_job(), launched.size)
        return prepare(job, resumed=find_checkpoint())

    checked = together(launched, lambda: None if launched.rank else check())
    told, example = launched.loop.run(_hand_out(launched, checked))
    transport, name = _take_roles(launched, told.job)
    blueprint, dataset = together(
        transport, lambda: checked or _follow(told, example, transport.rank)
    )
    transport.loop.run(share_cores(transport))
    device = bind(transport, name)
    with device.current():
        carrier = _carrier(transport, device) if blueprint.job.uses_gpus else transport
    return Rank(transport, carrier, device, blueprint, dataset)


async def _hand_out(
    transport: MpiTransport, checked: tuple[Blueprint, Dataset] | None
) -> tuple[Brief, Batch]:
    """Every rank gets rank 0's brief, and real samples to build the model with."""
    if checked:
        told, (inputs, targets) = msgspec.json.encode(Brief.of(checked[0])), trial(checked[1].train)
        for rank in range(transport.size):
            Channel(transport, rank, Topic.SHARE).send(told, *inputs, targets)
    encoded, arrays = await Channel[bytes](transport, 0, Topic.SHARE, incoming=bytes).receive()
    await transport.flush()
    return msgspec.json.decode(encoded, type=Brief), Batch(tuple(arrays[:-1]), arrays[-1])


def _check_size(job: Job, ranks: int) -> None:
    if job.ranks != ranks:
        stages = " + ".join(str(table.ranks * table.count) for table in job.worker)
        raise InputError(
            f"this job needs {count(job.ranks, 'rank')}: {stages} for the stages of "
            f"{count(len(job.workers), 'worker')}, and {count(job.sync.servers or 0, 'server')}. "
            f"It was started with {ranks}; launch it with -n {job.ranks}."
        )


def _take_roles(launched: MpiTransport, job: Job) -> tuple[MpiTransport, str]:
    """The ranks in the order of their roles, and this one's device."""
    here = landing.look_around(
        launched.hosts[launched.rank], bool(job.plan.hardware) and job.uses_gpus
    )
    roles, note = landing.cast(job, launched.loop.run(share(launched, here, landing.Landing)))
    _note(launched, [note] if note else [])
    mine = roles[launched.rank]
    if all(role.number == rank for rank, role in enumerate(roles)):
        return launched, mine.device
    launched.loop.run(launched.flush())
    reordered = launched.comm.Split(0, mine.number)
    return MpiTransport(load_mpi().Intracomm(reordered), START_UP_SECONDS), mine.device


def _follow(told: Brief, example: Batch, rank: int) -> tuple[Blueprint, Dataset | None]:
    blueprint = told.blueprint(example)
    dataset = feed.load(told.job) if needs_data(blueprint, rank) else None
    if dataset and len(dataset.train) != told.samples:
        raise InputError(f"{dataset.train.samples.source} differs from rank 0's; copy it again.")
    return blueprint, dataset


def shared_medium(rank: Rank) -> Medium | None:
    """Call on every rank. For those that all-reduce within a host, with nothing to do meanwhile."""
    transport, blueprint = rank.transport, rank.blueprint
    job, rule = blueprint.job, blueprint.rule
    if blueprint.servers or not rule.combined or rule.delay > 1 or job.uses_gpus:
        return None
    blocks = blueprint.stages[transport.rank].blocks
    owners = blueprint.owners[blocks[0].index] if blocks else [transport.rank]
    suits = len({transport.hosts[n] for n in owners}) == 1 < len(owners) and all(
        len(blueprint.stages[n].blocks) == 1 for n in owners
    )
    transport.loop.run(transport.flush())
    comm = transport.comm.Split(owners[0] if suits else load_mpi().UNDEFINED, transport.rank)
    if not suits:
        return None
    among = MpiTransport(load_mpi().Intracomm(comm), transport.timeout)
    medium = among.loop.run(best_medium(among))
    among.loop.run(among.flush())
    comm.Free()
    return medium if medium.shares_memory else None


def _carrier(transport: MpiTransport, device: Device) -> MpiTransport | GpuTransport:
    routes = survey(transport, device)
    _note(transport, routes.fall_backs())
    return GpuTransport(transport, device, routes) if isinstance(device, Gpu) else transport


def _note(transport: MpiTransport, notes: list[str]) -> None:
    for note in notes if transport.rank == 0 else ():
        print(f"hetps: {note}.", file=sys.stderr, flush=True)
