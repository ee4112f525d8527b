"""Runs a Sequential's plain linear layers without autograd.

Their gradients then go straight into the stage's flat buffer, where autograd's would be allocated
and copied there.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from torch import nn

from hetps._model.built_in import layers
from hetps._model.built_in.model import LayerStage
from hetps._model.interface import (
    Activations,
    Emit,
    EquivalentLayer,
    Gradients,
    Model,
    PassContext,
    Weights,
    is_absent,
)
from hetps._model.pytorch.units import Unit


class _Flatten(layers.Module):
    """Unlike a split stage's, it takes samples whose shape changes."""

    def forward(self, weights: Weights, x: Any, context: PassContext) -> tuple[Any, Any]:
        return x.reshape(len(x), -1), x.shape

    def backward(self, saved: Any, error: Any, emit: Emit) -> Any:
        return error.reshape(saved)


def dense_layers(
    units: Sequence[Unit], equivalents: Sequence[EquivalentLayer | None]
) -> dict[int, EquivalentLayer]:
    """By index, the linear layers, and the ReLUs and Flattens next to them."""
    found: dict[int, EquivalentLayer] = {}
    for _, run in groupby(
        enumerate(zip(units, equivalents, strict=True)), lambda each: _is_dense(*each[1])
    ):
        members = [
            (n, unit, equivalent)
            for n, (unit, equivalent) in run
            if equivalent and _is_dense(unit, equivalent)
        ]
        if any(isinstance(unit.module, nn.Linear) for _, unit, _ in members):
            for index, unit, equivalent in members:
                flattens = isinstance(unit.module, nn.Flatten)
                found[index] = (
                    equivalent._replace(module=_Flatten(unit.name, ())) if flattens else equivalent
                )
    return found


def _is_dense(unit: Unit, equivalent: EquivalentLayer | None) -> bool:
    plain = type(unit.module) in (nn.Linear, nn.ReLU, nn.Flatten)
    return bool(
        plain and equivalent and len(equivalent.leaving) == 1 and _is_one_tensor(equivalent.outline)
    )


def _is_one_tensor(outline: str) -> bool:
    return [[*value] for value in json.loads(outline)["dict"].values()] == [["tensor"]]


class DenseStage:
    """Whether its input needs a gradient may change with each batch, so it is ready for both."""

    def __init__(self, equivalents: Sequence[EquivalentLayer], model: Model) -> None:
        modules, (name,) = (
            [equivalent.module for equivalent in equivalents],
            json.loads(equivalents[-1].outline)["dict"],
        )
        trained = any(module.tensors for module in modules)
        self._layers = [LayerStage(modules, not needed, model) for needed in (False, True)]
        self._outlines = [json.dumps({"dict": {name: {"tensor": n}}}) for n in (trained, True)]

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        needed = '"tensor": true' in inputs.outline
        outputs, tape = self._layers[needed].forward(weights, inputs, context)
        return Activations(outputs.arrays, self._outlines[needed]), (needed, tape)

    def backward(self, tape: Any, errors: Gradients, emit: Emit, context: PassContext) -> Gradients:
        needed: bool = tape[0]
        if not errors or is_absent(errors[0]):
            return errors if needed else ()
        return self._layers[needed].backward(tape[1], errors, emit, context)
