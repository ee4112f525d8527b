"""Runs a job on the ranks that MPI gave."""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hetps._api import interruption
from hetps._api.cores import threads_in_use
from hetps._api.data_checks import check_test_data
from hetps._api.folder import RunFolder
from hetps._api.ranks import Rank, get_ready, shared_medium
from hetps._devices import HOST
from hetps._errors import HetpsError, InputError
from hetps._job.roles import role_names
from hetps._job.spec import Job
from hetps._processes import exit_as_error, is_out_of_memory, keep_freed_memory
from hetps._runtime.desk import Display, Outcome
from hetps._runtime.gauge import Gauge
from hetps._runtime.rank import Senses, needs_data, play
from hetps._text import legible
from hetps._transport import lifeline
from hetps._transport.base import Topic
from hetps._transport.channel import Channel, meet, together
from hetps._transport.loop import wait_all
from hetps._transport.watchdog import Jury, watching
from hetps._transport.world import abort, end_job

_REPORTING_SECONDS = 30  # For rank 0 to end the job over another rank's bad data.


def train(
    load_job: Callable[[], Job],
    out: Path,
    display: Display,
    resume: bool = False,
    origin: bytes | None = None,
) -> dict[str, Any] | None:
    """Call on every rank. Rank 0 alone reads the job and writes `out`, and returns the summary."""
    with RunFolder(out, resume, origin) as folder, exit_as_error():
        rank = get_ready(load_job, folder.inspect)
        transport, blueprint, settings = rank.transport, rank.blueprint, rank.blueprint.job.train
        roles = role_names(blueprint.job)

        def name(number: int) -> str:
            return f"rank {number} ({roles[number]}) on {transport.hosts[number]}"

        def check_data() -> None:
            if rank.dataset and not transport.rank:
                check_test_data(blueprint, rank.dataset)

        def open_folder() -> dict[str, Any] | None:
            if not (summary := folder.finished(blueprint)):
                folder.start(blueprint)
            return summary

        def conclude() -> dict[str, Any] | None:
            summary = finished
            if outcome and rank.dataset:
                summary = folder.finish(blueprint, outcome, rank.dataset)
            if summary:
                folder.write_report(blueprint, summary)
            return summary

        together(transport, check_data)
        senses, outcome = Senses(), None
        jury = Jury(transport.rank, transport.size, name, settings.timeout, settings.stall_timeout)
        with (
            interruption.deferred() as senses.interrupted,
            watching(transport, jury, senses.activity) as has_heartbeats,
        ):
            transport.timeout = math.inf if has_heartbeats else settings.timeout
            finished = together(transport, lambda: None if transport.rank else open_folder())
            lifeline.tell("training", name(transport.rank))
            if transport.loop.run(meet(transport, not finished, bool)):
                outcome = _play(rank, folder, display, senses)
            return together(transport, conclude)


def _play(rank: Rank, folder: RunFolder, display: Display, senses: Senses) -> Outcome | None:
    """A failure here is one rank's, and ends the job."""
    transport, carrier, device, blueprint, dataset = rank
    model, role = blueprint.model, role_names(blueprint.job)[transport.rank]
    if not blueprint.job.memory.saves:
        keep_freed_memory()
    try:
        # The chief reports a NaN loss; every rank's warnings would only bury that.
        with ExitStack() as stack, device.current(), np.errstate(all="ignore"):
            desk = None
            if transport.rank == 0:
                show = stack.enter_context(display(blueprint))
                desk = stack.enter_context(folder.desk(blueprint, show, threads_in_use()))
            weights = sum(parameter.nbytes for parameter in model.parameters)
            senses.gauge = Gauge(device, weights * (model.holds_weights and device is HOST))
            playing = play(carrier, device, blueprint, dataset, desk, senses, shared_medium(rank))
            outcome = transport.loop.run(_hearing_of_bad_data(rank, playing))
            transport.loop.run(carrier.flush())
            return outcome
    except _ReportedError as error:
        abort(str(error), 2)
    except InputError as error:
        if transport.rank and needs_data(blueprint, transport.rank):
            _report_bad_data(rank, f"{role}: {error}")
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


class _ReportedError(InputError):
    """Another rank's, which rank 0 raises so that it can put the run's folder back first."""


async def _hearing_of_bad_data(rank: Rank, playing: Awaitable[Outcome | None]) -> Outcome | None:
    """Each rank that reads data sends rank 0 one message: what was wrong, or at the end None."""
    transport = rank.transport

    async def listen(peer: int) -> None:
        channel: Channel[str | None] = Channel(transport, peer, Topic.USER, incoming=str | None)
        if message := (await channel.receive())[0]:
            raise _ReportedError(f"rank {peer} on {transport.hosts[peer]} failed:\n{message}")

    readers = [peer for peer in range(1, transport.size) if needs_data(rank.blueprint, peer)]
    listeners = [transport.loop.spawn(listen(peer)) for peer in readers if not transport.rank]
    outcome = await playing
    if transport.rank in readers:
        Channel(transport, 0, Topic.USER).send(None)
    await wait_all(listeners)
    return outcome


def _report_bad_data(rank: Rank, message: str) -> None:
    """Returns only if rank 0 has not ended the job in time."""
    Channel(rank.transport, 0, Topic.USER).send(legible(message))
    deadline = time.monotonic() + _REPORTING_SECONDS
    while time.monotonic() < deadline:
        rank.transport.poll()  # Not the loop, whose other tasks must not go on.
        time.sleep(0.01)
