"""Implements `Model` for a PyTorch module."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch

from hetps._core.devices import Array, as_tensor, view
from hetps._core.errors import InputError
from hetps._formats.job import ModelConfig
from hetps._model.costs import LayerCost
from hetps._model.interface import (
    Activations,
    CheckSamples,
    EquivalentLayer,
    EvaluationSums,
    Layer,
    Loss,
    Model,
    Stage,
    StageChain,
    Weights,
)
from hetps._model.layout import Parameter
from hetps._model.loss import IGNORED, cross_entropy
from hetps._model.pytorch.costs import crossing, layer_sizes
from hetps._model.pytorch.criterion import Criterion, scores_of
from hetps._model.pytorch.dense import DenseStage, dense_layers
from hetps._model.pytorch.equivalents import equivalents_of
from hetps._model.pytorch.module import build, call, copied, evaluating, taking
from hetps._model.pytorch.probe import probe
from hetps._model.pytorch.reference import Reference
from hetps._model.pytorch.stage import TorchStage, bound, gradients_of, unpack
from hetps._model.pytorch.units import OUTPUT, disassemble, needs_tracing, pooling_first


class TorchModel(Model):
    """The module that `model.torch` names: built, probed and cut into units.

    Its stages run under autograd, except for plain linear layers, which `dense` runs faster.
    """

    holds_weights = True

    def __init__(
        self, settings: ModelConfig, seed: int, example: Sequence[Array], targets: Array
    ) -> None:
        self.dtype, self.example = np.dtype(settings.wide), tuple(example)
        self._build = partial(build, settings, seed, example)
        self._module = module = self._build()
        self._criterion = Criterion(settings.loss)
        self.buffer_updates, self.mixing, self.fewest_samples, self._draws_outside_pytorch = probe(
            module, self._criterion, example, targets
        )
        if self._draws_outside_pytorch and needs_tracing(module):
            raise InputError(
                "model.torch: the forward pass draws from Python's or NumPy's random numbers, of "
                "which tracing would keep one draw for good. Draw with PyTorch, or wrap the model "
                "or its parts in a Sequential, which needs no tracing."
            )
        self._parts = parts = disassemble(module, [*map(torch.tensor, example)])

        saved = module.state_dict(keep_vars=True)
        names = {id(tensor): name for name, tensor in parts.tensors.items()}
        known = {key: names[id(each)] for key, each in saved.items() if id(each) in names}
        self.aliases = {key: name for key, name in known.items() if key != name}
        self.warnings = [
            f"{key} in the state_dict is no parameter or buffer, so the saved weights will lack it"
            for key in saved.keys() - known.keys() - parts.tensors.keys()
        ]
        self.unsaved = frozenset(parts.tensors.keys() - saved.keys())
        self.frozen = frozenset(
            name
            for name, tensor in parts.tensors.items()
            if isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
        )
        self._defined, self._last_read = self._lifetimes()
        self.layers_using = {
            name: range(self._defined[name], last + 1)
            for name, last in self._last_read.items()
            if name in parts.tensors and parts.tensors[name].requires_grad
        }
        self.layers = [
            Layer(unit.name, unit.label, self._owned(index, True), self._owned(index, False))
            for index, unit in enumerate(parts.units)
        ]
        if not self.parameters:
            raise InputError("model.torch: the model has no parameter that needs a gradient.")
        # The first backward pass imports much of PyTorch, which is no part of training's time.
        torch.autograd.backward(torch.ones(1, requires_grad=True).clone(), torch.ones(1))

    def _lifetimes(self) -> tuple[dict[str, int], dict[str, int]]:
        """For each value, the first layer that has it, and the last that reads it."""
        units, tensors = self._parts.units, self._parts.tensors
        defined: dict[str, int] = {}
        last_read = {OUTPUT: len(units)}
        for index, unit in enumerate(units):
            for name in unit.reads:
                defined.setdefault(name, index if name in tensors else -1)
                last_read[name] = index
            defined |= dict.fromkeys(unit.writes, index)
        return dict.fromkeys(tensors, 0) | defined, last_read

    def _owned(self, index: int, trained: bool) -> tuple[Parameter, ...]:
        """The parameters, or else the state, that a layer is the first to use.

        A parameter that nothing reads counts as state, since torch.optim would leave it unchanged.
        """
        return tuple(
            Parameter(name, tuple(tensor.shape), view(tensor).dtype)
            for name, tensor in self._parts.tensors.items()
            if self._defined[name] == index and (name in self.layers_using) == trained
        )

    def initial(self, parameter: Parameter) -> Array:
        return view(self._parts.tensors[parameter.name])

    def release(self) -> None:
        for tensor in self._module.parameters():
            tensor.data = tensor.new_empty(0)

    def sizes(self) -> list[LayerCost]:
        return layer_sizes(self, self._stage, self.scratch_weights())

    def _equivalents(self) -> list[EquivalentLayer | None]:
        later = crossing(self, self._stage, self.scratch_weights())
        return list(equivalents_of(self._parts.units, [Activations(tuple(self.example)), *later]))

    def stage(self, layers: range, split: bool = False) -> Stage:
        stages: list[Stage] = []
        for is_dense, run in groupby(layers, self._dense.__contains__):
            part = [*run]
            if is_dense:
                stages.append(DenseStage([self._dense[index] for index in part], self))
                continue
            # To be split, each layer with weights gets a graph of its own. In one graph for all,
            # the pass for the weights' gradients would repeat the pass for the inputs'.
            weighted = (
                n for n in part[1:] if self.layers[n].parameters or self.layers[n - 1].parameters
            )
            edges = pairwise([part[0], *(weighted if split else ()), part[-1] + 1])
            stages += [self._stage(range(*edge), split) for edge in edges]
        return StageChain(stages) if stages[1:] else stages[0]

    @cached_property
    def _dense(self) -> dict[int, EquivalentLayer]:
        units = self._parts.units
        has_linear = any(type(unit.module) is torch.nn.Linear for unit in units)
        return dense_layers(units, self.equivalents) if has_linear else {}

    def _stage(self, layers: range, split: bool = False) -> Stage:
        mine = [self.layers[index] for index in layers]
        return TorchStage(
            pooling_first({index: self._parts.units[index] for index in layers}),
            [parameter.name for layer in mine for parameter in layer.parameters],
            [part.name for layer in mine for part in layer.state],
            self.buffer_updates,
            [n for n, end in self._last_read.items() if self._defined[n] < layers.stop <= end],
            self._parts.tensors,
            split,
            self.half_dtype and getattr(torch, self.half_dtype.name),
            self._draws_outside_pytorch,
        )

    def loss(
        self, outputs: Activations, targets: Array, divisor: float, scale: float = 1.0
    ) -> Loss:
        if self._criterion.is_default and len(self.layers) - 1 in self._dense:
            # The output is one plain matrix, so autograd's overhead can be saved here too.
            labels = targets.astype(np.int64)
            return cross_entropy(outputs.arrays[0], labels, divisor / scale, self.ignores_labels)
        with torch.enable_grad():
            values, leaves = unpack(outputs, [OUTPUT])
            output = self._parts.shape_output(values[OUTPUT])
            value, factor, count = self._criterion(
                output, as_tensor(targets), divisor, self.ignores_labels
            )
        seed = view(torch.full_like(value, factor / (divisor / scale)))
        grads = gradients_of([value] * value.requires_grad, (seed,) * value.requires_grad, leaves)
        if not count:  # Its mean is NaN, and its gradient may be.
            return Loss(np.zeros_like(seed), tuple(map(np.zeros_like, grads)), 0)
        return Loss(view(value.detach() * factor), grads, count)

    def score(self, weights: Weights, inputs: Sequence[Array], targets: Array) -> EvaluationSums:
        output, labels = self._evaluate(weights, inputs), as_tensor(targets)
        value, factor, count = self._criterion(output, labels, divisor=1)
        total, scores = float(value) * factor if count else 0.0, scores_of(output)
        classed = labels.ndim == 1 and not labels.is_floating_point()
        if not classed or getattr(scores, "ndim", 0) != 2 or scores.shape[1] < 2:
            return EvaluationSums(total, count, None, len(labels))
        right = int((scores.argmax(dim=1) == labels).sum())
        return EvaluationSums(total, count, right, int((labels != IGNORED).sum()))

    def _evaluate(self, weights: Weights, inputs: Sequence[Array]) -> Any:
        tensors = {name: as_tensor(values) for name, values in weights.items()}
        with bound(self._parts.slots, tensors), evaluating(self._module):
            return call(self._module, inputs)

    def check(self, inputs: Sequence[Array], targets: Array, source: str) -> None:
        with taking(inputs, source):
            output = self._evaluate(self.scratch_weights(), inputs)
        if self._criterion.is_default:
            self.classes = scores_of(output).shape[1]

    def verify(
        self, start: Iterable[tuple[str, Array]], cuts: Sequence[Stage], on: CheckSamples
    ) -> None:
        dtypes = {each.name: each.dtype for each in (*self.parameters, *self.state)}
        weights = {name: values.astype(dtypes[name], copy=False) for name, values in start}
        module = self._build()
        if {*map(id, module.modules())} & {*map(id, self._module.modules())}:
            module = copied(module)
        reference = Reference(module, self._criterion, self, on)
        self.mixing = [*reference.compare(weights, cuts), *self.mixing]
        self.warnings = [*self.warnings] + [
            f"the forward pass counts in the attribute {name}, which hetps neither saves nor "
            "advances once for each step; if the result depends on it, make it a buffer"
            for name in reference.counters
        ]
