"""Proves plans right and free of deadlock, by running them on symbols in place of numbers.

The executor waits only where `Step` says, and matches each pair's messages in order. So what a
plan computes does not depend on timing, and one symbolic run stands for every real one.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hetps._comm.algorithms.collective import Collective, Team
from hetps._comm.algorithms.plan import Algorithm, Plan, Step
from hetps._core.errors import HetpsError

SIZES = range(1, 34)


class _Value(NamedTuple):
    """A symbol that stands for the contents of a chunk."""

    ranks: frozenset[int]
    """Whose inputs are in it."""
    ordering: int
    """Equal for values that were combined in the same order, and so have the same bits."""


class _Flaw(Exception):
    """What is wrong with a plan. `check` adds the team for which it is wrong."""


def prove(collective: Collective, algorithm: Algorithm, sizes: Iterable[int] = SIZES) -> None:
    """Checks each number of ranks, with the first and the last as root, on one host and more."""
    for size in sizes:
        for root in {0, size - 1} if collective.rooted else {0}:
            for hosts in set(_placements(size)):
                # Several hosts also have their ranks in another order, as NVLink may put them.
                order = (*range(0, size, 2), *range(1, size, 2)) if any(hosts) else ()
                check(collective, algorithm, Team(0, size, root, hosts, order))


def _placements(size: int) -> Iterator[tuple[int, ...]]:
    yield (0,) * size
    yield tuple(range(size))
    yield tuple(rank % 3 for rank in range(size))
    yield tuple(rank // 4 for rank in range(size))


def check(collective: Collective, algorithm: Algorithm, team: Team) -> None:
    """Raises `HetpsError` unless the plans of all ranks of this team are correct together."""
    teams, root, hosts = [team._replace(rank=n) for n in range(team.size)], team.root, team.hosts
    try:
        _SymbolicRun(collective, teams, [algorithm(team) for team in teams]).verify()
    except _Flaw as flaw:
        setting = f"{len(hosts)} ranks" + f" with root {root}" * collective.rooted
        setting += f" on hosts {list(hosts)}" * (len(set(hosts)) > 1)
        raise HetpsError(f"this {collective.name} plan is wrong for {setting}: {flaw}") from None


class _SymbolicRun:
    """Runs the plans of all ranks on `_Value`s, with a queue of messages for each pair."""

    def __init__(self, collective: Collective, teams: list[Team], plans: list[Plan]) -> None:
        _check_form(collective, plans)
        self._collective, self._teams, self._chunks = collective, teams, plans[0].chunks
        self._steps = [deque(plan.steps) for plan in plans]
        self._values = [
            dict.fromkeys(collective.has.of(team, self._chunks), _Value(frozenset([n]), -1 - n))
            for n, team in enumerate(teams)
        ]
        self._sources: defaultdict[int, set[int]] = defaultdict(set)
        for rank, values in enumerate(self._values):
            for chunk in values:
                self._sources[chunk].add(rank)
        self._messages: defaultdict[tuple[int, int], deque[tuple[Step, list[_Value]]]]
        self._messages = defaultdict(deque)
        self._unread: list[Counter[int]] = [Counter() for _ in teams]
        self._orderings: dict[tuple[int, int], int] = {}

    def verify(self) -> None:
        while sum(self._advance(rank) for rank in range(len(self._teams))):
            pass
        stuck = [f"rank {n} waits in {steps[0]}" for n, steps in enumerate(self._steps) if steps]
        if stuck:
            raise _Flaw(f"it deadlocks: {'; '.join(stuck[:4])}")
        for (sender, _), unread in self._messages.items():
            if unread:
                raise _Flaw(f"nobody receives rank {sender}'s {unread[0][0]}")
        orderings: dict[tuple[int, int], int] = {}
        for rank, team in enumerate(self._teams):
            for chunk in self._collective.wants.of(team, self._chunks):
                value = self._values[rank].get(chunk, _Value(frozenset(), 0))
                ranks = self._collective.contributors(team)
                if missing := sorted(n for n in self._sources[chunk] - value.ranks if n < ranks):
                    raise _Flaw(f"rank {rank} ends without chunk {chunk} of ranks {missing}")
                if later := sorted(n for n in value.ranks if n >= ranks):
                    raise _Flaw(f"rank {rank} must not end with chunk {chunk} of ranks {later}")
                if orderings.setdefault((chunk, ranks), value.ordering) != value.ordering:
                    raise _Flaw(
                        f"ranks reduce chunk {chunk} in different orders, so bits will differ"
                    )

    def _advance(self, rank: int) -> int:
        """Takes the rank's steps until one must wait, and counts them."""
        steps, values, before = self._steps[rank], self._values[rank], len(self._steps[rank])
        while steps and self._can_take(rank, steps[0]):
            step = steps.popleft()
            if step.verb != "receive" and not all(chunk in values for chunk in step.chunks):
                raise _Flaw(f"rank {rank} does not yet hold the chunks of its {step}")
            if step.verb == "send":
                self._messages[rank, step.peer].append((step, [values[c] for c in step.chunks]))
                self._unread[rank].update(step.chunks)
                continue
            sent, arrivals = self._messages[step.peer, rank].popleft()
            self._unread[step.peer].subtract(sent.chunks)
            if sent.chunks != step.chunks:
                raise _Flaw(f"rank {rank}'s {step} meets rank {step.peer}'s {sent}")
            for chunk, theirs in zip(step.chunks, arrivals, strict=True):
                if step.verb == "reduce":
                    theirs = self._reduce(rank, step, values[chunk], theirs)
                values[chunk] = theirs
        return before - len(steps)

    def _can_take(self, rank: int, step: Step) -> bool:
        if step.verb == "receive" and any(self._unread[rank][chunk] for chunk in step.chunks):
            return False
        return step.verb == "send" or bool(self._messages[step.peer, rank])

    def _reduce(self, rank: int, step: Step, ours: _Value, theirs: _Value) -> _Value:
        if twice := ours.ranks & theirs.ranks:
            raise _Flaw(f"rank {rank}'s {step} counts ranks {sorted(twice)} twice")
        # As in the executor, the lower rank's value comes first.
        a, b = (theirs, ours) if step.peer < rank else (ours, theirs)
        ordering = self._orderings.setdefault((a.ordering, b.ordering), len(self._orderings))
        return _Value(ours.ranks | theirs.ranks, ordering)


