"""Draws the figures of a training run, a sweep and a benchmark."""

import statistics
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from hetps._bench.results import BenchmarkResults
from hetps._core.text import legible
from hetps._formats import trace
from hetps._report.series import Curves, Points, Timeline
from hetps._sync.staleness import Staleness

_WIDTH = 11.0
_LEGEND_WORKERS = 8
_COLOURS = {
    "forward": "#2f6fba",
    "backward": "#e08a1e",
    "weight gradient": "#b5651d",
    "update": "#3a9d5d",
    trace.SERVE: "#7b5cb8",
    trace.WAIT_FOR_WEIGHTS: "#f2b8b5",
    trace.WAIT_FOR_PIPELINE: "#e6e8eb",
    trace.WAIT_FOR_DATA: "#f3dd8c",
    trace.EVALUATION: "#b9dde0",
    trace.CHECKPOINT: "#c9c2e8",
}
_REST = "messages, or idle"


def learning(curves: Curves) -> Figure:
    """Loss and test accuracy against training time."""
    figure, (loss, *accuracy) = _figure(3.2, columns=2 if curves.test_accuracy else 1)
    _plot(loss, curves.loss, label="training", color=_COLOURS["forward"], linewidth=1)
    loss.set(xlabel="seconds of training", ylabel="loss", ylim=(0, None))
    style = {"color": _COLOURS["backward"], "marker": "o", "markersize": 3}
    if curves.test_loss:
        _plot(loss, curves.test_loss, label="test", **style)
    for axes in accuracy:
        _plot(axes, curves.test_accuracy, **style)
        axes.set(xlabel="seconds of training", ylabel="test accuracy, %")
    loss.legend(frameon=False)
    return figure


def staleness(own: dict[int, Points], others: dict[int, Points], rule: Staleness) -> Figure:
    """Each worker's local (`own`) and global (`others`) staleness, with the rule's bounds."""
    panels = [("local", own, rule.local_threshold), ("global", others, rule.global_threshold)]
    figure, columns = _figure(3.0, columns=2 if len(own) > 1 and others else 1)
    for axes, (kind, workers, bound) in zip(columns, panels, strict=False):
        for worker, points in workers.items():
            label = f"worker {worker}" if worker < _LEGEND_WORKERS else None
            _plot(axes, points, label=label, drawstyle="steps-post", linewidth=1, alpha=0.8)
        if bound is not None:
            axes.axhline(bound, color="#c0392b", linestyle="--", label="bound")
        top = max(bound or 1, *(lag for points in workers.values() for _, lag in points))
        axes.set(xlabel="minibatch", ylabel=f"{kind} staleness", ylim=(-0.05 * top, 1.1 * top))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*columns[0].get_legend_handles_labels(), **_legend_above(_LEGEND_WORKERS + 1))
    return figure


def pipeline(timeline: Timeline) -> Figure:
    """A Gantt chart of the timeline's window, with one row per rank."""
    figure, axes = _rank_rows(timeline.roles)
    start, stop = timeline.window
    bars = defaultdict(list)
    for event in timeline.events:
        left, width = (event.ts - start) / 1e3, event.dur / 1e3
        bars[event.pid, event.name].append((left, width))
        shown = event.ts >= start and event.ts + event.dur <= stop
        digits = len(str(event.args.minibatch))
        if shown and event.args.minibatch and event.dur > 0.0075 * digits * (stop - start):
            place = {"ha": "center", "va": "center", "color": "white", "fontsize": 7}
            axes.text(left + width / 2, event.pid, str(event.args.minibatch), place)
    for name in reversed(_COLOURS):
        for rank in range(len(timeline.roles)):
            axes.broken_barh(bars[rank, name], (rank - 0.4, 0.8), facecolor=_COLOURS[name])
    axes.set(xlim=(0, (stop - start) / 1e3), xlabel="milliseconds")
    present = {event.name for event in timeline.events}
    patches = [Patch(color=colour, label=n) for n, colour in _COLOURS.items() if n in present]
    figure.legend(handles=patches, **_legend_above(len(patches)))
    return figure


def time_spent(timeline: Timeline) -> Figure:
    """A stacked bar for each rank, of its time by activity."""
    figure, axes = _rank_rows(timeline.roles)
    ranks, used = range(len(timeline.roles)), [0.0] * len(timeline.roles)
    for name, colour in _COLOURS.items():
        seconds = [spent[name] for spent in timeline.seconds]
        if any(seconds):
            axes.barh(ranks, seconds, left=used, color=colour, label=name)
            used = [before + more for before, more in zip(used, seconds, strict=True)]
    rest = [max(used) - before for before in used]
    axes.barh(ranks, rest, left=used, color="white", edgecolor="#c9ccd1", label=_REST)
    axes.set(xlabel="seconds")
    figure.legend(**_legend_above(len(_COLOURS) + 1))
    return figure


def memory(timeline: Timeline, predicted: list[int], budget: float | None) -> Figure:
    """Each rank's measured memory over time, with its predicted peak and the budget."""
    figure, (axes,) = _figure(3.4)
    for rank, role, points in timeline.memory:
        _plot(axes, points, color=f"C{rank}", linewidth=1, label=role if rank < 12 else None)
        for nbytes in predicted[rank : rank + 1]:
            axes.axhline(nbytes / 2**20, color=f"C{rank}", linestyle="--", linewidth=1)
    if budget:
        axes.axhline(budget / 2**20, color="black", label="budget")
    axes.set(xlabel="seconds", ylabel="MiB", ylim=(0, None))
    figure.legend(**_legend_above(7))
    return figure


