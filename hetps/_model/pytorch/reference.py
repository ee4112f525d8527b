"""The start-up check: a training step on hetps's stages, against one on an untouched module.

Both sides take the same real samples. The module takes them at once, and the stages in
micro-batches if the job cuts its rounds. The loss, the buffers and the gradients must agree, and so
must which parameters have none. Gradients stand in for the stepped weights, in which Adam would
hide an error of scale and blow up one of rounding.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hetps._core.devices import HOST, Array, Device, as_tensor, view
from hetps._core.devices.host import cache_blocks
from hetps._core.errors import HetpsError, InputError
from hetps._core.processes import release_freed_memory
from hetps._core.seeding import seed_everything
from hetps._formats.references import explain
from hetps._model.gradients import GradientAccumulator
from hetps._model.interface import Activations, CheckSamples, Model, PassContext, Stage
from hetps._model.layout import Block, make_blocks
from hetps._model.pytorch.criterion import RETURN_THE_PAIR, Criterion, tensors_in
from hetps._model.pytorch.module import call, tensors_of
from hetps._model.pytorch.probe import label

_TOLERANCE = {"float32": 1e-2, "float64": 1e-6}
_STEP = 1e-2
"""How far the weights move between two compared steps."""


class _Result(NamedTuple):
    """The loss, gradients and buffers after one training step."""

    loss: float
    gradients: Mapping[str, Array]
    buffers: Mapping[str, Array]


class Reference:
    """A second instance of the user's module, which hetps has neither traced nor cut."""

    def __init__(
        self,
        module: nn.Module,
        criterion: Criterion,
        model: Model,
        samples: CheckSamples,
        room: Device,
    ) -> None:
        self._module, self._criterion, self._model = module, criterion, model
        self._samples, self._room = samples, room
        self._tolerance = _TOLERANCE[model.dtype.name]
        self._attributes: list[str] = []
        """The plain attributes that the last forward pass changed."""
        self._spared_gradients: set[torch.Tensor] = set()
        for parameter in module.parameters() if room is not HOST else ():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._spare_gradient)  # type: ignore[no-untyped-call]

    def compare(self, start: dict[str, Array], cuts: Sequence[Stage]) -> list[str]:
        """Raises if `cuts` differ from the module. Returns the layers that mix samples."""
        mixing, plain = self._compare(start, cuts)
        # A layer that starts at zero hides those before it, and state shows only the second time.
        if self._attributes or not all(each.any() for each in plain.gradients.values()):
            for name, gradient in plain.gradients.items():
                rate = _STEP / (np.abs(gradient).max(initial=0) or 1)
                start[name] = self._spared(start[name] - rate * gradient)
            start |= {name: plain.buffers[name] for name in plain.buffers.keys() & start.keys()}
            del plain
            mixing += self._compare(start, cuts)[0]
        return mixing

    def _spared(self, values: Array) -> Array:
        return values if self._room is HOST else self._room.leased_copy(values)

    def _spare_gradient(self, parameter: torch.Tensor) -> None:
        if parameter.grad is not None and parameter not in self._spared_gradients:
            parameter.grad = as_tensor(self._spared(view(parameter.grad.to_dense())))
            self._spared_gradients.add(parameter)
            release_freed_memory()  # Or the heap would fragment until it had room for them all.

    @property
    def counters(self) -> list[str]:
        """The names of the integer attributes that change with every pass."""
        paths = (name.rpartition(".") for name in self._attributes)
        return [
            name
            for name, (path, _, key) in zip(self._attributes, paths, strict=True)
            if type(getattr(self._module.get_submodule(path), key)) is int
        ]

    def _compare(
        self, start: Mapping[str, Array], cuts: Sequence[Stage]
    ) -> tuple[list[str], _Result]:
        whole, mixing = self._plain(start, [slice(None)]), list[str]()
        for stage in cuts:
            ours = self._staged(start, stage)
            if self._difference(ours, whole):
                mixing = self._explain(start, ours, whole)
        return mixing, whole

    def _explain(self, start: Mapping[str, Array], ours: _Result, whole: _Result) -> list[str]:
        """Finds out whether cutting the model or cutting the batch caused a difference.

        Returns the layers that mix samples if they are the cause, and raises otherwise.
        """
        pieces, attributes = self._samples.pieces, self._attributes
        in_pieces = self._plain(start, pieces) if pieces[1:] else whole
        if difference := self._difference(ours, in_pieces):
            raise InputError(
                f"model.torch: cut into stages, the model gives {difference} than it does whole. "
                + (
                    f"Its forward pass changes the attribute {attributes[0]}; make that a buffer."
                    if attributes
                    else "Tracing loses a custom backward pass, and a cut parts a tensor from its "
                    "views and a buffer from later changes; wrap such layers in a Sequential, or "
                    "cut elsewhere."
                )
            )
        if mixing := self._first_to_mix(start) or self._model.mixing:
            return [*mixing]
        raise InputError(
            f"the loss depends on how a minibatch is cut: in two parts, the same samples give "
            f"{self._difference(in_pieces, whole)} than together. {RETURN_THE_PAIR}"
        )

    def _plain(self, start: Mapping[str, Array], pieces: Sequence[slice]) -> _Result:
        """One step of the untouched module, accumulated over the micro-batches in `pieces`."""
        inputs, targets, _ = self._samples
        once = [n for n, update in self._model.buffer_updates.items() if update == "per minibatch"]
        before, total, count = _attributes(self._module), 0.0, 0.0
        self._module.zero_grad()
        self._spared_gradients.clear()
        self._load(start)
        for piece in pieces:
            self._load({name: start[name] for name in once})
            with _deterministic(), torch.enable_grad():
                output = call(self._module, [each[piece] for each in inputs], self._model.structure)
                term = self._criterion(output, torch.tensor(targets[piece]), len(targets))
                if term.value.requires_grad:
                    (term.value * term.factor).backward()  # type: ignore[no-untyped-call]
            total += term.value.item() * term.factor if term.counted else 0
            count += term.counted
        after = _attributes(self._module)
        self._attributes = [n for n, (_, mark) in after.items() if before.get(n, (0, 0))[1] != mark]
        gradients = {
            name: view(parameter.grad.to_dense().div_(count or 1).resolve_conj())
            for name, parameter in self._module.named_parameters()
            if parameter.grad is not None
        }
        saved = self._module.state_dict().keys() | start.keys()
        buffers = {n: view(each.clone()) for n, each in self._module.named_buffers() if n in saved}
        return _Result(total / (count or 1), gradients, buffers)

    def _load(self, values: Mapping[str, Array]) -> None:
        for name, tensor in tensors_of(self._module).items():
            if name in values:
                trained = isinstance(tensor, nn.Parameter)  # No pass changes those.
                tensor.data = (torch.from_numpy if trained else torch.tensor)(values[name])

    def _staged(self, start: Mapping[str, Array], stage: Stage) -> _Result:
        """One step of hetps's stages."""
        model, (inputs, targets, pieces) = self._model, self._samples
        state = {p.name: start[p.name].copy() for p in model.state if p.name not in model.frozen}
        blocks: list[Block] = make_blocks(model.parameters)
        sums, total = GradientAccumulator(Device() if self._room is HOST else self._room), 0.0
        for number, piece in enumerate(pieces):
            given = Activations(tuple(x[piece] for x in inputs))
            context = PassContext((), microbatch=number, microbatches=len(pieces))
            with _deterministic(), _as_stages(), sums.adding(blocks) as emit:
                outputs, saved = stage.forward({**start, **state}, given, context)
                loss = model.loss(outputs, targets[piece], len(targets))
                stage.backward(saved, loss.grads, emit, context)
            total, sums.counts[number] = total + float(loss.total), loss.counted
        gradients: dict[str, Array] = {}
        for block in blocks:
            flat = sums.total(block)
            flat *= len(targets) / (sums.count or 1)
            unused = sums.unused(block)
            gradients |= {n: each for n, each in block.views(flat).items() if n not in unused}
        return _Result(total / (sums.count or 1), gradients, state)

    def _difference(self, ours: _Result, theirs: _Result) -> str | None:
        """The first difference between two results, in words, or None if they agree."""
        if not math.isfinite(theirs.loss):  # The run will say so.
            return None
        for name, values in theirs.buffers.items():
            if name not in ours.buffers or not self._close(ours.buffers[name], values):
                return f"the buffer {name} another value"
        sizes = [float(np.linalg.norm(each)) for each in theirs.gradients.values()]
        floor = max(sizes, default=0) / 100  # A gradient that should be zero is all rounding.
        for name in {**theirs.gradients, **ours.gradients}:
            both = name in ours.gradients and name in theirs.gradients
            if not both or not self._close(ours.gradients[name], theirs.gradients[name], floor):
                return f"{name} another gradient"
        same = self._close(np.array(ours.loss), np.array(theirs.loss), floor)
        return None if same else "another loss"

    def _close(self, ours: Array, theirs: Array, floor: float = 0) -> bool:
        if ours.shape != theirs.shape or theirs.dtype.kind not in "fc":
            return np.array_equal(ours, theirs)
        if not math.isfinite(size := float(np.linalg.norm(theirs))):
            ours, theirs = (np.nan_to_num(each, posinf=0, neginf=0) for each in (ours, theirs))
            size = float(np.linalg.norm(theirs))
        ours, theirs = ours.reshape(-1), theirs.reshape(-1)
        errors = (np.linalg.norm(ours[part] - theirs[part]) for part in cache_blocks(theirs))
        return math.hypot(*errors) <= self._tolerance * (size + floor)

    def _first_to_mix(self, start: Mapping[str, Array]) -> list[str]:
        """The first layer whose output for a sample depends on the rest of the batch."""
        piece, rows = self._samples.pieces[-1], len(self._samples.targets)
        together, apart = self._outputs(start, slice(None)), self._outputs(start, piece)
        for name, tensors in together.items():
            for whole, part in zip(tensors, apart.get(name, ()), strict=False):
                by_sample = whole.shape[:1] == (rows,) and whole[piece].shape == part.shape
                if by_sample and not self._close(part, whole[piece]):
                    return [name]
        return []

    def _outputs(self, start: Mapping[str, Array], piece: slice) -> dict[str, list[Array]]:
        """Each layer's outputs from its first call, in the order in which the calls return."""
        outputs: dict[str, list[Array]] = {}

        def recorder(name: str) -> Callable[..., None]:
            def record(layer: nn.Module, inputs: object, output: object) -> None:
                dense = (each for each in tensors_in(output) if each.layout == torch.strided)
                outputs.setdefault(name, [view(each.clone()) for each in dense])

            return record

        self._load(start)
        with ExitStack() as hooks, _deterministic(), torch.no_grad():
            for path, layer in self._module.named_modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_hook(recorder(label(path, layer))))
            inputs = [array[piece] for array in self._samples.inputs]
            call(self._module, inputs, self._model.structure)
        return outputs


