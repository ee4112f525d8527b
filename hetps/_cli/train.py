"""Train the model of a job file."""

import argparse
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hetps._cli import describe, options, progress, restarts, values
from hetps._comm.transport.world import is_first_rank, launcher
from hetps._core.errors import HetpsError, InputError, warn
from hetps._formats.job import Job
from hetps._launch.run import train
from hetps._report import render_run
from hetps._train import folder, job_file
from hetps._train.checkpoint.store import WEIGHTS
from hetps._train.data_checks import check_test_data
from hetps._train.origin import Origin
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.prepare import prepare
from hetps._train.simulate import prepare_simulation, simulate


def add(parser: options.Parser) -> None:
    options.add_job(parser)
    out = "the run's folder (default: a new one under runs/; to resume, this job file's latest)"
    parser.option("--out", "DIR", Path, out)
    parser.switch("--dry-run", "check the job, and print its schedule, ranks and cuts")
    resume = "go on from the folder's latest checkpoint, if it has one; the layout may differ"
    parser.switch("--resume", resume)
    again = "after a crash, resume on the hosts that are left, up to N times"
    parser.option("--restarts", "N", values.whole_number(0), again, default=0)
    starts = "start the ranks with this, such as 'mpirun --hostfile {hosts}' (default: mpiexec)"
    parser.option("--launcher", "COMMAND", shlex.split, starts)
    options.add_simulation(parser)


def run(args: argparse.Namespace) -> int:
    origin, load_file = Origin(args.job, args.set), cache(lambda: job_file.load(args.job, args.set))
    seeks = args.resume and not args.out and is_first_rank()
    latest = origin.latest_run(load_file) if seeks else None
    out = args.out or latest or origin.new_folder()

    def load() -> Job:
        job = load_file()
        if seeks and not latest:
            _note_no_run(origin)
        return job

    _check_options(args)
    run_folder = folder.RunFolder(out, args.resume, origin.encode(out), render_run)
    if launcher() and not args.dry_run and not _simulates(args):
        return _conclude(train(load, run_folder, _display), out)
    if not is_first_rank():
        return 0
    # Mistakes are caught here, where no launcher can add its own complaints.
    job = load()
    if not args.resume:
        folder.check_unused(out)
    if _simulates(args) and not args.dry_run:
        with run_folder:
            cluster, resumed = options.cluster(args), run_folder.inspect()
            prepared = prepare_simulation(job, cluster, args.timing_only, resumed)
            summary = simulate(prepared, run_folder, _display)
        return _conclude(summary, out)
    if job.model.pretrained and not args.dry_run:  # Loading it twice would take too long.
        return restarts.launch(job, args, out)
    if not args.dry_run:
        # Rank 0 does the costly check itself, and alone knows whether a checkpoint replaces init.
        model = replace(job.model, init=None if args.resume else job.model.init)
        prepare(replace(job, model=model), verifies=False)
        return restarts.launch(job, args, out)
    plan, dataset = prepare(job, options.cluster(args), args.timing_only)
    if not args.timing_only:
        check_test_data(plan, dataset)
    parts = (describe.overview, describe.schedule, describe.ranks)
    print(*("\n".join(part(plan)) for part in parts), sep="\n\n")
    return 0


def _note_no_run(origin: Origin) -> None:
    if unmarked := origin.unmarked_runs():
        raise InputError(
            f"{unmarked[0]} does not say which job file it came from, and its job differs from "
            f"{origin.file}. To go on with it, add --out {unmarked[0]}; for a new run, leave out "
            "--resume."
        )
    if any(folder.RUNS.glob("*")):
        warn(f"none of the runs in {folder.located(folder.RUNS)} is of {origin.file}")


def _check_options(args: argparse.Namespace) -> None:
    if args.resume and args.timing_only:
        raise InputError("a timing-only run has no checkpoints; remove --resume.")
    if args.cluster and not (args.simulate or args.timing_only or args.dry_run or args.launcher):
        raise InputError("--cluster is for --simulate; a real run uses the ranks that it is given.")
    if (args.restarts or args.launcher) and (_simulates(args) or launcher()):
        raise InputError(
            "--restarts and --launcher are for ranks that hetps starts itself. Under mpirun or "
            "srun, run the command again with --resume instead, or give that command as --launcher."
        )


def _simulates(args: argparse.Namespace) -> bool:
    return bool(args.simulate or args.timing_only)


def _conclude(summary: dict[str, Any] | None, out: Path) -> int:
    if summary:
        wrote = f"wrote {out}; its plots are in {out / folder.REPORT}"
        print(describe.result(summary), wrote, sep="\n", flush=True)
        if summary["stopped"] == "interrupted":
            step = summary.get("checkpoint")
            raise HetpsError(
                f"interrupted; the weights so far are in {out / WEIGHTS}"
                + ("." if step is None else f", and --resume goes on from step {step}.")
            )
    return 0


@contextmanager
def _display(plan: ExecutionPlan) -> Iterator[progress.Show]:
    print(*describe.overview(plan), sep="\n", flush=True)
    with progress.display(plan) as show:
        yield show
