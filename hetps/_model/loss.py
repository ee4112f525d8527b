"""The default loss: softmax cross-entropy."""

import numpy as np

from hetps._core.devices import Array, device_of
from hetps._data.labels import IGNORED
from hetps._model.interface import Loss


def cross_entropy(scores: Array, labels: Array, divisor: float, ignores: bool = True) -> Loss:
    """The summed loss of `scores`, with the gradient of that sum divided by `divisor`.

    On a GPU, counting the labels means waiting for it. `ignores=False` says that all count.
    """
    device = device_of(scores)
    rows, labels, count = device.put(np.arange(len(labels))), device.put(labels), len(labels)
    if ignores and (count := int((counted := labels != IGNORED).sum())) < len(labels):
        labels = labels * counted
    shifted = scores - scores.max(axis=1, keepdims=True)
    gradient = np.exp(shifted)
    totals = gradient.sum(axis=1, keepdims=True)
    losses = np.log(totals[:, 0]) - shifted[rows, labels]
    gradient /= totals
    gradient[rows, labels] -= 1
    gradient /= divisor
    if count < len(labels):
        losses *= counted
        gradient *= counted.reshape(-1, 1)
    return Loss(losses.sum(), (gradient,), count)
