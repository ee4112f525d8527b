"""The built-in multi-layer perceptron, with the layer indices and names of its PyTorch twin."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hetps._devices import Array
from hetps._errors import InputError
from hetps._layout import Parameter
from hetps._nn.model import Context, Layer, Model, Stage, Values, Weights

_INIT_STREAM = 0


class _Linear:
    def __init__(self, index: int) -> None:
        self._weight, self._bias = f"{index}.weight", f"{index}.bias"
        self._first = index == 0

    def forward(self, weights: Weights, x: Array) -> tuple[Array, Any]:
        x, weight = x.reshape(len(x), -1), weights[self._weight]
        y = x @ weight.T
        y += weights[self._bias]
        return y, (x, weight)

    def backward(self, saved: Any, errors: Values, gradients: Weights) -> Values:
        (x, weight), (error,) = saved, errors
        np.matmul(error.T, x, out=gradients[self._weight])
        error.sum(axis=0, out=gradients[self._bias])
        return () if self._first else (error @ weight,)


class _ReLU:
    def forward(self, weights: Weights, x: Array) -> tuple[Array, Any]:
        y = np.maximum(x, 0)
        return y, y

    def backward(self, saved: Any, errors: Values, gradients: Weights) -> Values:
        return (errors[0] * (saved > 0),)


class _Chain:
    def __init__(self, layers: Sequence[_Linear | _ReLU]) -> None:
        self._layers = layers

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
        (x,), tape = inputs, []
        for layer in self._layers:
            x, saved = layer.forward(weights, x)
            tape.append(saved)
            context.poll()
        return (x,), tape

    def backward(self, tape: Any, errors: Values, gradients: Weights, context: Context) -> Values:
        for layer in reversed(self._layers):
            errors = layer.backward(tape.pop(), errors, gradients)
            context.poll()
        return errors


class Mlp(Model):
    def __init__(self, sizes: Sequence[int], dtype: str, seed: int) -> None:
        self._sizes, self._seed, self.dtype = sizes, seed, np.dtype(dtype)
        layers = []
        for number, (inputs, outputs) in enumerate(pairwise(sizes)):
            weight = Parameter(f"{2 * number}.weight", (outputs, inputs), self.dtype)
            bias = Parameter(f"{2 * number}.bias", (outputs,), self.dtype)
            layers += [Layer(f"Linear({inputs}, {outputs})", (weight, bias)), Layer("ReLU")]
        self.layers = layers[:-1]

    def initial(self, parameter: Parameter) -> Array:
        index, kind = parameter.name.split(".")
        if kind == "bias":
            return np.zeros(parameter.shape, self.dtype)
        random = np.random.default_rng([self._seed, _INIT_STREAM, int(index)])
        he_normal = random.normal(0, math.sqrt(2 / parameter.shape[1]), parameter.shape)
        return he_normal.astype(self.dtype)

    def stage(self, layers: range) -> Stage:
        return _Chain([_ReLU() if index % 2 else _Linear(index) for index in layers])

    def classes(self, inputs: Array, source: str) -> int:
        features = inputs[0].size
        if features != self._sizes[0]:
            raise InputError(
                f"the samples in {source} have {features} values each, but the model takes "
                f"{self._sizes[0]}; start model.sizes with {features}."
            )
        return self._sizes[-1]
