"""Ways to group a cluster's devices into virtual workers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations, groupby

from hetps._core.ranges import split_evenly
from hetps._costmodel.topology import Placement, Topology, tp_group

Team = tuple[Placement, ...]
Grouping = tuple[Team, ...]
Speed = Callable[[Placement], float]

_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_SUBSETS = 6


def named(topology: Topology, speed: Speed) -> dict[str, Grouping]:
    """HetPipe's three allocations. ED and HD need every kind to divide among the workers."""
    devices = topology.devices
    found = {
        "NP": tuple(tuple(team) for _, team in groupby(devices, lambda placement: placement.host))
    }
    fastest_first = sorted(devices, key=lambda placement: (-speed(placement), placement.kind))
    kinds = [list(alike) for _, alike in groupby(fastest_first, lambda placement: placement.kind)]
    workers = math.gcd(*map(len, kinds))
    if len(kinds) > 1:
        found["ED"] = _dealt(fastest_first, workers)
    if len(kinds) > 2:
        # The fastest kind goes with the slowest, the second with the second slowest, and so on.
        pairs = [kinds[n] + kinds[~n] for n in range(len(kinds) // 2)]
        pairs += [kinds[len(pairs)]] * (len(kinds) % 2)
        depth = len(devices) // workers
        found["HD"] = tuple(t for pair in pairs for t in _dealt(pair, max(1, len(pair) // depth)))
    return found


def regular(topology: Topology, speed: Speed) -> Iterator[Grouping]:
    """For each set of devices worth using and each depth: neighbours together, or kinds mixed."""
    for devices in _subsets(topology, speed):
        fastest_first = sorted(devices, key=lambda placement: -speed(placement))
        widths = {len(devices) // depth for depth in _DEPTHS} | {1, 2}
        for width in sorted(widths & {*range(1, len(devices) + 1)}, reverse=True):
            yield tuple(tuple(devices[part]) for part in split_evenly(len(devices), width))
            yield _dealt(fastest_first, width)


def devices_of(grouping: Grouping) -> list[Placement]:
    return [placement for team in grouping for stage in team for placement in stage.members]


def with_splits(grouping: Grouping) -> Iterator[Grouping]:
    """In one worker and those like it, two stages become one split stage, or one such two."""
    shapes = [
        tuple((*placement[1:3], len(placement.helpers)) for placement in team) for team in grouping
    ]
    for shape in dict.fromkeys(shapes):
        places = range(len(shape))
        for a, b in (*combinations(places, 2), *((n, n) for n in places if shape[n][-1])):
            teams = zip(grouping, shapes, strict=True)
            yield tuple(_regrouped(team, a, b) if own == shape else team for team, own in teams)


def _regrouped(team: Team, a: int, b: int) -> Team:
    members = [placement for n in sorted({a, b}) for placement in team[n].members]
    new = (tp_group(members[:-1]), members[-1]) if a == b else (tp_group(members),)
    return (*(placement for n, placement in enumerate(team) if n not in (a, b)), *new)


def neighbours(grouping: Grouping, topology: Topology) -> Iterator[Grouping]:
    """One device moved to another worker, to a worker of its own, out or in; or two swapped."""
    spare = Counter(topology.devices) - Counter(devices_of(grouping))
    places = [*grouping, (), tuple(spare.elements())]

    def changed(a: int, b: int, there: Iterable[Placement], back: Iterable[Placement]) -> Grouping:
        teams, going, coming = list(places), Counter(there), Counter(back)
        teams[a] = tuple((Counter(teams[a]) + coming - going).elements())
        teams[b] = tuple((Counter(teams[b]) + going - coming).elements())
        return tuple(filter(None, teams[:-1]))

    for a, b in combinations(reversed(range(len(places))), 2):
        for mine in (None, *dict.fromkeys(places[a])):
            for theirs in (None, *dict.fromkeys(places[b])):
                if mine != theirs and (
                    new := changed(a, b, filter(None, [mine]), filter(None, [theirs]))
                ):
                    yield new


def _dealt(devices: Sequence[Placement], workers: int) -> Grouping:
    return tuple(tuple(devices[worker::workers]) for worker in range(workers))


def _subsets(topology: Topology, speed: Speed) -> Iterator[list[Placement]]:
    """All devices; then without the slowest, without the worst connected, and the best hosts'."""
    totals: Counter[str] = Counter()
    for placement in topology.devices:
        totals[placement.host] += speed(placement)  # type: ignore[assignment]
    places = {host: place for place, (host, _) in enumerate(totals.most_common())}
    reach = {
        host: max(
            (topology.wire(host, other).bandwidth for other in totals if other != host), default=0
        )
        for host in totals
    }
    merits: tuple[Speed, ...] = (
        speed,
        lambda placement: reach[placement.host],
        lambda placement: -places[placement.host].bit_length(),
    )
    for merit in merits:
        levels = sorted({merit(placement) for placement in topology.devices})
        for least in dict.fromkeys([*levels[:: -(-len(levels) // _MOST_SUBSETS)], levels[-1]]):
            yield [placement for placement in topology.devices if merit(placement) >= least]
    yield [max(topology.devices, key=speed)]
