"""Runs a Sequential's plain linear layers as built-in layers, without autograd.

Their gradients then go straight into the stage's flat buffer, where autograd's would be allocated
and copied there.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import nn

from hetps._core.devices import Array, as_tensor, on_gpu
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


class _Linear(layers.Linear):
    """On the CPU it multiplies as PyTorch does, whose BLAS may be twice as fast as NumPy's."""

    @staticmethod
    def matmul(a: Array, b: Array, out: Array | None = None) -> Array:
        if on_gpu(a):
            return layers.Linear.matmul(a, b, out=out)
        out = np.empty((len(a), b.shape[1]), a.dtype) if out is None else out
        torch.mm(as_tensor(a), as_tensor(b), out=as_tensor(out))
        return out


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
    for n, each in found.items():
        if isinstance(units[n].module, nn.Flatten):
            found[n] = each._replace(module=_Flatten(units[n].name, ()))
        elif isinstance(units[n].module, nn.Linear):
            found[n] = each._replace(module=_Linear(units[n].name, each.entering, *each.leaving))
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
