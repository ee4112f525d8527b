"""Softmax cross-entropy."""

import numpy as np

from hetps._devices import Array, device_of


def cross_entropy(scores: Array, labels: Array, divisor: float) -> tuple[Array, Array]:
    """The summed loss of these samples, and the gradient of that sum over `divisor`.

    The loss stays on the device of `scores`: reading it would wait.
    """
    device = device_of(scores)
    rows, labels = device.put(np.arange(len(labels))), device.put(labels)
    shifted = scores - scores.max(axis=1, keepdims=True)
    gradient = np.exp(shifted)
    totals = gradient.sum(axis=1, keepdims=True)
    loss = (np.log(totals[:, 0]) - shifted[rows, labels]).sum()
    gradient /= totals
    gradient[rows, labels] -= 1
    gradient /= divisor
    return loss, gradient
