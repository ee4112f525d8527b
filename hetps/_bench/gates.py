"""The thresholds that a user sets on results. Each function yields the misses, in words."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hetps._bench.acceptance import Figure
from hetps._bench.results import BenchmarkResults


class Gates(NamedTuple):
    """For one implementation of one collective. Rates are busbw in GB/s."""

    average: float | None = None
    peak: float | None = None
    latency_us: float | None = None

    def misses(self, results: BenchmarkResults, name: str) -> Iterator[str]:
        rates = {
            "average": (results.average_busbw(name), self.average),
            "peak": (results.peak_busbw(name), self.peak),
        }
        for which, (rate, least) in rates.items():
            if rate < (least or 0):
                yield (
                    f"the {which} bus bandwidth of {name} is {rate:.3g} GB/s, below the {least:g} "
                    "asked for"
                )
        if self.latency_us is not None and (time := results.latency_us(name)) > self.latency_us:
            yield f"the latency of {name} is {time:.3g} us, above the {self.latency_us:g} asked for"


def is_slower(speed: float, tolerance: float | None) -> bool:
    """Whether something at that relative speed takes over `tolerance` percent longer."""
    return tolerance is not None and 100 * (1 / speed - 1) > tolerance + 1e-9


def regressions(
    before: Mapping[str, Figure], after: Mapping[str, Figure], tolerance: float
) -> Iterator[str]:
    for name in (name for name in after if name in before):
        if is_slower(after[name].speed_against(before[name]), tolerance):
            worse = f"over {tolerance:g}% worse than the baseline's {before[name]}"
            yield f"{name} is {after[name]}, {worse}"
