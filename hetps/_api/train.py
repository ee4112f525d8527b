"""Runs a job on the ranks that MPI gave."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hetps._api import folder as run_folder
from hetps._api import interruption
from hetps._api.cores import threads_in_use
from hetps._api.ranks import START_UP_SECONDS, get_ready
from hetps._devices import HOST
from hetps._errors import HetpsError, InputError
from hetps._job.spec import Job
from hetps._runtime.blueprint import Blueprint
from hetps._runtime.chief import Desk, Display, Outcome
from hetps._runtime.gauge import Gauge
from hetps._runtime.rank import play
from hetps._transport.channel import together
from hetps._transport.world import end_job


def train(load_job: Callable[[], Job], out: Path, display: Display) -> dict[str, Any] | None:
    """Call on every rank. Rank 0 alone reads the job and writes `out`, and returns the summary."""

    def load_if_there_is_room() -> Job:
        job = load_job()
        run_folder.check_unused(out)
        return job

    transport, carrier, device, blueprint, dataset = get_ready(load_if_there_is_room)
    run, is_chief = transport.loop.run, transport.rank == 0
    together(transport, lambda: run_folder.start(out, blueprint) if is_chief else None)

    transport.timeout = blueprint.job.train.timeout
    outcome, role = None, blueprint.job.role_name(transport.rank)
    with interruption.deferred() as interrupted:
        try:
            # The chief reports a NaN loss; every rank's warnings would only bury that.
            with ExitStack() as stack, device.current(), np.errstate(all="ignore"):
                desk = None
                if is_chief:
                    files = stack.enter_context(run_folder.streams(out, blueprint))
                    desk = Desk(files, stack.enter_context(display(blueprint)), interrupted)
                model = blueprint.model
                gauge = Gauge(
                    device,
                    sum(p.nbytes for p in model.parameters)
                    * (model.holds_weights and device is HOST),
                )
                outcome = run(play(carrier, device, blueprint, dataset, desk, gauge))
                run(carrier.flush())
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
        transport.timeout = max(transport.timeout, START_UP_SECONDS)
        return together(transport, lambda: _conclude(out, blueprint, outcome) if outcome else None)


def _conclude(out: Path, blueprint: Blueprint, outcome: Outcome) -> dict[str, Any]:
    summary = run_folder.finish(out, blueprint, outcome, threads_in_use())
    run_folder.write_report(out, blueprint, summary)
    return summary
