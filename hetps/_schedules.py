"""Pipeline schedules: for each stage, queues of actions in order of priority.

The stage loop runs the first action that heads a queue and is ready. A schedule only orders
actions; what they wait for is the loop's business.
"""

from collections.abc import Callable, Iterator
from enum import Enum
from typing import NamedTuple


class Work(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


class Action(NamedTuple):
    work: Work
    minibatch: int
    microbatch: int = 0


class Place(NamedTuple):
    stage: int
    stages: int
    minibatches: range
    microbatches: int


Schedule = Callable[[Place], list[Iterator[Action]]]


def hetpipe(place: Place) -> list[Iterator[Action]]:
    """Backward passes when there are any, else forward ones: no fixed order suits unequal devices.

    stage 0   F1 F2 .. B1 F3 B2 F4 ..      With Nm = 2. The staleness rule keeps F3
    stage 1   .. F1 B1 F2 B2 F3 B3 F4      from starting before B1 has ended.
    """
    backward = (Action(work, p) for p in place.minibatches for work in (Work.BACKWARD, Work.UPDATE))
    forward = (Action(Work.FORWARD, p) for p in place.minibatches)
    return [backward, forward]


def one_forward_one_backward(place: Place) -> list[Iterator[Action]]:
    """Fill the pipeline, alternate, drain, update. The numbers here are micro-batches.

    stage 0   F0 F1 .. B0 F2 B1 .. B2 U
    stage 1   .. F0 B0 F1 B1 F2 B2 U
    """
    ahead = place.stages - 1 - place.stage

    def actions() -> Iterator[Action]:
        for p in place.minibatches:
            for tick in range(place.microbatches + ahead):
                if tick < place.microbatches:
                    yield Action(Work.FORWARD, p, tick)
                if tick >= ahead:
                    yield Action(Work.BACKWARD, p, tick - ahead)
            yield Action(Work.UPDATE, p)

    return [actions()]


SCHEDULES: dict[str, Schedule] = {"hetpipe": hetpipe, "1f1b": one_forward_one_backward}
