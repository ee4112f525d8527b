"""The cost of a stage that several devices share, and the choice of its shares and types.

A layer's *type* says what the devices divide: the samples (I), the input channels (II) or the
output channels (III). That fixes the layouts of its input and its output. So a layer's cost is a
matrix of seconds from each layout to each, and consecutive layers combine by the min-plus product.
"""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property, reduce
from itertools import combinations

import numpy as np

from hetps._core.devices import Array
from hetps._costmodel.device import Edge
from hetps._costmodel.topology import Placement, Topology
from hetps._costmodel.workload import StageWorkload
from hetps._model.tensor_parallel.types import TYPES, Fork, Graph, Product, Split, products
from hetps._model.tensor_parallel.types import TensorLayout as Layout

_STAY = np.where(np.eye(len(Layout)), 0, np.inf)
_TYPE_GIVING: dict[int, str] = {gives: name for name, (_, gives) in TYPES.items()}
_TILTS = (1.0, 0.8, 1.2, 0.5)
"""The shares that are tried are the devices' speeds to these powers. Links favour even ones."""


def _moved(source: Layout, target: Layout, shares: Array) -> float:
    """The part of an array that crosses the busiest link when its layout changes."""
    has = {Layout.LEADER: np.arange(len(shares)) == 0, Layout.WHOLE: np.ones(len(shares))}
    parts = has.get(target, shares) * (1 - has.get(source, shares)) * (source != target)
    # The leader sends for all the others at once.
    return float(parts.sum() if source is Layout.LEADER else parts.max())


class RatioCosts:
    """The seconds of one micro-batch, forward and backward, for one ratio of shares."""

    def __init__(self, stage: "TensorParallelCostModel", shares: Array) -> None:
        self._stage, self.shares = stage, shares / shares.sum()
        self._moved = np.array([[_moved(a, b, self.shares) for b in Layout] for a in Layout])
        self._by_samples = cache(lambda index: stage.seconds(index, self.shares).max())
        """A layer's seconds when the devices divide the micro-batch."""

    def change(self, nbytes: float) -> Array:
        """Seconds from each layout to each, for an activation, and back for its gradient."""
        one_way = self._stage.sending(self._moved * nbytes * self._stage.samples)
        return np.asarray(one_way + one_way.T)

    def layer(self, index: int) -> Array:
        stage, graph = self._stage, self._stage.graphs[index]
        if graph is None:
            return _STAY + np.inf
        if graph:
            return self._chain(graph, index)
        alone = stage.whole[index]
        cut = (alone * self.shares).max()
        return np.asarray(_STAY + np.array([alone[0], cut, cut, alone.max()]))

    def _chain(self, graph: Graph, index: int) -> Array:
        return reduce(_then, (self._node(node, index) for node in graph), _STAY)

    def _node(self, node: Product | Fork, index: int) -> Array:
        if isinstance(node, Fork):
            joined = _then(self._chain(node.shortcut, index), self.change(node.leaving))
            return np.asarray(self._chain(node.body, index) + joined)
        matrix, change = _STAY + np.inf, self.change(node.entering)
        for name, (takes, gives) in TYPES.items():
            matrix[:, gives] = change[:, takes] + self.product(node, name, index)
        return matrix

    def product(self, product: Product, kind: str, index: int) -> float:
        """A linear or convolution layer's seconds as one type: compute, update and reduce."""
        stage, devices = self._stage, len(self.shares)
        channels = {"II": product.inputs, "III": product.outputs}.get(kind, devices)
        if channels < devices or stage.types.get(product.name, kind) != kind:
            return np.inf
        of_layer = product.operations / stage.operations[index]
        updating = product.weights * stage.updating
        if kind == "I":
            # The leader has the weights: they go out before, and their gradients come back after.
            computing = of_layer * self._by_samples(index) + updating[0]
            return float(computing + 2 * stage.sending((devices - 1) * product.weights))
        computing = ((of_layer * stage.whole[index] + updating) * self.shares).max()
        summed = (product.leaving if kind == "II" else product.entering) * stage.samples
        steps = 2 * (devices - 1) * (kind == "II" or index > 0)  # The samples need no gradient.
        return float(computing + steps * stage.sending(summed / devices))

    @cached_property
    def stages(self) -> "_RangeCosts":
        leaving = [
            self.change(size)[:, Layout.LEADER] if np.isfinite(size) else np.inf
            for size in self._stage.crossing[1:]
        ]
        return _RangeCosts([*map(self.layer, range(len(leaving)))], leaving)

    def types(self, layers: range) -> dict[str, str]:
        """The best type for each linear or convolution layer of a stage with these layers."""
        leaving = self.change(self._stage.crossing[layers.stop])
        layouts = _path([*map(self.layer, layers), leaving], Layout.LEADER, Layout.LEADER)
        found: dict[str, str] = {}
        for index, first, last in zip(layers, layouts, layouts[1:], strict=False):
            found |= self._types(self._stage.graphs[index] or (), index, first, last)
        return found

    def _types(self, graph: Graph, index: int, first: int, last: int) -> dict[str, str]:
        layouts, found = _path([self._node(node, index) for node in graph], first, last), {}
        for node, before, after in zip(graph, layouts, layouts[1:], strict=False):
            if isinstance(node, Product):
                found[node.name] = _TYPE_GIVING[after]
            else:
                joining = [self._chain(node.shortcut, index), self.change(node.leaving)]
                found |= self._types(node.body, index, before, after)
                found |= self._types(node.shortcut, index, before, _path(joining, before, after)[1])
        return found


