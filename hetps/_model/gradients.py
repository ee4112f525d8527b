"""Sums a minibatch's gradient over its micro-batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hetps._core.devices import Array, Device
from hetps._model.interface import Emit, Fill, Weights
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
    """The gradient of one minibatch, in a flat buffer for each block.

    `on_complete` is given each block's total as soon as all `microbatches` have been added to it.
    """

    def __init__(
        self,
        device: Device,
        on_complete: Callable[[Block, Array], object] | None = None,
        microbatches: int = 0,
    ) -> None:
        self._device, self._on_complete, self._microbatches = device, on_complete, microbatches
        self._totals: dict[int, Array] = {}
        self._added: dict[int, int] = {}
        self._unused: dict[int, set[str]] = {}
        self.counts: dict[int, float] = {}
        """The number of terms in each micro-batch's loss."""

    @property
    def count(self) -> float:
        """The number of terms in the minibatch's loss."""
        return math.fsum(self.counts.values())

    @contextmanager
    def adding(self, blocks: Sequence[Block]) -> Iterator[Emit]:
        """Yields what runs the fills of one micro-batch, whose gradients it adds to the totals."""
        parts = [self._device.lease(block.size, block.dtype) for block in blocks]
        buffers, left = _AccessRecorder(named(blocks, parts)), [*zip(blocks, parts, strict=True)]

        def emit(fill: Fill) -> None:
            fill(buffers)
            while self._on_complete and left and buffers.untouched.isdisjoint(left[-1][0].names):
                self._add(*left.pop(), set())

        yield emit
        unused = buffers.untouched.copy()
        for name in unused:
            buffers[name].fill(0)
        while left:
            self._add(*left.pop(), unused)

    def _add(self, block: Block, part: Array, unused: set[str]) -> None:
        if (total := self._totals.setdefault(block.index, part)) is not part:
            total += part
        self._unused[block.index] = self._unused.get(block.index, unused) & unused
        self._added[block.index] = added = self._added.get(block.index, 0) + 1
        if self._on_complete and added == self._microbatches:
            self._on_complete(block, total)

    def total(self, block: Block) -> Array:
        """The block's summed gradient. It is zero if nothing was added."""
        if block.index not in self._totals:
            with self.adding([block]):
                pass
        return self._totals[block.index]

    def unused(self, block: Block) -> frozenset[str]:
        """The parameters whose `grad` would be None in PyTorch. Call it after `total`."""
        return block.names & self._unused[block.index]
