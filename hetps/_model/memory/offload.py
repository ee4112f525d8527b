"""Keeps what a stage saves for its backward pass in 16 bits, or off its device, or both."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from hetps._core.devices import Array, address
from hetps._core.devices.offload import AHEAD, OffloadStore
from hetps._model.interface import (
    Activations,
    Emit,
    Gradients,
    Kept,
    PassContext,
    Stage,
    Weights,
    discard,
)


class _Slot:
    """One saved buffer. It prefetches those saved before it, which the backward pass needs next."""

    def __init__(self, flat: Array, store: OffloadStore | None, earlier: "_Slot | None") -> None:
        self._fetch = store.evict(flat) if store else None
        self._wait: Callable[[], Array] | None = None if store else lambda: flat
        self._earlier = earlier if store else None

    def prefetch(self, slots: int) -> None:
        if self._fetch and not self._wait:
            self._wait = self._fetch()
        if self._earlier and slots > 1:
            self._earlier.prefetch(slots - 1)

    def get(self) -> Array:
        self.prefetch(1 + AHEAD)
        assert self._wait
        return self._wait()


class ActivationOffload:
    """The `keep` hook of one forward pass, which rounds or evicts each saved array.

    Weights are left alone, and a buffer that two neighbouring layers save is stored once.
    """

    def __init__(
        self, weights: Weights, half_dtype: np.dtype[Any] | None, store: OffloadStore | None
    ) -> None:
        self._weights = {address(values) for values in weights.values()}
        self._half_dtype, self._store = half_dtype, store
        # These hold the buffers too, so that no other can come to have the same address.
        self._now: dict[object, tuple[Array, _Slot]] = {}
        self._before: dict[object, tuple[Array, _Slot]] = {}
        self._last: _Slot | None = None
        self.nbytes = [0]
        """The bytes that each layer has saved."""

    def keep(self, array: Array) -> Kept:
        if not array.size or not array.ndim or address(array) in self._weights:
            return lambda: array
        # It comes back with the same strides, so that it is summed in the same order.
        swaps, dense = _in_memory_order(array)
        if not dense.flags.c_contiguous:
            self.nbytes[-1] += array.nbytes * all(array.strides)
            return lambda: array
        shape, dtype, key = dense.shape, array.dtype, (address(array), array.nbytes, array.dtype)
        self._now[key] = self._now.get(key) or self._before.get(key) or (array, self._slot(dense))
        slot = self._now[key][1]

        def restored() -> Array:
            values = slot.get().astype(dtype, copy=False).reshape(shape)
            for axes in reversed(swaps):
                values = values.swapaxes(*axes)
            return values

        return restored

    def _slot(self, dense: Array) -> _Slot:
        flat = to_half(dense.reshape(-1), self._half_dtype)
        self.nbytes[-1] += flat.nbytes
        self._last = _Slot(flat, self._store, self._last)
        return self._last

    def watching(self, context: PassContext) -> PassContext:
        """A copy of `context` with this hook, and with a `poll` that marks each layer's end."""

        def next_layer() -> None:
            self._before, self._now = self._now, {}
            self.nbytes.append(0)
            context.poll()

        return replace(context, keep=self.keep, poll=next_layer)

    def end(self) -> None:
        """Drops its references to the original arrays, so that they can be freed."""
        self._before, self._now, self._last = {}, {}, None


def to_half(array: Array, half_dtype: np.dtype[Any] | None) -> Array:
    """Rounds a float32 array to `half_dtype`, if that is given. Others stay as they are."""
    return array.astype(half_dtype) if half_dtype and array.dtype == np.float32 else array


def _in_memory_order(array: Array) -> tuple[list[tuple[int, int]], Array]:
    """The swaps of axes that make the strides descend, and the swapped view."""
    swaps = []
    for axis in range(0 if array.flags.c_contiguous else array.ndim):
        swaps.append((axis, max(range(axis, array.ndim), key=array.strides.__getitem__)))
        array = array.swapaxes(*swaps[-1])
    return swaps, array


class OffloadedStage:
    """Wraps a stage, so that each forward pass saves through an `ActivationOffload`."""

    def __init__(
        self, stage: Stage, half_dtype: np.dtype[Any] | None, store: OffloadStore | None
    ) -> None:
        self._stage, self._half_dtype, self._store = stage, half_dtype, store

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        if context.keep is discard:
            return self._stage.forward(weights, inputs, context)
        offload = ActivationOffload(weights, self._half_dtype, self._store)
        result = self._stage.forward(weights, inputs, offload.watching(context))
        offload.end()
        return result

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        return self._stage.backward(saved, grads, emit, context)


def kept_bytes(
    stage: Stage, weights: Weights, inputs: Activations, half_dtype: np.dtype[Any] | None = None
) -> list[int]:
    """Runs a forward pass, and returns the bytes that each layer saves."""
    offload = ActivationOffload(weights, half_dtype, None)
    stage.forward(weights, inputs, offload.watching(PassContext(())))
    return offload.nbytes[:-1]
