"""The built-in algorithms, each a pure function from a team to one rank's plan."""

from collections.abc import Callable, Iterable
from functools import partial

from hetps._comm.algorithms.collective import Team
from hetps._comm.algorithms.patterns import (
    Chunks,
    backwards,
    butterfly,
    chain,
    doubling,
    prefixes,
    ring,
    star,
    tree,
)
from hetps._comm.algorithms.plan import Algorithm, Plan, Step, TwoLevelPlan, Verb

HANDSHAKE_PLAN = "two-level-doubling"


def _by_host(team: Team) -> list[list[int]]:
    """The ranks of each host, with the root and its host first."""
    groups: dict[int, list[int]] = {}
    order = team.order or range(team.size)
    first = order.index(team.root)
    for rank in (*order[first:], *order[:first]):
        groups.setdefault(team.hosts[rank], []).append(rank)
    return list(groups.values())


def _ring_order(team: Team) -> list[int]:
    """All ranks from the root on, in an order that enters each host once."""
    return [rank for group in _by_host(team) for rank in group]


def _local_ranks(team: Team) -> list[int]:
    return next(group for group in _by_host(team) if team.rank in group)


def _own(rank: int) -> Chunks:
    return [rank]


def _only(chunk: int, rank: int) -> Chunks:
    return [chunk]


_everything = partial(_only, 0)  # Of an array that is one chunk.


def _sends_first(steps: Iterable[Step]) -> list[Step]:
    """Reorders steps that do not depend on each other, so that no send waits behind a receive."""
    return sorted(steps, key=lambda step: step.verb != "send")


def ring_all_reduce(team: Team) -> Plan:
    """Each chunk goes round once to be reduced, and once more to be handed out.

    A rank sends 2(n-1)/n of the array however many ranks there are, which is the least possible.
    """
    return Plan(team.size, [*ring_reduce_scatter(team).steps, *ring_all_gather(team).steps])


def ring_all_gather(team: Team) -> Plan:
    return Plan(team.size, ring(team.rank, _ring_order(team), _own))


def ring_reduce_scatter(team: Team) -> Plan:
    # Backwards round the reversed ring, so that data flows the same way as in the all-gather.
    return Plan(team.size, backwards(ring(team.rank, _ring_order(team)[::-1], _own)))


def ring_broadcast(team: Team) -> Plan:
    return Plan(1, chain(team.rank, _ring_order(team), [0]))


def tree_broadcast(team: Team) -> Plan:
    return Plan(1, tree(team.rank, _ring_order(team), _everything))


def server_broadcast(team: Team) -> Plan:
    return Plan(1, star(team.rank, team.root, range(team.size), _everything))


def tree_scatter(team: Team) -> Plan:
    return Plan(team.size, tree(team.rank, _ring_order(team), _own))


def server_scatter(team: Team) -> Plan:
    return Plan(team.size, star(team.rank, team.root, range(team.size), _own))


def doubling_all_gather(team: Team) -> Plan:
    return Plan(team.size, doubling(team.rank, _ring_order(team), _own))


def doubling_all_reduce(team: Team) -> Plan:
    return Plan(1, butterfly(team.rank, range(team.size), [0]))


def two_level_doubling_all_reduce(team: Team) -> Plan:
    """Up a tree in each host, by doubling between their leaders, and down: the handshake's plan."""
    inside = list(tree(team.rank, _local_ranks(team), _everything))
    between = butterfly(team.rank, sorted(group[0] for group in _by_host(team)), [0])
    return TwoLevelPlan(1, backwards(inside), between, inside)


def ring_scan(team: Team, first: int = 0) -> Plan:
    """Among the ranks from `first` on. The chain that collects at the last leaves each its sum."""
    return Plan(1, backwards(chain(team.rank, range(first, team.size)[::-1], [0])))


def doubling_scan(team: Team, first: int = 0) -> Plan:
    return Plan(1, prefixes(team.rank, range(first, team.size)))


def pairwise_all_to_all(team: Team) -> Plan:
    """In hop k everyone sends to the rank k ahead, so that no rank is swamped."""
    me, size, steps = team.rank, team.size, []
    for hop in range(1, size):
        to, source = (me + hop) % size, (me - hop) % size
        steps += [Step("send", me * size + to, to), Step("receive", source * size + me, source)]
    return Plan(size * size, steps)


