"""The cost model of one worker's pipeline, and the search for its best cuts."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain, pairwise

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


PartCost = Callable[[int, Edge, Edge], Array]
"""Takes a part's number, its first layer and its end."""

# The planner's many pipelines have few distinct split stages, and each is slow to work out.
_split_costs = functools.lru_cache(maxsize=256)(TensorParallelCostModel)


class PipelineCostModel:
    """The time and memory of one worker's stages, for any cuts.

    A method that takes `part`, `first` and `stop` gives the cost if that part of the model has
    layers `first` to `stop` - 1. Its seconds are those of a whole minibatch.
    """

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
        self.topology, self.placements = topology, tuple(placements)
        self.workload, self.batch_size = workload, batch_size
        self.stage_of = workload.pipeline.placement(len(placements))
        """The stage of each part."""
        self.chunks, self.parts = self.stage_of.count(0), len(self.stage_of)
        self._pieces = min(workload.pipeline.microbatches, batch_size)
        self._samples = batch_size / self._pieces
        self.largest_piece = -(-batch_size // self._pieces)
        self._actions = 1 + workload.pipeline.microbatches * len(workload.works)
        self._tables = _tables(topology)
        self._costs = [topology.costs_of(placements[stage]) for stage in self.stage_of]
        memories = ([topology.costs_of(d).kind.memory for d in s.members] for s in placements)
        self.rooms = [min(filter(None, (*own, budget, _UNLIMITED))) for own in memories]
        """The bytes that each stage may use."""

    def placement(self, part: int) -> Placement:
        return self.placements[self.stage_of[part]]

    def computing(self, part: int, first: Edge, stop: Edge) -> Array:
        """The seconds of a minibatch's passes and its update."""
        stage, device, workload = self.placement(part), self._costs[part], self.workload
        overhead = self._actions * self.topology.overhead(stage.members)
        if stage.helpers:
            return np.asarray(self._pieces * self.split_costs(part).stage(first, stop) + overhead)
        passes = sum(device.of(name, self._samples, first, stop) for name in workload.passes)
        traffic = workload.traffic * self._total("weights", first, stop) / device.bandwidth
        return np.asarray(stage.slowdown * (self._pieces * passes + traffic) + overhead)

    def split_costs(self, part: int, shares: Sequence[float] = ()) -> TensorParallelCostModel:
        """The model of a part's split stage. `shares` take the place of the job's."""
        devices, (own, types) = self.placement(part).members, self._given[self.stage_of[part]]
        given = tuple(shares or own), tuple(types.items())
        return _split_costs(self.topology, devices, self.workload, self._samples, *given)

    def with_splits(self, worker: WorkerConfig, cuts: Sequence[int]) -> WorkerConfig:
        """The worker with the best shares and types for these cuts.

        All chunks of a stage have the shares of its first.
        """
        shares = [[1.0] * len(stage.members) for stage in self.placements]
        types: dict[str, str] = {}
        for part, (stage, layers) in enumerate(zip(self.stage_of, self.layers(cuts), strict=True)):
            if self.placements[stage].helpers:
                fixed = shares[stage] if stage in self.stage_of[:part] else ()
                best = self.split_costs(part, fixed).best(layers)
                shares[stage], types = [*best.shares], types | dict(best.types)
        nested = worker.nested(chain(*shares))
        return replace(worker, shares=nested, splits=types) if types else worker

    def layers(self, cuts: Sequence[int]) -> list[range]:
        """The layers of each part under these cuts."""
        return [range(*edges) for edges in pairwise([0, *cuts, len(self.topology.profile)])]

    def _total(self, size: str, first: Edge, stop: Edge) -> Array:
        return np.asarray(self._tables[size][stop] - self._tables[size][first])

    def _most(self, size: str, first: Edge, stop: Edge) -> Array:
        """The largest among the layers, which two of the sparse table's runs cover."""
        table, level = self._tables[size], np.frexp(np.maximum(stop - first, 1))[1] - 1
        return np.asarray(np.maximum(table[level, first], table[level, stop - (1 << level)]))

    def on_cores(self, part: int, computing: float) -> float:
        """How many of a part's `computing` seconds take one of its host's cores."""
        device, slowdown = self._costs[part], self.placement(part).slowdown
        arithmetic = (computing - self._actions * device.overhead(slowdown)) / slowdown
        return self._actions * device.overhead(1) + arithmetic * (device.kind.device == "cpu")

    def receiving(self, part: int, first: Edge, stop: Edge) -> Array:
        """The seconds to receive activations and gradients from the neighbouring parts."""
        crossing = self.topology.profile.crossing(self.batch_size)  # Tied weights cross once.
        seconds = np.zeros(())
        for other, cut in ((part - 1, first), (part + 1, stop)):
            if 0 <= other < self.parts and self.stage_of[other] != self.stage_of[part]:
                link = self.topology.link(self.placement(other).host, self.placement(part).host)
                # A header goes ahead of the arrays.
                seconds = seconds + 2 * self._pieces * link.latency + crossing[cut] / link.bandwidth
        return seconds

    def held(self, part: int) -> Peak:
        """The most that a part holds at once, if its stage's chunks all hold equally much."""
        versions, *passes = self.workload.pipeline.peak(self.stage_of[part], len(self.placements))
        return Peak(versions, *(min(-(-n // self.chunks), versions * self._pieces) for n in passes))

    def besides_activations(self, part: int, first: Edge, stop: Edge) -> Array:
        """The bytes that recomputing and swapping cannot save: weights, state and scratch space."""
        samples, (versions, _, deferred) = self.largest_piece, self.held(part)
        total = (self.workload.copies + versions) * self._total("weights", first, stop)
        if self.placement(part).helpers:
            total *= self.split_costs(part).ratios[0].shares.max()
        total += self._total("state", first, stop)
        total += samples * self._most("scratch", first, stop) + self._most("workspace", first, stop)
        if deferred:
            # Until the weights' pass, each layer's output gradient waits beside its input.
            total += deferred * self._costs[part].of("kept", samples, first, stop)
        return total

    def memory(self, part: int, first: Edge, stop: Edge) -> Array:
        """A part's peak bytes, before a memory plan lowers them to meet a budget."""
        samples, held = self.largest_piece, self.held(part).activations
        inputs = held * self.topology.profile.crossing(samples)[first]
        kept = self._costs[part].of("kept", samples, first, stop)
        kept = kept if self.workload.recompute else held * kept
        return np.asarray(self.besides_activations(part, first, stop) + inputs + kept)

    def room(self, part: int) -> float:
        return self.rooms[self.stage_of[part]] / self.chunks

    def by_part(self, cost: PartCost, cuts: Sequence[int]) -> list[float]:
        """One of this model's costs, for each part under these cuts."""
        return [float(cost(n, part.start, part.stop)) for n, part in enumerate(self.layers(cuts))]

    def needs(self, cuts: Sequence[int]) -> list[float]:
        """The peak bytes of each stage."""
        return self.by_stage(self.by_part(self.memory, cuts))

    def by_stage(self, by_part: Sequence[float]) -> list[float]:
        """The sum over each stage's chunks."""
        return [*map(float, np.bincount(self.stage_of, by_part))]

    def slowest(self) -> float:
        """The slowest stage's seconds under the best cuts; infinite if there are none."""
        return self._fastest.slowest if self._fastest else np.inf

    def cuts(self) -> tuple[int, ...] | None:
        """The fastest cuts that fit in memory, or None."""
        return self._fastest.cuts if self._fastest else None

    def leanest_cuts(self) -> tuple[int, ...] | None:
        """The cuts under which the fullest device is least full."""
        return self._least_full(self.memory)

    def lightest_cuts(self) -> tuple[int, ...] | None:
        """The same, if no activations were kept but the stages' inputs."""
        crossing = self.topology.profile.crossing(self.largest_piece)
        return self._least_full(lambda n, a, b: self.besides_activations(n, a, b) + crossing[a])

    def _least_full(self, memory: PartCost) -> tuple[int, ...] | None:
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


@functools.lru_cache(maxsize=1)
def _tables(topology: Topology) -> dict[str, Array]:
    """Running totals of the sizes that add up over layers, and sparse tables of the others."""
    sizes = topology.profile.columns
    totals = {key: running_total(sizes[key]) for key in ("weights", "state")}
    return totals | {key: _sparse_table(sizes[key]) for key in ("scratch", "workspace")}


def _sparse_table(values: Array) -> Array:
    """Its entry [k, i] is the largest of the 2**k values from i on."""
    table = np.tile(np.append(values, 0), (len(values).bit_length(), 1))
    for level in range(1, len(table)):
        half = 2 ** (level - 1)
        table[level, :-half] = np.maximum(table[level - 1, :-half], table[level - 1, half:])
    return table
