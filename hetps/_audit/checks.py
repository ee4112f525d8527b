"""The audit's checks of a record. Each yields its violations in words."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, zip_longest

from hetps._audit import groups
from hetps._audit.history import History
from hetps._core.errors import count
from hetps._sync.record import Use
from hetps._sync.staleness import FOREVER, lacking

_Claim = tuple[str, str, Callable[[History], Iterator[str]]]
"""A topic, what is claimed about it, and the check that yields the violations."""


@dataclass(frozen=True)
class Finding:
    """The result of one check: a line of the audit's output, and the violations that it found."""

    topic: str
    claim: str
    """What holds if there are no problems."""
    problems: list[str]

    @property
    def passed(self) -> bool:
        return not self.problems


def check(attempts: Sequence[History]) -> list[Finding]:
    """Runs every check. Consecutive attempts under the same rule are reported together."""
    findings = []
    by_rule = groupby(attempts, lambda each: (each.header.rule, each.header.grouping))
    rules = [list(alike) for _, alike in by_rule]
    for alike in rules:
        first, last = min(alike[0].header.starts) + 1, max(alike[-1].totals)
        span = f"in minibatches {first:,} to {last:,}, " * (len(rules) > 1)
        for topic, claim, find in _claims(alike):
            problems = [problem for attempt in alike for problem in find(attempt)]
            findings.append(Finding(topic, span + claim, problems))
    if attempts[-1].header.start:
        claim = f"{count(len(attempts) - 1, 'time')}, each where the attempt before had ended"
        if start := attempts[0].header.start:
            claim += f"; the record lacks minibatches 1 to {max(start):,}, which are unchecked"
        findings.append(Finding("resumed", claim, list(_continuity(attempts))))
    return findings


def _claims(attempts: Sequence[History]) -> list[_Claim]:
    header, updates = attempts[0].header, count(sum(each.updates for each in attempts), "update")
    rule, (own, others) = header.rule, map(max, zip(*map(worst_staleness, attempts), strict=True))
    bound = "none" if rule.global_threshold is None else rule.global_threshold
    seen = f"at most {others} seen, bound {bound}"
    if chosen := {use.bound for each in attempts for use in each.forward if use.bound is not None}:
        seen += f"; each within its policy's D, from {min(chosen)} to {max(chosen)}"
    claims: list[_Claim] = [
        ("local staleness", f"at most {own} seen, bound {rule.local_threshold}", _local),
        ("global staleness", seen, _global),
        ("exactly once", f"{updates} added to every parameter, in order", _exactly_once),
        ("provenance", "every version used was a state that the global weights had", _provenance),
    ]
    if header.grouping:
        formed = count(sum(len(attempt.groups) for attempt in attempts), "group")
        apart = f"no workers stayed apart for over {header.grouping.patience} groups"
        claims[1:] = [
            ("groups", f"all members agree on {formed}, one at a time", groups.agreement),
            ("exactly once", f"each of {updates} went into one, in order", groups.exactly_once),
            ("mixing", apart, groups.mixing),
        ]
    if header.source == "train":
        claims.append(("passes", "each backward pass ran on its forward pass's weights", _passes))
    return claims


def _continuity(attempts: Sequence[History]) -> Iterator[str]:
    """Each attempt began where the one before it had ended."""
    for before, attempt in pairwise(attempts):
        starts, floors = attempt.header.starts, attempt.header.floors
        if starts not in (before.totals, [max(before.totals)] * len(starts)):
            yield f"an attempt began after minibatches {starts}; the last ended at {before.totals}"
        inherited = floors == before.header.floors and attempt.header.rule == before.header.rule
        if floors != starts and not inherited:
            yield f"the attempt after minibatches {starts} has old weights that none left it"


def worst_staleness(history: History) -> tuple[int, int]:
    """The greatest local and global staleness of any minibatch."""
    own = others = 0
    for use in history.forward:
        # Nothing is lacking from a worker whose every update is there.
        pairs = enumerate(zip(use.sees, history.totals, strict=True))
        sees = [FOREVER if seen == all_ and j != use.worker else seen for j, (seen, all_) in pairs]
        lags = lacking(use.minibatch, use.worker, sees)
        own, others = max(own, lags[0]), max(others, lags[1])
    return own, others


def _name(history: History, use: Use) -> str:
    parameter = ", ".join(history.header.blocks[use.block].parameters[:1])
    return f"minibatch {use.minibatch} of worker {use.worker} ({parameter})"


def _out_of_range(seen: int, least: int, most: int) -> str | None:
    if least <= seen <= most:
        return None
    if least == most:
        return f"exactly {least}"
    return f"at least {least}" if seen < least else f"at most {most}"


