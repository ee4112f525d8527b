"""Formats results as nccl-tests does, so that parsers of its table can read them."""

import statistics
from collections.abc import Iterator

from hetps._bench.results import BenchmarkResults, Row, Timing

_CALL_HEADS, _CALL_UNITS = ("i_min", "i_max", "i_p99", "i_cv%"), ("(us)", "(us)", "(us)", "(%)")
IMPLEMENTATION, ORDER = "# Implementation: ", "# Timing: "


def preamble(results: BenchmarkResults) -> Iterator[str]:
    yield f"# Collective test starting: {results.collective}"
    yield f"# hetps {results.versions['hetps']} on {results.mpi}; medians of alternating rounds"
    for rank, host in enumerate(results.hosts):
        device = results.devices[rank] if results.devices else "cpu"
        yield f"#  Rank {rank:>2} on {host} device {device}, through {results.transport}"
    if len(results.implementations) > 1:
        yield ORDER + ", ".join(results.implementations)
    for name, reason in results.missing.items():
        yield f"# Left out: {name}, since {reason}"


def heading(
    results: BenchmarkResults, implementation: str, each_call: bool = False, stamps: bool = False
) -> Iterator[str]:
    time = "cputime" if results.is_cputime else "time"
    heads = _cells(time, "algbw", "busbw", "#wrong", *_CALL_HEADS * each_call)
    units = _cells("(us)", "(GB/s)", "(GB/s)", "", *_CALL_UNITS * each_call)
    yield "#"
    yield IMPLEMENTATION + implementation
    yield f"# {'':<51}{'out-of-place':^{len(heads) + 1}} {'in-place':^{len(heads) + 1}}".rstrip()
    labels = f"{'size':>10} {'count':>13} {'type':>9} {'redop':>7} {'root':>7}"
    yield f"# {labels} {heads}  {heads}" + f"{'timestamp':>21}" * stamps
    yield f"# {'(B)':>10} {'(elements)':>13} {'':>25} {units}  {units}".rstrip()


def line(results: BenchmarkResults, row: Row) -> str:
    def cells(timing: Timing) -> str:
        figures = [timing.time_us, row.algbw(timing), results.busbw(row, timing)]
        if calls := timing.each_call:
            figures += [calls.min_us, calls.max_us, calls.p99_us, calls.cv_pct]
        words = [f"{each:.2f}" for each in figures]
        return _cells(*words[:3], "N/A" if timing.wrong is None else str(timing.wrong), *words[3:])

    labels = f"{row.size:>12} {row.count:>13} {row.type:>9} {row.op or 'none':>7} {row.root:>7}"
    return f"{labels} {'  '.join(map(cells, row.timings))}"


def _cells(*words: str) -> str:
    return " ".join(map(str.rjust, words, (9, 7, 7, 6, 9, 9, 9, 7)))


def footer(results: BenchmarkResults, implementation: str) -> Iterator[str]:
    wrong = results.count_wrong(implementation)
    yield f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}"
    yield f"# Avg bus bandwidth    : {results.average_busbw(implementation):g}"


def summary(results: BenchmarkResults) -> Iterator[str]:
    """A last table: speeds relative to MPI or else the last implementation, spreads, the limit."""
    names, tables = list(results.implementations), results.implementations
    baseline = "mpi" if "mpi" in names else names[-1]
    sizes = [row.size for row in tables[baseline]]
    columns = [["size (B)", "", *map(str, sizes), "geometric mean"]]
    for name in (name for name in names if name != baseline and not results.shares_gpus):
        for place, label in enumerate(("out of place", "in place")):
            pairs = zip(tables[name], tables[baseline], strict=True)
            speeds = [b.timings[place].time_us / a.timings[place].time_us for a, b in pairs]
            cells = (f"{speed:.2f}x" for speed in [*speeds, statistics.geometric_mean(speeds)])
            columns.append([f"{name}/{baseline}", label, *cells])
    for name in names:
        spreads = (f"{max(map(_spread, row.timings)):.0%}" for row in tables[name])
        columns.append([name, "spread", *spreads, ""])
    yield "#"
    yield "# Measured. A ratio above 1 is faster; spread is between the quartiles of the rounds."
    if results.shares_gpus:
        yield "# Ranks share a GPU, so the times say nothing of links, and are not compared."
    if limit := results.limit:
        yield f"# The limit is the algbw of {limit.what}."
        ours = [(row.algbw(row.out_of_place), limit.algbw[row.size]) for row in tables[names[0]]]
        columns.append(["limit", "GB/s", *(f"{most:.3g}" for _, most in ours), ""])
        columns.append([names[0], "of limit", *(f"{got / most:.0%}" for got, most in ours), ""])
    widths = [max(map(len, column)) for column in columns]
    for cells_ in zip(*columns, strict=True):
        yield f"# {'  '.join(map(str.rjust, cells_, widths))}".rstrip()


def _spread(timing: Timing) -> float:
    low, high = timing.quartiles_us or (0, 0)
    return (high - low) / timing.time_us
