"""Train the model of a job file."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hetps._api import folder
from hetps._api.prepare import prepare
from hetps._api.simulate import rehearse, simulate
from hetps._api.train import train
from hetps._cli import describe, options, progress
from hetps._cli.launch import launch
from hetps._errors import HetpsError, InputError
from hetps._job import file as job_file
from hetps._runtime.blueprint import Blueprint
from hetps._transport.world import is_first_rank, launcher


def add(parser: argparse.ArgumentParser) -> None:
    options.add_job(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder for the run (default: under runs/)"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check the job, and print its schedule, ranks and cuts",
    )
    options.add_simulation(parser)


def run(args: argparse.Namespace) -> int:
    out = args.out or folder.fresh_name(args.job.stem)
    if args.cluster and not (args.simulate or args.timing_only or args.dry_run):
        raise InputError("--cluster is for --simulate; a real run uses the ranks that it is given.")
    if launcher() and not args.dry_run and not options.simulates(args):
        return _conclude(train(lambda: job_file.load(args.job, args.set), out, _display), out)
    if not is_first_rank():
        return 0
    # Mistakes are caught here, where no launcher can add its own complaints.
    job = job_file.load(args.job, args.set)
    folder.check_unused(out)
    rehearsal = None
    if options.simulates(args):
        rehearsal = rehearse(job, options.cluster(args), args.timing_only)
    blueprint = rehearsal.blueprint if rehearsal else prepare(job)[0]
    if args.dry_run:
        parts = (describe.overview, describe.schedule, describe.ranks)
        print(*("\n".join(part(blueprint)) for part in parts), sep="\n\n")
        return 0
    if not rehearsal:
        del blueprint  # The ranks need the memory.
        return launch(job.ranks, args.words)
    summary = simulate(rehearsal, out, _display)
    folder.write_report(out, blueprint, summary)
    return _conclude(summary, out)


def _conclude(summary: dict[str, Any] | None, out: Path) -> int:
    if summary:
        wrote = f"wrote {out}; its plots are in {out / folder.REPORT}"
        print(describe.result(summary), wrote, sep="\n", flush=True)
        if summary["stopped"] == "interrupted":
            raise HetpsError(f"interrupted; the weights so far are in {out / folder.WEIGHTS}.")
    return 0


@contextmanager
def _display(blueprint: Blueprint) -> Iterator[progress.Show]:
    print(*describe.overview(blueprint), sep="\n", flush=True)
    with progress.display(blueprint) as show:
        yield show
