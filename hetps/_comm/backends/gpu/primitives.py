"""Lowers a plan for the GPU, by fusing its steps into passes that touch each element once.

    steps        send 2 | reduce 1   send 1 | reduce 0   send 0 | receive 2   send 2 | receive 1
    primitives   x      | x + peer          | x + peer          | peer               | peer
                 > peer | > peer            | > peer, out       | > peer, out        | > out

Values are combined in the plan's order, so the bits are those of the other executors.
"""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from hetps._comm.algorithms.collective import Collective, Team
from hetps._comm.algorithms.plan import Plan, Step

SLOTS = 8
"""In the FIFO of each channel, from each rank to each other."""
IN_FLIGHT = 2
"""A primitive takes this many slices in turn, so the next rank can start on the first."""

Space = IntEnum("Space", "X OUT SCRATCH FROM_PEER TO_PEER", start=0)
"""Where an operand is."""


class Operand(NamedTuple):
    """What a primitive reads or writes. `number` is a peer, or the index of a scratch buffer."""

    space: Space
    number: int = 0
    goes_first: bool = False
    """Whether this source is on the left of the op, and the earlier ones' total on the right."""


class Primitive(NamedTuple):
    """One pass over a chunk, which reduces its sources in order, and writes every target."""

    chunk: int
    sources: list[Operand]
    targets: list[Operand]


_X, _OUT = Operand(Space.X), Operand(Space.OUT)


def fuse(plans: Sequence[Plan], collective: Collective, team: Team) -> list[list[Primitive]]:
    """Each rank's primitives, given each rank's plan. Empty if they cannot run as a kernel.

    A plan's sends never wait, but the kernel's do while the FIFO is full. Chunks do not depend on
    each other, so a plan that sends too much ahead is run on one group of chunks after another.
    """
    chunks, groups = plans[0].chunks, 1
    while groups < 2 * chunks:
        programs: list[list[Primitive]] = [[] for _ in plans]
        for rank, plan in enumerate(plans):
            wanted = collective.wants.of(team._replace(rank=rank), chunks)
            for group in (range(first, chunks, groups) for first in range(groups)):
                programs[rank] += _fused(plan.steps, rank, group, wanted)
        if all(map(_fits_scratch, programs)) and not deadlocks(programs):
            return programs
        groups *= 2
    return []


def _fused(steps: Iterable[Step], rank: int, group: range, wanted: range) -> list[Primitive]:
    primitives: list[Primitive] = []
    makers: dict[int, Primitive] = {}  # Of the latest value of each chunk that has changed.
    scratch: dict[int, Operand] = {}

    def stored(chunk: int) -> Operand:
        if chunk not in makers:
            return _X
        place = scratch.setdefault(chunk, Operand(Space.SCRATCH, len(scratch)))
        if place not in makers[chunk].targets:
            makers[chunk].targets.append(place)
        return place

    for step, chunk in ((each, c) for each in steps for c in each.chunks if c in group):
        # The last primitive's value is still in the threads' registers.
        last = primitives[-1] if primitives and primitives[-1].chunk == chunk else None
        if step.verb == "send":
            target = Operand(Space.TO_PEER, step.peer)
            if not last or target in last.targets:
                primitives.append(last := Primitive(chunk, [stored(chunk)], []))
            last.targets.append(target)
            continue
        source = Operand(Space.FROM_PEER, step.peer, goes_first=step.peer < rank)
        if step.verb == "receive":
            primitives.append(last := Primitive(chunk, [], []))
        elif not last or last.targets or source in last.sources:
            primitives.append(last := Primitive(chunk, [stored(chunk)], []))
        last.sources.append(source)
        makers[chunk] = last
    readers = {primitive.chunk: primitive for primitive in primitives}
    for chunk in (chunk for chunk in wanted if chunk in group):
        if not (maker := makers.get(chunk) or readers.get(chunk)):
            primitives.append(maker := Primitive(chunk, [_X], []))
        maker.targets.append(_OUT)
    return primitives


def one_hop(collective: Collective, team: Team) -> list[Primitive]:
    """The algorithm "direct": every rank gives every other what it wants, to sum in rank order."""
    me, chunks = team.rank, collective.chunks(team.size) or 1
    teams = [team._replace(rank=rank) for rank in range(team.size)]
    has, wants = (
        [held.of(each, chunks) for each in teams] for held in (collective.has, collective.wants)
    )
    sends, receives = [], []
    for chunk in has[me]:
        takers = [rank for rank in range(team.size) if rank != me and chunk in wants[rank]]
        if takers:
            sends.append(Primitive(chunk, [_X], [Operand(Space.TO_PEER, rank) for rank in takers]))
    for chunk in wants[me]:
        givers = [rank for rank in range(team.size) if chunk in has[rank]]
        sources = [_X if rank == me else Operand(Space.FROM_PEER, rank) for rank in givers]
        receives.append(Primitive(chunk, sources, [_OUT]))
    return [*sends, *receives]


def _fits_scratch(program: list[Primitive]) -> bool:
    """A rank's scratch buffers are the slots of its FIFO to itself."""
    used = (o.number for each in program for o in each.targets if o.space is Space.SCRATCH)
    return all(number < SLOTS // IN_FLIGHT for number in used)


def deadlocks(programs: Sequence[list[Primitive]]) -> bool:
    """Whether the ranks would wait for each other's messages or free slots for ever.

    One run through the primitives stands for all: the rank that is furthest behind is never held
    up by the messages of later slices.
    """
    left = [deque(each for each in program for _ in range(IN_FLIGHT)) for program in programs]
    unread: Counter[tuple[int, int]] = Counter()

    def advance(rank: int) -> bool:
        before = len(queue := left[rank])
        while queue:
            reads = [(o.number, rank) for o in queue[0].sources if o.space is Space.FROM_PEER]
            writes = [(rank, o.number) for o in queue[0].targets if o.space is Space.TO_PEER]
            if not all(unread[fifo] for fifo in reads) or any(unread[f] == SLOTS for f in writes):
                break
            unread.subtract(reads)
            unread.update(writes)
            queue.popleft()
        return len(queue) < before

    while sum(map(advance, range(len(programs)))):
        pass
    return any(left)
