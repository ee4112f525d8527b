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
    layers: range
    recompute: bool = False
    swap: bool = False


@dataclass(frozen=True)
class ActivationProfile:
    """Those of one micro-batch in one stage. The arrays have the stage's layers only."""

    layers: range
    held: int
    """How many micro-batches the stage has at once."""
    kept: Array
    entering: Array
    """The bytes of each layer's input; infinite where there can be no cut."""
    seconds: Array
    """Of each layer's forward pass."""
    swap_seconds: float
    """For each byte."""

    def peak(self, segments: Sequence[ActivationSegment]) -> float:
        stored = most = 0.0
        for layers, recompute, swap in segments:
            kept = self._sum(self.kept, layers)
            stored += self.entering[layers.start - self.layers.start]
            most = max(most, stored + kept * (recompute or not swap))
            stored += kept * (not recompute and not swap)
        return (self.held - 1) * stored + most + self._window * any(s.swap for s in segments)

    def cost(self, segments: Sequence[ActivationSegment]) -> float:
        """The seconds that they add to a micro-batch."""
        return sum(
            self._sum(self.seconds, layers) if recompute else self._swapping(layers) * swap
            for layers, recompute, swap in segments
        )

    def square_root(self) -> list[ActivationSegment]:
        """About sqrt(n) segments of equal size. The last is needed at once, and so is kept."""
        pieces = round(math.sqrt(np.count_nonzero(self.kept)))
        edges = [self.layers.start + edge for edge in self._edges(max(1, pieces))]
        last = None if self.held > 1 else self.layers.stop
        return [
            ActivationSegment(range(first, stop), stop != last) for first, stop in pairwise(edges)
        ]

    def cheapest(self, room: float, recompute: bool, swap: bool) -> list[ActivationSegment] | None:
        """The segments that cost the least time within `room` bytes, by the means allowed."""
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
            ways = self._divisions(middle, swap)
            if any(self._search(left, active, recompute, s, 1) for s, left, active in ways):
                high = middle
            else:
                low = middle
        return high

    def _divisions(self, room: float, swap: bool) -> list[tuple[bool, float, float]]:
        """Whether to swap; the room then left; and the part of it for the micro-batch at work."""
        shares = np.linspace(1 / self.held, 1, _GUESSES + 1)[:-1] if self.held > 1 else [1]
        rooms = {False: room, True: room - self._window} if swap else {False: room}
        return [(way, left, left * share) for way, left in rooms.items() for share in shares]

    def _search(
        self, room: float, active: float, recompute: bool, swap: bool, options: int
    ) -> list[ActivationSegment] | None:
        """For each edge, the ways to get there that no other beats in both bytes and seconds."""
        edges, kept, forward = self._places
        most = active if self.held == 1 else min(active, (room - active) / (self.held - 1))
        stored, seconds = np.full((2, len(edges), options), np.inf)
        stored[0, 0] = seconds[0, 0] = 0
        came_from = [np.zeros((3, 0), int)]
        for stop in range(1, len(edges)):
            size = (kept[stop] - kept[:stop])[:, None]
            base = stored[:stop] + self.entering[edges[:stop], None]
            barred = np.where(base + size <= active, 0, np.inf)
            # By means (keep, recompute, swap), first edge, and way to that edge.
            new_bytes = np.stack([base + size, base, base])
            new_seconds = seconds[:stop] + np.stack(
                [
                    barred,
                    barred
                    + (forward[stop] - forward[:stop])[:, None]
                    + (0 if recompute else np.inf),
                    np.zeros_like(barred) + (size * self.swap_seconds if swap else np.inf),
                ]
            )
            usable = np.flatnonzero((new_bytes <= most) & (new_seconds < np.inf))
            best = usable[_frontier(new_bytes.flat[usable], new_seconds.flat[usable], options)]
            stored[stop, : len(best)] = new_bytes.flat[best]
            seconds[stop, : len(best)] = new_seconds.flat[best]
            came_from.append(np.array(np.unravel_index(best, new_bytes.shape)))
        stop, way, segments = len(edges) - 1, int(seconds[-1].argmin()), []
        while stop and seconds[stop, way] < np.inf:
            means, first, way = came_from[stop][:, way]
            layers = self.layers[edges[first] : edges[stop]]
            segments.append(ActivationSegment(layers, bool(means == 1), bool(means == 2)))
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

    def _swapping(self, layers: range) -> float:
        return self._sum(self.kept, layers) * self.swap_seconds

    @cached_property
    def _window(self) -> float:
        """For the arrays that are on their way."""
        return (1 + AHEAD) * float(self.kept.max())


def _frontier(nbytes: Array, seconds: Array, most: int) -> Array:
    """The indices of the unbeaten pairs, from the smallest on. Too many are thinned out."""
    order = np.lexsort((seconds, nbytes))
    least_so_far = np.minimum.accumulate(np.append(np.inf, seconds[order]))[:-1]
    unbeaten = order[seconds[order] < least_so_far * (1 - 1e-9)]
    if len(unbeaten) > most:
        unbeaten = unbeaten[np.linspace(0, len(unbeaten) - 1, most).astype(int)]
    return unbeaten