def _attributes(module: nn.Module) -> dict[str, tuple[object, object]]:
    """The layers' plain numbers and tensors, each with a mark that changes when it does."""
    return {
        f"{path}.{key}".lstrip("."): (
            value,  # Kept alive, so that its id is not reused.
            (id(value), value._version) if isinstance(value, torch.Tensor) else repr(value),
        )
        for path, layer in module.named_modules()
        for key, value in vars(layer).items()
        if isinstance(value, int | float | torch.Tensor)
    }


@contextmanager
def _as_stages() -> Iterator[None]:
    """Blames any failure on the cuts, since the whole module has just run on the same samples."""
    try:
        yield
    except HetpsError:
        raise
    except Exception as error:
        raise InputError(
            f"model.torch: the model runs whole, but not cut into stages. {explain(error)}\n"
            "Let layers pass on only tensors, numbers, tuples, lists and dicts, and keep their "
            "state in buffers."
        ) from None


@contextmanager
def _deterministic() -> Iterator[None]:
    seed_everything(0)
    with _ConstantNoise():  # type: ignore[no-untyped-call]
        yield


class _ConstantNoise(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Replaces noise by constants, so that a sample fares the same in any batch."""

    supports_higher_order_operators = True
    _DRAWS = ("rand", "rand_like", "randn", "randn_like", "uniform", "normal", "exponential")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0].rstrip("_")
        result = func(*args, **(kwargs or {}))
        if name == "bernoulli" or name in self._DRAWS:
            result.fill_(1 if name == "bernoulli" else 0.618)
        return result
