"""Plays a schedule with passes of fixed lengths, to prove it free of deadlock and to draw it."""

from collections.abc import Iterator, Sequence

from hetps._core.errors import HetpsError
from hetps._pipeline.schedules.built_in import Action, ActionQueue, Schedule, StagePosition, Work

Slot = tuple[int, int, Action]
"""The ticks at which an action starts and ends."""


def timetable(
    schedule: Schedule, first: StagePosition, delays: Sequence[int], split: bool = False
) -> list[list[Slot]]:
    """Each stage's actions. A forward pass takes one tick, and a whole backward pass two."""
    places = [first._replace(stage=stage) for stage in range(first.stages)]
    agendas = [[ActionQueue(queue, max(delays)) for queue in schedule(place)] for place in places]
    lengths = {Work.FORWARD: 1, Work.BACKWARD: 2 - split, Work.WEIGHTS: 1, Work.UPDATE: 0}
    rows: list[list[Slot]] = [[] for _ in places]
    ends: dict[tuple[Work, int, int, int], int] = {}
    last, tick = first.minibatches[-1], 0

    def ready(place: StagePosition, action: Action) -> bool:
        work, p, m, chunk = action
        needs = [] if (part := place.source(action)) is None else [(work, p, m, part)]
        if work is not Work.FORWARD:
            before = Work.FORWARD if work is Work.BACKWARD else Work.BACKWARD
            needs.append((before, p, m, place.part(chunk)))
        elif p - delays[place.stage] in place.minibatches:
            needs.append((Work.UPDATE, p - delays[place.stage], 0, place.stage))
        return all(ends.get(need, tick + 1) <= tick for need in needs)

    def start_one(place: StagePosition) -> bool:
        for agenda in agendas[place.stage]:
            if (action := agenda.next_within(last)) and ready(place, action):
                agenda.strike(action)
                end = tick + lengths[action.work]
                ends[action.work, action.minibatch, action.microbatch, place.part(action.chunk)] = (
                    end
                )
                rows[place.stage].append((tick, end, action))
                return True
        return False

    while waiting := [
        (n, a) for n, own in enumerate(agendas) for q in own if (a := q.next_within(last))
    ]:
        for place, row in zip(places, rows, strict=True):
            while not (row and row[-1][1] > tick) and start_one(place):
                pass
        if tick > max(ends.values(), default=0):
            stuck = (f"stage {n} at {a.work.value} of {a.minibatch}" for n, a in waiting[:4])
            raise HetpsError(f"the schedule deadlocks: {', '.join(stuck)}")
        tick += 1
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
            if work is Work.UPDATE and start < len(marks):
                marks[start] = "|"
        line = "".join(mark + cell for mark, cell in zip(marks, [*cells, ""], strict=True))
        yield f"stage {stage:<2}{line}".rstrip()