class _RangeCosts:
    """A table whose entry [i, j] has the seconds of a split stage with layers i to j - 1.

    A row is computed when it is first asked for, since a deep model needs few of them.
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
        reached = np.full((len(firsts), len(Layout)), np.inf)
        for index in range(firsts.min(), len(self._layers)):
            reached[firsts == index, Layout.LEADER] = 0
            reached = _then(reached, self._layers[index])
            leaving = reached + self._leaving[index]
            rows[:, index + 1] = leaving[:, Layout.LEADER + 1 :].min(axis=1)
        return rows


def _then(one: Array, other: Array) -> Array:
    """The min-plus product: the least cost of `one` followed by `other`."""
    return np.asarray((one[:, :, None] + other).min(axis=1))


def _path(matrices: Sequence[Array], first: int, last: int) -> list[int]:
    """The layouts along the cheapest path from `first` to `last`, both included."""
    remaining = [_STAY[:, last]]
    for matrix in reversed(matrices):
        remaining.append((matrix + remaining[-1]).min(axis=1))
    layouts = [first]
    for matrix, rest in zip(matrices, remaining[-2::-1], strict=True):
        layouts.append(int((matrix[layouts[-1]] + rest).argmin()))
    return layouts


class TensorParallelCostModel:
    """The cost of a split stage for any range of layers, and the best way to split that range."""

    def __init__(
        self,
        topology: Topology,
        devices: Sequence[Placement],
        workload: StageWorkload,
        samples: float,
        shares: Sequence[float] = (),
        types: Iterable[tuple[str, str]] = (),
    ) -> None:
        """`samples` are a micro-batch's. It chooses the `shares` and `types` that are not given."""
        self.samples, self.types, self._passes = samples, dict(types), workload.passes
        self.graphs, self.crossing = topology.profile.graphs(), topology.profile.crossing(1)
        self.operations = [sum(p.operations for p in products(g or ())) for g in self.graphs]
        self._costs = [*map(topology.costs_of, devices)]
        self._slowdowns = np.array([device.slowdown for device in devices])
        per_byte = workload.traffic / workload.pipeline.microbatches * self._slowdowns
        self.updating: Array = per_byte / [costs.bandwidth for costs in self._costs]
        """Each device's seconds to update a byte of weights."""
        links = [topology.link(a.host, b.host) for a, b in combinations(devices, 2)]
        self._bandwidth = min(link.bandwidth for link in links)
        self._step = max(link.latency for link in links) + topology.overhead(devices)
        self.whole = [self.seconds(index, 1) for index in range(len(self.graphs))]
        """For each layer, each device's seconds if it computed all of it."""
        times = np.sum(self.whole, axis=0)
        tilted = (tuple(np.round((times.min() / times) ** tilt, 3)) for tilt in _TILTS)
        tried = [tuple(shares)] if shares else list(dict.fromkeys(tilted))
        self.ratios = [RatioCosts(self, np.array(each) + 1e-12) for each in tried]

    def seconds(self, index: int, part_of_batch: Array | float) -> Array:
        """Each device's seconds for a whole layer, on that part of the micro-batch."""
        samples = np.broadcast_to(self.samples * part_of_batch, len(self._costs))
        own = [
            sum(c.of(p, n, index, index + 1) - c.of(p, n, index, index) for p in self._passes)
            for c, n in zip(self._costs, samples.tolist(), strict=True)
        ]
        return np.asarray(self._slowdowns * own + 1e-12)

    def sending(self, nbytes: Array | float) -> Array:
        return np.where(np.greater(nbytes, 1e-6), self._step + nbytes / self._bandwidth, 0)

    def stage(self, first: Edge, stop: Edge) -> Array:
        return np.asarray(np.min([ratio.stages[first, stop] for ratio in self.ratios], axis=0))

    def best(self, layers: range) -> Split:
        ratio = min(self.ratios, key=lambda each: float(each.stages[layers.start, layers.stop]))
        return Split([float(f"{share:.3g}") for share in ratio.shares], ratio.types(layers))
