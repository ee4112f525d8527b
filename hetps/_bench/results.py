"""A benchmark's results, and their JSON file."""

import statistics
from pathlib import Path
from typing import Annotated

import msgspec

from hetps._core.errors import InputError

FORMAT = 1

LEAST_US, MOST_US = 1e-6, 1e15
"""Within these, no ratio of times overflows."""

Microseconds = Annotated[float, msgspec.Meta(ge=LEAST_US, le=MOST_US)]
Whole = Annotated[int, msgspec.Meta(ge=0, le=10**18)]


class CallTimes(msgspec.Struct):
    """The times of single calls, each the longest over the ranks. The keys are nccl-tests'."""

    skipped_iterations: int
    min_us: float
    max_us: float
    avg_us: float
    p50_us: float
    p95_us: float
    p99_us: float
    stdev_us: float
    cv_pct: float
    times_us: list[float]


class Timing(msgspec.Struct):
    """The time of one call, with its spread and its count of wrong elements."""

    time_us: Microseconds
    """The median over rounds."""
    quartiles_us: tuple[Microseconds, Microseconds] | None = None
    wrong: int | None = None
    """The number of wrong elements over all ranks. None if they were not checked."""
    iterations: int | None = None
    """The calls in a round."""
    each_call: CallTimes | None = None


class Row(msgspec.Struct):
    """One line of nccl-tests' table. `size` is in bytes, and `root` is -1 if there is none."""

    size: Whole
    count: int | None
    type: str | None
    op: str | None
    root: int
    out_of_place: Timing
    in_place: Timing | None = None

    @property
    def timings(self) -> list[Timing]:
        return [timing for timing in (self.out_of_place, self.in_place) if timing]

    def algbw(self, timing: Timing) -> float:
        """The algorithm bandwidth, in GB/s."""
        return self.size / timing.time_us / 1e3


class Limit(msgspec.Struct):
    """The most that the hardware allows, such as the speed of a memory copy or of a link."""

    what: str
    algbw: dict[Whole, Annotated[float, msgspec.Meta(ge=0, le=1e18)]]
    """By size: the GB/s that an algorithm would reach if it waited for nothing but `what`."""


class BenchmarkResults(msgspec.Struct, kw_only=True):
    """One collective's timings by implementation, and where they were measured."""

    format: int = FORMAT
    collective: str | None
    ranks: Whole | None
    hosts: list[str] = []
    devices: list[str] = []
    shares_gpus: bool = False
    """Whether some ranks took turns on one GPU, so that no link was measured."""
    mpi: str | None = None
    transport: str | None = None
    versions: dict[str, str] = {}
    implementations: dict[str, list[Row]]
    missing: dict[str, str] = {}
    """The implementations that were asked for but cannot run here, each with the reason."""
    limit: Limit | None = None
    is_cputime: bool = False
    """Whether the times end when the calls are queued, and not when a GPU has done them."""
    is_cut_off: bool = False
    """Whether these are from a log that ends in the middle of a table."""
    wrong_in_footer: dict[str, int] = {}
    """By implementation, the count that a log gives after its table, where it is not 0."""

    def busbw(self, row: Row, timing: Timing) -> float:
        return row.algbw(timing) * bus_factor(self.collective, self.ranks or 1)

    def average_busbw(self, implementation: str) -> float:
        rows = self.implementations[implementation]
        return statistics.fmean(self.busbw(row, t) for row in rows for t in row.timings)

    def peak_busbw(self, implementation: str) -> float:
        rows = self.implementations[implementation]
        return max(self.busbw(row, timing) for row in rows for timing in row.timings)

    def latency_us(self, implementation: str) -> float:
        """The time at the smallest size."""
        return min(self.implementations[implementation], key=lambda r: r.size).out_of_place.time_us

    def count_wrong(self, implementation: str) -> int:
        rows = self.implementations[implementation]
        wrong = sum(timing.wrong or 0 for row in rows for timing in row.timings)
        return wrong or self.wrong_in_footer.get(implementation, 0)


def bus_factor(collective: str | None, ranks: int) -> float:
    """busbw over algbw, as nccl-tests defines it: the share that crosses the busiest link."""
    if collective in ("broadcast", "reduce", "sendrecv"):
        return 1.0
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


def write(path: Path, results: object) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; name another file.") from None
