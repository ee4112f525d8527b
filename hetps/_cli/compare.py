"""Put two benchmark results side by side: hetps's, nccl-tests', OSU's or IMB's."""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

from hetps._bench import comparison, reading
from hetps._bench.acceptance import Figure, host_figures, overall_figures
from hetps._bench.gates import is_slower
from hetps._bench.reading import Stored
from hetps._bench.results import BenchmarkResults
from hetps._cli import describe, options
from hetps._cli.values import percentage
from hetps._core.errors import HetpsError, InputError, count


def add(parser: options.Parser) -> None:
    parser.option("first", "A", Path, "the baseline")
    parser.add_argument("second", type=Path, metavar="B")
    table = "the table to take from A, and from B (default: hetps, or the first)"
    parser.option("--impl", "X[,Y]", str, table, default="")
    slower = "exit with 1 if B takes that much longer than A at any size"
    parser.option("--tolerance", "PERCENT", percentage, slower)


def run(args: argparse.Namespace) -> int:
    first, second = reading.read(args.first), reading.read(args.second)
    if first.links and second.links:
        failures = [*_compare_clusters(args, first, second)]
    else:
        matches = comparison.matches(first.benchmarks, second.benchmarks)
        failures = [text for a, b in matches for text in _compare_sizes(args, a, b)]
    if failures:
        raise HetpsError("; ".join(dict.fromkeys(failures)) + ".")
    return 0


def _compare_sizes(
    args: argparse.Namespace, first: BenchmarkResults, second: BenchmarkResults
) -> Iterator[str]:
    """Prints the table, and yields the reasons to fail."""
    wanted = args.impl.split(",")
    a, b = comparison.choose(first, wanted[0]), comparison.choose(second, wanted[-1])
    if first.is_cputime != second.is_cputime:
        raise InputError("one file times only the queueing of calls, by -C 1; run both alike.")
    pairs = comparison.pairs(first, a, second, b)
    print(f"# {first.collective or second.collective or 'A collective'}")
    print(f"# A: {a} in {args.first}\n# B: {b} in {args.second}")
    if first.ranks and second.ranks and first.ranks != second.ranks:
        print(f"# Note: A ran on {count(first.ranks, 'rank')} and B on {second.ranks}.")
    for path, results, table in ((args.first, first, a), (args.second, second, b)):
        if wrong := results.count_wrong(table):
            yield f"{path} has wrong results: {count(wrong, 'element')}"
        if results.is_cut_off:
            print(f"# Note: {(text := f'{path} is cut off before the end of its table')}.")
            yield from [text] * (args.tolerance is not None)
    heads = f"{'A (us)':>12} {'B (us)':>12} {'A (GB/s)':>9} {'B (GB/s)':>9}"
    print(f"# {'size (B)':>12} {'':>14} {heads}  B's speed")
    for pair in pairs:
        times = (pair.before_us, pair.after_us)
        cells = [f"{t:>12.2f}" for t in times] + [f"{pair.size / t / 1e3:>9.2f}" for t in times]
        print(f"{pair.size:>14} {pair.label:>14}", *cells, f"{_speed(args, pair.speed):>10}")
    mean = statistics.geometric_mean(pair.speed for pair in pairs)
    sizes = count(len(pairs), "size")
    print(f"# B is {mean:.2f}x as fast as A: the geometric mean of {sizes}", flush=True)
    if misses := sum(is_slower(pair.speed, args.tolerance) for pair in pairs):
        yield f"B takes over {args.tolerance:g}% longer than A at {count(misses, 'size')}"


def _compare_clusters(args: argparse.Namespace, first: Stored, second: Stored) -> Iterator[str]:
    def figures(stored: Stored) -> dict[str, Figure]:
        assert stored.links
        return overall_figures(stored.links, stored.acceptance) | host_figures(stored.links)

    if args.impl:
        raise InputError("surveys of links have no tables to choose from; leave out --impl.")
    before, after = figures(first), figures(second)
    speeds = {name: after[name].speed_against(before[name]) for name in after if name in before}
    if not speeds:
        raise InputError("the two have no kind of link in common; run both on like hosts.")
    rows = ((name, before[name], after[name], _speed(args, n)) for name, n in speeds.items())
    print(f"# A: {args.first}\n# B: {args.second}")
    print(*describe.table([("figure", "A", "B", "B's speed"), *rows]), sep="\n", flush=True)
    for path, stored in ((args.first, first), (args.second, second)):
        counts = [each.count_wrong(n) for each in stored.benchmarks for n in each.implementations]
        soak = stored.acceptance and stored.acceptance.soak
        if any(counts) or (soak and any(soak.wrong)):
            yield f"{path} has wrong results"
    if misses := sum(is_slower(speed, args.tolerance) for speed in speeds.values()):
        yield f"B is over {args.tolerance:g}% worse than A in {count(misses, 'figure')}"


def _speed(args: argparse.Namespace, speed: float) -> str:
    return f"{speed:9.2f}x" + "  SLOWER" * is_slower(speed, args.tolerance)
