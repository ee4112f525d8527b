"""Schedules by name: the built-in ones, and those that users add."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import product

from hetps._core.errors import InputError, suggest
from hetps._formats import references
from hetps._pipeline.actions import Action, StagePosition, Work
from hetps._pipeline.schedule import Pipeline, Queues, Schedule
from hetps._pipeline.schedules import built_in, zero_bubble_v
from hetps._pipeline.timetable import ScheduleError

SCHEDULES = {
    "hetpipe": built_in.hetpipe,
    "1f1b": built_in.one_forward_one_backward,
    "zero-bubble": built_in.zero_bubble,
    "interleaved": built_in.interleaved,
    "gpipe": built_in.gpipe,
    "zero-bubble-v": zero_bubble_v.zero_bubble_v,
    "pipedream": built_in.pipedream,
    "2bw": built_in.double_buffered,
}
"""The built-in ones. Of two that are equally fast, the planner takes the earlier."""
BASELINE = "1f1b"

_RULES = (
    "Each pass must come once, after its input and after the same pass of the micro-batch before; "
    "each update after all passes of its minibatch"
)
_registered: dict[str, Schedule] = {}


def register_schedule(name: str, schedule: Schedule) -> None:
    """Proves a schedule complete and free of deadlock, and offers it as `pipeline.schedule`.

    It is played on 1 to 5 stages with 1 to 8 micro-batches, and again on each pipeline that uses
    it. Call this on every rank, before `hetps.train`. For the command line, a job can instead name
    the schedule as "module:name".

    Args:
        name: Small letters, digits, `-` and `_`.
        schedule: A `Schedule`. It must run on 4 stages with 8 micro-batches.

    Raises:
        HetpsError: The name is taken, or the schedule leaves out an action, repeats one or
            deadlocks. The message names the pipeline, the stage and the action.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise InputError(f"name the schedule in small letters, digits, - and _, not {name!r}")
    if name in SCHEDULES or name in _registered:
        raise InputError(f"the name {name!r} is taken by another schedule; choose another")
    _registered[name] = _proved(name, _as_schedule(name, schedule))


def find(name: str) -> Schedule:
    """The schedule that `pipeline.schedule` names: built in, registered, or "module:name"."""
    if ":" in name:
        return _proved(name, _as_schedule(name, references.load(name, "pipeline.schedule")))
    if name not in (known := SCHEDULES | _registered):
        raise InputError(
            f"pipeline.schedule cannot be {name!r}. {suggest(name, known)} Name one of your own as "
            '"module:name", or call hetps.register_schedule first.'
        )
    return known[name]


def check(name: str, pipeline: Pipeline, stages: int) -> None:
    """Refuses a pipeline that the schedule cannot run. A user's schedule is played on it."""
    try:
        if pipeline.schedule in SCHEDULES.values():
            pipeline.peak(0, stages)
        else:
            _prove(name, pipeline, stages)
    except ValueError as error:
        raise InputError(f'the schedule "{name}" cannot run this job: {error}.') from None


def _as_schedule(name: str, given: object) -> Schedule:
    if not isinstance(given, Schedule):
        raise InputError(f"the schedule {name!r} is a {type(given).__name__}, not a hetps.Schedule")
    return given


@cache
def _proved(name: str, given: Schedule) -> Schedule:
    """A user's schedule, proved on small pipelines and wrapped so that each action is validated."""

    def order(position: StagePosition) -> Queues:
        return [_validated(queue, position) for queue in given.order(position)]

    schedule = Schedule(order, given.placement)
    check(name, Pipeline(schedule), 4)
    for stages, pieces in product(range(1, 6), range(1, 9)):
        with suppress(ValueError):
            _prove(name, Pipeline(schedule, stages, pieces), stages)
    return schedule


def _prove(name: str, pipeline: Pipeline, stages: int) -> None:
    try:
        placement, chunks = pipeline.placement(stages), pipeline.chunks_of(stages)
        if placement[:1] != (0,) or sorted(placement) != sorted([*range(stages)] * chunks):
            raise ScheduleError(
                f"it places the parts on the stages {list(placement)}, but stage 0 must have the "
                "first, and all stages equally many"
            )
        delays = pipeline.delays(stages)
        for joint_updates in {False, pipeline.can_share_norm}:
            pipeline.play(stages, range(1, max(delays) + 3), joint_updates)
        if (pipeline.flushes and max(delays) > 1) or (len({*delays}) > 1 and not pipeline.staggers):
            raise ScheduleError("it keeps other minibatches in flight than on 4 stages")
    except ScheduleError as error:
        raise ScheduleError(
            f'the schedule "{name}" fails with {stages} stages and {pipeline.pieces} '
            f"micro-batches: {error}. {_RULES}."
        ) from None


def _validated(queue: Iterable[Action], at: StagePosition) -> Iterator[Action]:
    allowed = ([*Work], at.minibatches, range(at.microbatches), range(at.chunks))
    for action in queue:
        if not isinstance(action, Action) or not all(a in b for a, b in zip(action, allowed)):  # noqa: B905
            raise ScheduleError(f"stage {at.stage} cannot run {action!r}")
        yield action._replace(work=Work(action.work))
