"""The page of an acceptance test, or of a survey of links alone."""

from collections.abc import Iterator
from html import escape

from hetps._bench import inventory
from hetps._bench.acceptance import Acceptance, host_rates, overall_figures
from hetps._bench.findings import suspect_ranks, verdict
from hetps._bench.links import LinkSurvey, ranks_by_host
from hetps._report import page, plots

_ORDER = ["fault", "doubt", "note"]


def parts(title: str, links: LinkSurvey, rest: Acceptance | None) -> Iterator[str]:
    findings = sorted((rest or links).findings, key=lambda each: _ORDER.index(each.kind))
    facts: dict[str, object] = {"verdict": verdict(findings)} if findings or rest else {}
    facts |= {"hosts": len({*links.hosts}), "ranks": len(links.hosts), "MPI": links.mpi}
    yield page.heading(title, facts | ({"measured on": rest.date} if rest else {}))
    items = (f'<li class="{n.kind}"><b>{n.kind}:</b> {escape(n.text)}' for n in findings)
    yield f"<ul>{''.join(items)}</ul>"
    note = "One direction at a time, while other pairs were timed. Suspects were also timed alone."
    yield page.section("Links", note, plots.links(links.hosts, links.rates()))
    figures = ((name, str(each)) for name, each in overall_figures(links, rest).items())
    yield "<h2>The whole cluster</h2>" + page.table([("figure", "value"), *figures])
    if rest and rest.soak:
        yield f"<h2>The soak</h2><p>{escape(rest.soak.describe(links.hosts))}.</p>"
    yield "<h2>Hosts</h2><p>In GB/s. Suspects come first, and then the slowest.</p>"
    yield page.table(_hosts(links, rest, {*suspect_ranks(findings)}))
    if rest:
        curves = {each.collective or "": each for each in rest.collectives}
        yield page.section("Collectives", "Out of place.", plots.benchmark(curves))
        same = {n: next(iter(each)) for n, each in rest.inventory.items() if len(each) == 1}
        yield "<h2>Software and settings</h2>"
        yield from (f"<p>{escape(line)}</p>" for line in inventory.differences(rest.inventory))
        yield page.table([("on every host", "value"), *same.items()])


def _hosts(links: LinkSurvey, rest: Acceptance | None, suspects: set[int]) -> Iterator[list[str]]:
    rates, ranks = host_rates(links), ranks_by_host(links.hosts)
    heads = ["host", "ranks", "state", "sends (median)", "receives (median)"]
    yield heads + ["memory copy", "all-reduce within"] * bool(rest)
    for host in sorted(
        ranks, key=lambda n: (suspects.isdisjoint(ranks[n]), min(rates.get(n, [0])))
    ):
        figures: list[float | None] = [*rates.get(host, (None, None))]
        if alone := rest and rest.hosts.get(host):
            figures += [alone.copy, alone.all_reduce]
        state = "" if suspects.isdisjoint(ranks[host]) else "suspect"
        yield [host, str(len(ranks[host])), state, *(f"{n:.3g}" if n else "-" for n in figures)]
