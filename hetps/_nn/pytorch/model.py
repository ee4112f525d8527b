"""What the runtime sees of a PyTorch module."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch

from hetps._costs import Size
from hetps._devices import Array, as_tensor, view
from hetps._errors import InputError
from hetps._job import references, spec
from hetps._layout import Parameter
from hetps._nn.loss import cross_entropy
from hetps._nn.model import Chain, Context, Errors, Layer, Model, Stage, Twin, Values, Weights
from hetps._nn.pytorch.dense import DenseStage, dense_layers
from hetps._nn.pytorch.sizes import crossing, layer_sizes
from hetps._nn.pytorch.stage import TorchStage, bound, gradients_of, unpack
from hetps._nn.pytorch.twins import twins_of
from hetps._nn.pytorch.units import OUTPUT, disassemble

_TOLERANCE = {"float32": 1e-2, "float64": 1e-6}


class TorchModel(Model):
    holds_weights = True

    def __init__(self, settings: spec.Model, seed: int, example: Sequence[Array]) -> None:
        self.dtype, self.example = np.dtype(settings.wide), tuple(example)
        self._module = module = _build(settings.torch or "", seed).to(getattr(torch, settings.wide))
        self._own_loss = references.load(settings.loss, "model.loss") if settings.loss else None
        self._program = program = disassemble(module.train(), [*map(torch.tensor, example)])

        saved = module.state_dict(keep_vars=True)
        names = {id(tensor): name for name, tensor in program.tensors.items()}
        known = {key: names[id(each)] for key, each in saved.items() if id(each) in names}
        self.aliases = {key: name for key, name in known.items() if key != name}
        self.unsaved = frozenset(program.tensors.keys() - saved.keys())
        self.frozen = frozenset(
            name
            for name, tensor in program.tensors.items()
            if isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
        )
        self._born, self._last_read = self._lifetimes()
        self.reach = {
            name: range(self._born[name], last + 1)
            for name, last in self._last_read.items()
            if name in program.tensors and program.tensors[name].requires_grad
        }
        self.layers = [
            Layer(unit.name, unit.label, self._owned(index, True), self._owned(index, False))
            for index, unit in enumerate(program.units)
        ]
        if not self.parameters:
            raise InputError("model.torch: the model has no parameter that needs a gradient.")
        # The first backward pass imports much of PyTorch, which is no part of training's time.
        torch.autograd.backward(torch.ones(1, requires_grad=True).clone(), torch.ones(1))

    def _lifetimes(self) -> tuple[dict[str, int], dict[str, int]]:
        """For each value, the first layer that has it, and the last that reads it."""
        units, tensors = self._program.units, self._program.tensors
        born: dict[str, int] = {}
        last_read = {OUTPUT: len(units)}
        for index, unit in enumerate(units):
            for name in unit.reads:
                born.setdefault(name, index if name in tensors else -1)
                last_read[name] = index
            born |= dict.fromkeys(unit.writes, index)
        return dict.fromkeys(tensors, 0) | born, last_read

    def _owned(self, index: int, trained: bool) -> tuple[Parameter, ...]:
        """A parameter that nothing reads stays as it is, as it does under torch.optim."""
        return tuple(
            Parameter(name, tuple(tensor.shape), view(tensor).dtype)
            for name, tensor in self._program.tensors.items()
            if self._born[name] == index and (name in self.reach) == trained
        )

    def initial(self, parameter: Parameter) -> Array:
        return view(self._program.tensors[parameter.name])

    def release(self) -> None:
        for tensor in self._module.parameters():
            tensor.data = tensor.new_empty(0)

    def sizes(self) -> list[Size]:
        return layer_sizes(self, self._stage, self.scratch_weights())

    def _twins(self) -> list[Twin | None]:
        values = [Values(tuple(self.example)), *crossing(self, self._stage, self.scratch_weights())]
        return list(twins_of(self._program.units, values))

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
        return Chain(stages) if stages[1:] else stages[0]

    @cached_property
    def _dense(self) -> dict[int, Twin]:
        units = self._program.units
        has_linear = any(type(unit.module) is torch.nn.Linear for unit in units)
        return dense_layers(units, self.twins) if has_linear else {}

    def _stage(self, layers: range, split: bool = False) -> Stage:
        mine = [self.layers[index] for index in layers]
        return TorchStage(
            {index: self._program.units[index] for index in layers},
            [parameter.name for layer in mine for parameter in layer.parameters],
            [part.name for layer in mine for part in layer.state],
            [
                name
                for name, end in self._last_read.items()
                if self._born[name] < layers.stop <= end
            ],
            self._program.tensors,
            split,
            self.narrow and getattr(torch, self.narrow.name),
        )

    def loss(self, outputs: Values, targets: Array, divisor: float) -> tuple[Array, Errors]:
        if not self._own_loss and len(self.layers) - 1 in self._dense:
            total, error = cross_entropy(outputs.arrays[0], targets.astype(np.int64), divisor)
            return total, (error,)
        with torch.enable_grad():
            values, leaves = unpack(outputs, [OUTPUT])
            mean = self._mean_loss(self._program.shape_output(values[OUTPUT]), targets)
        weight = torch.full_like(mean, len(targets) / divisor)
        return view(mean.detach() * len(targets)), gradients_of([mean], [weight], leaves)

    def _mean_loss(self, output: Any, targets: Array) -> torch.Tensor:
        if not self._own_loss:
            return torch.nn.functional.cross_entropy(_scores(output), as_tensor(targets).long())
        mean = self._own_loss(output, as_tensor(targets))
        if not isinstance(mean, torch.Tensor) or mean.ndim:
            raise InputError(
                "model.loss must return the mean over the samples, as a scalar tensor."
            )
        return mean

    def score(
        self, weights: Weights, inputs: Sequence[Array], targets: Array
    ) -> tuple[float, int | None]:
        output = self._evaluate(weights, inputs)
        total = float(self._mean_loss(output, targets)) * len(targets)
        scores, labels = _scores(output), as_tensor(targets)
        classed = labels.ndim == 1 and not labels.is_floating_point()
        if not classed or getattr(scores, "ndim", 0) != 2 or scores.shape[1] < 2:
            return total, None
        return total, int((scores.argmax(dim=1) == labels).sum())

    def _evaluate(self, weights: Weights, inputs: Sequence[Array]) -> Any:
        tensors = {name: as_tensor(values) for name, values in weights.items()}
        try:
            with torch.no_grad(), bound(self._program.slots, tensors):
                self._module.eval()
                return self._call(inputs)
        finally:
            self._module.train()

    def _call(self, inputs: Sequence[Array]) -> Any:
        tensors = tuple(as_tensor(array).clone() for array in inputs)
        chained = type(self._module).forward is torch.nn.Sequential.forward
        return self._module(tensors) if chained and len(tensors) > 1 else self._module(*tensors)

    def check(self, inputs: Sequence[Array], targets: Array, source: str) -> None:
        try:
            scores = _scores(self._evaluate(self.scratch_weights(), inputs))
        except (RuntimeError, IndexError) as error:
            shapes = ", ".join(f"{array.dtype} {array.shape[1:]}" for array in inputs)
            raise InputError(
                f"the model cannot take {source}, with samples of {shapes}. "
                f"{references.explain(error)}"
            ) from None
        if not self._own_loss:
            if getattr(scores, "ndim", 0) != 2 or targets.ndim != 1:
                raise InputError(
                    "the default loss needs one row of class scores and one class number per "
                    "sample; name a function for yours in model.loss."
                )
            self.classes = scores.shape[1]

    def check_cuts(self, stage: Stage, inputs: Sequence[Array], targets: Array) -> None:
        weights = self.scratch_weights()
        torch.manual_seed(0)
        outputs, tape = stage.forward(weights, Values(tuple(inputs)), Context(()))
        cut = {each.name: np.empty(each.shape, each.dtype) for each in self.parameters}
        errors = self.loss(outputs, targets, len(targets))[1]
        stage.backward(tape, errors, lambda fill: fill(cut), Context(()))

        tensors = {name: as_tensor(values) for name, values in self.scratch_weights().items()}
        leaves = [tensors[name].requires_grad_() for name in cut]
        torch.manual_seed(0)
        with bound(self._program.slots, tensors):
            mean = self._mean_loss(self._call(inputs), targets)
            whole = gradients_of([mean], [torch.ones_like(mean)], leaves)
        allowed = _TOLERANCE[self.dtype.name] * max(np.abs(g).max(initial=0) for g in whole)
        for (name, ours), theirs in zip(cut.items(), whole, strict=True):
            if np.abs(ours - theirs).max(initial=0) > allowed:
                raise InputError(
                    f"model.torch: cut into stages, the model gives {name} another gradient than "
                    "it does whole. Tracing loses a custom backward pass, and a cut parts a tensor "
                    "from its views; wrap such layers in a Sequential, or cut elsewhere."
                )


def _scores(output: Any) -> Any:
    """Of a model that returns several things, its logits, or else the first."""
    if isinstance(output, Mapping):
        return output.get("logits", next(iter(output.values()), None))
    return output[0] if isinstance(output, tuple | list) and output else output


def _build(reference: str, seed: int) -> torch.nn.Module:
    function: Callable[[], Any] = references.load(reference, "model.torch")
    torch.manual_seed(seed % 2**64)
    if not isinstance(module := function(), torch.nn.Module):
        code = getattr(function, "__code__", None)
        where = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        raise InputError(
            f"model.torch: {reference.rpartition(':')[2]}(){where} returned "
            f"{type(module).__name__}; it must return a torch.nn.Module."
        )
    return module.cpu()
