"""The built-in layers, with the arithmetic and the names of PyTorch's, on NumPy or CuPy."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hetps._core.devices import Array, device_of
from hetps._model.interface import Emit, PassContext, Weights
from hetps._model.tensor_parallel.types import Fork, Graph, Product

Shape = tuple[int, ...]

MOST_UNFOLDED = 1 << 24
"""The most elements in a convolution's im2col matrix. Larger batches are taken in parts."""


@dataclass(frozen=True)
class TensorSpec:
    """Describes a layer's parameter or buffer. `start` is a constant, or "he" for He-normal."""

    name: str
    shape: Shape
    start: float | Literal["he"]
    trained: bool = True
    integer: bool = False


class Module:
    """A layer with one input and one output, which owns no weights. The base class is identity."""

    label = "Identity"
    tensors: Sequence[TensorSpec] = ()
    keeps_input = keeps_output = False
    """Whether it saves its input, or its output, for the backward pass."""
    operations = keeps_more = unfolded = 0
    """Per sample: floating-point operations, further saved elements, and im2col elements."""
    branches: Sequence[Sequence["Module"]] = ()
    only_moves = False
    """Whether it only redistributes its input among devices."""

    def __init__(self, name: str, shape: Shape) -> None:
        """`shape` is that of one sample coming in, and `self.shape` of one going out."""
        self.name, self.shape = name, shape

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        """Returns the output, and what `backward` needs."""
        return x, None

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        """Returns the input's gradient, and passes the work on the parameters' to `emit`."""
        return grad

    def backward_to_weights(self, saved: Any, grad: Array, emit: Emit) -> None:
        """`backward` for the first layer, whose input needs no gradient."""
        self.backward(saved, grad, emit)

    def graph(self, entering: Shape, itemsize: int) -> Graph:
        """The linear and convolution layers in it, which tensor parallelism can split."""
        if not self.operations:
            return ()
        shapes = (entering, self.shape, self.tensors[0].shape)
        x, y, weights = (itemsize * math.prod(shape) for shape in shapes)
        return (Product(self.name, entering[0], self.shape[0], x, y, weights, self.operations),)


class Linear(Module):
    """`torch.nn.Linear` on the flattened input."""

    keeps_input = True
    matmul: Callable[..., Array] = np.matmul

    def __init__(self, name: str, shape: Shape, outputs: int) -> None:
        super().__init__(name, (outputs,))
        self.label = f"Linear({math.prod(shape)}, {outputs})"
        self.operations = 2 * math.prod(shape) * outputs
        self._weight, self._bias = f"{name}.weight", f"{name}.bias"
        self.tensors = (
            TensorSpec(self._weight, (outputs, math.prod(shape)), "he"),
            TensorSpec(self._bias, (outputs,), 0),
        )

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        flat, weight = x.reshape(len(x), -1), weights[self._weight]
        y = self.matmul(flat, weight.T)
        y += weights[self._bias]
        return y, (flat, weight, x.shape)

    def backward_to_weights(self, saved: Any, grad: Array, emit: Emit) -> None:
        def fill(gradients: Weights) -> None:
            self.matmul(grad.T, saved[0], out=gradients[self._weight])
            grad.sum(axis=0, out=gradients[self._bias])

        emit(fill)

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        self.backward_to_weights(saved, grad, emit)
        return self.matmul(grad, saved[1]).reshape(saved[2])


class ReLU(Module):
    """`torch.nn.ReLU`."""

    label, keeps_output = "ReLU", True

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        y = np.maximum(x, 0)
        return y, y

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        result: Array = grad * (saved > 0)
        return result


