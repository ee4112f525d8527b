"""Train the model of a job file."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hetps._api import folder
from hetps._api.prepare import prepare
from hetps._api.train import train
from hetps._cli import describe, progress
from hetps._cli.launch import launch
from hetps._errors import HetpsError
from hetps._job import file as job_file
from hetps._runtime.blueprint import Blueprint
from hetps._transport.world import is_first_rank, launcher


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", type=Path, metavar="JOB", help="a TOML file; `hetps init` writes one"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder for the run (default: under runs/)"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a key of the job, such as sync.D=2 or worker.0.slowdown=3",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check the job, and print its schedule, ranks and cuts",
    )


def run(args: argparse.Namespace) -> int:
    out = args.out or folder.fresh_name(args.job.stem)
    if args.dry_run:
        if is_first_rank():
            blueprint, _ = prepare(job_file.load(args.job, args.set))
            folder.check_unused(out)
            parts = (describe.overview, describe.schedule, describe.ranks)
            print(*("\n".join(part(blueprint)) for part in parts), sep="\n\n")
        return 0
    if not launcher():
        # Mistakes are caught here, where no launcher can add its own complaints.
        job = job_file.load(args.job, args.set)
        folder.check_unused(out)
        prepare(job)
        return launch(job.ranks, args.words)
    if summary := train(lambda: job_file.load(args.job, args.set), out, _display):
        print(
            _conclusion(summary),
            f"wrote {out}; its plots are in {out / folder.REPORT}",
            sep="\n",
            flush=True,
        )
        if summary["stopped"] == "interrupted":
            raise HetpsError(f"interrupted; the weights so far are in {out / folder.WEIGHTS}.")
    return 0


@contextmanager
def _display(blueprint: Blueprint) -> Iterator[progress.Show]:
    print(*describe.overview(blueprint), sep="\n", flush=True)
    with progress.display(blueprint) as show:
        yield show


def _conclusion(summary: dict[str, Any]) -> str:
    text = (
        "trained on {samples:,} samples in {seconds:.2f} s, "
        "{samples_per_second:,.0f} samples/s ({timing})"
    )
    if summary["stopped"] not in ("completed", "interrupted"):
        text += "; stopped at {stopped}"
    if "test_accuracy" in summary:
        text += "; test accuracy {test_accuracy:.2%}"
    elif "test_loss" in summary:
        text += "; test loss {test_loss:.4f}"
    return text.format_map(summary)
