"""What a stage costs when several devices share it, with the best types and the best ratio.

A layer is a matrix of seconds, from the layout of its input to that of its output. Layers follow
each other by the product in which "plus" is the minimum and "times" is the sum.
"""

import functools
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from hetps._core.devices import Array
from hetps._costmodel.device import Edge
from hetps._costmodel.topology import Placement, Topology
from hetps._costmodel.workload import StageWorkload
from hetps._model.tensor_parallel.types import (
    TYPES,
    Fork,
    Graph,
    Product,
    Split,
    TensorLayout,
    products,
)

_STAY = np.where(np.eye(len(TensorLayout)), 0, np.inf)
_TILTS = (1.0, 0.8, 1.2, 0.5)
"""The shares that are tried are the devices' speeds to these powers. Links favour even ones."""


def fetched(source: TensorLayout, target: TensorLayout, shares: Array) -> Array:
    """The part of an array that each device must get from the others."""
    has = {
        TensorLayout.LEADER: np.arange(len(shares)) == 0,
        TensorLayout.WHOLE: np.ones(len(shares)),
    }
    missing = 1 - has.get(source, shares)
    return np.asarray(has.get(target, shares) * missing * (source != target))


class Ratio:
    """The costs of one micro-batch, forward and backward, under one ratio."""

    def __init__(self, splitter: "TensorParallelCostModel", shares: Array) -> None:
        self._splitter, self.shares = splitter, shares / shares.sum()
        # The leader sends or receives for all the others at once.
        self._moved = np.array(
            [
                [
                    (np.sum if a is TensorLayout.LEADER else np.max)(fetched(a, b, self.shares))
                    for b in TensorLayout
                ]
                for a in TensorLayout
            ]
        )

    def change(self, nbytes: float) -> Array:
        """From each layout to each, for an activation; and back, for its gradient."""
        one_way = self._splitter.sending(self._moved * nbytes * self._splitter.samples)
        return np.asarray(one_way + one_way.T)

    def layer(self, index: int) -> Array:
        splitter, graph = self._splitter, self._splitter.graphs[index]
        if graph is None:
            return _STAY + np.inf
        if graph:
            return self._chain(graph, index)
        alone = splitter.seconds(index, 1)
        cut = (alone * self.shares).max()
        return np.asarray(_STAY + np.array([alone[0], cut, cut, alone.max()]))

    def _chain(self, graph: Graph, index: int) -> Array:
        return functools.reduce(_then, (self._node(node, index) for node in graph), _STAY)

    def _node(self, node: Product | Fork, index: int) -> Array:
        if isinstance(node, Fork):
            joined = _then(self._chain(node.shortcut, index), self.change(node.leaving))
            return np.asarray(self._chain(node.body, index) + joined)
        matrix, change = _STAY + np.inf, self.change(node.entering)
        for name, (takes, gives) in TYPES.items():
            matrix[:, gives] = change[:, takes] + self.product(node, name, index)
        return matrix

    def product(self, product: Product, kind: str, index: int) -> float:
        """Its own seconds as that type: computing, updating, and the sum within it."""
        splitter, devices = self._splitter, len(self.shares)
        channels = {"II": product.inputs, "III": product.outputs}.get(kind, devices)
        if channels < devices or splitter.types.get(product.name, kind) != kind:
            return np.inf
        of_layer = product.operations / sum(
            p.operations for p in products(splitter.graphs[index] or ())
        )
        updating = product.weights * splitter.updating
        if kind == "I":
            # The leader has the weights: they go out before, and their gradients come back after.
            computing = of_layer * splitter.seconds(index, self.shares).max() + updating[0]
            return float(computing + 2 * splitter.sending((devices - 1) * product.weights))
        computing = ((of_layer * splitter.seconds(index, 1) + updating) * self.shares).max()
        summed = (product.leaving if kind == "II" else product.entering) * splitter.samples
        steps = 2 * (devices - 1) * (kind == "II" or index > 0)  # The samples need no gradient.
        return float(computing + steps * splitter.sending(summed / devices))

    @cached_property
    def stages(self) -> "_Stages":
        leaving = [
            self.change(size)[:, TensorLayout.LEADER] if np.isfinite(size) else np.inf
            for size in self._splitter.crossing[1:]
        ]
        return _Stages([*map(self.layer, range(len(leaving)))], leaving)

    def types(self, layers: range) -> dict[str, str]:
        leaving = self.change(self._splitter.crossing[layers.stop])
        layouts = _path(
            [*map(self.layer, layers), leaving], TensorLayout.LEADER, TensorLayout.LEADER
        )
        found: dict[str, str] = {}
        for index, first, last in zip(layers, layouts, layouts[1:], strict=False):
            found |= self._types(self._splitter.graphs[index] or (), index, first, last)
        return found

    def _types(self, graph: Graph, index: int, first: int, last: int) -> dict[str, str]:
        layouts, found = _path([self._node(node, index) for node in graph], first, last), {}
        for node, before, after in zip(graph, layouts, layouts[1:], strict=False):
            if isinstance(node, Product):
                found[node.name] = next(
                    name for name, (_, gives) in TYPES.items() if gives == after
                )
            else:
                joining = [self._chain(node.shortcut, index), self.change(node.leaving)]
                found |= self._types(node.body, index, before, after)
                found |= self._types(node.shortcut, index, before, _path(joining, before, after)[1])
        return found


