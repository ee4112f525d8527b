"""Plays a schedule with passes of fixed lengths, to prove it free of deadlock and to draw it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

from hetps._core.errors import InputError
from hetps._pipeline.actions import Action, ActionQueue, B, StagePosition, StageProgress, U

Slot = tuple[int, int, Action]
"""The ticks at which an action starts and ends."""
_Order = Callable[[StagePosition], Sequence[Iterable[Action]]]


class ScheduleError(InputError):
    """A schedule cannot run, at least on this pipeline."""


def timetable(
    order: _Order, stages: Sequence[StageProgress], joint_updates: bool
) -> list[list[Slot]]:
    """Each stage's actions. A pass takes one tick, a whole backward pass two, and an update none.

    An action that is ready stays so. A schedule that ends here therefore ends at any speeds.
    With `joint_updates`, no stage updates before all are about to, as when they share a norm.
    """
    queues = [[ActionQueue(q, each.delay) for q in order(each.position)] for each in stages]
    rows: list[list[Slot]] = [[] for _ in stages]
    last, about_to_update = stages[0].position.minibatches[-1], [0] * len(stages)
    backward_ticks = 1 if stages[0].splits_backward else 2

    def heads(stage: int) -> Iterator[tuple[ActionQueue, Action]]:
        return ((queue, action) for queue in queues[stage] if (action := queue.head(last)))

    def finish(progress: StageProgress, action: Action) -> None:
        key, target = progress.finish(action), progress.position.target(action)
        if target is not None:
            stages[progress.position.placement[target]].put(key)

    def start_one(stage: int, tick: int) -> bool:
        for queue, action in (head for head in heads(stage) if stages[stage].is_ready(head[1])):
            if action.work is U:
                about_to_update[stage] = action.minibatch
                if joint_updates and min(about_to_update) < action.minibatch:
                    continue
            queue.remove(action)
            stages[stage].start(action)
            ticks = {U: 0, B: backward_ticks}.get(action.work, 1)
            rows[stage].append((tick, tick + ticks, action))
            if not ticks:
                finish(stages[stage], action)
            return True
        return False

    for tick in count():
        for progress, row in zip(stages, rows, strict=True):
            if row and row[-1][0] < row[-1][1] == tick:
                finish(progress, row[-1][2])
        for stage, row in enumerate(rows):
            while not (row and row[-1][1] > tick) and start_one(stage, tick):
                pass
        if tick > max((row[-1][1] for row in rows if row), default=0) + 1:
            break
    for stage, progress in enumerate(stages):
        for _, (work, minibatch, microbatch, chunk) in heads(stage):
            raise ScheduleError(
                f"stage {stage} waits for ever to run {work.value!r} of minibatch {minibatch}"
                + f", micro-batch {microbatch}, chunk {chunk}" * (work is not U)
            )
        if progress.updated < last:
            raise ScheduleError(f"stage {stage} never updates minibatch {progress.updated + 1}")
    return rows


def draw(rows: list[list[Slot]], by_minibatch: bool, ticks: int = 32) -> Iterator[str]:
    """F, B and W with a number; small letters for a stage's later chunks; | for an update."""
    for stage, row in enumerate(rows):
        cells = [". "] * min(ticks, max(end for each in rows for _, end, _ in each))
        marks = [" "] * (len(cells) + 1)
        for start, end, (work, minibatch, microbatch, chunk) in row:
            letter = work.name[0].lower() if chunk else work.name[0]
            label = f"{letter}{(minibatch if by_minibatch else microbatch + 1) % 10}"
            for tick in range(start, min(end, len(cells))):
                cells[tick] = label if tick == start else "--"
            if work is U and start < len(marks):
                marks[start] = "|"
        line = "".join(mark + cell for mark, cell in zip(marks, [*cells, ""], strict=True))
        yield f"stage {stage:<2}{line}".rstrip()
