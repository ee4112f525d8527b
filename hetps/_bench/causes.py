"""Finds the fewest ranks, groups of hosts and single links that explain which flows are slow.

A *flow* is one direction of the link between two ranks. Nothing here measures anything.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Flow = tuple[int, int]
"""A sender and a receiver."""

_REFINEMENTS = 3
_MOST_OF_THEM = 0.8  # A shared link is fast in the few rounds in which little crosses it.


class Cause(NamedTuple):
    """Something that would make `outgoing` and `incoming` slow, and that involves `ranks`."""

    kind: Literal["everything", "rank", "group", "link"]
    ranks: tuple[int, ...]
    outgoing: tuple[Flow, ...]
    incoming: tuple[Flow, ...] = ()

    @property
    def flows(self) -> tuple[Flow, ...]:
        return self.outgoing + self.incoming


def explain(
    hosts: Sequence[str], is_slow: Mapping[Flow, bool], ruled_out: Set[tuple[int, ...]]
) -> list[Cause]:
    """Every slow flow belongs to some cause. `ruled_out` has the ranks of groups not to name."""
    if all(is_slow.values()):
        return [Cause("everything", tuple(sorted({a for a, _ in is_slow})), (*is_slow,))]
    # Ranks come first: where half are slow, the healthy half looks like a group that is cut off.
    causes = _ranks(is_slow)
    named = {rank for each in causes for rank in each.ranks}
    others = {flow: slow for flow, slow in is_slow.items() if named.isdisjoint(flow)}
    causes += [each for each in _groups(hosts, others) if each.ranks not in ruled_out]
    explained = {flow for each in causes for flow in each.flows}
    grouped = {hosts[rank] for each in causes if each.kind == "group" for rank in each.ranks}
    rest = (flow for flow, slow in is_slow.items() if slow and flow not in explained)
    # A flow between a named rank and a group is the group's.
    rest = (
        flow for flow in rest if named.isdisjoint(flow) or not grouped & {hosts[n] for n in flow}
    )
    return causes + [Cause("link", flow, (flow,)) for flow in rest]


def _ranks(is_slow: Mapping[Flow, bool]) -> list[Cause]:
    """The ranks that are slow with every peer, in one direction or both."""
    by_end: tuple[dict[int, list[Flow]], ...] = (defaultdict(list), defaultdict(list))
    for flow in is_slow:
        for flows, rank in zip(by_end, flow, strict=True):
            flows[rank].append(flow)

    def if_all_slow(flows: list[Flow]) -> tuple[Flow, ...]:
        """With one peer, either end could be to blame."""
        return tuple(flows) if len(flows) > 1 and all(map(is_slow.get, flows)) else ()

    every = (
        Cause("rank", (n,), *(if_all_slow(end[n]) for end in by_end)) for n in sorted(by_end[0])
    )
    causes = {each.ranks[0]: each for each in every if each.flows}
    for rank, cause in [*causes.items()]:
        # If all the others send slowly, this one only seems to receive slowly; and the reverse.
        receivers = (b in causes and causes[b].incoming for _, b in cause.outgoing)
        senders = (a in causes and causes[a].outgoing for a, _ in cause.incoming)
        if not (cause.outgoing and cause.incoming) and all((*receivers, *senders)):
            del causes[rank]
    return [*causes.values()]


def _groups(hosts: Sequence[str], is_slow: Mapping[Flow, bool]) -> Iterator[Cause]:
    """The sets of hosts, such as racks, that are fast among themselves and slow with the rest."""
    crossing = {(a, b): slow for (a, b), slow in is_slow.items() if hosts[a] != hosts[b]}
    if not any(crossing.values()):
        return
    numbers = {name: n for n, name in enumerate(dict.fromkeys(hosts[a] for a, _ in crossing))}
    slow = np.zeros((len(numbers), len(numbers)), bool)
    for (a, b), value in crossing.items():
        slow[numbers[hosts[a]], numbers[hosts[b]]] |= value
    labels = _clusters(~(slow | slow.T))
    for label in np.unique(labels):
        inside = labels == label
        if not 1 < inside.sum() < len(inside):
            continue
        if max(slow[inside][:, ~inside].mean(), slow[~inside][:, inside].mean()) >= _MOST_OF_THEM:
            own = {n for n, name in enumerate(hosts) if name in numbers and inside[numbers[name]]}
            leaving = [flow for flow in crossing if (flow[0] in own) != (flow[1] in own)]
            ways = (tuple(flow for flow in leaving if flow[end] in own) for end in (0, 1))
            yield Cause("group", tuple(sorted(own)), *ways)


def _clusters(near: NDArray[np.bool_]) -> NDArray[np.int_]:
    """Labels the hosts by correlation clustering: pivots first, and then local moves."""
    labels, votes = np.full(len(near), -1), np.where(near, 1, -1)
    np.fill_diagonal(votes, 0)
    for host in range(len(near)):
        if labels[host] < 0:
            labels[near[host] & (labels < 0)] = host
    for host in [*range(len(near))] * _REFINEMENTS:
        labels[host] = np.bincount(labels, votes[host], len(near)).argmax()
    return labels
