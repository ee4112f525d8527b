"""What the runtime needs of a model, built in or PyTorch's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from hetps._core.devices import Array
from hetps._model.costs import LayerCost, ModelProfile
from hetps._model.layout import Parameter
from hetps._model.tensor_parallel.types import Graph

T = TypeVar("T")

Weights = Mapping[str, Array]
Gradients = tuple[Array, ...]
"""The loss's gradient with respect to each of the values that needs one."""
Fill = Callable[[Weights], object]
"""Overwrites some parameters' arrays with their gradients. One that no fill asks for has none."""
Emit = Callable[[Fill], object]
Kept = Callable[[], Array]
"""Gives back an array that was saved for the backward pass."""
BufferUpdate = Literal["per minibatch", "per micro-batch"]


def is_absent(grad: Array) -> bool:
    """Whether it stands for a gradient of None, which an empty boolean array does."""
    return grad.dtype == np.bool_


def redirected(emit: Emit, buffers: Callable[[Weights], Weights]) -> Emit:
    """An `emit` whose fills write to what `buffers` makes of the gradient buffers."""
    return lambda fill: emit(lambda gradients: fill(buffers(gradients)))


def as_it_is(array: Array) -> Kept:
    return lambda: array


def discard(array: Array) -> Kept:
    """For a forward pass that no backward pass will follow."""
    return lambda: np.empty(0)


class Activations(NamedTuple):
    """All that crosses a cut."""

    arrays: tuple[Array, ...] = ()
    outline: str = ""
    """What the next stage needs to make sense of the arrays."""
    loss_count: float = 0.0
    """On the way back, the count of the micro-batch's loss."""


class Loss(NamedTuple):
    """A micro-batch's. A minibatch's loss is the sum of its totals over the sum of its counts."""

    total: Array
    """It stays on its device, since reading it would wait."""
    errors: Gradients
    counted: float


class EvaluationSums(NamedTuple):
    """Of a batch of test samples."""

    total: float
    counted: float
    right: int | None
    """None where the targets are not one class for each sample."""
    labelled: int


class CheckSamples(NamedTuple):
    """Real samples for the start-up check, and the micro-batches in which stages take them."""

    inputs: Sequence[Array]
    targets: Array
    pieces: Sequence[slice]


@dataclass(frozen=True)
class Layer:
    name: str
    """Its path among the model's submodules, which a job may give as a cut."""
    label: str
    parameters: tuple[Parameter, ...] = ()
    state: tuple[Parameter, ...] = ()
    """Buffers and frozen parameters. Each worker has its own, outside the versions."""


@dataclass(frozen=True)
class PassContext:
    stream: tuple[int, ...] | None = None
    """Keys the random numbers of a pass: seed, worker, minibatch, micro-batch. None evaluates."""
    poll: Callable[[], object] = lambda: None
    """Called between layers, so that transfers move while the stage computes."""
    keep: Callable[[Array], Kept] | None = None
    """If given, every array that a forward pass saves goes through it."""
    microbatch: int = 0


class Stage(Protocol):
    """Consecutive layers. The caller brings the weights, so keeping a version is keeping a tape."""

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        """The outputs, and a tape for `backward`. The state among `weights` changes in place."""

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        """The inputs' errors. The work on the weights' gradients goes to `emit`, to be run."""


