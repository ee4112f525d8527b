"""The built-in models as lists of layers. VGG and ResNet use torchvision's layer names."""

from collections.abc import Callable
from typing import Any

from hetps._core.errors import InputError
from hetps._formats.job import ModelConfig
from hetps._model.built_in import layers as nn

_VGG_CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 13: (2,) * 5, 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_RESNET_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
_SMALL_IMAGE = 64  # Up to this, a ResNet starts without shrinking its input fourfold.


class _Stack(list[nn.Module]):
    """A list of layers, in which `add` names each layer and gives it the previous one's shape."""

    def __init__(self, shape: nn.Shape, prefix: str = "") -> None:
        self._start, self._prefix = shape, prefix

    @property
    def shape(self) -> nn.Shape:
        return self[-1].shape if self else self._start

    def add(self, kind: Callable[..., nn.Module], *arguments: Any, name: str | None = None) -> None:
        self.append(kind(f"{self._prefix}{name or len(self)}", self.shape, *arguments))


def mlp(settings: ModelConfig, shape: nn.Shape) -> list[nn.Module]:
    inputs, *widths = settings.sizes or ()
    layers = _Stack((inputs,))
    for width in widths:
        layers.add(nn.Linear, width)
        layers.add(nn.ReLU)
    return layers[:-1]


def vgg(settings: ModelConfig, shape: nn.Shape) -> list[nn.Module]:
    if (depth := settings.depth or 0) not in _VGG_CONVOLUTIONS:
        raise InputError(f"model.depth is {depth}, but a vgg's is 11, 13, 16 or 19.")
    width, features = settings.width or 64, _Stack(_image(shape), "features.")
    for group, convolutions in enumerate(_VGG_CONVOLUTIONS[depth]):
        for _ in range(convolutions):
            features.add(nn.Conv2d, width << min(group, 3), 3, 1, True)
            if settings.batch_norm:
                features.add(nn.BatchNorm2d)
            features.add(nn.ReLU)
        if min(features.shape[1:]) > 1:
            features.add(nn.MaxPool2d, 2, 2, 0)
        else:
            features.add(nn.Module)
    classifier = _Stack(features.shape, "classifier.")
    for _ in range(2):
        classifier.add(nn.Linear, 64 * width)
        classifier.add(nn.ReLU)
        classifier.add(nn.Dropout, settings.dropout)
    classifier.add(nn.Linear, settings.classes)
    return features + classifier


def resnet(settings: ModelConfig, shape: nn.Shape) -> list[nn.Module]:
    depth, layers = settings.depth or 0, _Stack(_image(shape))
    if depth not in _RESNET_BLOCKS and (depth % 6 != 2 or depth < 8):
        raise InputError(
            f"model.depth is {depth}, but a resnet's is 18, 34, 50, 101 or 152, or for CIFAR "
            "6n + 2, such as 20, 56 or 110."
        )
    groups = _RESNET_BLOCKS.get(depth, (depth // 6,) * 3)
    width, large = settings.width or (64 if len(groups) == 4 else 16), min(shape[1:]) > _SMALL_IMAGE
    layers.add(nn.Conv2d, width, *((7, 2) if large else (3, 1)), name="conv1")
    layers.add(nn.BatchNorm2d, name="bn1")
    layers.add(nn.ReLU, name="relu")
    if large:
        layers.add(nn.MaxPool2d, 3, 2, 1, name="maxpool")
    for group, blocks in enumerate(groups):
        for block in range(blocks):
            channels, stride = width << group, 2 if group and not block else 1
            plan = [(channels, 3, stride), (channels, 3, 1)]
            if depth in (50, 101, 152):
                plan = [(channels, 1, 1), (channels, 3, stride), (4 * channels, 1, 1)]
            layers.add(_block, plan, stride, name=f"layer{group + 1}.{block}")
    layers.add(nn.GlobalAveragePool, name="avgpool")
    layers.add(nn.Linear, settings.classes, name="fc")
    return layers


def _block(name: str, shape: nn.Shape, plan: list[tuple[int, int, int]], stride: int) -> nn.Module:
    """A residual block. `plan` has the channels, kernel size and stride of each convolution."""
    body, shortcut = _Stack(shape, f"{name}."), _Stack(shape, f"{name}.downsample.")
    for number, convolution in enumerate(plan, 1):
        body.add(nn.Conv2d, *convolution, name=f"conv{number}")
        body.add(nn.BatchNorm2d, name=f"bn{number}")
        body.add(nn.ReLU)
    if stride > 1 or body.shape[0] != shape[0]:
        shortcut.add(nn.Conv2d, body.shape[0], 1, stride)
        shortcut.add(nn.BatchNorm2d)
    return nn.Residual(name, body[:-1], shortcut)


def _image(shape: nn.Shape) -> nn.Shape:
    if len(shape) != 3:
        raise InputError(
            f"this model takes images of channels x height x width, but the samples have the "
            f"shape {shape}; reshape them, or use the 'mlp'."
        )
    return shape


ARCHITECTURES = {"mlp": mlp, "vgg": vgg, "resnet": resnet}
