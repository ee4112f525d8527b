"""Walks on from the best candidate by seeded random changes, each judged by the simulator.

As in FlexFlow, it is a Metropolis chain: a slower neighbour is sometimes taken, to get past it.
"""

import math
import random
from collections.abc import Callable, Iterator

from hetps._planner.candidate import Candidate
from hetps._planner.search import Search

_STEPS = 40
_TEMPERATURE = 0.02  # A neighbour that is this much slower is taken one time in e.
_HOPELESS = 0.9


def refine(
    start: Candidate, search: Search, simulate: Callable[[Candidate], Candidate], seed: int
) -> Iterator[Candidate]:
    """Those that beat all before them. It ends when `simulate` will do no more."""
    dice, current, best = random.Random(seed), start, start
    for _ in range(_STEPS):
        proposal = search.nearby(current, dice)
        # The formulas are hopeful, so what they reject is not worth a simulation.
        if not proposal or proposal.merit < _HOPELESS * current.merit:
            continue
        if not (proposal := simulate(proposal)).simulated:
            return
        if math.log(1 - dice.random()) < math.log(proposal.merit / current.merit) / _TEMPERATURE:
            current = proposal
        if proposal.merit > best.merit:
            yield (best := proposal)
