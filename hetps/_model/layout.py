"""Lays parameters out in flat buffers, by name and element range and never by rank.

    parameters   | 0.weight      | 0.bias | 2.weight   | 2.bias | 4.weight | 4.bias |
    worker 0     | stage 0                | stage 1                                 |
    worker 1     | stage 0                                      | stage 1           |
    blocks       | 0                      | 1                   | 2                 |
    servers      | 0                               | 1                              |
    segments     | 0                      | 1      | 2          | 3                 |

A block is whole parameters that no worker cuts apart: one flat buffer, with one version.
A segment is the part of a block that one server holds. A weight that a stage splits among its
devices is several parameters here: its shards.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np

from hetps._core.devices import Array, Device, device_of
from hetps._core.ranges import split_evenly


@dataclass(frozen=True)
class Parameter:
    """The name, shape and dtype of a parameter or a buffer. It holds no values."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Shard(Parameter):
    """A rectangle of a weight, seen as a matrix, that no worker splits further.

    `whole` is the weight's name, and `corner` the shard's first row and column in it.
    """

    whole: str
    corner: tuple[int, int]


@dataclass(frozen=True)
class ShardedParameter:
    """A weight, or one device's rectangle of it, and the shards that make it up."""

    shape: tuple[int, ...]
    shards: Sequence[Shard]

    def only(self, shards: Sequence[Shard]) -> "ShardedParameter":
        """The rectangle that some of the shards make up."""
        shards = sorted(shards, key=lambda each: each.corner)
        ends = zip(shards[0].corner, shards[-1].corner, shards[-1].shape, strict=True)
        shape = tuple(last + size - first for first, last, size in ends)
        return self if len(shards) == len(self.shards) else ShardedParameter(shape, shards)

    def parts(self, whole: Array) -> dict[str, Array]:
        """Each shard's view of `whole`, by name."""
        matrix, (top, left) = whole.reshape(len(whole), -1), self.shards[0].corner
        views = {}
        for each in self.shards:
            row, column = each.corner[0] - top, each.corner[1] - left
            views[each.name] = matrix[row : row + each.shape[0], column : column + each.shape[1]]
        return views

    def join(self, shards: Mapping[str, Array], device: Device | None = None) -> Array:
        """Copies the shards' arrays into one new array."""
        first = shards[self.shards[0].name]
        device = device or device_of(first)
        whole = device.lease(math.prod(self.shape), first.dtype).reshape(self.shape)
        for name, part in self.parts(whole).items():
            part[...] = shards[name]
        return whole


def shard(weight: Parameter, spans: Iterable[tuple[int, slice]]) -> ShardedParameter:
    """Cuts a weight into shards, at the end of each (axis, slice) in `spans`."""
    edges = [{0, weight.shape[0]}, {0, weight.size // weight.shape[0]}]
    for axis, span in spans:
        edges[axis].add(span.stop)
    shards = [
        Shard(f"{weight.name}[{a}:{b},{c}:{d}]", (b - a, d - c), weight.dtype, weight.name, (a, c))
        for (a, b), (c, d) in product(*(pairwise(sorted(each)) for each in edges))
    ]
    return ShardedParameter(weight.shape, shards)


@dataclass(frozen=True)
class Block:
    """Parameters of one dtype that share a flat buffer, and are sent and versioned together."""

    index: int
    parameters: tuple[Parameter, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.parameters[0].dtype

    @cached_property
    def size(self) -> int:
        return sum(parameter.size for parameter in self.parameters)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(each.name for each in self.parameters)

    @cached_property
    def unsharded_names(self) -> set[str]:
        """The parameters' names in the model. For a shard, that is the name of its weight."""
        return {each.whole if isinstance(each, Shard) else each.name for each in self.parameters}

    @cached_property
    def spans(self) -> list[tuple[Parameter, slice]]:
        """Each parameter, and where it lies in the flat buffer."""
        edges = pairwise(accumulate((p.size for p in self.parameters), initial=0))
        return [(p, slice(*edge)) for p, edge in zip(self.parameters, edges, strict=True)]

    def whole_within(self, span: slice | None) -> dict[str, tuple[Parameter, slice]]:
        """By name, the parameters that lie wholly in `span`, each with its place in that."""
        first, stop = (span.start, span.stop) if span else (0, self.size)
        inside = ((p, own) for p, own in self.spans if first <= own.start < own.stop <= stop)
        return {p.name: (p, slice(own.start - first, own.stop - first)) for p, own in inside}

    def nearest_edge(self, element: int) -> int:
        """The start or end of a parameter that is nearest to `element`."""
        return min((0, *(span.stop for _, span in self.spans)), key=lambda e: abs(e - element))

    def views(self, flat: Array) -> dict[str, Array]:
        """Each parameter's view of the flat buffer, by name."""
        return {p.name: flat[span].reshape(p.shape) for p, span in self.spans}

    def flatten(self, arrays: Mapping[str, Array], out: Array | None = None) -> Array:
        """Copies the parameters' arrays into one flat buffer."""
        flat = np.empty(self.size, self.dtype) if out is None else out
        for name, part in self.views(flat).items():
            part[...] = arrays[name]
        return flat


@dataclass(frozen=True)
class Segment:
    """The part of a block that the server on `rank` holds."""

    rank: int
    span: slice
    """Its elements in the block's flat buffer."""


def make_blocks(parameters: Sequence[Parameter]) -> list[Block]:
    """Groups parameters into one block per dtype. Each block costs messages of its own."""
    alike: dict[np.dtype[Any], list[Parameter]] = {}
    for parameter in parameters:
        alike.setdefault(parameter.dtype, []).append(parameter)
    return [Block(number, tuple(members)) for number, members in enumerate(alike.values())]


def shard_evenly(blocks: Sequence[Block], servers: Sequence[int]) -> list[list[Segment]]:
    """Each block's segments, when the ranks in `servers` hold equal runs of the elements."""
    shards = split_evenly(sum(block.size for block in blocks), len(servers))
    segments, offset = [], 0
    for block in blocks:
        spans = [slice(max(s.start - offset, 0), min(s.stop - offset, block.size)) for s in shards]
        held = [Segment(r, s) for r, s in zip(servers, spans, strict=True) if s.start < s.stop]
        segments.append(held or [Segment(servers[0], slice(0, 0))])
        offset += block.size
    return segments


def between_parameters(block: Block, segments: Sequence[Segment]) -> list[Segment]:
    """The segments, with their edges moved so that they cut no parameter. Some may be empty."""
    edges = (slice(*map(block.nearest_edge, (s.span.start, s.span.stop))) for s in segments)
    return [Segment(segment.rank, span) for segment, span in zip(segments, edges, strict=True)]


def named(blocks: Iterable[Block], flats: Iterable[Array]) -> dict[str, Array]:
    """Views of the blocks' buffers, by parameter name."""
    arrays: dict[str, Array] = {}
    for block, flat in zip(blocks, flats, strict=True):
        arrays.update(block.views(flat))
    return arrays
