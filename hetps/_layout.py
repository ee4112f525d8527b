"""Where each parameter lives, by name and element range and whatever the ranks are.

    parameters   | 0.weight      | 0.bias | 2.weight   | 2.bias | 4.weight | 4.bias |
    worker 0     | stage 0                | stage 1                                 |
    worker 1     | stage 0                                      | stage 1           |
    blocks       | 0                      | 1                   | 2                 |
    servers      | 0                               | 1                              |
    segments     | 0                      | 1      | 2          | 3                 |

A block is whole parameters that no worker cuts apart: one flat buffer, with one version.
A segment is the part of a block that one server holds.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from hetps._devices import Array
from hetps._partition import split_evenly


@dataclass(frozen=True)
class Parameter:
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
class Block:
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
    def _spans(self) -> list[tuple[Parameter, slice]]:
        edges = pairwise(accumulate((p.size for p in self.parameters), initial=0))
        return [(p, slice(*edge)) for p, edge in zip(self.parameters, edges, strict=True)]

    def views(self, flat: Array) -> dict[str, Array]:
        return {p.name: flat[span].reshape(p.shape) for p, span in self._spans}

    def flatten(self, arrays: Mapping[str, Array], out: Array | None = None) -> Array:
        flat = np.empty(self.size, self.dtype) if out is None else out
        for name, part in self.views(flat).items():
            part[...] = arrays[name]
        return flat


@dataclass(frozen=True)
class Segment:
    rank: int
    span: slice
    """Of the block's flat buffer."""


def make_blocks(parameters: Sequence[Parameter], cuts: Iterable[int] = ()) -> list[Block]:
    """Blocks of one dtype each, with a new one at each index in `cuts`."""
    changes = (n for n, (a, b) in enumerate(pairwise(parameters), 1) if a.dtype != b.dtype)
    edges = sorted({0, *cuts, *changes, len(parameters)})
    return [Block(n, tuple(parameters[a:b])) for n, (a, b) in enumerate(pairwise(edges))]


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


def named(blocks: Iterable[Block], flats: Iterable[Array]) -> dict[str, Array]:
    """Views of the blocks' buffers, by parameter name."""
    arrays: dict[str, Array] = {}
    for block, flat in zip(blocks, flats, strict=True):
        arrays.update(block.views(flat))
    return arrays
