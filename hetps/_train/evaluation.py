"""Scores a model's weights on test data."""

from collections import UserDict
from dataclasses import dataclass

import numpy as np

from hetps._core.devices import Array, Device
from hetps._data.dataset import DataSplit
from hetps._model.interface import Model, Weights


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float | None
    """None where the targets are not one class for each sample."""


def on_device(weights: Weights, device: Device) -> Weights:
    return {name: device.put(values) for name, values in weights.items()}


class OnDemand(UserDict[str, Array]):
    """Each weight goes to the device when a layer asks for it, and does not stay."""

    def __init__(self, weights: Weights, device: Device) -> None:
        super().__init__(weights)
        self._device = device

    def __getitem__(self, name: str) -> Array:
        return self._device.put(self.data[name])


def evaluate(
    model: Model, weights: Weights, feed: DataSplit, device: Device, batch_size: int
) -> Score:
    marks = []
    for start in range(0, len(feed), batch_size):
        inputs, targets = feed.batch(np.arange(start, min(start + batch_size, len(feed))))
        marks.append(model.score(weights, [*map(device.put, inputs)], device.put(targets)))
    totals, counts, rights, labelled = zip(*marks, strict=True)
    accuracy = None if None in rights else sum(rights) / (sum(labelled) or 1)
    return Score(sum(totals) / (sum(counts) or 1), accuracy)
