"""Runs a Sequential's plain linear layers without autograd.

Their gradients then go straight into the stage's flat buffer, where autograd's would be allocated
and copied there.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from torch import nn

from hetps._nn import layers
from hetps._nn.built_in import LayerStage
from hetps._nn.model import Context, Emit, Errors, Model, Twin, Values, Weights, is_absent
from hetps._nn.pytorch.units import Unit


class _Flatten(layers.Module):
    """Unlike a split stage's, it takes samples whose shape changes."""

    def forward(self, weights: Weights, x: Any, context: Context) -> tuple[Any, Any]:
        return x.reshape(len(x), -1), x.shape

    def backward(self, saved: Any, error: Any, emit: Emit) -> Any:
        return error.reshape(saved)


def dense_layers(units: Sequence[Unit], twins: Sequence[Twin | None]) -> dict[int, Twin]:
    """By index, the linear layers, and the ReLUs and Flattens next to them."""
    found: dict[int, Twin] = {}
    for _, run in groupby(
        enumerate(zip(units, twins, strict=True)), lambda each: _is_dense(*each[1])
    ):
        members = [(n, unit, twin) for n, (unit, twin) in run if twin and _is_dense(unit, twin)]
        if any(isinstance(unit.module, nn.Linear) for _, unit, _ in members):
            for index, unit, twin in members:
                flattens = isinstance(unit.module, nn.Flatten)
                found[index] = twin._replace(module=_Flatten(unit.name, ())) if flattens else twin
    return found


def _is_dense(unit: Unit, twin: Twin | None) -> bool:
    plain = type(unit.module) in (nn.Linear, nn.ReLU, nn.Flatten)
    return bool(plain and twin and len(twin.leaving) == 1 and _is_one_tensor(twin.outline))


def _is_one_tensor(outline: str) -> bool:
    return [[*value] for value in json.loads(outline)["dict"].values()] == [["tensor"]]


class DenseStage:
    """Whether its input needs a gradient may change with each batch, so it is ready for both."""

    def __init__(self, twins: Sequence[Twin], model: Model) -> None:
        modules, (name,) = [twin.module for twin in twins], json.loads(twins[-1].outline)["dict"]
        trained = any(module.tensors for module in modules)
        self._layers = [LayerStage(modules, not needed, model) for needed in (False, True)]
        self._outlines = [json.dumps({"dict": {name: {"tensor": n}}}) for n in (trained, True)]

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
        needed = '"tensor": true' in inputs.outline
        outputs, tape = self._layers[needed].forward(weights, inputs, context)
        return Values(outputs.arrays, self._outlines[needed]), (needed, tape)

    def backward(self, tape: Any, errors: Errors, emit: Emit, context: Context) -> Errors:
        needed: bool = tape[0]
        if not errors or is_absent(errors[0]):
            return errors if needed else ()
        return self._layers[needed].backward(tape[1], errors, emit, context)
