"""Time a collective, with the flags and the table of nccl-tests."""

import argparse
import itertools
import re
import statistics
from collections.abc import Callable, Iterator
from operator import itemgetter

from hetps import __version__
from hetps._bench import table
from hetps._bench.measure import IMPLEMENTATIONS, Row, Settings, check_supported, measure
from hetps._cli.launch import launch
from hetps._collectives.communicator import Communicator, init
from hetps._collectives.reductions import reduction
from hetps._devices import dtype_named
from hetps._errors import HetpsError, InputError, suggest
from hetps._transport.world import launcher, library_name

_TYPES = {
    name: name for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64", "bfloat16")
}
_TYPES |= {theirs: ours for ours, theirs in table.TYPE_NAMES.items()}
_OPS = {name: name for name in ("sum", "prod", "min", "max")} | {"avg": "mean"}
_AVERAGES: list[Callable[[list[float]], float]] = [itemgetter(0), statistics.fmean, min, max]


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([KMG]?)(?:I?B)?", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K, 16M or 1G")
    return int(float(match[1]) * 1024 ** " KMG".index(match[2] or " "))


def _from(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return whole_number


def _implementations(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    for name in set(names) - set(IMPLEMENTATIONS):
        raise argparse.ArgumentTypeError(f"there is no {name!r}. {suggest(name, IMPLEMENTATIONS)}")
    return names


def add(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("collective", choices=["all_reduce"], metavar="COLLECTIVE", help="all_reduce")
    flag(
        "--impl",
        type=_implementations,
        default="hetps,mpi",
        metavar="A,B",
        help=f"of {', '.join(IMPLEMENTATIONS)} (default: hetps,mpi)",
    )
    flag("--device", choices=["cpu"], default="cpu")
    flag("--ranks", type=_from(1), metavar="N", help="how many to start (default: 2)")
    flag("-b", "--minbytes", type=_size, metavar="SIZE", help="smallest size (default: 8)")
    flag("-e", "--maxbytes", type=_size, metavar="SIZE", help="largest size (default: 32M)")
    flag("-i", "--stepbytes", type=_size, metavar="SIZE", help="add this to each size")
    flag("-f", "--stepfactor", type=_from(2), metavar="N", help="or multiply it (default: 4)")
    flag("-n", "--iters", type=_from(1), default=20, metavar="N", help="calls per timing")
    flag("-w", "--warmup_iters", type=_from(0), default=5, metavar="N")
    flag("-o", "--op", choices=[*_OPS, "all"], default="sum")
    flag("-d", "--datatype", choices=[*_TYPES, "all"], default="float")
    flag("-c", "--check", type=_from(0), default=1, metavar="0|1", help="verify the results")
    flag(
        "-a",
        "--average",
        type=int,
        choices=range(4),
        default=1,
        help="of the ranks' times: rank 0's, mean (default), least, most",
    )
    flag("-g", "--ngpus", "-t", "--nthreads", type=_from(1), default=1, metavar="1")


def run(args: argparse.Namespace) -> int:
    cases, started = list(_cases(args)), launcher()
    if args.ngpus != 1:
        raise InputError(f"each rank has one device; use --ranks {args.ngpus} or mpirun instead.")
    if not started:
        return launch(args.ranks or 2, args.words)
    if args.ranks not in (None, started.size):
        raise InputError(f"--ranks is {args.ranks}, but {started.size} were started; leave it out.")
    comm, (first, *others) = init(), args.impl
    settings = Settings(
        args.impl, args.iters, args.warmup_iters, bool(args.check), _AVERAGES[args.average]
    )

    def say(*lines: str) -> None:
        if comm.rank == 0:
            print(*lines, sep="\n", flush=True)

    say(*_preamble(comm, args), "#", f"# Implementation: {first}", *table.HEADING)
    rows: list[Row] = []
    for count, dtype, op in cases:
        rows.append(measure(comm, settings, count, dtype_named(dtype), op))
        say(table.line(rows[-1], first, comm.size))
    say(*table.footer(rows, first, comm.size))
    for name in others:
        lines = (table.line(row, name, comm.size) for row in rows)
        say("#", f"# Implementation: {name}", *table.HEADING, *lines)
        say(*table.footer(rows, name, comm.size))
    if others:
        say("#", *table.ratios(rows, args.impl))
    if any(timing.wrong for row in rows for pair in row.timings.values() for timing in pair):
        raise HetpsError("some results were wrong; see the column #wrong.")
    return 0


def _preamble(comm: Communicator, args: argparse.Namespace) -> Iterator[str]:
    yield f"# hetps {__version__} {args.collective}, on {library_name()}"
    yield f"# medians of alternating rounds of {args.iters} calls; validation: {args.check}"
    for rank, host in enumerate(comm._transport.hosts):
        yield f"#  Rank {rank:>2} on {host} device cpu, through {comm._medium.description}"


def _sizes(args: argparse.Namespace) -> Iterator[int]:
    least = args.minbytes if args.minbytes is not None else min(8, args.maxbytes or 8)
    most = args.maxbytes if args.maxbytes is not None else max(32 << 20, least)
    if least > most:
        raise InputError(f"the smallest size, {least}, is above the largest, {most}.")
    size = least
    while size <= most:
        yield size
        adds = args.stepbytes and not args.stepfactor
        size = size + args.stepbytes if adds else max(1, size * (args.stepfactor or 4))


def _cases(args: argparse.Namespace) -> Iterator[tuple[int, str, str]]:
    dtypes = _TYPES.values() if args.datatype == "all" else [_TYPES[args.datatype]]
    ops = _OPS.values() if args.op == "all" else [_OPS[args.op]]
    problems = []
    for dtype, op in itertools.product(dtypes, ops):
        try:
            reduction(op, dtype_named(dtype))
            check_supported(args.impl, dtype_named(dtype), op)
        except HetpsError as problem:
            problems.append(problem)
        else:
            yield from ((size // dtype_named(dtype).itemsize, dtype, op) for size in _sizes(args))
    if len(problems) == len(dtypes) * len(ops):
        raise InputError(str(problems[0]))