class _Stages:
    """[i, j] is for layers i to j - 1, which must have something to split.

    A row is worked out when it is first asked for, since a deep model needs few of them.
    """

    def __init__(self, layers: Sequence[Array], leaving: Sequence[Array | float]) -> None:
        """`leaving` is from each layout to the leader, for a stage that ends with that layer."""
        self._layers, self._leaving = layers, leaving
        self._rows: dict[int, Array] = {}

    def __getitem__(self, edges: tuple[Edge, Edge]) -> Array:
        firsts = np.ravel(edges[0]).tolist()
        if new := [first for first in firsts if first not in self._rows]:
            self._rows.update(zip(new, self._from(np.array(new)), strict=True))
        seconds = np.array([self._rows[first][edges[1]] for first in firsts])
        return seconds.reshape(np.broadcast(*edges).shape)

    def _from(self, firsts: Array) -> Array:
        rows = np.full((len(firsts), len(self._layers) + 1), np.inf)
        reached = np.full((len(firsts), len(TensorLayout)), np.inf)
        for index in range(firsts.min(), len(self._layers)):
            reached[firsts == index, TensorLayout.LEADER] = 0
            reached = _then(reached, self._layers[index])
            leaving = reached + self._leaving[index]
            rows[:, index + 1] = leaving[:, TensorLayout.LEADER + 1 :].min(axis=1)
        return rows


def _then(one: Array, other: Array) -> Array:
    return np.asarray((one[:, :, None] + other).min(axis=1))


def _path(matrices: Sequence[Array], first: int, last: int) -> list[int]:
    """The layouts along the cheapest way, both ends included."""
    remaining = [_STAY[:, last]]
    for matrix in reversed(matrices):
        remaining.append((matrix + remaining[-1]).min(axis=1))
    layouts = [first]
    for matrix, rest in zip(matrices, remaining[-2::-1], strict=True):
        layouts.append(int((matrix[layouts[-1]] + rest).argmin()))
    return layouts


class TensorParallelCostModel:
    def __init__(
        self,
        topology: Topology,
        placements: Sequence[Placement],
        workload: StageWorkload,
        samples: float,
        given: Split,
    ) -> None:
        """`samples` are a micro-batch's. Shares and types that are `given` are not chosen."""
        self.samples, self.graphs, self.crossing = (
            samples,
            topology.profile.graphs(),
            topology.profile.crossing(1),
        )
        self.types: Mapping[str, str] = given.types
        self._device_costs = [topology.device_costs(placement) for placement in placements]
        self._slowdowns = np.array([placement.slowdown for placement in placements])
        self._passes = workload.passes
        per_byte = workload.traffic / workload.pipeline.microbatches * self._slowdowns
        self.updating: Array = per_byte / [
            device_costs.bandwidth for device_costs in self._device_costs
        ]
        """Each device's seconds for a byte of weights."""
        wires = [
            topology.wire(a.host, b.host) for n, a in enumerate(placements) for b in placements[:n]
        ]
        self._bandwidth = min(wire.bandwidth for wire in wires)
        overheads = (
            device_costs.overhead(placement.slowdown)
            for device_costs, placement in zip(self._device_costs, placements, strict=True)
        )
        self._step = max(wire.latency for wire in wires) + max(overheads)
        times = np.sum([self.seconds(index, 1) for index in range(len(self.graphs))], axis=0)
        tilted = (tuple(np.round((times.min() / times) ** tilt, 3)) for tilt in _TILTS)
        tried = [tuple(given.shares)] if given.shares else list(dict.fromkeys(tilted))
        self.ratios = [Ratio(self, np.array(shares) + 1e-12) for shares in tried]

    def seconds(self, index: int, part_of_batch: Array | float) -> Array:
        """Each device's for the whole of that layer, on so much of the micro-batch."""
        samples = np.broadcast_to(self.samples * part_of_batch, len(self._device_costs))
        own = [
            sum(
                device_costs.of(p, n, index, index + 1) - device_costs.of(p, n, index, index)
                for p in self._passes
            )
            for device_costs, n in zip(self._device_costs, samples.tolist(), strict=True)
        ]
        return np.asarray(self._slowdowns * own + 1e-12)

    def sending(self, nbytes: Array | float) -> Array:
        return np.where(np.greater(nbytes, 1e-6), self._step + nbytes / self._bandwidth, 0)

    def stage(self, first: Edge, stop: Edge) -> Array:
        return np.asarray(np.min([ratio.stages[first, stop] for ratio in self.ratios], axis=0))

    def best(self, layers: range) -> Split:
        ratio = min(self.ratios, key=lambda each: float(each.stages[layers.start, layers.stop]))
        return Split([float(f"{share:.3g}") for share in ratio.shares], ratio.types(layers))
