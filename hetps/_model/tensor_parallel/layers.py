"""The built-in layers as one device of a split stage runs them, on its part of the activations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hetps._core.devices import Array, device_of
from hetps._model.built_in.layers import (
    BatchNorm2d,
    Conv2d,
    Dropout,
    Linear,
    Module,
    Residual,
    Sequential,
    Shape,
)
from hetps._model.interface import Emit, PassContext, Weights, redirected
from hetps._model.tensor_parallel.group import TensorParallelGroup
from hetps._model.tensor_parallel.types import TYPES, TensorLayout


def split(
    modules: Sequence[Module],
    shape: Shape,
    types: Mapping[str, str],
    group: TensorParallelGroup,
    layout: TensorLayout,
) -> tuple[list[Module], TensorLayout]:
    """This device's form of each module, and the layout of the last one's output.

    `shape` and `layout` are those of the input, and `types` has the type of each layer with
    weights.
    """
    result: list[Module] = []
    made: Module
    for module in modules:
        if isinstance(module, Linear | Conv2d):
            takes, gives = TYPES[kind := types[module.name]]
            product = _Product(module, shape, group, kind)
            made, layout = Sequential([Redistribute(shape, group, layout, takes), product]), gives
        elif isinstance(module, Residual):
            (body, joined), (shortcut, other) = (
                split(branch, shape, types, group, layout) for branch in module.branches
            )
            shortcut.append(Redistribute(module.shape, group, other, joined))
            made, layout = Residual(module.name, body, shortcut), joined
        else:
            special = {BatchNorm2d: _SyncBatchNorm, Dropout: _SplitDropout}
            made = special.get(type(module), _Local)(module, shape, group, layout)
        result.append(made)
        shape = module.shape
    return result, layout


class Redistribute(Module):
    """Moves an activation from one layout to another, and its gradient back."""

    only_moves = True

    def __init__(
        self, shape: Shape, group: TensorParallelGroup, source: TensorLayout, target: TensorLayout
    ) -> None:
        super().__init__("", shape)
        self._group, self._source, self._target = group, source, target

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        return self._group.change(x, self._source, self._target, self.shape), None

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        return self._group.change(grad, self._target, self._source, self.shape)


class _Local(Module):
    """Runs a layer that needs no communication on this device's part, which may be empty."""

    def __init__(
        self, module: Module, entering: Shape, group: TensorParallelGroup, layout: TensorLayout
    ) -> None:
        super().__init__(module.name, module.shape)
        self._module, self._entering, self._group, self._layout = module, entering, group, layout

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        if not len(x):
            return device_of(x).empty((0, *self.shape), x.dtype), None
        return self._module.forward(weights, x, context)

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        if not len(grad):
            return device_of(grad).empty((0, *self._entering), grad.dtype)
        return self._module.backward(saved, grad, emit)


class _Product(_Local):
    """A linear or convolution layer of type `kind`, with the all-reduce that the type needs."""

    def __init__(
        self, module: Module, entering: Shape, group: TensorParallelGroup, kind: str
    ) -> None:
        super().__init__(module, entering, group, TYPES[kind][1])
        self._kind, (self._weight, *self._biases) = kind, (each.name for each in module.tensors)

    def _mine(self, arrays: Weights) -> Weights:
        """This device's weight and bias. Type II sums outputs, so only the leader adds a bias."""
        _, channels = self._group.region(self._layout, self.shape[0])
        biases = {name: arrays[name][channels] for name in self._biases}
        if self._kind == "II" and self._group.me:
            biases = {name: np.zeros_like(bias) for name, bias in biases.items()}
        return {self._weight: arrays[self._weight], **biases}

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        y, saved = super().forward(self._mine(weights), x, context)
        return self._group.sum(y) if self._kind == "II" else y, saved

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        found = super().backward(saved, grad, redirected(emit, self._mine))
        return self._group.sum(found) if self._kind == "III" else found

    def backward_to_weights(self, saved: Any, grad: Array, emit: Emit) -> None:
        if len(grad):
            self._module.backward_to_weights(saved, grad, redirected(emit, self._mine))


class _SplitDropout(_Local):
    """Dropout in which each device draws the whole mask, so that splitting changes nothing."""

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        ones = device_of(x).put(np.ones((self._group.samples, *self.shape), x.dtype))
        whole, _ = self._module.forward(weights, ones, context)
        mask = whole[self._group.region(self._layout, self.shape[0])].copy()
        return x * mask, mask


class _SyncBatchNorm(_Local):
    """Batch norm over the whole micro-batch, like `torch.nn.SyncBatchNorm`."""

    def _sums(self, x: Array) -> Array:
        """The sum of this device's values in each channel. It is 0 for the others' channels."""
        sums = device_of(x).put(np.zeros(self.shape[0], x.dtype))
        sums[self._channels] = x.sum(axis=(0, 2, 3))
        return sums

    def _mean(self, x: Array) -> Array:
        sums = self._sums(x)
        return (sums if self._layout is TensorLayout.WHOLE else self._group.sum(sums)) / self._count

    def _spread(self, by_channel: Array) -> Array:
        return by_channel[self._channels].reshape(-1, 1, 1)

    @property
    def _channels(self) -> slice:
        return self._group.region(self._layout, self.shape[0])[1]

    @property
    def _count(self) -> int:
        return self._group.samples * math.prod(self.shape[1:])

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        assert isinstance(self._module, BatchNorm2d)
        scale, shift = (weights[tensor.name] for tensor in self._module.tensors[:2])
        centred = x - self._spread(mean := self._mean(x))
        variance = self._mean(centred * centred)
        if not self._group.me:
            self._module.track(weights, mean, variance, self._count)
        inverse = 1 / np.sqrt(variance + BatchNorm2d.EPSILON)
        centred *= self._spread(inverse)
        return centred * self._spread(scale) + self._spread(shift), (centred, scale * inverse)

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        normal, gain = saved
        parts = (grad * normal, grad)

        def fill(gradients: Weights) -> None:
            for tensor, sums in zip(self._module.tensors, mine, strict=False):
                gradients[tensor.name][...] = sums

        if self._layout is not TensorLayout.WHOLE or not self._group.me:
            mine = [*map(self._sums, parts)]
            emit(fill)
        slope, level = (self._spread(self._mean(part)) for part in parts)
        result: Array = (grad - normal * slope - level) * self._spread(gain)
        return result
