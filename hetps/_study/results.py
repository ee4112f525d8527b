"""What a study keeps of one run, and the tables that it makes of many."""

import csv
import io
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import msgspec

from hetps._formats.job import Job
from hetps._sync.strategy import strategy_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
Rows = Sequence[Mapping[str, str]]
"""Those of a metrics.csv."""
Cell = str | int | float


class Result(msgspec.Struct, frozen=True):
    """The figures of one run."""

    format: int
    inputs: str
    """A digest of its job and cluster files."""
    speed: float
    """Samples/s in the steady state."""
    waiting: float
    """The share of its time in which a stage waited for weights."""
    curve: list[tuple[float, int, float]]
    """The seconds, samples and test accuracy at each evaluation."""
    bytes_pushed: int = 0
    bytes_pulled: int = 0

    @classmethod
    def of(cls, inputs: str, job: Job, summary: Mapping[str, Any], rows: Rows) -> "Result":
        tested = (row for row in rows if row["test_accuracy"])
        curve = [
            (float(r["seconds"]), int(r["samples"]), float(r["test_accuracy"])) for r in tested
        ]
        waiting = summary["seconds_waiting"] / summary["seconds"]
        moved = (summary["bytes_pushed"], summary["bytes_pulled"])
        return cls(FORMAT, inputs, steady_speed(rows, job), waiting, curve, *moved)

    @property
    def best_accuracy(self) -> float:
        return max((accuracy for *_, accuracy in self.curve), default=0)

    def at_pace_of(self, other: "Result") -> "Result":
        """As if each sample had taken as long as in the `other` run."""
        curve = [(samples / other.speed, samples, accuracy) for _, samples, accuracy in self.curve]
        return msgspec.structs.replace(other, curve=curve)

    def reached(self, target: float) -> tuple[float, float]:
        """The seconds and samples until the accuracy first crossed `target`; infinite for a miss.

        It takes the accuracy to rise evenly between two evaluations.
        """
        for (t0, n0, low), (t1, n1, high) in pairwise([(0.0, 0, 0.0), *self.curve]):
            if high >= target:
                share = (target - low) / (high - low)
                return t0 + share * (t1 - t0), n0 + share * (n1 - n0)
        return math.inf, math.inf


def steady_speed(rows: Rows, job: Job) -> float:
    """Samples/s over whole waves, without the first quarter and the last wave of a longer run."""
    rule = strategy_of(job).rule
    first = rule.wave_end(max(len(rows) // 4, 1))
    last = (len(rows) - rule.delay) // rule.wave * rule.wave
    start, end = (rows[first - 1], rows[last - 1]) if first < last else ({}, rows[-1])
    samples, seconds = (float(end[k]) - float(start.get(k, 0)) for k in ("samples", "seconds"))
    return samples / max(seconds, 1e-9)


def median(values: Sequence[float]) -> float:
    """A miss counts as infinitely long."""
    return statistics.median_high(values)


@dataclass(frozen=True)
class Table:
    """One of a study's results. `name` is that of its CSV file, and of its figure if it has one."""

    name: str
    title: str
    heading: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    figure: Callable[[], "Figure"] | None = None

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.heading, row, strict=True)) for row in self.rows]

    def drawn(self, draw: Callable[..., "Figure"], *arguments: object) -> "Table":
        """With the figure that `draw` makes of its records."""
        return replace(self, figure=partial(draw, self.records(), *arguments))

    def as_text(self) -> list[list[str]]:
        return [[*self.heading], *([*map(_shown, row)] for row in self.rows)]

    def as_markdown(self) -> str:
        heading, *rows = self.as_text()
        lines = (
            "| " + " | ".join(row) + " |\n" for row in (heading, ["---"] * len(heading), *rows)
        )
        return f"*{self.title}*\n\n{''.join(lines)}"

    def as_csv(self) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([self.heading, *self.rows])
        return text.getvalue()


def _shown(cell: Cell) -> str:
    if not isinstance(cell, float):
        return str(cell)
    if not math.isfinite(cell):
        return "miss" if cell == math.inf else "-"
    return f"{cell:,.0f}" if abs(cell) >= 99.95 else f"{cell:.{1 if abs(cell) >= 9.995 else 2}f}"
