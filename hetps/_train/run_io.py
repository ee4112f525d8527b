"""What the chief is given, and what it gives back."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, Literal, TextIO

from hetps._core.devices import Array
from hetps._formats import trace
from hetps._pipeline.actions import Work
from hetps._sync import record
from hetps._train import metrics
from hetps._train.checkpoint.store import Checkpoint, CheckpointStore
from hetps._train.evaluation import Score
from hetps._train.plan.execution import ExecutionPlan
from hetps._train.rank_log import LossReport, PeakUsage

Reason = Literal["completed", "target_accuracy", "max_seconds", "interrupted", "diverged"]


@dataclass(frozen=True)
class RunFiles:
    trace: BinaryIO
    record: BinaryIO
    metrics: TextIO

    def lengths(self) -> dict[str, int]:
        """By name, once all that was written is in them."""
        files: list[IO[Any]] = [self.trace, self.record, self.metrics]
        names = (trace.FILE_NAME, record.FILE_NAME, metrics.FILE_NAME)
        for file in files:
            file.flush()
        return {name: file.tell() for name, file in zip(names, files, strict=True)}


@dataclass(frozen=True)
class Progress:
    samples: int
    seconds: float
    loss: float | None
    accuracy: float | None


Display = Callable[[ExecutionPlan], AbstractContextManager[Callable[[Progress], None]]]


def no_display(plan: ExecutionPlan) -> AbstractContextManager[Callable[[Progress], None]]:
    return nullcontext(lambda progress: None)


@dataclass(frozen=True)
class RunIO:
    """The chief's ties to the world outside the run."""

    files: RunFiles
    show: Callable[[Progress], None] = lambda progress: None
    store: CheckpointStore | None = None
    resumed: Checkpoint | None = None
    threads: int = 1
    """Of BLAS, for the record."""
    timing: str = "simulated"
    """The least real of all legs' clocks."""


@dataclass(frozen=True)
class Outcome:
    reason: Reason
    weights: dict[str, Array]
    ending: record.Ending
    samples: int
    seconds: float
    attempt_seconds: float
    timing: str
    score: Score | None
    seconds_to_target: float | None
    first_bad_loss: LossReport | None
    held: list[PeakUsage]
    spent: list[dict[str, float]]
    """For each rank, the seconds of each kind of span in this leg's trace."""
    memory: list[int]
    checkpoint: int | None
    """The step of the latest."""

    @property
    def utilisation(self) -> list[float]:
        """For each rank, the share of this leg in which it computed."""
        work = (*(each.value for each in Work), trace.SERVE)
        return [
            sum(each.get(name, 0) for name in work) / self.attempt_seconds for each in self.spent
        ]
