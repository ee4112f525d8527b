"""What the runtime needs of a model, built in or PyTorch's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hetps._devices import Array
from hetps._layout import Parameter

Values = tuple[Array, ...]
Weights = Mapping[str, Array]


@dataclass(frozen=True)
class Layer:
    label: str
    parameters: tuple[Parameter, ...] = ()

    @property
    def cost(self) -> int:
        """About the operations per sample in a forward pass."""
        return 1 + 2 * sum(parameter.size for parameter in self.parameters)


@dataclass(frozen=True)
class Context:
    stream: tuple[int, ...] | None = None
    """Keys the random numbers of a pass: seed, worker, minibatch, micro-batch. None evaluates."""
    poll: Callable[[], object] = lambda: None
    """Called between layers, so that transfers move while the stage computes."""


class Stage(Protocol):
    """Consecutive layers. The caller brings the weights, so keeping a version is keeping a tape."""

    def forward(self, weights: Weights, inputs: Values, context: Context) -> tuple[Values, Any]:
        """The outputs, and a tape for `backward`."""

    def backward(self, tape: Any, errors: Values, gradients: Weights, context: Context) -> Values:
        """Overwrites `gradients`. Returns the inputs' errors, unless this is the first stage."""


class Model(ABC):
    dtype: np.dtype[Any]
    layers: Sequence[Layer]

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for layer in self.layers for parameter in layer.parameters]

    @abstractmethod
    def initial(self, parameter: Parameter) -> Array:
        """The seeded starting value, the same on every rank."""

    @abstractmethod
    def stage(self, layers: range) -> Stage: ...

    @abstractmethod
    def classes(self, inputs: Array, source: str) -> int:
        """How many classes the model scores. Refuses `inputs` if it cannot take them."""
