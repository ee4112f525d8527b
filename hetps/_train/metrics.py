"""metrics.csv: one row per round, with the test results on the rounds that were evaluated."""

import copy
import csv
from collections.abc import Sequence
from typing import TextIO

import msgspec

from hetps._train.evaluation import Score
from hetps._train.plan.attempt import Attempt
from hetps._train.rank_log import LossReport
from hetps._train.streams import Listener

FILE_NAME = "metrics.csv"
HEADING = "round,samples,seconds,loss,test_loss,test_accuracy\n"


class _Round(msgspec.Struct, array_like=True):
    """The sums of what the workers have reported so far about one round."""

    workers: int = 0
    samples: int = 0
    loss: float | None = None
    seconds: float = 0.0
    score: tuple[float | None, float | None] | None = None
    surplus: float = 0.0
    """By how much the loss's count exceeds the samples."""
    metrics: dict[str, float] = {}


class MetricsState(msgspec.Struct):
    """The last row that was written, and what is known of later rounds."""

    round: int = 0
    samples: int = 0
    seconds: float = 0.0
    open: dict[int, _Round] = {}


class Metrics:
    """Sums the workers' losses by round, and writes each round's row once it is complete."""

    def __init__(
        self,
        file: TextIO,
        attempt: Attempt,
        tally: MetricsState,
        listeners: Sequence[Listener] = (),
    ) -> None:
        self._listeners = listeners
        self._rows, self._workers = csv.writer(file, lineterminator="\n"), len(attempt.start)
        self._tally = copy.deepcopy(tally)
        self.samples = tally.samples + sum(each.samples for each in tally.open.values())
        self.loss: float | None = None
        """A running mean."""
        if not attempt.same_workers:  # Nobody is left to complete the open rounds.
            for round_ in self._tally.open.values():
                round_.workers = self._workers

    def tally(self) -> MetricsState:
        """A copy of its state, for a checkpoint."""
        return copy.deepcopy(self._tally)

    def add(self, loss: LossReport, paused_seconds: float) -> None:
        round_ = self._round(loss.minibatch)
        round_.workers += 1
        round_.samples += loss.samples
        round_.seconds = max(round_.seconds, loss.seconds - paused_seconds)
        round_.surplus += loss.count - loss.samples
        self.samples += loss.samples
        if loss.total is not None and loss.count:
            round_.loss = (round_.loss or 0) + loss.total
            mean = loss.total / loss.count
            self.loss = mean if self.loss is None else 0.9 * self.loss + 0.1 * mean

    def score(self, number: int, score: Score | None) -> None:
        if score and number > self._tally.round:
            round_ = self._round(number)
            round_.score, round_.metrics = (score.loss, score.accuracy), score.metrics

    def write_before(self, number: int) -> None:
        """Writes the rounds that all workers have reported, short of one that awaits its score."""
        tally = self._tally
        while tally.round + 1 < number and self._round(tally.round + 1).workers == self._workers:
            self._write()

    def finish(self, score: Score | None) -> None:
        """Writes the rest, with the final score. A run that stopped early may end unevenly."""
        last = max((number for number, each in self._tally.open.items() if each.workers), default=0)
        self.score(last, score)
        while self._tally.round < last:
            self._write()

    def _round(self, number: int) -> _Round:
        return self._tally.open.setdefault(number, _Round())

    def _write(self) -> None:
        tally = self._tally
        tally.round += 1
        round_ = tally.open.pop(tally.round)
        tally.samples += round_.samples
        tally.seconds = max(tally.seconds, round_.seconds)
        test_loss, accuracy = round_.score or (None, None)
        loss = None if round_.loss is None else round_.loss / (round_.samples + round_.surplus)
        losses = ("" if each is None else f"{each:.9g}" for each in (loss, test_loss))
        self._rows.writerow((tally.round, tally.samples, f"{tally.seconds:.6f}", *losses, accuracy))
        values = (tally.round, tally.samples, tally.seconds, loss, test_loss, accuracy)
        for listener in self._listeners:
            named = zip(HEADING.strip().split(","), values, strict=True)
            own = {f"test_{name}": value for name, value in round_.metrics.items()}
            listener(own | {name: value for name, value in named if value is not None})
