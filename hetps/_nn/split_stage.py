"""One device's part of a split stage.

Each device owns its rows or columns of the weights of types II and III. The leader owns the rest,
which is small or was chosen for being so, and lends it to the others for each pass.
"""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from hetps._devices import Array, device_of
from hetps._errors import InputError
from hetps._layout import Block
from hetps._nn.built_in import LayerStage
from hetps._nn.crew import Crew
from hetps._nn.model import Context, Emit, Errors, Fill, Model, Stage, Values, Weights, is_absent
from hetps._nn.split_layers import Change, Series, split
from hetps._splits import Layout


class SplitLayers:
    def __init__(self, model: Model, layers: range, types: Mapping[str, str], crew: Crew) -> None:
        self._twins = twins = [twin for index in layers if (twin := model.twins[index])]
        self._crew, self._dtype = crew, model.dtype
        modules, last = split(
            [t.module for t in twins], twins[0].entering, types, crew, Layout.LEADER
        )
        modules[-1] = Series([modules[-1], Change(modules[-1].shape, crew, last, Layout.LEADER)])
        self._stage = LayerStage(modules, layers.start == 0, model)

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
        """A follower's input has a row for each sample, and no columns."""
        first, last, (x,) = self._twins[0], self._twins[-1], inputs.arrays
        self._crew.samples, rows = len(x), 0 if self._crew.me else len(x)
        given = Values((x.reshape(rows, *first.entering),))
        outputs, tape = self._stage.forward(weights, given, context)
        return Values((outputs.arrays[0].reshape(rows, *last.leaving),), last.outline), (
            tape,
            x.shape,
        )

    def backward(self, tape: Any, errors: Errors, emit: Emit, context: Context) -> Errors:
        (tape, shape), first, last = tape, self._twins[0], self._twins[-1]
        if is_absent(errors[0]):
            raise InputError(
                f"layer {last.module.name} is in a split stage, but the loss does not depend on "
                "it; freeze it, or give that stage one device."
            )
        self._crew.samples = shape[0]
        error = errors[0].reshape(0 if self._crew.me else shape[0], *last.module.shape)
        found = self._stage.backward(tape, (error,), emit, context)
        return tuple(each.reshape(shape) for each in found if first.needs_errors)


class Lent:
    """Sends the leader's weights to the crew before a pass, and sums their gradients after it."""

    def __init__(self, stage: Stage, lent: Block, crew: Crew) -> None:
        self._stage, self._lent, self._crew = stage, lent, crew

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
        flat = self._buffer(inputs.arrays[0])
        self._crew.broadcast(flat if self._crew.me else self._lent.flatten(weights, flat))
        return self._stage.forward({**weights, **self._lent.views(flat)}, inputs, context)

    def backward(self, tape: Any, errors: Errors, emit: Emit, context: Context) -> Errors:
        (flat := self._buffer(errors[0])).fill(0)
        mine = self._lent.views(flat)

        def into_mine(fill: Fill) -> None:
            emit(lambda gradients: fill(ChainMap(mine, gradients)))  # type: ignore[arg-type]

        def hand_back(gradients: Weights) -> None:
            self._crew.reduce(flat)
            for name, total in () if self._crew.me else mine.items():
                gradients[name][...] = total

        found = self._stage.backward(tape, errors, into_mine, context)
        emit(hand_back)
        return found

    def _buffer(self, like: Array) -> Array:
        return device_of(like).lease(self._lent.size, self._lent.dtype)
