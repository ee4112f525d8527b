"""Which rank of each worker has which weights."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from hetps._formats.job import WorkerConfig
from hetps._model.interface import Model
from hetps._model.layout import Block, Parameter, Shard, ShardedParameter, shard
from hetps._model.tensor_parallel.types import portions, products
from hetps._pipeline.schedule import Pipeline

_Span = tuple[int, slice]
"""An axis of a weight as a matrix, and a member's part of it."""

BUCKET_BYTES, _MOST_BUCKETS = 8 << 20, 16  # Stored runs are replayed with these.


class Chunk(NamedTuple):
    """A run of layers on one rank, with the blocks of weights that the rank holds for it."""

    layers: range
    blocks: list[Block]
    sharded_parameters: dict[str, ShardedParameter]
    """The weights that it holds as shards, since some worker splits them."""


class _WorkerPartition:
    """How one worker cuts the model into parts, and splits weights within a stage."""

    def __init__(self, worker: WorkerConfig, model: Model, pipeline: Pipeline) -> None:
        edges = [0, *map(int, worker.cuts or ()), len(model.layers)]
        self.parts = [range(*edge) for edge in pairwise(edges)]
        self.part_of = [number for number, part in enumerate(self.parts) for _ in part]
        placement = pipeline.placement(worker.stages)
        self.widths = [worker.widths[stage] for stage in placement]
        self.spans: dict[str, list[_Span]] = {}
        """For each weight of type II or III, by member."""
        if not isinstance(worker.splits, dict):
            return
        shares = worker.by_stage(worker.each("shares"))
        for index, graph in enumerate(model.profile.graphs()):
            weights = {p.name: p for p in model.layers[index].parameters}
            for product in products(graph or ()):
                if (kind := worker.splits.get(product.name, "I")) != "I":
                    name, axis = f"{product.name}.weight", int(kind == "II")
                    channels = (product.outputs, product.inputs)[axis]
                    rows = weights[name].shape[0]
                    each = (rows, weights[name].size // rows)[axis] // channels
                    cut = portions(channels, shares[placement[self.part_of[index]]])
                    self.spans[name] = [(axis, slice(s.start * each, s.stop * each)) for s in cut]

    def member(self, piece: Parameter) -> int:
        """The member of its stage that holds a parameter or a shard."""
        if not isinstance(piece, Shard) or piece.whole not in self.spans:
            return 0
        spans = enumerate(self.spans[piece.whole])
        return next(n for n, (axis, span) in spans if piece.corner[axis] < span.stop)


class Ownership:
    """Groups the model's parameters into blocks, and gives each rank's chunks their blocks.

    A block is the parameters and shards of one dtype that, in every worker, lie in one chunk of one
    rank. With `bucketed`, a long block is cut into several, which can be all-reduced one by one.
    """

    def __init__(
        self, workers: Sequence[WorkerConfig], model: Model, pipeline: Pipeline, bucketed: bool
    ) -> None:
        self._keys = [repr((w.widths, w.cuts, w.shares, w.splits)) for w in workers]
        tables = dict(zip(self._keys, workers, strict=True))
        cuts = {key: _WorkerPartition(worker, model, pipeline) for key, worker in tables.items()}
        self.sharded_parameters: dict[str, ShardedParameter] = {}
        """Every weight that some worker splits."""
        groups: defaultdict[tuple[tuple[int, int], ...], list[Parameter]] = defaultdict(list)
        for index, layer in enumerate(model.layers):
            for parameter in layer.parameters:
                pieces: Sequence[Parameter] = [parameter]
                spans = [s for cut in cuts.values() for s in cut.spans.get(parameter.name, ())]
                if spans:
                    self.sharded_parameters[parameter.name] = shard(parameter, spans)
                    pieces = self.sharded_parameters[parameter.name].shards
                for piece in pieces:
                    places = ((cut.part_of[index], cut.member(piece)) for cut in cuts.values())
                    groups[*places, (piece.dtype.num, 0)].append(piece)
        total = sum(parameter.nbytes for parameter in model.parameters)
        least = max(BUCKET_BYTES, total / _MOST_BUCKETS) if bucketed else math.inf
        buckets = [(homes, run) for homes, own in groups.items() for run in _buckets(own, least)]
        self.blocks = [Block(n, tuple(run)) for n, (_, run) in enumerate(buckets)]
        self.bucketed = len(buckets) > len(groups)
        self._chunks: dict[str, list[list[Chunk]]] = {}
        for number, (key, cut) in enumerate(cuts.items()):
            held = defaultdict(list)
            for block, (homes, _) in zip(self.blocks, buckets, strict=True):
                held[homes[number]].append(block)
            self._chunks[key] = [
                [self._chunk(layers, held[part, member]) for member in range(cut.widths[part])]
                for part, layers in enumerate(cut.parts)
            ]

    def chunks(self, worker: int) -> list[list[Chunk]]:
        """By part of the model, and member of its stage."""
        return self._chunks[self._keys[worker]]

    def _chunk(self, layers: range, blocks: list[Block]) -> Chunk:
        shards = defaultdict(list)
        for piece in (p for block in blocks for p in block.parameters if isinstance(p, Shard)):
            shards[piece.whole].append(piece)
        sharded = {name: self.sharded_parameters[name].only(own) for name, own in shards.items()}
        return Chunk(layers, blocks, sharded)


def _buckets(parameters: list[Parameter], least_bytes: float) -> list[list[Parameter]]:
    """Runs of `least_bytes` or more, filled from the end, where the backward pass begins."""
    edges, filled = [len(parameters)], 0
    for index in range(len(parameters) - 1, 0, -1):
        if (filled := filled + parameters[index].nbytes) >= least_bytes:
            edges, filled = [index, *edges], 0
    return [parameters[start:stop] for start, stop in pairwise([0, *edges])]
