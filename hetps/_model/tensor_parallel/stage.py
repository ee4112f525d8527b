"""One device's part of a split stage.

Each device owns its rows or columns of the weights of types II and III. The leader owns the rest,
which is small or was chosen for being so, and lends it to the others for each pass.
"""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from hetps._core.devices import Array, device_of
from hetps._core.errors import InputError
from hetps._model.built_in.model import LayerStage
from hetps._model.interface import (
    Activations,
    Emit,
    Fill,
    Gradients,
    Model,
    PassContext,
    Stage,
    Weights,
    is_absent,
)
from hetps._model.layout import Block
from hetps._model.tensor_parallel.group import TensorParallelGroup
from hetps._model.tensor_parallel.layers import Redistribute, Sequential, split
from hetps._model.tensor_parallel.types import TensorLayout


class TensorParallelStage:
    def __init__(
        self, model: Model, layers: range, types: Mapping[str, str], tp_group: TensorParallelGroup
    ) -> None:
        self._equivalents = equivalents = [
            equivalent for index in layers if (equivalent := model.equivalents[index])
        ]
        self._tp_group, self._dtype = tp_group, model.dtype
        modules, last = split(
            [t.module for t in equivalents],
            equivalents[0].entering,
            types,
            tp_group,
            TensorLayout.LEADER,
        )
        modules[-1] = Sequential(
            [modules[-1], Redistribute(modules[-1].shape, tp_group, last, TensorLayout.LEADER)]
        )
        self._stage = LayerStage(modules, layers.start == 0, model)

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        """A follower's input has a row for each sample, and no columns."""
        first, last, (x,) = self._equivalents[0], self._equivalents[-1], inputs.arrays
        self._tp_group.samples, rows = len(x), 0 if self._tp_group.me else len(x)
        given = Activations((x.reshape(rows, *first.entering),))
        outputs, tape = self._stage.forward(weights, given, context)
        return Activations((outputs.arrays[0].reshape(rows, *last.leaving),), last.outline), (
            tape,
            x.shape,
        )

    def backward(self, tape: Any, errors: Gradients, emit: Emit, context: PassContext) -> Gradients:
        (tape, shape), first, last = tape, self._equivalents[0], self._equivalents[-1]
        if is_absent(errors[0]):
            raise InputError(
                f"layer {last.module.name} is in a split stage, but the loss does not depend on "
                "it; freeze it, or give that stage one device."
            )
        self._tp_group.samples = shape[0]
        error = errors[0].reshape(0 if self._tp_group.me else shape[0], *last.module.shape)
        found = self._stage.backward(tape, (error,), emit, context)
        return tuple(each.reshape(shape) for each in found if first.needs_errors)


class ReplicatedWeights:
    """Sends the leader's weights to the crew before a pass, and sums their gradients after it."""

    def __init__(self, stage: Stage, lent: Block, tp_group: TensorParallelGroup) -> None:
        self._stage, self._lent, self._tp_group = stage, lent, tp_group

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        flat = self._buffer(inputs.arrays[0])
        self._tp_group.broadcast(flat if self._tp_group.me else self._lent.flatten(weights, flat))
        return self._stage.forward({**weights, **self._lent.views(flat)}, inputs, context)

    def backward(self, tape: Any, errors: Gradients, emit: Emit, context: PassContext) -> Gradients:
        (flat := self._buffer(errors[0])).fill(0)
        mine = self._lent.views(flat)

        def into_mine(fill: Fill) -> None:
            emit(lambda gradients: fill(ChainMap(mine, gradients)))  # type: ignore[arg-type]

        def hand_back(gradients: Weights) -> None:
            self._tp_group.reduce(flat)
            for name, total in () if self._tp_group.me else mine.items():
                gradients[name][...] = total

        found = self._stage.backward(tape, errors, into_mine, context)
        emit(hand_back)
        return found

    def _buffer(self, like: Array) -> Array:
        return device_of(like).lease(self._lent.size, self._lent.dtype)
