"""Measures a PyTorch model's layers by running them."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from torch.utils.flop_counter import FlopCounterMode

from hetps._core.devices import Array
from hetps._core.errors import InputError
from hetps._model.costs import LayerCost
from hetps._model.interface import Activations, Model, PassContext, Stage, Weights, discard
from hetps._model.memory.offload import kept_bytes


def layer_sizes(
    model: Model, staged: Callable[[range], Stage], weights: Weights, inputs: Sequence[Array]
) -> list[LayerCost]:
    """Each layer's cost. `staged` must run layers in PyTorch, which counts their operations."""
    whole, example = range(len(model.layers)), Activations(tuple(inputs))
    samples, kept = len(inputs[0]), kept_bytes(model.stage(whole), weights, example)
    with FlopCounterMode(display=False) as counter:
        operations = _rises(staged(whole), weights, example, counter.get_total_flops)
    sizes, entering = [], sum(array.nbytes for array in inputs) / samples
    for index, values in enumerate(crossing(model, staged, weights, inputs)):
        tied = (name for name, reach in model.layers_using.items() if index + 1 in reach[1:])
        carried = sum(weights[name].nbytes for name in tied)
        nbytes = sum(array.nbytes for array in values.arrays) if values else math.inf
        leaving = (nbytes - carried) / samples
        made = entering if math.isinf(leaving) else leaving
        work = (operations[index] / samples, 1, entering + made)
        sizes.append(LayerCost(*work, kept[index] / samples, entering + made, leaving, carried))
        entering = made
    return sizes


def _rises(
    stage: Stage, weights: Weights, inputs: Activations, meter: Callable[[], int]
) -> list[int]:
    """By how much `meter` rises in each layer of a forward pass."""
    readings = [0]
    stage.forward(weights, inputs, PassContext((), lambda: readings.append(meter()), discard))
    return [after - before for before, after in pairwise(readings)]


def crossing(
    model: Model, staged: Callable[[range], Stage], weights: Weights, inputs: Sequence[Array]
) -> Iterator[Activations | None]:
    """Yields what would cross a cut after each layer, or None where there can be no cut."""
    values, first = Activations(tuple(inputs)), 0
    for stop in range(1, len(model.layers) + 1):
        try:
            values, _ = staged(range(first, stop)).forward(weights, values, PassContext(()))
        except InputError:
            yield None
        else:
            first = stop
            yield values
