"""What the coordinator is given to write to, and what it returns when the run ends."""

from collections.abc import Callable, Sequence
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
from hetps._train.rank_log import LossReport, RankUsage
from hetps._train.streams import Listener

Reason = Literal["completed", "target_accuracy", "max_seconds", "interrupted", "diverged"]


@dataclass(frozen=True)
class RunFiles:
    """The open files that grow during a run."""

    trace: BinaryIO
    record: BinaryIO
    metrics: TextIO

    def lengths(self) -> dict[str, int]:
        """Flushes the files, and returns their lengths by name."""
        files: list[IO[Any]] = [self.trace, self.record, self.metrics]
        names = (trace.FILE_NAME, record.FILE_NAME, metrics.FILE_NAME)
        for file in files:
            file.flush()
        return {name: file.tell() for name, file in zip(names, files, strict=True)}


@dataclass(frozen=True)
class Progress:
    """The figures that are shown while a run trains."""

    samples: int
    seconds: float
    loss: float | None
    accuracy: float | None


Show = Callable[[Progress], None]
Display = Callable[[ExecutionPlan], AbstractContextManager[Show]]


def no_display(plan: ExecutionPlan) -> AbstractContextManager[Show]:
    return nullcontext(lambda progress: None)


@dataclass(frozen=True)
class RunIO:
    """The coordinator's files, progress display and checkpoints."""

    files: RunFiles
    show: Show = lambda progress: None
    store: CheckpointStore | None = None
    resumed: Checkpoint | None = None
    threads: int = 1
    """The number of BLAS threads, for the record."""
    timing: str = "simulated"
    """Whether times are measured, emulated or simulated: the least real over all attempts."""
    listeners: Sequence[Listener] = ()


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended: why, with which weights, and with the figures for the summary."""

    reason: Reason
    weights: dict[str, Array]
    """The parameters and the state, under the model's own names."""
    ending: record.Ending
    samples: int
    seconds: float
    attempt_seconds: float
    timing: str
    score: Score | None
    seconds_to_target: float | None
    first_bad_loss: LossReport | None
    usage: list[RankUsage]
    checkpoint: int | None
    """The step of the latest checkpoint."""

    @property
    def utilisation(self) -> list[float]:
        """For each rank, the share of this attempt in which it computed."""
        work = (*(each.value for each in Work), trace.SERVE)
        busy = (sum(each.seconds.get(name, 0) for name in work) for each in self.usage)
        return [seconds / self.attempt_seconds for seconds in busy]
