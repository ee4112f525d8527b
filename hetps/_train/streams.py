"""Passes each round's figures on while the job runs: to TensorBoard, and to the user's callback."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from hetps._formats import references
from hetps._formats.hub import optional
from hetps._formats.job import TrainConfig

FOLDER = "tensorboard"

Listener = Callable[[dict[str, float]], object]

_FLUSH_SECONDS = 2


def check(settings: TrainConfig) -> None:
    """Raises before training if one of them cannot be had."""
    if settings.callback:
        references.load(settings.callback, "train.callback")
    if settings.tensorboard:
        optional("tensorboard.summary.writer.event_file_writer", "train.tensorboard")


@contextmanager
def listeners(settings: TrainConfig, run: Path, first_round: int) -> Iterator[list[Listener]]:
    found = [references.load(settings.callback, "train.callback")] if settings.callback else []
    if not settings.tensorboard:
        yield found
        return
    with closing(_TensorBoard(run / FOLDER, first_round)) as board:
        yield [board.write, *found]


class _TensorBoard:
    """An event file, in which the step is the round."""

    def __init__(self, folder: Path, first_round: int) -> None:
        files = optional("tensorboard.summary.writer.event_file_writer", "train.tensorboard")
        self._events = optional("tensorboard.compat.proto.event_pb2", "train.tensorboard")
        self._writer = files.EventFileWriter(str(folder), flush_secs=_FLUSH_SECONDS)
        # TensorBoard then drops the rounds that were lost before a resume.
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        self._writer.add_event(self._events.Event(step=first_round, session_log=start))

    def write(self, figures: dict[str, float]) -> None:
        event = self._events.Event(wall_time=time.time(), step=int(figures["round"]))
        for name in figures.keys() - {"round"}:
            event.summary.value.add(tag=name, simple_value=figures[name])
        self._writer.add_event(event)

    def close(self) -> None:
        self._writer.close()