def two_level_all_reduce(team: Team, by_tree: bool = False) -> Plan:
    """Reduces within each host, then between hosts, so that a host's link carries the least.

    The array is cut into as many rails as the smallest host has ranks. Each rail has one rank on
    every host, which shares out the work and, where there are several, the network cards.
    """
    me, groups, here = team.rank, _by_host(team), _local_ranks(team)
    rails, hosts = min(map(len, groups)), len(groups)
    width = 1 if by_tree else hosts
    inside = [
        step
        for chunk in range(rails * width)
        for step in star(me, here[chunk // width], here, partial(_only, chunk))
    ]
    rail = here.index(me)
    members = [group[rail] for group in groups] if rail < rails else []

    def owned(rank: int) -> Chunks:
        return [rail * width + members.index(rank) % width]

    spread = partial(tree if by_tree else ring, me)
    collect = backwards(spread(members if by_tree else members[::-1], owned))
    between = [*collect, *spread(members, owned)]
    before, after = _sends_first(backwards(inside)), _sends_first(inside)
    return TwoLevelPlan(rails * width, before, between, after)


def two_level_broadcast(team: Team, by_tree: bool = False) -> Plan:
    me, leaders, here = team.rank, [group[0] for group in _by_host(team)], _local_ranks(team)
    between = tree(me, leaders, _everything) if by_tree else chain(me, leaders, [0])
    return TwoLevelPlan(1, [], between, tree(me, here, _everything))


def two_level_all_gather(team: Team) -> Plan:
    me, here = team.rank, _local_ranks(team)
    groups = {group[0]: group for group in _by_host(team)}
    before = backwards(star(me, here[0], here, _own), "receive")
    after: list[Step] = []
    for chunk in range(team.size):
        after += chain(me, [rank for rank in here if rank != chunk or rank == here[0]], [chunk])
    return TwoLevelPlan(team.size, before, ring(me, list(groups), groups.__getitem__), after)


def _backwards(spread: Algorithm, arrival: Verb = "reduce") -> Algorithm:
    """A broadcast becomes a reduce, an all-gather a reduce-scatter, and a scatter a gather."""

    def collect(team: Team) -> Plan:
        plan = spread(team)
        if isinstance(plan, TwoLevelPlan):
            levels = (plan.after, plan.between, plan.before)
            return TwoLevelPlan(plan.chunks, *(backwards(steps, arrival) for steps in levels))
        return Plan(plan.chunks, backwards(plan.steps, arrival))

    return collect


def _there_and_back(spread: Algorithm) -> Algorithm:
    """An all-reduce from a broadcast or an all-gather."""

    def all_reduce(team: Team) -> Plan:
        plan = spread(team)
        return Plan(plan.chunks, [*backwards(plan.steps), *plan.steps])

    return all_reduce


def _exclusive(scan: Callable[[Team, int], Plan]) -> Algorithm:
    """Every rank passes its input to the next, and the ranks that got one scan those."""

    def exscan(team: Team) -> Plan:
        shift = _sends_first(chain(team.rank, range(team.size), [0]))
        return Plan(1, [*shift, *scan(team, 1).steps])

    return exscan


def _whole(algorithm: Algorithm) -> Algorithm:
    def unsliced(team: Team) -> Plan:
        plan = algorithm(team)
        return Plan(plan.chunks, plan.steps, pipelined=False)

    return unsliced


_BROADCASTS: dict[str, Algorithm] = {
    "ring": ring_broadcast,
    "tree": tree_broadcast,
    "server": server_broadcast,
    "two-level": two_level_broadcast,
    "two-level-tree": partial(two_level_broadcast, by_tree=True),
}
_SCATTERS: dict[str, Algorithm] = {"server": server_scatter, "tree": tree_scatter}

ALGORITHMS: dict[str, dict[str, Algorithm]] = {
    "all_reduce": {
        "ring": ring_all_reduce,
        "tree": _there_and_back(tree_broadcast),
        "server": _there_and_back(server_broadcast),
        "doubling": doubling_all_reduce,
        "halving-doubling": _there_and_back(doubling_all_gather),
        "two-level": two_level_all_reduce,
        "two-level-tree": partial(two_level_all_reduce, by_tree=True),
        HANDSHAKE_PLAN: two_level_doubling_all_reduce,
    },
    "reduce": {name: _backwards(spread) for name, spread in _BROADCASTS.items()},
    "reduce_scatter": {
        "ring": ring_reduce_scatter,
        "halving": _backwards(doubling_all_gather),
        "two-level": _backwards(two_level_all_gather),
    },
    "broadcast": _BROADCASTS,
    "scatter": _SCATTERS,
    "gather": {name: _backwards(spread, "receive") for name, spread in _SCATTERS.items()},
    "all_gather": {
        "ring": ring_all_gather,
        "doubling": doubling_all_gather,
        "two-level": two_level_all_gather,
    },
    "all_to_all": {"pairwise": pairwise_all_to_all},
    "scan": {"ring": ring_scan, "doubling": doubling_scan},
    "exscan": {"ring": _exclusive(ring_scan), "doubling": _exclusive(doubling_scan)},
}
for _named in ALGORITHMS.values():
    if "ring" in _named:
        _named["ring-whole"] = _whole(_named["ring"])
