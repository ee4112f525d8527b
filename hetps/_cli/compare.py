"""Put two benchmark results side by side: hetps's JSON, or the text of nccl-tests or OSU."""

import argparse
import statistics
from pathlib import Path

from hetps._bench import comparison, reading
from hetps._cli import options
from hetps._cli.values import percentage
from hetps._core.errors import HetpsError, count


def add(parser: options.Parser) -> None:
    parser.option("first", "A", Path, "the baseline")
    parser.add_argument("second", type=Path, metavar="B")
    table = "the table to take from A, and from B (default: hetps, or the first)"
    parser.option("--impl", "X[,Y]", str, table, default="")
    slower = "exit with 1 if B takes that much longer than A at any size"
    parser.option("--tolerance", "PERCENT", percentage, slower)


def run(args: argparse.Namespace) -> int:
    first, second = reading.read(args.first), reading.read(args.second)
    wanted = args.impl.split(",")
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
        speed = f"{pair.speed:>9.2f}x" + "  SLOWER" * slower
        print(f"{pair.size:>14} {pair.label:>14}", *cells, speed)
    mean = statistics.geometric_mean(pair.speed for pair in pairs)
    sizes = count(len(pairs), "size")
    print(f"# B is {mean:.2f}x as fast as A: the geometric mean of {sizes}", flush=True)
    if misses:
        sizes = count(misses, "size")
        raise HetpsError(f"B takes over {args.tolerance:g}% longer than A at {sizes}.")
    return 0
