"""Pipeline schedules: for each stage, queues of actions in order of priority.

The stage loop runs the first action that heads a queue and is ready. A schedule only orders
actions; what they wait for is the loop's business.
"""

from collections.abc import Callable, Iterator
from enum import Enum
from typing import NamedTuple

from hetps._core.ranges import split_evenly


class Work(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHTS = "weight gradient"
    """The part of a backward pass that no other stage waits for."""
    UPDATE = "update"


class Action(NamedTuple):
    work: Work
    minibatch: int
    microbatch: int = 0
    chunk: int = 0
    """Of this stage's. Chunk c of stage s is part c * stages + s of the model."""


class StagePosition(NamedTuple):
    stage: int
    stages: int
    minibatches: range
    microbatches: int
    chunks: int = 1

    @property
    def ahead(self) -> int:
        """How many stages come after this one."""
        return self.stages - 1 - self.stage

    def part(self, chunk: int) -> int:
        return chunk * self.stages + self.stage

    def source(self, action: Action) -> int | None:
        """The part of the model whose result an action needs, if any."""
        step = (action.work is Work.BACKWARD) - (action.work is Work.FORWARD)
        found = self.part(action.chunk) + step if step else -1
        return found if 0 <= found < self.chunks * self.stages else None


Actions = Iterator[Action]
Schedule = Callable[[StagePosition], list[Actions]]

F, B, W, U = Work


def hetpipe(place: StagePosition) -> list[Actions]:
    """Backward passes when there are any, else forward ones: no fixed order suits unequal devices.

    stage 0   F1 F2 .. B1 F3 B2 F4 ..      With Nm = 2. The staleness rule keeps F3
    stage 1   .. F1 B1 F2 B2 F3 B3 F4      from starting before B1 has ended.
    """
    backward = (Action(work, p) for p in place.minibatches for work in (B, U))
    return [backward, (Action(F, p) for p in place.minibatches)]


def _alternate(forward: list[Action], backward: list[Action], ahead: int) -> Actions:
    """`ahead` forward passes, then one of each in turn, then the backward passes that are left."""
    for tick in range(len(forward) + ahead):
        yield from forward[tick : tick + 1]
        if tick >= ahead:
            yield backward[tick - ahead]


def _passes(place: StagePosition, p: int) -> tuple[list[Action], list[Action]]:
    pieces = range(place.microbatches)
    return [Action(F, p, m) for m in pieces], [Action(B, p, m) for m in pieces]


def _flushed(minibatch: Callable[[StagePosition, int], Actions]) -> Schedule:
    """A schedule that drains the pipeline and updates after each minibatch."""

    def schedule(place: StagePosition) -> list[Actions]:
        return [(a for p in place.minibatches for a in (*minibatch(place, p), Action(U, p)))]

    return schedule


@_flushed
def gpipe(place: StagePosition, p: int) -> Actions:
    """Every micro-batch forward, and then every one backward."""
    return _alternate(*_passes(place, p), ahead=place.microbatches)


@_flushed
def one_forward_one_backward(place: StagePosition, p: int) -> Actions:
    """As idle as GPipe, but it holds fewer activations. The numbers are micro-batches.

    stage 0   F0 F1 .. B0 F2 B1 .. B2 U
    stage 1   .. F0 B0 F1 B1 F2 B2 U
    """
    return _alternate(*_passes(place, p), ahead=place.ahead)


@_flushed
def interleaved(place: StagePosition, p: int) -> Actions:
    """Groups of micro-batches go round the stages once for each chunk, in shorter steps."""
    pieces, chunks = range(place.microbatches), range(place.chunks)
    groups = [pieces[cut] for cut in split_evenly(len(pieces), len(pieces) // place.stages or 1)]
    forward = [Action(F, p, m, c) for group in groups for c in chunks for m in group]
    backward = [Action(B, p, m, c) for group in groups for c in reversed(chunks) for m in group]
    return _alternate(forward, backward, (place.chunks - 1) * len(groups[0]) + 2 * place.ahead)


@_flushed
def zero_bubble(place: StagePosition, p: int) -> Actions:
    """ZB-H1: 1F1B in which stage s leaves each weight gradient for s turns, to fill the drain."""
    for action in _alternate(*_passes(place, p), ahead=place.ahead):
        yield action
        if action.work is B and action.microbatch >= place.stage:
            yield Action(W, p, action.microbatch - place.stage)
    yield from (
        Action(W, p, m) for m in range(place.microbatches) if m + place.stage >= place.microbatches
    )


def pipedream(place: StagePosition) -> list[Actions]:
    """1F1B over whole minibatches, without a flush: each keeps the weights that it started on."""

    def actions() -> Actions:
        for p in range(place.minibatches.start, place.minibatches.stop + place.ahead):
            if p in place.minibatches:
                yield Action(F, p)
            if p - place.ahead in place.minibatches:
                yield from (Action(work, p - place.ahead) for work in (B, U))

    return [actions()]


def double_buffered(place: StagePosition) -> list[Actions]:
    """2BW: 1F1B without a flush. A minibatch starts before the one ahead of it has updated."""
    width, first = place.microbatches, place.minibatches.start
    total = width * len(place.minibatches)

    def actions() -> Actions:
        for tick in range(total + place.ahead + 1):
            if tick < total:
                yield Action(F, first + tick // width, tick % width)
            # On the last stage the update must let the next forward pass go first.
            if (done := tick - place.ahead) > 0 and done % width == 0 and not place.ahead:
                yield Action(U, first + done // width - 1)
            if 0 <= done < total:
                yield Action(B, first + done // width, done % width)
                if (done + 1) % width == 0 and place.ahead:
                    yield Action(U, first + done // width)

    return [actions()]


SCHEDULES: dict[str, Schedule] = {
    "hetpipe": hetpipe,
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": interleaved,
    "zero-bubble": zero_bubble,
    "pipedream": pipedream,
    "2bw": double_buffered,
}


class ActionQueue:
    """One queue of actions. Those past a limit are stepped over, and kept for when it is raised."""

    def __init__(self, actions: Actions, delay: int) -> None:
        self._actions, self._delay = actions, delay
        self._drawn: list[Action] = []

    def next_within(self, limit: int) -> Action | None:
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

    def strike(self, action: Action) -> None:
        self._drawn.remove(action)
