"""Converts the arrays that cross a cut: they travel contiguous, and in 16 bits if the job asks."""

from typing import Any

import numpy as np

from hetps._core.devices import Array
from hetps._model.interface import Activations, Emit, Gradients, PassContext, Stage, Weights
from hetps._model.memory.offload import to_half


class StageBoundary:
    """Wraps a stage, to convert 16-bit arrays to float32 on entry and back on exit."""

    def __init__(self, stage: Stage, half_dtype: np.dtype[Any] | None, is_last: bool) -> None:
        """With `is_last` the outputs stay in float32, since they go to the loss."""
        self._stage, self._half_dtype, self._is_last = stage, half_dtype, is_last

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        inputs = Activations(self._entering(inputs.arrays), inputs.outline)
        outputs, saved = self._stage.forward(weights, inputs, context)
        half_dtype = None if self._is_last else self._half_dtype
        return Activations(_leaving(outputs.arrays, half_dtype), outputs.outline), saved

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        found = self._stage.backward(saved, self._entering(grads), emit, context)
        return _leaving(found, self._half_dtype)

    def _entering(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        """Converts to float32. Samples and the loss's gradients are first rounded to 16 bits."""
        if not self._half_dtype:
            return arrays
        halved = (to_half(array, self._half_dtype) for array in arrays)
        return tuple(a.astype(np.float32) if a.dtype == self._half_dtype else a for a in halved)


def _leaving(arrays: tuple[Array, ...], half_dtype: np.dtype[Any] | None) -> tuple[Array, ...]:
    halved = (to_half(array, half_dtype) for array in arrays)
    return tuple(array if array.flags.c_contiguous else array.copy() for array in halved)
