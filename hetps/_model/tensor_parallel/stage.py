"""One device's part of a split stage.

Each device owns its rows or columns of the weights of types II and III. The leader owns all other
weights, which are small, and broadcasts them for each pass.
"""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from hetps._core.devices import Array, device_of
from hetps._core.errors import InputError
from hetps._model.built_in.layers import Sequential
from hetps._model.built_in.model import LayerStage
from hetps._model.interface import (
    Activations,
    Emit,
    Gradients,
    Model,
    PassContext,
    Stage,
    Weights,
    is_absent,
    redirected,
)
from hetps._model.layout import Block
from hetps._model.tensor_parallel.group import TensorParallelGroup
from hetps._model.tensor_parallel.layers import Redistribute, split
from hetps._model.tensor_parallel.types import TensorLayout


class TensorParallelStage:
    """Runs this device's share of the layers. Inputs and outputs are whole on the leader."""

    def __init__(
        self, model: Model, layers: range, types: Mapping[str, str], group: TensorParallelGroup
    ) -> None:
        equivalents = [each for index in layers if (each := model.equivalents[index])]
        self._first, self._last, self._group = equivalents[0], equivalents[-1], group
        whole, leader = [each.module for each in equivalents], TensorLayout.LEADER
        modules, layout = split(whole, self._first.entering, types, group, leader)
        gather = Redistribute(modules[-1].shape, group, layout, leader)
        modules[-1] = Sequential([modules[-1], gather])
        self._stage = LayerStage(modules, layers.start == 0, model)

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        """A follower's input gives only the batch size: it has rows, but no columns."""
        first, last, (x,) = self._first, self._last, inputs.arrays
        self._group.samples, rows = len(x), 0 if self._group.me else len(x)
        given = Activations((x.reshape(rows, *first.entering),))
        outputs, saved = self._stage.forward(weights, given, context)
        y = outputs.arrays[0].reshape(rows, *last.leaving)
        return Activations((y,), last.outline), (saved, x.shape)

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        (saved, shape), first, last = saved, self._first, self._last
        if is_absent(grads[0]):
            raise InputError(
                f"layer {last.module.name} is in a split stage, but the loss does not depend on "
                "it; freeze it, or give that stage one device."
            )
        self._group.samples = shape[0]
        grad = grads[0].reshape(0 if self._group.me else shape[0], *last.module.shape)
        found = self._stage.backward(saved, (grad,), emit, context)
        return tuple(each.reshape(shape) for each in found if first.needs_grads)


class ReplicatedWeights:
    """Wraps a stage, to broadcast the leader's weights and reduce their gradients to it."""

    def __init__(self, stage: Stage, replicated: Block, group: TensorParallelGroup) -> None:
        self._stage, self._replicated, self._group = stage, replicated, group

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        flat = self._buffer(inputs.arrays[0])
        self._group.broadcast(flat if self._group.me else self._replicated.flatten(weights, flat))
        return self._stage.forward({**weights, **self._replicated.views(flat)}, inputs, context)

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        (flat := self._buffer(grads[0])).fill(0)
        mine = self._replicated.views(flat)
        into_mine = redirected(emit, lambda own: ChainMap(mine, own))  # type: ignore[arg-type]

        def reduce(gradients: Weights) -> None:
            self._group.reduce(flat)
            for name, total in () if self._group.me else mine.items():
                gradients[name][...] = total

        found = self._stage.backward(saved, grads, into_mine, context)
        emit(reduce)
        return found

    def _buffer(self, like: Array) -> Array:
        return device_of(like).lease(self._replicated.size, self._replicated.dtype)
