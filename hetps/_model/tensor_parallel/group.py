"""The devices that share a stage, and the collectives between their layers.

A stage's passes are plain functions, which cannot await. So a split pass runs under `run_blocking`,
and other tasks go on during its collectives. Recomputation and offloading wrap it like any other.
"""

import math
from collections.abc import Sequence

import numpy as np

from hetps._comm.group import ProcessGroup
from hetps._core.devices import Array, device_of
from hetps._model.tensor_parallel.types import TensorLayout, portions

Region = tuple[slice, slice]
"""A range of samples and a range of channels."""


class TensorParallelGroup:
    """The devices of a split stage, as one of them sees them, and their collectives.

    `shares` has each device's share of the work, and `me` is this one's rank. Rank 0 is the leader.
    The methods block, and every member must call them in the same order.
    """

    def __init__(self, group: ProcessGroup, shares: Sequence[float]) -> None:
        self._group, self.shares, self.me = group, shares, group.rank
        self.samples = 0
        """The number of samples in the current micro-batch."""

    def region(self, layout: TensorLayout, channels: int, member: int | None = None) -> Region:
        """The part of an activation that a member holds in `layout`; by default, this one's."""
        member = self.me if member is None else member
        rows = slice(0, 0 if layout is TensorLayout.LEADER and member else self.samples)
        if layout is TensorLayout.BATCH:
            rows = portions(self.samples, self.shares)[member]
        if layout is TensorLayout.CHANNELS:
            return rows, portions(channels, self.shares)[member]
        return rows, slice(0, channels)

    def change(
        self, x: Array, source: TensorLayout, target: TensorLayout, shape: Sequence[int]
    ) -> Array:
        """Redistributes `x` from one layout to another. Only what a device lacks travels.

        `shape` is that of one whole sample.
        """
        channels, *rest = shape
        if source is target:
            return x
        if source is TensorLayout.WHOLE:
            return x[self.region(target, channels)].copy()
        has, wants = (
            [self.region(layout, channels, member) for member in range(self._group.size)]
            for layout in (source, target)
        )
        common = [[_overlap(theirs, wanted) for wanted in wants] for theirs in has]
        lengths = [math.prod((*_extent(each), *rest)) for row in common for each in row]
        outgoing = [x[_within(part, has[self.me])].reshape(-1) for part in common[self.me]]
        result = device_of(x).empty((*_extent(wants[self.me]), *rest), x.dtype)
        incoming, start = device_of(x).empty(result.size, x.dtype), 0
        self._run("all_to_all", np.concatenate(outgoing), incoming, lengths)
        for row in common:
            part = result[_within(row[self.me], wants[self.me])]
            part[...] = incoming[start : (start := start + part.size)].reshape(part.shape)
        return result

    def sum(self, x: Array) -> Array:
        """An all-reduce, which gives every device the same bits. It may overwrite `x`."""
        flat = x.reshape(-1)
        self._run("all_reduce", flat, flat)
        return flat.reshape(x.shape)

    def broadcast(self, flat: Array) -> None:
        """Overwrites `flat` with the leader's."""
        self._run("broadcast", flat[:0] if self.me else flat, flat)

    def reduce(self, flat: Array) -> None:
        """Overwrites the leader's `flat` with the sum over all devices."""
        self._run("reduce", flat, flat[:0] if self.me else flat)

    def _run(self, name: str, x: Array, out: Array, lengths: list[int] | None = None) -> None:
        self._group.transport.loop.block_on(self._group.run(name, x, out, lengths))


def _overlap(one: Region, other: Region) -> Region:
    def common(a: slice, b: slice) -> slice:
        return slice(start := max(a.start, b.start), max(start, min(a.stop, b.stop)))

    return common(one[0], other[0]), common(one[1], other[1])


def _within(part: Region, whole: Region) -> Region:
    def moved(a: slice, b: slice) -> slice:
        return slice(a.start - b.start, a.stop - b.start)

    return moved(part[0], whole[0]), moved(part[1], whole[1])


def _extent(region: Region) -> tuple[int, ...]:
    return tuple(each.stop - each.start for each in region)
