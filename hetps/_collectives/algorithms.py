"""The algorithms, each a pure function that returns a rank's plan."""

import functools

from hetps._collectives.plan import Algorithm, Plan, Step, Verb


@functools.cache
def ring_all_reduce(rank: int, size: int) -> Plan:
    """Each chunk goes round the ring once to be reduced, and once more to be handed out.

        chunk 0 of 3:   rank 0 --> 1 --> 2 --> 0 --> 1
                               reduce-scatter | all-gather

    A rank sends 2(n-1)/n of the array however many ranks there are, which is the least possible.
    """
    left, right = (rank - 1) % size, (rank + 1) % size
    steps = []
    for hop in range(2 * (size - 1)):
        arrival = Verb.REDUCE if hop < size - 1 else Verb.RECEIVE
        steps.append(Step(Verb.SEND, (rank - hop) % size, right))
        steps.append(Step(arrival, (left - hop) % size, left))
    return Plan(size, tuple(steps))


ALL_REDUCE: dict[str, Algorithm] = {"ring": ring_all_reduce}