class Dropout(Module):
    """`torch.nn.Dropout`, with a mask that depends only on the pass and the layer's name."""

    label = "Dropout"

    def __init__(self, name: str, shape: Shape, share: float) -> None:
        super().__init__(name, shape)
        self._share, self.keeps_more = share, math.prod(shape) if share else 0

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        if context.stream is None or not self._share:
            return x, 1
        # Drawn on the host, so that every device gets the same mask.
        random = np.random.default_rng([*context.stream, zlib.crc32(self.name.encode())])
        kept = (random.random(x.shape, np.float32) >= self._share).astype(x.dtype)
        mask = device_of(x).put(kept / (1 - self._share))
        return x * mask, mask

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        result: Array = grad * saved
        return result


class _Windowed(Module):
    """The base of the layers that slide a square window over images.

    They work on a *canvas*: the padded images, with the channel axis before the batch axis. In that
    order a convolution is one matrix product.
    """

    def __init__(self, name: str, shape: Shape, size: int, stride: int, padding: int) -> None:
        self._size, self._stride, self._padding = size, stride, padding
        super().__init__(name, (shape[0], *map(self._length, shape[1:])))
        self.keeps_input = not padding
        if padding:
            self.keeps_more = shape[0] * math.prod(side + 2 * padding for side in shape[1:])

    def _length(self, side: int) -> int:
        return (side + 2 * self._padding - self._size) // self._stride + 1

    def _canvas(self, like: Array, shape: Shape, value: float) -> tuple[Array, Array]:
        """A canvas full of `value` for images of `shape`, and a view of its unpadded part."""
        (samples, channels, height, width), pad = shape, self._padding
        padded = (channels, samples, height + 2 * pad, width + 2 * pad)
        canvas = device_of(like).empty(padded, like.dtype)
        canvas.fill(value)
        return canvas, _swapped(canvas[:, :, pad : pad + height, pad : pad + width])

    def _padded(self, x: Array, value: float) -> Array:
        if not self._padding:
            return _swapped(x)
        canvas, inside = self._canvas(x, x.shape, value)
        inside[...] = x
        return canvas

    def _taps(self, canvas: Array) -> Iterator[Array]:
        """For each position in the window, a view of the pixels that it falls on."""
        size, step = self._size, self._stride
        height, width = (side - size + 1 for side in canvas.shape[2:])
        for row in range(size):
            for column in range(size):
                yield canvas[:, :, row : row + height : step, column : column + width : step]


