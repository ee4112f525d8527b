"""The audit's checks of the mode "groups". Each yields its violations in words."""

from collections.abc import Iterator

from hetps._audit.history import History
from hetps._sync.mixing import ConnectedComponents


def agreement(history: History) -> Iterator[str]:
    """Every member took part in the same groups in the same order, in every block."""
    for block, info in enumerate(history.header.blocks):
        for worker, holder in enumerate(info.holders):
            due = [group.facts for group in history.groups if worker in group.members]
            if [each.facts for each in history.averagings.get((block, holder), ())] != due:
                name = ", ".join(info.parameters[:1])
                yield f"rank {holder} averaged {name} in other groups than the rest"


def exactly_once(history: History) -> Iterator[str]:
    """Each update went into one group, and each minibatch waited for the group that it had to."""
    steps = list(history.header.starts)
    for group in history.groups:
        for worker, step in zip(group.members, group.steps, strict=True):
            if step - steps[worker] not in ((0, 1) if worker in group.resting else (1,)):
                yield f"group {group.number} has update {step} of worker {worker} out of turn"
            steps[worker] = step
    if steps != history.totals:
        yield f"the groups took in {steps} updates, and the workers made {history.totals}"
    for use in history.forward:
        if not history.header.rule.own(use.minibatch) <= use.pulled <= use.sees[use.worker]:
            yield f"minibatch {use.minibatch} of worker {use.worker} did not wait for its group"


def mixing(history: History) -> Iterator[str]:
    """Groups had the right size, and no workers stayed disconnected for too long."""
    grouping, everyone = history.header.grouping, set(range(history.header.workers))
    assert grouping
    components, resting = ConnectedComponents(len(everyone), grouping.patience), set[int]()
    for group in history.groups:
        active = everyone - set(group.resting)
        if not resting <= set(group.resting) or (active and not active >= set(group.members)):
            yield f"group {group.number} has a worker that was resting, or has one wake too soon"
        if len(group.members) != (min(grouping.size, len(active)) or len(everyone)):
            yield f"group {group.number} has {len(group.members)} members"
        if components.must_join(active) and not components.apart(group.members):
            yield f"group {group.number} left workers apart after {grouping.patience} such groups"
        components.note(group.members, active)
        resting = set(group.resting) if active else set()
    if not history.groups or len(history.groups[-1].members) != len(everyone):
        yield "the workers did not end on the same weights"
