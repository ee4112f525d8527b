"""Schedules, and the traits that follow from their actions: delay, memory and idle time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from hetps._pipeline.actions import Action, ActionQueue, B, F, StagePosition, StageProgress, U, W
from hetps._pipeline.timetable import ScheduleError, Slot, timetable

Queues = Sequence[Iterable[Action]]
ChunkPlacement = Callable[[int, int], Iterable[int]]

# A schedule's traits are read off a pipeline of this shape.
_STAGES, _MICROBATCHES, _CHUNKS = 4, 8, 2


def one_chunk_each(stages: int, chunks: int) -> range:
    return range(stages)


@dataclass(frozen=True, eq=False)
class Schedule:
    """A pipeline schedule: the order of each stage's actions, and where the model's parts go.

    hetps works out the rest from these: the staleness, the memory and the idle time.

    Args:
        order: Takes a stage, and returns a list of queues, each an iterable of `Action`s. The
            stage has `stage` and `stages`, its `minibatches` as a range, and how many
            `microbatches` and `chunks` it has. It runs the first action that heads a queue and is
            ready. With several queues, `pipeline.Nm` limits the minibatches in flight. Raise
            `ValueError` for a pipeline that the schedule cannot run.
        placement: Takes the number of stages and `pipeline.chunks`, and returns the stage of each
            part of the model. Stage 0 has the first part, and all stages have equally many. By
            default each has one.
    """

    order: Callable[[StagePosition], Queues]
    placement: ChunkPlacement = one_chunk_each

    @classmethod
    def flushed(
        cls,
        passes: Callable[[StagePosition, int], Iterable[Action]],
        placement: ChunkPlacement = one_chunk_each,
    ) -> "Schedule":
        """Makes a schedule that finishes and updates each minibatch before it starts the next.

        Args:
            passes: Takes a stage and a minibatch, and returns that minibatch's passes in order.
            placement: As for `Schedule`.

        Returns:
            The schedule.
        """

        def order(at: StagePosition) -> Queues:
            return [(a for p in at.minibatches for a in (*passes(at, p), Action(U, p)))]

        return cls(order, placement)

    def __call__(self, position: StagePosition) -> Queues:
        return self.order(position)


class Traits(NamedTuple):
    """The properties of a schedule that hold on any pipeline."""

    dynamic: bool
    """It has several queues, so the timing decides the order."""
    cuts_minibatch: bool
    splits_backward: bool


class Peak(NamedTuple):
    """The most that a stage holds at once."""

    versions: int
    """Of its weights: one for each minibatch in flight."""
    activations: int
    """In micro-batches of one chunk."""
    deferred: int
    """Weight gradients that are still to be computed, in the same unit."""


@cache
def traits_of(schedule: Schedule) -> Traits:
    placement = tuple(schedule.placement(_STAGES, _CHUNKS))
    queues = schedule(StagePosition(0, _STAGES, range(1, 2), _MICROBATCHES, placement))
    actions = [action for queue in queues for action in queue]
    splits_backward = any(action.work is W for action in actions)
    return Traits(len(queues) > 1, any(action.microbatch for action in actions), splits_backward)


@dataclass(frozen=True)
class Pipeline:
    """A schedule together with a job's settings. Its methods take a worker's number of stages.

    `in_flight` is Nm, and `pieces` is `pipeline.microbatches`, which not every schedule uses.
    """

    schedule: Schedule
    in_flight: int = _STAGES
    pieces: int = _MICROBATCHES
    chunks: int = _CHUNKS

    @cached_property
    def traits(self) -> Traits:
        return traits_of(self.schedule)

    @cached_property
    def microbatches(self) -> int:
        return self.pieces if self.traits.cuts_minibatch else 1

    @property
    def flushes(self) -> bool:
        """Whether every minibatch sees all of its worker's earlier updates."""
        return max(Pipeline(self.schedule).delays(_STAGES)) == 1

    @property
    def stashes(self) -> bool:
        """Whether each minibatch runs on older weights, of an age that the order fixes."""
        return not (self.flushes or self.traits.dynamic)

    @property
    def staggers(self) -> bool:
        """Whether the age of the weights differs from stage to stage."""
        return len(set(Pipeline(self.schedule).delays(_STAGES))) > 1

    @property
    def can_share_norm(self) -> bool:
        """Whether a worker's stages can all learn its gradient's norm before any updates."""
        return not self.staggers and _bubble(self.schedule, joint_updates=True) is not None

    @property
    def bubble(self) -> float:
        """Its idle time between two flushes, as a share of 1F1B's."""
        return _bubble(self.schedule, joint_updates=False) or 0

    @property
    def holds_all_activations(self) -> bool:
        """Whether, like GPipe, it lets all of a minibatch be on its way at once."""
        typical = Pipeline(self.schedule)
        return typical.peak(0, _STAGES).activations == _MICROBATCHES * typical.chunks_of(_STAGES)

    def placement(self, stages: int) -> tuple[int, ...]:
        """The stage of each part of the model."""
        return tuple(self.schedule.placement(stages, self.chunks)) if stages > 1 else (0,)

    def chunks_of(self, stages: int) -> int:
        return len(self.placement(stages)) // stages

    def position(self, stage: int, stages: int, minibatches: range) -> StagePosition:
        return StagePosition(stage, stages, minibatches, self.microbatches, self.placement(stages))

    def progress(self, stage: int, stages: int, minibatches: range) -> StageProgress:
        position = self.position(stage, stages, minibatches)
        return StageProgress(position, self.delays(stages)[stage], self.traits.splits_backward)

    @cache  # noqa: B019
    def delays(self, stages: int) -> Sequence[int]:
        """For each stage: minibatch p starts once minibatch p - delay has been updated."""
        if self.traits.dynamic:
            return [self.in_flight] * stages
        return [self.peak(stage, stages).versions for stage in range(stages)]

    @cache  # noqa: B019
    def peak(self, stage: int, stages: int) -> Peak:
        frees, most = W if self.traits.splits_backward else B, Peak(0, 0, 0)
        started = updated = activations = deferred = 0
        for work, minibatch, *_ in self._most_demanding_order(stage, stages):
            started, updated = max(started, minibatch), updated + (work is U)
            activations += (work is F) - (work is frees)
            deferred += (work is B) - (work is frees)
            most = Peak(*map(max, most, (started - updated, activations, deferred)))
            # It is steady by its second update, or by its first if nothing is then in flight.
            if updated > 1 or started == updated:
                break
        return most

    def _most_demanding_order(self, stage: int, stages: int) -> Iterator[Action]:
        """Where the timing decides, activations come at once and gradients as late as they can."""
        position = self.position(stage, stages, range(1, 2 * stages + self.in_flight + 2))
        if len(orders := self.schedule(position)) == 1:
            yield from orders[0]
            return
        progress = StageProgress(position, self.in_flight, self.traits.splits_backward)
        queues, last = [ActionQueue(o, self.in_flight) for o in orders], position.minibatches[-1]
        while heads := [(queue, action) for queue in queues if (action := queue.head(last))]:
            for _, action in heads:
                if action.work is F:
                    progress.assume_input(action)
            queue, action = next((head for head in heads if progress.is_ready(head[1])), heads[0])
            queue.remove(action)
            progress.start(action)
            progress.finish(action)
            yield action

    def play(
        self, stages: int, minibatches: range, joint_updates: bool = False
    ) -> list[list[Slot]]:
        """The timetable of these minibatches. It raises `ScheduleError` if they deadlock."""
        progress = [self.progress(stage, stages, minibatches) for stage in range(stages)]
        return timetable(self.schedule, progress, joint_updates)


@cache
def _bubble(schedule: Schedule, joint_updates: bool) -> float | None:
    """The idle time of a typical pipeline, as a share of 1F1B's. None if it deadlocks."""
    try:
        rows = (typical := Pipeline(schedule)).play(_STAGES, range(1, 4), joint_updates)
    except ScheduleError:
        return None
    *_, before, last = (end for _, end, action in rows[0] if action.work is U)
    ticks = 3 * typical.chunks_of(_STAGES)  # Of one micro-batch on one stage.
    return ((last - before) / ticks - typical.microbatches) / (_STAGES - 1)
