"""Which rank of each worker has which weights."""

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


class Chunk(NamedTuple):
    layers: range
    blocks: list[Block]
    sharded_parameters: dict[str, ShardedParameter]
    """The weights that it has in tiles."""


class _WorkerPartition:
    """One way to cut and to split the model."""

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
            shapes = {
                p.name: (p.shape[0], p.size // p.shape[0])
                for p in model.layers[index].parameters
                if p.shape
            }
            for product in products(graph or ()):
                if (kind := worker.splits.get(product.name, "I")) != "I":
                    name, axis = f"{product.name}.weight", int(kind == "II")
                    channels = (product.outputs, product.inputs)[axis]
                    each = shapes[name][axis] // channels
                    cut = portions(channels, shares[placement[self.part_of[index]]])
                    self.spans[name] = [(axis, slice(s.start * each, s.stop * each)) for s in cut]

    def member(self, piece: Parameter) -> int:
        if not isinstance(piece, Shard) or piece.whole not in self.spans:
            return 0
        spans = enumerate(self.spans[piece.whole])
        return next(n for n, (axis, span) in spans if piece.corner[axis] < span.stop)


class Ownership:
    """A block is the pieces that, in every worker, lie in one chunk of one rank."""

    def __init__(self, workers: Sequence[WorkerConfig], model: Model, pipeline: Pipeline) -> None:
        self._keys = [repr((w.widths, w.cuts, w.shares, w.splits)) for w in workers]
        tables = dict(zip(self._keys, workers, strict=True))
        plans = {key: _WorkerPartition(worker, model, pipeline) for key, worker in tables.items()}
        self.sharded_parameters: dict[str, ShardedParameter] = {}
        """Every weight that some worker splits."""
        groups: defaultdict[tuple[tuple[int, int], ...], list[Parameter]] = defaultdict(list)
        for index, layer in enumerate(model.layers):
            for parameter in layer.parameters:
                pieces: Sequence[Parameter] = [parameter]
                if spans := [
                    s for plan in plans.values() for s in plan.spans.get(parameter.name, ())
                ]:
                    self.sharded_parameters[parameter.name] = shard(parameter, spans)
                    pieces = self.sharded_parameters[parameter.name].shards
                for piece in pieces:
                    places = ((plan.part_of[index], plan.member(piece)) for plan in plans.values())
                    groups[*places, (piece.dtype.num, 0)].append(piece)
        self.blocks = [Block(n, tuple(pieces)) for n, pieces in enumerate(groups.values())]
        self._chunks: dict[str, list[list[Chunk]]] = {}
        for number, (key, plan) in enumerate(plans.items()):
            held = defaultdict(list)
            for block, homes in zip(self.blocks, groups, strict=True):
                held[homes[number]].append(block)
            self._chunks[key] = [
                [self._chunk(layers, held[part, member]) for member in range(plan.widths[part])]
                for part, layers in enumerate(plan.parts)
            ]

    def chunks(self, worker: int) -> list[list[Chunk]]:
        """By part of the model, and member of its stage."""
        return self._chunks[self._keys[worker]]

    def _chunk(self, layers: range, blocks: list[Block]) -> Chunk:
        shards = defaultdict(list)
        for piece in (p for block in blocks for p in block.parameters if isinstance(p, Shard)):
            shards[piece.whole].append(piece)
        return Chunk(
            layers,
            blocks,
            {name: self.sharded_parameters[name].only(own) for name, own in shards.items()},
        )
