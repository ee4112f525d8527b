"""Judges a survey of links, and measures each suspect again before it is named.

The survey times many pairs at once, so a flow may be slow because of the others, or of noise. A
suspect rank or link is therefore timed alone. A suspect group is timed with all its hosts sending
at once, since the link that they share may be fast enough for any one of them.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from hetps._bench.causes import Cause, Flow, explain
from hetps._bench.findings import Finding
from hetps._bench.links import LinkSurvey
from hetps._core.errors import count, listed

Measure = Callable[[Sequence[Flow]], list[float]]
"""The GB/s of flows that run at the same time."""

# Shares of the best link of the same kind. Healthy links within a host differ twofold.
_FAULTY, _DOUBTFUL, _FAULTY_INSIDE = 0.6, 0.75, 1 / 3
_SAMPLE = 2  # Of a suspect's flows in each direction.
_MOST_AGAIN, _MOST_AGAIN_PER_RANK = 64, 4

ONLY_LINK = Finding("doubt", "one link has no other to be compared with; --expect sets a floor")
_ALL_ALIKE = Finding(
    "note",
    "links were compared with each other, which misses a fault that slows all alike; --expect sets "
    "a floor",
)


def diagnose(survey: LinkSurvey, measure: Measure, expected: float | None = None) -> list[Finding]:
    """Compares with `expected` GB/s, or else with the best. Better second measurements are kept."""
    hosts, rates, findings = survey.hosts, survey.rates(), list[Finding]()
    for is_inside in (False, True):
        alike = {(a, b): r for (a, b), r in rates.items() if (hosts[a] == hosts[b]) == is_inside}
        if alike:
            findings += _Diagnosis(hosts, alike, measure, expected).findings()
            rates |= alike
    for link in survey.links:
        link.one_way = rates[link.ranks], rates[link.ranks[1], link.ranks[0]]
    if expected is None:
        findings.append(ONLY_LINK if len({*hosts}) == 2 or len(survey.links) == 1 else _ALL_ALIKE)
    return findings


class _Diagnosis:
    """For one kind of link: those within hosts, or those between them."""

    def __init__(
        self,
        hosts: list[str],
        rates: dict[Flow, float],
        measure: Measure,
        expected: float | None = None,
        median: float | None = None,
    ) -> None:
        """Links are compared with `expected`, or else with `median`, or else with the best."""
        self._hosts, self._rates, self._measure = hosts, rates, measure
        self._expected, self._median = expected, median
        self._is_inside = len({hosts[rank] for rank in next(iter(rates))}) == 1
        self._reference = best = (median or max(rates.values())) if expected is None else expected
        shares = (_FAULTY_INSIDE,) * 2 if self._is_inside else (_FAULTY, _DOUBTFUL)
        self._faulty, self._floor = (best * n if expected is None else best for n in shares)
        self._alone: set[Flow] = set()
        self._claims: Counter[Flow] = Counter()
        """The number of causes that would explain each flow."""
        self._together: dict[tuple[int, ...], tuple[float, int]] = {}
        """For a group's ranks: the median GB/s of its flows at once, and their number."""

    def findings(self) -> Iterator[Finding]:
        causes = self._settle()
        confirmed = [each for each in causes if not self._to_repeat(each)]
        for cause in (each for each in confirmed if each.kind == "everything"):
            where = "within a host" if self._is_inside else "between hosts"
            yield self._finding(f"every link {where} is slow", [cause])
            if self._expected is not None:  # Some may still be far worse than the rest.
                yield from _Diagnosis(self._hosts, self._rates, self._measure).findings()
        yield from self._of_ranks([each for each in confirmed if each.kind == "rank"])
        yield from self._of_groups([each for each in confirmed if each.kind == "group"])
        yield from self._of_links([each for each in confirmed if each.kind == "link"])
        if left := {f for each in causes if self._to_repeat(each) for f in each.flows}:
            many = f"{len(left):,} more directions of links were slow, too many to measure again"
            yield Finding("doubt" if self._expected is None else "fault", many)

    def _settle(self) -> list[Cause]:
        """Measures the suspects again, until the explanation stands or the allowance is spent."""
        allowance = _MOST_AGAIN + _MOST_AGAIN_PER_RANK * len(self._hosts)
        while True:
            cleared = {key for key, (rate, _) in self._together.items() if rate >= self._floor}
            is_slow = {flow: rate < self._floor for flow, rate in self._rates.items()}
            causes = explain(self._hosts, is_slow, cleared)
            # If the allowance runs out, it was spent on hosts, and then on the slowest links.
            causes.sort(key=lambda each: self._rates[each.flows[0]] if each.kind == "link" else 0)
            self._claims = Counter(flow for each in causes for flow in each.flows)
            groups = [c for c in causes if c.kind == "group" and c.ranks not in self._together]
            flows = [*dict.fromkeys(flow for each in causes for flow in self._to_repeat(each))]
            if not (flows := flows[: allowance - len(self._alone)]) and not groups:
                return causes
            for group in groups:
                self._together[group.ranks] = self._at_once(group)
            for flow in flows:
                self._rates[flow] = max(self._rates[flow], *self._measure([flow]))
                self._alone.add(flow)

    def _to_repeat(self, cause: Cause) -> list[Flow]:
        """Its fastest flows that nothing else explains, which may clear it; and its worst."""

        def promise(flow: Flow) -> tuple[bool, float]:
            return self._claims[flow] == 1, self._rates[flow]

        ways = () if cause.kind == "group" else (cause.outgoing, cause.incoming)
        flows = [flow for way in ways for flow in sorted(way, key=promise)[-_SAMPLE:]]
        if flows and max(map(self._rates.__getitem__, flows)) >= self._faulty:
            flows += self._far_slower([cause])[:1]
        return [flow for flow in flows if flow not in self._alone]

    def _far_slower(self, causes: list[Cause]) -> list[Flow]:
        """The slowest first: those that are a fault, however fast a cause's other flows are."""
        own = (flow for each in causes for flow in each.flows if self._claims[flow] == 1)
        return sorted(
            (n for n in own if self._rates[n] < self._faulty / 2), key=self._rates.__getitem__
        )

    def _at_once(self, group: Cause) -> tuple[float, int]:
        """The partners are spread out, so that no link of theirs is the limit."""
        own, others = (
            [
                *{
                    self._hosts[rank]: rank for rank in sorted({f[end] for f in group.outgoing})
                }.values()
            ]
            for end in (0, 1)
        )
        flows = [*zip(own, others[:: max(1, len(others) // len(own))], strict=False)]
        ways = flows, [(b, a) for a, b in flows]
        return min(statistics.median(self._measure(way)) for way in ways), len(flows)

    def _of_ranks(self, causes: list[Cause]) -> Iterator[Finding]:
        alike = defaultdict(list)
        for cause in causes:
            verbs = ["sends"] * bool(cause.outgoing) + ["receives"] * bool(cause.incoming)
            alike[self._hosts[cause.ranks[0]], " and ".join(verbs)].append(cause)
        where = " within the host" * self._is_inside
        for (host, verb), own in alike.items():
            if len(own) == self._hosts.count(host):
                yield self._finding(f"host {host} {verb} slowly{where}", own)
                continue
            for cause in own:
                yield self._finding(
                    f"rank {cause.ranks[0]} on {host} {verb} slowly{where}", [cause]
                )

    def _of_links(self, causes: list[Cause]) -> Iterator[Finding]:
        alike = defaultdict(list)
        for cause in causes:
            alike[frozenset(cause.ranks)].append(cause)
        for own in alike.values():
            a, b = (f"rank {rank} on {self._hosts[rank]}" for rank in own[0].ranks)
            which = f"between {a} and {b}" if own[1:] else f"from {a} to {b}"
            yield self._finding(f"the link {which} is slow", own)

    def _of_groups(self, groups: list[Cause]) -> Iterator[Finding]:
        sizes = sorted(len(each.ranks) for each in groups)
        totals = {
            each.ranks: rate * flows
            for each in groups
            for rate, flows in [self._together[each.ranks]]
        }
        if self._expected is None and len(groups) > 2 and 2 * sizes[-1] <= sum(sizes):
            # All racks are oversubscribed, as many networks are by design: compare their uplinks.
            best = max(totals.values())
            racks, groups = groups, [n for n in groups if totals[n.ranks] < _FAULTY * best]
            yield from self._between(racks, groups)
            yield Finding(
                "note",
                f"the hosts form {len(sizes)} groups, each of which shares a link to the rest; the "
                f"best of those carries {best:.3g} GB/s",
            )
        elif len(sizes) > 1 and sizes[-1] > sizes[-2]:  # The others explain all its slow flows.
            groups = [each for each in groups if len(each.ranks) < sizes[-1]]
        for group in groups:
            rate, flows = self._together[group.ranks]
            names = listed([*dict.fromkeys(self._hosts[rank] for rank in group.ranks)])
            yield Finding(
                "fault" if rate < self._faulty else "doubt",
                f"the link that joins {names} to the other hosts is slow: {self._share(rate)} for "
                f"each of {count(flows, 'host')} at once, measured again while the rest were idle",
                group.ranks,
            )

    def _between(self, racks: list[Cause], thin: list[Cause]) -> Iterator[Finding]:
        """Every flow between racks is slower than the best link, but some may be far slower."""
        left_out = {flow for each in thin for flow in each.flows}
        rates = {n: self._rates[n] for each in racks for n in each.flows if n not in left_out}
        if rates and self._median is None:
            median = statistics.median(rates.values())
            yield from _Diagnosis(self._hosts, rates, self._measure, median=median).findings()

    def _finding(self, subject: str, causes: list[Cause]) -> Finding:
        flows = {flow for each in causes for flow in each.flows}
        best, again = max(self._rates[flow] for flow in flows), len(flows & self._alone)
        worst = [self._rates[n] for n in self._far_slower(causes)[:1] if best >= self._faulty]
        least = "".join(f", and as little as {rate:.3g} GB/s," for rate in worst)
        return Finding(
            "fault" if best < self._faulty or worst else "doubt",
            f"{subject}: at most {self._share(best)}{least} in {count(len(flows), 'measurement')}, "
            f"{again} of them repeated alone",
            tuple(sorted({rank for each in causes for rank in each.ranks})),
        )

    def _share(self, rate: float) -> str:
        usual = "the median between racks," if self._median else "the best link's"
        whose = usual if self._expected is None else "the expected"
        return f"{rate:.3g} GB/s ({rate / self._reference:.0%} of {whose} {self._reference:.3g})"
