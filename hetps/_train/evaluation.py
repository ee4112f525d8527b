"""Scores a model's weights on test data."""

from collections import UserDict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hetps._core.devices import Array, Device
from hetps._data.dataset import DataSplit
from hetps._model.interface import Model, Weights


@dataclass(frozen=True)
class Score:
    """A model's mean loss and accuracy on the test data."""

    loss: float
    accuracy: float | None
    """None where the targets are not one class for each sample."""
    metrics: dict[str, float]
    """The user's own."""


def on_device(weights: Weights, device: Device) -> dict[str, Array]:
    return {name: device.put(values) for name, values in weights.items()}


class OnDemand(UserDict[str, Array]):
    """Weights that go to the device only while a layer needs them, to stay within a budget."""

    def __init__(self, weights: Weights, device: Device) -> None:
        super().__init__(weights)
        self._device = device

    def __getitem__(self, name: str) -> Array:
        return self._device.put(self.data[name])


def batches(split: DataSplit, size: int) -> Iterator[Array]:
    """The rows of each batch of `size` samples, in order."""
    return (np.arange(start, min(start + size, len(split))) for start in range(0, len(split), size))


def evaluate(model: Model, weights: Weights, test: DataSplit, device: Device, size: int) -> Score:
    """Runs the model on all of `test`, in batches of `size`."""
    scores = [
        model.score(weights, [*map(device.put, inputs)], device.put(targets))
        for inputs, targets in map(test.batch, batches(test, size))
    ]
    totals, counts, rights, labelled, figures = zip(*scores, strict=True)
    accuracy = None if None in rights else sum(rights) / (sum(labelled) or 1)
    names = dict.fromkeys(name for each in figures for name in each)
    pairs = {name: [each[name] for each in figures if name in each] for name in names}
    metrics = {
        name: sum(s for s, _ in own) / (sum(n for _, n in own) or 1) for name, own in pairs.items()
    }
    return Score(sum(totals) / (sum(counts) or 1), accuracy, metrics)
