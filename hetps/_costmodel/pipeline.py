"""One worker's devices in order: what each stage costs for any cuts, and the best cuts."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from hetps._core.devices import Array
from hetps._costmodel.device import Edge
from hetps._costmodel.partitioner import Partition, balanced
from hetps._costmodel.tensor_parallel import TensorParallelCostModel
from hetps._costmodel.topology import Placement, Topology
from hetps._costmodel.workload import StageWorkload
from hetps._formats.job import WorkerConfig
from hetps._model.costs import running_total
from hetps._model.tensor_parallel.types import Split
from hetps._pipeline.schedule import Peak

_UNLIMITED = 1e24
_OVERFULL = 1e100  # Seconds. Not infinite, so that a coarse search still makes for cuts that fit.


class ChunkCost(NamedTuple):
    """One part of the model on its device. The seconds are for a whole minibatch."""

    computing: float
    receiving: float
    memory: float


class PipelineCostModel:
    def __init__(
        self,
        topology: Topology,
        placements: Sequence[Placement],
        workload: StageWorkload,
        batch_size: int,
        budget: float | None = None,
        given: Sequence[Split] = (),
    ) -> None:
        """`given` is what the job says of each stage's split."""
        self._given = given or [Split((), {})] * len(placements)
        self.topology, self.placements, self.workload, self.batch_size = (
            topology,
            tuple(placements),
            workload,
            batch_size,
        )
        self.stage_of = workload.pipeline.placement(len(placements))
        self.chunks, self.parts = self.stage_of.count(0), len(self.stage_of)
        self._pieces = min(workload.pipeline.microbatches, batch_size)
        self.largest_piece = -(-batch_size // self._pieces)
        self._sizes, self._actions = (
            _totals(topology),
            1 + workload.pipeline.microbatches * len(workload.works),
        )
        memories = (
            [topology.device_costs(each).kind.memory for each in placement.members]
            for placement in placements
        )
        self.rooms = [min(filter(None, (*own, budget, _UNLIMITED))) for own in memories]

    def placement(self, part: int) -> Placement:
        return self.placements[self.stage_of[part]]

    def computing(self, part: int, first: Edge, stop: Edge) -> Array:
        placement, workload = self.placement(part), self.workload
        device_costs, samples = (
            self.topology.device_costs(placement),
            self.batch_size / self._pieces,
        )
        if placement.helpers:
            overhead = self._actions * max(
                self.topology.device_costs(s).overhead(s.slowdown) for s in placement.members
            )
            return np.asarray(self._pieces * self.splitter(part).stage(first, stop) + overhead)
        seconds = self._pieces * sum(
            device_costs.of(name, samples, first, stop) for name in workload.passes
        )
        seconds += workload.traffic * self._weights(first, stop) / device_costs.bandwidth
        return np.asarray(
            placement.slowdown * seconds + self._actions * device_costs.overhead(placement.slowdown)
        )

    def splitter(self, part: int, shares: Sequence[float] = ()) -> TensorParallelCostModel:
        """`shares` take the place of the job's."""
        own, types = self._given[self.stage_of[part]]
        given = (tuple(shares or own), tuple(types.items()))
        return _splitter(
            self.topology,
            self.placement(part).members,
            self.workload,
            self.batch_size / self._pieces,
            given,
        )

    def with_splits(self, worker: WorkerConfig, cuts: Sequence[int]) -> WorkerConfig:
        """With the best shares and types for these cuts. A stage's chunks have the same shares."""
        shares = [[1.0] * len(placement.members) for placement in self.placements]
        types: dict[str, str] = {}
        for part, edges in enumerate(pairwise([0, *cuts, len(self.topology.profile)])):
            if self.placement(part).helpers:
                stage = self.stage_of[part]
                chunk = self.stage_of[:part].count(stage)
                best = self.splitter(part, shares[stage] if chunk else ()).best(range(*edges))
                shares[stage], types = [*best.shares], types | dict(best.types)
        return (
            replace(worker, shares=worker.nested(chain(*shares)), splits=types) if types else worker
        )

    def _weights(self, first: Edge, stop: Edge) -> Array:
        return np.asarray(self._sizes.weights[stop] - self._sizes.weights[first])

    def on_cores(self, part: int, computing: float) -> float:
        """How many of a part's `computing` seconds take one of its host's cores."""
        device_costs, slowdown = (
            self.topology.device_costs(self.placement(part)),
            self.placement(part).slowdown,
        )
        arithmetic = (computing - self._actions * device_costs.overhead(slowdown)) / slowdown
        return self._actions * device_costs.overhead(1) + arithmetic * (
            device_costs.kind.device == "cpu"
        )

    def receiving(self, part: int, first: Edge, stop: Edge) -> Array:
        """The activations from the part before, and the gradients from the part after."""
        crossing = self._pieces * self.topology.profile.crossing(self.batch_size / self._pieces)
        seconds = np.zeros(())
        for other, cut in ((part - 1, first), (part + 1, stop)):
            if 0 <= other < self.parts and self.stage_of[other] != self.stage_of[part]:
                wire = self.topology.wire(self.placement(other).host, self.placement(part).host)
                # A header goes ahead of the arrays.
                seconds = seconds + 2 * self._pieces * wire.latency + crossing[cut] / wire.bandwidth
        return seconds

    def held(self, part: int) -> Peak:
        """A stage's chunks are taken to hold equally many micro-batches."""
        versions, *passes = self.workload.pipeline.peak(self.stage_of[part], len(self.placements))
        return Peak(versions, *(min(-(-n // self.chunks), versions * self._pieces) for n in passes))

    def besides_activations(self, part: int, first: Edge, stop: Edge) -> Array:
        sizes, samples, (versions, _, deferred) = self._sizes, self.largest_piece, self.held(part)
        total = (self.workload.copies + versions) * self._weights(first, stop)
        if self.placement(part).helpers:
            total *= self.splitter(part).ratios[0].shares.max()
        total += sizes.state[stop] - sizes.state[first]
        total += samples * _most(sizes.scratch, first, stop) + _most(sizes.workspace, first, stop)
        if deferred:
            # Until the weights' turn comes, each layer's errors wait beside its inputs.
            total += deferred * self._kept(part, first, stop)
        return total

    def memory(self, part: int, first: Edge, stop: Edge) -> Array:
        """Without a budget's savings."""
        tapes, inputs = (
            self.held(part)[1],
            self.topology.profile.crossing(self.largest_piece)[first],
        )
        kept = self._kept(part, first, stop) * (1 if self.workload.recompute else tapes)
        return np.asarray(self.besides_activations(part, first, stop) + tapes * inputs + kept)

    def _kept(self, part: int, first: Edge, stop: Edge) -> Array:
        return self.topology.device_costs(self.placement(part)).of(
            "kept", self.largest_piece, first, stop
        )

    def room(self, part: int) -> float:
        return self.rooms[self.stage_of[part]] / self.chunks

    def loads(self, cuts: Sequence[int]) -> list[ChunkCost]:
        edges = enumerate(pairwise([0, *cuts, len(self.topology.profile)]))
        costs = (self.computing, self.receiving, self.memory)
        return [ChunkCost(*(float(cost(part, *edge)) for cost in costs)) for part, edge in edges]

    def needs(self, cuts: Sequence[int]) -> list[float]:
        """The most bytes on each device."""
        return self.by_stage([load.memory for load in self.loads(cuts)])

    def by_stage(self, by_part: Sequence[float]) -> list[float]:
        """The sum over each stage's chunks."""
        sums: list[float] = np.bincount(self.stage_of, by_part).tolist()
        return sums

    def slowest(self) -> float:
        """The slowest stage's seconds under the best cuts; infinite if there are none."""
        return self._fastest.slowest if self._fastest else np.inf

    def cuts(self) -> tuple[int, ...] | None:
        return self._fastest.cuts if self._fastest else None

    def leanest_cuts(self) -> tuple[int, ...] | None:
        """Those under which the fullest device is least full."""
        return self._least_full(self.memory)

    def lightest_cuts(self) -> tuple[int, ...] | None:
        """The same, if no activations were kept but the stages' inputs."""
        crossing = self.topology.profile.crossing(self.largest_piece)
        return self._least_full(lambda n, a, b: self.besides_activations(n, a, b) + crossing[a])

    def _least_full(self, memory: Callable[[int, Edge, Edge], Array]) -> tuple[int, ...] | None:
        def fullness(part: int, first: Array, stop: Array) -> Array:
            possible = np.isfinite(self.computing(part, first, stop))
            return np.where(possible, memory(part, first, stop) / self.room(part), np.inf)

        found = balanced(fullness, self.parts, self.topology.profile.crossing(1))
        return found.cuts if found else None

    @functools.cached_property
    def _fastest(self) -> Partition | None:
        def costs(part: int, first: Array, stop: Array) -> Array:
            seconds: Array = self.computing(part, first, stop) + self.receiving(part, first, stop)
            if self.room(part) < _UNLIMITED / self.chunks:
                fullness = self.memory(part, first, stop) / self.room(part)
                seconds = seconds + np.where(fullness > 1, _OVERFULL * fullness, 0)
            return seconds

        found = balanced(costs, self.parts, self.topology.profile.crossing(1))
        return found if found and found.slowest < _OVERFULL else None


@functools.lru_cache(maxsize=256)
def _splitter(
    topology: Topology,
    placements: tuple[Placement, ...],
    workload: StageWorkload,
    samples: float,
    given: tuple[tuple[float, ...], tuple[tuple[str, str], ...]],
) -> TensorParallelCostModel:
    return TensorParallelCostModel(
        topology, placements, workload, samples, Split(given[0], dict(given[1]))
    )


class _Totals(NamedTuple):
    weights: Array
    state: Array
    scratch: Array
    """[k, i] is the most of the 2**k layers from i on, as in `workspace`."""
    workspace: Array


@functools.lru_cache(maxsize=1)
def _totals(topology: Topology) -> _Totals:
    sizes = topology.profile.columns
    weights, state = (running_total(sizes[key]) for key in ("weights", "state"))
    return _Totals(weights, state, *(_sparse_table(sizes[key]) for key in ("scratch", "workspace")))


def _sparse_table(values: Array) -> Array:
    table = np.tile(np.append(values, 0), (len(values).bit_length(), 1))
    for level in range(1, len(table)):
        half = 2 ** (level - 1)
        table[level, :-half] = np.maximum(table[level - 1, :-half], table[level - 1, half:])
    return table


def _most(table: Array, first: Edge, stop: Edge) -> Array:
    """Of layers `first` to `stop` - 1, which two of the table's runs cover."""
    level = np.frexp(np.maximum(stop - first, 1))[1] - 1
    return np.asarray(np.maximum(table[level, first], table[level, stop - (1 << level)]))
