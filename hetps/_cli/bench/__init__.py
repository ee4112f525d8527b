"""Time a collective as nccl-tests does, or the OSU staples; test links or a cluster; or tune."""

import argparse
import os
import runpy
from pathlib import Path
from types import ModuleType

from hetps._bench.microbenchmarks import MICROBENCHMARKS
from hetps._bench.names import known_benchmark
from hetps._bench.workload import NAMES
from hetps._cli import options
from hetps._cli.bench import accept, collective, flags, links, microbenchmark, shims, tune
from hetps._cli.values import number, percentage, rate, whole_number
from hetps._comm.communicator import init
from hetps._comm.transport.routes import bind
from hetps._comm.transport.world import end_job, is_first_rank, launcher
from hetps._core.errors import InputError, suggest
from hetps._launch.launcher import launch

_MODES: dict[str, ModuleType] = {
    **dict.fromkeys(NAMES, collective),
    **dict.fromkeys(MICROBENCHMARKS, microbenchmark),
    "links": links,
    "accept": accept,
}
_USERS = {collective: "a collective", links: "links", accept: "accept"}


def _subject(word: str) -> str:
    if name := word if word in _MODES else known_benchmark(word):
        return name
    raise argparse.ArgumentTypeError(f"there is no {word!r}. {suggest(word, _MODES)}")


def add(parser: options.Parser) -> None:
    flag = parser.add_argument
    flag("collective", nargs="?", type=_subject, metavar="COLLECTIVE", help=", ".join(_MODES))
    usual = "(default: hetps and its peer)"
    flag("--impl", metavar="A,B", help=f"hetps, mpi, nccl or an algorithm {usual}")
    flag("--load", type=Path, metavar="FILE", help="a Python file that registers algorithms")
    flag("--device", choices=["cpu", "cuda"], default="cpu")
    flag("--ranks", type=whole_number(1), metavar="N", help="how many to start (default: 2)")
    flag("--json", type=Path, metavar="FILE", help="also write the results there")
    flag("--tune", action="store_true", help="find and save the best algorithms for these ranks")
    flag("--install-shims", type=Path, metavar="DIR", help="write all_reduce_perf and its siblings")
    flag("--shim", action="store_true", help=argparse.SUPPRESS)

    flag = parser.add_argument_group("gates, which exit with 1 on a miss").add_argument
    flag("--min-busbw", type=rate, metavar="RATE", help="the average over the sizes")
    flag("--min-peak-busbw", type=rate, metavar="RATE", help="the best over the sizes")
    flag("--max-latency", type=number, metavar="US", help="the time at the smallest size")
    flag("--expect", type=rate, metavar="RATE", help="for links and accept: each link's least")

    flag = parser.add_argument_group("for accept").add_argument
    flag("--minutes", type=number, metavar="M", help="end with a soak that long")
    flag("--baseline", type=Path, metavar="FILE", help="an earlier accept.json, to do as well as")
    flag("--tolerance", type=percentage, metavar="PERCENT", help="against it (default: 30)")
    flag("--out", type=Path, metavar="DIR", help="(default: a new folder under runs/)")
    flags.add_nccl_tests(parser)


def run(args: argparse.Namespace) -> int:
    if args.install_shims:
        if is_first_rank():
            shims.install(args.install_shims, args.device)
        return 0
    if not args.tune and not args.collective:
        raise InputError(f"name what to time, or give --tune. Choose from: {', '.join(_MODES)}.")
    if args.shim:
        flags.take_defaults_of_nccl_tests(args)
    ranks, mode = _ranks(args), tune if args.tune else _MODES[args.collective]
    if args.load:
        if not args.load.is_file():
            raise InputError(f"--load: {args.load} does not exist.")
        runpy.run_path(str(args.load))
    _check_flags(args, mode)
    mode.check(args, ranks)

    def check_files() -> None:
        """Before the benchmark, so that its results are not lost afterwards."""
        for path in filter(None, (args.json, args.output_file)):
            if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
                raise InputError(f"cannot write {path}; name a file in a folder that exists.")
        if mode is accept:
            accept.check_files(args)

    if not launcher():
        check_files()
        return launch(ranks, [*args.words, *["-g1", "-t1"] * args.shim])
    comm = init(timeout=args.timeout or 300)
    comm._dispatcher.together(lambda: check_files() if is_first_rank() else None)
    device = bind(comm._dispatcher.transport, args.device)
    if args.device == "cuda":
        comm._dispatcher.use_gpu(device)
    with device.current():
        try:
            mode.run(args, comm, device)
        except MemoryError as error:
            end_job(f"{device.name} is out of memory ({error}); lower -e.")
    return 0


def _ranks(args: argparse.Namespace) -> int:
    started, devices = launcher(), args.ngpus * args.nthreads
    if args.shim and not started:  # As nccl-tests drives that many GPUs from one process.
        return int(args.ranks or devices)
    ranks = started.size if started else args.ranks or 2
    if args.ranks not in (None, ranks):
        raise InputError(f"--ranks is {args.ranks}, but {ranks} were started; leave it out.")
    if devices > 1:
        total = devices * (ranks if started else args.ranks or 1)
        raise InputError(f"a rank has one device. Leave out -g and -t, and start {total} ranks.")
    return int(ranks)


def _check_flags(args: argparse.Namespace, mode: ModuleType) -> None:
    flags.check(args)
    for name in (name for each in _USERS for name in each.OWN_FLAGS if name not in mode.OWN_FLAGS):
        if getattr(args, name) is not None:
            users = " and ".join(words for each, words in _USERS.items() if name in each.OWN_FLAGS)
            spelt = name if name in flags.FOR_COLLECTIVES else name.replace("_", "-")
            advice = "for a collective use --min-busbw" if name == "expect" else "leave it out"
            raise InputError(f"--{spelt} is for {users}; {advice}.")
