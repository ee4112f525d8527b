"""HetPipe, GPipe, 1F1B, interleaved 1F1B, ZB-H1, PipeDream and 2BW."""

from collections.abc import Iterator

from hetps._core.ranges import split_evenly
from hetps._pipeline.actions import Action, B, F, StagePosition, U, W
from hetps._pipeline.schedule import Queues, Schedule

Actions = Iterator[Action]


@Schedule
def hetpipe(at: StagePosition) -> Queues:
    """Backward passes when there are any, else forward ones: no fixed order suits unequal devices.

    stage 0   F1 F2 .. B1 F3 B2 F4 ..      With Nm = 2, which keeps F3 from
    stage 1   .. F1 B1 F2 B2 F3 B3 F4      starting before B1 has ended.
    """
    backward = (Action(work, p) for p in at.minibatches for work in (B, U))
    return [backward, (Action(F, p) for p in at.minibatches)]


def _alternate(forward: list[Action], backward: list[Action], ahead: int) -> Actions:
    """`ahead` forward passes, then one of each in turn, then the backward passes that are left."""
    for tick in range(len(forward) + ahead):
        yield from forward[tick : tick + 1]
        if tick >= ahead:
            yield backward[tick - ahead]


def _passes(at: StagePosition, p: int) -> tuple[list[Action], list[Action]]:
    pieces = range(at.microbatches)
    return [Action(F, p, m) for m in pieces], [Action(B, p, m) for m in pieces]


@Schedule.flushed
def gpipe(at: StagePosition, p: int) -> Actions:
    """Every micro-batch forward, and then every one backward."""
    return _alternate(*_passes(at, p), ahead=at.microbatches)


@Schedule.flushed
def one_forward_one_backward(at: StagePosition, p: int) -> Actions:
    """As idle as GPipe, but it holds fewer activations. The numbers are micro-batches.

    stage 0   F0 F1 .. B0 F2 B1 .. B2 U
    stage 1   .. F0 B0 F1 B1 F2 B2 U
    """
    return _alternate(*_passes(at, p), ahead=at.later)


def _round_the_stages(at: StagePosition, p: int) -> Actions:
    """Groups of micro-batches go round the stages once for each chunk, in shorter steps."""
    pieces, chunks = range(at.microbatches), range(at.chunks)
    groups = [pieces[cut] for cut in split_evenly(len(pieces), len(pieces) // at.stages or 1)]
    forward = [Action(F, p, m, c) for group in groups for c in chunks for m in group]
    backward = [Action(B, p, m, c) for group in groups for c in reversed(chunks) for m in group]
    return _alternate(forward, backward, (at.chunks - 1) * len(groups[0]) + 2 * at.later)


interleaved = Schedule.flushed(_round_the_stages, lambda stages, chunks: [*range(stages)] * chunks)


@Schedule.flushed
def zero_bubble(at: StagePosition, p: int) -> Actions:
    """ZB-H1: 1F1B in which stage s leaves each weight gradient for s turns, to fill the drain."""
    for action in _alternate(*_passes(at, p), ahead=at.later):
        yield action
        if action.work is B and action.microbatch >= at.stage:
            yield Action(W, p, action.microbatch - at.stage)
    yield from (Action(W, p, m) for m in range(at.microbatches) if m + at.stage >= at.microbatches)


@Schedule
def pipedream(at: StagePosition) -> Queues:
    """1F1B over whole minibatches, without a flush: each keeps the weights that it started on."""

    def actions() -> Actions:
        for p in range(at.minibatches.start, at.minibatches.stop + at.later):
            if p in at.minibatches:
                yield Action(F, p)
            if p - at.later in at.minibatches:
                yield from (Action(work, p - at.later) for work in (B, U))

    return [actions()]


@Schedule
def double_buffered(at: StagePosition) -> Queues:
    """2BW: 1F1B without a flush. A minibatch starts before the one ahead of it has updated."""
    width, first = at.microbatches, at.minibatches.start
    total = width * len(at.minibatches)
    if width < at.stages:
        raise ValueError(
            "it needs as many micro-batches as stages, or it would need a third version; set "
            f"pipeline.microbatches to {at.stages} or more"
        )

    def actions() -> Actions:
        for tick in range(total + at.later + 1):
            if tick < total:
                yield Action(F, first + tick // width, tick % width)
            # On the last stage the update must let the next forward pass go first.
            if (done := tick - at.later) > 0 and done % width == 0 and not at.later:
                yield Action(U, first + done // width - 1)
            if 0 <= done < total:
                yield Action(B, first + done // width, done % width)
                if (done + 1) % width == 0 and at.later:
                    yield Action(U, first + done // width)

    return [actions()]
