"""The interfaces through which the runtime uses a model, whether built in or PyTorch's."""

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
"""The loss's gradient with respect to each of the activations that needs one."""
Fill = Callable[[Weights], object]
"""Writes some parameters' gradients into the buffers that it is given, by name.

A parameter whose buffer no fill looks up has no gradient, like `grad = None` in PyTorch.
"""
Emit = Callable[[Fill], object]
"""Takes a fill from a backward pass. It may run it at once, or later as zero-bubble does."""
Kept = Callable[[], Array]
"""Returns an array that was saved for the backward pass."""
BufferUpdate = Literal["per minibatch", "per micro-batch"]
"""How often a buffer changes: once per step, or with every forward pass."""


def is_absent(grad: Array) -> bool:
    """Whether `grad` is the empty boolean array that stands for a gradient of None."""
    return grad.dtype == np.bool_


def redirected(emit: Emit, buffers: Callable[[Weights], Weights]) -> Emit:
    """An `emit` whose fills write to what `buffers` makes of the gradient buffers."""
    return lambda fill: emit(lambda gradients: fill(buffers(gradients)))


def as_it_is(array: Array) -> Kept:
    """A `keep` hook that saves the array itself."""
    return lambda: array


def discard(array: Array) -> Kept:
    """A `keep` hook that saves nothing, for a forward pass that no backward pass will follow."""
    return lambda: np.empty(0)


class Activations(NamedTuple):
    """Everything that one stage sends to its neighbour for a micro-batch."""

    arrays: tuple[Array, ...] = ()
    outline: str = ""
    """How the arrays nest in tuples, lists and dicts, as JSON. Only PyTorch stages use it."""
    loss_count: float = 0.0
    """In the backward direction, the `Loss.counted` of the micro-batch."""


class Loss(NamedTuple):
    """A micro-batch's loss, as a sum and the count of the terms in it.

    A minibatch's loss is the sum of its micro-batches' totals over the sum of their counts.
    """

    total: Array
    """The sum, as a scalar on the stage's device. Reading it would wait for a GPU."""
    grads: Gradients
    """The gradients of the last stage's outputs."""
    counted: float


class EvaluationSums(NamedTuple):
    """The sums over one batch of test samples, from which loss and accuracy follow."""

    total: float
    counted: float
    right: int | None
    """How many predictions were right. None unless each target is one class."""
    labelled: int
    """How many samples have a target."""


class CheckSamples(NamedTuple):
    """Real samples for the start-up check. `pieces` splits them into micro-batches."""

    inputs: Sequence[Array]
    targets: Array
    pieces: Sequence[slice]


@dataclass(frozen=True)
class Layer:
    """Describes one layer: its name, a label to show, and the weights that it owns."""

    name: str
    """Its path among the model's submodules, which a job may give as a cut."""
    label: str
    parameters: tuple[Parameter, ...] = ()
    state: tuple[Parameter, ...] = ()
    """Buffers and frozen parameters. Each worker has its own copy, which is not versioned."""


@dataclass(frozen=True)
class PassContext:
    """What a forward or backward pass needs to know besides its weights and inputs."""

    stream: tuple[int, ...] | None = None
    """Seeds the random numbers: (seed, worker, minibatch, micro-batch). None is eval mode."""
    poll: Callable[[], object] = lambda: None
    """Called between layers, so that transfers move while the stage computes."""
    keep: Callable[[Array], Kept] | None = None
    """A hook for every array that a forward pass saves, like PyTorch's `saved_tensors_hooks`."""
    microbatch: int = 0
    overlaps: bool = False
    """Whether to emit each parameter's gradient as soon as it is known, so that it can be sent."""


class Stage(Protocol):
    """Consecutive layers, as a forward and a backward function.

    The value that `forward` saves refers to the weights that it used, so `backward` sees the same
    version of them.
    """

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        """Returns the outputs, and what `backward` needs. Buffers in `weights` change in place."""

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        """Returns the inputs' gradients, and passes the work on the parameters' to `emit`."""


class StageChain:
    """Runs several stages in order, as one stage."""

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
    """A built-in layer that computes the same as a model's layer, and so can be split."""

    module: Any
    entering: tuple[int, ...]
    """The shape of one sample of its input."""
    leaving: tuple[int, ...]
    """The shape of one sample of its output, as the next stage expects it with `outline`."""
    outline: str = ""
    needs_grads: bool = True
    """Whether the previous stage expects a gradient for this layer's input."""


