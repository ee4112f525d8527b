"""A list of built-in layers as a model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetps._costs import Size
from hetps._devices import Array, to_host
from hetps._errors import InputError
from hetps._layout import Parameter
from hetps._nn.layers import Linear, Module, Tensor
from hetps._nn.loss import cross_entropy
from hetps._nn.model import Context, Emit, Errors, Layer, Model, Stage, Values, Weights
from hetps._nn.sizes import kept_bytes, sizes_of

_INIT_STREAM = 0


class BuiltIn(Model):
    def __init__(
        self, modules: Sequence[Module], example: Sequence[Array], dtype: str, seed: int
    ) -> None:
        self._modules, self.example, self._seed = modules, example, seed
        self._shape = example[0].shape[1:]
        self.dtype, self.classes = np.dtype(dtype), modules[-1].shape[0]
        self.layers = [
            Layer(m.name, m.label, self._described(m, True), self._described(m, False))
            for m in modules
        ]
        self._tensors: dict[str, tuple[Tensor, list[int]]] = {
            tensor.name: (tensor, [index, *[number] * bool(number)])
            for index, module in enumerate(modules)
            for number, tensor in enumerate(module.tensors)
        }

    def _described(self, module: Module, trained: bool) -> tuple[Parameter, ...]:
        return tuple(
            Parameter(each.name, each.shape, np.dtype(np.int64) if each.integer else self.dtype)
            for each in module.tensors
            if each.trained == trained
        )

    def sizes(self) -> list[Size]:
        return sizes_of(self._modules, self._shape, self.dtype.itemsize)

    def kept(self, layers: range, weights: Weights, inputs: Values) -> list[int]:
        return kept_bytes(self.stage(layers).forward(weights, inputs, Context(()))[1], weights)

    def initial(self, parameter: Parameter) -> Array:
        tensor, place = self._tensors[parameter.name]
        if tensor.start != "he":
            return np.full(parameter.shape, tensor.start, parameter.dtype)
        random = np.random.default_rng([self._seed, _INIT_STREAM, *place])
        deviation = math.sqrt(2 / math.prod(parameter.shape[1:]))
        return random.normal(0, deviation, parameter.shape).astype(self.dtype)

    def stage(self, layers: range, split: bool = False) -> Stage:
        return _Stage(self._modules[layers.start : layers.stop], layers.start == 0, self.dtype)

    def loss(self, outputs: Values, targets: Array, batch_size: int) -> tuple[Array, Errors]:
        total, error = cross_entropy(outputs.arrays[0], targets, batch_size)
        return total, (error,)

    def score(self, weights: Weights, inputs: Sequence[Array], targets: Array) -> tuple[float, int]:
        whole = self.stage(range(len(self.layers)))
        scores = to_host(whole.forward(weights, Values(tuple(inputs)), Context())[0].arrays[0])
        labels = to_host(targets)
        right = int((scores.argmax(axis=1) == labels).sum())
        return float(cross_entropy(scores, labels, len(labels))[0]), right

    def check(self, inputs: Sequence[Array], targets: Array, source: str) -> None:
        if len(inputs) != 1 or targets.ndim != 1 or targets.dtype.kind not in "iu":
            raise InputError(f"a built-in model needs one input and one class number in {source}.")
        if isinstance(first := self._modules[0], Linear):
            features, taken = inputs[0][0].size, first.tensors[0].shape[1]
            if features != taken:
                raise InputError(
                    f"the samples in {source} have {features} values each, but the model takes "
                    f"{taken}; start model.sizes with {features}."
                )
        elif inputs[0].shape[1:] != self._shape:
            raise InputError(
                f"the samples in {source} have the shape {inputs[0].shape[1:]}, and the training "
                f"samples {self._shape}; prepare both alike."
            )


class _Stage:
    def __init__(self, modules: Sequence[Module], first: bool, dtype: np.dtype[Any]) -> None:
        self._modules, self._first, self._dtype = modules, first, dtype

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
        x, tape = inputs.arrays[0].astype(self._dtype, copy=False), []
        for module in self._modules:
            x, saved = module.forward(weights, x, context)
            tape.append(saved)
            context.poll()
        return Values((_contiguous(x),)), tape

    def backward(self, tape: Any, errors: Errors, emit: Emit, context: Context) -> Errors:
        (error,) = errors
        for module in reversed(self._modules):
            if self._first and module is self._modules[0]:
                module.backward_to_weights(tape.pop(), error, emit)
                return ()
            error = module.backward(tape.pop(), error, emit)
            context.poll()
        return (_contiguous(error),)


def _contiguous(array: Array) -> Array:
    return array if array.flags.c_contiguous else array.copy()
