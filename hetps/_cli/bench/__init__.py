"""Time a collective, with the flags and the table of nccl-tests; survey the links; or tune."""

import argparse
import os
import runpy
from pathlib import Path

from hetps._bench.reading import known_collective
from hetps._bench.workload import NAMES
from hetps._cli.bench import cases, collective, links, tune
from hetps._cli.values import rate, size, whole_number
from hetps._comm.communicator import init
from hetps._comm.transport.routes import bind
from hetps._comm.transport.world import end_job, is_first_rank, launcher
from hetps._core.errors import InputError, suggest
from hetps._launch.launcher import launch

_SUBJECTS = (*NAMES, "links")


def _subject(word: str) -> str:
    if name := "links" if word == "links" else known_collective(word):
        return name
    raise argparse.ArgumentTypeError(f"there is no {word!r}. {suggest(word, _SUBJECTS)}")


def add(parser: argparse.ArgumentParser) -> None:
    flag, positive, natural = parser.add_argument, whole_number(1), whole_number(0)
    flag("collective", nargs="?", type=_subject, metavar="COLLECTIVE", help=", ".join(_SUBJECTS))
    usual = "(default: hetps and its peer)"
    flag("--impl", metavar="A,B", help=f"hetps, mpi, nccl or an algorithm {usual}")
    flag("--load", type=Path, metavar="FILE", help="a Python file that registers algorithms")
    flag("--device", choices=["cpu", "cuda"], default="cpu")
    flag("--ranks", type=positive, metavar="N", help="how many to start (default: 2)")
    flag("--json", type=Path, metavar="FILE", help="also write the results there")
    flag("--tune", action="store_true", help="find and save the best algorithms for these ranks")
    flag("--min-busbw", type=rate, metavar="RATE", help="exit with 1 if the average is below it")
    flag("--expect", type=rate, metavar="RATE", help="for links: exit with 1 if one is below it")

    flag = parser.add_argument_group("as in nccl-tests").add_argument
    flag("-b", "--minbytes", type=size, metavar="SIZE", help="smallest size (default: 8)")
    flag("-e", "--maxbytes", type=size, metavar="SIZE", help="largest size (default: 32M)")
    flag("-i", "--stepbytes", type=size, metavar="SIZE", help="add this to each size")
    flag("-f", "--stepfactor", type=positive, metavar="N", help="or multiply it (default: 4)")
    flag("-n", "--iters", type=positive, metavar="N", help="calls per timing (default: up to 20)")
    flag("-m", "--agg_iters", type=positive, default=1, metavar="N", help="multiplies -n")
    flag("-w", "--warmup_iters", type=natural, metavar="N", help="(default: up to 5)")
    flag("-o", "--op", choices=[*cases.OPS, "all"], default="sum")
    flag("-d", "--datatype", choices=[*cases.TYPES, "all"], default="float")
    flag("-r", "--root", default="0", metavar="RANK|all")
    flag("-c", "--check", type=natural, default=1, metavar="0|1", help="verify the results")
    flag("-a", "--average", type=int, choices=range(4), default=1, help="rank 0's, mean, min, max")
    flag("-z", "--blocking", type=natural, metavar="0|1", help="wait for the GPU after each call")
    flag("-T", "--timeout", type=positive, default=300, metavar="SECONDS", help="(default: 300)")
    flag("-g", "--ngpus", type=positive, default=1, metavar="1")
    flag("-t", "--nthreads", type=positive, default=1, metavar="1")


def run(args: argparse.Namespace) -> int:
    started = launcher()
    ranks = started.size if started else args.ranks or 2
    if args.ranks not in (None, ranks):
        raise InputError(f"--ranks is {args.ranks}, but {ranks} were started; leave it out.")
    if (devices := args.ngpus * args.nthreads) > 1:
        total = devices * (ranks if started else args.ranks or 1)
        raise InputError(f"a rank has one device. Leave out -g and -t, and start {total} ranks.")
    if not args.tune and not args.collective:
        raise InputError(f"name what to time, or give --tune. Choose from: {', '.join(_SUBJECTS)}.")
    if args.load:
        if not args.load.is_file():
            raise InputError(f"--load: {args.load} does not exist.")
        runpy.run_path(str(args.load))
    mode = tune if args.tune else links if args.collective == "links" else collective
    if args.expect is not None and mode is not links:
        raise InputError("--expect is for `bench links`; for a collective use --min-busbw.")
    if args.min_busbw is not None and mode is not collective:
        raise InputError("--min-busbw is for timing a collective; for links use --expect.")
    mode.check(args, ranks)
    if not started:
        _check_writable(args.json)
        return launch(ranks, args.words)
    comm = init(timeout=args.timeout)
    comm._dispatcher.together(lambda: _check_writable(args.json) if is_first_rank() else None)
    device = bind(comm._dispatcher.transport, args.device)
    if args.device == "cuda":
        comm._dispatcher.use_gpu(device)
    with device.current():
        try:
            mode.run(args, comm, device)
        except MemoryError as error:
            end_job(f"{device.name} is out of memory ({error}); lower -e.")
    return 0


def _check_writable(path: Path | None) -> None:
    """Before the benchmark, so that its results are not lost afterwards."""
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise InputError(f"cannot write {path}; name a file in a folder that exists.")
