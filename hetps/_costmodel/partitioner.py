"""Cuts a model's layers into stages so that the slowest stage is as fast as it can be."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hetps._core.devices import Array

Costs = Callable[[int, Array, Array], Array]
"""Takes a stage, a column of first layers and a row of ends. An infinite cost rules a range out."""

MOST_PLACES = 256
"""How many positions one search weighs for each cut. Its time grows with their square."""
_CACHED_CELLS = 1 << 24


class Partition(NamedTuple):
    """The cuts of a model, and the cost of the costliest stage under them."""

    cuts: tuple[int, ...]
    """The first layer of each later stage."""
    slowest: float


def balanced(costs: Costs, stages: int, crossing: Array) -> Partition | None:
    """The cuts under which the costliest stage costs least. None if every way to cut is barred.

    `crossing` has the bytes that enter each layer and leave the last; infinite where no cut can be.
    Beyond `MOST_PLACES` the search goes from coarse to fine, and may miss the very best.
    """
    layers, most = len(crossing) - 1, max(MOST_PLACES, 4 * stages)
    places = 1 + np.flatnonzero(np.isfinite(crossing[1:-1]))
    everywhere, step = [places] * (stages - 1), -(-len(places) // most)
    if step <= 1:
        return _exact(costs, everywhere, layers)

    def thinned(among: Array, step: int) -> Array:
        """Of each `step` places, the one where least crosses."""
        widths = np.pad(crossing[among], (0, -len(among) % step), constant_values=np.inf)
        least = np.arange(0, len(among), step) + widths.reshape(-1, step).argmin(axis=1)
        return np.asarray(among[least])

    if not (found := _exact(costs, [thinned(places, step)] * (stages - 1), layers)):
        return _exact(costs, everywhere, layers)
    while found and step > 1:
        step = -(-step // 8)
        starts = np.maximum(0, np.searchsorted(places, found.cuts) - step * most // 2)
        nearby = (thinned(places[start : start + step * most], step) for start in starts)
        found = _exact(costs, [*map(np.union1d, nearby, found.cuts)], layers)
    return found


def _exact(costs: Costs, options: Sequence[Array], layers: int) -> Partition | None:
    """Chooses each cut from its `options`, by dynamic programming.

    Of the partitions whose costliest stage costs least, it returns the one with the least sum of
    squared costs, which evens out the other stages.
    """
    edges = [np.array([0]), *options, np.array([layers])]
    if not all(map(len, edges)):
        return None

    @functools.lru_cache(maxsize=_CACHED_CELLS // max(map(len, edges)) ** 2)
    def matrix(stage: int) -> Array:
        first, stop = edges[stage][:, None], edges[stage + 1]
        return np.where(first < stop, costs(stage, first, stop), np.inf)

    stages, best = range(len(edges) - 1), np.zeros(1)
    for stage in stages:  # best[j] is for the stages so far, if they end at their edge j.
        best = np.maximum(best[:, None], matrix(stage)).min(axis=0)
    if math.isinf(slowest := float(best[0])):
        return None

    best, firsts = np.zeros(1), []
    for stage in stages:
        sums = best[:, None] + np.where((own := matrix(stage)) <= slowest, own * own, np.inf)
        # The latest cut wins a tie, which keeps an activation with the layer before it.
        firsts.append(len(best) - 1 - sums[::-1].argmin(axis=0))
        best = sums.min(axis=0)
    chosen, cuts = 0, []
    for stage in stages[:0:-1]:
        chosen = firsts[stage][chosen]
        cuts.append(int(edges[stage][chosen]))
    return Partition(tuple(cuts[::-1]), slowest)
