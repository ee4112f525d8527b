"""Presents the tensors of a torch.distributed call as the flat array that a collective takes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate

import numpy as np
import torch

from hetps._core.devices import Array, device_of, view
from hetps._core.errors import HetpsError


def on_device_of(tensor: torch.Tensor) -> AbstractContextManager[object]:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def _array(tensor: torch.Tensor, for_writing: bool) -> Array:
    with on_device_of(tensor):
        return view(tensor, for_writing)


class FlatBuffer:
    """Tensors, one after another. A single contiguous one is used where it lies.

    Make it on the caller's thread, whose stream has produced the tensors. `for_writing` says that
    the tensors are to get a result. With `as_bits`, 8-bit floats pass as bytes.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], for_writing: bool = False, as_bits: bool = True
    ) -> None:
        if len(kinds := {f"{each.dtype} on {each.device}" for each in tensors}) > 1:
            raise HetpsError(
                f"a list has {' and '.join(sorted(kinds))}; give its tensors one dtype and device"
            )
        if as_bits and tensors[0].itemsize == 1 and tensors[0].is_floating_point():
            tensors = [each.view(torch.uint8) for each in tensors]
        self._parts = parts = [_array(each, for_writing) for each in tensors]
        self.counts = [each.size for each in parts]
        self._device = device_of(parts[0])
        self._is_view = len(parts) == 1 and parts[0].flags.c_contiguous
        self.array: Array = (
            parts[0].reshape(-1)
            if self._is_view
            else self._device.lease(sum(self.counts), parts[0].dtype)
        )

    def _pairs(self) -> list[tuple[Array, Array]]:
        """Each tensor's array, and its place in the flat one."""
        places = zip(self._parts, accumulate(self.counts), strict=True)
        return [
            (part, self.array[end - part.size : end].reshape(part.shape)) for part, end in places
        ]

    def pack(self) -> Array:
        """The flat array, with the tensors' present values."""
        if not self._is_view:
            with self._device.current():
                for part, place in self._pairs():
                    np.copyto(place, part)
        return self.array

    def unpack(self) -> None:
        """Gives the tensors the flat array's values."""
        if not self._is_view:
            with self._device.current():
                for part, place in self._pairs():
                    np.copyto(part, place)
                self._device.finish()
