"""Sums a minibatch's gradient over its micro-batches."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from hetps._core.devices import Array, Device
from hetps._model.interface import Emit, Fill, Weights
from hetps._model.layout import Block


class _Buffers(Mapping[str, Array]):
    """Where one micro-batch's fills write. A block gets its buffer when it is first looked up."""

    def __init__(self, device: Device, blocks: Sequence[Block], totals: dict[int, Array]) -> None:
        self._device, self._totals = device, totals
        self._homes = {p.name: (block, p, span) for block in blocks for p, span in block.spans}
        self.parts: dict[int, Array] = {}
        self.untouched = set(self._homes)
        self.unwritten = set(self._homes)
        """Whose place in `parts` holds nothing."""

    def __getitem__(self, name: str) -> Array:
        block, parameter, span = self._homes[name]
        if block.index not in self.parts:
            self.parts[block.index] = self._device.lease(block.size, block.dtype)
        self.untouched.discard(name)
        self.unwritten.discard(name)
        return self.parts[block.index][span].reshape(parameter.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def deposit(self, name: str, values: Array) -> None:
        block, parameter, span = self._homes[name]
        if block.index in self._totals:
            total = self._totals[block.index][span].reshape(parameter.shape)
            total += values
            self.untouched.discard(name)
        else:
            self[name][...] = values


def deposit(gradients: Weights, name: str, values: Array) -> None:
    """For a fill that has a gradient already. It goes straight to the sum, if there is one."""
    if isinstance(gradients, _Buffers):
        gradients.deposit(name, values)
    else:
        gradients[name][...] = values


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
        buffers, left = _Buffers(self._device, blocks, self._totals), list(blocks)

        def emit(fill: Fill) -> None:
            fill(buffers)
            while self._on_complete and left and buffers.untouched.isdisjoint(left[-1].names):
                self._add(left.pop(), buffers)

        yield emit
        while left:
            self._add(left.pop(), buffers)

    def _add(self, block: Block, buffers: _Buffers) -> None:
        unused = buffers.untouched & block.names
        if block.index in buffers.parts or block.index not in self._totals:
            for name in buffers.unwritten & block.names:
                buffers[name].fill(0)
            part = buffers.parts.pop(block.index)
            if self._totals.setdefault(block.index, part) is not part:
                self._totals[block.index] += part
        self._unused[block.index] = self._unused.get(block.index, unused) & unused
        self._added[block.index] = added = self._added.get(block.index, 0) + 1
        if self._on_complete and added == self._microbatches:
            self._on_complete(block, self._totals[block.index])

    def total(self, block: Block) -> Array:
        """The block's summed gradient. It is zero if nothing was added."""
        if block.index not in self._totals:
            with self.adding([block]):
                pass
        return self._totals[block.index]

    def unused(self, block: Block) -> frozenset[str]:
        """The parameters whose `grad` would be None in PyTorch. Call it after `total`."""
        return block.names & self._unused[block.index]
