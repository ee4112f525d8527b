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
from hetps._nn.model import Context, Emit, Errors, Model, Twin, Values, Weights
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
    def __init__(self, twins: Sequence[Twin], model: Model) -> None:
        self._layers = LayerStage([twin.module for twin in twins], not twins[0].needs_errors, model)
        self._outline = twins[-1].outline

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
        outputs, tape = self._layers.forward(weights, inputs, context)
        return Values(outputs.arrays, self._outline), tape

    def backward(self, tape: Any, errors: Errors, emit: Emit, context: Context) -> Errors:
        return self._layers.backward(tape, errors, emit, context) if errors else ()
