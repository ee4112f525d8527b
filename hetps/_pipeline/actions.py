"""A stage's actions, and the one rule for when an action is ready."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple


class Work(StrEnum):
    """What an action does."""

    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHTS = "weight gradient"
    """The part of a backward pass that no other stage waits for."""
    UPDATE = "update"


F, B, W, U = Work


class Action(NamedTuple):
    """One step of a stage: a pass over a micro-batch, or the update for a minibatch.

    Attributes:
        work: "forward", "backward", "weight gradient" or "update". If a schedule has weight
            gradients, its backward passes compute only the gradients of their inputs.
        minibatch: One of the stage's `minibatches`.
        microbatch: Counted from 0. An update has none.
        chunk: Which of the stage's parts of the model, counted from 0.
    """

    work: Work
    minibatch: int
    microbatch: int = 0
    chunk: int = 0


@dataclass(frozen=True)
class StagePosition:
    """A stage's place in its pipeline, and the minibatches to run. It is a schedule's input."""

    stage: int
    stages: int
    minibatches: range
    microbatches: int
    placement: tuple[int, ...]
    """The stage of each part of the model."""

    @cached_property
    def parts(self) -> list[int]:
        """The part of the model that each of this stage's chunks is."""
        return [part for part, stage in enumerate(self.placement) if stage == self.stage]

    @property
    def chunks(self) -> int:
        return len(self.parts)

    @property
    def later(self) -> int:
        """How many stages come after this one."""
        return self.stages - 1 - self.stage

    def source(self, action: Action) -> int | None:
        """The part whose output a pass takes, if there is one."""
        return self._neighbour(action, -1)

    def target(self, action: Action) -> int | None:
        """The part that takes a pass's output, if there is one."""
        return self._neighbour(action, 1)

    def _neighbour(self, action: Action, step: int) -> int | None:
        part = self.parts[action.chunk] + (step if action.work is F else -step)
        return part if action.work in (F, B) and 0 <= part < len(self.placement) else None


class PassKey(NamedTuple):
    """Identifies a pass across all stages, by its part of the model in place of its chunk."""

    work: Work
    minibatch: int
    microbatch: int
    part: int


class StageProgress:
    """Tracks the passes that a stage has run and received, and says which actions are ready.

    - A minibatch starts once the one `delay` before it has been updated.
    - A pass follows the same pass of the micro-batch before, so sums are always taken in one order.
    - A pass needs its input, and a backward pass also its own forward pass.
    - An update follows all of its minibatch's passes.
    """

    def __init__(self, position: StagePosition, delay: int, splits_backward: bool) -> None:
        self.position, self.delay, self.splits_backward = position, delay, splits_backward
        self.started = self.updated = position.minibatches.start - 1
        self._passes = position.microbatches * position.chunks * (2 + splits_backward)
        self._finished: Counter[int] = Counter()
        self._outputs: defaultdict[int, dict[tuple[Work, int, int], Any]] = defaultdict(dict)

    def may_start(self, minibatch: int) -> bool:
        return minibatch == self.started + 1 and minibatch - self.delay <= self.updated

    def is_ready(self, action: Action) -> bool:
        work, minibatch, microbatch, chunk = action
        if work is U:
            return minibatch == self.updated + 1 and self._finished[minibatch] == self._passes
        may_run = minibatch <= self.started or self.may_start(minibatch)
        if minibatch <= self.updated or not may_run:
            return False
        ended, part = self._outputs[minibatch], self.position.parts[chunk]
        source = self.position.source(action)
        return (
            (work, microbatch, part) not in ended
            and (microbatch == 0 or (work, microbatch - 1, part) in ended)
            and (source is None or (work, microbatch, source) in ended)
            and (work is F or (F if work is B else B, microbatch, part) in ended)
        )

    def put(self, key: PassKey, output: Any = None) -> None:
        """Takes the output of a pass that one of this stage's passes needs."""
        self._outputs[key.minibatch][key.work, key.microbatch, key.part] = output

    def assume_input(self, action: Action) -> None:
        """Counts the action's input as received, for a dry run of this stage alone."""
        if (source := self.position.source(action)) is not None:
            self.put(PassKey(*action[:3], source))

    def start(self, action: Action) -> Any:
        """Marks an action as started, and returns its input if it has one."""
        self.started = max(self.started, action.minibatch)
        if (source := self.position.source(action)) is None:
            return None
        outputs, key = self._outputs[action.minibatch], (action.work, action.microbatch, source)
        given, outputs[key] = outputs.get(key), None
        return given

    def finish(self, action: Action) -> PassKey:
        """Marks an action as finished, and returns the key under which to pass on its output."""
        key = PassKey(*action[:3], self.position.parts[action.chunk])
        self.put(key)
        self._finished[action.minibatch] += 1
        if action.work is U:
            self.updated = action.minibatch
            del self._finished[action.minibatch], self._outputs[action.minibatch]
        return key


class ActionQueue:
    """A queue of a schedule's actions, drawn lazily.

    Actions of minibatches past a limit are stepped over, and kept until the limit is raised.
    """

    def __init__(self, actions: Iterable[Action], delay: int) -> None:
        self._actions, self._delay = iter(actions), delay
        self._drawn: list[Action] = []

    def head(self, limit: int) -> Action | None:
        """The first action of a minibatch up to `limit`."""
        for action in self._drawn:
            if action.minibatch <= limit:
                return action
        # No schedule starts a minibatch before it has finished the one `delay` earlier.
        while not self._drawn or self._drawn[-1].minibatch <= limit + self._delay:
            if (drawn := next(self._actions, None)) is None:
                break
            self._drawn.append(drawn)
            if drawn.minibatch <= limit:
                return drawn
        return None

    def remove(self, action: Action) -> None:
        self._drawn.remove(action)