class StageChain:
    """Stages, one after another, as one."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        saved_by_stage = []
        for stage in self._stages:
            inputs, saved = stage.forward(weights, inputs, context)
            saved_by_stage.append(saved)
        return inputs, saved_by_stage

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        for stage in reversed(self._stages):
            grads = stage.backward(saved.pop(), grads, emit, context)
        return grads


class EquivalentLayer(NamedTuple):
    """A layer as a split stage runs it: the built-in one that computes the same."""

    module: Any
    entering: tuple[int, ...]
    """The shape of a sample as it takes it."""
    leaving: tuple[int, ...]
    """As the next stage expects it, with `outline`."""
    outline: str = ""
    needs_grads: bool = True
    """Whether the stage before expects any."""


class Model(ABC):
    dtype: np.dtype[Any]
    layers: Sequence[Layer]
    example: Sequence[Array]
    """A few samples' inputs."""
    half_dtype: np.dtype[Any] | None = None
    """In 16-bit training, each layer's outputs and errors are rounded to this."""
    holds_weights = False
    """Whether it has all starting values in memory, until `release`."""
    computes = True
    """Whether its arrays have values."""
    classes: int | None = None
    """Where the loss is cross-entropy, labels must be below this."""
    ignores_labels = True
    """False once it is known that no training label is -100."""
    fewest_samples = 1
    """In a micro-batch."""
    buffer_updates: Mapping[str, BufferUpdate] = {}
    """For the buffers that a forward pass changes and a tape may refer to."""
    mixing: Sequence[str] = ()
    """Layers such as batch norm, through which a batch's samples affect each other."""
    warnings: Sequence[str] = ()
    aliases: Mapping[str, str] = {}
    """The further names of tied weights."""
    unsaved: frozenset[str] = frozenset()
    """State that a file of weights leaves out."""
    frozen: frozenset[str] = frozenset()
    """State that no pass changes."""
    reach: Mapping[str, range] = {}
    """For each weight that several layers use, from the first of them to the last."""

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for layer in self.layers for parameter in layer.parameters]

    @property
    def state(self) -> list[Parameter]:
        return [part for layer in self.layers for part in layer.state]

    @cached_property
    def profile(self) -> ModelProfile:
        sizes = self.sizes()
        if self.half_dtype:
            halved = ("kept", "leaving", "carried")
            sizes = [s._replace(**{key: getattr(s, key) / 2 for key in halved}) for s in sizes]

        def graphs() -> list[Graph | None]:
            itemsize = self.dtype.itemsize
            return [e and e.module.graph(e.entering, itemsize) for e in self.equivalents]

        return ModelProfile(
            [layer.label for layer in self.layers],
            sizes,
            [sum(each.nbytes for each in layer.parameters) for layer in self.layers],
            [sum(each.nbytes for each in layer.state) for layer in self.layers],
            sum(array.nbytes / len(array) for array in self.example),
            cache(graphs),
        )

    @cached_property
    def equivalents(self) -> Sequence[EquivalentLayer | None]:
        """None for a layer that cannot be split."""
        return self._equivalents()

    @abstractmethod
    def _equivalents(self) -> Sequence[EquivalentLayer | None]: ...

    @abstractmethod
    def sizes(self) -> Sequence[LayerCost]: ...

    def for_saving(self, weights: Mapping[str, T]) -> dict[str, T]:
        """Weights and state under the names of PyTorch's `state_dict`."""
        named = {**weights, **{alias: weights[name] for alias, name in self.aliases.items()}}
        return {name: values for name, values in named.items() if name not in self.unsaved}

    @abstractmethod
    def initial(self, parameter: Parameter) -> Array:
        """The seeded starting value, the same on every rank."""

    def scratch_weights(self) -> dict[str, Array]:
        """The starting weights, with a copy of the state that a trial pass may change."""
        weights = {parameter.name: self.initial(parameter) for parameter in self.parameters}
        return weights | {part.name: self.initial(part).copy() for part in self.state}

    @contextmanager
    def at_full_precision(self) -> Iterator[None]:
        """For the stages that are made within it."""
        half_dtype, self.half_dtype = self.half_dtype, None
        try:
            yield
        finally:
            self.half_dtype = half_dtype

    def release(self) -> None:  # noqa: B027
        """Frees the starting values."""

    @abstractmethod
    def stage(self, layers: range, split: bool = False) -> Stage:
        """With `split`, what it emits is left for later, and so must not have been computed."""

    @abstractmethod
    def loss(
        self, outputs: Activations, targets: Array, divisor: float, scale: float = 1.0
    ) -> Loss:
        """Its errors are those of `scale` times its total over `divisor`.

        `divisor` is the number of samples that the loss is taken over, these among them. It stands
        in for the sum of their counts, which is known only after the last micro-batch.
        """

    @abstractmethod
    def score(self, weights: Weights, inputs: Sequence[Array], targets: Array) -> EvaluationSums:
        """In evaluation mode."""

    @abstractmethod
    def check(self, inputs: Sequence[Array], targets: Array, source: str) -> None:
        """Refuses samples that the model cannot take."""

    def verify(  # noqa: B027
        self, start: Iterable[tuple[str, Array]], cuts: Sequence[Stage], on: CheckSamples
    ) -> None:
        """Refuses if any of `cuts`, each the whole model, trains otherwise than the original."""
