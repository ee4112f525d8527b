"""Ways to group a cluster's devices into virtual workers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations, groupby

from hetps._cluster.site import Seat, Site, crew
from hetps._partition import split_evenly

Team = tuple[Seat, ...]
Grouping = tuple[Team, ...]
Speed = Callable[[Seat], float]

_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_SUBSETS = 6


def named(site: Site, speed: Speed) -> dict[str, Grouping]:
    """HetPipe's three allocations. ED and HD need every kind to divide among the workers."""
    devices = site.devices
    found = {"NP": tuple(tuple(team) for _, team in groupby(devices, lambda seat: seat.host))}
    fastest_first = sorted(devices, key=lambda seat: (-speed(seat), seat.kind))
    kinds = [list(alike) for _, alike in groupby(fastest_first, lambda seat: seat.kind)]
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


def regular(site: Site, speed: Speed) -> Iterator[Grouping]:
    """For each set of devices worth using and each depth: neighbours together, or kinds mixed."""
    for devices in _subsets(site, speed):
        fastest_first = sorted(devices, key=lambda seat: -speed(seat))
        widths = {len(devices) // depth for depth in _DEPTHS} | {1, 2}
        for width in sorted(widths & {*range(1, len(devices) + 1)}, reverse=True):
            yield tuple(tuple(devices[part]) for part in split_evenly(len(devices), width))
            yield _dealt(fastest_first, width)


def devices_of(grouping: Grouping) -> list[Seat]:
    return [seat for team in grouping for stage in team for seat in stage.members]


def with_splits(grouping: Grouping) -> Iterator[Grouping]:
    """In one worker and those like it, two stages become one split stage, or one such two."""
    shapes = [tuple((*seat[1:3], len(seat.helpers)) for seat in team) for team in grouping]
    for shape in dict.fromkeys(shapes):
        places = range(len(shape))
        for a, b in (*combinations(places, 2), *((n, n) for n in places if shape[n][-1])):
            teams = zip(grouping, shapes, strict=True)
            yield tuple(_regrouped(team, a, b) if own == shape else team for team, own in teams)


def _regrouped(team: Team, a: int, b: int) -> Team:
    members = [seat for n in sorted({a, b}) for seat in team[n].members]
    new = (crew(members[:-1]), members[-1]) if a == b else (crew(members),)
    return (*(seat for n, seat in enumerate(team) if n not in (a, b)), *new)


def neighbours(grouping: Grouping, site: Site) -> Iterator[Grouping]:
    """One device moved to another worker, to a worker of its own, out or in; or two swapped."""
    spare = Counter(site.devices) - Counter(devices_of(grouping))
    places = [*grouping, (), tuple(spare.elements())]

    def changed(a: int, b: int, there: Iterable[Seat], back: Iterable[Seat]) -> Grouping:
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


def _dealt(devices: Sequence[Seat], workers: int) -> Grouping:
    return tuple(tuple(devices[worker::workers]) for worker in range(workers))


def _subsets(site: Site, speed: Speed) -> Iterator[list[Seat]]:
    """All devices; then without the slowest, without the worst connected, and the best hosts'."""
    totals: Counter[str] = Counter()
    for seat in site.devices:
        totals[seat.host] += speed(seat)  # type: ignore[assignment]
    places = {host: place for place, (host, _) in enumerate(totals.most_common())}
    reach = {
        host: max(
            (site.wire(host, other).bandwidth for other in totals if other != host), default=0
        )
        for host in totals
    }
    merits: tuple[Speed, ...] = (
        speed,
        lambda seat: reach[seat.host],
        lambda seat: -places[seat.host].bit_length(),
    )
    for merit in merits:
        levels = sorted({merit(seat) for seat in site.devices})
        for least in dict.fromkeys([*levels[:: -(-len(levels) // _MOST_SUBSETS)], levels[-1]]):
            yield [seat for seat in site.devices if merit(seat) >= least]
    yield [max(site.devices, key=speed)]
