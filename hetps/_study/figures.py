"""Draws the studies' tables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

from hetps._study.results import Result

Records = Sequence[Mapping[str, Any]]


def _panels(records: Records, key: str, height: float) -> tuple[Figure, list[tuple[Any, Records]]]:
    """A figure with a panel for each value of `key`, and the records of each."""
    values = [*dict.fromkeys(each[key] for each in records)]
    figure = Figure(figsize=(10, height), layout="constrained")
    panels: list[tuple[Any, Records]] = []
    for axes, value in zip(figure.subplots(1, len(values), squeeze=False)[0], values, strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(value)
        panels.append((axes, [each for each in records if each[key] == value]))
    return figure, panels


def lines(records: Records, series: str, x: str, y: str) -> Figure:
    """A panel for each model, with a line for each value of `series`."""
    figure, panels = _panels(records, "model", 3.4)
    for axes, own in panels:
        for label in dict.fromkeys(each[series] for each in own):
            points = [(each[x], each[y]) for each in own if each[series] == label]
            axes.plot(*zip(*points, strict=True), "o-", markersize=4, label=label)
        axes.set(xlabel=x, ylabel=y, ylim=(0, None), xticks=sorted({each[x] for each in own}))
        axes.legend(frameon=False, fontsize=8, ncols=2)
    return figure


def bars(records: Records, label: str, value: str) -> Figure:
    figure, panels = _panels(records, "model", 3.2)
    for axes, own in panels:
        labels = [each[label] for each in own]
        colours = ["grey" if "all-reduce" in each else "#2f6fba" for each in labels]
        axes.bar_label(axes.barh(labels, [each[value] for each in own], color=colours), fmt=" %.0f")
        axes.set_xlabel(value)
        axes.invert_yaxis()
    return figure


def curves(
    runs: Mapping[tuple[str, str], Sequence[Result]], targets: Mapping[str, float]
) -> Figure:
    """Accuracy against time, with a line for each seed of each (model, method)."""
    figure, panels = _panels([{"model": model, "method": n} for model, n in runs], "model", 3.8)
    for axes, own in panels:
        target = 100 * targets[model := own[0]["model"]]
        for number, method in enumerate(each["method"] for each in own):
            for seed, result in enumerate(runs[model, method]):
                xs, ys = [t for t, *_ in result.curve], [100 * a for *_, a in result.curve]
                axes.plot(xs, ys, color=f"C{number}", linewidth=1, label=None if seed else method)
        axes.axhline(target, color="grey", linestyle="--")
        axes.set(xlabel="seconds", ylabel="test accuracy, %", ylim=(target - 25, target + 4))
        axes.legend(frameon=False, fontsize=8)
    return figure


def staleness_map(records: Records, modes: Sequence[str]) -> Figure:
    """A cell for each link and kind of devices, coloured by the gain over the first mode."""
    links, devices = (
        [*dict.fromkeys(each[key] for each in records)] for key in ("link", "devices")
    )
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    axes, gains = figure.subplots(), np.zeros((len(devices), len(links)))
    for each in records:
        row, column = devices.index(each["devices"]), links.index(each["link"])
        gains[row, column] = math.log2(min(max(each["gain over bsp"], 1 / 8), 8))
        best = min(modes, key=lambda mode: each[f"{mode}, s"])
        for number, mode in enumerate(modes):
            seconds, weight = each[f"{mode}, s"], "bold" if mode == best else "normal"
            text = f"{mode}  {seconds:.1f} s" if seconds < math.inf else f"{mode}  miss"
            axes.text(column, row + (number - 1) / 4, text, ha="center", va="center", weight=weight)
    image = axes.imshow(gains, cmap="RdBu", norm=TwoSlopeNorm(0, -3.5, 3.5), aspect="auto")
    axes.set(xticks=range(len(links)), xticklabels=links)
    axes.set(yticks=range(len(devices)), yticklabels=devices)
    bar = figure.colorbar(image, label="times sooner than bsp, with staleness")
    bar.set_ticks([-2, -1, 0, 1, 2], labels=["0.25", "0.5", "1", "2", "4"])
    return figure
