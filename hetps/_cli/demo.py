"""Train a small HetPipe job, audit it, and time all-reduce beside MPI's."""

import argparse
import shlex

from hetps._cli import options
from hetps._cli.doctor import describe_extension
from hetps._cli.init import TEMPLATES
from hetps._comm.transport.world import is_first_rank, launcher
from hetps._core.errors import InputError
from hetps._train.folder import default_name


def add(parser: options.Parser) -> None:
    parser.option("--out", "DIR", str, "a new folder for the run (default: runs/demo)")


def run(args: argparse.Namespace) -> int:
    out, job = args.out or str(default_name("demo")), str(TEMPLATES["digits"])
    train = ["train", job, "--out", out, *(_fit_to(given.size) if (given := launcher()) else ())]
    bench = shlex.split("bench all_reduce --impl hetps,mpi -b 8 -e 32M -f 16")
    steps = {
        "Train two pipelines of unequal speed under a staleness bound": train,
        "Audit what every minibatch saw": ["audit", out, "--replay"],
        "Time all-reduce beside MPI's": bench,
    }
    for number, (title, words) in enumerate(steps.items(), 1):
        if is_first_rank():
            shown = shlex.join("job.toml" if word == job else word for word in words)
            print(f"\n== {number}. {title}\n$ hetps {shown}", flush=True)
        if status := args.main(words):
            return int(status)
    if is_first_rank():
        print(f"\nIn this installation: {describe_extension()}.")
        print(f"Open {out}/report.html for the plots. `hetps init` writes this job to edit.")
    return 0


def _fit_to(ranks: int) -> list[str]:
    """Settings that spread the template's two workers over the ranks given."""
    if ranks < 3:
        raise InputError("the demo needs 3 ranks or more: two workers and a server.")
    depths = [min(3, ranks // 2), min(3, (ranks - 1) // 2)]
    settings = [f"worker.{n}.devices={['cpu'] * depth}" for n, depth in enumerate(depths)]
    settings.append(f"sync.servers={ranks - sum(depths)}")
    return [word for setting in settings for word in ("--set", setting)]
