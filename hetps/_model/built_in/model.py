"""Implements `Model` and `Stage` for a list of built-in layers."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetps._core.devices import Array, to_host
from hetps._core.errors import InputError
from hetps._data.labels import IGNORED
from hetps._model.built_in.costs import sizes_of
from hetps._model.built_in.layers import BatchNorm2d, Linear, Module, TensorSpec
from hetps._model.costs import LayerCost
from hetps._model.interface import (
    Activations,
    Emit,
    EquivalentLayer,
    EvaluationSums,
    Gradients,
    Layer,
    Loss,
    Model,
    PassContext,
    Stage,
    Weights,
    discard,
)
from hetps._model.layout import Parameter
from hetps._model.loss import cross_entropy

_INIT_STREAM = 0
_DRAWN_AT_ONCE = 1 << 20  # They come as float64.


class BuiltInModel(Model):
    """A classifier made of built-in layers, trained with cross-entropy.

    Each weight's starting value depends only on the seed and its place in the model.
    """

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
        self._tensors: dict[str, tuple[TensorSpec, list[int]]] = {
            tensor.name: (tensor, [index, *[number] * bool(number)])
            for index, module in enumerate(modules)
            for number, tensor in enumerate(module.tensors)
        }
        inner = (each for m in modules for branch in m.branches or [[m]] for each in branch)
        norms = [each for each in inner if isinstance(each, BatchNorm2d)]
        self.mixing = [f"layer {each.name} ({each.label})" for each in norms]
        self.fewest_samples = 1 + any(math.prod(each.shape[1:]) == 1 for each in norms)

    def _described(self, module: Module, trained: bool) -> tuple[Parameter, ...]:
        return tuple(
            Parameter(each.name, each.shape, np.dtype(np.int64) if each.integer else self.dtype)
            for each in module.tensors
            if each.trained == trained
        )

    def sizes(self) -> list[LayerCost]:
        return sizes_of(self._modules, self._shape, self.dtype.itemsize)

    def _equivalents(self) -> list[EquivalentLayer]:
        first = self._modules[0]
        entering = first.tensors[0].shape[1:] if isinstance(first, Linear) else self._shape
        shapes = (entering, *(module.shape for module in self._modules))
        return [EquivalentLayer(m, shapes[n], m.shape) for n, m in enumerate(self._modules)]

    def initial(self, parameter: Parameter) -> Array:
        tensor, place = self._tensors[parameter.name]
        if tensor.start != "he":
            return np.full(parameter.shape, tensor.start, parameter.dtype)
        random = np.random.default_rng([self._seed, _INIT_STREAM, *place])
        deviation = math.sqrt(2 / math.prod(parameter.shape[1:]))
        values = np.empty(parameter.shape, self.dtype)
        for part in np.array_split(values, 1 + parameter.size // _DRAWN_AT_ONCE):
            part[...] = random.normal(0, deviation, part.shape)
        return values

    def stage(self, layers: range, split: bool = False) -> Stage:
        return LayerStage(self._modules[layers.start : layers.stop], layers.start == 0, self)

    def loss(
        self, outputs: Activations, targets: Array, divisor: float, scale: float = 1.0
    ) -> Loss:
        return cross_entropy(outputs.arrays[0], targets, divisor / scale, self.ignores_labels)

    def score(self, weights: Weights, inputs: Sequence[Array], targets: Array) -> EvaluationSums:
        whole = self.stage(range(len(self.layers)))
        outputs, _ = whole.forward(weights, Activations(tuple(inputs)), PassContext(keep=discard))
        scores, labels = to_host(outputs.arrays[0]), to_host(targets)
        right, labelled = (scores.argmax(axis=1) == labels).sum(), (labels != IGNORED).sum()
        loss = cross_entropy(scores, labels, len(labels))
        return EvaluationSums(float(loss.total), loss.counted, int(right), int(labelled))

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


class LayerStage:
    """A stage that runs built-in layers in order."""

    def __init__(self, modules: Sequence[Module], first: bool, model: Model) -> None:
        """If it is the `first` stage, the backward pass stops at the first layer with weights."""
        self._modules = modules
        self._first_trained = next((m for m in modules if m.tensors), modules[0]) if first else None
        self._dtype, self._half_dtype = model.dtype, model.half_dtype

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        x, saved, keep = inputs.arrays[0].astype(self._dtype, copy=False), [], context.keep
        for module in self._modules:
            x, own = module.forward(weights, x, context)
            if context.stream is not None:
                self._round(x)
            saved.append(_mapped(own, "dtype", keep) if keep else own)
            context.poll()
        return Activations((x,)), (saved, bool(keep))

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        (saved, were_kept), (grad,) = saved, grads
        for module in reversed(self._modules):
            own = _mapped(saved.pop(), "__call__", operator.call) if were_kept else saved.pop()
            if module is self._first_trained:
                module.backward_to_weights(own, grad, emit)
                return ()
            self._round(grad := module.backward(own, grad, emit))
            context.poll()
        return (grad,)

    def _round(self, array: Array) -> None:
        if self._half_dtype:
            array[...] = array.astype(self._half_dtype)


def _mapped(saved: Any, mark: str, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to each leaf of nested tuples and lists that has the attribute `mark`."""
    if isinstance(saved, tuple | list):
        return type(saved)(_mapped(item, mark, function) for item in saved)
    return function(saved) if hasattr(saved, mark) else saved
