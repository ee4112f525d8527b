"""Runs consecutive units under autograd, on weights and activations that hetps owns."""

import json
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

from hetps._core.devices import Array, as_tensor, view
from hetps._core.errors import HetpsError, InputError
from hetps._core.seeding import seed_everything
from hetps._model.gradients import deposit
from hetps._model.interface import (
    Activations,
    Emit,
    Gradients,
    Kept,
    PassContext,
    Weights,
    is_absent,
)
from hetps._model.pytorch.module import graph_of
from hetps._model.pytorch.units import DEVICE, Named, Progress, Run, Slot, Unit, input_name

Tensors = list[torch.Tensor]


def pack(values: Named, where: str) -> tuple[Activations, Tensors]:
    """Flattens named values to cross a cut. Also returns the tensors that need a gradient."""
    tensors: Tensors = []

    def outline(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return {"tensor": value.requires_grad}
        if type(value) in (tuple, torch.Size):
            return {"tuple": [*map(outline, value)]}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {"dict": {key: outline(item) for key, item in value.items()}}
        if isinstance(value, list):
            return [*map(outline, value)]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise InputError(
            f"a {type(value).__name__} cannot leave {where}: only tensors, numbers, text, tuples, "
            "lists and dicts can. Pass one of those, or cut elsewhere."
        )

    text = json.dumps(outline(values))
    arrays = tuple(_array(tensor) for tensor in tensors)
    return Activations(arrays, text), [tensor for tensor in tensors if tensor.requires_grad]


def unpack(values: Activations, weights: Iterable[str] = ()) -> tuple[Named, Tensors]:
    """The inverse of `pack`. All but `weights` are copied, since a layer may work in place."""
    arrays, leaves = iter(values.arrays), []

    def build(outline: Any, copy: bool) -> Any:
        if isinstance(outline, list):
            return [build(item, copy) for item in outline]
        if not isinstance(outline, dict):
            return outline
        if "tuple" in outline:
            return tuple(build(outline["tuple"], copy))
        if "dict" in outline:
            return {key: build(item, copy) for key, item in outline["dict"].items()}
        tensor = as_tensor(next(arrays))
        if outline["tensor"]:
            leaves.append(tensor.requires_grad_())
        return tensor.clone() if copy else tensor

    if not values.outline:
        return {input_name(n): as_tensor(array).clone() for n, array in enumerate(arrays)}, []
    outlines = json.loads(values.outline)["dict"]
    return {name: build(each, name not in weights) for name, each in outlines.items()}, leaves


def tied_places(outline: str, weights: Container[str]) -> list[tuple[int, int]]:
    """The index of each of `weights` among a cut's arrays, and among those that need gradients."""
    places, arrays, grads = [], 0, 0
    for name, form in json.loads(outline)["dict"].items() if outline else ():
        needs = re.findall(r'{"tensor": (true|false)}', json.dumps(form))
        places += [(arrays, grads)] * (name in weights and needs == ["true"])
        arrays, grads = arrays + len(needs), grads + needs.count("true")
    return places


def gradients_of(
    outputs: Tensors, grads: Gradients, leaves: Tensors, only: bool = False
) -> Gradients:
    """Backpropagates `grads` from `outputs`, and returns the gradients of `leaves`.

    With `only`, nothing else is differentiated, and the graph is kept for another pass.
    """
    given = [(y, as_tensor(e)) for y, e in zip(outputs, grads, strict=True) if not is_absent(e)]
    if given and leaves:
        # Not autograd.grad, within which a reentrant checkpoint cannot run its own backward pass.
        ends, seeds = zip(*given, strict=True)
        torch.autograd.backward(ends, seeds, retain_graph=only, inputs=leaves if only else None)
    found = [
        each.new_empty(0, dtype=torch.bool) if each.grad is None else each.grad for each in leaves
    ]
    for leaf in leaves:
        leaf.grad = None
    return tuple(_array(each.to_dense()) for each in found)


def _array(tensor: torch.Tensor) -> Array:
    return view(tensor.detach().resolve_conj().resolve_neg().contiguous())


@contextmanager
def bound(slots: Sequence[Slot], values: Named) -> Iterator[None]:
    """A context in which `values` replace the modules' own parameters and buffers."""
    originals = [held[key] for _, held, key in slots]
    try:
        for name, held, key in slots:
            held[key] = values[name]
        yield
    finally:
        for (_, held, key), original in zip(slots, originals, strict=True):
            held[key] = original


class Traits(NamedTuple):
    """What all stages of one model have in common."""

    run: Run
    every_weight: Iterable[str]
    changing: Container[str]
    """The buffers that a pass changes."""
    seeds_everything: bool
    """Whether to seed Python's and NumPy's generators too, for each unit."""
    half_dtype: torch.dtype | None
    autocast: torch.dtype | None
    is_large: bool
    """Whether each gradient must go to its buffer at once, so that they are not held twice."""


def autocasting(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


class TorchStage:
    """A stage of units, whose backward pass is autograd's."""

    def __init__(
        self,
        units: dict[int, Unit],
        trained: list[str],
        state: list[str],
        leaving: list[str],
        split: bool,
        traits: Traits,
    ) -> None:
        """`trained` and `state` name the weights that these units own.

        `leaving` names the values that later stages read. `split` defers the parameters' gradients.
        """
        self._units, self._trained, self._state, self._leaving = units, trained, state, leaving
        self._traits, self._split, every_weight = traits, split, traits.every_weight
        self._slots = [slot for unit in units.values() for slot in unit.slots]
        last_use = {name: n for n, unit in units.items() for name in (*unit.reads, *unit.writes)}
        needed = {*leaving, *every_weight}
        self._spent = defaultdict(list)
        """After each unit, the values that only autograd may still need."""
        for name in last_use.keys() - needed:
            self._spent[last_use[name]].append(name)
        self._place = f"layer {max(units)} ({units[max(units)].name})"

    def forward(
        self, weights: Weights, inputs: Activations, context: PassContext
    ) -> tuple[Activations, Any]:
        with torch.set_grad_enabled(context.stream is not None), _saving_through(context.keep):
            values, sources = unpack(inputs, self._traits.every_weight)
            parameters = [as_tensor(weights[name]).requires_grad_() for name in self._trained]
            values |= zip(self._trained, parameters, strict=True)
            state = {name: as_tensor(weights[name]) for name in self._state}
            # Autograd may keep a buffer that the layer then replaces, so that one is a copy.
            values |= {
                n: v.clone() if n in self._traits.changing else v.detach() for n, v in state.items()
            }
            device = as_tensor(inputs.arrays[0]).device if inputs.arrays else torch.device("cpu")
            values[DEVICE] = device
            seed = partial(self._seed, _generator(device), context)
            with bound(self._slots, values), autocasting(device, self._traits.autocast):
                finish = partial(self._finish, values, context)
                self._traits.run(self._units, values, Progress(seed, finish))
                tensors = self._store({name: values[name] for name in state}, state)
            outputs, results = pack({name: values[name] for name in self._leaving}, self._place)
        return outputs, (sources, parameters, results, tensors, state)

    def _seed(self, generator: torch.Generator, context: PassContext, index: int) -> None:
        if context.stream:
            seed = hash((*context.stream, index))
            if self._traits.seeds_everything:
                seed_everything(seed)
            generator.manual_seed(seed)

    def _finish(self, values: Named, context: PassContext, index: int) -> None:
        if self._traits.half_dtype:
            self._round(self._units[index], values, self._traits.half_dtype)
        for name in self._spent[index]:
            values.pop(name, None)
        context.poll()

    def _store(self, tensors: Named, state: Named) -> Named:
        """Copies the buffers to `state`. Returns the tensors that the layers now hold."""
        tensors = tensors | {name: held[key] for name, held, key in self._slots}
        for name, buffer in state.items():
            _copy(name, tensors[name], buffer)
        return tensors

    def _round(self, unit: Unit, values: Named, half_dtype: torch.dtype) -> None:
        """Rounds a unit's outputs and their gradients to 16 bits.

        It works in place, so that a layer that has saved its output still shares it with the next.
        """
        weights = (values[name] for name in unit.reads if name in self._traits.every_weight)
        theirs = {weight.untyped_storage().data_ptr() for weight in weights}
        for tensor in tree_leaves([values.get(name) for name in unit.writes]):
            computed = isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None
            if computed and tensor.dtype == torch.float32 and all(tensor.stride()):
                if tensor.untyped_storage().data_ptr() not in theirs:
                    tensor.data.copy_(tensor.data.to(half_dtype))
                tensor.register_hook(lambda grad: grad.to(half_dtype).float())

    def backward(self, saved: Any, grads: Gradients, emit: Emit, context: PassContext) -> Gradients:
        sources, parameters, results, tensors, state = saved
        # A function written in Python may run a backward pass of its own. That cannot be split,
        # and may add to a gradient that seemed complete.
        nests = (isinstance(node, BackwardCFunction) for node in graph_of(results))
        is_plain = (self._split or context.overlaps or self._traits.is_large) and not any(nests)
        if not (split := is_plain and self._split) and is_plain:
            for name, parameter in zip(self._trained, parameters, strict=True):
                parameter.register_post_accumulate_grad_hook(partial(_emit_gradient, emit, name))

        def differentiate(leaves: Tensors) -> Gradients:
            # Bound again, for layers that rerun their forward pass under torch.utils.checkpoint.
            with bound(self._slots, tensors):
                gradients = gradients_of(results, grads, leaves, only=split)
                self._store(tensors, state)
            return gradients

        found = differentiate(sources if split else sources + parameters)

        def fill(gradients: Weights) -> None:
            ours = differentiate(parameters) if split else found[len(sources) :]
            for name, gradient in zip(self._trained, ours, strict=True):
                if not is_absent(gradient):
                    deposit(gradients, name, gradient)

        if parameters:
            emit(fill)
        return found[: len(sources)]


def _emit_gradient(emit: Emit, name: str, parameter: torch.Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None

    def fill(gradients: Weights) -> None:
        if gradient is not None:
            deposit(gradients, name, _array(gradient.to_dense()))

    emit(fill)


def _copy(name: str, tensor: torch.Tensor | None, buffer: torch.Tensor) -> None:
    """Copies `tensor` to `buffer` if a module has put a new tensor or new data in its place."""
    if tensor is None or (tensor.shape, tensor.dtype) != (buffer.shape, buffer.dtype):
        raise InputError(
            f"model.torch: the forward pass changes the shape or dtype of the buffer {name}. Give "
            "it its final shape and dtype from the start, or make a cache a plain attribute."
        )
    if tensor.data_ptr() != buffer.data_ptr():
        buffer.copy_(tensor.detach())


def _saving_through(keep: Callable[[Array], Kept] | None) -> AbstractContextManager[object]:
    """A context in which autograd saves its tensors through the hook `keep`."""

    def save(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        assert keep
        try:
            array = view(tensor.resolve_conj().resolve_neg())
        except HetpsError:  # Such as a sparse one, which stays as it is.
            return tensor.detach().detach
        kept = keep(array)
        return lambda: as_tensor(kept())

    return torch.autograd.graph.saved_tensors_hooks(save, operator.call) if keep else nullcontext()


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
