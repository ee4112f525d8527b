"""Finds built-in layers that compute the same as PyTorch's, for split and dense stages to run."""

import json
from collections.abc import Iterator, Sequence

from torch import nn

from hetps._model.built_in import layers
from hetps._model.built_in.layers import Module, Shape
from hetps._model.interface import Activations, EquivalentLayer
from hetps._model.pytorch.module import has_hooks
from hetps._model.pytorch.units import Unit


def equivalents_of(
    units: Sequence[Unit], crossing: Sequence[Activations | None]
) -> Iterator[EquivalentLayer | None]:
    """Yields each unit's built-in equivalent, or None if it has none.

    `crossing` is what enters each unit, and last what leaves the model.
    """
    shape: Shape | None = None
    for unit, given, made in zip(units, crossing, crossing[1:], strict=False):
        module, entering = None, shape
        if given and made and len(given.arrays) == len(made.arrays) == 1:
            real = given.arrays[0].shape[1:]
            # Flatten is left to the linear layer, so that channels stay whole until then.
            entering = shape or real
            module = _equivalent(unit, real, entering) if real else None
        shape = module.shape if module else None
        if module and given and made and entering:
            outlines = json.loads(given.outline)["dict"].values() if given.outline else ()
            leaving, needs_grads = made.arrays[0].shape[1:], {"tensor": True} in outlines
            yield EquivalentLayer(module, entering, leaving, made.outline, needs_grads)
        else:
            yield None


def _equivalent(unit: Unit, real: Shape, shape: Shape) -> Module | None:
    name, child = unit.name, unit.module
    if child is None or type(child).__module__.partition(".")[0] != "torch":
        return None
    own = dict(child.named_parameters(prefix=name))
    tied = any(slot[0].rpartition(".")[0] != name for slot in unit.slots)
    if tied or has_hooks(child) or not all(p.requires_grad for p in own.values()):
        return None
    module: Module | None = None
    match child, min(len(real), len(shape)):
        case nn.Linear(), 1:
            module = layers.Linear(name, shape, child.out_features)
        case nn.Conv2d(groups=1, dilation=(1, 1), padding_mode="zeros"), 3:
            size, stride = child.kernel_size[0], child.stride[0]
            square = ((size,) * 2, (stride,) * 2)
            paddings = [(n, n) for n in range(size)]
            if (child.kernel_size, child.stride) == square and child.padding in paddings:
                bias, padding = child.bias is not None, int(child.padding[0])
                module = layers.Conv2d(name, shape, child.out_channels, size, stride, bias, padding)
        case nn.BatchNorm2d(eps=1e-5, momentum=0.1, track_running_stats=True, training=True), 3:
            module = layers.BatchNorm2d(name, shape)
        case nn.MaxPool2d(
            kernel_size=int(size), stride=int(step), padding=int(pad), dilation=1, ceil_mode=False
        ), 3:
            module = layers.MaxPool2d(name, shape, size, step, pad)
        case nn.AdaptiveAvgPool2d(output_size=1 | (1, 1)), 3:
            module = layers.GlobalAveragePool(name, shape)
        case nn.ReLU(), _:
            module = layers.ReLU(name, shape)
        case nn.Dropout(), _ if child.p < 1:
            module = layers.Dropout(name, shape, child.p * child.training)
        case ((nn.Identity() | nn.Flatten(start_dim=1, end_dim=-1)), _):
            module = Module(name, shape)
    same = module and {each.name for each in module.tensors if each.trained} == own.keys()
    return module if same else None
