"""Optimizers with the arithmetic of torch.optim, each on one flat buffer.

A step returns the update and does not apply it: with stale weights, the update is added to newer
weights than those it was computed on. `lag` is how many rounds of updates the older ones lacked.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping

import numpy as np

from hetps._core.devices import Array, as_real, cache_blocks
from hetps._formats.job import OptimizerConfig


def learning_rate(settings: OptimizerConfig, minibatch: int, total: int) -> float:
    """A minibatch's learning rate: it rises to `lr` over the warm-up, and then may decay.

    The decay would reach zero just after minibatch `total`.
    """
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
    """Turns the gradients of one flat buffer of parameters into updates."""

    def __init__(self) -> None:
        self.steps = 0
        self.skipped: Counter[str] = Counter()
        """In how many of the steps each parameter had no gradient."""
        self.state: dict[str, Array] = {}
        """Flat buffers, such as the momentum. A checkpoint needs these, `steps` and `skipped`."""
        self.inherited: dict[tuple[str, str], Array] = {}
        """What `by_parameter` gave before a resume."""

    def by_parameter(self) -> Mapping[tuple[str, str], Array]:
        """State that is not flat, by its key and its parameter's name. It is on the host."""
        return self.inherited

    @abstractmethod
    def step(
        self,
        gradient: Array,
        weights: Array,
        minibatch: int,
        lag: float,
        share: float = 1.0,
        onto: Array | None = None,
        unused: Collection[str] = (),
    ) -> Array:
        """Turns `gradient`, in place, into `share` of the update, plus `onto` if that is given.

        As in torch.optim, the `unused` parameters and their state stay as they are.
        """


class _Elementwise(Optimizer):
    """An optimizer that treats every element alike, so that it can step any part of a parameter."""

    def __init__(
        self, settings: OptimizerConfig, rate: Callable[[int], float], spans: Mapping[str, slice]
    ) -> None:
        """`rate` gives each minibatch's learning rate, and `spans` each parameter's elements."""
        super().__init__()
        self._settings, self._rate, self._spans = settings, rate, spans
        self._decay = settings.weight_decay or 0.0

    def step(
        self,
        gradient: Array,
        weights: Array,
        minibatch: int,
        lag: float,
        share: float = 1.0,
        onto: Array | None = None,
        unused: Collection[str] = (),
    ) -> Array:
        self.steps += 1
        self.skipped.update(unused)
        rate = share * self._rate(minibatch) / (1 + lag) ** self._settings.damping
        ahead = lag if self._settings.lookahead else 0
        for name in (name for name in self._slots if name not in self.state):
            self.state[name] = np.zeros_like(gradient)
        buffers = [gradient, weights, *(self.state[name] for name in self._slots)]
        for name, span in self._spans.items() if self.skipped else [("", slice(None))]:
            own, steps = [as_real(each[span]) for each in buffers], self.steps - self.skipped[name]
            base = None if onto is None else as_real(onto[span])
            for block in cache_blocks(own[0]):
                part, *others = (each[block] for each in own)
                if name not in unused:
                    self._step(rate, ahead, steps, part, *others)
                if base is not None:
                    part += base[block]
        return gradient

    @property
    @abstractmethod
    def _slots(self) -> tuple[str, ...]:
        """The names of the buffers in `state`."""

    @abstractmethod
    def _step(
        self, rate: float, ahead: float, steps: int, gradient: Array, weights: Array, *state: Array
    ) -> None:
        """Updates `state`, and overwrites `gradient` with the update, for one cache block.

        With `ahead`, the momentum is taken as if it had seen this gradient that many more times. A
        late gradient then moves the weights at once as far as it would have by now, had it come on
        time, and no further in all. This is Kosson et al.'s spike compensation.
        """


class Sgd(_Elementwise):
    """SGD with optional momentum and weight decay, as `torch.optim.SGD`."""

    @property
    def _slots(self) -> tuple[str, ...]:
        return ("velocity",) if self._settings.momentum else ()

    def _step(
        self, rate: float, ahead: float, steps: int, gradient: Array, weights: Array, *state: Array
    ) -> None:
        momentum, direction = self._settings.momentum, gradient
        if self._decay:
            gradient += self._decay * weights
        if momentum:
            direction = state[0]
            direction *= momentum
            direction += gradient
            if ahead:
                gradient *= (1 - momentum**ahead) / (1 - momentum)
                direction = np.add(gradient, momentum**ahead * direction, out=gradient)
        np.multiply(direction, -rate, out=gradient)


class Adam(_Elementwise):
    """Adam or AdamW, as in `torch.optim`."""

    _slots = ("mean", "square")

    def _step(
        self, rate: float, ahead: float, steps: int, gradient: Array, weights: Array, *state: Array
    ) -> None:
        decoupled, (mean, square) = self._settings.name == "adamw", state
        beta1, beta2 = self._settings.betas
        if self._decay and not decoupled:
            gradient += self._decay * weights
        mean *= beta1
        mean += (spare := (1 - beta1) * gradient)
        np.multiply(gradient, gradient, out=spare)
        spare *= 1 - beta2
        square *= beta2
        square += spare
        direction = mean
        if ahead:
            gradient *= 1 - beta1**ahead
            direction = np.add(gradient, np.multiply(mean, beta1**ahead, out=spare), out=gradient)
        # The second bias correction is moved into the scalars, which saves a pass.
        correction = math.sqrt(1 - beta2**steps)
        np.sqrt(square, out=spare)
        spare += self._settings.eps * correction
        np.divide(direction, spare, out=gradient)
        gradient *= -rate * correction / (1 - beta1 ** (steps + ahead))
        if self._decay and decoupled:
            gradient -= np.multiply(weights, rate * self._decay, out=spare)


def make_optimizer(
    settings: OptimizerConfig, rate: Callable[[int], float], spans: Mapping[str, slice]
) -> Optimizer:
    return (Sgd if settings.name == "sgd" else Adam)(settings, rate, spans)