def _local(history: History) -> Iterator[str]:
    """Each minibatch saw as many of its own worker's updates as the rule requires."""
    floors = history.header.floors
    drains = {pair for ends in history.ending.drains for pair in enumerate(ends)}
    for use in history.forward:
        rule = history.rule_for(use)
        seen, least = use.sees[use.worker], max(rule.own(use.minibatch), floors[use.worker])
        # A pipeline that has drained starts again on newer weights.
        refilling = least < seen and (use.worker, seen) in drains
        exact = rule.fixed or (rule.stashed and not refilling)
        most = least if exact else min(use.minibatch - 1, history.totals[use.worker])
        if needed := _out_of_range(seen, least, most):
            yield f"{_name(history, use)} saw {seen} of its own updates, and must see {needed}"


def _global(history: History) -> Iterator[str]:
    """Each minibatch saw as many of the other workers' updates as the rule requires."""
    floors = history.header.floors
    for use in history.forward:
        rule = history.rule_for(use)
        for other, (seen, total) in enumerate(zip(use.sees, history.totals, strict=True)):
            least = min(max(rule.others(use.minibatch), floors[other]), total)
            needed = _out_of_range(seen, least, least if rule.exact else total)
            if needed and other != use.worker:
                saw = f"{count(seen, 'update')} of worker {other}"
                yield f"{_name(history, use)} saw {saw}, and must see {needed}"


def _exactly_once(history: History) -> Iterator[str]:
    """Each holder added every wave once, in order."""
    rule = history.header.rule
    for block, info in enumerate(history.header.blocks):
        for holder in info.holders:
            added: list[list[tuple[int, int]]] = [[] for _ in history.totals]
            for addition in history.additions.get((block, holder), ()):
                for worker in addition.workers:
                    added[worker].append((addition.first, addition.last))
            for worker, total in enumerate(history.totals):
                waves = rule.waves(history.header.starts[worker], total)
                wrong = (pair for pair in zip_longest(added[worker], waves) if pair[0] != pair[1])
                if pair := next(wrong, None):
                    found, due = ("{} to {}".format(*s) if s else "none" for s in pair)
                    updates = f"worker {worker}'s updates to {', '.join(info.parameters[:1])}"
                    yield f"of {updates}, rank {holder} added {found} where {due} should come"


def _provenance(history: History) -> Iterator[str]:
    """Each version came from a state that the global weights really had, and lost no update."""
    floors, starts, rule = history.header.floors, history.header.starts, history.header.rule
    earlier = rule.waves(floors[0], starts[0])
    inherited = [tuple(floors), *((last,) * len(floors) for _, last in earlier)]
    states: dict[tuple[int, int], set[tuple[int, ...]]] = {}
    for block, info in enumerate(history.header.blocks):
        for holder in info.holders:
            sees = list(history.header.starts)
            states[block, holder] = {tuple(sees), *inherited}
            for addition in history.additions.get((block, holder), ()):
                for worker in addition.workers:
                    sees[worker] = addition.last
                whole_round = [min(rule.wave_end(addition.last), n) for n in history.totals]
                if not rule.steps_by_round or sees == whole_round:
                    states[block, holder].add(tuple(sees))

    latest: dict[tuple[int, int], tuple[int, ...]] = {}
    for use in history.forward:
        snapshot, own = history.snapshot_of(use), use.sees[use.worker]
        holders = history.header.blocks[use.block].holders
        added_itself = own - use.pulled
        existed = all(snapshot in states[use.block, holder] for holder in holders)
        if not existed or added_itself < 0 or (added_itself and rule.combined):
            yield f"{_name(history, use)} saw {list(use.sees)}, which no pull can have given"
        now = (*snapshot, own)
        before, latest[use.worker, use.block] = latest.get((use.worker, use.block), now), now
        if any(new < old for new, old in zip(now, before, strict=True)):
            yield f"{_name(history, use)} lost updates that the minibatch before it saw"


def _passes(history: History) -> Iterator[str]:
    """Each minibatch ran once, with its backward pass on the weights of its forward pass."""
    due = (
        (worker, minibatch, block)
        for worker, total in enumerate(history.totals)
        for minibatch in range(history.header.starts[worker] + 1, total + 1)
        for block in range(len(history.header.blocks))
    )
    for key, forward, backward in zip_longest(due, history.forward, history.backward):
        keys = [(use.worker, use.minibatch, use.block) for use in (forward, backward) if use]
        if keys != [key, key]:
            worker, minibatch, _ = min([key, *keys] if key else keys)
            yield f"minibatch {minibatch} of worker {worker} is missing, or recorded too often"
            return
        if (forward.sees, forward.pulled) != (backward.sees, backward.pulled):
            saw = f"{list(forward.sees)} going forward and {list(backward.sees)} going backward"
            yield f"{_name(history, forward)} saw {saw}"
