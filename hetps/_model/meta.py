"""A model's sizes without its arithmetic, for simulations that only keep time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hetps._core.devices import META, Array
from hetps._model import interface
from hetps._model.costs import LayerCost
from hetps._model.interface import Activations, Emit, EvaluationSums, Gradients, Loss, PassContext
from hetps._model.layout import Parameter


class MetaModel(interface.Model):
    """Stands in for a model in a simulation that only keeps time, as PyTorch's meta device does.

    It has the sizes of `model`, but computes nothing. Each layer passes on one shape-only array of
    the right number of bytes.
    """

    def __init__(self, model: interface.Model, merged: bool = True) -> None:
        """With `merged`, each layer has one flat parameter. A split stage needs them unmerged."""
        self.dtype, self.example, self.layers_using = model.dtype, model.example, model.layers_using
        self._original, self.fewest_samples = model, model.fewest_samples

        def merge(name: str, parts: Sequence[Parameter]) -> tuple[Parameter, ...]:
            size = sum(part.nbytes for part in parts) // self.dtype.itemsize
            return (Parameter(name, (size,), self.dtype),) if size else ()

        self.layers = []
        for index, layer in enumerate(model.layers):
            parameters = merge(f"layer {index}", layer.parameters) if merged else layer.parameters
            state = merge(f"state {index}", layer.state)
            self.layers.append(replace(layer, parameters=parameters, state=state))
        self.unsaved = frozenset(each.name for each in (*self.parameters, *self.state))

    def sizes(self) -> Sequence[LayerCost]:
        return self._original.profile.sizes

    def _equivalents(self) -> Sequence[interface.EquivalentLayer | None]:
        return self._original.equivalents

    def initial(self, parameter: Parameter) -> Array:
        return META.empty(parameter.shape, parameter.dtype)

    def stage(self, layers: range, split: bool = False) -> interface.Stage:
        return _MetaStage(self.profile.sizes[layers.stop - 1])

    def loss(
        self, outputs: Activations, targets: Array, divisor: float, scale: float = 1.0
    ) -> Loss:
        return Loss(META.empty((), self.dtype), outputs.arrays, len(targets))

    def score(
        self, weights: interface.Weights, inputs: Sequence[Array], targets: Array
    ) -> EvaluationSums:
        return EvaluationSums(math.nan, len(targets), None, len(targets))

    def check(self, inputs: Sequence[Array], targets: Array, source: str) -> None:
        self._original.check(inputs, targets, source)


class _MetaStage:
    """A stage whose output has the size of that of its `last` layer, and no contents."""

    def __init__(self, last: LayerCost) -> None:
        self._last = last

    def forward(
        self, weights: interface.Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        samples = len(inputs.arrays[0])
        each = math.ceil(
            self._last.leaving + self._last.carried / samples * (not context.microbatch)
        )
        return Activations((META.empty((samples, each), np.uint8),)), inputs.arrays

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        emit(lambda gradients: [gradients[name] for name in gradients])
        return tuple(saved)
