"""Implements `Model` for a PyTorch module."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from hetps._core.devices import HOST, Array, Device, as_tensor, view
from hetps._core.devices.mapped import LARGE_BYTES
from hetps._core.devices.offload import FileBackedDevice
from hetps._core.errors import InputError
from hetps._core.ranges import split_evenly
from hetps._data.labels import IGNORED
from hetps._data.structure import LABELS
from hetps._formats import references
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
    ModelContext,
    PassContext,
    Stage,
    StageChain,
    Weights,
    state_of,
)
from hetps._model.layout import Parameter
from hetps._model.loss import cross_entropy
from hetps._model.pytorch import pretrained
from hetps._model.pytorch.by_calls import by_calls
from hetps._model.pytorch.calls import Call, has_repeated_block
from hetps._model.pytorch.costs import crossing, layer_sizes
from hetps._model.pytorch.criterion import Calibration, Criterion, scores_of
from hetps._model.pytorch.dense import DenseStage, dense_layers
from hetps._model.pytorch.equivalents import equivalents_of
from hetps._model.pytorch.metric import Metric
from hetps._model.pytorch.module import build, call, cast, copied, evaluating, taking, weight_bytes
from hetps._model.pytorch.probe import Behaviour, calls_of, probe
from hetps._model.pytorch.reference import Reference
from hetps._model.pytorch.stage import (
    TorchStage,
    Traits,
    autocasting,
    bound,
    gradients_of,
    tied_places,
    unpack,
)
from hetps._model.pytorch.units import (
    OUTPUT,
    PartitionedModule,
    disassemble,
    needs_tracing,
    pooling_first,
)

_SHORT_SEQUENCE = 16  # Tokens in the trial passes of a model that is cut by its calls.
_EVALUATED_PARTS = 8


class _Findings(NamedTuple):
    """What the trial passes have shown. With `calls`, no other rank need read all the weights."""

    behaviour: Behaviour
    calibration: Calibration
    calls: list[Call]


class TorchModel(Model):
    """The module that `model.torch` or `model.pretrained` names: built, probed and cut into units.

    Its stages run under autograd, except for plain linear layers, which `dense` runs faster.
    """

    holds_weights = True

    def __init__(
        self,
        settings: ModelConfig,
        seed: int,
        example: Sequence[Array],
        targets: Array,
        context: ModelContext = ModelContext(),  # noqa: B008
        findings: str = "",
    ) -> None:
        self.dtype, self.example = np.dtype(settings.wide), tuple(example)
        self.context, self.autocast = context, settings.autocast
        self._settings, self._seed = settings, seed
        self._torch_dtype: torch.dtype = getattr(torch, settings.wide)
        module, self._caching = self._build()
        self._module, self.longest_sequence = module, pretrained.longest_sequence(module)
        self._criterion = Criterion(settings.loss, self.structure)
        self._metric = Metric(context.metric, self.structure) if context.metric else None
        self._by_calls = bool(findings or settings.pretrained or self.structure.spec)
        if findings:
            found = msgspec.json.decode(findings, type=_Findings)
            self._criterion.calibration, self._parts = found.calibration, self._cut(found.calls)
        else:
            found = self._try_out(targets)
        self.findings = msgspec.json.encode(found).decode() if found.calls else ""
        self.buffer_updates, self.mixing, self.fewest_samples, self._draws = found.behaviour
        parts = self._parts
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
        is_loadable = not settings.init and settings.torch != references.FROM_PYTHON
        if pretrained.has_adapters(module) and is_loadable:
            self.base, self.unsaved = self.frozen, self.unsaved | self.frozen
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

    def _build(self) -> tuple[torch.nn.Module, list[Any]]:
        module = build(self._settings, self._seed, self.example, self.structure)
        if self.context.padding is not None and self._settings.task == "sequence-classification":
            pretrained.set_padding(module, self.context.padding)
        return module, pretrained.set_for_training(module)

    def _try_out(self, targets: Array) -> _Findings:
        """Runs the whole module on some samples, and cuts it into `_parts`."""
        module, criterion, structure = self._module, self._criterion, self.structure
        is_large = weight_bytes(module, self._torch_dtype) > LARGE_BYTES
        room = FileBackedDevice(self.context.swap_folder) if is_large else HOST
        cast(module, self._torch_dtype, room)
        self.check_length(self.example, "the training data")
        *inputs, labels = self._shortened([*self.example, targets])
        behaviour = probe(module, criterion, inputs, labels, structure)
        if criterion.is_own:
            criterion.take_typical(torch.tensor(targets))
        if not self._by_calls:
            try:
                _refuse_tracing_draws(module, behaviour)
                self._parts = disassemble(module, [*map(torch.tensor, inputs)])
            except InputError:
                if not has_repeated_block(module):
                    raise
                self._by_calls = True
        calls = calls_of(module, inputs, structure) if self._by_calls else []
        self._parts = self._cut(calls) if calls else self._parts
        return _Findings(behaviour, criterion.calibration, calls)

    def _cut(self, calls: list[Call]) -> PartitionedModule:
        own = self._criterion.is_own
        return by_calls(self._module, calls, self.structure, self._torch_dtype, own)

    def _shortened(self, arrays: Sequence[Array]) -> list[Array]:
        """The first tokens of a batch of text, which are enough to try a large model on."""
        is_text = self.structure.is_one_dict and pretrained.is_hugging_face(self._module)
        if not is_text or any(each.ndim > 2 or each.dtype.kind == "f" for each in arrays):
            return list(arrays)
        mask = self.structure.keyword("attention_mask", arrays[: len(self.example)])
        if self._settings.task in ("sequence-classification", None) and arrays[-1].ndim == 1:
            return list(arrays)  # The class may be read off the last token.
        if mask is not None and not mask[:, 0].all():  # Padded on the left.
            return list(arrays)
        return [a[:, :_SHORT_SEQUENCE].copy() if a.ndim == 2 else a for a in arrays]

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
        Each layer that reads a frozen one has it too, so that it never crosses a cut.
        """
        shared = self.frozen.intersection(self._parts.units[index].reads)
        return tuple(
            Parameter(name, tuple(tensor.shape), self._dtype_of(tensor))
            for name, tensor in self._parts.tensors.items()
            if (self._defined[name] == index or name in shared)
            and (name in self.layers_using) == trained
        )

    def _dtype_of(self, tensor: torch.Tensor) -> np.dtype[Any]:
        is_cast = tensor.is_floating_point() and isinstance(tensor, torch.nn.Parameter)
        return self.dtype if is_cast else view(tensor).dtype

    def initial(self, parameter: Parameter) -> Array:
        return view(self._parts.tensors[parameter.name]).astype(parameter.dtype, copy=False)

    def glimpse(self, parameter: Parameter) -> Array:
        return view(self._parts.tensors[parameter.name]).flat[:16].astype(parameter.dtype)

    def release(self) -> None:
        for tensor in self._module.parameters():
            tensor.data = tensor.new_empty(()).expand(tensor.shape)

    def sizes(self) -> list[LayerCost]:
        # The fewest samples of a model that is cut by its calls, since it may be large.
        example = [each[: self.fewest_samples if self._by_calls else None] for each in self.example]
        return layer_sizes(self, self._stage, self.scratch_weights(), example)

    def _equivalents(self) -> list[EquivalentLayer | None]:
        if self._by_calls or self._settings.autocast:
            return [None] * len(self.layers)
        later = crossing(self, self._stage, self.scratch_weights(), self.example)
        return list(equivalents_of(self._parts.units, [Activations(tuple(self.example)), *later]))

    def tied_places(self, outline: str) -> Sequence[tuple[int, int]]:
        return tied_places(outline, self.layers_using)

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
        crosses = (n for n, end in self._last_read.items() if self._defined[n] < layers.stop <= end)
        traits = Traits(
            self._parts.run,
            self._parts.tensors,
            self.buffer_updates,
            self._draws,
            self.half_dtype and getattr(torch, self.half_dtype.name),
            self._autocast_dtype,
            self.is_large,
        )
        return TorchStage(
            pooling_first({index: self._parts.units[index] for index in layers}),
            [parameter.name for layer in mine for parameter in layer.parameters],
            [part.name for part in state_of(mine)],
            [name for name in crosses if name not in self.frozen],
            split,
            traits,
        )

    @property
    def _autocast_dtype(self) -> torch.dtype | None:
        return getattr(torch, self.autocast) if self.autocast else None

    def loss(
        self, outputs: Activations, targets: Array, divisor: float, scale: float = 1.0
    ) -> Loss:
        if self._criterion.is_default and len(self.layers) - 1 in self._dense:
            # The output is one plain matrix, so autograd's overhead can be saved here too.
            numbers = targets.astype(np.int64)
            return cross_entropy(outputs.arrays[0], numbers, divisor / scale, self.ignores_labels)
        labels = as_tensor(targets)
        with torch.enable_grad(), autocasting(labels.device, self._autocast_dtype):
            values, leaves = unpack(outputs, [OUTPUT])
            output = self._parts.shape_output(values[OUTPUT])
            value, factor, count = self._criterion(output, labels, divisor, self.ignores_labels)
        seed = view(torch.full_like(value, factor / (divisor / scale)))
        grads = gradients_of([value] * value.requires_grad, (seed,) * value.requires_grad, leaves)
        if not count:  # Its mean is NaN, and its gradient may be.
            return Loss(np.zeros_like(seed), tuple(map(np.zeros_like, grads)), 0)
        return Loss(view(value.detach() * factor), grads, count)

    def score(self, weights: Weights, inputs: Sequence[Array], targets: Array) -> EvaluationSums:
        labels = as_tensor(targets)
        with autocasting(labels.device, self._autocast_dtype):
            output = self._evaluate(weights, inputs)
            value, factor, count = self._criterion(output, labels, divisor=1)
        total, scores = float(value) * factor if count else 0.0, scores_of(output)
        metrics = self._metric(output, labels) if self._metric else {}
        has_labels = not self.structure.has_nested_targets and (
            not self.structure.is_one_dict or self.structure.keyword(LABELS, inputs) is not None
        )
        classed = has_labels and labels.ndim == 1 and not labels.is_floating_point()
        if not classed or getattr(scores, "ndim", 0) != 2 or scores.shape[1] < 2:
            return EvaluationSums(total, count, None, len(labels), metrics)
        right = int((scores.argmax(dim=1) == labels).sum())
        return EvaluationSums(total, count, right, int((labels != IGNORED).sum()), metrics)

    def _evaluate(self, weights: Weights, inputs: Sequence[Array]) -> Any:
        with evaluating(self._module):
            if self._by_calls and self.is_large:  # So that a GPU needs only a part at a time.
                values = Activations(tuple(inputs))
                for part in split_evenly(len(self.layers), min(_EVALUATED_PARTS, len(self.layers))):
                    with self.at_full_precision():
                        stage = self._stage(range(part.start, part.stop))
                    values = stage.forward(weights, values, PassContext())[0]
                return self._parts.shape_output(unpack(values, [OUTPUT])[0][OUTPUT])
            with bound(self._parts.slots, {n: as_tensor(each) for n, each in weights.items()}):
                return call(self._module, inputs, self.structure)

    def export(self, weights: Weights, classes: Sequence[str], folder: Path) -> bool:
        if not pretrained.is_hugging_face(self._module):
            return False
        known = self._parts.tensors
        tensors = {
            name: as_tensor(weights[name]) if name in weights else known[name] for name in known
        }
        with bound(self._parts.slots, tensors):
            pretrained.save(self._module, folder, classes, self._caching)
        return True

    def check(self, inputs: Sequence[Array], targets: Array, source: str) -> None:
        self.check_length(inputs, source)
        *short, labels = self._shortened([*inputs, targets])
        with taking(inputs, source):
            output = self._evaluate(self.scratch_weights(), short)
        if self._metric:
            self._metric(output, as_tensor(labels))
        if self._criterion.is_default:
            self.classes = scores_of(output).shape[1]
        elif self._criterion.is_own and self._settings.classifies:
            self.classes = scores_of(output).shape[1] if targets.dtype.kind != "f" else None

    def verify(
        self,
        start: Iterable[tuple[str, Array]],
        cuts: Sequence[Stage],
        on: CheckSamples,
        room: Device,
    ) -> None:
        dtypes = {each.name: each.dtype for each in (*self.parameters, *self.state)}
        weights = {name: values.astype(dtypes[name], copy=False) for name, values in start}
        module, _ = self._build()
        if {*map(id, module.modules())} & {*map(id, self._module.modules())}:
            module = copied(module)
        *inputs, targets = self._shortened([*on.inputs, on.targets])
        samples = CheckSamples(inputs, targets, on.pieces)
        reference = Reference(module, self._criterion, self, samples, room)
        self.mixing = [*reference.compare(weights, cuts), *self.mixing]
        self.warnings = [*self.warnings] + [
            f"the forward pass counts in the attribute {name}, which hetps neither saves nor "
            "advances once for each step; if the result depends on it, make it a buffer"
            for name in reference.counters
        ]


def _refuse_tracing_draws(module: torch.nn.Module, behaviour: Behaviour) -> None:
    if behaviour.draws_outside_pytorch and needs_tracing(module):
        raise InputError(
            "model.torch: the forward pass draws from Python's or NumPy's random numbers, of "
            "which tracing would keep one draw for good. Draw with PyTorch, or wrap the model "
            "or its parts in a Sequential, which needs no tracing."
        )
