"""Put two benchmark results side by side: hetps's JSON, or the text of nccl-tests or OSU."""

import argparse
import statistics
from pathlib import Path

from hetps._bench import comparison, reading
from hetps._cli.values import percentage
from hetps._comm.transport.world import is_first_rank
from hetps._core.errors import HetpsError, count


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, metavar="A", help="the baseline")
    parser.add_argument("second", type=Path, metavar="B")
    parser.add_argument(
        "--impl",
        default="",
        metavar="X[,Y]",
        help="the table to take from A, and from B (default: hetps, or the first)",
    )
    parser.add_argument(
        "--tolerance",
        type=percentage,
        metavar="PERCENT",
        help="exit with 1 if B takes that much longer than A at any size",
    )


def run(args: argparse.Namespace) -> int:
    if not is_first_rank():
        return 0
    first, second, wanted = (
        reading.read(args.first),
        reading.read(args.second),
        args.impl.split(","),
    )
    a, b = comparison.choose(first, wanted[0]), comparison.choose(second, wanted[-1])
    pairs = comparison.pairs(first, a, second, b)
    print(f"# A: {a} in {args.first}\n# B: {b} in {args.second}")
    if first.ranks and second.ranks and first.ranks != second.ranks:
        print(f"# Note: A ran on {count(first.ranks, 'rank')} and B on {second.ranks}.")
    heads = f"{'A (us)':>12} {'B (us)':>12} {'A (GB/s)':>9} {'B (GB/s)':>9}"
    print(f"# {'size (B)':>12} {'':>14} {heads}  B's speed")
    misses = 0
    for pair in pairs:
        times = (pair.before_us, pair.after_us)
        slower = args.tolerance is not None and 100 * (1 / pair.speed - 1) > args.tolerance + 1e-9
        misses += slower
        cells = [f"{t:>12.2f}" for t in times] + [f"{pair.size / t / 1e3:>9.2f}" for t in times]
        print(
            f"{pair.size:>14} {pair.label:>14}",
            *cells,
            f"{pair.speed:>9.2f}x" + "  SLOWER" * slower,
        )
    mean = statistics.geometric_mean(pair.speed for pair in pairs)
    print(
        f"# B is {mean:.2f}x as fast as A: the geometric mean of {count(len(pairs), 'size')}",
        flush=True,
    )
    if misses:
        raise HetpsError(
            f"B takes over {args.tolerance:g}% longer than A at {count(misses, 'size')}."
        )
    return 0
