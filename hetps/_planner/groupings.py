"""Ways to group a cluster's devices into virtual workers."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, combinations, groupby, product

from hetps._core.ranges import split_evenly
from hetps._costmodel.topology import Placement, Topology, devices_in

DeviceGroup = tuple[Placement, ...]
"""The stages of one worker."""
Grouping = tuple[DeviceGroup, ...]
Speed = Callable[[Placement], float]

_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_SUBSETS = 6


def named(topology: Topology, speed: Speed) -> dict[str, Grouping]:
    """The HetPipe paper's allocations: node partition, equal and hybrid distribution.

    NP makes a worker of each host, ED gives each worker every kind of device, and HD two kinds.
    """
    devices = topology.devices
    found = {"NP": tuple(tuple(group) for _, group in groupby(devices, lambda d: d.host))}
    fastest_first = sorted(devices, key=lambda device: (-speed(device), device.kind))
    kinds = [list(alike) for _, alike in groupby(fastest_first, lambda device: device.kind)]
    workers = math.gcd(*map(len, kinds))
    if len(kinds) > 1:
        found["ED"] = _round_robin(fastest_first, workers)
    if len(kinds) > 2:
        # The fastest kind goes with the slowest, the second with the second slowest, and so on.
        pairs = [kinds[n] + kinds[~n] for n in range(len(kinds) // 2)]
        pairs += [kinds[len(pairs)]] * (len(kinds) % 2)
        depth = len(devices) // workers
        found["HD"] = sum((_round_robin(pair, max(1, len(pair) // depth)) for pair in pairs), ())
    return found


def regular(topology: Topology, speed: Speed) -> Iterator[Grouping]:
    """For each set of devices worth using and each depth: neighbours together, or kinds mixed."""
    for devices in _subsets(topology, speed):
        fastest_first = sorted(devices, key=lambda device: -speed(device))
        widths = {len(devices) // depth for depth in _DEPTHS} | {1, 2}
        for width in sorted(widths & {*range(1, len(devices) + 1)}, reverse=True):
            yield tuple(tuple(devices[part]) for part in split_evenly(len(devices), width))
            yield _round_robin(fastest_first, width)


def devices_of(grouping: Grouping) -> list[Placement]:
    return devices_in(chain(*grouping))


def with_splits(grouping: Grouping) -> Iterator[Grouping]:
    """Each grouping that joins two stages into a split stage, or takes a device out of one.

    The change is made in one worker and in all those like it.
    """
    shapes = [tuple((s.kind, s.slowdown, len(s.helpers)) for s in group) for group in grouping]
    for shape in dict.fromkeys(shapes):
        places = range(len(shape))
        for a, b in (*combinations(places, 2), *((n, n) for n in places if shape[n][-1])):
            groups = zip(grouping, shapes, strict=True)
            yield tuple(_regrouped(group, a, b) if own == shape else group for group, own in groups)


def _regrouped(group: DeviceGroup, a: int, b: int) -> DeviceGroup:
    members = devices_in(group[n] for n in sorted({a, b}))
    new = (Placement.join(members[:-1]), members[-1]) if a == b else (Placement.join(members),)
    return (*(device for n, device in enumerate(group) if n not in (a, b)), *new)


def neighbours(grouping: Grouping, topology: Topology) -> Iterator[Grouping]:
    """Each grouping with one device moved, added or left out, or with two devices swapped."""
    spare = Counter(topology.devices) - Counter(devices_of(grouping))
    places = [*grouping, (), tuple(spare.elements())]

    def changed(a: int, b: int, there: Placement | None, back: Placement | None) -> Grouping:
        groups = list(places)
        going, coming = Counter(filter(None, [there])), Counter(filter(None, [back]))
        groups[a] = tuple((Counter(groups[a]) + coming - going).elements())
        groups[b] = tuple((Counter(groups[b]) + going - coming).elements())
        return tuple(filter(None, groups[:-1]))

    for a, b in combinations(reversed(range(len(places))), 2):
        for mine, theirs in product(*(dict.fromkeys((None, *places[n])) for n in (a, b))):
            if mine != theirs and (new := changed(a, b, mine, theirs)):
                yield new


def _round_robin(devices: Sequence[Placement], workers: int) -> Grouping:
    return tuple(tuple(devices[worker::workers]) for worker in range(workers))


def _subsets(topology: Topology, speed: Speed) -> Iterator[list[Placement]]:
    """All devices; then without the slowest, without the worst connected, and the best hosts'."""
    totals: Counter[str] = Counter()
    for device in topology.devices:
        totals[device.host] += speed(device)  # type: ignore[assignment]
    places = {host: place for place, (host, _) in enumerate(totals.most_common())}
    reach = {
        a: max((topology.link(a, b).bandwidth for b in totals if b != a), default=0) for a in totals
    }
    scores: list[Speed] = [speed, lambda d: reach[d.host], lambda d: -places[d.host].bit_length()]
    for score in scores:
        levels = sorted({score(device) for device in topology.devices})
        for least in dict.fromkeys([*levels[:: -(-len(levels) // _MOST_SUBSETS)], levels[-1]]):
            yield [device for device in topology.devices if score(device) >= least]
    yield [max(topology.devices, key=speed)]
