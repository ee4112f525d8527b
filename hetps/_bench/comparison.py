"""Compares two benchmark results, size by size."""

from dataclasses import dataclass

from hetps._bench.logs import IMB, OSU
from hetps._bench.results import BenchmarkResults, Row
from hetps._core.errors import InputError, listed, suggest

# For these, OSU and IMB print one rank's block where nccl-tests prints the whole buffer.
_BY_BLOCK = ("all_gather", "all_to_all", "all_to_allv", "gather", "scatter")


@dataclass(frozen=True)
class Pair:
    """The times of one case in the first and in the second result."""

    size: int
    label: str
    before_us: float
    after_us: float

    @property
    def speed(self) -> float:
        """The second's speed, as a multiple of the first's."""
        return self.before_us / self.after_us


def matches(
    first: list[BenchmarkResults], second: list[BenchmarkResults]
) -> list[tuple[BenchmarkResults, BenchmarkResults]]:
    """The benchmarks that both files have. One without a name may be any single other."""
    found = [(a, b) for a in first for b in second if a.collective == b.collective]
    if (
        not found
        and len(first) == 1 == len(second)
        and not (first[0].collective and second[0].collective)
    ):
        return [(first[0], second[0])]
    if not found:
        one, other = (
            listed([n.collective or "a collective" for n in each]) or "links"
            for each in (first, second)
        )
        raise InputError(f"one file times {one} and the other {other}.")
    return found


def choose(results: BenchmarkResults, wanted: str | None) -> str:
    """The implementation to compare: `wanted`, or else "hetps", or else the first."""
    if wanted and wanted not in results.implementations:
        raise InputError(
            f"there is no table {wanted!r}. {suggest(wanted, results.implementations)}"
        )
    return wanted or min(results.implementations, key=lambda name: name != "hetps")


def pairs(
    first: BenchmarkResults, first_table: str, second: BenchmarkResults, second_table: str
) -> list[Pair]:
    """The out-of-place times of the cases that both have."""
    scales, by_block = [1, 1], [table in (OSU, IMB) for table in (first_table, second_table)]
    if by_block[0] != by_block[1]:
        own, other = (first, second) if by_block[0] else (second, first)
        if own.collective in _BY_BLOCK and not (ranks := own.ranks or other.ranks):
            raise InputError(
                "OSU's sizes are per rank, so keep the `# Rank` lines in the other file."
            )
        scales[by_block[1]] = ranks or 1 if own.collective in _BY_BLOCK else 1

    befores: dict[int, list[Row]] = {}
    for row in first.implementations[first_table]:
        befores.setdefault(row.size * scales[0], []).append(row)
    found = []
    for after in second.implementations[second_table]:
        size = after.size * scales[1]
        if before := next((row for row in befores.get(size, ()) if _alike(row, after)), None):
            label = " ".join(filter(None, (after.type or before.type, after.op or before.op)))
            found.append(Pair(size, label, before.out_of_place.time_us, after.out_of_place.time_us))
    if not found:
        raise InputError(
            "the two have no size, type and op in common; run both with the same flags."
        )
    return found


def _alike(a: Row, b: Row) -> bool:
    same_root = -1 in (a.root, b.root) or a.root == b.root
    return same_root and all(x == y for x, y in ((a.type, b.type), (a.op, b.op)) if x and y)
