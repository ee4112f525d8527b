"""Sums a minibatch's gradient over its micro-batches."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hetps._core.devices import Array, Device
from hetps._model.interface import Weights
from hetps._model.layout import Block, named


class _AccessRecorder(dict[str, Array]):
    """Gradient buffers that record lookups, to tell which parameters got a gradient."""

    def __init__(self, arrays: Weights) -> None:
        super().__init__(arrays)
        self.untouched = set(arrays)

    def __getitem__(self, name: str) -> Array:
        self.untouched.discard(name)
        return super().__getitem__(name)


class GradientAccumulator:
    """The gradient of one minibatch, in a flat buffer for each block."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._totals: dict[int, Array] = {}
        self._unused: dict[int, set[str]] = {}
        self.counts: dict[int, float] = {}
        """The number of terms in each micro-batch's loss."""

    @property
    def count(self) -> float:
        """The number of terms in the minibatch's loss."""
        return math.fsum(self.counts.values())

    @contextmanager
    def adding(self, blocks: Sequence[Block]) -> Iterator[Weights]:
        """Yields buffers for a micro-batch's gradients, and adds them to the totals on exit."""
        parts = [self._device.lease(block.size, block.dtype) for block in blocks]
        yield (buffers := _AccessRecorder(named(blocks, parts)))
        unused = buffers.untouched.copy()
        for name in unused:
            buffers[name].fill(0)
        for block, part in zip(blocks, parts, strict=True):
            if self._totals.setdefault(block.index, part) is part:
                self._unused[block.index] = unused
            else:
                self._totals[block.index] += part
                self._unused[block.index] = self._unused[block.index] & unused

    def total(self, block: Block) -> Array:
        """The block's summed gradient. It is zero if nothing was added."""
        if block.index not in self._totals:
            with self.adding([block]):
                pass
        return self._totals[block.index]

    def unused(self, block: Block) -> frozenset[str]:
        """The parameters whose `grad` would be None in PyTorch. Call it after `total`."""
        unused = self._unused[block.index]
        return frozenset(each.name for each in block.parameters if each.name in unused)
