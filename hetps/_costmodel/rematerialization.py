"""Which layers of a stage to recompute and which to swap, so that its activations fit.

The stage is cut into segments. Between its passes, a micro-batch stores each segment's input, and
the activations of those that are neither recomputed nor swapped. In its backward pass it frees them
from the end, and needs room for one recomputed segment at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hetps._core.devices import Array
from hetps._core.devices.offload import AHEAD
from hetps._model.costs import running_total

_MOST_EDGES, _MOST_OPTIONS, _GUESSES = 96, 32, 6
"""The search is exact up to so many layers, and pairs of bytes and seconds for each."""


class ActivationSegment(NamedTuple):
    """Consecutive layers whose activations are all kept, all recomputed or all swapped."""

    layers: range
    recompute: bool = False
    swap: bool = False


@dataclass(frozen=True)
class ActivationProfile:
    """Sizes and times of one micro-batch's activations in a stage, and the search for segments.

    Each array has one entry for each of the stage's layers.
    """

    layers: range
    held: int
    """How many micro-batches the stage has at once."""
    kept: Array
    """The bytes that each layer saves for its backward pass."""
    entering: Array
    """The bytes of each layer's input; infinite where there can be no cut."""
    seconds: Array
    """Of each layer's forward pass."""
    swap_seconds: float
    """For each byte."""

    def peak(self, segments: Sequence[ActivationSegment]) -> float:
        """The most bytes of activations that the stage holds under these segments."""
        stored = most = 0.0
        for layers, recompute, swap in segments:
            kept = self._sum(self.kept, layers)
            stored += self.entering[layers.start - self.layers.start]
            most = max(most, stored + kept * (recompute or not swap))
            stored += kept * (not recompute and not swap)
        return (self.held - 1) * stored + most + self._window * any(s.swap for s in segments)

    def cost(self, segments: Sequence[ActivationSegment]) -> float:
        """The seconds that these segments add to a micro-batch."""
        return sum(
            self._sum(self.seconds if recompute else self.kept * (self.swap_seconds * swap), layers)
            for layers, recompute, swap in segments
        )

    def square_root(self) -> list[ActivationSegment]:
        """About sqrt(n) segments of equal size. The last is needed at once, and so is kept."""
        pieces = round(math.sqrt(np.count_nonzero(self.kept)))
        edges = [self.layers.start + edge for edge in self._edges(max(1, pieces))]
        last = None if self.held > 1 else self.layers.stop
        return [ActivationSegment(range(a, b), recompute=b != last) for a, b in pairwise(edges)]

    def cheapest(self, room: float, recompute: bool, swap: bool) -> list[ActivationSegment] | None:
        """The fastest segments within `room` bytes, by the methods allowed. None if none fit."""
        if self.peak(plain := [ActivationSegment(self.layers)]) <= room:
            return plain
        found = (
            self._search(left, active, recompute, swapping, _MOST_OPTIONS)
            for swapping, left, active in self._divisions(room, swap)
        )
        return min(filter(None, found), key=self.cost, default=None)

    def least(self, recompute: bool, swap: bool) -> float:
        """The least room in which `cheapest` finds something, to a percent."""
        low, high = 0.0, self.peak([ActivationSegment(self.layers)])
        while high - low > 0.01 * high:
            middle = (low + high) / 2
            divisions = self._divisions(middle, swap)
            if any(self._search(left, active, recompute, s, 1) for s, left, active in divisions):
                high = middle
            else:
                low = middle
        return high

    def _divisions(self, room: float, swap: bool) -> list[tuple[bool, float, float]]:
        """Whether to swap; the room then left; and the part of it for the micro-batch at work."""
        shares = np.linspace(1 / self.held, 1, _GUESSES + 1)[:-1] if self.held > 1 else [1]
        rooms = {False: room, True: room - self._window} if swap else {False: room}
        return [(swaps, left, left * share) for swaps, left in rooms.items() for share in shares]

    def _search(
        self, room: float, active: float, recompute: bool, swap: bool, options: int
    ) -> list[ActivationSegment] | None:
        """Dynamic programming: each edge keeps the Pareto frontier of bytes and seconds."""
        edges, kept, forward = self._places
        most = active if self.held == 1 else min(active, (room - active) / (self.held - 1))
        stored, seconds = np.full((2, len(edges), options), np.inf)
        stored[0, 0] = seconds[0, 0] = 0
        came_from = [np.zeros((3, 0), int)]
        for stop in range(1, len(edges)):
            size = (kept[stop] - kept[:stop])[:, None]
            base = stored[:stop] + self.entering[edges[:stop], None]
            barred = np.where(base + size <= active, 0, np.inf)
            redoing = (forward[stop] - forward[:stop])[:, None] if recompute else np.inf
            swapping = size * self.swap_seconds if swap else np.inf
            # By method (keep, recompute, swap), first edge, and path to that edge.
            new_bytes = np.stack([base + size, base, base])
            added = np.broadcast_arrays(barred, barred + redoing, swapping)
            new_seconds = seconds[:stop] + np.stack(added)
            usable = np.flatnonzero((new_bytes <= most) & (new_seconds < np.inf))
            best = usable[_frontier(new_bytes.flat[usable], new_seconds.flat[usable], options)]
            stored[stop, : len(best)] = new_bytes.flat[best]
            seconds[stop, : len(best)] = new_seconds.flat[best]
            came_from.append(np.array(np.unravel_index(best, new_bytes.shape)))
        stop, path, segments = len(edges) - 1, int(seconds[-1].argmin()), []
        while stop and seconds[stop, path] < np.inf:
            method, first, path = came_from[stop][:, path]
            layers = self.layers[edges[first] : edges[stop]]
            segments.append(ActivationSegment(layers, bool(method == 1), bool(method == 2)))
            stop = first
        return segments[::-1] or None

    @cached_property
    def _places(self) -> tuple[Array, Array, Array]:
        edges = np.array(self._edges(_MOST_EDGES))
        return edges, running_total(self.kept)[edges], running_total(self.seconds)[edges]

    def _edges(self, pieces: int) -> list[int]:
        """Where the stage can be cut; if that makes more pieces, at equal shares of the bytes."""
        places = np.flatnonzero(np.isfinite(self.entering))
        if len(places) > pieces:
            before = running_total(self.kept)[places]
            shares = self.kept.sum() * np.arange(pieces) / pieces
            places = places[np.abs(before[:, None] - shares).argmin(axis=0)]
        return sorted({0, *map(int, places), len(self.layers)})

    def _sum(self, column: Array, layers: range) -> float:
        return float(column[layers.start - self.layers.start :][: len(layers)].sum())

    @cached_property
    def _window(self) -> float:
        """The bytes of the arrays that are being swapped out or prefetched."""
        return (1 + AHEAD) * float(self.kept.max())


def _frontier(nbytes: Array, seconds: Array, most: int) -> Array:
    """The indices of the Pareto frontier, from the fewest bytes on, thinned out to `most`."""
    order = np.lexsort((seconds, nbytes))
    least_so_far = np.minimum.accumulate(np.append(np.inf, seconds[order]))[:-1]
    unbeaten = order[seconds[order] < least_so_far * (1 - 1e-9)]
    if len(unbeaten) > most:
        unbeaten = unbeaten[np.linspace(0, len(unbeaten) - 1, most).astype(int)]
    return unbeaten
