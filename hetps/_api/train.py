"""Runs a job on the ranks that MPI gave."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hetps._api import interruption
from hetps._api.cores import threads_in_use
from hetps._api.folder import RunFolder
from hetps._api.ranks import Rank, get_ready, shared_medium
from hetps._devices import HOST
from hetps._errors import HetpsError, InputError
from hetps._job.spec import Job
from hetps._processes import keep_freed_memory
from hetps._runtime.desk import Display, Outcome
from hetps._runtime.gauge import Gauge
from hetps._runtime.rank import Senses, play
from hetps._transport import lifeline
from hetps._transport.channel import meet, together
from hetps._transport.watchdog import Jury, watching
from hetps._transport.world import end_job


def train(
    load_job: Callable[[], Job], out: Path, display: Display, resume: bool = False
) -> dict[str, Any] | None:
    """Call on every rank. Rank 0 alone reads the job and writes `out`, and returns the summary."""
    with RunFolder(out, resume) as folder:
        rank = get_ready(load_job, folder.inspect)
        transport, blueprint, settings = rank.transport, rank.blueprint, rank.blueprint.job.train

        def name(number: int) -> str:
            return f"rank {number} ({blueprint.job.role_name(number)}) on {transport.hosts[number]}"

        def open_folder() -> dict[str, Any] | None:
            if not (summary := folder.finished(blueprint)):
                folder.start(blueprint)
            return summary

        def conclude() -> dict[str, Any] | None:
            summary = folder.finish(blueprint, outcome) if outcome else finished
            if summary:
                folder.write_report(blueprint, summary)
            return summary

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
    model, role = blueprint.model, blueprint.job.role_name(transport.rank)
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
            outcome = transport.loop.run(playing)
            transport.loop.run(carrier.flush())
            return outcome
    except (HetpsError, OSError) as error:
        end_job(f"{role}: {error}", 2 if isinstance(error, InputError) else 1)
    except MemoryError as error:
        end_job(
            f"{role}: {device.name} is out of memory ({error}). "
            "Set memory.budget, lower batch_size or Nm, or cut the model over more devices."
        )
    except Exception as error:
        error.add_note(f"It was raised in {role}.")
        raise
    return None