class Model(ABC):
    """A model as a list of layers, from which stages are made.

    It also gives the starting weights, the loss, evaluation, and each layer's cost.
    """

    dtype: np.dtype[Any]
    layers: Sequence[Layer]
    example: Sequence[Array]
    """The inputs of a few samples."""
    half_dtype: np.dtype[Any] | None = None
    """In 16-bit training, the dtype to which each layer's outputs and gradients are rounded."""
    holds_weights = False
    """Whether it keeps all starting values in memory, until `release`."""
    classes: int | None = None
    """The number of classes, if the loss is cross-entropy. Labels must be below it."""
    ignores_labels = True
    """Whether a training label may be -100. If not, the loss need not count the labels."""
    fewest_samples = 1
    """The smallest micro-batch that it can take, such as 2 with batch norm."""
    buffer_updates: Mapping[str, BufferUpdate] = {}
    """How often each buffer changes, for those that a backward pass may refer to."""
    mixing: Sequence[str] = ()
    """Layers such as batch norm, through which a batch's samples affect each other."""
    warnings: Sequence[str] = ()
    aliases: Mapping[str, str] = {}
    """For each further name of a tied weight, its first name."""
    unsaved: frozenset[str] = frozenset()
    """The state that a file of weights leaves out, such as non-persistent buffers."""
    frozen: frozenset[str] = frozenset()
    """The state that no pass changes: the frozen parameters."""
    layers_using: Mapping[str, range] = {}
    """For each parameter, the layers from the first that uses it to the last."""

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for layer in self.layers for parameter in layer.parameters]

    @property
    def state(self) -> list[Parameter]:
        return [part for layer in self.layers for part in layer.state]

    @cached_property
    def profile(self) -> ModelProfile:
        """Each layer's work and memory, for the cost model."""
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
        """Each layer's built-in equivalent, or None if the layer cannot be split."""
        return self._equivalents()

    @abstractmethod
    def _equivalents(self) -> Sequence[EquivalentLayer | None]: ...

    @abstractmethod
    def sizes(self) -> Sequence[LayerCost]:
        """Each layer's cost at full precision."""

    def for_saving(self, weights: Mapping[str, T]) -> dict[str, T]:
        """Returns parameters and state under the keys of PyTorch's `state_dict`."""
        named = {**weights, **{alias: weights[name] for alias, name in self.aliases.items()}}
        return {name: values for name, values in named.items() if name not in self.unsaved}

    def saved_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the arrays in its `state_dict`."""
        return self.for_saving({each.name: each.shape for each in (*self.parameters, *self.state)})

    @abstractmethod
    def initial(self, parameter: Parameter) -> Array:
        """The seeded starting value, the same on every rank."""

    def scratch_weights(self) -> dict[str, Array]:
        """The starting weights, with a copy of the state that a trial pass may change."""
        weights = {parameter.name: self.initial(parameter) for parameter in self.parameters}
        return weights | {part.name: self.initial(part).copy() for part in self.state}

    @contextmanager
    def at_full_precision(self) -> Iterator[None]:
        """Turns 16-bit rounding off for the stages that are made within this context."""
        half_dtype, self.half_dtype = self.half_dtype, None
        try:
            yield
        finally:
            self.half_dtype = half_dtype

    def release(self) -> None:  # noqa: B027
        """Frees the starting values."""

    @abstractmethod
    def stage(self, layers: range, split: bool = False) -> Stage:
        """Makes a stage of those layers.

        `split` is for a schedule that splits the backward pass: the parameters' gradients are then
        computed only when the emitted fills run.
        """

    @abstractmethod
    def loss(
        self, outputs: Activations, targets: Array, divisor: float, scale: float = 1.0
    ) -> Loss:
        """The loss of a micro-batch, with the gradients of `scale * total / divisor`.

        `divisor` is the number of samples that the loss is taken over, these among them. It stands
        in for the sum of their counts, which is known only after the last micro-batch.
        """

    @abstractmethod
    def score(self, weights: Weights, inputs: Sequence[Array], targets: Array) -> EvaluationSums:
        """Runs the whole model in eval mode on a batch of test samples."""

    @abstractmethod
    def check(self, inputs: Sequence[Array], targets: Array, source: str) -> None:
        """Raises `InputError` if the model cannot take these samples, which are from `source`."""

    def verify(  # noqa: B027
        self, start: Iterable[tuple[str, Array]], cuts: Sequence[Stage], on: CheckSamples
    ) -> None:
        """The start-up check: raises `InputError` if stages train otherwise than the original.

        Each of `cuts` is the whole model as one worker cuts it, and `start` has the weights.
        """
