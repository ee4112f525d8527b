"""Measures a PyTorch model's layers by running them."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch.utils.flop_counter import FlopCounterMode

from hetps._costs import Size
from hetps._devices import as_tensor
from hetps._errors import InputError
from hetps._nn.model import Context, Model, Stage, Values, Weights


def kept_bytes(stage: Stage, weights: Weights, inputs: Values) -> list[int]:
    """What autograd saves in each layer. A buffer counts once, and the weights not at all."""
    storages = {as_tensor(each).untyped_storage().data_ptr() for each in weights.values()}
    total = 0

    def save(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal total
        storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
        if storage and storage.data_ptr() not in storages:
            storages.add(storage.data_ptr())
            total += storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        return _rises(stage, weights, inputs, lambda: total)


def layer_sizes(model: Model, weights: Weights) -> list[Size]:
    whole, example = model.stage(range(len(model.layers))), Values(tuple(model.example))
    samples, kept = len(model.example[0]), kept_bytes(whole, weights, example)
    with FlopCounterMode(display=False) as counter:
        operations = _rises(whole, weights, example, counter.get_total_flops)
    sizes, entering = [], sum(array.nbytes for array in model.example) / samples
    for index, crossing in enumerate(_crossing(model, weights)):
        tied = (name for name, reach in model.reach.items() if index + 1 in reach[1:])
        carried = sum(weights[name].nbytes for name in tied)
        leaving = (crossing - carried) / samples
        made = entering if math.isinf(leaving) else leaving
        work = (operations[index] / samples, 1, entering + made)
        sizes.append(Size(*work, kept[index] / samples, entering + made, leaving, carried))
        entering = made
    return sizes


def _rises(stage: Stage, weights: Weights, inputs: Values, meter: Callable[[], int]) -> list[int]:
    """By how much `meter` rises in each layer of a forward pass."""
    readings = [0]
    stage.forward(weights, inputs, Context((), lambda: readings.append(meter())))
    return [after - before for before, after in pairwise(readings)]


def _crossing(model: Model, weights: Weights) -> Iterator[float]:
    values, first = Values(tuple(model.example)), 0
    for stop in range(1, len(model.layers) + 1):
        try:
            values, _ = model.stage(range(first, stop)).forward(weights, values, Context(()))
        except InputError:  # Not every place can be cut.
            yield math.inf
        else:
            first = stop
            yield sum(array.nbytes for array in values.arrays)
