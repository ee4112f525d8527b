"""Runs a Sequential's plain linear layers as built-in layers, without autograd.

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
    """`torch.nn.Flatten`, for samples whose shape may change between batches."""

    def forward(self, weights: Weights, x: Any, context: PassContext) -> tuple[Any, Any]:
        return x.reshape(len(x), -1), x.shape

    def backward(self, saved: Any, grad: Any, emit: Emit) -> Any:
        return grad.reshape(saved)


def dense_layers(
    units: Sequence[Unit], equivalents: Sequence[EquivalentLayer | None]
) -> dict[int, EquivalentLayer]:
    """By index, the Linear layers, and the ReLUs and Flattens next to them."""
    dense = {n: each for n, each in enumerate(equivalents) if each and _is_dense(units[n], each)}
    found: dict[int, EquivalentLayer] = {}
    for is_dense, run in groupby(range(len(units)), dense.__contains__):
        indices = [*run]
        if is_dense and any(isinstance(units[n].module, nn.Linear) for n in indices):
            found |= {n: dense[n] for n in indices}
    for n in (n for n in found if isinstance(units[n].module, nn.Flatten)):
        found[n] = found[n]._replace(module=_Flatten(units[n].name, ()))
    return found


def _is_dense(unit: Unit, equivalent: EquivalentLayer) -> bool:
    plain = type(unit.module) in (nn.Linear, nn.ReLU, nn.Flatten)
    return plain and len(equivalent.leaving) == 1 and _is_one_tensor(equivalent.outline)


def _is_one_tensor(outline: str) -> bool:
    return [[*value] for value in json.loads(outline)["dict"].values()] == [["tensor"]]


class DenseStage:
    """Built-in layers that exchange activations with PyTorch stages.

    Whether its input needs a gradient may change with each batch, so it has a stage for each case.
    """

    def __init__(self, equivalents: Sequence[EquivalentLayer], model: Model) -> None:
        modules = [equivalent.module for equivalent in equivalents]
        (name,) = json.loads(equivalents[-1].outline)["dict"]
        trained = any(module.tensors for module in modules)
        self._layers = [LayerStage(modules, not needed, model) for needed in (False, True)]
        self._outlines = [json.dumps({"dict": {name: {"tensor": n}}}) for n in (trained, True)]

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        needed = '"tensor": true' in inputs.outline
        outputs, saved = self._layers[needed].forward(weights, inputs, context)
        return Activations(outputs.arrays, self._outlines[needed]), (needed, saved)

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        needed: bool = saved[0]
        if not grads or is_absent(grads[0]):
            return grads if needed else ()
        return self._layers[needed].backward(saved[1], grads, emit, context)
