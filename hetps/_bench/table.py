"""Results in the table of nccl-tests, so that parsers of that table read them."""

import statistics
from collections.abc import Iterator, Sequence

from hetps._bench.measure import Row, Timing

TYPE_NAMES = {"float32": "float", "float64": "double", "float16": "half"}
OP_NAMES = {"mean": "avg"}

_TIMING_HEADS = f"{'time':>9} {'algbw':>7} {'busbw':>7} {'#wrong':>6}"
_TIMING_UNITS = f"{'(us)':>9} {'(GB/s)':>7} {'(GB/s)':>7} {'':>6}"
HEADING = [
    f"# {'':<51}{'out-of-place':^33} {'in-place':^33}".rstrip(),
    f"# {'size':>10} {'count':>13} {'type':>9} {'redop':>7} {'root':>7} "
    f"{_TIMING_HEADS}  {_TIMING_HEADS}",
    f"# {'(B)':>10} {'(elements)':>13} {'':>25} {_TIMING_UNITS}  {_TIMING_UNITS}".rstrip(),
]


def _bandwidths(row: Row, timing: Timing, ranks: int) -> tuple[float, float]:
    algorithm = row.nbytes / timing.seconds / 1e9
    return algorithm, algorithm * 2 * (ranks - 1) / ranks


def line(row: Row, implementation: str, ranks: int) -> str:
    cells = []
    for timing in row.timings[implementation]:
        algorithm, bus = _bandwidths(row, timing, ranks)
        wrong = "N/A" if timing.wrong is None else timing.wrong
        cells.append(f"{timing.seconds * 1e6:>9.2f} {algorithm:>7.2f} {bus:>7.2f} {wrong:>6}")
    dtype, op = TYPE_NAMES.get(row.dtype.name, row.dtype.name), OP_NAMES.get(row.op, row.op)
    return f"{row.nbytes:>12} {row.count:>13} {dtype:>9} {op:>7} {-1:>7} {'  '.join(cells)}"


def footer(rows: Sequence[Row], implementation: str, ranks: int) -> Iterator[str]:
    timings = [(row, timing) for row in rows for timing in row.timings[implementation]]
    wrong = sum(timing.wrong or 0 for _, timing in timings)
    average = statistics.fmean(_bandwidths(row, timing, ranks)[1] for row, timing in timings)
    yield f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}"
    yield f"# Avg bus bandwidth    : {average:g}"


def ratios(rows: Sequence[Row], implementations: Sequence[str]) -> Iterator[str]:
    """How many times as fast as MPI, or else as the last one named, each of the others is."""
    baseline = "mpi" if "mpi" in implementations else implementations[-1]
    others = [name for name in implementations if name != baseline]
    speeds = [
        [
            theirs.seconds / ours.seconds
            for name in others
            for ours, theirs in zip(row.timings[name], row.timings[baseline], strict=True)
        ]
        for row in rows
    ]
    means = [statistics.geometric_mean(column) for column in zip(*speeds, strict=True)]
    yield f"# Speed as a ratio to {baseline}, measured; above 1 is faster"
    yield f"# {'size (B)':>14}" + "".join(f"{name:>14}{'in place':>10}" for name in others)
    for label, values in [
        *zip((r.nbytes for r in rows), speeds, strict=True),
        ("geometric mean", means),
    ]:
        cells = (f"{value:>{9 if n % 2 else 13}.2f}x" for n, value in enumerate(values))
        yield f"# {label:>14}" + "".join(cells)