def benchmark(files: dict[str, BenchmarkResults]) -> Figure:
    """Latency and bandwidth against message size, for every implementation in `files`."""
    figure, (latency, bandwidth) = _figure(4.0, columns=2)
    for source, results in files.items():
        prefix = f"{source}: " if len(files) > 1 else ""
        curves = defaultdict(list)
        for name, rows in results.implementations.items():
            for row in rows:
                curves[" ".join(filter(None, (prefix + name, row.type, row.op)))].append(row)
        for label, rows in curves.items():
            sizes, timings = [row.size for row in rows], [row.out_of_place for row in rows]
            (line,) = latency.plot(sizes, [t.time_us for t in timings], ".-", label=_literal(label))
            low, high = zip(*(t.quartiles_us or (t.time_us,) * 2 for t in timings), strict=True)
            latency.fill_between(sizes, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
            rates = [row.algbw(row.out_of_place) for row in rows]
            bandwidth.plot(sizes, rates, ".-", color=line.get_color())
        if results.limit:
            limits: Points = list(results.limit.algbw.items())
            _plot(bandwidth, limits, color="grey", linestyle="--", label="measured limit")
    latency.set(ylabel="time, microseconds", yscale="log")
    has_sizes = latency.dataLim.xmax > 0  # A barrier has none.
    bandwidth.set(ylabel="algbw, GB/s", yscale="log" if has_sizes else "linear")
    for axes in (latency, bandwidth):
        axes.set_xscale("log" if has_sizes else "symlog", base=2)
        axes.set_xlabel("size, bytes")
        handles, labels = axes.get_legend_handles_labels()
        if distinct := dict(zip(labels, handles, strict=True)):
            axes.legend(distinct.values(), distinct, frameon=False, fontsize=9)
    return figure


def links(hosts: list[str], rates: dict[tuple[int, int], float]) -> Figure:
    """A heat map of the slowest link from each host to each other; on one host, of the ranks."""
    labels = hosts if len({*hosts}) > 1 else [f"rank {rank}" for rank in range(len(hosts))]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(labels))}
    cells = np.full((len(numbers), len(numbers)), np.nan)
    for (a, b), rate in rates.items():
        if labels[a] != labels[b]:
            place = numbers[labels[a]], numbers[labels[b]]
            cells[place] = np.fmin(cells[place], rate)
    figure, (axes,) = _figure(min(9.0, 3.5 + len(numbers) / 8))
    image = axes.imshow(cells, cmap="viridis", vmin=0, interpolation="none")
    figure.colorbar(image, label="GB/s")
    ticks = range(0, len(numbers), -(-len(numbers) // 32))
    names = [_literal(name) for name in [*numbers][:: ticks.step]]
    axes.set_xticks(ticks, names, rotation=90, fontsize=8)
    axes.set_yticks(ticks, names, fontsize=8)
    axes.set(xlabel="to", ylabel="from", anchor="C")
    for (a, b), rate in np.ndenumerate(cells) if len(numbers) <= 8 else ():
        if not np.isnan(rate):
            colour = "black" if rate > 0.6 * np.nanmax(cells) else "white"
            axes.text(b, a, f"{rate:.2g}", color=colour, ha="center", va="center", fontsize=8)
    return figure


def spreads(labels: list[str], panels: dict[str, list[list[float]]]) -> Figure:
    """A panel for each figure, with a dot for each run and a bar for each setting's mean."""
    figure, columns = _figure(1.0 + 0.3 * len(labels), len(panels))
    for axes, (title, groups) in zip(columns, panels.items(), strict=True):
        for row, values in enumerate(groups):
            axes.barh(row, statistics.fmean(values or [0]), color="#cfe0f3")
            axes.plot(values, [row] * len(values), ".", color=_COLOURS["forward"])
        axes.set_yticks(range(len(labels)), [_literal(n) * (axes is columns[0]) for n in labels])
        axes.set(xlabel=title, xlim=(0, None), ylim=(len(labels) - 0.5, -0.5))
    return figure


def accuracies(curves: dict[str, list[Points]], target: float | None) -> Figure:
    """Test accuracy against time for every run, coloured by setting."""
    figure, (axes,) = _figure(4.2)
    for number, (label, runs) in enumerate(curves.items()):
        for run in runs:
            named = _literal(label) if run is runs[0] else None
            _plot(axes, run, color=f"C{number}", linewidth=1, alpha=0.8, label=named)
    if target:
        axes.axhline(100 * target, color="grey", linestyle="--", label="target")
    axes.set(xlabel="seconds of training", ylabel="test accuracy, %")
    figure.legend(**_legend_above(4))
    return figure


def _literal(text: str) -> str:
    """Escapes a label: a dollar sign would start a formula, and a leading underscore hide it."""
    return " " + legible(text)[:100].replace("$", r"\$")


def _figure(height: float, columns: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    panels = [figure.add_subplot(1, columns, column + 1) for column in range(columns)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _rank_rows(roles: list[str]) -> tuple[Figure, Axes]:
    figure, (axes,) = _figure(1.0 + 0.36 * len(roles))
    axes.set_yticks(range(len(roles)), roles)
    axes.set_ylim(len(roles) - 0.5, -0.5)
    return figure, axes


def _legend_above(columns: int) -> dict[str, Any]:
    return {"loc": "outside upper center", "ncols": columns, "frameon": False, "fontsize": 9}


def _plot(axes: Axes, points: Points, **style: Any) -> None:
    axes.plot([x for x, _ in points], [y for _, y in points], **style)
