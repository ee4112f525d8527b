"""Scores a model's weights on test data."""

from dataclasses import dataclass

from hetps._data.samples import Samples
from hetps._devices import Device, to_host
from hetps._nn.loss import cross_entropy
from hetps._nn.model import Context, Model, Weights

_BATCH = 1024


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float


def evaluate(model: Model, weights: Weights, samples: Samples, device: Device) -> Score:
    whole, loss, correct = model.stage(range(len(model.layers))), 0.0, 0
    for start in range(0, len(samples), _BATCH):
        rows = slice(start, start + _BATCH)
        inputs = device.put(samples.inputs(rows, model.dtype))
        scores = to_host(whole.forward(weights, (inputs,), Context())[0][0])
        loss += float(cross_entropy(scores, samples.y[rows], _BATCH)[0])
        correct += int((scores.argmax(axis=1) == samples.y[rows]).sum())
    return Score(loss / len(samples), correct / len(samples))
