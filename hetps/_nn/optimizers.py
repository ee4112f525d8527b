"""Optimizers with the arithmetic of torch.optim, on one flat buffer each.

They return the update and do not apply it: under staleness it is added to other weights than
those that it was computed on.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from hetps._devices import Array
from hetps._job import spec


def learning_rate(settings: spec.Optimizer, minibatch: int, total: int) -> float:
    """Rises to `lr` over the warm-up, then decays towards zero just after the last minibatch."""
    peak, warmup = settings.lr or 0.0, settings.warmup_steps
    if minibatch <= warmup:
        return peak * minibatch / warmup
    progress = (minibatch - 1 - warmup) / (total - warmup)
    if settings.lr_schedule == "linear":
        return peak * (1 - progress)
    if settings.lr_schedule == "cosine":
        return peak * (1 + math.cos(math.pi * progress)) / 2
    return peak


class Optimizer(ABC):
    def __init__(self, settings: spec.Optimizer, rate: Callable[[int], float]) -> None:
        """`rate` gives each minibatch's learning rate."""
        self._settings, self._rate = settings, rate
        self._decay = settings.weight_decay or 0.0
        self.steps = 0
        self.state: dict[str, Array] = {}
        """Buffers like the weights'. They and `steps` are all that it remembers."""

    def step(self, gradient: Array, weights: Array, minibatch: int, share: float = 1.0) -> Array:
        """Turns `gradient`, in place, into `share` of what should be added to `weights`."""
        self.steps += 1
        self._step(gradient, weights, share * self._rate(minibatch))
        return gradient

    def _buffer(self, name: str, like: Array) -> Array:
        if name not in self.state:
            self.state[name] = np.zeros_like(like)
        return self.state[name]

    @abstractmethod
    def _step(self, gradient: Array, weights: Array, rate: float) -> None: ...


class Sgd(Optimizer):
    def _step(self, gradient: Array, weights: Array, rate: float) -> None:
        if self._decay:
            gradient += self._decay * weights
        direction = gradient
        if self._settings.momentum:
            direction = self._buffer("velocity", gradient)
            direction *= self._settings.momentum
            direction += gradient
        np.multiply(direction, -rate, out=gradient)


class Adam(Optimizer):
    _spare: Array | None = None

    def _step(self, gradient: Array, weights: Array, rate: float) -> None:
        decoupled = self._settings.name == "adamw"
        beta1, beta2 = self._settings.betas
        mean, square = self._buffer("mean", gradient), self._buffer("square", gradient)
        spare = self._spare = np.zeros_like(gradient) if self._spare is None else self._spare
        if self._decay and not decoupled:
            gradient += np.multiply(weights, self._decay, out=spare)
        mean *= beta1
        mean += np.multiply(gradient, 1 - beta1, out=spare)
        gradient *= gradient
        gradient *= 1 - beta2
        square *= beta2
        square += gradient
        # The second bias correction is moved into the scalars, which saves a pass.
        correction = math.sqrt(1 - beta2**self.steps)
        np.sqrt(square, out=gradient)
        gradient += self._settings.eps * correction
        np.divide(mean, gradient, out=gradient)
        gradient *= -rate * correction / (1 - beta1**self.steps)
        if self._decay and decoupled:
            gradient -= np.multiply(weights, rate * self._decay, out=spare)


def make_optimizer(settings: spec.Optimizer, rate: Callable[[int], float]) -> Optimizer:
    return (Sgd if settings.name == "sgd" else Adam)(settings, rate)
