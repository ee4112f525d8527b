"""The interfaces through which the runtime uses a model, whether built in or PyTorch's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from hetps._core.devices import Array, Device
from hetps._core.devices.mapped import LARGE_BYTES
from hetps._core.errors import InputError
from hetps._data.structure import FLAT, Structure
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
    metrics: Mapping[str, tuple[float, float]] = {}
    """The user's own, each as a sum and a count."""


class ModelContext(NamedTuple):
    """What a model must know of its job besides its own table and some samples."""

    structure: Structure = FLAT
    padding: int | None = None
    """The token that pads, if hetps tokenizes the data."""
    metric: str | None = None
    swap_folder: str | None = None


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


def state_of(layers: Iterable[Layer]) -> list[Parameter]:
    """Each part once, though every layer that reads a frozen parameter lists it."""
    return list(dict.fromkeys(part for layer in layers for part in layer.state))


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
    microbatches: int = 1
    """How many of the minibatch's are not empty."""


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
    autocast: str | None = None
    """The dtype for `torch.autocast`."""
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
    base: frozenset[str] = frozenset()
    """The frozen model under adapters. It is `unsaved`, since every rank can load it again."""
    context = ModelContext()
    longest_sequence: int | None = None
    """The most tokens that it takes, if it says."""
    findings = ""
    """What its trial passes showed, if other ranks can build it from that without their own."""
    layers_using: Mapping[str, range] = {}
    """For each parameter, the layers from the first that uses it to the last."""

    @property
    def structure(self) -> Structure:
        return self.context.structure

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for layer in self.layers for parameter in layer.parameters]

    @property
    def state(self) -> list[Parameter]:
        return state_of(self.layers)

    @cached_property
    def is_large(self) -> bool:
        """Whether a rank keeps copies of the whole model in files, and not in its memory."""
        return sum(each.nbytes for each in (*self.parameters, *self.state)) > LARGE_BYTES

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
        saved = ((alias, name) for alias, name in self.aliases.items() if name not in self.base)
        named = {**weights, **{alias: weights[name] for alias, name in saved}}
        return {name: values for name, values in named.items() if name not in self.unsaved}

    def saved_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the arrays in its `state_dict`."""
        return self.for_saving({each.name: each.shape for each in (*self.parameters, *self.state)})

    @abstractmethod
    def initial(self, parameter: Parameter) -> Array:
        """The seeded starting value, the same on every rank."""

    def scratch_weights(self) -> dict[str, Array]:
        """The starting weights, with a copy of the state that a trial pass may change."""
        weights = {each.name: self.initial(each) for each in (*self.parameters, *self.state)}
        return weights | {
            p.name: weights[p.name].copy() for p in self.state if p.name not in self.frozen
        }

    def glimpse(self, parameter: Parameter) -> Array:
        """The first few starting values, if they could differ between ranks."""
        return np.empty(0)

    @contextmanager
    def at_full_precision(self) -> Iterator[None]:
        """Turns 16-bit rounding off for the stages that are made within this context."""
        before, self.half_dtype, self.autocast = (self.half_dtype, self.autocast), None, None
        try:
            yield
        finally:
            self.half_dtype, self.autocast = before

    def release(self) -> None:  # noqa: B027
        """Frees the starting values."""

    def check_length(self, inputs: Sequence[Array], source: str) -> None:
        """Raises `InputError` if a batch from `source` has more tokens than the model takes."""
        limit = self.longest_sequence
        tokens = self.structure.keyword("input_ids", inputs) if limit else None
        if limit and tokens is not None and tokens.shape[-1] > limit:
            raise InputError(
                f"{source} has a sequence of {tokens.shape[-1]:,} tokens, but the model takes at "
                f"most {limit:,}; truncate the sequences, or lower data.sequence_length."
            )

    def tied_places(self, outline: str) -> Sequence[tuple[int, int]]:
        """Each tied weight's index among the arrays at a cut, and among their gradients."""
        return ()

    def export(self, weights: Weights, classes: Sequence[str], folder: Path) -> bool:
        """Writes the folder that its own library loads it from. False if it has no such form."""
        return False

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
        self,
        start: Iterable[tuple[str, Array]],
        cuts: Sequence[Stage],
        on: CheckSamples,
        room: Device,
    ) -> None:
        """The start-up check: raises `InputError` if stages train otherwise than the original.

        Each of `cuts` is the whole model as one worker cuts it, and `start` has the weights.
        Copies of the whole model go to `room`.
        """
