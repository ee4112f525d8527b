"""Compares the runs of a sweep, as a table and as plots of their spread over seeds."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from typing import Literal, NamedTuple

from hetps._report import page, plots
from hetps._report.page import heading, section
from hetps._report.series import Points

_MOST_DRAWN = 48

Status = Literal["done", "diverged", "failed", "pending"]


class RunResult(NamedTuple):
    """The outcome of one run. A figure that it did not reach or measure is None.

    `message` says why it failed, and `curve` is its test accuracy in percent against seconds.
    """

    name: str
    status: Status
    message: str
    samples_per_second: float | None
    seconds_to_target: float | None
    seconds_waiting: float | None
    test_accuracy: float | None
    curve: Points


class RunGroup(NamedTuple):
    """The runs of one setting, which differ only in their seeds."""

    label: str
    trials: Sequence[RunResult]

    def values(self, figure: str) -> list[float]:
        """One field of `RunResult`, from each run that has it."""
        return [value for trial in self.trials if (value := getattr(trial, figure)) is not None]


def _figures(target: float | None) -> dict[str, str]:
    figures = {"samples_per_second": "samples/s", "seconds_waiting": "seconds waiting"}
    learning = {
        "seconds_to_target": f"seconds to {100 * (target or 0):g}%",
        "test_accuracy": "accuracy",
    }
    return figures | learning if target else figures


def table(groups: Sequence[RunGroup], target: float | None) -> list[tuple[str, ...]]:
    """A heading row, and a row for each group with each figure's mean and range over the seeds."""

    def cell(group: RunGroup, figure: str) -> str:
        def shown(value: float) -> str:
            if figure == "test_accuracy":
                return f"{value:.1%}"
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

        values, done = group.values(figure), len(group.values("samples_per_second"))
        if not values:
            return "not reached" if done and figure == "seconds_to_target" else "-"
        low, mean, high = map(shown, (min(values), statistics.fmean(values), max(values)))
        spread = f" ({low} to {high})" if low != high else ""
        return mean + spread + (f", in {len(values)} of {done}" if len(values) < done else "")

    figures = _figures(target)
    rows = ((g.label, _tally(g.trials), *(cell(g, figure) for figure in figures)) for g in groups)
    return [("setting", "runs", *figures.values()), *rows]


def _tally(trials: Sequence[RunResult]) -> str:
    return ", ".join(f"{n} {status}" for status, n in Counter(t.status for t in trials).items())


def parts(
    name: str, groups: Sequence[RunGroup], target: float | None, timing: str
) -> Iterator[str]:
    """The HTML for a sweep. `target` is an accuracy, and `timing` says how time was measured."""
    trials = [trial for group in groups for trial in group.trials]
    yield heading(f"Sweep {name}", {"runs": _tally(trials), "times are": timing or "-"})
    yield "<p>Means over the seeds, with their ranges. Waiting is a stage's for weights.</p>"
    yield page.table(table(groups, target))
    drawn = groups[:_MOST_DRAWN]
    note = f" These are the first {len(drawn)} settings." * (len(drawn) < len(groups))
    panels = {
        title: [g.values(figure) for g in drawn] for figure, title in _figures(target).items()
    }
    spreads = plots.spreads([group.label for group in drawn], panels)
    yield section(
        "Spread over seeds", f"A dot for each run, and a bar for their mean.{note}", spreads
    )
    curves = {g.label: found for g in drawn if (found := [t.curve for t in g.trials if t.curve])}
    if curves:
        yield section("Learning", f"A line for each run.{note}", plots.accuracies(curves, target))
    for trial in (trial for trial in trials if trial.message):
        yield f"<h2>{escape(trial.name)} {trial.status}</h2><pre>{escape(trial.message)}</pre>"
