"""Gets a job's ranks ready: each with its role, its device, and its part of the model and data."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from hetps._comm.backends.handshake import Handshake
from hetps._comm.backends.shared_memory import best_handshake
from hetps._comm.transport.base import Topic, Transport
from hetps._comm.transport.channel import Channel, share, together
from hetps._comm.transport.gpu import GpuTransport
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.routes import bind, survey
from hetps._comm.transport.world import join_job, load_mpi
from hetps._core.devices import Device, Gpu
from hetps._core.errors import InputError, count
from hetps._core.threads import THREAD_VARIABLES, limit_threads, usable_cores
from hetps._data.dataset import Dataset, load_dataset
from hetps._data.samples import Batch
from hetps._formats.job import Job
from hetps._launch import assignment
from hetps._train.checkpoint.store import Checkpoint
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.prepare import PlanSummary, prepare, trial
from hetps._train.rank import needs_data

START_UP_SECONDS = 1800.0


class RankContext(NamedTuple):
    transport: MpiTransport
    """Its ranks are in the job's order, whatever the launcher's was."""
    carrier: MpiTransport | GpuTransport
    """For buffers on the device."""
    device: Device
    plan: ExecutionPlan
    dataset: Dataset | None


def set_up_ranks(
    load_job: Callable[[], Job], find_checkpoint: Callable[[], Checkpoint | None] = lambda: None
) -> RankContext:
    """Call on every rank. Rank 0 alone reads the job, and looks for where it goes on from."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training starts, nothing can be lost.
    launched = MpiTransport(join_job(), START_UP_SECONDS)

    def check() -> tuple[ExecutionPlan, Dataset]:
        _check_size(job := load_job(), launched.size)
        return prepare(job, resumed=find_checkpoint())

    checked = together(launched, lambda: None if launched.rank else check())
    told, example = launched.loop.run(_hand_out(launched, checked))
    transport, name = _take_roles(launched, told.job)
    plan, dataset = together(transport, lambda: checked or _follow(told, example, transport.rank))
    transport.loop.run(share_cores(transport))
    device = bind(transport, name)
    with device.current():
        carrier = _carrier(transport, device) if plan.job.uses_gpus else transport
    return RankContext(transport, carrier, device, plan, dataset)


async def _hand_out(
    transport: MpiTransport, checked: tuple[ExecutionPlan, Dataset] | None
) -> tuple[PlanSummary, Batch]:
    """Every rank gets rank 0's brief, and real samples to build the model with."""
    if checked:
        told, (inputs, targets) = (
            msgspec.json.encode(PlanSummary.of(checked[0])),
            trial(checked[1].train),
        )
        for rank in range(transport.size):
            Channel(transport, rank, Topic.SHARE).send(told, *inputs, targets)
    encoded, arrays = await Channel[bytes](transport, 0, Topic.SHARE, incoming=bytes).receive()
    await transport.flush()
    return msgspec.json.decode(encoded, type=PlanSummary), Batch(tuple(arrays[:-1]), arrays[-1])


async def share_cores(transport: Transport) -> None:
    """Left alone, each rank would start a thread for each core.

    This limits this rank's threads to its share, unless the user has set a number.
    """
    host, cores = socket.gethostname(), usable_cores()
    places = await share(transport, (host, cores), tuple[str, set[int]])
    rivals = sum(1 for other, theirs in places if other == host and cores & theirs)
    if not any(variable in os.environ for variable in THREAD_VARIABLES):
        limit_threads(max(1, len(cores) // rivals))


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
    here = assignment.look_around(
        launched.hosts[launched.rank], bool(job.plan.hardware) and job.uses_gpus
    )
    roles, note = assignment.assign_roles(
        job, launched.loop.run(share(launched, here, assignment.RankInfo))
    )
    _note(launched, [note] if note else [])
    mine = roles[launched.rank]
    if all(role.number == rank for rank, role in enumerate(roles)):
        return launched, mine.device
    launched.loop.run(launched.flush())
    reordered = launched.comm.Split(0, mine.number)
    return MpiTransport(load_mpi().Intracomm(reordered), START_UP_SECONDS), mine.device


def _follow(told: PlanSummary, example: Batch, rank: int) -> tuple[ExecutionPlan, Dataset | None]:
    plan = told.plan(example)
    dataset = load_dataset(told.job) if needs_data(plan, rank) else None
    if dataset and len(dataset.train) != told.samples:
        raise InputError(f"{dataset.train.samples.source} differs from rank 0's; copy it again.")
    return plan, dataset


def shared_handshake(rank: RankContext) -> Handshake | None:
    """Call on every rank. For those that all-reduce within a host, with nothing to do meanwhile."""
    transport, plan = rank.transport, rank.plan
    job, rule = plan.job, plan.rule
    if plan.servers or not rule.combined or rule.delay > 1 or job.uses_gpus:
        return None
    blocks = plan.stages[transport.rank].blocks
    owners = plan.owners[blocks[0].index] if blocks else [transport.rank]
    suits = len({transport.hosts[n] for n in owners}) == 1 < len(owners) and all(
        len(plan.stages[n].blocks) == 1 for n in owners
    )
    transport.loop.run(transport.flush())
    comm = transport.comm.Split(owners[0] if suits else load_mpi().UNDEFINED, transport.rank)
    if not suits:
        return None
    among = MpiTransport(load_mpi().Intracomm(comm), transport.timeout)
    handshake = among.loop.run(best_handshake(among))
    among.loop.run(among.flush())
    comm.Free()
    return handshake if handshake.shares_memory else None


def _carrier(transport: MpiTransport, device: Device) -> MpiTransport | GpuTransport:
    routes = survey(transport, device)
    _note(transport, routes.fall_backs())
    return GpuTransport(transport, device, routes) if isinstance(device, Gpu) else transport


def _note(transport: MpiTransport, notes: list[str]) -> None:
    for note in notes if transport.rank == 0 else ():
        print(f"hetps: {note}.", file=sys.stderr, flush=True)
