"""metrics.csv: one row per round, with the test results on the rounds that were evaluated."""

import csv
from collections import defaultdict
from dataclasses import dataclass
from typing import TextIO

from hetps._runtime.evaluation import Score
from hetps._runtime.journal import Loss

FILE_NAME = "metrics.csv"
COLUMNS = ("round", "samples", "seconds", "loss", "test_loss", "test_accuracy")


@dataclass
class _Round:
    workers: int = 0
    samples: int = 0
    loss: float | None = None
    seconds: float = 0.0
    score: Score | None = None


class Metrics:
    def __init__(self, file: TextIO, workers: int) -> None:
        self._rows, self._workers = csv.writer(file, lineterminator="\n"), workers
        self._rows.writerow(COLUMNS)
        self._open: defaultdict[int, _Round] = defaultdict(_Round)
        self._written = self._samples_written = 0
        self._seconds = 0.0
        self.samples = 0
        self.loss: float | None = None
        """A running mean."""

    def add(self, loss: Loss, paused_seconds: float) -> None:
        tally = self._open[loss.minibatch]
        tally.workers += 1
        tally.samples += loss.samples
        tally.seconds = max(tally.seconds, loss.seconds - paused_seconds)
        self.samples += loss.samples
        if loss.total is not None:
            tally.loss = (tally.loss or 0) + loss.total
            mean = loss.total / loss.samples
            self.loss = mean if self.loss is None else 0.9 * self.loss + 0.1 * mean

    def score(self, round_: int, score: Score | None) -> None:
        self._open[round_].score = score

    def write_before(self, round_: int) -> None:
        """Writes the rounds that all workers have reported, short of one that awaits its score."""
        while self._written + 1 < round_ and self._open[self._written + 1].workers == self._workers:
            self._write()

    def finish(self, score: Score | None) -> None:
        """Writes the rest, with the final score. A run that stopped early may end unevenly."""
        last = max(round_ for round_, tally in self._open.items() if tally.workers)
        self.score(last, score)
        while self._written < last:
            self._write()

    def _write(self) -> None:
        self._written += 1
        tally = self._open.pop(self._written)
        self._samples_written += tally.samples
        self._seconds = max(self._seconds, tally.seconds)
        loss = "" if tally.loss is None else f"{tally.loss / tally.samples:.9g}"
        test = (f"{tally.score.loss:.9g}", tally.score.accuracy) if tally.score else ("", "")
        progress = (self._written, self._samples_written, f"{self._seconds:.6f}")
        self._rows.writerow((*progress, loss, *test))
