"""Lets each worker save its part of a checkpoint by itself, while the others train on.

The global weights are the start plus every worker's updates. So each worker keeps the sum of its
own, and worker 0 adds the start. Whenever they were saved, those sums add up to weights that hold
every saved step once. A deterministic run also needs the older weights that its next steps must
see, so there the latest waves are kept apart from the sum.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hetps._core.devices import Array, as_tensor, to_host, view
from hetps._model.layout import Block, named


class Wave(NamedTuple):
    """The sum of a wave's updates up to step `last`, with a buffer for each block."""

    last: int
    flats: Sequence[Array]


class OwnUpdates:
    """One worker's updates: the `total` of those up to some step, and the `waves` after it."""

    def __init__(self, total: Wave) -> None:
        self.total, self.waves = total, deque[Wave]()

    def settle(self, last: int) -> None:
        """Moves the waves that end by step `last` into the total."""
        while self.waves and self.waves[0].last <= last:
            wave = self.waves.popleft()
            for total, flat in zip(self.total.flats, wave.flats, strict=True):
                total += flat
            self.total = self.total._replace(last=wave.last)

    def saved(self, blocks: Sequence[Block], more: Sequence[Wave], divisor: int) -> dict[str, Any]:
        """Copies by parameter name, as `torch.save` takes them. `more` is an unfinished wave."""

        def tensors(wave: Wave) -> dict[str, torch.Tensor]:
            arrays = named(blocks, (to_host(flat) for flat in wave.flats))
            return {name: as_tensor(array) / divisor for name, array in arrays.items()}

        waves = (self.total, *self.waves, *more)
        return {"steps": [wave.last for wave in waves], "sums": [*map(tensors, waves)]}

    @classmethod
    def loaded(cls, saved: Mapping[str, Any], blocks: Sequence[Block]) -> "OwnUpdates":
        """The inverse of `saved`, on the host."""
        total, *waves = (
            Wave(last, [b.flatten({n: view(sums[n].cpu()) for n in b.names}) for b in blocks])
            for last, sums in zip(saved["steps"], saved["sums"], strict=True)
        )
        (updates := cls(total)).waves.extend(waves)
        return updates
