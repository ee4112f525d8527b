"""The communication patterns of which all built-in algorithms are made.

Each yields the steps of rank `me`, and none if it is not one of the `members`. Only spreading is
written out: the same messages in reverse collect, or reduce.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from hetps._comm.algorithms.plan import Step, Verb

Chunks = Sequence[int]
Steps = Iterable[Step]


def backwards(steps: Steps, arrival: Verb = "reduce") -> Iterator[Step]:
    """The same messages in the opposite order and direction. Each is taken with `arrival`."""
    for step in reversed(list(steps)):
        yield Step(arrival if step.verb == "send" else "send", step.chunks, step.peer)


def ring(me: int, members: Sequence[int], owned: Callable[[int], Chunks]) -> Iterator[Step]:
    """Everyone's chunks go round to everyone. No link carries a chunk twice.

    hop 1   0 -a-> 1 -b-> 2 -c-> 0
    hop 2   0 -c-> 1 -a-> 2 -b-> 0
    """
    if me in members:
        at, size = members.index(me), len(members)
        for hop in range(size - 1):
            yield Step("send", owned(members[at - hop]), members[(at + 1) % size])
            yield Step("receive", owned(members[at - hop - 1]), members[at - 1])


def doubling(me: int, members: Sequence[int], owned: Callable[[int], Chunks]) -> Iterator[Step]:
    """Bruck's all-gather: log2(n) hops for any n, each of which doubles what a rank has."""
    if me in members:
        at = members.index(me)
        turned, size = [*members[at:], *members[:at]], len(members)
        for distance in _powers_of_two_below(size):
            width = min(distance, size - distance)
            mine, theirs = turned[:width], turned[distance : distance + width]
            yield Step("send", _joined(owned, mine), turned[-distance])
            yield Step("receive", _joined(owned, theirs), turned[distance])


def butterfly(me: int, members: Sequence[int], chunks: Chunks) -> Iterator[Step]:
    """An all-reduce by recursive doubling: pairs swap their sums, log2(n) times.

    Members beyond a power of two hand their values to another, and get the result from it.
    """
    if me in members:
        at, power = members.index(me), 1 << (len(members).bit_length() - 1)
        proxy = list(star(me, members[at % power], members[at % power :: power], lambda _: chunks))
        yield from backwards(proxy)
        for distance in _powers_of_two_below(power if at < power else 1):
            yield Step("send", chunks, members[at ^ distance])
            yield Step("reduce", chunks, members[at ^ distance])
        yield from proxy


def prefixes(me: int, members: Sequence[int]) -> Iterator[Step]:
    """Hillis and Steele's scan: in each hop, all pass their sums twice as far ahead."""
    for distance in _powers_of_two_below(len(members)) if me in members else ():
        if (at := members.index(me)) + distance < len(members):
            yield Step("send", 0, members[at + distance])
        if at >= distance:
            yield Step("reduce", 0, members[at - distance])


def chain(me: int, members: Sequence[int], chunks: Chunks) -> Iterator[Step]:
    """From the first member along all the others."""
    if me in members:
        at = members.index(me)
        if at:
            yield Step("receive", chunks, members[at - 1])
        if at + 1 < len(members):
            yield Step("send", chunks, members[at + 1])


def tree(me: int, members: Sequence[int], wanted: Callable[[int], Chunks]) -> Iterator[Step]:
    """From the first member down a binomial tree. A branch gets what any rank in it wants.

    0 --> 4 --> 6 --> 7     and then 4 --> 5
      --> 2 --> 3
      --> 1
    """
    if me in members:
        at = members.index(me)
        reach = at & -at or len(members)
        if at:
            yield Step("receive", _joined(wanted, members[at : at + reach]), members[at - reach])
        for distance in reversed(_powers_of_two_below(reach)):
            if branch := members[at + distance : at + 2 * distance]:
                yield Step("send", _joined(wanted, branch), branch[0])


def star(me: int, hub: int, members: Sequence[int], wanted: Callable[[int], Chunks]) -> Steps:
    """From the hub straight to each of the others."""
    if me == hub:
        return [Step("send", wanted(member), member) for member in members if member != hub]
    return [Step("receive", wanted(me), hub)] if me in members else []


def _powers_of_two_below(limit: int) -> list[int]:
    return [1 << exponent for exponent in range((limit - 1).bit_length())]


def _joined(chunks_of: Callable[[int], Chunks], ranks: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(chunk for rank in ranks for chunk in chunks_of(rank)))