def _check_form(collective: Collective, plans: list[Plan]) -> None:
    if not all(isinstance(plan, Plan) for plan in plans):
        raise _Flaw("the function must return a hetps.Plan")
    if len({(plan.chunks, plan.pipelined) for plan in plans}) > 1:
        raise _Flaw("all ranks must have the same chunks and pipelined")
    chunks, needed = plans[0].chunks, collective.chunks(len(plans))
    if not isinstance(chunks, int) or chunks < 1 or needed not in (None, chunks):
        raise _Flaw(f"it has {chunks!r} chunks, and needs {needed or 'at least 1'}")
    verbs = ["send", "receive", *["reduce"] * collective.reduces]
    for rank, plan in enumerate(plans):
        for step in plan.steps:
            if not isinstance(step, Step) or step.verb not in verbs:
                raise _Flaw(f"rank {rank}'s {step} is not a hetps.Step with a verb of {verbs}")
            if step.peer == rank or step.peer not in range(len(plans)):
                raise _Flaw(f"the peer in rank {rank}'s {step} is not another rank")
            distinct = {chunk for chunk in step.chunks if chunk in range(chunks)}
            if not 0 < len(distinct) == len(step.chunks):
                raise _Flaw(f"rank {rank}'s {step} needs distinct chunks from 0 to {chunks - 1}")
