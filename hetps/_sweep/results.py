"""Collects the outcomes of a sweep's runs, and writes results.csv and the report."""

import csv
import io
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator

from hetps._report import comparison, page, series
from hetps._report.comparison import RunGroup, RunResult, Status
from hetps._sweep.grid import SEED, Point
from hetps._sweep.sweep import Sweep, replace_file
from hetps._train import folder as run_folder
from hetps._train.summary import DIVERGED

FILE_NAME = "results.csv"

_FIGURES = ("timing", "samples", "seconds", "samples_per_second", "test_loss", "test_accuracy")


class SweepResults:
    """The outcome of every run in a sweep's folder, whether finished or not.

    `target` is the accuracy to which the runs' times are compared.
    """

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._points = sweep, sweep.manifest.points
        self._summaries = [sweep.summary(point) or {} for point in self._points]
        self._curves = [
            series.curves(sweep.beside(point), max(summary["minibatches"])).test_accuracy
            if "test_accuracy" in summary
            else []
            for point, summary in zip(self._points, self._summaries, strict=True)
        ]
        self.target = sweep.manifest.target or self._common_target()
        self.trials = [*map(self._result, self._points, self._summaries, self._curves)]

    def _common_target(self) -> float | None:
        """The whole percentage that at least half of the runs reached."""
        bests = [max(percent for _, percent in curve) for curve in self._curves if curve]
        return int(statistics.median_high(bests)) / 100 if bests else None

    def _result(self, point: Point, summary: dict[str, float], curve: series.Points) -> RunResult:
        goal = round(100 * (self.target or 1), 9)
        error = None if summary else self._sweep.error(point)
        failure: Status = "diverged" if error and DIVERGED in error else "failed"
        return RunResult(
            point.name,
            "done" if summary else failure if error else "pending",
            error or "",
            summary.get("samples_per_second"),
            next((seconds for seconds, percent in curve if round(percent, 9) >= goal), None),
            summary.get("seconds_waiting"),
            summary.get("test_accuracy"),
            curve,
        )

    @property
    def groups(self) -> list[RunGroup]:
        """The runs, grouped by all their settings but the seed."""
        found = defaultdict(list)
        for point, trial in zip(self._points, self.trials, strict=True):
            words = (
                value if key == "job" else f"{key} = {value}"
                for key, value in point.settings.items()
                if key.lower() != SEED
            )
            found[", ".join(words) or "all"].append(trial)
        return [RunGroup(*each) for each in found.items()]

    def parts(self) -> Iterator[str]:
        timings = dict.fromkeys(summary["timing"] for summary in self._summaries if summary)
        name = self._sweep.folder.resolve().name
        return comparison.parts(name, self.groups, self.target, " and ".join(timings))

    def write(self) -> None:
        replace_file(self._sweep.folder / FILE_NAME, self._table())
        replace_file(self._sweep.folder / run_folder.REPORT, page.page("hetps sweep", self.parts()))

    def _table(self) -> str:
        runs = zip(self._points, self._summaries, self.trials, strict=True)
        rows = [
            {
                **point.settings,
                "status": trial.status,
                **{key: summary.get(key) for key in _FIGURES},
                "target_accuracy": self.target,
                "seconds_to_target": trial.seconds_to_target,
                "seconds_waiting": trial.seconds_waiting,
                "folder": f"runs/{point.name}",
                "message": " ".join(trial.message.split()),
            }
            for point, summary, trial in runs
        ]
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerows([*map(_inert, row)] for row in (rows[0], *(row.values() for row in rows)))
        return text.getvalue()


def _inert(cell: object) -> object:
    """Quotes text that a spreadsheet would run as a formula."""
    risky = isinstance(cell, str) and re.match(r"(?!-?[\d.]+(e-?\d+)?\Z)\s*[=+\-@]", cell)
    return f"'{cell}" if risky else cell
