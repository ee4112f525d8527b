"""Gets a job's ranks ready: each with its role, its device, and its part of the model and data."""

import signal
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from hetps._comm.transport.base import SHARE
from hetps._comm.transport.channel import Channel, meet, share, together
from hetps._comm.transport.gpu import GpuTransport
from hetps._comm.transport.mpi import MpiTransport
from hetps._comm.transport.routes import Routes, bind, survey
from hetps._comm.transport.world import join_job, load_mpi
from hetps._core.devices import Device, Gpu
from hetps._core.errors import InputError, count
from hetps._core.log import logger
from hetps._data.dataset import Dataset, load_dataset
from hetps._data.samples import Batch
from hetps._formats.job import Job, ModelConfig
from hetps._launch.assignment import RankInfo, assign_roles, inspect_host
from hetps._launch.cores import share_cores
from hetps._model.build import import_ahead
from hetps._train.checkpoint.store import Checkpoint
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.prepare import PlanSummary, prepare, trial, verify

START_UP_SECONDS = 1800.0


class RankContext(NamedTuple):
    """All that one rank needs in order to train: its transports, device, plan and data."""

    transport: MpiTransport
    """Its ranks are in the job's order, whatever the launcher's was."""
    carrier: MpiTransport | GpuTransport
    """For buffers on the device."""
    device: Device
    routes: Routes
    plan: ExecutionPlan
    dataset: Dataset | None


def set_up_ranks(
    load_job: Callable[[], Job], find_checkpoint: Callable[[], Checkpoint | None] = lambda: None
) -> RankContext:
    """Call on every rank. Rank 0 alone reads the job, and looks for a checkpoint to resume."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training starts, nothing can be lost.
    launched = MpiTransport(join_job(), START_UP_SECONDS)

    def load() -> Job:
        _check_size(job := load_job(), launched.size)
        return job

    def check() -> tuple[ExecutionPlan, Dataset] | None:
        if job:
            return prepare(job, resumed=find_checkpoint(), verifies=False)
        import_ahead(needed)  # It takes seconds, which rank 0 spends on the model meanwhile.
        return None

    job = together(launched, lambda: None if launched.rank else load())
    needed = launched.loop.run(meet(launched, job.model if job else ModelConfig(), ModelConfig))
    checked = together(launched, check)
    summary, example = launched.loop.run(_distribute(launched, checked))
    transport, name = _take_roles(launched, summary.job)

    def complete() -> tuple[ExecutionPlan, Dataset | None]:
        if checked:  # While the others build their models.
            verify(checked[0], checked[1].train)
        return checked or _rebuild(summary, example, transport.rank)

    plan, dataset = together(transport, complete)
    transport.loop.run(share_cores(transport))
    device = bind(transport, name)
    routes = Routes([None] * transport.size, [])
    with device.current():
        if plan.job.uses_gpus:
            _note(transport, (routes := survey(transport, device)).fall_backs())
        carrier = GpuTransport(transport, device, routes) if isinstance(device, Gpu) else transport
    return RankContext(transport, carrier, device, routes, plan, dataset)


async def _distribute(
    transport: MpiTransport, checked: tuple[ExecutionPlan, Dataset] | None
) -> tuple[PlanSummary, Batch]:
    """Gives every rank rank 0's summary of the plan, and samples to build the model with."""
    if checked:
        summary = msgspec.json.encode(PlanSummary.of(checked[0]))
        inputs, targets = trial(checked[1].train)
        for rank in range(transport.size):
            Channel(transport, rank, SHARE).send(summary, *inputs, targets)
    encoded, arrays = await Channel[bytes](transport, 0, SHARE, incoming=bytes).receive()
    await transport.flush()
    return msgspec.json.decode(encoded, type=PlanSummary), Batch(tuple(arrays[:-1]), arrays[-1])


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
    here = inspect_host(launched.hosts[launched.rank], bool(job.plan.hardware) and job.uses_gpus)
    roles, note = assign_roles(job, launched.loop.run(share(launched, here, RankInfo)))
    _note(launched, [note] if note else [])
    mine = roles[launched.rank]
    if all(role.number == rank for rank, role in enumerate(roles)):
        return launched, mine.device
    launched.loop.run(launched.flush())
    reordered = launched.comm.Split(0, mine.number)
    return MpiTransport(load_mpi().Intracomm(reordered), START_UP_SECONDS), mine.device


def _rebuild(summary: PlanSummary, batch: Batch, rank: int) -> tuple[ExecutionPlan, Dataset | None]:
    plan = summary.plan(batch)
    dataset = load_dataset(summary.job) if plan.layout.reads_data(rank) else None
    if dataset and len(dataset.train) != summary.samples:
        raise InputError(f"{dataset.train.samples.source} differs from rank 0's; copy it again.")
    return plan, dataset


def _note(transport: MpiTransport, notes: list[str]) -> None:
    for note in notes if transport.rank == 0 else ():
        logger.info(note)
