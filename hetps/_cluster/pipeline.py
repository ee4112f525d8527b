"""One worker's devices in order: what each stage costs for any cuts, and the best cuts."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hetps._cluster.demand import Demand
from hetps._cluster.pace import Edge
from hetps._cluster.site import Seat, Site
from hetps._costs import running_total
from hetps._devices import Array
from hetps._partition import Costs, balanced_cuts, least_slowest

_CACHED_CELLS = 1 << 24
_UNLIMITED = 1e24


class Load(NamedTuple):
    """One part of the model on its device. The seconds are for a whole minibatch."""

    computing: float
    receiving: float
    memory: float


class Pipeline:
    def __init__(
        self, site: Site, seats: Sequence[Seat], demand: Demand, batch_size: int, chunks: int = 1
    ) -> None:
        self.site, self.seats, self.demand, self.batch_size = site, tuple(seats), demand, batch_size
        self.chunks, self.parts = chunks, chunks * len(seats)
        self._pieces = min(demand.microbatches, batch_size)
        self._largest_piece = -(-batch_size // self._pieces)
        self._sizes, self._actions = _totals(site), 1 + demand.microbatches * len(demand.works)
        self.rooms = [site.pace(seat).kind.memory or _UNLIMITED for seat in seats]

    def seat(self, part: int) -> Seat:
        return self.seats[part % len(self.seats)]

    def computing(self, part: int, first: Edge, stop: Edge) -> Array:
        seat, demand = self.seat(part), self.demand
        pace, samples = self.site.pace(seat), self.batch_size / self._pieces
        passes = (name for work in demand.works for name in demand.passes(work))
        seconds = self._pieces * sum(pace.of(name, samples, first, stop) for name in passes)
        seconds += demand.traffic * self._weights(first, stop) / pace.bandwidth
        return np.asarray(seat.slowdown * seconds + self._actions * pace.overhead(seat.slowdown))

    def _weights(self, first: Edge, stop: Edge) -> Array:
        return np.asarray(self._sizes.weights[stop] - self._sizes.weights[first])

    def on_cores(self, part: int, computing: float) -> float:
        """How many of a part's `computing` seconds take one of its host's cores."""
        pace, slowdown = self.site.pace(self.seat(part)), self.seat(part).slowdown
        arithmetic = (computing - self._actions * pace.overhead(slowdown)) / slowdown
        return self._actions * pace.overhead(1) + arithmetic * (pace.kind.device == "cpu")

    def receiving(self, part: int, first: Edge, stop: Edge) -> Array:
        """The activations from the part before, and the gradients from the part after."""
        crossing = self._pieces * self.site.anatomy.crossing(self.batch_size / self._pieces)
        seconds = np.zeros(())
        for other, cut in ((part - 1, first), (part + 1, stop)):
            if 0 <= other < self.parts:
                wire = self.site.wire(self.seat(other).host, self.seat(part).host)
                # A header goes ahead of the arrays.
                seconds = seconds + 2 * self._pieces * wire.latency + crossing[cut] / wire.bandwidth
        return seconds

    def memory(self, part: int, first: Edge, stop: Edge) -> Array:
        """The chunks of a stage are taken to hold equal shares of its micro-batches."""
        sizes, samples, stages = self._sizes, self._largest_piece, len(self.seats)
        versions, tapes = self.demand.held(part % stages, stages, self.chunks)
        tapes = min(-(-tapes // self.chunks), versions * self._pieces)
        kept = self.site.pace(self.seat(part)).of("kept", samples, first, stop)
        inputs = self.site.anatomy.crossing(samples)[first]
        # A split backward pass keeps what it has recomputed until the weights' turn comes.
        whole_tapes = 1 if self.demand.recompute and len(self.demand.works) == 2 else tapes
        total: Array = (
            (self.demand.copies + versions) * self._weights(first, stop)
            + (sizes.state[stop] - sizes.state[first])
            + sizes.workspace[first, stop]
            + (tapes * inputs + whole_tapes * kept + samples * sizes.scratch[first, stop])
        )
        return total

    def _room(self, part: int) -> float:
        return self.rooms[part % len(self.seats)] / self.chunks

    def loads(self, cuts: Sequence[int]) -> list[Load]:
        edges = enumerate(pairwise([0, *cuts, len(self.site.anatomy)]))
        costs = (self.computing, self.receiving, self.memory)
        return [Load(*(float(cost(part, *edge)) for cost in costs)) for part, edge in edges]

    def needs(self, cuts: Sequence[int]) -> list[float]:
        """The most bytes on each device."""
        parts, stages = [load.memory for load in self.loads(cuts)], len(self.seats)
        return [sum(parts[stage::stages]) for stage in range(stages)]

    def slowest(self) -> float:
        """The slowest stage's seconds under the best cuts; infinite if there are none."""
        return least_slowest(self._seconds(), self.parts)

    def cuts(self) -> tuple[int, ...] | None:
        return balanced_cuts(self._seconds(), self.parts)

    def leanest_cuts(self) -> tuple[int, ...] | None:
        """Those under which the fullest device is least full."""
        first, stop, barred = self._sizes.grid
        return balanced_cuts(
            lambda n: self.memory(n, first, stop) / self._room(n) + barred, self.parts
        )

    def _seconds(self) -> Costs:
        first, stop, barred = self._sizes.grid

        @functools.lru_cache(maxsize=_CACHED_CELLS // barred.size)
        def costs(part: int) -> Array:
            seconds: Array = (
                barred + self.computing(part, first, stop) + self.receiving(part, first, stop)
            )
            if self._room(part) < _UNLIMITED / self.chunks:
                seconds[self.memory(part, first, stop) > self._room(part)] = np.inf
            return seconds

        return costs


class _Totals(NamedTuple):
    weights: Array
    state: Array
    scratch: Array
    """[i, j] is the most of layers i to j - 1, as in `workspace`."""
    workspace: Array
    grid: tuple[Array, Array, Array]
    """Every first layer as a column, every end as a row, and infinity for the pairs of no layer."""


@functools.lru_cache(maxsize=1)
def _totals(site: Site) -> _Totals:
    sizes, stop = site.anatomy.columns, np.arange(len(site.anatomy) + 1)
    first = stop[:, None]
    weights, state = (running_total(sizes[key]) for key in ("weights", "state"))
    scratch, workspace = (
        np.maximum.accumulate(np.where(first < stop, [0, *sizes[key]], 0), axis=1)
        for key in ("scratch", "workspace")
    )
    grid = (first, stop, np.where(first < stop, 0, np.inf))
    return _Totals(weights, state, scratch, workspace, grid)
