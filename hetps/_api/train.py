"""Runs a job: on the ranks that MPI gave, or on simulated ones."""

import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hetps._api import folder as run_folder
from hetps._api import interruption
from hetps._api.cores import share_cores, threads_in_use
from hetps._api.prepare import Brief, brief, prepare
from hetps._data import feed
from hetps._data.feed import Dataset
from hetps._devices import HOST, Device, Gpu
from hetps._errors import HetpsError, InputError, count
from hetps._job.spec import Job
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.chief import Desk, Outcome, Progress
from hetps._runtime.rank import needs_data, play
from hetps._transport.channel import share, together
from hetps._transport.gpu import GpuTransport
from hetps._transport.mpi import MpiTransport
from hetps._transport.routes import bind, survey
from hetps._transport.simulated import Hardware, Simulation
from hetps._transport.world import end_job, join_job

Display = Callable[[Blueprint], AbstractContextManager[Callable[[Progress], None]]]

_START_UP_SECONDS = 1800.0


def train(load_job: Callable[[], Job], out: Path, display: Display) -> dict[str, Any] | None:
    """Call on every rank. Rank 0 alone reads the job and writes `out`, and returns the summary."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training starts, nothing can be lost.
    transport = MpiTransport(join_job(), _START_UP_SECONDS)
    run, is_chief = transport.loop.run, transport.rank == 0
    blueprint, dataset = _prepare_everywhere(transport, load_job, out)
    run(share_cores(transport))
    device = _bind(transport, blueprint)
    with device.current():
        carrier = _carrier(transport, device) if blueprint.job.uses_gpus else transport
    together(transport, lambda: run_folder.start(out, blueprint) if is_chief else None)

    transport.timeout = blueprint.job.train.timeout
    outcome = None
    with interruption.deferred() as interrupted:
        try:
            # The chief reports a NaN loss; every rank's warnings would only bury that.
            with ExitStack() as stack, device.current(), np.errstate(all="ignore"):
                desk = None
                if is_chief:
                    files = stack.enter_context(run_folder.streams(out, blueprint))
                    desk = Desk(files, stack.enter_context(display(blueprint)), interrupted)
                outcome = run(play(carrier, device, blueprint, dataset, desk))
                run(carrier.flush())
        except (HetpsError, OSError) as error:
            status = 2 if isinstance(error, InputError) else 1
            end_job(f"{blueprint.role_name(transport.rank)}: {error}", status)
        except MemoryError as error:
            end_job(
                f"{blueprint.role_name(transport.rank)}: {device.name} is out of memory ({error}). "
                "Lower batch_size or Nm, or cut the model over more devices."
            )
        except Exception as error:
            error.add_note(f"It was raised in {blueprint.role_name(transport.rank)}.")
            raise
        transport.timeout = max(transport.timeout, _START_UP_SECONDS)
        return together(transport, lambda: _conclude(out, blueprint, outcome) if outcome else None)


def simulate(job: Job, out: Path, hardware: Hardware, seed: int) -> dict[str, Any]:
    """The same ranks in this process, on a virtual clock. `seed` chooses the order of events."""
    blueprint, dataset = prepare(job)
    run_folder.start(out, blueprint)
    with run_folder.streams(out, blueprint) as files, np.errstate(all="ignore"):
        outcome, *_ = Simulation(job.ranks, hardware, seed).run(
            lambda rank: play(rank, HOST, blueprint, dataset, None if rank.rank else Desk(files))
        )
    assert outcome
    return run_folder.finish(out, blueprint, outcome, threads_in_use(), simulated=True)


def _bind(transport: MpiTransport, blueprint: Blueprint) -> Device:
    for rank, found in enumerate(transport.hosts):
        wanted = blueprint.device(rank).rpartition("/")[0].lower()
        if wanted and wanted.partition(".")[0] != found.lower().partition(".")[0]:
            raise InputError(
                f"{blueprint.role_name(rank)} belongs on {wanted}, but rank {rank} runs on "
                f"{found}; give the launcher the hosts in the order that --dry-run prints."
            )
    return bind(transport, blueprint.device(transport.rank).rpartition("/")[2])


def _carrier(transport: MpiTransport, device: Device) -> MpiTransport | GpuTransport:
    routes = survey(transport, device)
    for note in routes.fall_backs() if transport.rank == 0 else ():
        print(f"hetps: {note}.", file=sys.stderr, flush=True)
    return GpuTransport(transport, device, routes) if isinstance(device, Gpu) else transport


def _conclude(out: Path, blueprint: Blueprint, outcome: Outcome) -> dict[str, Any]:
    from hetps._report.page import render  # Matplotlib is slow to import.

    summary = run_folder.finish(out, blueprint, outcome, threads_in_use())
    page = render(out, blueprint.job, summary)
    (out / run_folder.REPORT).write_text(page, encoding="utf-8")
    return summary


def _prepare_everywhere(
    transport: MpiTransport, load_job: Callable[[], Job], out: Path
) -> tuple[Blueprint, Dataset | None]:
    def check() -> tuple[Blueprint, Dataset]:
        job = load_job()
        if job.ranks != transport.size:
            raise InputError(
                f"this job needs {count(job.ranks, 'rank')}: {_ranks_explained(job)}. It was "
                f"started with {transport.size}; launch it with -n {job.ranks}."
            )
        run_folder.check_unused(out)
        return prepare(job)

    checked = together(transport, lambda: check() if transport.rank == 0 else None)
    encoded = msgspec.json.encode(brief(checked[0].job, checked[1])) if checked else b""
    told = msgspec.json.decode(transport.loop.run(share(transport, encoded, bytes))[0], type=Brief)

    def follow() -> tuple[Blueprint, Dataset | None]:
        blueprint = Blueprint(told.job, told.model(), told.samples)
        dataset = feed.load(told.job) if needs_data(blueprint, transport.rank) else None
        if dataset and len(dataset.train) != told.samples:
            raise InputError(
                f"{dataset.train.samples.source} differs from rank 0's; copy it again."
            )
        return blueprint, dataset

    return together(transport, lambda: checked or follow())


def _ranks_explained(job: Job) -> str:
    stages = " + ".join(str(table.stages * table.count) for table in job.worker)
    return (
        f"{stages} for the stages of {count(len(job.workers), 'worker')}, "
        f"and {count(job.sync.servers or 0, 'server')}"
    )
