"""Runs a training job on real MPI ranks, and turns a failure on any into one message."""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from hetps._comm.subgroups import connected_groups
from hetps._comm.transport import supervisor
from hetps._comm.transport.base import USER
from hetps._comm.transport.channel import Channel, meet, together
from hetps._comm.transport.loans import SharedHost
from hetps._comm.transport.loop import wait_all
from hetps._comm.transport.world import abort, end_job
from hetps._core import interruption
from hetps._core.devices import HOST
from hetps._core.errors import HetpsError, InputError
from hetps._core.processes import exit_as_error, is_out_of_memory, keep_freed_memory
from hetps._core.text import legible
from hetps._core.threads import threads_in_use
from hetps._formats.job import Job
from hetps._formats.roles import role_names
from hetps._launch.failure_detector import FailureDetector, watching
from hetps._launch.ranks import RankContext, set_up_ranks
from hetps._pipeline.processor import RealProcessor
from hetps._train.data_checks import check_test_data
from hetps._train.folder import RunFolder
from hetps._train.memory_monitor import MemoryMonitor
from hetps._train.rank import RankStatus, run_rank
from hetps._train.run_io import Display, Outcome

_REPORTING_SECONDS = 30  # For rank 0 to end the job over another rank's bad data.


def train(
    load_job: Callable[[], Job], folder: RunFolder, display: Display
) -> dict[str, Any] | None:
    """Call on every rank. Rank 0 alone reads the job, writes `folder` and returns the summary."""
    with folder, exit_as_error():
        rank = set_up_ranks(load_job, folder.inspect)
        transport, plan, settings = rank.transport, rank.plan, rank.plan.job.train
        roles = role_names(plan.job)

        def name(number: int) -> str:
            return f"rank {number} ({roles[number]}) on {transport.hosts[number]}"

        def check_data() -> None:
            if rank.dataset and not transport.rank:
                check_test_data(plan, rank.dataset)

        def open_folder() -> dict[str, Any] | None:
            if not (summary := folder.finished(plan)):
                folder.start(plan)
            return summary

        def conclude() -> dict[str, Any] | None:
            summary = finished
            if outcome and rank.dataset:
                summary = folder.finish(plan, outcome, rank.dataset)
            if summary:
                folder.write_report(plan, summary)
            return summary

        together(transport, check_data)
        status, outcome = RankStatus(), None
        detector = FailureDetector(
            transport.rank, transport.size, name, settings.timeout, settings.stall_timeout
        )
        with (
            interruption.deferred() as status.interrupted,
            watching(transport, detector, status.activity) as has_heartbeats,
        ):
            transport.timeout = math.inf if has_heartbeats else settings.timeout
            finished = together(transport, lambda: None if transport.rank else open_folder())
            supervisor.tell("training", name(transport.rank))
            if transport.loop.run(meet(transport, not finished, bool)):
                outcome = _train_rank(rank, folder, display, status)
            return together(transport, conclude)


def _train_rank(
    rank: RankContext, folder: RunFolder, display: Display, status: RankStatus
) -> Outcome | None:
    """Runs this rank's role. An error here is on one rank only, so it aborts the whole job."""
    transport, carrier, device, routes, plan, dataset = rank
    model, role = plan.model, role_names(plan.job)[transport.rank]
    if not plan.job.memory.saves:
        keep_freed_memory()
    try:
        # The coordinator reports a NaN loss; every rank's warnings would only bury that.
        with ExitStack() as stack, device.current(), np.errstate(all="ignore"):
            run_io = None
            if transport.rank == 0:
                show = stack.enter_context(display(plan))
                run_io = stack.enter_context(folder.run_io(plan, show, threads_in_use()))
            weights = sum(parameter.nbytes for parameter in model.parameters)
            held = weights if model.holds_weights and device is HOST and not model.is_large else 0
            device = SharedHost() if _lends_pushes(rank) else device
            status.monitor = MemoryMonitor(device, held)
            members = plan.layout.process_groups
            groups = stack.enter_context(connected_groups(transport, carrier, routes, members))
            processor = RealProcessor(carrier, device, plan.emulated_time(transport.rank))
            training = run_rank(processor, device, groups, plan, dataset, run_io, status)
            outcome = transport.loop.run(_relaying_data_errors(rank, training))
            transport.loop.run(carrier.flush())
            return outcome
    except _ReportedError as error:
        abort(str(error), 2)
    except InputError as error:
        if transport.rank and plan.layout.reads_data(transport.rank):
            _send_data_error(rank, f"{role}: {error}")
        end_job(f"{role}: {error}", 2)
    except (HetpsError, OSError) as error:
        end_job(f"{role}: {error}")
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            end_job(
                f"{role}: {device.name} is out of memory ({error}). "
                "Set memory.budget, lower batch_size or Nm, or cut the model over more devices."
            )
        error.add_note(f"It was raised in {role}.")
        raise
    return None


def _lends_pushes(rank: RankContext) -> bool:
    """Whether this is a worker's rank with a server on its host, and all of them are on CPUs."""
    servers, near = rank.plan.layout.servers, rank.transport.neighbors
    on_cpus = rank.device is HOST and rank.plan.job.sync.device == "cpu"
    return on_cpus and rank.transport.rank not in servers and not near.isdisjoint(servers)


class _ReportedError(InputError):
    """Another rank's error, which rank 0 raises so that it can restore the run's folder first."""


async def _relaying_data_errors(
    rank: RankContext, training: Awaitable[Outcome | None]
) -> Outcome | None:
    """Each rank that reads data sends rank 0 one message: what was wrong, or at the end None."""
    transport = rank.transport

    async def listen(peer: int) -> None:
        channel: Channel[str | None] = Channel(transport, peer, USER, incoming=str | None)
        if message := (await channel.receive())[0]:
            raise _ReportedError(f"rank {peer} on {transport.hosts[peer]} failed:\n{message}")

    readers = [peer for peer in range(1, transport.size) if rank.plan.layout.reads_data(peer)]
    listeners = [transport.loop.spawn(listen(peer)) for peer in readers if not transport.rank]
    outcome = await training
    if transport.rank in readers:
        Channel(transport, 0, USER).send(None)
    await wait_all(listeners)
    return outcome


def _send_data_error(rank: RankContext, message: str) -> None:
    """Tells rank 0 of bad data, and returns only if rank 0 has not ended the job in time."""
    Channel(rank.transport, 0, USER).send(legible(message))
    deadline = time.monotonic() + _REPORTING_SECONDS
    while time.monotonic() < deadline:
        rank.transport.poll()  # Not the loop, whose other tasks must not go on.
        time.sleep(0.01)
