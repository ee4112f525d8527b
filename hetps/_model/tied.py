"""Sends a tied weight across a cut once for each minibatch, and its gradient back once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetps._core.devices import Array, device_of
from hetps._model.interface import (
    Activations,
    Emit,
    Gradients,
    PassContext,
    Stage,
    Weights,
    is_absent,
)

Places = Callable[[str], Sequence[tuple[int, int]]]
"""From an outline to each tied weight's index among the arrays, and among their gradients."""


class TiedWeights:
    """Wraps a stage that passes on tied weights, or gets them from an earlier one.

    Only a minibatch's first micro-batch carries them, and only its last carries their gradients.
    """

    def __init__(self, stage: Stage, places: Places) -> None:
        self._stage, self._places = stage, places
        self._weights: dict[tuple[object, int], Array] = {}
        self._gradients: dict[tuple[object, int], Array] = {}

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        arrays, places = list(inputs.arrays), self._places(inputs.outline)
        for index, _ in places:
            arrays[index] = self._weights.setdefault(key := _key(context, index), arrays[index])
            if _is_last(context):
                del self._weights[key]
        outputs, saved = self._stage.forward(weights, inputs._replace(arrays=(*arrays,)), context)
        arrays = list(outputs.arrays)
        for index, _ in self._places(outputs.outline) if context.microbatch else ():
            arrays[index] = _nothing(arrays[index])
        return outputs._replace(arrays=(*arrays,)), (saved, places)

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        saved, places = saved
        found = list(self._stage.backward(saved, grads, emit, context))
        for _, index in places if found else ():
            part, key = found[index], _key(context, index)
            if not is_absent(part) and self._gradients.setdefault(key, part) is not part:
                self._gradients[key] += part
            found[index] = self._gradients.pop(key, part) if _is_last(context) else _nothing(part)
        return tuple(found)


def _key(context: PassContext, index: int) -> tuple[object, int]:
    return (context.stream or ())[:3], index


def _is_last(context: PassContext) -> bool:
    return context.microbatch == context.microbatches - 1


def _nothing(like: Array) -> Array:
    return device_of(like).empty(0, np.bool_)
