"""Builds the report's HTML, with the figures inline as SVG."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from hetps._bench.results import BenchmarkResults
from hetps._core.errors import count
from hetps._formats import toml
from hetps._formats.job import Job
from hetps._report import plots, series
from hetps._sync.strategy import strategy_of

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: white;
       max-width: 1100px; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.6em 0 0; font-size: 1.15em } p { margin: .2em 0; color: #57606a }
svg { width: 100%; height: auto } pre { background: #f6f8fa; padding: 1em; overflow: auto }
dl { display: flex; flex-wrap: wrap; gap: .5em 2.5em } dt { color: #57606a; font-size: .85em }
table { border-collapse: collapse; margin: 1em 0 } tr { border-bottom: 1px solid #d0d7de }
th, td { padding: .3em 1.4em .3em 0; text-align: left }
dd { margin: 0; font-size: 1.4em } .fault b { color: #cf222e } .doubt b { color: #9a6700 }
"""


MARK = '<meta name="generator" content="hetps">'


def page(title: str, parts: Iterable[str]) -> str:
    """A whole HTML document around `parts`."""
    head = f'<!doctype html><html lang="en"><meta charset="utf-8">{MARK}'
    head += '<meta name="viewport" content="width=device-width">'
    head += f"<title>{escape(title)}</title><style>{_STYLE}</style>"
    return "\n".join([head, *parts, "</html>\n"]).encode(errors="replace").decode()


def render(folder: Path, job: Job, summary: dict[str, Any]) -> str:
    """The report of the run in `folder`."""
    return page(f"hetps run: {folder.resolve().name}", run_parts(folder, job, summary))


def run_parts(folder: Path, job: Job, summary: dict[str, Any]) -> Iterator[str]:
    """The HTML for one run: its figures, plots and job file."""
    facts = {
        "mode and schedule": f"{job.sync.mode}, {job.pipeline.schedule}",
        "ranks": summary["ranks"],
        "samples": f"{summary['samples']:,}",
        f"seconds, {summary['timing']}": f"{summary['seconds']:.2f}",
        f"samples/s, {summary['timing']}": f"{summary['samples_per_second']:,.0f}",
    }
    if predicted := summary.get("predicted_samples_per_second"):
        facts["samples/s, as planned"] = f"{predicted:,.0f}"
    if "resumed_from" in summary:
        facts["last resumed from step"] = f"{summary['resumed_from']:,}"
    if "test_accuracy" in summary:
        facts["test accuracy"] = f"{summary['test_accuracy']:.2%}"
    yield heading(f"Run {folder.resolve().name}", facts)

    rounds = max(summary["minibatches"])
    timeline = series.timeline(folder, closeup(job, summary["minibatches"][0]))
    if (curves := series.curves(folder, rounds)).loss:
        yield section("Learning", "Evaluations are left out of the time.", plots.learning(curves))
    yield section(
        "The pipeline",
        "A stretch from the middle of the run; the numbers are minibatches. "
        "Open trace.json in Perfetto to see all of it.",
        plots.pipeline(timeline),
    )
    own, others = series.staleness(folder, rounds)
    yield section(
        "Staleness against its bound",
        "How many earlier updates the weights lacked: the worker's own (local), and "
        "those of the other worker furthest behind (global). The worst parameter counts.",
        plots.staleness(own, {} if strategy_of(job).grouping else others, strategy_of(job).rule),
    )
    yield section(
        "Where the time went",
        "Per rank, over the whole run. A large job shows its first and last ranks.",
        plots.time_spent(timeline),
    )
    if timeline.memory:
        yield section(
            "Memory",
            "What training added to each rank's device, measured. Dashes are the predicted peaks.",
            plots.memory(timeline, summary["memory_predicted"], job.memory.room),
        )
    yield f"<h2>The job</h2><pre>{escape(toml.dumps(job))}</pre>"


def benchmark_parts(files: Sequence[tuple[str, BenchmarkResults]]) -> Iterator[str]:
    """One figure for each collective, with every file and implementation that timed it."""
    for collective in dict.fromkeys(results.collective for _, results in files):
        alike = {name: each for name, each in files if each.collective == collective}
        facts = {}
        for name, each in alike.items():
            ranks = count(each.ranks, "rank") if each.ranks else None
            facts[name] = ", ".join(filter(None, (ranks, each.mpi))) or "-"
        yield heading(f"Benchmark of {collective or 'a collective'}", facts)
        note = "Measured, out of place. Bands lie between the quartiles of the rounds."
        yield section("Latency and bandwidth", note, plots.benchmark(alike))


def heading(title: str, facts: Mapping[str, object]) -> str:
    items = (f"<div><dt>{escape(k)}</dt><dd>{escape(str(v))}</dd></div>" for k, v in facts.items())
    return f"<h1>{escape(title)}</h1><dl>{''.join(items)}</dl>"


def table(rows: Iterable[Iterable[str]]) -> str:
    """The first row is the heading."""
    lines: list[str] = []
    for row in rows:
        tag = "td" if lines else "th"
        lines.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row))
    return "\n".join(["<table>", *lines, "</table>"])


def section(title: str, note: str, figure: Figure) -> str:
    return f"<h2>{title}</h2><p>{note}</p>{svg(figure)}"


def closeup(job: Job, minibatches: int) -> range:
    """The minibatches to draw: enough to show the pattern, and few enough to tell apart."""
    rule = strategy_of(job).rule
    length = max(3, 4 * rule.delay, 2 * rule.wave)
    every, middle = job.train.eval_every or 1, minibatches // 2
    if length < every < minibatches:
        middle = middle // every * every + every // 2  # Between two evaluations.
    first = max(1, middle - length // 2)
    return range(first, first + length)


def svg(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hetps"}):
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=blank)
    return text.getvalue()[text.getvalue().index("<svg") :]
