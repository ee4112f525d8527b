"""Cutting a sequence into consecutive pieces."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from hetps._devices import Array

Costs = Callable[[int], Array]
"""For a stage, the matrix whose [i, j] is its cost with layers i to j - 1; infinite if barred."""


def split_evenly(size: int, pieces: int) -> list[slice]:
    """Slices of `range(size)`, with the longer ones first as in `numpy.array_split`."""
    length, longer = divmod(size, pieces)
    edges = [piece * length + min(piece, longer) for piece in range(pieces + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def least_slowest(costs: Costs, stages: int) -> float:
    """The least that the costliest stage can cost. Infinite if every way to cut is barred."""
    best = costs(0)[0]  # best[j] is for the first j layers on the stages so far.
    for stage in range(1, stages):
        best = np.maximum(best[:, None], costs(stage)).min(axis=0)
    return float(best[-1])


def balanced_cuts(costs: Costs, stages: int) -> tuple[int, ...] | None:
    """The first layer of each later stage, chosen so that the costliest stage costs least.

    Many cuts reach that. Of those, these have the least sum of squares, which evens out the rest.
    """
    if math.isinf(slowest := least_slowest(costs, stages)):
        return None

    def squares(stage: int) -> Array:
        return np.where((matrix := costs(stage)) <= slowest, matrix * matrix, np.inf)

    best, firsts = squares(0)[0], []
    for stage in range(1, stages):
        options = best[:, None] + squares(stage)
        # The latest cut wins a tie, which keeps an activation with the layer before it.
        firsts.append(len(best) - 1 - options[::-1].argmin(axis=0))
        best = options.min(axis=0)
    cuts = [len(best) - 1]
    for first in reversed(firsts):
        cuts.append(int(first[cuts[-1]]))
    return tuple(cuts[:0:-1])