class Conv2d(_Windowed):
    """`torch.nn.Conv2d` with a square kernel, computed by im2col."""

    def __init__(
        self,
        name: str,
        shape: Shape,
        channels: int,
        size: int,
        stride: int = 1,
        bias: bool = False,
        padding: int | None = None,
    ) -> None:
        super().__init__(name, shape, size, stride, size // 2 if padding is None else padding)
        self.shape, self.unfolded = (channels, *self.shape[1:]), size * size * math.prod(self.shape)
        self.operations = 2 * channels * self.unfolded
        self.label = f"Conv2d({shape[0]}, {channels}, {size})"
        self._weight, self._bias = f"{name}.weight", f"{name}.bias" if bias else None
        self.tensors = [TensorSpec(self._weight, (channels, shape[0], size, size), "he")]
        self.tensors += [TensorSpec(self._bias, (channels,), 0)] if self._bias else []

    def _columns(self, canvas: Array) -> Array:
        taps = list(self._taps(canvas))
        shape = (len(canvas), len(taps), *taps[0].shape[1:])
        columns = device_of(canvas).empty(shape, canvas.dtype)
        for number, tap in enumerate(taps):
            columns[:, number] = tap
        return columns.reshape(len(canvas) * len(taps), -1)

    def _groups(self, samples: int) -> list[slice]:
        size = max(1, MOST_UNFOLDED // self.unfolded)
        return [slice(start, start + size) for start in range(0, samples, size)]

    def _rows(self, grad: Array) -> Array:
        return _swapped(grad).reshape(grad.shape[1], -1)

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        canvas, weight = self._padded(x, 0), weights[self._weight]
        weight = weight.reshape(len(weight), -1)
        parts = [weight @ self._columns(canvas[:, group]) for group in self._groups(len(x))]
        y = np.concatenate(parts, axis=1) if parts[1:] else parts[0]
        if self._bias:
            y += weights[self._bias].reshape(-1, 1)
        # The columns are made again for the gradient: they are nine times the size of the input.
        images = y.reshape(len(y), len(x), *map(self._length, x.shape[2:]))
        return _swapped(images), (canvas, weight, x.shape)

    def backward_to_weights(self, saved: Any, grad: Array, emit: Emit) -> None:
        def fill(gradients: Weights) -> None:
            target = gradients[self._weight].reshape(grad.shape[1], -1)
            for group in self._groups(len(grad)):
                rows, columns = self._rows(grad[group]), self._columns(saved[0][:, group])
                if group.start:
                    target += rows @ columns.T
                else:
                    np.matmul(rows, columns.T, out=target)
            if self._bias:
                self._rows(grad).sum(axis=1, out=gradients[self._bias])

        emit(fill)

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        self.backward_to_weights(saved, grad, emit)
        _, weight, shape = saved
        canvas, inside = self._canvas(grad, shape, 0)
        for group in self._groups(len(grad)):
            columns = weight.T @ self._rows(part := grad[group])
            columns = columns.reshape(shape[1], -1, len(part), *grad.shape[2:])
            for number, tap in enumerate(self._taps(canvas[:, group])):
                tap += columns[:, number]
        return inside


class MaxPool2d(_Windowed):
    """`torch.nn.MaxPool2d` with a square window."""

    label, keeps_output = "MaxPool2d", True

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        canvas = self._padded(x, -math.inf)
        first, *others = self._taps(canvas)
        y = first.copy()
        for tap in others:
            np.maximum(y, tap, out=y)
        return _swapped(y), (canvas, y, x.shape)

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        padded, y, shape = saved
        (canvas, inside), left = self._canvas(grad, shape, 0), _swapped(grad).copy()
        # Of equal values the first gets all of the gradient.
        for tap, target in zip(self._taps(padded), self._taps(canvas), strict=True):
            taken = left * (tap == y)
            target += taken
            left -= taken
        return inside


class GlobalAveragePool(Module):
    """`torch.nn.AdaptiveAvgPool2d(1)`, with a flat output."""

    label = "AdaptiveAvgPool2d"

    def __init__(self, name: str, shape: Shape) -> None:
        super().__init__(name, shape[:1])

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        return x.sum(axis=(2, 3)) / math.prod(x.shape[2:]), x.shape

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        result = device_of(grad).empty(saved, grad.dtype)
        result[...] = grad.reshape(*grad.shape, 1, 1) / math.prod(saved[2:])
        return result


class BatchNorm2d(Module):
    """`torch.nn.BatchNorm2d` with its default settings."""

    label = "BatchNorm2d"
    EPSILON, _MOMENTUM = 1e-5, 0.1

    def __init__(self, name: str, shape: Shape) -> None:
        super().__init__(name, shape)
        self.keeps_more = math.prod(shape)
        self.tensors = (
            TensorSpec(f"{name}.weight", shape[:1], 1),
            TensorSpec(f"{name}.bias", shape[:1], 0),
            TensorSpec(f"{name}.running_mean", shape[:1], 0, trained=False),
            TensorSpec(f"{name}.running_var", shape[:1], 1, trained=False),
            TensorSpec(f"{name}.num_batches_tracked", (), 0, trained=False, integer=True),
        )

    def track(self, weights: Weights, mean: Array, variance: Array, count: int) -> None:
        """Updates the running statistics with those of `count` values per channel."""
        running_mean, running_var, tracked = (weights[tensor.name] for tensor in self.tensors[2:])
        running_mean += self._MOMENTUM * (mean - running_mean)
        running_var += self._MOMENTUM * (variance * (count / max(1, count - 1)) - running_var)
        tracked += 1

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        *columns, _ = (weights[tensor.name] for tensor in self.tensors)
        scale, shift, running_mean, running_var = (column.reshape(-1, 1) for column in columns)
        rows = _swapped(x).reshape(x.shape[1], -1)
        count = rows.shape[1]
        if context.stream is None:
            centred, variance = rows - running_mean, running_var
        else:
            mean = rows.sum(axis=1, keepdims=True) / count
            centred = rows - mean
            variance = (centred * centred).sum(axis=1, keepdims=True) / count
            self.track(weights, mean[:, 0], variance[:, 0], count)
        inverse = 1 / np.sqrt(variance + self.EPSILON)
        centred *= inverse
        y = centred * scale
        y += shift
        return _swapped(y.reshape(_swapped(x).shape)), (centred, scale * inverse)

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        normal, gain = saved
        rows, count = _swapped(grad).reshape(normal.shape), normal.shape[1]
        sums = [(rows * normal).sum(axis=1, keepdims=True), rows.sum(axis=1, keepdims=True)]

        def fill(gradients: Weights) -> None:
            for tensor, total in zip(self.tensors, sums, strict=False):
                gradients[tensor.name][...] = total[:, 0]

        emit(fill)
        result = normal * (sums[0] / -count)
        result += rows
        result -= sums[1] / count
        result *= gain
        return _swapped(result.reshape(_swapped(grad).shape))


class Sequential(Module):
    """Modules, one after another, as one."""

    def __init__(self, modules: Sequence[Module]) -> None:
        super().__init__(modules[-1].name, modules[-1].shape)
        self._modules = modules

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        saved = []
        for module in self._modules:
            x, own = module.forward(weights, x, context)
            saved.append(own)
        return x, saved

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        for module in reversed(self._modules):
            grad = module.backward(saved.pop(), grad, emit)
        return grad

    def backward_to_weights(self, saved: Any, grad: Array, emit: Emit) -> None:
        first = next(n for n, each in enumerate(self._modules) if not each.only_moves)
        for module in reversed(self._modules[first + 1 :]):
            grad = module.backward(saved.pop(), grad, emit)
        self._modules[first].backward_to_weights(saved.pop(), grad, emit)


class Residual(Module):
    """A ResNet block: `relu(body(x) + shortcut(x))`. An empty shortcut is the identity."""

    label, keeps_output = "Residual", True

    def __init__(self, name: str, body: Sequence[Module], shortcut: Sequence[Module]) -> None:
        super().__init__(name, body[-1].shape)
        self.branches = (body, shortcut)
        self.tensors = [tensor for module in (*body, *shortcut) for tensor in module.tensors]
        self._body = Sequential(body)
        self._shortcut = Sequential(shortcut or [Module(name, self.shape)])

    def forward(self, weights: Weights, x: Array, context: PassContext) -> tuple[Array, Any]:
        body, by_body = self._body.forward(weights, x, context)
        shortcut, by_shortcut = self._shortcut.forward(weights, x, context)
        y = np.maximum(body + shortcut, 0)
        return y, (y, by_body, by_shortcut)

    def backward(self, saved: Any, grad: Array, emit: Emit) -> Array:
        y, by_body, by_shortcut = saved
        grad = grad * (y > 0)
        shortcut = self._shortcut.backward(by_shortcut, grad, emit)
        result: Array = shortcut + self._body.backward(by_body, grad, emit)
        return result

    def graph(self, entering: Shape, itemsize: int) -> Graph:
        def of(branch: Sequence[Module]) -> Graph:
            shapes = (entering, *(module.shape for module in branch))
            graphs = (m.graph(shape, itemsize) for m, shape in zip(branch, shapes, strict=False))
            return sum(graphs, ())

        return (Fork(of(self.branches[0]), of(self.branches[1]), math.prod(self.shape) * itemsize),)


def _swapped(images: Array) -> Array:
    return images.swapaxes(0, 1)
