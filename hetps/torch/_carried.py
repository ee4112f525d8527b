"""The state that outlives `finish()`: `diloco`'s outer momentum, and that of compression."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from hetps._comm.communicator import Communicator
from hetps._core.devices import Array, Device, as_tensor, to_host, view
from hetps._model.layout import Block, Segment
from hetps._sync.compression import CODEC, RESIDUAL, Compressor
from hetps._sync.hooks import Hook
from hetps._sync.modes.diloco import OUTER

Carried = dict[str, torch.Tensor]
"""By keys such as "residual/0.weight"."""


def inherited(saved: Carried, is_own: bool) -> Carried:
    """Another worker's residual would be pushed twice."""
    return {key: each for key, each in saved.items() if is_own or not key.startswith(RESIDUAL)}


class CarriedState:
    """Makes an attempt's outer optimizers and compressors from `saved`, and saves them again."""

    def __init__(
        self,
        saved: Carried,
        compress: str,
        segments: Sequence[Sequence[Segment]],
        rank: int,
        device: Device,
    ) -> None:
        self._saved, self._compress, self._segments = dict(saved), compress, segments
        self._rank, self._device = rank, device
        self._outers: dict[int, Hook] = {}
        self._compressors: list[tuple[Block, Compressor]] = []

    def outer(self, block: Block, hooks: Mapping[str, Hook]) -> Hook | None:
        """The outer optimizer among the `hooks` of this rank's shard, with its momentum."""
        if hook := hooks.get(OUTER):
            span = next(s.span for s in self._segments[block.index] if s.rank == self._rank)
            hook.function.velocity = self._device.put(self._flat(OUTER, block)[span].copy())
            self._outers[block.index] = hook
        return hook

    def compressor(self, block: Block) -> Compressor | None:
        if self._compress == "none":
            return None
        compressor = Compressor(self._compress, block, self._segments[block.index], self._device)
        state = {key: view(t.cpu()) for key, t in self._saved.items() if key.startswith(CODEC)}
        compressor.load(self._flat(RESIDUAL, block), state)
        self._compressors.append((block, compressor))
        return compressor

    def gather_momentum(self, comm: Communicator, block: Block) -> None:
        """Call on every rank, once the shards have ended."""
        hook = self._outers.get(block.index)
        own = to_host(hook.function.velocity) if hook else np.empty(0, block.dtype)
        self._saved |= _by_name(OUTER, block, comm.all_gather(own))

    def saved(self) -> Carried:
        """With the momentum of the last `gather_momentum`."""
        saved = dict(self._saved)
        for block, compressor in self._compressors:
            assert compressor.residual is not None
            saved |= _by_name(RESIDUAL, block, to_host(compressor.residual).copy())
            saved |= {key: as_tensor(each.copy()) for key, each in compressor.codec_state().items()}
        return saved

    def _flat(self, slot: str, block: Block) -> Array:
        flat = np.zeros(block.size, block.dtype)
        for name, part in block.views(flat).items():
            if (tensor := self._saved.get(f"{slot}/{name}")) is not None:
                part[...] = view(tensor.cpu())
        return flat


def _by_name(slot: str, block: Block, flat: Array) -> Carried:
    return {f"{slot}/{name}": as_tensor(part) for name, part in block.views(flat).items()}
