"""The result of `hetps bench accept`, and the figures by which two such results are compared."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from hetps._bench.findings import Finding, Verdict
from hetps._bench.hosts import HostMeasurement
from hetps._bench.inventory import Inventory
from hetps._bench.links import LinkSurvey
from hetps._bench.results import FORMAT, BenchmarkResults
from hetps._bench.soak import Soak


class Acceptance(msgspec.Struct, kw_only=True):
    """accept.json."""

    format: int = FORMAT
    collective: str = "accept"
    verdict: Verdict = "unsure"
    suspect_ranks: list[int] = []
    findings: list[Finding] = []
    date: str
    inventory: Inventory
    links: LinkSurvey
    hosts: dict[str, HostMeasurement]
    bisection: float | None = None
    """GB/s from the first half of the hosts to the second, or back if that is less."""
    collectives: list[BenchmarkResults] = []
    soak: Soak | None = None


class Figure(NamedTuple):
    """A time in "us", or a rate in "GB/s"."""

    value: float
    unit: str

    def speed_against(self, before: "Figure") -> float:
        """Above 1 is better."""
        ratio = max(self.value, 1e-12) / max(before.value, 1e-12)
        return 1 / ratio if self.unit == "us" else ratio

    def __str__(self) -> str:
        return f"{self.value:{',.0f' if self.value >= 1000 else '.4g'}} {self.unit}"


def overall_figures(links: LinkSurvey, rest: Acceptance | None) -> dict[str, Figure]:
    """Those that speak of the whole cluster."""
    figures, hosts = {}, links.hosts
    for where, is_inside in (("between hosts", False), ("within a host", True)):
        if alike := [
            n for n in links.links if (len({hosts[r] for r in n.ranks}) == 1) == is_inside
        ]:
            rate = statistics.median(rate for link in alike for rate in link.one_way)
            figures[f"the median link {where}"] = Figure(rate, "GB/s")
            latency = statistics.median(link.latency_us for link in alike)
            figures[f"the median latency {where}"] = Figure(latency, "us")
    return figures | dict(_collective_figures(rest) if rest else ())


def _collective_figures(result: Acceptance) -> Iterator[tuple[str, Figure]]:
    if result.bisection:
        yield "the bisection bandwidth", Figure(result.bisection, "GB/s")
    for each in result.collectives:
        for name in each.implementations:
            yield f"the peak busbw of {each.collective}", Figure(each.peak_busbw(name), "GB/s")
            yield f"the latency of {each.collective}", Figure(each.latency_us(name), "us")
    if result.soak:
        yield f"the soak's p99 at {result.soak.size:,} B", Figure(result.soak.p99_us, "us")


def host_rates(links: LinkSurvey) -> dict[str, tuple[float, float]]:
    """The median GB/s at which each host sends to the others, and receives from them."""
    sent, received, hosts = defaultdict(list), defaultdict(list), links.hosts
    for (a, b), rate in links.rates().items():
        if hosts[a] != hosts[b]:
            sent[hosts[a]].append(rate)
            received[hosts[b]].append(rate)
    return {n: (statistics.median(sent[n]), statistics.median(received[n])) for n in sent}


def host_figures(links: LinkSurvey) -> dict[str, Figure]:
    return {
        f"{host} {verb}": Figure(rate, "GB/s")
        for host, rates in host_rates(links).items()
        for verb, rate in zip(("sends", "receives"), rates, strict=True)
    }
