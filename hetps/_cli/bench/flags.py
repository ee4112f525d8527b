"""The flags of nccl-tests, and what the flags of `hetps bench` come to."""

import argparse
import os
import statistics
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path

from hetps._bench.gates import Gates
from hetps._bench.measure import TimingSettings
from hetps._cli.bench import cases
from hetps._cli.values import rate, size, whole_number
from hetps._core.errors import InputError, suggest

GATES = ("min_busbw", "min_peak_busbw", "max_latency")
FOR_COLLECTIVES = (
    "run_cycles",
    "output_file",
    "report_cputime",
    "report_timestamps",
    "unalign",
    "per_iter_timing",
    "per_iter_skip",
)

_AVERAGES: list[Callable[[list[float]], float]] = [itemgetter(0), statistics.fmean, min, max]
_NCCL_ONLY = {  # With their defaults.
    ("-p", "--parallel_init"): (0, "a rank has one thread"),
    ("-y", "--stream_null"): (0, "calls run on the current stream"),
    ("-G", "--cudagraph"): (0, "the ranks agree on each call, which a CUDA graph cannot capture"),
    ("-R", "--local_register"): (0, "hetps registers no buffers with NCCL"),
    ("-x", "--cta_policy"): (0, "that is a setting of NCCL's kernels"),
    ("-D", "--device_implementation"): (0, "those kernels are nccl-tests' own"),
    ("-V", "--device_cta_count"): (16, "those kernels are nccl-tests' own"),
    ("-M", "--memory"): (0, "hetps bench does not report GPU memory"),
}


def add_nccl_tests(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("as in nccl-tests").add_argument
    positive, natural = whole_number(1), whole_number(0)
    flag("-b", "--minbytes", type=size, metavar="SIZE", help="smallest size (default: 8)")
    flag("-e", "--maxbytes", type=size, metavar="SIZE", help="largest size (default: 32M)")
    flag("-i", "--stepbytes", type=size, metavar="SIZE", help="add this to each size")
    flag("-f", "--stepfactor", type=positive, metavar="N", help="or multiply it (default: 4)")
    flag("-n", "--iters", type=positive, metavar="N", help="calls per timing (default: up to 20)")
    flag("-m", "--agg_iters", type=positive, default=1, metavar="N", help="multiplies -n")
    flag("-w", "--warmup_iters", type=natural, metavar="N", help="(default: up to 5)")
    flag("-N", "--run_cycles", type=natural, metavar="N", help="repeat all sizes; 0 is for ever")
    flag("-o", "--op", choices=[*cases.OPS, "all"], default="sum")
    flag("-d", "--datatype", choices=[*cases.TYPES, "all"], default="float")
    flag("-r", "--root", default="0", metavar="RANK|all")
    flag("-c", "--check", type=natural, default=1, metavar="0|1", help="verify the results")
    flag("-a", "--average", type=int, choices=range(4), default=1, help="rank 0's, mean, min, max")
    flag("-z", "--blocking", type=natural, metavar="0|1", help="wait for the GPU after each call")
    flag("-u", "--unalign", type=natural, metavar="N", help="start the buffers N elements in")
    flag("-C", "--report_cputime", type=natural, metavar="0|1", help="do not wait for the GPU")
    flag("-S", "--report_timestamps", type=natural, metavar="0|1", help="add each row's time")
    flag("-I", "--per_iter_timing", type=natural, metavar="0|1", help="also time each call alone")
    flag("-K", "--per_iter_skip", type=natural, metavar="N", help="with -I: leave out the first N")
    flag("-J", "--output_file", type=Path, metavar="FILE", help="write nccl-tests' JSON")
    flag("-T", "--timeout", type=natural, metavar="SECONDS", help="(default, and for 0: 300)")
    flag("-g", "--ngpus", type=positive, default=1, metavar="1")
    flag("-t", "--nthreads", type=positive, default=1, metavar="1")
    for names, (default, _) in _NCCL_ONLY.items():
        flag(*names, type=int, default=default, metavar=str(default), help="no other value")


def check(args: argparse.Namespace) -> None:
    for (short, long), (default, reason) in _NCCL_ONLY.items():
        if getattr(args, long[2:]) != default:
            raise InputError(f"{short} ({long}) can only be {default}, since {reason}.")
    if args.per_iter_skip and (
        not args.per_iter_timing or args.per_iter_skip >= (args.iters or 20)
    ):
        raise InputError("-K needs -I 1, and must be below -n.")
    for name in ("NCCL_TESTS_SPLIT", "NCCL_TESTS_SPLIT_MASK"):
        if args.shim and os.environ.get(name, "0x0") not in ("0", "0x0", ""):
            raise InputError(f"{name} is not supported; unset it, and start a job for each group.")


def take_defaults_of_nccl_tests(args: argparse.Namespace) -> None:
    """For a shim: one table, of 32M unless the flags say otherwise."""
    args.impl, args.stepfactor = args.impl or "hetps", args.stepfactor or 1
    args.minbytes, args.maxbytes = (
        32 << 20 if n is None else n for n in (args.minbytes, args.maxbytes)
    )
    if least := os.environ.get("NCCL_TESTS_MIN_BW"):
        try:
            args.min_busbw = 0.9 * rate(least)
        except argparse.ArgumentTypeError as error:
            raise InputError(f"NCCL_TESTS_MIN_BW: {error}.") from None


def implementations(args: argparse.Namespace, usual: str, known: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in (args.impl or usual).split(",")))
    for name in (name for name in names if name not in known):
        raise InputError(f"--impl: {args.collective} has no {name!r}. {suggest(name, known)}")
    return names


def timing(args: argparse.Namespace) -> TimingSettings:
    iterations = (args.iters or 20) * args.agg_iters if args.agg_iters > 1 else args.iters
    return TimingSettings(
        iterations,
        args.warmup_iters,
        bool(args.check),
        _AVERAGES[args.average],
        blocking=bool(args.blocking),
        is_cputime=bool(args.report_cputime),
        skipped_calls=(args.per_iter_skip or 0) if args.per_iter_timing else None,
    )


def gates(args: argparse.Namespace) -> Gates:
    return Gates(*(getattr(args, name) for name in GATES))
